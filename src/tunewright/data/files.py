"""What every reader shares: the raw row that it yields, the limits on files, and the opening of text."""

import codecs
import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar, cast

from tunewright.errors import DataError

# Matches an absolute path, a drive, a URL, or an ending that would later be taken for a page number and cut off.
_UNSAFE_PATH = re.compile(r"^([/\\]|[A-Za-z][\w+.-]*:[/\\]|file:)|\0|#page=\d+$", re.IGNORECASE)
MAX_ROW = 64 * 2**20  # characters, or bytes in Parquet
UNZIPPED_ALLOWANCE, UNZIPPED_RATIO = 64 * 2**20, 200
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a zip or Excel file. Unzip it, or if it is a workbook, end its name in .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as .xlsx, with no password",
    b"%PDF": "a PDF. Rows name its pages as images, such as report.pdf#page=3",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xff\xff\xff\xff": "an Arrow file. End its name in .arrow",
    b"PAR1\x15": "Parquet. End its name in .parquet, and unzip it if it is gzipped",
    _GZIP: "gzipped, and what it holds cannot be read from inside gzip. Unzip it",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
_WORKERS = min(os.cpu_count() or 1, 8)
Item = TypeVar("Item")
Result = TypeVar("Result")


class Cell(str):
    """A table cell's text. It may hold JSON, since a table has no other way to store a list or an object."""


class TypedNumber(float):
    """A JSON number that remembers how it was typed, so that an answer of 1.50 is not learned as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ConfinedFolder:
    """The folder of an untrusted row, which may name only files of its own data set.

    With no `root`, as for a row in an HTTP request, images can only be inline.
    """

    root: Path | None = None
    folder: Path = Path()  # where relative paths start, within `root`

    def locate(self, spellings: Iterable[str]) -> str:
        """Return the first spelling of a path that exists. Errors reveal nothing about files outside `root`."""
        if self.root is None:
            raise DataError("an image or video must be a data: URL here, and cannot name a file or another URL")
        files = [self._inside(self.root, name) for name in spellings]
        return str(next(filter(os.path.exists, files), files[0]))

    def _inside(self, root: Path, name: str) -> Path:
        relative = Path(os.path.normpath(self.folder / name))
        if not (_UNSAFE_PATH.search(name) or _UNSAFE_PATH.search(relative.name) or ".." in relative.parts):
            steps = (root / step for step in (*reversed(relative.parents[:-1]), relative))
            if not any(map(os.path.islink, steps)):
                return root / relative
        raise DataError("an image or video must be a file of the data set, named by a relative path with no link in it")


ImageRoot = Path | ConfinedFolder  # where a row's relative image paths start


@dataclass(frozen=True)
class RawRow:
    """A row as its file holds it, and where it came from."""

    line: int  # where it begins; in Parquet and Arrow, its row number
    value: Any = None
    problem: str | None = None  # why it could not be read, in which case it has no value
    folder: Path = Path()  # where its relative paths start
    where: str = ""  # a prefix for messages when `line` is not enough, such as "row 3: "
    file: str = field(default="", kw_only=True)  # its file's name, if the data set has several
    root: Path | None = field(default=None, kw_only=True)  # its data set's folder, if that is not `folder`
    continues: bool = field(default=False, kw_only=True)  # whether it is running text that does not end here

    def row(self) -> Any:
        """Return the value, or raise the problem that kept it from being read."""
        if self.problem:
            raise DataError(self.problem)
        return self.value

    def image_root(self, confined: bool) -> ImageRoot:
        root = self.root or self.folder
        return ConfinedFolder(root, self.folder.relative_to(root)) if confined else self.folder

    def explain(self, reason: object) -> str:
        """Prefix a reason with whatever locates the row, apart from its line."""
        file = f"in {self.file}, " if self.file else ""
        return f"{file}{self.where}{reason}"


def describe_line(line: int, file: str) -> str:
    return f"line {line} of {file}" if file else f"line {line}"


def column_name(name: object) -> str:
    """Normalize a column's name, so that names match whatever their case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def check_row_size(size: int, path: Path, line: int) -> None:
    if size > MAX_ROW:
        raise DataError(f"{path}, line {line}: longer than the limit of {MAX_ROW:,} characters for a row.")


