"""The references against the equations, and the Triton kernels against the references on Triton's interpreter."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tunewright.kernels import fp8, loss
from tunewright.kernels.experts import best_experts
from tunewright.kernels.mamba import causal_conv, gradient_allocator, scan, split_columns
from tunewright.kernels.quantization import Fp8Tensor, quantize_fp8
from tunewright.kernels.sequences import SequenceBoundaries

from support.kernel_cases import Cases, assert_fast_equals_reference, forced, outputs_and_gradients, use_exact_casts
from support.oracle import assert_near

LENGTHS = [5, 64, 1, 131, 2]
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels on the GPU")


def test_scan_is_the_recurrence():
    function, inputs = Cases(LENGTHS, torch.float32, "cpu").scan(6, 5, 2, 7, state=True)

    def recurrence(xbc, dt, a, d, state):
        x, b, c = xbc.split([30, 14, 14], dim=1)
        x, (b, c) = x.view(-1, 6, 5), (m.view(-1, 2, 7).repeat_interleave(3, dim=1) for m in (b, c))
        ys, leaving = [], []
        for s, length in zip(state, LENGTHS, strict=True):
            for t in range(len(ys), len(ys) + length):
                s = (dt[t] * a).exp()[:, None, None] * s + torch.einsum("h,hp,hn->hpn", dt[t], x[t], b[t])
                ys.append(torch.einsum("hpn,hn->hp", s, c[t]) + d[:, None] * x[t])
            leaving.append(s)
        return torch.stack(ys), torch.stack(leaving)

    assert_near(outputs_and_gradients(function, inputs), outputs_and_gradients(recurrence, inputs), 1e-5)


def test_conv_is_torchs_on_each_sequence():
    x, weight, bias = torch.randn(sum(LENGTHS), 9), torch.randn(9, 4), torch.randn(9)
    alone = [F.conv1d(F.pad(part.T, (3, 0)), weight[:, None], bias, groups=9).T for part in x.split(LENGTHS)]
    assert_near(causal_conv(x, weight, bias, SequenceBoundaries(LENGTHS, x.device))[0], F.silu(torch.cat(alone)), 1e-6)


@pytest.mark.parametrize("pieces", [[70, 30], [1, 2, 97], [64, 1, 1, 34]])
def test_a_sequence_may_be_fed_in_pieces(pieces):
    x, dt, b, c = torch.randn(100, 4, 3), torch.rand(100, 4) / 9, torch.randn(100, 2, 5), torch.randn(100, 2, 5)
    a, d, weight = -torch.rand(4), torch.randn(4), torch.randn(12, 4)

    def run(lengths):
        conv_state, scan_state, outputs = torch.zeros(1, 3, 12), torch.zeros(1, 4, 3, 5), []
        for x_, dt_, b_, c_ in zip(*(m.split(lengths) for m in (x, dt, b, c)), strict=True):
            sequences = SequenceBoundaries([len(x_)], x.device)
            mixed, conv_state = causal_conv(x_.flatten(1), weight, None, sequences, conv_state)
            y, scan_state = scan(mixed.view_as(x_), dt_, a, b_, c_, d, sequences, scan_state)
            outputs.append(y)
        return {"y": torch.cat(outputs), "conv": conv_state, "scan": scan_state}

    assert_near(run(pieces), run([100]), 1e-5)


@pytest.mark.parametrize("users", [1, 2])
def test_a_slices_gradient_is_written_where_it_belongs(users):
    written = []

    class Times(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.allocate, ctx.factor = gradient_allocator(x), factor
            return x * factor

        @staticmethod
        def backward(ctx, dy):
            written.append(ctx.allocate().copy_(dy * ctx.factor))
            return written[-1], None

    x = torch.randn(3, 7, requires_grad=True)
    first, second, _ = split_columns(x, (2, 2), (1,), (2,))
    total = sum(Times.apply(first, factor).sum() for factor in (2, 3)[:users]) + second.sum()
    (one,), (again,) = (torch.autograd.grad(total, x, retain_graph=True) for _ in range(2))
    assert one.tolist() == again.tolist() == [[2 if users == 1 else 5] * 4 + [1, 0, 0]] * 3
    assert one.data_ptr() == written[0].data_ptr() != again.data_ptr()


def test_the_loss_holds_one_chunk_of_logits(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", 16)
    targets, inputs, sizes = torch.randint(91, (53,)), {"hidden": torch.randn(53, 7), "head": torch.randn(7, 91)}, []

    def chunked(hidden, head):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape) or x, lambda x: x):
            return loss.summed_cross_entropy(hidden, targets, lambda part: part @ head)

    def whole(hidden, head):
        return F.cross_entropy(hidden @ head, targets, reduction="sum")

    assert_near(outputs_and_gradients(chunked, inputs), outputs_and_gradients(whole, inputs), 1e-6)
    assert sizes and not any(91 in size for size in sizes)


@needs_triton
@interpreted
@pytest.mark.parametrize(
    "case",
    [
        ("scan", 6, 5, 2, 19, False),
        ("scan", 2, 17, 1, 7, True),
        ("conv", 1031, False),
        ("conv", 21, True, False),
        ("norm", 45, 3, True),
        ("residual", 37),
        ("experts", 7, 3, 11, 1030, True),
        ("experts", 7, 3, 11, 13, False),
        ("bare_steps", 7, 3, 40, 136),
        ("swiglu", 7, 3, 1032, False),
        ("swiglu", 7, 3, 13, False),
        ("swiglu", 7, 3, 1030, True),
        ("rotary", 3, 12, 6, False),
        ("rotary", 5, 20, 4, True),
        ("gated_norm", 3, 11),
        ("choice", 21, 6),
        ("relu_squared", 13),
        ("gated_silu", 13),
        ("loss", 5, 8201),
        ("frozen", "bf16", 0, 11, 13),
        ("frozen", "bf16", 7, 40, 136),
        ("frozen", "compressed", 7, 40, 136),
        ("frozen", "fp8", 7, 48, 24),
        ("frozen", "nvfp4", 7, 80, 136),
        ("two_micro_batches", "bf16", 7, 24, 136),
        ("decoding", 6, 5, 2, 19),
    ],
    ids=str,
)
def test_triton_equals_the_reference(case):
    cases = Cases(LENGTHS if case[0] in ("scan", "conv", "decoding") else [19], torch.float32, "cpu")
    assert_fast_equals_reference(*getattr(cases, case[0])(*case[1:]), tolerance=2e-5)


@needs_triton
@interpreted
@pytest.mark.parametrize("lengths", [[61, 1, 1, 66], [63, 2, 63], [64, 3]], ids=str)
def test_a_frozen_convolution_is_right_where_its_programs_meet(lengths):
    function, inputs = Cases(lengths, torch.float32, "cpu").conv(5, False)
    frozen = {name: inputs.pop(name) for name in ("weight", "bias")}
    assert_fast_equals_reference(partial(function, **frozen), inputs, tolerance=2e-5)


@needs_triton
@interpreted
@pytest.mark.parametrize("tokens", [1, 35])
@pytest.mark.parametrize(
    "case",
    [
        ("decoding_attention", 6, 2, 12),
        ("decoding_attention", 2, 1, 16, 70, True),
        ("decoding_linear", 1030, 21, 40),
        ("decoding_linear", 24, 70, 4),
        ("decoding_dora", 24, 70, 4, False),
        ("decoding_dora", 24, 70, 4, True),
        ("decoding_moe", "nvfp4", 9, 3, 24, 48, 272, 4),
        ("decoding_moe", "fp8", 9, 3, 24, 0, 40, 0),
        ("decoding_moe", "bf16", 9, 3, 24, 16, 40, 4),
    ],
    ids=str,
)
def test_the_kernels_for_few_tokens_equal_the_layers_of_training(case, tokens):
    assert_fast_equals_reference(*getattr(Cases([tokens], torch.float32, "cpu"), case[0])(*case[1:]), tolerance=2e-5)


@needs_triton
@interpreted
def test_a_program_of_the_scan_may_take_several_heads(monkeypatch):
    monkeypatch.setattr("tunewright.kernels.triton.mamba.architecture", lambda: 90)
    assert_fast_equals_reference(*Cases([5, 70], torch.float32, "cpu").scan(6, 5, 2, 19, True), tolerance=2e-5)


@needs_triton
@interpreted
@pytest.mark.parametrize("architecture", [80, 90], ids=["pointers", "TMA"])
def test_an_experts_tokens_may_fill_several_tiles(architecture, monkeypatch):
    monkeypatch.setattr("tunewright.kernels.triton.tiles.architecture", lambda: architecture)
    assert_fast_equals_reference(*Cases([270], torch.float32, "cpu").frozen("nvfp4", 7, 48, 16), tolerance=2e-5)
    assert_fast_equals_reference(*Cases([140], torch.float32, "cpu").bare_steps(7, 2, 8, 16), tolerance=2e-5)
    assert_fast_equals_reference(*Cases([70], torch.float32, "cpu").two_micro_batches("bf16", 7, 8, 16), tolerance=2e-5)


@needs_triton
@interpreted
def test_equal_or_broken_scores_still_choose_different_experts():
    scores = torch.tensor([0.5, -torch.inf, torch.nan, -torch.nan])[:, None].expand(-1, 5)
    with forced(fast=True):
        assert best_experts(scores, 5, torch.bfloat16).tolist() == [[0, 1, 2, 3, 4]] * 4


@pytest.mark.parametrize("count", [0, 7])
@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "nvfp4"])
def test_fp8_matmuls_are_near_exact_ones(weight_format, count):
    found = []
    for fp8_matmuls in (False, True):
        torch.manual_seed(0)
        function, inputs = Cases([19], torch.float32, "cpu").frozen(weight_format, count, 48, 80, fp8_matmuls)
        inputs["x"] *= 100 ** torch.randn(len(inputs["x"]), 1)  # each row needs a scale of its own
        inputs["x"][3] = 0
        found.append(outputs_and_gradients(function, inputs))
        found[-1]["output 0"] = found[-1]["output 0"] / inputs["x"].norm(dim=1, keepdim=True).clamp(min=1e-20)
    assert assert_near(found[1], found[0], 0.045) > 0.01


@needs_triton
@interpreted
@pytest.mark.parametrize(
    "case",
    [
        *[("frozen", weight_format, 7, 144, 48, True) for weight_format in ("bf16", "fp8", "nvfp4")],
        ("frozen", "fp8 tiles", 7, 256, 48, True),
        ("fp8_steps", 7, 3, 1030),
        ("two_micro_batches", "fp8", 7, 32, 48),
    ],
    ids=str,
)
def test_tritons_fp8_equals_the_reference(case, monkeypatch):
    use_exact_casts(monkeypatch)
    assert_fast_equals_reference(*getattr(Cases([9], torch.float32, "cpu"), case[0])(*case[1:]), tolerance=1e-3)


@needs_triton
@interpreted
def test_an_fp8_matmul_adds_an_adapter_in_a_whole_band_of_tiles_and_a_partial_one():
    x, matrix = fp8.scale_rows(torch.randn(1160, 144)), Fp8Tensor(*quantize_fp8(torch.randn(176, 144)))
    low, factor = torch.randn(1160, 32), torch.randn(32, 176)
    want = (x.values.float() * x.scales[:, None]) @ (matrix.values.float() * matrix.scales).T + low @ factor
    with forced(fast=True):
        assert_near(fp8.scaled_matmul_plus(x, matrix, low, factor, torch.full_like(want, torch.nan)), want, 1e-5)


@needs_triton
@pytest.mark.long
@pytest.mark.parametrize(
    "gpus",
    [
        pytest.param({"89": (40, 99), "90": (42, 227)}, id="Ada and Hopper"),
        pytest.param(
            {"80": (35, 163), "100": (41, 227), "120": (40, 99)}, id="A100 and Blackwell", marks=pytest.mark.slow
        ),
    ],
)
def test_every_kernel_compiles_and_fits_in_shared_memory(gpus):
    """For each architecture, `gpus` has how many kernels there are, and its KiB of shared memory."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only a profiler reads
    command = [sys.executable, "-m", "support.compile_kernels", *gpus]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [line.split() for line in result.stdout.splitlines()]
    for gpu, (kernels, shared_kib) in gpus.items():
        shared_bytes = [(name, size) for target, name, size in compiled if target == gpu]
        assert len({name for name, _ in shared_bytes}) == kernels, gpu
        assert [(gpu, name, size) for name, size in shared_bytes if int(size) > shared_kib * 1024] == []
