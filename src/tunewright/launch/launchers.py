"""Starting a task, and following it through a folder of its own, from any process that sees that folder."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

from tunewright.errors import DISK_FULL_STATUS, EXIT_CODES_VARIABLE, RANK_KILLED_STATUS, RunError
from tunewright.launch import jobs, supervisor
from tunewright.launch.cluster import Slurm, Task
from tunewright.runs import atomic

_PYTHON = (sys.executable, "-P", "-m")
COMMAND = (*_PYTHON, "tunewright")
_LOCK = ".running"
_POLL_SECONDS = 3

FailureKind = Literal["error", "disk_full", "killed"]
_FAILURE_KINDS: dict[int, FailureKind] = {DISK_FULL_STATUS: "disk_full", RANK_KILLED_STATUS: "killed"}


@dataclass(frozen=True)
class State:
    """A task is `interrupted` if something other than its own error ended it."""

    phase: Literal["unstarted", "queued", "running", "succeeded", "failed", "interrupted"]
    reason: str = ""
    failure: FailureKind | None = None  # what its exit status says, if it has one other than 0

    @property
    def alive(self) -> bool:
        return self.phase in ("queued", "running")


def state_after_exit(status: int, subject: str = "it") -> State:
    """Return the state of a task that exited with this status. The state's reason begins with `subject`."""
    if status == 0:
        return State("succeeded")
    if status < 0 or status > 128:
        return State("interrupted", f"{subject} got signal {abs(status) % 128}", "killed")
    return State("failed", f"{subject} exited with status {status}", _FAILURE_KINDS.get(status, "error"))


class Launcher(Protocol):
    """A task's output is added to `NAME.log` in its folder."""

    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None: ...

    def state(self, folder: Path) -> State: ...

    def stop(self, folder: Path) -> None:
        """Returns at once. Safe to repeat."""

    def forget(self, folder: Path) -> None:
        """Make a task that has ended `unstarted` again."""


class LocalLauncher:
    """A task runs for as long as a lock is held, which the kernel drops however the task ends."""

    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOCK).open("a") as lock, (folder / f"{task.name}.log").open("a") as log:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            subprocess.run(
                [*_PYTHON, supervisor.__name__, folder, str(lock.fileno()), *COMMAND, *task.arguments],
                env={
                    **variables,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                    "PYTHONUNBUFFERED": "1",
                    EXIT_CODES_VARIABLE: "1",
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def state(self, folder: Path) -> State:
        try:
            with (folder / _LOCK).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return State("unstarted")
        except BlockingIOError:
            return State("running")
        status = folder / supervisor.STATUS
        if not status.exists():
            return State("interrupted", "it was killed")
        return state_after_exit(int(status.read_text()))

    def stop(self, folder: Path) -> None:
        (folder / supervisor.STOP).touch()

    def forget(self, folder: Path) -> None:
        for name in (supervisor.STOP, supervisor.STATUS, _LOCK):
            atomic.remove(folder / name)


class SlurmLauncher:
    """`slurm` has the most nodes, and GPUs on each, that a task may take. The folder's parent names the job."""

    def __init__(self, slurm: Slurm) -> None:
        self._slurm, self._seen = slurm, dict[Path, tuple[float, State]]()

    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None:
        """A server that was killed while it submitted may have left a job of which there is no record."""
        nodes = -(-task.processes // max(self._slurm.gpu_count, 1))
        alone = (f"--job-name={_job_name(folder)}", "--dependency=singleton")
        jobs.cancel_named(_job_name(folder))
        slurm = replace(self._slurm, nodes=nodes, sbatch=(*self._slurm.sbatch, *alone))
        jobs.submit(slurm, [task], folder, {}, dry_run=False, variables={**variables, EXIT_CODES_VARIABLE: "1"})

    def state(self, folder: Path) -> State:
        if not (folder / jobs.RECORD).exists():
            return State("unstarted")
        asked, state = self._seen.pop(folder, (0.0, State("unstarted")))
        if time.monotonic() > asked + _POLL_SECONDS or not state.alive:
            asked, state = time.monotonic(), _on_slurm(jobs.Jobs(folder).status()[0])
        if state.alive:
            self._seen[folder] = asked, state
        return state

    def stop(self, folder: Path) -> None:
        jobs.cancel_named(_job_name(folder))

    def forget(self, folder: Path) -> None:
        atomic.remove(folder / jobs.RECORD)


def _job_name(folder: Path) -> str:
    return f"{folder.parent.name}-{folder.name}"


def _on_slurm(job: jobs.JobStatus) -> State:
    said = f"Slurm job {job.id} is {job.state}" + ("" if job.reason == "None" else f" ({job.reason})")
    if not job.ended:
        return State("running" if job.state in ("RUNNING", "COMPLETING") else "queued", said)
    if job.state in ("COMPLETED", "FAILED") and (status := Path(job.log).with_suffix(".status")).exists():
        try:
            return state_after_exit(int(status.read_text()))
        except ValueError:
            raise RunError(f"{status} is damaged.") from None
    return State("failed" if job.state in ("CANCELLED", "TIMEOUT", "DEADLINE") else "interrupted", said)
