"""A whole file of rows: those that can be trained on, and an account of the rest."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunewright.data.conversation import parse_conversation
from tunewright.data.encoder import Encoder, Example
from tunewright.data.jsonl import parse_line, read_lines
from tunewright.errors import DataError, SpecError


@dataclass(frozen=True)
class Skipped:
    line: int
    reason: str


@dataclass(frozen=True)
class DataReport:
    """What a file holds for one model. The counts are of usable rows."""

    path: str
    rows: int
    skipped: tuple[Skipped, ...]
    tokens: int
    supervised_tokens: int
    longest: int
    images: int
    notes: tuple[str, ...]


def encode_rows(path: Path, encoder: Encoder) -> Iterator[tuple[int, Example | None, str | None]]:
    """For every row: its line, its tokens if it has any, and the reason if it cannot be trained on."""
    for line, text in read_lines(path):
        try:
            example = encoder.encode(parse_conversation(parse_line(text), path.absolute().parent), line)
        except DataError as error:
            yield line, None, str(error)
            continue
        too_long = f"{len(example)} tokens, over the limit of {encoder.limit}"
        yield line, example, too_long if len(example) > encoder.max_length else None


def read_examples(path: str, encoder: Encoder) -> tuple[list[Example], DataReport]:
    examples, skipped = [], []
    for line, example, reason in encode_rows(data_file(path), encoder):
        if reason:
            skipped.append(Skipped(line, reason))
        elif example:
            examples.append(example)
    notes = Counter(note for example in examples for note in example.notes)
    return examples, DataReport(
        path=path,
        rows=len(examples),
        skipped=tuple(skipped),
        tokens=sum(map(len, examples)),
        supervised_tokens=sum(int(example.supervised.sum()) for example in examples),
        longest=max(map(len, examples), default=0),
        images=sum(len(example.images) for example in examples),
        notes=tuple(f"In {count:,} of {len(examples):,} rows, {note}." for note, count in sorted(notes.items())),
    )


def data_file(path: str) -> Path:
    if not path:
        raise SpecError("No data is named. Give --data, or data.path: a chat JSONL file.")
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"{path} {'is not a file' if file.exists() else 'does not exist'}. Name a chat JSONL file.")
    return file


def describe_skipped(report: DataReport, most: int = 5) -> str:
    named = [f"\n  {report.path}, line {row.line}: {row.reason}" for row in report.skipped[:most]]
    rest = len(report.skipped) - most
    return "".join(named) + (f"\n  and {rest:,} more, which `tunewright data check` lists" if rest > 0 else "")


def require_rows(report: DataReport) -> None:
    if not report.rows:
        raise DataError(f"{report.path} has no row to learn from.{describe_skipped(report) or ' It is empty.'}")


def fingerprint(examples: Sequence[Example]) -> str:
    """Covers what the model sees, so a file may move or change its line endings."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(f"{len(example)} {example.image_digest}".encode())
        digest.update(example.ids.astype("<i4").tobytes() + example.supervised.tobytes())
    return digest.hexdigest()
