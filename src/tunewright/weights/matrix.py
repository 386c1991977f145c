"""The object through which a layer gets its weight, however the weight is held."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tunewright.kernels import low_precision
from tunewright.kernels.experts import grouped_product
from tunewright.spec.job import Storage


class Matrix(nn.Module, ABC):
    """[out, in], or a stack of experts' matrices, [experts, out, in]."""

    SUFFIXES: ClassVar[tuple[str, ...]]  # what a checkpoint adds to the weight's name for each part
    BITS: ClassVar[float]

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        self.parts = nn.ParameterList(nn.Parameter(part, requires_grad=False) for part in parts)

    @classmethod
    @abstractmethod
    def of(cls, dense: Tensor) -> Self: ...

    @abstractmethod
    def dense(self, dtype: torch.dtype) -> Tensor: ...

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape)

    def multiply(self, x: Tensor, *, ends: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
        """x @ W', added to `onto` in place. For a stack, `ends` says where each expert's rows of x end."""
        if self.parts[0].requires_grad:
            return _product(x, self.dense(x.dtype).mT, ends, onto)
        return _FrozenProduct.apply(onto, x, self, ends)


class Plain(Matrix):
    SUFFIXES = ("",)
    BITS = 16

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(dense)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.parts[0].to(dtype)


class Fp8(Matrix):
    SUFFIXES = ("", "_scale")
    BITS = 8

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*low_precision.pack_fp8(dense))

    def dense(self, dtype: torch.dtype) -> Tensor:
        values, scale = self.parts
        return low_precision.unpack_fp8(values, scale, dtype)


class Nvfp4(Matrix):
    SUFFIXES = ("", "_scale", "_scale_2")
    BITS = 4.5

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*low_precision.pack_nvfp4(dense))

    def dense(self, dtype: torch.dtype) -> Tensor:
        codes, block_scales, scale = self.parts
        return low_precision.unpack_nvfp4(codes, block_scales, scale, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        *others, pairs = super().shape
        return (*others, 2 * pairs)


FORMATS: dict[Storage, type[Matrix]] = {"bf16": Plain, "fp8": Fp8, "nvfp4": Nvfp4}


def _product(x: Tensor, right: Tensor, ends: Tensor | None, onto: Tensor | None) -> Tensor:
    if ends is None:
        return x @ right if onto is None else onto.addmm_(x, right)
    product = grouped_product(x, right, ends)
    return product if onto is None else onto.add_(product)


class _FrozenProduct(torch.autograd.Function):
    """Unpacks again in backward, where autograd would have kept an unpacked copy of every matrix."""

    @staticmethod
    def forward(ctx: Any, onto: Tensor | None, x: Tensor, matrix: Matrix, ends: Tensor | None) -> Tensor:
        ctx.matrix, ctx.ends = matrix, ends
        if onto is not None:
            ctx.mark_dirty(onto)
        return _product(x, matrix.dense(x.dtype).mT, ends, onto)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wants_onto, wants_x, *_ = ctx.needs_input_grad
        dx = _product(dy.contiguous(), ctx.matrix.dense(dy.dtype), ctx.ends, None) if wants_x else None
        return dy if wants_onto else None, dx, None, None
