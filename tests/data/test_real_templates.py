"""Every real chat template: each turn is trained after the tokens that stock transformers sends to ask for it."""

import json
import re
from functools import partial

import numpy as np
import pytest
import transformers
from PIL import Image

from tunewright import Spec
from tunewright.cookbook.rows import write_rows
from tunewright.data.dataset import read_split
from tunewright.data.encoder import Encoder, flatten_examples
from tunewright.models.generation import AnswerReader

from support import templates, tiny

# From the models' own generation configs: what ends an answer, and what ends a call if that differs.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma4_v[26]$": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava|mistral|olmo|tinyllama": ["</s>"],
    "muse": ["<|eot|>"],
    "nemotron_nano_v2": ["<SPECIAL_12>"],
    "phi3|phi4_mini": ["<|end|>"],
    "lfm|minicpm|nemotron|phi4|qwen|smollm": ["<|im_end|>"],
}
PARAMETERS = {"type": "object", "properties": {"symbol": {"type": "string", "description": "Which."}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("price", "volume")
]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, symbol):
    return {"id": f"{name:0<9}", "type": "function", "function": {"name": name, "arguments": {"symbol": symbol}}}


def reply(name, content):
    return {"role": "tool", "name": name, "tool_call_id": f"{name:0<9}", "content": content}


PICTURE = [{"type": "image", "image": "page.png"}, {"type": "text", "text": "Which colour?"}]
CASES = {
    "one turn": [user("Which colour?"), assistant("Blue.")],
    "several": [user("Which colour?"), assistant("Blue."), user("And then?"), assistant("Green.")],
    "system": [{"role": "system", "content": "Be brief."}, user("Which colour?"), assistant("Blue.")],
    "reasoning": [user("Three and four?"), assistant("Seven.", reasoning_content="Add them.")],
    "think tags": [user("Three and four?"), assistant("<think>Add them.</think>Seven.")],
    "reasoning twice": [
        *(user("Three and four?"), assistant("Seven.", reasoning_content="Add them.")),
        *(user("Twice that?"), assistant("Fourteen.", reasoning_content="Double it.")),
    ],
    "call": [
        user("Quote?"),
        assistant("", tool_calls=[call("price", "BAC")]),
        reply("price", "31.5"),
        assistant("Low."),
    ],
    "reasoning, then a call": [
        *(user("Quote?"), assistant("", reasoning_content="Ask for it.", tool_calls=[call("price", "BAC")])),
        *(reply("price", "31.5"), assistant("Low.")),
    ],
    "two calls": [
        *(user("Quote?"), assistant("", tool_calls=[call("price", "BAC"), call("volume", "IBM")])),
        *(reply("price", "31.5"), reply("volume", "9000"), assistant("Low.")),
    ],
    "image": [user(PICTURE), assistant("Blue."), user("And then?"), assistant("Green.")],
}

# The templates that cannot be trained on each case. The test shows that stock rendering fails or loses content there.
WITHOUT_EITHER = """
    cohere cohere2 deepseekv3_v3 gemma gemma3 idefics2 idefics3 lfm2 llama3 llama3_1_v2 llava_next mistral mistral_v2
    mistral_v3 phi3 phi3_5 phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2
    tinyllama
"""
SKIPPED = {
    ("reasoning", "reasoning twice", "reasoning, then a call"): f"""{WITHOUT_EITHER}
        deepseekv3_v4 gemma4_v2 gemma4_v6 lfm2_v2 llama3_1 llama3_2 olmo3_instruct olmo3_instruct_v2 olmo3_instruct_v3
        qwen2_5 qwen2_5_base qwen2_5_v2 qwen3_coder qwen3_coder_next qwen3_coder_v2 qwen3_instruct_2507 qwen3_vl
        mistral_7b_v0_3 mistral_nemo
    """,
    ("call", "reasoning, then a call", "two calls"): f"""{WITHOUT_EITHER}
        deepseek_r1_distill deepseek_r1_distill_v2 lfm2_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 smollm3
        smollm3_v2
    """,
    ("two calls",): "gptoss llama3_1 llama3_2",
    ("system",): "gemma mistral_v3",
}


def substance(message):
    """The texts that must not be lost."""
    texts = (
        [part.get("text", "") for part in message["content"]] if message["content"] is PICTURE else [message["content"]]
    )
    texts = [piece for text in texts for piece in re.split("</?think>", text)] + [message.get("reasoning_content", "")]
    for function in (made["function"] for made in message.get("tool_calls", ())):
        texts += [function["name"], function["arguments"]["symbol"]]
    return [text for text in texts if text]


def in_form(message, parts, text_arguments, no_content):
    if "tool_calls" in message:
        dump = json.dumps if text_arguments else dict
        calls = [
            made | {"function": made["function"] | {"arguments": dump(made["function"]["arguments"])}}
            for made in message["tool_calls"]
        ]
        return message | {"content": no_content, "tool_calls": calls}
    as_parts = parts and isinstance(message["content"], str)
    return message | {"content": [{"type": "text", "text": message["content"]}]} if as_parts else message


