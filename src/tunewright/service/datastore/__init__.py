"""The Data Store: repositories of files, behind the routes of the Hugging Face hub.

This module has its interface, its names for repositories and files, and the digests that check those files.
"""

import hashlib
import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self

from fastapi import HTTPException
from pydantic import Field

from tunewright.config.hub import WEIGHT_FILES
from tunewright.errors import RunError
from tunewright.service.api import NAME, Invalid, Name, NotFound

MAIN = "main"
MAX_FILES = 100_000  # in a revision
COMMIT_ID = re.compile("[0-9a-f]{40}")
_REPOSITORY = NAME.replace("@", "")
_URL = re.compile(rf"hf://(datasets/)?({NAME})/({_REPOSITORY})(?:@({NAME}))?(?:/(.*))?")
_FORBIDDEN = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff]")
_MAX_PATH_BYTES, _MAX_PART_BYTES, _MAX_PARTS = 1024, 255, 32
RepositoryName = Annotated[str, Field(pattern=f"^{_REPOSITORY}$")]
RepositoryKind = Literal["datasets", "models"]
_LARGE = 2**24
_COARSEST_CLOCK = 2  # seconds, within which a file system may give two writes one time
Digests = Mapping[str, str | None]  # by path. An external store may have none for a file that is not in LFS


class DataStore(Protocol):
    """What the service needs from a Data Store.

    Every method raises `Unavailable` while the store is unreachable. Files are named by
    `hf://datasets/NAMESPACE/NAME[@REVISION][/PATH]`, or the same without `datasets/`.
    """

    def pin(self, files_url: str) -> str:
        """Return the files' URL at their current commit. Raises `NotFound`, or `Invalid` for other schemes."""

    def fetch(self, pinned_url: str, folder: Path) -> None:
        """Create `folder` atomically with these files, which must not be modified. Raises `DamagedFile`."""

    def digests(self, pinned_url: str) -> Digests:
        """Return the SHA-256 of each file that `fetch` would give, by its path in the folder."""

    def check(self, pinned_url: str) -> None:
        """Raise `DamagedFile` as `fetch` would, as far as that can be known without a download."""

    def publish(self, folder: Path, files_url: str) -> None:
        """Add the folder's files to a branch, creating it if necessary and keeping its other files.

        This is safe to repeat. The files become read-only, since the store may link to them, and the folder may then be
        removed.
        """


class HubNotFound(NotFound):
    """A 404 with the header by which huggingface_hub chooses its exception."""

    def __init__(self, what: Literal["Repo", "Revision", "Entry"], detail: str) -> None:
        super().__init__(detail)
        self.headers: dict[str, str] = {"x-error-code": f"{what}NotFound"}


class TooManyFiles(HTTPException):
    def __init__(self) -> None:
        super().__init__(413, f"A commit, or a revision, may have at most {MAX_FILES:,} files.")


@dataclass(frozen=True)
class Repository:
    kind: RepositoryKind
    namespace: Name
    name: RepositoryName

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def key(self) -> str:
        """The name that the API's routes and our tables use."""
        return f"{self.kind}/{self.id}"

    @property
    def url(self) -> str:
        """The URL relative to the endpoint, which is the only form that every version of huggingface_hub reads."""
        return self.key.removeprefix("models/")


@dataclass(frozen=True)
class Location:
    """A parsed `hf://` URL."""

    repository: Repository
    revision: str = MAIN
    path: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        if not (found := _URL.fullmatch(url)):
            scheme = re.match(r"(?!hf:)\w{1,20}://", url)  # the rest may hold a password
            raise Invalid(
                (f"This server does not fetch {scheme[0]} URLs. " if scheme else "")
                + "files_url must name files in the Data Store, as hf://datasets/NAMESPACE/NAME[@REVISION][/PATH]."
            )
        dataset, namespace, name, revision, path = found.groups("")
        repository = Repository("datasets" if dataset else "models", namespace, name)
        return cls(repository, revision or MAIN, path and checked_path(path.removesuffix("/")))

    def __str__(self) -> str:
        return f"hf://{self.repository.url}@{self.revision}/{self.path}".removesuffix("/")

    def select(self, paths: Iterable[str]) -> dict[str, str]:
        """Pick the revision's files that this location covers, and map each path to its name in a fetched folder."""
        start = self.path and f"{self.path}/"
        chosen = {
            path: path.rpartition("/")[2] if path == self.path else path.removeprefix(start)
            for path in paths
            if path == self.path or path.startswith(start)
        }
        if self.path and not chosen:
            raise HubNotFound("Entry", f"There is nothing at {self}.")
        return chosen


