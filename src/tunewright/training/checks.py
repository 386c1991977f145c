"""The self-checks that a step must pass before it is logged or saved."""

import logging
import math
import zlib
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

import torch

from tunewright.data.encoder import Example
from tunewright.distributed.parallelize import ParallelModel
from tunewright.distributed.runner import ModelRunner
from tunewright.errors import CheckError
from tunewright.runs.folder import Event

# Tokens before a target. Attention to a single token, as in MTP after two, gives its keys no gradient.
_LEAST_CONTEXT = 4
# Megatron samples 100 norms, and takes one in each step for its dense weights and one for its experts.
_SAMPLED_STEPS, _LARGE_FACTOR = 50, 10
_log = logging.getLogger("tunewright")


def check_finite(values: dict[str, float | None], step: int, rows: Sequence[Example], path: str) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise CheckError(
                f"Step {step}: the {name} is {value}, not finite, on the rows of lines {_lines_of(rows)} in {path}. "
                "That step was not saved. Check those rows and the model's weights, or lower train.lr."
            )


class LargeGradients:
    """Warns of a gradient norm far above those of the run's first steps, as Megatron's `check_for_large_grads` does."""

    def __init__(self, past_steps: Iterable[Event]) -> None:
        self._sample = {one["step"]: one["grad_norm"] for one in past_steps if one["step"] <= _SAMPLED_STEPS}

    def check(self, norm: float, step: int, rows: Sequence[Example], path: str) -> None:
        if step <= _SAMPLED_STEPS:
            self._sample[step] = norm
        elif 0 < _LARGE_FACTOR * (usual := max(self._sample.values(), default=0)) <= norm:
            _log.warning(
                f"Step {step}: the gradient norm is {norm:.3g}, but was at most {usual:.3g} in the first "
                f"{_SAMPLED_STEPS} steps. Check the rows of lines {_lines_of(rows)} in {path}. If this goes on, lower "
                "train.lr."
            )


def _lines_of(rows: Sequence[Example]) -> str:
    files = groupby(sorted((row.file, row.line) for row in rows), key=itemgetter(0))
    listed = {file: ", ".join(str(line) for _, line in found) for file, found in files}
    return "; ".join(f"{lines} of {file}" if file else lines for file, lines in listed.items())


def check_same_rows(runner: ModelRunner, step: int, rows: Sequence[Example]) -> None:
    """Stop if the processes, which each read streamed data for themselves, got different rows."""
    own = zlib.crc32(b"".join(row.ids.tobytes() for row in rows))
    if runner.all_reduce_max(own) != -runner.all_reduce_max(-own):
        raise CheckError(
            f"Step {step}: the processes read different rows. Give every node the same files, and then --resume."
        )


def check_gradients_arrive(parallel: ParallelModel, unreached: set[str], step: int, rows: Sequence[Example]) -> None:
    """Stop unless each adapter's B, or each trained matrix, gets a gradient the first time that tokens reach it.

    Those that do are removed from `unreached`.
    """
    images, matrices = any(row.learns_from_images for row in rows), parallel.trainable.matrices
    parts = {"language", "mtp", *(("tower", "projector") if images else ())}
    parts.update(*(row.embedders for row in rows if len(row.embedders) == 1))  # of two, one may follow the last answer
    due = [name for name, part in matrices.items() if name in unreached and part in parts]
    if not (due and any(row.loss_mask[_LEAST_CONTEXT:].any() for row in rows)):
        return
    suffix, what = (".lora_B", "adapters") if parallel.trainable.targets else ("", "matrices")
    params = [parallel.parameters.get(name + suffix) for name in due]
    here = [param is not None and bool(param.gradient.any()) for param in params]
    reached = parallel.runner.all_reduce_sum(torch.tensor(here, dtype=torch.int32, device=parallel.model.device))
    if dead := [name for name, count in zip(due, reached.tolist(), strict=True) if not count]:
        keys = "lora.targets, lora.tower or lora.projector" if suffix else "full.tower or full.projector"
        raise CheckError(
            f"Step {step}: the loss does not reach {len(dead)} of {len(matrices)} {what}, so they would never "
            f"learn: {', '.join(dead[:5])}. Leave them out with {keys}."
        )
    unreached.difference_update(due)
