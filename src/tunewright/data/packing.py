"""Rows joined into one stream of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tunewright.data.encoder import Example
from tunewright.data.vision import Media
from tunewright.errors import DataError

Batch = TypeVar("Batch")
Made = TypeVar("Made")


@dataclass(frozen=True)
class MicroBatch:
    """Tensors are on the host. Filler is a last document of its own, and counts in nothing."""

    ids: Tensor  # [T]
    loss_mask: Tensor  # [T]: true where the token is a target
    lengths: tuple[int, ...]  # of each document
    media: tuple[Media, ...]  # for each document; empty without images
    padding: int = 0
    rows: tuple[Example, ...] = ()  # that the documents were made from, if that is known

    @property
    def tokens(self) -> int:
        return len(self.ids) - self.padding

    def targets(self, ahead: int = 1, among: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The positions, within `among`, whose own document has a target `ahead` tokens later, and those targets."""
        # The GPU waits for this, and PyTorch would wake its threads for it.
        owner = np.repeat(np.arange(len(self.lengths)), self.lengths)
        positions = np.flatnonzero((self.loss_mask.numpy()[ahead:] & (owner[ahead:] == owner[:-ahead]))[among])
        return torch.from_numpy(positions), torch.from_numpy(self.ids.numpy()[ahead:][among][positions])

    def select(self, documents: Sequence[int]) -> "MicroBatch":
        """A pack of these documents, none of which is filler."""
        ids, loss_mask = (x.split(list(self.lengths)) for x in (self.ids, self.loss_mask))
        return MicroBatch(
            ids=torch.cat([ids[index] for index in documents]),
            loss_mask=torch.cat([loss_mask[index] for index in documents]),
            lengths=tuple(self.lengths[index] for index in documents),
            media=tuple(self.media[index] for index in documents),
            rows=tuple(self.rows[index] for index in documents if self.rows),
        )


def make_micro_batch(examples: Sequence[Example], media: Callable[[Example], Media], padding: int = 0) -> MicroBatch:
    rows = [*examples, *([Example(np.zeros(padding, np.int32), np.zeros(padding, bool))] if padding else [])]
    return MicroBatch(
        ids=torch.from_numpy(np.concatenate([row.ids for row in rows])).long(),
        loss_mask=torch.from_numpy(np.concatenate([row.loss_mask for row in rows])),
        lengths=tuple(map(len, rows)),
        media=tuple(_media_of(row, media) for row in rows),
        padding=padding,
        rows=tuple(rows),
    )


def group(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """Indices in few groups of similar size, each within `limit` tokens. A longer row is a group of its own."""
    alone = [[index] for index, length in enumerate(lengths) if length >= limit]
    rest = [index for index, length in enumerate(lengths) if length < limit]
    count = -(-sum(lengths[index] for index in rest) // limit)
    while True:
        groups = balanced(rest, lengths, count)
        if all(sum(lengths[index] for index in indices) <= limit for indices in groups):
            return sorted(alone + groups)
        count += 1 + count // 16


def balanced(indices: Iterable[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """So many groups of similar size: the longest row left joins the lightest."""
    groups: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index in sorted(indices, key=lambda index: -lengths[index]):
        lightest = sizes.index(min(sizes))
        groups[lightest].append(index)
        sizes[lightest] += lengths[index]
    return [sorted(indices) for indices in groups]


def prefetched(make: Callable[[Batch], Made], batches: Iterable[Batch]) -> Iterator[Made]:
    """Like `map`, but the next batch's images are read while the current one runs."""
    with ThreadPoolExecutor(1) as pool:
        current = None
        for batch in batches:
            upcoming = pool.submit(make, batch)
            if current:
                yield current.result()
            current = upcoming
        if current:
            yield current.result()


def _media_of(row: Example, media: Callable[[Example], Media]) -> Media:
    try:
        return media(row) if row.images else {}
    except DataError as error:
        raise DataError(f"The row of {row.origin} was usable when the data was checked, but now: {error}.") from None
