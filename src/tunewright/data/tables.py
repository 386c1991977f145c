"""CSV and TSV files, and the finding of a table's header, which Excel workbooks share.

Every cell stays text: no number or date is converted.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from tunewright.data.files import MAX_ROW, Cell, RawRow, check_row_size, column_name, numbered_lines
from tunewright.errors import DataError

OPENING_ROWS = 50  # the header must be among this many rows that are not blank
_LONGEST_NAME = 200  # characters
_MOST_TITLES = 5  # lines with no tab above the header of a .txt file; any more are prose
_FENCE = re.compile(r"```\w*+\s*+")
_MARKDOWN_RULE = re.compile(r"[-:| ]++\n?")
_THOUSANDS = re.compile(r"\d,\d{3}\b")


class UnknownColumns(DataError):
    """A table has no header with a known name. `names` are those of its likely header."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True)
class TableRow:
    """One row of a table, which may span several lines of a text file."""

    line: int
    last_line: int
    cells: Sequence[str]
    delimiter: str = ""  # none in a spreadsheet
    splits: Mapping[str, Sequence[str]] = field(default_factory=dict)  # its cells if another delimiter is meant
    problem: str | None = None  # why it has no cells
    unreadable: Mapping[int, str] = field(default_factory=dict)  # by column, why a cell is not what the user sees

    @property
    def names(self) -> list[str]:
        """The cells that are not blank."""
        return [name for cell in self.cells if (name := cell.strip())]

    def split_by(self, delimiter: str) -> Sequence[str]:
        return self.cells if delimiter == self.delimiter else self.splits.get(delimiter, ())


# Delimited text


def read_delimited(stream: TextIO, path: Path, start: str, known: Collection[str], delimiters: str) -> Iterator[RawRow]:
    """Yield the rows of a delimited file that begins with the text `start`.

    The header shows which of the `delimiters` is in use. A header of one column implies the first of them.
    """
    lines = _split_lines(start)
    if not (opening := _opening_rows(lines, known, delimiters)):
        if any(line.strip(f"{delimiters} \n") for _, line in numbered_lines(stream, path)):
            raise DataError(f"{path} has no header that can be read. Check the quotes in its first lines.")
        return
    if not (header := find_header(opening, known)):
        texts = (line for _, line in numbered_lines(stream, path))
        rows = csv.reader(texts, **_dialect(likely_header(opening).delimiter))
        count = 0
        with suppress(csv.Error):  # a cell past the limit
            for cells in rows:
                count += bool(width(cells))
        raise no_header_error(path, opening, known, max(count, len(opening)))
    yield from rows_under(_delimited_rows(stream, path, header, lines[header.line - 1]), header, known, path)


def is_tab_separated(start: str, known: Collection[str]) -> bool:
    """Return whether a `.txt` file is a table, as Excel saves one, rather than prose that may quote a table."""
    opening = _opening_rows(_split_lines(start), known, "\t")
    if not (header := find_header(opening, known)):
        widths = {len(row.cells) for row in opening}
        return len(opening) > 1 and len(opening[0].names) > 1 and widths == {len(opening[0].names)}
    below = [row for row in opening if row.line > header.line]
    if header is opening[0] and len(known_in(header.cells, known)) > 1:
        return True
    if sum(len(row.cells) == 1 for row in opening if row.line < header.line) > _MOST_TITLES:
        return False
    rows = below[:-1] if len(below) > 2 else below  # the last line may be a footer
    return len(header.names) > 1 and bool(rows) and all(len(row.cells) > 1 for row in rows)


def _dialect(delimiter: str) -> dict[str, Any]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    return {"delimiter": delimiter, "skipinitialspace": True}


def _split_lines(text: str) -> list[str]:
    return [line.lstrip("\ufeff") for line in io.StringIO(text)]


