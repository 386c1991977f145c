"""What every layer is told about the micro-batch that passes through it, and the cache that generation keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tunewright.config.spec import Recompute
from tunewright.kernels.attention import attend, attend_to_cache
from tunewright.kernels.mamba import causal_conv, conv_step, scan
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.cuda_graphs import CudaGraphs, Scope

if TYPE_CHECKING:
    from tunewright.models.common.moe import LoadBalancer

Result = TypeVar("Result")


@dataclass
class KvCache:
    """Attention's keys and values, and recurrent layers' states. Each tensor has a row, or slot, for each sequence."""

    lengths: Tensor  # of each sequence, with the token that is being decoded
    max_length: int
    layers: dict[nn.Module, tuple[Tensor, ...]] = field(default_factory=dict)
    attention: set[nn.Module] = field(default_factory=set)  # the layers with [slots, heads, max_length, width] tensors
    prefilling: Tensor | None = None  # the slots whose prompts are now passing through
    routes: list[Tensor] | None = None  # if they are recorded: the experts that each MoE layer has chosen in this pass

    @property
    def decoding(self) -> bool:
        """Whether the pass has one new token for each slot."""
        return self.prefilling is None

    def record(self, chosen: Tensor) -> None:
        if self.routes is not None:
            self.routes.append(chosen)

    def take_routes(self) -> Tensor | None:
        """Return what the pass has recorded, as [tokens, MoE layers, top k]."""
        if not self.routes:
            return None
        recorded, self.routes = self.routes, []
        return torch.stack(recorded, dim=1).short()

    def store(self, layer: nn.Module, *tensors: Tensor) -> None:
        """Keep what a layer made of the prompts that are being read."""
        if layer not in self.layers:
            self.layers[layer] = tuple(x.new_zeros(len(self.lengths), *x.shape[1:]) for x in tensors)
        for whole, x in zip(self.layers[layer], tensors, strict=True):
            whole[self.prefilling] = x

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, sequences: SequenceBoundaries, **options: Any
    ) -> Tensor:
        """Keep a layer's new keys and values, and return its causal attention. The options are `attend`'s."""
        if self.decoding:
            keys, values = self.layers[layer]
            return attend_to_cache(q, k, v, keys, values, self.lengths, **options)
        keys, values = k.new_zeros(2, len(sequences), k.shape[1], self.max_length, k.shape[2])
        keys[sequences.seq_idx, :, sequences.position_ids] = k
        values[sequences.seq_idx, :, sequences.position_ids] = v
        self.attention.add(layer)
        self.store(layer, keys, values)
        return attend(q, k, v, sequences, causal=True, **options)

    def convolve(
        self, layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None, sequences: SequenceBoundaries
    ) -> Tensor:
        """Keep a layer's latest inputs, and return its causal convolution."""
        if self.decoding:
            return conv_step(x, weight, bias, *self.layers[layer])
        y, state = causal_conv(x, weight, bias, sequences, x.new_zeros(len(sequences), weight.shape[1] - 1, x.shape[1]))
        assert state is not None
        self.store(layer, state)
        return y

    def fork(self, sources: Mapping[int, int]) -> None:
        """Make each of some slots a copy of its source."""
        if sources:
            targets, origins = self.lengths.new_tensor([list(sources), list(sources.values())])
            for whole in chain.from_iterable(self.layers.values()):
                whole[targets] = whole[origins]

    def resize(self, kept: Sequence[int], slots: int, max_length: int) -> None:
        """Move the `kept` slots to the front. Any other slot gets a copy of the first, until a prompt takes it."""
        rows = self.lengths.new_tensor([*kept, *[0] * (slots - len(kept))])
        for layer, tensors in self.layers.items():
            if layer in self.attention and max_length != self.max_length:
                common = min(max_length, self.max_length)
                self.layers[layer] = tuple(F.pad(x[rows, :, :common], (0, 0, 0, max_length - common)) for x in tensors)
            else:
                self.layers[layer] = tuple(x[rows] for x in tensors)
        self.lengths, self.max_length = torch.zeros_like(rows), max_length


@dataclass
class ForwardContext:
    """The state of one forward pass over packed sequences.

    Tokens affect one another only through `gather_tokens`, `convolve`, `scan` and `attend`. Context parallelism
    overrides those, so the layers need know nothing of it.
    """

    sequences: SequenceBoundaries
    tokens: int  # any after these are padding
    recompute: Recompute = "none"
    spare_bytes: int = 0  # that selective recomputation may spend on keeping more
    cache: KvCache | None = None
    expert_loads: dict[nn.Module, Tensor] = field(default_factory=dict)
    balancer: LoadBalancer | None = None
    has_dropout: bool = False
    finished: bool = False  # a layer that runs after the pass has finished is being recomputed
    routes: Tensor | None = None  # [T, MoE layers, top k]: the experts to use, in place of the routers' own choices
    graphs: CudaGraphs | None = None
    _routers: dict[nn.Module, int] = field(default_factory=dict)  # numbered as they first run

    @property
    def span(self) -> slice:
        """The tokens that a Mamba, attention or MLP layer works on in this process."""
        return slice(0, sum(self.sequences.lengths))

    @property
    def local(self) -> slice:
        """The tokens that this process holds between the layers."""
        return self.span

    @property
    def unpadded(self) -> int:
        """How many of the local tokens come before the padding."""
        return max(0, min(self.tokens, self.local.stop) - self.local.start)

    def gather_tokens(self, x: Tensor) -> Tensor:
        """Given a row for each local token, return the rows of the whole micro-batch."""
        return x

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return causal_conv(x, weight, bias, self.sequences)[0]

    def scan(self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        return scan(x, dt, a, b, c, d, self.sequences)[0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, self.sequences, causal=True)

    def replayed(self, router: nn.Module) -> Tensor | None:
        """Return the experts that this router chose when the tokens were sampled, if the pass repeats those choices."""
        if self.routes is None:
            return None
        return self.routes[:, self._routers.setdefault(router, len(self._routers))].long()

    def note_routed(self, layer: nn.Module, chosen: Tensor, experts: int) -> None:
        if self.cache:
            self.cache.record(chosen)
        else:
            self.expert_loads[layer] = self.count_routed(chosen, experts)

    def count_routed(self, chosen: Tensor, experts: int) -> Tensor:
        """Return how many local tokens chose each expert, without the padding. A shared one counts for each example."""
        counted = chosen[: self.unpadded]
        counts = torch.ones_like(counted)
        if self.sequences.forks:
            counts *= self.sequences.leaves[self.local][: len(counted), None]
        return chosen.new_zeros(experts).scatter_add_(0, counted.flatten(), counts.flatten())

    def reserve(self, token_bytes: int) -> bool:
        """Take this much of the spare memory for each token of the span, and return whether it was there."""
        self.spare_bytes -= (self.span.stop - self.span.start) * token_bytes
        return self.spare_bytes >= 0

    def run(self, function: Callable[..., Result], *inputs: Any, recomputed_in: Recompute) -> Result:
        """Call `function`, with gradient checkpointing if the pass has that mode of recomputation."""
        if self.recompute == recomputed_in and torch.is_grad_enabled():
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=self.has_dropout)
        return function(*inputs)

    def graphed(self, module: nn.Module, scope: Scope, x: Tensor) -> Sequence[Tensor]:
        """Return `scope(x)`, from a CUDA graph if the pass has them. It may use no weights but the module's."""
        return self.graphs.run(module, scope, x) if self.graphs else scope(x)
