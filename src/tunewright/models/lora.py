"""LoRA: choosing which matrices get adapters, and attaching them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tunewright.config.matrix_names import MEGATRON, check_reach, matches
from tunewright.config.spec import LoraSpec
from tunewright.errors import SpecError
from tunewright.models.base import LANGUAGE_PARTS, LoraTarget, Model
from tunewright.models.common.layers import Adapter
from tunewright.runs.folder import seed_for

Adapters = dict[LoraTarget, Adapter]
Factors = dict[LoraTarget, tuple[Tensor, Tensor]]  # each adapter's A and B


def select(targets: Collection[LoraTarget], lora: LoraSpec) -> list[LoraTarget]:
    """Return the targets that the settings choose. A setting that reaches nothing is an error."""
    language = [target for target in targets if target.part in LANGUAGE_PARTS]
    language = [target for target in language if not target.experts or lora.experts != "none"]
    if not language:
        raise SpecError("This family has no torch.nn.Linear layers in its language model, so it cannot be adapted.")
    for pattern in lora.targets or ():
        if not any(_matches(target, pattern) for target in language):
            valid = ", ".join(sorted({name for target in language for name in _short_names(target)}))
            given = pattern.removeprefix(MEGATRON)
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


def factor_shapes(target: LoraTarget, lora: LoraSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    *stack, outputs, inputs = target.shape
    stack = stack if lora.experts == "per_expert" else []
    return (*stack, lora.rank, inputs), (*stack, outputs, lora.rank)


def factor_names(target: LoraTarget) -> tuple[str, str]:
    return f"{target.name}.lora_A", f"{target.name}.lora_B"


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
    return attach(model, factors, lora.scale)


def initial_factors(target: LoraTarget, lora: LoraSpec, seed: int) -> tuple[Tensor, Tensor]:
    """Return a Xavier-normal A, drawn on the host from the seed and the target's name, and a zero B."""
    a_shape, b_shape = factor_shapes(target, lora)
    a = torch.randn(a_shape, generator=torch.Generator().manual_seed(seed_for(seed, "lora", target.name)))
    return a * math.sqrt(2 / sum(a_shape[-2:])), torch.zeros(b_shape)


def named_factors(adapters: Adapters) -> dict[str, Tensor]:
    """Return the adapters' parameters, by their names in a checkpoint."""
    pairs = (zip(factor_names(target), (adapter.a, adapter.b), strict=True) for target, adapter in adapters.items())
    return {name: factor for pair in pairs for name, factor in pair}


def attach(model: Model, factors: Factors, scale: float) -> Adapters:
    """Attach adapters with these factors to a loaded model."""
    layers = {target.name: layer for target, layer in model.lora_targets().items()}
    adapters = {target: Adapter(a.to(model.device), b.to(model.device), scale) for target, (a, b) in factors.items()}
    for target, adapter in adapters.items():
        layer = layers[target.name]
        if not hasattr(layer, "adapter"):  # it is not our own `Linear`, and has never had an adapter
            layer.register_forward_hook(_add_adapter_output)
        layer.adapter = adapter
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


def _add_adapter_output(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + layer.get_submodule("adapter")(inputs[0]) if layer.adapter is not None else output


def _matches(target: LoraTarget, pattern: str) -> bool:
    return any(matches(name, pattern) for name in (target.name, *target.modules))


def _short_names(target: LoraTarget) -> set[str]:
    *_, parent, leaf = f".{target.name}".split(".")
    return {leaf, f"{parent}.{leaf}"} if parent.endswith("experts") else {leaf}
