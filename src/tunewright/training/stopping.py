"""When to validate, and when validation has stopped improving."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunewright.config.spec import TrainSpec


@dataclass
class Validations:
    train: TrainSpec
    epoch_steps: int
    losses: list[tuple[int, float]] = field(default_factory=list)  # each with its step; none from before the first

    @classmethod
    def of(cls, train: TrainSpec, rows: int, losses: Iterable[tuple[int, float]]) -> "Validations":
        return cls(train, math.ceil(rows / train.batch_size), list(losses))

    def ends_share(self, step: int) -> bool:
        """Whether the step completes another `train.validate_epochs`."""
        if not (share := self.train.validate_epochs):
            return False
        steps = max(1, share * self.epoch_steps)
        return math.floor(round(step / steps, 6)) > math.floor(round((step - 1) / steps, 6))

    @property
    def last_is_best(self) -> bool:
        return all(loss > self.losses[-1][1] for _, loss in self.losses[:-1])

    @property
    def out_of_patience(self) -> bool:
        """A gain is measured from the last one, so small ones add up."""
        train, losses, gain = self.train, self.losses, 0
        for number, (_, loss) in enumerate(losses):
            gain = number if loss < losses[gain][1] - train.min_gain else gain
        validations, steps = (len(losses) - 1 - gain, losses[-1][0] - losses[gain][0]) if losses else (0, 0)
        return (
            validations >= (train.patience or math.inf)
            or steps >= (train.patience_epochs or math.inf) * self.epoch_steps
        )
