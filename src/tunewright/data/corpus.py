"""Corpora: data that is streamed during training, because it may be too large to encode in advance.

A corpus is an endless and resumable stream of samples, from rows, Megatron files, mock data or a blend of those. Only
a preview of its first samples is checked before training.

The size of a pool decides the order of samples, so changing it breaks resuming stored runs.
"""

import logging
import struct
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import chain, count, islice, pairwise, takewhile, tee
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from tunewright.config.hub import read_json
from tunewright.config.spec import Spec
from tunewright.data import readers, sources
from tunewright.data.blocks import (
    Blocks,
    BlockShuffler,
    ConcatIndex,
    RowPosition,
    permuted,
    row_blocks,
    shard_blocks,
    shuffled,
    text_blocks,
)
from tunewright.data.columns import Columns
from tunewright.data.dataset import build_report
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.files import reading
from tunewright.data.report import DataReport, SkippedRow, TooManySkipped, check_skipped, is_too_many, require_rows
from tunewright.data.rows import EncodedRow, RowCounts, RowKind, encode_raw_rows, split_into_windows
from tunewright.data.sources import find_corpus, format_of, validation_format
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.registry import find_family
from tunewright.training.objectives import objective_of

Sample = Sequence[Example]  # documents of at most `data.max_length` tokens together, not counting earlier turns
Position = Sequence[Any]  # how far a corpus has been read, as JSON; empty at the start
_PositionedRows = Iterator[tuple[EncodedRow, RowPosition]]
_POOL = 32  # this many samples' worth of documents are packed together
_MOST_SKIPPED = 10_000  # consecutive rows
_FEWEST_ROWS = 1000  # the least denominator of the skipped fraction, so that a few early bad rows do not stop a run
_log = logging.getLogger("tunewright")
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, a version, the type of a token, and the lengths of the tables
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_PASSAGE_CHARACTERS, _LONGEST_PASSAGE = 16, 2**20  # characters per token of a sample, and at most
_LINES_TO_TELL = 10_000  # that are read to tell rows from prose
# The most samples and tokens read for each purpose. Stored runs' fingerprints depend on the first and the last.
TRAINING_BUDGET, CHECK_BUDGET, _VALIDATION_BUDGET = (64, 2**20), (1024, 2**23), (256, 2**22)
_EXPECTED = ("the text is longer than", "plain text is trained on")  # notes that are normal for a corpus


class Corpus(Protocol):
    @property
    def summary(self) -> str:
        """What is known of the corpus without reading all of it."""

    def samples(self, start: Position = ()) -> Iterator[tuple[Sample, Position]]:
        """Yield samples endlessly in a seeded order, each with the position from which to resume after it."""

    def one_epoch(self, held_out: bool = False) -> Iterator[Sample]:
        """Yield the first epoch's samples or, with `held_out`, the validation samples that no epoch has."""


@dataclass(frozen=True)
class Preview:
    """A corpus, its first samples, and the counts of the rows that were read for them."""

    name: str
    corpus: Corpus
    first: list[Sample]
    counts: RowCounts
    held_out: Sequence[Sample] = ()  # its share of the validation samples


