"""Lossless compression of BF16 weights, to about 11.4 bits each.

Trained weights use few of BF16's exponents. In a block of 4,096, about 99% of the magnitudes lie within a factor of 256
of one another, which is a range of 1,024 consecutive bit patterns. So a weight is stored as its sign and a 10-bit
offset from its block's base. The few outside that range are outliers, and are listed in full with their positions.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast

BLOCK = 4096
_LARGEST_OFFSET = 1023
_GROUPS = 8  # in a block. The median of their largest magnitudes is the top of its range, so outliers do not move it.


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
    size, blocks = bits.shape[-1], _to_blocks(bits)
    magnitudes = blocks & 0x7FFF
    tops = magnitudes.unflatten(-1, (_GROUPS, -1)).amax(-1).sort().values[..., _GROUPS // 2]
    bases = (tops - _LARGEST_OFFSET).clamp(min=0)
    offsets = magnitudes.sub_(bases[..., None])

    outside = (offsets < 0) | (offsets > _LARGEST_OFFSET)
    outside.flatten(-2)[..., size:] = False
    places = outside.flatten().nonzero()[:, 0]
    outliers = (places % BLOCK).int() << 16 | blocks.flatten()[places].int() & 0xFFFF

    offsets = offsets.flatten(-2)[..., :size]
    low = offsets.to(torch.uint8).reshape(matrix.shape)
    high, signs = _pack(offsets >> 8 & 3, 2), _pack((bits < 0).to(torch.uint8), 1)
    return Compressed(low, high, signs, bases, outside.sum(-1, dtype=torch.int16), outliers)


def decompress(matrix: Compressed) -> Tensor:
    """Return the BF16 matrix, with the bits that it had."""
    if is_fast(matrix.low):
        return fast.quantization.decompress(matrix)
    low = matrix.low.flatten(-2)
    size = low.shape[-1]
    blocks = _to_blocks(_unpack(matrix.high, 2)[..., :size] << 8 | low) + matrix.bases[..., None]
    blocks |= _to_blocks(_unpack(matrix.signs, 1)[..., :size].short() << 15)
    starts = (torch.arange(matrix.counts.numel(), device=low.device) * BLOCK).repeat_interleave(
        matrix.counts.flatten().int(), output_size=len(matrix.outliers)
    )
    blocks.view(-1)[starts + (matrix.outliers >> 16)] = matrix.outliers.short()
    return blocks.flatten(-2)[..., :size].contiguous().view(torch.bfloat16).view(matrix.low.shape)


def _to_blocks(x: Tensor) -> Tensor:
    """Split the last axis into blocks. The last block is filled up with its own values, which keeps its range."""
    if rest := x.shape[-1] % BLOCK:
        x = torch.cat([x[..., :-rest], x[..., -rest:].tile(-(-BLOCK // rest))[..., :BLOCK]], -1)
    return x.unflatten(-1, (-1, BLOCK))


def _pack(fields: Tensor, width: int) -> Tensor:
    """Pack each eight fields of `width` bits into one number, with the first in its lowest bits."""
    eights = F.pad(fields, (0, -fields.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights << _shifts(fields, width)).sum(-1, dtype=fields.dtype)


def _unpack(packed: Tensor, width: int) -> Tensor:
    return (packed[..., None] >> _shifts(packed, width) & (1 << width) - 1).flatten(-2)


def _shifts(like: Tensor, width: int) -> Tensor:
    return torch.arange(0, 8 * width, width, dtype=like.dtype, device=like.device)
