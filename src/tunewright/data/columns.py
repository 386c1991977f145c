"""Mapping a row's columns to fields such as the prompt and the completion, and reading its labels and loss masks.

A field's column is found by the names that other tools use, by `data.columns`, or is built from several by a template.
"""

import difflib
import glob
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from string import Formatter
from typing import Any, Literal, Self

from tunewright.config.spec import DataSpec
from tunewright.data.conversation import (
    as_flag,
    as_json,
    as_list,
    as_text,
    is_reasoning_switch,
    messages_in,
    parse_structure,
    prompt_messages_in,
    role_of,
)
from tunewright.data.files import column_name
from tunewright.errors import DataError, ExcludedRow, SpecError

MAX_COLUMNS = 32
_JSON_START = re.compile(r'\{\s*"|\[\s*["{]')
_Context = Literal["text", "JSON string", "JSON value"]
ColumnMapping = Mapping[str, str | tuple[str, ...]]
_NAMES = {  # each field, and the column names that stand for it
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "context": ("context", "article"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user_prompt", "message_1"),
    "input": ("input",),
    "choices": ("choices",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "completion": (
        *("completion", "output", "response", "answer", "solution", "summary"),
        *("generation", "corrected", "revision", "message_2"),
    ),
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "label": ("label", "kto_tag"),
    "loss_mask": ("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
    "text": ("text", "segments"),
    "tools": ("tools", "functions"),
    "images": ("images", "image", "image_path", "image_url", "pdf"),
    "videos": ("videos", "video", "video_path"),
    "page": ("page",),
}
QUESTION = ("context", "prompt", "input")  # the fields of the user's turn, in its order
MEDIA = ("images", "videos")
QUESTION_NAMES = {name for field in (*QUESTION, "system", "history", "choices", "text") for name in _NAMES[field]}
ANSWER_NAMES = {*_NAMES["completion"]}
# The fields that a template takes the place of, by the field that it builds.
_REPLACED = {"prompt": (*QUESTION, "choices", "text"), "completion": ("completion", "text")}
# A template may quote these fields' columns, and they still do their usual work.
_QUOTABLE = ("prompt", "input", "images", "videos", "page")
_CLASSES = {"labels", "label_text", "class", "category", "sentiment", "intent", "target"}
MASK_NAMES = {"mask", "weight", "sample_weight", "train", "loss"}  # columns that may or may not be loss masks


# Templates that join columns


@dataclass(frozen=True)
class PromptTemplate:
    """`data.prompt_template`: joins columns into a prompt and its answer as plain text, with no chat template."""

    texts: tuple[str, ...]  # before each column, and after the last
    columns: tuple[str, ...]  # the last is the answer

    @classmethod
    def parse(cls, template: str, key: str = "data.prompt_template") -> Self:
        """Parse a template such as NeMo's `{prompt} {completion}`. `key` names the setting in errors."""
        texts, columns = _split_template(template, key)
        if not 2 <= len(columns) <= MAX_COLUMNS or {"completion", columns[-1]} & {*columns[:-1]}:
            raise SpecError(
                f"{key} should name 2 to {MAX_COLUMNS} columns, with the answer last and only once, "
                "as in '{prompt} {completion}'."
            )
        return cls(texts, columns)

    def join(self, values: Mapping[str, Any]) -> tuple[str, str | None]:
        """Return the prompt and any answer. Spaces between them go with the answer, as they do in tokens."""
        *asking, answering = self.columns
        for name in asking:
            if name not in values:
                raise DataError(f"it has no {name!r}, which the prompt template names")
        *before, between, after = self.texts
        said = {name: "" if values.get(name) is None else as_text([values[name]]) for name in self.columns}
        prompt = "".join(text + said[name] for text, name in zip(before, asking, strict=True)) + between.rstrip(" ")
        spaces = between.removeprefix(between.rstrip(" "))
        return prompt, spaces + said[answering] + after if said[answering].strip() else None


@dataclass(frozen=True)
class TurnTemplate:
    """`data.user_template` or `data.completion_template`: builds one message, keeping any JSON in it valid."""

    key: str  # the setting
    texts: tuple[str, ...]  # before each column, and after the last
    columns: tuple[str, ...]
    contexts: tuple[_Context, ...]  # what surrounds each column

    @classmethod
    def parse(cls, template: str, key: str) -> Self:
        texts, columns = _split_template(template, key)
        if not 1 <= len(columns) <= MAX_COLUMNS:
            raise SpecError(f"{key} should name 1 to {MAX_COLUMNS} columns in braces, as in 'Ticket: {{Body}}'.")
        sample = "1".join(texts)  # a 1 is valid JSON both inside and outside a string
        spans = list(_json_spans(sample))
        if re.match(r'\s*\{\s*"', sample) and not (spans and not sample[: spans[0].start].strip()):
            raise SpecError(f"{key} begins as a JSON object, but is not valid JSON. Check its quotes and commas.")
        offsets = (end - 1 for end in accumulate(len(text) + 1 for text in texts[:-1]))
        return cls(key, texts, columns, tuple(_context_at(sample, spans, offset) for offset in offsets))

    def fill(self, values: Mapping[str, Any]) -> str:
        """Build the text from `values`, which must have each of the template's columns."""
        said = (self._written(name, values[name], at) for name, at in zip(self.columns, self.contexts, strict=True))
        return "".join(text + value for text, value in zip(self.texts, [*said, ""], strict=True))

    def could_build(self, text: str) -> bool:
        """Return whether some values of the columns give this text, apart from any whitespace around it."""
        return fnmatchcase(text.strip(), "*".join(map(glob.escape, self.texts)).strip())

    def _written(self, name: str, value: Any, context: _Context) -> str:
        text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else as_text([value])
        if context == "JSON string":
            return as_json(text)[1:-1]
        if context == "JSON value":
            try:
                json.loads(text := text.strip() or "null", parse_constant=int)  # int refuses NaN and Infinity
            except ValueError:
                raise DataError(
                    f"its {name!r} is not a JSON value; for text, put double quotes around that column in {self.key}"
                ) from None
        return text


def _split_template(template: str, key: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the texts around the columns, and the columns. A name in braces is never formatted or indexed."""
    texts, columns = [""], []
    try:
        for text, name, layout, conversion in Formatter().parse(template):
            texts[-1] += text
            if name is not None:
                if layout or conversion or not name.strip():
                    raise ValueError("braces should hold only a column's name")
                texts.append("")
                columns.append(column_name(name))
    except ValueError as error:
        raise SpecError(f"{key}: {error}. For a brace itself, write it twice.") from None
    return tuple(texts), tuple(columns)


def _json_spans(text: str) -> Iterator[range]:
    """Yield the span of each JSON object or list in the text, which may stand in a sentence or a code fence."""
    end = 0
    while found := _JSON_START.search(text, end):
        try:
            end = json.JSONDecoder().raw_decode(text, found.start())[1]
        except (ValueError, RecursionError):
            end = found.start() + 1
        else:
            yield range(found.start(), end)


def _context_at(text: str, spans: list[range], offset: int) -> _Context:
    for span in spans:
        if offset in span:
            quotes = re.sub(r"\\.", "", text[span.start : offset]).count('"')
            return "JSON string" if quotes % 2 else "JSON value"
    return "text"


# Fields


class Columns:
    """The settings that say how a row is read."""

    def __init__(
        self, mapped: ColumnMapping, data: DataSpec | None = None, *, pairs: bool = False, optional: Sequence[str] = ()
    ) -> None:
        """`mapped` gives a field one column, several whose texts are joined, or none so that it is not read.

        `data` gives the templates, and the system prompt and tools for conversations that have none of their own. With
        `pairs`, a row that can be read as a preference pair is read as one. In a row that lacks the mapped columns of
        an `optional` field, that field is found by its usual names.
        """
        data, self.optional = data or DataSpec(), optional
        self.system, self.tools, self.pairs = data.system, list(data.tools), pairs
        self.template = PromptTemplate.parse(data.prompt_template) if data.prompt_template else None
        self.turn_templates = {
            field: TurnTemplate.parse(template, key)
            for field, key, template in (
                ("prompt", "data.user_template", data.user_template),
                ("completion", "data.completion_template", data.completion_template),
            )
            if template
        }
        if field := min(mapped.keys() - _NAMES.keys(), default=None):
            meant = [name for name, names in _NAMES.items() if field in names]
            hint = "".join(
                f" Did you mean {name}?" for name in meant or difflib.get_close_matches(field, _NAMES, 1, 0.75)
            )
            raise SpecError(f"data.columns.{field} is unknown.{hint} There are {', '.join(_NAMES)}.")
        self.mapped = {
            field: [column_name(name) for name in (names.split(",") if isinstance(names, str) else names) if name]
            for field, names in mapped.items()
        }
        self._refuse_conflicts()
        self.media = {name for field in MEDIA for name in self.mapped.get(field, _NAMES[field])}  # may hold those
        self.templated = {name for template in self.turn_templates.values() for name in template.columns}
        self.known = self.templated.union(
            *self.mapped.values(), *_NAMES.values(), self.template.columns if self.template else ()
        )

    @classmethod
    def of(cls, data: DataSpec, *, pairs: bool = False) -> Self:
        return cls(data.columns, data, pairs=pairs)

    def _refuse_conflicts(self) -> None:
        if self.template and self.system:
            raise SpecError(
                "data.prompt_template makes plain text, which has no place for data.system. "
                "Write the system prompt into the template, or use data.user_template in its place."
            )
        for built, template in self.turn_templates.items():
            if self.template:
                raise SpecError(
                    f"data.prompt_template makes plain text, and {template.key} makes a turn of a chat. Remove one."
                )
            if field := next(filter(self.mapped.get, _REPLACED[built]), None):
                raise SpecError(
                    f"{template.key} and data.columns.{field} both say what the {built} is. "
                    "Remove the mapping, and name its columns in the template."
                )


class RowFields:
    """One row's values by field. It records which columns were read, so that the others can be reported.

    A field that a `TurnTemplate` builds counts as mapped. Templates never change a row that is already messages.
    """

    def __init__(self, row: Mapping[Any, Any], columns: Columns) -> None:
        self.values: dict[str, Any] = {}
        for key, value in row.items():
            if (name := column_name(key)) in self.values and name in columns.known:
                raise DataError(f"two columns are named {name!r}, in different cases")
            self.values[name] = value
        self.columns = columns
        self.read: dict[str, list[str]] = {}  # the columns that each field was read from
        self.mapped = {field: list(map(self._column_for, names)) for field, names in columns.mapped.items()}
        if list(self.values) == ["messages"]:  # as `ask` sends it, whatever the training rows were like
            self.mapped.pop("messages", None)
        self.missing = [name for names in self.mapped.values() for name in names if name not in self.values]
        for field in columns.optional:
            if (names := self.mapped.get(field)) and self.values.keys().isdisjoint(names):
                del self.mapped[field]
        taken = {name for names in self.mapped.values() for name in names}
        self._names = {field: [n for n in names if n not in taken] for field, names in _NAMES.items()} | self.mapped
        self._names["reasoning"] = [
            name for name in self._names["reasoning"] if not is_reasoning_switch(self.values.get(name))
        ]
        self.built: dict[str, str] = {}  # the text that each template built; empty if its columns are
        if columns.turn_templates and not self._is_messages():
            self._apply_templates()

    @property
    def listing(self) -> str:
        return ", ".join(name[:40] for name in list(self.values)[:12]) or "no columns"

    @property
    def unread(self) -> frozenset[str]:
        read = {name for names in self.read.values() for name in names}
        return frozenset(name for name, value in self.values.items() if name not in read and not is_blank(value))

    def require_mapped(self) -> None:
        """Refuse a row that lacks an essential mapped column. Messages need no mapping, and images are optional."""
        for field in () if self.has("messages") else ("messages", "prompt", "completion", "text"):
            for name in self.mapped.get(field, []):
                if name not in self.values:
                    raise DataError(f"data.columns.{field} names {name!r}, but the row has {self.listing}")

    def has(self, field: str) -> bool:
        """Return whether the field has a column, even a blank one."""
        return field in self.built or any(name in self.values for name in self._names.get(field, ()))

    def holds(self, field: str) -> bool:
        """Return whether the field has a value that is not blank."""
        return bool(self.built.get(field) or self.names(field))

    def holds_mapped(self, field: str) -> bool:
        return (field in self.mapped or field in self.built) and self.holds(field)

    def is_off(self, field: str) -> bool:
        """Return whether the field is mapped to no column."""
        return self.mapped.get(field) == []

    def names(self, field: str) -> list[str]:
        """Return the field's columns that are not blank."""
        return [name for name in self._names[field] if not is_blank(self.values.get(name))]

    def peek(self, field: str) -> list[Any]:
        """Return the field's values without recording them as read."""
        return [self.values[name] for name in self.names(field)]

    def take(self, field: str) -> list[Any]:
        """Read the field's values that are not blank. There is at most one, unless it is mapped to several columns."""
        if field in self.built:
            return [self.built[field]] if self.built[field] else []
        names = self.names(field)
        if field not in self.mapped:
            if any(self.values[name] != self.values[names[0]] for name in names[1:]):
                choice = f"data.columns.{field}={names[0]}"
                raise DataError(f"{' and '.join(names)} could each be the {field}; choose, as in {choice}")
            names = names[:1]
        if names:
            self.read[field] = names
        return [self.values[name] for name in names]

    def one(self, field: str) -> Any:
        if len(values := self.take(field)) > 1:
            raise DataError(f"data.columns.{field} must name one column")
        return values[0] if values else None

    def text(self, field: str) -> str:
        """Read the field's values as one text. Messages are refused, and never written out as JSON."""
        values = self.take(field)
        if any(messages_in([value]) or (field in QUESTION and prompt_messages_in(value)) for value in values):
            raise DataError(
                f"its {field} holds messages, where text should be; "
                "map that column alone, with data.columns.messages=NAME or data.columns.prompt=NAME"
            )
        return as_text(values)

    def lacks(self, name: str, template: TurnTemplate) -> str:
        return f"{template.key} names {name!r}, but the row has {self.listing}"

    def _column_for(self, name: str) -> str:
        """Resolve a mapped name. `chosen` and `rejected` stand for a pair's answers under any of their names."""
        others = _NAMES[name] if name in ("chosen", "rejected") else ()
        return next((column for column in others if column in self.values), name)

    def _is_messages(self) -> bool:
        """Return whether the row is messages. A "conversation" that a template names may be a plain transcript."""
        return any(
            name not in self.columns.templated or messages_in([self.values[name]]) for name in self.names("messages")
        )

    def _apply_templates(self) -> None:
        templates = self.columns.turn_templates
        for field in _NAMES.keys() - self.mapped.keys() - {*_QUOTABLE}:
            self._names[field] = [name for name in self._names[field] if name not in self.columns.templated]
        if template := templates.get("prompt"):
            self._build("prompt", template, template.columns)
        if template := templates.get("completion"):
            asked = {*self.read.get("prompt", ()), *(name for field in _QUOTABLE for name in self.names(field))}
            own = [name for name in template.columns if name not in asked] or list(template.columns)
            if any(name in self.values for name in own):  # a row with none of them is a question
                self._build("completion", template, own)
            elif self.holds("completion") or any(difflib.get_close_matches(n, self.unread, 1, 0.8) for n in own):
                raise DataError(self.lacks(own[0], template))

    def _build(self, field: str, template: TurnTemplate, own: Sequence[str]) -> None:
        """Fill a field from its template. It is empty if all its `own` columns are, whatever the template's text."""
        for name in template.columns:
            if name not in self.values:
                raise DataError(self.lacks(name, template))
            if messages_in([self.values[name]]):
                raise DataError(f"{template.key} names {name!r}, which holds messages, not text")
        self.built[field] = "" if all(is_blank(self.values[name]) for name in own) else template.fill(self.values)
        self.read[field] = list(dict.fromkeys(template.columns))
        self._names |= {replaced: [] for replaced in _REPLACED[field] if field == "prompt" or replaced == field}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


# Labels and loss masks


def check_label(fields: RowFields, may_be_class: bool) -> None:
    """Leave out a row whose KTO label marks its answer as bad, and refuse a label whose meaning is unclear."""
    if not (names := [name for name in fields.names("label") if name in fields.unread]):
        return
    name = names[0]
    label = fields.values[name]
    # The KTO labels of TRL and ms-swift are true or false, beside `prompt` and `completion` or beside messages.
    is_trl = (fields.read.get("prompt"), fields.read.get("completion")) == (["prompt"], ["completion"])
    is_kto = str(label).strip().lower() in ("true", "false") and (is_trl or "messages" in fields.read)
    if not ("label" in fields.mapped or name == "kto_tag" or is_kto):
        is_topic = "messages" in fields.read and as_flag(label) is None and not str(label).lstrip("-").isdigit()
        if may_be_class and not is_topic:
            raise DataError(
                "its label may be a class, or may say whether the answer is good; set data.columns.label= to learn "
                "every answer, or data.columns.label=label to leave out those labelled false or 0"
            )
        return
    if (good := as_flag(fields.one("label"))) is None:
        raise DataError("its label must be true or false, or 0 or 1; to ignore labels, set data.columns.label=")
    if not good:
        raise ExcludedRow(
            "its label is false, which marks an answer to avoid; to ignore labels, set data.columns.label="
        )


def class_column(fields: RowFields) -> str | None:
    """Return the column that seems to hold a class. Names such as "category" count only beside a lone text."""
    if labels := fields.names("label"):
        return labels[0]
    others = fields.unread - {"text", "id", "idx"}
    return min(others) if others and others <= _CLASSES and not fields.is_off("label") else None


def apply_loss_mask(turns: list[Any], fields: RowFields) -> list[Any]:
    """Take the loss off the messages that the row's mask excludes. It has a flag per row, message or answer."""
    if "messages" in fields.read and "loss_mask" not in fields.mapped:
        _check_other_masks(fields)
    if (given := fields.one("loss_mask")) is None:
        return turns
    is_list = isinstance(given, list) or str(given).startswith("[")
    flags = [as_flag(flag) for flag in (as_list(parse_structure(given, "its loss mask")) if is_list else [given])]
    answers = [index for index, turn in enumerate(turns) if role_of(turn) == "assistant"]
    if None in flags or (is_list and len(flags) not in (len(turns), len(answers))):
        raise DataError(
            "its loss mask must be a 0 or a 1 for the row, for each message or for each answer; "
            "to ignore it, set data.columns.loss_mask="
        )
    if not any(flags):
        raise ExcludedRow("its loss mask leaves nothing to learn; to ignore it, set data.columns.loss_mask=")
    indices = answers if len(flags) == len(answers) else range(len(flags))
    masked = {index for index, flag in zip(indices, flags, strict=True) if not flag and index in answers}
    return [turn | {"weight": 0} if index in masked else turn for index, turn in enumerate(turns)]


def _check_other_masks(fields: RowFields) -> None:
    """Refuse a column beside messages that may be a loss mask, under a name that has other meanings too."""
    for name in sorted(fields.unread & MASK_NAMES):
        value = fields.values[name]
        if name == "mask" and isinstance(value, str) and not value.startswith("["):  # NeMo's roles that have no loss
            roles = {role_of({"role": role}) for role in value.split(",")}
            if "assistant" in roles:
                raise DataError(
                    "its mask leaves out the assistant's turns, and no others can be learned; "
                    "to learn them anyway, set data.columns.loss_mask="
                )
            if "user" in roles:
                fields.read["loss_mask"] = [name]
        elif isinstance(value, list) or str(value).startswith("[") or as_flag(value) is False:
            raise DataError(
                f"its {name} column may say what is not to be learned; set data.columns.loss_mask={name} "
                "if 0 or false means no loss, or data.columns.loss_mask= to ignore it"
            )
