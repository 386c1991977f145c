"""Loading a model onto a job's processes, ready to train."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from tunewright.config.spec import Spec, WeightFormat
from tunewright.distributed.fsdp import ModelSplit, ShardedParam, Sharder
from tunewright.distributed.mesh import Meshes
from tunewright.distributed.runner import DistributedRunner, ModelRunner
from tunewright.distributed.world import World
from tunewright.models import lora
from tunewright.models.base import LoraTarget, Model, Part
from tunewright.models.common.cuda_graphs import CudaGraphs
from tunewright.models.common.moe import ROUTER_BIAS, Experts
from tunewright.plan.layout import Layout
from tunewright.plan.search import Plan
from tunewright.weights.loading import WeightSpec
from tunewright.weights.offload import ActivationOffloader

_VISION = ("tower", "projector", "image_embedder", "video_embedder")
_LEAST_OFFLOADED_VALUES = 2**12


@dataclass(frozen=True)
class Trainable:
    """What the whole job trains: either adapters on some targets, or some of the model's own weights."""

    targets: list[LoraTarget]
    weights: dict[WeightSpec, Part]
    router_biases: list[WeightSpec]  # if they follow the experts' loads
    dora: bool = False  # whether the adapters have magnitudes

    @classmethod
    def of(cls, model: Model, spec: Spec, parts: Collection[Part]) -> Self:
        if spec.method == "lora":
            return cls(lora.select(model.lora_targets(), spec.lora), {}, [], spec.lora.dora)
        weights = {weight: part for weight, part in model.trainable().items() if part in parts}
        biases = [weight for weight in model.weight_specs() if spec.moe.bias_rate and weight.attribute == ROUTER_BIAS]
        return cls([], weights, biases)

    @property
    def matrices(self) -> dict[str, Part]:
        named = {weight.name: part for weight, part in self.weights.items() if len(weight.shape) > 1}
        return named | {target.name: target.part for target in self.targets}

    def count(self, spec: Spec) -> int:
        return lora.count_values(self.targets, spec.lora) + sum(math.prod(weight.shape) for weight in self.weights)


@dataclass(frozen=True)
class ParallelModel:
    """A loaded model, and this process's part of what the job trains."""

    runner: ModelRunner
    trainable: Trainable
    parameters: dict[str, ShardedParam]  # by their names in a checkpoint
    router_biases: dict[str, ShardedParam]  # which are saved too, but have no gradient
    base_values: int  # how many of the base model's values this process holds

    @property
    def model(self) -> Model:
        return self.runner.model


def parallelize(
    model: Model, spec: Spec, plan: Plan, parts: Collection[Part], device: torch.device, world: World
) -> ParallelModel:
    """Load the model for a resolved spec. With `method=full`, the weights of `parts` become float32 master weights."""
    dtype = getattr(torch, spec.train.dtype)
    widest = torch.float32 if spec.method == "full" else dtype
    if world.size == 1:
        model.load(plan.storage, widest, device, plan.offloaded)
        model.dtype = dtype
        parallel = _on_one_process(model, spec, parts, world)
    else:
        model.prepare_for_sharding(plan.weight_format, widest, device)
        model.dtype = dtype
        parallel = _on_meshes(model, spec, plan, parts, world)
    parallel.runner.capacity = plan.capacity
    _keep_fewer_activations(parallel.runner, spec, plan)
    for bias in parallel.router_biases.values():
        bias.parameter.data = bias.parameter.float()
    if spec.method == "full":
        model.set_matmul_formats(spec.train)
    elif spec.frozen_fp8:
        model.multiply_in_fp8()
    model.add_dropout(spec)
    model.recompute, model.spare_bytes, model.offloading = plan.recompute, plan.spare_bytes, plan.offloading
    model.cast_bytes = plan.cast_bytes
    model.cuda_graphs = CudaGraphs(weights_move=world.size > 1) if plan.cuda_graphs else None
    return parallel


