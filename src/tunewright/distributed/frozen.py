"""Loading a model that only runs forward, as a teacher does."""

import torch

from tunewright.config.spec import Spec, WeightFormat
from tunewright.distributed.meshes import Meshes
from tunewright.distributed.passes import Passes, SpreadPasses
from tunewright.distributed.pipeline import PipelinePasses
from tunewright.distributed.sharding import Root, Sharder
from tunewright.distributed.splitting import Splits, split
from tunewright.distributed.world import World
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.protocol import Model
from tunewright.plan.layout import Layout


def place_frozen(
    model: Model, spec: Spec, layout: Layout, storage: WeightFormat, device: torch.device, world: World
) -> Passes:
    """`spec` is the resolved job's."""
    dtype = getattr(torch, spec.train.dtype)
    if world.size == 1:
        model.load(storage, dtype, device)
        return Passes(model.eval())
    model.outline(storage, dtype, device)
    meshes, root = Meshes(layout, device), Root(model.eval())
    splits = split(model, meshes) if isinstance(model, NemotronH) else Splits()
    sharder = Sharder(model, meshes, splits, storage, (), spec.parallel)
    for unit, slots in sharder.units(root):
        sharder.load(unit, slots)
        world.advance()
    sharder.overlap()
    root(model.check)
    root.release()
    return (PipelinePasses if layout.pp > 1 else SpreadPasses)(root, meshes, splits, world)
