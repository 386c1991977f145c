"""Decoding: greedily, a token for every row at a time, or one row as a caller chooses."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from tunewright.kernels.documents import SequenceBoundaries
from tunewright.models.nemotron_h.stream import Cache, Stream
from tunewright.models.protocol import Chooser

_MOST_FINISHED = 0.5  # of the rows in the cache. Dropping them copies it, so they are dropped many at a time.


def decode(
    ids: Tensor,
    cache: Cache,
    advance: Callable[[Tensor, Stream], Tensor],
    count: int,
    stop: Collection[int],
    replay: bool,
) -> list[list[int]]:
    """Answers of up to `count` tokens that begin with `ids`. `advance` gives the tokens that follow some; with
    `replay`, it keeps to the GPU and never waits for it."""

    def step(ids: Tensor) -> None:
        cache.lengths += 1
        ids.copy_(advance(ids, Stream(SequenceBoundaries([1] * len(ids), ids.device), len(ids), cache=cache)))

    answers = [[token] for token in ids.tolist()]
    cached, cache.decoding, steps = answers, True, _repeat(partial(step, ids), replay)
    for _ in range(count - 1):
        going = [row for row, answer in enumerate(cached) if answer[-1] not in stop]
        if not going:
            break
        if len(going) <= (1 - _MOST_FINISHED) * len(cached):
            rows = torch.tensor(going, device=ids.device)
            cache.keep(rows)
            ids, cached = ids[rows], [cached[row] for row in going]
            steps = _repeat(partial(step, ids), replay)
        next(steps)
        for answer, token in zip(cached, ids.tolist(), strict=True):
            if answer[-1] not in stop:
                answer.append(token)
    return answers


def follow(
    logits: Tensor, cache: Cache, advance: Callable[[Tensor, Stream], Tensor], count: int, choose: Chooser, replay: bool
) -> None:
    """The same for one row. Here `advance` gives logits, [1, vocabulary], and `logits` are those after the prompt."""
    ids = torch.zeros_like(cache.lengths)

    def step() -> None:
        cache.lengths += 1
        logits.copy_(advance(ids, Stream(SequenceBoundaries([1], ids.device), 1, cache=cache)))

    cache.decoding, steps = True, _repeat(step, replay)
    while (token := choose(logits[0])) is not None and (count := count - 1):
        ids.fill_(token)
        next(steps)


def _repeat(step: Callable[[], object], replay: bool) -> Iterator[object]:
    """Take a step each time. Launching its thousands of kernels takes longer than running them, so once a first step
    has compiled them, they are recorded and replayed."""
    yield step()
    if replay:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            step()
        step = graph.replay
    while True:
        yield step()
