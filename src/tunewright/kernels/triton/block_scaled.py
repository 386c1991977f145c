"""A trained matrix's matmuls in MXFP8 and NVFP4, on Blackwell's tensor cores.

The matmuls are PyTorch's. One kernel of ours rounds an operand as the `fake_quantize_` functions do, and writes its
scales as tensor cores read them: in tiles of 128 rows by 4 blocks. Each expert's tokens begin a new tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.language import tensor

from tunewright.config.spec import Matmul
from tunewright.kernels.matmul import accumulate_gradient
from tunewright.kernels.quantization import MX_BLOCK, NVFP4_BLOCK, hadamard_matrix


class Operand(NamedTuple):
    """A matrix or a stack, whose last axis is the one that is summed. That axis is padded to whole tiles with zeros."""

    values: Tensor
    block_scales: Tensor
    scale: Tensor | None  # NVFP4's float32 scale, for each expert


@dataclass(frozen=True)
class NativeBlocks:
    """The three matmuls. Each operand is quantized for its own matmul, from the unquantized tensor."""

    matmul: Matmul
    stochastic: bool = True  # whether NVFP4's gradients are rounded so

    def forward(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        if not len(x):  # under expert parallelism, a process may get no tokens
            return x.new_empty(0, weight.shape[-2]), [x]
        matrix = quantize(weight, None, self.matmul, x.dtype, square=True)
        return _multiply(quantize(x, ends, self.matmul, x.dtype), matrix, ends, x.dtype), [x]

    def backward(
        self, dy: Tensor, weight: Tensor, ends: Tensor | None, saved: Sequence[Tensor], accumulated: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (x,), matmul, dtype = saved, self.matmul, dy.dtype
        if not len(x):
            return torch.empty_like(x), weight.new_zeros(weight.shape) if accumulated is None else accumulated
        matrix = quantize(weight, None, matmul, dtype, transposed=True, square=True)
        dx = _multiply(quantize(dy, ends, matmul, dtype, stochastic=self.stochastic), matrix, ends, dtype)
        del matrix
        gradients = quantize(dy, ends, matmul, dtype, transposed=True, rotated=True, stochastic=self.stochastic)
        inputs = quantize(x, ends, matmul, dtype, transposed=True, rotated=True)
        dweight = _multiply(gradients, inputs, None if ends is None else padded_ends(ends, matmul), dtype)
        return dx, accumulate_gradient(dweight, weight, accumulated)


def quantize(
    x: Tensor, ends: Tensor | None, matmul: Matmul, dtype: torch.dtype, *,
    transposed: bool = False, square: bool = False, rotated: bool = False, stochastic: bool = False,
) -> Operand:  # fmt: skip
    """Quantize x or its transpose, after rounding it to `dtype`. The last three options are for NVFP4 alone.

    x is a matrix, a stack or, with `ends`, routed tokens. In the transpose of those, `padded_ends` has the new ends.
    """
    *stack, length, width = x.shape
    is_fp4, span, count = matmul == "nvfp4", _span(matmul), stack[0] if stack else 1 if ends is None else len(ends)
    high, wide = (span, 128) if transposed else (128, span)
    grid = triton.cdiv(length, high) if ends is None else length // high + count, triton.cdiv(width, wide), *stack
    rows, (down, across) = (width, grid[1::-1]) if transposed else (length, grid[:2])
    values = x.new_empty(*stack, rows, across * span // (1 + is_fp4), dtype=torch.uint8)
    scales = x.new_empty(*stack, 128 * down, 4 * across, dtype=torch.uint8)
    amax, scale = (x.new_zeros(count, dtype=torch.float32) if is_fp4 else None for _ in range(2))
    rotation = hadamard_matrix(x.device) if is_fp4 and rotated else None
    seed = torch.randint(2**62, (1,), device=x.device) if is_fp4 and stochastic else None
    for finds_amax in (True, False) if is_fp4 else (False,):
        _quantize_blocks[grid](
            x.contiguous(), ends, rotation, seed, amax, scale, values, scales, length, width, count,
            triton.next_power_of_2(count), tl.bfloat16 if dtype == torch.bfloat16 else tl.float32, span,
            transposed, square, finds_amax, num_warps=8,
        )  # fmt: skip
    scales = (scales.flatten(1) if stack else scales).view(torch.float8_e4m3fn if is_fp4 else torch.float8_e8m0fnu)
    return Operand(values.view(torch.float4_e2m1fn_x2 if is_fp4 else torch.float8_e4m3fn), scales, scale)


def padded_ends(ends: Tensor, matmul: Matmul) -> Tensor:
    """An expert without tokens gets a tile of zeros, since the grouped matmul would leave its result unwritten."""
    span = _span(matmul)
    tiles = (ends.diff(prepend=ends.new_zeros(1)) + span - 1) // span
    return tiles.clamp(min=1).cumsum(0, dtype=torch.int32) * span


def _span(matmul: Matmul) -> int:
    """Return how many values along the summed axis a tile has."""
    return 4 * (NVFP4_BLOCK if matmul == "nvfp4" else MX_BLOCK)


def _multiply(left: Operand, right: Operand, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return left @ right'. `ends` divides the rows of `left` if `right` is a stack, and otherwise the summed axis."""
    is_fp4, swizzle = left.scale is not None, [F.SwizzleType.SWIZZLE_32_4_4]
    recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise] if is_fp4 else [F.ScalingType.BlockWise1x32]
    scales: list[Any] = [[one.block_scales, one.scale][: len(recipe)] for one in (left, right)]
    operands = left.values, right.values.mT, scales[0], recipe, scales[1], recipe
    if ends is not None:
        grouped = F.scaled_grouped_mm  # type: ignore[attr-defined]  # torch's stubs leave it out
        return grouped(*operands, swizzle, swizzle, offs=ends.int(), output_dtype=dtype)
    swizzle += [F.SwizzleType.NO_SWIZZLE] * is_fp4
    return F.scaled_mm(*operands, swizzle, swizzle, output_dtype=dtype)


