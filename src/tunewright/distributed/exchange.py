"""Differentiable exchanges of rows within a group of processes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard


def gather(x: Tensor, group: DeviceMesh) -> Tensor:
    """Everyone's rows, in order, for each to use in its own way."""
    return DTensor.from_local(x.contiguous(), group, [Shard(0)]).full_tensor(grad_placements=[Partial()])


def scatter_sum(x: Tensor, group: DeviceMesh) -> Tensor:
    """This process's rows of the sum over the group."""
    return DTensor.from_local(x, group, [Partial()]).redistribute(placements=[Shard(0)]).to_local()


def trade(
    x: Tensor, group: DeviceMesh, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
) -> Tensor:
    """Send each process its rows, and join those that they send. By default, each gets as many."""
    return _Trade.apply(x, group.get_group(), sent, received)


class _Trade(torch.autograd.Function):
    """PyTorch's own differentiable all-to-all returns a wrapper whose memory Triton cannot read."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, sent: Any, received: Any) -> Tensor:
        ctx.back = group, received, sent
        out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(dy, *ctx.back), None, None, None
