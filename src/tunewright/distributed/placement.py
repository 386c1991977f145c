"""Loading a model onto a job's processes, ready to train."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunewright.config.spec import Spec
from tunewright.distributed.held import ShardedParam
from tunewright.distributed.meshes import Meshes
from tunewright.distributed.offload import offloading
from tunewright.distributed.passes import Passes, SpreadPasses
from tunewright.distributed.pipeline import PipelinePasses
from tunewright.distributed.sharding import Root, Sharder
from tunewright.distributed.splitting import Splits, split
from tunewright.distributed.world import World
from tunewright.models import lora
from tunewright.models.dropout import add_dropout
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.precision import set_formats
from tunewright.models.protocol import LoraTarget, Model, Part
from tunewright.plan.layout import Layout
from tunewright.plan.memory import Plan
from tunewright.weights.loading import WeightSpec

_VISION = ("tower", "projector")


@dataclass(frozen=True)
class Learning:
    """What the whole job trains: adapters at some sites, or the weights in some slots."""

    sites: list[LoraTarget]
    slots: dict[WeightSpec, Part]
    biases: list[WeightSpec]  # the routers', if they follow the experts' loads

    @classmethod
    def of(cls, model: Model, spec: Spec, parts: Collection[Part]) -> "Learning":
        if spec.method == "lora":
            return cls(lora.select(model.sites(), spec.lora), {}, [])
        biases = [slot for slot in model.slots() if spec.moe.bias_rate and slot.attribute == "e_score_correction_bias"]
        return cls([], {slot: part for slot, part in model.trainable().items() if part in parts}, biases)

    @property
    def matrices(self) -> dict[str, Part]:
        named = {slot.name: part for slot, part in self.slots.items() if len(slot.shape) > 1}
        return named | {site.name: site.part for site in self.sites}

    def count(self, spec: Spec) -> int:
        return lora.count_values(self.sites, spec.lora) + sum(math.prod(slot.shape) for slot in self.slots)


@dataclass(frozen=True)
class Placement:
    passes: Passes
    learning: Learning
    trained: dict[str, ShardedParam]  # this process's part of that, by its names in a checkpoint
    biases: dict[str, ShardedParam]  # likewise; they are saved, but have no gradient
    base_values: int  # how many of the base model's are here

    @property
    def model(self) -> Model:
        return self.passes.model


def place(
    model: Model, spec: Spec, plan: Plan, parts: Collection[Part], device: torch.device, world: World
) -> Placement:
    """`spec` is resolved. With `method=full`, the weights of `parts` become float32 masters."""
    dtype = getattr(torch, spec.train.dtype)
    widest = torch.float32 if spec.method == "full" else dtype
    if world.size > 1:
        model.outline(plan.storage, widest, device)
        model.dtype = dtype
        placement = _place_part(model, spec, Meshes(Layout.given(spec.parallel), device), plan, parts, world)
    else:
        model.load(plan.storage, widest, device, plan.streamed)
        model.dtype = dtype
        placement = _place_whole(model, spec, parts)
    if spec.train.offload:
        placement.passes.keeping = offloading
    for bias in placement.biases.values():
        bias.parameter.data = bias.parameter.float()
    if spec.method == "full":
        set_formats(model, spec.train)
    elif spec.frozen_fp8:
        model.multiply_in_fp8()
    add_dropout(model, spec)
    model.recompute, model.spare_bytes = plan.recompute, plan.spare_bytes
    return placement


def _place_whole(model: Model, spec: Spec, parts: Collection[Part]) -> Placement:
    learning = Learning.of(model, spec, parts)
    for slot in learning.slots:
        slot.tensor.data = slot.tensor.data.float()
    trained = {slot.name: slot.tensor.requires_grad_() for slot in learning.slots}
    if learning.sites:
        trained = lora.named(lora.add_adapters(model, spec.lora, spec.train.seed))
    held = {name: ShardedParam.whole(parameter) for name, parameter in trained.items()}
    biases = {slot.name: ShardedParam.whole(slot.tensor) for slot in learning.biases}
    return Placement(Passes(model), learning, held, biases, base_values(model))


def _place_part(
    model: Model, spec: Spec, meshes: Meshes, plan: Plan, parts: Collection[Part], world: World
) -> Placement:
    learning = Learning.of(model, spec, parts)
    splits = split(model, meshes) if isinstance(model, NemotronH) else Splits()
    here = Learning.of(model, spec, parts) if spec.method == "full" else Learning([], {}, [])
    own, root = here.slots, Root(model)
    sharder = Sharder(model, meshes, splits, plan.storage, own, spec.parallel)
    held: dict[WeightSpec, ShardedParam] = {}
    for unit, slots in sharder.units(root):
        held |= sharder.load(unit, slots)
        world.advance()
    sharder.overlap()
    root(model.check)
    root.release()

    trained = {slot.name: held[slot] for slot in own} | sharder.adapt(learning.sites, spec.lora, spec.train.seed)
    if meshes.is_first and (meshes.layout.pp > 1 or any(part in _VISION for part in learning.matrices.values())):
        model.embeddings.register_forward_hook(partial(_reach, [slot for slot in own if own[slot] in _VISION]))
    passes = (PipelinePasses if meshes.layout.pp > 1 else SpreadPasses)(root, meshes, splits, world)
    biases = {slot.name: held[slot] for slot in here.biases}
    return Placement(passes, learning, trained, biases, sum(part.cut.count for part in held.values()))


def base_values(model: Model) -> int:
    """The whole checkpoint's, but for an MTP block that is switched off."""
    tensors = model.source.unpacked().items()
    return sum(math.prod(info.shape) for name, info in tensors if model.has_mtp or "mtp." not in name)


def _reach(vision: list[WeightSpec], layer: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
    """Every process must go backward through the same layers and give FSDP2 the same gradients, whether or not its
    pack has an image."""
    if not torch.is_grad_enabled():
        return embedded
    return _Reach.apply(embedded.requires_grad_(), *(slot.tensor for slot in vision))


class _Reach(torch.autograd.Function):
    """Returns its first input, and gives the others a zero gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.likes = [(weight.shape, weight.dtype) for weight in weights]
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        return dy, *(dy.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.likes)
