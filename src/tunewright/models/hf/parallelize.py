"""Cutting a transformers model that has no weights yet down to one process's part of it."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tunewright.distributed import cp, ep, tp
from tunewright.distributed import mesh as collectives
from tunewright.distributed.fsdp import ModelSplit
from tunewright.distributed.mesh import INPUTS, OUTPUTS, Meshes, Split
from tunewright.models.hf.layers import CurrentPass, find_experts


def split(layers: Sequence[nn.Module], current: CurrentPass, meshes: Meshes) -> ModelSplit:
    """Apply tensor or expert parallelism to the layers of a family that runs packed. FSDP2 then shards what is left.

    Of the experts, only the stacks are divided. Their biases are small, and stay with the rest of their layer.
    """
    splits: dict[nn.Module, Split] = {}
    for layer in layers:
        if meshes.layout.tp > 1:
            splits |= _split_attention(layer.self_attn, meshes.tp) | _split_mlp(layer.mlp, meshes.tp)
        for module in find_experts(layer).values() if meshes.layout.ep > 1 else ():
            splits |= ep.split_experts(module, "routed", meshes.ep)
    current.new_context = cp.context_for(meshes)
    return ModelSplit(splits, prefetch_order=layers)


def _split_attention(attention: Any, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    def gather(_: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return inputs, named | {"hidden_states": collectives.all_gather(named["hidden_states"].squeeze(0), mesh)[None]}

    splits, attention.needed_keys = tp.split_heads(attention, mesh)
    attention.local_heads //= mesh.size()
    attention.register_forward_pre_hook(gather, with_kwargs=True)
    tp.scatter_after(attention.o_proj, attention.o_proj, mesh)
    return splits


def _split_mlp(mlp: Any, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    """The exchanges are outside the MLP, so selective recomputation does not repeat them."""
    mlp.register_forward_pre_hook(lambda _, inputs: collectives.all_gather(inputs[0].squeeze(0), mesh))
    tp.scatter_after(mlp, mlp.down_proj, mesh)
    return dict.fromkeys([mlp.gate_proj, mlp.up_proj], Split(mesh, OUTPUTS)) | {mlp.down_proj: Split(mesh, INPUTS)}
