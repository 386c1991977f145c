"""relu squared."""

from typing import Any

import torch
from torch import Tensor

from tunewright.kernels.choice import is_fast


def relu_squared(x: Tensor) -> Tensor:
    return _ReluSquared.apply(x) if is_fast(x) else x.relu().square()


class _ReluSquared(torch.autograd.Function):
    """Keeps only its output, which the next layer's adapter keeps anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.relu().square_()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return torch.addcmul(y.new_zeros(()), y.sqrt(), dy, value=2)
