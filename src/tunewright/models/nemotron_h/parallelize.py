"""Cutting a Nemotron-H that has no weights yet down to one process's part of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tunewright.distributed import cp, ep, pp, tp
from tunewright.distributed.fsdp import ModelSplit
from tunewright.distributed.mesh import INPUTS, OUTPUTS, Meshes, Split
from tunewright.models.common.layers import Attention, Mlp, ResidualLayer
from tunewright.models.common.moe import Moe
from tunewright.models.nemotron_h.layers import Mamba

if TYPE_CHECKING:
    from tunewright.models.nemotron_h.model import NemotronH


def split(model: NemotronH, meshes: Meshes) -> ModelSplit:
    """Apply pipeline, tensor, expert and context parallelism, in that order. FSDP2 then shards what is left."""
    layout, config = meshes.layout, model.architecture.language
    own_layers = pp.stage_layers(meshes, model.layer_count)
    needs_embeddings_twice = model.has_mtp and meshes.is_first != meshes.is_last
    shared = model.embeddings if needs_embeddings_twice else None
    _keep_stage(model, own_layers, meshes)

    splits: dict[nn.Module, Split] = {}
    for mixer in [layer.mixer for layer in model.modules() if isinstance(layer, ResidualLayer)]:
        if layout.tp > 1 and isinstance(mixer, Mamba):
            splits |= _split_mamba(mixer, meshes.tp)
        elif layout.tp > 1 and isinstance(mixer, Attention):
            splits |= tp.split_attention(mixer, meshes.tp)
        elif layout.tp > 1 and isinstance(mixer, Mlp):
            splits |= tp.split_mlp(mixer, meshes.tp)
        elif layout.ep > 1 and isinstance(mixer, Moe):  # under tensor parallelism it just takes the local tokens
            splits |= ep.split_experts(mixer, "experts", meshes.ep)
    model.new_context = cp.context_for(meshes)
    before, after = config.layers[: own_layers.start], config.layers[own_layers.stop :]
    return ModelSplit(
        splits,
        shared_by_ends=shared,
        prefetch_order=list(model.backbone.layers),
        moe_layers_elsewhere=(before.count("moe"), after.count("moe")),
    )


def _keep_stage(model: NemotronH, own_layers: range, meshes: Meshes) -> None:
    """The first stage keeps the vision encoder. The last keeps the head, and the MTP block with its embeddings."""
    for number in set(range(model.layer_count)).difference(own_layers):
        model.backbone.layers[number] = pp.OtherStage()
    if not (meshes.is_first or (meshes.is_last and model.has_mtp)):
        model.set_submodule("backbone.embeddings", pp.OtherStage())
    if not meshes.is_first:
        model.vision_encoder = model.projector = None
    if not meshes.is_last:
        model.set_submodule("backbone.norm_f", pp.OtherStage())
        model.set_submodule("lm_head", pp.OtherStage())
        model.mtp = None


def _split_mamba(mamba: Mamba, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    """Give each process whole groups of heads, since a group shares its B, its C and its norm."""
    config = mamba.config
    xbc = config.mamba_width, *[config.n_groups * config.ssm_state_size] * 2
    heads, mamba.norm.groups = config.mamba_num_heads // mesh.size(), config.n_groups // mesh.size()
    mamba.config = config.model_copy(update={"mamba_num_heads": heads, "n_groups": mamba.norm.groups})
    tp.add_collectives(mamba, mamba.out_proj, mesh)
    return {
        mamba.in_proj: Split(mesh, OUTPUTS, (config.mamba_width, *xbc, config.mamba_num_heads)),
        mamba.conv1d: Split(mesh, sections=xbc),
        mamba: Split(mesh),
        mamba.norm: Split(mesh),
        mamba.out_proj: Split(mesh, INPUTS),
    }