def parallelize_frozen(
    model: Model, spec: Spec, layout: Layout, weight_format: WeightFormat, device: torch.device, world: World
) -> ModelRunner:
    """Load a second model that only runs forward, such as a teacher. `spec` is the job's, resolved."""
    dtype = getattr(torch, spec.train.dtype)
    if world.size == 1:
        model.load(weight_format, dtype, device)
        return ModelRunner(model.eval(), world)
    model.prepare_for_sharding(weight_format, dtype, device)
    meshes = Meshes(layout, device)
    runner = DistributedRunner(model.eval(), world, meshes, model.split(meshes) or ModelSplit())
    Sharder(runner.root, meshes, runner.split, weight_format, (), spec.parallel).load(world.advance)
    return runner


def base_values(model: Model) -> int:
    """Return the number of values in the whole checkpoint, without an MTP block that is switched off."""
    tensors = model.source.dequantized_tensors().items()
    return sum(math.prod(info.shape) for name, info in tensors if model.has_mtp or "mtp." not in name)


def _on_one_process(model: Model, spec: Spec, parts: Collection[Part], world: World) -> ParallelModel:
    trainable = Trainable.of(model, spec, parts)
    for weight in trainable.weights:
        weight.tensor.data = weight.tensor.data.float()
    tensors = {weight.name: weight.tensor.requires_grad_() for weight in trainable.weights}
    if trainable.targets:
        tensors = lora.named_factors(lora.add_adapters(model, spec.lora, spec.train.seed))
    parameters = {name: ShardedParam.whole(tensor) for name, tensor in tensors.items()}
    biases = {weight.name: ShardedParam.whole(weight.tensor) for weight in trainable.router_biases}
    return ParallelModel(ModelRunner(model, world), trainable, parameters, biases, base_values(model))


def _on_meshes(model: Model, spec: Spec, plan: Plan, parts: Collection[Part], world: World) -> ParallelModel:
    trainable = Trainable.of(model, spec, parts)
    meshes = Meshes(Layout.given(spec.parallel), model.device)
    runner = DistributedRunner(model, world, meshes, model.split(meshes) or ModelSplit())
    local = Trainable.of(model, spec, parts) if spec.method == "full" else Trainable([], {}, [])
    sharder = Sharder(runner.root, meshes, runner.split, plan.weight_format, local.weights, spec.parallel)
    loaded = sharder.load(world.advance)

    parameters = {weight.name: loaded[weight] for weight in local.weights}
    parameters |= sharder.add_adapters(trainable.targets, spec.lora, spec.train.seed)
    if meshes.is_first and (meshes.layout.pp > 1 or any(part in _VISION for part in trainable.matrices.values())):
        vision = [weight for weight, part in local.weights.items() if part in _VISION]
        model.embeddings.register_forward_hook(partial(_join_to_graph, vision))
    biases = {weight.name: loaded[weight] for weight in local.router_biases}
    return ParallelModel(runner, trainable, parameters, biases, sum(one.shard.count for one in loaded.values()))


def _keep_fewer_activations(runner: ModelRunner, spec: Spec, plan: Plan) -> None:
    """Apply `train.offload`, and `train.recompute=expert_activation`."""
    offload = spec.train.offload
    saving: Callable[[int], AbstractContextManager[object]] = nullcontext
    if offload:
        saving = ActivationOffloader(runner.model.device).saving
    if offload is True:
        runner.saving_activations = partial(saving, _LEAST_OFFLOADED_VALUES)
    for module in runner.model.modules() if plan.recompute == "expert_activation" else ():
        if isinstance(module, Experts):
            module.recompute_activation(saving)


def _join_to_graph(vision: list[WeightSpec], layer: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
    """Make every process go backward through the same layers, whether or not its micro-batch has an image.

    FSDP2 needs the same gradients from all of them. Adding an empty slice of a weight gives it one of zeros.
    """
    if not torch.is_grad_enabled():
        return embedded
    nothing = [weight.tensor.flatten()[:0] for weight in vision]
    return embedded.requires_grad_() + torch.cat([embedded.new_empty(0), *nothing]).sum()
