"""The optimizer, its learning-rate schedule, and the schedule of validation and early stopping."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from tunewright.config.spec import TrainSpec
from tunewright.distributed.fsdp import to_local
from tunewright.distributed.parallelize import ParallelModel
from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast

MOMENTS = ("exp_avg", "exp_avg_sq")
_LARGE = 2**23  # values; smaller tensors are quicker when one call takes many


def build_optimizer(parallel: ParallelModel, train: TrainSpec) -> torch.optim.Optimizer:
    """Return Adam or AdamW over this process's parameters. Vectors, such as norms and biases, get no weight decay."""
    alike: dict[tuple[bool, object], list[Tensor]] = defaultdict(list)  # one fused call takes tensors sharded alike
    for one in parallel.parameters.values():
        alike[one.parameter.dim() > 1, getattr(one.parameter, "device_mesh", None)].append(one.parameter)
    groups = [{"params": some, "weight_decay": train.weight_decay * decays} for (decays, _), some in alike.items()]
    kind = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    optimizer = kind(groups or [{"params": []}], train.lr, (train.beta1, train.beta2), fused=True)
    if parallel.trainable.dora:  # which goes by these versions, and a fused step leaves them as they were
        tensors = [one.parameter for one in parallel.parameters.values()]
        optimizer.register_step_post_hook(lambda *_: torch.autograd.graph.increment_version(tensors))
    return optimizer


def take_step(optimizer: torch.optim.Optimizer, lr: float, clip: Tensor, dtype: torch.dtype) -> None:
    """Update the weights, with their gradients multiplied by `clip`. `dtype` is that of the job's arithmetic.

    On a GPU our own kernel takes the large ones, since PyTorch's reaches only three quarters of the memory's speed.
    """
    others = []
    for group in optimizer.param_groups:
        group["lr"] = lr
        for parameter in group["params"]:
            weight, gradient = to_local(parameter), to_local(parameter.grad)
            is_plain = weight.is_contiguous() and gradient.is_contiguous()
            if parameter.numel() < _LARGE or not (is_plain and weight.numel() and is_fast(weight, dtype)):
                others.append(gradient)
                continue
            if not (state := optimizer.state[parameter]):
                state |= {moment: torch.zeros_like(parameter) for moment in MOMENTS} | {"step": clip.new_zeros(())}
            moments = [to_local(state[moment]) for moment in MOMENTS]
            fast.elementwise.adam(weight, gradient, moments, state["step"].add_(1), clip, group)
            parameter.grad = None  # so that PyTorch passes over it
    if others:
        torch._foreach_mul_(others, clip)
    optimizer.step()


def learning_rate(step: int, steps: int, train: TrainSpec, restarts: Sequence[int] = ()) -> float:
    """Return a step's learning rate.

    It reaches `lr` at the last warm-up step. It would reach `min_lr` one step after the last, so no step is wasted.
    After each of the `restarts`, the steps that were added follow the whole schedule again.
    """
    start = max((one for one in restarts if one < step), default=0)
    step, steps = step - start, min((one for one in restarts if one >= step), default=steps) - start
    warmup = warmup_steps(steps, train)
    if step <= warmup:
        return train.lr * step / warmup
    progress = (step - warmup) / (steps - warmup + 1)
    decaying = math.ceil(round(steps * train.decay, 6))  # as in Megatron, these may overlap the warm-up
    shares = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
        "wsd": 1 - math.sqrt(max(0, step - (steps - decaying)) / (decaying + 1)),
    }
    return train.min_lr + (train.lr - train.min_lr) * shares[train.schedule]


def warmup_steps(steps: int, train: TrainSpec) -> int:
    return max(1, math.floor(round(steps * train.warmup, 6)) if train.warmup_steps is None else train.warmup_steps)


@dataclass
class Validations:
    """A run's validation losses. They decide when it has a new best checkpoint, and when it stops early."""

    train: TrainSpec
    epoch_steps: int
    losses: dict[int, float]  # by step
    restart: int = 0  # the step from which the run was trained for longer, where its patience begins again

    @classmethod
    def of(cls, train: TrainSpec, rows: int, losses: dict[int, float], restart: int = 0) -> Self:
        return cls(train, math.ceil(rows / train.batch_size), losses, restart)

    def is_due(self, step: int) -> bool:
        """Whether the step completes another `train.validate_every` steps, or another `train.validate_epochs`."""
        if self.train.validate_every and step % self.train.validate_every == 0:
            return True
        if not self.train.validate_epochs:
            return False
        steps = max(1, self.train.validate_epochs * self.epoch_steps)
        return math.floor(round(step / steps, 6)) > math.floor(round((step - 1) / steps, 6))

    def are_too_few(self, steps: int) -> bool:
        """Whether `train.patience` could never run out before the last of so many steps."""
        needed = (self.train.patience or -1) + 1  # the first sets the loss to beat
        return len([*islice(filter(self.is_due, range(self.restart + 1, steps)), needed)]) < needed

    @property
    def last_is_best(self) -> bool:
        losses = [loss for _, loss in self._trained]
        return all(loss >= losses[-1] for loss in losses[:-1])

    @property
    def out_of_patience(self) -> bool:
        """Whether to stop early. An improvement is measured from the last one that counted, so small ones add up."""
        train, losses, best = self.train, [one for one in self._trained if one[0] >= self.restart], 0
        if not losses:
            return False
        for number, (_, loss) in enumerate(losses):
            if loss < losses[best][1] - train.min_gain:
                best = number
        validations_since, steps_since = len(losses) - 1 - best, losses[-1][0] - losses[best][0]
        return (
            validations_since >= (train.patience or math.inf)
            or steps_since >= (train.patience_epochs or math.inf) * self.epoch_steps
        )

    @property
    def _trained(self) -> list[tuple[int, float]]:
        """The steps and their losses, without the validation before the first step."""
        return [(step, loss) for step, loss in self.losses.items() if step]
