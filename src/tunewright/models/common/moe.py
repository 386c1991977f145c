"""The mixture of experts: the router, the routed experts, and keeping their loads even in training."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from tunewright.config.spec import MoeSpec
from tunewright.kernels import experts, fp8
from tunewright.kernels import triton as fast
from tunewright.kernels.decoding import concurrently, has_few_tokens
from tunewright.kernels.experts import (
    RELU_SQUARED,
    Activation,
    Routing,
    activate,
    combine,
    dispatch,
    router_logits,
    sort_by_expert,
)
from tunewright.kernels.matmul import FEW_TOKENS, grouped_matmul
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Linear, Mlp, empty_parameter
from tunewright.plan.shapes import EXPERT_CHUNK_TOKENS, MoeConfig
from tunewright.weights.matrix import DenseMatrix, Matrix, QuantizedMatrix

ROUTER_BIAS = "e_score_correction_bias"


class Moe(nn.Module):
    """Routed experts beside one shared expert. With a latent width, the routed experts work in that narrower space."""

    def __init__(self, config: MoeConfig) -> None:
        super().__init__()
        self.config = config
        self.gate = Router(config)
        self.fc1_latent_proj = Linear(config.width, config.latent) if config.latent else nn.Identity()
        self.experts = Experts(config.experts, config.expert_width, config.inner)
        self.fc2_latent_proj = Linear(config.latent, config.width) if config.latent else nn.Identity()
        self.shared_experts = Mlp(config.width, config.shared_inner)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        if context.cache and self._takes_few_tokens(hidden):
            return self._for_few_tokens(hidden, context)
        routing, weights = self.gate(hidden, context)
        context.note_routed(self, routing.chosen, self.config.experts)
        routed = self.experts(self.fc1_latent_proj(hidden), weights, routing, context)
        return self.fc2_latent_proj(routed) + self.shared_experts(hidden, context)

    def _takes_few_tokens(self, x: Tensor) -> bool:
        stacks, config = (self.experts.up_proj, self.experts.down_proj), self.config
        suit = all(
            isinstance(one.weight, DenseMatrix | QuantizedMatrix) and not _learns_per_expert(one) for one in stacks
        )
        are_few = has_few_tokens(x) and len(x) * config.top_k <= FEW_TOKENS * config.experts
        return suit and are_few and not self.experts.exchanges_tokens and self.gate.weight.dtype == x.dtype

    def _for_few_tokens(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Compute the same with fewer kernels. In a CUDA graph, whatever does not feed the experts runs beside them."""
        kernels, config, gate = fast.decoding_experts, self.config, self.gate
        up, down = self.experts.up_proj, self.experts.down_proj

        def route() -> "fast.decoding_experts.Routes":
            bias = gate.e_score_correction_bias
            return kernels.route(hidden, gate.weight, bias, config.top_k, config.normalize_top_k, config.routing_scale)

        def project() -> tuple[Tensor, Tensor | None]:
            x = self.fc1_latent_proj(hidden)
            return x, shared_adapter(up, x)

        def routed() -> Tensor:
            routes, projected = concurrently("adapters", route, project)
            context.note_routed(self, routes.chosen, config.experts)
            x, shift = projected
            active = kernels.matmul(x, *_stored(up.weight), routes.ends, routes, up=True, shift=shift)
            outputs, update = concurrently(
                "adapters",
                lambda: kernels.matmul(active, *_stored(down.weight), routes.ends, routes),
                lambda: down.adapter(kernels.combine(active, routes)) if down.adapter else None,
            )
            return kernels.combine(outputs, routes, update)

        y, shared = concurrently("shared expert", routed, lambda: self.shared_experts(hidden, context))
        return self.fc2_latent_proj(y) + shared


