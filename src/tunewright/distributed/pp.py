"""Pipeline parallelism, on PyTorch's 1F1B schedule."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from tunewright.distributed.mesh import Meshes

# Runs this stage on the micro-batch with that index, given the previous stage's output. The last returns the loss.
StageForward = Callable[[int, Tensor | None], Tensor]


def stage_layers(meshes: Meshes, layer_count: int) -> range:
    """Return the numbers of the layers that this process's stage holds."""
    edges, stage = [0, *accumulate(meshes.layout.stages or [layer_count])], meshes.pp.get_local_rank()
    return range(edges[stage], edges[stage + 1])


class OtherStage(nn.Module):
    """Stands in for a layer that another stage holds, so that the other layers keep their names."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


def run_pipeline(meshes: Meshes, forward: StageForward, tokens: Sequence[int], like: Tensor) -> None:
    """Run a step's micro-batches forward and, where gradients are enabled, backward.

    `tokens` is how many of each one's tokens this process holds, and `like` is a hidden state of one token. A schedule
    is for one number of micro-batches and one shape, so each step makes its own. Activations are padded to the longest
    only while they travel between stages.
    """
    learning = torch.is_grad_enabled()
    example = partial(torch.empty, device="meta", requires_grad=learning)
    hidden = example(max(tokens), len(like), dtype=like.dtype)
    placeholders = torch.zeros(len(tokens), device=like.device)  # a schedule wants inputs and targets to divide
    stage = PipelineStage(
        _Stage(meshes, forward, tokens),
        meshes.pp.get_local_rank(),
        meshes.pp.size(),
        like.device,
        input_args=placeholders[:1] if meshes.is_first else hidden,
        output_args=example(1) if meshes.is_last else hidden,
        group=meshes.pp.get_group(),
    )
    schedule = Schedule1F1B(stage, len(tokens), (lambda loss, _: loss[0]) if learning else None, scale_grads=False)
    try:
        schedule.step(*[placeholders] * meshes.is_first, target=placeholders if meshes.is_last else None)
    except RuntimeError as error:  # it wraps whatever a stage raises
        raise error.__cause__ or error from None


class _Stage(nn.Module):
    """Hides FSDP2 from the schedule, which would keep all the stage's weights and gradients gathered."""

    def __init__(self, meshes: Meshes, forward: StageForward, tokens: Sequence[int]) -> None:
        super().__init__()
        self._meshes, self._forward, self._longest = meshes, forward, max(tokens)
        self._remaining = enumerate(tokens)

    def forward(self, arrived: Tensor) -> Tensor:
        index, tokens = next(self._remaining)
        output = self._forward(index, None if self._meshes.is_first else arrived[:tokens])
        return torch.stack([output]) if self._meshes.is_last else F.pad(output, (0, 0, 0, self._longest - tokens))
