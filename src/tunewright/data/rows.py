"""Parsing and encoding rows on several threads, with the notes on each that `data check` and `train` report."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from tunewright.config.spec import DataSpec, Spec
from tunewright.data.columns import MASK_NAMES, QUESTION_NAMES, Columns, RowFields, is_blank
from tunewright.data.conversation import Conversation, text_of
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.files import RawRow, column_name, file_signature, threaded_map
from tunewright.data.images import IMAGE_SUFFIX, image_file, path_spellings, split_page
from tunewright.data.metrics import final_answer, score_text
from tunewright.data.questions import Question, parse_question
from tunewright.data.report import SkippedRow
from tunewright.data.schemas import BUILT_FROM, ParsedRow, PlainText, parse_row
from tunewright.data.sources import DataSource
from tunewright.data.supervision import AnswerStyle, align_reasoning, styles_of
from tunewright.data.videos import VIDEO_SUFFIX
from tunewright.errors import DataError
from tunewright.training.objectives import SamplingPlan, objective_of

_A_PAIR = "it is a preference pair; to train on the preferred answer, set data.columns.completion=chosen"
_NOT_A_PAIR = "it has only one answer, and objective=dpo needs a chosen and a rejected one"
_UNREAD = "these columns are not read"
_CONTENT_COLUMNS = {"context", "prompt", "instruction", "input", "reasoning", "chat_template_kwargs", *MASK_NAMES}
_CONTENT_COLUMNS |= {"completion", "output", "response", "chosen", "rejected", "rejected_response", "rejected_messages"}
_LOOK_ALIKES = {
    "no-break or zero-width spaces": re.compile("[\u00a0\u202f\u200b\ufeff]"),
    "a word processor's quotes or dashes": re.compile("[\u2013\u2014\u2018\u2019\u201c\u201d]"),
    "control characters, such as NUL or colour codes": re.compile("[\x00-\x08\x0e-\x1f]"),
}


@dataclass(frozen=True)
class RowKind:
    """What a job makes of a row: an example, a preference pair, or a prompt to sample answers to."""

    pairs: bool = False
    only: bool = False  # whether a pair is skipped if examples are wanted, and an example if pairs are
    sampling: SamplingPlan | None = None

    @classmethod
    def of(cls, spec: Spec) -> Self:
        objective = objective_of(spec)
        return cls(objective.takes_pairs, sampling=objective.sampling(spec))


@dataclass
class EncodedRow:
    """The outcome for one row: its example or the reason that it is skipped, and what reports need to know."""

    line: int
    file: str
    example: Example | None = None  # whole, whatever its length
    pieces: list[Example] = field(default_factory=list)  # what is trained on: the example, or windows of a long text
    skipped: SkippedRow | None = None
    styles: set[AnswerStyle] = field(default_factory=set)
    prompt: str | None = None  # all that comes before its last answer, as text
    document: str | None = None  # its value of `data.split_by`
    columns: str = ""  # which columns were read as which fields
    notes: set[str] = field(default_factory=set)
    images: dict[str, str] = field(default_factory=dict)  # each file's signature before it was read

    def describe(self, row: ParsedRow, data: DataSpec) -> None:
        self.document = document_of(row, data.split_by) if data.split_by else None
        self.columns = " ".join(f"{name}={','.join(names)}" for name, names in row.fields.read.items())
        self.notes.update(notes_on(row, data))


@dataclass
class RowCounts:
    """Running counts over the rows that have been encoded."""

    skipped: list[SkippedRow] = field(default_factory=list)
    columns: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    answers: Counter[str] = field(default_factory=Counter)

    @property
    def kept(self) -> int:
        return self.columns.total()

    def add(self, row: EncodedRow) -> None:
        if row.skipped:
            self.skipped.append(row.skipped)
        else:
            self.columns[row.columns] += 1
            self.notes.update(row.notes)
            self.answers.update(row.styles)

    def describe_notes(self, ignoring: tuple[str, ...] = ()) -> list[str]:
        """Return a sentence for each of the commonest notes, except those that begin with one of `ignoring`."""
        common = sorted((note, count) for note, count in self.notes.most_common(20) if not note.startswith(ignoring))
        return [f"In {count:,} of {self.kept:,} rows, {note}." for note, count in common]


def encode_source(source: DataSource, encoder: Encoder, kind: RowKind) -> Iterator[EncodedRow]:
    return encode_raw_rows(source.rows(Columns.of(encoder.data).known), encoder, kind)


def encode_raw_rows(rows: Iterable[RawRow], encoder: Encoder, kind: RowKind) -> Iterator[EncodedRow]:
    columns = Columns.of(encoder.data, pairs=kind.pairs)
    if kind.sampling:
        return threaded_map(partial(_encode_prompt, encoder, columns, kind.sampling), rows)
    return threaded_map(partial(_encode_row, encoder, columns, kind), rows)


def document_of(row: ParsedRow, split_by: str) -> str | None:
    """Return the row's value of `data.split_by`. "image" or "video" means its first file, so a PDF stays together."""
    if (name := column_name(split_by)) in ("image", "video"):
        if not (isinstance(row.content, Conversation) and row.content.images):
            return None
        first = row.content.images[0]
        return os.path.normpath(file) if (file := image_file(first)) else split_page(first)[0]
    return None if is_blank(value := row.fields.values.get(name)) else str(value).strip()


