"""Who may use a home and its database, and through what."""

import fcntl
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tunewright import TunewrightError
from tunewright.service import db
from tunewright.service.db import open_home

from support.jobs import JOBS, completed, mime_commands, submit, upload
from support.postgres import pgbouncer
from support.service import serving


def readable_by_others(folder):
    """The files that a user other than the owner could reach and read."""
    if not folder.stat().st_mode & 0o011:
        return []
    files = [path for path in folder.iterdir() if path.is_file() and path.stat().st_mode & 0o044]
    return files + [file for path in folder.iterdir() if path.is_dir() for file in readable_by_others(path)]


@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=["the user's own", "everyone's"])
def test_a_home_that_was_there_already_is_private(tmp_path, tiny_models, monkeypatch, mode):
    mime_commands(monkeypatch)
    (home := tmp_path / "home").mkdir()
    home.chmod(mode)
    with serving(home, models=tiny_models) as api:
        completed(api, submit(api, upload(api)))
        assert [file.name for file in readable_by_others(home)] == ([] if mode == 0o755 else ["home.json"])
        assert stat.S_IMODE(home.stat().st_mode) == (0o700 if mode == 0o755 else mode)


def test_a_database_outside_the_home_is_private(tmp_path, no_models):
    (elsewhere := tmp_path / "elsewhere").mkdir(0o755)
    with serving(tmp_path / "home", database=f"sqlite:///{elsewhere}/own.db", models=no_models) as api:
        upload(api)
        assert (elsewhere / "own.db-wal").exists() and readable_by_others(elsewhere) == []


@pytest.mark.parametrize("locks_are_shared", [True, False])
def test_a_second_host_is_refused_until_the_first_has_gone(tmp_path, monkeypatch, locks_are_shared):
    monkeypatch.setattr(db, "_HEARTBEAT_SECONDS", 0.1)
    if not locks_are_shared:  # as between two machines that mount NFS with nolock
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    first = socket.gethostname()
    with closing(open_home(tmp_path, None)):
        open_home(tmp_path, None).close()  # another server of this host
        monkeypatch.setattr(socket, "gethostname", lambda: "the-other-host")
        with pytest.raises(TunewrightError, match=f"another host, {first}, .*PostgreSQL"):
            open_home(tmp_path, None)
    with closing(open_home(tmp_path, None)):
        assert os.fsdecode((tmp_path / "service.db-host").read_bytes()).startswith("the-other-host ")


def test_two_servers_work_through_pgbouncer_in_transaction_mode(tmp_path, postgres_server, tiny_models, monkeypatch):
    mime_commands(monkeypatch)
    with pgbouncer(postgres_server) as url:
        options = {"database": url, "models": tiny_models}
        with serving(tmp_path, **options) as one, serving(tmp_path, **options) as other, ThreadPoolExecutor(6) as pool:
            data = upload(one)
            for job in list(pool.map(lambda api: submit(api, data), [one, other] * 2)):
                completed(other, job)
            assert set(pool.map(lambda api: api.get(JOBS).status_code, [one, other] * 30)) == {200}
            with one.services.jobs.editing(job) as (stored, _):
                stored.progress.val_loss = 1.5  # as release 0.1.0 left it, with no verdict
            assert other.services.jobs.without_verdict() == [job]
            with one.services.database.write() as connection:
                assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "30s"
            with one.services.database.read() as connection:  # the pool's other clients get none of our settings
                assert {connection.exec_driver_sql("SHOW lock_timeout").scalar() for _ in range(6)} == {"0"}


@pytest.mark.parametrize("name", ["inference", "console", "jobs", "files", "tasks"])
def test_a_folder_with_a_users_files_where_ours_would_go_is_not_made_a_home(tmp_path, name):
    (theirs := tmp_path / name / "server").mkdir(parents=True)
    tmp_path.chmod(0o755)
    with pytest.raises(TunewrightError, match=f"would delete files in its {name} folder"):
        open_home(tmp_path, None)
    assert sorted(tmp_path.rglob("*")) == [theirs.parent, theirs] and tmp_path.stat().st_mode & 0o777 == 0o755
