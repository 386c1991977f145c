"""A job's data: reading and checking it, showing it as the model will see it, and giving each step its batch.

Nothing here loads any weights. A batch depends only on the spec, the data and the step's number, and never on the
parallel layout.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import Any

from tunewright.config import hub
from tunewright.config.spec import Spec, TrainSpec
from tunewright.data import dataset
from tunewright.data.columns import Columns
from tunewright.data.corpus import (
    CHECK_BUDGET,
    TRAINING_BUDGET,
    Blend,
    Corpus,
    CorpusOpener,
    check_preview,
    examples_in,
    report_on,
)
from tunewright.data.dataset import check_given_args, with_template_args
from tunewright.data.encoder import Encoder, Example, Media, Vision, flatten_examples
from tunewright.data.in_memory import Data, with_temporary_data
from tunewright.data.packing import prefetched
from tunewright.data.report import DataReport, describe_skipped, require_rows
from tunewright.data.rows import RowCounts, RowKind, encode_source
from tunewright.data.sources import DataSource, check_streaming, find_corpus, find_rows, is_streaming, validation_format
from tunewright.errors import SpecError
from tunewright.runs.folder import Event
from tunewright.training.objectives import objective_of


@dataclass(frozen=True)
class Batch:
    """The examples of one optimizer step, before they are packed into micro-batches."""

    rows: Sequence[Example]
    fields: dict[str, Any] = field(default_factory=dict)  # for the step's event


@dataclass(frozen=True)
class TrainingData:
    encoder: Encoder | None  # None if the data is already tokenized
    training: Sequence[Example]  # for checks and planning: every example, or the first ones of a stream
    validation: Sequence[Example]
    loader: "ShuffledLoader | StreamingLoader"

    @property
    def vision(self) -> Vision | None:
        return self.encoder.vision if self.encoder else None

    @property
    def image_token(self) -> int | None:
        if not (self.encoder and self.vision):
            return None
        return self.encoder.tokenizer.convert_tokens_to_ids(self.vision.placeholder)

    def media(self, row: Example) -> Media:
        return self.encoder.media(row) if self.encoder else {}


def read_data(spec: Spec, folder: Path, today: date, begun: bool = False) -> tuple[TrainingData, list[DataReport]]:
    """Read and check a job's data for the model in `folder`.

    If the run has `begun`, its rows were accepted then, and their fingerprint will show any change.
    """
    if is_streaming(spec):
        return _read_streamed(spec, folder, today, begun)
    encoder = Encoder(folder, spec.data, today)
    split = dataset.read_split(spec, encoder)
    reports = [replace(split.report, validation=None), *filter(None, [split.report.validation])]
    for report in reports:
        if cause := dataset.objective_mismatch(spec, report):
            raise SpecError(cause)
        require_rows(report, 1 if begun else spec.data.max_skipped)
    if not begun:
        dataset.check_given_args(split.report, encoder)
    return TrainingData(encoder, split.training, split.validation, ShuffledLoader(split.training)), reports


def _read_streamed(spec: Spec, folder: Path, today: date, begun: bool) -> tuple[TrainingData, list[DataReport]]:
    if not spec.train.max_steps or spec.train.epochs:
        raise SpecError("Data that streams is not counted first, so set train.max_steps, and not train.epochs.")
    opener, weights = CorpusOpener(spec, folder, today), list(spec.data.blend.values())
    previews = opener.preview_training(TRAINING_BUDGET)
    reports = [report_on([preview]) for preview in previews]
    for preview in previews:
        check_preview(spec, preview, begun)
    if opener.encoder and not objective_of(spec).trains_on_every_token:
        whole = dataset.with_template_args(report_on(previews), opener.encoder)
        reports[0] = replace(reports[0], answers=whole.answers, template_args=whole.template_args)
        if not begun:
            dataset.check_given_args(whole, opener.encoder)
    rows = examples_in(previews)
    digest = hashlib.sha256(json.dumps([opener.sizes, weights, dataset.fingerprint(rows)]).encode()).hexdigest()
    stream = Blend([preview.corpus for preview in previews], weights) if weights else previews[0].corpus
    validation = examples_in(opener.preview_validation(previews, begun))
    lengths = [list(map(len, flatten_examples(sample))) for preview in previews for sample in preview.first]
    return TrainingData(opener.encoder, rows, validation, StreamingLoader(stream, digest, lengths)), reports


@dataclass(frozen=True)
class ShownRow:
    """One row's tokens and loss mask, as `show_data` yields it."""

    line: int
    input_ids: list[int]  # with image tokens expanded; empty if the row cannot be encoded
    supervised: list[bool]  # true where the token is a target
    pieces: list[tuple[str, bool]]  # the same as text, cut wherever `supervised` changes
    skipped: str | None  # why training would skip it
    rejected: "ShownRow | None" = None  # if this is the chosen answer of a preference pair
    file: str = ""  # which `line` is in, if the data has several
    earlier: "tuple[ShownRow, ...]" = ()  # the examples of turns that the template rewrites once they are history
    reference: str | None = None  # if this is a prompt to sample from: its answer, which may be empty


