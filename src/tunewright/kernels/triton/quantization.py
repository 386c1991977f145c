"""Kernels that decompress BF16 weights, dequantize FP8 and FP4 ones, and make the operands of FP8 matmuls.

FP8 and FP4 are decoded through the bits of a float16, so only FP8 matmuls need a GPU with FP8 instructions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.quantization import COMPRESSED_BLOCK, E4M3_MAX, MIN_SCALE, NVFP4_UNIT, Compressed, Fp8Tensor
from tunewright.kernels.triton.tiles import block, with_dense_rows

_VALUES = 4096  # for each program
_SIDE = 128  # of a tile that is transposed
_MAX, _MIN_SCALE, UNIT = tl.constexpr(E4M3_MAX), tl.constexpr(MIN_SCALE), tl.constexpr(NVFP4_UNIT)


def decompress(matrix: Compressed, wanted: Tensor | None) -> Tensor:
    low, high, signs, bases, counts, outliers = matrix
    out, ends = torch.empty_like(low, dtype=torch.int16), counts.flatten().cumsum(0, dtype=torch.int32)
    blocks, size = bases.shape[-1], low.shape[-2] * low.shape[-1]
    _decompress[blocks, bases.numel() // blocks](
        low, high, signs, bases, counts, ends, outliers, wanted, out, size, COMPRESSED_BLOCK
    )
    return out.view(torch.bfloat16)


def dequantize_fp8(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if scale.dim() == values.dim():
        return convert(values, None, scale, dtype)
    out = torch.empty_like(values, dtype=dtype)
    size = values.numel() // scale.numel()
    _dequantize_fp8[triton.cdiv(size, _VALUES), scale.numel()](values.view(torch.uint8), scale, out, size, _VALUES)
    return out


def dequantize_fp4(codes: Tensor, block_scales: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantize NVFP4 or, without `scale`, MXFP4. The rows that share a scale are decoded as one matrix."""
    out = codes.new_empty(*codes.shape[:-1], 2 * codes.shape[-1], dtype=dtype)
    matrices = codes.shape[:-2].numel() if scale is None else scale.numel()
    words, each = codes.numel() // 4 // matrices, _VALUES // 8
    _dequantize_fp4[triton.cdiv(words, each), matrices](
        codes.view(torch.int32), block_scales.view(torch.uint8), scale, out, words, each
    )
    return out


def convert(
    values: Tensor, block_scales: Tensor | None, scale: Tensor | None, dtype: torch.dtype,
    divisor: Tensor | None = None, transposed: bool = False,
) -> Tensor:  # fmt: skip
    """Dequantize MXFP4 or a format with a grid of scales, then divide and transpose each matrix if asked."""
    *stack, height, width = values.shape
    width *= 1 if block_scales is None else 2
    out = values.new_empty(*stack, *((width, height) if transposed else (height, width)), dtype=dtype)
    rows = _SIDE if transposed else _VALUES // _SIDE
    _convert[triton.cdiv(width, _SIDE), triton.cdiv(height, rows), values.shape[:-2].numel()](
        *as_integers(values, block_scales), scale, divisor, out, transposed,
        height, width, *scale_grid(values, scale), rows, _SIDE, num_warps=8 if transposed else 4,
    )  # fmt: skip
    return out