def _stored(stack: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the values, and then the two kinds of scale that a quantized format may have."""
    if isinstance(stack, QuantizedMatrix):
        return stack.parts[0], stack.block_scales, stack.scale
    return stack.parts[0], None, None


class Router(nn.Module):
    """A sigmoid top-k router with a bias for each expert."""

    def __init__(self, config: MoeConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = empty_parameter(config.experts, config.width)
        self.e_score_correction_bias = empty_parameter(config.experts, dtype=torch.float32)

    def forward(self, hidden: Tensor, context: ForwardContext) -> tuple[Routing, Tensor]:
        """Return where the tokens go, and the float32 weight of each token's experts."""
        scores, weights, *indices = context.graphed(self, lambda x: self._route(x, context), hidden)
        routing, balancer = Routing(*indices), context.balancer
        return routing, balancer.apply(self, scores, routing.chosen, weights, context) if balancer else weights

    def _route(self, hidden: Tensor, context: ForwardContext) -> tuple[Tensor, ...]:
        """Return the scores, the weights, and then the tensors of the `Routing`."""
        scores = router_logits(hidden, self.weight).sigmoid()
        if (chosen := context.replayed(self)) is None:
            chosen = self.choose(scores.detach(), hidden.dtype)
        if (balancer := context.balancer) and balancer.settings.force_balance:
            turns = torch.arange(chosen.numel(), device=chosen.device) + context.local.start * self.config.top_k
            chosen = turns.view_as(chosen) % self.config.experts
        weights = scores.gather(1, chosen)
        if self.config.normalize_top_k:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return scores, weights * self.config.routing_scale, *sort_by_expert(chosen, self.config.experts)

    def choose(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        """Pick each token's experts. The bias steers the choice, but not the weights."""
        return experts.best_experts(scores + self.e_score_correction_bias, self.config.top_k, dtype)


class Experts(nn.Module):
    """The routed experts of any family: two stacks of matrices, with an activation between them."""

    exchanges_tokens = False  # with other processes, which must then all recompute it, or none of them
    _saving_hidden: Callable[[int], AbstractContextManager[object]] | None = None  # see `recompute_activation`

    def __init__(self, count: int, width: int, inner: int, *, gated: bool = False, transposed: bool = False) -> None:
        """With `gated`, the first stack has the gate projection as well as the up projection."""
        super().__init__()
        options: dict[str, Any] = {"experts": count, "quantizable": True, "transposed": transposed}
        self.up_proj = Linear(width, 2 * inner if gated else inner, **options)
        self.down_proj = Linear(inner, width, **options)

    def recompute_activation(self, saving: Callable[[int], AbstractContextManager[object]]) -> None:
        """Make trained experts keep their activation's input, but not its output. Call this once they have loaded.

        The input is saved within `saving`, which is given its number of values.
        """
        self._saving_hidden, self.down_proj.weight.saves_input = saving, True

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        routing: Routing,
        context: ForwardContext,
        activation: Activation = RELU_SQUARED,
    ) -> Tensor:
        """Compute the same as `routed`. Frozen experts have two faster paths, without adapters and with shared ones."""
        up, down = self.up_proj, self.down_proj
        if activation is RELU_SQUARED and context.cache is None and all(map(_is_frozen_without_adapter, (up, down))):
            return _ExpertsWithoutAdapters.apply(
                x, weights, routing, up.weight, down.weight, context.recompute != "selective"
            )
        learns = _learns_per_expert(up) or _learns_per_expert(down)
        if learns and context.recompute in ("selective", "full") and len(x) > EXPERT_CHUNK_TOKENS:
            return self._in_chunks(x, weights, routing, context, activation)
        if learns or up.transposed or context.recompute != "selective":
            return context.run(self.routed, x, weights, routing, activation, recomputed_in="selective")
        shift = shared_adapter(up, x)
        y, total = _ExpertsWithSharedAdapters.apply(x, weights, shift, routing, activation, up.weight, down.weight)
        return _plus(y, shared_adapter(down, total))

    def routed(self, x: Tensor, weights: Tensor, routing: Routing, activation: Activation = RELU_SQUARED) -> Tensor:
        """Send each token through its experts, and sum the results.

        `dispatch` sorts the tokens by expert, `activate` applies the activation and the routing weights, and `combine`
        sums each token's results. The routing weights act before the down projection, so the backward pass never needs
        that matmul again.
        """
        # A shared adapter's up term is added to each expert's hidden values, and its down term acts on their sum.
        up_lora, hidden = shared_adapter(self.up_proj, x), self.up_proj(dispatch(x, routing), routing)
        if self._saving_hidden and hidden.requires_grad:
            with self._saving_hidden(hidden.numel()):
                active = _RecomputedActivation.apply(hidden, weights, routing, activation)
            with _RecomputedActivation.instead_of_saving(active):
                return combine(self.down_proj(active, routing), routing)
        hidden, summed_hidden = activate(hidden, weights, up_lora, routing, activation)
        down_lora = shared_adapter(self.down_proj, summed_hidden)
        return _plus(combine(self.down_proj(hidden, routing), routing), down_lora)

    def _in_chunks(
        self, x: Tensor, weights: Tensor, routing: Routing, context: ForwardContext, activation: Activation
    ) -> Tensor:
        """Take a very long micro-batch in chunks, since its routed tokens would not fit even for one layer."""
        chunks, outputs = (whole.split(EXPERT_CHUNK_TOKENS) for whole in (x, weights, routing.chosen)), []
        for tokens, their_weights, their_experts in zip(*chunks, strict=True):
            inputs = tokens, their_weights, sort_by_expert(their_experts, len(routing.ends)), activation
            outputs.append(context.run(self.routed, *inputs, recomputed_in=context.recompute))
        return torch.cat(outputs)


class _RecomputedActivation(torch.autograd.Function):
    """`activate` for experts without adapters, whose output the next matmul need not keep."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor, routing: Routing, activation: Activation) -> Tensor:
        ctx.save_for_backward(hidden, weights)
        ctx.others = routing, activation
        return activate(hidden, weights, None, routing, activation)[0]

    @staticmethod
    def backward(ctx: Any, dactive: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights = ctx.saved_tensors
        dtotal = dactive.new_zeros(len(weights), dactive.shape[1])
        return *experts.activate_gradients(hidden, weights, None, dactive, dtotal, *ctx.others)[:2], None, None

    @staticmethod
    def instead_of_saving(active: Tensor) -> saved_tensors_hooks:
        """Return a context in which autograd drops this output. Gradient checkpointing would repeat the matmul too."""
        ctx: Any = active.grad_fn
        address = active.data_ptr()

        def unpack(kept: Tensor | None) -> Tensor:
            if kept is not None:
                return kept
            hidden, weights = ctx.saved_tensors
            return activate(hidden, weights, None, *ctx.others)[0]

        return saved_tensors_hooks(lambda x: None if x.data_ptr() == address else x.detach(), unpack)


class _ExpertsWithSharedAdapters(torch.autograd.Function):
    """`Experts.routed` for frozen experts, with its recomputation written by hand.

    The up projection is dequantized only once, the activation is not redone, and each kernel writes FP8 itself if the
    next matmul takes that.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, shift: Tensor | None, routing: Routing, activation: Activation,
        up: Matrix, down: Matrix,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.save_for_backward(x, weights, shift)
        ctx.others, steps = (routing, activation, up, down), fp8 if up.fp8_matmuls else experts
        hidden = up.raw_matmul(steps.dispatch(x, routing), routing.ends)
        active, total = steps.activate(hidden, weights, shift, routing, activation)
        del hidden
        return combine(down.raw_matmul(active, routing.ends), routing), total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, shift), (routing, activation, up, down) = ctx.saved_tensors, ctx.others
        steps = fp8 if up.fp8_matmuls else experts
        dactive = down.raw_matmul(steps.dispatch(dy, routing), routing.ends, backward=True)
        up = up if up.fp8_matmuls or up.dequantizes_in_matmul(x.dtype) else DenseMatrix(up.dense(x.dtype))
        hidden = up.raw_matmul(steps.dispatch(x, routing), routing.ends)
        dhidden, *others = steps.activate_gradients(hidden, weights, shift, dactive, dtotal, routing, activation)
        del hidden, dactive
        return combine(up.raw_matmul(dhidden, routing.ends, backward=True), routing), *others, None, None, None, None


