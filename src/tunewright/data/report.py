"""The report on a data set, and the rows that it skips: why, and whether there are too many to go on."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tunewright.errors import DataError, ExcludedRow

_LOCATION = re.compile(r"^(in [^,]+, )?(row \d+: )?(message \d+: )?")
_PARTICULARS = re.compile(r"\d[\d,]*|(?<!\S)\S*(/\S+|\.(png|jpe?g|webp|gif|bmp|tiff?|pdf)\S*)|'[^']{0,200}'", re.I)
_MOST_REASONS = 3  # shown in an error


class TooLong(DataError):
    """A row has more tokens than `data.max_length`."""

    def __init__(self, reason: str, tokens: int) -> None:
        super().__init__(reason)
        self.tokens = tokens


class TooManySkipped(DataError):
    """More rows would be left out than `data.max_skipped` allows."""


@dataclass(frozen=True)
class SkippedRow:
    line: int
    reason: str
    by_design: bool = False  # such as a tie, which `data.max_skipped` does not count
    tokens: int = 0  # its length, if a higher `data.max_length` would keep it

    @classmethod
    def of(cls, line: int, reason: str, error: DataError) -> Self:
        return cls(line, reason, isinstance(error, ExcludedRow), error.tokens if isinstance(error, TooLong) else 0)

    def as_json(self) -> dict[str, object]:
        return {"line": self.line, "reason": self.reason}


@dataclass(frozen=True)
class SkipReason:
    """A group of rows that were skipped for the same reason. `line` and `reason` are those of the first."""

    rows: int
    line: int
    reason: str
    by_design: bool
    max_length: int  # the `data.max_length` that would keep them all, or 0 if length is not the reason

    def __str__(self) -> str:
        where = f"line {self.line}" if self.rows == 1 else f"{self.rows:,} rows, such as line {self.line}"
        return f"{where}: {self.reason}" + (f"; data.max_length={self.max_length} keeps them" * bool(self.max_length))


def group_by_reason(skipped: Sequence[SkippedRow]) -> list[list[SkippedRow]]:
    """Group rows by reason, the commonest first. Reasons that differ only in numbers, names and paths are equal."""
    groups = defaultdict[str, list[SkippedRow]](list)
    for row in skipped:
        groups[_PARTICULARS.sub("", _LOCATION.sub("", row.reason[:400]))].append(row)
    return sorted(groups.values(), key=len, reverse=True)


def skip_reasons(skipped: Sequence[SkippedRow]) -> tuple[SkipReason, ...]:
    return tuple(
        SkipReason(len(rows), rows[0].line, rows[0].reason, rows[0].by_design, max(row.tokens for row in rows))
        for rows in group_by_reason(skipped)
    )


def describe_skipped(path: str, skipped: Sequence[SkippedRow], most: int = 5) -> str:
    """Return an indented line for each of the commonest reasons."""
    reasons = skip_reasons(skipped)
    rest = sum(reason.rows for reason in reasons[most:])
    lines = [f"{path}, {reason}" for reason in reasons[:most]]
    lines += [f"and {rest:,} more, which `tunewright data check --json` lists"] if rest else []
    return "".join(f"\n  {line}" for line in lines)


def is_too_many(skipped: int, rows: int, limit: float) -> bool:
    """Compare the skipped fraction with the limit. One bad row is allowed in any file, unless the limit is 0."""
    return skipped > max(round(limit * rows, 6), limit > 0)


def check_skipped(path: str, kept: int, skipped: Sequence[SkippedRow], limit: float) -> None:
    """Refuse data of which more than the fraction `limit` is skipped. Rows left out by design do not count."""
    counted = [row for row in skipped if not row.by_design]
    rows = kept + len(counted)
    if is_too_many(len(counted), rows, limit):
        share = len(counted) / rows
        allowing = f", or set data.max_skipped={math.ceil(round(100 * share, 6)) / 100:g} to go on without them"
        raise TooManySkipped(
            f"{len(counted):,} of {rows:,} rows ({share:.1%}) would be left out, which is more than "
            f"data.max_skipped={limit:g} allows.{describe_skipped(path, counted, _MOST_REASONS)}\n"
            f"Correct the rows or the settings{allowing if kept else ''}."
        )


@dataclass(frozen=True)
class DataReport:
    """What a data set holds for one model. The counts are of usable rows, and `docs/reference.md` explains each."""

    path: str
    rows: int
    skipped: tuple[SkippedRow, ...]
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
    skipped_reasons: tuple[SkipReason, ...] = ()
    template_args: dict[str, Any] = field(default_factory=dict)  # those that the rows decide
    overlap: int | None = None
    validation: "DataReport | None" = None
    videos: int = 0


def require_rows(report: DataReport, max_skipped: float = 1) -> None:
    """Refuse data that has no usable row, or too many skipped ones."""
    if not report.rows:
        reasons = describe_skipped(report.path, report.skipped)
        raise DataError(f"{report.path} has no row to learn from.{reasons or ' It is empty.'}")
    check_skipped(report.path, report.rows, report.skipped, max_skipped)
