"""The fast kernels on a prefix tree, in BF16 against their float32 references."""

import pytest
import torch

from support.delta_rule_cases import delta_rule_case
from support.kernel_cases import TREE_LENGTHS, TREE_PARENTS, Cases, assert_fast_equals_reference, outputs_and_gradients

pytestmark = pytest.mark.gpu

LENGTHS = [1000, *TREE_LENGTHS[1:]]  # long enough for cuDNN
MAMBA = [("scan", 128, 64, 8, 128, False), ("conv", 10240, False)]
ATTENTION = [(32, 2, 128, True), (16, 2, 256, True), (64, 8, 64, True, 128, True)]


def cases():
    return Cases(LENGTHS, torch.bfloat16, "cuda", TREE_PARENTS)


@pytest.mark.parametrize("case", MAMBA, ids=str)
def test_mamba(case, record_property):
    record_property("error", assert_fast_equals_reference(*getattr(cases(), case[0])(*case[1:]), tolerance=0.015))


@pytest.mark.parametrize("kernel", ["default", "flash"])
@pytest.mark.parametrize("sizes", ATTENTION, ids=str)
def test_attention(sizes, kernel, monkeypatch, record_property):
    if kernel == "flash":
        monkeypatch.setattr("tunewright.kernels.attention._HAS_CUDNN", False)
    record_property("error", assert_fast_equals_reference(*cases().attention(*sizes), tolerance=0.015))


def test_the_delta_rule(record_property):
    case = delta_rule_case(LENGTHS, 16, 32, 128, 128, torch.bfloat16, "cuda", parents=TREE_PARENTS)
    record_property("error", assert_fast_equals_reference(*case, tolerance=0.015))


@pytest.mark.parametrize("case", [*MAMBA, ("attention", *ATTENTION[0])], ids=str)
def test_a_new_tree_does_not_wait_for_the_gpu(case):
    first, second = (getattr(cases(), case[0])(*case[1:]) for _ in range(2))
    outputs_and_gradients(*first)  # compiling may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs_and_gradients(*second)
    finally:
        torch.cuda.set_sync_debug_mode("default")
