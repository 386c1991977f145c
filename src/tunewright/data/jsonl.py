"""The lines of a JSONL file, as editors and Windows tools save it."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunewright.errors import DataError

MAX_LINE = 64 * 2**20  # characters

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY = {b"PAR1": "Parquet", b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"%PDF": "PDF"}


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Only CR and LF end a line, never U+2028 and its kin."""
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        for kind in (kind for mark, kind in _BINARY.items() if start.startswith(mark)):
            raise DataError(f"{path} is a {kind} file. Convert it to JSONL, with one conversation a line.")
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), start=1):
                if len(line) > MAX_LINE:
                    raise DataError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters.")
                if line := line.lstrip("\ufeff").strip():  # files joined with `cat` have a mark on each part
                    yield number, line
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise DataError(f"{path} is damaged: {error}. Save it as UTF-8.") from None


def parse_line(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line.removesuffix(","))
    except UnicodeError:
        raise DataError("not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        detail = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise DataError(f"not valid JSON ({detail}); each line must hold one whole row") from None
    except RecursionError:
        raise DataError("nested too deeply") from None
