"""Starting tasks on this machine, on Slurm or on Kubernetes, and starting the ranks of a job.

This module has what the three launchers have in common: a task, its state, and their interface. A launcher follows a
task through a folder of the task's own, so any process that sees the folder can take over.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from tunewright.errors import DISK_FULL_STATUS, RANK_KILLED_STATUS

FailureKind = Literal["error", "disk_full", "killed"]
_FAILURE_KINDS: dict[int, FailureKind] = {DISK_FULL_STATUS: "disk_full", RANK_KILLED_STATUS: "killed"}


@dataclass(frozen=True)
class Task:
    """One `tunewright` command, and what it needs."""

    name: str
    arguments: tuple[str, ...]
    on_gpu: bool
    online: bool = False  # whether it may use the Hugging Face hub
    saves: tuple[Path, str] | None = None  # if it can resume: a folder, and a pattern for its finished work there
    uses: tuple[Path, ...] = ()  # the paths that a container must see
    processes: int = 1  # in all; several are spread over the nodes
    nodes: int = 1  # Kubernetes only
    pod_spec: Mapping[str, Any] = field(default_factory=dict)  # Kubernetes only


@dataclass(frozen=True)
class State:
    """Where a task stands. It is `interrupted` if something other than its own error ended it."""

    phase: Literal["unstarted", "queued", "running", "succeeded", "failed", "interrupted"]
    reason: str = ""
    failure: FailureKind | None = None  # what its exit status says, if it has one other than 0

    @property
    def alive(self) -> bool:
        return self.phase in ("queued", "running")


class Launcher(Protocol):
    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None:
        """Start the task with these environment variables. Its output is appended to `NAME.log` in the folder."""

    def state(self, folder: Path) -> State: ...

    def stop(self, folder: Path) -> None:
        """Ask the task to stop, without waiting for it. This is safe to repeat."""

    def forget(self, folder: Path) -> None:
        """Make a task that has ended `unstarted` again."""


def state_after_exit(status: int, subject: str = "it") -> State:
    """Return the state of a task that exited with this status. The state's reason begins with `subject`."""
    if status == 0:
        return State("succeeded")
    if status < 0 or status > 128:
        return State("interrupted", f"{subject} got signal {abs(status) % 128}", "killed")
    return State("failed", f"{subject} exited with status {status}", _FAILURE_KINDS.get(status, "error"))