def check_unzipped_size(unzipped: int, stored: int, name: object) -> None:
    if unzipped > UNZIPPED_ALLOWANCE + UNZIPPED_RATIO * stored:
        raise DataError(
            f"{name} unzips to more than the limit of {UNZIPPED_ALLOWANCE // 2**20} MiB plus {UNZIPPED_RATIO} times "
            "its size. If it is sound, store it uncompressed."
        )


# Opening files


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file in UTF-8, UTF-16 or UTF-32, gzipped or not, with every line ending as LF.

    The whole file is decoded once first, so that a damaged or oversized one is refused before any of it is used.
    """
    with reading(path), path.open("rb") as raw:
        binary = cast(BinaryIO, gzip.GzipFile(fileobj=raw)) if raw.read(2) == _GZIP else raw
        raw.seek(0)
        try:
            start = binary.read(512)
            refuse_other_format(start, path)
            encoding = json.detect_encoding(start)
            _check_decodes(binary, raw, encoding, path)
            with io.TextIOWrapper(binary, encoding) as stream:
                yield stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a damaged gzip file: {error}. Fetch it again.") from None


def is_plain_utf8(path: Path) -> bool:
    """Return whether a file is uncompressed UTF-8, which can be read from any offset. Raises as `open_text` does."""
    with open_text(path) as stream:
        return stream.encoding.startswith("utf-8") and not isinstance(stream.buffer, gzip.GzipFile)


def decode_text(content: bytes, path: Path) -> str:
    """Decode a small text file that is already in memory."""
    refuse_other_format(content[:512], path)
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()


def numbered_lines(stream: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. Only CR and LF end a line, never U+2028 or the like."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), start=1):
        check_row_size(len(line), path, number)
        yield number, line.lstrip("\ufeff")  # files joined with `cat` have a BOM on each part


def is_utf8(text: str) -> bool:
    """Return false if the text has a lone surrogate, as a JSON escape or an environment variable can."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def refuse_other_format(start: bytes, path: Path) -> None:
    """Raise an error that names the file's real format, if its first bytes show one that is not text."""
    if kind := next((kind for signature, kind in _NOT_TEXT.items() if start.startswith(signature)), None):
        raise DataError(f"{path} is {kind}.")
    if start[257:263] == b"ustar\0" or start[257:265] == b"ustar  \0":
        raise DataError(
            f"{path} is a tar archive. Unpack it, and name the folder; a WebDataset shard needs only gunzip."
        )


def _check_decodes(binary: BinaryIO, raw: BinaryIO, encoding: str, path: Path) -> None:
    """Decode all of `binary`, which is `raw` or its gunzipped content, and then rewind it."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, size = 1, path.stat().st_size
    binary.seek(0)
    try:
        while (chunk := binary.read(2**20)) and raw.tell() <= size:  # a device has no size, and may have no end
            check_unzipped_size(binary.tell(), raw.tell(), path)
            line += _line_ends(decoder.decode(chunk))
        decoder.decode(b"", final=not chunk)
    except UnicodeDecodeError as error:
        line += _line_ends(error.object[: error.start].decode(error.encoding))
        raise DataError(
            f"{path}, line {line}: not {error.encoding.upper()} text, so none of the file is read. "
            'Open it and save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    binary.seek(0)


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Report an `OSError` as a `DataError` that names the file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None


def first_bytes(path: Path) -> bytes:
    with reading(path), path.open("rb") as stream:
        return stream.read(512)


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tunewright"
    return Path(os.path.expanduser(os.environ.get("TUNEWRIGHT_CACHE") or home))  # noqa: PTH111, which may raise


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_signature(path: str | bytes) -> str:
    """Return a string that changes whenever the file does."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError as error:
        return str(error.errno)
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


def threaded_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int = _WORKERS, ahead: int = 2
) -> Iterator[Result]:
    """Map in order on threads, each of which stays `ahead` by a few items. Tokenizers and codecs release the GIL."""
    pool, pending = ThreadPoolExecutor(workers), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
