"""A model's folder is only data. Even without `trust_remote_code`, transformers lets some settings in it lead to a
pickle, to another model or to code on the hub."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunewright.config.hub import read_json
from tunewright.errors import ModelError

_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "processor_config.json")
_OTHER_MODELS = ("adapter_config.json", "audio_tokenizer_config.json")
_REPLACED = ("tokenizer_file", "special_tokens_map_file")  # old tokenizer configs have these, and they are not read
_USUAL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def check_inert(folder: Path) -> None:
    """Call this before transformers reads the folder."""
    found = [f"the file {name}" for name in _OTHER_MODELS if (folder / name).exists()]
    for name in _SETTINGS:
        if (folder / name).exists():
            settings = read_json(folder / name)
            found += [f"{key} in {name}" for key in (*_leading_away(settings), *_other_files(folder / name, settings))]
    if found:
        raise ModelError(
            f"{folder} has {found[0]}, which would make transformers load other files or code. Only the folder's own "
            "safetensors weights are read, and no model's code is run. Remove it."
        )


def _other_files(file: Path, settings: dict[str, Any]) -> Iterator[str]:
    """Many a published tokenizer names a file on its author's machine, which does no harm."""
    for key, value in settings.items():
        is_read = key.endswith("_file") and not (file.name == "tokenizer_config.json" and key in _REPLACED)
        exists = isinstance(value, str) and os.path.exists(value)  # noqa: PTH110 (it never raises)
        if is_read and exists and Path(value).absolute().parent != file.absolute().parent:
            yield key


def _leading_away(settings: dict[str, Any]) -> Iterator[str]:
    pending = [settings]
    while pending:
        for key, value in pending.pop().items():
            elsewhere = key.endswith(("_implementation", "_implementation_internal", "fast_tokenizer_files"))
            other_weights = key == "transformers_weights" and value not in _USUAL_WEIGHTS
            other_model = key in ("configuration_files", "audio_tokenizer")
            other_words = key in ("vocab", "merges", "gguf_file", "init_inputs") and isinstance(value, str | list)
            if value and ((elsewhere and "/" in str(value)) or other_weights or other_model or other_words):
                yield key
            pending += [value] if isinstance(value, dict) else []
