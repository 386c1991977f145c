"""Generation with a run or a model: the public `ask`, `generate` and `Chat`, and the engine behind them."""

import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch

from tunewright.config import hub
from tunewright.config.spec import Spec, WeightFormat
from tunewright.data.chat_template import END_THINK
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation
from tunewright.data.dataset import arguments_for
from tunewright.data.encoder import Encoder, Example
from tunewright.data.files import threaded_map
from tunewright.data.packing import MicroBatch, make_micro_batch
from tunewright.data.questions import prompt_of, style_of
from tunewright.data.schemas import parse_row
from tunewright.data.supervision import AnswerStyle
from tunewright.errors import DataError, RunError, SpecError
from tunewright.inference.trained import TrainedRun, is_merged, read_row_settings
from tunewright.models.base import Model
from tunewright.models.generation import AnswerText, Completion, Request, Sampling, Transcript
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.plan.search import AMPLE_MICRO_BATCH_TOKENS, Plan
from tunewright.runs.folder import Run, Step, seed_for
from tunewright.training import hardware, identity
from tunewright.training.planning import describe_offloading, plan_generation
from tunewright.training.predictions import Fidelity, Predictions, Sample
from tunewright.weights.io import Checkpoint

RunOrModel = Run | Spec | str | Path  # a run, a model's folder or hub id, or a spec that names a model

_DEFAULT_BATCH_SIZE = 16  # on a CPU or a server
_MOST_ROWS = 512  # in a batch on a GPU, which by default takes as many as fit
_WORKABLE_ROWS = 64  # with fewer in a batch, a large model answers several times slower than it could
_IMAGE_THREADS = 4
_PLANNED_TOKENS = 8192  # the length of a chat for which the weights leave room
_log = logging.getLogger("tunewright")


class DoesNotFit(SpecError):
    """The model does not fit in this machine's memory in any format that it may take."""


@dataclass(frozen=True)
class Answer:
    text: str  # all that the model generated, reasoning included, without the chat template's markup
    finished: bool  # false if the limit on new tokens cut it off
    tokens: tuple[int, ...] = field(default=(), compare=False, repr=False)  # as generated, with any stop token
    logprobs: tuple[float, ...] = field(default=(), compare=False, repr=False)  # of each, at a temperature of 1

    def summary(self) -> dict[str, Any]:
        return {"text": self.text, "finished": self.finished}


@dataclass(frozen=True)
class Decoding:
    """How each prompt is answered. The default is one greedy answer."""

    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    seed: int | None = None
    stop: Sequence[str] = ()
    on_text: Callable[[str], object] | None = None  # gets each piece of an answer as it is generated

    def __post_init__(self) -> None:
        sampling = self.sampling
        if not 0 <= sampling.temperature < math.inf:
            raise SpecError(f"temperature must be a number from 0 up, not {sampling.temperature}.")
        if not 0 <= sampling.top_p <= 1:
            raise SpecError(f"top_p must be from 0 to 1, not {sampling.top_p}.")
        if not all(isinstance(one, Integral) for one in (sampling.top_k, self.n, self.seed or 0)):
            raise SpecError("top_k, n and seed must be whole numbers.")
        if sampling.top_k < 0 or self.n < 1:
            raise SpecError("top_k must be at least 0, which keeps every token, and n at least 1.")
        if not sampling.temperature and (sampling.top_p < 1 or sampling.top_k or self.n > 1):
            raise SpecError("top_p, top_k and n act only when sampling. Give a temperature above 0.")
        if not all(isinstance(one, str) and one for one in self.stop):
            raise SpecError("stop takes strings, which cannot be empty.")


def ask(
    model: RunOrModel,
    question: str,
    *,
    images: Sequence[str | Path] = (),
    videos: Sequence[str | Path] = (),
    step: Step = None,
    base: str | Path | None = None,
    max_new_tokens: int = 512,
) -> Answer:
    """Answer one question greedily. It is put into `data.user_template`, unless it already has that form."""
    engine = Engine(model, step, max_new_tokens, base=base)
    row = {"messages": [engine.user_turn(question, images, videos)]}
    return _answer_rows(engine, [row], max_new_tokens, Decoding())[0]


