"""Context and sequence parallelism: each process holds a run of a pack's tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from tunewright.distributed.exchange import gather, trade
from tunewright.kernels.attention import attend
from tunewright.kernels.conv import causal_conv
from tunewright.kernels.documents import SequenceBoundaries
from tunewright.kernels.scan import scan
from tunewright.models.nemotron_h.stream import Stream


def part_of(tokens: slice, *groups: DeviceMesh) -> slice:
    """This process's, when each group in turn divides them evenly."""
    for group in groups:
        each = (tokens.stop - tokens.start) // group.size()
        start = tokens.start + each * group.get_local_rank()
        tokens = slice(start, start + each)
    return tokens


@dataclass(kw_only=True)
class SequenceStream(Stream):
    """Between the layers, a tensor-parallel group divides its span."""

    tp: DeviceMesh
    cp: DeviceMesh

    @property
    def span(self) -> slice:
        return part_of(super().span, self.cp)

    @property
    def own(self) -> slice:
        return part_of(self.span, self.tp)

    def whole(self, x: Tensor) -> Tensor:
        return gather(gather(x, self.tp), self.cp)


class ContextStream(SequenceStream):
    """A span's first document may have begun on earlier processes.

    Each process uses what it gathers, if only none of its rows, since all must join the exchange going backward.
    """

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The document's last few inputs come from the process before."""
        kept, (first, *others) = weight.shape[1] - 1, self._here.lengths
        end, reach = kept * self.cp.get_local_rank(), min(kept, self.span.start - self._begun)
        before = gather(x[len(x) - kept :], self.cp)[end - reach : end]
        longer = SequenceBoundaries([reach + first, *others], x.device)
        return causal_conv(torch.cat([before, x]), weight, bias, longer)[0][reach:]

    def scan(self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        """All scan at once from an empty state. The true one adds a term, since the scan is linear in it."""
        first, (_, groups, size), decay = self._here.lengths[0], c.shape, dt * a
        y, states = scan(x, dt, a, b, c, d, self._here, dt.new_zeros(len(self._here), *x.shape[1:], size))
        assert states is not None
        spans = gather(torch.cat([states[-1].flatten(1), decay.sum(0).exp()[:, None]], dim=1)[None], self.cp)
        state = spans[:0, :, :-1].sum(0)
        for span in spans[self._begun // len(x) : self.cp.get_local_rank()].unbind():
            state = state * span[:, -1:] + span[:, :-1]
        inherited = torch.einsum("tgn,gpn->tgp", c[:first], state.view(groups, -1, size).to(c.dtype))
        fading = decay[:first].cumsum(0).exp()[..., None].to(y.dtype)
        return torch.cat([torch.addcmul(y[:first], inherited.reshape(first, *y.shape[1:]), fading), y[first:]])

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Tokens are traded for heads, so each process has an equal share of the work, however long a document is.
        Every query head takes a copy of its keys along, so their number is no limit."""
        count, heads = self.cp.size(), q.shape[1]
        qkv = torch.stack([m.repeat_interleave(heads // m.shape[1], dim=1) for m in (q, k, v)], dim=1)
        qkv = F.pad(qkv, (0, 0, 0, -heads % count)).unflatten(2, (count, -1)).movedim(2, 0)
        q, k, v = trade(qkv, self.cp).flatten(0, 1).unbind(1)
        out = attend(q, k, v, self.documents, causal=True).unflatten(0, (count, -1))
        return trade(out, self.cp).transpose(0, 1).flatten(1, 2)[:, :heads]

    @cached_property
    def _here(self) -> SequenceBoundaries:
        span = self.span
        inside = (start for start in _starts(self.documents.lengths) if span.start < start < span.stop)
        return SequenceBoundaries([b - a for a, b in pairwise([span.start, *inside, span.stop])], self.documents.device)

    @cached_property
    def _begun(self) -> int:
        """Where the span's first document begins in the pack."""
        starts = _starts(self.documents.lengths)
        return starts[bisect_right(starts, self.span.start) - 1]


def _starts(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(lengths[:-1])]