def as_integers(values: Tensor, block_scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """View a quantized matrix as the kernels read it: FP8 and block scales in bytes, and codes in 32-bit words."""
    if block_scales is None:
        return values.view(torch.uint8), None
    return values.view(torch.int32), block_scales.view(torch.uint8)


def scale_grid(values: Tensor, scale: Tensor | None) -> tuple[int, int]:
    """Return how many scales a matrix has, down and across."""
    return (scale.shape[-2], scale.shape[-1]) if scale is not None and scale.dim() == values.dim() else (1, 1)


def as_e4m3(values: Tensor, block_scales: Tensor | None, scale: Tensor, transposed: bool) -> Tensor:
    *stack, height, width = values.shape
    divisor = None if values.itemsize == 1 else scale
    if block_scales is not None:
        values, block_scales, width = values.view(torch.int32), block_scales.view(torch.uint8), 2 * width
    out = values.new_empty(*stack, *((width, height) if transposed else (height, width)), dtype=torch.float8_e4m3fn)
    _as_e4m3[triton.cdiv(width, _SIDE), triton.cdiv(height, _SIDE), scale.numel()](
        values, block_scales, divisor, out, transposed, height, width, _SIDE, num_warps=4 if transposed else 8
    )
    return out


def scale_rows(x: Tensor) -> Fp8Tensor:
    x, out, size = with_dense_rows(x), Fp8Tensor.empty_like(x), block(x.shape[1])
    warps = min(max(size // 1024, 4), 32)
    _scale_rows[(len(x),)](x, out.values, out.scales, x.stride(0), x.shape[1], size, num_warps=warps)
    return out


@triton.jit
def _decompress(
    lows: tensor, highs: tensor, signs: tensor, bases: tensor, counts: tensor, ends: tensor, outliers: tensor,
    wanted: tensor, outs: tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Decode one block as if it had no outliers, and then write those over it while it is still in the cache."""
    if wanted is not None:  # noqa: SIM102, since the first test is made when the kernel compiles
        if tl.load(wanted + tl.program_id(1)) == 0:
            return
    matrix, number = tl.program_id(1).to(tl.int64), tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    end = tl.load(ends + number)
    start = end - tl.load(counts + number)
    eights, fields = (tl.program_id(0) * (BLOCK // 8) + tl.arange(0, BLOCK // 8))[:, None], tl.arange(0, 8)[None, :]
    places, packed = eights * 8 + fields, matrix * ((SIZE + 7) // 8) + eights
    low = tl.load(lows + matrix * SIZE + places, mask=places < SIZE, other=0).to(tl.int32)
    high = tl.load(highs + packed, mask=eights * 8 < SIZE, other=0).to(tl.int32) << 8 >> 2 * fields & 0x300
    sign = tl.load(signs + packed, mask=eights * 8 < SIZE, other=0).to(tl.int32) << 15 >> fields & 0x8000
    tl.store(outs + matrix * SIZE + places, ((sign | high | low) + tl.load(bases + number)).to(tl.int16), places < SIZE)
    tl.debug_barrier()
    for first in range(start, end, 128):
        listed = first + tl.arange(0, 128)
        outlier = tl.load(outliers + listed, mask=listed < end, other=0)
        tl.store(outs + matrix * SIZE + tl.program_id(0) * BLOCK + (outlier >> 16), outlier.to(tl.int16), listed < end)


@triton.jit
def _dequantize_fp8(values: tensor, scales: tensor, outs: tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    matrix, places = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = _e4m3(tl.load(values + matrix * SIZE + places, mask=places < SIZE, other=0))
    tl.store(outs + matrix * SIZE + places, value * tl.load(scales + matrix), mask=places < SIZE)


@triton.jit
def _dequantize_fp4(
    words: tensor, block_scales: tensor, scales: tensor, outs: tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Decode BLOCK 32-bit words. A word holds eight codes, half of an NVFP4 block or a quarter of an MXFP4 one."""
    matrix, local = tl.program_id(1).to(tl.int64), (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    places, inside, nibbles = matrix * WORDS + local, local < WORDS, tl.arange(0, 8)[None, :]
    codes = tl.load(words + places, mask=inside, other=0) >> (4 * nibbles)
    value = _as_half((codes & 7) << 9 | (codes & 8) << 12).to(tl.float32)
    if scales is None:
        value = value * 16384.0 * _e8m0(tl.load(block_scales + places // 4, mask=inside, other=0))
    else:
        step = _e4m3(tl.load(block_scales + places // 2, mask=inside, other=0)) * tl.load(scales + matrix)
        value *= step * 16384.0
    tl.store(outs + places * 8 + nibbles, value, mask=inside)


@triton.jit
def _as_e4m3(
    values: tensor, block_scales: tensor, scales: tensor, outs: tensor,
    TRANSPOSED: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    matrix, column = tl.program_id(2).to(tl.int64), tl.program_id(0) * SIDE
    rows, columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE), column + tl.arange(0, SIDE)
    inside, places = (rows < N)[:, None] & (columns < K)[None, :], rows[:, None] * K + columns[None, :]
    if block_scales is not None:
        values, block_scales = values + matrix * (N * K // 8), block_scales + matrix * (N * K // 16)
        tile = load_nvfp4(values, block_scales, rows, rows < N, column, K, SIDE)
    else:
        tile = tl.load(values + matrix * (N * K) + places, mask=inside)
        if scales is not None:
            tile = tile.to(tl.float32) * (1 / tl.load(scales + matrix))
    tile = tile.to(outs.dtype.element_ty)
    if TRANSPOSED:
        tl.store(outs + matrix * (N * K) + columns[:, None] * N + rows[None, :], tile.T, mask=inside.T)
    else:
        tl.store(outs + matrix * (N * K) + places, tile, mask=inside)


@triton.jit
def _convert(
    values: tensor, block_scales: tensor, scales: tensor, divisors: tensor, outs: tensor, TRANSPOSED: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    matrix, column = tl.program_id(2).to(tl.int64), tl.program_id(0) * BK
    rows, columns = tl.program_id(1) * BN + tl.arange(0, BN), column + tl.arange(0, BK)
    tile = load_dequantized(values, block_scales, scales, matrix, rows, column, N, K, DOWN, ACROSS, BK)
    if divisors is not None:
        tile *= 1 / tl.load(divisors + matrix)
    tile, inside = tile.to(outs.dtype.element_ty), (rows < N)[:, None] & (columns < K)[None, :]
    if TRANSPOSED:
        tl.store(outs + matrix * (N * K) + columns[:, None] * N + rows[None, :], tile.T, mask=inside.T)
    else:
        tl.store(outs + matrix * (N * K) + rows[:, None] * K + columns[None, :], tile, mask=inside)


@triton.jit
def _scale_rows(
    xs: tensor, outs: tensor, scales: tensor, stride: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(xs + row * stride + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    store_row(outs, scales, row, row * WIDTH + columns, x, columns < WIDTH)


@triton.jit
def load_dequantized(
    values: tensor, block_scales: tensor, scales: tensor, matrix: tensor, rows: tensor, column: tensor,
    N: tl.constexpr, K: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, BK: tl.constexpr,
) -> tensor:  # fmt: skip
    """Dequantize BK columns of these rows of one matrix, to float32. Its scales are a grid of DOWN x ACROSS."""
    lines, valid = matrix * N + rows, rows < N
    if scales is None:
        tile = _load_mxfp4(values, block_scales, lines, valid, column, K, BK)
    else:
        WIDTH: tl.constexpr = K // ACROSS
        RUN: tl.constexpr = BK if ACROSS == 1 or WIDTH % BK == 0 else WIDTH & -WIDTH  # columns that one load serves
        down, across = matrix * DOWN + rows // (N // DOWN), ((column + RUN * tl.arange(0, BK // RUN)) // WIDTH)[None, :]
        scale = tl.load(scales + down[:, None] * ACROSS + across, valid[:, None] & (across < ACROSS), other=0.0)
        if block_scales is None:
            tile = load_fp8(values, lines, valid, column, K, BK)
        else:
            tile, scale = load_nvfp4(values, block_scales, lines, valid, column, K, BK).to(tl.float32), scale * UNIT
        tile = (tile.reshape(rows.shape[0], BK // RUN, RUN) * scale[:, :, None]).reshape(rows.shape[0], BK)
    return tile


@triton.jit
def load_fp8(values: tensor, rows: tensor, valid: tensor, column: tensor, K: tl.constexpr, BK: tl.constexpr) -> tensor:
    """Decode BK columns of these rows exactly, to float32. Multiply by the matrix's scale for the weights."""
    columns = (column + tl.arange(0, BK))[None, :]
    return _e4m3(tl.load(values + rows[:, None] * K + columns, valid[:, None] & (columns < K), other=0))


@triton.jit
def load_nvfp4(
    words: tensor, block_scales: tensor, rows: tensor, valid: tensor, column: tensor, K: tl.constexpr, BK: tl.constexpr
) -> tensor:
    """Decode BK columns of these rows exactly, to float16. Multiply by UNIT and the matrix's scale for the weights."""
    blocks = (column // 16 + tl.arange(0, BK // 16))[None, :]
    steps = tl.load(block_scales + rows[:, None] * (K // 16) + blocks, valid[:, None] & (blocks < K // 16), other=0)
    codes = _load_codes(words, rows, valid, column, K, BK)
    steps = (_e4m3(tl.interleave(steps, steps)) * (1 / UNIT)).to(tl.float16)
    return (codes * steps[:, :, None]).reshape(rows.shape[0], BK)


@triton.jit
def _load_mxfp4(
    words: tensor, block_scales: tensor, rows: tensor, valid: tensor, column: tensor, K: tl.constexpr, BK: tl.constexpr
) -> tensor:
    blocks = ((column // 8 + tl.arange(0, BK // 8)) // 4)[None, :]  # of each word
    steps = tl.load(block_scales + rows[:, None] * (K // 32) + blocks, valid[:, None] & (blocks < K // 32), other=0)
    codes = _load_codes(words, rows, valid, column, K, BK).to(tl.float32)
    return (codes * _e8m0(steps)[:, :, None]).reshape(rows.shape[0], BK)


@triton.jit
def _load_codes(
    words: tensor, rows: tensor, valid: tensor, column: tensor, K: tl.constexpr, BK: tl.constexpr
) -> tensor:
    """Decode BK columns of E2M1 codes to float16, as [rows, words, 8]."""
    places = (column // 8 + tl.arange(0, BK // 8))[None, :]
    word = tl.load(words + rows[:, None] * (K // 8) + places, valid[:, None] & (places < K // 8), other=0)
    pairs = word[:, :, None] >> (4 * tl.arange(0, 4))[None, None, :]  # two codes at a time, four places apart
    pairs = (pairs & 0x70007) << 9 | (pairs & 0x80008) << 12
    codes = tl.join(_as_half(pairs), _as_half(pairs >> 16)).permute(0, 1, 3, 2).reshape(rows.shape[0], BK // 8, 8)
    return codes * tl.full((), 16384, tl.float16)


@triton.jit
def store_row(outs: tensor, scales: tensor, row: tensor, places: tensor, x: tensor, inside: tensor) -> None:
    """Store `x` unchanged or, with `scales`, in E4M3. It must then be a whole row, and zero where not `inside`."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 0) / _MAX, _MIN_SCALE)
        tl.store(scales + row, scale)
        x *= 1 / scale
    # Eight values a thread, as BF16 was loaded, so that none has to change thread.
    tl.store(tl.max_contiguous(outs + places, 8), x.to(outs.dtype.element_ty), mask=inside)


@triton.jit
def _e4m3(byte: tensor) -> tensor:
    """Decode E4M3 bytes to float32."""
    bits = byte.to(tl.int32)
    value = _as_half((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float32) * 256.0
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), value)


@triton.jit
def _e8m0(byte: tensor) -> tensor:
    """Decode E8M0 bytes to float32. The least is subnormal and the greatest is NaN, and both need one more bit."""
    bits = byte.to(tl.int32)
    return (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _as_half(bits: tensor) -> tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)
