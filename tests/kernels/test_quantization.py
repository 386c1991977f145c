"""The training formats against torchao and their stated rules, and the three matmuls that are made of them."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchao.float8.float8_training_tensor import LinearMMConfig, hp_tensor_and_scale_to_float8
from torchao.float8.float8_utils import tensor_to_scale
from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, f32_to_f4_unpacked, unpack_uint4
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

from tunewright.kernels import quantization
from tunewright.kernels.quantization import fake_quantize_fp8, fake_quantize_mxfp8, fake_quantize_nvfp4

from support.kernel_cases import Cases, forced, outputs_and_gradients, use_exact_casts
from support.oracle import assert_near

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SIGNS = tuple(1 if sign == "+" else -1 for sign in "+++-+------+-+--")
FORMATS = ["fp8", "mxfp8", "nvfp4"]


def padded(x, multiple):
    return F.pad(x, (0, -x.shape[1] % multiple)).contiguous()


def their_fp8(x, element=E4M3):
    return hp_tensor_and_scale_to_float8(
        x.float(), tensor_to_scale(x, element), element, LinearMMConfig()
    ).to_original_precision()


def their_mxfp8(x):
    scales, elements = to_mx(padded(x, 32), E4M3, 32, ScaleCalculationMode.RCEIL)
    return (elements.float() * scales.float().repeat_interleave(32, 1))[:, : x.shape[1]]


def their_nvfp4(x):
    whole = per_tensor_amax_to_scale(x.abs().max().float())
    scales, codes = nvfp4_quantize(padded(x, 16), 16, whole)
    elements = f4_unpacked_to_f32(unpack_uint4(codes))
    return (elements * scales.float().repeat_interleave(16, 1) * whole)[:, : x.shape[1]]


def their_square_nvfp4(x):
    """torchao scales runs of 16. Each gets the scale of its square if the square's amax is put beside every value."""
    amax = F.max_pool2d(x.float().abs()[None], 16, ceil_mode=True)[0]
    amax = amax.repeat_interleave(16, 0).repeat_interleave(16, 1)[: len(x), : x.shape[1]]
    runs = padded(torch.stack([x.float().flatten(), amax.flatten()], 1), 16)
    return their_nvfp4(runs)[:, 0].reshape(x.shape)


def their_hadamard(x):
    rotation = get_rht_matrix(SIGNS, "cpu", torch.float32, 16)
    return (padded(x.float(), 16).unflatten(1, (-1, 16)) @ rotation).flatten(1)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype == torch.float32
    assert torch.equal(got.contiguous().view(torch.int32), want.contiguous().view(torch.int32))


@st.composite
def matrices(draw, octaves):
    """Magnitudes span so many powers of two. Rows differ in size, and BF16 values make many ties."""
    shape = draw(st.integers(1, 40)), draw(st.integers(1, 100))
    noise = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    powers = (torch.rand(shape, generator=noise) + torch.rand(shape[0], 1, generator=noise)) * octaves / 2
    x = torch.randn(shape, generator=noise).sign() * 2 ** (draw(st.integers(0, 30)) - powers)
    return x.to(draw(st.sampled_from([torch.bfloat16, torch.float32])))


@given(matrices(octaves=38), st.sampled_from([E4M3, E5M2]))
def test_fp8_is_torchaos(x, element):
    assert_same_bits(fake_quantize_fp8(x, element), their_fp8(x, element))


@given(matrices(octaves=60))
def test_mxfp8_is_torchaos(x):
    assert_same_bits(fake_quantize_mxfp8(x), their_mxfp8(x))


@given(matrices(octaves=14))  # beyond that, torchao keeps a block's scale from becoming subnormal
def test_nvfp4_is_torchaos(x):
    assert_same_bits(fake_quantize_nvfp4(x), their_nvfp4(x))
    assert_same_bits(fake_quantize_nvfp4(x, square=True), their_square_nvfp4(x))
    assert_same_bits(fake_quantize_nvfp4(x.T, square=True), fake_quantize_nvfp4(x, square=True).T)


@given(matrices(octaves=8))
def test_the_rotation_is_torchaos_and_cancels(x):
    rotated = quantization.hadamard(x)
    assert_same_bits(rotated, their_hadamard(x))
    assert_near(rotated @ rotated.T, x.float() @ x.float().T, 1e-5)


def with_unit_scales(values):
    """Each value in a block whose scale is 1, in a tensor whose scale is 1."""
    x = padded(torch.stack([values, torch.full_like(values, 6)], 1), 16)
    return torch.cat([x, torch.full((1, 16), 6.0 * 448)])


def test_e2m1_ties_go_to_even():
    ties, even = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [0, 1, 1, 2, 2, 4, 4]])
    for sign in 1, -1:
        assert torch.equal(fake_quantize_nvfp4(with_unit_scales(sign * ties))[:-1, 0], sign * even)
    near = torch.cat([ties.nextafter(ties - 1), ties.nextafter(ties + 1), torch.linspace(-6, 6, 999)])
    assert_same_bits(fake_quantize_nvfp4(with_unit_scales(near))[:-1, 0], f4_unpacked_to_f32(f32_to_f4_unpacked(near)))


