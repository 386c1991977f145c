"""The rows of each step. They follow from the spec, the data and the step's number, and never from the layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Protocol

from tunewright.config.spec import TrainSpec
from tunewright.data import dataset
from tunewright.data.corpus.protocol import Stream
from tunewright.data.encoder import Encoder, Example
from tunewright.data.packing import prefetched
from tunewright.data.vision import Media, Vision
from tunewright.runs.checksums import seed_for
from tunewright.runs.folder import Event


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Example]
    fields: dict[str, Any] = field(default_factory=dict)  # for the step's event


class Feed(Protocol):
    def batches(self, train: TrainSpec, done: int, events: Sequence[Event] = ()) -> Iterator[Batch]:
        """Of the steps after `done`. The `events` of earlier steps may save time, and change nothing."""

    def count(self, train: TrainSpec) -> int:
        """Of what `train.batch_size` counts, in an epoch. A stream has only one, as long as the run."""

    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class Shuffled:
    """Rows that have all been encoded, in a new order each epoch."""

    rows: Sequence[Example]

    def batches(self, train: TrainSpec, done: int, events: Sequence[Event] = ()) -> Iterator[Batch]:
        remaining = islice(batches(len(self.rows), train), done, None)
        return (Batch([self.rows[row] for row in batch]) for batch in remaining)

    def count(self, train: TrainSpec) -> int:
        return len(self.rows)

    def fingerprint(self) -> str:
        return dataset.fingerprint(self.rows)


@dataclass(frozen=True)
class Streamed:
    """A corpus's samples as they come, read while earlier steps run."""

    stream: Stream
    digest: str
    opening: Sequence[Sequence[int]]  # the lengths of the documents in its first samples

    def batches(self, train: TrainSpec, done: int, events: Sequence[Event] = ()) -> Iterator[Batch]:
        places = {event["step"]: event["place"] for event in events if "place" in event and event["step"] <= done}
        known = max(places, default=0)
        samples = islice(self.stream.samples(places.get(known, ())), (done - known) * train.batch_size, None)

        def read(step: int) -> Batch:
            taken = list(islice(samples, train.batch_size))
            rows = [row for sample, _ in taken for row in sample]
            return Batch(rows, {"samples": len(taken), "place": list(taken[-1][1])})

        return prefetched(read, range(done, train.max_steps or 0))

    def count(self, train: TrainSpec) -> int:
        return (train.max_steps or 0) * train.batch_size

    def fingerprint(self) -> str:
        return self.digest


def total_steps(rows: int, train: TrainSpec) -> int:
    """`max_steps` alone repeats the data as often as it takes; beside `epochs`, it is a cap."""
    if train.max_steps and not train.epochs:
        return train.max_steps
    steps = math.ceil(rows / train.batch_size) * (train.epochs or 1)
    return min(steps, train.max_steps or steps)


def shuffled(rows: int, *seed: object) -> list[int]:
    """Sorted by a hash, since libraries do not promise the same shuffle in their next release."""
    return sorted(range(rows), key=lambda row: seed_for(*seed, row))


def batches(rows: int, train: TrainSpec) -> Iterator[list[int]]:
    """The rows of step 1, step 2, and so on. An epoch's last batch may be short."""
    orders = (shuffled(rows, train.seed, epoch) for epoch in count())
    starts = range(0, rows, train.batch_size)
    endless = (order[start : start + train.batch_size] for order in orders for start in starts)
    return islice(endless, total_steps(rows, train))


@dataclass(frozen=True)
class Data:
    encoder: Encoder | None  # data that is tokens already needs none
    training: Sequence[Example]  # to check and to plan by: every row, or the first of a stream
    validation: Sequence[Example]
    feed: Feed

    @property
    def vision(self) -> Vision | None:
        return self.encoder.vision if self.encoder else None

    def media(self, row: Example) -> Media:
        return self.encoder.media(row) if self.encoder else {}
