"""Attention over packed sequences, and over a KV cache."""

import inspect
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels.backend import is_fast
from tunewright.kernels.sequences import SequenceBoundaries


def attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: SequenceBoundaries, *, causal: bool, scale: float | None = None
) -> Tensor:
    """Attend within each sequence. q: [T, heads, width]; k, v: [T, KV heads, width]."""
    if is_fast(q) and q.is_cuda and q.shape[-1] % 8 == 0:
        cu_seqlens, max_seqlen = sequences.cu_seqlens, max(sequences.lengths)
        window = (-1, 0 if causal else -1)
        out = _flash()(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, scale=scale, window_size=window)
        assert isinstance(out, Tensor)
        return out
    if (group_size := q.shape[1] // k.shape[1]) > 1:
        k, v = (m[:, :, None].expand(-1, -1, group_size, -1).flatten(1, 2) for m in (k, v))
    parts = zip(*(m.transpose(0, 1)[None].split(sequences.lengths, dim=2) for m in (q, k, v)), strict=True)
    outs = [F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale) for q, k, v in parts]
    return torch.cat(outs, dim=2)[0].transpose(0, 1)


def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """Attend from one new token of each sequence to its KV cache.

    q: [batch, heads, width]; k, v: [batch, KV heads, capacity, width], filled up to `lengths`.
    """
    filled = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
    # The query heads that share a KV head are passed as that head's queries, so the cache is not copied.
    return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, attn_mask=filled).flatten(1, 2)


@cache
def _flash() -> Callable[..., object]:
    """Return PyTorch's variable-length flash attention. After 2.11, it needs a flag for grouped queries."""
    from torch.nn.attention.varlen import varlen_attn

    has_option = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if has_option else varlen_attn
