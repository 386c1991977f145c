"""The warning of very large gradients."""

import random
from types import SimpleNamespace

import torch

import tunewright
from tunewright.training import checks
from tunewright.training.trainer import Trainer

from support import megatron, tiny


def warnings(caplog):
    return [message for message in caplog.messages if "the gradient norm is" in message]


def test_large_gradients_are_those_that_megatron_reports(caplog):
    theirs = megatron.core("rerun_state_machine.py", "is_unexpectedly_large")
    state, ours, rng = (
        SimpleNamespace(large_value_counts={}, max_values={}),
        checks.LargeGradients([]),
        random.Random(0),
    )
    expected = []
    for step in range(1, 201):
        norm = torch.tensor(rng.lognormvariate(0, step / 40))
        ours.check(norm.item(), step, [], "rows.jsonl")
        if True in [theirs(state, norm, threshold=10, context="grads") for _ in ("dense", "experts")]:
            expected.append(f"Step {step}")
    assert [message.partition(":")[0] for message in warnings(caplog)] == expected and len(expected) > 3


def test_a_resumed_run_names_the_rows_of_a_large_gradient_and_goes_on(
    checkpoint, text_file, tmp_path, monkeypatch, caplog
):
    def stop(event):
        if event["event"] == "step" and event["step"] == 50:
            raise tunewright.StopTraining

    def spike(trainer, reduce=Trainer._reduce_gradients):
        for one in trainer.parallel.parameters.values():
            one.gradient.mul_(1000 if trainer.step == 52 else 1)
        return reduce(trainer)

    monkeypatch.setattr(Trainer, "_reduce_gradients", spike)
    spec = tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=53", "train.batch_size=1")
    assert tunewright.train(spec, tmp_path, on_event=stop).last_step == 50
    assert tunewright.train(spec, tmp_path, resume=True).last_step == 53
    (said,) = warnings(caplog)
    assert said.startswith("Step 52:") and "lines " in said and str(text_file) in said
