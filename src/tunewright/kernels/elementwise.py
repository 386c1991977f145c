"""RMS norms and the activations of MLPs, which work on each token by itself."""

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
