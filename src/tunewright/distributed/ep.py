"""Expert parallelism: each process holds some of a layer's experts, and tokens travel to theirs."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from tunewright.distributed.mesh import Split, all_to_all
from tunewright.kernels.experts import RELU_SQUARED, Activation, Routing, combine, dispatch, sort_by_expert
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.moe import Experts


def split_experts(parent: nn.Module, name: str, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    """Prepare a module's `Experts`, which has no weights yet, and return how its stacks are divided."""
    experts = ParallelExperts(getattr(parent, name), mesh)
    parent.set_submodule(name, experts)
    return dict.fromkeys([experts.up_proj, experts.down_proj], Split(mesh))


class ParallelExperts(Experts):
    """To the experts in this process, each routed token that arrives is a token that chose just one of them."""

    exchanges_tokens = True

    def __init__(self, whole: Experts, mesh: DeviceMesh) -> None:
        nn.Module.__init__(self)
        self.up_proj, self.down_proj, self.mesh = whole.up_proj, whole.down_proj, mesh

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        routing: Routing,
        context: ForwardContext,
        activation: Activation = RELU_SQUARED,
    ) -> Tensor:
        """The activation's bias is that of all the experts. Every process must give the same `context.recompute`."""
        leaving = routing.ends.diff(prepend=routing.ends.new_zeros(1)).view(self.mesh.size(), -1)
        arriving = all_to_all(leaving, self.mesh)  # [process, local expert]
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        local_experts = torch.arange(leaving.shape[1], device=x.device).repeat(self.mesh.size())
        chosen = local_experts.repeat_interleave(arriving.flatten(), output_size=sum(received))[:, None]
        if activation.bias is not None:
            activation = replace(activation, bias=activation.bias.chunk(self.mesh.size())[self.mesh.get_local_rank()])
        # The routed tokens are many times the size of the input, so their exchange is recomputed too.
        inputs = x, weights, routing, activation, chosen, sent, received
        return context.run(self._exchange, *inputs, recomputed_in="selective")

    def _exchange(
        self, x: Tensor, weights: Tensor, routing: Routing, activation: Activation,
        chosen: Tensor, sent: list[int], received: list[int],
    ) -> Tensor:  # fmt: skip
        tokens = all_to_all(dispatch(x, routing), self.mesh, sent, received)
        weights = all_to_all(weights.flatten().index_select(0, routing.choices), self.mesh, sent, received)[:, None]
        if not len(tokens):  # the kernels take no empty input, and the gradients must still be made
            tokens, weights, chosen = (F.pad(empty, (0, 0, 0, 1)) for empty in (tokens, weights, chosen))
        outputs = self.routed(tokens, weights, sort_by_expert(chosen, self.up_proj.weight.shape[0]), activation)
        return combine(all_to_all(outputs[: sum(received)], self.mesh, received, sent), routing)
