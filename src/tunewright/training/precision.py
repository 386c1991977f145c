"""Saying which low-precision products a run got."""

import logging
from collections import Counter
from typing import Any

from tunewright.distributed.world import World
from tunewright.models.precision import formats
from tunewright.plan.precision import is_used
from tunewright.training.preflight import Job

_log = logging.getLogger("tunewright")


def announce(job: Job, world: World) -> dict[str, Any]:
    """For the run's first event. It waits for the loaded model, since a layout changes the sizes of the matrices."""
    if not is_used(job.spec):
        return {}
    found = {name: tuple(kind) for own in world.gather(formats(job.model)) for name, kind in own.items()}
    counts = Counter(found.values()).most_common()
    listed = ", ".join(f"{count} in {_describe(*kind)}" for kind, count in counts)
    text = f"The layers' matrices multiply in these formats: {listed}."
    if any(emulated for _, emulated in found.values()):
        text += " Emulation has the format's rounding, and is slower than BF16."
    _log.warning(text)
    products = [{"format": matmul, "emulated": emulated, "matrices": count} for (matmul, emulated), count in counts]
    return {"products": products, "notes": [*job.notes, text]}


def _describe(matmul: str, emulated: bool) -> str:
    return matmul if matmul == "bf16" else f"{matmul} ({'emulated' if emulated else 'native'})"
