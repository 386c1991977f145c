"""A layout's groups of processes."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tunewright.plan.layout import Layout


@dataclass(frozen=True)
class Holders:
    """The processes of a stage, as a tensor that is split so many ways sees them."""

    split: DeviceMesh  # those with the other parts
    same: DeviceMesh  # those with the same part
    sharding: DeviceMesh | None  # the latter as FSDP2 takes them: shards, or replicas by shards


class Meshes:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self._device = layout, device.type
        rows = self._mesh(pp=layout.pp, dp=layout.dp, cp=layout.cp, tp=layout.tp)
        self.pp, self.dp, self.cp, self.tp = (rows[name] for name in ("pp", "dp", "cp", "tp"))
        self.holders = {ways: self._holders(ways) for ways in sorted({1, layout.tp, layout.ep})}
        self.ep = self.holders[layout.ep].split
        self.ends: dist.ProcessGroup | None = None  # this process and its like, in the first and last stages
        if layout.pp > 1:
            last = layout.processes - layout.stage_size
            own, _ = dist.new_subgroups_by_enumeration([[rank, last + rank] for rank in range(layout.stage_size)])
            self.ends = own if isinstance(own, dist.ProcessGroup) else None

    @property
    def is_first(self) -> bool:
        return self.pp.get_local_rank() == 0

    @property
    def is_last(self) -> bool:
        return self.pp.get_local_rank() == self.layout.pp - 1

    def _holders(self, ways: int) -> Holders:
        stages, same, shards = self.layout.pp, self.layout.stage_size // ways, self.layout.shards(ways)
        mesh = self._mesh(pp=stages, same=same, split=ways)
        sharding = mesh["same"] if shards > 1 else None
        if 1 < shards < same:
            sharding = self._mesh(pp=stages, replicas=same // shards, shards=shards, split=ways)["replicas", "shards"]
        return Holders(mesh["split"], mesh["same"], sharding)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self._device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
