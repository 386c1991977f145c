"""Held-out rows: a prompt, and the answer that it should get."""

from dataclasses import dataclass, replace

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, text_of
from tunewright.data.files import RawRow
from tunewright.data.schemas import ParsedRow, parse_row
from tunewright.data.supervision import AnswerStyle, styles_of
from tunewright.errors import DataError


@dataclass(frozen=True, eq=False)
class Question:
    line: int
    task: str
    prompt: Conversation
    reference: str
    file: str = ""  # which `line` is in, if the data has several
    style: AnswerStyle | None = None  # in which the reference is written, if the row shows that
    reasoning: str = ""  # that the row has before its reference


def final_answer(text: str) -> str:
    """What follows the reasoning."""
    return text.rpartition(END_THINK)[2].strip()


def scored_part(answer: str) -> str:
    """Reasoning that is never closed is no answer either."""
    return "" if (text := final_answer(answer)).startswith(THINK) else text


def prompt_of(row: ParsedRow) -> Conversation:
    """Without a final assistant turn."""
    if not isinstance(conversation := row.content, Conversation):
        raise DataError("it is plain text, with no question")
    if conversation.messages[-1]["role"] != "assistant":
        return conversation
    if len(conversation.messages) == 1:
        raise DataError("it has no question")
    return replace(conversation, messages=conversation.messages[:-1])


def style_of(row: ParsedRow) -> AnswerStyle | None:
    """That of its final assistant turn, if it has one."""
    if not isinstance(conversation := row.content, Conversation) or conversation.messages[-1]["role"] != "assistant":
        return None
    return styles_of(replace(conversation, trained=frozenset([len(conversation.messages) - 1]))).pop()


def parse_question(record: RawRow, columns: Columns) -> Question:
    """The reference is the row's "answer", as in the cookbook's test rows, or else its final assistant turn."""
    row = parse_row(record.row(), record.folder, columns)
    prompt, values = prompt_of(row), row.fields.values
    assert isinstance(row.content, Conversation)
    reference, last = values.get("answer") if "messages" in row.fields.read else None, row.content.messages[-1]
    if reference is None and last["role"] == "assistant" and "tool_calls" not in last:
        reference = text_of(last)
    if not isinstance(reference, str | int | float) or not final_answer(str(reference)):
        raise DataError('no reference: give an "answer", or end with an assistant turn that is text')
    style = style_of(row) or ("with_reasoning" if END_THINK in str(reference) else None)
    written = f"{last.get('reasoning_content', '')}{END_THINK}{text_of(last)}" if last["role"] == "assistant" else ""
    reasoning = max(
        (text.rpartition(END_THINK)[0].removesuffix(END_THINK) for text in (written, str(reference))), key=len
    )
    task = str(values.get("task") or "")
    return Question(record.line, task, prompt, final_answer(str(reference)), record.file, style, reasoning)
