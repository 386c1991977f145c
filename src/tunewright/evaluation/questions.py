"""Held-out rows: a prompt, and the answer that it should get."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunewright.data.conversation import Conversation, parse_conversation, text_of
from tunewright.errors import DataError


@dataclass(frozen=True)
class Question:
    line: int
    task: str
    prompt: Conversation
    reference: str


def final_answer(text: str) -> str:
    """What follows the reasoning."""
    return text.rpartition("</think>")[2].strip()


def without_answer(conversation: Conversation) -> Conversation:
    if conversation.messages[-1]["role"] != "assistant":
        return conversation
    if len(conversation.messages) == 1:
        raise DataError("it has no question")
    return replace(conversation, messages=conversation.messages[:-1])


def parse_question(row: Any, folder: Path, line: int) -> Question:
    """The reference is the row's "answer", as in the cookbook's test rows, or else its final assistant turn."""
    conversation = parse_conversation(row, folder)
    reference, last = row.get("answer"), conversation.messages[-1]
    if reference is None and last["role"] == "assistant" and "tool_calls" not in last:
        reference = text_of(last)
    if not isinstance(reference, str | int | float) or not final_answer(str(reference)):
        raise DataError('no reference: give an "answer", or end with an assistant turn that is text')
    return Question(line, str(row.get("task") or ""), without_answer(conversation), final_answer(str(reference)))
