"""Encoded rows in a file, so that memory does not grow with the data and a second run need not encode them."""

import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from tunewright.data.encoder import Example, sides_of

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE examples (ids BLOB, supervised BLOB, details TEXT);
    CREATE TABLE others (example INTEGER, is_rejected INTEGER, ids BLOB, supervised BLOB, details TEXT);
    CREATE INDEX others_by_example ON others (example);
    CREATE TABLE keys (origin TEXT, prompt BLOB, document BLOB);
    CREATE TABLE images (path BLOB PRIMARY KEY, status TEXT);
    CREATE TABLE summary (content TEXT);
"""
_DETAILS = ("line", "file", "images", "image_digest", "text", "learns_from_images")


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    @classmethod
    def create(cls, file: Path) -> Self:
        connection = sqlite3.connect(file, check_same_thread=False)
        connection.executescript(_SCHEMA)
        return cls(connection)

    @classmethod
    def open(cls, file: Path) -> Self | None:
        """None if it is absent or damaged, or if an image has changed, come or gone since it was written."""
        with suppress(sqlite3.Error, ValueError):
            uri = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
            store = cls(sqlite3.connect(uri, uri=True, check_same_thread=False))
            images = store._query("SELECT * FROM images")
            if store._query("PRAGMA quick_check") == [("ok",)] and all(status(path) == old for path, old in images):
                with suppress(OSError):
                    os.utime(file)  # the cache evicts what was used longest ago
                return store
        return None

    def __del__(self) -> None:
        self._connection.close()

    def add(self, example: Example, prompt: str | None, document: str | None) -> None:
        """Its prompt, or else its tokens, and its document are kept as short hashes."""
        columns = _columns(example)
        keys = [_key(prompt.encode() if prompt else columns[0]), document and _key(ascii(document).encode())]
        number = self._connection.execute("INSERT INTO examples VALUES (?, ?, ?)", columns).lastrowid
        others = (other for other in sides_of([example]) if other is not example)
        values = ((number, other is example.rejected, *_columns(other)) for other in others)
        self._connection.executemany("INSERT INTO others VALUES (?, ?, ?, ?, ?)", values)
        origin = example.origin.encode(errors="replace").decode()  # a file's name need not be UTF-8
        self._connection.execute("INSERT INTO keys VALUES (?, ?, ?)", (origin, *keys))

    def watch(self, images: Iterable[tuple[bytes, str]]) -> None:
        self._connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", images)

    def finish(self, summary: dict[str, Any]) -> None:
        self._connection.execute("INSERT INTO summary VALUES (?)", (json.dumps(summary),))
        self._connection.commit()

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads(self._query("SELECT * FROM summary")[0][0])

    def keys(self, kind: str) -> list[Any]:
        """One column of the keys, in the rows' order."""
        return [key for (key,) in self._query(f"SELECT {kind} FROM keys ORDER BY rowid")]

    def example(self, index: int) -> Example:
        (own,) = self._query("SELECT * FROM examples WHERE rowid = ?", index + 1)
        others = self._query("SELECT * FROM others WHERE example = ? ORDER BY rowid", index + 1)
        earlier = tuple(_example(*columns) for _, is_rejected, *columns in others if not is_rejected)
        rejected = next((_example(*columns) for _, is_rejected, *columns in others if is_rejected), None)
        return replace(_example(*own), earlier=earlier, rejected=rejected) if others else _example(*own)

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()


class Examples(Sequence[Example]):
    """Some of a store's rows, each read when it is asked for."""

    def __init__(self, store: Store, indices: Sequence[int]) -> None:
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

    def subset(self, places: Iterable[int]) -> "Examples":
        return Examples(self._store, [self._indices[place] for place in places])

    def keys(self, kind: str) -> list[Any]:
        """Each row's "origin", or its hash of the "prompt" or the "document"."""
        keys = self._store.keys(kind)
        return [keys[index] for index in self._indices]


def status(path: bytes) -> str:
    """Changes whenever the file does."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError as error:
        return str(error.errno)
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


def _columns(example: Example) -> tuple[bytes, bytes, str]:
    details = json.dumps([getattr(example, name) for name in _DETAILS])
    return example.ids.astype("<i4").tobytes(), np.packbits(example.loss_mask).tobytes(), details


def _example(tokens: bytes, loss_mask: bytes, details: str) -> Example:
    ids = np.frombuffer(tokens, "<i4").astype(np.int32)
    mask = np.unpackbits(np.frombuffer(loss_mask, np.uint8), count=len(ids)).astype(bool)
    fields = dict(zip(_DETAILS, json.loads(details), strict=True))
    return Example(ids, mask, images=tuple(fields.pop("images")), **fields)


def _key(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()
