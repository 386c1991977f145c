"""The fast kernels on a prefix tree, in BF16 against their float32 references."""

import json

import numpy as np
import pytest
import torch

from tunewright.benchmark.debug_model import LIGHTNING
from tunewright.data.encoder import Example
from tunewright.data.packing import make_micro_batch
from tunewright.data.prefixes import find_prefixes
from tunewright.models.registry import open_model

from support import tiny
from support.delta_rule_cases import delta_rule_case
from support.kernel_cases import TREE_LENGTHS, TREE_PARENTS, Cases, assert_fast_equals_reference, outputs_and_gradients
from support.oracle import relative_error

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)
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


def test_a_shared_step_is_as_near_to_float32_as_an_unshared_one(tmp_path, record_property):
    """The layers are dense, since rounding would change a router's choices."""
    config = LIGHTNING | {"hybrid_override_pattern": "M*M", "vocab_size": 4096, "num_nextn_predict_layers": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompts, answers = (
        np.random.default_rng(n).integers(0, 4096, (n, size), np.int32) for n, size in ((2, 500), (6, 70))
    )
    examples = [Example(np.append(prompts[n % 2], one), np.arange(570) >= 500) for n, one in enumerate(answers)]

    def gradient(dtype, prefixes=()):
        model = open_model(tmp_path, tiny.spec_for(tmp_path, "", "model.init=random"), DEVICE)
        model.load(None, dtype, DEVICE)
        model.recompute, adapters = "selective", tiny.adapt(model)
        tiny.run_batch(model, [make_micro_batch(examples, None, 0, prefixes)])
        return torch.cat([x.flatten() for x in tiny.gradients(adapters).values()])

    want, prefixes = gradient(torch.float32), find_prefixes(examples, None, 0)
    shared, unshared = (relative_error(gradient(torch.bfloat16, some), want) for some in (prefixes, ()))
    record_property("errors", (shared, unshared))
    assert all(prefixes) and shared < 1.2 * unshared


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
