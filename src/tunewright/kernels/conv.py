"""Mamba's short causal convolution with SiLU, restarting with each document."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels.choice import is_fast
from tunewright.kernels.documents import SequenceBoundaries


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, documents: SequenceBoundaries, state: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """x: [T, channels]; weight: [channels, taps].

    Given each document's incoming `state`, the [documents, taps - 1, channels] inputs before it, the outgoing one is
    returned.
    """
    if state is None:
        return _convolve(x, weight, bias, documents), None
    kept = state.shape[1]
    longer = SequenceBoundaries([kept + length for length in documents.lengths], x.device)
    own = longer.bounds[documents.owner] + kept + documents.before
    first = longer.bounds[:-1, None] + torch.arange(kept, device=x.device)
    stream = x.new_empty(len(x) + first.numel(), x.shape[1])
    stream[own], stream[first] = x, state
    return _convolve(stream, weight, bias, longer)[own], stream[first + documents.bounds.diff()[:, None]]


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    """The same for one new token of each document, outside autograd. `state` is updated in place."""
    window = torch.cat([state, x[:, None]], dim=1)
    state.copy_(window[:, 1:])
    total = (window * weight.T.float()).sum(1)
    return F.silu(total if bias is None else total + bias).to(x.dtype)


def _delayed(x: Tensor, steps: int, documents: SequenceBoundaries) -> Tensor:
    """For each token, `x` that many tokens earlier in its document, or zero."""
    return torch.where(documents.before[:, None] >= steps, x.roll(steps, 0), 0)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, documents: SequenceBoundaries) -> Tensor:
    if is_fast(x):
        from tunewright.kernels.triton.conv import Conv

        return Conv.apply(x, weight, bias, documents)
    taps = weight.float().flip(1).unbind(1)
    total = torch.stack([_delayed(x, steps, documents) * tap for steps, tap in enumerate(taps)]).sum(0)
    return F.silu(total if bias is None else total + bias).to(x.dtype)