def _encode_row(encoder: Encoder, columns: Columns, kind: RowKind, raw: RawRow) -> EncodedRow:
    result = EncodedRow(raw.line, raw.file)
    try:
        row = parse_row(raw.row(), raw.image_root(encoder.data.confined), columns)
        result.images = _image_signatures(row)
        row.require_answer()
        if kind.only and kind.pairs != bool(row.rejected):
            raise DataError(_NOT_A_PAIR if kind.pairs else _A_PAIR)
        if isinstance(row.content, Conversation) and isinstance(row.rejected, Conversation):
            row = ParsedRow(*align_reasoning(row.content, row.rejected), row.fields)
        result.example = encoder.encode(row.content, raw.line, raw.file)
        if row.rejected:
            result.example = replace(result.example, rejected=encoder.encode(row.rejected, raw.line, raw.file))
        if encoder.data.truncate and (row.rejected or isinstance(row.content, Conversation)):
            whole, result.example = result.example, _truncate(result.example, encoder)
            if max(map(len, flatten_examples([whole]))) > encoder.max_length:
                result.notes.add(f"the row is longer than {encoder.limit} tokens, and its end is cut off")
        result.pieces = _fit_to_length(result.example, row.content, encoder)
    except DataError as error:
        result.skipped = SkippedRow.of(raw.line, raw.explain(error), error)
        return result
    if isinstance(row.content, Conversation):
        asked = [(message["role"], text_of(message)) for message in row.content.messages[: max(row.content.trained)]]
        result.prompt = json.dumps([asked, result.example.image_digest])
        result.styles = styles_of(row.content)
    result.describe(row, encoder.data)
    result.notes |= result.example.notes
    if len(result.pieces) > 1:
        result.notes.add(f"the text is longer than {encoder.limit} tokens, and is trained on in pieces")
    return result


def _encode_prompt(encoder: Encoder, columns: Columns, sampling: SamplingPlan, raw: RawRow) -> EncodedRow:
    """Encode a row's question alone. Its reference is only a final answer, and says nothing of whether to reason."""
    result = EncodedRow(raw.line, raw.file)
    try:
        question = parse_question(raw, columns, bool(sampling.metrics), encoder.data.confined)
        _check_unambiguous(question)
        for metric in sampling.metrics:
            score_text(metric, question.reference, "")  # which refuses a reference that it cannot read
        result.images, prompt = _image_signatures(question.row), encoder.encode_prompt(question.prompt)
        encoder.check_length(len(prompt), prompt.images)
        encoder.check_room(len(prompt), sampling.max_new_tokens, f"; lower {sampling.section}.max_new_tokens")
    except DataError as error:
        result.skipped = SkippedRow.of(raw.line, raw.explain(error), error)
        return result
    scoring = {"reference": question.reference, "task": question.task, **vars(question.for_reward)}
    scoring = json.loads(json.dumps(scoring, default=lambda value: None if isinstance(value, bytes) else str(value)))
    result.example = replace(
        prompt, line=raw.line, file=raw.file, learns_from_images=bool(prompt.images), scoring=scoring
    )
    result.pieces, result.styles = [result.example], {"plain_text"} if question.prompt.plain else set()
    result.prompt = json.dumps([prompt.text, prompt.image_digest])
    result.describe(question.row, encoder.data)
    result.notes = {note for note in result.notes if not (sampling.reads_columns and note.startswith(_UNREAD))}
    result.notes.update(_notes_on_prompt(question, sampling))
    return result


