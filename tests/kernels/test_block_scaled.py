"""Native MXFP8 and NVFP4, on Triton's interpreter: the operands against torchao's, and the matmuls with a stand-in."""

import sys
from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F
from torchao.prototype.moe_training.kernels.mxfp8.quant import (
    torch_to_blocked_2d_K_groups,
    torch_to_blocked_2d_M_groups,
    torch_to_blocked_per_group_3d,
)
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

import tunewright
from tunewright.errors import CheckError
from tunewright.kernels import matmul as matmuls
from tunewright.kernels import triton as fast
from tunewright.kernels.quantization import fake_quantize_nvfp4

from support import scaled_mm, tiny
from support.kernel_cases import Cases, forced, outputs_and_gradients, use_exact_casts
from support.oracle import assert_near

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs this kernel on the GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, on dividing by a scale of zero
]
formats = pytest.mark.parametrize("matmul", ["mxfp8", "nvfp4"])
ENDS = torch.tensor([140, 140, 141, 205, 230], dtype=torch.int32)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    use_exact_casts(monkeypatch)
    scaled_mm.use_stand_in(monkeypatch)


def varied(*shape):
    """BF16's values make many ties."""
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).mul(4).exp2()).bfloat16().float()


def ours(x, ends, matmul, **options):
    values, scales, scale = fast.block_scaled.quantize(x, ends, matmul, torch.float32, **options)
    return values.view(torch.uint8), scales.view(torch.uint8), scale


def theirs(x, matmul):
    """The values, plain scales and float32 scale of a matrix. Blocks that only pad it have a scale of zero."""
    block = 32 if matmul == "mxfp8" else 16
    padded, whole = F.pad(x, (0, -x.shape[1] % (4 * block))).contiguous(), per_tensor_amax_to_scale(x.abs().max())
    if matmul == "mxfp8":
        scales, values = to_mx(padded, torch.float8_e4m3fn, block, ScaleCalculationMode.RCEIL)
    else:
        scales, values = nvfp4_quantize(padded, block, whole)
    is_used = padded.unflatten(1, (-1, block)).any(2)
    return values.view(torch.uint8), scales.view(torch.uint8) * is_used, whole


@formats
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_and_a_stack_are_torchaos(matmul, transposed):
    stack = varied(2, 144, 208)
    each = [theirs(x.T if transposed else x, matmul) for x in stack]
    values, scales, wholes = map(torch.stack, zip(*each, strict=True))
    one, every = (ours(x, None, matmul, transposed=transposed) for x in (stack[1], stack))
    assert torch.equal(one[0], values[1]) and torch.equal(one[1].flatten(), to_blocked(scales[1]))
    assert torch.equal(every[0], values) and torch.equal(every[1], torch_to_blocked_per_group_3d(scales))
    assert matmul == "mxfp8" or (torch.equal(every[2], wholes) and torch.equal(one[2], wholes[1:]))


@formats
def test_routed_tokens_are_torchaos(matmul):
    x = varied(230, 144)
    each = [theirs(x[start:end], matmul) for start, end in pairwise([0, *ENDS]) if start < end]
    values, scales, wholes = ours(x, ENDS, matmul)
    blocked, starts = torch_to_blocked_2d_M_groups(torch.cat([one[1] for one in each]), ENDS)
    assert torch.equal(values, torch.cat([one[0] for one in each]))
    assert torch.equal(scales[: starts[-1]], blocked[: starts[-1]])
    assert matmul == "mxfp8" or wholes[[0, 2, 3, 4]].tolist() == [one[2] for one in each]


