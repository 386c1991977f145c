"""A corpus of rows, text or shards, which is encoded as it is read."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count, tee

import numpy as np

from tunewright.data.corpus.blocks import Passage
from tunewright.data.corpus.joining import Document, Join
from tunewright.data.corpus.protocol import Place, Sample
from tunewright.data.corpus.shuffling import Mark, Shuffle
from tunewright.data.encoder import Encoder, Example
from tunewright.data.rows import Encoded, RowKind, encode_records, windows
from tunewright.data.skipped import Skipped, TooManySkipped, check_skipped, is_too_many
from tunewright.errors import DataError

_MOST_SKIPPED = 10_000  # one after another
_FEWEST_ROWS = 1000  # of which a running share is taken, so that a few early bad rows do not stop a run
_log = logging.getLogger("tunewright")


@dataclass
class Tally:
    """Of the rows that a look at a corpus has met."""

    skipped: list[Skipped] = field(default_factory=list)
    columns: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    answers: Counter[str] = field(default_factory=Counter)

    def add(self, row: Encoded) -> None:
        if row.skipped:
            self.skipped.append(row.skipped)
        else:
            self.columns[row.columns] += 1
            self.notes.update(row.notes)
            self.answers.update(row.styles)


@dataclass(frozen=True)
class Documents:
    name: str
    summary: str
    shuffle: Shuffle
    encoder: Encoder
    join: Join
    every_token: bool  # carries loss
    tally: Tally  # which `once` adds to
    held_prompts: set[str] = field(default_factory=set)  # of the held-out rows that have been read

    def samples(self, start: Place = ()) -> Iterator[tuple[Sample, Place]]:
        window, behind, done = start or (0, 0, 0)
        size = self.shuffle.windows
        for epoch in count(window // size):
            start_at = max((window, behind), (epoch * size, 0))
            rows = self._watched(self._rows(start_at), whole=start_at == (epoch * size, 0))
            if not (first := next(documents := self._documents(rows), None)):
                raise DataError(f"{self.name} no longer has a row to learn from.")
            yield from self.join(chain([first], documents), self.encoder.max_length, done)
            done = 0

    def once(self, held_out: bool = False) -> Iterator[Sample]:
        rows = self._rows((0, 0), held_out)
        documents = self._documents(rows if held_out else self._tallied(rows))
        return (sample for sample, _ in self.join(documents, self.encoder.max_length, 0))

    def _rows(self, start: Mark, held_out: bool = False) -> Iterator[tuple[Encoded, Mark]]:
        ahead, behind = tee(self.shuffle.records(start, held_out))
        encoded = encode_records((record for record, _ in ahead), self.encoder, RowKind(only=True))
        for row, (record, mark) in zip(encoded, behind, strict=True):
            if row.prompt and held_out:
                self.held_prompts.add(row.prompt)
            elif row.prompt in self.held_prompts:
                row.skipped = Skipped(row.line, "a held-out row has the same prompt", by_design=True)
            if row.example and not row.skipped and self.every_token:
                row.example = self._all_learned(row.example, isinstance(record, Passage) and record.continues)
                row.pieces = windows(row.example, self.encoder.max_length)
            yield row, mark

    def _documents(self, rows: Iterator[tuple[Encoded, Mark]]) -> Iterator[Document]:
        skipped = 0
        for row, mark in rows:
            if row.example and not row.skipped:
                skipped = 0
                yield Document(mark, row.example, row.pieces)
            elif row.skipped and (skipped := skipped + 1) == _MOST_SKIPPED:
                reason = row.skipped.reason
                raise TooManySkipped(f"{skipped:,} rows of {self.name} on end are unusable. Line {row.line}: {reason}")

    def _all_learned(self, row: Example, continues: bool) -> Example:
        """But for the tokens that stand for an image. Running text has its end-of-text token only where it ends."""
        tokenizer, vision = self.encoder.tokenizer, self.encoder.vision
        ids = row.ids[:-1] if continues and row.ids[-1] == tokenizer.eos_token_id else row.ids
        loss_mask = np.arange(len(ids)) > 0
        if vision and row.images:
            written = tokenizer(row.text, add_special_tokens=False, verbose=False)["input_ids"]
            loss_mask &= np.isin(ids, written) & (ids != tokenizer.convert_tokens_to_ids(vision.placeholder))
            loss_mask |= row.loss_mask
        return replace(row, ids=ids, loss_mask=loss_mask, earlier=(), learns_from_images=bool(row.images))

    def _tallied(self, rows: Iterator[tuple[Encoded, Mark]]) -> Iterator[tuple[Encoded, Mark]]:
        for row, mark in rows:
            self.tally.add(row)
            yield row, mark

    def _watched(self, rows: Iterator[tuple[Encoded, Mark]], whole: bool) -> Iterator[tuple[Encoded, Mark]]:
        """Warn of the 1st, 2nd, 4th, 8th... row of an epoch that is skipped, and stop once there are too many.
        `whole` says whether the rows are all of the epoch's, so that their share is exact once they end."""
        skipped, kept, limit = list[Skipped](), 0, self.encoder.data.max_skipped
        for row, mark in rows:
            kept += not row.skipped
            if row.skipped and not row.skipped.by_design:
                skipped.append(row.skipped)
                counts = f"{len(skipped):,} of {kept + len(skipped):,} rows"
                if len(skipped).bit_count() == 1:
                    _log.warning(f"Skipped {counts} of {self.name}. Line {row.line}: {row.skipped.reason}")
                if is_too_many(len(skipped), max(kept + len(skipped), _FEWEST_ROWS), limit):
                    check_skipped(self.name, kept, skipped, limit)
            yield row, mark
        if whole:
            check_skipped(self.name, kept, skipped, limit)
