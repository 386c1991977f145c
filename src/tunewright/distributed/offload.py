"""Keeping activations in host memory between the forward and backward passes."""

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

_LEAST_VALUES = 2**12


def offloading() -> saved_tensors_hooks:
    """With recomputation, it is the layers' inputs that move."""
    return saved_tensors_hooks(_away, _back)


def _away(x: Tensor) -> Tensor | tuple[Tensor, torch.device]:
    if isinstance(x if x._base is None else x._base, nn.Parameter) or x.numel() < _LEAST_VALUES:
        return x.detach()
    host = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda)
    return host.copy_(x.detach(), non_blocking=True), x.device


def _back(kept: Tensor | tuple[Tensor, torch.device]) -> Tensor:
    return kept if isinstance(kept, Tensor) else kept[0].to(kept[1], non_blocking=True)
