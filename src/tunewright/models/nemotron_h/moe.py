"""The mixture of experts, with or without a latent space."""

import torch
from torch import Tensor, nn

from tunewright.kernels.experts import Routing, activate, combine, dispatch, router_logits, sort_by_expert
from tunewright.models.layers import Linear, frozen
from tunewright.models.nemotron_h.mixers import Mlp
from tunewright.models.nemotron_h.stream import Stream
from tunewright.spec.architecture import Language


class Router(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        self.config = config
        self.weight = frozen(config.n_routed_experts, config.hidden_size)
        self.e_score_correction_bias = frozen(config.n_routed_experts, dtype=torch.float32)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their float32 weights."""
        scores = router_logits(hidden, self.weight).sigmoid()
        chosen = self.choose(scores.detach())
        weights = scores.gather(1, chosen)
        if self.config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self.config.routed_scaling_factor

    def choose(self, scores: Tensor) -> Tensor:
        """The bias steers the choice, but not the weights."""
        return (scores + self.e_score_correction_bias).topk(self.config.num_experts_per_tok, sorted=False).indices


class Experts(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        width, inner, count = config.expert_width, config.moe_intermediate_size, config.n_routed_experts
        self.up_proj = Linear(width, inner, experts=count, packable=True)
        self.down_proj = Linear(inner, width, experts=count, packable=True)

    def forward(self, x: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        """Routing weights act before the down projection, so backward never needs that product again."""
        shift = _shared_term(self.up_proj, x)
        active, total = activate(self.up_proj(dispatch(x, routing), routing.ends), weights, shift, routing)
        shared = _shared_term(self.down_proj, total)
        y = combine(self.down_proj(active, routing.ends), routing)
        return y if shared is None else y + shared


def _shared_term(stack: Linear, x: Tensor) -> Tensor | None:
    """An adapter that all experts share is linear and the same for each, so it runs once a token."""
    return None if stack.adapter is None or stack.adapter.per_expert else stack.adapter(x)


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
        chosen, weights = self.gate(hidden)
        counted = chosen[: stream.tokens].flatten()
        stream.expert_loads[self] = chosen.new_zeros(self.count).scatter_add_(0, counted, torch.ones_like(counted))
        routing = sort_by_expert(chosen, self.count)
        routed = stream.run(self.experts, self.fc1_latent_proj(hidden), weights, routing, recomputed_in="selective")
        return self.fc2_latent_proj(routed) + self.shared_experts(hidden, stream)
