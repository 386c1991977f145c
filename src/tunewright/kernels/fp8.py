"""FP8 matmuls with frozen weights, outside autograd.

Both operands are E4M3, scaled from their current values: activations and gradients have one scale for each token, and
weights one for each matrix. The steps of a mixture of experts that feed a matmul are here too. They take the same
arguments as those in `experts.py`, and write FP8 directly.
"""

import torch
from torch import Tensor

from tunewright.kernels import experts
from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast
from tunewright.kernels.experts import RELU_SQUARED, Activation, Routing
from tunewright.kernels.matmul import looped_matmul
from tunewright.kernels.quantization import E4M3_MAX, MIN_SCALE, Fp8Tensor, to_e4m3


def scale_rows(x: Tensor) -> Fp8Tensor:
    """Quantize [tokens, width] to E4M3, with one scale for each token."""
    if is_fast(x):
        return fast.quantization.scale_rows(x)
    scales = (x.abs().amax(1).float() / E4M3_MAX).clamp(min=MIN_SCALE)
    return Fp8Tensor(to_e4m3(x.float() / scales[:, None]), scales, x.dtype)


def scaled_matmul(x: Fp8Tensor, matrix: Fp8Tensor, ends: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return x @ matrix'. x: [tokens, in]; matrix: [out, in] or, with `ends`, [experts, out, in]."""
    left, right = x.values, matrix.values
    if is_fast(left, x.dtype) and not any(size % 16 for size in right.shape[-2:]):
        if ends is not None:
            return fast.matmul.grouped(left, right.mT, ends, x.dtype, x.scales, matrix.scales)
        if left.is_cuda:
            scales = x.scales[:, None], matrix.scales.expand(1, len(right)).contiguous()
            return torch._scaled_mm(left, right.T, *scales, out_dtype=x.dtype, use_fast_accum=True, out=out)
    left, right = left.float() * x.scales[:, None], right.float().mT * matrix.scales[..., None, None]
    result = left @ right if ends is None else looped_matmul(left, right, ends)
    return result.to(x.dtype) if out is None else out.copy_(result)


def scaled_matmul_plus(x: Fp8Tensor, matrix: Fp8Tensor, low: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """Write x @ matrix' + low @ factor to `out`. The second term is an adapter's, and is not in FP8."""
    suits = len(factor) <= 32 and not any(size % 16 for size in (len(factor), *matrix.values.shape))
    if suits and is_fast(out) and fast.tiles.architecture() in (0, 90):  # the interpreter, and Hopper
        return fast.matmul.scaled_plus(x, matrix, low, factor, out)
    return scaled_matmul(x, matrix, out=out).addmm_(low, factor)


def dispatch(x: Tensor, routing: Routing) -> Fp8Tensor:
    values, scales, dtype = scale_rows(x)
    routed = experts.dispatch(values.view(torch.uint8), routing).view(values.dtype)
    return Fp8Tensor(routed, scales[routing.tokens], dtype)


def activate(
    hidden: Tensor, weights: Tensor, shift: Tensor | None, routing: Routing, activation: Activation = RELU_SQUARED
) -> tuple[Fp8Tensor, Tensor]:
    if is_fast(hidden) and activation is RELU_SQUARED:
        scaled = Fp8Tensor.empty_like(hidden)
        return scaled, fast.experts.activate_into(scaled.values, scaled.scales, hidden, weights, shift, routing)
    active, total = experts.activate(hidden, weights, shift, routing, activation)
    return scale_rows(active), total


def activate_gradients(
    hidden: Tensor, weights: Tensor, shift: Tensor | None, dactive: Tensor, dtotal: Tensor, routing: Routing,
    activation: Activation = RELU_SQUARED,
) -> tuple[Fp8Tensor, Tensor, Tensor | None]:  # fmt: skip
    if is_fast(hidden) and activation is RELU_SQUARED:
        scaled = Fp8Tensor.empty_like(hidden)
        return scaled, *fast.experts.gradients_into(
            scaled.values, scaled.scales, hidden, weights, shift, dactive, dtotal, routing, activation
        )
    dhidden, dweights, dshift = experts.activate_gradients(hidden, weights, shift, dactive, dtotal, routing, activation)
    return scale_rows(dhidden), dweights, dshift
