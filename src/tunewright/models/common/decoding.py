"""Continuous batching for the families that run packed. A sequence that ends gives its slot to the next prompt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

import torch
from torch import Tensor, nn

from tunewright.data.packing import MicroBatch, join, pack_by_length
from tunewright.kernels.backend import is_fast, send
from tunewright.kernels.matmul import has_fast_matmul
from tunewright.models import lora
from tunewright.models.common.context import KvCache
from tunewright.models.common.layers import Adapter, Linear
from tunewright.models.generation import (
    Completion,
    Request,
    Scheduler,
    by_tuning,
    cache_length,
    choose_tokens,
    likeliest_tokens,
)

_STEPS_BEFORE_SHRINKING = 16  # which take about as long as capturing a CUDA graph
_Step = tuple[Tensor, Tensor, Tensor | None]  # each slot's logits, `likeliest_tokens` of them, and any routes


class Decoder(Protocol):
    device: torch.device
    dtype: torch.dtype

    def modules(self) -> Iterator[nn.Module]: ...

    def prefill(self, prompts: MicroBatch, cache: KvCache) -> Tensor:
        """Fill the cache, and return the logits after each prompt."""

    def decode(self, ids: Tensor, cache: KvCache) -> Tensor:
        """Add one token to each sequence, and return the logits after it."""

    def can_capture(self) -> bool:
        """Whether `decode` may be captured in a CUDA graph."""


def never_wait(modules: Iterable[nn.Module], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether some layers run on a GPU without waiting for it, as the reference matmul of a stack of experts does."""
    layers = [layer for layer in modules if isinstance(layer, Linear)]
    stacks: list[Sequence[int]] = [layer.weight.shape for layer in layers if len(layer.weight.shape) == 3]
    stacks += [layer.adapter.a.shape for layer in layers if layer.adapter and layer.adapter.per_expert]
    return device.type == "cuda" and is_fast(torch.empty(0, device=device), dtype) and all(map(has_fast_matmul, stacks))


@dataclass(frozen=True)
class _Sequence:
    completion: Completion
    prompt_tokens: int
    tuned: bool


class _StartedStep:
    """A decoding step that the GPU may still be running. The next step overwrites its outputs."""

    def __init__(self, running: dict[int, _Sequence], inputs: Tensor, outputs: _Step) -> None:
        self.running, self.inputs, (self.logits, self.likeliest, self.routes) = running, inputs, outputs
        self._copy = self.likeliest.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(inputs.device).record_event() if inputs.is_cuda else None

    def on_host(self) -> list[list[float]]:
        """Return `likeliest`, without waiting for any later step."""
        if self._copied:
            self._copied.synchronize()
        return self._copy.tolist()


