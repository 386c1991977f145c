"""Writes that either happen whole or leave what was there, whenever the process dies or the disk fills."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunewright.errors import RunError

PARTIAL = ".partial"


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
        sync(draft)


def is_vacant(path: Path) -> bool:
    """Whether `new_folder` would overwrite nothing."""
    return not path.exists() or (path.is_dir() and all(entry.name.endswith(PARTIAL) for entry in path.iterdir()))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill; its content appears at `path` once the block has ended well."""
    # An empty folder may be a mount point or a shell's current directory, so it is filled, not replaced.
    target = path / "new" if path.is_dir() else path
    with staged(target) as draft:
        draft.mkdir(parents=True)
        yield draft
        for file in draft.rglob("*"):
            sync(file)
        sync(draft)
    if target != path:
        for entry in target.iterdir():
            entry.rename(path / entry.name)
        target.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the path and the cause."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}. What was saved before is intact.") from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        remove(draft)
        try:
            yield draft
            draft.replace(path)
            sync(path.parent)
        finally:
            remove(draft)
