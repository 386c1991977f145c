"""Number formats: compressed BF16, FP8, NVFP4 and MXFP4 weights, and the rounding of operands for training.

The `quantize_` and `dequantize_` functions use ModelOpt's layout, or gpt-oss's for MXFP4. A matrix is [..., out, in].
In FP8 and NVFP4 each has one float32 scale, [...], or a grid of them, [..., down, across], that divides it into equal
tiles. NVFP4's grid is one tile across.

The `fake_quantize_` functions round a matrix to a training format and return it in float32; `docs/models.md` has the
rules. The last axis is the one that the matmul sums, and a partial block is padded with zeros. An infinity or a NaN
comes out as NaN, so that a run which diverges is stopped.

`compress` holds BF16 weights without loss, in about 11.4 bits each. Trained weights use few of BF16's exponents. In a
block of 4,096, about 99% of the magnitudes lie within a factor of 256 of one another, which is a range of 1,024
consecutive bit patterns. So a weight is stored as its sign and a 10-bit offset from its block's base. The few outside
that range are outliers, and are listed in full with their positions.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast

NVFP4_BLOCK = 16
MX_BLOCK = 32
E4M3_MAX = 448.0
FLOAT32_MAX = torch.finfo(torch.float32).max
MIN_SCALE = 1e-30  # for a row of zeros
NVFP4_UNIT = 8.0  # a code times its block's scale, divided by this, fits in E4M3
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_MAX = 6.0
_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)  # of the Hadamard rotation's rows
_EXPONENT_BITS = 0x7F800000

COMPRESSED_BLOCK = 4096
_LARGEST_OFFSET = 1023
_GROUPS = 8  # in a block. The median of their largest magnitudes is the top of its range, so outliers do not move it.


class Fp8Tensor(NamedTuple):
    """An operand of an FP8 matmul: E4M3 values, with a float32 scale for each token or for each matrix."""

    values: Tensor
    scales: Tensor
    dtype: torch.dtype = torch.float32  # of the input before quantization, and of the matmul's result

    @classmethod
    def empty_like(cls, x: Tensor) -> "Fp8Tensor":
        values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        return cls(values, x.new_empty(len(x), dtype=torch.float32), x.dtype)


def quantize_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the E4M3 values and the matrix's scale."""
    scale = matrix_scale(matrix)
    return to_e4m3(matrix.float() / scale[..., None, None]), scale


