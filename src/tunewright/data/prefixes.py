"""Finding the prefixes that a step's examples share, and laying examples out so that each prefix is computed once."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # the planner imports this module, and needs no torch
    from tunewright.data.encoder import Example, Ids

SHORTEST_PREFIX = 64  # tokens, and as many more for a prefix that extends another
_FORK_TOKENS, _KEYS_PER_TOKEN = 48, 8
_LEAST_SAVING = 0.05  # of a step's tokens

Indices = NDArray[np.int64]
Groups = list[list[int]]


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first tokens of several examples, which all refer to this one object."""

    length: int
    has_all_images: bool


Prefixes = tuple[Prefix, ...]  # those of one example, from the shortest to the longest


def find_prefixes(examples: Sequence[Example], image_token: int | None, mtp_depth: int) -> list[Prefixes]:
    """Return the prefixes that each example shares with others.

    Multi-token prediction reads `mtp_depth` tokens ahead, so a prefix ends that long before the examples differ. It
    also leaves every example at least one token of its own.
    """
    keys, margin = _comparable(examples, image_token), max(1, mtp_depth)
    found: list[Prefixes] = [()] * len(examples)
    pending = [(list(range(len(examples))), 0)]
    while pending:
        (members, start), alike = pending.pop(), defaultdict(list)
        for member in members:
            if len(keys[member]) >= (stop := start + SHORTEST_PREFIX + margin):
                alike[keys[member][start:stop].tobytes()].append(member)
        for sharing in (some for some in alike.values() if len(some) > 1):
            first, *others = (keys[member] for member in sharing)
            length = min(_common_length(first, other) for other in others) - margin
            prefix = Prefix(length, has_all_images=first[:length].min() < 0 <= first[length:].min())
            for member in sharing:
                found[member] += (prefix,)
            pending.append((sharing, length))
    return found


def _comparable(examples: Sequence[Example], image_token: int | None) -> list[Ids]:
    """Return each example's tokens, with a negative number that stands for its images in place of their tokens."""
    numbers = {example.images: -1 - index for index, example in enumerate(examples)}
    return [
        np.where(one.ids == image_token, numbers[one.images], one.ids) if one.images else one.ids for one in examples
    ]


def _common_length(first: Ids, second: Ids) -> int:
    shortest = min(len(first), len(second))
    return int(np.append(first[:shortest] != second[:shortest], True).argmax())


