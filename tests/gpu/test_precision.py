"""Low-precision training on the card: native matmuls against their emulation, and emulation against the CPU's."""

from functools import partial

import pytest
import torch

import tunewright
from tunewright.kernels import quantization
from tunewright.kernels.matmul import check_native, is_native

from support import scaled_mm, tiny
from support.kernel_cases import Cases, forced, needs_fp8, outputs_and_gradients
from support.oracle import assert_near

pytestmark = pytest.mark.gpu


@needs_fp8
@pytest.mark.parametrize(
    ("tokens", "experts", "inputs", "outputs"),
    [
        (1039, 0, 4096, 18560),
        (8192, 0, 2688, 10304),
        (1, 0, 5376, 4096),
        (1039, 16, 1024, 2688),
        (1039, 16, 1856, 2688),
        (1, 16, 2688, 1856),
        (20011, 16, 2688, 1856),  # long sums
    ],
)
def test_native_fp8_equals_its_emulation(tokens, experts, inputs, outputs, record_property):
    case = Cases([tokens], torch.bfloat16, "cuda").trained("fp8", experts, inputs, outputs)
    assert is_native("fp8", case[1]["weight"], torch.bfloat16)
    with forced(fast=False):
        want = outputs_and_gradients(*case)
    record_property("error", assert_near(outputs_and_gradients(*case), want, 0.01))


@needs_fp8
@pytest.mark.parametrize("experts", [0, 16])
def test_native_fp8_adds_to_an_earlier_gradient(experts):
    case = Cases([1039], torch.bfloat16, "cuda").two_micro_batches("fp8", experts, 1024, 2688)
    with forced(fast=False):
        want = outputs_and_gradients(*case)
    assert_near(outputs_and_gradients(*case), want, 0.01)


@needs_fp8
@pytest.mark.parametrize("element", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_native_operands_are_the_quantiser_s(element):
    from tunewright.kernels.triton.matmul import quantize_rows

    x = (torch.randn(1039, 1856, device="cuda") * torch.randn(1039, 1, device="cuda").mul(3).exp()).bfloat16()
    got, want = quantize_rows(x, None, element), quantization.fake_quantize_fp8(x.cpu(), element)
    torch.testing.assert_close((got.straight.float() * got.units).cpu(), want, rtol=3e-7, atol=0)
    assert torch.equal(got.transposed.float(), torch.nn.functional.pad(got.straight.float().T, (0, 1)))


@needs_fp8
@pytest.mark.parametrize("matmul", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(10304, 2688), (16, 1856, 2688)], ids=str)
def test_block_scaled_matmuls_equal_their_emulation(matmul, shape, monkeypatch):
    """Before Blackwell, only the kernel that quantizes the operands is real."""
    if not is_native(matmul, torch.empty(shape, device="cuda"), torch.bfloat16):
        scaled_mm.use_stand_in(monkeypatch)
    check_native(matmul, shape, torch.bfloat16, torch.device("cuda"))


@needs_fp8
@pytest.mark.parametrize("transposed", [False, True])
def test_block_scaled_operands_are_the_quantiser_s(transposed):
    from tunewright.kernels.triton.block_scaled import quantize

    def rounded(matmul, **options):
        values, *scales = quantize(x, None, matmul, x.dtype, transposed=transposed, **options)
        scales = [scale for scale in scales if scale is not None]
        return scaled_mm.dequantized(scaled_mm.elements(values), scales)[0][:, : operand.shape[1]]

    x = (torch.randn(1039, 1856, device="cuda") * torch.randn(1039, 1, device="cuda").exp()).bfloat16()
    operand = x.T if transposed else x
    assert torch.equal(rounded("mxfp8"), quantization.fake_quantize_mxfp8(operand))
    assert torch.equal(rounded("nvfp4", square=True), quantization.fake_quantize_nvfp4(operand, square=True))
    assert torch.equal(rounded("nvfp4"), quantization.fake_quantize_nvfp4(operand))
    assert_near(sum(rounded("nvfp4", stochastic=True) for _ in range(64)) / 64, operand, 0.03)


@pytest.mark.parametrize(
    "quantise",
    [
        quantization.fake_quantize_fp8,
        quantization.fake_quantize_mxfp8,
        quantization.fake_quantize_nvfp4,
        partial(quantization.fake_quantize_nvfp4, square=True),
    ],
)
def test_the_quantisers_give_the_cpu_s_bits(quantise):
    x = (torch.randn(333, 1000) * torch.randn(333, 1).mul(3).exp()).bfloat16()
    assert torch.equal(quantise(x.cuda()).cpu(), quantise(x))


@pytest.mark.parametrize("matmul", [pytest.param("fp8", marks=needs_fp8), "mxfp8", "nvfp4"])
def test_the_card_follows_the_cpu_and_says_what_it_got(checkpoint, text_file, tmp_path, matmul):
    settings = "method=full", "train.lr=1e-3", "train.max_steps=4", f"train.matmul={matmul}"
    spec = tiny.spec_for(checkpoint("latent"), text_file, *settings, "train.recompute=selective")
    cpu, card = (tunewright.train(spec.updated(f"train.device={name}"), tmp_path / name) for name in ("cpu", "cuda"))
    got, want = ([step["loss"] for step in run.events("step")] for run in (card, cpu))
    assert got == pytest.approx(want, rel=0.03)
    has_native = matmul == "fp8" or torch.cuda.get_device_capability() >= (10, 0)
    assert any(not kind["emulated"] for kind in card.events("start")[0]["products"]) == has_native
