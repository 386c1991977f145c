"""Which of a model's files are kept, and whether a folder holds a whole model.

Each check gives what is wrong as the rest of a sentence about the folder, or None.
"""

import hashlib
import os
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunewright.config.hub import SIDE_FILES, WEIGHT_FILES, check_inert, read_json
from tunewright.errors import ModelError

_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tekken.json")
_MOST_JSON_BYTES = 64 * 2**20
_UNTRAINABLE = {
    "llama_bidirec": "holds an embedding model, and those are not supported",
    "nemotron-nas": "holds a DeciLM model, which only its own code can build, and a model's code is never run",
}


def is_wanted(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in (*SIDE_FILES, WEIGHT_FILES))


def fault(folder: Path) -> str | None:
    try:
        if not folder.is_dir():
            return "is not a folder"
        names = {file.name for file in folder.iterdir() if file.is_file()}
        return absence(names) or _missing_shard(folder, names)
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def absence(names: set[str]) -> str | None:
    """From the names of the files alone."""

    def has(*patterns: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    if has("adapter_config.json"):
        return "holds an adapter, not a whole model (train with lora_merged or all_weights to get one)"
    if not has("config.json"):
        return "has no config.json"
    if not has("*.safetensors"):
        return f"has no {WEIGHT_FILES}, and weights in other formats are never loaded"
    if has("model*-of-*.safetensors") and not has(_INDEX):
        return f"has no {_INDEX}"
    return None if has(*_VOCABULARIES) else "has no tokenizer"


def objection(folder: Path) -> str | None:
    """What a worker would refuse, from the configs alone, so that weights are not downloaded in vain."""
    try:
        for file in (*folder.glob("*config.json"), *folder.glob("special_tokens_map.json")):
            _read(file)
        check_inert(folder)
        return _UNTRAINABLE.get(str(_read(folder / "config.json").get("model_type")))
    except ModelError as error:
        return f"cannot be used. {str(error).replace(f'{folder}/', 'Its ').replace(str(folder), 'It').rstrip('.')}"


def _missing_shard(folder: Path, names: set[str]) -> str | None:
    if _INDEX not in names:
        return None
    if (shards := _shards(folder / _INDEX, (folder / _INDEX).stat().st_ctime_ns)) is None:
        return f"has a {_INDEX} that cannot be read"
    missing = shards - {name for name in names if name.endswith(".safetensors")}
    return f"lacks {min(map(ascii, missing))[:200]}, which its {_INDEX} names" if missing else None


@lru_cache(256)
def _shards(index: Path, version: int) -> frozenset[str] | None:
    try:
        return frozenset(_read(index)["weight_map"].values())
    except (ModelError, KeyError, AttributeError, TypeError):
        return None


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MOST_JSON_BYTES:
        raise ModelError(f"{file} is over the limit of {_MOST_JSON_BYTES // 2**20} MiB.")
    try:
        return read_json(file)
    except (RecursionError, TypeError):
        raise ModelError(f"{file} is not JSON that can be read.") from None


def fingerprint(folder: Path) -> str:
    """Tells one model's weights from another's, by 64 samples of each file."""
    digest = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb", buffering=0) as stream:
            size = file.stat().st_size
            digest.update(b"".join(os.pread(stream.fileno(), 4096, size * part // 64) for part in range(64)))
    return digest.hexdigest()[:32]
