"""Answers from a run or a model, with no server."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunewright.data.conversation import parse_conversation
from tunewright.data.encoder import Encoder, Example
from tunewright.errors import DataError, SpecError
from tunewright.evaluation.generation import Answer, answer
from tunewright.models import lora
from tunewright.models.families import open_model
from tunewright.plan import memory
from tunewright.runs.folder import Run
from tunewright.spec import hub
from tunewright.spec.job import Spec
from tunewright.worker import hardware
from tunewright.worker.preflight import storage_bytes
from tunewright.worker.trained import Trained


def generate(
    model: Run | Spec | str | Path,
    rows: Iterable[Mapping[str, Any]],
    *,
    max_new_tokens: int = 256,
    batch_size: int = 16,
) -> list[Answer]:
    """Answer each chat row greedily. A final assistant turn is taken for the reference, and left out of the prompt.

    `model` is a run, a model's folder or hub id, or a spec that names a model and how to load it.
    """
    if max_new_tokens < 1 or batch_size < 1:
        raise SpecError("max_new_tokens and batch_size must be at least 1.")
    if isinstance(model, str | Path):
        model = Run(model) if Run(model).exists() else Spec().updated({"model.path": model})
    trained = Trained.open(model) if isinstance(model, Run) else None
    spec = model.spec if isinstance(model, Run) else model
    encoder = Encoder(hub.locate(spec.model, weights=False), spec.data)
    if not (prompts := [_prompt(encoder, row, number) for number, row in enumerate(rows, start=1)]):
        return []

    device = hardware.choose_device("auto" if trained and spec.train.device == "cuda" else spec.train.device)
    dtype = hardware.choose_dtype(spec.train, device)
    spec = spec.updated({"train.mtp_weight": 0, "train.device": device.type, "train.recompute": "full"})
    network = trained.base(device)[1] if trained else open_model(hub.locate(spec.model, weights=True), spec, device)
    footprint = memory.Footprint(storage_bytes(spec, network, dtype), network.token_bytes(dtype, False), 0)
    longest = max(map(len, prompts)) + max_new_tokens
    storage = memory.choose(spec, footprint, hardware.free_bytes(device), longest, longest).storage
    with hardware.explaining_out_of_memory("Lower batch_size."):
        network.load(storage, dtype, device)
        if trained:
            lora.attach(network, trained.answering_factors, spec.lora.scale)
        return answer(network, encoder, prompts, max_new_tokens, batch_size)


def _prompt(encoder: Encoder, row: Mapping[str, Any], number: int) -> Example:
    try:
        conversation = parse_conversation(dict(row) if isinstance(row, Mapping) else row, Path.cwd())
        if conversation.messages[-1]["role"] == "assistant":
            conversation = replace(conversation, messages=conversation.messages[:-1])
        return encoder.encode_prompt(conversation)
    except DataError as error:
        raise DataError(f"Row {number}: {error}.") from None
