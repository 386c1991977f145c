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
from tunewright.data.files import cache_folder, file_digest

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE sequences (example INTEGER, is_rejected INTEGER, ids BLOB, loss_mask BLOB, details TEXT);
    CREATE INDEX sequences_by_example ON sequences (example);
    CREATE TABLE keys (origin TEXT, prompt BLOB, document BLOB);
    CREATE TABLE images (path BLOB PRIMARY KEY, status TEXT);
    CREATE TABLE summary (content TEXT);
"""
_DETAILS = ("line", "file", "images", "image_digest", "text", "learns_from_images", "scoring")
MAX_BYTES, _MAX_IDLE_DAYS = 20 * 2**30, 30
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pillow", "av", "pypdfium2", "pyarrow", "openpyxl")


def entry_path(files: Iterable[Path], *settings: object) -> Path:
    """Return the entry for these files and settings. A change to this package or its libraries gives a new one."""
    parts = [[(str(file), file_digest(file)) for file in files], settings, _code_version()]
    return cache_folder() / "rows" / f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}.sqlite"


@contextmanager
def writing_entry(entry: Path) -> Iterator["ExampleStore"]:
    """Yield an empty store, which stays open. Its file becomes the entry, or is deleted if the cache is read-only."""
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(entry.parent)
        descriptor, name = tempfile.mkstemp(".partial", dir=entry.parent)
    except OSError:
        descriptor, name = tempfile.mkstemp(".partial")
    draft = Path(name)
    try:
        store = ExampleStore(sqlite3.connect(draft, check_same_thread=False))
        store.connection.executescript(_SCHEMA)
        yield store
        store.connection.commit()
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


def file_signature(path: str | bytes) -> str:
    """Return a string that changes whenever the file does."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError as error:
        return str(error.errno)
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


class ExampleStore:
    """One cache entry. An example has a row in "keys", and one in "sequences" for each of its sequences."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection, self._lock = connection, threading.Lock()

    @classmethod
    def open(cls, file: Path) -> Self | None:
        """Open an entry. Return None if it is absent or damaged, or if any image has changed since it was written."""
        with suppress(sqlite3.Error, ValueError):
            uri = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
            store = cls(sqlite3.connect(uri, uri=True, check_same_thread=False))
            images = store.query("SELECT * FROM images")
            is_intact = store.query("PRAGMA quick_check") == [("ok",)]
            if is_intact and all(file_signature(path) == old for path, old in images):
                with suppress(OSError):
                    os.utime(file)  # the cache evicts what was used longest ago
                return store
        return None

    def __del__(self) -> None:
        self.connection.close()

    def add(self, example: Example, prompt: str | None, document: str | None) -> None:
        """Store an example, with short hashes of its prompt (or else its tokens) and its document."""
        origin = example.origin.encode(errors="replace").decode()  # a file's name need not be UTF-8
        asked = _short_hash(prompt.encode() if prompt else example.ids.astype("<i4").tobytes())
        keys = origin, asked, document and _short_hash(ascii(document).encode())
        number = self.connection.execute("INSERT INTO keys VALUES (?, ?, ?)", keys).lastrowid
        values = ((number, one is example.rejected, *_serialize(one)) for one in flatten_examples([example]))
        self.connection.executemany("INSERT INTO sequences VALUES (?, ?, ?, ?, ?)", values)

    def add_images(self, signatures: dict[str, str]) -> None:
        values = ((os.fsencode(path), signature) for path, signature in signatures.items())
        self.connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", values)

    def add_summary(self, summary: dict[str, Any]) -> None:
        self.connection.execute("INSERT INTO summary VALUES (?)", (json.dumps(summary),))

    def contents(self) -> tuple["CachedExamples", dict[str, Any]]:
        ((count, summary),) = self.query("SELECT (SELECT count(*) FROM keys), content FROM summary")
        return CachedExamples(self, range(count)), json.loads(summary)

    def example(self, index: int) -> Example:
        rows = self.query("SELECT * FROM sequences WHERE example = ? ORDER BY rowid", index + 1)
        *earlier, own = (_deserialize(*columns) for _, is_rejected, *columns in rows if not is_rejected)
        rejected = next((_deserialize(*columns) for _, is_rejected, *columns in rows if is_rejected), None)
        return replace(own, earlier=tuple(earlier), rejected=rejected)

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self.connection.execute(statement, values).fetchall()


class CachedExamples(Sequence[Example]):
    """A view of some of a store's examples, each of which is read from disk on demand."""

    def __init__(self, store: ExampleStore, indices: Sequence[int]) -> None:
        self._store, self._indices = store, indices

    def __len__(self) -> int:
        return len(self._indices)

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
        rows = self._store.query(f"SELECT {kind} FROM keys ORDER BY rowid")
        return [rows[index][0] for index in self._indices]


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