def _check_unambiguous(question: Question) -> None:
    """Refuse a row that would be asked or scored in another way than its author means."""
    fields, chat = question.row.fields, question.row.content
    assert isinstance(chat, Conversation)
    if "prompt" in fields.read and (question.prompt if chat.trained else chat).messages[-1]["role"] == "assistant":
        raise DataError("its prompt ends with an assistant turn, and an answer that has begun cannot be continued")
    is_overridden = "messages" in fields.read and fields.holds_mapped("completion") and "answer" in fields.unread
    if is_overridden and question.reference != final_answer(text_of(chat.messages[-1])):
        named = fields.read["completion"][0]
        raise DataError(f"{named} is mapped, but beside messages the reference is answer; rename that column")


def _image_signatures(row: ParsedRow) -> dict[str, str]:
    locations = [at for one in (row.content, row.rejected) if isinstance(one, Conversation) for at in one.images]
    files = filter(None, map(image_file, locations))
    return {name: file_signature(name) for file in files for name in path_spellings(str(file))}


def _truncate(example: Example, encoder: Encoder) -> Example:
    """Cut an example to `data.max_length`. One with images stays whole, since its processor tokenizes it again."""
    size, other = encoder.max_length, example.rejected and _truncate(example.rejected, encoder)
    turns = [
        turn if turn.images else replace(turn, ids=turn.ids[:size], loss_mask=turn.loss_mask[:size])
        for turn in (*example.earlier, example)
    ]
    if not (kept := [turn for turn in turns if turn.loss_mask.any()]):
        raise DataError(f"{len(example)} tokens, and no answer within the limit of {encoder.limit}")
    return replace(kept[-1], earlier=tuple(kept[:-1]), rejected=other, notes=example.notes)


def _fit_to_length(example: Example, content: Conversation | PlainText, encoder: Encoder) -> list[Example]:
    """Return the pieces to train on. Long plain text is split into windows, and any other long row is refused."""
    size, other = encoder.max_length, example.rejected
    if other and (other.ids.tobytes(), other.image_digest) == (example.ids.tobytes(), example.image_digest):
        raise DataError("its chosen and rejected answers are the same")
    if isinstance(content, Conversation) or other or size < 2:
        encoder.check_length(max(map(len, flatten_examples([example]))), example.images)
    return split_into_windows(example, size)


def split_into_windows(example: Example, size: int) -> list[Example]:
    """Split a long text into windows that overlap by one token, so that each token is a target once."""
    if len(example) <= size:
        return [example]
    pieces = []
    for start in range(0, len(example) - 1, size - 1):
        loss_mask = example.loss_mask[start : start + size].copy()
        loss_mask[0] = False
        if loss_mask.any():
            pieces.append(Example(example.ids[start : start + size], loss_mask, example.line, file=example.file))
    return pieces


# Notes for the user


def notes_on(row: ParsedRow, data: DataSpec) -> Iterator[str]:
    """Yield what the user should know about how a row was read. Similar rows give equal notes, to be counted."""
    content = row.content
    if isinstance(content, PlainText):
        yield "plain text is trained on as it is, with no chat template" + " and no data.system" * bool(data.system)
        texts = ["".join(text for text, _ in content.pieces)]
    else:
        texts = [*map(text_of, content.messages), json.dumps(content.tools, ensure_ascii=False)]
        yield from _notes_on_turns(content, row.rejected)
        yield from _notes_on_templates(row, content, data)
    yield from (f"the text has {look_alike}, tokenized as typed" for look_alike in _look_alikes(texts))
    yield from notes_on_columns(row.fields, data)


