"""A run's events as trackers want them.

MLflow and W&B cannot take a value back, and a resume does the steps after its checkpoint again, on a GPU with other
rounding. So a step enters the series `train` or `validation` only once it is settled, and `live` shows it till then.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tunewright.config.spec import settings
from tunewright.runs.folder import Event, Run
from tunewright.runs.tail import Tail

SERIES = ("train", "validation", "live")
Outcome = Literal["running", "finished", "stopped", "failed"]
ENDINGS: dict[str, Outcome] = {"end": "finished", "stop": "stopped", "error": "failed"}
_LIVE = ("loss", "grad_norm", "tokens_per_s")
_FACTS = ("world_size", "parameters", "parameters_trained", "device", "storage", "rows", "steps")
_BATCH = 250


@dataclass(frozen=True)
class Point:
    series: str
    step: int
    time: float
    values: dict[str, float]

    @property
    def metrics(self) -> dict[str, float]:
        return {f"{self.series}/{name}": value for name, value in self.values.items()}


class History:
    def __init__(self, run: Run) -> None:
        self._run, self._tail = run, Tail(run)
        self._clear()

    def _clear(self) -> None:
        self.marks: list[Event] = []  # every event but the steps
        self.latest: Point | None = None
        self.tokens = 0
        self._settled = -1
        self._ending: Outcome | None = None
        self._unsent = {series: deque[Point]() for series in SERIES}

    def read(self) -> None:
        saved = self._run.last_step  # first: whatever is then read up to this step, no resume can drop
        events, rewritten = self._tail.read()
        if rewritten:
            self._clear()
        for event in events:
            self._add(event)
        self._settled = saved or -1

    def outcome(self, training: bool) -> Outcome:
        return self._ending or ("running" if training else "stopped")

    def parameters(self) -> dict[str, Any]:
        start = next((event for event in reversed(self.marks) if event["event"] in ("start", "resume")), {})
        return settings(self._run.spec) | {f"run.{name}": start[name] for name in _FACTS if name in start}

    def take(self, sent: Mapping[str, int], everything: bool) -> Iterator[list[Point]]:
        """Batches, each of one series, of the points that are due after the steps in `sent`."""
        everything = everything or self._ending == "finished"
        for series, unsent in self._unsent.items():
            if series == "live" and everything and series not in sent:
                unsent.clear()
            last = math.inf if everything or series == "live" else self._settled
            while unsent and unsent[0].step <= sent.get(series, -1):
                unsent.popleft()
            while unsent and unsent[0].step <= last:
                batch: list[Point] = []
                while unsent and unsent[0].step <= last and len(batch) < _BATCH:
                    batch.append(unsent.popleft())
                yield batch

    @property
    def holds_back(self) -> bool:
        return any(self._unsent.values())

    def _add(self, event: Event) -> None:
        self._ending = ENDINGS.get(event["event"])
        if event["event"] == "step":
            self.latest = point = _point("train", event)
            self.tokens += event.get("tokens", 0)
            live = {name: point.values[name] for name in _LIVE if name in point.values}
            self._unsent["train"].append(point)
            self._unsent["live"].append(Point("live", point.step, point.time, live))
            return
        self.marks.append(event)
        if event["event"] == "validation":
            self._unsent["validation"].append(_point("validation", event))


def _point(series: str, event: Event) -> Point:
    values = {name: x for name, x in event.items() if type(x) in (int, float) and name not in ("step", "time")}
    if values.get("seconds") and "tokens" in values:
        values["tokens_per_s"] = values["tokens"] / values["seconds"]
    return Point(series, event["step"], event["time"], values)
