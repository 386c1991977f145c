"""Keeping the experts' loads even in training. `docs/recipes.md` has the formulas."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tunewright.config.spec import MoeSpec

if TYPE_CHECKING:
    from tunewright.models.nemotron_h.stream import Stream


@dataclass
class Balancer:
    """For one step. All that it does is by document, so that packing and layout change nothing."""

    settings: MoeSpec
    documents: int  # in the whole step
    losses: list[Tensor] = field(default_factory=list)  # this process's part of each layer's, for each pack
    loads: dict[nn.Module, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by router

    def in_turn(self, scores: Tensor, each: int, stream: "Stream") -> Tensor:
        """Tokens take the experts in turn, whatever their scores."""
        turns = torch.arange(stream.own.start * each, stream.own.stop * each, device=scores.device)
        return turns.view(-1, each) % scores.shape[1]

    def apply(self, router: nn.Module, scores: Tensor, chosen: Tensor, weights: Tensor, stream: "Stream") -> Tensor:
        """Returns the routing weights, which now carry the balancing loss into the backward pass."""
        settings, experts = self.settings, scores.shape[1]
        counts = torch.is_grad_enabled() and not stream.finished  # once, though a layer may be recomputed
        if settings.bias_rate and counts:
            self.loads[router].append(stream.loads(chosen, experts))
        if settings.capacity:
            weights = weights * _within_capacity(chosen, weights.detach(), experts, settings.capacity, stream)
        if settings.balance_weight and torch.is_grad_enabled():
            loss = _imbalance(scores, chosen.shape[1], stream) / self.documents
            self.losses += [loss.detach()] if counts else []
            weights = _WithLoss.apply(weights, settings.balance_weight * loss)
        return weights


def _imbalance(scores: Tensor, each: int, stream: "Stream") -> Tensor:
    """Summed over the documents, of which an evenly routed one gives 1. The bias plays no part in it."""
    documents, experts = stream.documents, scores.shape[1]
    best = stream.whole(scores.detach().topk(each, sorted=False).indices)
    counts = scores.new_zeros(len(documents) * experts)
    counts.scatter_add_(0, _by_document(best, experts, stream), scores.new_ones(best.numel()))
    counts = counts.view(-1, experts) * (experts / each / documents.bounds.diff().float().square())[:, None]
    shares = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    return (shares * counts[documents.owner[stream.own]])[: stream.real].sum()


def _within_capacity(chosen: Tensor, weights: Tensor, experts: int, factor: float, stream: "Stream") -> Tensor:
    """Whether each choice is among the heaviest that its document sends to that expert."""
    each, documents = chosen.shape[1], stream.documents
    order = stream.whole(weights).flatten().argsort(descending=True, stable=True)
    queues, within = _by_document(stream.whole(chosen), experts, stream)[order].sort(stable=True)
    places = torch.arange(len(queues), device=queues.device) - torch.searchsorted(queues, queues)
    limits = (documents.bounds.diff().double() * each / experts * factor).ceil()
    kept = torch.empty_like(places, dtype=torch.bool).scatter_(0, order[within], places < limits[queues // experts])
    return kept.view(-1, each)[stream.own]


def _by_document(chosen: Tensor, experts: int, stream: "Stream") -> Tensor:
    """A number for each pair of a document and an expert."""
    return (chosen + experts * stream.documents.owner[:, None]).flatten()


class _WithLoss(torch.autograd.Function):
    """Returns its first input, and adds the second to the loss. A pipeline's earlier stages have no other way to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy, dy.new_ones(())
