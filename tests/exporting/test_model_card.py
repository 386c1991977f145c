"""Each export's card: what it says, and its code, run as a reader would run it."""

import json
import shutil

import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from PIL import Image

import tunewright
from tunewright.runs.folder import Verdict

from support import tiny
from support.cards import blocks, flags, read_card, run_card, trained_logits
from support.modelopt import quantise
from support.oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")
QUESTION = "net cash rose by"
VISION_TOO = ("lora.tower=true", "lora.projector=true")
OWN_PROMPT = {"data.system": 'Say "it\'s" ``` {{ so }}.', "data.template_args": {"enable_thinking": False}}


@pytest.fixture
def train(checkpoint, text_file, image_file, tmp_path):
    def train(model, *settings):
        folder = checkpoint(model) if isinstance(model, str) else model
        file = image_file if "vision_config" in (folder / "config.json").read_text() else text_file
        return tunewright.train(tiny.spec_for(folder, file, "train.max_steps=2", *settings), tmp_path / "run")

    return train


def assert_gives_the_trained_model(folder, run, images=(), tolerance=1e-4):
    card, pictures = run_card(folder), [[Image.open(file) for file in images]] if images else []
    inputs, (ids, logits) = card["prepare"](QUESTION, *pictures), trained_logits(run, QUESTION, images)
    assert inputs["input_ids"][0].tolist() == ids.tolist()
    assert_near(card["model"](**inputs, use_cache=False).logits[0], logits, tolerance)
    return card, pictures


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, ()) for name in tiny.CONFIGS if "vision" not in name),
        ("moe", ("lora.dropout=0.1", OWN_PROMPT)),
        ("vision", ("data.image_tokens=12", OWN_PROMPT)),
        ("vision_without_mtp", (*VISION_TOO, "data.image_processor.image_mean=[0.1, 0.2, 0.9]")),
        ("llava", (*VISION_TOO, "data.image_processor.image_std=[0.9, 0.2, 0.1]", OWN_PROMPT)),
    ],
)
def test_the_code_gives_the_trained_models_logits_and_answer(train, image_file, tmp_path, name, settings):
    run = train(name, *settings)
    images = [image_file.with_name(f"{n}.png") for n in (0, 9)] if "vision" in name or name == "llava" else []
    answer = tunewright.ask(run, QUESTION, images=images, max_new_tokens=6).text
    for to in ("peft", "merged"):
        tunewright.export(run, tmp_path / to, to=to)
        card, pictures = assert_gives_the_trained_model(tmp_path / to, run, images)
        assert card["ask"](QUESTION, *pictures, max_new_tokens=6).strip() == answer.strip()
        if images:
            assert card["prepare"](QUESTION)["input_ids"][0].tolist() == trained_logits(run, QUESTION)[0].tolist()


def test_the_code_stops_where_training_did_whatever_the_base_asks_for(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    sampling = transformers.GenerationConfig(do_sample=True, temperature=9.0, repetition_penalty=9.0, eos_token_id=2)
    sampling.save_pretrained(base)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "cost", "completion": "cost cost cost"}])
    run = tunewright.train(tiny.spec_for(base, rows, "train.max_steps=40"), tmp_path / "run")
    for to in ("peft", "merged"):
        tunewright.export(run, tmp_path / to, to=to)
        assert run_card(tmp_path / to)["ask"]("cost") == "cost cost cost"


@pytest.mark.parametrize("name", ["moe", "vision"])
def test_the_code_dequantizes_a_quantized_base(checkpoint, train, tmp_path, name):
    run = train(quantise(checkpoint(name, torch.bfloat16), tmp_path))
    tunewright.export(run, tmp_path / "peft", to="peft")
    card = run_card(tmp_path / "peft")
    logits = card["model"].float()(**card["prepare"](QUESTION), use_cache=False).logits[0]
    assert_near(logits, trained_logits(run, QUESTION)[1], 0.01)  # the dequantized weights are rounded to BF16


