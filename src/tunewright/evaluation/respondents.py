"""The two things that can answer an evaluation's questions: our own engine, and a server."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tunewright.data.encoder import Encoder, Example
from tunewright.data.images import open_images, pixel_digest
from tunewright.errors import DataError, ModelError
from tunewright.evaluation.journal import key_for
from tunewright.evaluation.limits import Limits
from tunewright.evaluation.questions import Question
from tunewright.evaluation.server import Server
from tunewright.inference.engine import Engine
from tunewright.inference.generation import Answer


class Local:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine, self._limits, self._prompts = engine, limits, dict[Question, Example]()
        self.limits: dict[Question, int] = {}  # on new tokens, for each question that was accepted
        self.sides = ["base", "model"] if engine.trained else ["model"]

    def accept(self, question: Question) -> str:
        """A key for the prompt; an error if it cannot be answered."""
        self._engine.max_new_tokens = self._limits.usual
        prompt = self._prompts[question] = self._engine.encode(question.prompt, question.style)
        self.limits[question] = self._limits.of(question, self._engine.encoder, len(prompt))
        return key_for(prompt.ids.tolist(), prompt.image_digest)

    def identity(self, side: str) -> object:
        return self._engine.base_identity

    def answer(self, side: str, questions: Sequence[Question]) -> Iterator[tuple[int, Answer]]:
        for limit in sorted({self.limits[question] for question in questions}, reverse=True):
            self._engine.max_new_tokens = limit
            places = [place for place, question in enumerate(questions) if self.limits[question] == limit]
            answers = self._engine.answer([self._prompts[questions[place]] for place in places], tuned=side == "model")
            yield from ((places[index], answer) for index, answer in answers)


class Remote:
    def __init__(self, engine: Engine, limits: Limits, url: str, model: str, base: str | None) -> None:
        self._engine, self._limits, self._server = engine, limits, Server(url)
        self.limits: dict[Question, int] = {}
        self._names = {"base": base or "", "model": model}
        self.sides = ["base", "model"] if base else ["model"]

    def accept(self, question: Question) -> str:
        if (prompt := question.prompt).plain:
            raise DataError("data.prompt_template joins it as plain text, and a server is only asked in chat")
        self.limits[question] = self._limits.of(question, self._encoder)
        return key_for(
            prompt.messages, prompt.tools, pixel_digest(open_images(prompt.images)), self._arguments(question)
        )

    def identity(self, side: str) -> object:
        return self._server.url, self._names[side]

    def answer(self, side: str, questions: Sequence[Question]) -> Iterator[tuple[int, Answer]]:
        name, pool = self._names[side], ThreadPoolExecutor(self._engine.batch_size)
        try:
            ask = partial(self._server.answer, name)
            asked = {pool.submit(ask, q.prompt, self._arguments(q), self.limits[q]): n for n, q in enumerate(questions)}
            yield from ((asked[request], request.result()) for request in as_completed(asked))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _encoder(self) -> Encoder | None:
        """Only from a folder here, since a server's name for its model need not be one on the hub."""
        with suppress(ModelError):
            return self._engine.encoder if Path(self._engine.spec.model.path).expanduser().is_dir() else None
        return None

    def _arguments(self, question: Question) -> dict[str, Any]:
        return self._engine.spec.data.template_args | self._engine.arguments(question.style)
