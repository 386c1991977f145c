"""Which of a row's columns holds what: by the names that other tools document, or by `data.columns`."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tunewright.config.spec import DataSpec
from tunewright.data.files.record import column_name
from tunewright.data.prompt_template import PromptTemplate, TurnTemplate
from tunewright.data.values import as_text, is_switch, turns_asked, turns_in
from tunewright.errors import DataError, SpecError

Mapped = Mapping[str, str | tuple[str, ...]]

_NAMES = {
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
    "page": ("page",),
}
QUESTION = ("context", "prompt", "input")  # the fields of the user's turn, in its order
QUESTION_NAMES = {name for field in (*QUESTION, "system", "history", "choices", "text") for name in _NAMES[field]}
# The fields that a template takes the place of, by the field that it builds.
_REPLACED = {"prompt": (*QUESTION, "choices", "text"), "completion": ("completion", "text")}
# A template may quote these fields' columns, and they still do their usual work.
_QUOTABLE = ("prompt", "input", "images", "page")


class Columns:
    """The settings that say how a row is read."""

    def __init__(self, mapped: Mapped, data: DataSpec | None = None, *, pairs: bool = False) -> None:
        """A field is mapped to a column, to several whose texts are joined, or to none, so that it is not read.

        `data` gives the templates, and the system prompt and tools for conversations that have none of their own.
        With `pairs`, a row that can be read as a preference pair is one.
        """
        data = data or DataSpec()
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
            nearest = (meant or difflib.get_close_matches(field, _NAMES, n=1, cutoff=0))[0]
            raise SpecError(f"data.columns.{field} is unknown. Did you mean {nearest}? There are {', '.join(_NAMES)}.")
        self.mapped = {
            field: [column_name(name) for name in (names.split(",") if isinstance(names, str) else names) if name]
            for field, names in mapped.items()
        }
        self._refuse_conflicts()
        self.templated = {name for template in self.turn_templates.values() for name in template.columns}
        self.known = self.templated.union(
            *self.mapped.values(), *_NAMES.values(), self.template.columns if self.template else ()
        )

    @classmethod
    def of(cls, data: DataSpec, mapped: Mapped | None = None, *, pairs: bool = False) -> Self:
        return cls(data.columns if mapped is None else mapped, data, pairs=pairs)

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


class Fields:
    """One row's values by field. It remembers which columns were read, so that the others can be named.

    What a turn template builds counts as a mapped field. A row of messages is never changed by one.
    """

    def __init__(self, row: Mapping[Any, Any], columns: Columns) -> None:
        self.values: dict[str, Any] = {}
        for key, value in row.items():
            if (name := column_name(key)) in self.values and name in columns.known:
                raise DataError(f"two columns are named {name!r}, in different cases")
            self.values[name] = value
        self.columns, self.read = columns, dict[str, list[str]]()
        self.mapped = {field: list(map(self._column_for, names)) for field, names in columns.mapped.items()}
        if list(self.values) == ["messages"]:  # as `ask` sends it, whatever the training rows were like
            self.mapped.pop("messages", None)
        self.missing = [name for names in self.mapped.values() for name in names if name not in self.values]
        taken = {name for names in self.mapped.values() for name in names}
        self._names = {field: [n for n in names if n not in taken] for field, names in _NAMES.items()} | self.mapped
        self._names["reasoning"] = [name for name in self._names["reasoning"] if not is_switch(self.values.get(name))]
        self.built: dict[str, str] = {}  # what each turn template made of the row; empty if its columns are
        if columns.turn_templates and not self._is_messages():
            self._apply_templates()

    @property
    def tools(self) -> Any:
        return self.one("tools") or self.columns.tools

    @property
    def listing(self) -> str:
        return ", ".join(name[:40] for name in list(self.values)[:12]) or "no columns"

    @property
    def unread(self) -> frozenset[str]:
        read = {name for names in self.read.values() for name in names}
        return frozenset(name for name, value in self.values.items() if name not in read and not is_blank(value))

    def require_mapped(self) -> None:
        """A held-out file may be messages, which need no mapping, and only some rows may have an image."""
        for field in () if self.has("messages") else ("messages", "prompt", "completion", "text"):
            for name in self.mapped.get(field, []):
                if name not in self.values:
                    raise DataError(f"data.columns.{field} names {name!r}, but the row has {self.listing}")

    def has(self, field: str) -> bool:
        """Whether a column for it is there, even an empty one."""
        return field in self.built or any(name in self.values for name in self._names.get(field, ()))

    def holds(self, field: str) -> bool:
        return bool(self.built.get(field) or self.names(field))

    def holds_mapped(self, field: str) -> bool:
        return (field in self.mapped or field in self.built) and self.holds(field)

    def is_off(self, field: str) -> bool:
        """Whether it is mapped to no column."""
        return self.mapped.get(field) == []

    def names(self, field: str) -> list[str]:
        """Its columns that are not blank."""
        return [name for name in self._names[field] if not is_blank(self.values.get(name))]

    def peek(self, field: str) -> list[Any]:
        """The values of those columns, which does not count as reading them."""
        return [self.values[name] for name in self.names(field)]

    def take(self, field: str) -> list[Any]:
        """Its values that are not blank: at most one, unless it is mapped to several columns."""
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
        """Its values as one text. Messages are never written out as JSON."""
        values = self.take(field)
        if any(turns_in([value]) or (field in QUESTION and turns_asked(value)) for value in values):
            raise DataError(
                f"its {field} holds messages, where text should be; "
                "map that column alone, with data.columns.messages=NAME or data.columns.prompt=NAME"
            )
        return as_text(values)

    def lacks(self, name: str, template: TurnTemplate) -> str:
        return f"{template.key} names {name!r}, but the row has {self.listing}"

    def _column_for(self, name: str) -> str:
        """In a mapping, `chosen` and `rejected` stand for the sides of a pair under any of their names."""
        others = _NAMES[name] if name in ("chosen", "rejected") else ()
        return next((column for column in others if column in self.values), name)

    def _is_messages(self) -> bool:
        """A column called "conversation" that a template names may be a transcript in plain text."""
        return any(
            name not in self.columns.templated or turns_in([self.values[name]]) for name in self.names("messages")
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
        """The field is empty if all of its `own` columns are, whatever other text the template has."""
        for name in template.columns:
            if name not in self.values:
                raise DataError(self.lacks(name, template))
            if turns_in([self.values[name]]):
                raise DataError(f"{template.key} names {name!r}, which holds messages, not text")
        self.built[field] = "" if all(is_blank(self.values[name]) for name in own) else template.fill(self.values)
        self.read[field] = list(dict.fromkeys(template.columns))
        self._names |= {replaced: [] for replaced in _REPLACED[field] if field == "prompt" or replaced == field}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))
