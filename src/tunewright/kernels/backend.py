"""The choice between an operation's fast version and its PyTorch reference.

The fast version runs on a GPU, in 16 bits or fewer, when Triton is installed. Float32 always takes the reference, so
that a float32 run on the same GPU can be used to check the kernels.
"""

import importlib.util

import torch
from torch import Tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None
# Tests set this to choose a version. It is not a context variable, as autograd runs backward passes on its own threads.
_forced: bool | None = None


def is_fast(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Return whether an operation on `x` should take its fast version.

    `dtype` is the dtype of the arithmetic, if that differs from `x.dtype`.
    """
    if _forced is not None:
        return _forced
    return HAS_TRITON and x.is_cuda and (dtype or x.dtype) != torch.float32


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host without waiting for the work that is queued on a GPU, which takes pinned memory."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and x.is_cpu else x.to(device)
