"""The objectives: what a job optimizes. Each is one module, which owns its checks, batches, loss and cost.

To add one, subclass `Objective` and name the class in `OBJECTIVES`. Any package may import this module, and nothing
else looks at the value of `spec.objective`. Planning and the service ask an objective for its checks and its cost, and
must not import torch. So an objective's module imports whatever needs torch inside the methods that train.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch

    from tunewright.config.conditions import Condition, Facts
    from tunewright.config.spec import Spec
    from tunewright.data.encoder import Example
    from tunewright.data.loader import TrainingData
    from tunewright.distributed.world import World
    from tunewright.models.base import Model
    from tunewright.plan.job import JobProfile
    from tunewright.plan.layout import Layout
    from tunewright.plan.memory import StageMemory
    from tunewright.plan.shapes import ModelShape
    from tunewright.training.trainer import PackedBatch, StepLoss, Trainer

OBJECTIVES = {
    "sft": "tunewright.training.objectives:Objective",
    "pretrain": "tunewright.training.objectives:Pretraining",
    "dpo": "tunewright.training.objectives.dpo:Dpo",
    "distill": "tunewright.training.objectives.distill:Distillation",
    "grpo": "tunewright.training.objectives.grpo:Grpo",
}
Note = Callable[[str], object]


@dataclass(frozen=True)
class SamplingPlan:
    """How an objective samples its own answers. Its rows are then read as prompts, and the planner counts a cache."""

    generations: int  # for each prompt
    max_new_tokens: int
    temperature: float
    metrics: tuple[str, ...] = ()  # that score an answer against the row's reference
    reads_columns: bool = False  # whether the user's own code is given all of a row's columns
    ignore_eos: bool = False
    section: str = "grpo"  # of the settings, for messages


def objective_of(spec: Spec) -> Objective:
    """Return a new instance of the spec's objective. A job keeps one from its first check to its last step."""
    return resolve_name(OBJECTIVES[spec.objective])()


class Objective:
    """Supervised fine-tuning: cross-entropy on the tokens in the loss mask. Other objectives override parts of it."""

    description: ClassVar[str] = "supervised fine-tuning"  # for the model card
    takes_pairs: ClassVar[bool] = False  # whether each row has a chosen and a rejected answer
    trains_on_every_token: ClassVar[bool] = False  # of a corpus that is streamed, and not only on answers
    trains_mtp: ClassVar[bool] = True  # whether an MTP block learns by default
    has_rewards: ClassVar[bool] = False  # whether it validates by reward, so that the "loss" there is minus that
    conditions: ClassVar[tuple[Condition, ...]] = ()  # under which settings act, beside the general ones

    # Batches and loss

    def sampling(self, spec: Spec) -> SamplingPlan | None:
        return None

    def read_batch(self, trainer: Trainer, rows: Sequence[Example]) -> PackedBatch:
        """Prepare a step's rows. This runs on another thread, while the step before is still changing the model."""
        return trainer.pack(rows)

    def make_batch(self, trainer: Trainer, batch: PackedBatch) -> PackedBatch:
        """Return what to train on. An objective may sample from `trainer.model` here, and `trainer.pack` the result."""
        return batch

    def compute_loss(self, trainer: Trainer, batch: PackedBatch) -> StepLoss:
        """Return the batch's loss and, in training, accumulate its gradients."""
        return trainer.forward_backward(batch.micro_batches)

    def validate(self, trainer: Trainer) -> dict[str, Any]:
        """Return the fields of the `validation` event. The checkpoint with the lowest "loss" is the best."""
        return trainer.validation_loss()

    def setup(self, trainer: Trainer) -> None:
        """Load whatever the loss needs. This is called whenever a run starts or resumes."""

    def before_first_step(self, trainer: Trainer) -> None:
        """Do any work that needs the model as it is before training. A resumed run does not repeat it."""

    # Checks, in the order in which a job makes them

    def check_settings(self, spec: Spec, facts: Facts) -> None:
        """Refuse settings that this objective cannot work with."""

    def mtp_is_default(self, spec: Spec) -> bool:
        """Whether an MTP block learns unless `train.mtp_weight` says otherwise. It never does from sampled answers."""
        return self.trains_mtp and not self.sampling(spec)

    def with_defaults(self, spec: Spec) -> Spec:
        return spec if self.mtp_is_default(spec) else spec.updated({"train.mtp_weight": spec.train.mtp_weight or 0})

    def fetch(self, spec: Spec, *, weights: bool) -> tuple[Spec, list[Path]]:
        """Download any other models that it uses. Return the spec with them pinned, and their folders."""
        return spec, []

    def check_data(self, spec: Spec, folder: Path, data: TrainingData, world: World, note: Note) -> Spec:
        """Check the encoded rows before any weights are fetched. `folder` is the model's."""
        return spec

    def open_models(self, spec: Spec, model: Model, device: torch.device, world: World) -> None:
        """Open any other models, without their weights, and check them against the one that is trained."""

    def read_configs(self, spec: Spec, shape: ModelShape, note: Note) -> None:
        """Do the same from their configs alone, for `plan`."""

    def fingerprints(self) -> dict[str, str]:
        """Return hashes of whatever else must be unchanged for the run to resume."""
        return {}

    # Cost

    cost_is_calibrated: ClassVar[bool] = True  # whether the planner's estimates have been measured for it
    memory_advice: ClassVar[str] = ""  # added to the message for a job that does not fit

    def layout_obstacle(self, job: JobProfile, layout: Layout) -> str | None:
        """Return why it cannot use a layout that the model allows, if it cannot."""
        return None

    def add_memory(self, job: JobProfile, layout: Layout, stages: list[StageMemory]) -> list[StageMemory]:
        """Return each stage's memory, given that of supervised training."""
        return stages

    def step_seconds(self, job: JobProfile, layout: Layout, micro_batch_tokens: int, supervised: float) -> float:
        """Return a step's time, given that of a supervised step on the same tokens."""
        return supervised

    def disk_bytes(self) -> dict[str, float]:
        return {}


class Pretraining(Objective):
    """The same loss, on every token of a corpus."""

    description = "continued pretraining"
    trains_on_every_token = True
