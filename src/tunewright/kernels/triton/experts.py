"""The steps of a mixture of experts other than its matmuls.

Except in `_choose`, a program takes BLOCK columns of the K routed copies of one token.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.experts import RELU_SQUARED, Activation, Routing
from tunewright.kernels.triton.quantization import store_row
from tunewright.kernels.triton.tiles import block

_BLOCK = 1024
_TAKEN = tl.constexpr(-(2**31))


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        out = x.new_empty(routing.positions.numel(), x.shape[1])
        _launch(_spread, routing, x.contiguous(), out)
        return out

    @staticmethod
    def backward(ctx: Any, drouted: Tensor) -> tuple[Tensor, None]:
        return Combine.apply(drouted, ctx.routing), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routed: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return sum_routed(routed, None, routing)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return Dispatch.apply(dy, ctx.routing), None


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weights: Tensor, shift: Tensor | None, routing: Routing, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weights, shift)
        ctx.routing, ctx.activation = routing, activation
        if activation is RELU_SQUARED:
            active = hidden.new_empty(hidden.shape)
            return active, activate_into(active, None, hidden, weights, shift, routing)
        active, total = (hidden.new_empty(len(rows), hidden.shape[1] // 2) for rows in (hidden, weights))
        given, constants = _contiguous(hidden, weights, shift), _gating(activation, total)
        _launch(_swiglu, routing, total, *given, activation.bias, routing.chosen, active, None, None, None, **constants)
        return active, total

    @staticmethod
    def backward(ctx: Any, dactive: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights, shift = ctx.saved_tensors
        dhidden, given = hidden.new_empty(hidden.shape), (hidden, weights, shift, dactive, dtotal)
        return dhidden, *gradients_into(dhidden, None, *given, ctx.routing, ctx.activation), None, None


def choose(scores: Tensor, k: int) -> Tensor:
    (tokens, experts), chosen = scores.shape, scores.new_empty(len(scores), k, dtype=torch.long)
    _choose[(tokens,)](scores.contiguous(), chosen, k, experts, block(experts), num_warps=1)
    return chosen


def sum_routed(routed: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
    out = routed.new_empty(len(routing.positions), routed.shape[1])
    _launch(_sum, routing, routed.contiguous(), *_contiguous(weights), out)
    return out


def activate_into(
    active: Tensor, scales: Tensor | None, hidden: Tensor, weights: Tensor, shift: Tensor | None, routing: Routing
) -> Tensor:
    """Write the activations into `active`, in E4M3 if `scales` is given, and return each token's sum."""
    total, given = hidden.new_empty(len(weights), hidden.shape[1]), _contiguous(weights, shift)
    _launch(_activate, routing, hidden.contiguous(), *given, active, scales, total, **_blocking(hidden, scales))
    return total


