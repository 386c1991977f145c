"""What a layer knows about the tokens that pass through it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunewright.kernels.documents import Documents
from tunewright.spec.job import Recompute

Result = TypeVar("Result")


@dataclass
class Cache:
    """Generation's memory. Every tensor has one row for each document."""

    lengths: Tensor  # tokens so far, those in the stream included
    room: int  # the most that there will be
    layers: dict[nn.Module, tuple[Tensor, ...]] = field(default_factory=dict)

    def keep(self, rows: Tensor) -> None:
        self.lengths = self.lengths[rows]
        for layer, tensors in self.layers.items():
            self.layers[layer] = tuple(tensor[rows] for tensor in tensors)


@dataclass
class Stream:
    documents: Documents
    tokens: int  # any after these are filler
    recompute: Recompute = "none"
    spare_bytes: int = 0  # what selective recomputation leaves unused
    cache: Cache | None = None
    expert_loads: dict[nn.Module, Tensor] = field(default_factory=dict)

    def affords(self, nbytes: int) -> bool:
        """Take this much of the spare memory, if it is there."""
        self.spare_bytes -= nbytes
        return self.spare_bytes >= 0

    def run(self, function: Callable[..., Result], *inputs: Any, recomputed_in: Recompute) -> Result:
        """Call `function`; in that mode, keep only its inputs and redo the rest in backward."""
        if self.recompute == recomputed_in and torch.is_grad_enabled():
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return function(*inputs)
