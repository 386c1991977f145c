"""The child process in which the service runs models, and the messages that the two exchange.

The server imports this module for the messages, so only `main` may import torch.
"""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter

from tunewright.runs.child import Channel, collect_less, connect_to_parent

CANCEL = "cancel"  # sent in place of a request, to stop the one before it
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
    seed: int | None = None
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


class TextDelta(BaseModel):
    """New text, possibly empty, for each token. The first has none, and says that the request is accepted."""

    text: str
    device: str | None = None  # in the first: what the model runs on


class Finished(BaseModel):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


class Failure(BaseModel):
    code: Literal["invalid_request", "context_length_exceeded", "unusable_model", "no_room", "failure"]
    message: str


WorkerMessage = TextDelta | Finished | Failure
WORKER_MESSAGE = TypeAdapter[WorkerMessage](WorkerMessage)


def main() -> None:
    """Answer the server's requests one at a time, until it closes the channel."""
    collect_less()
    server = connect_to_parent()
    with suppress(OSError):  # when memory runs out, Linux should kill this process and not a job
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests = SimpleQueue[tuple[Any, threading.Event]]()
    threading.Thread(target=_listen, args=[server, requests], daemon=True).start()

    from tunewright.inference.model_cache import ChatEngine

    def send(message: WorkerMessage) -> None:
        server.send(message.model_dump(mode="json"))

    engine = ChatEngine(beside_training=BESIDE_TRAINING in sys.argv)
    while True:
        request, cancelled = requests.get()
        send(engine.answer(GenerateRequest.model_validate(request), send, cancelled.is_set))


def _listen(server: Channel, requests: SimpleQueue[tuple[Any, threading.Event]]) -> None:
    """Read in a thread, so that a cancellation or the server's exit is noticed during generation."""
    cancelled = threading.Event()
    for message in server:
        if message == CANCEL:
            cancelled.set()
        else:
            cancelled = threading.Event()
            requests.put((message, cancelled))
    os._exit(0)


if __name__ == "__main__":
    main()
