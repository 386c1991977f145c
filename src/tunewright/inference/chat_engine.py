"""The chat worker's engine. It keeps models loaded, and streams the answers of a model and its adapter in one batch."""

import json
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

import torch

from tunewright.config.spec import Spec
from tunewright.data.conversation import Conversation, parse_conversation, text_of
from tunewright.data.encoder import MAX_TEXT, Encoder, Example
from tunewright.data.files import ConfinedFolder
from tunewright.data.packing import make_micro_batch
from tunewright.data.supervision import Framing
from tunewright.errors import DataError, ModelError, RunError, SpecError, TunewrightError
from tunewright.inference.chat_messages import (
    Call,
    Failure,
    Finished,
    GenerateRequest,
    GenerationInput,
    ModelFiles,
    SamplingParams,
    TextDelta,
    TokenLogprob,
)
from tunewright.inference.engine import load_to_answer, sample_rng
from tunewright.inference.trained import is_merged, read_media_settings
from tunewright.models import lora
from tunewright.models.base import Model
from tunewright.models.generation import AnswerText, Completion, Request, Sampling, Scheduler, Transcript
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.plan.search import CPU_MICRO_BATCH_TOKENS
from tunewright.training import hardware
from tunewright.training.warm_start import read_adapter

_SHARE_BESIDE_TRAINING = 1 / 3  # of the memory that is free, since a job may not have reached its peak
_GPU_TOKENS = 8192  # the weights are quantized if they would leave room for fewer
_MOST_SEQUENCES = 64  # in a batch
ModelVersion = tuple[Path, frozenset[tuple[str, int, int]]]
DEFAULT_MAX_TOKENS = 4096
_log = logging.getLogger("tunewright")
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_BATCH_TOO_LARGE = Failure(code="no_room", message="This request's batch ran out of memory. Ask again.")


class InsufficientMemory(RunError):
    """The model does not fit in the memory that is free now."""


