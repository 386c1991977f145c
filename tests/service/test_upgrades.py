"""What a release stored opens whole. Never rewrite `stored_runs/home-*`: add one for each new format."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tunewright import TunewrightError
from tunewright.service import db
from tunewright.service.db import metadata, open_home

from support.jobs import JOBS, ROWS, completed, fork_commands, lines
from support.outside import ROOT
from support.service import serving

STORED = ROOT / "tests" / "stored_runs"


def test_the_migrations_give_the_tables_that_the_code_describes(tmp_path, new_database):
    with closing(open_home(tmp_path, new_database())) as database, database.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": db.VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
        assert context.get_current_revision() == str(db.SCHEMA_VERSION)


def test_others_tables_are_left_alone_and_a_newer_database_is_refused(tmp_path, new_database):
    url = new_database()
    with closing(open_home(tmp_path, url)) as database, database.write() as connection:
        assert all(name.startswith("tunewright_") for name in connection.dialect.get_table_names(connection))
        connection.exec_driver_sql(f"UPDATE {db.VERSION_TABLE} SET version_num = '{db.SCHEMA_VERSION + 1}'")
    with pytest.raises(TunewrightError, match=f"version {db.SCHEMA_VERSION + 1}.*Upgrade"):
        open_home(tmp_path, url)


@pytest.mark.parametrize("stored", sorted(STORED.glob("home-*")), ids=lambda path: path.name)
def test_a_stored_home_keeps_its_objects_and_finishes_its_job(stored, tmp_path, monkeypatch):
    fork_commands(monkeypatch)
    home, expected = shutil.copytree(stored, tmp_path / "home"), json.loads((stored / "expected.json").read_text())
    shutil.copytree(STORED / "format-1" / "model", home / "models" / "stored")
    with closing(sqlite3.connect(home / "service.db")) as database:
        database.executescript((stored / "service.sql").read_text())
    home.chmod(0o755)
    with serving(home, models=home / "models.yaml", keep_days=36_500) as api:
        assert [path.stat().st_mode & 0o077 for path in (home, home / "files", home / "service.db")] == [0] * 3
        assert api.services.jobs.get(expected["unfinished"]).inputs.settings["data.truncate"]
        for path, reply in expected["replies"].items():
            assert within(reply, api.get(path).json()), path
        assert api.get(expected["file"]).content == lines(ROWS)
        status = completed(api, expected["unfinished"])["status_details"]
        assert status["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
        assert api.get(JOBS).json()["pagination"]["total_results"] == 2


def within(old, new):
    """A later release may add fields."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new