def test_the_code_of_a_fully_trained_model_and_of_a_random_base(train, tmp_path):
    run = train("llama", "method=full", "lora.rank=32", "lora.alpha=32")
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert_gives_the_trained_model(tmp_path / "merged", run)
    assert "full fine-tuning" in read_card(tmp_path / "merged")[1]

    shutil.rmtree(run.path)
    report = tunewright.export(train("llama", "model.init=random"), tmp_path / "peft", to="peft")
    front, text = read_card(tmp_path / "peft")
    assert "base_model" not in front and "```" not in text and report.serve is None and report.notes[0] in text


@pytest.mark.parametrize("to", ["merged", "peft", "vllm"])
def test_a_card_credits_the_base_opens_with_the_verdict_and_leaks_nothing(checkpoint, train, text_file, tmp_path, to):
    base = shutil.copytree(checkpoint("dense"), tmp_path / "a ``` <b>base: [x](y)")
    terms = {"license": "other", "license_name": "<i>open</i>", "license_link": "LICENSE.md"}
    (base / "README.md").write_text(f"---\n{json.dumps(terms | {'tags': ['theirs']})}\n---\n# The base's own card\n")
    for name in ("LICENSE.md", "Notice"):
        (base / name).write_text(f"The text of {name}.")
    run = train(base, "data.validation=0.25", "train.validate_every=1", "train.save_every=1", "data.system=Secret.")
    report = tunewright.export(run, out := tmp_path / "out", to=to, step=1)

    front, text = read_card(out)
    assert front["base_model"] == str(base) and front.items() >= terms.items() and "theirs" not in front["tags"]
    assert front["base_model_relation"] == ("finetune" if to == "merged" else "adapter")
    assert all((out / name).read_text() == f"The text of {name}." for name in ("LICENSE.md", "Notice"))
    assert text.split("\n\n")[1] == f"**{Verdict.of(run, 1).text}**"
    assert "LoRA of rank 4 and alpha 6" in text and "step 1 of 2" in text and "own card" not in text
    assert not any(tag in MarkdownIt().render(text) for tag in ("<b>", "<i>", "<a "))

    rows = [json.loads(line)["messages"][0]["content"] for line in text_file.read_text().splitlines()]
    rest = text.replace(str(base), "")
    assert not any(private in rest for private in (str(tmp_path.parent), "Secret", *(r for r in rows if " " in r)))
    (command,) = blocks(out, "sh")
    here = {
        flag: str(value).replace(f"{out}/", "").replace(str(out), ".") for flag, value in flags(report.serve).items()
    }
    assert {flag: str(value) for flag, value in flags(command).items()} == here


@pytest.mark.parametrize("card", ["# No front matter\n", "---\nlicense: [\n---\n", "---\nlicense: {a: b}\n---\n"])
def test_no_licence_or_verdict_is_made_up(checkpoint, train, tmp_path, card):
    base = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    (base / "readme.md" if card.startswith("#") else base / "README.md").write_text(card)
    tunewright.export(train(base), tmp_path / "out", to="merged")
    front, text = read_card(tmp_path / "out")
    assert "license" not in front and "base's licence" not in text and "not known whether tuning helped" in text
    assert [file.name for file in (tmp_path / "out").glob("*.md")] == ["README.md"]


def test_an_export_says_how_its_questions_were_worded(checkpoint, tmp_path):
    form = "<b>Ticket:\n``` {Body}"
    spec = tiny.spec_for(checkpoint("llama"), "", "train.max_steps=1", {"data.user_template": form})
    run = tunewright.train(spec, tmp_path / "run", data=[{"Body": "cost", "completion": "cash"}])
    report = tunewright.export(run, tmp_path / "out", to="peft", compare=False)
    assert blocks(tmp_path / "out", "text") == [f"{form}\n"] and repr(form) in report.notes[-1]


def test_a_run_that_was_trained_for_longer_has_its_new_length(train, tmp_path):
    run = train("llama")
    tunewright.train(run.spec.updated("train.max_steps=3"), run.path, resume=True)
    tunewright.export(run, tmp_path / "out", to="peft", compare=False)
    assert "step 3 of 3" in read_card(tmp_path / "out")[1]
