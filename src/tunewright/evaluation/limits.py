"""How many new tokens an answer may take. A row whose reference does not fit could never be answered rightly."""

from dataclasses import dataclass

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.encoder import Encoder
from tunewright.errors import DataError
from tunewright.evaluation.questions import Question

_USUAL = 512
_ROOM = 1.5  # a right answer may be put at greater length than its reference


@dataclass(frozen=True)
class Limits:
    asked: int | None  # the user's own limit, which yields only to a reference that it would cut off

    @property
    def usual(self) -> int:
        return _USUAL if self.asked is None else self.asked

    def of(self, question: Question, encoder: Encoder | None, prompt_tokens: int = 0) -> int:
        """The usual limit, doubled as often as the reference needs, so that rows still share their batches."""
        least = _tokens(question.reference, "", encoder)
        if self.asked is not None and least <= self.asked:
            return self.asked
        limit, wanted = self.usual, _ROOM * _tokens(question.reference, question.reasoning, encoder)
        while limit < wanted:
            limit *= 2
        if not (encoder and encoder.context and prompt_tokens):
            return limit
        if prompt_tokens + least > encoder.context:
            raise DataError(f"{prompt_tokens} tokens and its reference's {least} exceed the model's {encoder.context}")
        return min(limit, encoder.context - prompt_tokens)


def _tokens(answer: str, reasoning: str, encoder: Encoder | None) -> int:
    """With the template's markup and the token that ends the turn. Without a tokenizer, each byte counts as one."""
    thought = f"{THINK}{reasoning}{END_THINK}" if reasoning else ""
    if not encoder:
        return len(f"{thought}{answer}".encode(errors="replace")) + 1
    text = f"{thought}{encoder.framing.before_answer}{answer}{encoder.framing.after_answer}"
    return (
        len(
            encoder.tokenizer.backend_tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
        )
        + 1
    )
