"""The choice between an operation's fast version and its PyTorch reference.

The fast version runs on a GPU, in 16 bits or fewer, when Triton is installed. Float32 always takes the reference, so
that a float32 run on the same GPU can be used to check the kernels.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None
_forced: bool | None = None  # not a context variable: autograd runs backward passes on threads of its own


def is_fast(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Return whether an operation on `x` should take its fast version.

    `dtype` is the dtype of the arithmetic, if that differs from `x.dtype`.
    """
    if _forced is not None:
        return _forced
    return HAS_TRITON and x.is_cuda and (dtype or x.dtype) != torch.float32


@contextmanager
def forced(*, fast: bool) -> Iterator[None]:
    """Make every operation take its fast version, or its reference, whatever the device and dtype.

    Tests use this to compare the two, and to run the Triton kernels on a CPU.
    """
    global _forced
    previous = _forced
    _forced = fast
    try:
        yield
    finally:
        _forced = previous