def _opening_rows(lines: Sequence[str], known: Collection[str], delimiters: str) -> list[TableRow]:
    """Parse the first rows that are not blank, while the delimiter is still unknown.

    Each row is parsed with every delimiter and spans as many lines as any of them gives it, so that a line inside a
    quoted cell is never taken for a row.
    """
    rows: list[TableRow] = []
    at = broken = 0
    while at < len(lines) and len(rows) + broken < OPENING_ROWS:
        if not lines[at].strip(f"{delimiters} \n"):
            at += 1
            continue
        splits, spans = dict[str, list[str]](), dict[str, int]()
        for delimiter in delimiters:
            reader = csv.reader((lines[n] for n in range(at, len(lines))), strict=True, **_dialect(delimiter))
            with suppress(csv.Error):
                splits[delimiter], spans[delimiter] = next(reader), reader.line_num
        if not splits:
            at, broken = at + 1, broken + 1
            continue
        best = max(splits, key=lambda one: (spans[one], len(known_in(splits[one], known)), len(splits[one])))
        if width(splits[best]):
            rows.append(TableRow(at + 1, at + spans[best], splits[best], best, splits))
        at += spans[best]
    return rows


def _delimited_rows(stream: TextIO, path: Path, header: TableRow, header_text: str) -> Iterator[TableRow]:
    """Yield the rows below the header, leaving out blank rows and Markdown's rules and fences."""
    taken: list[str] = []  # the lines of the row that is being read
    line, size = header.last_line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, text in islice(numbered_lines(stream, path), header.last_line, None):
            check_row_size(size := size + len(text), path, line)
            taken.append(text)
            yield text

    reader = csv.reader(lines(), strict=True, **_dialect(header.delimiter))
    while True:
        line, size = line + len(taken), 0
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"a quote is out of place ({error})"
            remedy = 'put quotes around a cell that holds one, and write that one as ""'
            if len(taken) > 1:  # the lines after these may be the rest of a cell, and would pass for rows
                raise DataError(f"{path}, lines {line} to {line + len(taken) - 1}: {cause}; {remedy}.") from None
            yield TableRow(line, line, (), problem=f"{cause}; {remedy}")
            continue
        last = line + len(taken) - 1
        is_rule = header.delimiter == "|" and line == header.last_line + 1 and _MARKDOWN_RULE.fullmatch(taken[0])
        if last > line and _may_be_several_rows(cells, taken, header, header_text):
            problem = (
                f"quotes join lines {line} to {last} into one row, though each looks like a row of its own; write a "
                'quote in a cell as "" with quotes around the cell, or if they are one row, save the table as .xlsx '
                "or with every cell quoted"
            )
            yield from (TableRow(n, n, (), problem=problem) for n, text in enumerate(taken, line) if text.strip())
        elif width(cells) and not is_rule and not _FENCE.fullmatch(taken[0]):
            yield TableRow(line, last, cells, header.delimiter)


def _may_be_several_rows(cells: Sequence[str], lines: Sequence[str], header: TableRow, header_text: str) -> bool:
    """Return whether a row of several lines may come from two stray quotes, as in `"To be` and later `5"`.

    The result is valid CSV, so the only sign of the mistake is that each line looks like a whole row.
    """
    delimiter, columns = header.delimiter, len(header.cells)
    index, cell = next((index, cell) for index, cell in enumerate(cells) if "\n" in cell)
    if delimiter not in cell or (header_text.startswith('"') and f'"{delimiter}"' in "".join(lines)):
        return False  # in the second case, the file quotes every cell
    first = [*cells[:index], *cell.partition("\n")[0].split(delimiter)]
    rest = [line.rstrip("\n") for line in lines[1:] if line.strip()]
    rows = [first, *(next(csv.reader([line], **_dialect(delimiter))) for line in rest)]
    if delimiter == "\t":  # ordinary text has tabs only as indentation
        return all(1 < len(row) <= columns and row[0].strip() for row in rows)
    # Commas and the like are common in letters and in code, so any sign of those means that the cell is whole.
    is_padded = f"{delimiter} " in header_text or f'{delimiter} "' in lines[0]

    def is_text(line: str) -> bool:
        is_prose = (f"{delimiter} " in line and not is_padded) or (delimiter == "," and _THOUSANDS.search(line))
        start = line.partition(delimiter)[0]
        return bool(is_prose) or line[0].isspace() or sum(map(start.count, "([{")) > sum(map(start.count, ")]}"))

    whole = all(len(row) == columns and row[0].strip() and row[-1].strip(' "') for row in rows)
    return whole and '"' not in cell and not any(map(is_text, [cell.partition("\n")[0] or " ", *rest]))


