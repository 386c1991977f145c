"""A named template, template arguments and the plain default: training, answers and exports all keep them."""

import json
import shlex
import shutil

import pytest
import transformers

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import SpecError

from support import tiny

QUESTION = [{"role": "user", "content": "cost"}]
TERSE = """{% for m in messages %}[{{ m.role }}{{ mood }}]{{ m.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}[assistant{{ mood }}]{% endif %}"""


def served_prompt(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)


@pytest.fixture
def spec(checkpoint, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat_row("cost", "net cash")])
    return tiny.spec_for(checkpoint("dense"), rows, "train.max_steps=25")


def learns_and_is_served_with(spec, folder, prompt):
    run = tunewright.train(spec, folder / "run")
    (row,) = tunewright.show_data(run.spec)
    assert row.pieces[0] == (prompt, False)
    tunewright.export(run, folder / "merged", to="merged")
    assert served_prompt(folder / "merged") == prompt
    assert [tunewright.ask(model, "cost").text.strip() for model in (run, folder / "merged")] == ["net cash"] * 2
    return run


def test_thinking_off(spec, tmp_path):
    prompt = served_prompt(spec.model.path).removesuffix("\n") + "</think>"
    learns_and_is_served_with(spec.updated("data.template_args.enable_thinking=false"), tmp_path, prompt)
    with pytest.raises(SpecError, match="never reads it"):
        tunewright.check_data(spec.updated("data.template_args.think=false"))


def test_a_named_template_outlives_its_file(spec, tmp_path):
    (file := tmp_path / "terse.jinja").write_bytes(TERSE.replace("\n", "\r\n").encode("utf-8-sig"))
    spec = spec.updated({"data.template": file, "data.template_args": {"mood": "'}} %}"}})
    run = learns_and_is_served_with(spec, tmp_path, "[user'}} %}]cost<|im_end|>[assistant'}} %}]")
    assert tunewright.train(spec, run.path, resume=True).last_step == 25
    file.unlink()
    out = tmp_path / "my adapter"
    assert shlex.split(tunewright.export(run, out, to="vllm").serve) == [
        *("vllm", "serve", spec.model.path, "--enable-lora", "--max-lora-rank", "8", "--lora-modules", f"tuned={out}"),
        *("--chat-template", str(out / "chat_template.jinja"), "--generation-config", str(out)),
        *(
            "--max-model-len",
            "4096",
            "--max-num-seqs",
            "64",
            "--default-chat-template-kwargs",
            json.dumps(spec.data.template_args),
        ),
    ]
    assert (out / "chat_template.jinja").read_text().endswith(TERSE)


def test_a_model_without_a_template_gets_a_plain_one(spec, tmp_path):
    folder = shutil.copytree(spec.model.path, tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    run = learns_and_is_served_with(spec.updated({"model.path": folder}), tmp_path, "User: cost\nAssistant:")
    assert "no chat template" in run.events()[0]["notes"][0]
