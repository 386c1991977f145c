"""The uploader, which sends a run to its trackers, and the functions that start one.

It is a separate process with a thread for each tracker, so nothing that a tracker does can hold training up.
`python -m tunewright.tracking.uploader follow RUN` runs until training ends, and `catch-up RUN` makes one pass.
"""

import hashlib
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tunewright.errors import RunError, SpecError, TunewrightError
from tunewright.runs import atomic
from tunewright.runs.child import Channel, Child, connect_to_parent, exit_with_parent
from tunewright.runs.folder import REPORT, TRACKING, Event, Run, is_training
from tunewright.tracking import (
    TRACKER_NAMES,
    Busy,
    Tracker,
    UploadState,
    enabled_trackers,
    is_uploaded,
    otel_exporter_names,
    run_version,
    without_secrets,
)

_CLASSES = {"mlflow": "MLflow", "wandb": "WeightsAndBiases", "tensorboard": "TensorBoard", "otel": "OpenTelemetry"}
_GRACE_SECONDS = 5  # for which training waits for the uploader at the end
_LINGER_SECONDS = 20  # for which the uploader outlives training
_LOCK_SECONDS = _LINGER_SECONDS + 5  # long enough for the uploader of an earlier attempt to end
_POLL_SECONDS = 1
_LONGEST_PAUSE = 15
_LAST_PAUSES = (1, 2, 4, 8)  # for a tracker that is busy when the run has ended
_importing = threading.Lock()  # the clients share packages, whose circular imports fail if two threads run them at once
_log = logging.getLogger("tunewright")


def track(run: Run | str | Path) -> dict[str, str | None]:
    """Upload a run to the trackers that the environment names, skipping what they have. Return each one's link."""
    run = run if isinstance(run, Run) else Run(run)
    run.spec  # noqa: B018  (this raises unless it is a run)
    if not enabled_trackers():
        names = "MLFLOW_TRACKING_URI, WANDB_PROJECT, TENSORBOARD_LOGGING_DIR or OTEL_EXPORTER_OTLP_ENDPOINT"
        raise SpecError(f"No tracker is named. Set {names}.")
    return catch_up(run, os.environ)


def catch_up(run: Run, variables: Mapping[str, str], seconds: float | None = None) -> dict[str, str | None]:
    """Do what `track` does, with these variables and within this time."""
    uploader = _Uploader(run, "catch-up", variables)
    try:
        if complaint := uploader.wait(seconds):
            raise RunError(complaint)
    finally:
        uploader.child.process.kill()
    return {name: link or None for name, (_, link) in uploader.statuses.items()}


@contextmanager
def uploading(run: Run, on_event: Callable[[Event], None]) -> Iterator[Callable[[Event], None]]:
    """Yield a listener that calls `on_event`, and that starts an uploader in the process that hears the run begin."""
    uploader = None

    def listen(event: Event) -> None:
        nonlocal uploader
        if event["event"] in ("start", "resume"):
            uploader = _follow(run, announces=True)
        on_event(event)

    try:
        yield listen
    finally:
        if uploader:
            uploader.finish()


def upload_report(run: Run) -> None:
    """Upload a tracked run's report again, if it has changed."""
    if not (run.path / TRACKING).is_dir() or is_uploaded(run, set(enabled_trackers()) - {"otel"}) or is_training(run):
        return
    if uploader := _follow(run, announces=False):
        uploader.finish()


def _follow(run: Run, announces: bool) -> "_Uploader | None":
    try:
        return _Uploader(run, "follow", os.environ, announces) if enabled_trackers() else None
    except OSError as error:
        _log.warning(f"Cannot start tracking: {error.strerror}.")
        return None


class _Uploader:
    """The parent's handle on an uploader. With `announces`, each tracker's link and errors are logged as they come."""

    def __init__(self, run: Run, mode: str, variables: Mapping[str, str], announces: bool = False) -> None:
        self._run, self._announces = run, announces
        self.statuses = dict.fromkeys(enabled_trackers(variables), ("starting", ""))
        prints = "console" in otel_exporter_names("traces", variables) + otel_exporter_names("metrics", variables)
        stderr = None if prints else subprocess.DEVNULL  # whoever reads ours would wait for the uploader too
        self.child = Child(__name__, mode, run.path.absolute(), variables=variables, stderr=stderr)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def finish(self) -> None:
        """Ask for the last pass, wait briefly for it, and warn of any tracker that is still behind."""
        self._announces = False
        with suppress(ValueError):  # it has ended, and its pipes are closed
            self.child.send("finish")
        if complaint := self.wait(_GRACE_SECONDS):
            _log.warning(f"{complaint} To catch up: tunewright track {shlex.quote(str(self._run.path))}")

    def wait(self, seconds: float | None) -> str:
        """Wait for the uploader to end. Return a message about the trackers that lack part of the run, if any do."""
        with suppress(subprocess.TimeoutExpired):
            self.child.process.wait(seconds)
            self._listener.join(0.5)  # a process that it forked may hold the pipe a little longer
        why = "It has not answered." if self.child.process.poll() is None else "Its uploader died."
        return " ".join(
            f"{TRACKER_NAMES[name]} does not have all of the run. {text if status in ('failed', 'retrying') else why}"
            for name, (status, text) in self.statuses.items()
            if status != "done"
        )

    def _listen(self) -> None:
        announced = set[tuple[str, str]]()
        for name, status, text in self.child:
            self.statuses[name] = status, text
            if self._announces and text and (name, text) not in announced:
                announced.add((name, text))
                if status == "open":
                    _log.info(f"{TRACKER_NAMES[name]}: {text}")
                elif status != "done":
                    _log.warning(f"{TRACKER_NAMES[name]} is behind, and training goes on. {text}")
        self.child.close()


