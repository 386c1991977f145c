"""Reading an Excel workbook, with each cell as Excel displays it. A row's number stands for its line.

openpyxl gives only a cell's value and format code, so the common codes are applied here as in English-language Excel:
0.125 under `0.0%` is 12.5%. A row with any other code is skipped, never guessed at.
"""

import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openpyxl
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils import range_boundaries

from tunewright.data import tables
from tunewright.data.files import RawRow, check_row_size, check_unzipped_size
from tunewright.data.tables import TableRow
from tunewright.errors import DataError

MAX_ROWS, MAX_CELLS = 2**20, 50_000_000  # the first is Excel's own limit; blank cells between others count
# openpyxl has no error of its own for a damaged file.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, SyntaxError, RuntimeError),
    *(LookupError, ValueError, TypeError, AttributeError, ArithmeticError),
)
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
# Excel shows formats 14 and 22 as each computer's region writes dates. openpyxl's copy of 44 lacks its semicolons.
_FORMATS = {14: "yyyy-mm-dd", 22: "yyyy-mm-dd hh:mm", 44: r'"$"#,##0.00;"$"\(#,##0.00\);"$"-'}
_log = logging.getLogger("tunewright")
_LONGEST_CODE = 255  # characters, as in Excel
_TOKEN = re.compile(
    r'(?is)"[^"]*+"|\[[^\[\]]*+\]|[\\_*].|general|am/pm|[#0?][#0?,]*+(?:\.[#0?]*+,*+)?(?:e\+0++)?|y++|m++|d++|h++|s++|.'
)
_DIGITS = re.compile(r"(?i)(?P<whole>[#0?,]++)(?:\.(?P<fraction>[#0?]*+),*+)?(?:e\+(?P<exponent>0++))?")
_COLOUR = re.compile(r"(?i)\[(?:black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]")
_ENGLISH = re.compile(r"(?i)\[\$-(?:[0-9a-f]{1,2}09|en-\w+)\]")
_REGIONAL = {
    "[$-f800]": "yyyy-mm-dd",
    "[$-x-sysdate]": "yyyy-mm-dd",
    "[$-f400]": "hh:mm:ss",
    "[$-x-systime]": "hh:mm:ss",
}
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")  # about what saving would lose


def read_workbook(path: Path, known: Collection[str]) -> Iterator[RawRow]:
    """Yield the rows of a workbook's one sheet of data. Its header is recognized by the `known` names."""
    rows = _workbook_rows(path, known)
    if not (opening := list(islice(rows, tables.OPENING_ROWS))):
        return
    if not (header := tables.find_header(opening, known)):
        raise tables.no_header_error(path, opening, known, len(opening) + sum(1 for _ in rows))
    yield from tables.rows_under(chain(opening[opening.index(header) + 1 :], rows), header, known, path)


def _workbook_rows(path: Path, known: Collection[str]) -> Iterator[TableRow]:
    """Yield the rows that are not blank. openpyxl gives either formulas or their results, so it opens both."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_unzipped_size(sum(part.file_size for part in archive.infolist()), path.stat().st_size, path)
            parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
            is_uncalculated = any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts)
        load = partial(openpyxl.load_workbook, path, read_only=True, keep_links=False)
        with closing(load(data_only=True)) as results, closing(load(data_only=False)) as formulas:
            if name := _sheet_of_rows(formulas, known, path):
                yield from _sheet_rows(results[name], formulas[name], is_uncalculated, path)
    except _DAMAGE as error:
        raise DataError(f"{path} cannot be read as an Excel workbook ({error}). Open it and save it again.") from None


def _sheet_of_rows(book: Any, known: Collection[str], path: Path) -> str | None:
    """Return the name of the sheet to read. Sheets of notes are left out, but a second table refuses the file."""
    openings = {sheet.title: found for sheet in book.worksheets if (found := _opening_cells(sheet, path))}
    chosen = [name for name, opening in openings.items() if not _is_notes(opening, known)] or list(openings)
    if len(chosen) > 1:
        names = ", ".join(repr(name) + " (hidden)" * (book[name].sheet_state != "visible") for name in chosen[:12])
        raise DataError(
            f"{path} has {len(chosen)} sheets that may hold rows: {names}. Save each sheet of rows as a file of its "
            "own, and name that file or their folder."
        )
    if notes := [repr(name) for name in openings if name not in chosen]:
        _log.warning(f"Of {path}, only the sheet {chosen[0]!r} is read. Left out as notes: {', '.join(notes[:12])}.")
    return next(iter(chosen), None)


def _opening_cells(sheet: Any, path: Path) -> list[list[str]]:
    """Return the text of a sheet's first rows, without blank rows or blank cells."""
    rows = ([str(cell.value) for cell in cells if cell.value is not None] for cells in _cells(sheet, path))
    return list(islice(filter(None, rows), tables.OPENING_ROWS))


