"""A run's events, as Customizer's status has them."""

import math
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

from tunewright.runs.folder import Event, EventTail, Run, Verdict
from tunewright.service.jobs.hyperparameters import Hyperparameters
from tunewright.service.jobs.objects import Metrics, Point, Progress

_MOST_POINTS = 500
_KINDS = {"step": "train", "validation": "val"}


@dataclass(frozen=True)
class News:
    progress: Progress
    metrics: Metrics
    notes: list[str]


class Follower:
    def __init__(self, run: Run, hyperparameters: Hyperparameters) -> None:
        self._run, self._tail, self._given = run, EventTail(run), hyperparameters
        self._reset()

    def _reset(self) -> None:
        self._opening: Event | None = None
        self._best: tuple[float, int, float] | None = None  # validation loss, step, training loss
        self._before: float | None = None  # the validation loss
        self._notes: list[str] = []
        self._recent, self._began = deque[Event](maxlen=20), 0.0
        self._curves: dict[str, list[Event]] = {kind: [] for kind in _KINDS}

    def update(self) -> News | None:
        """None if nothing has happened since the last call."""
        events, rewound = self._tail.read()
        if rewound:
            self._reset()
        for event in events:
            self._take(event)
        if not (events and self._opening):
            return None
        return News(
            self._progress(self._opening, events[-1]["time"]), self._metrics(), [*self._opening["notes"], *self._notes]
        )

    def _take(self, event: Event) -> None:
        if event["event"] in ("start", "resume"):
            self._opening, self._began = event, self._began or event["time"]
        elif event["event"] == "step":
            self._recent.append(event)
            if event["step"] % (self._given.log_every_n_steps or 1) == 0:
                self._curves["step"].append(event)
        elif event["event"] == "validation" and not self._recent:  # the one before training has no checkpoint
            self._before = event["loss"]
        elif event["event"] == "validation":
            self._curves["validation"].append(event)
            candidate = event["loss"], event["step"], self._recent[-1]["loss"]
            self._best = min(self._best or candidate, candidate)
        elif event["event"] == "end" and self._recent:
            if self._curves["step"][-1:] != [self._recent[-1]]:
                self._curves["step"].append(self._recent[-1])
            if event["early"]:
                self._notes = [f"Training stopped at step {event['step']}, since the validation loss no longer fell."]

    def _progress(self, opening: Event, time: float) -> Progress:
        """It is 100% only once the result can be used."""
        per_epoch = math.ceil(opening["rows"] / (self._given.batch_size or 1))
        progress = Progress(steps_per_epoch=per_epoch, elapsed_time=round(time - self._began, 3))
        if self._recent:
            step, seconds = self._recent[-1]["step"], sum(event["seconds"] for event in self._recent)
            progress.steps_completed, progress.epochs_completed = step, step // per_epoch
            progress.percentage_done = round(99.9 * step / opening["steps"], 4)
            progress.tokens_per_second = round(sum(event["tokens"] for event in self._recent) / (seconds or 1), 1)
            progress.train_loss = progress.last_train_loss = self._recent[-1]["loss"]
        if self._best:
            progress.val_loss, step, progress.train_loss = self._best
            progress.best_step, progress.best_epoch = step, math.ceil(step / per_epoch)
            if self._before is not None:
                progress.verdict = Verdict.between(self._run, self._before, progress.val_loss, step)
        return progress

    def _metrics(self) -> Metrics:
        fields = {"loss": "loss"} | ({"accuracy": "reward_accuracy"} if self._given.training_type == "dpo" else {})
        curves = {
            f"{prefix}_{name}": [_point(event, field) for event in _thinned(self._curves[kind])]
            for name, field in fields.items()
            for kind, prefix in _KINDS.items()
        }
        return Metrics(keys=list(curves), metrics=curves)


def _thinned(events: list[Event]) -> list[Event]:
    return events[:: -math.ceil(len(events) / _MOST_POINTS) or 1][::-1]


def _point(event: Event, name: str) -> Point:
    """NVIDIA's steps count from 0."""
    time = datetime.fromtimestamp(event["time"], UTC).replace(tzinfo=None)
    return Point(step=event["step"] - 1, value=event[name], timestamp=time.isoformat(timespec="microseconds"))
