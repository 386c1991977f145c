"""The mixture of experts, with or without a latent space."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunewright.config.architecture import Language
from tunewright.kernels import experts, fp8
from tunewright.kernels.experts import (
    Routing,
    activate,
    combine,
    dispatch,
    grouped_product,
    router_logits,
    sort_by_expert,
)
from tunewright.models.layers import Linear, frozen
from tunewright.models.nemotron_h.mixers import Mlp
from tunewright.models.nemotron_h.stream import Stream
from tunewright.plan.activations import EXPERT_TOKENS
from tunewright.weights.matrix import Matrix, Plain


class Router(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        self.config = config
        self.weight = frozen(config.n_routed_experts, config.hidden_size)
        self.e_score_correction_bias = frozen(config.n_routed_experts, dtype=torch.float32)

    def forward(self, hidden: Tensor, stream: Stream) -> tuple[Tensor, Tensor]:
        """Each token's experts and their float32 weights."""
        scores = router_logits(hidden, self.weight).sigmoid()
        chosen = self.choose(scores.detach(), hidden.dtype)
        if (balancer := stream.balancer) and balancer.settings.force_balance:
            chosen = balancer.in_turn(scores, chosen.shape[1], stream)
        weights = scores.gather(1, chosen)
        if self.config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * self.config.routed_scaling_factor
        return chosen, balancer.apply(self, scores, chosen, weights, stream) if balancer else weights

    def choose(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        """The bias steers the choice, but not the weights."""
        return experts.best_experts(scores + self.e_score_correction_bias, self.config.num_experts_per_tok, dtype)


class Experts(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        width, inner, count = config.expert_width, config.moe_intermediate_size, config.n_routed_experts
        self.up_proj = Linear(width, inner, experts=count, quantizable=True)
        self.down_proj = Linear(inner, width, experts=count, quantizable=True)

    def forward(self, x: Tensor, weights: Tensor, routing: Routing, stream: Stream) -> Tensor:
        up, down = self.up_proj, self.down_proj
        if stream.cache is None and _is_bare(up) and _is_bare(down):
            return _BareExperts.apply(x, weights, routing, up.weight, down.weight, stream.recompute != "selective")
        learns = _learns_per_expert(up) or _learns_per_expert(down)
        if learns and stream.recompute != "none" and len(x) > EXPERT_TOKENS:
            return self._in_pieces(x, weights, routing, stream.drops)
        if learns or stream.recompute != "selective":
            return stream.run(self.routed, x, weights, routing, recomputed_in="selective")
        y, total = _FrozenExperts.apply(x, weights, _shared_term(up, x), routing, up.weight, down.weight)
        return _plus(y, _shared_term(down, total))

    def routed(self, x: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        """Routing weights act before the down projection, so backward never needs that product again."""
        shift = _shared_term(self.up_proj, x)
        active, total = activate(self.up_proj(dispatch(x, routing), routing.ends), weights, shift, routing)
        shared = _shared_term(self.down_proj, total)
        return _plus(combine(self.down_proj(active, routing.ends), routing), shared)

    def _in_pieces(self, x: Tensor, weights: Tensor, routing: Routing, drops: bool) -> Tensor:
        """A very long pack's rows would not fit at once, even for one layer."""
        chosen, answers = torch.searchsorted(routing.ends, routing.rows.int(), right=True), []
        for some, their_weights, theirs in zip(*(m.split(EXPERT_TOKENS) for m in (x, weights, chosen)), strict=True):
            own = sort_by_expert(theirs, len(routing.ends))
            answers.append(
                checkpoint(self.routed, some, their_weights, own, use_reentrant=False, preserve_rng_state=drops)
            )
        return torch.cat(answers)


class _FrozenExperts(torch.autograd.Function):
    """`Experts.routed`, recomputed by hand. The up projection is unpacked once, the activation is not redone, and
    each step writes FP8 itself where the next product takes that."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, shift: Tensor | None, routing: Routing, up: Matrix, down: Matrix
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weights, shift)
        ctx.routing, ctx.matrices, steps = routing, (up, down), fp8 if up.fp8_products else experts
        active, total = steps.activate(up.product(steps.dispatch(x, routing), routing.ends), weights, shift, routing)
        return combine(down.product(active, routing.ends), routing), total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, shift), routing, (up, down) = ctx.saved_tensors, ctx.routing, ctx.matrices
        steps = fp8 if up.fp8_products else experts
        dactive = down.product(steps.dispatch(dy, routing), routing.ends, backward=True)
        up = up if up.fp8_products else Plain(up.dense(x.dtype))
        hidden = up.product(steps.dispatch(x, routing), routing.ends)
        dhidden, dweights, dshift = steps.activate_gradients(hidden, weights, shift, dactive, dtotal, routing)
        del hidden, dactive
        return combine(up.product(dhidden, routing.ends, backward=True), routing), dweights, dshift, None, None, None


class _BareExperts(torch.autograd.Function):
    """`Experts.routed` where nothing in them learns. No adapter comes between the products, so they apply the
    activation themselves, and the routing weights act on the narrow rows as those are summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routing: Routing, up: Matrix, down: Matrix, keep: bool) -> Tensor:
        squares = experts.squared_product(dispatch(x, routing), up.dense(x.dtype).mT, routing.ends)
        ctx.save_for_backward(squares if keep else x, weights)
        ctx.routing, ctx.matrices, ctx.keep = routing, (up, down), keep
        return experts.weighted_sum(grouped_product(squares, down.dense(x.dtype).mT, routing.ends), weights, routing)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (saved, weights), routing, (up, down) = ctx.saved_tensors, ctx.routing, ctx.matrices
        ends = routing.ends
        squares = saved if ctx.keep else experts.squared_product(dispatch(saved, routing), up.dense(dy.dtype).mT, ends)
        dhidden, dweights = experts.square_gradients(dispatch(dy, routing), down.dense(dy.dtype), ends, squares)
        del squares
        dx = experts.weighted_sum(up.product(dhidden, ends, backward=True), weights, routing)
        return dx, dweights[routing.rows], None, None, None, None


def _is_bare(stack: Linear) -> bool:
    return stack.adapter is None and stack.weight.frozen and not stack.weight.fp8_products


def _shared_term(stack: Linear, x: Tensor) -> Tensor | None:
    """An adapter that all experts share is linear and the same for each, so it runs once a token."""
    return None if stack.adapter is None or stack.adapter.per_expert else stack.adapter(x)


def _plus(y: Tensor, shared: Tensor | None) -> Tensor:
    return y if shared is None else y + shared


def _learns_per_expert(stack: Linear) -> bool:
    return any(parameter.requires_grad and parameter.dim() == 3 for parameter in stack.parameters())


class Moe(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        width, latent = config.hidden_size, config.moe_latent_size
        self.count = config.n_routed_experts
        self.gate = Router(config)
        self.fc1_latent_proj = Linear(width, latent) if latent else nn.Identity()
        self.experts = Experts(config)
        self.fc2_latent_proj = Linear(latent, width) if latent else nn.Identity()
        self.shared_experts = Mlp(width, config.moe_shared_expert_intermediate_size)

    def forward(self, hidden: Tensor, stream: Stream) -> Tensor:
        chosen, weights = self.gate(hidden, stream)
        if stream.cache is None:
            stream.expert_loads[self] = stream.loads(chosen, self.count)
        routing = sort_by_expert(chosen, self.count)
        routed = self.experts(self.fc1_latent_proj(hidden), weights, routing, stream)
        return self.fc2_latent_proj(routed) + self.shared_experts(hidden, stream)
