"""The gated delta rule: its reference against transformers, and its fast version on Triton's interpreter."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import torch_chunk_gated_delta_rule

from tunewright.kernels.delta_rule import delta_rule_prefill, delta_rule_step, gated_delta_rule
from tunewright.kernels.sequences import SequenceBoundaries

from support.delta_rule_cases import delta_rule_case
from support.kernel_cases import TREE_LENGTHS, TREE_PARENTS, assert_fast_equals_reference, forced, outputs_and_gradients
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


@pytest.fixture
def interpreted_fla(monkeypatch):
    """The interpreter cannot time FLA's kernels, so each takes its first configuration. Two of them need their loop
    counters to be tensors, as they are when compiled."""
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs these kernels on the GPU")
    carrying, tl = pytest.importorskip("fla.ops.common.chunk_delta_h"), pytest.importorskip("triton.language")
    monkeypatch.setattr(
        carrying, "range", lambda *ends: (tl.full((), n, tl.int32) for n in range(*ends)), raising=False
    )

    def run(tuner, *arguments, **options):
        return tuner.fn.run(*arguments, **options, **tuner.configs[0].all_kwargs())

    monkeypatch.setattr("triton.runtime.autotuner.Autotuner.run", run)


@pytest.mark.usefixtures("interpreted_fla")
@pytest.mark.parametrize(
    ("lengths", "sizes", "dtype", "tolerance"),
    [(LENGTHS, (2, 4, 20, 12), torch.float32, 1e-5), ([131], (1, 3, 128, 80), torch.float16, 2e-3)],
    ids=["packed", "wide"],
)
def test_fast_equals_reference(lengths, sizes, dtype, tolerance):
    assert_fast_equals_reference(*delta_rule_case(lengths, *sizes, dtype), tolerance)


@pytest.mark.usefixtures("interpreted_fla")
def test_fast_equals_reference_on_a_prefix_tree():
    assert_fast_equals_reference(*delta_rule_case(TREE_LENGTHS, 1, 2, 20, 12, parents=TREE_PARENTS), 1e-5)


@pytest.mark.usefixtures("interpreted_fla")
@pytest.mark.parametrize("fast", [False, True])
def test_a_step_continues_from_the_last_state_of_a_prefill(fast):
    lengths = [6, 65, 2, 131]
    function, inputs = delta_rule_case(lengths, 2, 4, 20, 12)
    is_last = torch.cat([torch.arange(length) == length - 1 for length in lengths])

    def stepped(*arguments):
        *tensors, sequences = arguments
        with forced(fast=fast):
            shorter = SequenceBoundaries([length - 1 for length in lengths], sequences.device)
            _, states = delta_rule_prefill(*(x[~is_last] for x in tensors), shorter)
        return delta_rule_step(*(x[is_last] for x in tensors), states)

    found = delta_rule_case(lengths, 2, 4, 20, 12, rule=stepped)[0](**inputs)
    torch.testing.assert_close(found, function(**inputs)[is_last], atol=1e-5, rtol=1e-4)


@pytest.mark.usefixtures("interpreted_fla")
def test_the_decay_has_an_exact_gradient_in_a_head_that_forgets_at_once():
    """That gradient is tiny, and the rounding errors of the terms that cancel in it would hide it."""
    function, inputs = delta_rule_case([70], 1, 1, 16, 16, torch.float16)
    inputs["log_decay"] -= 8
    assert_fast_equals_reference(function, inputs, 5e-3)


@pytest.mark.usefixtures("interpreted_fla")
def test_what_a_token_keeps_for_the_backward_pass():
    (function, inputs), saved = delta_rule_case([3], 1, 2, 128, 128, torch.float16), []
    with forced(fast=True), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(**{name: x.requires_grad_() for name, x in inputs.items()})
    qkv, inverses, beta, decay, scales = 4 * 128, 2 * 64, 2, 2, 2
    assert sum(x.untyped_storage().nbytes() for x in saved) == 3 * (2 * (qkv + inverses + beta) + 4 * (decay + scales))


def test_our_kernels_compile_once_and_fit_in_shared_memory():
    """On L40S and RTX 40, which have the least shared memory, and on Hopper."""
    pytest.importorskip("fla.ops")
    shared_kib = {"89": 99, "90": 227}
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    for gpu, limit in shared_kib.items():
        command = [sys.executable, "-m", "support.compile_delta_rule", gpu]
        result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        compiled = {tuple(line.split()) for line in result.stdout.splitlines()}
        assert sorted(name for name, *_ in compiled) == ["_key_gradients", "_prepare", "_value_gradients"]
        assert [(gpu, name, size) for name, size, _ in compiled if int(size) > limit * 1024] == []
