"""The child process in which the service runs models, and the messages that the two exchange.

The server imports this module for the messages, so only `main` may import torch.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

from pydantic import BaseModel, TypeAdapter

from tunewright.runs.child import Channel, collect_less, connect_to_parent

BESIDE_TRAINING = "--beside-training"


class ModelFiles(BaseModel):
    name: str  # what errors call the model
    weights: Path
    adapter: Path | None = None
    template: Path | None = None  # in place of the one beside the weights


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
WORKER_MESSAGE = TypeAdapter[WorkerMessage](WorkerMessage)


@dataclass
class Call:
    """A request in the worker, with the way to reply to it."""

    request: GenerateRequest
    deliver: Callable[[WorkerMessage], None]
    cancelled: bool = False
    ended: bool = False

    def send(self, message: WorkerMessage) -> None:
        self.ended = not isinstance(message, TextDelta)
        self.deliver(message)


def main() -> None:
    """Answer the server's requests, until it closes the channel."""
    collect_less()
    server = connect_to_parent()
    with suppress(OSError):  # when memory runs out, Linux should kill this process and not a job
        Path("/proc/self/oom_score_adj").write_text("1000")
    waiting, arrived = deque[Call](), threading.Event()
    threading.Thread(target=_listen, args=[server, waiting, arrived], daemon=True).start()

    from tunewright.inference.chat_engine import ChatEngine

    engine = ChatEngine(beside_training=BESIDE_TRAINING in sys.argv)
    while arrived.wait():
        arrived.clear()
        while waiting:
            engine.answer(waiting)


def _listen(server: Channel, waiting: deque[Call], arrived: threading.Event) -> None:
    """Read in a thread, so that a new request, a cancellation or the server's exit is noticed during generation.

    Every line, in either direction, is a request's number and a message. The server sends None to cancel.
    """
    calls = WeakValueDictionary[int, Call]()

    def reply(number: int, message: WorkerMessage) -> None:
        server.send([number, message.model_dump(mode="json")])

    try:
        for number, request in server:
            if request:
                calls[number] = new = Call(GenerateRequest.model_validate(request), partial(reply, number))
                waiting.append(new)
                arrived.set()
            elif call := calls.get(number):
                call.cancelled = True
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