def notes_on_columns(fields: RowFields, data: DataSpec) -> Iterator[str]:
    """Yield notes on the columns that the model is not shown, and on those that are mapped but missing."""
    unread = set(fields.unread) - {"id", "task", column_name(data.split_by)}
    files = {name: kind for name in sorted(unread) if (kind := _kind_of_file(fields.values[name]))}
    if "messages" in fields.read:  # such rows carry all kinds of labels, so only what a model might need is named
        unread &= _CONTENT_COLUMNS | files.keys()
    if unread:
        yield f"{_UNREAD}: {_list_names(unread)}"
    for name, kind in files.items():
        yield f"{name[:40]} names {kind}, which the model is not shown unless data.columns.{kind}={name[:40]} is set"
    for name in fields.missing:
        yield f"there is no column {name!r}, which data.columns names"


def _kind_of_file(value: object) -> str | None:
    """Return "images" or "videos" if the value is the name of such a file, or a list that ends with one."""
    end = str(value)[-9:].rstrip("']")
    if IMAGE_SUFFIX.search(end):
        return "images"
    return "videos" if VIDEO_SUFFIX.search(end) else None


def _notes_on_prompt(question: Question, sampling: SamplingPlan) -> Iterator[str]:
    fields = question.row.fields
    if question.unread_answer and sampling.reads_columns:
        yield f"a reward's reference is None, since {question.unread_answer}"
    for name in ("context", "input", "choices") if fields.read.get("prompt") == ["prompt"] else ():
        if name in fields.read and name not in fields.mapped:  # TRL gives these only to the rewards
            yield f"the model is shown {fields.read[name][0]} with the prompt, unless data.columns.{name}= is set"


def _notes_on_turns(content: Conversation, rejected: Conversation | PlainText | None) -> Iterator[str]:
    if any(message["role"] == "user" and is_blank(message["content"]) for message in content.messages):
        yield "a user's turn is empty"
    if any("type" in list(tool)[1:] for tool in content.tools or []):
        yield "a tool's keys do not begin with \"type\", as a client's do, and their order may reach the tokens"
    if content.tools and content.messages[0]["role"] == "system" and "</tools>" in text_of(content.messages[0]):
        yield "the system prompt lists tools, and the chat template lists them again unless data.columns.tools= is set"
    unread = set(content.unread)
    if isinstance(rejected, Conversation):
        unread |= rejected.unread
        if _before_answer(rejected) != _before_answer(content):
            yield "the chosen and rejected sides differ before their last answers, which alone are compared"
    if unread:
        yield f"these keys of a message are not read: {_list_names(unread)}"


def _notes_on_templates(row: ParsedRow, content: Conversation, data: DataSpec) -> Iterator[str]:
    fields, template = row.fields, row.fields.columns.template
    if template and not (content.plain or row.rejected or "messages" in fields.read):
        yield "the prompt template does not apply, so the chat template is used"
    if content.plain and data.tools:
        yield "the prompt template has no place for the tools"
    if template and content.plain and {*template.columns[1:-1]} - QUESTION_NAMES:
        *asked, answer = (f"{{{name}}}" for name in template.columns)
        yield (
            f"the loss starts at {answer}, after {template.texts[-2][-40:]!r}, so {' and '.join(asked)} are given in "
            "the prompt, by eval too; for an answer of several columns, use data.user_template and "
            "data.completion_template"
        )
    for built, unused in fields.columns.turn_templates.items():
        if "messages" in fields.read and BUILT_FROM not in fields.values:
            yield f"the row is already messages, so {unused.key} does not apply unless data.columns.messages= is set"
        elif row.rejected and built == "completion":
            yield f"the row is a pair with its own two answers, so {unused.key} does not apply"


def _before_answer(chat: Conversation) -> tuple[object, ...]:
    return chat.messages[: max(chat.trained, default=0)], chat.images


def _list_names(names: set[str]) -> str:
    return ", ".join(sorted(name[:40] for name in names)[:12])


def _look_alikes(texts: Iterable[str]) -> Iterator[str]:
    """Name the characters that look like others but get different tokens. The text itself is never changed."""
    for text in texts:
        yield from (name for name, pattern in _LOOK_ALIKES.items() if pattern.search(text))
        if not unicodedata.is_normalized("NFC", text):
            yield "accents apart from their letters (not NFC)"
        if text != text.strip(" "):
            yield "spaces at its start or end"
