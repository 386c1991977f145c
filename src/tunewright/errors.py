"""The errors that a user can act on, and the exit statuses that tell a launcher which kind ended a task.

Each message names the cause and, where there is one, the remedy.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

# A command that fails exits with ERROR_STATUS. A launcher sets this variable to get the more specific statuses too.
EXIT_CODES_VARIABLE = "TUNEWRIGHT_EXIT_CODES"
ERROR_STATUS = 2
RANK_KILLED_STATUS = 71  # EX_OSERR
DISK_FULL_STATUS = 74  # EX_IOERR

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class TunewrightError(Exception):
    """The root of every error that Tunewright raises on purpose."""

    shown_elsewhere = False  # whether another rank of the same job is the one to show it


class SpecError(TunewrightError):
    """A setting is unknown, out of range, or does not suit the model or the machine."""


class RewardError(SpecError):
    """The user's own reward failed, or returned something that is not a score."""


class DataError(TunewrightError):
    """A data file, or one of its rows, cannot be used."""


class ExcludedRow(DataError):
    """A sound row that is left out by design, such as a tie. It is reported, but `data.max_skipped` ignores it."""


class ModelError(TunewrightError):
    """A model's config, tokenizer or weights cannot be used."""


class RunError(TunewrightError):
    """A run cannot start, continue or be exported."""


class Conflict(RunError):
    """A folder holds something other than the run that was asked for. A caller may know a better remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".rstrip())
        self.cause = cause


class Unanswered(RunError):
    """Slurm, Kubernetes or the server did not answer, and may do later."""


class DiskFull(RunError):
    """A disk or a quota has too little space, so the same work may succeed once some is freed."""


class RankKilled(RunError):
    """A rank was killed from outside, as happens when its host runs out of memory. A retry may succeed."""


class CheckError(TunewrightError):
    """A self-check failed, so the result would have been wrong."""


class RoundedAway(CheckError):
    """A merge's rounding undid the training."""


class StopTraining(Exception):
    """Raise this in `on_event` to stop a run. It finishes its step and saves, and `train` returns."""


@contextmanager
def needs_extra(feature: str, extra: str) -> Iterator[None]:
    """Turn the failed import of an optional package into advice on how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        raise SpecError(f"{feature} needs {package}. Run: pip install 'tunewright[{extra}]'") from None


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether a lack of disk space caused this error, or the error that was being handled when it was raised."""
    if error is None:
        return False
    # Rust libraries give an errno only in their message. Our own messages do not count, as they may quote a user's row.
    message = "" if isinstance(error, TunewrightError) else str(error)
    return (
        isinstance(error, DiskFull)
        or (isinstance(error, OSError) and error.errno in _NO_SPACE)
        or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL"
        or any(f"(os error {number})" in message for number in _NO_SPACE)
        or is_disk_full(error.__context__)
    )


def exit_status(error: BaseException) -> int:
    """Return the status with which a process exits after this error."""
    if os.environ.get(EXIT_CODES_VARIABLE):
        if is_disk_full(error):
            return DISK_FULL_STATUS
        if isinstance(error, RankKilled):
            return RANK_KILLED_STATUS
    return ERROR_STATUS


def class_name(error: BaseException) -> str:
    """Return the name of the class as which another process should raise this error."""
    if is_disk_full(error):
        return DiskFull.__name__
    return type(error).__name__ if isinstance(error, TunewrightError) else RunError.__name__


def from_class_name(name: str, message: str) -> TunewrightError:
    """Rebuild an error that another process raised."""
    return globals().get(name, RunError)(message)
