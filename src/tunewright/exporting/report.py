"""What an export holds, and what it tells its caller."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tunewright.config.spec import Spec
from tunewright.data.encoder import Encoder
from tunewright.models.lora import Factors
from tunewright.runs.folder import Run


@dataclass(frozen=True)
class Exported:
    """An export whose weights, template and stop tokens have been written to `draft`."""

    to: Literal["merged", "peft", "vllm"]
    draft: Path
    run: Run
    step: int
    spec: Spec
    factors: Factors
    source: Path  # the base's folder
    config: dict[str, Any]  # the base's
    encoder: Encoder | None  # a run on tokens needs no tokenizer

    @property
    def is_adapter(self) -> bool:
        return self.to != "merged"

    @property
    def start(self) -> dict[str, Any]:
        """The run's first event."""
        return next(iter(self.run.events("start")), {})


@dataclass(frozen=True)
class ExportReport:
    """The measures are for a merge. The distances are root mean squares of logits, or None if the model did not fit."""

    path: str
    step: int
    notes: tuple[str, ...]
    update_kept: float | None = None  # the share of BA that survived rounding
    distance_to_trained: float | None = None
    distance_to_base: float | None = None
    serve: str | None = None  # the vLLM command, if vLLM can serve it
