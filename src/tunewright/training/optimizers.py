"""Adam or AdamW over whatever part of the trained tensors a process holds."""

from collections import defaultdict

import torch
from torch import Tensor

from tunewright.config.spec import Spec, TrainSpec
from tunewright.distributed.held import sum_gradients
from tunewright.distributed.placement import Placement


def adam(placement: Placement, train: TrainSpec) -> torch.optim.Optimizer:
    """Vectors, such as norms and biases, do not decay. One fused call takes only tensors that are sharded alike."""
    alike: dict[tuple[bool, object], list[Tensor]] = defaultdict(list)
    for held in placement.trained.values():
        alike[held.parameter.dim() > 1, getattr(held.parameter, "device_mesh", None)].append(held.parameter)
    groups = [{"params": some, "weight_decay": train.weight_decay * decays} for (decays, _), some in alike.items()]
    kind = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return kind(groups or [{"params": []}], train.lr, (train.beta1, train.beta2), fused=True)


def finish_gradients(placement: Placement, spec: Spec) -> Tensor:
    """Sum them over their copies, and clip them. Returns the whole job's norm, from before the clipping."""
    tensors, max_norm = placement.trained.values(), spec.train.max_grad_norm
    sum_gradients(tensors, getattr(torch, spec.parallel.reduce_dtype))
    own = torch.nn.utils.get_total_norm([held.gradient for held in tensors if held.first])
    norm = placement.passes.total(own.to(placement.model.device, torch.float64).square()).sqrt().float()
    if max_norm and tensors:
        torch._foreach_mul_([held.gradient for held in tensors], (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
