"""Compressed BF16 comes back bit for bit, and takes less than 12 bits for a real model's weights."""

import sys

import pytest
import torch
from safetensors import safe_open

from tunewright.kernels.quantization import compress, decompress
from tunewright.plan.shapes import BITS
from tunewright.weights.matrix import CompressedMatrix

from support.kernel_cases import forced
from support.outside import GRANITE, hub_model
from support.weight_cases import KINDS, assert_round_trips, same_bits


def bits_each(matrix):
    return 8 * sum(part.nbytes for part in compress(matrix)) / matrix.numel()


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_is_exact(kind):
    assert_round_trips(kind, "cpu", 30)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs this kernel on the GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_is_exact(kind):
    with forced(fast=True):
        assert_round_trips(kind, "cpu", 2)


def test_every_bit_pattern_survives_in_order():
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(256, 256)
    assert same_bits(decompress(compress(patterns)), patterns)


def test_stacks_that_were_compressed_apart_can_be_joined():
    stack = KINDS["special"](torch.randn(7, 50, 99))
    joined = CompressedMatrix.joined(map(CompressedMatrix.of, stack.split(3)), 7)
    assert joined.shape == stack.shape and same_bits(joined.dense(torch.bfloat16), stack)


def test_normal_weights_take_what_the_planner_assumes_and_a_few_huge_ones_add_little():
    normal = torch.randn(4, 256, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert BITS["compressed"] - 0.1 < bits_each(normal) <= BITS["compressed"]
    normal[:, ::4, 5] = 1e9
    assert bits_each(normal) < BITS["compressed"] + 0.1


def test_real_experts_are_exact_in_less_than_twelve_bits(record_property):
    values = size = 0
    for file in hub_model(GRANITE, weights=True).glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in (name for name in tensors.keys() if name.endswith("put_linear.weight")):  # noqa: SIM118
                for experts in tensors.get_tensor(name).split(2):
                    compressed = compress(experts)
                    assert same_bits(decompress(compressed), experts), name
                    values, size = values + experts.numel(), size + sum(part.nbytes for part in compressed)
    record_property("bits", 8 * size / values)
    assert values == 24 * 32 * 3 * 512 * 1024 and 8 * size / values == pytest.approx(BITS["compressed"], abs=0.01)
