"""Recomputing the experts' activation, and offloading activations: what is kept, and that no value changes."""

import gc
import weakref

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import tunewright
from tunewright.errors import SpecError
from tunewright.kernels.experts import sort_by_expert
from tunewright.weights.offload import ActivationOffloader

from support import ranks, tiny
from support.activations import trained_experts, values_and_gradients
from support.kernel_cases import forced

FULL = "method=full", "train.lr=1e-3", "train.max_steps=3"
RECOMPUTE = "train.recompute=expert_activation"


@pytest.fixture
def offloaded(monkeypatch):
    """The shape of each tensor that is offloaded."""
    shapes, pack = [], ActivationOffloader._pack
    monkeypatch.setattr(ActivationOffloader, "_pack", lambda self, x: shapes.append(x.shape) or pack(self, x))
    return shapes


@pytest.mark.parametrize(("name", "method"), [("vision", "lora"), ("vision", "full"), ("gemma2", "lora")])
def test_offloading_changes_nothing(checkpoint, text_file, tmp_path, offloaded, name, method):
    spec = tiny.spec_for(checkpoint(name), text_file, *FULL, f"method={method}")
    plain = tunewright.train(spec, tmp_path / "plain")
    assert not offloaded
    ranks.assert_same(tunewright.train(spec.updated("train.offload=true"), tmp_path / "run"), plain)
    assert min(shape.numel() for shape in offloaded) >= 4096


@pytest.mark.parametrize("matmul", ["bf16", "mxfp8"])
def test_only_the_experts_hidden_values_are_offloaded(checkpoint, text_file, tmp_path, offloaded, matmul):
    spec = tiny.spec_for(checkpoint("latent"), text_file, *FULL, f"train.matmul={matmul}", "train.max_steps=2")
    plain = tunewright.train(spec, tmp_path / "plain")
    run = tunewright.train(spec.updated("train.offload=experts"), tmp_path / "run")
    assert run.spec.train.recompute == "expert_activation"
    torch.testing.assert_close(ranks.saved(run), ranks.saved(plain), rtol=0, atol=0)
    # Two layers, and MTP's at two depths; each token has three experts, whose inner width is 80.
    assert offloaded == [(3 * step["computed_tokens"], 80) for step in run.events("step") for _ in range(4)]
    offloaded.clear()
    tunewright.train(plain.spec.updated("train.offload=experts", "train.max_steps=3"), plain.path, resume=True)
    assert len(offloaded) == 4


@pytest.mark.parametrize(("matmul", "fast"), [("bf16", False), ("bf16", True), ("fp8", False), ("fp8", True)])
def test_the_activation_is_not_kept_and_no_matmul_is_repeated(monkeypatch, matmul, fast):
    (experts,), x, weights, chosen = trained_experts(1, 19, 32, 48, matmul, torch.float32, tiny.CPU)
    with forced(fast=fast):
        want, kept = values_and_gradients([experts], x, weights, chosen), []
        experts.recompute_activation(lambda _: saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x))
        torch.testing.assert_close(values_and_gradients([experts], x, weights, chosen), want, rtol=0, atol=0)
        assert kept == [(19 * 3, 48), (19, 3)]

        inputs = []
        experts.down_proj.register_forward_pre_hook(
            lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage()))
        )
        y = experts.routed(x, weights, sort_by_expert(chosen, 5))
        gc.collect()
        assert inputs[0]() is None
        y.sum().backward()
        assert len(inputs) == 1


def test_two_offloaded_tensors_at_most_are_on_the_device_and_buffers_are_reused():
    offloader, saved, held = ActivationOffloader(tiny.CPU), [], []

    def count(*_):
        held.append([number for number, one in enumerate(saved) if one() and one()._tensor is not None])

    for _ in range(2):
        x = torch.randn(7, 5, requires_grad=True) + 0
        saved.clear(), held.clear()
        for _ in range(4):
            with offloader.saving(35):
                x = x.sin()
            saved.append(offloader._latest)
            x.grad_fn.register_hook(count)
        count()
        x.sum().backward()
        assert held == [[3], [2, 3], [1, 2], [0, 1], [0]]
        assert [len(buffers) for buffers in offloader._free.values()] == [4]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("moe", RECOMPUTE, "is for method=full.*train.recompute=auto"),
        ("moe", "train.offload=experts", "train.offload=experts is for method=full"),
        ("moe", "method=full train.offload=experts train.recompute=full", "expert_activation"),
        ("dense", f"method=full {RECOMPUTE}", "Nemotron-H with routed experts"),
        ("mixtral", "method=full train.offload=experts", "Nemotron-H with routed experts"),
        ("moe", "parallel.processes=2 parallel.shard_optimizer=true", "is for method=full"),
        ("moe", "method=full parallel.shard_optimizer=true", "is for several processes"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(checkpoint, name, settings, cause):
    spec = tiny.spec_for(checkpoint(name), "", *settings.split())
    with pytest.raises(SpecError, match=cause):
        tunewright.plan_training(spec, f"{spec.parallel.processes}xH100")
