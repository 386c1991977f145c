"""Pipeline parallelism, on PyTorch's 1F1B schedule."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from tunewright.data.packing import MicroBatch
from tunewright.distributed.passes import Loss, SpreadPasses
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.protocol import Output


class PipelinePasses(SpreadPasses):
    """A schedule is for one number of packs and one shape, so each step makes its own. Activations are padded to the
    step's longest only while they travel, so no layer works on padding."""

    def _run(self, packs: Sequence[MicroBatch], mtp_depth: int, loss: Loss) -> None:
        assert isinstance(self.model, NemotronH)
        meshes, device, learning = self.meshes, self.model.device, torch.is_grad_enabled()
        longest = max(map(self.count, packs))
        like = partial(torch.empty, device="meta", requires_grad=learning)
        hidden = like(longest, self.model.architecture.language.hidden_size, dtype=self.model.dtype)
        nothing = torch.zeros(len(packs), device=device)  # a schedule wants inputs and targets to divide
        stage = PipelineStage(
            _Stage(self, packs, mtp_depth, loss, longest),
            meshes.pp.get_local_rank(),
            meshes.pp.size(),
            device,
            input_args=nothing[:1] if meshes.is_first else hidden,
            output_args=like(1) if meshes.is_last else hidden,
            group=meshes.pp.get_group(),
        )
        schedule = Schedule1F1B(stage, len(packs), (lambda loss, _: loss[0]) if learning else None, scale_grads=False)
        try:
            schedule.step(*[nothing] * meshes.is_first, target=nothing if meshes.is_last else None)
        except RuntimeError as error:  # it wraps what a stage raises
            raise error.__cause__ or error from None

    def count(self, pack: MicroBatch) -> int:
        return len(pack.ids[self.own(pack)])


class _Stage(nn.Module):
    """It hides FSDP2 from the schedule, which would keep all the stage's weights and gradients gathered."""

    def __init__(
        self, passes: PipelinePasses, packs: Sequence[MicroBatch], mtp_depth: int, loss: Loss, longest: int
    ) -> None:
        super().__init__()
        self.passes, self.packs, self.mtp_depth, self.loss, self.longest = (
            passes,
            enumerate(packs),
            mtp_depth,
            loss,
            longest,
        )

    def forward(self, arrived: Tensor) -> Tensor:
        (number, pack), passes, meshes = next(self.packs), self.passes, self.passes.meshes
        entering = None if meshes.is_first else arrived[: passes.count(pack)]

        def leaving(output: Output) -> Tensor:
            if meshes.is_last:
                return torch.stack([self.loss(number, output)])
            return F.pad(output.hidden, (0, 0, 0, self.longest - len(output.hidden)))

        return passes.forward(partial(passes.model, pack, self.mtp_depth * meshes.is_last, entering), leaving)
