"""What a step does about its experts' loads, once all its packs have run."""

import torch

from tunewright.config.spec import MoeSpec, Spec
from tunewright.distributed.passes import Passes
from tunewright.models.nemotron_h.balancing import Balancer
from tunewright.models.nemotron_h.model import NemotronH


def begin(passes: Passes, settings: MoeSpec, documents: int) -> None:
    if isinstance(passes.model, NemotronH) and settings != MoeSpec():
        passes.model.balancer = Balancer(settings, documents)


def finish(passes: Passes, spec: Spec) -> dict[str, float]:
    """Move each router's bias towards an even load. Returns the step event's fields."""
    model = passes.model
    if not (isinstance(model, NemotronH) and (balancer := model.balancer)):
        return {}
    model.balancer = None
    if balancer.loads:
        loads = passes.stage_total(torch.stack([torch.stack(counts).sum(0) for counts in balancer.loads.values()]))
        for router, load in zip(balancer.loads, loads, strict=True):
            towards = (load.sum() - load * len(load)).sign()  # in whole numbers, so that a tie is exact
            router.get_parameter("e_score_correction_bias").add_(towards * spec.moe.bias_rate)
    if not spec.moe.balance_weight:
        return {}
    config, depth = model.architecture.language, spec.train.mtp_depth if spec.train.mtp_weight else 0
    total = passes.total(torch.stack([torch.zeros((), device=model.device), *balancer.losses]).sum())
    return {"balance_loss": total.item() / (config.layers + depth * config.mtp_layers).count("moe")}
