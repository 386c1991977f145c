"""Cutting a Nemotron-H, which has no weights yet, down to one process's part of it."""

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from torch import Tensor, nn

from tunewright.distributed.context import ContextStream, SequenceStream
from tunewright.distributed.experts import SplitExperts
from tunewright.distributed.meshes import Meshes
from tunewright.distributed.tensor import Split, split_mixer
from tunewright.models.nemotron_h.language import Block
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.nemotron_h.moe import Moe


@dataclass(frozen=True)
class Splits:
    """By default, nothing is split."""

    of: dict[nn.Module, Split] = field(default_factory=dict)  # for the weights that each module itself has
    twinned: nn.Module | None = None  # what the first and last stages both hold
    experts_elsewhere: tuple[int, int] = (0, 0)  # layers with experts before this stage, and after it


class Elsewhere(nn.Module):
    """Keeps the place of a layer that another stage holds."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


def split(model: NemotronH, meshes: Meshes) -> Splits:
    layout, config = meshes.layout, model.architecture.language
    edges, stage = [0, *accumulate(layout.stages or [model.layer_count])], meshes.pp.get_local_rank()
    start, stop = edges[stage : stage + 2]
    twinned = model.embeddings if model.has_mtp and meshes.is_first != meshes.is_last else None
    _keep_stage(model, range(start, stop), meshes)

    splits: dict[nn.Module, Split] = {}
    for block in (block for block in model.blocks() if isinstance(block, Block)):
        if layout.tp > 1:
            splits.update(split_mixer(block.mixer, meshes.tp))
        if layout.ep > 1 and isinstance(block.mixer, Moe):
            experts = block.mixer.experts = SplitExperts(config, meshes.ep)
            splits |= dict.fromkeys([experts.up_proj, experts.down_proj], Split(meshes.ep))
    model.new_stream = partial(ContextStream if layout.cp > 1 else SequenceStream, tp=meshes.tp, cp=meshes.cp)
    return Splits(splits, twinned, (config.layers[:start].count("moe"), config.layers[stop:].count("moe")))


def _keep_stage(model: NemotronH, layers: range, meshes: Meshes) -> None:
    """The first stage has the tower. The last has the head, and the MTP block with the embeddings that it needs."""
    for layer in set(range(model.layer_count)).difference(layers):
        model.backbone.layers[layer] = Elsewhere()
    elsewhere = [] if meshes.is_last else ["backbone.norm_f", "lm_head"]
    elsewhere += [] if meshes.is_first or (meshes.is_last and model.has_mtp) else ["backbone.embeddings"]
    for path in elsewhere:
        model.set_submodule(path, Elsewhere())
    if not meshes.is_first:
        model.tower = model.projector = None
    if not meshes.is_last:
        model.mtp = None
