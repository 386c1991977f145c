"""The on-disk cache of examples, so that memory does not grow with the data and a second run need not encode it.

Each entry is a SQLite file, named by a hash of everything that decides its content.
"""

import hashlib
import json
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from tunewright.data.encoder import Example, flatten_examples
from tunewright.data.files import file_digest

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE examples (ids BLOB, loss_mask BLOB, details TEXT);
    CREATE TABLE others (example INTEGER, is_rejected INTEGER, ids BLOB, loss_mask BLOB, details TEXT);
    CREATE INDEX others_by_example ON others (example);
    CREATE TABLE keys (origin TEXT, prompt BLOB, document BLOB);
    CREATE TABLE images (path BLOB PRIMARY KEY, status TEXT);
    CREATE TABLE summary (content TEXT);
"""
_DETAILS = ("line", "file", "images", "image_digest", "text", "learns_from_images")
MAX_BYTES, _MAX_IDLE_DAYS = 20 * 2**30, 30
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pillow", "pypdfium2", "pyarrow", "openpyxl")


def entry_path(files: Iterable[Path], *settings: object) -> Path:
    """Return the entry for these files and settings. A change to this package or its libraries gives a new one."""
    parts = [[(str(file), file_digest(file)) for file in files], settings, _code_version()]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tunewright"
    folder = Path(os.path.expanduser(os.environ.get("TUNEWRIGHT_CACHE") or home))  # noqa: PTH111, which may raise
    return folder / "rows" / f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}.sqlite"


@contextmanager
def writing_entry(entry: Path) -> Iterator[Path]:
    """Yield a temporary file to fill and keep open. It becomes the entry, or is deleted if the cache is read-only."""
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(entry.parent)
        descriptor, name = tempfile.mkstemp(".partial", dir=entry.parent)
    except OSError:
        descriptor, name = tempfile.mkstemp(".partial")
    draft = Path(name)
    try:
        yield draft
        os.fsync(descriptor)
        with suppress(OSError):
            draft.replace(entry)
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Remove old entries and abandoned partial files. A process that has one open can still read it."""
    total = 0
    with suppress(FileNotFoundError):  # another process is evicting too
        files = [(file, file.stat()) for kind in ("*.sqlite", "*.partial") for file in folder.glob(kind)]
        for file, status in sorted(files, key=lambda item: -item[1].st_mtime):
            total += status.st_size
            days = (time.time() - status.st_mtime) / 86_400
            is_stale = days > 1 if file.suffix == ".partial" else (total > MAX_BYTES or days > _MAX_IDLE_DAYS)
            if is_stale:
                file.unlink()


@cache
def _code_version() -> list[str]:
    here = Path(__file__).parent
    files = [*here.rglob("*.py"), *here.parent.glob("models/*/vision.py")]  # a family may prepare its own images
    digests = [file_digest(file) for file in sorted(files)]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            digests.append(version(library))
    return digests


def file_signature(path: bytes) -> str:
    """Return a string that changes whenever the file does."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError as error:
        return str(error.errno)
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


class ExampleStore:
    """One cache entry. Its "others" table holds the earlier turns and rejected sides of its examples."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    @classmethod
    def create(cls, file: Path) -> Self:
        connection = sqlite3.connect(file, check_same_thread=False)
        connection.executescript(_SCHEMA)
        return cls(connection)

    @classmethod
    def open(cls, file: Path) -> Self | None:
        """Open an entry. Return None if it is absent or damaged, or if any image has changed since it was written."""
        with suppress(sqlite3.Error, ValueError):
            uri = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
            store = cls(sqlite3.connect(uri, uri=True, check_same_thread=False))
            images = store._query("SELECT * FROM images")
            if store._query("PRAGMA quick_check") == [("ok",)] and all(
                file_signature(path) == old for path, old in images
            ):
                with suppress(OSError):
                    os.utime(file)  # the cache evicts what was used longest ago
                return store
        return None

    def __del__(self) -> None:
        self._connection.close()

    def add(self, example: Example, prompt: str | None, document: str | None) -> None:
        """Store an example, with short hashes of its prompt (or else its tokens) and its document."""
        columns = _serialize(example)
        keys = [
            _short_hash(prompt.encode() if prompt else columns[0]),
            document and _short_hash(ascii(document).encode()),
        ]
        number = self._connection.execute("INSERT INTO examples VALUES (?, ?, ?)", columns).lastrowid
        others = (other for other in flatten_examples([example]) if other is not example)
        values = ((number, other is example.rejected, *_serialize(other)) for other in others)
        self._connection.executemany("INSERT INTO others VALUES (?, ?, ?, ?, ?)", values)
        origin = example.origin.encode(errors="replace").decode()  # a file's name need not be UTF-8
        self._connection.execute("INSERT INTO keys VALUES (?, ?, ?)", (origin, *keys))

    def add_images(self, images: Iterable[tuple[bytes, str]]) -> None:
        self._connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", images)

    def finish(self, summary: dict[str, Any]) -> None:
        self._connection.execute("INSERT INTO summary VALUES (?)", (json.dumps(summary),))
        self._connection.commit()

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads(self._query("SELECT * FROM summary")[0][0])

    def keys(self, kind: str) -> list[Any]:
        """Return one column of the "keys" table, in the order of the examples."""
        return [key for (key,) in self._query(f"SELECT {kind} FROM keys ORDER BY rowid")]

    def example(self, index: int) -> Example:
        (own,) = self._query("SELECT * FROM examples WHERE rowid = ?", index + 1)
        others = self._query("SELECT * FROM others WHERE example = ? ORDER BY rowid", index + 1)
        earlier = tuple(_deserialize(*columns) for _, is_rejected, *columns in others if not is_rejected)
        rejected = next((_deserialize(*columns) for _, is_rejected, *columns in others if is_rejected), None)
        return replace(_deserialize(*own), earlier=earlier, rejected=rejected) if others else _deserialize(*own)

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()


class CachedExamples(Sequence[Example]):
    """A view of some of a store's examples, each of which is read from disk on demand."""

    def __init__(self, store: ExampleStore, indices: Sequence[int]) -> None:
        self._store, self._indices = store, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Example]:
        return map(self._store.example, self._indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return list(map(self._store.example, self._indices[index]))
        return self._store.example(self._indices[index])

    def subset(self, indices: Iterable[int]) -> "CachedExamples":
        return CachedExamples(self._store, [self._indices[index] for index in indices])

    def keys(self, kind: str) -> list[Any]:
        """Return each example's "origin", or the hash of its "prompt" or "document"."""
        keys = self._store.keys(kind)
        return [keys[index] for index in self._indices]


def _serialize(example: Example) -> tuple[bytes, bytes, str]:
    details = json.dumps([getattr(example, name) for name in _DETAILS])
    return example.ids.astype("<i4").tobytes(), np.packbits(example.loss_mask).tobytes(), details


def _deserialize(tokens: bytes, loss_mask: bytes, details: str) -> Example:
    ids = np.frombuffer(tokens, "<i4").astype(np.int32)
    mask = np.unpackbits(np.frombuffer(loss_mask, np.uint8), count=len(ids)).astype(bool)
    fields = dict(zip(_DETAILS, json.loads(details), strict=True))
    return Example(ids, mask, images=tuple(fields.pop("images")), **fields)


def _short_hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()