@triton.jit(do_not_specialize=["length"])
def _quantize_blocks(
    xs: tensor, ends: tensor, rotation: tensor, seeds: tensor, amaxes: tensor, wholes: tensor, values: tensor,
    scales: tensor, length: tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, EXPERTS: tl.constexpr,
    DTYPE: tl.constexpr, SPAN: tl.constexpr, TRANSPOSED: tl.constexpr, SQUARE: tl.constexpr, FINDS_AMAX: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize one tile of the operand, [128, SPAN]. NVFP4 takes an earlier pass, which finds each expert's amax."""
    HIGH: tl.constexpr = SPAN if TRANSPOSED else 128
    BYTES: tl.constexpr = SPAN if amaxes is None else SPAN // 2  # in a row of the tile
    tile, other, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    expert, start, end, before, own = tl.program_id(2), tile * HIGH, length, 0, tl.num_programs(0)
    if ends is not None:
        expert, start, end, before, own = _find_expert(ends, tile, COUNT, EXPERTS, HIGH, TRANSPOSED)
    if expert >= COUNT:
        return
    down, across = tl.arange(0, 128)[:, None], tl.arange(0, SPAN)[None, :]
    if TRANSPOSED:
        rows, columns = start + across, other * 128 + down
        lines = values + (matrix * WIDTH + columns) * (tl.num_programs(0) * BYTES)
        number, place, inside = before * tl.num_programs(1) + other * own + tile - before, tile, columns < WIDTH
    else:
        rows, columns = start + down, other * SPAN + across
        lines = values + (matrix * length + rows) * (tl.num_programs(1) * BYTES)
        number, place, inside = tile * tl.num_programs(1) + other, other, rows < end
    x = tl.load(xs + (matrix * length + rows) * WIDTH + columns, mask=(rows < end) & (columns < WIDTH), other=0.0)
    x = x.to(DTYPE).to(tl.float32)
    if rotation is not None:  # TF32 holds a BF16 value exactly
        signs = tl.load(rotation + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
        x = tl.dot(x.reshape(8 * SPAN, 16), signs)
    x = x.reshape(128, 4, SPAN // 4)
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)  # as integers, so that a NaN is the largest
    if FINDS_AMAX:
        tl.atomic_max(amaxes.to(tl.pointer_type(tl.int32)) + expert, tl.max(bits), sem="relaxed")
    else:
        number += matrix * tl.num_programs(0) * tl.num_programs(1)
        if amaxes is None:
            codes, block_scales = _to_mxfp8(x, bits)
        else:
            if SQUARE:
                bits = tl.max(bits.reshape(8, 16, 4), 1)[:, None, :].broadcast_to(8, 16, 4).reshape(128, 4)
            whole = tl.div_rn(tl.load(amaxes + expert), 6.0 * 448.0)
            whole = tl.where(whole == 0, 1.0, whole)
            tl.store(wholes + expert, whole)
            codes, block_scales = _to_nvfp4(x, bits, whole, seeds, number)
        tl.store(lines + place * BYTES + tl.arange(0, BYTES)[None, :], codes, mask=inside)
        tl.store(scales + number * 512 + down % 32 * 16 + down // 32 * 4 + tl.arange(0, 4)[None, :], block_scales)


@triton.jit
def _find_expert(
    ends: tensor, tile: tensor, COUNT: tl.constexpr, EXPERTS: tl.constexpr, HIGH: tl.constexpr, PADS: tl.constexpr
) -> tensor:
    """Return a tile's expert, its first row, that expert's end, and the tiles before that expert's and among them."""
    each = tl.arange(0, EXPERTS)
    starts = tl.load(ends + each - 1, mask=(each > 0) & (each < COUNT), other=0).to(tl.int32)
    stops = tl.load(ends + each, mask=each < COUNT, other=0).to(tl.int32)
    tiles = tl.maximum(tl.cdiv(stops - starts, HIGH), 1 if PADS else 0)
    expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32))
    is_own, before = each == expert, tl.sum(tl.where(each < expert, tiles, 0))
    start = tl.sum(tl.where(is_own, starts, 0)) + (tile - before) * HIGH
    return expert, start, tl.sum(tl.where(is_own, stops, 0)), before, tl.sum(tl.where(is_own, tiles, 0))


@triton.jit
def _to_mxfp8(x: tensor, amax_bits: tensor) -> tensor:
    """448 is 1.75 * 2^8, so the scale's exponent is the amax's less 8, or less 7 if its fraction is above 1.75."""
    exponent = tl.maximum(((amax_bits + 0x1FFFFF) >> 23) - 8, 0)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    codes = (x * inverse[:, :, None]).to(tl.float8e4nv).to(tl.uint8, bitcast=True).reshape(128, 128)
    return codes, tl.where(amax_bits < 0x7F800000, exponent, 255).to(tl.uint8)


@triton.jit
def _to_nvfp4(x: tensor, amax_bits: tensor, whole: tensor, seeds: tensor, number: tensor) -> tensor:
    """E2M1's values are 0.5 apart below 2, then 1 apart below 4, then 2 apart, and its codes count those steps."""
    scales = tl.div_rn(tl.div_rn(amax_bits.to(tl.float32, bitcast=True), 6.0), whole)
    scales = tl.minimum(scales, 448.0).to(tl.float8e4nv)
    inverse = tl.minimum(tl.div_rn(tl.div_rn(1.0, whole), scales.to(tl.float32)), 3.4028234e38)
    size = tl.minimum(tl.abs(x * inverse[:, :, None]), 6.0).reshape(128, 64)
    steps = tl.where(size < 2, 2 * size, tl.where(size < 4, size, 0.5 * size))
    if seeds is None:
        codes = (steps + 8388608.0).to(tl.int32, bitcast=True) & 7  # adding 2^23 rounds, with ties to even
    else:
        noise = tl.rand(tl.load(seeds) + number, tl.arange(0, 128)[:, None] * 64 + tl.arange(0, 64)[None, :])
        codes = steps.to(tl.int32) + (steps - tl.floor(steps) > noise)
    codes += tl.where(size < 2, 0, tl.where(size < 4, 2, 4)) + (x.to(tl.int32, bitcast=True) >> 28 & 8).reshape(128, 64)
    even, odd = tl.split(codes.reshape(128, 32, 2))
    return (even | odd << 4).to(tl.uint8), scales.to(tl.uint8, bitcast=True)
