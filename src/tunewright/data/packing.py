"""Packing examples into micro-batches, each of which is one flat sequence of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data.encoder import Example, Media
from tunewright.data.files import Item, Result, threaded_map
from tunewright.data.prefixes import Prefix, Prefixes, PrefixTree
from tunewright.errors import DataError


@dataclass(frozen=True)
class MicroBatch:
    """Examples laid end to end, on the CPU. Any padding is a last sequence of its own, with no loss.

    It holds every example whole. A model computes only the tokens of `tree`, in which a shared prefix appears once.
    """

    ids: Tensor  # [T]
    loss_mask: Tensor  # [T]: true where the token is a target
    lengths: tuple[int, ...]  # of each sequence
    media: tuple[Media, ...]  # for each sequence; empty without images
    padding: int = 0
    rows: tuple[Example, ...] = ()  # the example behind each sequence, if that is known
    prefixes: tuple[Prefixes, ...] = ()  # those of each example, if the step shares any

    @property
    def tokens(self) -> int:
        return len(self.ids) - self.padding

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree.of(self.lengths, self.prefixes, padded=self.padding > 0)

    @property
    def computed_tokens(self) -> int:
        return len(self.tree.sources) - self.padding

    def computed_ids(self, ahead: int = 0) -> Tensor:
        """Return the tree's tokens or else those that come `ahead` tokens after them, with 0 past a sequence's end."""
        # NumPy is used because the GPU waits for this, and PyTorch would first wake its thread pool.
        ids = np.roll(self.ids.numpy(), -ahead) * self._continues(ahead) if ahead else self.ids.numpy()
        return torch.from_numpy(ids[self.tree.sources])

    def computed_routes(self) -> Tensor | None:
        """Return the experts that the tree's tokens were sent to when they were sampled, if those were recorded."""
        if not (self.rows and self.rows[0].routes):
            return None
        first, places = self.rows[0].routes[0][:1], self.tree.first_places()
        routes = first.repeat(len(self.tree.sources), axis=0)  # any will do for a last token, and for padding
        for row, offset in zip(self.rows, accumulate(self.lengths, initial=0), strict=False):
            for part, start in zip(row.routes, accumulate(map(len, row.routes), initial=offset), strict=False):
                own = places[start : min(start + len(part), offset + len(row))]
                routes[own[own >= 0]] = part[: len(own)][own >= 0]
        return torch.from_numpy(routes)

    def targets(self, ahead: int = 1, among: slice | None = None) -> tuple[Tensor, Tensor]:
        """Return the positions with a target `ahead` tokens later in their sequence, and those targets.

        `among` is a slice of the tree's tokens, and leaves out the positions that are computed elsewhere.
        """
        positions = np.flatnonzero(self.loss_mask.numpy()[ahead:] & self._continues(ahead)[:-ahead])
        if among:
            places = self.tree.places[positions]
            positions = positions[(among.start <= places) & (places < among.stop)]
        return torch.from_numpy(positions), torch.from_numpy(self.ids.numpy()[positions + ahead])

    def _continues(self, ahead: int) -> NDArray[np.bool_]:
        """Return whether each position's sequence has at least `ahead` more tokens."""
        return np.arange(ahead, len(self.ids) + ahead) < np.repeat(np.cumsum(self.lengths), self.lengths)

    def select(self, sequences: Sequence[int]) -> "MicroBatch":
        """Return a micro-batch of only these sequences, none of which may be the padding."""
        ids, loss_mask = (x.split(list(self.lengths)) for x in (self.ids, self.loss_mask))
        return MicroBatch(
            ids=torch.cat([ids[index] for index in sequences]),
            loss_mask=torch.cat([loss_mask[index] for index in sequences]),
            lengths=tuple(self.lengths[index] for index in sequences),
            media=tuple(self.media[index] for index in sequences),
            rows=tuple(self.rows[index] for index in sequences if self.rows),
            prefixes=tuple(self.prefixes[index] for index in sequences if self.prefixes),
        )


def make_micro_batch(
    examples: Sequence[Example], media: Callable[[Example], Media], padding: int = 0, prefixes: Sequence[Prefixes] = ()
) -> MicroBatch:
    """Join examples and `padding` more tokens into a micro-batch. `media` reads an example's images."""
    rows = list(examples)
    if padding:
        rows.append(Example(np.zeros(padding, np.int32), np.zeros(padding, bool)))
    return MicroBatch(
        ids=torch.from_numpy(np.concatenate([row.ids for row in rows])).long(),
        loss_mask=torch.from_numpy(np.concatenate([row.loss_mask for row in rows])),
        lengths=tuple(map(len, rows)),
        media=tuple(_read_media(rows, prefixes, media)),
        padding=padding,
        rows=tuple(rows),
        prefixes=tuple(prefixes),
    )


def join(batches: Sequence[MicroBatch]) -> MicroBatch:
    """Lay micro-batches that have no padding end to end."""
    return MicroBatch(
        ids=torch.cat([batch.ids for batch in batches]),
        loss_mask=torch.cat([batch.loss_mask for batch in batches]),
        lengths=tuple(length for batch in batches for length in batch.lengths),
        media=tuple(media for batch in batches for media in batch.media),
        rows=tuple(row for batch in batches for row in batch.rows),
    )


def pack_by_length(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """Split indices into few groups of similar size, each within `limit` tokens. A longer example stands alone."""
    alone = [[index] for index, length in enumerate(lengths) if length >= limit]
    rest = [index for index, length in enumerate(lengths) if length < limit]
    count = -(-sum(lengths[index] for index in rest) // limit)
    while True:
        groups = split_evenly(rest, lengths, count)
        if all(sum(lengths[index] for index in indices) <= limit for indices in groups):
            return sorted(alone + groups)
        count = min(count + 1 + count // 16, len(rest))


def split_evenly(indices: Iterable[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Split indices into `count` groups of similar size, by adding the longest that is left to the smallest group."""
    groups: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index in sorted(indices, key=lambda index: -lengths[index]):
        lightest = sizes.index(min(sizes))
        groups[lightest].append(index)
        sizes[lightest] += lengths[index]
    return [sorted(indices) for indices in groups]


def prefetched(make: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but a thread makes the next result while the caller uses the current one."""
    return threaded_map(make, items, workers=1, ahead=1)


def _read_media(
    rows: Sequence[Example], prefixes: Sequence[Prefixes], media: Callable[[Example], Media]
) -> Iterator[Media]:
    """Yield each row's media. Rows whose images all lie in a shared prefix get those of the first such row."""
    read: dict[Prefix | Example, Media] = {}
    for row, own in zip(rows, chain(prefixes, repeat(())), strict=False):
        if (key := next((prefix for prefix in own if prefix.has_all_images), row)) not in read:
            read[key] = _media_of(row, media)
        yield read[key]


def _media_of(row: Example, media: Callable[[Example], Media]) -> Media:
    try:
        return media(row) if row.images else {}
    except DataError as error:
        raise DataError(f"The row of {row.origin} was usable when the data was checked, but now: {error}.") from None
