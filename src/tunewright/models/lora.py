"""LoRA and DoRA: choosing which matrices get adapters, and attaching them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from tunewright.config.matrix_names import MEGATRON, check_reach, matches
from tunewright.config.spec import LoraSpec
from tunewright.errors import SpecError
from tunewright.models.base import LANGUAGE_PARTS, LoraTarget, Model
from tunewright.models.common.layers import Adapter, DoraAdapter, Linear
from tunewright.runs.folder import seed_for

Adapters = dict[LoraTarget, Adapter]
Factors = dict[LoraTarget, tuple[Tensor, ...]]  # each adapter's A and B and, with DoRA, its magnitudes
MAGNITUDE = "lora_magnitude_vector"  # as PEFT names it


def select(targets: Collection[LoraTarget], lora: LoraSpec) -> list[LoraTarget]:
    """Return the targets that the settings choose. A setting that reaches nothing is an error."""
    with_experts = [target for target in targets if target.part in LANGUAGE_PARTS]
    language = [target for target in with_experts if not (target.experts and lora.skips_experts)]
    if not language:
        raise SpecError("This family has no torch.nn.Linear layers in its language model, so it cannot be adapted.")
    for pattern in lora.targets or ():
        if not any(_matches(target, pattern) for target in language):
            valid = ", ".join(sorted({name for target in language for name in _short_names(target)}))
            given = pattern.removeprefix(MEGATRON)
            if any(_matches(target, pattern) for target in with_experts):
                cause = "DoRA" if lora.dora else "lora.experts=none"
                raise SpecError(f"lora.targets: {given!r} matches only routed experts, which {cause} leaves out.")
            raise SpecError(f"lora.targets: {given!r} matches nothing in this model. Valid targets: {valid}.")
    if lora.targets is None:
        is_auto = lora.experts == "auto"
        chosen = [target for target in language if target.default and not (is_auto and target.is_transformers_stack)]
    else:
        chosen = [target for target in language if any(_matches(target, pattern) for pattern in lora.targets)]
    check_reach(lora, {target.part for target in targets}, experts=any(target.experts for target in chosen))
    for part, wanted in (("tower", lora.tower), ("projector", lora.projector)):
        chosen += [target for target in targets if wanted and target.part == part]
    if not chosen:
        raise SpecError("No layer would be adapted. Name some linear layers in lora.targets.")
    return chosen


def factor_shapes(target: LoraTarget, lora: LoraSpec) -> list[tuple[int, ...]]:
    *stack, outputs, inputs = target.shape
    stack = stack if lora.experts == "per_expert" else []
    return [(*stack, lora.rank, inputs), (*stack, outputs, lora.rank), (outputs,)][: 2 + lora.dora]


def factor_names(target: LoraTarget, dora: bool) -> list[str]:
    return [f"{target.name}.{leaf}" for leaf in ("lora_A", "lora_B", MAGNITUDE)[: 2 + dora]]


def count_values(targets: Iterable[LoraTarget], lora: LoraSpec) -> int:
    return sum(math.prod(shape) for target in targets for shape in factor_shapes(target, lora))


def count_layers(targets: Iterable[LoraTarget]) -> dict[str, int]:
    """Return how many layers of each kind have an adapter."""
    layers = defaultdict(set)
    for target in targets:
        numbered = re.match(r".*?\.\d+\.", target.name)
        kind = target.kind if target.part == "language" else target.part
        layers[kind].add(numbered.group() if numbered else target.part)
    return {kind: len(names) for kind, names in layers.items()}


def add_adapters(model: Model, lora: LoraSpec, seed: int) -> Adapters:
    """Attach new adapters wherever the settings choose."""
    factors = {target: initial_factors(target, lora, seed) for target in select(model.lora_targets(), lora)}
    adapters = attach(model, factors, lora.scale)
    reset_magnitudes(model)
    return adapters


def initial_factors(target: LoraTarget, lora: LoraSpec, seed: int) -> tuple[Tensor, ...]:
    """Return a Xavier-normal A, drawn on the host from the seed and the target's name, and zeros for the rest."""
    a_shape, *others = factor_shapes(target, lora)
    a = torch.randn(a_shape, generator=torch.Generator().manual_seed(seed_for(seed, "lora", target.name)))
    return a * math.sqrt(2 / sum(a_shape[-2:])), *map(torch.zeros, others)


@torch.no_grad()
def reset_magnitudes(model: Model) -> None:
    """Set DoRA's magnitudes to the present norms of the rows, so that it computes what LoRA would."""
    for layer, adapter in adapters_of(model.modules()).items():
        if isinstance(adapter, DoraAdapter):
            weight = layer.weight.dense(model.dtype) if isinstance(layer, Linear) else layer.get_parameter("weight")
            whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
            adapter.magnitude.copy_(adapter.row_norms(whole, model.dtype))


def named_factors(adapters: Adapters) -> dict[str, Tensor]:
    """Return the adapters' parameters, by their names in a checkpoint."""
    named = dict[str, Tensor]()
    for target, adapter in adapters.items():
        named.update(zip(factor_names(target, isinstance(adapter, DoraAdapter)), adapter.parameters(), strict=True))
    return named


def attach(model: Model, factors: Factors, scale: float) -> Adapters:
    """Attach adapters with these factors to a loaded model."""
    layers = {target.name: layer for target, layer in model.lora_targets().items()}
    adapters = Adapters()
    for target, tensors in factors.items():
        layer, (a, b, *magnitude) = layers[target.name], (x.to(model.device) for x in tensors)
        if not hasattr(layer, "adapter"):  # it is not our own `Linear`, and has never had an adapter
            layer.register_forward_hook(_add_adapter_output)
        layer.adapter = adapters[target] = DoraAdapter(a, b, magnitude[0], scale) if magnitude else Adapter(a, b, scale)
    return adapters


def detach(model: Model) -> None:
    """Remove the adapters, after which the model is the base again."""
    for layer in adapters_of(model.modules()):
        layer.register_module("adapter", None)


def adapters_of(layers: Iterable[nn.Module]) -> dict[nn.Module, Adapter]:
    """Return the adapter of each layer that has one."""
    return {layer: adapter for layer in layers if isinstance(adapter := getattr(layer, "adapter", None), Adapter)}


@contextmanager
def applied(layers: Iterable[nn.Module], where: bool | Tensor) -> Iterator[None]:
    """For the length of the block, apply the layers' adapters to every token, to none, or to those in a mask."""
    adapters = {} if where is True else adapters_of(layers)
    try:
        for layer, adapter in adapters.items():
            if isinstance(where, Tensor):
                adapter.mask = where
            else:
                layer.register_module("adapter", None)
        yield
    finally:
        for layer, adapter in adapters.items():
            layer.adapter, adapter.mask = adapter, None


def _add_adapter_output(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if isinstance(adapter := layer.adapter, DoraAdapter):
        product = output if layer.bias is None else output - layer.bias
        return output + adapter.update(inputs[0], product, layer.weight, partial(F.linear, weight=layer.weight))
    return output if adapter is None else output + adapter(inputs[0])


def _matches(target: LoraTarget, pattern: str) -> bool:
    return any(matches(name, pattern) for name in (target.name, *target.modules))


def _short_names(target: LoraTarget) -> set[str]:
    *_, parent, leaf = f".{target.name}".split(".")
    return {leaf, f"{parent}.{leaf}"} if parent.endswith("experts") else {leaf}
