"""What a step must show before its update is made."""

import math
from collections.abc import Sequence

from tunewright.data.encoder import Example
from tunewright.errors import CheckError
from tunewright.models.lora import Adapters


def check_finite(values: dict[str, float | None], step: int, rows: Sequence[Example], path: str) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            lines = ", ".join(str(line) for line in sorted(row.line for row in rows))
            raise CheckError(
                f"Step {step}: the {name} is {value}, not finite, on the rows of lines {lines} in {path}. "
                "Nothing was updated or saved. Check those rows and the model's weights, or lower train.lr."
            )


def prove_gradients(adapters: Adapters, unproven: set[str], step: int, rows: Sequence[Example]) -> None:
    """Each adapter's B must get a gradient the first time tokens reach it. Those that do leave `unproven`."""
    images = any(row.learns_from_images for row in rows)
    due = [site for site in adapters if site.name in unproven and (images or site.part in ("language", "mtp"))]
    gradients = {site.name: adapters[site].b.grad for site in due}
    if dead := [name for name, gradient in gradients.items() if gradient is None or not gradient.any()]:
        raise CheckError(
            f"Step {step}: the loss does not reach {len(dead)} of {len(adapters)} adapters, so they would never "
            f"learn: {', '.join(dead[:5])}. Leave them out with lora.targets, lora.tower or lora.projector."
        )
    unproven.difference_update(gradients)