def check_data(spec: Spec, data: Data | None = None) -> DataReport:
    """Count what `data` or `spec.data.path` holds for `spec.model`, and name every row that training would skip."""
    if data is not None:
        with with_temporary_data(spec, data) as spec:
            return check_data(spec)
    pinned, folder = pin_data(spec), hub.locate(spec.model, weights=False)
    if is_streaming(spec):
        return _check_streamed(pinned, folder)
    encoder = Encoder(folder, spec.data)
    report = dataset.read_split(spec, encoder).report
    check_given_args(report, encoder)
    causes = (dataset.objective_mismatch(spec, part) for part in (report, report.validation) if part)
    return replace(report, notes=(*report.notes, *filter(None, causes)))


def show_data(spec: Spec, data: Data | None = None) -> Iterator[ShownRow]:
    """Yield every row's tokens and loss mask, in file order. Streamed documents come in training order."""
    if data is not None:
        with with_temporary_data(spec, data) as spec:
            yield from show_data(spec)
        return
    pin_data(spec)
    folder = hub.locate(spec.model, weights=False)
    encoder = Encoder(folder, spec.data)
    if is_streaming(spec):
        opener = CorpusOpener(spec, folder, date.today())
        for name in spec.data.blend or [spec.data.path]:
            samples = opener.open(name, RowCounts(), share=opener.held_out_share).one_epoch()
            most = CHECK_BUDGET[0] if spec.data.format == "mock" else None  # mock data has no end
            for document in chain.from_iterable(islice(samples, most)):
                yield _shown(encoder, document.line, document.file, document, None)
    else:
        source = find_rows(spec.data.path, spec.data.format)
        for row in encode_source(source, encoder, RowKind.of(spec)):
            yield _shown(encoder, row.line, row.file, row.example, row.skipped.reason if row.skipped else None)


def _shown(encoder: Encoder, line: int, file: str, example: Example | None, problem: str | None) -> ShownRow:
    ids, loss_mask = (example.ids.tolist(), example.loss_mask.tolist()) if example else ([], [])
    runs = groupby(zip(ids, loss_mask, strict=True), key=lambda pair: pair[1])
    pieces = [(encoder.decode([token for token, _ in run]), target) for target, run in runs]
    rejected = _shown(encoder, line, file, example.rejected, problem) if example and example.rejected else None
    earlier = tuple(_shown(encoder, line, file, turn, problem) for turn in example.earlier) if example else ()
    reference = example.scoring["reference"] if example and example.scoring else None
    return ShownRow(line, ids, loss_mask, pieces, problem, rejected, file, earlier, reference)


def _check_streamed(spec: Spec, folder: Path) -> DataReport:
    opener = CorpusOpener(spec, folder, date.today())
    previews = opener.preview_training(CHECK_BUDGET)
    if len(previews) > 1:  # their sum would hide a corpus with no usable row
        for preview in previews:
            check_preview(spec, preview, begun=False)
    held_out = opener.preview_validation(previews, begun=True) if previews[0].first else []
    report = report_on(previews)
    if opener.encoder and not objective_of(spec).trains_on_every_token:
        report = with_template_args(report, opener.encoder)
    return replace(report, validation=report_on(held_out) if held_out else None)