def group_by_prefix(
    lengths: Sequence[int],
    prefixes: Sequence[Prefixes],
    limit: int,
    split: Callable[[Sequence[int], int], Groups],
    ranks: int,
    least: int,
) -> tuple[Groups, list[int]]:
    """Group examples into micro-batches within `limit`, at least `least` for each rank, and return their sizes too.

    Examples that share a prefix stay together, unless they are too many for one micro-batch. `split` groups sizes.
    """
    numbers = {prefix: number for number, own in enumerate(prefixes) for prefix in own}
    order = sorted(range(len(lengths)), key=lambda index: [numbers[prefix] for prefix in prefixes[index]])
    savings = [0, *(_saving(prefixes[before], prefixes[index]) for before, index in pairwise(order))]

    def cut(most: int, *, at_roots: bool = False) -> tuple[Groups, list[int]]:
        """Cut the order into runs of at most so many tokens, and also wherever nothing is shared if `at_roots`."""
        runs, sizes = Groups(), list[int]()
        for index, saving in zip(order, savings, strict=True):
            if runs and (saving or not at_roots) and sizes[-1] + lengths[index] - saving <= most:
                runs[-1].append(index)
                sizes[-1] += lengths[index] - saving
            else:
                runs.append([index])
                sizes.append(lengths[index])
        return runs, sizes

    count = ranks * max(least, -(-len(cut(limit)[0]) // ranks))
    even = bisect_left(range(limit), True, key=lambda most: len(cut(most)[0]) <= count)
    runs, sizes = cut(even, at_roots=True)
    groups = split(sizes, limit)
    members = [sorted(index for run in group for index in runs[run]) for group in groups]
    return members, [sum(sizes[run] for run in group) for group in groups]


def packed_share(examples: Sequence[Example], image_token: int | None, mtp_depth: int) -> float:
    """Return the share of their tokens that a step's examples take up in one micro-batch."""
    lengths, prefixes = list(map(len, examples)), find_prefixes(examples, image_token, mtp_depth)
    if not any(prefixes):
        return 1
    _, sizes = group_by_prefix(lengths, prefixes, sum(lengths), lambda runs, _: [list(range(len(runs)))], 1, 1)
    return sum(sizes) / sum(lengths) if is_worthwhile(sizes, [sum(lengths)], 1) else 1


def _saving(first: Prefixes, second: Prefixes) -> int:
    """Return how many tokens an example saves beside another, less what its fork costs."""
    shared = max((prefix.length for prefix in first if prefix in second), default=0)
    return shared and shared - fork_tokens(shared)


def fork_tokens(shared: int) -> int:
    """Bound a fork's memory, in tokens. It has its own recurrent state, and attention gathers the keys before it."""
    return shared // _KEYS_PER_TOKEN + _FORK_TOKENS


def is_worthwhile(shared: Sequence[int], unshared: Sequence[int], ranks: int) -> bool:
    """Compare the sizes of a step's micro-batches. The ranks run one each at a time, and wait for the largest."""
    with_sharing, without = (sum(sorted(sizes, reverse=True)[::ranks]) for sizes in (shared, unshared))
    return with_sharing <= (1 - _LEAST_SAVING) * without


@dataclass(frozen=True)
class PrefixTree:
    """The tokens that the layers compute for a micro-batch, as segments laid end to end.

    A segment is a shared prefix, or what follows its parent up to a longer prefix or to the end of an example. The
    segments are in order of depth, but any padding is last. If nothing is shared, they are just the sequences.
    """

    lengths: tuple[int, ...]  # of each segment
    parents: tuple[int, ...]  # the segment that each continues, or -1
    sources: Indices  # for each computed token, its first position in the micro-batch
    places: Indices  # for each position in the micro-batch, its computed token

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[Prefixes], *, padded: bool = False) -> Self:
        """Lay out sequences of these lengths. Those that `prefixes` does not reach share nothing."""
        users = Counter(prefix for own in prefixes for prefix in own)
        if max(users.values(), default=0) < 2:
            return cls(tuple(lengths), (-1,) * len(lengths), *[np.arange(sum(lengths))] * 2)

        paths: list[list[Prefix]] = []
        segments: dict[Prefix, tuple[int, Prefix | None, range]] = {}  # their depths, parents and first positions
        for index, (length, offset) in enumerate(zip(lengths, accumulate(lengths, initial=0), strict=False)):
            own = [*(prefixes[index] if index < len(prefixes) else ()), Prefix(length, True)]
            # A prefix ends a segment only where these examples part. Its other examples may be in other micro-batches.
            paths.append([one for one, longer in pairwise(own) if users[one] > max(1, users[longer])] + own[-1:])
            for depth, (parent, prefix) in enumerate(zip([None, *paths[-1]], paths[-1], strict=False)):
                positions = range(offset + (parent.length if parent else 0), offset + prefix.length)
                segments.setdefault(prefix, (depth, parent, positions))

        order = sorted(segments, key=lambda prefix: (padded and prefix is paths[-1][0], segments[prefix][0]))
        _, parents, spans = zip(*(segments[prefix] for prefix in order), strict=True)
        numbers, edges = {prefix: n for n, prefix in enumerate(order)}, [0, *accumulate(map(len, spans))]
        return cls(
            tuple(map(len, spans)),
            tuple(numbers.get(parent, -1) for parent in parents),
            np.concatenate([np.arange(span.start, span.stop) for span in spans]),
            np.concatenate([np.arange(*edges[numbers[one] : numbers[one] + 2]) for path in paths for one in path]),
        )

    def first_places(self, among: slice = slice(None)) -> Indices:
        """Return each position's index `among` the computed tokens, or -1 if it is elsewhere or repeats a prefix."""
        places, sources = np.full(len(self.places), -1), self.sources[among]
        places[sources] = np.arange(len(sources))
        return places
