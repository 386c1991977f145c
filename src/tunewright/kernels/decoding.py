"""What makes a decoding step quick: kernels for few tokens, and branches of a CUDA graph that run side by side."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tunewright.kernels.backend import is_fast

First = TypeVar("First")
Second = TypeVar("Second")
_FEW_TOKENS = 512


class Lora(NamedTuple):
    """An `Adapter`'s tensors as they are held, which the kernels cast and scale as they read them."""

    a: Tensor
    b: Tensor
    scale: float
    mask: Tensor | None
    gain: Tensor | None = None  # DoRA's: how much each output grows, as a share of itself


def has_few_tokens(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Return whether the kernels for few tokens should take `x`, [T, ...]. They have no backward pass."""
    return not torch.is_grad_enabled() and 0 < len(x) <= _FEW_TOKENS and is_fast(x, dtype)


def concurrently(name: str, first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Call two independent functions. In a decoding step's CUDA graph, the second runs on a stream of this name."""
    if torch.is_grad_enabled() or not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return first(), second()
    main = torch.cuda.current_stream()
    side = _stream(name, main.device)
    side.wait_stream(main)
    one = first()
    with torch.cuda.stream(side):
        other = second()
    main.wait_stream(side)
    return one, other


@cache
def _stream(name: str, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
