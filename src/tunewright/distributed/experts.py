"""Expert parallelism: each process holds some of a layer's experts, and tokens travel to theirs."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from tunewright.config.architecture import Language
from tunewright.distributed.exchange import trade
from tunewright.kernels.experts import Routing, combine, dispatch, sort_by_expert
from tunewright.models.nemotron_h.moe import Experts
from tunewright.models.nemotron_h.stream import Stream


class SplitExperts(Experts):
    """A row that arrives is, to the experts here, a token that chose one of them."""

    def __init__(self, config: Language, ep: DeviceMesh) -> None:
        super().__init__(config)
        self.ep = ep

    def forward(self, x: Tensor, weights: Tensor, routing: Routing, stream: Stream) -> Tensor:
        leaving = routing.ends.diff(prepend=routing.ends.new_zeros(1)).view(self.ep.size(), -1)
        arriving = trade(leaving, self.ep)  # [process, expert here]
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        count = leaving.shape[1]
        experts = torch.arange(count, device=x.device).repeat(self.ep.size())
        chosen = experts.repeat_interleave(arriving.flatten(), output_size=sum(received))[:, None]
        # The rows are many times the size of their tokens, so it is the journey too that is made again.
        return stream.run(self._visit, x, weights, routing, chosen, sent, received, recomputed_in="selective")

    def _visit(
        self, x: Tensor, weights: Tensor, routing: Routing, chosen: Tensor, sent: list[int], received: list[int]
    ) -> Tensor:
        rows = trade(dispatch(x, routing), self.ep, sent, received)
        weights = trade(weights.flatten().index_select(0, routing.choices), self.ep, sent, received)[:, None]
        if not len(rows):  # the kernels take no empty input, and the gradients must still be made
            rows, weights, chosen = (F.pad(empty, (0, 0, 0, 1)) for empty in (rows, weights, chosen))
        answers = self.routed(rows, weights, sort_by_expert(chosen, self.up_proj.weight.shape[0]))
        return combine(trade(answers[: sum(received)], self.ep, received, sent), routing)
