"""Reading runs for the console: finding their folders, and summarizing their events as progress and curves.

A request names a run by a key, `job/ID` or `folder/PATH`, which can reach nothing outside the home and `--runs`.
"""

import json
import os
import re
import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from tunewright.errors import RunError, TunewrightError
from tunewright.runs.folder import (
    EACH_REWARD,
    EVENTS,
    REPORT,
    SAMPLING_FIGURES,
    SPEC,
    Event,
    EventTail,
    Measure,
    Run,
    Verdict,
    best_of,
    has_rewards,
    is_claimed,
    is_training,
    measured,
    numbers_of,
    timed_tokens,
)
from tunewright.service.api import NotFound
from tunewright.service.server import Settings

_MAX_DEPTH = 4
_RUNS_KEPT = 32
_FIRST_BYTES, _LAST_BYTES, _READ_BYTES = 2**20, 2**15, 2**18
_ENDINGS = {"end": "completed", "stop": "stopped", "error": "failed"}
_FACTS = ("device", "storage", "world_size", "rows", "parameters", "parameters_trained", "notes")
_RECENT_STEPS = 50
_SILENT_SECONDS, _SILENT_STEPS, _LATE_STEPS = 600, 10, 3
MAX_POINTS = 500
_METRICS = ("loss", "grad_norm", "lr", "peak_gib", "mtp_loss", "reward_margin", "reward_accuracy", "kl")
_SAMPLING_METRICS = (*SAMPLING_FIGURES, "equal_groups", "sampler_kl")
_WITH_REWARDS = {"loss": "policy_loss", "kl": "reference_kl"}  # these then mean something else, and get other charts
_PREFIXES = {"step": "", "validation": "validation_"}  # of a curve's name, by the kind of event
Point = tuple[int, float, float, float]  # a bucket's last step, and its mean, lowest and highest value


def run_folder(key: str, settings: Settings) -> Path:
    """Return the folder that a key names. A job's folder exists only once it has started."""
    kind, _, name = key.partition("/")
    if kind == "job" and re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
        return settings.home / "jobs" / name / "run"
    if kind == "folder" and settings.runs:
        path = Path(os.fsdecode(unquote_to_bytes(name)))
        if not (path.anchor or ".." in path.parts) and _is_run(settings.runs / path):
            return settings.runs / path
    raise NotFound("There is no such run.")


def find_runs(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the key and folder of each run under `root`, which may itself be one."""
    for place, names, _ in os.walk(root):
        folder = Path(place)
        path = folder.relative_to(root)
        if found := _is_run(folder):
            yield f"folder/{quote(os.fsencode(path))}", folder
        names[:] = [] if found or len(path.parts) == _MAX_DEPTH else [name for name in names if name[0] != "."]


def _is_run(folder: Path) -> bool:
    """Return whether the folder is a run with no symbolic link on the way to any file that we read."""
    try:
        unlinked = all((file := folder / name).resolve() == file for name in (SPEC, EVENTS, REPORT))
        return unlinked and (folder / SPEC).is_file()
    except (OSError, RuntimeError, ValueError):
        return False


class RunHistory:
    """A run's progress and curves. It reads all the events once, and after that only the new ones."""

    def __init__(self, folder: Path) -> None:
        self._run, self._lock = Run(folder), threading.Lock()
        self._forget()

    def describe(self) -> dict[str, Any]:
        with self._lock, _explaining_damage():
            try:
                if not (self._run.path / EVENTS).exists():  # it may have been deleted
                    self._forget()
                while self._read_piece():
                    pass
                details = {"curves": self._curves.points(), "sampled": self._progress.sampled}
                return _finite(self._progress.describe() | details)
            except Exception:
                self._forget()
                raise

    def _read_piece(self) -> bool:
        events, rewound = self._tail.read(_READ_BYTES)
        if rewound:
            self._progress, self._curves = RunProgress(self._run), Curves()
        for event in events:
            self._progress.add(event)
        self._curves.extend(events)
        return bool(events)

    def _forget(self) -> None:
        self._tail, self._progress, self._curves = EventTail(self._run), RunProgress(self._run), Curves()


run_history = lru_cache(_RUNS_KEPT)(RunHistory)


def summarize_run(folder: Path) -> dict[str, Any]:
    """Describe a run from the two ends of its events, so that listing long runs is quick.

    A completed run also gets a verdict.
    """
    progress, file = RunProgress(Run(folder)), folder / EVENTS
    with _explaining_damage():
        if file.exists():
            with file.open("rb") as stream:
                first, size = stream.readline(_FIRST_BYTES), file.stat().st_size
                stream.seek(max(len(first), size - _LAST_BYTES))
                last_bytes = _READ_BYTES if b'"cut_off"' in stream.read() else _LAST_BYTES  # answers make a long line
                stream.seek(len(first))
                if size > len(first) + last_bytes:
                    stream.seek(size - last_bytes)
                    stream.readline()
                events = [json.loads(line) for line in (first + stream.read()).split(b"\n")[:-1]]
            has_ended = any(event["event"] == "end" for event in events)
            validations = _validations(file, size, file.stat().st_mtime_ns) if has_ended else []
            for event in (*validations, *events):
                if has_ended or event["event"] != "validation" or size <= len(first) + last_bytes:
                    progress.add(event)
        return _finite(progress.describe())


@lru_cache(4096)
def _validations(file: Path, *version: int) -> list[Event]:
    with file.open("rb") as stream:
        events = [json.loads(line) for line in stream if b'"validation"' in line and line.endswith(b"\n")]
    return [event for event in events if event["event"] == "validation"]


def _finite(description: dict[str, Any]) -> dict[str, Any]:
    """Raise `ValueError` on NaN, which training never records and a browser cannot parse."""
    json.dumps(description, allow_nan=False)
    return description


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"This run's {EVENTS} cannot be read: {error.strerror}.") from None
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise RunError(f"This run's {EVENTS} is damaged: a line of it is not an event.") from None