def gradients_into(
    dhidden: Tensor, scales: Tensor | None,
    hidden: Tensor, weights: Tensor, shift: Tensor | None, dactive: Tensor, dtotal: Tensor, routing: Routing,
    activation: Activation,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Write hidden's gradient into `dhidden`, and return the gradients of the weights and the shift."""
    constants = _blocking(hidden, scales) if activation is RELU_SQUARED else _gating(activation, dtotal, backward=True)
    hidden, dactive, dtotal, given = (
        hidden.contiguous(),
        dactive.contiguous(),
        dtotal.contiguous(),
        _contiguous(weights, shift),
    )
    dshift = None if shift is None else shift.new_empty(shift.shape)
    dweights = weights.new_empty(len(weights), triton.cdiv(dtotal.shape[1], constants["size"]), weights.shape[1])
    if activation is RELU_SQUARED:
        tensors = *given, dactive, dtotal, dhidden, scales, dweights, dshift
        _launch(_activate_gradients, routing, hidden, *tensors, **constants)
    else:
        tensors = hidden, *given, activation.bias, routing.chosen, dactive, dhidden, dweights, dshift
        _launch(_swiglu, routing, dtotal, *tensors, **constants)
    return dweights.sum(1), dshift


def _launch(
    kernel: Any, routing: Routing, first: Tensor, *others: Tensor | None, size: int = _BLOCK, **constants: Any
) -> None:
    (tokens, k), width = routing.positions.shape, first.shape[1]
    kernel[(tokens * triton.cdiv(width, size),)](
        first, *others, routing.positions, k, width, size, **constants, num_warps=max(size // 1024, 4)
    )


def _blocking(hidden: Tensor, scales: Tensor | None) -> dict[str, Any]:
    """Choose the block size and the number of loads in flight, which is as many as shared memory holds.

    An FP8 scale needs all of a token's columns in one program.
    """
    size = _BLOCK if scales is None else block(hidden.shape[1])
    return {"size": size, "STAGES": min(max(16384 // size, 1), 4)}


def _gating(activation: Activation, total: Tensor, *, backward: bool = False) -> dict[str, Any]:
    clamped = activation.kernel == "clamped_swiglu"
    size = min(block(total.shape[1]), _BLOCK // 2 if clamped and backward else _BLOCK)  # or registers would spill
    return {"size": size, "ALPHA": activation.alpha, "LIMIT": activation.limit if clamped else None}


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@triton.jit
def _choose(scores: tensor, chosen: tensor, K: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ranks = rank_top_k(tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS), K, EXPERTS)
    tl.store(chosen + token * K + ranks, experts, mask=ranks < K)


@triton.jit
def rank_top_k(scores: tensor, K: tensor, EXPERTS: tl.constexpr) -> tensor:
    """Return each expert's place among the top K, or else K. Scores are compared as integers, so NaNs rank too."""
    experts, bits = tl.arange(0, scores.shape[0]), scores.to(tl.int32, bitcast=True)
    keys = tl.where(experts < EXPERTS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)
    ranks = tl.zeros_like(experts) + K
    for choice in range(K):
        best = experts == tl.min(tl.where(keys == tl.max(keys, 0), experts, EXPERTS), 0)
        keys, ranks = tl.where(best, _TAKEN, keys), tl.where(best, choice, ranks)
    return ranks


@triton.jit
def _spread(
    xs: tensor, outs: tensor, positions: tensor, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, columns, inside = _place(WIDTH, BLOCK)
    x = tl.load(xs + token * WIDTH + columns, mask=inside)
    for choice in range(K):
        tl.store(outs + tl.load(positions + token * K + choice) * WIDTH + columns, x, mask=inside)


@triton.jit
def _sum(
    xs: tensor,
    weights: tensor,
    outs: tensor,
    positions: tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns, inside = _place(WIDTH, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(K):
        x = tl.load(xs + tl.load(positions + token * K + choice) * WIDTH + columns, mask=inside, other=0.0)
        total += x if weights is None else x * tl.load(weights + token * K + choice)
    tl.store(outs + token * WIDTH + columns, total, mask=inside)


@triton.jit
def _activate(
    hiddens: tensor, weights: tensor, shifts: tensor, actives: tensor, scales: tensor, totals: tensor,
    positions: tensor, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    token, columns, inside = _place(WIDTH, BLOCK)
    shift, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    if shifts is not None:
        shift += tl.load(shifts + token * WIDTH + columns, mask=inside, other=0.0)
    for choice in tl.range(K, num_stages=STAGES):
        row = tl.load(positions + token * K + choice)
        here = row * WIDTH + columns
        hidden = tl.load(hiddens + here, mask=inside, other=0.0) + shift
        positive = tl.where(hidden < 0, 0.0, hidden)  # unlike a maximum, this keeps a NaN
        active = positive * positive * tl.load(weights + token * K + choice)
        store_row(actives, scales, row, here, active, inside)
        total += active
    tl.store(totals + token * WIDTH + columns, total, mask=inside)


@triton.jit
def _activate_gradients(
    hiddens: tensor, weights: tensor, shifts: tensor, dactives: tensor, dtotals: tensor,
    dhiddens: tensor, scales: tensor, dweights: tensor, dshifts: tensor, positions: tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    token, columns, inside = _place(WIDTH, BLOCK)
    shift, dshift = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    if shifts is not None:
        shift += tl.load(shifts + token * WIDTH + columns, mask=inside, other=0.0)
    dtotal = tl.load(dtotals + token * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    for choice in tl.range(K, num_stages=STAGES):
        row = tl.load(positions + token * K + choice)
        here = row * WIDTH + columns
        positive = tl.maximum(tl.load(hiddens + here, mask=inside, other=0.0) + shift, 0.0)
        slope = (tl.load(dactives + here, mask=inside, other=0.0) + dtotal) * positive
        tl.store(dweights + tl.program_id(0).to(tl.int64) * K + choice, tl.sum(slope * positive, 0))
        dhidden = 2 * slope * tl.load(weights + token * K + choice)
        store_row(dhiddens, scales, row, here, dhidden, inside)
        dshift += dhidden
    if shifts is not None:
        tl.store(dshifts + token * WIDTH + columns, dshift, mask=inside)


@triton.jit
def _swiglu(
    totals: tensor, hiddens: tensor, weights: tensor, shifts: tensor, biases: tensor, chosen: tensor, actives: tensor,
    dhiddens: tensor, dweights: tensor, dshifts: tensor, positions: tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """Write `actives` and `totals` or, with `dhiddens`, read those two as their gradients and write the others.

    With a LIMIT, this is the clamped SwiGLU, whose gate and up columns alternate.
    """
    token, columns, inside = _place(WIDTH, BLOCK)
    ALTERNATE: tl.constexpr = LIMIT is not None
    total = tl.zeros((BLOCK,), tl.float32)
    gate_shift, up_shift, gate_dshift, up_dshift = total, total, total, total
    if shifts is not None:
        gate_shift, up_shift = _load_pair(shifts, token, WIDTH, BLOCK, ALTERNATE)
    if dhiddens is not None:
        total += tl.load(totals + token * WIDTH + columns, mask=inside, other=0.0)
    for choice in tl.range(K, num_stages=3):
        row, weight = tl.load(positions + token * K + choice), tl.load(weights + token * K + choice)
        gate, up = _load_pair(hiddens, row, WIDTH, BLOCK, ALTERNATE)
        gate, up = gate + gate_shift, up + up_shift
        if biases is not None:
            gate_bias, up_bias = _load_pair(biases, tl.load(chosen + token * K + choice), WIDTH, BLOCK, ALTERNATE)
            gate, up = gate + gate_bias, up + up_bias
        if LIMIT is not None:  # unlike a minimum, `where` keeps a NaN
            gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
            gate, up = (
                tl.where(gate_clamped, LIMIT, gate),
                1 + tl.where(up_clamped, tl.where(up < 0, -LIMIT, LIMIT), up),
            )
        opening = tl.sigmoid(ALPHA * gate)
        if dhiddens is None:
            active = gate * opening * up * weight
            tl.store(actives + row * WIDTH + columns, active, mask=inside)
            total += active
        else:
            slope = (tl.load(actives + row * WIDTH + columns, mask=inside, other=0.0) + total) * opening
            tl.store(dweights + tl.program_id(0).to(tl.int64) * K + choice, tl.sum(slope * gate * up, 0))
            dgate, dup = slope * weight * up * (1 + ALPHA * gate * (1 - opening)), slope * weight * gate
            if LIMIT is not None:
                dgate, dup = tl.where(gate_clamped, 0.0, dgate), tl.where(up_clamped, 0.0, dup)
            _store_pair(dhiddens, row, dgate, dup, WIDTH, BLOCK, ALTERNATE)
            gate_dshift, up_dshift = gate_dshift + dgate, up_dshift + dup
    if dhiddens is None:
        tl.store(totals + token * WIDTH + columns, total, mask=inside)
    elif shifts is not None:
        _store_pair(dshifts, token, gate_dshift, up_dshift, WIDTH, BLOCK, ALTERNATE)


@triton.jit
def _load_pair(xs: tensor, row: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALTERNATE: tl.constexpr) -> tensor:
    """Load this program's gate and up columns of a row that has 2 * WIDTH, in float32."""
    if ALTERNATE:
        _, columns, inside = _place(2 * WIDTH, 2 * BLOCK)
        gate, up = tl.load(xs + row * (2 * WIDTH) + columns, mask=inside, other=0.0).reshape(BLOCK, 2).split()
    else:
        _, columns, inside = _place(WIDTH, BLOCK)
        gate = tl.load(xs + row * (2 * WIDTH) + columns, mask=inside, other=0.0)
        up = tl.load(xs + row * (2 * WIDTH) + WIDTH + columns, mask=inside, other=0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_pair(
    xs: tensor, row: tensor, gate: tensor, up: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALTERNATE: tl.constexpr
) -> None:
    if ALTERNATE:
        _, columns, inside = _place(2 * WIDTH, 2 * BLOCK)
        tl.store(xs + row * (2 * WIDTH) + columns, tl.interleave(gate, up), mask=inside)
    else:
        _, columns, inside = _place(WIDTH, BLOCK)
        tl.store(xs + row * (2 * WIDTH) + columns, gate, mask=inside)
        tl.store(xs + row * (2 * WIDTH) + WIDTH + columns, up, mask=inside)


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tensor:
    """Return this program's token, its columns, and a mask of the columns that exist."""
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64) // blocks, columns, columns < WIDTH
