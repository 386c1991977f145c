"""What carries loss."""

import json
from datetime import date

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tunewright import Spec
from tunewright.benchmark.debug_model import super_vl_config, write_debug_model
from tunewright.data.conversation import parse_conversation
from tunewright.data.encoder import Encoder
from tunewright.errors import DataError, ModelError

from support import tiny
from support.outside import ROOT, SMOL_LM, SMOL_VLM, hub_model, shared

END = "<|im_end|>"
CALL = {"id": "1", "type": "function", "function": {"name": "price", "arguments": '{"symbol": "BAC"}'}}
CALL_TEXT = "<tool_call>\n<function=price>\n<parameter=symbol>\nBAC\n</parameter>\n</function>\n</tool_call>\n"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def encode(encoder, *messages, folder=ROOT, **fields):
    return encoder.encode(parse_conversation({"messages": list(messages), **fields}, folder))


def taught(encoder, example):
    """The text of each stretch of supervised tokens."""
    edges = torch.from_numpy(example.loss_mask).int().diff(append=torch.zeros(1)).nonzero().flatten() + 1
    own = [encoder.decode(example.ids[start:end].tolist()) for start, end in edges.view(-1, 2).tolist()]
    return [text for turn in example.earlier for text in taught(encoder, turn)] + own


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    """The full-size stand-in's tokenizer, template and image processor."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_model(SMOL_LM))
    return Encoder(write_debug_model(tmp_path_factory.mktemp("stand-in"), super_vl_config(), tokenizer), Spec().data)


@pytest.fixture(scope="module")
def smol():
    return Encoder(hub_model(SMOL_LM), Spec().data)


@pytest.fixture
def with_template(tmp_path):
    def make(template, **options):
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>"], special_tokens=True)
        write_debug_model(tmp_path, tiny.LLAMA, tokenizer)
        (tmp_path / "chat_template.jinja").write_text(template)
        return Encoder(tmp_path, Spec().data, **options)

    return make


@pytest.mark.parametrize(
    ("messages", "want"),
    [
        ([user("Q"), assistant("42")], ["42"]),
        ([user("Q"), assistant("<think></think>42")], ["42"]),
        ([user("Q"), assistant("<think>\n</think>42")], ["42"]),
        ([user("Q"), assistant("<think>\n\n</think>\n\n42")], ["42"]),
        ([user("Q"), assistant("42", reasoning_content=" ")], ["42"]),
        ([user("Q"), assistant("42", reasoning_content="6 * 7")], ["6 * 7</think>42"]),
        ([user("Q"), assistant("<think>\n6 * 7</think>42")], ["6 * 7</think>42"]),
        ([user("Q"), assistant("<think>6 * 7</think>42")], ["6 * 7</think>42"]),
        ([user("Q"), assistant([{"type": "text", "text": "4"}, {"type": "text", "text": "2"}])], ["42"]),
        (
            [user("Q"), assistant("1", reasoning="old"), user("R"), assistant("2", reasoning="new")],
            ["old</think>1", "new</think>2"],
        ),
        ([user("Q"), assistant("1", weight=0), user("R"), assistant("2"), user("thanks")], ["2"]),
        ([{"role": "system", "content": "yes"}, user("yes"), assistant("yes"), assistant("yes")], ["yes", "yes"]),
        (
            [
                user("Q"),
                assistant(None, tool_calls=[CALL], reasoning_content="look"),
                {"role": "tool", "content": "31"},
                {"role": "tool", "content": "32"},
                assistant("It is 31."),
            ],
            [f"look</think>\n{CALL_TEXT}", "</think>It is 31."],
        ),
    ],
)
def test_nemotron_turns(nemotron, messages, want):
    assert taught(nemotron, encode(nemotron, *messages)) == [text + END for text in want]


def test_a_turn_that_would_lose_its_reasoning_is_refused(smol):
    with pytest.raises(DataError, match=r"message 2: .* leaves out this turn's reasoning.*data.columns.reasoning="):
        encode(smol, user("Q"), assistant("1", reasoning="r1"))
    as_context = encode(smol, user("Q"), assistant("1", reasoning="r1", weight=0), user("R"), assistant("2"))
    assert taught(smol, as_context) == [f"2{END}"]


def test_an_answer_that_would_join_its_prompts_last_token_is_tokenized_apart(smol):
    prompt = smol.tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True)["input_ids"]
    messages = [user("Q"), assistant("\n\nOne."), user("R"), assistant("Two.")]
    assert smol.tokenizer.apply_chat_template(messages)["input_ids"][: len(prompt)] != prompt
    example = encode(smol, *messages)
    assert example.earlier[0].ids[~example.earlier[0].loss_mask].tolist() == prompt
    assert taught(smol, example) == [f"\n\nOne.{END}", f"Two.{END}"]


def test_the_end_of_turn_is_supervised_though_it_is_the_padding_token(smol):
    messages = [user("Q"), assistant("One."), user("R"), assistant(" Two.\n")]
    example = encode(smol, *messages)
    assert example.ids.tolist() == smol.tokenizer.apply_chat_template(messages)["input_ids"]
    assert taught(smol, example) == [f"One.{END}", f" Two.\n{END}"]
    assert smol.tokenizer.pad_token == END


texts = st.lists(
    st.sampled_from(
        [END, "<|im_start|>assistant\n", "assistant", "<image>", "<img>", "\n", " ", "é", "💶", "7", "{{ x }}"]
    ),
    max_size=5,
).map(lambda parts: f"[{''.join(parts)}]")


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_quoted_control_tokens_stay_text(nemotron, turns):
    messages = [message for question, answer in turns for message in (user(question), assistant(answer))]
    example = encode(nemotron, *messages)
    assert nemotron.decode(example.ids.tolist()) == nemotron.tokenizer.apply_chat_template(messages, tokenize=False)
    assert taught(nemotron, example) == [answer + END for _, answer in turns]
    end, image = nemotron.tokenizer.convert_tokens_to_ids([END, "<image>"])
    assert (example.ids[example.loss_mask] == end).sum() == len(turns) and image not in example.ids


def test_real_tool_calls(nemotron, smol):
    for row in map(json.loads, shared("data/user_formats/openai_chat_tools.jsonl").read_bytes().splitlines()):
        example, calls = encode(nemotron, *row["messages"], tools=row["tools"]), row["messages"][-1].get("tool_calls")
        assert row["tools"][0]["function"]["description"] in nemotron.decode(example.ids.tolist())
        opening = f"<tool_call>\n<function={calls[0]['function']['name']}>" if calls else row["messages"][-1]["content"]
        assert taught(nemotron, example)[-1].startswith(opening.strip())
    with pytest.raises(DataError, match="does not render tool calls"):
        encode(smol, user("Q"), assistant("Let me find the price.", tool_calls=[CALL]))


@pytest.mark.parametrize(
    ("height", "width", "tokens"),
    [(224, 224, 256), (512, 512, 256), (480, 640, 300), (768, 1024, 768), (1080, 1920, 2040), (2200, 1700, 3315)],
)
def test_nemotron_images(nemotron, tmp_path, height, width, tokens):
    Image.new("RGB", (width, height)).save(tmp_path / "a.png")
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Q"}]
    example = encode(nemotron, user(parts), assistant("1"), user("R"), assistant("2"), folder=tmp_path)
    assert f"user\n<img>{'<image>' * tokens}</img>Q{END}" in nemotron.decode(example.ids.tolist())
    assert taught(nemotron, example) == [f"1{END}", f"2{END}"]
    assert nemotron.media(example)["pixel_values"].shape == (4 * tokens, 768)


@pytest.mark.parametrize("splitting", [False, True])
def test_smolvlm_rows_equal_its_processors(tmp_path, splitting):
    folder, options = hub_model(SMOL_VLM), {"do_image_splitting": splitting, "size": {"longest_edge": 700}}
    Image.effect_noise((300, 200), 50).convert("RGB").save(tmp_path / "a.png")
    image = {"type": "image", "image": str(tmp_path / "a.png")}
    messages = [
        user([image, {"type": "text", "text": "Assistant: what?"}]),
        assistant([{"type": "text", "text": "12 million"}]),
        user([{"type": "text", "text": "And"}, image]),
        assistant([{"type": "text", "text": "No"}]),
    ]
    encoder = Encoder(folder, Spec().updated({"data.image_processor": options}).data)
    example, processor = encode(encoder, *messages), transformers.AutoProcessor.from_pretrained(folder, **options)
    want = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    assert example.ids.tolist() == want["input_ids"][0].tolist()
    assert torch.equal(encoder.media(example)["pixel_values"], want["pixel_values"])
    assert taught(encoder, example) == [" 12 million<end_of_utterance>", " No<end_of_utterance>"]


INST = """<s>{% for m in messages %}{% if m.role == "user" %}[INST] {{ m.content | trim }} [/INST]
{%- elif m.role == "assistant" %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"""
EOS_AT_THE_END = """{% for m in messages %}<|{{ m.role }}|>
{{ m.content }}<|end|>
{% endfor %}{% if add_generation_prompt %}<|assistant|>
{% else %}</s>{% endif %}"""
THINKS_UNPROMPTED = """{% for m in messages %}<|{{ m.role }}|>
{%- if m.role == "assistant" and loop.last -%}
{{ "<think>\n" ~ (m.reasoning_content or "") ~ "\n</think>\n\n" }}{% endif %}
{{- m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>
{%- if enable_thinking is false %}{{ "<think>\n\n</think>\n\n" }}{% endif %}{% endif %}"""


@pytest.mark.parametrize(
    ("template", "reasoning", "want"),
    [
        (INST, None, [" 1</s>", " 2</s>"]),
        (EOS_AT_THE_END, None, ["1<|end|>", "2<|end|>"]),
        (THINKS_UNPROMPTED, None, ["1<|end|>", "2<|end|>"]),
        (THINKS_UNPROMPTED, "hm", ["1<|end|>", "<think>\nhm\n</think>\n\n2<|end|>"]),
    ],
    ids=["inst", "eos", "empty block", "reasoning"],
)
def test_other_styles_of_template(with_template, template, reasoning, want):
    encoder = with_template(template)
    example = encode(
        encoder, user("Q [/INST] <|assistant|>"), assistant("1"), user("R"), assistant("2", reasoning=reasoning)
    )
    assert taught(encoder, example) == want


def test_a_message_that_the_template_drops_is_refused(with_template):
    with pytest.raises(DataError, match="leaves out this system message"):
        encode(with_template(INST), {"role": "system", "content": "Be brief."}, user("Q"), assistant("A"))


def test_a_template_that_never_stops_is_refused(with_template):
    with pytest.raises(ModelError, match="never learn to stop"):
        with_template("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")


def test_a_template_sees_the_runs_date(with_template):
    encoder = with_template("{{ strftime_now('%Y') }}" + INST, today=date(1999, 1, 1))
    assert encoder.decode(encode(encoder, user("Q"), assistant("A")).ids.tolist()).startswith("1999<s>")
