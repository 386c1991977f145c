"""What a layer knows about the tokens that pass through it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunewright.config.spec import Recompute
from tunewright.kernels.attention import attend
from tunewright.kernels.conv import causal_conv
from tunewright.kernels.documents import SequenceBoundaries
from tunewright.kernels.scan import scan
from tunewright.models.nemotron_h.balancing import Balancer

Result = TypeVar("Result")


@dataclass
class Cache:
    """Generation's memory. Every tensor has one row for each document."""

    lengths: Tensor  # tokens so far, those in the stream included
    room: int  # the most that there will be
    layers: dict[nn.Module, tuple[Tensor, ...]] = field(default_factory=dict)
    reading: Tensor | None = None  # the rows whose prompts are in the stream
    decoding: bool = False  # the prompts have been read, and the stream has one new token for each row

    def store(self, layer: nn.Module, *tensors: Tensor) -> None:
        """Keep what a layer made of the prompts that are being read."""
        if layer not in self.layers:
            self.layers[layer] = tuple(x.new_empty(len(self.lengths), *x.shape[1:]) for x in tensors)
        for whole, x in zip(self.layers[layer], tensors, strict=True):
            whole[self.reading] = x

    def keep(self, rows: Tensor) -> None:
        self.lengths = self.lengths[rows]
        for layer, tensors in self.layers.items():
            self.layers[layer] = tuple(tensor[rows] for tensor in tensors)


@dataclass
class Stream:
    """Tokens meet only in `whole`, `convolve`, `scan` and `attend`, which a stream that spans processes replaces."""

    documents: SequenceBoundaries
    tokens: int  # any after these are filler
    recompute: Recompute = "none"
    spare_bytes: int = 0  # what selective recomputation leaves unused
    cache: Cache | None = None
    expert_loads: dict[nn.Module, Tensor] = field(default_factory=dict)
    balancer: Balancer | None = None
    drops: bool = False  # whether layers draw random numbers
    finished: bool = False  # a layer that runs after that is being recomputed

    @property
    def decoding(self) -> bool:
        return self.cache is not None and self.cache.decoding

    @property
    def span(self) -> slice:
        """The tokens that a Mamba, attention or MLP layer works on here."""
        return slice(0, sum(self.documents.lengths))

    @property
    def own(self) -> slice:
        """Those of them that are here between the layers."""
        return self.span

    @property
    def real(self) -> int:
        """How many of those come before the filler."""
        return max(0, min(self.tokens, self.own.stop) - self.own.start)

    def whole(self, x: Tensor) -> Tensor:
        """Given something for each of its own tokens, the same for the whole pack."""
        return x

    def loads(self, chosen: Tensor, experts: int) -> Tensor:
        counted = chosen[: self.real].flatten()
        return chosen.new_zeros(experts).scatter_add_(0, counted, torch.ones_like(counted))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return causal_conv(x, weight, bias, self.documents)[0]

    def scan(self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        return scan(x, dt, a, b, c, d, self.documents)[0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, self.documents, causal=True)

    def affords(self, token_bytes: int) -> bool:
        """Take this much of the spare memory for each token of the span, if it is there."""
        self.spare_bytes -= (self.span.stop - self.span.start) * token_bytes
        return self.spare_bytes >= 0

    def run(self, function: Callable[..., Result], *inputs: Any, recomputed_in: Recompute) -> Result:
        """Call `function`; in that mode, keep only its inputs and redo the rest in backward."""
        if self.recompute == recomputed_in and torch.is_grad_enabled():
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=self.drops)
        return function(*inputs)
