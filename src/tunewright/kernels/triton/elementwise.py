"""Kernels that work on each token or weight by itself: norms, rotary embeddings, activations, the loss and Adam."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.mamba import gradient_allocator
from tunewright.kernels.triton.tiles import block, with_dense_rows

_SUMMED_ROWS = 16  # tokens for each program of the norm when its weight is trained; otherwise one
_ACTIVATION_BLOCK = 2048
_LOSS_BLOCK = 8192
_VALUES = 2048  # for each program of the heads' kernel
_ADAM_BLOCK = 2048


class Norm(torch.autograd.Function):
    """The gated, grouped RMS norm. It also returns x, for a residual connection."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gate: Tensor | None, eps: float, groups: int
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.allocate = None if gate is None else gradient_allocator(gate)
        x, gate = x.contiguous(), None if gate is None else with_dense_rows(gate)
        ctx.save_for_backward(x, weight, gate)
        ctx.eps, ctx.groups = eps, groups
        return _launch_norm(x, weight, gate, eps, groups), x

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dresidual: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        dgate, parts = None if gate is None else ctx.allocate(), None
        if ctx.needs_input_grad[1]:
            parts = x.new_empty(triton.cdiv(len(x), _SUMMED_ROWS), x.shape[1], dtype=torch.float32)
        dresidual = None if dresidual is None else dresidual.contiguous()
        dx = _launch_norm(x, weight, gate, ctx.eps, ctx.groups, dy.contiguous(), dresidual, dgate, parts)
        return dx, None if parts is None else parts.sum(0), dgate, None, None


