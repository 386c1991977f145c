"""Writes that either happen whole or leave what was there, whenever the process dies or the disk fills."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunewright.errors import DiskFull, RunError, is_disk_full

PARTIAL = ".partial"
_MOVING = f".moving{PARTIAL}"  # lists what is being moved into a folder that was there already


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
        sync(draft)


def is_vacant(path: Path) -> bool:
    """Whether `new_folder` would overwrite nothing but what an interrupted call of it left."""
    if not path.is_dir():
        return not path.exists()
    left = _being_moved(path)
    return all(entry.name.endswith(PARTIAL) or entry.name in left for entry in path.iterdir())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill; its content appears at `path` once the block has ended well."""
    # An empty folder may be a mount point or a shell's current directory, so it is filled, not replaced.
    target = path / f"new{PARTIAL}" if path.is_dir() else path
    if target != path:
        with writing(path):
            for name in (*_being_moved(path), target.name, _MOVING):
                remove(path / name)
    with staged(target) as draft:
        draft.mkdir(parents=True)
        yield draft
        for file in draft.rglob("*"):
            sync(file)
        sync(draft)
    if target != path:
        # Nothing loads a model without its config, so that comes last.
        names = sorted((entry.name for entry in target.iterdir()), key=("config.json", "adapter_config.json").count)
        with writing(path):
            (path / _MOVING).write_text("/".join(names), "utf-8", "surrogateescape")
            for name in names:
                (target / name).rename(path / name)
            target.rmdir()
            (path / _MOVING).unlink()
            sync(path)


@contextmanager
def only_new_folder(path: Path) -> Iterator[Path]:
    """As `new_folder`, for a place that the user names. It is refused if that is taken, or another is filling it."""
    lock = path / f".lock{PARTIAL}" if path.is_dir() else path.with_name(f".{path.name}.lock{PARTIAL}")
    taken = RunError(f"{path} already exists and is not an empty folder. Choose another --out.")
    if not is_vacant(path):
        raise taken
    with writing(path):
        lock.parent.mkdir(parents=True, exist_ok=True)
        stream = lock.open("a")
    with stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock.stat().st_ino != os.fstat(stream.fileno()).st_ino:
                raise FileNotFoundError  # its holder removed it just now
        except (BlockingIOError, FileNotFoundError):
            raise RunError(f"Another export is writing {path}. Choose another --out.") from None
        try:
            if not is_vacant(path):
                raise taken
            with new_folder(path) as draft:
                yield draft
        finally:
            lock.unlink(missing_ok=True)


def _being_moved(path: Path) -> list[str]:
    """The entries that a killed `new_folder` may have put into the folder."""
    listing = path / _MOVING
    names = listing.read_text("utf-8", "surrogateescape").split("/") if listing.exists() else []
    return [entry.name for entry in path.iterdir() if entry.name in names]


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
        kind = DiskFull if is_disk_full(error) else RunError
        raise kind(f"Cannot write {path}: {error.strerror or error}. What was saved before is intact.") from None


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
