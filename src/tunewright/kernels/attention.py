"""Attention that stays within each document."""

import inspect
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels.choice import is_fast
from tunewright.kernels.documents import SequenceBoundaries


def attend(
    q: Tensor, k: Tensor, v: Tensor, documents: SequenceBoundaries, *, causal: bool, scale: float | None = None
) -> Tensor:
    """q: [T, heads, width]; k, v: [T, key heads, width]."""
    if is_fast(q) and q.is_cuda and q.shape[-1] % 8 == 0:
        bounds, longest = documents.bounds, max(documents.lengths)
        window = (-1, 0 if causal else -1)
        out = _flash()(q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=window)
        assert isinstance(out, Tensor)
        return out
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = (m[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for m in (k, v))
    parts = zip(*(m.transpose(0, 1)[None].split(documents.lengths, dim=2) for m in (q, k, v)), strict=True)
    outs = [F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale) for q, k, v in parts]
    return torch.cat(outs, dim=2)[0].transpose(0, 1)


def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """One new token a row. q: [rows, heads, width]; k, v: [rows, key heads, room, width], filled up to `lengths`."""
    filled = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
    # The heads that share a key head stand in the place of queries, so no key is copied.
    return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, attn_mask=filled).flatten(1, 2)


@cache
def _flash() -> Callable[..., object]:
    """torch 2.11 lets heads share keys unasked. Later versions want to be told."""
    from torch.nn.attention.varlen import varlen_attn

    asks = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if asks else varlen_attn
