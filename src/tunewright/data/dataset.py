"""A whole source of rows: those that can be trained on, and an account of the rest."""

import hashlib
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from tunewright.data import cache
from tunewright.data.encoder import Encoder, Example, sides_of
from tunewright.data.files.source import Source, find_rows
from tunewright.data.rows import RowKind, encode_rows
from tunewright.data.skipped import Reason, Skipped, check_skipped, describe_skipped, group_reasons
from tunewright.data.store import Examples, Store
from tunewright.errors import DataError

_PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}
_PROGRESS_SECONDS = 30
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class DataReport:
    """What a source holds for one model. The counts are of usable rows; `docs/data.md` explains each."""

    path: str
    rows: int
    skipped: tuple[Skipped, ...]
    tokens: int
    supervised_tokens: int
    longest: int
    images: int
    notes: tuple[str, ...]
    lengths: dict[str, int]
    columns: dict[str, int]
    preference_pairs: int
    duplicates: int
    answers: dict[str, int]  # how many rows have an answer of each style
    skipped_reasons: tuple[Reason, ...] = ()
    template_args: dict[str, Any] = field(default_factory=dict)  # those that the rows decide
    overlap: int | None = None
    validation: "DataReport | None" = None


def read_examples(
    path: str, encoder: Encoder, split: str = "train", kind: RowKind | None = None
) -> tuple[Examples, DataReport]:
    """From the cache, unless the rows, their images or anything that encodes them has changed."""
    source, kind = find_rows(path, encoder.data.format, split), kind or RowKind()
    entry = cache.entry_for(
        [*source.files.values(), *encoder.files], list(source.files), encoder.settings, asdict(kind)
    )
    if not (store := Store.open(entry)):
        try:
            with cache.drafting(entry) as draft:
                _fill(store := Store.create(draft), source, encoder, kind)
        except (sqlite3.Error, OSError) as error:
            remedy = "Make room there, or name another folder in TUNEWRIGHT_CACHE"
            raise DataError(f"Cannot keep the encoded rows in {entry.parent}: {error}. {remedy}.") from None
    summary = store.summary
    examples, notes = Examples(store, range(summary.pop("examples"))), summary["notes"]
    if source.left_out or len(source.files) > 1:
        others = f", and not {_some(source.left_out, 10)}" if source.left_out else ""
        notes.append(f"Read {_some(list(source.files), 10)} from {path}{others}.")
    skipped = tuple(Skipped(**row) for row in summary["skipped"])
    return examples, replace(
        DataReport(**summary), path=path, skipped=skipped, skipped_reasons=group_reasons(skipped), notes=tuple(notes)
    )


def _fill(store: Store, source: Source, encoder: Encoder, kind: RowKind) -> None:
    counts, notes, columns, answers = (Counter[str]() for _ in range(4))
    skipped, lengths, origins, repeats, told = [], list[int](), dict[bytes, str](), [], time.monotonic()
    for number, row in enumerate(encode_rows(source, encoder, kind), start=1):
        store.watch(row.images)
        if time.monotonic() > told + _PROGRESS_SECONDS:
            _log.info(f"Encoded {number:,} rows of {source.name}.")
            told = time.monotonic()
        if row.skipped:
            skipped.append(row.skipped)
            continue
        for piece in row.pieces:  # a long text's pieces are one document, so they are held out together
            store.add(piece, row.prompt, row.document or (f"row {number}" if len(row.pieces) > 1 else None))
        sides = list(sides_of(row.pieces))
        lengths += map(len, sides)
        supervised = sum(int(piece.loss_mask.sum()) for piece in sides)
        counts.update(rows=1, examples=len(row.pieces), pairs=bool(row.pieces[0].rejected), supervised=supervised)
        counts.update(images=len(row.pieces[0].images))
        notes.update(row.notes)
        answers.update(row.styles)
        columns[row.columns] += 1
        if (key := _digest(row.pieces).digest()[:12]) in origins:
            repeats.append(f"{row.pieces[0].origin} repeats {origins[key]}")
        origins.setdefault(key, row.pieces[0].origin)

    sentences = [f"In {count:,} of {counts['rows']:,} rows, {note}." for note, count in sorted(notes.most_common(20))]
    if repeats:
        sentences.append(f"Duplicates are kept, {len(repeats):,} in all: {_some(repeats)}.")
    spread = spread_of(lengths)
    report = DataReport(
        path=source.name,
        rows=counts["rows"],
        skipped=tuple(skipped),
        tokens=sum(lengths),
        supervised_tokens=counts["supervised"],
        longest=spread["longest"],
        images=counts["images"],
        notes=tuple(sentences),
        lengths=spread,
        columns=dict(columns.most_common(8)),
        preference_pairs=counts["pairs"],
        duplicates=len(repeats),
        answers=dict(sorted(answers.items())),
    )
    store.finish(asdict(report) | {"examples": counts["examples"]})


def spread_of(lengths: Sequence[int]) -> dict[str, int]:
    return {name: int(np.percentile(lengths or [0], at, method="nearest")) for name, at in _PERCENTILES.items()}


def require_rows(report: DataReport, max_skipped: float = 1) -> None:
    if not report.rows:
        reasons = describe_skipped(report.path, report.skipped)
        raise DataError(f"{report.path} has no row to learn from.{reasons or ' It is empty.'}")
    check_skipped(report.path, report.rows, report.skipped, max_skipped)


def fingerprint(examples: Sequence[Example]) -> str:
    """Covers what the model sees, so a file may move or change its line endings."""
    return _digest(examples).hexdigest()


def _digest(examples: Sequence[Example]) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for example in sides_of(examples):
        digest.update(f"{len(example)} {example.image_digest}".encode())
        digest.update(example.ids.astype("<i4").tobytes() + example.loss_mask.tobytes())
    return digest


def _some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
