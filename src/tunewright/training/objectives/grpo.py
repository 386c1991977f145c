"""Group relative policy optimization (GRPO). `docs/reinforcement-learning.md` has the formulas.

A step samples a group of answers to each prompt, scores them, and takes one update towards those that beat their
group. The policy that sampled them is therefore the one that is being updated, and TRL's clipping never acts.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from tunewright.config.conditions import Condition, Facts
from tunewright.config.spec import GrpoSpec, Spec
from tunewright.data.metrics import METRICS
from tunewright.errors import CheckError, ModelError, RewardError, RunError, SpecError
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.sampling import check_can_sample
from tunewright.plan.speed import FORWARD_SHARE
from tunewright.runs import atomic
from tunewright.training.objectives import Note, Objective, SamplingPlan

if TYPE_CHECKING:
    from torch import Tensor

    from tunewright.data.encoder import Example
    from tunewright.data.loader import TrainingData
    from tunewright.distributed.world import World
    from tunewright.training.rewards import Rewards
    from tunewright.training.sampler import Rollout, Sampler
    from tunewright.training.trainer import LossInput, PackedBatch, StepLoss, Trainer

REFERENCE = "reference.safetensors"
MOST_IMPORTANCE = 3.0  # the cap on the trainer's probability of a token over the sampler's
_LEAST_STEPS, _LEAST_GROUPS = 5, 128  # before a run in which no group has differed is stopped
_log = logging.getLogger("tunewright")


class Grpo(Objective):
    description = "reinforcement learning (GRPO)"
    has_rewards = True
    cost_is_calibrated = False
    conditions = (Condition("data.truncate", lambda spec, _: False, "another objective than grpo", harmful=True),)

    _rewards: Rewards
    _sampler: Sampler
    _reference: dict[str, Tensor]  # the trained parameters as the run began, if there is a KL term
    _has_differed: bool  # whether any group of the run has differed in reward

    def __init__(self) -> None:
        self._advantages: dict[Rollout, float] = {}  # of the current step

    def sampling(self, spec: Spec) -> SamplingPlan:
        grpo = spec.grpo
        metrics = tuple(name for name in grpo.reward if _is_built_in(name))
        return SamplingPlan(
            grpo.generations, grpo.max_new_tokens, grpo.temperature, metrics, metrics != grpo.reward, grpo.ignore_eos
        )

    def read_batch(self, trainer: Trainer, rows: Sequence[Example]) -> PackedBatch:
        return self._sampler.read_prompts(rows)

    def make_batch(self, trainer: Trainer, batch: PackedBatch) -> PackedBatch:
        """Sample and score. An answer with no advantage has no gradient, so only a KL term needs it trained on."""
        settings = trainer.spec.grpo
        rollouts = self._scored(trainer, batch, self._sampler.sample(batch))
        groups = [rollouts[at : at + settings.generations] for at in range(0, len(rollouts), settings.generations)]
        rewards = [[one.reward for one in group] for group in groups]
        self._advantages = dict(zip(rollouts, chain(*advantages(rewards, settings.scale_rewards)), strict=True))
        equal_groups = fmean(not any(self._advantages[one] for one in group) for group in groups)
        fields = self._sampler.step_fields(batch.rows, rollouts) | _describe_rewards(rollouts)
        self._check_learning(trainer, rollouts, equal_groups)
        trained = [one for one in rollouts if settings.beta or self._advantages[one]]
        sampled = self._sampler.pack(batch, trained, fields | {"equal_groups": equal_groups})
        return replace(sampled, has_gradient=equal_groups < 1)

    def compute_loss(self, trainer: Trainer, batch: PackedBatch) -> StepLoss:
        import torch

        from tunewright.kernels.backend import send
        from tunewright.kernels.loss import token_log_probs
        from tunewright.training.sampler import SampledBatch

        assert isinstance(batch, SampledBatch)
        settings, device, rollouts = trainer.spec.grpo, trainer.model.device, batch.rollouts
        is_constant = settings.loss == "dr_grpo"
        count = len(self._advantages) * settings.max_new_tokens if is_constant else batch.fields["sampled_tokens"]
        reference, totals = dict[int, torch.Tensor](), torch.zeros(2, device=device)

        def log_probs(inputs: LossInput) -> Tensor:
            return token_log_probs(inputs.hidden, inputs.targets, inputs.head, settings.temperature)

        def policy_loss(inputs: LossInput) -> Tensor:
            own = [rollouts[row] for row in inputs.batch.rows if row in rollouts]  # the rest is padding
            known = [(logprob, self._advantages[one]) for one in own for logprob in one.logprobs]
            sampled, advantage = send(torch.tensor(known).view(-1, 2), device).T
            current = log_probs(inputs)
            losses, kl = token_losses(current, sampled, advantage, reference.pop(inputs.index, None), settings)
            totals.add_(torch.stack([estimated_kl(sampled, current).sum(), kl.sum()]).detach() / inputs.batch_targets)
            return losses.sum() / count

        if settings.beta:
            with self._as_the_run_began(trainer):
                trainer.forward_only(batch.micro_batches, lambda one: reference.update({one.index: log_probs(one)}))
        loss = trainer.forward_backward(batch.micro_batches, policy_loss)
        sampler_kl, kl = trainer.runner.all_reduce_sum(totals)
        metrics = {"sampler_kl": sampler_kl} if rollouts else {}
        return replace(loss, metrics=metrics | ({"kl": kl} if settings.beta else {}))

    def validate(self, trainer: Trainer) -> dict[str, Any]:
        """Answer each held-out prompt greedily. The loss is minus the reward, so that the lowest is still the best."""
        from tunewright.training.sampler import describe_answers

        def answer(batch: PackedBatch) -> list[Rollout]:
            return self._scored(trainer, batch, self._sampler.sample(batch, greedy=True))

        batches = trainer.validation_batches(trainer.spec.train.batch_size * trainer.spec.grpo.generations)
        rollouts = list(chain(*trainer.evaluate_batches(batches, answer)))
        if not (rewards := _describe_rewards(rollouts)):
            raise RewardError("Every reward returned None for every validation row, so there is nothing to compare.")
        return {"loss": 0 - rewards["reward"]} | rewards | describe_answers(rollouts)

    def _scored(self, trainer: Trainer, batch: PackedBatch, own: list[Rollout]) -> list[Rollout]:
        """Score this process's rollouts, and return everyone's. If a reward fails in one process, all of them stop."""
        failure = None
        try:
            self._rewards.score(
                [batch.rows[one.row] for one in own], own, trainer.step - trainer.model.training, trainer.steps
            )
        except RewardError as error:
            failure = error
        if message := next(filter(None, trainer.world.gather(failure and str(failure))), None):
            raise failure or RewardError(message)
        return self._sampler.gather(own)

    def _check_learning(self, trainer: Trainer, rollouts: Sequence[Rollout], equal_groups: float) -> None:
        """Stop a run in which no group has ever differed in reward, once that can no longer be chance."""
        self._has_differed |= equal_groups < 1
        if self._has_differed:
            return
        groups = trainer.step * min(trainer.spec.train.batch_size, len(trainer.data.training))
        is_hopeless = trainer.step >= _LEAST_STEPS and groups >= _LEAST_GROUPS
        if is_hopeless or trainer.step == trainer.steps:
            message = (
                f"Up to step {trainer.step:,}, the answers to a prompt have never differed in reward, so there was "
                f"nothing to learn from. {_why_equal(rollouts)} One answer was {rollouts[0].text[-200:]!r}."
            )
            if is_hopeless:
                raise CheckError(message)
            _log.warning(message)
            trainer.notes.append(message)

    # The reference

    def setup(self, trainer: Trainer) -> None:
        """A resumed run has not yet restored its checkpoint, so only adapters from `lora.init` need to be read back."""
        from tunewright.training.sampler import Sampler
        from tunewright.weights.io import load_tensors

        spec, parameters = trainer.spec, trainer.parallel.parameters if trainer.spec.grpo.beta else {}
        self._sampler = Sampler(trainer, self.sampling(spec))
        self._reference = {name: one.parameter.detach().to("cpu", copy=True) for name, one in parameters.items()}
        past = [event for event in trainer.run.events("step") if event["step"] <= trainer.step] if trainer.step else []
        self._has_differed = any(event["equal_groups"] < 1 for event in past)
        if trainer.step and spec.grpo.beta and spec.lora.init:
            try:
                saved = load_tensors(file := trainer.run.path / REFERENCE)
                self._reference = {name: saved[name] for name in parameters}
            except (ModelError, KeyError, ValueError) as error:
                raise RunError(f"{file} is missing or damaged, and the KL term needs it. {error}") from None

    def before_first_step(self, trainer: Trainer) -> None:
        from tunewright.weights.io import save_with_checksum

        if self._reference and trainer.spec.lora.init and trainer.world.is_main:
            with atomic.staged(trainer.run.path / REFERENCE) as draft:
                save_with_checksum(draft, self._reference)

    @contextmanager
    def _as_the_run_began(self, trainer: Trainer) -> Iterator[None]:
        """Exchange the parameters with the reference's, which wait in host memory, for the length of the block."""

        def exchange() -> None:
            for name, one in trainer.parallel.parameters.items():
                waiting, self._reference[name] = self._reference[name], one.parameter.detach().to("cpu", copy=True)
                one.parameter.detach().copy_(waiting)

        exchange()
        trainer.model.eval()
        try:
            yield
        finally:
            exchange()
            trainer.model.train()

    # Cost

    def step_seconds(self, job: JobProfile, layout: Layout, micro_batch_tokens: int, supervised: float) -> float:
        """Add the reference's forward pass. The planner itself counts the sampling."""
        return supervised * (1 + FORWARD_SHARE[job.spec.method] * bool(job.spec.grpo.beta))

    # Checks

    def check_settings(self, spec: Spec, facts: Facts) -> None:
        check_can_sample(spec, facts, "objective=grpo")
        rewards, weights = spec.grpo.reward, spec.grpo.reward_weights
        for name in (name for name in rewards if not _is_built_in(name)):
            if spec.data.confined or ":" not in name:
                own = "" if spec.data.confined else ", or your own FILE.py:FUNCTION"
                raise SpecError(f"grpo.reward: {name!r} is not a metric. Choose auto, {', '.join(METRICS)}{own}.")
        if len({*rewards}) < len(rewards):
            raise SpecError("grpo.reward names a reward twice. Name it once, and weight it in grpo.reward_weights.")
        if weights is not None and (len(weights) != len(rewards) or not any(weights)):
            raise SpecError(f"grpo.reward_weights needs {len(rewards)} weights, one for each reward and not all 0.")

    def with_defaults(self, spec: Spec) -> Spec:
        """Give rewards' files absolute paths, so that the run resumes from any folder."""

        def pinned(name: str) -> str:
            file, _, function = name.rpartition(":")
            return f"{Path(file).expanduser().absolute()}:{function}" if file.endswith(".py") else name

        return super().with_defaults(spec).updated({"grpo.reward": tuple(map(pinned, spec.grpo.reward))})

    def check_data(self, spec: Spec, folder: Path, data: TrainingData, world: World, note: Note) -> Spec:
        from tunewright.training.rewards import Rewards

        self._rewards = Rewards(spec.grpo.reward, spec.grpo.reward_weights)
        self._rewards.check_callable(chain(data.training, data.validation))
        return spec


