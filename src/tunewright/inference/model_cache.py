"""The chat worker's loaded models, and the engine that answers requests with them."""

import json
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from tunewright.config.spec import DataSpec, Spec
from tunewright.data.conversation import Conversation, parse_conversation, text_of
from tunewright.data.encoder import MAX_TEXT, Encoder, Example
from tunewright.data.files import ConfinedFolder
from tunewright.data.packing import make_micro_batch
from tunewright.data.supervision import Framing
from tunewright.errors import DataError, RunError, SpecError, TunewrightError
from tunewright.inference.chat_worker import (
    Failure,
    Finished,
    GenerateRequest,
    GenerationInput,
    ModelFiles,
    SamplingParams,
    TextDelta,
)
from tunewright.inference.engine import load_to_answer
from tunewright.inference.sampling import AnswerReader, Sampler, Transcript
from tunewright.inference.trained import is_merged
from tunewright.models import lora
from tunewright.models.base import Model
from tunewright.models.lora import Factors
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.plan.search import CPU_MICRO_BATCH_TOKENS
from tunewright.training import hardware
from tunewright.training.warm_start import read_adapter

DEFAULT_MAX_TOKENS = 4096
_log = logging.getLogger("tunewright")
_SHARE_BESIDE_TRAINING = 1 / 3  # of the memory that is free, since a job may not have reached its peak
_GPU_TOKENS = 8192  # the weights are quantized if they would leave room for fewer
ModelVersion = tuple[Path, frozenset[tuple[str, int, int]]]


class ContextTooLong(DataError):
    """The prompt and its answer would not fit."""


class InsufficientMemory(RunError):
    """The model does not fit in the memory that is free now."""


