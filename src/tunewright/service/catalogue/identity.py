"""Telling whether a target is still the model that an adapter was trained on."""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunewright.config.hub import WEIGHT_FILES, read_json
from tunewright.errors import ModelError

_WHOLE_UP_TO = 2 * 2**30  # bytes of weights
_SAMPLE, _MOST_HEADER_BYTES = 1024, 2**27
_TEMPLATE_KEY = "chat_template"  # which older checkpoints keep in their tokenizer's or processor's config
_VOCABULARY = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_PARTS = {  # by their names in a model's custom fields: what each is called, and its files
    "base_tensors": ("weights", (WEIGHT_FILES,)),
    "base_config": ("config.json", ("config.json",)),
    "base_tokenizer": ("tokenizer", _VOCABULARY),
    "base_processor": ("image processor", ("*processor_config.json",)),
    "base_template": ("chat template", ("chat_template.*", "additional_chat_templates/*", "*r_config.json")),
}

Stamp = tuple[Path, int, int, int]


def identify(folder: Path) -> dict[str, str]:
    """A digest of each part. A part is read again only when one of its files has been written to."""
    return {part: _digest(part, _stamps(folder, patterns)) for part, (_, patterns) in _PARTS.items()}


def changed(folder: Path, known: Mapping[str, Any], *, own_template: bool) -> list[str]:
    """The parts that differ from those in `known`. The base's template is nothing to an adapter that has its own."""
    return [
        name
        for part, (name, patterns) in _PARTS.items()
        if part in known
        and not (own_template and part == "base_template")
        and known[part] != _digest(part, _stamps(folder, patterns))
    ]


def _stamps(folder: Path, patterns: Iterable[str]) -> tuple[Stamp, ...]:
    files = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return tuple((file, (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files)


@lru_cache(256)
def _digest(part: str, stamps: tuple[Stamp, ...]) -> str:
    digest, is_large = hashlib.sha256(), sum(size for _, size, _, _ in stamps) > _WHOLE_UP_TO
    for file, *_ in stamps:
        for piece in _samples(file) if is_large else _content(file, part):
            digest.update(piece)
    return digest.hexdigest()[:32]


def _content(file: Path, part: str) -> Iterator[bytes]:
    """A config counts by its meaning, so that saving it again changes nothing."""
    if not file.name.endswith("config.json"):
        with file.open("rb") as stream:
            yield hashlib.file_digest(stream, "sha256").digest()
        return
    settings = read_json(file)
    template = settings.pop(_TEMPLATE_KEY, None)
    settings.pop("transformers_version", None)
    if meant := template if part == "base_template" else settings:
        yield json.dumps(meant, sort_keys=True).encode()


def _samples(file: Path) -> Iterator[bytes]:
    """The header, and the start, the middle and the end of every tensor."""
    with file.open("rb", buffering=0) as stream:
        try:
            (length,) = struct.unpack("<Q", stream.read(8))
            yield (header := stream.read(min(length, _MOST_HEADER_BYTES)))
            spans = [entry["data_offsets"] for name, entry in json.loads(header).items() if name != "__metadata__"]
            for start, end in sorted(spans):
                size = min(_SAMPLE, end - start)
                for place in (start, (start + end - size) // 2, end - size):
                    yield os.pread(stream.fileno(), size, 8 + length + place)
        except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise ModelError(f"The target's {file.name} is damaged. Fetch it again.") from None