class _ExpertsWithoutAdapters(torch.autograd.Function):
    """`Experts.routed` for frozen experts without adapters.

    No adapter comes between the two matmuls, so they apply the activation themselves. The routing weights act on the
    narrow outputs, as those are summed.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routing: Routing, up: Matrix, down: Matrix, keep: bool) -> Tensor:
        squares = experts.relu_squared_matmul(dispatch(x, routing), up.dense(x.dtype).mT, routing.ends)
        ctx.save_for_backward(squares if keep else x, weights)
        ctx.routing, ctx.matrices, ctx.keep = routing, (up, down), keep
        return experts.weighted_sum(grouped_matmul(squares, down.dense(x.dtype).mT, routing.ends), weights, routing)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (saved, weights), routing, (up, down) = ctx.saved_tensors, ctx.routing, ctx.matrices
        ends = routing.ends
        squares = (
            saved if ctx.keep else experts.relu_squared_matmul(dispatch(saved, routing), up.dense(dy.dtype).mT, ends)
        )
        dhidden, dweights = experts.relu_squared_gradients(dispatch(dy, routing), down.dense(dy.dtype), ends, squares)
        del squares
        dx = experts.weighted_sum(up.raw_matmul(dhidden, ends, backward=True), weights, routing)
        return dx, dweights[routing.positions], None, None, None, None


def _is_frozen_without_adapter(stack: Linear) -> bool:
    return stack.adapter is None and stack.weight.frozen and not stack.weight.fp8_matmuls


def shared_adapter(stack: Linear, x: Tensor) -> Tensor | None:
    """Apply an adapter that all experts share. It is linear and the same for each, so it runs once for a token."""
    return None if stack.adapter is None or stack.adapter.per_expert else stack.adapter(x)


def _plus(y: Tensor, shared: Tensor | None) -> Tensor:
    return y if shared is None else y + shared


def _learns_per_expert(stack: Linear) -> bool:
    return not stack.weight.frozen or (stack.adapter is not None and stack.adapter.per_expert)


@dataclass
class LoadBalancer:
    """Applies the `moe.*` settings during one step. `docs/models.md` has the formulas.

    It works sequence by sequence, so that packing and the layout change nothing.
    """

    settings: MoeSpec
    sequences: int  # in the whole step
    losses: list[Tensor] = field(default_factory=list)  # this process's part of each layer's, for each micro-batch
    loads: dict[Router, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def apply(self, router: Router, scores: Tensor, chosen: Tensor, weights: Tensor, context: ForwardContext) -> Tensor:
        """Return the routing weights, limited to the capacity and carrying the balancing loss into backward."""
        settings, count = self.settings, scores.shape[1]
        is_first_pass = torch.is_grad_enabled() and not context.finished  # a recomputed layer must not count again
        if settings.bias_rate and is_first_pass:
            self.loads[router].append(context.count_routed(chosen, count))
        if settings.capacity:
            weights = weights * _within_capacity(chosen, weights.detach(), count, settings.capacity, context)
        if settings.balance_weight and torch.is_grad_enabled():
            loss = _imbalance(scores, chosen.shape[1], context) / self.sequences
            if is_first_pass:
                self.losses.append(loss.detach())
            weights = _WithAuxiliaryLoss.apply(weights, settings.balance_weight * loss)
        return weights

    def update_biases(self, all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Move each router's bias towards an even load. `all_reduce` sums over the processes with these layers."""
        if not self.loads:
            return
        loads = all_reduce(torch.stack([torch.stack(counts).sum(0) for counts in self.loads.values()]))
        for router, load in zip(self.loads, loads, strict=True):
            direction = (load.sum() - load * len(load)).sign()  # in whole numbers, so that a tie is exact
            router.e_score_correction_bias.add_(direction * self.settings.bias_rate)


