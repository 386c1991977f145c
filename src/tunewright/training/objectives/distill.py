"""Distillation: learning a teacher's distribution over the next token. `docs/training.md` has the formula."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tunewright.config import hub
from tunewright.config.conditions import Condition, Facts, is_on_hub
from tunewright.config.spec import Spec, WeightFormat
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.registry import open_model, read_shape
from tunewright.plan import memory, speed
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout, obstacle
from tunewright.plan.memory import StageMemory
from tunewright.plan.sampling import check_can_sample
from tunewright.plan.shapes import ModelShape
from tunewright.training.objectives import Note, Objective, SamplingPlan

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from tunewright.data.encoder import Encoder, Example
    from tunewright.data.loader import TrainingData
    from tunewright.distributed.runner import ModelRunner
    from tunewright.distributed.world import World
    from tunewright.models.base import Model
    from tunewright.training.sampler import Sampler
    from tunewright.training.trainer import LossInput, PackedBatch, StepLoss, Trainer

_LOSS_CHUNK, _LOGIT_BYTES = 512, 32  # both models' float32 logits, their softmaxes and the gradients
_TOKENIZER_PARTS = {"model": "merges", "normalizer": "normalization", "pre_tokenizer": "splitting of words"}
_log = logging.getLogger("tunewright")


class Distillation(Objective):
    description = "distillation from a teacher"
    cost_is_calibrated = False
    memory_advice = " The teacher counts among the weights, and distill.weights quantizes it."
    conditions = (
        Condition("distill.revision", lambda spec, _: is_on_hub(spec.distill.teacher), "a teacher on the hub"),
        Condition("distill.max_new_tokens", lambda spec, _: spec.distill.on_policy, "distill.on_policy=true"),
        Condition(
            "distill.ratio data.truncate",
            lambda spec, _: not spec.distill.on_policy,
            "distillation on the rows' own answers, not distill.on_policy=true",
        ),
    )

    # The teacher's, set as the job's checks get to them.
    _shape: ModelShape
    _folder: Path
    _model: Model
    _runner: ModelRunner
    _sampler: Sampler | None = None

    def sampling(self, spec: Spec) -> SamplingPlan | None:
        settings = spec.distill
        plan = SamplingPlan(1, settings.max_new_tokens, settings.temperature, section="distill")
        return plan if settings.on_policy else None

    def read_batch(self, trainer: Trainer, rows: Sequence[Example]) -> PackedBatch:
        return self._sampler.read_prompts(rows) if self._sampler else trainer.pack(rows)

    def make_batch(self, trainer: Trainer, batch: PackedBatch) -> PackedBatch:
        if not (sampler := self._sampler):
            return batch
        rollouts = sampler.gather(sampler.sample(batch))
        return sampler.pack(batch, rollouts, sampler.step_fields(batch.rows, rollouts))

    def compute_loss(self, trainer: Trainer, batch: PackedBatch) -> StepLoss:
        """Run the teacher first and keep its head's input. Both heads then work on a few tokens at a time."""
        import torch

        from tunewright.kernels.loss import summed_entropy_and_divergence

        settings = trainer.spec.distill
        summed = partial(summed_entropy_and_divergence, temperature=settings.temperature, reverse=settings.on_policy)
        teacher_hidden, totals = dict[int, torch.Tensor](), torch.zeros(2, device=trainer.model.device)

        def keep(inputs: LossInput) -> None:
            teacher_hidden[inputs.index] = inputs.hidden

        def mixed_loss(inputs: LossInput) -> Tensor:
            hiddens, heads = (inputs.hidden, teacher_hidden.pop(inputs.index)), (inputs.head, self._model.logits)
            means = summed(*hiddens, inputs.targets, *heads) / inputs.batch_targets
            totals.add_(means.detach())
            cross_entropy, divergence = means
            if settings.on_policy:
                return divergence
            return (1 - settings.ratio) * cross_entropy + settings.ratio * settings.temperature**2 * divergence

        trainer.forward_only(batch.micro_batches, keep, self._runner)
        with self._runner.root.gathered():
            loss = trainer.forward_backward(batch.micro_batches, mixed_loss)
        cross_entropy, divergence = trainer.runner.all_reduce_sum(totals)
        return replace(loss, metrics=({} if settings.on_policy else {"sft_loss": cross_entropy}) | {"kl": divergence})

    def setup(self, trainer: Trainer) -> None:
        from tunewright.distributed.parallelize import parallelize_frozen
        from tunewright.training.sampler import Sampler

        spec = trainer.spec
        _log.info(f"Loading the teacher, {spec.distill.teacher}.")
        layout, weight_format = self._layout(Layout.given(spec.parallel)), self._weight_format(spec)
        self._runner = parallelize_frozen(self._model, spec, layout, weight_format, trainer.model.device, trainer.world)
        trainer.runner.models.append(self._model)
        if plan := self.sampling(spec):
            self._sampler = Sampler(trainer, plan)

    # Checks

    def check_settings(self, spec: Spec, facts: Facts) -> None:
        if not spec.distill.teacher:
            raise SpecError("objective=distill needs distill.teacher: a hub id or a folder.")
        if spec.distill.on_policy:
            check_can_sample(spec, facts, "distill.on_policy=true")

    def fetch(self, spec: Spec, *, weights: bool) -> tuple[Spec, list[Path]]:
        try:
            folder = hub.locate(_teacher_spec(spec).model, weights=weights)
        except ModelError as error:
            raise ModelError(f"distill.teacher: {error}") from None
        teacher = hub.pin(_teacher_spec(spec).model, folder)
        return spec.updated({"distill.teacher": teacher.path, "distill.revision": teacher.revision}), [folder]

    def check_data(self, spec: Spec, folder: Path, data: TrainingData, world: World, note: Note) -> Spec:
        """Make sure that the teacher reads the rows as its student does."""
        from tunewright.data.encoder import Encoder
        from tunewright.data.images import is_video

        with world.main_first():
            pinned, (teacher_folder,) = self.fetch(spec, weights=False)
        if not (data.encoder or any(folder.glob("tokenizer*"))):
            note("The model has no tokenizer, so only the size of its vocabulary is compared with the teacher's.")
            return pinned
        name, student = f"The teacher, {spec.distill.teacher},", data.encoder or Encoder(folder, spec.data)
        for_text = spec.data.model_copy(update={"image_tokens": None, "image_processor": {}, "video_frames": None})
        teacher = Encoder(teacher_folder, for_text)
        if difference := _tokenizer_difference(student, teacher):
            raise ModelError(f"{name} has another tokenizer than the model: {difference}. Choose one with the same.")
        for video, what, sees in ((False, "an image", teacher.vision), (True, "a video", teacher.takes_video)):
            rows = chain(data.training, data.validation)
            row = next((row for row in rows if video in map(is_video, row.images)), None)
            if row and not (sees and _sees_alike(student, Encoder(teacher_folder, spec.data), row)):
                lack = "takes no video" if teacher.vision else "takes only text"
                how = "makes other tokens or pixels of it" if sees else lack
                raise ModelError(
                    f"The row of {row.origin} has {what}. {name} {how}. Choose one with the model's image processor."
                )
        if data.encoder and teacher.tokenizer.chat_template != student.tokenizer.chat_template:
            note(f"{name} has another chat template than the model, but reads the rows as the model's renders them.")
        return pinned

    def open_models(self, spec: Spec, model: Model, device: torch.device, world: World) -> None:
        with world.main_first():
            _, (self._folder,) = self.fetch(spec, weights=True)
        self._model = open_model(self._folder, _teacher_spec(spec), device)
        _check_vocabulary(spec, model.vocabulary, self._model.vocabulary)
        if not self._model.quantizable and spec.distill.weights not in (None, "bf16"):
            raise SpecError(
                f"distill.weights={spec.distill.weights}, but this teacher cannot be quantized. Set it to null."
            )
        self._shape = replace(self._model.shape(_teacher_spec(spec)).as_frozen(), measured={})

    def read_configs(self, spec: Spec, shape: ModelShape, note: Note) -> None:
        teacher = _teacher_spec(spec)
        self._shape = read_shape(hub.locate_config(teacher.model), teacher, note).as_frozen()
        _check_vocabulary(spec, shape.vocabulary, self._shape.vocabulary)

    def fingerprints(self) -> dict[str, str]:
        from tunewright.training.identity import model_fingerprints

        listed = json.dumps(model_fingerprints(self._folder, self._model))
        return {"teacher": hashlib.sha256(listed.encode()).hexdigest()}

    # Cost

    def layout_obstacle(self, job: JobProfile, layout: Layout) -> str | None:
        cause, teacher = obstacle(self._layout(layout), self._shape.sharding), job.spec.distill.teacher
        return cause and f"The teacher, {teacher}, cannot share this layout. {cause} Lower that degree."

    def add_memory(self, job: JobProfile, layout: Layout, stages: list[StageMemory]) -> list[StageMemory]:
        """The teacher runs while the student holds no activations. Its head's input stays for the whole step."""
        *earlier, last = memory.estimate(self._job(job), self._layout(layout), self._weight_format(job.spec), "full")
        tokens = job.batches.most_tokens(layout.dp)
        hidden = tokens * self._shape.width * job.itemsize / (layout.tp * layout.cp)
        logits = min(_LOSS_CHUNK, tokens) * self._shape.vocabulary * _LOGIT_BYTES
        teachers = [*earlier, replace(last, buffers=last.buffers + hidden, logits=logits)]
        return [
            replace(
                student,
                weights=student.weights + teacher.weights,
                buffers=student.buffers + teacher.buffers,
                working_rate=max(student.working_rate, teacher.working_rate),
                logits=student.logits + teacher.logits,
            )
            for student, teacher in zip(stages, teachers, strict=True)
        ]

    def step_seconds(self, job: JobProfile, layout: Layout, micro_batch_tokens: int, supervised: float) -> float:
        job, layout = self._job(job), self._layout(layout)
        stages = speed.stage_times(job, layout, speed.block_times(job, layout, self._weight_format(job.spec), "none"))
        micro_batches = speed.typical_micro_batches(job, layout, micro_batch_tokens)
        return supervised + speed.FORWARD_SHARE["lora"] * speed.step_seconds(stages, *micro_batches)

    def disk_bytes(self) -> dict[str, float]:
        return {"teacher": self._shape.stored_bytes}

    def _job(self, job: JobProfile) -> JobProfile:
        return replace(job, shape=self._shape, objective=Objective())

    def _weight_format(self, spec: Spec) -> WeightFormat:
        return spec.distill.weights or self._shape.stored

    def _layout(self, layout: Layout) -> Layout:
        """Give each process the same tokens of the teacher as of the student, and an even share of its weights."""
        experts = max(1, self._shape.sharding.experts) if self._shape.sharding else 1
        stages = tuple((len(self._shape.layers) + stage) // layout.pp for stage in range(layout.pp))
        return replace(layout, ep=math.gcd(layout.ep, experts), stages=stages if layout.pp > 1 else None)


def _teacher_spec(spec: Spec) -> Spec:
    """Return the spec that finds and builds the teacher: a checkpoint without adapters or MTP."""
    model = {"path": spec.distill.teacher, "revision": spec.distill.revision}
    return Spec().updated({"model": model, "method": "full", "full.language": False, "train.mtp_weight": 0})


def _check_vocabulary(spec: Spec, student: int, teacher: int) -> None:
    if teacher != student:
        raise ModelError(
            f"The teacher, {spec.distill.teacher}, has a vocabulary of {teacher:,} tokens, and the model one of "
            f"{student:,}. Choose one with the same."
        )


def _tokenizer_difference(student: Encoder, teacher: Encoder) -> str | None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if unlike := ours.items() ^ theirs.items():
        _, token = min((number, token) for token, number in unlike)
        return f"{token!r} is {theirs.get(token, 'no token')} to it, and {ours.get(token, 'no token')} to the model"
    ours, theirs = (json.loads(encoder.tokenizer.backend_tokenizer.to_str()) for encoder in (student, teacher))
    parts = [what for key, what in _TOKENIZER_PARTS.items() if ours[key] != theirs[key]]
    return f"they differ in their {parts[0]}" if parts else None


def _sees_alike(student: Encoder, teacher: Encoder, row: Example) -> bool:
    ours = student.media(row)
    with suppress(DataError):
        theirs = teacher.media(row)
        return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    return False
