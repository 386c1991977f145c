"""One of the processes that `workers` starts. They exchange lines of JSON over the socket that its argument names."""

import json
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from tunewright.config.spec import Spec
from tunewright.errors import TunewrightError, class_name
from tunewright.runs.child import collect_less, die_with_parent
from tunewright.runs.folder import Event, Run

RELAYED_SIGINT = signal.SIGUSR1
_RECORD_FIELDS = ("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName", "created")


class _Parent(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        os.set_inheritable(descriptor, False)
        self._line = socket.socket(fileno=descriptor)
        self._answers, self._sending, self._asking = self._line.makefile(), threading.Lock(), threading.Lock()

    def receive(self) -> Any:
        return json.loads(self._answers.readline())

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", {field: getattr(record, field) for field in _RECORD_FIELDS} | {"msg": record.getMessage()})

    def on_event(self, event: Event) -> None:
        """Training waits for the caller's listener, as it does in one process."""
        with self._asking:
            self.send("event", event)
            self.receive()

    def on_error(self, error: TunewrightError) -> None:
        self.send("error", [class_name(error), str(error)])

    def send(self, kind: str, content: Any = None) -> None:
        with self._sending, suppress(ConnectionError):
            self._line.sendall(json.dumps([kind, content]).encode() + b"\n")


def main() -> int:
    die_with_parent()  # beyond Linux, the watch ends this process when the parent's store has gone
    parent = _Parent(int(sys.argv[1]))
    order = parent.receive()
    if order["parent"] != os.getppid():
        return 1
    signal.signal(RELAYED_SIGINT, _as_sigint)
    log = logging.getLogger("tunewright")
    log.addHandler(parent)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    collect_less()

    from tunewright.training.launch import train_as_rank  # only now, since importing torch takes seconds

    spec, run = Spec.model_validate(order["spec"]), Run(order["out"])
    try:
        train_as_rank(spec, run, order["resume"], parent.on_event, parent.on_error)
    except TunewrightError as error:
        parent.on_error(error)
        return 2
    except KeyboardInterrupt:
        parent.send("interrupted")
        return 128 + signal.SIGINT
    return 0


def _as_sigint(_: int, frame: FrameType | None) -> None:
    if callable(handler := signal.getsignal(signal.SIGINT)):
        handler(signal.SIGINT, frame)


if __name__ == "__main__":
    sys.exit(main())
