"""The messages that the service and its chat worker exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter


class ModelFiles(BaseModel):
    name: str  # what errors call the model
    weights: Path
    adapter: Path | None = None
    template: Path | None = None  # in place of the one beside the weights

    def can_join(self, other: "ModelFiles") -> bool:
        """Whether one batch can answer for both. It holds one model's weights, and at most one adapter."""
        return self.weights == other.weights and len({self.adapter, other.adapter} - {None}) <= 1


class SamplingParams(BaseModel):
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    n: int = 1
    logprobs: int | None = None  # with each token's log-probability, report so many of the likeliest tokens
    stop: list[str] = []


class GenerationInput(BaseModel):
    prompt: str | None = None  # to be continued as it is; otherwise `messages` are answered
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = {}
    sampling: SamplingParams = SamplingParams()


class GenerateRequest(BaseModel):
    files: ModelFiles
    input: GenerationInput


class TokenLogprob(BaseModel):
    token: str
    logprob: float
    likeliest: list["TokenLogprob"] = []


class TextDelta(BaseModel):
    """New text, possibly empty, for each token. The first has none, and says that the request is accepted."""

    text: str
    choice: int = 0  # which of the request's `n` answers it belongs to
    logprob: TokenLogprob | None = None
    device: str | None = None  # in the first: what the model runs on


class Finished(BaseModel):
    reasons: list[Literal["stop", "length"]]  # for each answer
    prompt_tokens: int
    completion_tokens: int


class Failure(BaseModel):
    code: Literal["invalid_request", "context_length_exceeded", "unusable_model", "no_room", "failure"]
    message: str


WorkerMessage = TextDelta | Finished | Failure


BROKEN_OFF = Failure(code="invalid_request", message="The request broke off.")


WORKER_MESSAGE = TypeAdapter[WorkerMessage](WorkerMessage)


@dataclass
class Call:
    """A request in the worker, with the way to reply to it."""

    request: GenerateRequest
    deliver: Callable[[WorkerMessage], None]
    cancelled: bool = False
    ended: bool = False

    def close_if_cancelled(self) -> bool:
        if cancelled := self.cancelled:
            self.send(BROKEN_OFF)
        return cancelled

    def send(self, message: WorkerMessage) -> None:
        """Deliver a message, unless the closing one has been sent."""
        if not self.ended:
            self.ended = not isinstance(message, TextDelta)
            self.deliver(message)