class CorpusOpener:
    """Opens corpora for the model in `folder`, whose tokenizer is loaded only if a corpus needs it."""

    def __init__(self, spec: Spec, folder: Path, today: date) -> None:
        self._spec, self._folder, self._today = spec, folder, today
        self.held_out_share = 0 if isinstance(spec.data.validation, str) else spec.data.validation
        self._every_token = objective_of(spec).trains_on_every_token
        self.encoder: Encoder | None = None
        self.sizes: list[list[int]] = []  # of the files of each corpus opened

    def open(self, name: str, counts: RowCounts, split: str = "train", share: float = 0) -> Corpus:
        data, seed = self._spec.data, self._spec.train.seed
        named = validation_format(name, data.format) if split == "validation" else data.format
        if (kind := format_of(name, named)) == "mock":
            return MockCorpus(self._vocabulary, data.max_length, seed)
        source = find_corpus(name, kind, split)
        with reading(name):
            sizes = [file.stat().st_size for file in source.files.values()]
        self.sizes.append(sizes)
        if kind == "megatron":
            return MegatronCorpus(list(source.files.values()), self._vocabulary, data.max_length, seed, share)
        self.encoder = encoder = self.encoder or Encoder(self._folder, data, self._today)
        summary = f"{len(sizes):,} file(s) of {sum(sizes):,} bytes"
        if kind == "webdataset":
            metadata = sources.EnergonMetadata(source.root)
            files = {name: shard_blocks(name, file, metadata) for name, file in source.files.items()}
            summary += ", read by their members' names, as no sample_loader is run" if metadata.has_loader else ""
        else:
            files = {name: self._blocks(file, kind, encoder) for name, file in source.files.items()}
        every_token = self._every_token or kind == "text"
        unfilled = concatenate_and_split if every_token else one_per_sample
        pack = pack_whole if data.fill else unfilled
        return _RowCorpus(source.name, summary, BlockShuffler(files, seed, share), encoder, pack, every_token, counts)

    def preview_training(self, budget: tuple[int, int]) -> list[Preview]:
        """Open each training corpus and read its first samples, within a total budget of samples and tokens."""
        spec, share = self._spec, self.held_out_share
        weights, previews = spec.data.blend or {spec.data.path: 1}, []
        for name, weight in weights.items():
            corpus = self.open(name, counts := RowCounts(), share=share)
            # These come first, so that training passes over rows with the same prompts.
            count = _sample_count(spec, _VALIDATION_BUDGET, weight / sum(weights.values()))
            held_out = list(islice(corpus.one_epoch(held_out=True), count)) if share else []
            first = list(islice(corpus.one_epoch(), _sample_count(spec, budget, 1 / len(weights))))
            if held_out and not first:
                raise DataError(f"data.validation={share} leaves nothing of {name} to train on. Lower it.")
            previews.append(Preview(name or "The mock data", corpus, first, counts, held_out))
        return previews

    def preview_validation(self, previews: Sequence[Preview], begun: bool) -> list[Preview]:
        """Read the samples of the corpus that `data.validation` names, or else those held out of each training one."""
        validation = self._spec.data.validation
        if isinstance(validation, str):
            counts = RowCounts()
            corpus = self.open(validation, counts, "validation")
            samples = list(islice(corpus.one_epoch(), _sample_count(self._spec, _VALIDATION_BUDGET)))
            preview = Preview(validation, corpus, samples, counts)
            check_preview(self._spec, preview, begun)
            return [preview]
        if validation and not any(preview.held_out for preview in previews):
            raise DataError(
                f"data.validation={validation} holds out nothing of so little data. Raise it, or name a file."
            )
        return [
            replace(preview, first=list(preview.held_out), counts=RowCounts()) for preview in previews if validation
        ]

    def _blocks(self, file: Path, kind: str, encoder: Encoder) -> Blocks:
        may_be_prose = kind == "auto" and self._every_token
        if kind == "text" or (may_be_prose and readers.suffix_of(file.name) == readers.TEXT):
            return text_blocks(file, min(_PASSAGE_CHARACTERS * encoder.max_length, _LONGEST_PASSAGE))
        columns = Columns.of(encoder.data).known
        if may_be_prose and readers.suffix_of(file.name) not in readers.ROWS:
            _check_is_rows(file, columns)
        return row_blocks(file, columns)

    @cached_property
    def _vocabulary(self) -> int:
        """Read the vocabulary size from config.json, and check that the model's context fits a full sample."""
        config = read_json(self._folder / "config.json")
        language = config.get("llm_config") or config.get("text_config") or config
        context = find_family(config).context_length
        if context and context < (length := self._spec.data.max_length):
            raise SpecError(f"data.max_length={length}, but this model's context is {context} tokens. Lower it.")
        if not isinstance(size := language.get("vocab_size"), int):
            raise ModelError(f"{self._folder / 'config.json'} gives no vocab_size.")
        return size


