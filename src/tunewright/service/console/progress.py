"""Where a run stands, by its events."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from tunewright.errors import TunewrightError
from tunewright.runs.folder import Event, Run, Verdict

_ENDINGS = {"end": "completed", "stop": "stopped", "error": "failed"}
_FACTS = ("device", "storage", "world_size", "rows", "parameters", "parameters_trained", "notes")
_RECENT_STEPS = 50
_SILENT_SECONDS, _SILENT_STEPS = 600, 10


class Progress:
    """It needs only a run's first event, its validations and its latest events."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._start: Event = {}
        self._last: Event = {}
        self._began: float | None = None
        self._loss: float | None = None
        self._validations: dict[int, float] = {}  # the loss, by step
        self._step = 0
        self._recent = deque[Event](maxlen=_RECENT_STEPS)

    def add(self, event: Event) -> None:
        kind, self._last = event["event"], event
        if kind == "validation":
            self._validations[int(event["step"])] = float(event["loss"])
        elif kind == "step":
            self._step, self._loss = int(event["step"]), float(event["loss"])
            self._recent.append(event)
        elif kind in ("start", "resume"):
            self._start, self._began = event, self._began or event["time"]
            self._recent.clear()  # the pause is no part of the pace

    def describe(self) -> dict[str, Any]:
        steps, pace, state = self._start.get("steps"), self._pace(), self._state()
        busy = sum(event["seconds"] for event in self._recent)
        return self._judged() | {
            "state": state,
            "step": self._step,
            "steps": steps,
            "loss": self._loss,
            "tokens_per_s": sum(event["tokens"] for event in self._recent) / busy if busy else None,
            "seconds_left": (steps - self._step) * pace if state == "running" and steps and pace else None,
            "began": self._began,
            "updated": self._last.get("time"),
            "error": self._last.get("message") if state == "failed" else None,
            "facts": {name: self._start[name] for name in _FACTS if name in self._start},
        }

    def _judged(self) -> dict[str, Any]:
        before, verdict = self._validations.get(0), None
        best, step = min(((loss, step) for step, loss in self._validations.items() if step), default=(None, None))
        if before is not None and best is not None and step:
            with suppress(TunewrightError):  # its spec is damaged
                verdict = asdict(Verdict.between(self._run, before, best, step))
        return {"verdict": verdict, "validation_before": before, "best_validation": best, "best_step": step}

    def _pace(self) -> float:
        """Seconds a step by the clock, so with validation and saving."""
        if len(self._recent) < 2:
            return sum(event["seconds"] for event in self._recent)
        return (self._recent[-1]["time"] - self._recent[0]["time"]) / (len(self._recent) - 1)

    def _state(self) -> str:
        """A killed run writes no last event. Trying its lock would tell, but could keep a resume from starting."""
        if not self._last:
            return "starting"
        silent = time.time() - self._last["time"] > max(_SILENT_SECONDS, _SILENT_STEPS * self._pace())
        return _ENDINGS.get(self._last["event"], "silent" if silent else "running")
