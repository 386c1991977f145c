"""Kernels for a mixture of experts with few tokens, as in decoding. All run outside autograd.

The matmul reads each chosen expert's weights as they are stored, and dequantizes them for each tile of tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.triton.decoding import matmul_in_parts
from tunewright.kernels.triton.experts import rank_top_k
from tunewright.kernels.triton.matmul import expert_tiles, load_tile_bounds
from tunewright.kernels.triton.quantization import as_integers, load_dequantized, scale_grid
from tunewright.kernels.triton.tiles import architecture, block

_UNSORTED_TOKENS = 2  # which seldom share an expert, so each of their choices is a tile of its own


class Routes(NamedTuple):
    """Each token's experts and their weights, [T, k]. The rest is as in `Routing`, if the routed tokens are sorted."""

    chosen: Tensor
    weights: Tensor
    positions: Tensor | None = None
    choices: Tensor | None = None
    ends: Tensor | None = None


def route(x: Tensor, weight: Tensor, bias: Tensor, k: int, normalize: bool, scale: float) -> Routes:
    """Apply a sigmoid top-k router, and sort the routed tokens by expert."""
    logits, (tokens, experts) = matmul_in_parts(x, weight), (len(x), len(weight))
    chosen, weights = logits.new_empty(tokens, k, dtype=torch.int32), logits.new_empty(tokens, k)
    _route[(tokens,)](
        logits, bias, chosen, weights, scale, normalize, k, len(logits), experts, block(experts), num_warps=1
    )
    if tokens <= _UNSORTED_TOKENS:
        return Routes(chosen, weights)
    return Routes(chosen, weights, *sort_by_expert(chosen, experts))


