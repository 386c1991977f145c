"""A run or a model, ready to answer in this process."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data.conversation import Conversation
from tunewright.data.dataset import arguments_for
from tunewright.data.encoder import Encoder, Example
from tunewright.data.supervision import AnswerStyle
from tunewright.errors import DataError, SpecError
from tunewright.inference.generation import Answer, answer
from tunewright.inference.trained import Trained, read_row_settings
from tunewright.models.base import Model
from tunewright.models.registry import open_model
from tunewright.plan import search
from tunewright.runs.folder import Run, Step
from tunewright.training import hardware, identity
from tunewright.training.planning import describe_offloading, plan_generation

Subject = Run | Spec | str | Path  # a run, a model's folder or hub id, or a spec that names a model

_BATCH_SIZE = 16  # if none is given, on a CPU or a server
_MOST_ROWS = 512  # and on a GPU, if they fit
_ROOM_FOR_WEIGHTS = 0.85
_log = logging.getLogger("tunewright")


class Engine:
    """Nothing is read until it is needed. One load serves both sides: the base first, then the trained model."""

    def __init__(
        self, subject: Subject, step: Step, max_new_tokens: int, batch_size: int | None, base: str | Path | None = None
    ) -> None:
        """Without a `batch_size`, a GPU takes as many rows at once as fit. `base` is where a run's base is now."""
        if max_new_tokens < 1 or (batch_size is not None and batch_size < 1):
            raise SpecError("The limit on new tokens and the batch size must be at least 1.")
        styles: Collection[str] = ()
        if isinstance(subject, str | Path):
            if any((Path(subject) / name).exists() for name in ("adapter.safetensors", "adapter_config.json")):
                raise SpecError(f"{subject} holds only adapters. Name their run, with --step N for a checkpoint.")
            subject, styles = (Run(subject), ()) if Run(subject).exists() else read_row_settings(subject)
        self.trained = Trained.open(subject, step, base, may_be_quantized=True) if isinstance(subject, Run) else None
        if step is not None and not self.trained:
            raise SpecError("--step chooses a run's checkpoint, but this is a model.")
        if base is not None and not self.trained:
            raise SpecError("--model says where a run's base is, but this is a model.")
        spec = self.trained.spec if self.trained else subject
        assert isinstance(spec, Spec)
        self.styles: Collection[str] = self.trained.styles if self.trained else styles  # in which it can answer
        self._device = hardware.choose_device(
            "auto" if self.trained and spec.train.device == "cuda" else spec.train.device
        )
        self._dtype = hardware.choose_dtype(spec.train, self._device)
        self.spec = spec.updated({"train.mtp_weight": 0, "train.device": self._device.type, "train.recompute": "full"})
        self.max_new_tokens, self.batch_size, self._adapted = max_new_tokens, batch_size or _BATCH_SIZE, False
        self._fills_memory = batch_size is None and self._device.type == "cuda"
        self._plan: search.Plan | None = None

    def arguments(self, style: AnswerStyle | None) -> dict[str, Any]:
        """The template arguments for a row whose reference is in this style, where the stored ones would not do."""
        return arguments_for(style, self.styles, self._encoder) if len(self.styles) > 1 else {}

    @property
    def encoder(self) -> Encoder:
        return self._encoder

    def encode(self, prompt: Conversation, style: AnswerStyle | None = None) -> Example:
        example, context = self._encoder.encode_prompt(prompt, self.arguments(style)), self._encoder.context
        if context and len(example) + self.max_new_tokens > context:
            raise DataError(f"{len(example)} tokens and {self.max_new_tokens} new ones exceed the model's {context}")
        return example

    @cached_property
    def base_identity(self) -> list[object]:
        """All that decides the base's answers, beyond rounding."""
        settings = [self.spec.model.weights, self.spec.data.image_processor, sorted(self._encoder.stop_ids)]
        return [identity.model_fingerprints(*self._opened), *settings, astuple(self._encoder.framing)]

    def answer(self, prompts: Sequence[Example], *, tuned: bool) -> Iterator[tuple[int, Answer]]:
        if not prompts:
            return
        assert tuned or not self._adapted
        model, longest = self._opened[1], max(map(len, prompts)) + self.max_new_tokens
        with (
            hardware.using(self._device, self.spec.train.memory_gib),
            hardware.explaining_out_of_memory(lambda: "Lower the batch size."),
        ):
            plan = self._plan = self._plan or self._load(model, longest)
            if tuned and self.trained and not self._adapted:
                self.trained.apply(model)
                self._adapted = True
            pack_tokens = max(longest, min(plan.capacity // 4, search.AMPLE_MICRO_BATCH_TOKENS))
            fitting = plan.spare_bytes(pack_tokens) // model.cache_bytes(self._dtype, longest)
            rows = min(max(fitting, 1), _MOST_ROWS) if self._fills_memory else self.batch_size
            yield from answer(model, self._encoder, prompts, self.max_new_tokens, rows, pack_tokens)

    @cached_property
    def _encoder(self) -> Encoder:
        if self.trained:
            return self.trained.encoder
        return Encoder(hub.locate(self.spec.model, weights=False), self.spec.data)

    @cached_property
    def _opened(self) -> tuple[Path, Model]:
        if self.trained:
            return self.trained.base(self._device)
        folder = hub.locate(self.spec.model, weights=True)
        return folder, open_model(folder, self.spec, self._device)

    def _outgrows(self, model: Model, free: int) -> bool:
        """Whether adapters were trained on several GPUs, over a base that one cannot hold that way."""
        spec = self.spec
        if spec.method != "lora" or spec.parallel.processes == 1 or spec.model.weights == "auto":
            return False
        return model.weight_bytes(spec.model.weights, self._dtype) > _ROOM_FOR_WEIGHTS * free

    def _load(self, model: Model, longest: int) -> search.Plan:
        free = hardware.free_bytes(self._device, self.spec.train.memory_gib)
        as_it_fits = self._outgrows(model, free) or (self.trained and self.trained.on_quantized_release)
        spec = self.spec.updated({"model.weights": "auto"}) if as_it_fits else self.spec
        return load_to_answer(model, spec, self._device, self._dtype, free, longest)


def load_to_answer(
    model: Model, spec: Spec, device: torch.device, dtype: torch.dtype, free: int, longest: int
) -> search.Plan:
    """As exactly as `free` bytes allow, with room for a row of `longest` tokens."""
    hardware.check_toolchain(device, dtype)
    spec = spec.updated({"train.dtype": str(dtype).removeprefix("torch.")})
    plan = plan_generation(spec, model, longest, free, hardware.host_bytes(device))
    if plan.offloaded:
        _log.warning(describe_offloading(plan, model))
    if plan.weight_format != "bf16":
        _log.warning(f"The experts or MLPs are held in {plan.weight_format.upper()}, which is less exact than BF16.")
    model.load(plan.weight_format, dtype, device, plan.offloaded)
    return plan
