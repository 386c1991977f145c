"""A job's status, the console and the trackers agree with the run about its best step, its speed and its notes."""

import pytest

import tunewright
from tunewright.errors import SpecError
from tunewright.runs.folder import RunWriter, best_of, validation_losses
from tunewright.service.child_tasks import vet
from tunewright.service.console.runs import summarize_run
from tunewright.service.jobs.queue import ProgressReader
from tunewright.service.jobs.schemas import Hyperparameters
from tunewright.tracking import _point

from support import tiny


def test_tied_rewards_and_steps_that_train_on_nothing(tmp_path):
    writer = RunWriter(run := tunewright.Run(tmp_path))
    writer.begin(tunewright.Spec().updated("objective=grpo"), {})
    writer.log("start", steps=3, rows=4, notes=["First."])
    for step, reward in enumerate((0.0, 0.5, 0.5, 0.25)):
        if step:
            writer.log("step", step=step, loss=0.0, tokens=0, sampled_tokens=50, seconds=0.5, equal_groups=1.0)
        writer.log("validation", step=step, loss=-reward, reward=reward)
    writer.log("end", step=3, early=False, notes=["Nothing to learn from."])

    reader = ProgressReader(run, Hyperparameters(training_type="grpo", finetuning_type="lora"))
    status, shown = reader.read(), summarize_run(run.path)
    assert status.best_step == status.verdict.step == shown["best_step"] == best_of(validation_losses(run)) == 2
    tracked = _point("train", run.events("step")[0]).values
    assert status.tokens_per_second == shown["tokens_per_s"] == tracked["tokens_per_s"] == 100
    assert reader.notes == shown["facts"]["notes"] == ["First.", "Nothing to learn from."]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("parallel.tp=2", "multiple of 2 processes"),
        ("objective=grpo parallel.processes=2 parallel.shard=2", r"samples cannot use parallel\.shard=2"),
    ],
)
def test_an_impossible_layout_fails_the_check_and_waits_for_no_gpu(checkpoint, text_file, settings, cause):
    with pytest.raises(SpecError, match=cause):
        vet(tiny.spec_for(checkpoint("llama"), text_file, *settings.split()))
