"""A trained matrix's three products in low precision, outside autograd: Y = X W', dX = dY W and dW = dY' X.

With `ends`, W is a stack, and each expert is a linear layer of its own, with its own scales and blocks. W is rounded to
X's dtype before it is quantised, as FSDP2 rounds the weights that it gathers. Every result is rounded to that dtype.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from tunewright.config.spec import Matmul
from tunewright.kernels import quantisers
from tunewright.kernels.choice import is_fast
from tunewright.kernels.weight_gradient import added

Quantiser = Callable[[Tensor], Tensor]


class Products(Protocol):
    def forward(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        """Y, and what `backward` needs kept."""

    def backward(
        self, dy: Tensor, weight: Tensor, ends: Tensor | None, kept: Sequence[Tensor], earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """dX and dW, which is added to `earlier` as `weight_gradient` does."""


def is_native(matmul: Matmul, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether tensor cores multiply in this format. They are fed 16 bytes at a time."""
    if matmul != "fp8" or not is_fast(weight, dtype) or any(size % 16 for size in weight.shape[-2:]):
        return False
    return not weight.is_cuda or torch.cuda.get_device_capability(weight.device) >= (8, 9)


def products_for(matmul: Matmul, weight: Tensor, dtype: torch.dtype) -> Products:
    if is_native(matmul, weight, dtype):
        from tunewright.kernels.triton.current_scaling import NativeFp8

        return NativeFp8()
    return _EMULATED[matmul]


@dataclass(frozen=True)
class _Emulated:
    """Each operand is quantised along the axis that its product sums, and the product is taken in float32."""

    inputs: Quantiser
    weights: Quantiser
    gradients: Quantiser
    rotate: Quantiser = torch.Tensor.contiguous  # both operands of dW, along their tokens

    def forward(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        y = x.new_empty(len(x), weight.shape[-2])
        for expert, rows in _busy(ends):
            y[rows] = self.inputs(x[rows]) @ self.weights(weight[expert].to(x.dtype)).T
        return y, [x]

    def backward(
        self, dy: Tensor, weight: Tensor, ends: Tensor | None, kept: Sequence[Tensor], earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (x,) = kept
        dx, dweight = x.new_empty(x.shape), x.new_zeros(weight.shape)
        for expert, rows in _busy(ends):
            dx[rows] = self.gradients(dy[rows]) @ self.weights(weight[expert].to(x.dtype).T).T
            dweight[expert] = self.gradients(self.rotate(dy[rows].T)) @ self.inputs(self.rotate(x[rows].T)).T
        return dx, added(dweight, weight, earlier)


def _busy(ends: Tensor | None) -> Iterator[tuple[int | slice, slice]]:
    """The experts that have rows, with those rows; or the whole matrix, with them all."""
    if ends is None:
        yield slice(None), slice(None)
        return
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            yield expert, slice(start, end)


_EMULATED: dict[Matmul, _Emulated] = {
    "fp8": _Emulated(quantisers.fp8, quantisers.fp8, partial(quantisers.fp8, element=torch.float8_e5m2)),
    "mxfp8": _Emulated(quantisers.mxfp8, quantisers.mxfp8, quantisers.mxfp8),
    "nvfp4": _Emulated(
        inputs=quantisers.nvfp4,
        weights=partial(quantisers.nvfp4, square=True),
        gradients=partial(quantisers.nvfp4, stochastic=True),
        rotate=quantisers.hadamard,
    ),
}
