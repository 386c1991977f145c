"""Loading a process's part of each weight, and handing the matrices to FSDP2."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunewright.config.spec import LoraSpec, ParallelSpec, WeightFormat
from tunewright.distributed.held import ShardedParam
from tunewright.distributed.meshes import Meshes
from tunewright.distributed.splitting import Splits
from tunewright.distributed.tensor import COLUMNS, ROWS, Split
from tunewright.models import lora
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.nemotron_h.moe import Experts
from tunewright.models.protocol import LoraTarget, Model
from tunewright.weights import loading
from tunewright.weights.cut import ShardSpec
from tunewright.weights.loading import WeightSpec
from tunewright.weights.matrix import FORMATS, Matrix, Plain, Stored

Result = TypeVar("Result")


class Root(nn.Module):
    """FSDP2's outermost unit. It holds what no block does, and that stays gathered for whatever work it is given."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

    def gather(self) -> None:
        if isinstance(self, FSDPModule):
            self.unshard()

    def release(self) -> None:
        """After work without a backward pass; what is gathered would go stale."""
        if isinstance(self, FSDPModule):
            self.reshard()


@dataclass(frozen=True)
class Sharder:
    model: Model
    meshes: Meshes
    splits: Splits
    storage: WeightFormat
    trained: Collection[WeightSpec]
    settings: ParallelSpec

    def units(self, root: Root) -> Iterator[tuple[nn.Module, list[WeightSpec]]]:
        """What FSDP2 gathers at a time, the innermost first."""
        left = self.model.slots()
        for unit in [*(m for m in self.model.modules() if isinstance(m, Experts)), *self.model.blocks(), root]:
            inside = set(unit.modules())
            yield unit, [slot for slot in left if slot.owner in inside]
            left = [slot for slot in left if slot.owner not in inside]

    def load(self, unit: nn.Module, slots: Sequence[WeightSpec]) -> dict[WeightSpec, ShardedParam]:
        """FSDP2 takes its shard from a tensor of the full size, in which only that shard has been read."""
        ways = max(map(self._ways, slots), default=1)
        mesh = self.meshes.holders[ways].sharding
        sharded = {slot for slot in slots if mesh and self._ways(slot) == ways and self._shards(slot)}
        cuts = {}
        for slot in slots:
            cut = _cut(slot.shape, self.splits.of.get(slot.owner))
            cuts[slot], rows = cut, slice(None)
            if mesh and slot in sharded:
                cuts[slot], rows = cut.chunk(mesh.get_local_rank(mesh.ndim - 1), mesh.shape[-1])
            self._fill(slot, cut, cuts[slot], rows)
        if mesh and (sharded or isinstance(unit, Root)):
            ignored = set(unit.parameters()) - {slot.tensor for slot in sharded}
            precision = MixedPrecisionPolicy(
                param_dtype=self.model.dtype if self.trained else None,
                reduce_dtype=getattr(torch, self.settings.reduce_dtype),
                cast_forward_inputs=False,
            )
            module = fully_shard(unit, mesh=mesh, mp_policy=precision, ignored_params=ignored)
            module.set_gradient_divide_factor(1)  # the loss has been divided by the whole step's tokens
            module.set_force_sum_reduction_for_comms(True)
        return {
            slot: self._held(slot.tensor, cut, self._ways(slot), slot.owner is self.splits.twinned)
            for slot, cut in cuts.items()
        }

    def overlap(self) -> None:
        """Left to itself, FSDP2 gathers a unit ahead in backward, and in forward only while the host is ahead of the
        GPU, which an exchange of experts' rows ends."""
        if not self.settings.overlap:
            for unit in _units_in(self.model):
                unit.set_modules_to_backward_prefetch([unit])
        elif isinstance(self.model, NemotronH):
            for block, following in pairwise(block for block in self.model.backbone.layers if _units_in(block)):
                if isinstance(block, FSDPModule):
                    block.set_modules_to_forward_prefetch([*_units_in(block)[1:], *_units_in(following)[:1]])

    def adapt(self, sites: Collection[LoraTarget], settings: LoraSpec, seed: int) -> dict[str, ShardedParam]:
        """Fresh adapters at those of the sites that are here. They are small, so FSDP2 does not shard them."""
        layers = {site.name: layer for site, layer in self.model.sites().items()}
        factors, places = {}, {}
        for site in (site for site in sites if site.name in layers):
            split, pair = self.splits.of.get(layers[site.name]), []
            for name, whole, axis in zip(
                lora.factor_names(site), lora.fresh(site, settings, seed), (COLUMNS, ROWS), strict=True
            ):
                follows = split if split and (whole.dim() == 3 or split.axis == axis) else None
                places[name] = cut, _ = _cut(tuple(whole.shape), follows), follows.group.size() if follows else 1
                pair.append(cut.of(whole))
            factors[site] = pair[0], pair[1]
        adapters = lora.attach(self.model, factors, settings.scale)
        return {name: self._held(factor, *places[name]) for name, factor in lora.named(adapters).items()}

    def _held(self, parameter: Tensor, cut: ShardSpec, ways: int, twinned: bool = False) -> ShardedParam:
        holders, sharded = self.meshes.holders[ways], isinstance(parameter, DTensor)
        copies = [] if sharded or holders.same.size() == 1 else [holders.same.get_group()]
        copies += [self.meshes.ends] if twinned and self.meshes.ends else []
        first = holders.same.get_local_rank() < (self.meshes.layout.shards(ways) if sharded else 1)
        return ShardedParam(parameter, cut, tuple(copies), first and (self.meshes.is_first or not twinned))

    def _ways(self, slot: WeightSpec) -> int:
        return split.group.size() if (split := self.splits.of.get(slot.owner)) else 1

    def _shards(self, slot: WeightSpec) -> bool:
        """Shards are runs of rows, so a tensor with a single row would only be padded for each process."""
        return len(slot.shape) > 1 and slot.shape[0] > 1 and self._kind(slot) is Plain

    def _kind(self, slot: WeightSpec) -> type[Stored]:
        if slot.tensor.is_meta:
            return FORMATS[slot.storage(self.model.source, self.storage)]
        return type(slot.content) if isinstance(slot.content, Stored) else Plain

    def _fill(self, slot: WeightSpec, cut: ShardSpec, own: ShardSpec, rows: slice) -> None:
        """The slot gets the shape of `cut`, and `own` goes into those `rows`."""
        device, kind, trained = self.model.device, self._kind(slot), slot in self.trained
        if not slot.tensor.is_meta:  # it was loaded on the host
            for part in slot.content.parts if isinstance(slot.content, Matrix) else [slot.content]:
                part.data = part.data.to(device)
        elif kind is not Plain:
            setattr(slot.owner, slot.attribute, self._read_packed(slot, kind, cut))
        else:
            values = torch.empty(cut.shape, dtype=self._held_in(slot), device=device)
            own.fill(values[rows] if cut.shape else values, partial(loading.read_box, slot, self.model.source, device))
            torch.utils.swap_tensors(slot.tensor, nn.Parameter(values, requires_grad=False))  # a tied head follows
        slot.tensor.requires_grad_(trained)

    def _held_in(self, slot: WeightSpec) -> torch.dtype:
        """As on one process."""
        source, dtype = self.model.source, self.model.dtype
        if slot in self.trained or not self.model.casts_in_use or source.storage(slot.names[0]) != "bf16":
            return torch.float32 if self.trained else dtype
        stored = source.tensors[slot.names[0]].dtype
        return dtype if isinstance(slot.content, Matrix) and stored.itemsize > dtype.itemsize else stored

    def _read_packed(self, slot: WeightSpec, kind: type[Stored], cut: ShardSpec) -> Stored:
        """A matrix's scale is that of the whole, so it is packed before it is cut."""
        source, dtype, device = self.model.source, self.model.dtype, self.model.device
        if slot.stacked:
            names = tuple(slot.names[expert] for expert in cut.runs[0][0])
            return loading.read_stack(names, source, kind, dtype, device)
        return loading.convert(source.matrix(slot.name, device), kind, dtype, slot.name).part(cut)


def _units_in(module: nn.Module) -> list[FSDPModule]:
    return [inner for inner in module.modules() if isinstance(inner, FSDPModule)]


def _cut(shape: tuple[int, ...], split: Split | None) -> ShardSpec:
    return split.cut(shape) if split else ShardSpec.all_of(shape)