@triton.jit(do_not_specialize=["k"])  # an unrolled loop would take longer to fetch than to run
def _route(
    logits: tensor, biases: tensor, chosen: tensor, weights: tensor, scale: tensor, NORMALIZE: tl.constexpr,
    k: tensor, PARTS: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, experts, total = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(logits + (part * tl.num_programs(0) + token) * EXPERTS + experts, mask=experts < EXPERTS)
    scores = tl.sigmoid(total)
    ranks = rank_top_k(scores + tl.load(biases + experts, mask=experts < EXPERTS), k, EXPERTS)
    if NORMALIZE:
        scores /= tl.sum(tl.where(ranks < k, scores, 0.0), 0) + 1e-20
    tl.store(chosen + token * k + ranks, experts, mask=ranks < k)
    tl.store(weights + token * k + ranks, scores * scale, mask=ranks < k)


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `positions`, `choices` and `ends` of a `Routing`."""
    positions, choices = chosen.new_empty(chosen.shape), chosen.new_empty(chosen.numel())
    ends, (size, warps) = chosen.new_empty(experts, dtype=torch.int32), (128, 1) if len(choices) <= 256 else (1024, 4)
    _sort[(experts,)](chosen.contiguous(), positions, choices, ends, len(choices), size, num_warps=warps)
    return positions, choices, ends


@triton.jit(do_not_specialize=["count"])
def _sort(
    chosen: tensor, positions: tensor, choices: tensor, ends: tensor, count: tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Place one expert's routed tokens, after counting those of the experts before it."""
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


def matmul(
    x: Tensor, values: Tensor, block_scales: Tensor | None, scale: Tensor | None, ends: Tensor | None,
    routes: Routes | None = None, *, up: bool = False, shift: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Multiply routed tokens by their experts' matrices, which are unquantized or in a format that `dequantize` takes.

    For the `up` projection, x holds the tokens themselves. The kernel then also does the work of `dispatch` before the
    matmul, and of `activate` with relu^2 after it. Without `ends`, the routed tokens are in the order of `routes`.
    """
    count, (width, inputs) = routes.chosen.numel() if routes else len(x), (values.shape[1], x.shape[1])
    if block_scales is None or scale is None:
        bm, bn, bk, warps, stages = 16, 128, 64, 4, 3
    elif ends is None:  # small tiles, or too few of the GPU's multiprocessors would have one
        bm, bn, bk, warps, stages = 1, 32, 256, 2, 2 if inputs <= 1024 else 3
    elif architecture() // 10 == 10:  # with four warps, Triton would use a B200's tensor memory, and fails to compile
        bm, bn, bk, warps, stages = 8, 64, 256, 2, 3
    else:
        bm, bn, bk, warps, stages = 8, 128, 256, 4, 3
    if block_scales is not None or scale is not None:
        values, block_scales = as_integers(values, block_scales)
    if block_scales is not None and scale is not None:
        values = values.view(torch.int64)  # a whole NVFP4 block in each
    if ends is None:
        assert routes
        tiles, tile_count = routes.chosen.flatten(), None
    else:
        tiles, tile_count = expert_tiles(ends, count, bm)
    choices, weights = (routes.choices, routes.weights) if routes and up else (None, None)
    out = x.new_empty(count, width)
    _matmul[triton.cdiv(width, bn), min(len(tiles), count)](
        x.contiguous(), values.contiguous(), block_scales, scale, out, tiles, tile_count, choices, weights, shift,
        count // len(x), width, inputs, *scale_grid(values, scale), bm, bn, bk, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _matmul(
    xs: tensor, values: tensor, block_scales: tensor, scales: tensor, outs: tensor, tiles: tensor, count: tensor,
    choices: tensor, weights: tensor, shifts: tensor, TOP_K: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply one tile. The weights are the left operand, which tensor cores can read from registers."""
    if count is None:
        expert, start, end = tl.load(tiles + tl.program_id(1)), tl.program_id(1), tl.program_id(1) + 1
    else:
        expert, start, end = load_tile_bounds(tiles, tl.program_id(1))
        if tl.program_id(1) >= tl.load(count):
            return
    IS_NVFP4: tl.constexpr = block_scales is not None and scales is not None
    rows, columns = start + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    choice = rows if choices is None else tl.load(choices + rows, mask=rows < end, other=0)
    tokens, matrix, total = choice // TOP_K, expert.to(tl.int64), tl.zeros((BN, BM), tl.float32)
    lines = columns if N % BN == 0 else tl.minimum(columns, N - 1)
    for k in range(0, K, BK):
        inner = (k + tl.arange(0, BK))[None, :]
        x = tl.load(xs + tokens[:, None] * K + inner, (rows < end)[:, None] & ((inner < K) | (K % BK == 0)), other=0.0)
        if IS_NVFP4:
            first = matrix * (N * K // 16)
            tile = _load_nvfp4(values + first, block_scales + first, lines, k, K, x.dtype)
            x = x.reshape(BM, 4, 4, 2, 2, 4).permute(0, 3, 5, 2, 1, 4).reshape(BM, BK)  # to the tile's order
        elif block_scales is None and scales is None:
            tile = tl.load(values + (matrix * N + lines)[:, None] * K + inner, mask=inner < K, other=0.0)
        else:
            tile = load_dequantized(values, block_scales, scales, matrix, columns, k, N, K, DOWN, ACROSS, BK)
        total = tl.dot(tile.to(x.dtype), x.T, total)
    if IS_NVFP4:
        total *= 256 * tl.load(scales + (matrix if DOWN == 1 else matrix * DOWN + lines[:, None] // (N // DOWN)))
    inside = (rows < end)[None, :] & (columns < N)[:, None]
    if shifts is not None:
        total += tl.load(shifts + tokens[None, :] * N + columns[:, None], mask=inside, other=0.0)
    if weights is not None:
        total = tl.where(total < 0, 0.0, total * total) * tl.load(weights + choice, mask=rows < end)[None, :]
    tl.store(outs + rows[None, :] * N + columns[:, None], total, mask=inside)


@triton.jit
def _load_nvfp4(
    values: tensor, block_scales: tensor, rows: tensor, column: tensor, K: tl.constexpr, DTYPE: tl.constexpr
) -> tensor:
    """Return 256 columns of codes, times their blocks' scales, divided by 256. That is exact in BF16.

    The order of a sum is free, so the columns are ordered as the tensor cores want them from the threads that decode
    them. Of four neighbouring threads, each decodes every fourth block whole, and no value has to change thread.
    """
    blocks = (column // 16 + tl.arange(0, 16))[None, :]
    places, inside = rows[:, None] * (K // 16) + blocks, (blocks < K // 16) | (K % 256 == 0)
    codes, step = tl.load(values + places, inside, other=0), tl.load(block_scales + places, inside, other=0)
    # E4M3's bits, moved into a BF16, are its value * 2^-120. Two multiplications by 2^119 make it * 2^118.
    large = tl.full(step.shape, 0x7B007B00, tl.int32)
    step = _times(_times(step.to(tl.int32) * 0x100010, large, DTYPE), large, DTYPE)
    low, high = _decode_word(codes.to(tl.int32), step, DTYPE), _decode_word((codes >> 32).to(tl.int32), step, DTYPE)
    pairs = (
        tl.join(low, high).reshape(rows.shape[0], 4, 4, 2, 2, 2).permute(0, 5, 4, 3, 2, 1).reshape(rows.shape[0], 128)
    )
    if tl.bfloat16 == DTYPE:
        tile = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        tile = tl.join(pairs << 16, pairs & -65536).to(tl.float32, bitcast=True)
    return tile.reshape(rows.shape[0], 256)


@triton.jit
def _decode_word(word: tensor, step: tensor, DTYPE: tl.constexpr) -> tensor:
    """Decode eight codes into four pairs of BF16 values. A pair's codes are four places apart."""
    return tl.join(_decode_bytes(word << 2, word << 8, step, DTYPE), _decode_bytes(word >> 6, word, step, DTYPE))


@triton.jit
def _decode_bytes(sizes: tensor, signs: tensor, step: tensor, DTYPE: tl.constexpr) -> tensor:
    """Decode a byte in each half of a word, which is at bits 2 to 9 of `sizes` and at bits 8 to 15 of `signs`.

    With its sign in bit 15 and the rest in bits 6 to 8, a code is a BF16 of its value * 2^-126.
    """
    if tl.bfloat16 == DTYPE:  # the compiler would make three instructions of this
        text: tl.constexpr = "lop3.b32 $0, $1, $2, 0x01DC01DC, 0xE4;"
        both = tl.inline_asm_elementwise(text, "=r,r,r", [sizes, signs], tl.int32, is_pure=True, pack=1)
    else:
        both = sizes & 0x01DC01DC | signs & ~0x01DC01DC
    CODE: tl.constexpr = 0x81C081C0 - 2**32
    return tl.join(_times(both << 4 & CODE, step, DTYPE), _times(both & CODE, step, DTYPE))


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


def combine(routed: Tensor, routes: Routes, plus: Tensor | None = None) -> Tensor:
    """Sum the copies of each token, and add `plus`. Unlike in training, a program loads all its rows at once."""
    (tokens, k), width = routes.chosen.shape, routed.shape[1]
    out = routed.new_empty(tokens, width)
    _combine[triton.cdiv(width, 128), tokens](routed, routes.positions, plus, out, k, block(k), width, 128)
    return out


@triton.jit
def _combine(
    xs: tensor, positions: tensor, others: tensor, outs: tensor,
    K: tl.constexpr, BK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, real = token * K + tl.arange(0, BK), tl.arange(0, BK) < K
    if positions is not None:
        rows = tl.load(positions + rows, mask=real, other=0)
    copies = tl.load(xs + rows[:, None] * WIDTH + columns, mask=real[:, None] & (columns < WIDTH), other=0.0)
    total = tl.sum(copies.to(tl.float32), 0)
    if others is not None:
        total += tl.load(others + token * WIDTH + columns, mask=columns < WIDTH)
    tl.store(outs + token * WIDTH + columns, total, mask=columns < WIDTH)
