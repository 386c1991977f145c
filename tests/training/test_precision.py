"""Whole runs in FP8, MXFP8 and NVFP4, and the exceptions to a format."""

import json
from collections import Counter

import pytest
import torch

import tunewright
from tunewright.benchmark.debug_model import super_vl_config
from tunewright.errors import RunError, SpecError
from tunewright.kernels.matmul import _Emulated
from tunewright.models.registry import read_shape
from tunewright.training.planning import plan_training

from support import ranks, tiny

FULL = "method=full", "train.lr=1e-3", "train.max_steps=2", "train.batch_size=2"
MIXED = "train.matmul=nvfp4", "train.matmul_exceptions={last:1: bf16, in_proj: fp8, out_proj: mxfp8}"


def figures(run):
    return [step[key] for step in run.events("step") for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(("name", "matrices"), [("vision", 31), ("qwen2", 14)])
def test_each_format_follows_bf16_and_says_that_it_is_emulated(
    checkpoint, image_file, text_file, tmp_path, name, matrices
):
    spec = tiny.spec_for(checkpoint(name), image_file if name == "vision" else text_file, *FULL, "train.max_steps=1")
    exact = tunewright.train(spec, tmp_path / "bf16")
    assert "products" not in exact.events("start")[0]
    for matmul, tolerance in ("fp8", 0.05), ("mxfp8", 0.05), ("nvfp4", 0.2):
        run = tunewright.train(spec.updated(f"train.matmul={matmul}"), tmp_path / matmul)
        assert figures(run) == pytest.approx(figures(exact), rel=tolerance)
        assert figures(run) != pytest.approx(figures(exact), rel=1e-4)
        (start,) = run.events("start")
        assert start["products"] == [{"format": matmul, "emulated": True, "matrices": matrices}]
        assert f"{matrices} in {matmul} (emulated)" in start["notes"][-1]


@pytest.mark.parametrize(("name", "matrices"), [("latent", 31), ("qwen2", 14)])
def test_validation_too_takes_every_product_in_its_format(checkpoint, text_file, name, matrices, monkeypatch):
    """Without gradients, a layer with a bias has another way to multiply."""
    model, (examples, pack) = tiny.load(checkpoint(name)), tiny.packer(checkpoint(name), text_file)
    model.requires_grad_().set_matmul_formats(tiny.spec_for("", "", "train.matmul=mxfp8").train)
    seen, forward = [], _Emulated.forward
    monkeypatch.setattr(_Emulated, "forward", lambda *given: seen.append(1) or forward(*given))
    with torch.no_grad():
        model.logits(model(pack(examples[:1]), model.has_mtp).hidden)
    assert len(seen) == matrices


def test_the_first_matching_exception_wins(checkpoint):
    exceptions = {"first:1": "fp8", "q_proj": "mxfp8", "last:2": "bf16", "experts.up_proj": "mxfp8", "mtp": "fp8"}
    spec = tiny.spec_for(checkpoint("vision"), "", *FULL, "train.matmul=nvfp4", {"train.matmul_exceptions": exceptions})
    model = tiny.load(checkpoint("vision")).requires_grad_()
    model.set_matmul_formats(spec.train)
    got = {name.removeprefix("language_model."): matmul for name, (matmul, _) in model.matmul_formats().items()}
    want = {  # the layers are MEM*E, and MTP's are *E
        "backbone.layers.0.mixer.out_proj": "fp8",
        "backbone.layers.1.mixer.experts.up_proj": "mxfp8",
        "backbone.layers.1.mixer.shared_experts.up_proj": "nvfp4",
        "backbone.layers.1.mixer.fc1_latent_proj": "nvfp4",
        "backbone.layers.2.mixer.in_proj": "nvfp4",
        "backbone.layers.3.mixer.q_proj": "mxfp8",
        "backbone.layers.3.mixer.k_proj": "bf16",
        "backbone.layers.4.mixer.experts.up_proj": "bf16",
        "mtp.layers.0.eh_proj": "fp8",
        "mtp.layers.0.mixer.q_proj": "mxfp8",
        "mtp.layers.1.mixer.experts.down_proj": "fp8",
    }
    assert want.items() <= got.items()
    assert model.lm_head.weight.matmul == model.projector.linear_1.weight.matmul == "bf16"

    shape = read_shape(checkpoint("vision") / "config.json", spec, print).with_matmul_formats(spec)
    planned = Counter(matrix.matmul for block in shape.blocks.elements() for matrix in block.matrices)
    assert all(planned[matmul] == Counter(got.values())[matmul] for matmul in ("fp8", "mxfp8", "nvfp4"))


def test_recomputing_and_resuming_change_no_bit(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("latent"), text_file, *FULL, *MIXED, "train.save_every=1", "train.recompute=none")
    run = tunewright.train(spec, tmp_path)
    straight, weights = figures(run), ranks.saved(run)
    for changes in (), ("train.recompute=selective",), ("train.recompute=full",):
        (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
        tunewright.train(spec.updated(*changes), tmp_path, resume=True)
        assert run.events("resume") and figures(run) == straight
        torch.testing.assert_close(ranks.saved(run), weights, rtol=0, atol=0)
    reordered = dict(reversed(spec.train.matmul_exceptions.items()))
    with pytest.raises(RunError, match="in the order"):
        tunewright.train(spec.updated({"train.matmul_exceptions": reordered}), tmp_path, resume=True)


@pytest.mark.parametrize(
    "layout",
    [
        "processes=4 tp=2 pp=2 ep=2",
        *(
            pytest.param(layout, marks=pytest.mark.exhaustive)
            for layout in ("processes=2 shard=2", "processes=2 cp=2", "processes=8 tp=2 cp=2 pp=2 ep=2")
        ),
    ],
)
def test_a_layout_changes_only_the_rounding_and_resumes_exactly(checkpoint, image_file, tmp_path, layout):
    """Over the few supervised tokens of two rows, NVFP4's rounding alone would move the loss by several percent."""
    spec = tiny.spec_for(
        checkpoint("even_vision"), image_file, *FULL, *MIXED, "train.save_every=1", "train.batch_size=6"
    )
    alone = tunewright.train(spec, tmp_path / "alone")
    spec = spec.updated(*(f"parallel.{setting}" for setting in layout.split()), "train.recompute=selective")
    spread = ranks.train(spec, tmp_path / "spread")
    straight, weights = figures(spread), ranks.saved(spread)
    assert straight[::2] == pytest.approx(figures(alone)[::2], rel=0.03)
    assert straight[1::2] == pytest.approx(figures(alone)[1::2], rel=0.1)
    assert spread.events("start")[0]["products"] == alone.events("start")[0]["products"]
    (spread.path / "latest_checkpointed_iteration.txt").write_text("1")
    assert figures(ranks.train(spec, spread.path, resume=True)) == straight and spread.events("resume")
    torch.testing.assert_close(ranks.saved(spread), weights, rtol=0, atol=0)


@pytest.mark.exhaustive
def test_mxfp8_s_forward_pass_does_not_depend_on_where_tokens_are(checkpoint, image_file, tmp_path):
    """Its blocks lie within a token, but for those of dW."""
    spec = tiny.spec_for(checkpoint("even_vision"), image_file, *FULL, "train.matmul=mxfp8", "train.max_steps=1")
    alone = tunewright.train(spec, tmp_path / "alone")
    spread = ranks.train(spec.updated({"parallel": {"processes": 4, "cp": 2, "pp": 2, "ep": 2}}), tmp_path / "spread")
    (loss, norm), (one_loss, one_norm) = figures(spread), figures(alone)
    assert loss == pytest.approx(one_loss, rel=1e-4) and norm == pytest.approx(one_norm, rel=0.01)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("moe", ["train.matmul=mxfp8"], "mxfp8 is for method=full"),
        ("moe", ["train.matmul=fp8", "train.matmul_exceptions.q_proj=bf16"], "exceptions is for method=full"),
        ("moe", [*FULL, "train.matmul_exceptions.mtp=fp8"], "'mtp' matches nothing.*in_proj"),
        ("moe", [*FULL, *MIXED, "train.matmul_exceptions.gate=bf16"], "'gate' matches nothing"),
        ("moe", [*FULL, *MIXED, "train.matmul_exceptions.lm_head=fp8"], "'lm_head' matches nothing"),
        ("gemma2", [*FULL, "train.matmul=nvfp4"], "this job has none"),
        ("vision", [*FULL, "train.matmul=fp8", "full.language=false"], "this job has none"),
    ],
)
def test_what_would_have_no_effect_is_refused(checkpoint, text_file, image_file, tmp_path, name, settings, message):
    spec = tiny.spec_for(checkpoint(name), image_file if name == "vision" else text_file, *settings)
    with pytest.raises(SpecError, match=message):
        tunewright.train(spec, tmp_path)
    with pytest.raises(SpecError, match=message):
        plan_training(spec.updated({"data.path": ""}), "H100")


def test_a_plan_knows_what_its_card_emulates(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(super_vl_config("M*E")["llm_config"] | {"n_routed_experts": 64}))
    spec = tiny.spec_for(
        tmp_path, "", "method=full", "train.mtp_weight=0", "train.pack_tokens=4096", "train.recompute=none"
    )
    exact, native, emulated, old = (
        plan_training(spec.updated(f"train.matmul={matmul}"), gpu)
        for matmul, gpu in (("bf16", "H200"), ("fp8", "H200"), ("mxfp8", "H200"), ("fp8", "A100"))
    )
    says = [any("emulated" in note for note in plan.notes) for plan in (exact, native, emulated, old)]
    assert says == [False, False, True, True]
    assert native.hours < exact.hours and emulated.peak_gib > exact.peak_gib
    for gpu, emulates in ("B200", False), ("GB300", False), ("RTX PRO 6000", True):  # the last only for its experts
        notes = " ".join(plan_training(spec.updated("train.matmul=nvfp4"), gpu).notes)
        assert ("emulated" in notes, "never been timed" in notes) == (emulates, not emulates)
