"""Kernels for the dense layers of a pass with few tokens, as in decoding. All run outside autograd.

Such a pass is limited by reading the weights and the cache, and by the number of its kernels. So each of these does
the work of several operations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunewright.kernels.decoding import Lora
from tunewright.kernels.triton.tiles import architecture, block, load_tile, store_tile, with_dense_rows

_OWN_MATMUL = 8  # tokens; with more, cuBLAS multiplies by the weight
_ATTENTION_PROGRAMS, _MOST_SPLITS, _KEYS = 512, 32, 64  # _KEYS are read at a time
_STATE_ROWS = 8  # of a head, for each program of the scan


def linear(x: Tensor, weight: Tensor | None, lora: Lora, squared: bool = False) -> Tensor:
    """Return x @ weight' plus the adapter's update, and then its relu^2 if `squared`."""
    x, (tokens, inputs), few, product = x.contiguous(), x.shape, len(x) <= _OWN_MATMUL, None
    if weight is not None and not (few and weight.is_contiguous()):
        product, weight = x @ weight.T, None
    bm, (outputs, rank), early = 8 if few else 32, lora.b.shape, weight is not None and architecture() >= 90
    bn, bk, warps, stages = (16, 128, 1, 5) if weight is not None else (256 if outputs > 8192 else 64, 0, 4, 1)
    out, b = x.new_empty(tokens, outputs), lora.b.contiguous()
    lows = matmul_in_parts(x, lora.a, lora.mask, early)
    _linear[triton.cdiv(outputs, bn), triton.cdiv(tokens, bm)](
        x, weight, lows, b, lora.scale, product, lora.gain, None if lora.gain is None else lora.mask, out, tokens,
        squared, outputs, inputs, rank, len(lows), bm, bn, bk, early, launch_pdl=early, num_warps=warps,
        num_stages=stages,
    )  # fmt: skip
    return out


def matmul_in_parts(x: Tensor, weight: Tensor, mask: Tensor | None = None, early: bool = False) -> Tensor:
    """Return float32 terms, [parts, T, out], whose sum is x @ weight'. A narrow weight has too few tiles otherwise.

    With `early`, the next kernel may start before this one has ended, which Hopper and later GPUs allow.
    """
    (tokens, inputs), outputs, bm = x.shape, len(weight), 8 if len(x) <= 8 else 32
    parts = x.new_empty(min(triton.cdiv(inputs, 512), 8), tokens, outputs, dtype=torch.float32)
    _matmul_in_parts[triton.cdiv(outputs, 16), triton.cdiv(tokens, bm), len(parts)](
        x.contiguous(), weight.contiguous(), mask, parts, tokens, outputs, inputs, len(parts), bm, early, num_warps=2
    )
    return parts


@triton.jit(do_not_specialize=["tokens"])
def _matmul_in_parts(
    xs: tensor, weights: tensor, masks: tensor, parts: tensor, tokens: tensor,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, BM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if EARLY:
        gdc_launch_dependents()
    columns, rows = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * BM + tl.arange(0, BM)
    total = _multiply(xs, weights, rows, tokens, columns, N, K, tl.program_id(2), SPLITS, 256)
    if masks is not None:
        total *= tl.load(masks + rows, mask=rows < tokens, other=0.0)[None, :]
    places = (tl.program_id(2) * tokens + rows[None, :]) * N + columns[:, None]
    tl.store(parts + places, total, mask=(rows < tokens)[None, :] & (columns < N)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    xs: tensor, weights: tensor, lows: tensor, bs: tensor, scale: tensor, others: tensor,
    gains: tensor, masks: tensor, outs: tensor, tokens: tensor,
    SQUARED: tl.constexpr, N: tl.constexpr, K: tl.constexpr, R: tl.constexpr, SPLITS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With EARLY, the weight's matmul runs beside the kernel that writes `lows`, the parts of x @ A'."""
    columns, rows = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BM + tl.arange(0, BM)
    total = tl.zeros((BN, BM), tl.float32)
    if weights is not None:
        total = _multiply(xs, weights, rows, tokens, columns, N, K, 0, 1, BK)
    if EARLY:
        gdc_wait()
    for first in range(0, R, 32):
        ranks, low = (first + tl.arange(0, 32))[None, :], tl.zeros((BM, 32), tl.float32)
        b = tl.load(bs + columns[:, None] * R + ranks, mask=(columns < N)[:, None] & (ranks < R), other=0.0)
        for split in tl.static_range(SPLITS):
            places = (split * tokens + rows[:, None]) * R + ranks
            low += tl.load(lows + places, mask=(rows < tokens)[:, None] & (ranks < R), other=0.0)
        total = tl.dot((b * scale).to(outs.dtype.element_ty), low.to(outs.dtype.element_ty).T, total)
    places, inside = rows[None, :] * N + columns[:, None], (rows < tokens)[None, :] & (columns < N)[:, None]
    if others is not None:
        total += tl.load(others + places, mask=inside, other=0.0)
    if gains is not None:
        gain = tl.load(gains + columns, mask=columns < N)[:, None]
        if masks is not None:
            gain = gain * tl.load(masks + rows, mask=rows < tokens)[None, :]
        total += total * gain
    if SQUARED:
        total = tl.where(total < 0, 0.0, total * total)  # unlike a maximum, this keeps a NaN
    tl.store(outs + places, total, mask=inside)


