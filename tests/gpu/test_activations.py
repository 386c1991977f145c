"""Offloaded and recomputed activations on the card, where their copies run beside the kernels."""

from contextlib import nullcontext

import pytest
import torch

import tunewright
from tunewright.weights.offload import ActivationOffloader

from support import ranks, tiny
from support.activations import TOP_K, trained_experts, values_and_gradients
from support.kernel_cases import needs_fp8
from support.oracle import relative_error

pytestmark = pytest.mark.gpu
LAYERS, TOKENS, INNER = 8, 16384, 2048  # the narrow layers run quicker than their copies, so a missing wait shows


@pytest.mark.parametrize("matmul", ["bf16", pytest.param("fp8", marks=needs_fp8)])
def test_offloading_the_experts_changes_no_bit_and_frees_memory(matmul):
    layers, x, *routing = trained_experts(LAYERS, TOKENS, 128, INNER, matmul, torch.bfloat16, "cuda")
    inputs, peaks = [x, (x.detach() * 0.5).requires_grad_(), x], []  # so that a stale buffer holds other values

    def run():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = [values_and_gradients(layers, one, *routing) for one in inputs]
        peaks.append((torch.cuda.max_memory_allocated() - before) / (TOKENS * TOP_K * INNER * 2))
        return results

    want = run()
    for saving in nullcontext, ActivationOffloader(x.device).saving:
        for layer in layers:
            layer.recompute_activation(saving)
        torch.testing.assert_close(run(), want, rtol=0, atol=0)
    kept, recomputed, offloaded = peaks  # in tensors of one layer's hidden values; FP8 keeps a copy of half the size
    assert kept - recomputed > (LAYERS - 3) / (2 if matmul == "fp8" else 1) - 1 and recomputed - offloaded > LAYERS / 2


@pytest.mark.parametrize("offload", ["experts", "true"])
def test_a_run_that_offloads_is_the_same(checkpoint, text_file, tmp_path, offload):
    """Some kernels add in no fixed order, so the measure is how far two plain runs differ."""
    settings = "method=full", "train.device=cuda", "train.lr=1e-4", "train.max_steps=2", "train.pack_tokens=150"
    spec = tiny.spec_for(checkpoint("even_vision", torch.bfloat16), text_file, *settings, "train.recompute=none")
    specs = spec, spec, spec.updated("train.recompute=expert_activation", f"train.offload={offload}")
    runs = [tunewright.train(one, tmp_path / str(number)) for number, one in enumerate(specs)]
    want, again, got = (
        torch.cat([x.flatten() for name, x in sorted(ranks.saved(run, "optimizer").items()) if name.endswith("avg")])
        for run in runs
    )
    assert runs[2].events("step")[0]["loss"] == runs[0].events("step")[0]["loss"]
    assert relative_error(got, want) <= 3 * relative_error(again, want) + 1e-6
