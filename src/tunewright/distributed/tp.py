"""Tensor parallelism: each process holds some of a layer's heads or channels, and applies them to all the tokens.

Between the layers the tokens are divided, which is sequence parallelism. The `split_*` functions prepare a layer that
has no weights yet, and return how each of its modules' weights are divided.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tunewright.distributed import mesh as collectives
from tunewright.distributed.mesh import INPUTS, OUTPUTS, Split
from tunewright.models.common.layers import Attention, Mlp


def split_mlp(mlp: Mlp, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    add_collectives(mlp.up_proj, mlp.down_proj, mesh)
    return {mlp.up_proj: Split(mesh, OUTPUTS), mlp.down_proj: Split(mesh, INPUTS)}


def split_attention(attention: Attention, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    """If there are too few key heads to divide, every process computes them all and picks those that it needs."""
    splits: dict[nn.Module, Split] = {attention.q_proj: Split(mesh, OUTPUTS), attention.o_proj: Split(mesh, INPUTS)}
    heads, kv_heads = (layer.weight.shape[0] // attention.head_dim for layer in (attention.q_proj, attention.k_proj))
    for layer in attention.k_proj, attention.v_proj:
        if kv_heads % mesh.size() == 0:
            splits[layer] = Split(mesh, OUTPUTS)
        else:
            needed = torch.arange(heads).chunk(mesh.size())[mesh.get_local_rank()] // (heads // kv_heads)
            layer.register_forward_hook(partial(_pick_heads, needed.to(mesh.device_type), kv_heads))
    add_collectives(attention, attention.o_proj, mesh)
    return splits


def add_collectives(first: nn.Module, last: nn.Module, mesh: DeviceMesh) -> None:
    """Gather the tokens before `first`, and sum and scatter them after `last`."""
    first.register_forward_pre_hook(lambda _, inputs: (collectives.all_gather(inputs[0], mesh), *inputs[1:]))
    last.register_forward_hook(lambda _, inputs, output: collectives.reduce_scatter(output, mesh))


def _pick_heads(needed: Tensor, heads: int, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.unflatten(1, (heads, -1)).index_select(1, needed).flatten(1)