def _imbalance(scores: Tensor, top_k: int, context: ForwardContext) -> Tensor:
    """Return the balancing loss, summed over sequences. An evenly routed one gives 1, and the bias plays no part."""
    sequences, count = context.sequences, scores.shape[1]
    best = context.gather_tokens(scores.detach().topk(top_k, sorted=False).indices)
    loads = scores.new_zeros(len(sequences) * count)
    loads.scatter_add_(0, _queue_numbers(best, count, context), scores.new_ones(best.numel()))
    loads = loads.view(-1, count) * (count / top_k / sequences.cu_seqlens.diff().float().square())[:, None]
    shares = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    return (shares * loads[sequences.seq_idx[context.local]])[: context.unpadded].sum()


def _within_capacity(chosen: Tensor, weights: Tensor, count: int, factor: float, context: ForwardContext) -> Tensor:
    """Return whether each choice is among the heaviest that its sequence sends to that expert."""
    top_k = chosen.shape[1]
    order = context.gather_tokens(weights).flatten().argsort(descending=True, stable=True)
    queues, within = _queue_numbers(context.gather_tokens(chosen), count, context)[order].sort(stable=True)
    ranks = torch.arange(len(queues), device=queues.device) - torch.searchsorted(queues, queues)
    limits = (context.sequences.cu_seqlens.diff().double() * top_k / count * factor).ceil()
    kept = torch.empty_like(ranks, dtype=torch.bool).scatter_(0, order[within], ranks < limits[queues // count])
    return kept.view(-1, top_k)[context.local]


def _queue_numbers(chosen: Tensor, count: int, context: ForwardContext) -> Tensor:
    """Give each pair of a sequence and an expert its own number."""
    return (chosen + count * context.sequences.seq_idx[:, None]).flatten()


class _WithAuxiliaryLoss(torch.autograd.Function):
    """Returns its first input, and adds the second to the loss. A pipeline's earlier stages have no other way to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy, dy.new_ones(())