def data_notes(spec: Spec, data: TrainingData, reports: list[DataReport]) -> Iterator[str]:
    if not objective_of(spec).trains_on_every_token and data.encoder and data.encoder.has_plain_template:
        yield "The model has no chat template, so a plain one is used (User: ... Assistant: ...). Exports include it."
    for report in reports:
        if report.skipped:
            counts = f"{len(report.skipped):,} of {len(report.skipped) + report.rows:,}"
            yield f"Skipping {counts} rows.{describe_skipped(report.path, report.skipped)}"
        yield from report.notes
        yield from dataset.describe_template_args(report)


def pin_data(spec: Spec) -> Spec:
    """Give the spec's data absolute paths and hub commits. This finds mistakes before the model is downloaded."""
    Columns.of(spec.data)  # checks the mapping and the templates
    pinned = {key: source.name for key, source in data_sources(spec).items()}
    blend = {pinned.pop(f"data.blend.{name}"): weight for name, weight in spec.data.blend.items()}
    if len(blend) < len(spec.data.blend):
        raise SpecError("data.blend names the same data twice. Name it once, with the sum of its weights.")
    return spec.updated(pinned, {"data.blend": blend})


def data_sources(spec: Spec) -> dict[str, DataSource]:
    """Find the files of each data set that the spec names, by the setting that names it."""
    data, streaming = spec.data, is_streaming(spec)
    if streaming:
        check_streaming(data)  # before anything is downloaded
    if data.format == "mock":
        return {}
    names = {f"data.blend.{name}": name for name in data.blend} or {"data.path": data.path}
    found = {key: find_corpus(name, data.format) for key, name in names.items()}
    if isinstance(data.validation, str):
        rows_format = "customizer" if data.format == "customizer" else "rows"
        data_format = validation_format(data.validation, data.format) if streaming else rows_format
        found["data.validation"] = find_corpus(data.validation, data_format, "validation")
    return found


@dataclass(frozen=True)
class ShuffledLoader:
    """Loads examples that were encoded in advance, in a new order each epoch."""

    rows: Sequence[Example]

    def batches(self, train: TrainSpec, done: int, events: Sequence[Event] = ()) -> Iterator[Batch]:
        """Yield the batches of the steps after `done`."""
        remaining = islice(batch_indices(len(self.rows), train), done, None)
        return (Batch([self.rows[row] for row in batch]) for batch in remaining)

    def count(self, train: TrainSpec) -> int:
        return len(self.rows)

    def fingerprint(self) -> str:
        return dataset.fingerprint(self.rows)


@dataclass(frozen=True)
class StreamingLoader:
    """Loads a corpus's samples, reading the next batch while the current step runs."""

    stream: Corpus | Blend
    digest: str
    first_lengths: Sequence[Sequence[int]]  # the lengths of the documents in each of its first samples

    def batches(self, train: TrainSpec, done: int, events: Sequence[Event] = ()) -> Iterator[Batch]:
        """Yield the batches after step `done`. A "place" in earlier steps' `events` only makes resuming faster."""
        positions = {event["step"]: event["place"] for event in events if "place" in event and event["step"] <= done}
        known = max(positions, default=0)
        samples = islice(self.stream.samples(positions.get(known, ())), (done - known) * train.batch_size, None)

        def read(step: int) -> Batch:
            taken = list(islice(samples, train.batch_size))
            rows = [row for sample, _ in taken for row in sample]
            return Batch(rows, {"samples": len(taken), "place": list(taken[-1][1])})

        return prefetched(read, range(done, train.max_steps or 0))

    def count(self, train: TrainSpec) -> int:
        """Count the samples in a stream's one epoch, which is as long as the run."""
        return (train.max_steps or 0) * train.batch_size

    def fingerprint(self) -> str:
        return self.digest


def total_steps(rows: int, train: TrainSpec) -> int:
    """Count a run's steps. `max_steps` alone repeats the data as often as needed, and with `epochs` it is a cap."""
    if train.max_steps and not train.epochs:
        return train.max_steps
    steps = math.ceil(rows / train.batch_size) * (train.epochs or 1)
    return min(steps, train.max_steps or steps)


def batch_indices(rows: int, train: TrainSpec) -> Iterator[list[int]]:
    """Yield the row indices of step 1, step 2 and so on. An epoch's last batch may be short."""
    orders = (dataset.shuffled_indices(rows, train.seed, epoch) for epoch in count())
    starts = range(0, rows, train.batch_size)
    endless = (order[start : start + train.batch_size] for order in orders for start in starts)
    return islice(endless, total_steps(rows, train))
