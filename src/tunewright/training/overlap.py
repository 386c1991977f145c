"""Which of an evaluation's questions a run was trained on.

A run keeps a short digest of the prompt of every turn that it learned, so the count does not depend on its data still
being there. Prompts are compared as text, whatever their case and spacing, and images by their pixels.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tunewright.config.spec import Spec
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, Message, images_in, text_of
from tunewright.data.encoder import Example
from tunewright.data.files import RawRow, describe_line
from tunewright.data.images import open_images, pixel_digest
from tunewright.data.schemas import parse_row
from tunewright.data.sources import find_rows, format_of, is_streaming
from tunewright.errors import DataError, TunewrightError
from tunewright.runs import atomic
from tunewright.runs.folder import Run, run_at
from tunewright.training.objectives import objective_of

PROMPTS = "prompts.bin"  # the digests in order, and then the SHA-256 of them all
_DIGEST_BYTES, _CHECKSUM_BYTES = 8, 32
_UNKNOWN = bytes(_DIGEST_BYTES)  # stands for prompts that were learned, but cannot be listed
_LARGEST_STREAM = 2**28  # bytes; reading more for this alone would undo the point of streaming


def save_prompts(run: Run, spec: Spec, rows: Sequence[Example], on_each: Callable[[], None]) -> None:
    """`rows` are those that are trained on. A run that starts from another's adapters has learned its prompts too."""
    if (run.path / PROMPTS).exists():
        return
    digests = set[bytes]()
    with suppress(DataError):  # a stream's later rows are for training to judge
        kept = None if is_streaming(spec) else {row.origin: row.image_digest for row in rows}
        digests = _digests_in(_records(spec), spec, kept, on_each)
    if digests:
        digests |= _inherited(spec)
        content = b"".join(sorted(digests))
        with atomic.staged(run.path / PROMPTS) as draft:
            draft.write_bytes(content + hashlib.sha256(content).digest())
            atomic.sync(draft)


def trained_on(run: Run, prompts: Iterable[Conversation]) -> list[bool] | None:
    """Whether the run learned an answer to each. None if that cannot be told."""
    if not (digests := _learned(run)):
        return None
    seen = [_digest(prompt.messages, _pixels(prompt.images)) in digests for prompt in prompts]
    return seen if any(seen) or _UNKNOWN not in digests else None


def describe_overlap(overlap: int | None, rows: int) -> str | None:
    """A sentence, unless there is none."""
    if overlap is None:
        return "The overlap of these rows with training is unknown: not all that the run learned can be read."
    if not overlap:
        return None
    return f"{overlap:,} of {rows:,} rows overlap with training: the run learned their prompts, which flatters it."


def _learned(run: Run) -> set[bytes]:
    if stored := _stored(run.path):
        return stored
    return (own := _from_its_data(run)) and own | _inherited(run.spec, but=run)


def _inherited(spec: Spec, but: Run | None = None) -> set[bytes]:
    """What the adapters of `lora.init` had learned. An adapter's folder does not say."""
    if not spec.lora.init:
        return set()
    earlier = run_at(Path(spec.lora.init).expanduser())
    is_other = earlier.exists() and not (but and earlier.path.samefile(but.path))
    return (_learned(earlier) if is_other else set()) or {_UNKNOWN}


def _stored(folder: Path) -> set[bytes]:
    """Empty if the file is absent or damaged."""
    try:
        stored = (folder / PROMPTS).read_bytes()
    except OSError:
        return set()
    content = stored[:-_CHECKSUM_BYTES]
    if hashlib.sha256(content).digest() != stored[-_CHECKSUM_BYTES:]:
        return set()
    return {content[start : start + _DIGEST_BYTES] for start in range(0, len(content), _DIGEST_BYTES)}


def _from_its_data(run: Run) -> set[bytes]:
    """Empty if the data has gone, or has another number of rows than the run counted."""
    spec, starts = run.spec, [start for start in run.events("start") if "data" in start]
    try:
        counts = [start["data"][0]["rows"] + start["data"][0]["skipped"] for start in starts]
        if counts and not is_streaming(spec) and sum(1 for _ in _records(spec)) not in counts:
            return set()
        return _digests_in(_records(spec), spec, None, lambda: None)
    except (TunewrightError, OSError):
        return set()


def _records(spec: Spec) -> Iterator[RawRow]:
    """None of a corpus that is large, or that is not all rows."""
    data, names = spec.data, list(spec.data.blend) or [spec.data.path]
    if objective_of(spec).trains_on_every_token or {format_of(name, data.format) for name in names} - {
        "auto",
        "rows",
        "customizer",
    }:
        return
    sources = [find_rows(name, data.format) for name in names]
    if (
        is_streaming(spec)
        and sum(file.stat().st_size for one in sources for file in one.files.values()) > _LARGEST_STREAM
    ):
        return
    for source in sources:
        yield from source.rows(Columns.of(data).known)


def _digests_in(
    records: Iterable[RawRow], spec: Spec, kept: Mapping[str, str] | None, on_each: Callable[[], None]
) -> set[bytes]:
    """`kept` has the digest of the images of each row to take, by its origin. Without it, every row is taken."""
    columns, digests = Columns.of(spec.data, pairs=objective_of(spec).takes_pairs), set[bytes]()
    for record in records:
        on_each()
        origin = describe_line(record.line, record.file)
        if kept is not None and origin not in kept:
            continue
        with suppress(DataError):  # training skipped it too
            row = parse_row(record.row(), record.image_root(spec.data.confined), columns).content
            if not isinstance(row, Conversation):
                continue
            for turn in row.trained:
                images = row.images[: sum(len(images_in(message)) for message in row.messages[:turn])]
                known = kept[origin] if kept and images == row.images and not record.where else ""  # its own line
                digests.add(_digest(row.messages[:turn], known or _pixels(images)))
    return digests


def _pixels(images: Sequence[str]) -> str:
    return pixel_digest(open_images(images)) if images else ""


def _digest(messages: Sequence[Message], pixels: str) -> bytes:
    said = [(message["role"], text_of(message).casefold().split()) for message in messages]
    content = json.dumps([[turn for turn in said if turn != ("system", [])], pixels])
    return hashlib.blake2b(content.encode(), digest_size=_DIGEST_BYTES).digest()
