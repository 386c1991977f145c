"""Greedy generation with a run or a model: the public `ask` and `generate`, and the engine behind them."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation
from tunewright.data.dataset import arguments_for
from tunewright.data.encoder import Encoder, Example
from tunewright.data.packing import make_micro_batch, prefetched
from tunewright.data.schemas import ParsedRow, parse_row
from tunewright.data.supervision import AnswerStyle, styles_of
from tunewright.errors import DataError, SpecError
from tunewright.inference.sampling import AnswerReader
from tunewright.inference.trained import TrainedRun, read_row_settings
from tunewright.models.base import Model
from tunewright.models.registry import open_model
from tunewright.plan.search import AMPLE_MICRO_BATCH_TOKENS, Plan
from tunewright.runs.folder import Run, Step
from tunewright.training import hardware, identity
from tunewright.training.planning import describe_offloading, plan_generation

RunOrModel = Run | Spec | str | Path  # a run, a model's folder or hub id, or a spec that names a model

_DEFAULT_BATCH_SIZE = 16  # on a CPU or a server
_MOST_ROWS = 512  # in a batch on a GPU, which by default takes as many as fit
_ROOM_FOR_WEIGHTS = 0.85  # of the free memory
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class Answer:
    text: str  # all that the model generated, reasoning included, without the chat template's markup
    finished: bool  # false if the limit on new tokens cut it off


def ask(
    model: RunOrModel,
    question: str,
    *,
    images: Sequence[str | Path] = (),
    step: Step = None,
    base: str | Path | None = None,
    max_new_tokens: int = 512,
) -> Answer:
    """Answer one question greedily. Any images come before the question, as in the finance cookbook."""
    parts = [*({"type": "image", "image": str(image)} for image in images), {"type": "text", "text": question}]
    row = {"messages": [{"role": "user", "content": parts}]}
    return generate(model, [row], step=step, base=base, max_new_tokens=max_new_tokens)[0]


def generate(
    model: RunOrModel,
    rows: Iterable[Mapping[str, Any]],
    *,
    step: Step = None,
    base: str | Path | None = None,
    max_new_tokens: int = 256,
    batch_size: int | None = None,
) -> list[Answer]:
    """Answer each row greedily. A final assistant turn is taken for the reference, and left out of the prompt.

    `model` is a run, a model's folder or hub id, or a spec that names a model and how to load it. `base` is
    where a run's base model is now, or a quantized release of it.
    """
    engine = Engine(model, step, max_new_tokens, batch_size, base)
    columns = Columns.of(engine.spec.data)
    prompts = []
    for number, row in enumerate(rows, start=1):
        try:
            parsed = parse_row(dict(row) if isinstance(row, Mapping) else row, Path.cwd(), columns)
            prompts.append(engine.encode(prompt_of(parsed), style_of(parsed)))
        except DataError as error:
            raise DataError(f"Row {number}: {error}.") from None
    answers = dict(engine.answer(prompts, max_new_tokens, tuned=True))
    return [answers[index] for index in range(len(prompts))]


class Engine:
    """Generates answers with a run or a model, which is loaded when the first answer is needed.

    For a run, one load serves both the base and the tuned model, provided that the base is asked first.
    """

    def __init__(
        self, model: RunOrModel, step: Step, max_new_tokens: int, batch_size: int | None, base: str | Path | None = None
    ) -> None:
        if max_new_tokens < 1 or (batch_size is not None and batch_size < 1):
            raise SpecError("The limit on new tokens and the batch size must be at least 1.")
        self.trained: TrainedRun | None = None
        self.styles: Collection[str] = ()  # the answer styles that it was trained on, such as "with_reasoning"
        if isinstance(model, str | Path):
            if any((Path(model) / name).exists() for name in ("adapter.safetensors", "adapter_config.json")):
                raise SpecError(f"{model} holds only adapters. Name their run, with --step N for a checkpoint.")
            model, self.styles = (Run(model), ()) if Run(model).exists() else read_row_settings(model)
        if isinstance(model, Run):
            self.trained = TrainedRun.open(model, step, base, may_be_quantized=True)
            spec, self.styles = self.trained.spec, self.trained.styles
        elif step is not None:
            raise SpecError("--step chooses a run's checkpoint, but this is a model.")
        elif base is not None:
            raise SpecError("--model says where a run's base is, but this is a model.")
        else:
            spec = model

        trained_on_gpu = self.trained and spec.train.device == "cuda"  # such a run may still be used without one
        self._device = hardware.choose_device("auto" if trained_on_gpu else spec.train.device)
        self._dtype = hardware.choose_dtype(spec.train, self._device)
        self.spec = spec.updated({"train.mtp_weight": 0, "train.device": self._device.type, "train.recompute": "full"})
        self.batch_size = batch_size or _DEFAULT_BATCH_SIZE
        self._max_new_tokens = max_new_tokens
        self._fills_memory = batch_size is None and self._device.type == "cuda"
        self._adapted = False
        self._plan: Plan | None = None

    @cached_property
    def encoder(self) -> Encoder:
        if self.trained:
            return self.trained.encoder
        return Encoder(hub.locate(self.spec.model, weights=False), self.spec.data)

    @cached_property
    def base_identity(self) -> list[object]:
        """Everything that decides the base model's answers, apart from rounding."""
        settings = [self.spec.model.weights, self.spec.data.image_processor, sorted(self.encoder.stop_ids)]
        return [identity.model_fingerprints(*self._opened), *settings, astuple(self.encoder.framing)]

    def template_args(self, style: AnswerStyle | None) -> dict[str, Any]:
        """Return the chat template arguments that ask for this style, if the model was trained on several."""
        return arguments_for(style, self.styles, self.encoder) if len(self.styles) > 1 else {}

    def encode(self, prompt: Conversation, style: AnswerStyle | None = None) -> Example:
        """Tokenize a prompt, and check that the model's context has room for an answer."""
        example = self.encoder.encode_prompt(prompt, self.template_args(style))
        context = self.encoder.context
        if context and len(example) + self._max_new_tokens > context:
            raise DataError(f"{len(example)} tokens and {self._max_new_tokens} new ones exceed the model's {context}")
        return example

    def answer(self, prompts: Sequence[Example], max_new_tokens: int, *, tuned: bool) -> Iterator[tuple[int, Answer]]:
        """Yield each prompt's index and its answer, from the tuned model or from the base."""
        if not prompts:
            return
        assert tuned or not self._adapted
        model, longest = self._opened[1], max(map(len, prompts)) + max_new_tokens
        with (
            hardware.using(self._device, self.spec.train.memory_gib),
            hardware.explaining_out_of_memory(lambda: "Lower the batch size."),
        ):
            plan = self._plan = self._plan or self._load(model, longest)
            if tuned and self.trained and not self._adapted:
                self.trained.apply(model)
                self._adapted = True
            prefill_tokens = max(longest, min(plan.capacity // 4, AMPLE_MICRO_BATCH_TOKENS))
            fitting = plan.spare_bytes(prefill_tokens) // model.cache_bytes(self._dtype, longest)
            rows = min(max(fitting, 1), _MOST_ROWS) if self._fills_memory else self.batch_size
            yield from self._generate(model, prompts, max_new_tokens, rows, prefill_tokens)

    def _generate(
        self, model: Model, prompts: Sequence[Example], max_new_tokens: int, batch_size: int, prefill_tokens: int
    ) -> Iterator[tuple[int, Answer]]:
        """Answer a batch at a time. Prompts of similar length share a batch."""
        encoder = self.encoder
        model.eval()
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        inputs = prefetched(lambda batch: make_micro_batch([prompts[index] for index in batch], encoder.media), batches)
        for batch, micro_batch in zip(batches, inputs, strict=True):
            generated = model.generate(micro_batch, max_new_tokens, encoder.stop_ids, prefill_tokens)
            for index, ids in zip(batch, generated, strict=True):
                finished = ids[-1] in encoder.stop_ids
                reader = AnswerReader(encoder.framing)
                text = reader.add(encoder.decode(ids[:-1] if finished else ids)) + reader.finish()
                yield index, Answer(text, finished)

    @cached_property
    def _opened(self) -> tuple[Path, Model]:
        """The base model's folder, and the model without its weights."""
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

    def _load(self, model: Model, longest: int) -> Plan:
        free = hardware.free_bytes(self._device, self.spec.train.memory_gib)
        as_it_fits = self._outgrows(model, free) or (self.trained and self.trained.on_quantized_release)
        spec = self.spec.updated({"model.weights": "auto"}) if as_it_fits else self.spec
        return load_to_answer(model, spec, self._device, self._dtype, free, longest)


def load_to_answer(model: Model, spec: Spec, device: torch.device, dtype: torch.dtype, free: int, longest: int) -> Plan:
    """Load the model as exactly as `free` bytes allow, with room for a sequence of `longest` tokens."""
    hardware.check_toolchain(device, dtype)
    spec = spec.updated({"train.dtype": str(dtype).removeprefix("torch.")})
    plan = plan_generation(spec, model, longest, free, hardware.host_bytes(device))
    if plan.offloaded:
        _log.warning(describe_offloading(plan, model))
    if plan.weight_format != "bf16":
        _log.warning(f"The experts or MLPs are held in {plan.weight_format.upper()}, which is less exact than BF16.")
    model.load(plan.storage, dtype, device, plan.offloaded)
    return plan


def prompt_of(row: ParsedRow) -> Conversation:
    """Return the row's conversation without its final assistant turn."""
    if not isinstance(conversation := row.content, Conversation):
        raise DataError("it is plain text, with no question")
    if conversation.messages[-1]["role"] != "assistant":
        return conversation
    if len(conversation.messages) == 1:
        raise DataError("it has no question")
    return replace(conversation, messages=conversation.messages[:-1])


def style_of(row: ParsedRow) -> AnswerStyle | None:
    """Return the style of the row's final assistant turn, if it ends with one."""
    if not isinstance(conversation := row.content, Conversation) or conversation.messages[-1]["role"] != "assistant":
        return None
    return styles_of(replace(conversation, trained=frozenset([len(conversation.messages) - 1]))).pop()
