"""`Matrix`, through which a layer uses its weight in any format, and `ShardSpec`, the part of a tensor on one rank.

Model code is the same for BF16, compressed BF16, FP8, NVFP4 and MXFP4 weights. Frozen weights are decompressed or
dequantized again in the backward pass, so a BF16 copy is never kept.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tunewright.config.spec import Matmul
from tunewright.errors import SpecError
from tunewright.kernels import fp8, quantization
from tunewright.kernels import triton as fast
from tunewright.kernels.matmul import (
    FEW_TOKENS,
    grouped_matmul,
    has_mixed_input_matmul,
    low_precision_matmuls,
    once,
    quantized_matmul,
    weight_gradient,
)
from tunewright.kernels.quantization import Compressed, Fp8Tensor, compress, decompress
from tunewright.plan.shapes import Storage

Region = tuple[slice, ...]  # a rectangular part of a tensor, with a start and a stop on every axis


@dataclass(frozen=True)
class ShardSpec:
    """The part of a tensor that one rank holds: for each axis, ranges of the full tensor's indices, concatenated."""

    full_shape: tuple[int, ...]
    ranges: tuple[tuple[range, ...], ...]

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Self:
        """Return the shard that is the whole of a tensor."""
        return cls(tuple(shape), tuple((range(size),) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.ranges)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def along(self, axis: int, ranges: Sequence[range]) -> Self:
        """Return a copy with these ranges on one axis."""
        changed = list(self.ranges)
        changed[axis] = tuple(ranges)
        return replace(self, ranges=tuple(changed))

    def chunk(self, number: int, count: int) -> tuple[Self, slice]:
        """Divide this shard's rows as `torch.chunk` does. Return one part, which may be empty, and its rows here."""
        size = -(-self.shape[0] // count)
        start, stop = (min(edge * size, self.shape[0]) for edge in (number, number + 1))
        placed = _with_offsets(self.ranges[0])
        ranges = [span[max(0, start - at.start) : max(0, stop - at.start)] for span, at in placed]
        return self.along(0, ranges), slice(start, stop)

    def regions(self) -> Iterator[tuple[Region, Region]]:
        """Yield each contiguous block's region in the full tensor, and its region in the shard."""
        for block in product(*map(_with_offsets, self.ranges)):
            if all(span for span, _ in block):
                yield tuple(slice(span.start, span.stop) for span, _ in block), tuple(place for _, place in block)

    def fill(self, shard: Tensor, read: Callable[[Region], Tensor]) -> Tensor:
        """Fill `shard` in place, calling `read` for each region of the full tensor that it covers."""
        for in_full, in_shard in self.regions():
            shard[in_shard] = read(in_full)
        return shard

    def of(self, tensor: Tensor) -> Tensor:
        """Copy this shard out of the full tensor."""
        return self.fill(tensor.new_empty(self.shape), tensor.__getitem__)


def _with_offsets(ranges: Sequence[range]) -> list[tuple[range, slice]]:
    """Pair each range with the slice that it takes up once the ranges are concatenated."""
    ends = accumulate(map(len, ranges))
    return [(span, slice(end - len(span), end)) for span, end in zip(ranges, ends, strict=True)]


class Matrix(nn.Module, ABC):
    """A linear layer's weight, [out, in], or a stack of experts' weights, [experts, out, in].

    `parts` holds the values, and then the scales of a quantized format.
    """

    fp8_matmuls = False  # whether a frozen matrix is multiplied in FP8
    matmul: Matmul = "bf16"  # the format of a trained matrix's matmuls
    saves_input = False  # for those in low precision: the input itself, and not its quantized copy

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        self.parts = nn.ParameterList(nn.Parameter(part, requires_grad=False) for part in parts)

    @abstractmethod
    def dense(self, dtype: torch.dtype) -> Tensor:
        """Return the weight as an ordinary tensor, dequantized if need be."""

    @abstractmethod
    def operand(self, transposed: bool) -> Fp8Tensor:
        """Return the weight as an operand of an FP8 matmul."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape)

    @property
    def frozen(self) -> bool:
        return not self.parts[0].requires_grad

    def multiply(self, x: Tensor, ends: Tensor | None = None, *, transposed: bool = False) -> Tensor:
        """Return x @ W.T or, if W is held `transposed`, x @ W. `ends` says where each expert's tokens end in x."""
        if self.matmul != "bf16":
            return _LowPrecisionMatmul.apply(x, *self.parts, self, ends)
        return _Matmul.apply(x, self.parts[0], self, ends, transposed)

    def raw_matmul(self, x: Tensor | Fp8Tensor, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        """Return x @ W.T or, with `backward`, x @ W, outside autograd."""
        if isinstance(x, Fp8Tensor) or self.fp8_matmuls:
            return fp8.scaled_matmul(x if isinstance(x, Fp8Tensor) else fp8.scale_rows(x), self.operand(backward), ends)
        if ends is not None and not backward:
            return self._experts_forward(x, ends)
        right = self.dense(x.dtype) if backward else self.dense(x.dtype).mT
        return x @ right if ends is None else grouped_matmul(x, right, ends)

    def _experts_forward(self, routed: Tensor, ends: Tensor) -> Tensor:
        """Multiply by a stack. In generation most experts get no token, so a format need not decode them all."""
        return grouped_matmul(routed, self.dense(routed.dtype).mT, ends)

    def dequantizes_in_matmul(self, dtype: torch.dtype) -> bool:
        """Whether `raw_matmul` needs no dequantized copy of a stack, however many tokens it has."""
        return False

    def raw_matmul_plus(self, x: Tensor, low: Tensor, factor: Tensor, out: Tensor, *, backward: bool = False) -> Tensor:
        """Write `raw_matmul(x) + low @ factor` to `out`."""
        if self.fp8_matmuls:
            return fp8.scaled_matmul_plus(fp8.scale_rows(x), self.operand(backward), low, factor, out)
        return self.add_raw_matmul(x, torch.mm(low, factor, out=out), backward=backward)

    def add_raw_matmul(self, x: Tensor, out: Tensor, *, backward: bool = False) -> Tensor:
        """Add `raw_matmul(x)` to `out`."""
        if self.fp8_matmuls:
            return out.add_(self.raw_matmul(x, backward=backward))
        return out.addmm_(x, self.dense(x.dtype) if backward else self.dense(x.dtype).T)


def multiply_adapted(x: Tensor, matrices: Sequence[Matrix], a: Tensor, bs: Sequence[Tensor]) -> list[Tensor]:
    """Return x @ (W + B @ A).T for each of some frozen matrices with LoRA adapters. `a` has all their A's rows.

    Matrices that share an input, such as attention's three, then share the work of A and add up their gradients
    within their matmuls.
    """
    low, *ys = _LoraMatmul.apply(x, matrices, a, *bs)
    # That call records the backward pass, and returns `low`, which is x @ A.T, and unfilled outputs. Gradient
    # checkpointing stops recomputing at that point, so filling them afterwards lets it skip a layer's last matmul.
    with torch.no_grad():
        for matrix, own, b, y in zip(matrices, low.chunk(len(bs), dim=1), bs, ys, strict=True):
            matrix.raw_matmul_plus(x, own, b.T, y.detach())
    return ys


class StoredMatrix(Matrix):
    """A matrix in one of the weight formats."""

    BLOCK: ClassVar[int] = 1  # the number of columns is a multiple of this

    @classmethod
    @abstractmethod
    def of(cls, dense: Tensor) -> Self:
        """Convert an ordinary tensor to this format."""

    @classmethod
    def joined(cls, stacks: Iterable["StoredMatrix"], experts: int) -> Self:
        """Join stacks of this format into one of so many experts. Each is copied as it arrives, and can be freed."""
        whole, start = list[Tensor](), 0
        for stack in stacks:
            whole = whole or [part.new_empty(experts, *part.shape[1:]) for part in stack.parts]
            for target, part in zip(whole, stack.parts, strict=True):
                target[start : start + len(part)] = part
            start += stack.shape[0]
        return cls(*whole)

    def shard(self, spec: ShardSpec) -> Self:
        """Return a shard of a single matrix. Columns that share a byte or a scale must stay together."""

        def shard_of(x: Tensor) -> Tensor:
            block = self.shape[1] // x.shape[1]
            if any(edge % block for span in spec.ranges[1] for edge in (span.start, span.stop)):
                raise SpecError(f"parallel.tp splits a quantized matrix within a block of {block} columns. Lower it.")
            columns = tuple(range(span.start // block, span.stop // block) for span in spec.ranges[1])
            return ShardSpec(tuple(x.shape), (spec.ranges[0], columns)).of(x)

        *others, last = self.parts
        is_scale = isinstance(self, QuantizedMatrix) and self.scale is not None
        last = _shard_of_grid(last, self.shape, spec) if is_scale else shard_of(last)
        return type(self)(*map(shard_of, others), last)


class DenseMatrix(StoredMatrix):
    """An unquantized weight, in any floating-point dtype."""

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(dense)

    def dense(self, dtype: torch.dtype) -> Tensor:
        weight = self.parts[0]
        return once(weight, dtype, lambda: weight.to(dtype)) if weight.requires_grad else weight.to(dtype)

    def operand(self, transposed: bool) -> Fp8Tensor:
        return quantization.as_fp8_operand(self.parts[0], None, self._scale, transposed)

    @cached_property
    def _scale(self) -> Tensor:
        return quantization.matrix_scale(self.parts[0])


class CompressedMatrix(StoredMatrix):
    """A BF16 weight that is compressed without loss. It gives the same bits as a `DenseMatrix` in every use."""

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*compress(dense))

    @classmethod
    def joined(cls, stacks: Iterable[StoredMatrix], experts: int) -> Self:
        """The number of outliers is known only after the last stack."""
        return cls(*map(torch.cat, zip(*(stack.parts for stack in stacks), strict=True)))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return decompress(Compressed(*self.parts)).to(dtype)

    def operand(self, transposed: bool) -> Fp8Tensor:
        scale = self._scale
        return quantization.as_fp8_operand(self.dense(torch.bfloat16), None, scale, transposed)

    def _experts_forward(self, routed: Tensor, ends: Tensor) -> Tensor:
        stack = decompress(Compressed(*self.parts), wanted=ends.diff(prepend=ends.new_zeros(1)))
        return grouped_matmul(routed, stack.to(routed.dtype).mT, ends)

    @cached_property
    def _scale(self) -> Tensor:
        return quantization.matrix_scale(self.dense(torch.bfloat16))


class QuantizedMatrix(StoredMatrix):
    """Quantized values and their scales.

    `scale` is one float32 for each matrix, or a grid of them, [..., down, across], that divides it into equal tiles.
    So the shapes of `parts` alone say which values share a scale.
    """

    @property
    def block_scales(self) -> Tensor | None:
        """The 8-bit scale of each block of 4-bit codes."""
        return self.parts[1]

    @property
    def scale(self) -> Tensor | None:
        return self.parts[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        *others, width = super().shape
        return (*others, width if self.block_scales is None else 2 * width)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return quantization.dequantize(self.parts[0], self.block_scales, self.scale, dtype)

    def operand(self, transposed: bool) -> Fp8Tensor:
        values, scale = self.parts[0], self.scale
        if scale is not None and scale.dim() < values.dim():
            return quantization.as_fp8_operand(values, self.block_scales, scale, transposed)
        return quantization.requantize_fp8(values, self.block_scales, scale, self._operand_scale, transposed)

    def _experts_forward(self, routed: Tensor, ends: Tensor) -> Tensor:
        return quantized_matmul(routed, self.parts[0], self.block_scales, self.scale, ends)

    @cached_property
    def _operand_scale(self) -> Tensor:
        """The largest stored scale would not do, since a block of zeros may have any."""
        return quantization.matrix_scale(self.dense(torch.bfloat16))


class Fp8Matrix(QuantizedMatrix):
    """E4M3 values, with a scale for each matrix, row or block."""

    block_scales = None

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*quantization.quantize_fp8(dense))

    @classmethod
    def in_blocks(cls, values: Tensor, scales: Tensor, block: tuple[int, int]) -> Self:
        """Take a scale for each block. If the last blocks are partial, all are cut into smaller, equal tiles."""
        for axis, side in zip((-2, -1), block, strict=True):
            size = values.shape[axis]
            tile = math.gcd(min(side, size), size)
            scales = scales.repeat_interleave(min(side, size) // tile, axis).narrow(axis, 0, size // tile)
        return cls(values, scales.contiguous())


class Nvfp4Matrix(QuantizedMatrix):
    """4-bit codes, with a scale for each block of 16 and another for each matrix or group of rows."""

    BLOCK = quantization.NVFP4_BLOCK

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*quantization.quantize_nvfp4(dense))

    def dequantizes_in_matmul(self, dtype: torch.dtype) -> bool:
        return has_mixed_input_matmul(self.parts[0], self.parts[2], dtype)

    def raw_matmul(self, x: Tensor | Fp8Tensor, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        if ends is None or not self.dequantizes_in_matmul(x.dtype):
            return super().raw_matmul(x, ends, backward=backward)
        codes, block_scales, scale = self.parts
        if isinstance(x, Fp8Tensor) or self.fp8_matmuls:
            x = x if isinstance(x, Fp8Tensor) else fp8.scale_rows(x)
            return fast.mixed_input.grouped(x.values, x.scales, codes, block_scales, scale, ends, backward)
        if len(x) <= FEW_TOKENS * len(ends) and not backward:
            return self._experts_forward(x, ends)
        return fast.mixed_input.grouped(x, None, codes, block_scales, scale, ends, backward)


class Mxfp4Matrix(QuantizedMatrix):
    """4-bit codes, with a power of two for each block of 32."""

    BLOCK = quantization.MX_BLOCK
    scale = None

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*quantization.quantize_mxfp4(dense))

    @cached_property
    def _operand_scale(self) -> Tensor:
        """With a power of two, E4M3 holds all but the faintest blocks exactly."""
        amax = self.dense(torch.bfloat16).abs().amax((-2, -1)).float()
        return quantization.from_e8m0(quantization.to_e8m0(amax, quantization.E4M3_MAX))


FORMATS: dict[Storage, type[StoredMatrix]] = {
    "bf16": DenseMatrix,
    "compressed": CompressedMatrix,
    "fp8": Fp8Matrix,
    "nvfp4": Nvfp4Matrix,
    "mxfp4": Mxfp4Matrix,
}


def concatenated(matrices: Sequence[StoredMatrix]) -> StoredMatrix:
    """Join single matrices by rows, keeping every value and their format. Different formats are dequantized.

    The shapes of the result's parts never depend on the scales' values, so the results for several experts stack.
    """
    first, kind = matrices[0], type(matrices[0])
    if len(matrices) == 1:
        return first
    if any(type(matrix) is not kind for matrix in matrices):
        return DenseMatrix(torch.cat([matrix.dense(torch.float32) for matrix in matrices]))
    if kind is CompressedMatrix:
        return kind.of(torch.cat([matrix.dense(torch.bfloat16) for matrix in matrices]))
    parts = [list(same) for same in zip(*(matrix.parts for matrix in matrices), strict=True)]
    if isinstance(first, QuantizedMatrix) and first.scale is not None:
        grids = [(torch.atleast_2d(matrix.parts[-1]), matrix.shape[0]) for matrix in matrices]
        height = math.gcd(*(rows // len(grid) for grid, rows in grids))
        across = math.lcm(*(grid.shape[1] for grid, _ in grids))
        parts[-1] = [_finer(grid, rows // height, across) for grid, rows in grids]
    return kind(*map(torch.cat, parts))


def _finer(grid: Tensor, down: int, across: int) -> Tensor:
    """Repeat the scales of a grid, so that it has this many."""
    return grid[:, None, :, None].expand(-1, down // len(grid), -1, across // grid.shape[1]).reshape(down, across)


def _shard_of_grid(scale: Tensor, shape: Sequence[int], spec: ShardSpec) -> Tensor:
    """Return a shard's scales, after cutting the tiles wherever the shard does."""
    if not scale.dim():
        return scale
    counts, ranges = [], []
    for size, count, spans in zip(shape, scale.shape, spec.ranges, strict=True):
        cuts = spans if count > 1 else (range(size),)  # one scale serves any part of the axis
        side = math.gcd(size // count, *(edge for span in cuts for edge in (span.start, span.stop)))
        counts.append(size // side)
        ranges.append(tuple(range(span.start // side, span.stop // side) for span in cuts))
    return ShardSpec(tuple(counts), tuple(ranges)).of(_finer(scale, *counts))


class _Matmul(torch.autograd.Function):
    """A matmul that dequantizes or casts its weight again in the backward pass. Autograd would keep a 16-bit copy.

    Once the weight has a gradient, later gradients are added to it within the matmul, and autograd is given none.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Matrix, ends: Tensor | None, transposed: bool) -> Tensor:
        ctx.matrix, ctx.ends, ctx.transposed = matrix, ends, transposed
        ctx.save_for_backward(x if weight.requires_grad else None)
        return matrix.raw_matmul(x, ends, backward=transposed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dy, weight = dy.contiguous(), ctx.matrix.parts[0]
        dx = ctx.matrix.raw_matmul(dy, ctx.ends, backward=not ctx.transposed) if ctx.needs_input_grad[0] else None
        if x is None:  # the weight is frozen
            return dx, None, None, None, None
        left, right = (x, dy) if ctx.transposed else (dy, x)
        dweight = weight_gradient(left, right, ctx.ends, weight, weight.grad)
        return dx, dweight if weight.grad is None else None, None, None, None


class _LowPrecisionMatmul(torch.autograd.Function):
    """`_Matmul` in a low-precision format. It too looks the weight up again, as FSDP2 may have moved it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Matrix, ends: Tensor | None) -> Tensor:
        ctx.matrix, ctx.ends = matrix, ends
        ctx.matmuls = low_precision_matmuls(matrix.matmul, weight, x.dtype)
        y, saved = ctx.matmuls.forward(x, weight, ends)
        ctx.requantizes = matrix.saves_input and saved[0] is not x
        ctx.save_for_backward(*([x] if ctx.requantizes else saved))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight = ctx.saved_tensors, ctx.matrix.parts[0]
        if ctx.requantizes:
            saved = ctx.matmuls.saved(*saved, weight, ctx.ends)
        dx, dweight = ctx.matmuls.backward(dy, weight, ctx.ends, saved, weight.grad)
        return dx, dweight if weight.grad is None else None, None, None


class _LoraMatmul(torch.autograd.Function):
    """The backward pass of `multiply_adapted`. Forward returns x @ A.T, and outputs for the caller to fill."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Sequence[Matrix], a: Tensor, *bs: Tensor) -> tuple[Tensor, ...]:
        ctx.matrices, low = matrices, x @ a.T
        ctx.save_for_backward(x, low, a, *bs)
        ctx.mark_non_differentiable(low)
        ctx.set_materialize_grads(False)
        return low, *(x.new_empty(len(x), len(b)) for b in bs)

    @staticmethod
    def backward(ctx: Any, _: None, *given: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, a, *bs), dys, dx = ctx.saved_tensors, [dy.contiguous() for dy in given], None
        dlows = [dy @ b for dy, b in zip(dys, bs, strict=True)]
        dlow = torch.cat(dlows, dim=1) if len(dlows) > 1 else dlows[0]
        if ctx.needs_input_grad[0]:
            dx = ctx.matrices[0].raw_matmul_plus(dys[0], dlow, a, x.new_empty(x.shape), backward=True)
            for matrix, dy in zip(ctx.matrices[1:], dys[1:], strict=True):
                matrix.add_raw_matmul(dy, dx, backward=True)
        return dx, None, dlow.T @ x, *(dy.T @ own for dy, own in zip(dys, low.chunk(len(bs), dim=1), strict=True))
