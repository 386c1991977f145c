"""Choosing where adapters go, and putting them there."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tunewright.config.spec import LoraSpec
from tunewright.config.targets import MEGATRON, check_reach, matches
from tunewright.errors import SpecError
from tunewright.models.layers import Adapter
from tunewright.models.protocol import LoraTarget, Model
from tunewright.runs.checksums import seed_for

Adapters = dict[LoraTarget, Adapter]
Factors = dict[LoraTarget, tuple[Tensor, Tensor]]


def select(sites: Collection[LoraTarget], lora: LoraSpec) -> list[LoraTarget]:
    """The sites to adapt. A setting that reaches nothing is an error."""
    language = [site for site in sites if site.part in ("language", "mtp")]
    language = [site for site in language if not site.experts or lora.experts != "none"]
    if not language:
        raise SpecError("This family has no torch.nn.Linear layers in its language model, so it cannot be adapted.")
    for target in lora.targets or ():
        if not any(_matches(site, target) for site in language):
            valid = ", ".join(sorted({name for site in language for name in _short_names(site)}))
            given = target.removeprefix(MEGATRON)
            raise SpecError(f"lora.targets: {given!r} matches nothing in this model. Valid targets: {valid}.")
    chosen = [
        site
        for site in language
        if (site.default if lora.targets is None else any(_matches(site, target) for target in lora.targets))
    ]
    check_reach(lora, {site.part for site in sites}, experts=any(site.experts for site in chosen))
    for part, wanted in (("tower", lora.tower), ("projector", lora.projector)):
        chosen += [site for site in sites if wanted and site.part == part]
    if not chosen:
        raise SpecError("No layer would be adapted. Name some linear layers in lora.targets.")
    return chosen


def factor_shapes(site: LoraTarget, lora: LoraSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    *stack, outputs, inputs = site.shape
    stack = stack if lora.experts == "per_expert" else []
    return (*stack, lora.rank, inputs), (*stack, outputs, lora.rank)


def count_values(sites: Iterable[LoraTarget], lora: LoraSpec) -> int:
    return sum(math.prod(shape) for site in sites for shape in factor_shapes(site, lora))


def count_layers(sites: Iterable[LoraTarget]) -> dict[str, int]:
    """How many layers of each kind have an adapter."""
    layers = defaultdict(set)
    for site in sites:
        numbered = re.match(r".*?\.\d+\.", site.name)
        layers[site.kind if site.part == "language" else site.part].add(numbered.group() if numbered else site.part)
    return {kind: len(names) for kind, names in layers.items()}


def add_adapters(model: Model, lora: LoraSpec, seed: int) -> Adapters:
    return attach(model, {site: fresh(site, lora, seed) for site in select(model.sites(), lora)}, lora.scale)


def fresh(site: LoraTarget, lora: LoraSpec, seed: int) -> tuple[Tensor, Tensor]:
    """A is Xavier-normal, drawn on the host from the seed and the site's name; B is zero."""
    a_shape, b_shape = factor_shapes(site, lora)
    a = torch.randn(a_shape, generator=torch.Generator().manual_seed(seed_for(seed, "lora", site.name)))
    return a * math.sqrt(2 / sum(a_shape[-2:])), torch.zeros(b_shape)


def factor_names(site: LoraTarget) -> tuple[str, str]:
    return f"{site.name}.lora_A", f"{site.name}.lora_B"


def named(adapters: Adapters) -> dict[str, Tensor]:
    pairs = (zip(factor_names(site), (adapter.a, adapter.b), strict=True) for site, adapter in adapters.items())
    return {name: factor for pair in pairs for name, factor in pair}


def attach(model: Model, factors: Factors, scale: float) -> Adapters:
    layers = {site.name: layer for site, layer in model.sites().items()}
    adapters = {site: Adapter(a.to(model.device), b.to(model.device), scale) for site, (a, b) in factors.items()}
    for site, adapter in adapters.items():
        layer = layers[site.name]
        if not hasattr(layer, "adapter"):  # neither one of our own layers, nor one that has had an adapter
            layer.register_forward_hook(_add_adapter_output)
        layer.adapter = adapter
    return adapters


@contextmanager
def attached(model: Model, factors: Factors, scale: float) -> Iterator[None]:
    """Afterwards the model is the base again."""
    try:
        attach(model, factors, scale)
        yield
    finally:
        for layer in model.sites().values():
            if getattr(layer, "adapter", None):
                layer.register_module("adapter", None)


def _add_adapter_output(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + layer.get_submodule("adapter")(inputs[0]) if layer.adapter is not None else output


def _matches(site: LoraTarget, target: str) -> bool:
    return any(matches(name, target) for name in (site.name, *site.modules))


def _short_names(site: LoraTarget) -> set[str]:
    *_, parent, leaf = f".{site.name}".split(".")
    return {leaf, f"{parent}.{leaf}"} if parent.endswith("experts") else {leaf}