def advantages(groups: Sequence[Sequence[float | None]], scale: str) -> list[list[float]]:
    """Return how much each reward beats its group's mean. A reward of None has no advantage, and is not in the mean."""
    scored = [[reward for reward in group if reward is not None] for group in groups]

    def within(group: Sequence[float | None], known: list[float]) -> list[float]:
        if len({*known}) < 2:
            return [0.0] * len(group)
        mean, spread = fmean(known), 1 if scale == "none" else stdev(known if scale == "group" else chain(*scored))
        spread += 0 if scale == "none" else 1e-4
        return [0.0 if reward is None else (reward - mean) / spread for reward in group]

    return list(map(within, groups, scored))


def token_losses(
    current: Tensor, sampled: Tensor, advantage: Tensor, reference: Tensor | None, settings: GrpoSpec
) -> tuple[Tensor, Tensor]:
    """Return each token's loss and its KL term, given its log-probability under the trainer and under the sampler."""
    ratio = (current - current.detach()).exp()  # it is 1, and has the gradient of the log-probability
    importance = (current.detach() - sampled).exp().clamp(max=MOST_IMPORTANCE)
    losses = -advantage * importance * (current if settings.loss == "cispo" else ratio)
    kl = current.new_zeros(()) if reference is None else estimated_kl(current, reference) * ratio
    return losses + settings.beta * kl, kl


