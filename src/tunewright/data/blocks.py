"""Random access to a corpus's large files, and the seeded shuffle that is built on it.

A file is divided into blocks, each of which can be read without those before it, so resuming costs only a few blocks.
The sizes of blocks, windows and chunks decide the order of samples, so changing one breaks resuming stored runs.
"""

import hashlib
import io
import json
import re
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, count, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from tunewright.data import files, readers
from tunewright.data.conversation import ensure_list
from tunewright.data.files import MAX_ROW, Item, RawRow, TypedNumber
from tunewright.data.images import IMAGE_SUFFIX, ShardVideo
from tunewright.data.sources import EnergonMetadata
from tunewright.data.videos import VIDEO_SUFFIX
from tunewright.errors import DataError

BLOCK_BYTES = 2**20
_JSON_LINE_STARTS = (b'{"', b'\xef\xbb\xbf{"')  # without and with a BOM
_LONGEST_LINE = 2**12  # running text is cut within a longer one
RowPosition = tuple[int, int]  # a window, counted across epochs, and how many of its rows have been read
_WINDOW, _CHUNK = 8, 512  # blocks that are read together, and rows that are shuffled together
_ROUNDS = 6  # of the Feistel network
CAPTION_PROMPT, VIDEO_CAPTION_PROMPT = "Describe this image.", "Describe this video."
_MEMBER = re.compile(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]+)")
_REFUSED = {
    **dict.fromkeys(("mp4s", "videos"), "pickled frames"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "m4a", "opus"), "audio"),
    **dict.fromkeys(("jpgs", "pngs"), "pickled images"),
}
_NEVER_IMAGES = ("json", "txt", "text", "cls", "id", "index", "url", "md", "html", "csv", "yaml")
_COLUMNS = {"image": "images", "imgs": "images", "video": "videos", "context": "prompt", "answers": "completion"}
_TURNS = ("conversation", "conversations", "messages")


@dataclass(frozen=True)
class Blocks:
    """One file's blocks: how many there are, and a function that reads one by its number."""

    count: int
    read: Callable[[int], Iterator[RawRow]]


def row_blocks(path: Path, columns: Collection[str]) -> Blocks:
    """Divide Parquet by row groups and JSON Lines by bytes. Any other file of rows is one block.

    A text file is decoded once here, so that one that does not decode is refused before the first step.
    """
    folder, suffix = path.absolute().parent, readers.suffix_of(path.name)
    if suffix == readers.PARQUET:
        with readers.open_parquet(path) as file:
            groups = file.num_row_groups
        return Blocks(groups, lambda group: (replace(row, folder=folder) for row in readers.read_parquet(path, group)))
    is_plain = suffix not in (readers.EXCEL, readers.ARROW) and files.is_plain_utf8(path)
    is_lines = is_plain and suffix in (".jsonl", ".ndjson") and files.first_bytes(path).startswith(_JSON_LINE_STARTS)
    if not is_lines or _count_blocks(path) == 1:
        return Blocks(1, lambda _: readers.read_file(path, columns))

    def read(number: int) -> Iterator[RawRow]:
        text, where = _read_block(path, number, MAX_ROW)
        return (replace(row, folder=folder, where=where) for row in readers.read_json_lines(text, path))

    return Blocks(_count_blocks(path), read)


def text_blocks(path: Path, size: int) -> Blocks:
    """Divide running text into blocks, which yield passages of about `size` characters that end with a line."""
    if not files.is_plain_utf8(path) or (count := _count_blocks(path)) == 1:
        return Blocks(1, partial(_whole_text, path, size))
    return Blocks(count, lambda number: _passages(*_read_block(path, number, _LONGEST_LINE), size, number < count - 1))


def _whole_text(path: Path, size: int, _: int) -> Iterator[RawRow]:
    with files.open_text(path) as stream:
        yield from _passages(stream, "", size, continues=False)


def _passages(stream: TextIO, where: str, size: int, continues: bool) -> Iterator[RawRow]:
    texts = iter(lambda: stream.read(size) + stream.readline(_LONGEST_LINE), "")
    line, text = 1, next(texts, "")
    while text:
        following = next(texts, "")
        if text.strip():
            yield RawRow(line, {"text": text}, where=where, continues=continues or bool(following.strip()))
        line, text = line + text.count("\n"), following


def _read_block(path: Path, number: int, reach: int) -> tuple[TextIO, str]:
    """Return the lines that begin in a block, and a prefix for messages that says where their numbers count from."""
    try:
        with files.reading(path), path.open("rb") as stream:
            start, stop = (_boundary(stream, block * BLOCK_BYTES, reach) for block in (number, number + 1))
            stream.seek(start)
            content = stream.read(max(0, stop - start)).decode("utf-8-sig")
    except UnicodeError:
        raise DataError(f"{path} has changed since it was opened, and is no longer UTF-8 text.") from None
    where = f"counting from byte {start:,}, " if start else ""
    return io.StringIO(content, newline=None), where


