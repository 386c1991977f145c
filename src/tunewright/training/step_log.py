"""Checking and logging each step's results, without leaving the GPU idle to do so.

The host launches a forward pass's many small kernels more slowly than a GPU runs them, and gets ahead in the backward
pass. Reading the loss at the end of a step would give that lead away. So the results of a short step are read only
once the next step has been queued, or sooner if something depends on them, such as a checkpoint.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tunewright.data.encoder import Example
from tunewright.errors import CheckError
from tunewright.runs.folder import Event
from tunewright.training.checks import LargeGradients, check_finite

_SHORT_SECONDS = 5  # a longer step has little to gain, and its event should not come so late
_MUST_BE_FINITE = {"loss": "loss", "mtp_loss": "MTP loss", "grad_norm": "gradient norm"}
_DECIMALS = {"idle_experts": 5, "max_over_mean_expert_load": 3}


@dataclass(frozen=True)
class QueuedStep:
    """A step whose work has all been queued on the device. Together, `results` and `fields` make its event."""

    step: int
    rows: Sequence[Example]
    results: Mapping[str, Tensor]  # single numbers, which may not have been computed yet
    fields: Mapping[str, Any]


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