def examples_in(previews: Sequence[Preview]) -> list[Example]:
    return [example for preview in previews for sample in preview.first for example in sample]


def check_preview(spec: Spec, preview: Preview, begun: bool) -> None:
    """Refuse a corpus that begins with too many bad rows. A short preview may be unlucky, so more is read first."""
    require_rows(report_on([preview]))
    if begun or not isinstance(preview.corpus, _RowCorpus):
        return
    try:
        check_skipped(preview.name, preview.counts.kept, preview.counts.skipped, spec.data.max_skipped)
    except TooManySkipped:
        longer = replace(preview.corpus, counts=RowCounts())
        deque(islice(longer.one_epoch(), _sample_count(spec, CHECK_BUDGET)), maxlen=0)
        check_skipped(preview.name, longer.counts.kept, longer.counts.skipped, spec.data.max_skipped)


def report_on(previews: Sequence[Preview]) -> DataReport:
    notes = []
    for preview in previews:
        counted = f"The counts are of the first {len(preview.first):,} samples"
        notes.append(f"{preview.name} is read as training goes: {preview.corpus.summary}. {counted}.")
        notes += preview.counts.describe_notes(ignoring=_EXPECTED)
    path = ", ".join(preview.name for preview in previews)
    rows = [[row] for row in examples_in(previews)]
    return replace(build_report(path, rows, [preview.counts for preview in previews]), notes=tuple(notes))


def _check_is_rows(file: Path, columns: Collection[str]) -> None:
    """Refuse prose under a name such as notes.md, which would otherwise be read as JSON."""
    remedy = "To train on it as running text, set data.format=text."
    try:
        rows = islice(readers.read_file(file, columns), _LINES_TO_TELL)
        has_rows = any(isinstance(row.value, dict | list) for row in rows)
    except DataError as error:
        raise DataError(f"{error} {remedy}") from None
    if not has_rows:
        raise DataError(f"{file} does not hold rows of JSON. {remedy}")