def version_of(folder: Path) -> ModelVersion:
    """Identify a folder by its files' sizes and times, since a model may be deleted and another put in its place."""
    files = (file for file in folder.iterdir() if file.is_file())
    return folder, frozenset((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


@dataclass
class LoadedModel:
    model: Model
    weight_bytes: int
    token_bytes: int
    _adapter: Path | None = None  # the folder of the one that is attached

    def attach(self, folder: Path) -> None:
        """Attach an adapter in place of any other. It stays, since a request for the base can do without it."""
        if folder != self._adapter:
            factors, scale = read_adapter(folder, self.model.lora_targets())
            self._adapter = None
            lora.detach(self.model)
            lora.attach(self.model, factors, scale)
            self._adapter = folder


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

    def scheduler(self, loaded: LoadedModel, poll: Callable[[], Request | None]) -> Scheduler:
        return loaded.model.scheduler(poll, _MOST_SEQUENCES, self._spare_bytes, loaded.token_bytes)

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


class ContextTooLong(DataError):
    """The prompt and its answer would not fit."""


class ChatEngine:
    def __init__(self, beside_training: bool) -> None:
        self._device = hardware.choose_device()
        self._models = ModelCache(self._device, beside_training)
        if beside_training:  # threads that outnumber the cores spend their time waiting for each other
            torch.set_num_threads(max(1, torch.get_num_threads() // 4))

    def answer(self, waiting: deque[Call]) -> None:
        """Answer the first call, and those that follow it or arrive meanwhile, for as long as they can join it."""
        if (first := waiting.popleft()).close_if_cancelled():
            return
        with _reporting_failure(calls := [first]), hardware.using(self._device, None):
            version = version_of(first.request.files.weights)
            accepted = [self._accept(first, version)]
            loaded = self._models.get(version)

            def can_join(files: ModelFiles) -> bool:
                is_alike = files.weights == version[0] and all(files.can_join(call.request.files) for call in calls)
                return is_alike and _is_current(version)

            def poll() -> Request | None:
                calls[:] = [call for call in calls if not call.ended]
                while not accepted and waiting and can_join(waiting[0].request.files):
                    if not (call := waiting.popleft()).close_if_cancelled():
                        with _reporting_failure([call]):
                            accepted.append(self._accept(call, version))
                            calls.append(call)
                return accepted.pop().begin(hardware.describe(self._device)) if accepted else None

            for _ in loaded.model.complete(self._models.scheduler(loaded, poll)):
                pass

    def _accept(self, call: Call, version: ModelVersion) -> "Reply":
        """Check a request, and load its model and adapter if need be."""
        question, sampling = call.request.input, call.request.input.sampling
        encoder = _encoder(version, _data_settings(call.request))
        prompt = _encode(encoder, question)
        in_context = _max_new_tokens(prompt, sampling, encoder.context or sys.maxsize, "the model's context is")
        fitting = self._models.max_tokens(loaded := self._models.get(version))
        in_memory = _max_new_tokens(prompt, sampling, fitting, "the free memory holds")
        if adapter := call.request.files.adapter:
            loaded.attach(adapter)
        return Reply(call, encoder, prompt, min(in_context, in_memory))


class Reply:
    """Turns a request's tokens into messages, as they are generated."""

    def __init__(self, call: Call, encoder: Encoder, prompt: Example, max_tokens: int) -> None:
        question, asked = call.request.input, call.request.input.sampling
        self._call, self._encoder, self._asked = call, encoder, asked
        before, framing = ([], encoder.framing) if question.prompt is None else (prompt.ids.tolist(), Framing())
        self._texts = [AnswerText(Transcript(encoder.decode, asked.stop, before), framing) for _ in range(asked.n)]
        self._unfinished, self._prompt_tokens, self._completion_tokens = asked.n, len(prompt), 0
        self._prompt, self._max_tokens = make_micro_batch([prompt], encoder.media), max_tokens
        self._rngs = [sample_rng(asked.seed, prompt, choice) for choice in range(asked.n)]

    def begin(self, device: str) -> Request:
        """Tell the server that the request is accepted, and return it in the form that a model takes."""
        call, asked, stop_ids = self._call, self._asked, self._encoder.stop_ids
        sampling = Sampling(asked.temperature, asked.top_p, asked.top_k, asked.logprobs or 0)
        completions = [
            Completion(self._max_tokens, stop_ids, sampling, rng, partial(self._on_token, choice), self._on_error)
            for choice, rng in enumerate(self._rngs)
        ]
        call.send(TextDelta(text="", device=device))
        return Request(self._prompt, completions, call.request.files.adapter is not None, call.close_if_cancelled)

    def _on_token(self, choice: int, completion: Completion) -> None:
        call = self._call
        if call.close_if_cancelled() or call.ended:
            completion.done = True
            return
        has_logprob = self._asked.logprobs is not None and not completion.has_stop_token
        logprob = self._logprob_of(completion) if has_logprob else None
        call.send(TextDelta(text=self._texts[choice].read(completion), choice=choice, logprob=logprob))
        self._completion_tokens += 1
        self._unfinished -= completion.done
        if not self._unfinished:
            reasons = ["stop" if text.finished else "length" for text in self._texts]
            counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._completion_tokens}
            call.send(Finished(reasons=reasons, **counts))

    def _on_error(self, error: ModelError) -> None:
        self._call.send(_failure_of(error, self._call.request.files))

    @cached_property
    def _word(self) -> list[int]:
        return self._encoder.tokenizer.encode("a", add_special_tokens=False)

    def _logprob_of(self, completion: Completion) -> TokenLogprob:
        def spelled(token: int, logprob: float) -> TokenLogprob:
            """Some tokenizers drop the space that a text begins with, so the token is decoded after a word."""
            text = self._encoder.decode([*self._word, token]).removeprefix(self._encoder.decode(self._word))
            return TokenLogprob(token=text, logprob=max(logprob, _LEAST_LOGPROB))

        chosen = spelled(completion.tokens[-1], completion.logprobs[-1])
        chosen.likeliest = [spelled(*pair) for pair in completion.likeliest]
        return chosen


@contextmanager
def _reporting_failure(calls: list[Call]) -> Iterator[None]:
    """End those calls that are still open with any error in the block."""
    name = calls[0].request.files.name
    try:
        with hardware.explaining_out_of_memory(lambda: "Shorten the prompt, or lower max_tokens."):
            yield
    except Exception as error:  # a user's files may make transformers raise anything
        if not isinstance(error, TunewrightError):
            _log.exception(f"{name} failed to answer.")
        still_open = [call for call in calls if not call.ended]
        is_shared = isinstance(error, RunError) and len(still_open) > 1  # no one request is at fault
        for call in still_open:
            call.send(_BATCH_TOO_LARGE if is_shared else _failure_of(error, call.request.files))


def _is_current(version: ModelVersion) -> bool:
    with suppress(OSError):
        return version_of(version[0]) == version
    return False


def _data_settings(request: GenerateRequest) -> str:
    """Return, as JSON, the settings with which a request is encoded as its model's training rows were."""
    files = request.files
    prompting = {"template": files.template and str(files.template), "template_args": request.input.template_args}
    return json.dumps(read_media_settings(files.adapter or files.weights) | prompting, sort_keys=True)


@lru_cache(maxsize=4)
def _encoder(version: ModelVersion, settings: str) -> Encoder:
    data = Spec().updated({"data": json.loads(settings) | {"confined": True}}).data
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


def _failure_of(error: Exception, files: ModelFiles) -> Failure:
    """Describe an error in the request's terms, without our settings and folders."""
    if not isinstance(error, TunewrightError):
        cause = f"{files.name} failed with {type(error).__name__}. The server's log has the cause."
        return Failure(code="failure", message=cause)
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
