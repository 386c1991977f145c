"""The self-checks that a step must pass before it is logged or saved, and the log that waits for them.

The host launches a forward pass's many small kernels more slowly than a GPU runs them, and gets ahead in the backward
pass. Reading the loss at the end of a step would give that lead away. So the results of a short step are read only
once the next step has been queued, or sooner if something depends on them, such as a checkpoint.
"""

import logging
import math
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor

from tunewright.data.encoder import Example
from tunewright.distributed.parallelize import ParallelModel
from tunewright.distributed.runner import ModelRunner
from tunewright.errors import CheckError
from tunewright.runs.folder import Event

_SHORT_SECONDS = 5  # a longer step has little to gain, and its event should not come so late
_MUST_BE_FINITE = {"loss": "loss", "mtp_loss": "MTP loss", "grad_norm": "gradient norm"}
_DECIMALS = {"idle_experts": 5, "max_over_mean_expert_load": 3}

# Tokens before a target. Attention to a single token, as in MTP after two, gives its keys no gradient.
_LEAST_CONTEXT = 4
# Megatron samples 100 norms, and takes one in each step for its dense weights and one for its experts.
_SAMPLED_STEPS, _LARGE_FACTOR = 50, 10
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class QueuedStep:
    """A step whose work has all been queued on the device. Together, `results` and `fields` make its event."""

    step: int
    rows: Sequence[Example]
    results: Mapping[str, Tensor]  # single numbers, which may not have been computed yet
    fields: Mapping[str, Any]


class StepLog:
    """Logs `step` events in order. When its block ends, even by an error, no step is left unlogged."""

    def __init__(self, log: Callable[..., None], device: torch.device, data_path: str, past: Sequence[Event]) -> None:
        self._log, self._device, self._data_path = log, device, data_path
        self._large_gradients = LargeGradients(past)
        self._unread: tuple[QueuedStep, Tensor, _Moment] | None = None
        self._started, self._seconds = _Moment(device), math.inf
        self.failed_step: int | None = None  # which may be before the one that the trainer has reached

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def start_clock(self) -> None:
        """Time the next step from now, unless it follows straight on from one that is still running."""
        if not self._unread:
            self._started = _Moment(self._device)

    def add(self, queued: QueuedStep, *, may_wait: bool) -> None:
        """Log the step before, if that is still due. Log this one too, unless it `may_wait` and steps are short."""
        on_host = torch.stack([x.double() for x in queued.results.values()]).to("cpu", non_blocking=True)
        unread = queued, on_host, _Moment(self._device)
        self.flush()
        self._unread = unread
        if not (may_wait and self._seconds < _SHORT_SECONDS):
            self.flush()

    def flush(self) -> None:
        """Wait for the step that has not been logged, if there is one, and stop the run unless it is finite."""
        if not self._unread:
            return
        (queued, on_host, ended), self._unread = self._unread, None
        self._seconds, self._started = ended.seconds_since(self._started), ended
        results = dict(zip(queued.results, on_host.tolist(), strict=True))
        named = {words: results.get(key) for key, words in _MUST_BE_FINITE.items()}
        try:
            check_finite(named, queued.step, queued.rows, self._data_path)
        except CheckError:
            self.failed_step = queued.step
            raise
        self._large_gradients.check(results["grad_norm"], queued.step, queued.rows, self._data_path)
        results |= {key: round(results[key], places) for key, places in _DECIMALS.items() if key in results}
        self._log(step=queued.step, **results, **queued.fields, seconds=round(self._seconds, 4))


def check_finite(values: dict[str, float | None], step: int, rows: Sequence[Example], path: str) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise CheckError(
                f"Step {step}: the {name} is {value}, not finite, on the rows of lines {_lines_of(rows)} in {path}. "
                "That step was not saved. Check those rows and the model's weights, or lower train.lr."
            )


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


class _Moment:
    """The time at which the device finishes the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def seconds_since(self, earlier: "_Moment") -> float:
        """Wait for this moment, and return how long it came after the other."""
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


def _lines_of(rows: Sequence[Example]) -> str:
    files = groupby(sorted((row.file, row.line) for row in rows), key=itemgetter(0))
    listed = {file: ", ".join(str(line) for _, line in found) for file, found in files}
    return "; ".join(f"{lines} of {file}" if file else lines for file, lines in listed.items())
