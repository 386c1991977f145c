"""Sending a run folder's events to MLflow, Weights & Biases, TensorBoard and OpenTelemetry.

This module has what all trackers share: their interface, their variables, the run's history, and the record of what
was uploaded.

MLflow and W&B cannot take a value back, and a resume repeats the steps after its checkpoint, on a GPU with other
rounding. So a step enters the series `train` or `validation` only once it is saved, and `live` shows it until then.
"""

import math
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self
from urllib.parse import unquote

from pydantic import BaseModel, Field, ValidationError

from tunewright.config.spec import settings
from tunewright.errors import RunError, Unanswered
from tunewright.runs import atomic
from tunewright.runs.folder import (
    EVENTS,
    REPORT,
    SAMPLING_FIGURES,
    TRACKING,
    Event,
    EventTail,
    Run,
    answers_as_text,
    numbers_of,
    timed_tokens,
)

TRACKER_NAMES = {"mlflow": "MLflow", "wandb": "W&B", "tensorboard": "TensorBoard", "otel": "OpenTelemetry"}
TRACKER_PREFIXES = ("MLFLOW_", "WANDB_", "TENSORBOARD_", "OTEL_")
SERIES = ("train", "validation", "live")
Outcome = Literal["running", "finished", "stopped", "failed"]
ENDINGS: dict[str, Outcome] = {"end": "finished", "stop": "stopped", "error": "failed"}
_LIVE_METRICS = (*SAMPLING_FIGURES, "loss", "grad_norm", "tokens_per_s")
_FACTS = ("world_size", "parameters", "parameters_trained", "device", "storage", "rows", "steps")
_BATCH_SIZE = 250
_NOT_IN_A_NAME = re.compile(r"[^\w.-]")  # MLflow refuses much of what a reward's name may hold
_SECRET = re.compile(r"MLFLOW_TRACKING_(PASSWORD|TOKEN)|WANDB_API_KEY")
_HEADERS = re.compile(r"OTEL_EXPORTER_OTLP_(\w+_)?HEADERS")
_USER_IN_URL = re.compile(r"(?<=://)[^/\s]+@")


class Busy(Unanswered):
    """The tracker is there, and has asked for a pause."""


class Tracker:
    """One connection to a tracker. After any error it is abandoned, and a new one starts from the saved state.

    A subclass overrides `locate`, and those of the other steps that its tracker has a use for.
    """

    confirms: ClassVar[bool] = True  # whether points have arrived when `send` returns, and not only after `close`

    def __init__(self, run: Run, state: "UploadState") -> None:
        self.run, self.state, self.history = run, state, History(run)
        self.name = run.path.resolve().name

    def locate(self) -> str:
        """Read the variables, and return where the run goes, without any secret. A new place gets everything again."""
        raise NotImplementedError

    def open(self) -> None:
        """Find or make the tracked run, and note it in the state."""

    def send_parameters(self) -> None:
        """Send the run's settings and facts, from `history.parameters()`."""

    def send(self, points: Sequence["Point"]) -> None: ...

    def send_report(self, page: bytes) -> None: ...

    def close(self, outcome: Outcome) -> None: ...

    def explain(self, error: Exception) -> Exception:
        """Return a client's error as a user should see it."""
        return error

    def abandon(self) -> None:
        """Release whatever `close` would have released."""


@dataclass(frozen=True)
class Point:
    """The values of one series at one step."""

    series: str
    step: int
    time: float
    values: dict[str, float]
    answers: str = ""  # some that were sampled, as plain text

    @property
    def metrics(self) -> dict[str, float]:
        return {f"{self.series}/{name}": value for name, value in self.values.items()}


class History:
    """A run's events, as the points that trackers want."""

    def __init__(self, run: Run) -> None:
        self._run, self._tail = run, EventTail(run)
        self._clear()

    def _clear(self) -> None:
        self.milestones: list[Event] = []  # every event but the steps
        self.latest: Point | None = None
        self.tokens = 0
        self._saved_step = -1
        self._ending: Outcome | None = None
        self._unsent = {series: list[Point]() for series in SERIES}

    def read(self) -> None:
        """Take in the events that were written since the last call."""
        saved = self._run.last_step  # read first, so that no resume can drop the events up to this step
        events, rewritten = self._tail.read()
        if rewritten:
            self._clear()
        for event in events:
            self._add(event)
        self._saved_step = saved or -1

    def outcome(self, training: bool) -> Outcome:
        return self._ending or ("running" if training else "stopped")

    def parameters(self) -> dict[str, Any]:
        start = next((event for event in reversed(self.milestones) if event["event"] in ("start", "resume")), {})
        return settings(self._run.spec) | {f"run.{name}": start[name] for name in _FACTS if name in start}

    def take(self, sent: Mapping[str, int], everything: bool) -> Iterator[list[Point]]:
        """Yield the points that are due after the steps in `sent`, in batches of one series each."""
        everything = everything or self._ending == "finished"
        for series, unsent in self._unsent.items():
            if series == "live" and everything and series not in sent:
                unsent.clear()
            last = math.inf if everything or series == "live" else self._saved_step
            unsent[:] = [point for point in unsent if point.step > sent.get(series, -1)]
            while batch := [point for point in unsent[:_BATCH_SIZE] if point.step <= last]:
                del unsent[: len(batch)]
                yield batch

    @property
    def holds_back(self) -> bool:
        return any(self._unsent.values())

    def _add(self, event: Event) -> None:
        self._ending = ENDINGS.get(event["event"])
        if event["event"] == "step":
            self.latest = point = _point("train", event)
            self.tokens += event.get("tokens", 0)
            live = {name: point.values[name] for name in _LIVE_METRICS if name in point.values}
            self._unsent["train"].append(point)
            self._unsent["live"].append(Point("live", point.step, point.time, live))
            return
        self.milestones.append(event)
        if event["event"] == "validation":
            self._unsent["validation"].append(_point("validation", event))


