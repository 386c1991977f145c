"""The parts of an answer: its text, tool calls, and the models that stay loaded."""

import json
from collections import deque
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from tunewright.config.spec import LoraSpec
from tunewright.inference.chat_engine import ChatEngine, ModelCache, version_of
from tunewright.inference.chat_messages import Call, Finished, GenerateRequest, ModelFiles
from tunewright.models import lora
from tunewright.models.generation import Transcript
from tunewright.service.openai_schemas import ChatRequest, CompletionRequest, ToolCallParser

from support import tiny

TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": TYPES}}}]
ARGUMENTS = {"city": "Zürich\n}", "days": 7, "zip": "8001", "rain": True}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})
LLAMAS = CALL.replace("arguments", "parameters")
TAGGED = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in ARGUMENTS.items())


def sentencepiece():
    """Like Llama 2's: it spells rare characters in bytes, and drops the space that a text begins with."""
    vocabulary = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({word: n for n, word in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return backend


@pytest.mark.parametrize("backend", [tiny.tokenizer().backend_tokenizer, sentencepiece()], ids=["bytes", "pieces"])
@given(text=st.text("ab é€🙂\n", max_size=30), stop=st.text("ab €", min_size=1, max_size=3))
def test_pieces_are_whole_characters_and_end_at_the_stop(backend, text, stop):
    transcript, pieces = Transcript(backend.decode, [stop], backend.encode("a€").ids), []
    for token in backend.encode(text).ids:
        pieces += [] if transcript.stopped else [transcript.add(token)]
    assert len(text.partition(stop)[0]) - len("".join(pieces)) < len(stop)  # little was held back
    assert "".join([*pieces, transcript.finish()]) == text.partition(stop)[0]
    assert transcript.stopped == (stop in text)


def sifted(text, size):
    sieve = ToolCallParser(TOOLS)
    passed = "".join(sieve.add(text[start : start + size]) for start in range(0, len(text), size))
    rest, calls = sieve.finish()
    return passed + rest, [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("answer", "text", "count"),
    [
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "Wait.", 2),
        (f"<tool_call>\n<function=weather>\n{TAGGED}</function>\n</tool_call>\n", "", 1),
        (f"Use <tool_call>?</think>\n<TOOLCALL>[{CALL}, {CALL}]</TOOLCALL>", "Use <tool_call>?</think>", 2),
        (f"[TOOL_CALLS] [{CALL}]", "", 1),
        (f"\n{LLAMAS}", "", 1),
        (f"<|python_tag|>{LLAMAS}; {LLAMAS}", "", 2),
        (f"<tool_call>{CALL[:-5]}", None, 0),
        (f"<tool_call>{CALL}</tool_call></think>It rains.", None, 0),
        (CALL.replace("weather", "unheard of"), None, 0),
        ('{"days": 7} \n', None, 0),
        ("[" * 5000, None, 0),
    ],
)
@pytest.mark.parametrize("size", [1, 4, 10_000])
def test_tool_calls_are_found_in_each_familys_form(answer, text, count, size):
    assert sifted(answer, size) == (answer if text is None else text, [("weather", ARGUMENTS)] * count)


@pytest.mark.parametrize(
    "family", ["nemotron_3_nano", "nemotron_3_5_lightning", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_coder"]
)
def test_a_call_is_read_back_as_its_familys_template_writes_it(family):
    """TRL keeps copies of the templates."""
    template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{family}.jinja"
    arguments = ARGUMENTS | {"hours": [1, {"from": 2.5}]}
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    turns = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (text,), _ = render_jinja_template([turns], tools=TOOLS, chat_template=template.read_text())
    answer = text.rpartition("assistant")[2].removeprefix("<|end_header_id|>").partition("<|")[0]
    assert sifted(answer, 3)[1] == [("weather", arguments)]


_SCRAPS = ["<tool_call>", "</tool_call>", "<tool", "<function=weather>", "</function>", "</think>", CALL, *"{[] \na"]


@given(st.lists(st.sampled_from(_SCRAPS), max_size=8).map("".join), st.integers(1, 9))
def test_sifting_loses_no_text_however_it_is_cut(answer, size):
    text, calls = sifted(answer, size)
    assert (text, calls) == sifted(answer, 10_000)
    assert answer.startswith(text) if calls else text == answer


@pytest.mark.parametrize("name", ["phi3", "llava", "latent"])
def test_an_adapter_leaves_no_trace(checkpoint, text_file, name):
    model, (examples, pack) = tiny.load(checkpoint(name)).eval(), tiny.packer(checkpoint(name), text_file)
    sites = lora.select(model.lora_targets(), LoraSpec())
    factors = {site: tuple(map(torch.randn, lora.factor_shapes(site, LoraSpec(rank=2)))) for site in sites}

    base, tuned = model.generate(pack(examples[:1]), 5, ()), []
    for _ in range(2):
        lora.attach(model, factors, 0.1)
        tuned.append(model.generate(pack(examples[:1]), 5, ()))
        lora.detach(model)
        assert model.generate(pack(examples[:1]), 5, ()) == base
    assert tuned[0] == tuned[1] != base


_WORDS = st.sampled_from(
    [
        *("role", "content", "type", "text", "image_url", "url", "tool_calls", "function", "name", "arguments"),
        *("user", "assistant", "tool", "system", "", "<image>", "<|im_end|>", "data:,", "{}", "\ufdd0"),
    ]
)
_JSON = st.recursive(
    _WORDS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)
_PART = st.fixed_dictionaries({"type": st.sampled_from(["text", "image_url"])}, optional={"text": _JSON, "url": _JSON})
_TURN = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "system"]), "content": _WORDS | _JSON | st.lists(_PART)},
    optional={"tool_calls": _JSON, "name": _JSON},
)


