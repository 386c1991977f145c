"""Loading each process's shard of every weight, handing the matrices to FSDP2, and summing the other gradients."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _take_tensors
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunewright.config.spec import LoraSpec, ParallelSpec, WeightFormat
from tunewright.distributed.mesh import INPUTS, OUTPUTS, Meshes, Split
from tunewright.models import lora
from tunewright.models.base import LoraTarget, Model
from tunewright.models.common.layers import DoraAdapter
from tunewright.models.common.moe import Experts
from tunewright.weights import loading
from tunewright.weights.loading import WeightSpec
from tunewright.weights.matrix import FORMATS, DenseMatrix, Matrix, ShardSpec, StoredMatrix

Result = TypeVar("Result")
_BUCKET_BYTES = 2**27  # of small gradients that travel together


@dataclass(frozen=True)
class ModelSplit:
    """What a family's tensor, expert and pipeline parallelism did to a model. By default, nothing is split."""

    modules: dict[nn.Module, Split] = field(default_factory=dict)  # how each one's own weights are divided
    shared_by_ends: nn.Module | None = None  # a module that the first and last stages both hold
    prefetch_order: Sequence[nn.Module] = ()  # layers that always run one after another
    moe_layers_elsewhere: tuple[int, int] = (0, 0)  # how many come before this stage, and after it


@dataclass(frozen=True)
class ShardedParam:
    """This process's part of a trained tensor."""

    parameter: Tensor  # a DTensor if FSDP2 shards it
    shard: ShardSpec
    replicas: tuple[dist.ProcessGroup, ...] = ()  # over which its gradient must still be summed after backward
    is_primary: bool = True  # among its replicas; only the primary is counted and saved

    @classmethod
    def whole(cls, parameter: Tensor) -> Self:
        return cls(parameter, ShardSpec.all_of(parameter.shape))

    @property
    def gradient(self) -> Tensor:
        """The local gradient. A step without images gives the vision encoder a zero gradient, and does not skip it."""
        if self.parameter.grad is None:
            self.parameter.grad = torch.zeros_like(self.parameter)
        return to_local(self.parameter.grad)


def to_local(x: Tensor) -> Tensor:
    """Return the values that are in this process, to read or to change in place."""
    return (x.to_local() if isinstance(x, DTensor) else x).detach()


def all_reduce_gradients(parameters: Iterable[ShardedParam], dtype: torch.dtype) -> None:
    """Sum the gradients that FSDP2 does not. Replicas then have the same bits, and so never drift apart."""
    alike: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        alike[parameter.replicas].append(parameter.gradient)
    for groups, gradients in alike.items():
        for bucket in _take_tensors(gradients, _BUCKET_BYTES) if groups else ():  # a large one goes alone
            flat = (bucket[0].view(-1) if len(bucket) == 1 else torch.cat([x.flatten() for x in bucket])).to(dtype)
            for process_group in groups:
                dist.all_reduce(flat, group=process_group)
            torch._foreach_copy_([x.view(-1) for x in bucket], flat.split([x.numel() for x in bucket]))


class FsdpRoot(nn.Module):
    """FSDP2's outermost unit. It holds the weights outside the layers, which stay gathered while `work` runs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.kept_gathered: list[FSDPModule] = []  # itself, and any units of `parallel.shard_optimizer`

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Let those weights, such as the head, be used outside `forward`."""
        if isinstance(self, FSDPModule):
            self.unshard()
        yield
        self.release()

    def release(self) -> None:
        """Free the gathered weights. After work without a backward pass they would otherwise go stale."""
        for unit in self.kept_gathered:
            unit.reshard()


