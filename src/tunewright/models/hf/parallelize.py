"""Cutting a transformers model that has no weights yet down to one process's part of it."""

from collections.abc import Sequence

from torch import nn

from tunewright.distributed import ep
from tunewright.distributed.fsdp import ModelSplit
from tunewright.distributed.mesh import Meshes, Split
from tunewright.models.hf.experts import find_experts


def split(layers: Sequence[nn.Module], meshes: Meshes) -> ModelSplit:
    """Apply expert parallelism to the layers of a family that runs packed. FSDP2 then shards what is left.

    Only the stacks are divided. The experts' biases are small, and stay with the rest of their layer.
    """
    splits: dict[nn.Module, Split] = {}
    for layer in layers if meshes.layout.ep > 1 else ():
        for module in find_experts(layer).values():
            splits |= ep.split_experts(module, "routed", meshes.ep)
    return ModelSplit(splits, prefetch_order=layers)
