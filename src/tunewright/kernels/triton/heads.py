"""One kernel for what is done to each head of a token: an RMS norm, the rotary embedding and a gate."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.triton.tiles import block

_VALUES = 2048  # for each program


class Transform(torch.autograd.Function):
    """Each step is left out if its tensors are None. The norm's weight gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float,
        cos: Tensor | None, sin: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.eps = eps
        ctx.save_for_backward(None if weight is None else x, gate, weight, cos, sin)
        return _launch(x, gate, weight, eps, cos, sin, None)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, cos, sin = ctx.saved_tensors
        dx, dgate = _launch(dy if x is None else x, gate, weight, ctx.eps, cos, sin, dy.contiguous())
        return dx, dgate, None, None, None, None


def _launch(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float,
    cos: Tensor | None, sin: Tensor | None, dy: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    x, (tokens, heads, width) = x if x.stride(2) == 1 else x.contiguous(), x.shape
    out, dgate = x.new_empty(x.shape), None if gate is None or dy is None else x.new_empty(x.shape)
    half, rows = 0 if cos is None else cos.shape[1], max(1, _VALUES // block(width))
    gate, cos, sin = (None if one is None else one.contiguous() for one in (gate, cos, sin))
    _transform[(triton.cdiv(tokens * heads, rows),)](
        x, gate, weight, cos, sin, dy, out, dgate, tokens, x.stride(0), x.stride(1), eps,
        heads, width, half, math.gcd(half, 8), rows, block(width),
    )  # fmt: skip
    return out, dgate


@triton.jit(do_not_specialize=["tokens"])
def _transform(
    xs: tensor, gates: tensor, weights: tensor, cosines: tensor, sines: tensor, dys: tensor, outs: tensor,
    dgates: tensor, tokens: tensor, token_stride: tensor, head_stride: tensor, eps: tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Transform ROWS heads or, with `dys`, write their gradients. There is a rotation or a gate, but never both.

    The rotation pairs each of the first 2 * HALF channels with its partner, HALF away. RUN partners are contiguous.
    """
    rows, columns = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)
    token, valid = rows // HEADS, rows // HEADS < tokens
    first, inside = xs + token * token_stride + rows % HEADS * head_stride, valid & (columns < WIDTH)[None, :]
    here = rows * WIDTH + columns[None, :]
    if cosines is not None:
        partners = tl.max_contiguous(tl.multiple_of((columns + HALF) % (2 * HALF), RUN), RUN)[None, :]
        angles = token * HALF + tl.max_contiguous(tl.multiple_of(columns % HALF, RUN), RUN)[None, :]
        turns = valid & (columns < 2 * HALF)[None, :]
        cos = tl.load(cosines + angles, mask=turns, other=1.0).to(tl.float32)
        sin = tl.load(sines + angles, mask=turns, other=0.0).to(tl.float32) * tl.where(columns < HALF, -1, 1)[None, :]
    if gates is not None:
        gate = tl.load(gates + here, mask=inside, other=0.0).to(tl.float32)
        opening = tl.sigmoid(gate)
    if dys is None or weights is not None:
        x = tl.load(first + columns[None, :], mask=inside, other=0.0).to(tl.float32)
    if weights is not None:
        weight = tl.load(weights + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        x *= scale

    if dys is None:
        out = x if weights is None else x * weight
        if cosines is not None:
            partner = tl.load(first + partners, mask=turns, other=0.0).to(tl.float32)
            if weights is not None:
                partner *= scale * tl.load(weights + partners).to(tl.float32)
            out = out * cos + partner * sin
        if gates is not None:
            out *= gate * opening
    else:
        out = tl.load(dys + here, mask=inside, other=0.0).to(tl.float32)
        if cosines is not None:
            out = out * cos - tl.load(dys + rows * WIDTH + partners, mask=turns, other=0.0) * sin
        if gates is not None:
            tl.store(dgates + here, out * x * weight * opening * (1 + gate * (1 - opening)), mask=inside)
            out *= gate * opening
        if weights is not None:
            out *= weight
            out = (out - x * (tl.sum(out * x, 1) / WIDTH)[:, None]) * scale
    tl.store(outs + here, out, mask=inside)
