"""Learning a teacher's distribution over the next token. `docs/objectives.md` has the formula."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tunewright.config.spec import DistillSpec
from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch
from tunewright.distributed.passes import Passes
from tunewright.kernels.divergence import summed_entropy_and_divergence
from tunewright.models.protocol import Output
from tunewright.training.objective import Losses, Objective, Supervise


class Distillation(Objective):
    """The teacher runs first, and leaves what its head takes. Both heads then work on a few tokens at a time."""

    def __init__(self, passes: Passes, teacher: Passes, settings: DistillSpec) -> None:
        self._passes, self._teacher, self._settings = passes, teacher, settings
        passes.models.append(teacher.model)

    def losses(self, rows: Sequence[Example], packs: Sequence[MicroBatch], supervise: Supervise) -> Losses:
        passes, ratio, temperature = self._passes, self._settings.ratio, self._settings.temperature
        device, heads = passes.model.device, (passes.model.logits, self._teacher.model.logits)
        targets = [[x.to(device) for x in pack.targets(1, passes.scored(pack))] for pack in packs]
        count = passes.total(torch.tensor(sum(len(ids) for _, ids in targets), device=device)).clamp(min=1)
        taught, totals = dict[int, Tensor](), torch.zeros(2, device=device)

        def keep(number: int, output: Output) -> Tensor:
            taught[number] = output.hidden.index_select(0, targets[number][0])
            return totals.new_zeros(())

        def mixed(number: int, hidden: Tensor) -> Tensor:
            at, ids = targets[number]
            inputs = hidden.index_select(0, at), taught.pop(number)
            means = summed_entropy_and_divergence(*inputs, ids, *heads, temperature) / count
            totals.add_(means.detach())
            return (1 - ratio) * means[0] + ratio * temperature**2 * means[1]

        with torch.no_grad():
            self._teacher.run(packs, 0, keep)
        with self._teacher.holding_head():
            losses = supervise(packs, mixed)
        return replace(losses, figures=dict(zip(("sft_loss", "kl"), passes.total(totals), strict=True)))
