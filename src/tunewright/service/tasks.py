"""Tools for background work: periodic threads, file locks and scratch folders."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from tunewright.runs import atomic
from tunewright.service.api import describe_error, is_expected

_log = logging.getLogger("tunewright")
_ABANDONED_SECONDS = 24 * 3600


class PeriodicTask:
    """Calls `work` repeatedly in its own thread while the context is open.

    A failure is logged once and `work` is retried. A server may be killed at any moment, so leaving the context waits
    only briefly for the thread.
    """

    def __init__(self, name: str, work: Callable[[], object], every_seconds: float) -> None:
        self._work, self._every = work, every_seconds
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self.wake()
        self._thread.join(2)

    def wake(self) -> None:
        """Run the work now, without waiting for the interval to pass."""
        self._woken.set()

    def _repeat(self) -> None:
        last_failure = None
        while not self._stopping:
            self._woken.clear()
            try:
                self._work()
                last_failure = None
            except Exception as error:
                failure = describe_error(error)
                if failure != last_failure:
                    _log.warning(f"{self._thread.name}: {failure}", exc_info=not is_expected(error))
                last_failure = failure
            self._woken.wait(self._every)


@contextmanager
def scratch(home: Path) -> Iterator[Path]:
    """Yield a temporary folder in the home, where stored files can be hard-linked.

    Folders that a killed server left are removed.
    """
    (parent := home / "console").mkdir(exist_ok=True)
    for other in parent.iterdir():
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                atomic.remove(other)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


@contextmanager
def try_lock(file: Path) -> Iterator[bool]:
    """Yield whether the file could be locked without waiting. The kernel drops the lock if this process dies."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as stream:
        yield atomic.try_lock(stream)
