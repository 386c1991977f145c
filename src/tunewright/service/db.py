"""The service's database, on SQLite or PostgreSQL, and the home folder that it is paired with.

The home holds the files and the database says what they are, so neither may be used with another's partner. This module
also has the table that stores every namespaced object as JSON, and runs the migrations in `migrations/versions`.
"""

import fcntl
import json
import logging
import os
import socket
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from sqlalchemy import (
    JSON,
    URL,
    Column,
    Connection,
    DateTime,
    Engine,
    Index,
    MetaData,
    String,
    Table,
    create_engine,
    event,
    exc,
    func,
    inspect,
    make_url,
    select,
)

from tunewright.errors import SpecError
from tunewright.runs import atomic
from tunewright.service.api import Condition, Conflict, Document, ListQuery, NotFound, now, qualified
from tunewright.service.tasks import PeriodicTask

PREFIX = "tunewright_"  # of every table, since the database may be shared with NVIDIA's services
metadata = MetaData(naming_convention={"ix": "ix_%(column_0_N_label)s", "pk": "pk_%(table_name)s"})
_WRITER_LOCK_ID = 0x74756E65
_SOCKET_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": 15_000}  # the last in milliseconds
# Each write sets these for itself, since a pooler such as PgBouncer keeps nothing from one transaction to the next.
_WRITE_TIMEOUTS = {"idle_in_transaction_session_timeout": "60s", "lock_timeout": "30s"}
DocumentT = TypeVar("DocumentT", bound=Document)
documents = Table(
    f"{PREFIX}documents",
    metadata,
    Column("kind", String, primary_key=True),
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("project", String),
    Column("created_at", DateTime, nullable=False),
    Column("updated_at", DateTime, nullable=False),
    Column("body", JSON, nullable=False),
    Index(f"{PREFIX}documents_by_age", "kind", "created_at", "namespace", "name"),
)
FORMAT_VERSION = 1
_HOME_FILE = "home.json"
_OWN_FOLDERS = ("files", "jobs", "inference", "console", "models/.downloads")
_CLEANED_FOLDERS = ("files", "jobs", "inference", "console", "tasks")  # the models may be there before the server is
_log = logging.getLogger("tunewright")
home_ids = Table(f"{PREFIX}home", metadata, Column("id", String, primary_key=True))
SCHEMA_VERSION = 1
VERSION_TABLE = f"{PREFIX}version"
_HEARTBEAT_SECONDS, _MISSED_HEARTBEATS = 0.5, 6
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class Database:
    """A connection pool on which only one transaction writes at a time, across all servers."""

    def __init__(self, url: str | None, home: Path) -> None:
        address = _parse_url(url) if url else URL.create("sqlite", database=str(home / "service.db"))
        self.name = address.set(query={}).render_as_string(hide_password=True)
        self.is_sqlite = address.get_backend_name() == "sqlite"
        self._held = ExitStack()
        if self.is_sqlite:
            file = Path(address.database or "").resolve()
            self._held.enter_context(on_one_host(file))
            with atomic.writing(file):
                file.touch(0o600)  # SQLite gives its other files this one's mode
            _close_to_others(*(file.with_name(file.name + suffix) for suffix in ("", "-wal", "-shm")))
        self._engine = _sqlite_engine(address) if self.is_sqlite else _postgresql_engine(address)

    def read(self) -> Connection:
        """Open a connection for a `with` block that only reads."""
        return self._engine.connect()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open the only writing transaction on any server, so that what it reads stays true. Keep it short."""
        with self._engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execution_options(isolation_level="READ COMMITTED")
                connection.execute(select(*(func.set_config(*limit, True) for limit in _WRITE_TIMEOUTS.items())))
                connection.execute(select(func.pg_advisory_xact_lock(_WRITER_LOCK_ID)))
            yield connection
            connection.commit()

    def close(self) -> None:
        self._engine.dispose()
        self._held.close()


def _parse_url(url: str) -> URL:
    with suppress(exc.ArgumentError, ValueError):
        address = make_url(url)
        if address.get_backend_name() in ("postgres", "postgresql"):
            return address.set(drivername="postgresql+psycopg")
        if address.drivername == "sqlite" and address.database not in (None, "", ":memory:"):
            return address
    raise SpecError("The database must be postgresql://USER:PASSWORD@HOST:PORT/NAME, or sqlite:///FILE.")


def _sqlite_engine(address: URL) -> Engine:
    options = {"isolation_level": None, "timeout": 20}  # we begin transactions ourselves
    engine = create_engine(address, connect_args=options, pool_size=8, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")

    return engine


def _postgresql_engine(address: URL) -> Engine:
    """Connect with timeouts, so that a server that dies in the middle of a write does not block the others for long."""
    timeouts = {name: value for name, value in _SOCKET_TIMEOUTS.items() if name not in address.query}
    unprepared = {"prepare_threshold": None}  # behind a pooler, the next transaction may get another connection
    return create_engine(
        address,
        connect_args=timeouts | unprepared,
        isolation_level="AUTOCOMMIT",
        pool_pre_ping=True,
        pool_size=8,
        pool_timeout=10,
        hide_parameters=True,
    )


@dataclass(frozen=True)
class DocumentTable(Generic[DocumentT]):
    """The stored objects of one kind. Methods that change them need a connection from `Database.write`."""

    kind: str  # as it is stored, and as errors name it
    model: type[DocumentT]

    def find(self, connection: Connection, name: str) -> DocumentT | None:
        return next(iter(self.all(connection, *_has_name(name))), None)

    def get(self, connection: Connection, name: str) -> DocumentT:
        if (found := self.find(connection, name)) is None:
            raise NotFound(f"There is no {self.kind} {qualified(name)}.")
        return found

    def all(self, connection: Connection, *conditions: Condition) -> list[DocumentT]:
        bodies = connection.scalars(select(documents.c.body).where(documents.c.kind == self.kind, *conditions))
        return [self.model.model_validate(body) for body in bodies]

    def page(self, connection: Connection, query: ListQuery) -> dict[str, Any]:
        statement = select(documents.c.body).where(documents.c.kind == self.kind)
        rows, total = query.rows(connection, statement, [documents.c.namespace, documents.c.name])
        return query.reply([row.body for row in rows], total)

    def add(self, connection: Connection, document: DocumentT) -> DocumentT:
        if self.find(connection, document.full_name):
            raise Conflict(f"The {self.kind} {document.full_name} already exists.")
        connection.execute(documents.insert().values(kind=self.kind, **_columns(document)))
        return document

    def replace(self, connection: Connection, document: DocumentT) -> DocumentT:
        document = document.model_copy(update={"updated_at": now()})
        same = documents.update().where(documents.c.kind == self.kind, *_has_name(document.full_name))
        connection.execute(same.values(**_columns(document)))
        return document

    def remove(self, connection: Connection, name: str) -> DocumentT:
        found = self.get(connection, name)
        connection.execute(documents.delete().where(documents.c.kind == self.kind, *_has_name(name)))
        return found


def _has_name(name: str) -> tuple[Condition, Condition]:
    namespace, _, name = qualified(name).partition("/")
    return documents.c.namespace == namespace, documents.c.name == name


def _columns(document: Document) -> dict[str, Any]:
    own = ("namespace", "name", "project", "created_at", "updated_at")
    return {name: getattr(document, name) for name in own} | {"body": document.json_body()}


def open_home(home: Path, url: str | None) -> Database:
    """Open the home and its database, creating either if it is new, and migrate the database to this release."""
    with atomic.writing(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    filled = [name for name in _CLEANED_FOLDERS if next((home / name).glob("*"), None)]
    if not _read_id(home)[0] and filled:  # in this order, since another server may be starting
        raise SpecError(
            f"{home} has no {_HOME_FILE}, so it is not a server's home, and a server would delete files in its "
            f"{filled[0]} folder. Choose another --home, or restore that file from a backup."
        )
    _make_private(home)
    with ExitStack() as unless_opened:
        database = unless_opened.enter_context(closing(Database(url, home)))
        try:
            upgrade_schema(database)
            _pair(home, database)
        except exc.DBAPIError as error:
            raise SpecError(f"Cannot use the database {database.name}: {str(error.orig).splitlines()[0]}") from None
        unless_opened.pop_all()
    return database


def _make_private(home: Path) -> None:
    """Close our folders to other users. A home that belongs to someone else, or to everyone, keeps its own mode."""
    if home.stat().st_uid == os.geteuid() and not home.stat().st_mode & stat.S_ISVTX:
        _close_to_others(home)
    for folder in (home / name for name in _OWN_FOLDERS):
        if home.stat().st_mode & 0o077:
            with atomic.writing(folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _close_to_others(folder)


def _close_to_others(*paths: Path) -> None:
    for path in paths:
        try:
            if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
                path.chmod(mode & ~0o077)
        except FileNotFoundError:
            pass
        except OSError as error:  # some file systems have one mode for everything
            _log.warning(f"Other users may be able to read {path}, whose mode cannot be changed: {error.strerror}.")


def _pair(home: Path, database: Database) -> None:
    """Check that the home and the database have the same id, or give them one.

    The home gets it first, and it is confirmed there once the database has it too.
    """
    with database.write() as connection:
        known = connection.scalar(select(home_ids.c.id))
        own, confirmed = _read_id(home)
        if known is None and not confirmed:
            known = own or uuid.uuid4().hex
            _write_id(home, known, confirmed=False)
            connection.execute(home_ids.insert().values(id=known))
        elif known != own:
            raise SpecError(
                f"{home} and the database {database.name} do not belong together. Give the --home and --database that "
                "were used together before, or new ones for both. Servers that share a database must share their home."
            )
    with database.write():
        if not confirmed:
            _write_id(home, known or "", confirmed=True)


def _read_id(home: Path) -> tuple[str | None, bool]:
    try:
        mark = json.loads((home / _HOME_FILE).read_bytes())
        if mark["format_version"] != FORMAT_VERSION:
            raise SpecError(f"{home} has format version {mark['format_version']}. Upgrade Tunewright.")
        return mark["id"], mark["confirmed"]
    except FileNotFoundError:
        return None, False
    except (OSError, ValueError, KeyError, TypeError):
        raise SpecError(f"{home / _HOME_FILE} cannot be read. Restore it from a backup.") from None


def _write_id(home: Path, home_id: str, confirmed: bool) -> None:
    mark = {"format_version": FORMAT_VERSION, "id": home_id, "confirmed": confirmed}
    atomic.write_text(home / _HOME_FILE, json.dumps(mark) + "\n")


def upgrade_schema(database: Database) -> None:
    """Run the pending migrations in one transaction."""
    with database.write() as connection:
        version = 0
        if inspect(connection).has_table(VERSION_TABLE):
            version = int(connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar() or 0)
        if version > SCHEMA_VERSION:
            raise SpecError(f"{database.name} has version {version}, but this release reads {SCHEMA_VERSION}. Upgrade.")
        if version < SCHEMA_VERSION:
            from alembic import command, config  # only now, since it slows every start

            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(settings, str(SCHEMA_VERSION))


@contextmanager
def on_one_host(database: Path) -> Iterator[None]:
    """Refuse to share a SQLite file with another host, since WAL mode needs shared memory that NFS lacks.

    Each server holds a shared lock on a file in which the first to arrive wrote its host name. Servers also keep
    touching that file, because a `nolock` mount hides one host's locks from another.
    """
    file = database.with_name(f"{database.name}-host")
    boot = _BOOT.read_text().strip() if _BOOT.exists() else ""  # machines made from one image may share a name
    own = f"{socket.gethostname()} {boot}\n".encode()
    with atomic.writing(file):
        stream = os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
    with stream:
        with atomic.writing(file):
            with suppress(BlockingIOError):
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                last = os.pread(stream.fileno(), 1024, 0)
                if last != own and not (last and _has_heartbeat(file)):
                    stream.truncate(stream.write(own))
                    os.fsync(stream.fileno())
            fcntl.flock(stream, fcntl.LOCK_SH)
        if (other := os.pread(stream.fileno(), 1024, 0)) != own:
            raise SpecError(
                f"{database} is in use by a server on another host, {other.decode(errors='replace').split(' ')[0]}, "
                "and SQLite can be corrupted if two hosts share it. Stop that server, or give both a new home and "
                "one PostgreSQL with --database."
            )
        with PeriodicTask("Marking the database as in use", lambda: os.utime(file), _HEARTBEAT_SECONDS):
            yield


def _has_heartbeat(file: Path) -> bool:
    """Watch whether the file's time changes, comparing no clocks. Reopening it makes NFS refresh that time."""
    seen = set[int]()
    for _ in range(_MISSED_HEARTBEATS + 1):
        with file.open("rb") as stream:
            seen.add(os.fstat(stream.fileno()).st_mtime_ns)
        if len(seen) > 1:
            return True
        time.sleep(_HEARTBEAT_SECONDS)
    return False