def _launch_norm(
    x: Tensor, weight: Tensor, gate: Tensor | None, eps: float, groups: int, dy: Tensor | None = None,
    dresidual: Tensor | None = None, dgate: Tensor | None = None, dweights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out, width, rows = torch.empty_like(x), x.shape[1] // groups, 1 if dweights is None else _SUMMED_ROWS
    strides = (0 if gating is None else gating.stride(0) for gating in (gate, dgate))
    _norm[(triton.cdiv(len(x), rows) * groups,)](
        x, gate, weight, dy, dresidual, out, dgate, dweights, len(x), *strides, eps,
        groups, width, block(width), rows, num_warps=4 if width <= 2048 else 8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _norm(
    xs: tensor, gates: tensor, weights: tensor, dys: tensor, dresiduals: tensor, outs: tensor, dgates: tensor,
    dweights: tensor, tokens: tensor, gate_stride: tensor, dgate_stride: tensor, eps: tensor,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize one group of channels of ROWS tokens.

    With `dys`, write the gradients of x and the gate instead, and these tokens' part of the weight's gradient.
    """
    part, within = tl.program_id(0).to(tl.int64) // GROUPS, tl.arange(0, BLOCK) < WIDTH
    columns = tl.program_id(0) % GROUPS * WIDTH + tl.arange(0, BLOCK)
    weight, dweight = tl.load(weights + columns, mask=within, other=0.0).to(tl.float32), tl.zeros((BLOCK,), tl.float32)
    for turn in range(ROWS):
        row = part * ROWS + turn
        here, inside = row * (GROUPS * WIDTH) + columns, within & (row < tokens)
        x = tl.load(xs + here, mask=inside, other=0.0).to(tl.float32)
        gated = x
        if gates is not None:
            gate = tl.load(gates + row * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
            opening = tl.sigmoid(gate)
            gated = x * gate * opening
        if dys is not None:
            dy = tl.load(dys + here, mask=inside, other=0.0).to(tl.float32)
            dresidual = 0.0 if dresiduals is None else tl.load(dresiduals + here, mask=inside, other=0.0)
        scale = tl.rsqrt(tl.sum(gated * gated, 0) / WIDTH + eps)
        unit = gated * scale
        if dys is None:
            out = unit * weight
        else:
            dunit = dy * weight
            dweight += tl.where(inside, dy * unit, 0.0)
            out = (dunit - unit * (tl.sum(dunit * unit, 0) / WIDTH)) * scale
            if gates is not None:
                dgate = out * x * opening * (1 + gate * (1 - opening))
                tl.store(dgates + row * dgate_stride + columns, dgate, mask=inside)
                out *= gate * opening
            out += dresidual
        tl.store(outs + here, out, mask=inside)
    if dweights is not None:
        tl.store(dweights + part * (GROUPS * WIDTH) + columns, dweight, mask=within)


class ReluSquared(torch.autograd.Function):
    """relu(x)^2. The backward pass needs only the output, which the next layer's adapter saves anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := _launch_relu_squared(x.contiguous(), None))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return _launch_relu_squared(ctx.saved_tensors[0], dy.contiguous())


def _launch_relu_squared(x: Tensor, dy: Tensor | None) -> Tensor:
    out = torch.empty_like(x)
    _relu_squared[len(x), triton.cdiv(x.shape[1], _ACTIVATION_BLOCK)](x, dy, out, x.shape[1], _ACTIVATION_BLOCK)
    return out


@triton.jit
def _relu_squared(xs: tensor, dys: tensor, outs: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write BLOCK channels of one token's output or, given that output as `xs` and `dys`, the input's gradient."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    here, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(xs + here, mask=inside, other=0.0).to(tl.float32)
    out = tl.where(x < 0, 0.0, x * x) if dys is None else 2 * tl.sqrt(x) * tl.load(dys + here, mask=inside, other=0.0)
    tl.store(outs + here, out, mask=inside)


class GatedSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(gate := gate.contiguous(), x := x.contiguous())
        return _launch_gated_silu(gate, x, None)[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        gate, x = ctx.saved_tensors
        return _launch_gated_silu(gate, x, dy.contiguous())


def _launch_gated_silu(gate: Tensor, x: Tensor, dy: Tensor | None) -> tuple[Tensor | None, Tensor]:
    out, dgate, width = torch.empty_like(x), None if dy is None else torch.empty_like(x), x.shape[-1]
    _gated_silu[x.numel() // width, triton.cdiv(width, _ACTIVATION_BLOCK)](
        gate, x, dy, out, dgate, width, _ACTIVATION_BLOCK
    )
    return dgate, out


@triton.jit
def _gated_silu(
    gates: tensor, xs: tensor, dys: tensor, outs: tensor, dgates: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write BLOCK channels of one token's output or, with `dys`, the gradients of x and the gate."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    here, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gate = tl.load(gates + here, mask=inside, other=0.0).to(tl.float32)
    x, opening = tl.load(xs + here, mask=inside, other=0.0).to(tl.float32), tl.sigmoid(gate)
    if dys is None:
        tl.store(outs + here, x * gate * opening, mask=inside)
    else:
        dy = tl.load(dys + here, mask=inside, other=0.0).to(tl.float32)
        tl.store(outs + here, dy * gate * opening, mask=inside)
        tl.store(dgates + here, dy * x * opening * (1 + gate * (1 - opening)), mask=inside)


def loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy, and its gradient with respect to the logits."""
    losses, gradient = logits.new_empty(len(logits), dtype=torch.float32), logits.new_empty(logits.shape)
    _cross_entropy[(len(logits),)](
        logits.contiguous(), targets.contiguous(), losses, gradient, logits.shape[1], _LOSS_BLOCK, num_warps=8
    )
    return losses.sum(), gradient


@triton.jit
def _cross_entropy(
    logits: tensor, targets: tensor, losses: tensor, gradients: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Read one token's logits twice: first for the log-sum-exp, then to write the gradient."""
    row = tl.program_id(0).to(tl.int64)
    target, largest, total = tl.load(targets + row), -1e30, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * WIDTH + columns, mask=columns < WIDTH, other=-float("inf")).to(tl.float32)
        larger = tl.maximum(largest, tl.max(x, 0))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger), 0)
        largest = larger
    normaliser = largest + tl.log(total)
    tl.store(losses + row, normaliser - tl.load(logits + row * WIDTH + target))
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        gradient = tl.exp(x - normaliser) - tl.where(columns == target, 1.0, 0.0)
        tl.store(gradients + row * WIDTH + columns, gradient, mask=columns < WIDTH)


class TransformHeads(torch.autograd.Function):
    """One kernel for what is done to each head of a token: an RMS norm, the rotary embedding and a gate.

    Each step is left out if its tensors are None. The norm's weight gets no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float,
        cos: Tensor | None, sin: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.eps = eps
        ctx.save_for_backward(None if weight is None else x, gate, weight, cos, sin)
        return _launch_heads(x, gate, weight, eps, cos, sin, None)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, cos, sin = ctx.saved_tensors
        dx, dgate = _launch_heads(dy if x is None else x, gate, weight, ctx.eps, cos, sin, dy.contiguous())
        return dx, dgate, None, None, None, None


def _launch_heads(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float,
    cos: Tensor | None, sin: Tensor | None, dy: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    x, (tokens, heads, width) = x if x.stride(2) == 1 else x.contiguous(), x.shape
    out, dgate = x.new_empty(x.shape), None if gate is None or dy is None else x.new_empty(x.shape)
    half, rows = 0 if cos is None else cos.shape[1], max(1, _VALUES // block(width))
    gate, cos, sin = (None if one is None else one.contiguous() for one in (gate, cos, sin))
    _transform_heads[(triton.cdiv(tokens * heads, rows),)](
        x, gate, weight, cos, sin, dy, out, dgate, tokens, x.stride(0), x.stride(1), eps,
        heads, width, half, math.gcd(half, 8), rows, block(width),
    )  # fmt: skip
    return out, dgate


@triton.jit(do_not_specialize=["tokens"])
def _transform_heads(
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


def adam(
    weight: Tensor, gradient: Tensor, moments: list[Tensor], step: Tensor, clip: Tensor, group: Mapping[str, Any]
) -> None:
    """Update a contiguous float32 weight and its two moments in place. `group` is PyTorch's, with its settings."""
    (beta1, beta2), step = group["betas"], step.double()
    _adam[(triton.cdiv(weight.numel(), _ADAM_BLOCK),)](
        weight, gradient, *moments, clip, (group["lr"] / (1 - beta1**step)).float(), (1 - beta2**step).sqrt().float(),
        group["lr"], 1 - beta1, 1 - beta2, group["eps"], float(group["weight_decay"]), weight.numel(),
        group["decoupled_weight_decay"], _ADAM_BLOCK, num_warps=8,
    )  # fmt: skip


@triton.jit
def _adam(
    weights: tensor, gradients: tensor, means: tensor, squares: tensor, clip: tensor, step_size: tensor, root: tensor,
    lr: tensor, rate1: tensor, rate2: tensor, eps: tensor, decay: tensor, count: tensor,
    DECOUPLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    weight, gradient = tl.load(weights + places, inside), tl.load(gradients + places, inside) * tl.load(clip)
    mean, square = tl.load(means + places, inside), tl.load(squares + places, inside)
    if DECOUPLED:
        weight -= lr * decay * weight
    else:
        gradient += decay * weight
    mean += rate1 * (gradient - mean)
    square += rate2 * (gradient * gradient - square)
    weight -= tl.load(step_size) * mean / (tl.sqrt(square) / tl.load(root) + eps)
    tl.store(weights + places, weight, inside)
    tl.store(means + places, mean, inside)
    tl.store(squares + places, square, inside)
