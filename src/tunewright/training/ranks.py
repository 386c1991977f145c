"""What a job of several processes needs around its training: a layout for their number, and a record if it fails."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from tunewright.config import hub
from tunewright.config.spec import UNSET_LAYOUT, Spec, settings
from tunewright.distributed.watch import LastWords
from tunewright.distributed.world import show
from tunewright.errors import SpecError, TunewrightError
from tunewright.launch.seat import follows
from tunewright.runs.folder import Event, Run, RunWriter, locked
from tunewright.training import planning
from tunewright.training.report import write_run_report

_log = logging.getLogger("tunewright")


def for_launcher(spec: Spec, run: Run, size: int) -> Spec:
    """The launcher's number of processes wins."""
    if spec.parallel.processes == size:
        return as_asked(spec, run)
    if spec.parallel.processes > 1:
        _log.warning(f"parallel.processes is {spec.parallel.processes}, but the job has {size}, and uses those.")
    spec = spec.updated({"parallel.processes": size})
    return spec.updated(UNSET_LAYOUT) if _has_stale_layout(spec, run) else spec


def as_asked(spec: Spec, run: Run) -> Spec:
    """A stored layout is kept for another number of processes, if it can work."""
    if _has_stale_layout(spec, run):
        try:
            check_layout(spec)
        except SpecError:
            return spec.updated(UNSET_LAYOUT)
    return spec


def check_layout(spec: Spec) -> None:
    planning.check_layout(spec, hub.locate(spec.model, weights=False))


def _has_stale_layout(spec: Spec, run: Run) -> bool:
    """Whether it is the one that the run stored, for another number of processes."""
    if not run.exists() or run.spec.parallel.processes == spec.parallel.processes:
        return False
    stored, given = settings(run.spec), settings(spec)
    return all(stored[key] == given[key] for key in UNSET_LAYOUT)


@contextmanager
def recording_failure(run: Run, on_event: Callable[[Event], None]) -> Iterator[LastWords]:
    """Give the run its `error` event if rank 0 could not, being stuck, dead, or ignorant of the cause."""
    since = time.time()

    def last_words(error: TunewrightError) -> None:
        _log_error(run, since, error, holds_lock=not follows())
        show(error)

    try:
        yield last_words
    except TunewrightError as error:
        if event := _log_error(run, since, error, holds_lock=False):
            on_event(event)
        raise


def _log_error(run: Run, since: float, error: TunewrightError, holds_lock: bool) -> Event | None:
    """A run that this attempt never began is left alone, and so is one that another process holds."""
    event = None
    with suppress(TunewrightError, OSError):
        events = [] if error.echo else [event for event in run.events() if event["time"] >= since]
        if events and events[-1]["event"] not in ("end", "stop", "error"):
            with nullcontext() if holds_lock else locked(run.path):
                step = max(event.get("step", 0) for event in events)
                event = RunWriter(run).log("error", step=step, message=str(error))
                write_run_report(run)
    return event
