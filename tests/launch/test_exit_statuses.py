"""A task tells its launcher by its exit status whether a retry could help."""

import errno
import os
import sqlite3

import pytest

from tunewright import cli
from tunewright.errors import (
    EXIT_CODES_VARIABLE,
    DataError,
    DiskFull,
    RankKilled,
    RunError,
    class_name,
    from_class_name,
)
from tunewright.launch import state_after_exit
from tunewright.runs import atomic


def fill_a_database():
    database = sqlite3.connect(":memory:")
    database.execute("PRAGMA max_page_count = 1")
    try:
        database.execute("CREATE TABLE rows (text)")
    except sqlite3.Error:
        raise DataError("Cannot keep the rows.") from None
    finally:
        database.close()


def raising(error):
    def command():
        raise error

    return command


@pytest.mark.parametrize(
    ("command", "failure"),
    [
        (raising(RunError("No space left on device is what this row says.")), "error"),
        (raising(RunError("The role '(os error 28)' is unknown.")), "error"),
        (raising(RankKilled("Rank 1 died.")), "killed"),
        (raising(DiskFull("The merged model does not fit.")), "disk_full"),
        (raising(OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))), "disk_full"),
        (raising(RuntimeError("IO Error: No space left on device (os error 28)")), "disk_full"),
        (fill_a_database, "disk_full"),
    ],
)
def test_only_a_launcher_gets_a_status_other_than_two(monkeypatch, command, failure):
    def status():
        with pytest.raises(SystemExit) as exited:
            cli.main()
        return exited.value.code

    monkeypatch.setattr(cli, "app", lambda **_: command())
    monkeypatch.setattr(cli, "_set_up_process", lambda: None)
    assert status() == 2
    monkeypatch.setenv(EXIT_CODES_VARIABLE, "1")
    state = state_after_exit(status())
    assert (state.phase, state.failure) == ("failed", failure)


def test_success_and_signals_are_told_from_errors():
    assert state_after_exit(0).failure is None
    for status in (-9, 137):
        state = state_after_exit(status, "the pod")
        assert (state.phase, state.reason, state.failure) == ("interrupted", "the pod got signal 9", "killed")


def test_a_full_disk_keeps_its_class_in_another_process(tmp_path):
    with pytest.raises(DiskFull), atomic.writing(tmp_path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with pytest.raises(DataError) as raised:
        fill_a_database()
    assert isinstance(from_class_name(class_name(raised.value), "Full."), DiskFull)