def checked_path(path: str) -> str:
    """Return the path if any checkout could hold it and it stays inside the repository. Raises `Invalid` otherwise."""
    parts = path.split("/")
    if _FORBIDDEN.search(path):
        fault = "holds a backslash, a control character or broken Unicode"
    elif len(path.encode()) > _MAX_PATH_BYTES or any(len(part.encode()) > _MAX_PART_BYTES for part in parts):
        fault = f"is longer than {_MAX_PATH_BYTES} bytes, or has a part longer than {_MAX_PART_BYTES}"
    elif len(parts) > _MAX_PARTS:
        fault = f"has more than {_MAX_PARTS} parts"
    elif {"", ".", ".."} & set(parts) or re.match("[A-Za-z]:(/|$)", path):
        fault = "is absolute, or has a part that is empty, . or .."
    elif ".git" in (part.lower() for part in parts):
        fault = "has a part named .git"
    else:
        return path
    raise Invalid(f"The path {path[:200]!r} {fault}.")


def folders_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def check_tree(paths: Collection[str]) -> None:
    """Raise an error unless one revision can hold all these files."""
    if len(paths) > MAX_FILES:
        raise TooManyFiles
    for folder in {path.rpartition("/")[0] for path in paths}:
        for name in folders_of(f"{folder}/"):
            if name in paths:
                raise Invalid(f"{name!r} would be both a file and a folder.")


def branch_name(revision: str) -> str:
    if COMMIT_ID.fullmatch(revision):
        raise Invalid(f"{revision} names a commit, and a branch is needed.")
    return revision


def files_to_publish(folder: Path, location: Location) -> dict[str, Path]:
    branch_name(location.revision)
    if location.path:
        raise Invalid(f"{location} is a path in a revision, and only a whole revision can be published.")
    if not folder.is_dir():
        raise Invalid(f"There is no folder {folder} to publish.")
    found = {checked_path(file.relative_to(folder).as_posix()): file for file in folder.rglob("*") if not file.is_dir()}
    check_tree(found)
    return found


class DamagedFile(RunError):
    def __init__(self, url: str, path: str) -> None:
        super().__init__(
            f"{path} of {url} is damaged: it is not what was stored. Restore it from a backup, or upload it again."
        )


def sha256_of(file: Path) -> str:
    """Hash a file. The result for a large file is cached until it is written to, and is shared with its hard links."""
    stat = file.stat()
    is_settled = stat.st_size > _LARGE and stat.st_mtime < time.time() - _COARSEST_CLOCK
    known = _remembered(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns) if is_settled else []
    if not known:
        with file.open("rb") as stream:
            known.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return known[0]


@lru_cache(2**14)
def _remembered(*identity: int) -> list[str]:
    """Return the list, empty at first, that keeps the digest of one version of a file."""
    return []


def first_damaged(folder: Path, digests: Digests) -> str | None:
    """Return the path of a file that is missing from the folder or differs from its digest."""
    for path, digest in digests.items():
        if not (file := folder / path).is_file() or (digest and digest != sha256_of(file)):
            return path
    return None


def weights_digest(digests: Digests) -> str | None:
    """Return one digest of the weight files that a loader would read, or None if any digest is unknown."""
    pattern = "adapter_model.safetensors" if "adapter_config.json" in digests else WEIGHT_FILES
    weights = {path: digest for path, digest in digests.items() if "/" not in path and fnmatchcase(path, pattern)}
    known = weights and all(weights.values())
    return hashlib.sha256(json.dumps(weights, sort_keys=True).encode()).hexdigest()[:32] if known else None
