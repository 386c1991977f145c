"""How many steps a run takes, which rows each one gets, and its learning rate. All follow from the spec alone."""

import math

from tunewright.config.spec import TrainSpec


def learning_rate(step: int, steps: int, train: TrainSpec) -> float:
    """Rises to `lr` at the last warm-up step, and would reach `min_lr` one step after the last, so none is wasted."""
    warmup = max(1, math.floor(round(steps * train.warmup, 6)) if train.warmup_steps is None else train.warmup_steps)
    if step <= warmup:
        return train.lr * step / warmup
    progress = (step - warmup) / (steps - warmup + 1)
    decaying = min(steps - warmup, math.ceil(round(steps * train.decay, 6)))
    shares = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
        "wsd": 1 - math.sqrt(max(0, step - (steps - decaying)) / (decaying + 1)),
    }
    return train.min_lr + (train.lr - train.min_lr) * shares[train.schedule]
