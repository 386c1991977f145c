"""Direct preference optimization (DPO). `docs/training.md` has the formulas.

The reference is the model as the run begins. It scores each pair once, before the first step, and only those scores are
kept, so no second model is ever in memory.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tunewright.config.conditions import Condition, Facts
from tunewright.config.spec import DpoSpec, Spec
from tunewright.errors import ModelError, RunError, SpecError
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.speed import FORWARD_SHARE
from tunewright.runs import atomic
from tunewright.training.objectives import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from tunewright.data.encoder import Example
    from tunewright.data.packing import MicroBatch
    from tunewright.training.trainer import LossInput, PackedBatch, StepLoss, Trainer

REFERENCE = "reference.safetensors"
_PROGRESS_SECONDS = 30
_log = logging.getLogger("tunewright")


class Dpo(Objective):
    description = "direct preference optimization (DPO)"
    takes_pairs = True
    trains_mtp = False
    cost_is_calibrated = False
    conditions = (
        Condition(
            "dpo.beta dpo.average_preference",
            lambda spec, _: spec.dpo.preference_weight,
            "a dpo.preference_weight above 0",
        ),
        Condition("dpo.average_sft", lambda spec, _: spec.dpo.sft_weight, "a dpo.sft_weight above 0"),
        Condition("data.fill", lambda spec, _: False, "another objective than dpo", harmful=True),
        Condition(
            "moe.capacity moe.force_balance",
            lambda spec, _: False,
            "another objective than dpo",
            "These act only in training, so DPO would take their effect for a reward. Leave them unset.",
            harmful=True,
        ),
    )

    def __init__(self) -> None:
        self._reference: dict[int, list[float]] = {}  # the log-probabilities of each pair's two answers

    def compute_loss(self, trainer: Trainer, batch: PackedBatch) -> StepLoss:
        """Take two passes, because a pair's tokens may lie in several micro-batches and processes.

        The first finds the loss, and its slope in each answer's log-probability. The second backpropagates the
        log-probabilities, weighted by those slopes, which gives the same gradient.
        """
        import torch

        from tunewright.kernels.backend import send
        from tunewright.training.trainer import StepLoss

        log_probs, device = trainer.log_probs(batch).view(-1, 2), trainer.model.device
        reference = send(torch.tensor([self._reference[_key(row)] for row in batch.rows]), device)
        counts = [int(answer.loss_mask.sum()) for answer in batch.examples]
        lengths = send(torch.tensor(counts), device).view(-1, 2)
        loss, slopes, metrics = dpo_loss(log_probs, reference, lengths, trainer.spec.dpo)
        result = StepLoss(loss[None], sum(counts), metrics=metrics, pairs=len(batch.rows))
        if not trainer.model.training:
            return result

        weights = slopes.new_zeros(slopes.numel() + 1)  # the last is for padding
        weights[:-1] = slopes.flatten()

        def weighted_log_probs(inputs: LossInput) -> Tensor:
            return (inputs.sequence_log_probs() * weights[batch.positions_of(inputs.batch, device)]).sum()

        chosen_only = [_masked_to(micro_batch, set(batch.rows)) for micro_batch in batch.micro_batches]
        learned = trainer.forward_backward(batch.micro_batches, weighted_log_probs, mtp_batches=chosen_only)
        learned.means[0] = loss
        return replace(result, means=learned.means, expert_loads=learned.expert_loads)

    def before_first_step(self, trainer: Trainer) -> None:
        """Score every pair with the untrained model, and save the scores."""
        import torch

        from tunewright.weights.io import save_with_checksum

        def remember(batch: PackedBatch) -> None:
            for row, pair in zip(batch.rows, trainer.log_probs(batch).view(-1, 2).tolist(), strict=True):
                self._reference.setdefault(_key(row), pair)

        _log.info("Scoring the pairs with the model as it is now, which is DPO's reference.")
        trainer.evaluate_batches(_with_unseen_pairs(trainer.all_batches()), remember)
        if trainer.world.is_main:
            keys, log_probs = torch.tensor([*self._reference]), torch.tensor([*self._reference.values()])
            with atomic.staged(trainer.run.path / REFERENCE) as draft:
                save_with_checksum(draft, {"pairs": keys, "log_probabilities": log_probs})

    def setup(self, trainer: Trainer) -> None:
        """Read the reference's scores, if the run is resuming."""
        from tunewright.weights.io import load_tensors

        if not trainer.step:
            return
        file = trainer.run.path / REFERENCE
        try:
            tensors = load_tensors(file)
            self._reference = dict(zip(tensors["pairs"].tolist(), tensors["log_probabilities"].tolist(), strict=True))
        except (ModelError, KeyError, ValueError) as error:
            raise RunError(f"{file} is missing or damaged, and DPO cannot resume without it. {error}") from None

    def check_settings(self, spec: Spec, facts: Facts) -> None:
        if facts.streams:
            raise SpecError("objective=dpo takes a file of pairs, not a corpus, a blend or data.fill, which stream.")
        if spec.train.mtp_weight and spec.drops:
            raise SpecError("DPO's two passes must drop the same values, which train.mtp_weight prevents. Set it to 0.")
        if not (spec.dpo.preference_weight or spec.dpo.sft_weight):
            raise SpecError("dpo.preference_weight and dpo.sft_weight are both 0, which leaves nothing to learn.")

    def step_seconds(self, job: JobProfile, layout: Layout, micro_batch_tokens: int, supervised: float) -> float:
        """Add the first pass, and the reference's pass spread over the epochs."""
        return supervised * (1 + FORWARD_SHARE[job.spec.method] * (1 + 1 / (job.spec.train.epochs or 1)))


