"""Writes that either happen whole or leave what was there, whenever the process dies or the disk fills."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tunewright.errors import DiskFull, RunError, is_disk_full

PARTIAL = ".partial"
_MOVING = f".moving{PARTIAL}"  # lists what is being moved into a folder that was there already


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def is_vacant(path: Path) -> bool:
    """Return whether `new_folder` would overwrite nothing but what an interrupted call of it left."""
    if not path.is_dir():
        return not path.exists()
    left = _being_moved(path)
    return all(entry.name.endswith(PARTIAL) or entry.name in left for entry in path.iterdir())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill; its content appears at `path` if the block succeeds."""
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
    """Do what `new_folder` does, but refuse a path that is taken or that another process is filling."""
    lock = path / f".lock{PARTIAL}" if path.is_dir() else path.with_name(f".{path.name}.lock{PARTIAL}")
    taken = RunError(f"{path} already exists and is not an empty folder. Choose another --out.")
    if not is_vacant(path):
        raise taken
    busy = f"Another export is writing {path}. Choose another --out."
    with holding_lock(lock, busy) as stream:
        if not (lock.exists() and lock.stat().st_ino == os.fstat(stream.fileno()).st_ino):
            raise RunError(busy)  # its holder removed it just now
        try:
            if not is_vacant(path):
                raise taken
            with new_folder(path) as draft:
                yield draft
        finally:
            lock.unlink(missing_ok=True)


def write_folder_once(folder: Path, write: Callable[[Path], None]) -> Path:
    """Have `write` make a folder, unless it exists. Under a launcher all ranks do this, and the first wins."""
    if not folder.exists():
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as name:
                write(draft := Path(name, "draft"))
                with suppress(OSError):
                    draft.rename(folder)
    return folder


def _being_moved(path: Path) -> list[str]:
    """Return the entries that a killed `new_folder` may have put into the folder."""
    listing = path / _MOVING
    names = listing.read_text("utf-8", "surrogateescape").split("/") if listing.exists() else []
    return [entry.name for entry in path.iterdir() if entry.name in names]


@contextmanager
def holding_lock(file: Path, refusal: str, seconds: float = 0) -> Iterator[IO[str]]:
    """Lock a file, making it and its folder if need be. Raise `refusal` if another holds it for that many seconds."""
    with writing(file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        stream = file.open("a")
    with stream:
        deadline = time.monotonic() + seconds
        while not try_lock(stream):
            if time.monotonic() >= deadline:
                raise RunError(refusal)
            time.sleep(0.1)
        yield stream


def try_lock(file: IO[str], shared: bool = False) -> bool:
    """Lock an open file until it is closed. Return False at once if another holds the lock."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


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
    """Yield a hidden path to write. It is flushed and replaces `path` if the block succeeds, or else is removed."""
    draft = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        remove(draft)
        try:
            yield draft
            sync(draft)
            draft.replace(path)
            sync(path.parent)
        finally:
            remove(draft)
