"""The built-in Data Store, which keeps contents in the home and their names in the database.

Each content is stored once, under its SHA-256, and never changes. A branch is a numbered line of commits, and a file
lasts for a range of them. Branches share no rows, so deleting one frees what only it had. Functions that change the
history need a connection from `Database.write`.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from fastapi import HTTPException
from sqlalchemy import BigInteger, Column, Connection, DateTime, Index, Integer, String, Table, bindparam, or_, select

from tunewright.runs import atomic
from tunewright.service.api import Condition, Document, Unavailable, now
from tunewright.service.datastore import (
    COMMIT_ID,
    MAIN,
    DamagedFile,
    HubNotFound,
    Location,
    Repository,
    branch_name,
    check_tree,
    files_to_publish,
    folders_of,
    sha256_of,
)
from tunewright.service.db import PREFIX, Database, DocumentTable, metadata
from tunewright.service.tasks import PeriodicTask

namespaces = DocumentTable("Data Store namespace", Document)
_folders = DocumentTable("folder of files", Document)
commits = Table(
    f"{PREFIX}commits",
    metadata,
    Column("repository", String, primary_key=True),
    Column("branch", String, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, index=True),
    Column("summary", String, nullable=False),
    Column("created_at", DateTime, nullable=False),
)
files = Table(
    f"{PREFIX}files",
    metadata,
    Column("repository", String, primary_key=True),
    Column("branch", String, primary_key=True),
    Column("path", String, primary_key=True),
    Column("added", Integer, primary_key=True),  # the first commit that has it
    Column("removed", Integer),  # the first that does not
    Column("digest", String, nullable=False),
    Column("size", BigInteger, nullable=False),
    Index(f"{PREFIX}files_by_digest", "digest"),
)
_QUERY_BATCH = 500
_MAX_RESERVED_BYTES = 2**28


class LocalDataStore:
    """Implements `DataStore`, and the operations behind the hub's routes."""

    def __init__(self, database: Database, home: Path) -> None:
        self.database, self.blobs = database, BlobStore(home / "files" / _own_folder(database))
        self.collector = PeriodicTask("Collecting unused files", self.collect, 600)

    def pin(self, files_url: str) -> str:
        location = Location.parse(files_url)
        commit, tree = self.read(location.repository, location.revision)
        location.select(tree)
        return str(replace(location, revision=commit.id))

    def fetch(self, pinned_url: str, folder: Path) -> None:
        self.check(pinned_url)
        with self.blobs.pinned():
            digests = self.digests(pinned_url)
            with atomic.new_folder(folder) as staged:
                for name, digest in digests.items():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    link_or_copy(self.content(digest), staged / name)

    def digests(self, pinned_url: str) -> dict[str, str]:
        location = Location.parse(pinned_url)
        _, tree = self.read(location.repository, location.revision)
        return {name: tree[path].digest for path, name in location.select(tree).items()}

    def check(self, pinned_url: str) -> None:
        for name, digest in self.digests(pinned_url).items():
            if sha256_of(self.content(digest)) != digest:
                raise DamagedFile(pinned_url, name)

    def publish(self, folder: Path, files_url: str) -> None:
        location = Location.parse(files_url)
        repository, branch = location.repository, location.revision
        with self.blobs.staging() as staged:
            added = {path: staged.adopt(file) for path, file in files_to_publish(folder, location).items()}
            with self.blobs.storing(staged, added.values()), self.database.write() as connection:
                init_repository(connection, repository)
                head = find_commit(connection, repository, branch) or start_branch(connection, repository, branch)
                add_commit(connection, head, CommitChanges(added=added, summary="Publish"))

    def read(self, repository: Repository, revision: str, only: str | None = None) -> tuple[Commit, dict[str, Blob]]:
        """Return a revision's commit and its files, or just the file at the path `only`."""
        with self.database.read() as connection:
            commit = get_commit(connection, repository, revision)
            tree = files_at(connection, commit, only)
            get_commit(connection, repository, commit.id)  # had it just been deleted, it would look empty
        return commit, tree

    def content(self, digest: str) -> Path:
        if not (path := self.blobs.path(digest)).exists():
            raise Unavailable("A stored file is not in this server's home. Servers of one database must share a home.")
        return path

    def commit(self, repository: Repository, branch: str, staged: StagingArea, changes: CommitChanges) -> Commit:
        with self.blobs.storing(staged, changes.added.values()), self.database.write() as connection:
            head = get_commit(connection, repository, branch_name(branch))
            if changes.parent and not head.id.startswith(changes.parent.lower()):
                raise HTTPException(412, f"{branch} has moved on from the parent commit, to {head.id}.")
            return add_commit(connection, head, changes)

    def remove(self, repository: Repository, branch: str | None = None) -> None:
        """Delete one branch, or the whole repository, and have its unused contents collected."""
        with self.database.write() as connection:
            get_commit(connection, repository, branch_name(branch or MAIN))
            for table in (commits, files):
                own = table.delete().where(table.c.repository == repository.key)
                connection.execute(own.where(table.c.branch == branch) if branch else own)
        self.collector.wake()

    def collect(self) -> None:
        self.blobs.collect(self._unused)

    def _unused(self, digests: list[str]) -> set[str]:
        left = set(digests)
        with self.database.write() as connection:  # waits for a commit whose server died as it was being made
            for first in range(0, len(digests), _QUERY_BATCH):
                among = files.c.digest.in_(digests[first : first + _QUERY_BATCH])
                left.difference_update(connection.scalars(select(files.c.digest).where(among).distinct()))
        return left


