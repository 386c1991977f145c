"""Reading runs' events: all of them once and then only the new ones, or just enough for a list."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunewright.errors import RunError
from tunewright.runs.folder import EVENTS, Event, EventTail, Run
from tunewright.service.console.curves import Curves
from tunewright.service.console.progress import Progress

_RUNS_KEPT = 32
_FIRST_BYTES, _LAST_BYTES, _PIECE_BYTES = 2**20, 2**15, 2**18


class History:
    def __init__(self, folder: Path) -> None:
        self._run, self._lock = Run(folder), threading.Lock()
        self._forget()

    def describe(self) -> dict[str, Any]:
        with self._lock, _understanding():
            try:
                if not (self._run.path / EVENTS).exists():  # it may have been deleted
                    self._forget()
                while self._read_piece():
                    pass
                return _finite(self._progress.describe() | {"curves": self._curves.points()})
            except Exception:
                self._forget()
                raise

    def _read_piece(self) -> bool:
        events, rewound = self._tail.read(_PIECE_BYTES)
        if rewound:
            self._progress, self._curves = Progress(self._run), Curves()
        for event in events:
            self._progress.add(event)
        self._curves.extend(events)
        return bool(events)

    def _forget(self) -> None:
        self._tail, self._progress, self._curves = EventTail(self._run), Progress(self._run), Curves()


history = lru_cache(_RUNS_KEPT)(History)


def glance(folder: Path) -> dict[str, Any]:
    """From the two ends of its events, so that a list of long runs is quick. One that has completed is also judged."""
    progress, file = Progress(Run(folder)), folder / EVENTS
    with _understanding():
        if file.exists():
            with file.open("rb") as stream:
                first, size = stream.readline(_FIRST_BYTES), file.stat().st_size
                if size > len(first) + _LAST_BYTES:
                    stream.seek(size - _LAST_BYTES)
                    stream.readline()
                events = [json.loads(line) for line in (first + stream.read()).split(b"\n")[:-1]]
            has_ended = any(event["event"] == "end" for event in events)
            validations = _validations(file, size, file.stat().st_mtime_ns) if has_ended else []
            for event in (*validations, *events):
                if has_ended or event["event"] != "validation" or size <= len(first) + _LAST_BYTES:
                    progress.add(event)
        return _finite(progress.describe())


@lru_cache(4096)
def _validations(file: Path, *version: int) -> list[Event]:
    with file.open("rb") as stream:
        events = [json.loads(line) for line in stream if b'"validation"' in line and line.endswith(b"\n")]
    return [event for event in events if event["event"] == "validation"]


def _finite(description: dict[str, Any]) -> dict[str, Any]:
    """Training never records NaN, and a browser could not read it."""
    json.dumps(description, allow_nan=False)
    return description


@contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"This run's {EVENTS} cannot be read: {error.strerror}.") from None
    except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise RunError(f"This run's {EVENTS} is damaged: a line of it is not an event.") from None
