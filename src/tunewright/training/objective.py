"""The supervised loss of a batch, which does not depend on how the batch is cut into packs or spread over processes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch
from tunewright.distributed.passes import Passes
from tunewright.kernels.loss import summed_cross_entropy
from tunewright.models.protocol import Model, Output

Term = Callable[[int, Tensor], Tensor]  # a numbered pack's part of a loss, from what the head takes


@dataclass(frozen=True)
class Losses:
    """Reading a loss waits for the GPU, so whatever else is to run there is best queued first."""

    means: Tensor  # over the batch's supervised tokens: for the next token, then for each depth of MTP
    supervised_tokens: int
    expert_loads: Tensor | None
    figures: dict[str, Tensor] = field(default_factory=dict)  # an objective's own, for the event
    pairs: int = 0  # if there are any, the loss and the figures are means over them

    @property
    def weight(self) -> int:
        """In a mean over several batches."""
        return self.pairs or self.supervised_tokens

    @property
    def fields(self) -> dict[str, float]:
        return {"loss": self.loss} | {name: figure.item() for name, figure in self.figures.items()}

    @property
    def loss(self) -> float:
        return self.means[0].item()

    @property
    def mtp_loss(self) -> float | None:
        ahead = self.means[1:].tolist()
        return sum(ahead) / len(ahead) if ahead else None


Supervise = Callable[[Sequence[MicroBatch], Term | None], Losses]  # `run_batch`, for a job's model and MTP
Survey = Callable[[Iterable[Sequence[Example]], Callable[[Sequence[Example], Sequence[MicroBatch]], None]], None]


class Objective:
    """Imitating the supervised tokens. Other objectives put a term of their own in place of that loss."""

    def begin(self, batches: Iterable[Sequence[Example]], survey: Survey) -> None:
        """Before a run's first step. `survey` calls a function on each batch and its packs, without gradients."""

    def losses(self, rows: Sequence[Example], packs: Sequence[MicroBatch], supervise: Supervise) -> Losses:
        """`rows` are the whole job's, and `packs` this process's."""
        return supervise(packs, None)


def run_batch(
    model: Model | Passes,
    packs: Sequence[MicroBatch],
    mtp_weight: float = 0.0,
    mtp_depth: int = 0,
    term: Term | None = None,
) -> Losses:
    """Where gradients are enabled, those of loss + mtp_weight * mtp_loss are accumulated, a pack at a time."""
    passes = model if isinstance(model, Passes) else Passes(model)
    depth, device = mtp_depth if mtp_weight else 0, passes.model.device
    send = partial(Tensor.to, device=device, non_blocking=True)
    targets = [[[*map(send, pack.targets(1 + d, passes.scored(pack)))] for d in range(1 + depth)] for pack in packs]
    own = [sum(len(ids) for _, ids in of_depth) for of_depth in zip(*targets, strict=True)]
    counts = passes.total(send(torch.tensor(own))).clamp(min=1).tolist()
    weights = send(torch.tensor([1.0, *[mtp_weight / max(1, depth)] * depth]))
    totals = torch.zeros_like(weights)

    def loss(number: int, output: Output) -> Tensor:
        terms, head = zip((output.hidden, *output.lookahead), targets[number], counts, strict=True), passes.model.logits
        means = torch.stack(
            [
                term(number, h) if term and d == 0 else summed_cross_entropy(h.index_select(0, at), ids, head) / n
                for d, (h, (at, ids), n) in enumerate(terms)
            ]
        )
        totals.add_(means.detach())
        return (means * weights).sum()

    loads = passes.run(packs, depth, loss)
    return Losses(passes.total(totals), counts[0], loads)
