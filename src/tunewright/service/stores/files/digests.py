"""Checking files against the SHA-256 that a Data Store has for each."""

import hashlib
import json
import time
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from tunewright.config.hub import WEIGHT_FILES
from tunewright.errors import RunError

_LARGE = 2**24
_COARSEST_CLOCK = 2  # seconds, within which a file system may give two writes one time

Digests = Mapping[str, str | None]  # by path. An external store may have none for a file that is not in LFS


class Damaged(RunError):
    def __init__(self, url: str, path: str) -> None:
        super().__init__(
            f"{path} of {url} is damaged: it is not what was stored. Restore it from a backup, or upload it again."
        )


def sha256_of(file: Path) -> str:
    """A large file is read again only if it has been written to. Its hard links count as the same file."""
    stat = file.stat()
    is_settled = stat.st_size > _LARGE and stat.st_mtime < time.time() - _COARSEST_CLOCK
    known = _remembered(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns) if is_settled else []
    if not known:
        with file.open("rb") as stream:
            known.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return known[0]


@lru_cache(2**14)
def _remembered(*identity: int) -> list[str]:
    return []


def first_damaged(folder: Path, digests: Digests) -> str | None:
    """The path of a file that is missing from the folder, or differs."""
    for path, digest in digests.items():
        if not (file := folder / path).is_file() or (digest and digest != sha256_of(file)):
            return path
    return None


def weights_digest(digests: Digests) -> str | None:
    """Of the tensors that a loader would read. None if there are none, or if the store has no digest for some."""
    pattern = "adapter_model.safetensors" if "adapter_config.json" in digests else WEIGHT_FILES
    weights = {path: digest for path, digest in digests.items() if "/" not in path and fnmatchcase(path, pattern)}
    known = weights and all(weights.values())
    return hashlib.sha256(json.dumps(weights, sort_keys=True).encode()).hexdigest()[:32] if known else None
