"""`method=full`, beside a plain transformers loop, and what can be done with its run."""

import pytest
import torch

import tunewright
from tunewright.errors import SpecError
from tunewright.models.common import moe
from tunewright.training.optimizer import learning_rate

from support import ranks, tiny
from support.modelopt import quantise
from support.oracle import assert_near, read_all, stock_logits, stock_loss, stock_model

FULL = "method=full", "train.lr=1e-3", "train.max_steps=3"


@pytest.mark.parametrize("name", ["vision", "dense", "llama", "gemma2", "mixtral", "llava"])
def test_it_follows_a_plain_loop_and_exports_its_model(checkpoint, text_file, image_file, tmp_path, name):
    folder, vision = checkpoint(name), name in ("vision", "llava")
    file = image_file if vision else text_file
    spec = tiny.spec_for(folder, file, *FULL, "train.mtp_weight=0", "train.batch_size=12")
    run = tunewright.train(spec, tmp_path / "run")

    stock, (examples, pack) = stock_model(folder), tiny.packer(folder, file)
    learning = [x for key, x in stock.named_parameters() if not any(k in key for k in ("vision_", "correction_bias"))]
    groups = [{"params": [x for x in learning if (x.dim() > 1) == d], "weight_decay": 0.1 * d} for d in (True, False)]
    optimizer, rows = torch.optim.AdamW(groups, betas=(0.9, 0.95)), pack(examples)
    for step, event in enumerate(run.events("step"), start=1):
        stock.zero_grad()
        (loss := stock_loss(stock_logits(stock, rows), rows)).backward()
        norm = torch.nn.utils.clip_grad_norm_(learning, 1.0)
        assert (event["loss"], event["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, 3, spec.train)
        optimizer.step()

    report = tunewright.export(run, tmp_path / "merged", to="merged")
    assert_near(stock_logits(stock_model(tmp_path / "merged"), rows), stock_logits(stock, rows), 1e-3)
    assert read_all(tmp_path / "merged").keys() == read_all(folder).keys()
    assert report.distance_to_trained < 1e-3 * report.distance_to_base


def test_what_is_frozen_stays_and_all_else_learns(checkpoint, image_file, tmp_path):
    folder = checkpoint("vision", torch.bfloat16)
    run = tunewright.train(tiny.spec_for(folder, image_file, *FULL, "train.lr=0.01"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    before, after = read_all(folder), read_all(tmp_path / "merged")
    assert {key: x.dtype for key, x in after.items()} == {key: x.dtype for key, x in before.items()}
    frozen = {key for key in before if key.startswith("vision_model.") or "correction_bias" in key}
    unchanged = {key for key in before if torch.equal(before[key], after[key])}
    assert frozen <= unchanged and all(before[key].dim() == 1 for key in unchanged - frozen)
    assert any("mtp." in key for key in before.keys() - unchanged)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_experts_take_a_long_pack_in_pieces(checkpoint, text_file, tmp_path, monkeypatch, recompute):
    spec, routed, sizes = tiny.spec_for(checkpoint("latent"), text_file, *FULL), moe.Experts.routed, []
    whole = tunewright.train(spec, tmp_path / "whole")
    monkeypatch.setattr(moe, "EXPERT_CHUNK_TOKENS", 100)
    monkeypatch.setattr(moe.Experts, "routed", lambda self, x, *rest: sizes.append(len(x)) or routed(self, x, *rest))
    ranks.assert_same(tunewright.train(spec.updated(f"train.recompute={recompute}"), tmp_path / "pieces"), whole)
    assert max(sizes) == 100 < whole.events("step")[0]["tokens"]


def test_the_projector_is_left_alone_without_images(checkpoint, text_file, tmp_path):
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), text_file, *FULL), tmp_path)
    assert all(name.startswith("language_model.") for name in ranks.saved(run))
    assert any("projector stays as it is" in note for note in run.events()[0]["notes"])


@pytest.mark.parametrize(
    ("name", "processes"), [("vision", 1), ("llama", 1), ("gemma2", 1), ("latent", 2), ("gemma2", 2)]
)
def test_masters_keep_updates_that_bf16_would_lose(checkpoint, text_file, tmp_path, name, processes):
    spec = tiny.spec_for(checkpoint(name, torch.bfloat16), text_file, *FULL, "train.lr=1e-6")
    exact = tunewright.train(spec, tmp_path / "exact")
    mixed = ranks.train(spec.updated("train.dtype=bfloat16", f"parallel.processes={processes}"), tmp_path / "mixed")
    for key in "loss", "grad_norm":
        got, want = ([step[key] for step in run.events("step")] for run in (mixed, exact))
        assert got == pytest.approx(want, rel=0.03) and got != pytest.approx(want, rel=1e-5)
    masters = torch.cat([x.flatten() for x in ranks.saved(mixed).values()])
    assert (masters != masters.bfloat16()).float().mean() > 0.9


def test_a_quantised_checkpoint_is_unpacked_to_be_trained(checkpoint, text_file, tmp_path):
    folder = quantise(checkpoint("latent", torch.bfloat16), tmp_path)
    full = tunewright.train(tiny.spec_for(folder, text_file, *FULL, "train.lr=0.01"), tmp_path / "full")
    adapted = tunewright.train(tiny.spec_for(folder, text_file, "train.max_steps=1"), tmp_path / "lora")
    assert full.events("step")[0]["loss"] == pytest.approx(adapted.events("step")[0]["loss"], rel=1e-5)
    report = tunewright.export(full, tmp_path / "merged", to="merged")
    assert report.distance_to_trained < 0.1 * report.distance_to_base


@pytest.mark.parametrize("name", ["latent", "llama"])
def test_a_run_answers_as_its_export_does(checkpoint, text_file, tmp_path, name):
    run = tunewright.train(tiny.spec_for(checkpoint(name), text_file, *FULL, "train.lr=0.01"), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    tuned, merged, base = (
        tunewright.ask(model, "net cash", max_new_tokens=8) for model in (run, tmp_path / "merged", checkpoint(name))
    )
    assert tuned == merged != base
    assert "of the trained matrices got a gradient" in (run.path / "report.html").read_text()
    with pytest.raises(SpecError, match="has no adapter"):
        tunewright.export(run, tmp_path / "peft", to="peft")
    with pytest.raises(SpecError, match="trained whole weights"):
        tunewright.train(tiny.spec_for(checkpoint(name), text_file, f"lora.init={run.path}"), tmp_path / "next")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.weights=nvfp4", "quantizes frozen"),
        ("full.tower=true", "vision encoder"),
        ("lora.init=x", "method=lora"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(checkpoint, text_file, tmp_path, setting, message):
    with pytest.raises(SpecError, match=message):
        tunewright.train(tiny.spec_for(checkpoint("latent"), text_file, *FULL, setting), tmp_path)
