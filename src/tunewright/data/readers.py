"""Reading the rows of a file, with the reader that its suffix picks. Tables are in `tables` and `excel`."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from tunewright.data import files
from tunewright.data.files import RawRow, TypedNumber
from tunewright.data.tables import is_tab_separated, read_delimited
from tunewright.errors import DataError

JSON, CSV, TSV, EXCEL, PARQUET, TEXT = (".jsonl", ".json", ".ndjson"), ".csv", ".tsv", ".xlsx", ".parquet", ".txt"
ARROW = ".arrow"
ROWS = (*JSON, CSV, TSV, EXCEL, PARQUET, ARROW)
_START = 2**20  # a table's header, or the layout of JSON, must show within this many characters
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*)*+")  # what may lie between rows, comments and code fences included
_ARRAY = re.compile(r'\[|\{\s*"(?:data|rows|records|examples)"\s*:\s*\[(?=\s*\{)')
_OPEN_LINE = re.compile(r'\{[ \t]*(?:"\w+"\s*:\s*[\[{][ \t]*)?\n')
_BLOCK = 2**20  # characters of JSON that are read at a time
_DECODER = json.JSONDecoder(parse_float=TypedNumber)
_BATCH_BYTES, _BATCH_ROWS = 2**28, 256  # the most Parquet that is decoded at a time


def read_file(path: Path, columns: Collection[str]) -> Iterator[RawRow]:
    """Yield a file's rows. A table's header is recognized by `columns`. A file of unknown suffix must be JSON."""
    folder, suffix = path.absolute().parent, suffix_of(path.name)
    with ExitStack() as stack:
        if suffix == PARQUET:
            rows = read_parquet(path)
        elif suffix == ARROW:
            rows = _read_arrow(path)
        elif suffix == EXCEL:
            from tunewright.data.excel import read_workbook  # openpyxl is slow to import

            _check_signature(path, b"PK")
            rows = read_workbook(path, columns)
        else:
            rows = _read_text_file(stack.enter_context(files.open_text(path)), path, suffix, columns)
        yield from (replace(row, folder=folder) for row in rows)


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _read_text_file(stream: TextIO, path: Path, suffix: str, columns: Collection[str]) -> Iterator[RawRow]:
    start = stream.read(_START)
    stream.seek(0)
    if suffix in (CSV, TSV):
        return read_delimited(stream, path, start, columns, ",\t;|" if suffix == CSV else "\t,;|")
    if suffix == TEXT and is_tab_separated(start, columns):
        return read_delimited(stream, path, start, columns, "\t")
    if suffix == TEXT:
        lines = files.numbered_lines(stream, path)
        return (RawRow(number, {"text": line.removesuffix("\n")}) for number, line in lines if line.strip())
    if suffix in JSON or _after_gap(start).startswith(("{", "[")) or not start.strip():
        return read_json_lines(stream, path) if _is_json_lines(start) else _JsonDocument(stream, path).rows()
    raise DataError(
        f"{path} is not JSON, and its name does not say what it is. End its name in {', '.join(ROWS)} or {TEXT}."
    )


def _check_signature(path: Path, signature: bytes) -> None:
    """Refuse a Parquet, Arrow or Excel file that does not begin as one, and name its real format if that shows."""
    start = files.first_bytes(path)
    if not start.startswith(signature):
        files.refuse_other_format(start, path)
        raise DataError(f"{path} is not a {suffix_of(path.name)} file. Give it the suffix of the format that it is in.")


# JSON


def read_json_lines(stream: TextIO, path: Path) -> Iterator[RawRow]:
    """Yield the row on each line. A broken line becomes a row with a problem, and does not refuse the file."""
    lines = ((number, line.strip()) for number, line in files.numbered_lines(stream, path))
    return (_parse_line(number, line) for number, line in lines if line and not line.startswith(("//", "#", "```")))


def _parse_line(number: int, line: str) -> RawRow:
    try:
        return RawRow(number, _DECODER.decode(line.removesuffix(",")))
    except json.JSONDecodeError as error:
        detail = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except ValueError as error:
        detail = str(error)
    except RecursionError:
        return RawRow(number, problem="nested too deeply")
    return RawRow(number, problem=f"not valid JSON ({detail}); each line must hold one whole row")


def _is_json_lines(start: str) -> bool:
    start = _after_gap(start)
    first, _, rest = start.partition("\n")
    has_more = bool(_after_gap(rest))
    if has_more and not _parse_line(0, first.strip()).problem:
        return True
    if _ARRAY.match(start) or _OPEN_LINE.match(start):
        return False
    try:
        _, end = _DECODER.raw_decode(start)
    except (ValueError, RecursionError):
        return True
    # Objects one after another either run over several lines, or all share the only one.
    return end <= len(first) and (has_more or not _after_gap(first[end:]).startswith("{"))


def _after_gap(text: str) -> str:
    return text[_gap_end(text) :]


def _gap_end(text: str, start: int = 0) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


class _JsonDocument:
    """Streams the rows of an array, of `{"data": [...]}`, or of objects that follow one another.

    Nothing shows where the row after a broken one begins, so a syntax error refuses the whole file. `json` decodes each
    row. ijson cannot replace this class: it gives no line numbers, respells numbers (0.0000001 becomes 1E-7), rejects
    the NaN that Python writes, and silently turns half a surrogate pair into "?".
    """

    def __init__(self, stream: TextIO, path: Path) -> None:
        self._stream, self._path = stream, path
        self._text = ""  # what has been read, of which everything before `_at` has been used
        self._at, self._line = 0, 1

    def rows(self) -> Iterator[RawRow]:
        closers = ""  # the brackets that must follow the last row
        number = previous_line = 0
        while character := self._next_character():
            if not closers and (opening := _ARRAY.match(self._text, self._at)):
                closers = "]" if character == "[" else "]}"
                self._advance(opening.end())
            elif closers.startswith(character):
                closers = closers[1:]
                self._advance(self._at + 1)
            elif closers == "}":
                raise DataError(f"{self._path}, line {self._line}: more follows the rows. Keep only their array.")
            else:
                line, number = self._line, number + 1
                yield RawRow(line, self._value(), where=f"row {number}: " if line == previous_line else "")
                previous_line = line
        if closers:
            raise DataError(f"{self._path} ends before its array does, at line {self._line}. It was cut short.")

    def _next_character(self) -> str:
        while (end := _gap_end(self._text, self._at)) + 64 > len(self._text) and self._read_more():
            pass
        self._advance(end)
        return self._text[end : end + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._text)
                if unfinished and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                near = self._text[max(self._at, error.pos - 30) : error.pos + 10]
                raise DataError(f"{self._path}, line {line}: not valid JSON ({error.msg}), near {near!r}.") from None
            except (RecursionError, ValueError) as error:
                reason = "nested too deeply" if isinstance(error, RecursionError) else error
                raise DataError(f"{self._path}, line {self._line}: {reason}.") from None
            files.check_row_size(end - self._at, self._path, self._line)
            self._advance(end)
            return value

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        files.check_row_size(held - 64, self._path, self._line)
        if more := self._stream.read(max(_BLOCK, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, end), end


# Parquet and Arrow


def read_parquet(path: Path, group: int | None = None) -> Iterator[RawRow]:
    with open_parquet(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        sizes = [one.total_byte_size for one in groups]
        files.check_unzipped_size(sum(sizes), path.stat().st_size, path)
        # A group stores a repeated value once, so each of its rows may be as large as the whole group.
        batch_size = min(max(_BATCH_BYTES // max([1, *sizes]), 1), _BATCH_ROWS)
        batches = file.iter_batches(batch_size, None if group is None else [group], use_threads=False)
        rows = (row for batch in batches for row in arrow_rows(batch))
        for number, row in enumerate(rows, start=1 + sum(one.num_rows for one in groups[: group or 0])):
            files.check_row_size(_value_size(row), path, number)
            yield RawRow(number, row)


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import, and planning a job must start quickly

    _check_signature(path, b"PAR1")
    try:
        with path.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from None


def _read_arrow(path: Path) -> Iterator[RawRow]:
    """Read an Arrow stream, as `save_to_disk` writes it, or an Arrow file."""
    import pyarrow

    is_stream, number, size = not files.first_bytes(path).startswith(b"ARROW1"), 0, 0
    _check_signature(path, b"\xff\xff\xff\xff" if is_stream else b"ARROW1")
    try:
        with pyarrow.memory_map(str(path)) as mapped:
            file = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(mapped)
            for batch in file if is_stream else map(file.get_batch, range(file.num_record_batches)):
                batch.validate(full=True)  # Arrow trusts a file's offsets
                files.check_unzipped_size(size := size + batch.nbytes, mapped.size(), path)
                for start in range(0, batch.num_rows, _BATCH_ROWS):
                    for row in arrow_rows(batch.slice(start, _BATCH_ROWS)):
                        files.check_row_size(_value_size(row), path, number := number + 1)
                        yield RawRow(number, row)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as Arrow: {error}. Save or fetch it again.") from None


def arrow_rows(batch: Any) -> Iterator[dict[str, Any]]:
    types = {field.name: field.type for field in batch.schema}
    return ({name: _from_arrow(value, types[name]) for name, value in row.items()} for row in batch.to_pylist())


def _from_arrow(value: Any, kind: Any) -> Any:
    """Restore a value as it was written. Arrow pads objects with null keys, and stores mixed types as JSON text."""
    import numpy as np
    import pyarrow

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value, parse_float=TypedNumber)
    kind = getattr(kind, "storage_type", kind)
    if pyarrow.types.is_struct(kind):
        return {key: _from_arrow(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pyarrow.types.is_map(kind):
        return {key: _from_arrow(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_from_arrow(item, kind.value_type) for item in value]
    return float(str(np.float32(value))) if pyarrow.types.is_float32(kind) else value


def _value_size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_value_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1