@formats
def test_routed_tokens_along_the_summed_axis_are_torchaos(matmul):
    x, ends = varied(230, 144), fast.block_scaled.padded_ends(ENDS, matmul)
    each = [
        theirs(x[start:end].T if start < end else torch.ones(144, 1), matmul) for start, end in pairwise([0, *ENDS])
    ]
    want, plain = (torch.cat([one[part] * (expert != 1) for expert, one in enumerate(each)], 1) for part in (0, 1))
    values, scales, _ = ours(x, ENDS, matmul, transposed=True)
    blocked, starts = torch_to_blocked_2d_K_groups(plain, ends // (32 if matmul == "mxfp8" else 16))
    assert torch.equal(values[:, : want.shape[1]], want) and starts[-1] == plain.shape[1]
    assert torch.equal(scales.flatten()[: 256 * starts[-1]], blocked.flatten()[: 256 * starts[-1]])


def test_stochastic_rounding_is_unbiased_and_follows_the_seed():
    def rounded():
        values, *scales = fast.block_scaled.quantize(x, None, "nvfp4", torch.float32, stochastic=True)
        return scaled_mm.dequantized(scaled_mm.elements(values), scales)[0]

    row = torch.cat([torch.rand(4, 15) * 12 - 6, torch.full((4, 1), 6.0)], 1).flatten()
    x = row.repeat(1024, 1)
    torch.manual_seed(1)
    first, second = rounded(), rounded()
    torch.manual_seed(1)
    assert torch.equal(rounded(), first) and not torch.equal(first, second)
    assert not torch.equal(first[:128], first[128:256]) and (first - x).abs().max() < 2
    assert (first.mean(0) - row).abs().max() < 4 / 1024**0.5 < (fake_quantize_nvfp4(x) - x).abs().max()


@formats
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_output(matmul, damage):
    x = varied(5, 32)
    x[3, 7] = damage
    assert not fast.block_scaled.NativeBlocks(matmul).forward(x, varied(16, 32), None)[0][3].isfinite().any()


@formats
@pytest.mark.parametrize(
    ("case", "sizes"), [("trained", (0, 144, 48)), ("trained", (5, 48, 144)), ("two_micro_batches", (0, 16, 32))]
)
def test_the_three_matmuls_equal_their_emulation(matmul, case, sizes, monkeypatch):
    native, emulated = fast.block_scaled.NativeBlocks, matmuls._EMULATED[matmul]
    monkeypatch.setattr(fast.block_scaled, "NativeBlocks", lambda matmul: native(matmul, stochastic=False))
    monkeypatch.setitem(vars(emulated), "gradients", emulated.inputs)
    case = getattr(Cases([131], torch.float32, "cpu"), case)(matmul, *sizes)
    want = outputs_and_gradients(*case)
    torch.use_deterministic_algorithms(True, warn_only=True)  # this also fills torch.empty
    try:
        with forced(fast=True):
            assert_near(outputs_and_gradients(*case), want, 1e-5)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_process_without_tokens_gets_a_zero_gradient():
    native, weight, ends = fast.block_scaled.NativeBlocks("mxfp8"), varied(3, 16, 32), torch.zeros(3, dtype=torch.int32)
    y, saved = native.forward(torch.empty(0, 32), weight, ends)
    dx, dweight = native.backward(y, weight, ends, saved, None)
    assert (y.shape, dx.shape) == ((0, 16), (0, 32)) and torch.equal(dweight, 0 * weight)


def unswizzled(a, b, scales_a, *others, **options):
    scales_a = [scales_a[0].view(-1, 4, 4).mT.reshape(scales_a[0].shape), *scales_a[1:]]
    return scaled_mm.scaled_grouped_mm(a, b, scales_a, *others, **options)


def unavailable(*operands, **options):
    raise NotImplementedError("This build lacks the kernel.")


@formats
def test_the_check_passes_right_matmuls_and_no_others(matmul, monkeypatch):
    matmuls.check_native(matmul, (2, 16, 48), torch.float32, tiny.CPU)
    for broken, message in (unswizzled, "differ from their emulation"), (unavailable, "lacks the kernel"):
        monkeypatch.setattr(F, "scaled_grouped_mm", broken)
        with pytest.raises(CheckError, match=message):
            matmuls.check_native(matmul, (2, 16, 48), torch.float32, tiny.CPU)


def test_a_run_trains_natively_or_stops_before_its_first_step(checkpoint, text_file, tmp_path, monkeypatch):
    exceptions = {"train.matmul_exceptions": {"first:1": "bf16", "o_proj": "mxfp8"}}
    spec = tiny.spec_for(checkpoint("llama"), text_file, "method=full", "train.max_steps=2", "train.batch_size=1")
    spec = spec.updated(exceptions, "train.lr=1e-3", "train.save=false")
    emulated = tunewright.train(spec, tmp_path / "emulated")
    for module in "tunewright.kernels.matmul", "tunewright.models.base":
        monkeypatch.setattr(f"{module}.is_native", lambda matmul, weight, dtype: matmul != "bf16")
    native = tunewright.train(spec, tmp_path / "native")
    assert "mxfp8 (native)" in native.events("start")[0]["notes"][-1]
    got, want = ([(step["loss"], step["grad_norm"]) for step in run.events("step")] for run in (native, emulated))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)

    monkeypatch.setattr(F, "scaled_mm", lambda *given, **options: 1.02 * scaled_mm.scaled_mm(*given, **options))
    with pytest.raises(CheckError, match=r"MXFP8 matmuls .* by 2\.0% in the output"):
        tunewright.train(spec, tmp_path / "wrong")
    assert not tunewright.Run(tmp_path / "wrong").events("step")