def stock(words, messages, tools, **options):
    """transformers' rendering, from the first form of the messages that loses nothing. None if there is none."""
    needed = [text for message in messages for text in substance(message)]
    if options.get("add_generation_prompt"):  # a template may drop reasoning from the history
        needed = [text for text in needed if text not in ("Add them.", "Ask for it.")]
    for form in [(p, t, n) for p in (False, True) for t in (False, True) for n in ("", None)]:
        try:
            text = words.apply_chat_template(
                [in_form(one, *form) for one in messages], tools, tokenize=False, **options
            )
        except Exception:  # a template may raise anything
            continue
        if all(part in text for part in needed) and not re.search(r"\{'(type|symbol)'", text):
            return text
    return None


def write_vision_folder(folder, name, words, plain):
    """With LLaVA's processor around the template's own image token. Returns None if it has none."""
    pictured = stock(words, CASES["image"][:1], None) or ""
    tokens = [token for token in words.get_added_vocab() if token in pictured and token not in plain]
    if not (tokens := sorted(tokens, key=lambda token: bool(re.search("start|end|begin|content", token)))):
        return None
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    words = templates.tokenizer_for(name, image_token=tokens[0])
    processor = transformers.LlavaProcessor(images, words, 14, chat_template=words.chat_template)
    processor.save_pretrained(folder)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llava", "vision_config": {}, "text_config": tiny.LLAMA})
    )
    return processor


def check_turn(encoder, row, prompt, turn, stops):
    """Some example begins with the prompt, and has loss from there through the first stop token and no further."""
    holding = [
        one
        for one in flatten_examples([row])
        if one.ids[: len(prompt)].tolist() == prompt and one.loss_mask[len(prompt)]
    ]
    assert len(holding) == 1, (
        encoder.decode(prompt),
        [encoder.decode(one.ids.tolist()) for one in flatten_examples([row])],
    )
    ids, mask = holding[0].ids[len(prompt) :].tolist(), holding[0].loss_mask[len(prompt) - 1 :]
    stop = encoder.tokenizer.convert_tokens_to_ids(stops[-1] if "tool_calls" in turn else stops[0])
    length = ids.index(stop) + 1
    assert np.append(mask, False)[: length + 2].tolist() == [False, *[True] * length, False]
    assert [token for token in ids[:length] if token in encoder.stop_ids] == [stop]
    generated = encoder.decode(ids[: length - 1])
    assert all(text in generated for text in substance(turn)), generated
    assert (encoder.decode(prompt) + generated).rpartition("?")[2].count("<think>") <= 2, generated
    if "tool_calls" not in turn:  # and a user who is given it sees the reasoning, then the answer
        reader = AnswerReader(encoder.framing)
        thought, _, answer = ("".join(map(reader.add, generated)) + reader.finish()).rpartition("</think>")
        said = re.split("</?think>", turn["content"])
        assert answer.strip() == said[-1]
        assert thought.replace("<think>", "").strip() == turn.get("reasoning_content", "".join(said[:-1]))
    return length


@pytest.mark.parametrize("name", templates.NAMES)
def test_each_turn_is_trained_as_it_is_asked(name, tmp_path):
    folder = templates.write_folder(tmp_path / "model", name)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    stops = next(tokens for family, tokens in STOPS.items() if re.match(family, name))
    Image.new("RGB", (40, 30)).save(tmp_path / "page.png")
    processor = write_vision_folder(folder, name, words, stock(words, CASES["one turn"], None))
    encoder, skipped = Encoder(folder, Spec().data), set()
    for case, messages in CASES.items():
        if case == "image" and not processor:
            continue
        tools = TOOLS if "call" in case else None
        file = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
        split = read_split(Spec().updated({"data.path": file}), encoder)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        render = partial(stock, words, tools=tools, **split.report.template_args)
        if split.report.skipped:
            skipped.add(case)
            renderings = [render(messages[:i], add_generation_prompt=True) and render(messages[: i + 1]) for i in turns]
            assert not all(renderings), (case, split.report.skipped)
            continue
        (row,), with_loss = split.training, 0
        for index in turns:
            text = render(messages[:index], add_generation_prompt=True)
            assert text, case
            if case == "image":
                prompt = processor(
                    text=text, images=[tmp_path.joinpath("page.png").as_posix()], add_special_tokens=False
                )
                prompt = list(prompt["input_ids"][0])
            else:
                prompt = words(text, add_special_tokens=False)["input_ids"]
            with_loss += check_turn(encoder, row, prompt, messages[index], stops)
        assert with_loss == split.report.supervised_tokens, case
    assert skipped == {case for cases, names in SKIPPED.items() if name in names.split() for case in cases}
