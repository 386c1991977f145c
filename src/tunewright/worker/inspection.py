"""Looking at data as a model will see it, without loading any weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from tunewright.data.dataset import DataReport, data_file, encode_rows, read_examples
from tunewright.data.encoder import Encoder
from tunewright.spec import hub
from tunewright.spec.job import Spec


@dataclass(frozen=True)
class ShownRow:
    line: int
    input_ids: list[int]  # with image tokens expanded; empty if the row cannot be encoded
    supervised: list[bool]  # true where the token is a target
    pieces: list[tuple[str, bool]]  # the same as text, cut wherever `supervised` changes
    skipped: str | None  # why training would skip it


def check_data(spec: Spec) -> DataReport:
    """Count what `spec.data.path` holds for `spec.model`, and name every row that training would skip."""
    return read_examples(spec.data.path, _encoder(spec))[1]


def show_data(spec: Spec) -> Iterator[ShownRow]:
    """Every row's tokens and loss mask, in file order."""
    encoder = _encoder(spec)
    for line, example, reason in encode_rows(data_file(spec.data.path), encoder):
        ids, supervised = (example.ids.tolist(), example.supervised.tolist()) if example else ([], [])
        runs = groupby(zip(ids, supervised, strict=True), key=lambda pair: pair[1])
        pieces = [(encoder.decode([token for token, _ in run]), target) for target, run in runs]
        yield ShownRow(line, ids, supervised, pieces, reason)


def _encoder(spec: Spec) -> Encoder:
    data_file(spec.data.path)  # a mistyped name should not wait for a download
    return Encoder(hub.locate(spec.model, weights=False), spec.data)