class RunProgress:
    """Where a run stands. It needs only the run's first event, its validations and its latest events."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._start: Event = {}
        self._last: Event = {}
        self._began: float | None = None
        self._loss: float | None = None
        self._validations: dict[int, float] = {}  # the loss, by step
        self._step = 0
        self._measure: Measure = "loss"
        self._figures: dict[str, float] = {}  # of the latest step's answers
        self.sampled: list[Event] = []  # the first and the latest step that kept answers
        self._recent = deque[Event](maxlen=_RECENT_STEPS)

    def add(self, event: Event) -> None:
        kind, self._last = event["event"], event
        if has_rewards(event):
            self._measure = "reward"
        if kind == "validation":
            self._validations[int(event["step"])] = float(event["loss"])
        elif kind == "step":
            self._step, self._loss = int(event["step"]), float(event["loss"])
            self._recent.append(event)
            self._figures = {name: float(event[name]) for name in SAMPLING_FIGURES if name in event}
            if event.get("answers"):
                self.sampled[1:] = [{"step": self._step, "answers": event["answers"]}]
        elif kind in ("start", "resume"):
            self._start, self._began = event, self._began or event["time"]
            self._recent.clear()  # the pause is no part of the pace
        elif kind == "end" and "notes" in event:
            self._start = self._start | {"notes": [*self._start.get("notes", ()), *event["notes"]]}

    def describe(self) -> dict[str, Any]:
        steps, pace, state = self._start.get("steps"), self._seconds_per_step(), self._state()
        busy = state not in ("killed", "silent") and sum(event["seconds"] for event in self._recent)
        return self._verdict() | {
            "state": state,
            "step": self._step,
            "steps": steps,
            "loss": self._loss,
            "measure": self._measure,
            **self._figures,
            "tokens_per_s": sum(timed_tokens(event) for event in self._recent) / busy if busy else None,
            "resumed_from": self._start.get("step") if self._start.get("event") == "resume" else None,
            "seconds_left": (steps - self._step) * pace if state == "running" and steps and pace else None,
            "began": self._began,
            "updated": self._last.get("time"),
            "error": self._last.get("message") if state == "failed" else None,
            "facts": {name: self._start[name] for name in _FACTS if name in self._start},
        }

    def _verdict(self) -> dict[str, Any]:
        before, verdict = self._validations.get(0), None
        step = best_of({step: loss for step, loss in self._validations.items() if step})
        best = self._validations[step] if step else None
        if before is not None and best is not None and step:
            with suppress(TunewrightError):  # its spec is damaged
                verdict = asdict(Verdict.between(self._run, before, best, step, self._measure))
        before, best = (loss if loss is None else measured(loss, self._measure) for loss in (before, best))
        return {"verdict": verdict, "validation_before": before, "best_validation": best, "best_step": step}

    def _seconds_per_step(self) -> float:
        """Return the recent wall-clock time of a step, including validation and saving."""
        if len(self._recent) < 2:
            return sum(event["seconds"] for event in self._recent)
        return (self._recent[-1]["time"] - self._recent[0]["time"]) / (len(self._recent) - 1)

    def _state(self) -> str:
        """Infer the state from the last event and the run's lock. A copy has no lock, and can only fall silent."""
        if not self._last:
            return "starting"
        if ending := _ENDINGS.get(self._last["event"]):
            return ending
        quiet, pace = time.time() - self._last["time"], self._seconds_per_step()
        # Some file systems hide another host's locks, so a run that keeps its pace is never taken for killed.
        if quiet > _LATE_STEPS * pace and is_claimed(self._run) and not is_training(self._run):
            return "killed"
        return "silent" if quiet > max(_SILENT_SECONDS, _SILENT_STEPS * pace) else "running"


class Curves:
    """A run's metrics by step, downsampled to what a chart can show."""

    def __init__(self) -> None:
        self._curves = defaultdict[str, _Curve](_Curve)

    def extend(self, events: Sequence[Event]) -> None:
        for event in events:
            if event["event"] in _PREFIXES:
                for metric, value in _charted(event).items():
                    self._curves[_PREFIXES[event["event"]] + metric].add(event["step"], value)
            if event["event"] == "step" and event["seconds"]:
                self._curves["tokens_per_s"].add(event["step"], timed_tokens(event) / event["seconds"])

    def points(self) -> dict[str, list[Point]]:
        return {name: points for name, curve in self._curves.items() if (points := curve.points())}


def _charted(event: Event) -> dict[str, float]:
    if "answer_length" not in event:  # most runs sample nothing, and may be very long
        return {name: event[name] for name in event.keys() & _METRICS}
    names = _WITH_REWARDS if has_rewards(event) else {}
    return {
        names.get(name, name): value
        for name, value in numbers_of(event).items()
        if name in _METRICS or name in _SAMPLING_METRICS or name.startswith(EACH_REWARD)
    }


class _Curve:
    """One metric in equal buckets, whose width doubles as the run grows. Each keeps its extremes, for spikes."""

    def __init__(self) -> None:
        self._steps, self._values = array("q"), array("d")
        self._width, self._whole = 1, list[Point]()

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)

    def points(self) -> list[Point]:
        count = len(self._values)
        while count > self._width * MAX_POINTS:
            self._width, self._whole = 2 * self._width, []
        points = list(self._whole)
        for start in range(len(points) * self._width, count, self._width):
            values = self._values[start : start + self._width]
            points.append((self._steps[start + len(values) - 1], sum(values) / len(values), min(values), max(values)))
        self._whole = points[: count // self._width]
        return points
