"""Reading the held-out questions, and how many new tokens an answer to each may take."""

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.columns import Columns
from tunewright.data.encoder import Encoder
from tunewright.data.metrics import score_text
from tunewright.data.questions import Question, parse_question
from tunewright.data.report import SkippedRow
from tunewright.data.sources import DataSource
from tunewright.errors import DataError

DEFAULT_MAX_NEW_TOKENS = 512
_HEADROOM = 1.5  # a right answer may be longer than its reference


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