# Headers


def find_header(opening: Sequence[TableRow], known: Collection[str]) -> TableRow | None:
    """Return the first of the `opening` rows that names a known column, unless it may be data or a title."""
    header = _first_to_name_a_column(opening, known)
    if not header or _may_be_data(header, opening, known):
        return None
    below = [width(row.split_by(header.delimiter)) for row in opening if row.line > header.line]
    is_title = width(header.cells) == 1 and len(below) > 1 and min(below) > 1  # of a table with unknown names
    return None if is_title else header


def rows_under(rows: Iterable[TableRow], header: TableRow, known: Collection[str], path: Path) -> Iterator[RawRow]:
    """Pair the cells of each row below the header with the header's names. `rows` has no blank rows."""
    names = [name.strip() for name in header.cells[: width(header.cells)]]
    columns = [column_name(name) for name in names]
    if twice := [name for name, count in Counter(filter(None, columns)).items() if count > 1]:
        raise DataError(f"{path}, line {header.line}: two columns are named {twice[0]!r}. Rename one.")
    for row in rows:
        if row.problem:
            yield RawRow(row.line, problem=row.problem)
        elif _repeats(row, columns):
            continue
        elif _is_another_header(row, columns, known):
            raise DataError(
                f"{path}, line {row.line}: a second header ({', '.join(name[:40] for name in row.names[:12])}) "
                f"differs from the one on line {header.line}. Put each table in a file of its own, or delete "
                "the line that is not a header."
            )
        elif reasons := [why for index, why in row.unreadable.items() if known_in(names[index : index + 1], known)]:
            yield RawRow(row.line, problem=reasons[0])
        else:
            yield _raw_row(row, names)


def no_header_error(path: Path, opening: Sequence[TableRow], known: Collection[str], rows: int) -> DataError:
    """Explain why no header was found. `rows` counts the whole table, including its titles and header."""
    first = likely_header(opening)
    names = ", ".join(repr(name[:40]) for name in first.names[:12])
    count = rows - opening.index(first) - 1
    cause = f"{path}, line {first.line}: none of the columns {names} is known, so its {count:,} row(s) cannot be read."
    if "prompt" in known:
        remedy = (
            "Map them with data.columns.prompt=NAME data.columns.completion=NAME, or plain text with "
            "data.columns.text=NAME. If that line is data, add a header above it, such as prompt,completion."
        )
    else:
        remedy = f"The names that are read are {', '.join(sorted(known))}."
    if (naming := _first_to_name_a_column(opening, known)) and naming.line > first.line:
        remedy += f" If the header is line {naming.line}, delete the lines above it."
    elif naming and naming.line < first.line:
        remedy += f" If the header is line {naming.line}, name every column there, or quote the cells under it."
    elif first.names[0].startswith(('{"', "[")):
        remedy += " If the file is JSON, end its name in .jsonl or .json."
    return UnknownColumns(f"{cause} {remedy}", first.names)


def likely_header(opening: Sequence[TableRow]) -> TableRow:
    """Guess the header for an error message: the first row that is as wide as most, and so is not a title."""
    usual = Counter(width(row.split_by(opening[-1].delimiter)) for row in reversed(opening)).most_common(1)[0][0]
    return next((row for row in opening if width(row.cells) >= usual), opening[0])


def known_in(cells: Iterable[str], known: Collection[str]) -> set[str]:
    return {name for cell in cells if len(cell) <= _LONGEST_NAME and (name := column_name(cell)) in known}