@pytest.fixture(scope="module")
def host():
    return ChatEngine(beside_training=False)


@given(messages=st.lists(_TURN, min_size=1, max_size=2), tools=st.lists(st.dictionaries(_WORDS, _JSON), max_size=1))
def test_any_conversation_is_answered_or_its_fault_is_named(host, checkpoint, messages, tools):
    question = ChatRequest(model="any", messages=messages, tools=tools, max_tokens=1).to_input()
    order = GenerateRequest(files=ModelFiles(name="any", weights=checkpoint("vision")), input=question)
    host.answer(deque([Call(order, (messages := []).append)]))
    report = messages[-1]
    assert isinstance(report, Finished) or report.code == "invalid_request"


def call_of(folder, prompt, **options):
    sent, question = [], CompletionRequest(model="any", prompt=prompt, temperature=0, **options).to_input()
    return Call(GenerateRequest(files=ModelFiles(name="any", weights=folder), input=question), sent.append), sent


def test_a_bad_or_cancelled_request_and_another_model_leave_a_batch_alone(host, checkpoint):
    folder = checkpoint("dense")
    (first, alone), (cancelled, unanswered) = call_of(folder, "net"), call_of(folder, "cash")
    host.answer(deque([first]))
    cancelled.cancelled = True
    calls, sent = zip(call_of(folder, "net"), call_of(folder, ""), call_of(folder, "net"), strict=True)
    host.answer(waiting := deque([calls[0], cancelled, *calls[1:], other := call_of(checkpoint("llama"), "net")[0]]))
    assert sent[0] == sent[2] == alone and list(waiting) == [other]
    assert [message.code for message in (*sent[1], *unanswered)] == ["invalid_request"] * 2


@pytest.mark.parametrize(("count", "code"), [(1, "unusable_model"), (2, "no_room")])
def test_a_batch_that_runs_out_of_memory_may_be_asked_again(host, checkpoint, monkeypatch, count, code):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("tunewright.models.common.model.PackedModel.decode", fail)
    calls, sent = zip(*(call_of(checkpoint("dense"), "net") for _ in range(count)), strict=True)
    host.answer(deque(calls))
    assert [messages[-1].code for messages in sent] == [code] * count


def test_the_last_two_models_stay_loaded(checkpoint):
    shelf, names = ModelCache(tiny.CPU, beside_training=False), ["llama", "dense", "llama", "phi3", "llama", "dense"]
    base, first, again, _, still, reloaded = (shelf.get(version_of(checkpoint(name))) for name in names)
    assert base is again is still and first is not reloaded


def test_the_longest_request_leaves_room_for_its_kv_cache(tmp_path):
    layers, width = 40, 64  # many layers without grouped keys, so that the cache outweighs one layer's activations
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 16, "vocab_size": 320}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert ModelCache(tiny.CPU, beside_training=False)._load(tmp_path).token_bytes >= 2 * layers * width * 4
