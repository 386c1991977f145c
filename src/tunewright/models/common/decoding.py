"""Continuous batching for the families that run packed. A sequence that ends gives its slot to the next prompt."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

import torch
from torch import Tensor

from tunewright.data.packing import MicroBatch, join, pack_by_length
from tunewright.models.common.context import KvCache
from tunewright.models.generation import Completion, Request, Scheduler, choose_tokens


class Decoder(Protocol):
    device: torch.device

    def prefill(self, prompts: MicroBatch, cache: KvCache) -> Tensor:
        """Fill the cache, and return the logits after each prompt."""

    def decode(self, ids: Tensor, cache: KvCache) -> Tensor:
        """Add one token to each sequence, and return the logits after it."""

    def can_capture(self) -> bool:
        """Whether `decode` may be captured in a CUDA graph."""


@dataclass(frozen=True)
class _Sequence:
    completion: Completion
    prompt_tokens: int


class DecodingBatch:
    """The sequences that are being generated, and their KV cache.

    Resizing copies the cache and captures a new CUDA graph. So the cache grows by half again, and shrinks only once
    half of it is idle. An idle slot decodes a dummy token.
    """

    def __init__(self, model: Decoder, scheduler: Scheduler) -> None:
        self._model, self._scheduler = model, scheduler
        self._running: dict[int, _Sequence] = {}  # by slot
        self._cache = KvCache(torch.zeros(0, dtype=torch.long, device=model.device), 0)
        self._ids = torch.zeros_like(self._cache.lengths)
        self._steps: Iterator[Tensor] = iter(())

    @torch.no_grad()
    def run(self) -> Iterator[None]:
        """Generate until the scheduler has no more requests, and yield after each pass."""
        while self._advance():
            yield

    def _advance(self) -> bool:
        """Read the prompts that there is room for or else decode a token. Return false if there is nothing to do."""
        self._running = {slot: one for slot, one in self._running.items() if not one.completion.done}
        length = max((one.prompt_tokens + one.completion.max_tokens for one in self._running.values()), default=0)
        if requests := self._scheduler.admit(len(self._running), length):
            self._make_room(requests, length)
            for some in pack_by_length([one.prompt.tokens for one in requests], self._scheduler.prefill_tokens):
                self._prefill([requests[index] for index in some])
        elif self._running:
            if 2 * len(self._running) <= len(self._ids):
                self._resize(len(self._running), length)
            elif 2 * length <= self._cache.max_length:
                self._resize(len(self._ids), length)
            self._decode()
        return bool(self._running)

    def _make_room(self, requests: Sequence[Request], length: int) -> None:
        needed = len(self._running) + sum(len(one.completions) for one in requests)
        length = max(length, *(one.length for one in requests))
        if needed > len(self._ids) or length > self._cache.max_length:
            spare = min(needed // 2, self._scheduler.slots(length) - needed) if self._running else 0
            self._resize(needed + spare, length)

    def _resize(self, slots: int, length: int) -> None:
        self._steps = iter(())  # which frees the graph
        self._cache.resize(list(self._running), slots, length)
        self._running, self._ids = dict(enumerate(self._running.values())), torch.zeros_like(self._cache.lengths)
        step = partial(self._model.decode, self._ids, self._cache)
        self._steps = _replayed(step) if self._model.can_capture() else (step() for _ in count())

    def _prefill(self, requests: Sequence[Request]) -> None:
        """Read each prompt once, into its first completion's slot, and copy that to the other completions' slots."""
        free, cache = (slot for slot in range(len(self._ids)) if slot not in self._running), self._cache
        slots = [[next(free) for _ in request.completions] for request in requests]
        cache.prefilling = cache.lengths.new_tensor([own[0] for own in slots])
        logits = self._model.prefill(join([request.prompt for request in requests]), cache)
        cache.prefilling = None
        cache.fork({slot: own[0] for own in slots for slot in own[1:]})
        for request, own in zip(requests, slots, strict=True):
            for slot, completion in zip(own, request.completions, strict=True):
                self._running[slot] = _Sequence(completion, request.prompt.tokens)
        rows = [row for row, own in enumerate(slots) for _ in own]
        choose_tokens([one for request in requests for one in request.completions], logits[rows])

    def _decode(self) -> None:
        ids, lengths = [0] * len(self._ids), [1] * len(self._ids)
        for slot, one in self._running.items():
            ids[slot], lengths[slot] = one.completion.tokens[-1], one.prompt_tokens + len(one.completion.tokens)
        self._ids.copy_(torch.tensor(ids))
        self._cache.lengths.copy_(torch.tensor(lengths))
        rows = self._ids.new_tensor(list(self._running))
        choose_tokens([one.completion for one in self._running.values()], next(self._steps)[rows])


def _replayed(step: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Take a decoding step each time that the iterator is advanced.

    Launching a step's thousands of kernels takes longer than running them. So once a first step has compiled them, they
    are captured in a CUDA graph and replayed.
    """
    yield step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        logits = step()
    while True:
        graph.replay()
        yield logits
