"""RMS norms, the rotary embedding and the activations of MLPs, which work on each token by itself."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None, groups: int = 1) -> Tensor:
    """Apply RMSNorm within each of `groups` groups of channels. x, gate: [T, channels].

    With a `gate`, x is multiplied by silu(gate) before it is normalized, as in Mamba.
    """
    if is_fast(x):
        return fast.elementwise.Norm.apply(x, weight, gate, eps, groups)[0]
    gated = x.float() if gate is None else x.float() * F.silu(gate.float())
    grouped = gated.unflatten(-1, (groups, -1))
    unit = grouped * (grouped.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (unit.flatten(-2) * weight).to(x.dtype)


def rms_norm_with_residual(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the norm of x, and x itself for a residual connection.

    The fast version adds the residual's gradient within its own backward kernel.
    """
    if is_fast(x):
        return fast.elementwise.Norm.apply(x, weight, None, eps, 1)
    return rms_norm(x, weight, eps), x


def rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 0) -> Tensor:
    """Apply the rotary embedding, after an RMS norm of each head if there is a `weight`.

    x: [T, heads, width]; cos, sin: [T, half]. Channel i is paired with i + half, and any later channels do not turn.
    """
    if weight is not None and (weight.requires_grad or not is_fast(x)):
        x, weight = _norm_of_heads(x, weight, eps), None
    if is_fast(x):
        return fast.elementwise.TransformHeads.apply(x, None, weight, eps, cos, sin)
    half, cos, sin = cos.shape[1], cos[:, None].float(), sin[:, None].float()
    first, second, rest = x.float().tensor_split([half, 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def norm_then_gate(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMS norm of each head, times silu(gate). x, gate: [T, heads, width]."""
    if is_fast(x) and not weight.requires_grad:
        return fast.elementwise.TransformHeads.apply(x, gate, weight, eps, None, None)
    return gated_silu(gate, _norm_of_heads(x, weight, eps))


def _norm_of_heads(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)


def relu_squared(x: Tensor) -> Tensor:
    """Return relu(x)^2. x: [T, channels]."""
    if is_fast(x):
        return fast.elementwise.ReluSquared.apply(x)
    return x.relu().square()


def gated_silu(gate: Tensor, x: Tensor) -> Tensor:
    """Return silu(gate) * x. Both are [..., channels]."""
    if is_fast(x):
        return fast.elementwise.GatedSilu.apply(gate, x)
    return F.silu(gate) * x
