"""The gated delta rule: its reference against transformers, and its fast version on Triton's interpreter."""

import inspect

import pytest
import torch
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import torch_chunk_gated_delta_rule

from tunewright.kernels.delta_rule import gated_delta_rule
from tunewright.kernels.sequences import SequenceBoundaries

from support.delta_rule_cases import delta_rule_case
from support.kernel_cases import outputs_and_gradients
from support.oracle import assert_near

LENGTHS = [5, 64, 1, 131, 63]


def transformers_rule(q, k, v, log_decay, beta, sequences):
    inputs = (x[None] for x in (q, k, v, log_decay, beta))
    return inspect.unwrap(torch_chunk_gated_delta_rule)(*inputs, use_qk_l2norm_in_kernel=True)[0][0]


def each_alone(rule):
    def function(*inputs):
        *tensors, sequences = inputs
        rows = zip(*(x.split(sequences.lengths) for x in tensors), strict=True)
        return torch.cat([rule(*row, SequenceBoundaries([len(row[0])], sequences.device)) for row in rows])

    return function


@pytest.mark.parametrize("rule", [transformers_rule, gated_delta_rule], ids=["transformers", "ours"])
@pytest.mark.parametrize("sizes", [(2, 6, 20, 12), (3, 3, 16, 16)], ids=str)
def test_packed_equals_each_sequence_alone(sizes, rule):
    function, inputs = delta_rule_case(LENGTHS, *sizes)
    alone = delta_rule_case(LENGTHS, *sizes, rule=each_alone(rule))[0]
    assert_near(outputs_and_gradients(function, inputs), outputs_and_gradients(alone, inputs), 1e-5)
