"""Grouped matmuls for experts, their weight gradients, and FP8 training on tensor cores. All run outside autograd.

A grouped matmul divides the routed tokens into tiles that each belong to one expert. The host never waits for a size or
a scale.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from triton.language import tensor

from tunewright.kernels.matmul import accumulate_gradient, once
from tunewright.kernels.quantization import FLOAT32_MAX, Fp8Tensor
from tunewright.kernels.triton.tiles import architecture, block, in_tiles, load_rows, store_rows

_HEIGHT = 128  # tokens in a tile of a grouped matmul
_GRADIENT_SIDE, _GRADIENT_ROWS = 128, 64  # a weight gradient's tile, and the tokens summed at a time
_FP8_SIDE = 128  # of a tile
_LONG_SUM = 2048  # tokens of an expert, beyond which the tensor cores' accumulator drops too many bits
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_LISTED = WeakTensorKeyDictionary()  # the tiles of each `ends`, which all of a layer's matmuls share
_FLOAT32_MAX = tl.constexpr(FLOAT32_MAX)


def grouped(
    routed: Tensor, matrices: Tensor, ends: Tensor, dtype: torch.dtype,
    row_scales: Tensor | None = None, scales: Tensor | None = None, squared: bool = False,
) -> Tensor:  # fmt: skip
    """Multiply each expert's tokens by its own matrix, with FP8 scales if given, then apply relu^2 if `squared`.

    routed: [tokens, in]; matrices: [experts, in, out], in either order in memory. Sizes are multiples of 16 bytes.
    """
    out = routed.new_empty(len(routed), matrices.shape[2], dtype=dtype)
    halves = in_tiles(out, _HEIGHT, launch_sizes(routed.device)[1] // 2)
    _launch_persistent(_grouped, routed, matrices, ends, halves, row_scales, scales, squared)
    return out


def grouped_relu_squared_gradients(
    drouted: Tensor, matrices: Tensor, ends: Tensor, squares: Tensor
) -> tuple[Tensor, Tensor]:
    (_, bn, _), dhidden = launch_sizes(drouted.device), torch.empty_like(squares)
    dweights = drouted.new_empty(len(drouted), triton.cdiv(squares.shape[1], bn), dtype=torch.float32)
    _launch_persistent(
        _relu_squared_gradients, drouted, matrices, ends, in_tiles(squares, _HEIGHT, bn), dhidden, dweights
    )
    return dhidden, dweights.sum(1)


def _launch_persistent(kernel: Any, routed: Tensor, matrices: Tensor, ends: Tensor, *others: object) -> None:
    (_, inner, width), by_rows = matrices.shape, matrices.mT.is_contiguous()
    (programs, bn, stages), bm, bk = launch_sizes(routed.device), _HEIGHT, 128 // routed.itemsize
    rights = in_tiles(matrices.mT.flatten(0, 1), bn, bk) if by_rows else in_tiles(matrices.flatten(0, 1), bk, bn)
    kernel[(programs,)](
        in_tiles(routed, bm, bk), rights, *expert_tiles(ends, len(routed), bm), *others,
        width, inner, by_rows, bm, bn, bk, num_warps=8, num_stages=stages,
    )  # fmt: skip


def expert_tiles(ends: Tensor, tokens: int, height: int, short: int = 0) -> tuple[Tensor, Tensor]:
    """List the tiles in a buffer of the largest possible size, and return it with their count, on the device.

    Tiles of up to `short` tokens come last, so that programs which take turns get equal shares of the slower ones.
    """
    listed = _LISTED.setdefault(ends, {})
    if (key := (height, short)) not in listed:
        listed[key] = ends.new_empty(tokens // height + min(tokens, len(ends)), 3), ends.new_empty(1)
        _list_tiles[(len(ends),)](ends, *listed[key], height, short, block(len(ends)))
    return listed[key]


@cache
def launch_sizes(device: torch.device) -> tuple[int, int, int]:
    """Return the number of programs, a tile's width, and the number of tiles in flight.

    RTX GPUs have less than half of Hopper's shared memory.
    """
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3
    return multiprocessors, *{90: (256, 3), 100: (256, 3), 120: (128, 2)}.get(architecture(), (128, 3))


@triton.jit
def _list_tiles(
    ends: tensor, tiles: tensor, count: tensor, BM: tl.constexpr, SHORT: tl.constexpr, EXPERTS: tl.constexpr
) -> None:
    """Write each of one expert's tiles as three numbers: the expert, its first row, and the expert's last row + 1."""
    expert, others = tl.program_id(0), tl.arange(0, EXPERTS)
    exist, before = others < tl.num_programs(0), others < expert
    sizes = tl.load(ends + others, mask=exist, other=0) - tl.load(ends + others - 1, exist & (others > 0), other=0)
    longs = tl.cdiv(sizes - SHORT, BM)
    shorts = tl.cdiv(sizes, BM) - longs
    start, end = _span(ends, expert, 0)
    first, last = tl.sum(longs * before, 0), tl.sum(longs + shorts * before, 0)
    for tile in range(tl.cdiv(end - start, BM)):
        place = tiles + 3 * tl.where(end - start - tile * BM > SHORT, first + tile, last)
        tl.store(place, expert)
        tl.store(place + 1, start + tile * BM)
        tl.store(place + 2, end)
    if expert == 0:
        tl.store(count, tl.sum(longs + shorts, 0))


@triton.jit
def _grouped(
    lefts: tensor, rights: tensor, tiles: tensor, count: tensor,
    outs: tensor, row_scales: tensor, scales: tensor, SQUARED: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BY_ROWS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent matmul: each program stays on its multiprocessor, and loads a tile while it stores the last."""
    across: tl.constexpr = (N + BN - 1) // BN
    for turn in tl.range(tl.program_id(0), tl.load(count) * across, tl.num_programs(0), flatten=True):
        expert, start, end = load_tile_bounds(tiles, turn // across)
        column = turn % across * BN
        total = _multiply(lefts, rights, expert, start, end, column, N, K, BY_ROWS, BM, BN, BK)
        if scales is not None:
            rows = tl.minimum(start + tl.arange(0, BM), end - 1)
            total *= (tl.load(row_scales + rows) * tl.load(scales + expert))[:, None]
        if SQUARED:
            total = tl.where(total < 0, 0.0, total * total)  # unlike a maximum, this keeps a NaN
        first, second = total.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()  # halves need less shared memory
        store_rows(outs, start, end, column, first, N)
        store_rows(outs, start, end, column + BN // 2, second, N)


@triton.jit
def _relu_squared_gradients(
    lefts: tensor, rights: tensor, tiles: tensor, count: tensor, squares: tensor, dhiddens: tensor, dweights: tensor,
    N: tl.constexpr, K: tl.constexpr, BY_ROWS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent matmul whose result, the gradient of the squares, is used without being stored."""
    across: tl.constexpr = (N + BN - 1) // BN
    for turn in tl.range(tl.program_id(0), tl.load(count) * across, tl.num_programs(0), flatten=True):
        expert, start, end = load_tile_bounds(tiles, turn // across)
        column = turn % across * BN
        total = _multiply(lefts, rights, expert, start, end, column, N, K, BY_ROWS, BM, BN, BK)
        rows, columns = start + tl.arange(0, BM), column + tl.arange(0, BN)
        square = load_rows(squares, start, end, column, N, BM, BN).to(tl.float32)
        tl.store(dweights + rows * across + turn % across, tl.sum(total * square, 1), mask=rows < end)
        inside = (rows < end)[:, None] & (columns < N)[None, :]
        tl.store(dhiddens + rows[:, None].to(tl.int64) * N + columns[None, :], 2 * total * tl.sqrt(square), mask=inside)


@triton.jit
def _multiply(
    lefts: tensor, rights: tensor, expert: tensor, start: tensor, end: tensor, column: tensor,
    N: tl.constexpr, K: tl.constexpr, BY_ROWS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> tensor:  # fmt: skip
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        if BY_ROWS:
            right = load_rows(rights, expert * N + column, expert * N + N, k, K, BN, BK).T
        else:
            right = load_rows(rights, expert * K + k, expert * K + K, column, N, BK, BN)
        total = tl.dot(load_rows(lefts, start, end, k, K, BM, BK), right, total)
    return total


@triton.jit
def load_tile_bounds(tiles: tensor, number: tensor) -> tensor:
    return tl.load(tiles + 3 * number), tl.load(tiles + 3 * number + 1), tl.load(tiles + 3 * number + 2)


def scaled_plus(x: Fp8Tensor, matrix: Fp8Tensor, low: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    (programs, bn, stages), bm, bk, rank = launch_sizes(out.device), _HEIGHT, 128, len(factor)
    _scaled_plus[(programs,)](
        in_tiles(x.values, bm, bk), in_tiles(matrix.values, bn, bk), x.scales, matrix.scales,
        in_tiles(low, bm, block(rank)), in_tiles(factor.T, bn, block(rank)), in_tiles(out, bm, bn // 2),
        len(out), *matrix.values.shape, rank, bm, bn, bk, block(rank), num_warps=8, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _scaled_plus(
    lefts: tensor, rights: tensor, row_scales: tensor, scale: tensor, lows: tensor, factors: tensor, outs: tensor,
    tokens: tensor, N: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent FP8 matmul that adds an adapter's update. Tiles go in bands of eight, to share the cache."""
    across: tl.constexpr = (N + BN - 1) // BN
    for turn in tl.range(tl.program_id(0), tl.cdiv(tokens, BM) * across, tl.num_programs(0), flatten=True):
        top, within = turn // (8 * across) * 8, turn % (8 * across)
        band = tl.minimum(tl.cdiv(tokens, BM) - top, 8)
        start, column = (top + within % band) * BM, within // band * BN
        total = _multiply(lefts, rights, 0, start, tokens, column, N, K, True, BM, BN, BK)
        total *= (tl.load(row_scales + tl.minimum(start + tl.arange(0, BM), tokens - 1)) * tl.load(scale))[:, None]
        factor = load_rows(factors, column, N, 0, RANK, BN, BR)
        total = tl.dot(load_rows(lows, start, tokens, 0, RANK, BM, BR), factor.T, total)
        first, second = total.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        store_rows(outs, start, tokens, column, first, N)
        store_rows(outs, start, tokens, column + BN // 2, second, N)


def grouped_weight_gradient(dy: Tensor, routed: Tensor, ends: Tensor, out: Tensor, add: bool) -> Tensor:
    """Compute dy' @ routed for each expert in float32, and write it to `out` or add it there."""
    count, height, width = out.shape
    dys, xs = (in_tiles(m, _GRADIENT_ROWS, _GRADIENT_SIDE) for m in (dy, routed))
    _grouped_weight_gradient[triton.cdiv(width, _GRADIENT_SIDE), triton.cdiv(height, _GRADIENT_SIDE), count](
        dys, xs, ends, out, add, height, width, _GRADIENT_SIDE, _GRADIENT_ROWS, num_stages=3
    )
    return out


@triton.jit
def _grouped_weight_gradient(
    dys: tensor, xs: tensor, ends: tensor, outs: tensor, ADD: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, SIDE: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of one expert's gradient."""
    expert, top, left = tl.program_id(2), tl.program_id(1) * SIDE, tl.program_id(0) * SIDE
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(start, end, BM):
        dy, x = load_rows(dys, first, end, top, N, BM, SIDE), load_rows(xs, first, end, left, K, BM, SIDE)
        total = tl.dot(dy.T, x, total)
    outputs, inputs = top + tl.arange(0, SIDE), left + tl.arange(0, SIDE)
    places = outs + expert.to(tl.int64) * (N * K) + outputs[:, None] * K + inputs[None, :]
    _store_or_add(places, total, (outputs < N)[:, None] & (inputs < K)[None, :], ADD)


@triton.jit
def _store_or_add(places: tensor, tile: tensor, inside: tensor, ADD: tl.constexpr) -> None:
    """Store or add a tile. No other program writes here: the atomic add only avoids waiting for a load."""
    if ADD:
        tl.atomic_add(places, tile.to(places.dtype.element_ty), mask=inside, sem="relaxed")
    else:
        tl.store(places, tile.to(places.dtype.element_ty), mask=inside)


class Fp8Operand(NamedTuple):
    """A tensor quantized to FP8, in its own layout, transposed, or both."""

    straight: Tensor  # empty unless it was asked for, like `transposed`
    transposed: Tensor  # padded with zeros along the rows that it came from
    units: Tensor  # each group's dequantization scale
    row_units: Tensor | None  # the same scale, repeated for each routed token


class NativeFp8:
    """A trained matrix's three matmuls on FP8 tensor cores, with one scale for each operand of each expert.

    Tensor cores need the summed axis to be contiguous, so most operands are also needed transposed, and one pass writes
    both copies. X is saved in FP8. The backward pass quantizes W again, with the amax that the forward pass found.

    A group, which shares a scale, is one expert's tokens, one expert's matrix, or a whole dense operand.
    """

    def forward(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        inputs, amax = quantize_rows(x, ends, _E4M3), _weight_amax(weight, x.dtype)
        matrix = once(weight, "straight", lambda: _quantize(weight, None, amax, x.dtype, _E4M3, transposed=False))
        y = _fp8_matmul(inputs, matrix.straight, matrix.units, ends, x.dtype, forward=True)
        return y, [inputs.transposed, inputs.units, amax]

    def saved(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> Sequence[Tensor]:
        """Return the tensors that `forward` saves, without its matmul."""
        inputs = quantize_rows(x, ends, _E4M3)
        return [inputs.transposed, inputs.units, _weight_amax(weight, x.dtype)]

    def backward(
        self, dy: Tensor, weight: Tensor, ends: Tensor | None, saved: Sequence[Tensor], accumulated: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (inputs, units, amax), gradients = saved, quantize_rows(dy, ends, _E5M2)
        matrix = once(weight, "transposed", lambda: _quantize(weight, None, amax, dy.dtype, _E4M3, straight=False))
        dx = _fp8_matmul(gradients, matrix.transposed, matrix.units, ends, dy.dtype, forward=False)
        if ends is None:
            dweight = torch._scaled_mm(gradients.transposed, inputs.T, gradients.units, units, out_dtype=dy.dtype)
            return dx, accumulate_gradient(dweight, weight, accumulated)
        dweight = weight.new_empty(weight.shape) if accumulated is None else accumulated
        count, height, width = weight.shape
        unbroken, warps = (_FP8_SIDE, 8) if len(dy) > _LONG_SUM * count else (None, 4)
        _fp8_weight_gradient[triton.cdiv(width, _FP8_SIDE), triton.cdiv(height, _FP8_SIDE), count](
            gradients.transposed, inputs, gradients.units, units, ends, dweight, inputs.shape[1],
            height, width, _triton_dtype(dy.dtype), _FP8_SIDE, unbroken, accumulated is not None,
            num_warps=warps, num_stages=3,
        )  # fmt: skip
        return dx, dweight


def quantize_rows(x: Tensor, ends: Tensor | None, element: torch.dtype) -> Fp8Operand:
    x = x.contiguous()
    return _quantize(x, ends, _find_amax(x, ends, x.dtype), x.dtype, element)


def _fp8_matmul(
    x: Fp8Operand, matrix: Tensor, units: Tensor, ends: Tensor | None, dtype: torch.dtype, *, forward: bool
) -> Tensor:
    """Return x @ matrix'."""
    if ends is None:
        return torch._scaled_mm(x.straight, matrix.T, x.units, units, out_dtype=dtype, use_fast_accum=forward)
    return grouped(x.straight, matrix.mT, ends, dtype, x.row_units, units)


def _weight_amax(weight: Tensor, rounded: torch.dtype) -> Tensor:
    return once(weight, "amax", lambda: _find_amax(weight, None, rounded), is_copy=False)


def _find_amax(x: Tensor, ends: Tensor | None, rounded: torch.dtype) -> Tensor:
    grid = _fp8_grid(x, ends)
    amax = x.new_zeros(grid[2], dtype=torch.float32)
    _amax[grid](x.contiguous(), ends, amax, *x.shape[-2:], _triton_dtype(rounded), _FP8_SIDE, num_warps=8)
    return amax


def _quantize(
    x: Tensor, ends: Tensor | None, amax: Tensor, rounded: torch.dtype, element: torch.dtype,
    *, straight: bool = True, transposed: bool = True,
) -> Fp8Operand:  # fmt: skip
    *stack, height, width = x.shape
    stride = 16 * triton.cdiv(height, 16) if ends is None else _FP8_SIDE * (height // _FP8_SIDE + len(ends))
    out = Fp8Operand(
        x.new_empty(x.shape if straight else (0,), dtype=element),
        x.new_empty((*stack, width, stride) if transposed else (0,), dtype=element),
        torch.empty_like(amax),
        None if ends is None else amax.new_empty(height),
    )
    _cast[_fp8_grid(x, ends)](
        x.contiguous(), ends, amax, out.straight if straight else None, out.transposed if transposed else None,
        out.units, out.row_units, height, stride,
        width, _triton_dtype(rounded), _FP8_SIDE, torch.finfo(element).max, _triton_dtype(element), num_warps=8,
    )  # fmt: skip
    return out


def _fp8_grid(x: Tensor, ends: Tensor | None) -> tuple[int, int, int]:
    """Launch a program for each tile of a group of average height. In a taller group, each takes several tiles."""
    groups, width = x.shape[:-2].numel() if ends is None else len(ends), x.shape[-1]
    return triton.cdiv(width, _FP8_SIDE), triton.cdiv(x.numel() // width, groups * _FP8_SIDE), groups


def _triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, _E4M3: tl.float8e4nv, _E5M2: tl.float8e5}[dtype]


@triton.jit(do_not_specialize=["height"])
def _amax(
    xs: tensor, ends: tensor, amaxes: tensor, height: tensor,
    WIDTH: tl.constexpr, ROUNDED: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Find each group's largest magnitude."""
    group, columns = tl.program_id(2), (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[None, :]
    start, end = _span(ends, group, height)
    for first in range(start + tl.program_id(1) * SIDE, end, tl.num_programs(1) * SIDE):
        rows = (first + tl.arange(0, SIDE))[:, None]
        x = tl.load(xs + rows.to(tl.int64) * WIDTH + columns, mask=(rows < end) & (columns < WIDTH), other=0.0)
        amax = tl.max(tl.abs(x.to(tl.float32)))
        tl.atomic_max(amaxes + group, amax.to(ROUNDED).to(tl.float32), sem="relaxed")


@triton.jit(do_not_specialize=["height"])
def _cast(
    xs: tensor, ends: tensor, amaxes: tensor, straight: tensor, transposed: tensor, units: tensor, row_units: tensor,
    height: tensor, stride: tensor,
    WIDTH: tl.constexpr, ROUNDED: tl.constexpr, SIDE: tl.constexpr, LARGEST: tl.constexpr, ELEMENT: tl.constexpr,
) -> None:  # fmt: skip
    """Scale each group by its amax and write it in FP8: in its own layout, transposed, or both."""
    group, columns = tl.program_id(2), tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    start, end = _span(ends, group, height)
    amax = tl.load(amaxes + group)
    scale = tl.minimum(tl.div_rn(LARGEST, tl.where(amax == 0, LARGEST, amax)), _FLOAT32_MAX)
    unit = tl.div_rn(1.0, scale)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(units + group, unit)
    for tile in range(tl.program_id(1), tl.cdiv(end - start, SIDE), tl.num_programs(1)):
        local = tile * SIDE + tl.arange(0, SIDE)
        rows = start + local
        places = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
        inside = (rows < end)[:, None] & (columns < WIDTH)[None, :]
        x = (tl.load(xs + places, mask=inside, other=0.0).to(ROUNDED).to(tl.float32) * scale).to(ELEMENT)
        if straight is not None:
            tl.store(straight + places, x, mask=inside)
        if row_units is not None:
            tl.store(row_units + rows, unit, mask=(rows < end) & (tl.program_id(0) == 0))
        if transposed is not None:
            lines, along = columns.to(tl.int64), local
            if ends is None:
                lines += group * WIDTH
            else:
                along += _first_column(start, group, SIDE)
            fits = (columns < WIDTH)[:, None] & (along < stride)[None, :]
            tl.store(transposed + lines[:, None] * stride + along[None, :], x.T, mask=fits)


@triton.jit
def _fp8_weight_gradient(
    dys: tensor, xs: tensor, dy_units: tensor, x_units: tensor, ends: tensor, outs: tensor, stride: tensor,
    N: tl.constexpr, K: tl.constexpr, ROUNDED: tl.constexpr, SIDE: tl.constexpr, UNBROKEN: tl.constexpr,
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of dW from transposed operands, adding in float32 after at most UNBROKEN terms."""
    expert, steps = tl.program_id(2), tl.arange(0, SIDE)
    rows, columns = tl.program_id(1) * SIDE + steps, tl.program_id(0) * SIDE + steps
    start, end = _span(ends, expert, 0)
    along = _first_column(start, expert, SIDE) + steps
    lefts = dys + tl.minimum(rows, N - 1)[:, None].to(tl.int64) * stride + along[None, :]
    rights = xs + tl.minimum(columns, K - 1)[None, :].to(tl.int64) * stride + along[:, None]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for tile in range(tl.cdiv(end - start, SIDE)):
        left, right = tl.load(lefts + tile * SIDE), tl.load(rights + tile * SIDE)
        total = tl.dot(left, right, total, max_num_imprecise_acc=UNBROKEN)
    total = (total * tl.load(dy_units + expert) * tl.load(x_units + expert)).to(ROUNDED)
    places = (expert.to(tl.int64) * N + rows[:, None]) * K + columns[None, :]
    _store_or_add(outs + places, total, (rows < N)[:, None] & (columns < K)[None, :], ADD)


@triton.jit
def _span(ends: tensor, group: tensor, height: tensor) -> tensor:
    """Return the first row of a group, and the end of its rows."""
    if ends is None:
        start = group * height
        end = start + height
    else:
        start, end = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)
    return start, end


@triton.jit
def _first_column(start: tensor, expert: tensor, SIDE: tl.constexpr) -> tensor:
    """Return where an expert's tokens start, once transposed. Each expert has a spare tile for its padding."""
    return (start // SIDE + expert) * SIDE