def init_repository(connection: Connection, repository: Repository) -> bool:
    """Create the repository if it does not exist, and return whether it is new."""
    if find_commit(connection, repository):
        return False
    if not namespaces.find(connection, repository.namespace):
        namespaces.add(connection, Document(name=repository.namespace))
    start_branch(connection, repository, MAIN)
    return True


def _apply_changes(before: Mapping[str, Blob], changes: CommitChanges) -> dict[str, Blob]:
    kept, unmatched = dict(before), set(changes.deleted)
    for path in before if changes.deleted else ():
        if matches := changes.deleted.intersection([path, *(f"{folder}/" for folder in folders_of(path))]):
            unmatched -= matches
            del kept[path]
    if unmatched:
        raise HubNotFound("Entry", f"There is no {min(unmatched)!r} to delete.")
    check_tree(after := kept | changes.added)
    return after


def _own_folder(database: Database) -> str:
    """Name this database's own folder, so that a server on the wrong database cannot collect another's files."""
    with database.write() as connection:
        return (_folders.all(connection) or [_folders.add(connection, Document(name=uuid.uuid4().hex))])[0].name


@dataclass(frozen=True)
class Commit:
    repository: str
    branch: str
    number: int
    id: str
    summary: str
    created_at: datetime


@dataclass
class CommitChanges:
    deleted: set[str] = field(default_factory=set)  # before any are added; a folder ends in /
    added: dict[str, Blob] = field(default_factory=dict)
    summary: str = ""
    parent: str | None = None


def find_commit(connection: Connection, repository: Repository, revision: str = MAIN) -> Commit | None:
    column = commits.c.id if COMMIT_ID.fullmatch(revision) else commits.c.branch
    matching = select(commits).where(commits.c.repository == repository.key, column == revision)
    row = connection.execute(matching.order_by(commits.c.number.desc()).limit(1)).first()
    return Commit(*row) if row else None


def get_commit(connection: Connection, repository: Repository, revision: str = MAIN) -> Commit:
    if commit := find_commit(connection, repository, revision):
        return commit
    if find_commit(connection, repository):
        raise HubNotFound("Revision", f"hf://{repository.url} has no revision {revision}.")
    raise HubNotFound("Repo", f"The Data Store has no repository hf://{repository.url}.")


def commit_log(connection: Connection, commit: Commit) -> list[Commit]:
    earlier = select(commits).where(*_of_branch(commits, commit), commits.c.number <= commit.number)
    return [Commit(*row) for row in connection.execute(earlier.order_by(commits.c.number.desc()))]


def branch_heads(connection: Connection, repository: Repository) -> dict[str, str]:
    """Return the id of each branch's last commit."""
    own = select(commits.c.branch, commits.c.id).where(commits.c.repository == repository.key)
    return dict(connection.execute(own.order_by(commits.c.number)).all())


def repository_keys(connection: Connection, start: str) -> list[str]:
    """Return the repository keys that have this prefix."""
    key = commits.c.repository
    first = select(key).where(commits.c.branch == MAIN, commits.c.number == 0, key.startswith(start, autoescape=True))
    return sorted(found for found in connection.scalars(first) if found.startswith(start))  # LIKE may ignore case


def files_at(connection: Connection, commit: Commit, only: str | None = None) -> dict[str, Blob]:
    statement = select(files.c.path, files.c.digest, files.c.size).where(
        *_of_branch(files, commit),
        files.c.added <= commit.number,
        or_(files.c.removed.is_(None), files.c.removed > commit.number),
    )
    rows = connection.execute(statement if only is None else statement.where(files.c.path == only))
    return {path: Blob(digest, size) for path, digest, size in sorted(map(tuple, rows))}


def start_branch(connection: Connection, repository: Repository, branch: str, origin: Commit | None = None) -> Commit:
    """Create a branch that is empty, or that has the files of `origin`."""
    empty = Commit(repository.key, branch, 0, secrets.token_hex(20), "Initial commit", now())
    commit = replace(origin, branch=branch, number=0) if origin else empty
    _insert_commit(connection, commit, files_at(connection, origin) if origin else {})
    return commit