class ChatEngine:
    def __init__(self, beside_training: bool) -> None:
        self._device = hardware.choose_device()
        self._models = ModelCache(self._device, beside_training)
        if beside_training:  # threads that outnumber the cores spend their time waiting for each other
            torch.set_num_threads(max(1, torch.get_num_threads() // 4))

    def answer(
        self, request: GenerateRequest, send: Callable[[TextDelta], None], cancelled: Callable[[], bool]
    ) -> Finished | Failure:
        """Generate an answer, passing its text to `send` as it comes, and return the closing message."""
        try:
            with (
                hardware.using(self._device, None),
                hardware.explaining_out_of_memory(lambda: "Shorten the prompt, or lower max_tokens."),
            ):
                return self._answer(request, send, cancelled)
        except TunewrightError as error:
            return _failure_of(error, request.files)
        except Exception as error:  # a user's files may make transformers raise anything
            _log.exception(f"{request.files.name} failed to answer.")
            cause = f"{request.files.name} failed with {type(error).__name__}. The server's log has the cause."
            return Failure(code="failure", message=cause)

    def _answer(
        self, request: GenerateRequest, send: Callable[[TextDelta], None], cancelled: Callable[[], bool]
    ) -> Finished:
        files, question = request.files, request.input
        version, sampling = version_of(files.weights), question.sampling
        encoder = _encoder(version, files.template, json.dumps(question.template_args, sort_keys=True))
        prompt = _encode(encoder, question)
        in_context = _max_new_tokens(prompt, sampling, encoder.context or sys.maxsize, "the model's context is")
        loaded = self._models.get(version)
        in_memory = _max_new_tokens(prompt, sampling, self._models.max_tokens(loaded), "the free memory holds")
        sampler, tokens = Sampler(sampling.temperature, sampling.top_p, sampling.seed), list[int]()
        text = Transcript(encoder.decode, sampling.stop, [] if question.prompt is None else prompt.ids.tolist())
        reader = AnswerReader(encoder.framing if question.prompt is None else Framing())

        def choose(logits: Tensor) -> int | None:
            tokens.append(token := sampler.draw(logits))
            if token in encoder.stop_ids:
                return None
            send(TextDelta(text=reader.add(text.add(token))))
            return None if text.stopped or cancelled() else token

        batch = make_micro_batch([prompt], encoder.media)
        with lora.attached(loaded.model, *loaded.adapter(files.adapter)):
            send(TextDelta(text="", device=hardware.describe(loaded.model.device)))
            loaded.model.follow(batch, min(in_context, in_memory), choose)
        send(TextDelta(text=reader.add(text.finish()) + reader.finish()))
        ended = text.stopped or tokens[-1] in encoder.stop_ids
        return Finished(reason="stop" if ended else "length", prompt_tokens=len(prompt), completion_tokens=len(tokens))


@lru_cache(maxsize=4)
def _encoder(version: ModelVersion, template: Path | None, arguments: str) -> Encoder:
    data = DataSpec(template=str(template) if template else None, template_args=json.loads(arguments), confined=True)
    try:
        return Encoder(version[0], data)
    except SpecError as error:
        if "data.template_args" in str(error):
            raise DataError(str(error).replace("data.template_args", "chat_template_kwargs")) from None
        raise


def _encode(encoder: Encoder, question: GenerationInput) -> Example:
    if question.prompt is None:
        asked = parse_conversation({"messages": question.messages, "tools": question.tools}, ConfinedFolder())
    else:
        asked = Conversation([{"role": "user", "content": question.prompt}], None, (), frozenset(), plain=True)
    size = sum(len(str(turn | {"content": text_of(turn)})) for turn in asked.messages) + len(str(asked.tools))
    if size > MAX_TEXT:
        raise ContextTooLong(f"The prompt has more than the limit of {MAX_TEXT:,} characters.")
    if not len(prompt := encoder.encode_prompt(asked)):
        raise DataError("the prompt is empty")
    return prompt


def _max_new_tokens(prompt: Example, sampling: SamplingParams, limit: int, cause: str) -> int:
    """Return how many tokens the answer may have, or raise `ContextTooLong` if the request does not fit in `limit`."""
    if len(prompt) + (sampling.max_tokens or 1) > limit:
        wanted = f" and max_tokens is {sampling.max_tokens:,}" if sampling.max_tokens else ""
        raise ContextTooLong(f"The prompt has {len(prompt):,} tokens{wanted}, but {cause} {limit:,} tokens in all.")
    return sampling.max_tokens or min(limit - len(prompt), DEFAULT_MAX_TOKENS)


def _failure_of(error: TunewrightError, files: ModelFiles) -> Failure:
    """Describe an error in the request's terms, without our settings and folders."""
    cause = str(error).removeprefix("lora.init: ").removeprefix("data.template: ").rstrip(".")
    for folder in filter(None, (files.adapter, files.weights)):
        cause = cause.replace(str(folder), files.name)
    if isinstance(error, ContextTooLong):
        return Failure(code="context_length_exceeded", message=f"{cause}.")
    if isinstance(error, InsufficientMemory):
        return Failure(code="no_room", message=f"{cause}.")
    if isinstance(error, DataError):
        return Failure(code="invalid_request", message=f"{files.name} cannot take this request: {cause}.")
    return Failure(code="unusable_model", message=f"{files.name} cannot answer: {cause}.")


def version_of(folder: Path) -> ModelVersion:
    """Identify a folder by its files' sizes and times, since a model may be deleted and another put in its place."""
    files = (file for file in folder.iterdir() if file.is_file())
    return folder, frozenset((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


@dataclass
class LoadedModel:
    model: Model
    weight_bytes: int
    token_bytes: int
    _adapters: dict[Path, tuple[Factors, float]] = field(default_factory=dict)  # the latest only

    def adapter(self, folder: Path | None) -> tuple[Factors, float]:
        if folder and folder not in self._adapters:
            self._adapters = {folder: read_adapter(folder, self.model.lora_targets())}
        return self._adapters[folder] if folder else ({}, 1.0)


class ModelCache:
    """Keeps the last two models loaded if they fit, so that a base and a fully tuned model can be asked in turn."""

    def __init__(self, device: torch.device, beside_training: bool) -> None:
        self._device, self._beside_training = device, beside_training
        self._spec = Spec().updated({"train.mtp_weight": 0, "train.device": device.type, "train.recompute": "full"})
        self._dtype = hardware.choose_dtype(self._spec.train, device)
        self._loaded: dict[ModelVersion, LoadedModel] = {}  # the latest last
        self._spare_bytes = 0

    def get(self, version: ModelVersion) -> LoadedModel:
        loaded = self._loaded.pop(version) if version in self._loaded else self._load(version[0])
        self._loaded[version] = loaded
        return loaded

    def max_tokens(self, loaded: LoadedModel) -> int:
        """Return how many tokens of prompt and answer fit in the remaining memory."""
        return self._spare_bytes // loaded.token_bytes

    def _load(self, folder: Path) -> LoadedModel:
        model = open_model(folder, self._spec, self._device)
        size = model.weight_bytes(model.stored_format(), self._dtype)
        self._loaded = dict(list(self._loaded.items())[-1:])
        if self._loaded and 2 * size > self._usable_bytes():
            self._loaded.clear()
        room = self._usable_bytes()
        lack = f"its weights take {size / GIB:.1f} GiB, and {room / GIB:.1f} GiB"
        if self._beside_training:
            lack = f"Training holds every device, and the model does not fit beside it on the CPU: {lack} can be spared"
        else:
            lack = f"The model does not fit on the {hardware.describe(self._device)}: {lack} is free"
        on_cpu = self._device.type == "cpu"
        if on_cpu and size > room:  # quantizing them there would make answers too slow
            raise InsufficientMemory(f"{lack}.")
        try:
            tokens = CPU_MICRO_BATCH_TOKENS if on_cpu else _GPU_TOKENS
            spec = self._spec.updated("model.weights=bf16") if is_merged(folder, model) else self._spec
            plan = load_to_answer(model, spec, self._device, self._dtype, room, tokens)
        except SpecError:
            raise InsufficientMemory(f"{lack}, which leaves too little for a prompt.") from None
        self._spare_bytes = plan.spare_bytes(0)
        cached = model.cache_bytes(self._dtype, 2) - model.cache_bytes(self._dtype, 1)  # for each further token
        return LoadedModel(model.eval(), size, max(plan.token_bytes, cached))

    def _usable_bytes(self) -> int:
        free, held = hardware.free_bytes(self._device), sum(one.weight_bytes for one in self._loaded.values())
        return int(_SHARE_BESIDE_TRAINING * (free + held)) - held if self._beside_training else free
