"""Context and sequence parallelism: each process holds a contiguous span of a micro-batch's tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from tunewright.distributed import mesh as collectives
from tunewright.distributed.mesh import Meshes, local_slice
from tunewright.kernels.attention import attend
from tunewright.kernels.mamba import causal_conv, scan
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.context import ForwardContext


def context_for(meshes: Meshes) -> Callable[..., ForwardContext]:
    """Return what makes the `ForwardContext` of each pass under this layout."""
    kind = ContextParallelContext if meshes.layout.cp > 1 else SequenceParallelContext
    return partial(kind, tp=meshes.tp, cp=meshes.cp)


@dataclass(kw_only=True)
class SequenceParallelContext(ForwardContext):
    """The context under tensor parallelism, whose group divides the tokens between the layers."""

    tp: DeviceMesh
    cp: DeviceMesh

    @property
    def span(self) -> slice:
        return local_slice(super().span, self.cp)

    @property
    def local(self) -> slice:
        return local_slice(self.span, self.tp)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return collectives.all_gather(collectives.all_gather(x, self.tp), self.cp)


class ContextParallelContext(SequenceParallelContext):
    """The context under context parallelism, where a span's first sequence may have begun on earlier processes.

    Each process uses what it gathers, if only an empty slice of it, since all must join the exchange in backward.
    """

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve, with the first sequence's last few inputs fetched from the process before."""
        kept, (first, *others) = weight.shape[1] - 1, self._local_sequences.lengths
        end, reach = kept * self.cp.get_local_rank(), min(kept, self.span.start - self._first_start)
        before = collectives.all_gather(x[len(x) - kept :], self.cp)[end - reach : end]
        longer = SequenceBoundaries([reach + first, *others], x.device)
        return causal_conv(torch.cat([before, x]), weight, bias, longer)[0][reach:]

    def scan(self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        """Scan from an empty state on all processes at once, and then add the true state's term, which is linear."""
        first, (_, groups, size), decay = self._local_sequences.lengths[0], c.shape, dt * a
        empty = dt.new_zeros(len(self._local_sequences), *x.shape[1:], size)
        y, states = scan(x, dt, a, b, c, d, self._local_sequences, empty)
        assert states is not None
        state_and_decay = torch.cat([states[-1].flatten(1), decay.sum(0).exp()[:, None]], dim=1)
        spans = collectives.all_gather(state_and_decay[None], self.cp)
        state = spans[:0, :, :-1].sum(0)
        for span in spans[self._first_start // len(x) : self.cp.get_local_rank()].unbind():
            state = state * span[:, -1:] + span[:, :-1]
        inherited = torch.einsum("tgn,gpn->tgp", c[:first], state.view(groups, -1, size).to(c.dtype))
        fading = decay[:first].cumsum(0).exp()[..., None].to(y.dtype)
        return torch.cat([torch.addcmul(y[:first], inherited.reshape(first, *y.shape[1:]), fading), y[first:]])

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Exchange tokens for heads, so each process has an equal share of the work, however long a sequence is.

        Every query head takes a copy of its keys along, so the number of key heads is no limit.
        """
        count, heads = self.cp.size(), q.shape[1]
        qkv = torch.stack([m.repeat_interleave(heads // m.shape[1], dim=1) for m in (q, k, v)], dim=1)
        qkv = F.pad(qkv, (0, 0, 0, -heads % count)).unflatten(2, (count, -1)).movedim(2, 0)
        q, k, v = collectives.all_to_all(qkv, self.cp).flatten(0, 1).unbind(1)
        out = attend(q, k, v, self.sequences, causal=True).unflatten(0, (count, -1))
        return collectives.all_to_all(out, self.cp).transpose(0, 1).flatten(1, 2)[:, :heads]

    @cached_property
    def _local_sequences(self) -> SequenceBoundaries:
        span = self.span
        inside = (end for end in accumulate(self.sequences.lengths) if span.start < end < span.stop)
        return SequenceBoundaries([b - a for a, b in pairwise([span.start, *inside, span.stop])], self.sequences.device)

    @cached_property
    def _first_start(self) -> int:
        """Where the span's first sequence begins in the micro-batch."""
        own = self.span.start
        return max(start for start in accumulate(self.sequences.lengths, initial=0) if start <= own)