def test_an_nvfp4_block_s_scale_may_be_subnormal_or_zero():
    x = torch.tensor([[448.0], [3 * 2.0**-9], [2.0**-9], [2.0**-11]]) * torch.tensor([6, -1.5, 0.5, 0])
    assert torch.equal(fake_quantize_nvfp4(x), x * torch.tensor([[1], [1], [1], [0]]))


def test_an_mxfp8_scale_rounds_up_and_stops_at_its_least():
    """The second value survives a scale of 1 but not one of 2."""
    above = torch.tensor(448.0).nextafter(torch.tensor(449.0)).item()
    x = torch.tensor([[448, 2.0**-9], [above, 2.0**-9], [2.0**-136, 2.0**-138]])
    assert fake_quantize_mxfp8(x).tolist() == [[448, 2.0**-9], [448, 0], [2.0**-136, 0]]


def test_stochastic_rounding_is_unbiased_and_seeded():
    values, draws = torch.linspace(-6, 6, 121), 2000
    x = with_unit_scales(values.repeat(draws))
    torch.manual_seed(1)
    got = fake_quantize_nvfp4(x, stochastic=True)[:-1, 0].view(draws, -1)
    grid = f4_unpacked_to_f32(torch.arange(16, dtype=torch.uint8)).unique()
    below, above = grid[torch.searchsorted(grid, values, right=True) - 1], grid[torch.searchsorted(grid, values)]
    assert ((got == below) | (got == above)).all()
    errors, variances = got.double().mean(0) - values, (above - values) * (values - below) / draws
    assert (errors.abs() <= 4.5 * variances.sqrt() + 1e-6).all()
    for weights in torch.ones_like(values), values.sign():  # neither up nor away from zero
        assert (errors * weights).sum().abs() < 4 * variances.sum().sqrt()
    torch.manual_seed(1)
    again, later = (fake_quantize_nvfp4(x[-500:], stochastic=True) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(fake_quantize_nvfp4(x[-500:], stochastic=True), again) and not torch.equal(again, later)


@pytest.mark.parametrize("name", FORMATS)
def test_extremes_stay_finite_and_faults_stay_visible(name):
    quantize, x = getattr(quantization, f"fake_quantize_{name}"), torch.randn(3, 40)
    assert not quantize(torch.zeros(3, 40)).any()
    for size in 1e-44, 1e-38, 1e-34, 1e37:
        before = x * size
        assert quantize(before).abs().max() <= 2 * before.abs().max()
    for fault in torch.inf, torch.nan:
        x[1, 7] = fault
        assert quantize(x)[1, 7].isnan()


def three_matmuls(name, x, weight, dy):
    """Each operand is quantized afresh, along the axis that is summed."""
    inputs, weights, gradients, rotate = {
        "fp8": (their_fp8, their_fp8, lambda dy: their_fp8(dy, E5M2), torch.clone),
        "mxfp8": (their_mxfp8, their_mxfp8, their_mxfp8, torch.clone),
        "nvfp4": (
            their_nvfp4,
            their_square_nvfp4,
            lambda dy: fake_quantize_nvfp4(dy, stochastic=True),
            their_hadamard,
        ),
    }[name]
    if not len(x):
        return dy, x, torch.zeros_like(weight)
    y, dx = inputs(x) @ weights(weight).T, gradients(dy) @ weights(weight.T).T
    return [result.to(x.dtype) for result in (y, dx, gradients(rotate(dy.T)) @ inputs(rotate(x.T)).T)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("experts", [0, 7])
@pytest.mark.parametrize("name", FORMATS)
def test_a_trained_matrix_takes_all_three_matmuls_in_its_format(name, experts, dtype):
    cases = Cases([45], dtype, "cpu")
    function, inputs = cases.trained(name, experts, 70, 50)
    x, weight = (inputs[key].requires_grad_() for key in ("x", "weight"))
    y = function(x, weight)
    dy = torch.randn_like(y)
    torch.manual_seed(1)
    got = y, *torch.autograd.grad(y, (x, weight), dy)

    torch.manual_seed(1)
    edges = cases.ends[:-1].tolist() if experts else []
    layers = x.detach().tensor_split(edges), weight.detach().to(dtype).view(-1, 50, 70), dy.tensor_split(edges)
    want = [
        torch.cat(parts)
        for parts in zip(*(three_matmuls(name, *one) for one in zip(*layers, strict=True)), strict=True)
    ]
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours.float().view_as(theirs), theirs.float(), 1e-6 if dtype == torch.float32 else 1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels on the card")
@pytest.mark.parametrize(("experts", "sizes"), [(0, (144, 48)), (0, (48, 144)), (6, (144, 48)), (6, (32, 144))])
def test_native_fp8_equals_its_emulation(experts, sizes, monkeypatch):
    """In float32 an element that was rounded differently would show."""
    use_exact_casts(monkeypatch)
    case = Cases([131], torch.float32, "cpu").trained("fp8", experts, *sizes)
    want = outputs_and_gradients(*case)
    torch.use_deterministic_algorithms(True, warn_only=True)  # this also fills torch.empty with NaN
    try:
        with forced(fast=True):
            assert_near(outputs_and_gradients(*case), want, 1e-6)
    finally:
        torch.use_deterministic_algorithms(False)
