"""Kernels for passes with few tokens, as in decoding. All run outside autograd.

Such a pass is limited by reading the weights and by the number of its kernels, so each of these does the work of
several operations. From Hopper on, a kernel is launched before the last has ended, and waits for it on the GPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tunewright.kernels.decoding import Lora
from tunewright.kernels.experts import Routing
from tunewright.kernels.triton.matmul import _expert_tiles, _load_tile_bounds
from tunewright.kernels.triton.quantization import as_integers, load_dequantized, scale_grid
from tunewright.kernels.triton.tiles import architecture, block, load_tile, store_tile, with_dense_rows

_OWN_MATMUL = 8  # tokens; with more, cuBLAS multiplies by the weight
_TAKEN = tl.constexpr(-(2**31))
_ATTENTION_PROGRAMS, _MOST_SPLITS, _KEYS = 512, 32, 64  # _KEYS are read at a time
EARLY = True
LINEAR = 16, 512, 1, 4
NVFP4 = {False: (8, 32, 256, 2, 3), True: (8, 64, 256, 2, 3)}
SCAN = 64, 8


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
    early = architecture() >= 90 and EARLY
    kernel[grid](*arguments, EARLY=early, launch_pdl=early, **options)


@triton.jit
def _wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Wait for the kernel before this one, and then let the next be launched."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def linear(x: Tensor, weight: Tensor | None, lora: Lora | None, plus: Tensor | None, squared: bool) -> Tensor:
    """Return x @ weight' + the adapter's update + `plus`, and then its relu^2 if `squared`."""
    x, (tokens, inputs), few = x.contiguous(), x.shape, len(x) <= _OWN_MATMUL
    if weight is not None and not (few and weight.is_contiguous()):
        plus, weight = x @ weight.T if plus is None else torch.addmm(plus, x, weight.T), None
        if not (lora or squared):
            return plus
    bm, (bn, bk, warps, stages) = 8 if few else 32, LINEAR if weight is not None else (64, 0, 4, 1)
    b, scale, lows, splits, rank = None, 1.0, None, 0, 0
    if lora:
        b, scale, rank, splits = lora.b.contiguous(), lora.scale, len(lora.a), min(triton.cdiv(inputs, 512), 8)
        lows = x.new_empty(splits, tokens, rank, dtype=torch.float32)
        grid = triton.cdiv(rank, 16), triton.cdiv(tokens, bm), splits
        _launch(
            _lora_inputs, grid, x, lora.a.contiguous(), lora.mask, lows, tokens, rank, inputs, splits, bm, num_warps=2
        )
    outputs = next(len(one) for one in (weight, b, None if plus is None else plus.T) if one is not None)
    out = x.new_empty(tokens, outputs)
    _launch(
        _linear, (triton.cdiv(outputs, bn), triton.cdiv(tokens, bm)),
        x, weight, lows, b, scale, None if plus is None else plus.contiguous(), out, tokens,
        squared, outputs, inputs, rank, splits, bm, bn, bk, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _lora_inputs(
    xs: tensor, a: tensor, masks: tensor, lows: tensor, tokens: tensor,
    R: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, BM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Write one of the SPLITS terms of x @ A'."""
    _wait_for_inputs(EARLY)
    ranks, rows = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * BM + tl.arange(0, BM)
    total = _multiply(xs, a, rows, tokens, ranks, R, K, tl.program_id(2), SPLITS, 256)
    if masks is not None:
        total *= tl.load(masks + rows, mask=rows < tokens, other=0.0)[None, :]
    places = (tl.program_id(2) * tokens + rows[None, :]) * R + ranks[:, None]
    tl.store(lows + places, total, mask=(rows < tokens)[None, :] & (ranks < R)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    xs: tensor, weights: tensor, lows: tensor, bs: tensor, scale: tensor, others: tensor, outs: tensor, tokens: tensor,
    SQUARED: tl.constexpr, N: tl.constexpr, K: tl.constexpr, R: tl.constexpr, SPLITS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """`_lora_inputs` has already waited for x, so the weight's matmul need not wait, and runs beside it."""
    if lows is None:
        _wait_for_inputs(EARLY)
    columns, rows = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BM + tl.arange(0, BM)
    total = tl.zeros((BN, BM), tl.float32)
    if weights is not None:
        total = _multiply(xs, weights, rows, tokens, columns, N, K, 0, 1, BK)
    if lows is not None:
        _wait_for_inputs(EARLY)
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


def route(logits: Tensor, bias: Tensor, k: int, normalize: bool, scale: float) -> tuple[Tensor, Tensor]:
    (tokens, experts), chosen = logits.shape, logits.new_empty(len(logits), k, dtype=torch.long)
    weights = logits.new_empty(tokens, k)
    sizes = normalize, k, block(k), experts, block(experts)
    _launch(_route, (tokens,), logits.contiguous(), bias, chosen, weights, scale, *sizes, num_warps=1)
    return chosen, weights


@triton.jit
def _route(
    logits: tensor, biases: tensor, chosen: tensor, weights: tensor, scale: tensor, NORMALIZE: tl.constexpr,
    K: tl.constexpr, BK: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Choose one token's top K by sigmoid and bias. Scores are compared as integers, so even NaNs give K experts."""
    _wait_for_inputs(EARLY)
    token, experts, choices = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BK)
    logits += token * EXPERTS
    scores = tl.sigmoid(tl.load(logits + experts, mask=experts < EXPERTS))
    bits = (scores + tl.load(biases + experts, mask=experts < EXPERTS)).to(tl.int32, bitcast=True)
    ranks, best = tl.where(experts < EXPERTS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN), choices * 0
    for choice in range(K):
        expert = tl.min(tl.where(ranks == tl.max(ranks, 0), experts, BLOCK), 0)
        ranks, best = tl.where(experts == expert, _TAKEN, ranks), tl.where(choices == choice, expert, best)
    weight = tl.where(choices < K, tl.sigmoid(tl.load(logits + best)), 0.0)
    if NORMALIZE:
        weight /= tl.sum(weight, 0) + 1e-20
    tl.store(chosen + token * K + choices, best, mask=choices < K)
    tl.store(weights + token * K + choices, weight * scale, mask=choices < K)


def sort_by_expert(chosen: Tensor, experts: int) -> Routing:
    chosen, ends = chosen.contiguous(), chosen.new_empty(experts, dtype=torch.int32)
    positions, choices = chosen.new_empty(chosen.shape), chosen.new_empty(chosen.numel())
    size = 128 if chosen.numel() <= 256 else 1024
    _launch(
        _sort, (experts,), chosen, positions, choices, ends, chosen.numel(), size, num_warps=1 if size == 128 else 4
    )
    return Routing(chosen, positions, choices, ends)


@triton.jit(do_not_specialize=["count"])
def _sort(
    chosen: tensor, positions: tensor, choices: tensor, ends: tensor, count: tensor,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Place one expert's routed tokens, after counting those of the experts before it."""
    _wait_for_inputs(EARLY)
    expert, before = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        before += (tl.load(chosen + numbers, mask=numbers < count, other=expert) < expert).to(tl.int32)
    end = tl.sum(before, 0)
    for first in range(0, count, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        own = tl.load(chosen + numbers, mask=numbers < count, other=-1) == expert
        places = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(positions + numbers, places, mask=own)
        tl.store(choices + places, numbers, mask=own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(ends + expert, end)


def quantized_matmul(
    x: Tensor, values: Tensor, block_scales: Tensor | None, scale: Tensor | None, ends: Tensor,
    choices: Tensor | None = None, weights: Tensor | None = None, shift: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Multiply routed tokens by their experts' matrices, which each tile of tokens dequantizes for itself.

    With the routing's `choices` and `weights`, x holds the tokens themselves. The kernel then also does the work of
    `dispatch` before the matmul, and of `activate` with relu^2 after it.
    """
    count, width = len(x) if choices is None else len(choices), values.shape[1]
    is_nvfp4 = block_scales is not None and scale is not None
    bm, bn, bk, warps, stages = NVFP4[count > len(ends)] if is_nvfp4 else (16, 128, 64, 4, 3)
    out, (tiles, tile_count) = x.new_empty(count, width), _expert_tiles(ends, count, bm)
    words, steps = as_integers(values, block_scales)
    _launch(
        _quantized_matmul, (triton.cdiv(width, bn), min(len(tiles), count)),
        x.contiguous(), words.view(torch.int64) if is_nvfp4 else words, steps, scale, out, tiles, tile_count,
        choices, weights, shift, count // len(x), width, x.shape[1], *scale_grid(values, scale), bm, bn, bk,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _quantized_matmul(
    xs: tensor, values: tensor, block_scales: tensor, scales: tensor, outs: tensor, tiles: tensor, count: tensor,
    choices: tensor, weights: tensor, shifts: tensor, TOP_K: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply one tile. The weights are the left operand, which tensor cores can read from registers."""
    _wait_for_inputs(EARLY)
    expert, start, end = _load_tile_bounds(tiles, tl.program_id(1))
    if tl.program_id(1) >= tl.load(count):
        return
    IS_NVFP4: tl.constexpr = block_scales is not None and scales is not None
    rows, columns = start + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    choice = rows if choices is None else tl.load(choices + rows, mask=rows < end, other=0).to(tl.int32)
    tokens, matrix, total = choice // TOP_K, expert.to(tl.int64), tl.zeros((BN, BM), tl.float32)
    lines = matrix * N + tl.minimum(columns, N - 1)
    for k in range(0, K, BK):
        inner = (k + tl.arange(0, BK))[None, :]
        x = tl.load(xs + tokens[:, None] * K + inner, mask=(rows < end)[:, None] & (inner < K), other=0.0)
        if IS_NVFP4:
            tile = _load_nvfp4(values, block_scales, lines, k, K, BK, x.dtype)
            x = x.reshape(BM, BK // 16, 2, 2, 4).permute(0, 2, 4, 1, 3).reshape(BM, BK)  # to the tile's order
        else:
            tile = load_dequantized(values, block_scales, scales, matrix, columns, k, N, K, DOWN, ACROSS, BK)
        total = tl.dot(tile.to(x.dtype), x.T, total)
    if IS_NVFP4:
        total *= 256 * tl.load(scales + matrix * DOWN + tl.minimum(columns, N - 1) // (N // DOWN))[:, None]
    inside = (rows < end)[None, :] & (columns < N)[:, None]
    if shifts is not None:
        total += tl.load(shifts + tokens[None, :] * N + columns[:, None], mask=inside, other=0.0)
    if weights is not None:
        total = tl.where(total < 0, 0.0, total * total) * tl.load(weights + choice)[None, :]
    tl.store(outs + rows[None, :] * N + columns[:, None], total, mask=inside)


@triton.jit
def _load_nvfp4(
    values: tensor, block_scales: tensor, lines: tensor, column: tensor,
    K: tl.constexpr, BK: tl.constexpr, DTYPE: tl.constexpr,
) -> tensor:  # fmt: skip
    """Return each code times its block's scale, divided by 256, which is exact in BF16.

    The columns are ordered so that a thread holds whole blocks, and no value has to change thread: by the half of the
    block, the place among four, the block, and then which four of that half. This takes 3 instructions a weight.
    """
    blocks = (column // 16 + tl.arange(0, BK // 16))[None, :]
    places, inside = lines[:, None] * (K // 16) + blocks, blocks < K // 16
    codes, byte = (
        tl.load(values + places, inside, other=0),
        tl.load(block_scales + places, inside, other=0).to(tl.int32),
    )
    # E4M3's bits, moved into a BF16, are its value * 2^-120. Two multiplications by 2^119 make it * 2^118.
    step = tl.where(byte < 127, byte * 0x100010, 0x7FC07FC0)  # a negative scale is as broken as a NaN
    large = tl.full(step.shape, 0x7B007B00, tl.int32)
    step = _times(_times(step, large, DTYPE), large, DTYPE)
    pairs = tl.join(
        _decode_word(codes.to(tl.int32), step, DTYPE), _decode_word((codes >> 32).to(tl.int32), step, DTYPE)
    )
    pairs = pairs.permute(0, 4, 3, 2, 1).reshape(lines.shape[0], BK // 2)
    if tl.bfloat16 == DTYPE:
        tile = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        tile = tl.join(pairs << 16, pairs & -65536).to(tl.float32, bitcast=True)
    return tile.reshape(lines.shape[0], BK)


@triton.jit
def _decode_word(word: tensor, step: tensor, DTYPE: tl.constexpr) -> tensor:
    """Decode eight codes into four pairs of BF16 values. A pair's codes are four places apart."""
    first, second = _decode_pair(word, 0, step, DTYPE), _decode_pair(word, 4, step, DTYPE)
    third, fourth = _decode_pair(word >> 8, 0, step, DTYPE), _decode_pair(word >> 8, 4, step, DTYPE)
    return tl.join(tl.join(first, second), tl.join(third, fourth))


@triton.jit
def _decode_pair(word: tensor, SHIFT: tl.constexpr, step: tensor, DTYPE: tl.constexpr) -> tensor:
    """One multiplication moves a code's sign and its other bits to their places in a BF16 of its value * 2^-126."""
    return _times((word & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT) & (0x81C081C0 - 2**32), step, DTYPE)


@triton.jit
def _times(left: tensor, right: tensor, DTYPE: tl.constexpr) -> tensor:
    """Multiply pairs of BF16 values, whose products are exact. Only Triton's interpreter takes the second branch."""
    if tl.bfloat16 == DTYPE:
        text: tl.constexpr = "{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero;}"
        product = tl.inline_asm_elementwise(text, "=r,r,r", [left, right], tl.int32, is_pure=True, pack=1)
    else:
        factor = (right << 16).to(tl.float32, bitcast=True)
        low = ((left << 16).to(tl.float32, bitcast=True) * factor).to(tl.int32, bitcast=True)
        high = ((left & -65536).to(tl.float32, bitcast=True) * factor).to(tl.int32, bitcast=True)
        product = high & -65536 | low >> 16 & 65535
    return product


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    (tokens, channels), x, y = x.shape, with_dense_rows(x), x.new_empty(x.shape)
    grid, sizes = (triton.cdiv(channels, 512), tokens), (channels, weight.shape[1], 512)
    _launch(_conv_step, grid, x, weight.contiguous(), bias, state, y, x.stride(0), *sizes)
    return y


@triton.jit
def _conv_step(
    xs: tensor, weights: tensor, biases: tensor, states: tensor, ys: tensor, stride: tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    _wait_for_inputs(EARLY)
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < CHANNELS, tl.zeros((BLOCK,), tl.float32)
    states += row * (TAPS - 1) * CHANNELS + columns
    window: tensor = ()
    for tap in tl.static_range(TAPS):
        window += (tl.load(states + tap * CHANNELS if tap < TAPS - 1 else xs + row * stride + columns, mask=inside),)
        total += window[tap].to(tl.float32) * tl.load(weights + columns * TAPS + tap, mask=inside)
    if biases is not None:
        total += tl.load(biases + columns, mask=inside)
    tl.debug_barrier()
    for tap in tl.static_range(1, TAPS):
        tl.store(states + (tap - 1) * CHANNELS, window[tap], mask=inside)
    tl.store(ys + row * CHANNELS + columns, total * tl.sigmoid(total), mask=inside)


def scan_step(
    x: Tensor, dt: Tensor, dt_bias: Tensor, limits: tuple[float, float], a_log: Tensor,
    b: Tensor, c: Tensor, d: Tensor, state: Tensor,
) -> Tensor:  # fmt: skip
    (x, dt, b, c), y = map(with_dense_rows, (x, dt, b, c)), x.new_empty(x.shape)
    (tokens, heads, width), (_, groups, size) = x.shape, b.shape
    strides, rows = (m.stride(0) for m in (x, dt, b, c)), min(block(width), SCAN[0])
    _launch(
        _scan_step, (triton.cdiv(width, rows), heads, tokens), x, dt, dt_bias, a_log, b, c, d, state, y, *strides,
        *limits, heads, groups, width, size, rows, block(size), num_warps=SCAN[1],
    )  # fmt: skip
    return y


@triton.jit
def _scan_step(
    xs: tensor, dts: tensor, dt_biases: tensor, a_logs: tensor, bs: tensor, cs: tensor, ds: tensor, states: tensor,
    ys: tensor, x_stride: tensor, dt_stride: tensor, b_stride: tensor, c_stride: tensor, least: tensor, most: tensor,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr, BP: tl.constexpr, BN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Advance BP rows of one head's state. There are H heads in G groups, of width P and state size N."""
    _wait_for_inputs(EARLY)
    row, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    width, size = tl.program_id(0) * BP + tl.arange(0, BP), tl.arange(0, BN)
    states += (row * H + head) * (P * N)
    state = load_tile(states, width, N, width < P, N, BN)
    x = tl.load(xs + row * x_stride + head * P + width, mask=width < P, other=0.0).to(tl.float32)
    b = tl.load(bs + row * b_stride + head // (H // G) * N + size, mask=size < N, other=0.0).to(tl.float32)
    c = tl.load(cs + row * c_stride + head // (H // G) * N + size, mask=size < N, other=0.0).to(tl.float32)
    dt = tl.load(dts + row * dt_stride + head).to(tl.float32) + tl.load(dt_biases + head).to(tl.float32)
    small = tl.exp(-tl.abs(dt))  # softplus, with a series where 1 + small would lose its digits
    dt = tl.where(dt < 0, 0.0, dt) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    dt = tl.clamp(dt, least, most, propagate_nan=tl.PropagateNan.ALL)
    state = state * tl.exp(-dt * tl.exp(tl.load(a_logs + head).to(tl.float32))) + (dt * x)[:, None] * b[None, :]
    store_tile(states, width, N, width < P, state, N, BN)
    y = tl.sum(state * c[None, :], 1) + tl.load(ds + head).to(tl.float32) * x
    tl.store(ys + (row * H + head) * P + width, y, mask=width < P)


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, lengths: Tensor,
    scale: float, window: int | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """A small batch would leave most of the GPU idle, so each sequence's keys are split among several programs."""
    (tokens, kv_heads, capacity, width), heads = keys.shape, q.shape[1]
    splits, out = max(1, _ATTENTION_PROGRAMS // (tokens * kv_heads)), q.new_empty(q.shape)
    splits = min(splits, triton.cdiv(window or capacity, _KEYS), _MOST_SPLITS)
    parts, totals = (q.new_empty(tokens, heads, splits, size, dtype=torch.float32) for size in (width, 1))
    _launch(
        _attend_in_part, (splits, kv_heads, tokens), q.contiguous(), k.contiguous(), v.contiguous(), keys, values,
        lengths, parts, totals, capacity, scale, window, heads // kv_heads, block(heads // kv_heads), width,
        block(width), _KEYS, num_stages=2,
    )  # fmt: skip
    _launch(_join_parts, (heads, tokens), parts, totals, sinks, out, splits, _MOST_SPLITS, width, block(width))
    return out


@triton.jit(do_not_specialize=["capacity"])
def _attend_in_part(
    qs: tensor, ks: tensor, vs: tensor, keys: tensor, values: tensor, lengths: tensor, parts: tensor, totals: tensor,
    capacity: tensor, scale: tensor, WINDOW: tl.constexpr, GROUP: tl.constexpr, BG: tl.constexpr,
    D: tl.constexpr, BD: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from the query heads of one KV head to some of its keys, and write the result and its log-sum-exp."""
    _wait_for_inputs(EARLY)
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
    BS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    _wait_for_inputs(EARLY)
    head, width = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, BD)
    rows, real = head * splits + tl.arange(0, BS), tl.arange(0, BS) < splits
    total = tl.load(totals + rows, mask=real, other=-float("inf"))
    sink = -float("inf") if sinks is None else tl.load(sinks + tl.program_id(0)).to(tl.float32)
    largest = tl.maximum(tl.max(total, 0), sink)
    shares = tl.exp(total - largest)
    out = tl.sum(load_tile(parts, rows, D, real, D, BD) * shares[:, None], 0)
    tl.store(outs + head * D + width, out / (tl.sum(shares, 0) + tl.exp(sink - largest)), mask=width < D)
