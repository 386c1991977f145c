"""The fast gated delta rule in BF16 against its float32 reference."""

import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from support.delta_rule_cases import delta_rule_case
from support.kernel_cases import assert_fast_equals_reference, outputs_and_gradients
from support.oracle import assert_near

pytestmark = pytest.mark.gpu

SIZES = 16, 32, 128, 128  # Qwen3.5-35B-A3B's


@pytest.mark.parametrize("lengths", [[5, 64, 1, 1331, 2, 129, 507], [2]], ids=["packed", "two tokens"])
def test_fast_equals_reference(lengths, record_property):
    case = delta_rule_case(lengths, *SIZES, torch.bfloat16, "cuda")
    record_property("error", assert_fast_equals_reference(*case, tolerance=0.015))


def test_new_lengths_do_not_wait_for_the_gpu():
    outputs_and_gradients(*delta_rule_case([700, 300], *SIZES, torch.bfloat16, "cuda"))  # autotuning waits
    case = delta_rule_case([65, 1, 400], *SIZES, torch.bfloat16, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs_and_gradients(*case)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_hopper_takes_the_preferred_settings():
    from tunewright.kernels.triton.delta_rule import HOPPER_SETTINGS, IS_NVIDIA_HOPPER

    if not IS_NVIDIA_HOPPER:
        pytest.skip("needs a Hopper GPU")
    outputs_and_gradients(*delta_rule_case([700, 300], *SIZES, torch.bfloat16, "cuda"))
    for kernel, settings in HOPPER_SETTINGS.items():
        assert settings.items() <= kernel.fn.best_config.all_kwargs().items()


def test_the_general_path_has_the_right_gradients():
    """On a GPU, transformers hands this function to FLA, whose backward pass ends in a kernel of its own."""

    def rule(q, k, v, log_decay, beta, sequences):
        inputs = (x[None] for x in (q, k, v, log_decay, beta))
        return torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0][0]

    function, inputs = delta_rule_case([1331], *SIZES, torch.bfloat16, "cuda", rule)
    reference = delta_rule_case([1331], *SIZES, device="cuda")[0]
    want = outputs_and_gradients(reference, {name: x.float() for name, x in inputs.items()})
    assert_near(outputs_and_gradients(function, inputs), want, 0.02)