def width(cells: Sequence[str]) -> int:
    """Count the cells, ignoring the blank ones with which spreadsheets pad a row."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _first_to_name_a_column(opening: Sequence[TableRow], known: Collection[str]) -> TableRow | None:
    """Find the first row with a known name. A lone word such as "Summary" above a wider table is only a title."""
    naming = [row for row in opening if known_in(row.cells, known)]
    if naming and len(naming[0].names) == 1:
        wider = next((row for row in naming if len(row.names) > 1 and _could_be_names(row.names)), None)
        below = [len(row.split_by(wider.delimiter)) > 1 for row in opening if wider and row.line > wider.line]
        if 2 * sum(below) > len(below):
            return wider
    return next(iter(naming), None)


def _may_be_data(row: TableRow, opening: Sequence[TableRow], known: Collection[str]) -> bool:
    """Return whether a row that names a known column may be data, because a row above it could be its header.

    Titles such as `Exported by:,Ann` are as wide as a header, so they are passed over on two of three signs: a blank
    line sets the row apart, it names several known columns, and no row above it looks like a header.
    """
    index = opening.index(row)
    above, below = opening[:index], opening[index + 1 :]
    if not above:
        return False
    is_apart = above[-1].last_line + 1 < row.line and (not below or below[0].line == row.last_line + 1)
    if len(row.cells) == 1 and not is_apart:
        return True
    rivals = [
        other
        for other in above
        if len(other.names) > 1 and len(cells := row.split_by(other.delimiter)) > 1
        if width(cells) <= width(other.cells)
    ]
    names_several = all(len(known_in(row.split_by(other.delimiter), known)) > 1 for other in rivals)
    return sum([is_apart, names_several, not any(_could_be_names(other.names) for other in rivals)]) < 2


def _could_be_names(cells: Iterable[str]) -> bool:
    """Return false if any cell is a number, a date, or a label such as `Rows:`."""
    return all(any(map(str.isalpha, cell)) and not cell.endswith(":") for cell in cells)


def _repeats(row: TableRow, columns: Sequence[str]) -> bool:
    """Return whether a row repeats the header, as happens when two exports are joined."""
    pairs = zip(row.cells, columns, strict=False)
    return width(row.cells) == len(columns) and all(
        len(cell) <= _LONGEST_NAME and column_name(cell) == name for cell, name in pairs
    )


def _is_another_header(row: TableRow, columns: Sequence[str], known: Collection[str]) -> bool:
    """Return whether a row is a second header. That takes several known names, with no data beside them."""
    cells = row.cells
    if len(cells) == 1 < len(columns) and len(cells[0]) <= _LONGEST_NAME:  # it may have another delimiter
        cells = re.split("[,;\t|]", cells[0])
    found, names = known_in(cells, known), [name for cell in cells if (name := cell.strip())]
    if not found or len(names) < 2 or not _could_be_names(names):
        return False
    if {*map(column_name, names)} >= {*filter(None, columns)} and len(columns) > 1:
        return True
    under_known = [cell for cell, column in zip(cells, columns, strict=False) if column in known]
    fits = width(cells) <= len(columns) <= len(cells)
    return len(found) > 1 and (not fits or all(known_in([cell], known) for cell in under_known))


def _raw_row(row: TableRow, names: Sequence[str]) -> RawRow:
    if row.delimiter and not width(row.cells) <= len(names) <= len(row.cells):
        remedy = f"quote a cell that holds {row.delimiter!r} or a new line"
        return RawRow(row.line, problem=f"{len(row.cells)} cells under {len(names)} columns; {remedy}")
    if width(row.cells) > len(names):
        return RawRow(row.line, problem="it has a cell beyond the last column that has a name; name that column")
    # Spaces around a one-line cell are padding. In a longer one they may be indentation.
    cells = [cell if "\n" in cell else cell.strip(" ") for cell in row.cells]
    cells += [""] * (len(names) - len(cells))
    return RawRow(row.line, {name: Cell(cell) for name, cell in zip(names, cells, strict=False) if name})
