"""Rows as questions for a model to answer: a prompt, its reference answer, and what a reward is told of the row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

from tunewright.data.chat_template import END_THINK
from tunewright.data.columns import ANSWER_NAMES, Columns, is_blank
from tunewright.data.conversation import Conversation, Message, as_text, prompt_messages_in, text_of
from tunewright.data.files import ImageRoot, RawRow, column_name
from tunewright.data.metrics import final_answer
from tunewright.data.schemas import GYM_REQUEST, ParsedRow, parse_row
from tunewright.data.supervision import AnswerStyle, styles_of
from tunewright.errors import DataError, ExcludedRow


@dataclass(frozen=True)
class RewardRow:
    """What a reward is told about the row that was answered."""

    prompt: str | list[Message]  # text if the row's own prompt is, as in TRL
    columns: Mapping[str, Any]

    @classmethod
    def of(cls, row: ParsedRow, prompt: Conversation, columns: Mapping[str, Any]) -> Self:
        read, values = row.fields.read, row.fields.values
        is_chat = "messages" in read or any(prompt_messages_in(values.get(name)) for name in read.get("prompt", ()))
        return cls(prompt.messages if is_chat else text_of(prompt.messages[-1]), columns)


@dataclass(frozen=True, eq=False)
class Question:
    line: int
    task: str
    prompt: Conversation
    reference: str  # empty if the row has none, which only a reward can score
    for_reward: RewardRow
    row: ParsedRow
    file: str = ""  # the file that `line` is in, if the data has several
    style: AnswerStyle | None = None  # the style of the reference, if the row shows it
    reasoning: str = ""  # what the row has before its reference
    unread_answer: str = ""  # why the row's answer is not its reference

    @property
    def answered(self) -> Conversation:
        """The prompt with its reference, which alone carries loss."""
        messages = [*self.prompt.messages, {"role": "assistant", "content": self.reference}]
        return replace(self.prompt, messages=messages, trained=frozenset([len(messages) - 1]))


def parse_question(record: RawRow, columns: Columns, needs_reference: bool = True, confined: bool = False) -> Question:
    """The reference is the "answer" beside the row's messages or, without one, its final assistant turn."""
    row, unread_answer = _parse(given := record.row(), record.image_root(confined), columns, needs_reference)
    prompt, values = prompt_of(row), row.fields.values
    assert isinstance(row.content, Conversation)
    last = row.content.messages[-1]
    reference = values.get("answer") if "messages" in row.fields.read else None
    if is_blank(reference):
        reference = text_of(last) if last["role"] == "assistant" and "tool_calls" not in last else ""
    text = as_text([reference]) if isinstance(reference, str | int | float | Decimal | dict) else ""
    if not (reference := final_answer(text)) and needs_reference:
        raise DataError('no reference: give an "answer", or end with an assistant turn that is text')
    style = style_of(row) or ("with_reasoning" if END_THINK in text else None)
    turn = f"{last.get('reasoning_content', '')}{END_THINK}{text_of(last)}" if last["role"] == "assistant" else ""
    reasoning = max((one.rpartition(END_THINK)[0].removesuffix(END_THINK) for one in (turn, text)), key=len)
    own = given if isinstance(given, dict) else values
    for_reward = RewardRow.of(row, prompt, {"reference": reference or None} | own)
    task = "" if ["task"] in row.fields.read.values() else str(values.get("task") or "")  # it may be the prompt
    return Question(record.line, task, prompt, reference, for_reward, row, record.file, style, reasoning, unread_answer)


def _parse(given: Any, folder: ImageRoot, columns: Columns, needs_reference: bool) -> tuple[ParsedRow, str]:
    """A reward function gets every column, so a row whose answer is unclear is read without it, with the reason."""
    if needs_reference or not isinstance(given, dict):
        return parse_row(given, folder, columns), ""
    names = {*map(column_name, given)}
    unanswered = {} if {"messages", GYM_REQUEST} & names else {"completion": None}
    try:
        return parse_row(given if "completion" in names else given | unanswered, folder, columns), ""
    except ExcludedRow:
        raise
    except DataError as error:
        others = {name: value for name, value in given.items() if column_name(name) not in ANSWER_NAMES}
        return parse_row(others | unanswered, folder, columns), str(error)


def prompt_of(row: ParsedRow) -> Conversation:
    """Return the row's conversation without its final assistant turn."""
    if not isinstance(conversation := row.content, Conversation):
        raise DataError("it is plain text, with no question")
    if conversation.messages[-1]["role"] != "assistant":
        return conversation
    if len(conversation.messages) == 1:
        raise DataError("it has no question")
    return replace(conversation, messages=conversation.messages[:-1])


def style_of(row: ParsedRow) -> AnswerStyle | None:
    """Return the style of the row's final assistant turn, if it ends with one."""
    if not isinstance(conversation := row.content, Conversation) or conversation.messages[-1]["role"] != "assistant":
        return None
    return styles_of(replace(conversation, trained=frozenset([len(conversation.messages) - 1]))).pop()
