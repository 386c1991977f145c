"""`check_data` and `show_data`, which look at data as a model will see it without loading any weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, groupby, islice
from pathlib import Path

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data import dataset, loader
from tunewright.data.corpus.preview import CHECK_BUDGET, CorpusOpener, check_preview, report_on
from tunewright.data.dataset import check_given_args, with_template_args
from tunewright.data.encoder import Encoder, Example
from tunewright.data.in_memory import Data, with_temporary_data
from tunewright.data.report import DataReport
from tunewright.data.rows import RowCounts, RowKind, encode_source
from tunewright.data.sources import find_rows, is_streaming
from tunewright.training.objectives import objective_of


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
    pinned, folder = loader.pin_data(spec), hub.locate(spec.model, weights=False)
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
    loader.pin_data(spec)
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
