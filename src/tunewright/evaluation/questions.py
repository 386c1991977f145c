"""Held-out rows as questions: a prompt, its reference answer, and how many new tokens an answer may take."""

import json
from dataclasses import dataclass, replace

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, text_of
from tunewright.data.encoder import Encoder
from tunewright.data.files import RawRow
from tunewright.data.report import SkippedRow
from tunewright.data.schemas import parse_row
from tunewright.data.sources import DataSource
from tunewright.data.supervision import AnswerStyle
from tunewright.errors import DataError
from tunewright.evaluation.metrics import final_answer, score_text
from tunewright.inference.engine import prompt_of, style_of
from tunewright.training.rewards import RewardRow

DEFAULT_MAX_NEW_TOKENS = 512
_HEADROOM = 1.5  # a right answer may be longer than its reference


@dataclass(frozen=True, eq=False)
class Question:
    line: int
    task: str
    prompt: Conversation
    reference: str  # empty if the row has none, which only a reward can score
    for_reward: RewardRow
    file: str = ""  # the file that `line` is in, if the data has several
    style: AnswerStyle | None = None  # the style of the reference, if the row shows it
    reasoning: str = ""  # what the row has before its reference

    @property
    def answered(self) -> Conversation:
        """The prompt with its reference, which alone carries loss."""
        messages = [*self.prompt.messages, {"role": "assistant", "content": self.reference}]
        return replace(self.prompt, messages=messages, trained=frozenset([len(messages) - 1]))


def read_questions(
    held_out: DataSource, columns: Columns, metric: str, needs_reference: bool = True
) -> tuple[list[Question], list[SkippedRow]]:
    questions, skipped = [], []
    for record in held_out.rows(columns.known):
        try:
            question = parse_question(record, columns, needs_reference)
            score_text(metric, question.reference, "")  # skip an unreadable reference before generating for it
            questions.append(question)
        except DataError as error:
            skipped.append(SkippedRow.of(record.line, record.explain(error), error))
    return questions, skipped


def parse_question(record: RawRow, columns: Columns, needs_reference: bool = True) -> Question:
    """Parse a held-out row. The reference is its "answer" field or, without one, its final assistant turn."""
    row = parse_row(given := record.row(), record.folder, columns)
    prompt, values = prompt_of(row), row.fields.values
    assert isinstance(row.content, Conversation)
    last = row.content.messages[-1]
    reference = values.get("answer") if "messages" in row.fields.read else None
    if reference is None and last["role"] == "assistant" and "tool_calls" not in last:
        reference = text_of(last)
    if isinstance(reference, dict):
        reference = json.dumps(reference, ensure_ascii=False, default=str)
    text = str(reference) if isinstance(reference, str | int | float) else ""
    if not (reference := final_answer(text)) and needs_reference:
        raise DataError('no reference: give an "answer", or end with an assistant turn that is text')
    style = style_of(row) or ("with_reasoning" if END_THINK in text else None)
    turn = f"{last.get('reasoning_content', '')}{END_THINK}{text_of(last)}" if last["role"] == "assistant" else ""
    reasoning = max((one.rpartition(END_THINK)[0].removesuffix(END_THINK) for one in (turn, text)), key=len)
    own = given if isinstance(given, dict) else values
    for_reward = RewardRow.of(row, prompt, {"reference": reference or None} | own)
    return Question(
        record.line, str(values.get("task") or ""), prompt, reference, for_reward, record.file, style, reasoning
    )


def token_limit(
    question: Question,
    requested: int | None,
    encoder: Encoder | None,
    prompt_tokens: int = 0,
    default: int = DEFAULT_MAX_NEW_TOKENS,
) -> int:
    """Return the limit on new tokens for one question.

    The `requested` limit holds unless the reference itself would not fit. Otherwise the limit is doubled until there is
    room for the reference and its reasoning. Doubling leaves few distinct limits, so rows can still share batches.
    For the same reason, a larger `default` is halved until the model's context has room for it.
    """
    least = _count_tokens(question.reference, "", encoder)
    if requested is not None and least <= requested:
        return requested
    limit, context = requested or default, encoder.context if encoder else None
    while not requested and context and prompt_tokens + limit > context and limit > DEFAULT_MAX_NEW_TOKENS:
        limit //= 2
    wanted = _HEADROOM * _count_tokens(question.reference, question.reasoning, encoder)
    while limit < wanted:
        limit *= 2
    if not (context and prompt_tokens):
        return limit
    if prompt_tokens + least > context:
        raise DataError(f"{prompt_tokens} tokens and its reference's {least} exceed the model's {context}")
    return min(limit, context - prompt_tokens)


def _count_tokens(answer: str, reasoning: str, encoder: Encoder | None) -> int:
    """Count an answer's tokens, with its markup and its stop token. Without a tokenizer, each byte counts as one."""
    thought = f"{THINK}{reasoning}{END_THINK}" if reasoning else ""
    if not encoder:
        return len(f"{thought}{answer}".encode(errors="replace")) + 1
    text = f"{thought}{encoder.framing.before_answer}{answer}{encoder.framing.after_answer}"
    text = text.encode(errors="replace").decode()
    return len(encoder.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)) + 1