# The uploader's own process


@dataclass(frozen=True)
class _Upload:
    """The work of the thread that sends a run to one tracker."""

    name: str
    run: Run
    parent: Channel
    last_pass: threading.Event
    training: bool  # whether the run goes on after the last pass
    everything: bool  # whether to send even the steps that a resume would repeat

    def keep_trying(self) -> None:
        """Start again after each error, for as long as that could help."""
        pause, last_pauses = 1, list(_LAST_PAUSES)
        while True:
            is_last = self.last_pass.is_set()
            try:
                return self._report("done", self._attempt().link)
            except Exception as error:
                cause = str(error) if isinstance(error, TunewrightError) else f"{type(error).__name__}: {error}"
                hopeless = isinstance(error, SpecError) or (is_last and not (isinstance(error, Busy) and last_pauses))
            self._report("failed" if hopeless else "retrying", " ".join(cause.split()))
            if hopeless:
                return
            if is_last:
                time.sleep(last_pauses.pop(0))
            else:
                self.last_pass.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _attempt(self) -> UploadState:
        """Connect to the tracker, and keep it up to date until the last pass."""
        run, name, tracker_class = self.run, self.name, _tracker_class(self.name)
        if not run.path.is_dir():  # taking the lock would make it again
            raise RunError(f"{run.path} has been removed.")
        lock = run.path / TRACKING / f".{name}.lock"
        with atomic.holding_lock(lock, "Another process is sending this run.", _LOCK_SECONDS):
            state = UploadState.load(run, name)
            tracker = tracker_class(run, state)
            if (destination := tracker.locate()) != state.destination:
                state.forget()
                state.destination = destination
            recheck = self.everything and name in ("mlflow", "tensorboard")  # these can tell if they have lost the run
            if self.last_pass.is_set() and state.complete == run_version(run) and not recheck:
                return state
            state.complete = None
            state.save(run, name)  # its id must be stored before any server hears of it
            try:
                tracker.open()
                state.save(run, name)
                self._report("open", state.link)
                self._send_all(tracker)
            except Exception as error:
                tracker.abandon()
                raise tracker.explain(error) from None
            state.save(run, name)
            return state

    def _send_all(self, tracker: Tracker) -> None:
        """Send the parameters, then each point as it comes, and after the last pass the report and the outcome."""
        run, state, history = self.run, tracker.state, tracker.history
        history.read()
        tracker.send_parameters()
        while True:
            final_version = run_version(run) if self.last_pass.is_set() else None
            history.read()
            for points in history.take(state.sent, self.everything):
                tracker.send(points)
                state.sent[points[-1].series] = points[-1].step
                if tracker.confirms:
                    state.save(run, self.name)
            if final_version:
                break
            self.last_pass.wait(_POLL_SECONDS)
        outcome = history.outcome(self.training)
        try:
            if (run.path / REPORT).exists():
                page = (run.path / REPORT).read_bytes()
                if (digest := hashlib.sha256(page).hexdigest()) != state.report:
                    tracker.send_report(page)
                    state.report = digest
                    if tracker.confirms:
                        state.save(run, self.name)
        finally:  # a store that refuses the report must not leave the run looking alive
            tracker.close(outcome)
        state.complete = None if history.holds_back or outcome == "running" else final_version

    def _report(self, status: str, text: str | None) -> None:
        self.parent.send([self.name, status, without_secrets(text or "")[:600]])


def _tracker_class(name: str) -> type[Tracker]:
    try:
        with _importing:
            return getattr(import_module(f"tunewright.tracking.{name}"), _CLASSES[name])
    except ModuleNotFoundError as error:
        package = "mlflow-skinny" if name == "mlflow" else f"'tunewright[{name}]'"
        raise SpecError(f"{error.name} is not installed. Run: pip install {package}") from None


def _main(mode: str, folder: str) -> None:
    run, parent, last_pass = Run(folder), connect_to_parent(), threading.Event()
    logging.disable()  # libraries quote their settings, and whatever matters is raised
    training = everything = False
    if mode == "follow":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm warns all of a job's processes, and training then saves
    else:
        exit_with_parent()
        training = is_training(run)
        everything = not training
        last_pass.set()
    uploads = [_Upload(name, run, parent, last_pass, training, everything) for name in enabled_trackers()]
    pool = futures.ThreadPoolExecutor(len(TRACKER_NAMES))
    running = [pool.submit(upload.keep_trying) for upload in uploads]
    if mode == "follow":
        parent.receive()  # this returns when training has ended or was killed
        last_pass.set()
    futures.wait(running, _LINGER_SECONDS if mode == "follow" else None)
    os._exit(0)  # a library's exit handler might wait for its server


if __name__ == "__main__":
    _main(*sys.argv[1:])
