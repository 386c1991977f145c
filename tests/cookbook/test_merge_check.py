"""`try` passes a sound merge, and fails a damaged one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook import experiment
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import CheckError
from tunewright.inference import engine
from tunewright.training import hardware

from support import tiny
from support.modelopt import quantise
from support.oracle import stock_logits, stock_loss, stock_model
from support.workspace import configure

MERGED, SHARD = "work/trained/finance-lora/merged_hf", "model-00002-of-00003.safetensors"


def workspace(root, model, data, settings="", **keys):
    """Train and merge, and return the config."""
    answers = ["net cash rose", "fell by 7.5 percent", "revenue in 2019"]
    write_rows(root / "test.jsonl", [chat_row(f"the cost {n}", answers[n % 3]) for n in range(6)])
    usual = {"HF_MODEL": model, "TRAIN_FILE": data, "TEST_FILE": "test.jsonl", "MAX_NEW_TOKENS": 8}
    config = configure(root, **usual | keys, SETTINGS=f"train.batch_size=4 train.lr=0.01 {settings}")
    tunewright.run_cookbook(config, "dataprep", "train", "merge")
    return config


@pytest.fixture(scope="module")
def tried(checkpoint, text_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("tried")
    config = workspace(root, checkpoint("moe", torch.bfloat16), text_file, EPOCHS=4)
    return config, tunewright.run_cookbook(config, "try"), shutil.copytree(root / MERGED, root / "sound")


@pytest.fixture
def config(tried):
    """A workspace in which `try` has passed. Its merge is restored afterwards."""
    yield tried[0]
    shutil.copytree(tried[2], tried[0].parent / MERGED, dirs_exist_ok=True)


def test_the_loss_is_the_one_that_transformers_finds(tried):
    config, result, merged = tried
    examples, pack = tiny.packer(merged, config.parent / "test.jsonl")
    loss = stock_loss(stock_logits(stock_model(merged), pack(examples)), pack(examples)).item()
    found = result["merge_check"]["fidelity"]
    assert (found["rows"], found["loss"]) == (6, pytest.approx(loss, rel=1e-4))
    assert found["trained_loss"] == pytest.approx(loss, rel=0.01) and found["trained_loss"] != found["loss"]
    printed = CliRunner().invoke(app, ["run", str(config), "try"]).stdout
    assert "The answers came from unquantized weights" in printed and "It was run unquantized" in printed
    assert "6 test rows" in (config.parent / MERGED).with_name("report.html").read_text()


def rewrite(merged, change):
    save_file({name: change(name, tensor) for name, tensor in load_file(merged / SHARD).items()}, merged / SHARD)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def configured(model, **changes):
    (file := model / "config.json").write_text(json.dumps(json.loads(file.read_text()) | changes))


def leave_out_adapters(merged, base):
    for file in base.glob("*.safetensors"):
        shutil.copy(file, merged)


DAMAGE = {
    "a shard of the base": (lambda merged, base: shutil.copy(base / SHARD, merged), SHARD),
    "no adapters": (leave_out_adapters, "is not the trained one"),
    "zeros": (lambda merged, _: rewrite(merged, lambda name, x: x * 0), SHARD),
    "noise": (lambda merged, _: rewrite(merged, lambda name, x: x + 0.01 * torch.randn_like(x)), SHARD),
    "a norm": (lambda merged, _: rewrite(merged, lambda name, x: x + ("norm" in name)), "training left it alone"),
    "a cut shard": (lambda merged, _: (merged / SHARD).write_bytes(b"cut"), "truncated"),
    "the template": (lambda merged, _: edit(merged / "chat_template.jinja", "<|im_start|>", "x"), "template"),
    "the config": (lambda merged, _: configured(merged, routed_scaling_factor=1.0), "routed_scaling_factor=1.0, "),
    "the stop token": (lambda merged, _: (merged / "generation_config.json").write_text('{"eos_token_id": 77}'), "77"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_merge_fails(config, checkpoint, kind):
    (damage, cause), merged = DAMAGE[kind], config.parent / MERGED
    damage(merged, checkpoint("moe", torch.bfloat16))
    with pytest.raises(tunewright.TunewrightError, match=f"{cause}.*(merge step again|merge again)"):
        tunewright.run_cookbook(config, "try")
    assert not merged.with_name("eval").joinpath("merge_check.json").exists()


def test_another_loss_fails_even_if_the_files_pass(config, monkeypatch):
    monkeypatch.setattr(experiment, "verify_merged", lambda *_: 1)
    configured(config.parent / MERGED, layer_norm_epsilon=100.0)
    with pytest.raises(CheckError, match="6 test rows"):
        tunewright.run_cookbook(config, "try")


def test_other_image_settings_fail(checkpoint, image_file, tmp_path):
    config = workspace(tmp_path, checkpoint("vision", torch.bfloat16), image_file, TEST_FILE=image_file)
    file = tmp_path / MERGED / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [9] * 3, "norm_mean": [9] * 3}))
    with pytest.raises(CheckError, match="image settings"):
        tunewright.run_cookbook(config, "try")


def test_a_shard_of_the_base_is_found_when_the_update_is_below_rounding(checkpoint, text_file, tmp_path):
    base = checkpoint("dense", torch.bfloat16)
    config = workspace(tmp_path, base, text_file, "train.lr=4e-5")
    assert tunewright.run_cookbook(config, "try")["merge_check"]["fidelity"]
    merged, before = load_file(tmp_path / MERGED / SHARD), load_file(base / SHARD)
    # Undo the merge where one unit in the last place covers the update, so that no single value shows it.
    rewrite(tmp_path / MERGED, lambda name, x: x.where(before[name].abs() < 0.025, before[name]))
    assert any(not torch.equal(x, merged[name]) for name, x in load_file(tmp_path / MERGED / SHARD).items())
    with pytest.raises(CheckError, match="of what training changed"):
        tunewright.run_cookbook(config, "try")


@pytest.mark.parametrize("settings", ["model.weights=nvfp4 train.matmul=fp8", "method=full", "a quantized release"])
def test_a_sound_merge_passes_however_it_was_trained(checkpoint, image_file, tmp_path, monkeypatch, settings):
    base = checkpoint("vision", torch.bfloat16)
    if is_release := "=" not in settings:
        base, settings = quantise(base, tmp_path), ""
    config = workspace(tmp_path, base, image_file, settings)
    formats, load = [], engine.load_to_answer
    monkeypatch.setattr(engine, "load_to_answer", lambda *given: formats.append(load(*given)) or formats[-1])
    result = tunewright.run_cookbook(config, "try")
    assert result["evaluation"]["weight_format"] == ("nvfp4" if is_release else "bf16")
    assert [plan.weight_format for plan in formats[-2:]] == ["bf16", "bf16"]
    assert len(formats) == (4 if settings == "method=full" else 3) and result["merge_check"]["fidelity"]["kl"] < 0.01


def test_a_merge_that_does_not_fit_is_still_read_and_is_run_once_it_does(config, monkeypatch):
    (config.parent / MERGED / "config.json").touch()
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "free_bytes", lambda *_: 0)
        found = tunewright.run_cookbook(config, "try")["merge_check"]
    assert found["tensors"] and not found["fidelity"] and "Its loss was not checked" in found["text"]
    first, second = (tunewright.run_cookbook(config, "try") for _ in range(2))
    assert first["merge_check"]["fidelity"] and first["merge_check"] == second["merge_check"]
    assert (first["steps"], second["steps"]) == ({"try": "done"}, {"try": "skipped"})


def test_try_allows_2048_new_tokens(checkpoint, text_file, tmp_path, monkeypatch):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    configured(model, max_position_embeddings=4096)
    limits = []

    def answer(_, prompts, limit, tuned):
        limits.append(limit)
        return enumerate(engine.Answer("", True) for _ in prompts)

    monkeypatch.setattr(engine.Engine, "answer", answer)
    config = configure(tmp_path, HF_MODEL=model, TRAIN_FILE=text_file, TEST_FILE=text_file)
    results = tunewright.run_cookbook(config, "dataprep", "try base")["base_evaluation"]
    assert (limits, results["max_new_tokens"], results["longer_rows"]) == ([2048], 2048, 0)
