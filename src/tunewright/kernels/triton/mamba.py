"""Mamba's causal convolution and chunked scan.

In the convolution, a program walks through ROWS tokens of COLUMNS channels, and reads each value once.

In the scan, one kernel carries the states from chunk to chunk, and the others work on all chunks at once. There are H
heads in G groups, of width P and state size N, and Q tokens in a chunk. BP and BN are P and N rounded up to block
sizes. `dt` and `decay` are [chunks, H, Q]. Past the end of a sequence `dt` is zero, so `decay` stays at its last value.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.mamba import gradient_allocator
from tunewright.kernels.sequences import CHUNK, SequenceBoundaries
from tunewright.kernels.triton.tiles import architecture, block, load_tile, store_tile, with_dense_rows

_CONV_ROWS, _CONV_COLUMNS, _CONV_WARPS, _CONV_STAGES = 64, 1024, 4, 4
_HEADS_IN_FLIGHT = 2


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sequences: SequenceBoundaries) -> Tensor:
        ctx.sequences, ctx.allocate = sequences, gradient_allocator(x)
        x, taps = with_dense_rows(x), weight.T.contiguous()
        ctx.save_for_backward(x, taps, bias)
        return _launch_conv(x.new_empty(x.shape), x, taps, bias, sequences.position_ids)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps, bias), sequences = ctx.saved_tensors, ctx.sequences
        if not any(ctx.needs_input_grad[1:]):
            dx = _launch_conv(ctx.allocate(), x, taps, bias, sequences.position_ids, dy.contiguous())
            return dx, None, None, None
        parts = x.new_empty(triton.cdiv(len(x), _CONV_ROWS), len(taps) + 1, x.shape[1], dtype=torch.float32)
        dx = _launch_conv(ctx.allocate(), x, taps, bias, sequences.position_ids, dy.contiguous(), parts)
        dweights = parts.sum(0)
        return dx, dweights[:-1].T, None if bias is None else dweights[-1], None


def _launch_conv(
    out: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, position_ids: Tensor,
    dy: Tensor | None = None, dweights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    tokens, channels = x.shape
    _convolve[triton.cdiv(channels, _CONV_COLUMNS), triton.cdiv(tokens, _CONV_ROWS)](
        x, taps, bias, position_ids, dy, out, dweights, tokens, x.stride(0), out.stride(0),
        channels, len(taps), _CONV_ROWS, _CONV_COLUMNS, _CONV_STAGES, num_warps=_CONV_WARPS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    xs: tensor, weights: tensor, biases: tensor, position_ids: tensor, dys: tensor, outs: tensor, dweights: tensor,
    tokens: tensor, stride: tensor, out_stride: tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Write SiLU of the convolution or, with `dys`, the gradient of x, which is complete TAPS - 1 tokens later.

    `dweights` receives these tokens' part of the gradients of the taps, and then of the bias.
    """
    first, columns = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside, zero = columns < CHANNELS, tl.zeros((COLUMNS,), tl.float32)
    bias = zero if biases is None else tl.load(biases + columns, mask=inside, other=0.0).to(tl.float32)
    taps: tensor = ()  # for this token, the one before, and so on
    sums: tensor = ()  # so far, for this token and the next ones
    dxs: tensor = ()  # so far, for this token and the last ones
    recent: tensor = ()  # x, for this token and the last ones of its sequence
    dtaps: tensor = ()  # so far
    for steps in tl.static_range(TAPS):
        taps += (tl.load(weights + (TAPS - 1 - steps) * CHANNELS + columns, mask=inside, other=0.0).to(tl.float32),)
        sums += (zero,)
        dxs += (zero,)
        recent += (zero,)
        dtaps += (zero,)
    dbias = zero
    lag: tl.constexpr = 0 if dys is None else TAPS - 1
    for turn in tl.range(tl.maximum(first - TAPS + 1, 0), tl.minimum(first + ROWS, tokens) + lag, num_stages=STAGES):
        row, real = tl.cast(turn, tl.int64), turn < tokens
        position = tl.load(position_ids + row, mask=real, other=0)
        x = tl.load(xs + row * stride + columns, mask=inside & real, other=0.0).to(tl.float32)
        earlier, sums = sums[1:] + (bias,), ()  # noqa: RUF005  Triton does not unpack into a tuple
        for steps in tl.static_range(TAPS):
            sums += (tl.where(position > 0, earlier[steps], bias) + taps[steps] * x,)
        total = sums[0]
        gate = tl.sigmoid(total)
        if dys is None:
            out = total * gate
        else:
            dy = tl.load(dys + row * CHANNELS + columns, mask=inside & real, other=0.0)
            dtotal = dy * gate * (1 + total * (1 - gate))
            if dweights is not None:
                own = tl.where((turn >= first) & (turn < first + ROWS), dtotal, 0.0)
                earlier, recent, summed, dtaps = (x,) + recent, (), dtaps, ()  # noqa: RUF005
                for steps in tl.static_range(TAPS):
                    recent += (tl.where(position >= steps, earlier[steps], 0.0),)
                    dtaps += (summed[steps] + own * recent[steps],)
                dbias += own
            earlier, dxs = (zero,) + dxs, ()  # noqa: RUF005
            for steps in tl.static_range(TAPS):
                dxs += (tl.where(position >= steps, earlier[steps] + taps[steps] * dtotal, earlier[steps]),)
            out = dxs[lag]
        tl.store(outs + (row - lag) * out_stride + columns, out, mask=inside & (turn - lag >= first))
    if dweights is not None:
        dweights += tl.program_id(1).to(tl.int64) * (TAPS + 1) * CHANNELS + columns
        for steps in tl.static_range(TAPS):
            tl.store(dweights + (TAPS - 1 - steps) * CHANNELS, dtaps[steps], mask=inside)
        tl.store(dweights + TAPS * CHANNELS, dbias, mask=inside)


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dt: Tensor, decay: Tensor, b: Tensor, c: Tensor, d: Tensor,
        state: Tensor | None, sequences: SequenceBoundaries,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.allocators = [gradient_allocator(m) for m in (x, b, c)]
        x, b, c = map(with_dense_rows, (x, b, c))
        states, last = _carry_states(x, b, dt, decay, state, sequences, backward=False)
        saved = (x, dt, decay, b, c, d, states)
        y = x.new_empty(x.shape)
        _output[len(dt), b.shape[1]](*_operands(saved, sequences), y, **_sizes(x, b), num_stages=2)
        ctx.save_for_backward(*saved)
        ctx.sequences = sequences
        return y, last

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dlast: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, decay, b, c, _, _ = saved = ctx.saved_tensors
        dy = dy.contiguous()
        dstates, dfirst = _carry_states(dy, c, dt, decay, dlast, ctx.sequences, backward=True)
        dx, db, dc = (allocate() for allocate in ctx.allocators)
        ddt, ddecay = dt.new_empty(dt.shape), dt.new_empty(dt.shape)
        dd = dt.new_empty(dt.shape) if ctx.needs_input_grad[5] else None
        operands, sizes = (*_operands(saved, ctx.sequences), dy, dstates), _sizes(x, b)
        large_smem = architecture() == 90 and b.shape[-1] <= 128  # room for more heads in flight
        members, stages = (x.shape[1] // b.shape[1], _HEADS_IN_FLIGHT) if large_smem else (1, 1)
        _head_gradients[(len(dt) * x.shape[1] // members,)](
            *operands, dx, dx.stride(0), ddt, ddecay, dd, members, **sizes, num_stages=stages
        )
        _group_gradients[len(dt), b.shape[1]](
            *operands, db, db.stride(0), dc, dc.stride(0), **sizes, num_warps=8, num_stages=3 if large_smem else 2
        )
        return dx, ddt, ddecay, db, dc, None if dd is None else dd.sum((0, 2)), dfirst, None


def _carry_states(
    values: Tensor,
    keys: Tensor,
    dt: Tensor,
    decay: Tensor,
    first: Tensor | None,
    sequences: SequenceBoundaries,
    backward: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the state at the edge of each chunk and, if `first` is given, each sequence's last state."""
    states = values.new_empty(len(dt), *values.shape[1:], keys.shape[-1])

    def launch(some: slice, first: Tensor | None, last: Tensor | None, sources: Tensor | None = None) -> None:
        _carry[((some.stop - some.start) * values.shape[1],)](
            values, keys, dt, decay, first, states, last, sources, sequences.cu_seqlens, sequences.cu_chunks,
            some.start, values.stride(0), keys.stride(0), backward, **_sizes(values, keys), num_stages=2,
        )  # fmt: skip

    if not sequences.forks:
        first = None if first is None else first.contiguous()
        launch(slice(0, len(sequences)), first, last := None if first is None else torch.empty_like(first))
        return states, last
    ends = dt.new_empty(len(sequences) + 1, *states.shape[1:])  # the roots' empty state, then each sequence's last
    if backward:  # these are then gradients
        ends, starts = ends.zero_(), torch.empty_like(ends)
        for level in reversed(sequences.levels):
            launch(level, ends[1:], starts)
            if level.start:
                ends.index_add_(0, sequences.parent_idx[level], starts[level])
    else:
        ends[0].zero_()
        for level in sequences.levels:
            launch(level, ends, ends[1:], sequences.parent_idx)
    return states, None


def _operands(saved: tuple[Tensor, ...], sequences: SequenceBoundaries) -> tuple[Tensor | int, ...]:
    """Return the arguments that `_output` and both gradient kernels begin with."""
    x, _, _, b, c, _, _ = saved
    return (*saved, sequences.chunk_starts, x.stride(0), b.stride(0), c.stride(0))


def _sizes(x: Tensor, b: Tensor) -> dict[str, int]:
    (_, heads, width), (_, groups, size) = x.shape, b.shape
    return {"H": heads, "G": groups, "P": width, "N": size, "Q": CHUNK, "BP": block(width), "BN": block(size)}


@triton.jit(do_not_specialize=["skipped"])
def _carry(
    values: tensor, keys: tensor, dts: tensor, decays: tensor, first: tensor, states: tensor, last: tensor,
    sources: tensor, cu_seqlens: tensor, cu_chunks: tensor, skipped: tensor, value_stride: tensor, key_stride: tensor,
    BACKWARD: tl.constexpr, H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Store the state that enters each chunk or, going backward, the gradient of the state that leaves it.

    The first `skipped` sequences are left out. `sources` may say which state of `first` each sequence starts from.
    """
    sequence, head = skipped + tl.program_id(0).to(tl.int64) // H, tl.program_id(0) % H
    start, end = tl.load(cu_seqlens + sequence).to(tl.int64), tl.load(cu_seqlens + sequence + 1)
    first_chunk = tl.load(cu_chunks + sequence)
    count = tl.load(cu_chunks + sequence + 1) - first_chunk
    width = tl.arange(0, BP)
    state = tl.zeros((BP, BN), tl.float32)
    if first is not None:
        source = sequence if sources is None else tl.load(sources + sequence).to(tl.int64)
        state = _load_state(first, source * H + head, P, N, BP, BN)
    for turn in range(count):
        step = count - 1 - turn if BACKWARD else turn
        index = (first_chunk + step).to(tl.int64) * H + head
        store_tile(states + index * (P * N), width, N, width < P, state, N, BN)
        rows = start + step * Q + tl.arange(0, Q)
        value = load_tile(values + head * P, rows, value_stride, rows < end, P, BP)
        key = load_tile(keys + head // (H // G) * N, rows, key_stride, rows < end, N, BN)
        decay, total = tl.load(decays + index * Q + tl.arange(0, Q)), tl.load(decays + index * Q + Q - 1)
        weight = tl.exp(decay) if BACKWARD else tl.exp(total - decay) * tl.load(dts + index * Q + tl.arange(0, Q))
        state = tl.dot(tl.trans((value * weight[:, None]).to(key.dtype)), key, state * tl.exp(total))
    if last is not None:
        store_tile(last + (sequence * H + head) * (P * N), width, N, width < P, state, N, BN)


@triton.jit
def _output(
    xs: tensor, dts: tensor, decays: tensor, bs: tensor, cs: tensor, ds: tensor, states: tensor, starts: tensor,
    x_stride: tensor, b_stride: tensor, c_stride: tensor, ys: tensor,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Compute y for one chunk and one group of heads, from the states that enter the chunk."""
    chunk, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, valid = _chunk_rows(starts, chunk, Q)
    c = load_tile(cs + group * N, rows, c_stride, valid, N, BN)
    scores = tl.dot(c, tl.trans(load_tile(bs + group * N, rows, b_stride, valid, N, BN)))
    for member in range(H // G):
        head = group * (H // G) + member
        index = chunk * H + head
        x = load_tile(xs + head * P, rows, x_stride, valid, P, BP)
        dt, decay = tl.load(dts + index * Q + tl.arange(0, Q)), tl.load(decays + index * Q + tl.arange(0, Q))
        y = tl.dot(c, tl.trans(_load_state(states, index, P, N, BP, BN))) * tl.exp(decay)[:, None]
        y = tl.dot((scores * _between(decay, Q) * dt[None, :]).to(x.dtype), x, y)
        store_tile(ys + head * P, rows, H * P, valid, y + tl.load(ds + head) * x, P, BP)


@triton.jit
def _head_gradients(
    xs: tensor, dts: tensor, decays: tensor, bs: tensor, cs: tensor, ds: tensor, states: tensor, starts: tensor,
    x_stride: tensor, b_stride: tensor, c_stride: tensor, dys: tensor, dstates: tensor,
    dxs: tensor, dx_stride: tensor, ddts: tensor, ddecays: tensor, dds: tensor, MEMBERS: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of x, dt and decay, and each token's part of d's, for MEMBERS heads of one group."""
    chunk, first = tl.program_id(0).to(tl.int64) * MEMBERS // H, tl.program_id(0) % (H // MEMBERS) * MEMBERS
    rows, valid = _chunk_rows(starts, chunk, Q)
    b = load_tile(bs + first // (H // G) * N, rows, b_stride, valid, N, BN)
    c = load_tile(cs + first // (H // G) * N, rows, c_stride, valid, N, BN)
    for member in range(MEMBERS):
        head = first + member
        index = chunk * H + head
        tokens = index * Q + tl.arange(0, Q)
        dt, decay, total = tl.load(dts + tokens), tl.load(decays + tokens), tl.load(decays + index * Q + Q - 1)
        x = load_tile(xs + head * P, rows, x_stride, valid, P, BP)
        dy = load_tile(dys + head * P, rows, H * P, valid, P, BP)
        state, dstate = _load_state(states, index, P, N, BP, BN), _load_state(dstates, index, P, N, BP, BN)

        # Through the state that enters the chunk.
        ddecay = tl.sum(tl.dot(c, tl.trans(state)) * dy, 1) * tl.exp(decay)
        dtotal = tl.sum(tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1), 0) * tl.exp(total)
        # Through the state that leaves it. `dinput` is the gradient of dt * x.
        dinput = tl.dot(b, tl.trans(dstate)) * tl.exp(total - decay)[:, None]
        leaving = tl.sum(dinput * x, 1) * dt
        ddecay += tl.where(tl.arange(0, Q) == Q - 1, dtotal + tl.sum(leaving, 0), 0.0) - leaving
        # Within it. Row and column sums come from one float32 tile, because they nearly cancel.
        mixing = tl.dot(c, tl.trans(b)) * _between(decay, Q)
        pairs = tl.dot(dy, tl.trans(x)) * mixing * dt[None, :]
        ddecay += tl.sum(pairs, 1) - tl.sum(pairs, 0)
        dinput = tl.dot(tl.trans(mixing.to(dy.dtype)), dy, dinput)

        store_tile(dxs + head * P, rows, dx_stride, valid, dinput * dt[:, None] + tl.load(ds + head) * dy, P, BP)
        tl.store(ddts + tokens, tl.sum(dinput * x, 1))
        tl.store(ddecays + tokens, ddecay)
        if dds is not None:
            tl.store(dds + tokens, tl.sum(dy.to(tl.float32) * x, 1))


@triton.jit
def _group_gradients(
    xs: tensor, dts: tensor, decays: tensor, bs: tensor, cs: tensor, ds: tensor, states: tensor, starts: tensor,
    x_stride: tensor, b_stride: tensor, c_stride: tensor, dys: tensor, dstates: tensor,
    dbs: tensor, db_stride: tensor, dcs: tensor, dc_stride: tensor,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of b and c, summed over a group's heads."""
    chunk, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, valid = _chunk_rows(starts, chunk, Q)
    db, dc, dscores = tl.zeros((Q, BN), tl.float32), tl.zeros((Q, BN), tl.float32), tl.zeros((Q, Q), tl.float32)
    for member in range(H // G):
        head = group * (H // G) + member
        index = chunk * H + head
        tokens = index * Q + tl.arange(0, Q)
        dt, decay, total = tl.load(dts + tokens), tl.load(decays + tokens), tl.load(decays + index * Q + Q - 1)
        x = load_tile(xs + head * P, rows, x_stride, valid, P, BP)
        dy = load_tile(dys + head * P, rows, H * P, valid, P, BP)
        dscores += tl.dot(dy, tl.trans(x)) * _between(decay, Q) * dt[None, :]
        dc = tl.dot((dy * tl.exp(decay)[:, None]).to(x.dtype), _load_state(states, index, P, N, BP, BN), dc)
        leaving = (x * (tl.exp(total - decay) * dt)[:, None]).to(x.dtype)
        db = tl.dot(leaving, _load_state(dstates, index, P, N, BP, BN), db)
    b = load_tile(bs + group * N, rows, b_stride, valid, N, BN)
    store_tile(dcs + group * N, rows, dc_stride, valid, tl.dot(dscores.to(b.dtype), b, dc), N, BN)
    c = load_tile(cs + group * N, rows, c_stride, valid, N, BN)
    store_tile(dbs + group * N, rows, db_stride, valid, tl.dot(tl.trans(dscores.to(c.dtype)), c, db), N, BN)


@triton.jit
def _chunk_rows(starts: tensor, chunk: tensor, Q: tl.constexpr) -> tensor:
    """Return the indices of a chunk's tokens, and a mask of those that exist."""
    rows = tl.load(starts + chunk).to(tl.int64) + tl.arange(0, Q)
    return rows, rows < tl.load(starts + chunk + 1)


@triton.jit
def _load_state(
    states: tensor, index: tensor, P: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr
) -> tensor:
    return load_tile(states + index * (P * N), tl.arange(0, BP), N, tl.arange(0, BP) < P, N, BN)


@triton.jit
def _between(decay: tensor, Q: tl.constexpr) -> tensor:
    """Return the decay from token j to token i of a chunk, as [i, j]. It is zero for j > i."""
    causal = tl.arange(0, Q)[:, None] >= tl.arange(0, Q)[None, :]
    return tl.exp(tl.where(causal, decay[:, None] - decay[None, :], -float("inf")))
