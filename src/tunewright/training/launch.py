"""`train`: starting the processes of a job."""

from collections.abc import Callable
from pathlib import Path

from tunewright.config.spec import Spec
from tunewright.distributed.watch import LastWords
from tunewright.distributed.world import ALONE, joined, launched_size, refusing_together
from tunewright.runs.folder import Event, Run
from tunewright.tracking.following import following
from tunewright.training import hardware, ranks
from tunewright.training.job import run_job
from tunewright.training.workers import train_in_workers


def train(spec: Spec, out: str | Path, *, resume: bool = False, on_event: Callable[[Event], None] | None = None) -> Run:
    """Train into the run folder `out`, calling `on_event` with each event as it is written.

    With `resume`, a run that is there continues from its latest checkpoint. Ctrl-C and SIGTERM save and return, and
    the run's last event is then "stop", not "end". Under a launcher every process calls this, and rank 0 gets the
    events; without one, it starts `parallel.processes` workers. Trackers that the environment names get the run.
    """
    with following(Run(out), on_event or (lambda event: None)) as listener:
        return train_untracked(spec, out, resume=resume, on_event=listener)


def train_untracked(
    spec: Spec, out: str | Path, *, resume: bool = False, on_event: Callable[[Event], None] | None = None
) -> Run:
    run, on_event = Run(out), on_event or (lambda event: None)
    if launched_size():
        with ranks.recording_failure(run, on_event) as last_words:
            train_as_rank(spec, run, resume, on_event, last_words)
    elif spec.parallel.processes > 1:
        with ranks.recording_failure(run, on_event):
            train_in_workers(ranks.as_asked(spec, run), run, resume, on_event)
    else:
        run_job(ranks.as_asked(spec, run), run, resume, on_event, ALONE)
    return run


def train_as_rank(spec: Spec, run: Run, resume: bool, on_event: Callable[[Event], None], last_words: LastWords) -> None:
    with refusing_together():
        device = hardware.choose_device(spec.train.device)
    with joined(device, spec.parallel.timeout, last_words) as world:
        run_job(ranks.for_launcher(spec, run, world.size), run, resume, on_event, world)
