"""Knowing that a run's files are as they were written. Those of release 0.1.0 have no checksums, and are trusted."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tunewright.errors import RunError

OWN = "checksum"  # in a JSON object: of the rest of that object


def dumps(content: dict[str, Any], indent: int | None = None) -> str:
    """JSON text that holds its own checksum."""
    content = json.loads(json.dumps(content))
    return json.dumps(content | {OWN: digest_of(content)}, indent=indent) + "\n"


def loads(text: bytes) -> dict[str, Any]:
    """The object without its checksum. Raises `ValueError` if it is damaged."""
    if not isinstance(content := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    if OWN in content and content.pop(OWN) != digest_of(content):
        raise ValueError("it does not match its checksum")
    return content


def read(path: Path) -> dict[str, Any]:
    try:
        return loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RunError(f"{path} is missing or damaged: {getattr(error, 'strerror', error)}.") from None


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def check_file(path: Path, checksum: str) -> None:
    try:
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
    except OSError as error:
        raise RunError(f"The checkpoint is not whole. Cannot read {path}: {error.strerror}.") from None
    if digest.hexdigest() != checksum:
        raise RunError(
            f"{path} is damaged: it does not match its checksum. Restore it from a copy, or move {path.parent.name} "
            "out of the run, which then falls back to its other checkpoints."
        )


def seed_for(*parts: object) -> int:
    """A seed that depends on these parts alone, in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