@triton.jit
def _multiply(
    xs: tensor, weights: tensor, rows: tensor, tokens: tensor, columns: tensor, N: tl.constexpr, K: tl.constexpr,
    split: tensor, SPLITS: tl.constexpr, BK: tl.constexpr,
) -> tensor:  # fmt: skip
    """Return a tile of weights @ x', summed over every SPLITS-th run of BK inputs."""
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    lines = weights + tl.minimum(columns, N - 1).to(tl.int64)[:, None] * K
    for k in range(0, K, SPLITS * BK):
        inner = (k + split * BK + tl.arange(0, BK))[None, :]
        x = tl.load(xs + rows[:, None] * K + inner, mask=(rows < tokens)[:, None] & (inner < K), other=0.0)
        total = tl.dot(tl.load(lines + inner, mask=inner < K, other=0.0).to(x.dtype), x.T, total)
    return total


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    (tokens, channels), x, y = x.shape, with_dense_rows(x), x.new_empty(x.shape)
    _conv_step[triton.cdiv(channels, 512), triton.cdiv(tokens, 4)](
        x, weight.contiguous(), bias, state, y, tokens, x.stride(0), channels, weight.shape[1], 4, 512
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _conv_step(
    xs: tensor, weights: tensor, biases: tensor, states: tensor, ys: tensor, tokens: tensor, stride: tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, total = (rows < tokens) & (columns < CHANNELS), tl.zeros((ROWS, COLUMNS), tl.float32)
    states += rows * ((TAPS - 1) * CHANNELS) + columns
    window: tensor = ()
    for tap in tl.static_range(TAPS):
        window += (tl.load(states + tap * CHANNELS if tap < TAPS - 1 else xs + rows * stride + columns, mask=inside),)
        total += window[tap].to(tl.float32) * tl.load(weights + columns * TAPS + tap, mask=columns < CHANNELS)
    if biases is not None:
        total += tl.load(biases + columns, mask=columns < CHANNELS)
    tl.debug_barrier()
    for tap in tl.static_range(1, TAPS):
        tl.store(states + (tap - 1) * CHANNELS, window[tap], mask=inside)
    tl.store(ys + rows * CHANNELS + columns, total * tl.sigmoid(total), mask=inside)


def scan_step(
    x: Tensor, dt: Tensor, dt_bias: Tensor, limits: tuple[float, float], a_log: Tensor,
    b: Tensor, c: Tensor, d: Tensor, lengths: Tensor, state: Tensor, recent: Tensor,
) -> Tensor:  # fmt: skip
    (x, dt, b, c), y = map(with_dense_rows, (x, dt, b, c)), x.new_empty(x.shape)
    (tokens, heads, width), (_, groups, size) = x.shape, b.shape
    strides, rows = (m.stride(0) for m in (x, dt, b, c)), _STATE_ROWS
    _scan_step[triton.cdiv(width, rows), heads, tokens](
        x, dt, dt_bias, a_log, b, c, d, lengths, state, recent, y, *strides, *limits,
        recent.shape[1], heads, groups, width, size, rows, block(size), num_warps=1,
    )  # fmt: skip
    return y


@triton.jit
def _scan_step(
    xs: tensor, dts: tensor, dt_biases: tensor, a_logs: tensor, bs: tensor, cs: tensor, ds: tensor, lengths: tensor,
    states: tensor, recents: tensor, ys: tensor,
    x_stride: tensor, dt_stride: tensor, b_stride: tensor, c_stride: tensor, least: tensor, most: tensor,
    RECENT: tl.constexpr, H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    BP: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Advance BP rows of one head's state. There are H heads in G groups, of width P and state size N.

    A recent token has every dt * x, then every b, and then the logarithm of each head's decay.
    """
    row, head, group = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.program_id(1) // (H // G)
    width, size = tl.program_id(0) * BP + tl.arange(0, BP), tl.arange(0, BN)
    EACH: tl.constexpr = H * P + G * N + H
    states, recents = states + (row * H + head) * (P * N), recents + row * (RECENT * EACH)
    inputs, keys, decays = recents + head * P + width, recents + H * P + group * N + size, recents + EACH - H + head
    state, unwritten = load_tile(states, width, N, width < P, N, BN), tl.load(lengths + row).to(tl.int32) % (RECENT + 1)
    x = tl.load(xs + row * x_stride + head * P + width, mask=width < P, other=0.0).to(tl.float32)
    b = tl.load(bs + row * b_stride + group * N + size, mask=size < N, other=0.0).to(tl.float32)
    c = tl.load(cs + row * c_stride + group * N + size, mask=size < N, other=0.0).to(tl.float32)
    dt = tl.load(dts + row * dt_stride + head).to(tl.float32) + tl.load(dt_biases + head).to(tl.float32)
    small = tl.exp(-tl.abs(dt))  # softplus, with a series where 1 + small would lose its digits
    dt = tl.where(dt < 0, 0.0, dt) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    dt = tl.clamp(dt, least, most, propagate_nan=tl.PropagateNan.ALL)
    decay = -dt * tl.exp(tl.load(a_logs + head).to(tl.float32))

    # The new state is the stored one times `kept`, plus an outer product for each token since, from the newest back.
    terms: tensor = ((dt * x, b),)
    kept = tl.exp(decay)
    for token in tl.static_range(RECENT - 1, -1, -1):
        left = kept * tl.load(inputs + token * EACH, mask=(width < P) & (token < unwritten), other=0.0)
        terms += ((left, tl.load(keys + token * EACH, mask=(size < N) & (token < unwritten), other=0.0)),)
        kept *= tl.exp(tl.load(decays + token * EACH, mask=token < unwritten, other=0.0))
    y = kept * tl.sum(state * c[None, :], 1) + tl.load(ds + head).to(tl.float32) * x
    for term in tl.static_range(RECENT + 1):
        y += terms[term][0] * tl.sum(terms[term][1] * c, 0)
    tl.store(ys + (row * H + head) * P + width, y, mask=width < P)

    if unwritten == RECENT:
        state *= kept
        for term in tl.static_range(RECENT + 1):
            state += terms[term][0][:, None] * terms[term][1][None, :]
        store_tile(states, width, N, width < P, state, N, BN)
    else:
        tl.store(inputs + unwritten * EACH, dt * x, mask=width < P)
        tl.store(keys + unwritten * EACH, b, mask=(size < N) & (tl.program_id(0) + head % (H // G) == 0))
        tl.store(decays + unwritten * EACH, decay, mask=tl.program_id(0) == 0)


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, lengths: Tensor,
    scale: float, window: int | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """A small batch would leave most of the GPU idle, so each sequence's keys are split among several programs."""
    (tokens, kv_heads, capacity, width), heads = keys.shape, q.shape[1]
    splits, out = max(1, _ATTENTION_PROGRAMS // (tokens * kv_heads)), q.new_empty(q.shape)
    splits = min(splits, triton.cdiv(window or capacity, _KEYS), _MOST_SPLITS)
    parts, totals = (q.new_empty(tokens, heads, splits, size, dtype=torch.float32) for size in (width, 1))
    _attend_in_part[splits, kv_heads, tokens](
        q.contiguous(), k.contiguous(), v.contiguous(), keys, values,
        lengths, parts, totals, capacity, scale, window, heads // kv_heads, block(heads // kv_heads), width,
        block(width), _KEYS, num_stages=2,
    )  # fmt: skip
    most = 4 if splits <= 4 else _MOST_SPLITS
    _join_parts[heads, tokens](parts, totals, sinks, out, splits, most, width, block(width), num_warps=1 + most // 32)
    return out


@triton.jit(do_not_specialize=["capacity"])
def _attend_in_part(
    qs: tensor, ks: tensor, vs: tensor, keys: tensor, values: tensor, lengths: tensor, parts: tensor, totals: tensor,
    capacity: tensor, scale: tensor, WINDOW: tl.constexpr, GROUP: tl.constexpr, BG: tl.constexpr,
    D: tl.constexpr, BD: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from the query heads of one KV head to some of its keys, and write the result and its log-sum-exp."""
    split, splits = tl.program_id(0), tl.num_programs(0)
    index, end = (
        tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1),
        tl.load(lengths + tl.program_id(2)),
    )
    keys, values, width = keys + index * capacity * D, values + index * capacity * D, tl.arange(0, BD)
    if split == 0:  # the runs of keys are counted from the end, so only this program reads the newest
        tl.store(keys + (end - 1) * D + width, tl.load(ks + index * D + width, mask=width < D), mask=width < D)
        tl.store(values + (end - 1) * D + width, tl.load(vs + index * D + width, mask=width < D), mask=width < D)
    tl.debug_barrier()
    heads, real = index * GROUP + tl.arange(0, BG), tl.arange(0, BG) < GROUP
    q, seen = load_tile(qs, heads, D, real, D, BD), (end if WINDOW is None else tl.minimum(end, WINDOW)).to(tl.int32)
    largest, total = tl.full((BG,), -1e30, tl.float32), tl.zeros((BG,), tl.float32)
    out = tl.zeros((BG, BD), tl.float32)
    for first in range(split * KEYS, seen, splits * KEYS):
        back = first + tl.arange(0, KEYS)
        logits = scale * tl.dot(q, load_tile(keys, end - 1 - back, D, back < seen, D, BD).T)
        logits = tl.where((back < seen)[None, :], logits, -float("inf"))
        larger = tl.maximum(largest, tl.max(logits, 1))
        shares, kept = tl.exp(logits - larger[:, None]), tl.exp(largest - larger)
        out = tl.dot(shares.to(q.dtype), load_tile(values, end - 1 - back, D, back < seen, D, BD), out * kept[:, None])
        largest, total = larger, total * kept + tl.sum(shares, 1)
    total = tl.where(total == 0, 1.0, total)
    store_tile(parts, heads * splits + split, D, real, out / total[:, None], D, BD)
    tl.store(totals + heads * splits + split, largest + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def _join_parts(
    parts: tensor, totals: tensor, sinks: tensor, outs: tensor, splits: tensor,
    BS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    head, width = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, BD)
    rows, real = head * splits + tl.arange(0, BS), tl.arange(0, BS) < splits
    total = tl.load(totals + rows, mask=real, other=-float("inf"))
    sink = -float("inf") if sinks is None else tl.load(sinks + tl.program_id(0)).to(tl.float32)
    largest = tl.maximum(tl.max(total, 0), sink)
    shares = tl.exp(total - largest)
    out = tl.sum(load_tile(parts, rows, D, real, D, BD) * shares[:, None], 0)
    tl.store(outs + head * D + width, out / (tl.sum(shares, 0) + tl.exp(sink - largest)), mask=width < D)
