"""relu squared."""

from torch import Tensor

from tunewright.kernels.choice import is_fast


def relu_squared(x: Tensor) -> Tensor:
    """x: [T, channels]."""
    if is_fast(x):
        from tunewright.kernels.triton.activation import ReluSquared

        return ReluSquared.apply(x)
    return x.relu().square()
