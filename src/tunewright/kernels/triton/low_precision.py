"""Unpacking FP8 and NVFP4. Both are decoded as the bits of a float16, so no card needs instructions for them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_VALUES = 4096  # for each program


@triton.jit
def _as_half(bits: tensor) -> tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e4m3(byte: tensor) -> tensor:
    bits = byte.to(tl.int32)
    value = _as_half((bits & 0x7F) << 7 | (bits & 0x80) << 8) * 256.0
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), value)


@triton.jit
def _fp8(values: tensor, scales: tensor, outs: tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    matrix, places = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = _e4m3(tl.load(values + matrix * SIZE + places, mask=places < SIZE, other=0))
    tl.store(outs + matrix * SIZE + places, value * tl.load(scales + matrix), mask=places < SIZE)


@triton.jit
def _nvfp4(
    words: tensor, block_scales: tensor, scales: tensor, outs: tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A 32-bit word holds eight codes: half a block."""
    matrix, local = tl.program_id(1).to(tl.int64), (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    places, inside, nibbles = matrix * WORDS + local, local < WORDS, tl.arange(0, 8)[None, :]
    codes = tl.load(words + places, mask=inside, other=0) >> (4 * nibbles)
    step = _e4m3(tl.load(block_scales + places // 2, mask=inside, other=0)) * tl.load(scales + matrix)
    tl.store(
        outs + places * 8 + nibbles, _as_half((codes & 7) << 9 | (codes & 8) << 12) * (step * 16384.0), mask=inside
    )


def unpack_fp8(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(values, dtype=dtype)
    size = values.numel() // scale.numel()
    _fp8[triton.cdiv(size, _VALUES), scale.numel()](values.view(torch.uint8), scale, out, size, _VALUES)
    return out


def unpack_nvfp4(codes: Tensor, block_scales: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(*codes.shape[:-1], 2 * codes.shape[-1], dtype=dtype)
    words, block = codes.numel() // 4 // scale.numel(), _VALUES // 8
    _nvfp4[triton.cdiv(words, block), scale.numel()](
        codes.view(torch.int32), block_scales.view(torch.uint8), scale, out, words, block
    )
    return out
