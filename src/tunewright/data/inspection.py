"""Looking at data as a model will see it, without loading any weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data import reading, streaming
from tunewright.data.corpus.locating import streams
from tunewright.data.dataset import DataReport
from tunewright.data.encoder import Encoder, Example
from tunewright.data.files.source import find_rows
from tunewright.data.rows import RowKind, encode_rows
from tunewright.data.template_arguments import check_given_args
from tunewright.training.objectives import objective_of


@dataclass(frozen=True)
class ShownRow:
    line: int
    input_ids: list[int]  # with image tokens expanded; empty if the row cannot be encoded
    supervised: list[bool]  # true where the token is a target
    pieces: list[tuple[str, bool]]  # the same as text, cut wherever `supervised` changes
    skipped: str | None  # why training would skip it
    rejected: "ShownRow | None" = None  # if this is the chosen side of a preference pair
    file: str = ""  # which `line` is in, if the data has several
    earlier: "tuple[ShownRow, ...]" = ()  # the examples of turns that the template rewrites once they are history


def check_data(spec: Spec) -> DataReport:
    """Count what `spec.data.path` holds for `spec.model`, and name every row that training would skip."""
    if streams(spec):
        return streaming.check_data(reading.pinned(spec), hub.locate(spec.model, weights=False))
    report = reading.read_split(spec, encoder := _encoder(spec)).report
    check_given_args(report, encoder)
    causes = (reading.unsuited(spec, part) for part in (report, report.validation) if part)
    return replace(report, notes=(*report.notes, *filter(None, causes)))


def show_data(spec: Spec) -> Iterator[ShownRow]:
    """Every row's tokens and loss mask, in file order. Of data that streams, the documents as training meets them."""
    encoder = _encoder(spec)
    if streams(spec):
        documents = streaming.documents(spec, hub.locate(spec.model, weights=False))
        yield from (_shown(encoder, document.line, document.file, document, None) for document in documents)
    else:
        rows = encode_rows(
            find_rows(spec.data.path, spec.data.format), encoder, RowKind(objective_of(spec).takes_pairs)
        )
        yield from (
            _shown(encoder, row.line, row.file, row.example, row.skipped.reason if row.skipped else None)
            for row in rows
        )


def _shown(encoder: Encoder, line: int, file: str, example: Example | None, problem: str | None) -> ShownRow:
    ids, loss_mask = (example.ids.tolist(), example.loss_mask.tolist()) if example else ([], [])
    runs = groupby(zip(ids, loss_mask, strict=True), key=lambda pair: pair[1])
    pieces = [(encoder.decode([token for token, _ in run]), target) for target, run in runs]
    rejected = _shown(encoder, line, file, example.rejected, problem) if example and example.rejected else None
    earlier = tuple(_shown(encoder, line, file, turn, problem) for turn in example.earlier) if example else ()
    return ShownRow(line, ids, loss_mask, pieces, problem, rejected, file, earlier)


def _encoder(spec: Spec) -> Encoder:
    reading.pinned(spec)
    return Encoder(hub.locate(spec.model, weights=False), spec.data)
