"""Tensor parallelism: each process holds some of a layer's heads or channels, and applies them to all the tokens.

Between the layers the tokens are divided, which is sequence parallelism. The `split_*` functions prepare a layer that
has no weights yet, and return how each of its modules' weights are divided.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tunewright.distributed import mesh as collectives
from tunewright.distributed.mesh import INPUTS, OUTPUTS, Split
from tunewright.models.common.layers import Attention, Linear, Mlp


def split_mlp(mlp: Mlp, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    add_collectives(mlp, mlp.down_proj, mesh)
    return {mlp.up_proj: Split(mesh, OUTPUTS), mlp.down_proj: Split(mesh, INPUTS)}


def split_attention(attention: Attention, mesh: DeviceMesh) -> dict[nn.Module, Split]:
    splits, needed = split_heads(attention, mesh)
    if needed is not None:
        for layer in attention.k_proj, attention.v_proj:
            layer.register_forward_hook(partial(_pick_heads, needed, attention.head_dim))
    add_collectives(attention, attention.o_proj, mesh)
    return splits


def split_heads(attention: Any, mesh: DeviceMesh) -> tuple[dict[nn.Module, Split], Tensor | None]:
    """If the key heads cannot be divided, every process computes them all. Then return each local query head's too."""
    splits: dict[nn.Module, Split] = {attention.q_proj: Split(mesh, OUTPUTS), attention.o_proj: Split(mesh, INPUTS)}
    heads, kv_heads = (layer.weight.shape[0] // attention.head_dim for layer in (attention.q_proj, attention.k_proj))
    if kv_heads % mesh.size() == 0:
        return splits | dict.fromkeys([attention.k_proj, attention.v_proj], Split(mesh, OUTPUTS)), None
    needed = torch.arange(heads).chunk(mesh.size())[mesh.get_local_rank()] // (heads // kv_heads)
    return splits, needed.to(mesh.device_type)


def add_collectives(mixer: nn.Module, last: Linear, mesh: DeviceMesh) -> None:
    """Gather the tokens before a mixer, and sum and scatter them after it. Both stay outside its CUDA graph."""
    mixer.register_forward_pre_hook(lambda _, inputs: (collectives.all_gather(inputs[0], mesh), *inputs[1:]))
    scatter_after(mixer, last, mesh)


def scatter_after(module: nn.Module, last: Linear, mesh: DeviceMesh) -> None:
    """Sum and scatter a module's output. The bias of its `last` layer is added only then, so that it counts once."""

    def scatter(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        y = collectives.reduce_scatter(output, mesh)
        return y if last.bias is None else y + last.bias.to(y.dtype)

    last.adds_bias = False
    module.register_forward_hook(scatter)


def _pick_heads(needed: Tensor, head_dim: int, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.unflatten(1, (-1, head_dim)).index_select(1, needed).flatten(1)
