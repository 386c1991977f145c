"""Running tasks on this machine: the launcher, and the supervisor process that it starts for each task.

The supervisor outlives the server that started it, and the task dies with the supervisor. Both hold a file lock,
which the kernel drops however they end, so a task is running exactly as long as its lock is held.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tunewright.errors import EXIT_CODES_VARIABLE
from tunewright.launch import State, Task, state_after_exit
from tunewright.runs import atomic
from tunewright.runs.child import child_environment, die_with_parent, python_command

COMMAND = tuple(python_command("tunewright"))
STATUS = "status"
_STOP = "stop"  # a file, so that any machine that sees the folder can ask the task to stop
_LOCK = ".running"
_GRACE_SECONDS = 5


class LocalLauncher:
    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOCK).open("a") as lock, (folder / f"{task.name}.log").open("a") as log:
            if not atomic.try_lock(lock):
                return
            subprocess.run(
                python_command(__name__, folder, lock.fileno(), *COMMAND, *task.arguments),
                env=child_environment(variables) | {"PYTHONUNBUFFERED": "1", EXIT_CODES_VARIABLE: "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def state(self, folder: Path) -> State:
        try:
            with (folder / _LOCK).open("r+") as lock:
                if not atomic.try_lock(lock):
                    return State("running")
        except FileNotFoundError:
            return State("unstarted")
        if not (folder / STATUS).exists():
            return State("interrupted", "it was killed")
        return state_after_exit(int((folder / STATUS).read_text()))

    def stop(self, folder: Path) -> None:
        (folder / _STOP).touch()

    def forget(self, folder: Path) -> None:
        for name in (_STOP, STATUS, _LOCK):
            atomic.remove(folder / name)


def _supervise(folder: Path, lock: int, command: list[str]) -> None:
    """Run the command until it ends or is asked to stop, and record its exit status."""
    task = subprocess.Popen(command, pass_fds=[lock], preexec_fn=die_with_parent, process_group=0)
    signal.signal(signal.SIGTERM, lambda *_: task.terminate())
    while task.poll() is None and not (folder / _STOP).exists() and folder.exists():
        time.sleep(0.1)
    task.terminate()
    with suppress(subprocess.TimeoutExpired):
        task.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(task.pid, signal.SIGKILL)
    atomic.write_text(folder / STATUS, str(task.wait()))


if __name__ == "__main__" and not os.fork():  # after the fork, the server has no child to wait for
    _supervise(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