def dequantize_fp8(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if is_fast(values):
        return fast.quantization.dequantize_fp8(values, scale, dtype)
    return _times_scale(_from_e4m3(values), scale).to(dtype)


def quantize_nvfp4(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the 4-bit codes, an E4M3 scale for each block of 16, and the matrix's scale.

    A byte holds two codes, with the even column in its low half.
    """
    scale = matrix_scale(matrix, E4M3_MAX * _E2M1[-1])
    blocks = matrix.unflatten(-1, (-1, NVFP4_BLOCK))
    block_scales = to_e4m3(blocks.abs().amax(-1).float() / (_E2M1[-1] * scale[..., None, None]))
    step = block_scales.float() * scale[..., None, None]
    return _to_codes(blocks, torch.where(step > 0, step, torch.inf)), block_scales, scale


def dequantize_nvfp4(codes: Tensor, block_scales: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if is_fast(codes):
        return fast.quantization.dequantize_fp4(codes, block_scales, scale, dtype)
    return _from_codes(codes, _times_scale(_from_e4m3(block_scales), scale)).to(dtype)


def quantize_mxfp4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 4-bit codes, packed as in NVFP4, and an E8M0 scale for each block of 32. No value is clipped."""
    blocks = matrix.unflatten(-1, (-1, MX_BLOCK))
    block_scales = to_e8m0(blocks.abs().amax(-1).float(), _E2M1_MAX)
    return _to_codes(blocks, from_e8m0(block_scales)), block_scales


def dequantize_mxfp4(codes: Tensor, block_scales: Tensor, dtype: torch.dtype) -> Tensor:
    if is_fast(codes):
        return fast.quantization.dequantize_fp4(codes, block_scales, None, dtype)
    return _from_codes(codes, from_e8m0(block_scales)).to(dtype)


def dequantize(values: Tensor, block_scales: Tensor | None, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantize any format. FP8 has no `block_scales`, MXFP4 has no `scale`, and NVFP4 has both."""
    if block_scales is None:
        assert scale is not None
        return dequantize_fp8(values, scale, dtype)
    if scale is None:
        return dequantize_mxfp4(values, block_scales, dtype)
    return dequantize_nvfp4(values, block_scales, scale, dtype)


def _times_scale(x: Tensor, scale: Tensor) -> Tensor:
    """Multiply x by its scale or its grid of scales, in place."""
    grid = scale if scale.dim() == x.dim() else scale[..., None, None]
    tiles = x.unflatten(-1, (grid.shape[-1], -1)).unflatten(-3, (grid.shape[-2], -1))
    return tiles.mul_(grid[..., :, None, :, None]).reshape(x.shape)


def _to_codes(blocks: Tensor, steps: Tensor) -> Tensor:
    """Divide each block by its step, round to E2M1, and pack two codes into each byte."""
    size = blocks.abs() / steps[..., None]
    codes = (blocks < 0).to(torch.uint8) * 8
    for code in range(1, len(_E2M1)):
        middle = (_E2M1[code - 1] + _E2M1[code]) / 2
        codes += size > middle if code % 2 else size >= middle  # a tie goes to the even code
    codes = codes.flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _from_codes(codes: Tensor, steps: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
    pairs = torch.cartesian_prod(table, table).flip(1)  # the two values in each of the 256 bytes
    return _look_up(pairs, codes).view(*steps.shape, -1).mul_(steps[..., None]).flatten(-2)


def _from_e4m3(values: Tensor) -> Tensor:
    every = torch.arange(256, device=values.device).to(torch.uint8).view(torch.float8_e4m3fn)
    return _look_up(every.float()[:, None], values.view(torch.uint8)).view(values.shape)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Decode bytes, in one dimension, with a table that has one or two float32 values for each.

    On a CPU that is several times quicker than arithmetic, or than converting from FP8.
    """
    rows = table.view(torch.int64 if table.shape[1] == 2 else torch.int32).flatten()
    return rows.index_select(0, indices.flatten().int()).view(torch.float32)


def as_fp8_operand(values: Tensor, block_scales: Tensor | None, scale: Tensor, transposed: bool) -> Fp8Tensor:
    """Convert a weight to E4M3, transposed in memory if the matmul reads it that way.

    With `block_scales`, `values` are NVFP4 codes. Otherwise they are FP8 values, or an unquantized matrix whose
    `matrix_scale` is `scale`.
    """
    if values.dtype == torch.float8_e4m3fn and not transposed:
        return Fp8Tensor(values, scale)
    if is_fast(values):
        values = fast.quantization.as_e4m3(values, block_scales, scale, transposed)
    else:
        if block_scales is not None:
            values = to_e4m3(
                dequantize_nvfp4(values, block_scales, torch.full_like(scale, 1 / NVFP4_UNIT), torch.float32)
            )
        elif values.dtype != torch.float8_e4m3fn:
            values = to_e4m3(values.float() / scale[..., None, None])
        values = values.mT.contiguous() if transposed else values
    return Fp8Tensor(values, scale if block_scales is None else scale * NVFP4_UNIT)


def requantize_fp8(
    values: Tensor, block_scales: Tensor | None, scale: Tensor | None, new_scale: Tensor, transposed: bool
) -> Fp8Tensor:
    """Like `as_fp8_operand`, for MXFP4 or a grid of scales. The operand has `new_scale`, one for each matrix."""
    if is_fast(values):
        out = fast.quantization.convert(values, block_scales, scale, torch.float8_e4m3fn, new_scale, transposed)
        return Fp8Tensor(out, new_scale)
    out = to_e4m3(dequantize(values, block_scales, scale, torch.float32) * (1 / new_scale)[..., None, None])
    return Fp8Tensor(out.mT.contiguous() if transposed else out, new_scale)


def matrix_scale(matrix: Tensor, largest: float = E4M3_MAX) -> Tensor:
    """Return the scale that maps each matrix's largest magnitude to `largest`."""
    scale = matrix.abs().amax((-2, -1)).float() / largest
    return torch.where(scale == 0, 1.0, scale)


def to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def to_e8m0(amax: Tensor, largest: float) -> Tensor:
    """Return the bytes of the least powers of two that scale each amax down to `largest` or less."""
    # A logarithm in float32 would misjudge an amax just above `largest` times a power of two.
    (fraction, exponent), (top_fraction, top_exponent) = amax.frexp(), math.frexp(largest)
    biased = (exponent - top_exponent + (fraction > top_fraction) + 127).clamp(min=0)
    return torch.where(amax.isfinite(), biased, 255).to(torch.uint8)


def from_e8m0(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def fake_quantize_fp8(x: Tensor, element: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """Round to FP8, with one scale for the whole matrix."""
    largest, amax = torch.finfo(element).max, x.abs().amax().float()
    scale = torch.where(amax == 0, 1.0, torch.full_like(amax, largest) / amax).clamp(max=FLOAT32_MAX)
    return (x.float() * scale).clamp_(-largest, largest).to(element).float().div_(scale)


def fake_quantize_mxfp8(x: Tensor) -> Tensor:
    """Round to E4M3, with a power-of-two scale for each block of 32 columns."""
    blocks = _to_blocks(x, 1, MX_BLOCK)
    scales = from_e8m0(to_e8m0(blocks.abs().amax(-1, keepdim=True), E4M3_MAX))
    return _from_blocks(to_e4m3(blocks / scales).float().mul_(scales), x)


def fake_quantize_nvfp4(x: Tensor, *, square: bool = False, stochastic: bool = False) -> Tensor:
    """Round to NVFP4, in blocks of 1 x 16, or 16 x 16 if `square`.

    Stochastic rounding draws from the device's default generator.
    """
    blocks = _to_blocks(x, NVFP4_BLOCK if square else 1, NVFP4_BLOCK)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    global_scale = _divide(amax.amax(), _E2M1_MAX * E4M3_MAX)
    global_scale = torch.where(global_scale == 0, 1.0, global_scale)
    scales = to_e4m3(_divide(amax, _E2M1_MAX) / global_scale).float()
    # The order of these divisions decides which way a near tie falls. It is torchao's.
    elements = _to_e2m1(blocks * (global_scale.reciprocal() / scales).clamp(max=FLOAT32_MAX), stochastic)
    return _from_blocks(elements.mul_(scales).mul_(global_scale), x)


def hadamard(x: Tensor) -> Tensor:
    """Apply a random Hadamard rotation to each block of 16 columns. The result keeps the last block's padding."""
    return (_to_blocks(x, 1, len(_SIGNS)) @ hadamard_matrix(x.device)).flatten(1)


def _to_e2m1(x: Tensor, stochastic: bool) -> Tensor:
    """Round `x` to E2M1, overwriting it. The values are 0.5 apart below 2, then 1 apart below 4, then 2 apart."""
    x.clamp_(-_E2M1_MAX, _E2M1_MAX)
    gaps = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1).mul_(0.5)
    x.div_(gaps)
    if not stochastic:
        return x.round_().mul_(gaps)
    below = x.floor()
    return below.add_(x.sub_(below).gt_(torch.rand_like(x))).mul_(gaps)


@cache
def hadamard_matrix(device: torch.device) -> Tensor:
    sylvester = [[(-1) ** (row & column).bit_count() for column in range(16)] for row in range(16)]
    return (torch.tensor(_SIGNS)[:, None] * torch.tensor(sylvester) / 4).to(device)


def _to_blocks(x: Tensor, height: int, width: int) -> Tensor:
    """Pad and reshape a matrix to [blocks down, height, blocks across, width], in float32."""
    padded = F.pad(x.contiguous(), (0, -x.shape[1] % width, 0, -len(x) % height)).float()
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def _from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: len(like), : like.shape[1]]


def _divide(x: Tensor, number: float) -> Tensor:
    """Divide exactly. Given a Python number, CUDA would multiply by its reciprocal."""
    return x / x.new_full((), number)


# Compressed BF16


class Compressed(NamedTuple):
    """A matrix, [..., out, in]. Each matrix of a stack starts a new block, and stacks are joined by concatenation."""

    low: Tensor  # [..., out, in], uint8: the low eight bits of each offset
    high: Tensor  # [..., weights / 8], int16: the two high bits of eight offsets
    signs: Tensor  # [..., weights / 8], uint8: eight signs
    bases: Tensor  # [..., blocks], int16
    counts: Tensor  # [..., blocks], int16: of each block's outliers
    outliers: Tensor  # int32: the position in the block, above the weight's own 16 bits


def compress(matrix: Tensor) -> Compressed:
    assert matrix.dtype == torch.bfloat16
    bits = matrix.contiguous().view(torch.int16).flatten(-2)
    size, blocks = bits.shape[-1], _to_full_blocks(bits)
    magnitudes = blocks & 0x7FFF
    tops = magnitudes.unflatten(-1, (_GROUPS, -1)).amax(-1).sort().values[..., _GROUPS // 2]
    bases = (tops - _LARGEST_OFFSET).clamp(min=0)
    offsets = magnitudes.sub_(bases[..., None])

    outside = (offsets < 0) | (offsets > _LARGEST_OFFSET)
    outside.flatten(-2)[..., size:] = False
    places = outside.flatten().nonzero()[:, 0]
    outliers = (places % COMPRESSED_BLOCK).int() << 16 | blocks.flatten()[places].int() & 0xFFFF

    offsets = offsets.flatten(-2)[..., :size]
    low = offsets.to(torch.uint8).reshape(matrix.shape)
    high, signs = _pack_bits(offsets >> 8 & 3, 2), _pack_bits((bits < 0).to(torch.uint8), 1)
    return Compressed(low, high, signs, bases, outside.sum(-1, dtype=torch.int16), outliers)


def decompress(matrix: Compressed, wanted: Tensor | None = None) -> Tensor:
    """Return the BF16 matrix, with the bits that it had. Where `wanted` is 0, a stack's matrix may be left unfilled."""
    if is_fast(matrix.low):
        return fast.quantization.decompress(matrix, wanted)
    low = matrix.low.flatten(-2)
    size = low.shape[-1]
    blocks = _to_full_blocks(_unpack_bits(matrix.high, 2)[..., :size] << 8 | low) + matrix.bases[..., None]
    blocks |= _to_full_blocks(_unpack_bits(matrix.signs, 1)[..., :size].short() << 15)
    starts = (torch.arange(matrix.counts.numel(), device=low.device) * COMPRESSED_BLOCK).repeat_interleave(
        matrix.counts.flatten().int(), output_size=len(matrix.outliers)
    )
    blocks.view(-1)[starts + (matrix.outliers >> 16)] = matrix.outliers.short()
    return blocks.flatten(-2)[..., :size].contiguous().view(torch.bfloat16).view(matrix.low.shape)


def _to_full_blocks(x: Tensor) -> Tensor:
    """Split the last axis into blocks. The last block is filled up with its own values, which keeps its range."""
    if rest := x.shape[-1] % COMPRESSED_BLOCK:
        x = torch.cat([x[..., :-rest], x[..., -rest:].tile(-(-COMPRESSED_BLOCK // rest))[..., :COMPRESSED_BLOCK]], -1)
    return x.unflatten(-1, (-1, COMPRESSED_BLOCK))


def _pack_bits(fields: Tensor, width: int) -> Tensor:
    """Pack each eight fields of `width` bits into one number, with the first in its lowest bits."""
    eights = F.pad(fields, (0, -fields.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights << _shifts(fields, width)).sum(-1, dtype=fields.dtype)


def _unpack_bits(packed: Tensor, width: int) -> Tensor:
    return (packed[..., None] >> _shifts(packed, width) & (1 << width) - 1).flatten(-2)


def _shifts(like: Tensor, width: int) -> Tensor:
    return torch.arange(0, 8 * width, width, dtype=like.dtype, device=like.device)
