"""Which part of a tensor a process holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Self

from torch import Tensor

Box = tuple[slice, ...]  # with a start and a stop on every axis


@dataclass(frozen=True)
class ShardSpec:
    """For each axis, runs of the whole tensor's indices, laid end to end."""

    whole: tuple[int, ...]
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple((range(size),) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def along(self, axis: int, runs: Sequence[range]) -> Self:
        changed = list(self.runs)
        changed[axis] = tuple(runs)
        return replace(self, runs=tuple(changed))

    def chunk(self, number: int, count: int) -> tuple[Self, slice]:
        """One of the parts that `torch.chunk` makes of these rows, and its place among them. It may be empty."""
        size = -(-self.shape[0] // count)
        start, stop = (min(edge * size, self.shape[0]) for edge in (number, number + 1))
        runs = [run[max(0, start - at.start) : max(0, stop - at.start)] for run, at in _placed(self.runs[0])]
        return self.along(0, runs), slice(start, stop)

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Each block's place in the whole tensor, and in the part."""
        for block in product(*map(_placed, self.runs)):
            if all(run for run, _ in block):
                yield tuple(slice(run.start, run.stop) for run, _ in block), tuple(place for _, place in block)

    def fill(self, part: Tensor, read: Callable[[Box], Tensor]) -> Tensor:
        for there, here in self.boxes():
            part[here] = read(there)
        return part

    def of(self, tensor: Tensor) -> Tensor:
        return self.fill(tensor.new_empty(self.shape), tensor.__getitem__)


def _placed(runs: Sequence[range]) -> list[tuple[range, slice]]:
    ends = accumulate(map(len, runs))
    return [(run, slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)]