def dpo_loss(
    log_probs: Tensor, reference: Tensor, lengths: Tensor, settings: DpoSpec
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the loss, its gradient with respect to `log_probs`, and the event's metrics. Each input is [pairs, 2]."""
    import torch

    with torch.enable_grad():
        log_probs = log_probs.detach().requires_grad_()
        rewards = settings.beta * (log_probs - reference) / (lengths if settings.average_preference else 1)
        chosen, rejected = rewards.T
        metrics = {
            "preference_loss": -torch.nn.functional.logsigmoid(chosen - rejected).mean(),
            "sft_loss": -(log_probs / (lengths if settings.average_sft else 1))[:, 0].mean(),
            "chosen_reward": chosen.mean(),
            "rejected_reward": rejected.mean(),
            "reward_margin": (chosen - rejected).mean(),
            "reward_accuracy": (chosen > rejected).float().mean(),
        }
        loss = settings.preference_weight * metrics["preference_loss"] + settings.sft_weight * metrics["sft_loss"]
        (slopes,) = torch.autograd.grad(loss, log_probs)
    return loss.detach(), slopes, {name: metric.detach() for name, metric in metrics.items()}


def _with_unseen_pairs(batches: Iterable[Sequence[Example]]) -> Iterator[Sequence[Example]]:
    """Yield the batches that have a new pair. They stay whole, so the first step is rounded as its reference was."""
    seen, last_report = set[int](), time.monotonic()
    for rows in batches:
        if not seen.issuperset(keys := [_key(row) for row in rows]):
            seen.update(keys)
            yield rows
        if time.monotonic() > last_report + _PROGRESS_SECONDS:
            _log.info(f"Scored {len(seen):,} pairs.")
            last_report = time.monotonic()


def _masked_to(batch: MicroBatch, examples: set[Example]) -> MicroBatch:
    """Return the micro-batch with only these examples in its loss mask."""
    kept = batch.loss_mask.new_tensor([example in examples for example in batch.rows])
    return replace(batch, loss_mask=batch.loss_mask & kept.repeat_interleave(batch.ids.new_tensor(batch.lengths)))


def _key(pair: Example) -> int:
    from tunewright.data.dataset import fingerprint

    return int(fingerprint([pair])[:15], 16)
