"""The server's end of the process that runs models."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from tunewright.inference.orders import BESIDE_TRAINING, CANCEL, REPORT, Order, Piece, Refusal, Report
from tunewright.service.devices import confined_to
from tunewright.service.settings import inheritable

_QUIET_AND_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass(frozen=True)
class Seat:
    device: str
    beside_training: bool = False  # on the CPU, because jobs hold every device


class Child:
    """It ends when its input closes, and so with the server, however that ends."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self._dismissal: str | None = None
        flags = [BESIDE_TRAINING] if seat.beside_training else []
        path = {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tunewright.inference.chat_child", *flags],
            env=inheritable() | path | _QUIET_AND_OFFLINE | confined_to([seat.device]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # a terminal's Ctrl-C is for the server
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, order: Order, abandoned: Callable[[], bool]) -> Iterator[Report]:
        """Pieces, and then an end or a refusal. One at a time, and each must be read to its last."""
        assert self._process.stdout
        self._send(order.model_dump_json().encode() + b"\n")
        while (line := self._process.stdout.readline()).endswith(b"\n"):
            yield (report := REPORT.validate_json(line))
            if not isinstance(report, Piece):
                return
            if abandoned():
                self._send(CANCEL)
        yield self._last_words()

    def dismiss(self, reason: str) -> None:
        """Returns once its memory is free. Any thread may call this; `reason` goes to a request that it cuts off."""
        self._dismissal = self._dismissal or reason
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """For the thread that asks."""
        self._process.kill()
        with suppress(OSError), self._process:
            pass

    def _send(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # its output ends too
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def _last_words(self) -> Refusal:
        status = self._process.wait()
        if self._dismissal:
            return Refusal(fault="no_room", message=self._dismissal)
        how = f"was killed by signal {-status}, perhaps for lack of memory" if status < 0 else f"exited with {status}"
        return Refusal(fault="failure", message=f"The model's process {how}. The next request starts a new one.")
