"""A layout's device meshes, how a mesh splits a weight, and differentiable collectives over one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

from tunewright.plan.layout import Layout
from tunewright.weights.matrix import ShardSpec

OUTPUTS, INPUTS = -2, -1  # a matrix's axes


@dataclass(frozen=True)
class SplitMeshes:
    """The processes of a stage, as they relate to a tensor that is split a given number of ways."""

    split: DeviceMesh  # those that hold the other parts
    same: DeviceMesh  # those that hold the same part
    fsdp: DeviceMesh | None  # the latter as FSDP2 takes them: shards, or replicas by shards


class Meshes:
    """Every group of processes that a layout needs."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self._device = layout, device.type
        mesh = self._mesh(pp=layout.pp, dp=layout.dp, cp=layout.cp, tp=layout.tp)
        self.pp, self.dp, self.cp, self.tp = (mesh[name] for name in ("pp", "dp", "cp", "tp"))
        self.is_first = self.pp.get_local_rank() == 0  # whether this process is in the first pipeline stage
        self.is_last = self.pp.get_local_rank() == layout.pp - 1
        self.by_ways = {ways: self._split_meshes(ways) for ways in sorted({1, layout.tp, layout.ep})}
        self.ep = self.by_ways[layout.ep].split
        self.ends: dist.ProcessGroup | None = None  # this process and its counterpart, in the first and last stages
        if layout.pp > 1:
            last = layout.processes - layout.stage_size
            own, _ = dist.new_subgroups_by_enumeration([[rank, last + rank] for rank in range(layout.stage_size)])
            self.ends = own if isinstance(own, dist.ProcessGroup) else None

    def _split_meshes(self, ways: int) -> SplitMeshes:
        stages, same, shards = self.layout.pp, self.layout.stage_size // ways, self.layout.shards(ways)
        mesh = self._mesh(pp=stages, same=same, split=ways)
        fsdp = mesh["same"] if shards > 1 else None
        if 1 < shards < same:
            fsdp = self._mesh(pp=stages, replicas=same // shards, shards=shards, split=ways)["replicas", "shards"]
        return SplitMeshes(mesh["split"], mesh["same"], fsdp)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self._device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@dataclass(frozen=True)
class Split:
    """How a mesh divides a module's weights: along one axis, whose sections it each divides evenly."""

    mesh: DeviceMesh
    axis: int = 0  # a matrix's is OUTPUTS or INPUTS
    sections: tuple[int, ...] = ()  # by default, the axis is one section

    def shard(self, shape: tuple[int, ...]) -> ShardSpec:
        """Return this process's part of a tensor of that shape."""
        sections, rank, count = self.sections or (shape[self.axis],), self.mesh.get_local_rank(), self.mesh.size()
        runs = [
            range(start + size * rank // count, start + size * (rank + 1) // count)
            for start, size in zip(accumulate(sections, initial=0), sections, strict=False)
        ]
        return ShardSpec.all_of(shape).along(self.axis, runs)


def local_slice(tokens: slice, *meshes: DeviceMesh) -> slice:
    """Return this process's tokens, when each mesh in turn divides them evenly."""
    for mesh in meshes:
        each = (tokens.stop - tokens.start) // mesh.size()
        start = tokens.start + each * mesh.get_local_rank()
        tokens = slice(start, start + each)
    return tokens


def all_gather(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return every process's rows, in order. Each may use them in its own way, so their gradients are summed."""
    return DTensor.from_local(x.contiguous(), mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])


def reduce_scatter(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return this process's rows of the sum over the mesh."""
    return DTensor.from_local(x, mesh, [Partial()]).redistribute(placements=[Shard(0)]).to_local()


def all_to_all(
    x: Tensor, mesh: DeviceMesh, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
) -> Tensor:
    """Send each process its rows, and join those that they send. By default, all get the same number."""
    return _AllToAll.apply(x, mesh.get_group(), sent, received)


class _AllToAll(torch.autograd.Function):
    """PyTorch's own differentiable all-to-all returns a wrapper whose memory Triton cannot read."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, sent: Any, received: Any) -> Tensor:
        ctx.back = group, received, sent
        out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(dy, *ctx.back), None, None, None
