"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from tunewright.config.downloading import downloading
from tunewright.config.spec import ModelSpec
from tunewright.errors import ModelError, SpecError

SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.md", "LICENSE*", "NOTICE*")
WEIGHT_FILES = "model*.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: ModelSpec, *, weights: bool) -> Path:
    """The model's folder. A hub model is downloaded if need be, its weights only when asked for."""
    if not model.path:
        raise SpecError("No model is named. Give --model, or model.path: a hub id or a folder.")
    folder = Path(model.path).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or not _HUB_ID.fullmatch(model.path):
        raise ModelError(f"{model.path} is not a folder. Name the folder that holds config.json, or a hub id.")
    return _download(model, weights and model.init == "checkpoint")


def pin(model: ModelSpec, folder: Path) -> ModelSpec:
    """The same model, named so that it is found again from any directory and after the hub's copy changes."""
    local = Path(model.path).expanduser().is_dir()
    return model.model_copy(update={"path": str(folder)} if local else {"revision": folder.name})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return content


def _decode_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _download(model: ModelSpec, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*SIDE_FILES, *([WEIGHT_FILES] if weights else [])]
    with downloading(model.path, ModelError):
        return Path(snapshot_download(model.path, revision=model.revision, allow_patterns=patterns))
