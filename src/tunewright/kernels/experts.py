"""The steps of a mixture of experts: score, choose, sort, dispatch, activate and combine.

Between `dispatch` and `combine`, tensors hold routed tokens: one copy of each token for each of its k experts, sorted
by expert. The experts' matmuls are in `matmul.py`, except for the two that are fused with the activation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast
from tunewright.kernels.decoding import has_few_tokens
from tunewright.kernels.matmul import has_fast_matmul, looped_matmul


class Routing(NamedTuple):
    """The mapping between a micro-batch's tokens and its routed tokens."""

    chosen: Tensor  # [T, k]: each token's experts
    positions: Tensor  # [T, k]: the index among the routed tokens of each of a token's choices
    choices: Tensor  # [T * k]: the inverse, which is each routed token's index in the flattened choices
    ends: Tensor  # [experts], int32: where each expert's routed tokens end

    @property
    def tokens(self) -> Tensor:
        """[T * k]: the token that each routed token is a copy of."""
        return self.choices // self.positions.shape[1]

    @property
    def experts(self) -> Tensor:
        """[T * k]: the expert of each routed token."""
        return self.chosen.flatten()[self.choices]


@dataclass(frozen=True)
class Activation:
    """What lies between an expert's two matmuls. Any function will do, and three of them have kernels.

    "swiglu" is silu(gate) * up, where the gate is the first half of the columns. "clamped_swiglu" is gpt-oss's, in
    which the columns alternate: (up + 1) * gate * sigmoid(alpha * gate), with both clamped to `limit`.
    """

    function: Callable[[Tensor], Tensor]
    kernel: Literal["relu_squared", "swiglu", "clamped_swiglu"] | None = None
    alpha: float = 1
    limit: float = math.inf
    bias: Tensor | None = None  # [experts, width], which is added before the function

    @property
    def has_kernel(self) -> bool:
        """The kernels give the bias no gradient."""
        return self.kernel is not None and (self.bias is None or not self.bias.requires_grad)


RELU_SQUARED = Activation(lambda hidden: hidden.relu().square(), "relu_squared")


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight' in float32.

    Tensor cores lose nothing here, since the product of two BF16 values is exact in float32. A float32 master weight is
    first rounded to x's dtype, like any other matrix, and as FSDP2 would round it.
    """
    weight = weight.to(x.dtype) if weight.requires_grad else weight
    if is_fast(x) and x.is_cuda and weight.dtype == x.dtype:
        return _Float32Matmul.apply(x, weight)
    return F.linear(x.float(), weight.float())


def best_experts(scores: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """Return the indices of each token's k highest float32 `scores`, in any order. `dtype` is the model's."""
    if is_fast(scores, dtype):
        return fast.experts.choose(scores, k)
    return scores.topk(k, sorted=False).indices


def sort_by_expert(chosen: Tensor, experts: int) -> Routing:
    """Build the routing from `chosen`, the [T, k] experts of each token."""
    if has_few_tokens(chosen, torch.bfloat16):
        return Routing(chosen.contiguous(), *fast.decoding_experts.sort_by_expert(chosen.long(), experts))
    ordered, choices = chosen.flatten().int().sort(stable=True)
    positions = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=chosen.device))
    numbers = torch.arange(experts, dtype=torch.int32, device=chosen.device)
    ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
    return Routing(chosen.contiguous(), positions.view(chosen.shape), choices, ends)


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Copy each token once for each of its experts: [T, width] to [T * k, width]."""
    if is_fast(x):
        return fast.experts.Dispatch.apply(x, routing)
    return x.index_select(0, routing.tokens)


def combine(routed: Tensor, routing: Routing) -> Tensor:
    """Sum the copies of each token: [T * k, width] to [T, width]."""
    if is_fast(routed):
        return fast.experts.Combine.apply(routed, routing)
    return routed.index_select(0, routing.positions.flatten()).unflatten(0, routing.positions.shape).sum(1)


def weighted_sum(routed: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Combine with routing weights, [T, k], outside autograd."""
    if is_fast(routed):
        return fast.experts.sum_routed(routed, weights, routing)
    return combine(routed * weights.flatten()[routing.choices, None], routing).to(routed.dtype)


def activate(
    hidden: Tensor, weights: Tensor, shift: Tensor | None, routing: Routing, activation: Activation = RELU_SQUARED
) -> tuple[Tensor, Tensor]:
    """Return weight * activation(hidden + shift) for each routed token, and the sum of those for each token.

    hidden: [T * k, width]; weights: [T, k]; shift: [T, width], which is added to every copy of a token. The shift and
    the sum let an adapter that all experts share run once for each token, instead of k times.
    """
    if is_fast(hidden) and activation.has_kernel:
        return fast.experts.Activate.apply(hidden, weights, shift, routing, activation)
    shifted = hidden.float() if shift is None else hidden.float() + dispatch(shift, routing)
    if activation.bias is not None:
        shifted = shifted + activation.bias[routing.experts]
    active = activation.function(shifted) * weights.flatten()[routing.choices, None]
    return active.to(hidden.dtype), combine(active, routing).to(hidden.dtype)


def activate_gradients(
    hidden: Tensor, weights: Tensor, shift: Tensor | None, dactive: Tensor, dtotal: Tensor, routing: Routing,
    activation: Activation = RELU_SQUARED,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Return the gradients of `activate`'s hidden, weights and shift."""
    if is_fast(hidden) and activation.has_kernel:
        dhidden, given = hidden.new_empty(hidden.shape), (hidden, weights, shift, dactive, dtotal)
        return dhidden, *fast.experts.gradients_into(dhidden, None, *given, routing, activation)
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (hidden, weights, shift) if x is not None]
        outputs = activate(inputs[0], inputs[1], None if shift is None else inputs[2], routing, activation)
    dhidden, dweights, *dshift = torch.autograd.grad(outputs, inputs, (dactive, dtotal))
    return dhidden, dweights, dshift[0] if dshift else None


def relu_squared_matmul(routed: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Return relu(hidden)^2, where hidden is the `grouped_matmul` of the arguments, outside autograd."""
    if is_fast(routed) and has_fast_matmul(matrices.shape):
        return fast.matmul.grouped(routed, matrices, ends, routed.dtype, squared=True)
    return looped_matmul(routed, matrices, ends).relu_().square_()


def relu_squared_gradients(drouted: Tensor, matrices: Tensor, ends: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """Backpropagate through the down projection and through `squares`, which is relu(hidden)^2.

    The `grouped_matmul` of the first three arguments is the gradient of `squares`. Returns the gradient of hidden, and
    that of a routing weight of 1 on each routed token.
    """
    if is_fast(drouted) and has_fast_matmul(matrices.shape):
        return fast.matmul.grouped_relu_squared_gradients(drouted, matrices, ends, squares)
    dsquares = looped_matmul(drouted, matrices, ends)
    dweights = (dsquares * squares).sum(1, dtype=torch.float32)
    return dsquares.mul_(squares.sqrt()).mul_(2), dweights


class _Float32Matmul(torch.autograd.Function):
    """x @ weight' with 16-bit inputs and a float32 output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        dy = dy.to(weight.dtype)
        return dy @ weight, None if x is None else dy.T @ x
