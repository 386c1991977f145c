"""The object through which a layer gets its weight, however the weight is held."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tunewright.config.spec import Matmul, WeightFormat
from tunewright.errors import SpecError
from tunewright.kernels import fp8, low_precision
from tunewright.kernels.experts import grouped_product, nvfp4_product
from tunewright.kernels.low_precision import Scaled
from tunewright.kernels.trained_products import products_for
from tunewright.kernels.weight_gradient import weight_gradient
from tunewright.weights.cut import ShardSpec


class Matrix(nn.Module, ABC):
    """[out, in], or a stack of experts' matrices, [experts, out, in]."""

    fp8_products = False  # for a frozen matrix
    matmul: Matmul = "bf16"  # for a trained one

    def __init__(self, *parts: Tensor) -> None:
        super().__init__()
        self.parts = nn.ParameterList(nn.Parameter(part, requires_grad=False) for part in parts)

    @abstractmethod
    def dense(self, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def operand(self, transposed: bool) -> Scaled:
        """For an FP8 product."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape)

    @property
    def frozen(self) -> bool:
        return not self.parts[0].requires_grad

    def multiply(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """x @ W'. For a stack, `ends` says where each expert's rows of x end."""
        if self.matmul != "bf16":
            return _QuantisedProduct.apply(x, *self.parts, self, ends)
        return _FrozenProduct.apply(x, self, ends) if self.frozen else _TrainedProduct.apply(x, *self.parts, self, ends)

    def multiply_adapted(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """x @ (W + B A)', for a frozen matrix."""
        y, low = _AdaptedProduct.apply(x, a, b, self)
        # Recomputation stops once backward has all that it needs, and so never gets to a layer's last large product.
        with torch.no_grad():
            self.product_plus(x, low, b.T, y.detach())
        return y

    def product(self, x: Tensor | Scaled, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        """x @ W' or, going backward, x @ W. This is for use outside autograd."""
        if isinstance(x, Scaled) or self.fp8_products:
            return fp8.product(x if isinstance(x, Scaled) else fp8.scale_rows(x), self.operand(backward), ends)
        right = self.dense(x.dtype) if backward else self.dense(x.dtype).mT
        return x @ right if ends is None else grouped_product(x, right, ends)

    def product_plus(self, x: Tensor, low: Tensor, factor: Tensor, out: Tensor, *, backward: bool = False) -> Tensor:
        """`product(x) + low @ factor`, in `out`."""
        if self.fp8_products:
            return fp8.product(fp8.scale_rows(x), self.operand(backward), out=out).addmm_(low, factor)
        return torch.mm(low, factor, out=out).addmm_(x, self.dense(x.dtype) if backward else self.dense(x.dtype).T)


class Stored(Matrix):
    """A matrix in one of a checkpoint's formats."""

    SUFFIXES: ClassVar[tuple[str, ...]]  # what a checkpoint adds to the weight's name for each part
    BITS: ClassVar[float]

    @classmethod
    @abstractmethod
    def of(cls, dense: Tensor) -> Self: ...

    def part(self, cut: ShardSpec) -> Self:
        """Of a single matrix. Where an entry stands for several columns, they must be cut together."""

        def part_of(x: Tensor) -> Tensor:
            each = self.shape[1] // x.shape[1]
            if any(edge % each for run in cut.runs[1] for edge in (run.start, run.stop)):
                raise SpecError(f"parallel.tp cuts a packed matrix within a block of {each} columns. Lower it.")
            columns = tuple(range(run.start // each, run.stop // each) for run in cut.runs[1])
            return ShardSpec(tuple(x.shape), (cut.runs[0], columns)).of(x)

        return type(self)(*(part_of(x) if x.dim() else x for x in self.parts))


class Plain(Stored):
    SUFFIXES = ("",)
    BITS = 16

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(dense)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.parts[0].to(dtype)

    def operand(self, transposed: bool) -> Scaled:
        return low_precision.as_operand(self.parts[0], None, self._scale, transposed)

    @cached_property
    def _scale(self) -> Tensor:
        return low_precision.matrix_scale(self.parts[0])


class Fp8(Stored):
    SUFFIXES = ("", "_scale")
    BITS = 8

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*low_precision.pack_fp8(dense))

    def dense(self, dtype: torch.dtype) -> Tensor:
        values, scale = self.parts
        return low_precision.unpack_fp8(values, scale, dtype)

    def operand(self, transposed: bool) -> Scaled:
        values, scale = self.parts
        return low_precision.as_operand(values, None, scale, transposed)


class Nvfp4(Stored):
    SUFFIXES = ("", "_scale", "_scale_2")
    BITS = 4.5

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        return cls(*low_precision.pack_nvfp4(dense))

    def dense(self, dtype: torch.dtype) -> Tensor:
        codes, block_scales, scale = self.parts
        return low_precision.unpack_nvfp4(codes, block_scales, scale, dtype)

    def operand(self, transposed: bool) -> Scaled:
        codes, block_scales, scale = self.parts
        return low_precision.as_operand(codes, block_scales, scale, transposed)

    def product(self, x: Tensor | Scaled, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        if isinstance(x, Scaled) or self.fp8_products or ends is None or backward:
            return super().product(x, ends, backward=backward)
        codes, block_scales, scale = self.parts
        return nvfp4_product(x, codes, block_scales, scale, ends)

    @property
    def shape(self) -> tuple[int, ...]:
        *others, pairs = super().shape
        return (*others, 2 * pairs)


FORMATS: dict[WeightFormat, type[Stored]] = {"bf16": Plain, "fp8": Fp8, "nvfp4": Nvfp4}


class _FrozenProduct(torch.autograd.Function):
    """Unpacks again in backward, where autograd would have kept an unpacked copy of every matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, ends: Tensor | None) -> Tensor:
        ctx.matrix, ctx.ends = matrix, ends
        return matrix.product(x, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.matrix.product(dy.contiguous(), ctx.ends, backward=True), None, None


class _TrainedProduct(torch.autograd.Function):
    """Likewise casts a float32 master weight again, where autograd would have kept a 16-bit copy. Once the weight
    has a gradient, later ones are added to it as they are made, and autograd gets none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Matrix, ends: Tensor | None) -> Tensor:
        ctx.matrix, ctx.ends = matrix, ends
        ctx.save_for_backward(x)
        return matrix.product(x, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), dy, weight = ctx.saved_tensors, dy.contiguous(), ctx.matrix.parts[0]
        dx = ctx.matrix.product(dy, ctx.ends, backward=True) if ctx.needs_input_grad[0] else None
        dweight = weight_gradient(dy, x, ctx.ends, weight, weight.grad)
        return dx, dweight if weight.grad is None else None, None, None


class _QuantisedProduct(torch.autograd.Function):
    """`_TrainedProduct` in a low-precision format. It too asks for the weight again, which FSDP2 may have moved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matrix: Matrix, ends: Tensor | None) -> Tensor:
        ctx.matrix, ctx.ends, ctx.products = matrix, ends, products_for(matrix.matmul, weight, x.dtype)
        y, kept = ctx.products.forward(x, weight, ends)
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight = ctx.saved_tensors, ctx.matrix.parts[0]
        dx, dweight = ctx.products.backward(dy, weight, ctx.ends, kept, weight.grad)
        return dx, dweight if weight.grad is None else None, None, None


class _AdaptedProduct(torch.autograd.Function):
    """The backward pass of x @ (W + B A)'. Forward returns x @ A', and an output for the caller to fill."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
        ctx.matrix, low = matrix, x @ a.T
        ctx.save_for_backward(x, low, a, b)
        ctx.mark_non_differentiable(low)
        ctx.set_materialize_grads(False)
        return x.new_empty(len(x), len(b)), low

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (x, low, a, b), dy = ctx.saved_tensors, dy.contiguous()
        dlow, dx = dy @ b, None
        if ctx.needs_input_grad[0]:
            dx = ctx.matrix.product_plus(dy, dlow, a, x.new_empty(x.shape), backward=True)
        return dx, dlow.T @ x, dy.T @ low, None