class DecodingBatch:
    """The sequences that are being generated, and their KV cache.

    Resizing copies the cache and captures a new CUDA graph. So the cache grows by half again, and shrinks only once
    half of it has been idle for a while. An idle slot decodes a dummy token.

    The base model and the tuned one share a decoding step through the adapters' mask. Their prompts take separate
    prefills. The adapters may be replaced whenever no tuned sequence is running.
    """

    def __init__(self, model: Decoder, scheduler: Scheduler) -> None:
        self._model, self._scheduler = model, scheduler
        self._running: dict[int, _Sequence] = {}  # by slot
        self._cache = KvCache(torch.zeros(0, dtype=torch.long, device=model.device), 0)
        self._cache.routes = [] if scheduler.records_routes else None
        self._adapters: dict[nn.Module, Adapter] = {}  # that the graphs were captured with
        self._steps: dict[frozenset[bool], Iterator[_Step]] = {}  # for a batch that is tuned, is not, or is mixed
        self._captures, self._idle_steps = False, 0
        self._ahead: _StartedStep | None = None
        self._resize(0, 0)

    @torch.no_grad()
    def run(self) -> Iterator[None]:
        """Generate until the scheduler has no more requests, and yield after each pass."""
        while self._advance():
            yield

    @property
    def _slots(self) -> int:
        return len(self._cache.lengths)

    def _advance(self) -> bool:
        """Read the prompts that there is room for or else decode a token. Return false if there is nothing to do."""
        self._running = {slot: one for slot, one in self._running.items() if not one.completion.done}
        length = max((one.prompt_tokens + one.completion.max_tokens for one in self._running.values()), default=0)
        if requests := self._scheduler.admit(len(self._running), length):
            self._find_adapters()
            self._make_room(requests, length)
            for alike in by_tuning(requests):
                for some in pack_by_length([one.prompt.tokens for one in alike], self._scheduler.prefill_tokens):
                    self._prefill([alike[index] for index in some])
        elif self._running:
            self._shrink(length)
            self._decode()
        return bool(self._running)

    def _find_adapters(self) -> None:
        if (adapters := lora.adapters_of(self._model.modules())) != self._adapters:
            self._adapters, self._steps = adapters, {}

    def _make_room(self, requests: Sequence[Request], length: int) -> None:
        needed = len(self._running) + sum(len(one.completions) for one in requests)
        length = max(length, *(one.length for one in requests))
        if needed > self._slots or length > self._cache.max_length:
            spare = min(needed // 2, self._scheduler.slots(length) - needed) if self._running else 0
            self._resize(needed + spare, length)

    def _shrink(self, length: int) -> None:
        is_sparse, is_short = 2 * len(self._running) <= self._slots, 2 * cache_length(length) <= self._cache.max_length
        self._idle_steps = self._idle_steps + 1 if is_sparse or is_short else 0
        if self._idle_steps > (_STEPS_BEFORE_SHRINKING if self._captures else 0):
            self._resize(len(self._running) if is_sparse else self._slots, length)

    def _resize(self, slots: int, length: int) -> None:
        self._steps, self._idle_steps = {}, 0  # this frees the graphs
        self._cache.resize(list(self._running), slots, cache_length(length))
        self._running, device = dict(enumerate(self._running.values())), self._model.device
        # Each slot's latest token, its length and whether it is tuned, which reach the GPU in one copy
        self._on_host = torch.zeros(3, slots, dtype=torch.long, device="cpu", pin_memory=device.type == "cuda")
        self._inputs = self._on_host.to(device, copy=True)
        self._cache.lengths = self._inputs[1]

    def _prefill(self, requests: Sequence[Request]) -> None:
        """Read each prompt once, into its first completion's slot, and copy that to the other completions' slots."""
        free, cache = (slot for slot in range(self._slots) if slot not in self._running), self._cache
        slots = [[next(free) for _ in request.completions] for request in requests]
        cache.prefilling = cache.lengths.new_tensor([own[0] for own in slots])
        with lora.applied(self._model.modules(), requests[0].tuned):
            logits = self._model.prefill(join([request.prompt for request in requests]), cache)
        cache.prefilling = None
        cache.fork({slot: own[0] for own in slots for slot in own[1:]})
        for request, own in zip(requests, slots, strict=True):
            for slot, completion in zip(own, request.completions, strict=True):
                self._running[slot] = _Sequence(completion, request.prompt.tokens, request.tuned)
        if (routes := cache.take_routes()) is not None:
            for request, part in zip(
                requests, routes.cpu().split([one.prompt.tokens for one in requests]), strict=True
            ):
                for completion in request.completions:
                    completion.routes.append(part.numpy())
        rows = [row for row, own in enumerate(slots) for _ in own]
        choose_tokens([one for request in requests for one in request.completions], logits[rows])

    def _decode(self) -> None:
        """Add a token to each sequence. If the GPU can choose them, it starts the next step before they are read."""
        if not self._ahead:
            self._send_inputs()
        step, self._ahead = self._ahead or self._start_step(), None
        completions = [one.completion for one in step.running.values()]
        if not all(one.sampling.is_plain for one in completions):
            choose_tokens(completions, step.logits[send(torch.tensor(list(step.running)), step.logits.device)])
            if step.routes is not None:
                routes = step.routes.cpu().numpy()
                for slot, completion in zip(step.running, completions, strict=True):
                    completion.routes.append(routes[slot : slot + 1])
            return
        is_unchanged = step.inputs is self._inputs and step.running == self._running
        if self._captures and is_unchanged and all(len(one.tokens) + 1 < one.max_tokens for one in completions):
            self._inputs[0] = step.likeliest[:, 0]
            self._inputs[1] += 1
            self._ahead = self._start_step()
        chosen = step.on_host()
        for slot, completion in zip(step.running, completions, strict=True):
            if not completion.done:
                completion.add(int(chosen[slot][0]), chosen[slot][1])

    def _send_inputs(self) -> None:
        rows = [(0, 1, False)] * self._slots
        for slot, one in self._running.items():
            rows[slot] = one.completion.tokens[-1], one.prompt_tokens + len(one.completion.tokens), one.tuned
        self._on_host.numpy().T[:] = rows
        self._inputs.copy_(self._on_host, non_blocking=True)

    def _start_step(self) -> _StartedStep:
        if (kinds := frozenset(one.tuned for one in self._running.values())) not in self._steps:
            step = partial(_step, self._model, self._cache, self._inputs, kinds)
            self._captures = self._model.can_capture()
            self._steps[kinds] = _replayed(step) if self._captures else (step() for _ in count())
        return _StartedStep(dict(self._running), self._inputs, next(self._steps[kinds]))


def _step(model: Decoder, cache: KvCache, inputs: Tensor, kinds: frozenset[bool]) -> _Step:
    ids, _, tuned = inputs
    with lora.applied(model.modules(), tuned.to(model.dtype) if len(kinds) > 1 else True in kinds):
        logits = model.decode(ids, cache)
    return logits, likeliest_tokens(logits), cache.take_routes()


def _replayed(step: Callable[[], _Step]) -> Iterator[_Step]:
    """Take a decoding step each time that the iterator is advanced.

    Launching a step's thousands of kernels takes longer than running them. So once a first step has compiled them, they
    are captured in a CUDA graph and replayed.
    """
    yield step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        outputs = step()
    while True:
        graph.replay()
        yield outputs
