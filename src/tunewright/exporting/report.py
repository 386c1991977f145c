"""What an export tells its caller."""

from dataclasses import dataclass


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