def generate(
    model: RunOrModel,
    rows: Iterable[Mapping[str, Any]],
    *,
    step: Step = None,
    base: str | Path | None = None,
    max_new_tokens: int = 256,
    batch_size: int | None = None,
    temperature: float = 0,
    top_p: float = 1,
    top_k: int = 0,
    seed: int | None = None,
    n: int = 1,
    stop: str | Sequence[str] | None = None,
) -> list[Answer]:
    """Return `n` answers for each row in turn. A final assistant turn is the reference, and is not in the prompt.

    `model` is a run, a model's folder or hub id, or a spec that names a model and how to load it. `base` is
    where a run's base model is now, or a quantized release of it. Answers are greedy unless there is a `temperature`.
    """
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    decoding = Decoding(Sampling(temperature, top_p, top_k), n, seed, stops)
    return _answer_rows(Engine(model, step, max_new_tokens, batch_size, base), rows, max_new_tokens, decoding)


class Chat:
    """A conversation with a run or a model. `system` replaces a run's own system prompt."""

    def __init__(
        self,
        model: RunOrModel,
        *,
        step: Step = None,
        base: str | Path | None = None,
        system: str | None = None,
        max_new_tokens: int = 512,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> None:
        self.messages: list[dict[str, Any]] = []  # the turns so far, which the caller may edit
        self._system = [{"role": "system", "content": system}] if system else []
        self._decoding, self._max_new_tokens = Decoding(Sampling(temperature, top_p), seed=seed), max_new_tokens
        self._open = partial(Engine, model, step, max_new_tokens, 1, base)
        self._engine, self._tuned = self._open(), True

    @property
    def tuned(self) -> bool:
        """Whether the tuned model answers, or else the run's base. Only a full fine-tune is loaded again to switch."""
        return self._tuned

    @tuned.setter
    def tuned(self, tuned: bool) -> None:
        if not (tuned or self._engine.trained):
            raise SpecError("Only a run has a base to switch to, and this is a model.")
        if self._tuned and not (tuned or self._engine.shares_weights):
            self._engine = self._open()
        self._tuned = tuned

    def load(self) -> None:
        """Load the model now, which the first turn otherwise does."""
        engine = self._engine
        longest = min(engine.encoder.context or _PLANNED_TOKENS, _PLANNED_TOKENS)
        with engine.loaded(longest, tuned=engine.shares_weights or self._tuned):
            pass

    def send(
        self,
        text: str,
        *,
        images: Sequence[str | Path] = (),
        videos: Sequence[str | Path] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Answer:
        """Answer the user's next turn, giving `on_text` each piece as it comes. A turn that fails is forgotten."""
        engine, question = self._engine, self._engine.user_turn(text, images, videos)
        try:
            row = {"messages": [*self._system, *self.messages, question]}
            prompt = engine.encode(prompt_of(parse_row(row, Path.cwd(), Columns.of(engine.spec.data))))
        except DataError as error:
            raise DataError(f"The conversation cannot take this turn: {error}.") from None
        self.load()
        decoding = replace(self._decoding, on_text=on_text)
        ((_, answer),) = engine.answer([prompt], self._max_new_tokens, tuned=self._tuned, decoding=decoding)
        if said := answer.text.rpartition(END_THINK)[2].strip():  # as a server's clients do, it drops the reasoning
            self.messages += [question, {"role": "assistant", "content": said}]
        return answer


def _answer_rows(
    engine: "Engine", rows: Iterable[Mapping[str, Any]], max_new_tokens: int, decoding: Decoding
) -> list[Answer]:
    data, _ = engine.spec.data, engine.encoder  # which is opened before the threads need it
    columns = Columns(data.columns, data, optional=[*data.columns])  # new questions need not be like the training rows

    def encode(numbered: tuple[int, Mapping[str, Any]]) -> Example:
        number, row = numbered
        try:
            parsed = parse_row(dict(row) if isinstance(row, Mapping) else row, Path.cwd(), columns)
            return engine.encode(prompt_of(parsed), style_of(parsed))
        except DataError as error:
            raise DataError(f"Row {number}: {error}.") from None

    prompts = list(threaded_map(encode, enumerate(rows, start=1)))
    answers = dict(engine.answer(prompts, max_new_tokens, tuned=True, decoding=decoding))
    return [answers[index] for index in range(decoding.n * len(prompts))]


class Engine:
    """Runs a run's checkpoint or a model, which is loaded when it is first needed.

    One load serves both a base and its adapters. A run takes the most exact format that fits here, whatever it was
    trained in. A spec or an opened checkpoint keeps its `model.weights`.
    """

    def __init__(
        self,
        model: RunOrModel | TrainedRun,
        step: Step = None,
        max_new_tokens: int = 1,
        batch_size: int | None = None,
        base: str | Path | None = None,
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
            spec = self.trained.spec.updated({"model.weights": "bf16" if self.trained.weights else "auto"})
            self.styles = self.trained.styles
        elif isinstance(model, TrainedRun):
            self.trained, spec, self.styles = model, model.spec, model.styles
        elif step is not None:
            raise SpecError("--step chooses a run's checkpoint, but this is a model.")
        elif base is not None:
            raise SpecError("--model says where a run's base is, but this is a model.")
        else:
            spec = model

        self._device = self.trained.device if self.trained else hardware.choose_device(spec.train.device)
        self._dtype = hardware.choose_dtype(spec.train, self._device)
        self.spec = spec.updated({"train.mtp_weight": 0, "train.device": self._device.type, "train.recompute": "full"})
        self.batch_size = batch_size or _DEFAULT_BATCH_SIZE
        self._max_new_tokens = max_new_tokens
        self._fills_memory = batch_size is None and self._device.type == "cuda"
        self._adapted = False
        self._request: tuple[Spec, int, int] | None = None  # what to load with: settings, free bytes and a length
        self._plan: Plan | None = None  # once it has loaded

    @classmethod
    def for_check(
        cls, trained: TrainedRun, weights: WeightFormat = "bf16", merged: Path | None = None, *, float32: bool = False
    ) -> Self:
        """Return an engine that holds the checkpoint's base, or else a `merged` model, in exactly this format."""
        train = trained.spec.train
        settings = {
            "model.weights": weights,
            "train.device": trained.device.type,
            "train.dtype": "float32" if float32 or train.dtype == "float32" else "auto",
            "train.memory_gib": train.memory_gib,
        }
        if merged:
            return cls(Spec().updated(settings, {"model.path": merged}))
        return cls(replace(trained, spec=trained.spec.updated(settings)))

    @cached_property
    def encoder(self) -> Encoder:
        if self.trained:
            return self.trained.encoder
        return Encoder(hub.locate(self.spec.model, weights=False), self.spec.data)

    @cached_property
    def base_identity(self) -> list[object]:
        """Everything that decides the base model's answers, apart from its weight format and rounding."""
        settings = [self.spec.data.image_processor, sorted(self.encoder.stop_ids)]
        return [identity.model_fingerprints(*self._opened), *settings, astuple(self.encoder.framing)]

    @cached_property
    def reads_quantized(self) -> bool:
        """Whether the base model's files hold quantized weights."""
        return Checkpoint(self._opened[0]).quantized if self.spec.model.init == "checkpoint" else False

    @property
    def shares_weights(self) -> bool:
        """Whether the tuned model is the base with adapters, so that one batch can answer for both."""
        return not (self.trained and self.trained.weights)

    def template_args(self, style: AnswerStyle | None) -> dict[str, Any]:
        """Return the chat template arguments that ask for this style, if the model was trained on several."""
        return arguments_for(style, self.styles, self.encoder) if len(self.styles) > 1 else {}

    def user_turn(self, text: str, images: Sequence[str | Path], videos: Sequence[str | Path] = ()) -> dict[str, Any]:
        """Return a turn that is worded as in training. Any images and then any videos come before the text."""
        template = Columns.of(self.spec.data).turn_templates.get("prompt")
        if template and not template.could_build(text):
            if len({*template.columns}) == 1:
                text = template.fill({template.columns[0]: text})
            else:
                _log.warning(
                    f"The model was trained on questions of the form {self.spec.data.user_template!r}. This one is "
                    "sent as it is, so write it in that form to get the trained answer."
                )
        parts = [
            {"type": kind, kind: str(one)} for kind, some in (("image", images), ("video", videos)) for one in some
        ]
        return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}

    def encode(self, prompt: Conversation, style: AnswerStyle | None = None) -> Example:
        """Tokenize a prompt, and check that the model's context has room for an answer."""
        example = self.encoder.encode_prompt(prompt, self.template_args(style))
        self.encoder.check_room(len(example), self._max_new_tokens)
        return example

    def choose_format(self, longest: int, prompts: int = 1) -> WeightFormat:
        """Decide how the weights will be held, for so many sequences of up to `longest` tokens. Nothing is loaded.

        A format that leaves room for a workable batch is preferred to a more exact one that holds only one sequence.
        """
        if self._plan:
            return self._plan.weight_format
        (folder, model), spec = self._opened, self.spec
        if not self.trained and spec.model.weights == "auto" and is_merged(folder, model):
            spec = spec.updated("model.weights=bf16")
        free = hardware.free_bytes(self._device, spec.train.memory_gib)
        try:
            plan = _plan_to_answer(model, spec, self._device, self._dtype, free, longest)
        except SpecError as error:
            if spec.model.weights != "bf16":
                raise DoesNotFit(str(error)) from None
            raise DoesNotFit(self._explain_shortfall(model, free, is_merge=spec != self.spec)) from None
        rows = min(prompts, _WORKABLE_ROWS if self._fills_memory else self.batch_size)
        if spec.model.weights == "auto" and rows > 1 and not plan.offloaded:
            with suppress(SpecError):
                left = free - rows * model.cache_bytes(self._dtype, longest)
                plan = _plan_to_answer(model, spec, self._device, self._dtype, left, longest)
        chosen = spec.updated({"model.weights": plan.weight_format}) if model.quantizable else spec
        self._request = chosen, free, longest
        return plan.weight_format

    @contextmanager
    def loaded(self, longest: int, *, tuned: bool) -> Iterator[tuple[Model, Plan]]:
        """Yield the tuned model or the base. It is loaded for sequences of `longest` tokens, unless that is decided."""
        assert tuned or not self._adapted
        trained = self.trained if tuned and not self._adapted else None
        reloads = trained and trained.weights  # which cannot be copied into compressed or offloaded ones
        with (
            hardware.using(self._device, self.spec.train.memory_gib),
            hardware.explaining_out_of_memory(lambda: "Lower the batch size."),
        ):
            if trained and reloads:
                longest = self._request[2] if self._request else longest
                if self._plan:
                    del self._opened
                self._request = self._plan = None
                trained.replace_source(self._opened[1], self._dtype)
            self._plan = self._plan or self._load(longest)
            if trained and not reloads:
                trained.apply(self._opened[1])
            self._adapted |= tuned
            yield self._opened[1], self._plan

    def answer(
        self, prompts: Sequence[Example], max_new_tokens: int, *,
        tuned: bool | Sequence[bool], decoding: Decoding | None = None,
    ) -> Iterator[tuple[int, Answer]]:  # fmt: skip
        """Yield the tuned model's answers, or the base's, as they end. They are numbered prompt by prompt.

        If the two share their weights, `tuned` may differ from prompt to prompt.
        """
        if not prompts:
            return
        longest, decoding = max(map(len, prompts)) + max_new_tokens, decoding or Decoding()
        tuned = [tuned] * len(prompts) if isinstance(tuned, bool) else tuned
        assert self.shares_weights or len(set(tuned)) == 1
        if not self._request:
            self.choose_format(longest, decoding.n * len(prompts))
        with self.loaded(longest, tuned=self.shares_weights or tuned[0]) as (model, plan):
            running: dict[int, tuple[Completion, AnswerText]] = {}
            # The base's prompts come first, and the longest of each, so that few steps pay for a mask or for padding.
            order = sorted(range(len(prompts)), key=lambda index: (tuned[index], -len(prompts[index])))

            def requests() -> Iterator[Request]:
                drawn, ahead = Counter[object](), -(-scheduler.slots(longest) // _IMAGE_THREADS)  # by a batch in all
                batches = threaded_map(lambda index: self._with_images(prompts[index]), order, _IMAGE_THREADS, ahead)
                for index, batch in zip(order, batches, strict=True):
                    prompt = prompts[index]
                    key = prompt.ids.tobytes(), prompt.image_digest, tuned[index]  # a repeated row gets further samples
                    own = [self._begin(prompt, max_new_tokens, decoding, drawn[key] + n) for n in range(decoding.n)]
                    drawn[key] += decoding.n
                    running.update(enumerate(own, start=decoding.n * index))
                    yield Request(batch, [completion for completion, _ in own], tuned[index])

            poll = partial(next, requests(), None)
            scheduler = model.scheduler(poll, _MOST_ROWS, plan.spare_bytes(0), plan.token_bytes)
            if not self._fills_memory:
                scheduler.slots = lambda _: self.batch_size
            for _ in model.eval().complete(scheduler):
                for number in [number for number, (one, _) in running.items() if one.done]:
                    completion, text = running.pop(number)
                    text.read(completion)
                    yield number, Answer(text.text, text.finished, tuple(completion.tokens), tuple(completion.logprobs))

    def predict(self, sample: Sample) -> Predictions:
        """Return the tuned model's predictions on some rows."""
        longest = max(map(len, sample))
        with self.loaded(longest, tuned=True) as (model, plan):
            return Predictions.of(model, sample, tokens_at_once(plan, longest))

    def compare(self, trained: Predictions, rows: str = "stored rows") -> Fidelity:
        """Measure how far the tuned model's predictions are from those of the trained model."""
        with self.loaded(trained.longest, tuned=True) as (model, plan):
            if trained.longest > plan.capacity:
                raise RunError(f"A row of {trained.longest:,} tokens does not fit beside the model.")
            return Fidelity.measure(model, trained, tokens_at_once(plan, trained.longest), rows)

    def _with_images(self, prompt: Example) -> MicroBatch:
        return make_micro_batch([prompt], self.encoder.media)

    def _begin(self, prompt: Example, limit: int, decoding: Decoding, sample: int) -> tuple[Completion, AnswerText]:
        """Without stop strings or streaming, an answer's text is read only once it has ended."""
        encoder, rng = self.encoder, sample_rng(decoding.seed, prompt, sample)
        text = AnswerText(Transcript(encoder.decode, decoding.stop), encoder.framing)

        def read(completion: Completion) -> None:
            if (piece := text.read(completion)) and decoding.on_text:
                decoding.on_text(piece)

        on_token = read if decoding.stop or decoding.on_text else None
        return Completion(limit, encoder.stop_ids, decoding.sampling, rng, on_token), text

    @cached_property
    def _opened(self) -> tuple[Path, Model]:
        """The base model's folder, and the model without its weights."""
        if self.trained:
            return self.trained.base(self._device)
        folder = hub.locate(self.spec.model, weights=True)
        return folder, open_model(folder, self.spec, self._device)

    def _load(self, longest: int) -> Plan:
        if not self._request:
            self.choose_format(longest)
        assert self._request
        spec, free, longest = self._request
        return load_to_answer(self._opened[1], spec, self._device, self._dtype, free, longest)

    def _explain_shortfall(self, model: Model, free: int, is_merge: bool) -> str:
        size, host = model.weight_bytes("bf16", self._dtype) / GIB, hardware.host_bytes(self._device) / GIB
        text = (
            f"The model does not fit here unquantized: its weights take {size:.1f} GiB, and the "
            f"{hardware.describe(self._device)} has {max(free, 0) / GIB:.1f} GiB free"
        )
        text += f", with {host:.1f} GiB of host memory to offload to." if host else "."
        if is_merge:
            text += " Quantizing a merge would undo much of its tuning, so name its run, whose base may be quantized."
        return text


def sample_rng(seed: int | None, prompt: Example, number: int) -> random.Random:
    """Return the random numbers for one of a prompt's samples. Under one seed, different prompts get unrelated ones."""
    return random.Random(
        None if seed is None else seed_for(int(seed), prompt.ids.tobytes(), prompt.image_digest, number)
    )


def load_to_answer(model: Model, spec: Spec, device: torch.device, dtype: torch.dtype, free: int, longest: int) -> Plan:
    """Load the model as exactly as `free` bytes allow, with room for a sequence of `longest` tokens."""
    hardware.check_toolchain(device, dtype)
    plan = _plan_to_answer(model, spec, device, dtype, free, longest)
    if plan.offloaded:
        _log.warning(describe_offloading(plan, model))
    if plan.weight_format != "bf16":
        _log.warning(f"The experts or MLPs are held in {plan.weight_format.upper()}, which is less exact than BF16.")
    model.load(plan.storage, dtype, device, plan.offloaded)
    return plan


def _plan_to_answer(
    model: Model, spec: Spec, device: torch.device, dtype: torch.dtype, free: int, longest: int
) -> Plan:
    spec = spec.updated({"train.dtype": str(dtype).removeprefix("torch.")})
    return plan_generation(spec, model, longest, free, hardware.host_bytes(device))


def tokens_at_once(plan: Plan, longest: int) -> int:
    """Return how many tokens a forward pass takes, which leaves most of the memory for logits or a KV cache."""
    return max(longest, min(plan.capacity // 4, AMPLE_MICRO_BATCH_TOKENS))