def _boundary(stream: BinaryIO, offset: int, reach: int) -> int:
    """Return the offset of the next line or, if that is more than `reach` bytes away, of the next character."""
    if not offset:
        return 0
    stream.seek(offset - 1)
    line = stream.readline(reach)
    if line.endswith(b"\n") or len(line) < reach:
        return offset - 1 + len(line)
    return offset + next((skip for skip, byte in enumerate(line[1:5]) if byte & 0xC0 != 0x80), 0)


def _count_blocks(path: Path) -> int:
    return max(1, -(-path.stat().st_size // BLOCK_BYTES))


# Shuffling


class BlockShuffler:
    """Yields the rows of many files in a seeded order that can be resumed anywhere.

    Each epoch takes the blocks in a new order, a window of them at a time. Their rows are interleaved, and then
    shuffled a chunk at a time. A hash of each row's position decides whether it is in the `share` that is held out.
    """

    def __init__(self, by_file: Mapping[str, Blocks], seed: int, share: float = 0) -> None:
        self._files, self._seed, self._share = list(by_file.items()), seed, share
        self._blocks = ConcatIndex(blocks.count for blocks in by_file.values())
        self.windows = max(1, -(-self._blocks.total // _WINDOW))  # in an epoch

    def rows(self, start: RowPosition, held_out: bool = False) -> Iterator[tuple[RawRow, RowPosition]]:
        """Yield the rows from `start` to the end of that epoch, each with its position."""
        first, offset = start
        for window in range(first, (first // self.windows + 1) * self.windows):
            for index, (row, held) in islice(enumerate(self._window(window)), offset if window == first else 0, None):
                if held == held_out:
                    yield row, (window, index)

    def _window(self, window: int) -> Iterator[tuple[RawRow, bool]]:
        epoch, index = divmod(window, self.windows)
        total = self._blocks.total
        numbers = (permuted(rank, total, self._seed, epoch) for rank in range(index, total, self.windows))
        rows = filter(None, chain.from_iterable(zip_longest(*map(self._block, numbers))))
        for turn in count():
            if not (chunk := list(islice(rows, _CHUNK))):
                return
            yield from shuffled(chunk, self._seed, window, turn)

    def _block(self, number: int) -> Iterator[tuple[RawRow, bool]]:
        file, part = self._blocks.find(number)
        name, blocks = self._files[file]
        for index, row in enumerate(blocks.read(part)):
            held = self._share > 0 and seeded_hash(self._seed, "validation", number, index) < self._share * 2**64
            yield replace(row, file=name) if len(self._files) > 1 else row, held


def seeded_hash(*seed: int | str) -> int:
    """Hash a seed to 64 bits. Orders are built on this, so that no library's next release can change them."""
    return int.from_bytes(hashlib.blake2b(repr(seed).encode(), digest_size=8).digest())


def shuffled(items: Sequence[Item], *seed: int) -> list[Item]:
    return [items[index] for index in sorted(range(len(items)), key=partial(seeded_hash, *seed))]


def permuted(index: int, size: int, *seed: int | str) -> int:
    """Return where a seeded shuffle of `range(size)` sends `index`, by a Feistel network with cycle walking."""
    half = max(2, -(-size.bit_length() // 2))
    while True:
        left, right = divmod(index, 2**half)
        for turn in range(_ROUNDS):
            left, right = right, left ^ seeded_hash(*seed, turn, right) % 2**half
        if (index := left * 2**half + right) < size:
            return index


class ConcatIndex:
    """Numbers the parts of several files consecutively."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._starts = list(accumulate(counts, initial=0))
        self.total = self._starts[-1]

    def find(self, number: int) -> tuple[int, int]:
        """Return the index of the file that a number falls in, and of the part within that file."""
        file = bisect_right(self._starts, number) - 1
        return file, number - self._starts[file]


# WebDataset shards


@dataclass(frozen=True)
class _ShardSample(RawRow):
    """A WebDataset sample. Its members are read only when its row is asked for, so skipping it costs little."""

    shard: Path = Path()
    members: Mapping[str, tarfile.TarInfo] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)

    def row(self) -> Any:
        row = self._mapped() if self.fields else self._guessed()
        unread = [name for name in self.members if name.rpartition(".")[2] not in _NEVER_IMAGES]
        if row.get("videos") or row.get("video"):
            unread = []
        elif row.get("images") or row.get("image"):  # which may be only a video's thumbnail
            unread = list(filter(_is_video, unread))
        if unread:
            cause = "the field_map does not name it" if self.fields else "that is no known kind of image or video"
            raise DataError(f"its text would be trained on without its {unread[0]}, since {cause}")
        if isinstance(wrapped := row.get("conversation"), dict):
            row |= {"conversation": None} | wrapped
        if "caption" not in row or any(map(row.get, _TURNS)):
            return row
        if not (row.get("images") or row.get("videos")):
            return {"text": row.pop("caption")} | row
        prompt = VIDEO_CAPTION_PROMPT if row.get("videos") else CAPTION_PROMPT
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": row["caption"]}]
        return row | {"messages": turns}

    def _guessed(self) -> dict[str, Any]:
        """Build the row from the members' suffixes."""
        row: dict[str, Any] = {}
        for name in sorted(self.members):
            if name.endswith("json"):
                row |= value if isinstance(value := self._value(name), dict) else {"conversation": value}
        if images := [self._value(name) for name in self.members if IMAGE_SUFFIX.search(f".{name}")]:
            row |= {"image": None, "images": images}
        if videos := [self._value(name) for name in self.members if _is_video(name)]:
            row |= {"video": None, "videos": videos}
        texts = [name for name in self.members if name.endswith(("txt", "text"))]
        if len(texts) > 1:
            raise DataError(f"it has the texts {' and '.join(texts)}; say what each is in a field_map")
        return row | {"caption": self._value(texts[0])} if texts else row

    def _mapped(self) -> dict[str, Any]:
        """Build the row by Energon's `field_map`."""
        row = {_COLUMNS.get(name, name): self._field(choices) for name, choices in self.fields.items()}
        if isinstance(row.get("completion"), list):
            row["completion"] = next(iter(row["completion"]), None)
        return row | {field: ensure_list(row.get(field)) for field in ("images", "videos")}

    def _field(self, choices: str) -> Any:
        """Return the first of the choices that the sample has, given as `png,jpg` or `json[captions][0]`."""
        for choice in choices.split(","):
            member, *steps = re.findall(r"[^\[\]]+", choice.strip()) or [""]
            with suppress(LookupError, TypeError, ValueError):
                value = self._value(member.lower())
                for step in steps:
                    value = value[int(step) if isinstance(value, list) else step]
                return value
        return None

    def _value(self, name: str) -> Any:
        member = self.members[name]
        if _is_video(name):
            return ShardVideo(self.shard, member.offset_data, member.size)
        if member.size > MAX_ROW:
            raise DataError(f"its {name} is over the limit of {MAX_ROW:,} bytes")
        try:
            with self.shard.open("rb") as stream:
                stream.seek(member.offset_data)
                content = stream.read(member.size)
            if name.endswith("json"):
                return json.loads(content, parse_float=TypedNumber)
            return files.decode_text(content, self.shard / name) if name.endswith(("txt", "text")) else content
        except (OSError, ValueError, RecursionError) as error:
            raise DataError(f"cannot read its {name}: {error}") from None


def _is_video(member: str) -> bool:
    return member == "video" or bool(VIDEO_SUFFIX.search(f".{member}"))


def shard_blocks(name: str, path: Path, metadata: EnergonMetadata) -> Blocks:
    """Treat a shard as one block. It is a tar file in which a sample's members are adjacent and share a stem."""

    def read(_: int) -> Iterator[RawRow]:
        for number, (key, members) in enumerate(_shard_samples(path).items(), 1):
            if f"{name}/{key}" not in metadata.excluded:
                yield _ShardSample(number, None, None, path.parent, f"sample {key}: ", path, members, metadata.fields)

    return Blocks(1, read)


def _shard_samples(path: Path) -> dict[str, dict[str, tarfile.TarInfo]]:
    """Return each sample's members by their suffixes."""
    samples: dict[str, dict[str, tarfile.TarInfo]] = {}
    try:
        with tarfile.open(path, "r:") as archive:
            members = archive.getmembers()
            if archive.offset + tarfile.BLOCKSIZE > path.stat().st_size:
                raise tarfile.ReadError("it was cut short")
    except (OSError, tarfile.TarError) as error:
        raise DataError(f"{path} cannot be read as an uncompressed tar file: {error}.") from None
    for member in members:
        if member.isfile() and (found := _MEMBER.fullmatch(member.name)):
            key, suffix = found[1], found[2].lower()
            if kind := _REFUSED.get(suffix.rpartition(".")[2]):
                raise DataError(
                    f"{path} holds {kind} ({member.name}), which cannot be trained on. "
                    "Write shards of text, JSON, image and video files only."
                )
            if key in samples and key != next(reversed(samples)):
                raise DataError(f"The members of sample {key} lie apart in {path}. Write it with tar --sort=name.")
            samples.setdefault(key, {})[suffix] = member
    return samples