def _sample_count(spec: Spec, budget: tuple[int, int], share: float = 1) -> int:
    samples, tokens = budget
    return max(1, round(share * min(samples, tokens // spec.data.max_length)))


# Blends and mock data


@dataclass(frozen=True)
class Blend:
    """Mixes streams by weight. Each sample comes from the one furthest behind, so every step has the right mixture."""

    streams: Sequence[Corpus]
    weights: Sequence[float]

    def samples(self, start: Position = ()) -> Iterator[tuple[Sample, Position]]:
        positions = list(start) or [[0] for _ in self.streams]  # for each: its count of samples, then its own position
        readers = [stream.samples(position[1:]) for stream, position in zip(self.streams, positions, strict=True)]
        shares, taken = np.array(self.weights) / sum(self.weights), np.array([position[0] for position in positions])
        while True:
            chosen = int(np.argmax(shares * (taken.sum() + 1) - taken))
            sample, position = next(readers[chosen])
            taken[chosen] += 1
            positions[chosen] = [int(taken[chosen]), *position]
            yield sample, list(positions)


@dataclass(frozen=True)
class MockCorpus:
    """Random tokens, for measuring speed."""

    vocabulary: int
    length: int
    seed: int

    @property
    def summary(self) -> str:
        return f"random tokens from a vocabulary of {self.vocabulary:,}, which measure speed and teach nothing"

    def samples(self, start: Position = ()) -> Iterator[tuple[Sample, Position]]:
        for number in count(*start):
            bits = np.random.PCG64([self.seed, number]).random_raw(self.length)  # NumPy keeps only the raw bits stable
            yield [Example((bits % self.vocabulary).astype(np.int32), np.arange(self.length) > 0, number)], [number + 1]

    def one_epoch(self, held_out: bool = False) -> Iterator[Sample]:
        return iter(()) if held_out else (sample for sample, _ in self.samples())


# Rows and text


@dataclass(frozen=True)
class Document:
    """An encoded row, and its position in the corpus."""

    row_position: RowPosition
    whole: Example
    pieces: Sequence[Example]  # the same, in windows if it is too long


# Takes documents, the length of a sample, and how much of the first document's output is already done. A position
# that it yields is a row's position, followed by that amount.
_Packer = Callable[[Iterator[Document], int, int], Iterator[tuple[Sample, Position]]]


@dataclass(frozen=True)
class _RowCorpus:
    """A corpus of rows, text or WebDataset shards, which is encoded as it is read."""

    name: str
    summary: str
    shuffler: BlockShuffler
    encoder: Encoder
    pack: _Packer
    every_token: bool  # whether every token carries loss
    counts: RowCounts  # `one_epoch` adds to these
    held_prompts: set[str] = field(default_factory=set)  # of the held-out rows that have been read

    def samples(self, start: Position = ()) -> Iterator[tuple[Sample, Position]]:
        window, offset, done = start or (0, 0, 0)
        size = self.shuffler.windows
        for epoch in count(window // size):
            start_at = max((window, offset), (epoch * size, 0))
            rows = self._checked(self._rows(start_at), whole=start_at == (epoch * size, 0))
            if not (first := next(documents := self._documents(rows), None)):
                raise DataError(f"{self.name} no longer has a row to learn from.")
            yield from self.pack(chain([first], documents), self.encoder.max_length, done)
            done = 0

    def one_epoch(self, held_out: bool = False) -> Iterator[Sample]:
        documents = self._documents(self._rows((0, 0), held_out), None if held_out else self.counts)
        return (sample for sample, _ in self.pack(documents, self.encoder.max_length, 0))

    def _rows(self, start: RowPosition, held_out: bool = False) -> _PositionedRows:
        to_encode, positioned = tee(self.shuffler.rows(start, held_out))
        encoded = encode_raw_rows((raw for raw, _ in to_encode), self.encoder, RowKind(only=True))
        for row, (raw, row_position) in zip(encoded, positioned, strict=True):
            if row.prompt and held_out:
                self.held_prompts.add(row.prompt)
            elif row.prompt in self.held_prompts:
                row.skipped = SkippedRow(row.line, "a held-out row has the same prompt", by_design=True)
            if row.example and not row.skipped and self.every_token:
                row.example = self._with_full_loss(row.example, raw.continues)
                row.pieces = split_into_windows(row.example, self.encoder.max_length)
            yield row, row_position

    def _documents(self, rows: _PositionedRows, counts: RowCounts | None = None) -> Iterator[Document]:
        skipped = 0
        for row, row_position in rows:
            if counts:
                counts.add(row)
            if row.example and not row.skipped:
                skipped = 0
                yield Document(row_position, row.example, row.pieces)
            elif row.skipped and (skipped := skipped + 1) == _MOST_SKIPPED:
                reason = row.skipped.reason
                raise TooManySkipped(f"{skipped:,} rows of {self.name} on end are unusable. Line {row.line}: {reason}")

    def _with_full_loss(self, row: Example, continues: bool) -> Example:
        """Put loss on every token but an image's. Running text keeps its EOS token only where it really ends."""
        tokenizer, vision = self.encoder.tokenizer, self.encoder.vision
        ids = row.ids[:-1] if continues and row.ids[-1] == tokenizer.eos_token_id else row.ids
        loss_mask = np.arange(len(ids)) > 0
        if vision and row.images:
            written = tokenizer(row.text, add_special_tokens=False, verbose=False)["input_ids"]
            placeholder, *brackets = tokenizer.convert_tokens_to_ids([vision.placeholder, *vision.brackets])
            loss_mask &= (~np.isin(ids, brackets) if brackets else np.isin(ids, written)) & (ids != placeholder)
            loss_mask |= row.loss_mask
        return replace(row, ids=ids, loss_mask=loss_mask, earlier=(), learns_from_images=bool(row.images))

    def _checked(self, rows: _PositionedRows, whole: bool) -> _PositionedRows:
        """Warn of an epoch's 1st, 2nd, 4th, 8th... skipped row, and stop if there are too many.

        `whole` says that the rows cover the whole epoch, so that the skipped fraction is exact when they end.
        """
        limit = self.encoder.data.max_skipped
        skipped, kept = list[SkippedRow](), 0
        for row, row_position in rows:
            kept += not row.skipped
            if row.skipped and not row.skipped.by_design:
                skipped.append(row.skipped)
                fraction = f"{len(skipped):,} of {kept + len(skipped):,} rows"
                if len(skipped).bit_count() == 1:
                    _log.warning(f"Skipped {fraction} of {self.name}. Line {row.line}: {row.skipped.reason}")
                if is_too_many(len(skipped), max(kept + len(skipped), _FEWEST_ROWS), limit):
                    check_skipped(self.name, kept, skipped, limit)
            yield row, row_position
        if whole:
            check_skipped(self.name, kept, skipped, limit)


def one_per_sample(documents: Iterator[Document], length: int, done: int) -> Iterator[tuple[Sample, Position]]:
    """Make a sample of each document, or of each window of a long one."""
    for document in documents:
        for number, piece in enumerate(document.pieces[done:], done + 1):
            yield [piece], [*document.row_position, number]
        done = 0


def pack_whole(documents: Iterator[Document], length: int, done: int) -> Iterator[tuple[Sample, Position]]:
    """Pack whole documents into samples by first-fit decreasing, a pool of documents at a time."""
    for first in documents:
        pool, tokens = list(_separate_examples(first)), len(first.whole)
        while tokens < _POOL * length and (document := next(documents, None)):
            pool += _separate_examples(document)
            tokens += len(document.whole)
        samples, room = list[list[Example]](), list[int]()
        for piece in sorted(pool, key=len, reverse=True):
            if (index := next((i for i, left in enumerate(room) if len(piece) <= left), len(room))) == len(room):
                samples.append([])
                room.append(length)
            samples[index].append(piece)
            room[index] -= len(piece)
        for number, sample in enumerate(shuffled(samples, *first.row_position)[done:], done + 1):
            yield sample, [*first.row_position, number]
        done = 0


def _separate_examples(document: Document) -> Iterator[Example]:
    """Yield a conversation's examples separately, so that each can go in a different sample."""
    return (replace(example, earlier=()) for example in flatten_examples(document.pieces))


def concatenate_and_split(documents: Iterator[Document], length: int, done: int) -> Iterator[tuple[Sample, Position]]:
    """Fill every sample, continuing a cut document in the next from its last token. One with images stands alone."""
    sample, position = list[Example](), list[int]()
    room = length
    for document in documents:
        whole = document.whole
        if whole.images and sample:
            yield sample, position
            sample, room = [], length
        while done < len(whole) - 1:
            part = slice(done, done + room)
            sample.append(piece := replace(whole, ids=whole.ids[part], loss_mask=whole.loss_mask[part].copy()))
            piece.loss_mask[0] = False
            done, room = done + len(piece) - 1, room - len(piece)
            position = [*document.row_position, done]
            if room < 2 or whole.images:
                yield sample, position
                sample, room = [], length
        done = 0
    if sample:
        yield sample, position


# Megatron


class IndexedDataset:
    """A pair of Megatron .bin and .idx files. Neither is loaded: a read costs one seek and a search of the index.

    After its header, the index has each sequence's length, then its offset, and then each document's first sequence.
    """

    def __init__(self, index: Path) -> None:
        self._index, self.path = index, index.with_suffix(".bin")
        with self._opened() as (table, _):
            header = table.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            magic, version, code, self._sequences, bounds = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, 1):
                raise DataError(f"{index} is not an index that Megatron-Core wrote, in version 1 of its format.")
            self._offsets = _HEADER.size + 4 * self._sequences
            self._firsts = self._offsets + 8 * self._sequences
            spare = index.stat().st_size - self._firsts - 8 * bounds
            if code not in _TYPES or spare == self._sequences > 0:
                raise DataError(f"{index} is of fractions or of several modalities. Only tokens of text can be read.")
            if spare:
                raise DataError(f"{index} is not of the size that its header gives. Copy or write it again.")
            self._type = np.dtype(_TYPES[code])
            self.documents, self.tokens = max(0, bounds - 1), 0
            if self._sequences:
                last = _read_integer(table, self._firsts - 8) // self._type.itemsize
                self.tokens = last + _read_integer(table, self._offsets - 4, 4)
            if (size := self.path.stat().st_size) != (stated := self.tokens * self._type.itemsize):
                raise DataError(f"{self.path} has {size:,} bytes, but its index gives {stated:,}. Copy both again.")

    def read(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Read a range of tokens, split at document boundaries. Each part comes with its document's number, from 1."""
        stop = min(stop, self.tokens)
        with self._opened() as (table, content):
            content.seek(start * self._type.itemsize)
            ids = np.frombuffer(content.read((stop - start) * self._type.itemsize), self._type)
            begins = partial(self._beginning, table)
            first = bisect_right(range(self.documents), start, key=begins)
            cuts = list(takewhile(lambda cut: cut < stop, map(begins, range(first, self.documents))))
        return enumerate((ids[a - start : b - start] for a, b in pairwise([start, *cuts, stop])), first)

    def _beginning(self, table: BinaryIO, document: int) -> int:
        if (sequence := _read_integer(table, self._firsts + 8 * document)) >= self._sequences:
            return self.tokens
        return _read_integer(table, self._offsets + 8 * sequence) // self._type.itemsize

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        with reading(self.path), self._index.open("rb", buffering=0) as table, self.path.open("rb") as content:
            yield table, content


class MegatronCorpus:
    """Megatron files, cut into windows that overlap by one token so that every token is a target once in an epoch."""

    def __init__(self, indices: Sequence[Path], vocabulary: int, length: int, seed: int, share: float = 0) -> None:
        self._files = [IndexedDataset(index) for index in indices]
        self._vocabulary, self._length, self._seed = vocabulary, length, seed
        self._windows = ConcatIndex(len(range(0, file.tokens - 1, length - 1)) for file in self._files)
        self._held = max(1, round(share * self._windows.total)) if share else 0
        self._size = self._windows.total - self._held

    @property
    def summary(self) -> str:
        tokens, documents = sum(file.tokens for file in self._files), sum(file.documents for file in self._files)
        return f"{tokens:,} tokens in {documents:,} documents, or {max(0, self._size):,} samples an epoch"

    def samples(self, start: Position = ()) -> Iterator[tuple[Sample, Position]]:
        for number in count(*start):
            if sample := self._training(number):
                yield sample, [number + 1]

    def one_epoch(self, held_out: bool = False) -> Iterator[Sample]:
        held = range(min(self._held, self._windows.total))
        return filter(None, map(self._window, held) if held_out else map(self._training, range(self._size)))

    def _training(self, number: int) -> Sample:
        epoch, index = divmod(number, self._size)
        return self._window(self._held + permuted(index, self._size, self._seed, epoch))

    def _window(self, rank: int) -> Sample:
        """Read the window at a rank of a fixed shuffle, whose lowest ranks are held out. Lone tokens are dropped."""
        number, window = self._windows.find(permuted(rank, self._windows.total, self._seed, "validation"))
        file, start = self._files[number], window * (self._length - 1)
        sample = []
        for document, ids in file.read(start, start + self._length):
            if len(wrong := ids[(ids < 0) | (ids >= self._vocabulary)]):
                raise DataError(
                    f"{file.path}, document {document}: the id {wrong[0]} is not among the model's "
                    f"{self._vocabulary:,} tokens. Write the files with this model's tokenizer."
                )
            if len(ids) > 1:
                sample.append(Example(ids.astype(np.int32), np.arange(len(ids)) > 0, document))
        return sample


def _read_integer(table: BinaryIO, offset: int, size: int = 8) -> int:
    table.seek(offset)
    return int.from_bytes(table.read(size), "little")
