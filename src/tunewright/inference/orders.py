"""What a server and the process that runs its models say to each other, a line of JSON at a time. No torch here."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter

CANCEL = b"cancel\n"  # in place of an order: it ends the one before
BESIDE_TRAINING = "--beside-training"
VLLM_FOLDER = "vllm"  # within a job's PEFT export: the same adapter in vLLM's layout

Fault = Literal["invalid_request", "context_length_exceeded", "unusable_model", "no_room", "failure"]


class Files(BaseModel):
    name: str  # as errors call the model
    weights: Path
    adapter: Path | None = None
    template: Path | None = None  # in place of the one beside the weights


class Sampling(BaseModel):
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: list[str] = []


class Question(BaseModel):
    prompt: str | None = None  # to be continued as it is; otherwise `messages` are answered
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = {}
    sampling: Sampling = Sampling()


class Order(BaseModel):
    files: Files
    question: Question


class Piece(BaseModel):
    """The first is empty, and says that the order is accepted. Then there is one for each token, empty or not."""

    text: str
    device: str | None = None  # in the first: what the model runs on


class End(BaseModel):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


class Refusal(BaseModel):
    fault: Fault
    message: str


Report = Piece | End | Refusal
REPORT = TypeAdapter[Report](Report)
