"""Each fast kernel in BF16 against its float32 reference, at true widths."""

import pytest
import torch

from tunewright.kernels import quantization
from tunewright.weights.matrix import CompressedMatrix, Nvfp4Matrix

from support.kernel_cases import (
    DECODING_TRUE_WIDTHS,
    FP8_TRUE_WIDTHS,
    TRUE_WIDTHS,
    Cases,
    assert_fast_equals_reference,
    forced,
    needs_fp8,
)
from support.weight_cases import KINDS, assert_round_trips, same_bits

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def give_memory_back():
    """A reference can take tens of gigabytes, and other processes may share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("lengths", [[5, 64, 1, 331, 2, 129, 507], [1]], ids=["packed", "one token"])
@pytest.mark.parametrize("case", TRUE_WIDTHS, ids=str)
def test_fast_equals_reference(case, lengths, record_property):
    function, inputs = getattr(Cases(lengths, torch.bfloat16, "cuda"), case[0])(*case[1:])
    if lengths == [1] and case[0] in ("attention", "scan"):  # some gradients are exactly zero: compare the rest
        fixed = {name: inputs.pop(name) for name in ("q", "k", "a") if name in inputs}
        whole = function

        def function(**given):
            like = next(iter(given.values())).dtype
            return whole(**given, **{name: x if name == "a" else x.to(like) for name, x in fixed.items()})

    record_property("error", assert_fast_equals_reference(function, inputs, tolerance=0.015))


@pytest.mark.parametrize("tokens", [1, 7, 128])
@pytest.mark.parametrize("case", DECODING_TRUE_WIDTHS, ids=str)
def test_the_kernels_for_few_tokens_equal_the_layers_of_training(case, tokens, record_property):
    function, inputs = getattr(Cases([tokens], torch.bfloat16, "cuda"), case[0])(*case[1:])
    record_property("error", assert_fast_equals_reference(function, inputs, tolerance=0.015))


@pytest.mark.parametrize(
    "case", [("bare_steps", 16, 6, 2688, 1856), ("two_micro_batches", "bf16", 16, 1024, 2688)], ids=str
)
def test_the_matmuls_of_gpus_before_hopper(case, monkeypatch):
    monkeypatch.setattr("tunewright.kernels.triton.tiles.architecture", lambda: 80)
    assert_fast_equals_reference(*getattr(Cases([1039], torch.bfloat16, "cuda"), case[0])(*case[1:]), tolerance=0.015)


@needs_fp8
@pytest.mark.parametrize("case", FP8_TRUE_WIDTHS, ids=str)
def test_fp8_equals_its_emulation(case, record_property):
    function, inputs = getattr(Cases([1039], torch.bfloat16, "cuda"), case[0])(*case[1:])
    record_property("error", assert_fast_equals_reference(function, inputs, tolerance=0.015))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_dequantizing_is_bit_exact(name):
    quantize, dequantize = getattr(quantization, f"quantize_{name}"), getattr(quantization, f"dequantize_{name}")
    parts = quantize(torch.randn(33, 2688, 1024, device="cuda") * torch.randn(33, 2688, 1, device="cuda").exp())
    with forced(fast=False):
        want = dequantize(*parts, torch.bfloat16)
    with forced(fast=True):
        assert torch.equal(dequantize(*parts, torch.bfloat16), want)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("in_fp8", [False, pytest.param(True, marks=needs_fp8)], ids=["bf16", "fp8"])
@pytest.mark.parametrize("shape", [(2688, 1024), (1024, 2688), (128, 128)], ids=str)
def test_a_matmul_reads_every_nvfp4_weight_exactly(shape, in_fp8, backward):
    """Each token picks out one weight for each output. There is every code and scale, and every size of a last tile."""
    sizes = torch.tensor([0, 1, 63, 64, 65, 0, 128, 129, 192, 256, 257, 384, 385, 3000, 0], device="cuda")
    count, (height, width), ends = len(sizes), shape, sizes.cumsum(0).int()
    codes = torch.randint(256, (count, height, width // 2), dtype=torch.uint8, device="cuda")
    block_scales = torch.randint(127, (count, height, width // 16), dtype=torch.uint8, device="cuda")
    stack = Nvfp4Matrix(codes, block_scales.view(torch.float8_e4m3fn), 2.0 ** -torch.arange(count, device="cuda"))
    inputs = height if backward else width
    picked = torch.arange(int(ends[-1]), device="cuda") % inputs
    x = torch.eye(inputs, dtype=torch.bfloat16, device="cuda")[picked]
    with forced(fast=False):
        values, scales, _ = stack.operand(False)
        weights = values.float() * scales[:, None, None] if in_fp8 else stack.dense(torch.float32)
    want = (weights if backward else weights.mT)[torch.repeat_interleave(sizes), picked]
    operand = quantization.Fp8Tensor(x.to(torch.float8_e4m3fn), torch.ones(len(x), device="cuda"), x.dtype)
    assert torch.equal(stack.raw_matmul(operand if in_fp8 else x, ends, backward=backward).float(), want)


@pytest.mark.parametrize("kind", KINDS)
def test_decompression_is_exact(kind):
    assert_round_trips(kind, "cuda", 0)


def test_a_stack_of_over_two_billion_weights_is_decompressed_exactly():
    stack = torch.randn(800, 2688, 1024, dtype=torch.bfloat16, device="cuda")
    compressed = CompressedMatrix.joined(map(CompressedMatrix.of, stack.split(32)), len(stack))
    assert all(same_bits(compressed.dense(torch.bfloat16), stack) for _ in range(5))
