"""Answering a server's orders, in the process that has its models."""

import json
import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from tunewright.config.spec import DataSpec
from tunewright.data.conversation import Conversation, parse_conversation, text_of
from tunewright.data.encoder import MAX_TEXT, Encoder, Example
from tunewright.data.files import ConfinedFolder
from tunewright.data.packing import make_micro_batch
from tunewright.data.supervision import Framing
from tunewright.errors import DataError, SpecError, TunewrightError
from tunewright.inference.orders import End, Fault, Files, Order, Piece, Question, Refusal, Sampling
from tunewright.inference.sampling import AnswerReader, Sampler, Transcript
from tunewright.inference.shelf import NoRoom, Shelf, Version, version_of
from tunewright.models import lora
from tunewright.training import hardware

DEFAULT_MAX_TOKENS = 4096
_log = logging.getLogger("tunewright")


class TooLong(DataError):
    """The prompt and its answer would not fit."""


class Host:
    def __init__(self, beside_training: bool) -> None:
        self._device = hardware.choose_device()
        self._shelf = Shelf(self._device, beside_training)
        if beside_training:  # threads that outnumber the cores spend their time waiting for each other
            torch.set_num_threads(max(1, torch.get_num_threads() // 4))

    def answer(self, order: Order, send: Callable[[Piece], None], cancelled: Callable[[], bool]) -> End | Refusal:
        try:
            with (
                hardware.using(self._device, None),
                hardware.explaining_out_of_memory(lambda: "Shorten the prompt, or lower max_tokens."),
            ):
                return self._answer(order.files, order.question, send, cancelled)
        except TunewrightError as error:
            return _refusal(error, order.files)
        except Exception as error:  # a stranger's files may make transformers raise anything
            _log.exception(f"{order.files.name} failed to answer.")
            cause = f"{order.files.name} failed with {type(error).__name__}. The server's log has the cause."
            return Refusal(fault="failure", message=cause)

    def _answer(
        self, files: Files, question: Question, send: Callable[[Piece], None], cancelled: Callable[[], bool]
    ) -> End:
        version, sampling = version_of(files.weights), question.sampling
        encoder = _encoder(version, files.template, json.dumps(question.template_args, sort_keys=True))
        prompt = _encode(encoder, question)
        limits = [_fit(prompt, sampling, encoder.context, "the model's context is")] if encoder.context else []
        loaded = self._shelf.get(version)
        limits.append(_fit(prompt, sampling, self._shelf.most_tokens(loaded), "the free memory holds"))
        sampler, tokens = Sampler(sampling.temperature, sampling.top_p, sampling.seed), list[int]()
        text = Transcript(encoder.decode, sampling.stop, [] if question.prompt is None else prompt.ids.tolist())
        reader = AnswerReader(encoder.framing if question.prompt is None else Framing())

        def choose(logits: Tensor) -> int | None:
            tokens.append(token := sampler.draw(logits))
            if token in encoder.stop_ids:
                return None
            send(Piece(text=reader.add(text.add(token))))
            return None if text.stopped or cancelled() else token

        pack = make_micro_batch([prompt], encoder.media)
        with lora.attached(loaded.model, *loaded.adapter(files.adapter)):
            send(Piece(text="", device=hardware.describe(loaded.model.device)))
            loaded.model.follow(pack, min(limits), choose)
        send(Piece(text=reader.add(text.finish()) + reader.finish()))
        ended = text.stopped or tokens[-1] in encoder.stop_ids
        return End(reason="stop" if ended else "length", prompt_tokens=len(prompt), completion_tokens=len(tokens))


@lru_cache(maxsize=4)
def _encoder(version: Version, template: Path | None, arguments: str) -> Encoder:
    data = DataSpec(template=str(template) if template else None, template_args=json.loads(arguments), confined=True)
    try:
        return Encoder(version[0], data)
    except SpecError as error:
        if "data.template_args" in str(error):
            raise DataError(str(error).replace("data.template_args", "chat_template_kwargs")) from None
        raise


def _encode(encoder: Encoder, question: Question) -> Example:
    if question.prompt is None:
        asked = parse_conversation({"messages": question.messages, "tools": question.tools}, ConfinedFolder())
    else:
        asked = Conversation([{"role": "user", "content": question.prompt}], None, (), frozenset(), plain=True)
    size = sum(len(str(turn | {"content": text_of(turn)})) for turn in asked.messages) + len(str(asked.tools))
    if size > MAX_TEXT:
        raise TooLong(f"The prompt has more than the limit of {MAX_TEXT:,} characters.")
    if not len(prompt := encoder.encode_prompt(asked)):
        raise DataError("the prompt is empty")
    return prompt


def _fit(prompt: Example, sampling: Sampling, limit: int, cause: str) -> int:
    """How many tokens the answer may have."""
    if len(prompt) + (sampling.max_tokens or 1) > limit:
        wanted = f" and max_tokens is {sampling.max_tokens:,}" if sampling.max_tokens else ""
        raise TooLong(f"The prompt has {len(prompt):,} tokens{wanted}, but {cause} {limit:,} tokens in all.")
    return sampling.max_tokens or min(limit - len(prompt), DEFAULT_MAX_TOKENS)


def _refusal(error: TunewrightError, files: Files) -> Refusal:
    """In the words of the request, which knows neither our settings nor our folders."""
    cause = str(error).removeprefix("lora.init: ").removeprefix("data.template: ").rstrip(".")
    for folder in filter(None, (files.adapter, files.weights)):
        cause = cause.replace(str(folder), files.name)
    fault: Fault
    if isinstance(error, TooLong):
        fault = "context_length_exceeded"
    elif isinstance(error, NoRoom):
        fault = "no_room"
    elif isinstance(error, DataError):
        fault, cause = "invalid_request", f"{files.name} cannot take this request: {cause}"
    else:
        fault, cause = "unusable_model", f"{files.name} cannot answer: {cause}"
    return Refusal(fault=fault, message=f"{cause}.")