@dataclass(frozen=True)
class Sharder:
    """Fills a model that has been split, but has no weights yet, with this process's shards."""

    root: FsdpRoot
    meshes: Meshes
    split: ModelSplit
    weight_format: WeightFormat
    trained: Collection[WeightSpec]
    settings: ParallelSpec

    @property
    def model(self) -> Model:
        return self.root.model

    def load(self, on_progress: Callable[[], None]) -> dict[WeightSpec, ShardedParam]:
        """Load one FSDP2 unit at a time, the innermost first."""
        left, loaded = self.model.weight_specs(), dict[WeightSpec, ShardedParam]()
        blocks = self.model.blocks()
        for unit in [*filter(None, map(_experts_unit, blocks)), *blocks, self.root]:
            inside = set(unit.modules())
            loaded |= self._load_unit(unit, [weight for weight in left if weight.owner in inside])
            left = [weight for weight in left if weight.owner not in inside]
            on_progress()
        self._set_prefetching()
        self.root(self.model.check_loaded)
        self.root.release()
        return loaded

    def add_adapters(self, targets: Collection[LoraTarget], settings: LoraSpec, seed: int) -> dict[str, ShardedParam]:
        """Attach new adapters to those targets that are in this process. They are too small for FSDP2 to shard."""
        layers = {target.name: layer for target, layer in self.model.lora_targets().items()}
        factors, shards = {}, {}
        for target in (target for target in targets if target.name in layers):
            split, own = self.split.modules.get(layers[target.name]), []
            names, initial = lora.factor_names(target, settings.dora), lora.initial_factors(target, settings, seed)
            for name, whole, axis in zip(names, initial, (INPUTS, OUTPUTS, OUTPUTS), strict=False):
                followed = split if split and (whole.dim() == 3 or split.axis == axis) else None
                followed = replace(followed, axis=0) if followed and whole.dim() == 1 else followed  # DoRA's magnitudes
                shard = _shard_of(tuple(whole.shape), followed)
                shards[name] = shard, followed.mesh.size() if followed else 1
                own.append(shard.of(whole))
            factors[target] = tuple(own)
        adapters = lora.attach(self.model, factors, settings.scale)
        for layer, adapter in lora.adapters_of(self.split.modules).items():
            if isinstance(adapter, DoraAdapter) and self.split.modules[layer].axis == INPUTS:
                adapter.columns_group = self.split.modules[layer].mesh.get_group()
        lora.reset_magnitudes(self.model)
        return {name: self._describe(factor, *shards[name]) for name, factor in lora.named_factors(adapters).items()}

    def _load_unit(self, unit: nn.Module, weights: Sequence[WeightSpec]) -> dict[WeightSpec, ShardedParam]:
        """FSDP2 takes its shard from a tensor of the full size, of which only that shard has been read.

        `parallel.shard_optimizer` shards a unit among what would be its replicas, and gathers it only once in a step.
        """
        ways = max(map(self._ways, weights), default=1)
        mesh, same = self.meshes.by_ways[ways].fsdp, self.meshes.by_ways[ways].same
        learns = any(weight in self.trained for weight in weights) or (unit is self.root and bool(self.trained))
        stays = self.settings.shard_optimizer and learns and not mesh and same.size() > 1
        mesh = same if stays else mesh
        sharded = {weight for weight in weights if mesh and self._ways(weight) == ways and self._is_shardable(weight)}
        shards = {}
        for weight in weights:
            after_split = _shard_of(weight.shape, self._split_of(weight))
            shards[weight], rows = after_split, slice(None)
            if mesh and weight in sharded:
                shards[weight], rows = after_split.chunk(mesh.get_local_rank(mesh.ndim - 1), mesh.shape[-1])
            self._fill(weight, after_split, shards[weight], rows)
        if mesh and (sharded or unit is self.root):
            ignored = set(unit.parameters()) - {weight.tensor for weight in sharded}
            precision = MixedPrecisionPolicy(
                param_dtype=self.model.dtype if self.trained else None,
                reduce_dtype=getattr(torch, self.settings.reduce_dtype),
                cast_forward_inputs=False,
            )
            module = fully_shard(
                unit, mesh=mesh, reshard_after_forward=False if stays else None, mp_policy=precision,
                ignored_params=ignored,
            )  # fmt: skip
            module.set_reshard_after_backward(not stays, recurse=False)
            if stays or unit is self.root:
                self.root.kept_gathered.append(module)
            module.set_gradient_divide_factor(1)  # the loss has been divided by the whole step's tokens
            module.set_force_sum_reduction_for_comms(True)
        return {
            weight: self._describe(weight.tensor, shard, self._ways(weight), weight.owner is self.split.shared_by_ends)
            for weight, shard in shards.items()
        }

    def _set_prefetching(self) -> None:
        """Apply `parallel.overlap`.

        By itself FSDP2 gathers one unit ahead in backward. In forward it does so only while the host runs ahead of
        the GPU, which the experts' all-to-all prevents.
        """
        if not self.settings.overlap:
            for unit in _units_in(self.model):
                unit.set_modules_to_backward_prefetch([unit])
            return
        for layer, following in pairwise(layer for layer in self.split.prefetch_order if _units_in(layer)):
            if isinstance(layer, FSDPModule):
                layer.set_modules_to_forward_prefetch([*_units_in(layer)[1:], *_units_in(following)[:1]])

    def _describe(self, parameter: Tensor, shard: ShardSpec, ways: int, in_both_ends: bool = False) -> ShardedParam:
        same = self.meshes.by_ways[ways].same
        shards = parameter.device_mesh.shape[-1] if isinstance(parameter, DTensor) else 1
        replicas = [] if shards > 1 or same.size() == 1 else [same.get_group()]
        is_primary = same.get_local_rank() < shards
        if in_both_ends and self.meshes.ends:
            replicas.append(self.meshes.ends)
            is_primary = is_primary and self.meshes.is_first
        return ShardedParam(parameter, shard, tuple(replicas), is_primary)

    def _split_of(self, weight: WeightSpec) -> Split | None:
        """A linear layer's bias is divided with its outputs, and is whole if its inputs are divided."""
        split = self.split.modules.get(weight.owner)
        if split and len(weight.shape) == 1 and split.axis in (OUTPUTS, INPUTS):
            return replace(split, axis=0) if split.axis == OUTPUTS else None
        return split

    def _ways(self, weight: WeightSpec) -> int:
        return split.mesh.size() if (split := self._split_of(weight)) else 1

    def _is_shardable(self, weight: WeightSpec) -> bool:
        """FSDP2 shards by rows, so a tensor with a single row would only be padded for each process."""
        return len(weight.shape) > 1 and weight.shape[0] > 1 and self._format(weight) is DenseMatrix

    def _format(self, weight: WeightSpec) -> type[StoredMatrix]:
        return FORMATS[weight.weight_format(self.model.reader, self.weight_format)]

    def _fill(self, weight: WeightSpec, after_split: ShardSpec, own: ShardSpec, rows: slice) -> None:
        """Give the weight the shape of `after_split`, and read only `own` into those `rows` of it."""
        device, kind = self.model.device, self._format(weight)
        if kind is not DenseMatrix:
            setattr(weight.owner, weight.attribute, self._read_quantized(weight, kind, after_split))
        else:
            values = torch.empty(after_split.shape, dtype=self._dtype(weight), device=device)
            read = partial(loading.read_region, weight, self.model.reader, device)
            own.fill(values[rows] if after_split.shape else values, read)
            torch.utils.swap_tensors(weight.tensor, nn.Parameter(values, requires_grad=False))  # a tied head follows
        weight.tensor.requires_grad_(weight in self.trained)

    def _dtype(self, weight: WeightSpec) -> torch.dtype:
        """Return the dtype that one process would hold the weight in."""
        source, dtype = self.model.reader, self.model.dtype
        if not (self.model.casts_weights or isinstance(weight.content, Matrix)):
            return weight.info.dtype  # as the model was built
        if weight in self.trained or not self.model.casts_weights or source.weight_format(weight.names[0]) != "bf16":
            return torch.float32 if self.trained else dtype
        stored = source.tensors[weight.names[0]].dtype
        return dtype if isinstance(weight.content, Matrix) and stored.itemsize > dtype.itemsize else stored

    def _read_quantized(self, weight: WeightSpec, kind: type[StoredMatrix], shard: ShardSpec) -> StoredMatrix:
        """A matrix's scale is that of the whole, so it is quantized before it is split."""
        source, dtype, device = self.model.reader, self.model.dtype, self.model.device
        if weight.stacked:
            names = tuple(weight.names[expert] for expert in shard.ranges[0][0])
            return loading.read_stack(names, source, kind, dtype, device)
        return loading.convert(source.matrix(weight.name, device), kind, dtype, weight.name).shard(shard)


def _experts_unit(block: nn.Module) -> Experts | None:
    """Return a layer's experts, if every process runs them.

    A layer with several sets, such as one for text and one for images, skips those that its tokens do not need.
    """
    found = [module for module in block.modules() if isinstance(module, Experts)]
    return found[0] if len(found) == 1 else None


def _units_in(module: nn.Module) -> list[FSDPModule]:
    return [inner for inner in module.modules() if isinstance(inner, FSDPModule)]


def _shard_of(shape: tuple[int, ...], split: Split | None) -> ShardSpec:
    return split.shard(shape) if split else ShardSpec.all_of(shape)
