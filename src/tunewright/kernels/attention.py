"""Attention over packed sequences, and over a KV cache."""

import importlib.util
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast
from tunewright.kernels.sequences import SequenceBoundaries

_aten = torch.ops.aten
_CUDNN_WIDTHS = (64, 128, 256)
_CUDNN_LEAST_LENGTH = 256  # below this, building a graph would take longer than cuDNN saves
_HAS_CUDNN = importlib.util.find_spec("cudnn") is not None


def attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: SequenceBoundaries, *, causal: bool, scale: float | None = None,
    window: int | None = None, sinks: Tensor | None = None, dropout: float = 0,
) -> Tensor:  # fmt: skip
    """Attend within each sequence, and to any prefix that it continues.

    q: [T, heads, width]; k, v: [T, KV heads, width]. With a sliding `window`, a token sees so many tokens, itself
    included. `sinks`, [heads], is one more logit in each softmax, which takes some of the attention and has no value.
    """
    scale = scale or q.shape[-1] ** -0.5
    window = window if window and window < max(sequences.path_lengths) else None
    if is_fast(q) and q.is_cuda and q.shape[-1] % 8 == 0 and not dropout:
        kernel = _choose_kernel(q, k, sequences, causal, scale, window)
        return _FusedAttention.apply(q, k, v, sinks, _Forked(kernel, sequences) if sequences.forks else kernel)
    if (group_size := q.shape[1] // k.shape[1]) > 1:
        k, v = (m[:, :, None].expand(-1, -1, group_size, -1).flatten(1, 2) for m in (k, v))

    def attend_alone(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        before = k.shape[2] - q.shape[2]
        if window is None and sinks is None and not before:
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, scale=scale)
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        seen = (seen.tril(before) if causal else seen).triu(before + 1 - (window or k.shape[2]))
        if window is None and sinks is None:
            return F.scaled_dot_product_attention(q, k, v, seen, dropout, scale=scale)
        logits = (scale * q.float() @ k.float().mT).masked_fill(~seen, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        return F.dropout((logits - total).exp(), dropout).to(v.dtype) @ v

    def attend_to_path(q: Tensor, k: Tensor, v: Tensor, path: Tensor) -> Tensor:
        return attend_alone(q, k.index_select(2, path), v.index_select(2, path))

    q, k, v = (m.transpose(0, 1)[None] for m in (q, k, v))
    if sequences.forks:  # the backward pass gathers the keys again, so that no copies of a prefix are kept
        pairs = zip(q.split(sequences.lengths, dim=2), sequences.path_idx.split(sequences.path_lengths), strict=True)
        parts = [checkpoint(attend_to_path, own, k, v, path, use_reentrant=False) for own, path in pairs]
    else:
        parts = list(map(attend_alone, *(m.split(sequences.lengths, dim=2) for m in (q, k, v))))
    return torch.cat(parts, dim=2)[0].transpose(0, 1)


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, *,
    scale: float | None = None, window: int | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Add one new token of each sequence to its KV cache, and attend from it. The rest is as in `attend`.

    keys, values: [batch, KV heads, capacity, width]. `lengths` count the new token.
    """
    if is_fast(q) and q.shape[-1] <= 256:
        return fast.decoding.attend(q, k, v, keys, values, lengths, scale or q.shape[-1] ** -0.5, window, sinks)
    rows = torch.arange(len(k), device=k.device)
    keys[rows, :, lengths - 1], values[rows, :, lengths - 1] = k, v
    k, v = keys, values
    positions, ends = torch.arange(k.shape[2], device=k.device), lengths[:, None, None, None]
    seen = (positions < ends) & (positions >= ends - window) if window else positions < ends
    # The query heads that share a KV head are passed as that head's queries, so the cache is not copied.
    q = q.unflatten(1, (k.shape[1], -1))
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=scale).flatten(1, 2)
    logits = ((scale or q.shape[-1] ** -0.5) * (q @ k.mT).float()).masked_fill_(~seen, -torch.inf)
    total = logits.logsumexp(-1, keepdim=True).logaddexp(sinks.float().view(k.shape[1], -1, 1))
    return (logits.sub_(total).exp_().to(v.dtype) @ v).flatten(1, 2)


class _Kernel(Protocol):
    """A fused attention, outside autograd. `total` is each softmax's log-sum-exp, [heads, T].

    The keys and values are those of each sequence's path, whose last tokens are the queries.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, total: Tensor, /
    ) -> Sequence[Tensor]: ...


def _choose_kernel(
    q: Tensor, k: Tensor, sequences: SequenceBoundaries, causal: bool, scale: float, window: int | None
) -> _Kernel:
    """cuDNN is used only where it has been checked and timed, which is on Hopper."""
    suits = causal and q.dtype == torch.bfloat16 and q.shape[2] in _CUDNN_WIDTHS
    if (
        suits
        and max(sequences.path_lengths) >= _CUDNN_LEAST_LENGTH
        and _HAS_CUDNN
        and torch.cuda.get_device_capability(q.device)[0] == 9
    ):
        from tunewright.kernels.cudnn_attention import CudnnAttention

        return CudnnAttention(q, k, sequences, scale, window)
    return _Flash(sequences, causal, scale, window)


class _Flash:
    """PyTorch's FlashAttention-2."""

    def __init__(self, sequences: SequenceBoundaries, causal: bool, scale: float, window: int | None) -> None:
        longest = max(sequences.lengths), max(sequences.path_lengths)
        self._layout = sequences.cu_seqlens, sequences.cu_paths, *longest, 0.0, causal
        self._options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, total, *self._random, _ = _aten._flash_attention_forward(q, k, v, *self._layout, False, **self._options)
        return out, total

    def backward(self, dout: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        return _aten._flash_attention_backward(dout, *saved, *self._layout, *self._random, **self._options)


class _Forked:
    """Gathers each path's keys and values for a kernel. It does so again in the backward pass, so no copy is kept."""

    def __init__(self, kernel: _Kernel, sequences: SequenceBoundaries) -> None:
        self._kernel, self._paths = kernel, sequences.path_idx

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernel.forward(q, k[self._paths], v[self._paths])

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, total: Tensor) -> Sequence[Tensor]:
        dq, *gathered = self._kernel.backward(dout, q, k[self._paths], v[self._paths], out, total)
        sums = (total.new_zeros(k.shape).index_add_(0, self._paths, gradient.float()) for gradient in gathered)
        return dq, *(one.to(k.dtype) for one in sums)


class _FusedAttention(torch.autograd.Function):
    """A fused kernel, with sinks added around it.

    A sink only enlarges each softmax's sum. Given that sum and the output that follows from it, the kernel's own
    backward pass is right.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kernel: _Kernel) -> Tensor:
        out, total = kernel.forward(q, k, v)
        if sinks is not None:
            without, total = total, total.logaddexp(sinks.float()[:, None])
            out.mul_((without - total).exp().T[..., None])
        ctx.kernel = kernel
        ctx.save_for_backward(q, k, v, out, total, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, total, sinks), dsinks = ctx.saved_tensors, None
        if ctx.needs_input_grad[3]:
            dsinks = -((sinks.float()[:, None] - total).exp() * (dout.float() * out).sum(2).T).sum(1)
        return *ctx.kernel.backward(dout.contiguous(), q, k, v, out, total), dsinks, None