def _is_notes(opening: list[list[str]], known: Collection[str]) -> bool:
    """Return whether a sheet is only a few lone cells, none of which names a column."""
    return len(opening) < tables.OPENING_ROWS and all(
        len(cells) == 1 and not tables.known_in(cells, known) for cells in opening
    )


def _cells(sheet: Any, path: Path) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state too small a size, and the rows beyond it would be lost
    total = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if number > MAX_ROWS or (total := total + len(cells)) > MAX_CELLS:
            raise DataError(
                f"{path} is larger than the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Save it as CSV UTF-8."
            )
        yield cells


def _sheet_rows(results: Any, formulas: Any, is_uncalculated: bool, path: Path) -> Iterator[TableRow]:
    merged = _merged_down(results)
    above: dict[int, tuple[int, str, str | None]] = {}  # by column: a merged cell's last row, text and problem
    for number, pair in enumerate(zip(_cells(results, path), _cells(formulas, path), strict=True), start=1):
        found = {
            index: _cell_text(cell, source.data_type == "f", is_uncalculated)
            for index, (cell, source) in enumerate(zip(*pair, strict=True))
            if source.value is not None
        }
        if any(text.strip() for text, _ in found.values()):
            above = {index: entry for index, entry in above.items() if entry[0] >= number}
            found |= {index: (text, reason) for index, (_, text, reason) in above.items()}
            above |= {index: (last, *found[index]) for index, last in merged.get(number, ()) if index in found}
            cells = [found.get(index, ("", None))[0] for index in range(max(found) + 1)]
            check_row_size(sum(map(len, cells)), path, number)
            yield TableRow(number, number, cells, unreadable={index: why for index, (_, why) in found.items() if why})


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Find the cells that are merged across rows, which openpyxl leaves out when it streams a sheet.

    The result maps a first row to the column and last row of each merged cell that starts there.
    """
    merged: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.attrib["ref"])
                if column and first and last and last > first:
                    merged.setdefault(first, []).append((column - 1, last))
            element.clear()
    return merged


def _cell_text(cell: Any, is_formula: bool, is_uncalculated: bool) -> tuple[str, str | None]:
    """Return the text that a cell displays, and the reason if that text cannot be trusted."""
    value = cell.value
    # Programs that write formulas store no result, or store 0 and ask Excel to calculate it.
    if is_formula and ((value is None and cell.data_type != "str") or (value == 0 and is_uncalculated)):
        return "=", f"cell {cell.coordinate} has a formula with no stored result; open the file in Excel and save it"
    if cell.data_type == "e":
        return str(value), f"cell {cell.coordinate} shows the error {value}; correct it"
    if value is None or isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value or "")
        return text.replace("\r\n", "\n"), None
    if isinstance(value, bool):
        return str(value).upper(), None
    number = cell.style_array.numFmtId
    is_regional = number < BUILTIN_FORMATS_MAX_SIZE and number not in BUILTIN_FORMATS
    if not is_regional:
        with suppress(_UnsupportedError):
            sections = _sections(_FORMATS.get(number, cell.number_format))
            is_number = isinstance(value, int | float)
            shown = _format_number(value, sections) if is_number else _format_datetime(value, sections[0])
            return shown.strip(), None  # the spaces only align a column
    kind = "a regional format" if is_regional else f"the format {cell.number_format[:40]!r}"
    return str(value), f"cell {cell.coordinate} has {kind}, which is not supported; save the sheet as CSV UTF-8"


# Number and date formats


class _UnsupportedError(Exception):
    """The format has a code that is not applied here."""


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """Split a format code into tokens: for positive numbers and, if it has them, for negative numbers and zero."""
    if len(code) > _LONGEST_CODE:
        raise _UnsupportedError
    code = next((iso for prefix, iso in _REGIONAL.items() if code.lower().startswith(prefix)), code or "General")
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        elif token.startswith("[") and token[1:2] in "<>=":  # a condition chooses among the sections
            raise _UnsupportedError
        else:
            sections[-1].append(token)
    return [section for section in sections[:3] if "@" not in section] or [["General"]]


def _literal(token: str) -> str:
    """Return the text of a token that does not depend on the value."""
    if len(token) > 1 and token[0] in '"\\':
        return token[1:-1] if token[0] == '"' else token[1]
    if token[0] in "_*" or _COLOUR.fullmatch(token):
        return ""
    if token.startswith("[$"):  # a currency's sign, and then a locale
        return token[2:-1].partition("-")[0]
    if len(token) == 1 and (not token.isascii() or token in " $-+/():!^&'~{}<>=%"):
        return token
    raise _UnsupportedError


def _format_number(value: float, sections: list[list[str]]) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    if not number.is_finite() or abs(number.adjusted()) > 308:
        raise _UnsupportedError
    index = 0
    if number < 0 and len(sections) > 1:
        index = 1
    elif number == 0 and len(sections) > 2:
        index = 2
    tokens = sections[index]
    size = _ROUNDING.scaleb(number.copy_abs(), 2 * tokens.count("%"))
    figures = {
        token: _format_digits(size, token) for token in tokens if token[0] in "#0?" or token.lower() == "general"
    }
    if sum(token in figures for token in tokens) > 1:  # a fraction, or digits in groups such as 000-0000
        raise _UnsupportedError
    is_negative = number < 0 and index == 0 and any(figure.strip("0.,") for figure in figures.values())
    return "-" * is_negative + "".join(figures[token] if token in figures else _literal(token) for token in tokens)


def _format_digits(size: Decimal, token: str) -> str:
    if not (code := _DIGITS.fullmatch(token)):
        return f"{_ROUNDING.normalize(size):f}"
    whole, fraction, exponent = code["whole"].rstrip(","), code["fraction"] or "", ""
    size = _ROUNDING.scaleb(size, -3 * (len(token) - len(token.rstrip(","))))  # a last comma means "in thousands"
    if code["exponent"]:
        if whole != "0":
            raise _UnsupportedError
        power = Context(prec=len(fraction) + 1, rounding=ROUND_HALF_UP).plus(size).adjusted() if size else 0
        size, exponent = _ROUNDING.scaleb(size, -power), f"E{power:+0{len(code['exponent']) + 1}d}"
    before, _, after = f"{_ROUNDING.quantize(size, Decimal(1).scaleb(-len(fraction))):f}".partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    if "," in whole:
        before = ",".join(before[max(end - 3, 0) : end] for end in reversed(range(len(before), 0, -3)))
    return before + "." * ("." in token) + after.rstrip("0").ljust(fraction.rfind("0") + 1, "0") + exponent


def _format_datetime(value: date | time | timedelta, tokens: list[str]) -> str:
    codes = [token.lower() for token in tokens]
    fields = _datetime_fields(value, twelve_hours="am/pm" in codes)
    if not all(_ENGLISH.fullmatch(code) for code in codes if code.startswith("[$-")):
        fields = {code: text for code, text in fields.items() if text.isdigit()}
    used = [index for index, code in enumerate(codes) if code.lstrip("[")[:1] in ("y", "m", "d", "h", "s")]
    for before, index, after in zip([None, *used], used, [*used[1:], None], strict=False):
        follows_hours = before is not None and codes[before].lstrip("[").startswith("h")
        if codes[index] in ("m", "mm") and (follows_hours or (after is not None and codes[after].startswith("s"))):
            codes[index] = "n" * len(codes[index])  # minutes, which share their letter with months
    return "".join(
        fields.get(code) or (token if token in ",.T" else _literal(token))
        for code, token in zip(codes, tokens, strict=True)
    )


def _datetime_fields(value: date | time | timedelta, twelve_hours: bool) -> dict[str, str]:
    """Return the text for each date or time code that the value has a part for. `n` stands for minutes."""
    if isinstance(value, timedelta):
        if (seconds := round(value.total_seconds())) < 0:
            raise _UnsupportedError
        numbers = {"n": seconds // 60 % 60, "s": seconds % 60}
        names = {"[h]": str(seconds // 3600), "[hh]": f"{seconds // 3600:02d}"}
    else:
        day = value if isinstance(value, date) else date.min
        clock = value.time() if isinstance(value, datetime) else value if isinstance(value, time) else time()
        moment = datetime.combine(day, clock) + timedelta(seconds=0.5)  # to the nearest second
        hour = (moment.hour % 12 or 12) if twelve_hours else moment.hour
        numbers = {"h": hour, "n": moment.minute, "s": moment.second}
        names = {"am/pm": "AM" if moment.hour < 12 else "PM"}
        if isinstance(value, date):
            month, weekday = _MONTHS.split()[moment.month - 1], _DAYS.split()[moment.weekday()]
            numbers |= {"m": moment.month, "d": moment.day}
            names |= {"yyyy": str(moment.year), "yy": f"{moment.year % 100:02d}"}
            names |= {"mmmm": month, "mmm": month[:3], "dddd": weekday, "ddd": weekday[:3]}
    return names | {code * size: f"{number:0{size}d}" for code, number in numbers.items() for size in (1, 2)}