def estimated_kl(drawn_from: Tensor, other: Tensor) -> Tensor:
    """Estimate KL(drawn_from || other) from each token's two log-probabilities. No term is negative."""
    return (other - drawn_from).expm1() - (other - drawn_from)


def _is_built_in(reward: str) -> bool:
    return reward in ("auto", *METRICS)


def _describe_rewards(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Return the mean and the spread of the rewards and, if there are several kinds, the mean of each."""
    if not (totals := [one.reward for one in rollouts if one.reward is not None]):
        return {}
    fields: dict[str, Any] = {"reward": fmean(totals), "reward_std": stdev(totals) if len(totals) > 1 else 0.0}
    names = rollouts[0].rewards
    each = {name: [value for one in rollouts if (value := one.rewards[name]) is not None] for name in names}
    return fields | ({"rewards": {name: fmean(own) for name, own in each.items() if own}} if len(names) > 1 else {})


def _why_equal(rollouts: Sequence[Rollout]) -> str:
    rewards, cut_off = {one.reward for one in rollouts}, fmean(not one.finished for one in rollouts)
    if rewards == {None}:
        return "Every reward returned None."
    if len({(one.row, one.text) for one in rollouts}) == len({one.row for one in rollouts}):
        return "The model gave each prompt the same answer every time, so raise grpo.temperature."
    found = f"Every reward of the last step was {rewards.pop():g}. " if len(rewards) == 1 else ""
    if cut_off > 0.5:
        return f"{found}{cut_off:.0%} of the answers were cut off, so raise grpo.max_new_tokens."
    return (
        f"{found}Check that the reward reads the answers as you mean it to. If the task is too hard, teach its form "
        "by supervised fine-tuning first, or add a reward for partial credit. If it is too easy, use "
        "harder rows."
    )