def add_commit(connection: Connection, head: Commit, changes: CommitChanges) -> Commit:
    """Record a commit after the branch's `head`, unless it would change nothing."""
    before = files_at(connection, head)
    after = _apply_changes(before, changes)
    if before == after:
        return head
    commit = replace(head, number=head.number + 1, id=secrets.token_hex(20), summary=changes.summary, created_at=now())
    if gone := [{"gone": path} for path, blob in before.items() if after.get(path) != blob]:
        present = (*_of_branch(files, head), files.c.path == bindparam("gone"), files.c.removed.is_(None))
        connection.execute(files.update().where(*present).values(removed=commit.number), gone)
    _insert_commit(connection, commit, {path: blob for path, blob in after.items() if before.get(path) != blob})
    return commit


def _insert_commit(connection: Connection, commit: Commit, added: Mapping[str, Blob]) -> None:
    connection.execute(commits.insert().values(asdict(commit)))
    place = {"repository": commit.repository, "branch": commit.branch, "added": commit.number}
    if added:
        connection.execute(files.insert(), [{**place, "path": path, **blob._asdict()} for path, blob in added.items()])


def _of_branch(table: Table, commit: Commit) -> tuple[Condition, Condition]:
    return table.c.repository == commit.repository, table.c.branch == commit.branch


class Blob(NamedTuple):
    digest: str
    size: int


class StagingArea:
    """A folder of incoming contents. Each is named by its digest once it is safely on disk."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._next = folder, folder / "next"
        self._hash = hashlib.sha256()

    def begin(self) -> None:
        self._next.touch()
        self._hash = hashlib.sha256()

    def write(self, content: bytes) -> None:
        with self._next.open("ab") as file:
            file.write(content)
        self._hash.update(content)

    def end(self) -> Blob:
        """Finish the current file. Uploads must leave some disk free, since deleting them writes to the database."""
        disk = shutil.disk_usage(self.folder)
        if disk.free < min(disk.total // 50, _MAX_RESERVED_BYTES):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._seal(self._hash.hexdigest())

    def adopt(self, file: Path) -> Blob:
        link_or_copy(file.resolve(), self._next)
        return self._seal(sha256_of(self._next))

    def _seal(self, digest: str) -> Blob:
        blob = Blob(digest, self._next.stat().st_size)
        if (self.folder / digest).exists():
            self._next.unlink()
        else:
            self._next.chmod(self._next.stat().st_mode & 0o444)
            atomic.sync(self._next)
            self._next.rename(self.folder / digest)
        return blob


class BlobStore:
    """Contents by digest. Servers that share the folder take turns through file locks, which end with their process."""

    def __init__(self, folder: Path) -> None:
        self._lock, self._blobs, self._incoming = folder / "lock", folder / "blobs", folder / "incoming"
        with atomic.writing(folder):
            for made in (self._blobs, self._incoming):
                made.mkdir(parents=True, exist_ok=True)
            self._lock.touch()
            for parent in self._blobs.parents[:3]:
                atomic.sync(parent)

    def path(self, digest: str) -> Path:
        return self._blobs / digest[:2] / digest

    def pinned(self) -> AbstractContextManager[None]:
        """Keep garbage collection from running during the block."""
        return _locked(self._lock, fcntl.LOCK_SH)

    @contextmanager
    def staging(self) -> Iterator[StagingArea]:
        staged = StagingArea(self._incoming / uuid.uuid4().hex)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, staged.folder, ignore_errors=True)
            with self.pinned():
                staged.folder.mkdir()
                stack.enter_context(_locked(staged.folder / "lock", fcntl.LOCK_EX))
            yield staged

    @contextmanager
    def storing(self, staged: StagingArea, blobs: Iterable[Blob]) -> Iterator[None]:
        """Move staged contents into the store, replacing damaged copies.

        They are collected later unless the block records them.
        """
        with self.pinned():
            paths = {self.path(blob.digest) for blob in blobs}
            for path in paths:
                if not path.exists() or sha256_of(path) != path.name:
                    path.parent.mkdir(exist_ok=True)
                    (staged.folder / path.name).replace(path)
            for folder in {self._blobs, *(path.parent for path in paths)}:
                atomic.sync(folder)
            yield

    def collect(self, unused: Callable[[list[str]], set[str]]) -> None:
        """Remove dead servers' staging areas, and the contents that `unused` picks from the digests it is shown."""
        with _locked(self._lock, fcntl.LOCK_EX):
            areas = list(self._incoming.iterdir())
        for staged in areas:
            with suppress(BlockingIOError, FileNotFoundError), _locked(staged / "lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(staged, ignore_errors=True)
        for folder in self._blobs.glob("??"):
            if doubtful := unused([path.name for path in folder.iterdir()]):
                with _locked(self._lock, fcntl.LOCK_EX):
                    for digest in unused(list(doubtful)):
                        (folder / digest).unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, one without links, or too many links
        shutil.copy(source, target)


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    with path.open("a+b") as file:
        fcntl.flock(file, how)
        yield
