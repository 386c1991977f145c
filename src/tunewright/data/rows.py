"""Every row of a source, parsed and encoded, several at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from tunewright.data import store
from tunewright.data.columns import Columns, is_blank
from tunewright.data.conversation import Conversation
from tunewright.data.encoder import Encoder, Example, sides_of
from tunewright.data.files.record import Record, column_name
from tunewright.data.files.source import Source
from tunewright.data.images import image_file, spellings, split_page
from tunewright.data.row_notes import notes_on
from tunewright.data.schemas import Row, Text, parse_row
from tunewright.data.skipped import Skipped
from tunewright.data.supervision import Style, asked_alike, styles_of
from tunewright.data.threads import in_order
from tunewright.data.turns import text_of
from tunewright.errors import DataError

_A_PAIR = "it is a preference pair; to train on the preferred answer, set data.columns.completion=chosen"
_NOT_A_PAIR = "it has only one answer, and objective=dpo needs a chosen and a rejected one"


@dataclass(frozen=True)
class RowKind:
    """Whether a job wants preference pairs, and whether a row of the other kind is then skipped."""

    pairs: bool = False
    only: bool = False


@dataclass
class Encoded:
    line: int
    file: str
    example: Example | None = None  # however long
    pieces: list[Example] = field(default_factory=list)  # what is trained on: the example, or windows of a long text
    skipped: Skipped | None = None
    styles: set[Style] = field(default_factory=set)
    prompt: str | None = None  # all that comes before its last answer, as text
    document: str | None = None
    columns: str = ""  # which were read, as what
    notes: set[str] = field(default_factory=set)
    images: list[tuple[bytes, str]] = field(default_factory=list)  # each file, and its status before it was read


def encode_rows(source: Source, encoder: Encoder, kind: RowKind) -> Iterator[Encoded]:
    return encode_records(source.records(Columns.of(encoder.data).known), encoder, kind)


def encode_records(records: Iterable[Record], encoder: Encoder, kind: RowKind) -> Iterator[Encoded]:
    return in_order(partial(_encode, encoder, Columns.of(encoder.data, pairs=kind.pairs), kind), records)


def document_of(row: Row, split_by: str) -> str | None:
    """`image` is the first image's file, so a PDF's pages stay together. A row without a value stands alone."""
    if (name := column_name(split_by)) == "image":
        first = row.content.images[0] if isinstance(row.content, Conversation) and row.content.images else None
        return first and (os.path.normpath(file) if (file := image_file(first)) else split_page(first)[0])
    return None if is_blank(value := row.fields.values.get(name)) else str(value).strip()


def _encode(encoder: Encoder, columns: Columns, kind: RowKind, record: Record) -> Encoded:
    result = Encoded(record.line, record.file)
    try:
        row = parse_row(record.row(), record.home(encoder.data.confined), columns)
        places = [at for side in (row.content, row.rejected) if isinstance(side, Conversation) for at in side.images]
        files = {os.fsencode(name) for file in filter(None, map(image_file, places)) for name in spellings(str(file))}
        result.images = [(file, store.status(file)) for file in files]
        row.require_answer()
        if kind.only and kind.pairs != bool(row.rejected):
            raise DataError(_NOT_A_PAIR if kind.pairs else _A_PAIR)
        if isinstance(row.content, Conversation) and isinstance(row.rejected, Conversation):
            row = Row(*asked_alike(row.content, row.rejected), row.fields)
        result.example = encoder.encode(row.content, record.line, record.file)
        if row.rejected:
            result.example = replace(result.example, rejected=encoder.encode(row.rejected, record.line, record.file))
        if encoder.data.truncate and (row.rejected or isinstance(row.content, Conversation)):
            whole, result.example = result.example, _cut(result.example, encoder)
            if max(map(len, sides_of([whole]))) > encoder.max_length:
                result.notes.add(f"the row is longer than {encoder.limit} tokens, and its end is cut off")
        result.pieces = _fitted(result.example, row.content, encoder)
    except DataError as error:
        result.skipped = Skipped.of(record.line, record.explain(error), error)
        return result
    if isinstance(row.content, Conversation):
        asked = [(message["role"], text_of(message)) for message in row.content.messages[: max(row.content.trained)]]
        result.prompt = json.dumps([asked, result.example.image_digest])
        result.styles = styles_of(row.content)
    result.document = document_of(row, encoder.data.split_by) if encoder.data.split_by else None
    result.columns = " ".join(f"{name}={','.join(names)}" for name, names in row.fields.read.items())
    result.notes |= {*result.example.notes, *notes_on(row, encoder.data)}
    if len(result.pieces) > 1:
        result.notes.add(f"the text is longer than {encoder.limit} tokens, and is trained on in pieces")
    return result


def _cut(example: Example, encoder: Encoder) -> Example:
    """An example with images stays whole, since its processor makes its tokens again from its text."""
    size, other = encoder.max_length, example.rejected and _cut(example.rejected, encoder)
    turns = [
        turn if turn.images else replace(turn, ids=turn.ids[:size], loss_mask=turn.loss_mask[:size])
        for turn in (*example.earlier, example)
    ]
    if not (kept := [turn for turn in turns if turn.loss_mask.any()]):
        raise DataError(f"{len(example)} tokens, and no answer within the limit of {encoder.limit}")
    return replace(kept[-1], earlier=tuple(kept[:-1]), rejected=other, notes=example.notes)


def _fitted(example: Example, content: Conversation | Text, encoder: Encoder) -> list[Example]:
    size, longest, other = encoder.max_length, max(map(len, sides_of([example]))), example.rejected
    if other and (other.ids.tobytes(), other.image_digest) == (example.ids.tobytes(), example.image_digest):
        raise DataError("its chosen and rejected answers are the same")
    if isinstance(content, Conversation) or other or size < 2:
        encoder.check_length(longest, bool(example.images))
    return windows(example, size)


def windows(example: Example, size: int) -> list[Example]:
    """They share one token, so that each token of a long text is a target once."""
    if len(example) <= size:
        return [example]
    pieces = []
    for start in range(0, len(example) - 1, size - 1):
        loss_mask = example.loss_mask[start : start + size].copy()
        loss_mask[0] = False
        if loss_mask.any():
            pieces.append(Example(example.ids[start : start + size], loss_mask, example.line, file=example.file))
    return pieces
