"""The public `Chat`: a conversation of several turns with a model that is loaded once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunewright.data.chat_template import END_THINK
from tunewright.data.columns import Columns
from tunewright.data.questions import prompt_of
from tunewright.data.schemas import parse_row
from tunewright.errors import DataError, SpecError
from tunewright.inference.engine import Answer, Decoding, Engine, RunOrModel
from tunewright.models.generation import Sampling
from tunewright.runs.folder import Step

_PLANNED_TOKENS = 8192  # the length of a conversation for which the weights leave room


class Chat:
    """A conversation with a run or a model. `system` replaces a run's own system prompt."""

    def __init__(
        self,
        model: RunOrModel,
        *,
        step: Step = None,
        base: str | Path | None = None,
        system: str | None = None,
        max_new_tokens: int = 512,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> None:
        self.messages: list[dict[str, Any]] = []  # the turns so far, which the caller may edit
        self._system = [{"role": "system", "content": system}] if system else []
        self._decoding, self._max_new_tokens = Decoding(Sampling(temperature, top_p), seed=seed), max_new_tokens
        self._open = partial(Engine, model, step, max_new_tokens, 1, base)
        self._engine, self._tuned = self._open(), True

    @property
    def tuned(self) -> bool:
        """Whether the tuned model answers, or else the run's base. Only a full fine-tune is loaded again to switch."""
        return self._tuned

    @tuned.setter
    def tuned(self, tuned: bool) -> None:
        if not (tuned or self._engine.trained):
            raise SpecError("Only a run has a base to switch to, and this is a model.")
        if self._tuned and not (tuned or self._engine.shares_weights):
            self._engine = self._open()
        self._tuned = tuned

    def load(self) -> None:
        """Load the model now, which the first turn otherwise does."""
        engine = self._engine
        longest = min(engine.encoder.context or _PLANNED_TOKENS, _PLANNED_TOKENS)
        with engine.loaded(longest, tuned=engine.shares_weights or self._tuned):
            pass

    def send(
        self,
        text: str,
        *,
        images: Sequence[str | Path] = (),
        videos: Sequence[str | Path] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Answer:
        """Answer the user's next turn, giving `on_text` each piece as it comes. A turn that fails is forgotten."""
        engine, question = self._engine, self._engine.user_turn(text, images, videos)
        try:
            row = {"messages": [*self._system, *self.messages, question]}
            prompt = engine.encode(prompt_of(parse_row(row, Path.cwd(), Columns.of(engine.spec.data))))
        except DataError as error:
            raise DataError(f"The conversation cannot take this turn: {error}.") from None
        self.load()
        decoding = replace(self._decoding, on_text=on_text)
        ((_, answer),) = engine.answer([prompt], self._max_new_tokens, tuned=self._tuned, decoding=decoding)
        if said := answer.text.rpartition(END_THINK)[2].strip():  # as a server's clients do, it drops the reasoning
            self.messages += [question, {"role": "assistant", "content": said}]
        return answer
