"""Keeping, choosing and starting from checkpoints, and stopping early."""

import json
import os
import signal

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import RunError, SpecError

from support import tiny
from support.oracle import stock_logits, stock_loss, stock_model


@pytest.fixture(scope="module")
def overfitting(checkpoint, tmp_path_factory):
    """The validation loss falls while the model learns the format, then rises as it learns the other answer."""
    root = tmp_path_factory.mktemp("rows")
    files = {
        key: write_rows(root / key, [chat_row("cost", text)])
        for key, text in (("data.path", "net cash fell"), ("data.validation", "net cash rose"))
    }
    settings = ("train.max_steps=60", "train.validate_every=2", "train.save_every=5", "train.schedule=constant")
    return tiny.spec_for(checkpoint("dense"), "", files, *settings)


def test_the_last_checkpoints_and_the_best_are_kept_and_can_be_chosen(overfitting, tmp_path):
    run = tunewright.train(overfitting.updated("train.keep_checkpoints=2"), tmp_path / "run")
    best = min(run.events("validation"), key=lambda event: event["loss"])["step"]
    assert 0 < best < 50 and run.best_step == best
    assert run.saved_steps == [best, 55, 60] == sorted(int(folder.name[5:]) for folder in run.path.glob("*iter_*"))
    for step, want in (("best", best), ("55", 55), ("last", 60), (None, best)):
        assert tunewright.export(run, tmp_path / str(step), to="vllm", step=step).step == want
        exported, saved = (
            load_file(tmp_path / str(step) / "adapter_model.safetensors"),
            load_file(run.path / f"iter_{want:07d}/adapter.safetensors"),
        )
        assert all(torch.equal(exported[f"base_model.model.{name}.weight"], factor) for name, factor in saved.items())
    assert tunewright.evaluate(run, overfitting.data.path, step="best", max_new_tokens=2)["step"] == best
    with pytest.raises(RunError, match=f"no checkpoint 50. Choose best, last, or one of {best}, 55, 60"):
        tunewright.ask(run, "cost", step=50)
    with pytest.raises(SpecError, match="--step N"):
        tunewright.ask(run.path / "iter_0000060", "cost")
    with pytest.raises(SpecError, match=f"not saved.*{best}, 55, 60"):
        tunewright.train(overfitting.updated({"lora.init": run.path / "iter_0000050"}), tmp_path / "next")


def test_early_stopping_is_the_same_across_a_resume(overfitting, tmp_path):
    spec = overfitting.updated("train.patience=3")
    run = tunewright.train(spec, tmp_path / "unbroken")
    assert run.last_step == run.best_step + 6 < 60 and run.events()[-1]["early"]

    def stop(event):
        if event["event"] == "step" and event["step"] == run.best_step + 3:
            os.kill(os.getpid(), signal.SIGTERM)

    assert tunewright.train(spec, tmp_path / "broken", on_event=stop).events()[-1]["event"] == "stop"
    for _ in range(2):
        assert tunewright.train(spec, tmp_path / "broken", resume=True).last_step == run.last_step
    with pytest.raises(SpecError, match=r"train\.patience.*data\.validation"):
        tunewright.train(spec.updated("data.validation=0", "train.validate_every=100"), tmp_path / "none")


def first_and_last_validation(spec, folder):
    first, *_, last = tunewright.train(spec, folder).events("validation")
    return first["loss"], last["loss"]


@pytest.mark.parametrize("experts", ["shared", "per_expert"])
def test_a_run_starts_where_an_earlier_one_or_its_exports_ended(checkpoint, image_file, tmp_path, experts):
    settings = (f"data.validation={image_file}", "lora.tower=true", "lora.projector=true", f"lora.experts={experts}")
    spec = tiny.spec_for(checkpoint("vision"), image_file, "train.max_steps=2", *settings)
    untrained, trained = first_and_last_validation(spec, tmp_path / "run")
    assert trained < untrained - 0.1
    for to in ("peft", "vllm"):
        tunewright.export(tmp_path / "run", tmp_path / to, to=to)
    for number, (source, change) in enumerate(
        [
            ("run", "lora.experts=per_expert"),
            ("run/iter_0000002", "lora.alpha=99"),
            ("peft", "train.seed=1"),
            ("vllm", "train.seed=1"),
        ]
    ):
        again = spec.updated(f"lora.init={tmp_path / source}", "train.max_steps=1", change)
        assert first_and_last_validation(again, tmp_path / str(number))[0] == pytest.approx(trained, rel=1e-5)

    refusals = {"lora.rank=8": "Set lora.rank=4", "lora.tower=false": "have no place in this run"}
    for change, message in (
        refusals | ({"lora.experts=shared": "per_expert"} if experts == "per_expert" else {})
    ).items():
        with pytest.raises(SpecError, match=message):
            tunewright.train(spec.updated(f"lora.init={tmp_path / 'peft'}", change), tmp_path / "refused")


def test_a_run_starts_from_an_adapter_that_peft_wrote(checkpoint, text_file, tmp_path):
    folder, options = checkpoint("llama"), {"use_rslora": True, "init_lora_weights": False}
    model = get_peft_model(
        stock_model(folder), LoraConfig(r=4, lora_alpha=3, target_modules=["q_proj", "up_proj"], **options)
    )
    model.save_pretrained(tmp_path / "adapter")
    examples, pack = tiny.packer(folder, text_file)
    spec = tiny.spec_for(folder, text_file, f"lora.init={tmp_path / 'adapter'}", f"data.validation={text_file}")
    want = stock_loss(stock_logits(model, pack(examples)), pack(examples)).item()
    assert first_and_last_validation(spec, tmp_path / "run")[0] == pytest.approx(want, rel=1e-5)

    config = tmp_path / "adapter/adapter_config.json"
    plain = json.loads(config.read_text())
    for key, value, message in (("use_dora", True, "use_dora"), ("init_lora_weights", "pissa", "changes the base")):
        config.write_text(json.dumps(plain | {key: value}))
        with pytest.raises(SpecError, match=message):
            tunewright.train(spec, tmp_path / "refused")


def test_the_best_checkpoint_is_the_default_everywhere_but_in_resuming(overfitting, tmp_path, caplog):
    run = tunewright.train(overfitting.updated("train.patience=5"), tmp_path / "run")
    best, last = run.best_step, run.last_step
    losses = {event["step"]: event["loss"] for event in run.events("validation")}
    assert best == min(losses, key=losses.get) == last - 10
    assert tunewright.export(run, tmp_path / "peft", to="peft").step == best
    assert tunewright.evaluate(run, overfitting.data.path, max_new_tokens=2)["step"] == best
    tunewright.ask(run, "cost", max_new_tokens=2)
    again = overfitting.updated({"lora.init": run.path, "train.max_steps": 1})
    assert tunewright.train(again, tmp_path / "next").events("validation")[0]["loss"] == pytest.approx(losses[best])
    assert caplog.text.count(f"Using step {best} of") == caplog.text.count(f"The last is step {last}") == 4
    assert tunewright.train(run.spec, run.path, resume=True).events("resume")[0]["step"] == last
