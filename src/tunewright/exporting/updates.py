"""What training did to each of a checkpoint's tensors."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tunewright.models.lora import Factors
from tunewright.weights.io import ShardedCheckpoint
from tunewright.weights.loading import expert_name
from tunewright.weights.matrix import Region


class Update(Protocol):
    """All in float32."""

    def applied(self, base: Tensor) -> Tensor: ...

    def difference(self, base: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _LowRank:
    a: Tensor
    b: Tensor
    scale: float

    def applied(self, base: Tensor) -> Tensor:
        return torch.addmm(base, self.b, self.a, alpha=self.scale)

    def difference(self, base: Tensor) -> Tensor:
        return self.scale * self.b @ self.a


@dataclass(frozen=True)
class _Replacement:
    weights: ShardedCheckpoint
    name: str
    box: Region | None = None

    def applied(self, base: Tensor) -> Tensor:
        return self.weights.read(self.name, self.box).view(base.shape).to(base.device)

    def difference(self, base: Tensor) -> Tensor:
        return self.applied(base) - base


@dataclass(frozen=True)
class _Given:
    trained: Tensor

    def applied(self, base: Tensor) -> Tensor:
        return self.trained.view(base.shape).to(base.device)

    def difference(self, base: Tensor) -> Tensor:
        return self.applied(base) - base


def from_tensors(trained: Mapping[str, Tensor]) -> dict[str, Update]:
    return {name: _Given(tensor.contiguous()) for name, tensor in trained.items()}


def from_adapters(factors: Factors, scale: float, device: torch.device) -> dict[str, Update]:
    updates: dict[str, Update] = {}
    for site, pair in factors.items():
        a, b = (factor.to(device) for factor in pair)
        for expert in range(site.experts):
            own = (a[expert], b[expert]) if a.dim() == 3 else (a, b)
            updates[f"{expert_name(site.name, expert)}.weight"] = _LowRank(*own, scale)
        if not site.experts:
            updates[f"{site.name}.weight"] = _LowRank(a, b, scale)
    return updates


def from_weights(weights: ShardedCheckpoint, stored: Container[str]) -> dict[str, Update]:
    """A run keeps a layer's experts in one stack, where the `stored` names have a tensor for each."""
    updates: dict[str, Update] = {}
    for name, shape in weights.shapes.items():
        if name in stored or len(shape) != 3:
            updates[name] = _Replacement(weights, name)
            continue
        for expert in range(shape[0]):
            box = slice(expert, expert + 1), slice(0, shape[1]), slice(0, shape[2])
            updates[f"{expert_name(name.removesuffix('.weight'), expert)}.weight"] = _Replacement(weights, name, box)
    return updates
