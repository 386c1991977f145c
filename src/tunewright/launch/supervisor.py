"""The process that sees one local task through. It outlives the server that started it, and the task dies with it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tunewright.runs import atomic
from tunewright.runs.child import die_with_parent

STOP = "stop"  # a file that asks for it, so that any machine that sees the folder can
STATUS = "status"
_GRACE_SECONDS = 5


def supervise(folder: Path, lock: int, command: list[str]) -> None:
    """The task holds the lock too, so that it is free only when both have gone."""
    task = subprocess.Popen(command, pass_fds=[lock], preexec_fn=die_with_parent, process_group=0)
    signal.signal(signal.SIGTERM, lambda *_: task.terminate())
    while task.poll() is None and not (folder / STOP).exists() and folder.exists():
        time.sleep(0.1)
    task.terminate()
    with suppress(subprocess.TimeoutExpired):
        task.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(task.pid, signal.SIGKILL)
    atomic.write_text(folder / STATUS, str(task.wait()))


if __name__ == "__main__" and not os.fork():  # the server then has no child to wait for
    supervise(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