def _point(series: str, event: Event) -> Point:
    values = {_NOT_IN_A_NAME.sub("_", name)[-200:]: x for name, x in numbers_of(event).items()}
    if values.get("seconds") and "tokens" in values:
        values["tokens_per_s"] = timed_tokens(event) / values["seconds"]
    return Point(series, event["step"], event["time"], values, answers_as_text(event))


class UploadState(BaseModel):
    """What one tracker has of a run. It is kept in the run's `tracking` folder."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^[0-9a-f]{32}$")
    destination: str = ""
    place: dict[str, str] = {}  # the tracker's own names for the run
    link: str | None = None
    sent: dict[str, int] = {}  # for each series, its last step there
    report: str | None = None  # the digest of the report that it has
    complete: list[int] | None = None  # the run's `run_version` when nothing was left to send

    @classmethod
    def load(cls, run: Run, tracker: str) -> Self:
        file = _state_file(run, tracker)
        try:
            return cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return cls()
        except (OSError, ValidationError):
            raise RunError(f"{file} is damaged. Remove it to send the run afresh.") from None

    def save(self, run: Run, tracker: str) -> None:
        atomic.write_text(_state_file(run, tracker), self.model_dump_json(indent=2) + "\n")

    def forget(self) -> None:
        """Record that the tracker has nothing."""
        self.sent = {}
        self.report = self.complete = self.link = None


def _state_file(run: Run, tracker: str) -> Path:
    return run.path / TRACKING / f"{tracker}.json"


def run_version(run: Run) -> list[int]:
    """Return numbers that change whenever there is more to send. An export often rewrites the report unchanged."""
    events, report = run.path / EVENTS, run.path / REPORT
    return [
        *((events.stat().st_size, events.stat().st_mtime_ns) if events.exists() else ()),
        zlib.crc32(report.read_bytes()) if report.exists() else 0,
    ]


def is_uploaded(run: Run, trackers: Iterable[str]) -> bool:
    """Return whether these trackers have all of the run, wherever it was last sent."""
    try:
        return all(UploadState.load(run, tracker).complete == run_version(run) for tracker in trackers)
    except RunError:
        return False


# Environment variables


def enabled_trackers(variables: Mapping[str, str] = os.environ) -> list[str]:
    """Return the trackers that the variables switch on."""
    mode = variables.get("WANDB_MODE")
    wandb = mode or variables.get("WANDB_PROJECT") or variables.get("WANDB_API_KEY")
    asked = {
        "mlflow": variables.get("MLFLOW_TRACKING_URI"),
        "wandb": wandb and mode != "disabled" and not _is_true(variables.get("WANDB_DISABLED")),
        "tensorboard": variables.get("TENSORBOARD_LOGGING_DIR"),
        "otel": otel_exporter_names("traces", variables) or otel_exporter_names("metrics", variables),
    }
    return [name for name in TRACKER_NAMES if asked[name]]


def otel_exporter_names(signal: str, variables: Mapping[str, str] = os.environ) -> list[str]:
    """Return the exporters for OpenTelemetry's traces, metrics or logs: none until an endpoint or one is named."""
    if _is_true(variables.get("OTEL_SDK_DISABLED")):
        return []
    default = "otlp" if otlp_setting(signal, "ENDPOINT", variables) else ""
    named = variables.get(f"OTEL_{signal.upper()}_EXPORTER") or default
    return [name for part in named.lower().split(",") if (name := part.strip()) not in ("", "none")]


def otlp_setting(signal: str, setting: str, variables: Mapping[str, str] = os.environ) -> str:
    own, common = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"
    return (variables.get(own) or variables.get(common) or "").strip()


def _is_true(value: str | None) -> bool:
    return (value or "").strip().lower() in ("true", "1")


def without_secrets(text: str) -> str:
    """Remove the trackers' credentials from what a library or a server has said."""
    secrets = {value.strip() for name, value in os.environ.items() if _SECRET.fullmatch(name)}
    for headers in (value for name, value in os.environ.items() if _HEADERS.fullmatch(name)):
        values = [header.partition("=")[2].strip() or header for header in headers.split(",")]
        secrets.update(values, map(unquote, values))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _USER_IN_URL.sub("", text)
