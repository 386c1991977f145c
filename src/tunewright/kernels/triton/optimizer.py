"""Adam's step for one large tensor, which reads and writes each value once, and clips the gradient as it reads it."""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_BLOCK = 2048


def adam(
    weight: Tensor, gradient: Tensor, moments: list[Tensor], step: Tensor, clip: Tensor, group: Mapping[str, Any]
) -> None:
    """Update a contiguous float32 weight and its two moments in place. `group` is PyTorch's, with its settings."""
    (beta1, beta2), step = group["betas"], step.double()
    _adam[(triton.cdiv(weight.numel(), _BLOCK),)](
        weight, gradient, *moments, clip, (group["lr"] / (1 - beta1**step)).float(), (1 - beta2**step).sqrt().float(),
        group["lr"], 1 - beta1, 1 - beta2, group["eps"], float(group["weight_decay"]), weight.numel(),
        group["decoupled_weight_decay"], _BLOCK, num_warps=8,
    )  # fmt: skip


@triton.jit
def _adam(
    weights: tensor, gradients: tensor, means: tensor, squares: tensor, clip: tensor, step_size: tensor, root: tensor,
    lr: tensor, rate1: tensor, rate2: tensor, eps: tensor, decay: tensor, count: tensor,
    DECOUPLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    weight, gradient = tl.load(weights + places, inside), tl.load(gradients + places, inside) * tl.load(clip)
    mean, square = tl.load(means + places, inside), tl.load(squares + places, inside)
    if DECOUPLED:
        weight -= lr * decay * weight
    else:
        gradient += decay * weight
    mean += rate1 * (gradient - mean)
    square += rate2 * (gradient * gradient - square)
    weight -= tl.load(step_size) * mean / (tl.sqrt(square) / tl.load(root) + eps)
    tl.store(weights + places, weight, inside)
    tl.store(means + places, mean, inside)
    tl.store(squares + places, square, inside)
