"""The names of the cookbook's steps, and their order."""

import re
from collections.abc import Sequence

from tunewright.errors import SpecError

_STEPS = ("download", "dataprep", "convert", "try base", "train", "merge", "try")
_USUAL = [step for step in _STEPS if step != "try base"]


def chosen_steps(words: Sequence[str]) -> list[str]:
    names = re.findall(r"try base\b|\S+", " ".join(words).lower()) or _USUAL
    if unknown := [name for name in names if name not in _STEPS]:
        raise SpecError(f"There is no step {unknown[0]!r}. Choose from {', '.join(_STEPS)}.")
    return [step for step in _STEPS if step in names]
