"""The model families, and finding the one that a checkpoint belongs to.

To add a family, subclass `Family` and name the class in `FAMILIES`. Any package may import this module. Neither it nor
a family's `Family` class imports torch until a model is opened, so that planning a job stays quick.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from tunewright.config.hub import read_json, read_quantization
from tunewright.config.spec import DataSpec, Spec, WeightFormat
from tunewright.errors import ModelError

if TYPE_CHECKING:
    import torch

    from tunewright.data.encoder import Vision
    from tunewright.models.base import Model
    from tunewright.plan.layout import ShardingRules
    from tunewright.plan.shapes import ModelShape

# Each key is how the `model_type` of a family's config.json begins, in lower case.
FAMILIES = {
    "nemotron_h": "tunewright.models.nemotron_h.family:NemotronHFamily",
    "nemotronh": "tunewright.models.nemotron_h.family:NemotronHFamily",
}
_ANY_OTHER = "tunewright.models.hf.family:TransformersFamily"


class Family(ABC):
    """What can be told of a checkpoint from its config.json, and how to open it."""

    sharding: ShardingRules | None = None  # for a family that has more than FSDP2
    reasoning_parser = "qwen3"  # vLLM's name for the parser of its <think> tags

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @abstractmethod
    def shape(self, spec: Spec, stored: WeightFormat, note: Callable[[str], object]) -> ModelShape:
        """Describe the model to the planner, with nothing yet marked as trained. `note` is told of any guess."""

    @abstractmethod
    def open(self, folder: Path, spec: Spec, device: torch.device) -> Model:
        """Build the model without its weights, and check it against the checkpoint's headers."""

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""
        return (self.config.get("text_config") or self.config).get("max_position_embeddings")

    @property
    def uses_auto_processor(self) -> bool:
        """Whether transformers' `AutoProcessor` prepares its text and images."""
        return "vision_config" in self.config

    def load_vision(self, folder: Path, tokenizer: Any, data: DataSpec) -> Vision | None:
        """Return the family's own image preprocessing, if it has one."""
        return None

    @property
    def peft_takes_pattern(self) -> bool:
        """Whether PEFT keeps a pattern of targets. In MoE families it cuts one to last names, which match experts."""
        return "expert" not in json.dumps(self.config)

    def model_flops(self, length: float, mtp_depth: int) -> float | None:
        """Return the FLOPs for each token of training on sequences of this length, if they are known."""
        return None


class ConfigSection(BaseModel):
    """The keys that a family reads from a config.json, or from one section of it."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def read(cls, config: dict[str, Any], refusal: str, advice: str = "") -> Self:
        """Validate the config. An error names the first bad key, between the two given sentences."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            problem = error.errors()[0]
            key = next((part for part in reversed(problem["loc"]) if isinstance(part, str)), "config")
            raise ModelError(f"{refusal} {key}: {problem['msg']}. {advice}".rstrip()) from None


def aliased(default: Any, *names: str) -> Any:
    """Declare a pydantic field that configs spell in several ways. The first name that is present wins."""
    return Field(default=default, validation_alias=AliasChoices(*names))


def find_family(config: dict[str, Any]) -> Family:
    """Return the family for the contents of a config.json."""
    model_type = str(config.get("model_type", "")).lower()
    name = next((name for prefix, name in FAMILIES.items() if model_type.startswith(prefix)), _ANY_OTHER)
    return resolve_name(name)(config)


def read_family(folder: Path) -> Family:
    return find_family(read_json(folder / "config.json"))


def open_model(folder: Path, spec: Spec, device: torch.device) -> Model:
    """Return the model in a folder, without its weights."""
    return read_family(folder).open(folder, spec, device)


def read_shape(file: Path, spec: Spec, note: Callable[[str], object]) -> ModelShape:
    """Return the shape that a config.json describes, with what the job trains marked."""
    config, stored = read_json(file), read_quantization(file).weight_format
    return find_family(config).shape(spec, stored, note).as_trained(spec)
