"""Our experts layer behind transformers' experts interface, which about 70 families share.

The family's own module stays where it is, with its biases and its activation. Only its two stacks move to our layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from tunewright.kernels.experts import Activation, Routing, combine, dispatch, sort_by_expert
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Linear
from tunewright.models.common.moe import Experts, shared_adapter

_IMPLEMENTATION = "tunewright"


@dataclass
class CurrentPass:
    """What our layers must know of the forward pass. A family's code has no way to hand it to its MLPs and experts."""

    dtype: torch.dtype = torch.bfloat16
    context: ForwardContext = field(
        default_factory=lambda: ForwardContext(SequenceBoundaries([], torch.device("cpu")), 0)
    )
    new_context: Callable[..., ForwardContext] = ForwardContext  # which tensor parallelism replaces

    def keeping(self, token_bytes: int) -> ForwardContext:
        """Return the context for a layer that selective recomputation runs again, unless there is room to keep it."""
        context = self.context
        if context.recompute == "selective" and context.reserve(token_bytes):
            return replace(context, recompute="none")
        return context


def find_experts(net: nn.Module) -> dict[str, Any]:
    """Return the modules that are behind the interface, by their paths."""
    return {path: module for path, module in net.named_modules() if hasattr(module, "has_gate")}


def stack_names(module: Any) -> dict[str, str]:
    """Return transformers' names for our two stacks."""
    return {"up_proj": "gate_up_proj" if module.has_gate else "up_proj", "down_proj": "down_proj"}


def install(net: nn.Module, current: CurrentPass, *, keep_transposed: bool) -> None:
    """Give each experts module of a model without weights our layer, as its child `routed`.

    Our stacks are [experts, out, in]. With `keep_transposed`, those of a family that has [experts, in, out] stay so.
    """
    moe.ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
    for module in find_experts(net).values():
        count, width, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
        for name in stack_names(module).values():
            delattr(module, name)
        transposed = module.is_transposed and keep_transposed
        module.routed = Experts(count, width, inner, gated=module.has_gate, transposed=transposed)
        if module.has_post_expert_norm:  # FSDP2 gathers the stacks only when the layer itself is called
            module.routed.forward = partial(_with_post_norm, module)
        module.current, module.config._experts_implementation = current, _IMPLEMENTATION


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    current, layer = module.current, module.routed
    x, weights, count = hidden_states.to(current.dtype), top_k_weights.float(), module.num_experts
    routing = sort_by_expert(top_k_index, count)
    current.context.note_routed(module, top_k_index, count)
    with torch.autocast(x.device.type, enabled=False):
        if module.has_post_expert_norm:
            return layer(x, weights, routing).to(hidden_states.dtype)
        # The down projection's bias comes first, so that recomputation can stop before the experts' last matmul.
        bias = (
            _dense_weights(weights, top_k_index, count).to(x.dtype) @ module.down_proj_bias.to(x.dtype)
            if module.has_bias
            else None
        )
        hidden_bytes = top_k_index.shape[1] * layer.up_proj.outputs * x.itemsize
        context = current.context if layer.exchanges_tokens else current.keeping(hidden_bytes)
        y = layer(x, weights, routing, context, _activation(module))
    return (y if bias is None else y + bias).to(hidden_states.dtype)


def _dense_weights(weights: Tensor, chosen: Tensor, count: int) -> Tensor:
    """Return each token's routing weight for every expert, [T, experts]."""
    return weights.new_zeros(len(weights), count).scatter_add(1, chosen, weights)


def _activation(module: Any) -> Activation:
    """Describe the family's own function, and name its kernel if we have one."""
    bias = getattr(module, f"{stack_names(module)['up_proj']}_bias") if module.has_bias else None
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    if module.config.model_type == "gpt_oss":
        return Activation(function, "clamped_swiglu", module.alpha, module.limit, bias)
    is_usual = module.has_gate and type(module)._apply_gate is moe._default_apply_gate
    return Activation(function, "swiglu" if is_usual and is_silu(module.act_fn) else None, bias=bias)


def is_silu(function: object) -> bool:
    return isinstance(function, SiLUActivation | nn.SiLU) or function is nn.functional.silu


def _with_post_norm(module: Any, x: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """A norm of each expert's output comes before the routing weights, so nothing can be summed until after it."""

    def project(stack: Linear, name: str, routed: Tensor) -> Tensor:
        y = stack(routed, routing)
        y = y if (shared := shared_adapter(stack, routed)) is None else y + shared
        return y + getattr(module, f"{name}_bias")[routing.experts].to(y.dtype) if module.has_bias else y

    layer, names = module.routed, stack_names(module)
    active = _activation(module).function(project(layer.up_proj, names["up_proj"], dispatch(x, routing)))
    y = module._apply_post_expert_norm(project(layer.down_proj, "down_proj", active), routing.experts)
    return combine((y * weights.flatten()[routing.choices, None]).to(x.dtype), routing)
