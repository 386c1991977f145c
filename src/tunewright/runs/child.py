"""Python child processes: starting one, exchanging lines of JSON with it, and handling requests to stop.

A child is always a new interpreter. Forking is unsafe with CUDA, and `multiprocessing` would run the caller's script
again. This module imports only the standard library, so that a child starts quickly.
"""

import atexit
import ctypes
import gc
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

_PR_SET_PDEATHSIG = 1


def python_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs a module in this interpreter, without the current directory on its path."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with a PYTHONPATH that lets a child import whatever this process can."""
    return {**variables, "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}


def die_with_parent() -> None:
    """Ask Linux to kill this process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_with_parent() -> None:
    """End this process as soon as the one that started its `Child` has gone, even if that has already happened."""

    def wait_for_hangup() -> None:
        watched = select.poll()
        watched.register(0, select.POLLHUP)  # polling takes no message from the channel
        watched.poll()
        os._exit(1)

    die_with_parent()  # this works even for a process that is frozen
    threading.Thread(target=wait_for_hangup, daemon=True).start()


class Channel:
    """One end of a connection that carries a JSON value on each line."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        """Send a message, from any thread. If the other end has gone, `receive` is where that shows."""
        line = json.dumps(message).encode() + b"\n"
        with self._sending, suppress(ConnectionError):
            self._outgoing.write(line)
            self._outgoing.flush()

    def receive(self) -> Any:
        """Wait for the next message. Return None once the other end has closed."""
        while (line := self._incoming.readline()).endswith(b"\n"):
            with suppress(ValueError):  # a library may print before the child has connected
                return json.loads(line)
        return None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.receive, None)


class Child(Channel):
    """A module that runs in a new interpreter and calls `connect_to_parent`.

    The child has its own session, so a terminal's Ctrl-C does not reach it. Its input closes when this process ends.
    """

    def __init__(
        self, module: str, *arguments: object, variables: Mapping[str, str] = os.environ, stderr: int | None = None
    ) -> None:
        self.process = subprocess.Popen(
            python_command(module, *arguments),
            env=child_environment(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        super().__init__(self.process.stdout, self.process.stdin)

    def close(self) -> None:
        """Kill the child, close its pipes and wait for it."""
        self.process.kill()
        with suppress(OSError), self.process:
            pass


def connect_to_parent() -> Channel:
    """Return a child's end of the channel. From now on, whatever a library prints goes to standard error."""
    # Copies of the descriptors are used because Python cannot shut down while a thread reads `sys.stdin`.
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    return channel


@contextmanager
def stop_requests(on_signal: Callable[[signal.Signals], None] = lambda number: None) -> Iterator[list[signal.Signals]]:
    """Catch Ctrl-C and SIGTERM, and yield a list that collects them. A second Ctrl-C interrupts at once, as usual."""
    received: list[signal.Signals] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(signal.Signals(number))
        on_signal(received[-1])

    on_main_thread = threading.current_thread() is threading.main_thread()  # only it may set handlers
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def collect_less() -> None:
    """Make full garbage collections rare, to speed up starting and exiting.

    Importing torch and transformers makes most of a million lasting objects, which each collection would search.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
    atexit.register(gc.freeze)
