"""Tensor parallelism: a group's processes each hold some of a mixer's heads or channels, for all the group's tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tunewright.distributed.exchange import gather, scatter_sum
from tunewright.models.nemotron_h.mixers import Attention, Mamba, Mlp
from tunewright.weights.cut import ShardSpec

ROWS, COLUMNS = -2, -1


@dataclass(frozen=True)
class Split:
    """How a group divides a module's weights: along an axis of sections, each of which it divides evenly."""

    group: DeviceMesh
    axis: int = 0  # a matrix's is ROWS or COLUMNS
    sections: tuple[int, ...] = ()  # by default, one

    def cut(self, shape: tuple[int, ...]) -> ShardSpec:
        sections, rank, count = self.sections or (shape[self.axis],), self.group.get_local_rank(), self.group.size()
        runs = [
            range(start + size * rank // count, start + size * (rank + 1) // count)
            for start, size in zip(accumulate(sections, initial=0), sections, strict=False)
        ]
        return ShardSpec.all_of(shape).along(self.axis, runs)


def split_mixer(mixer: nn.Module, tp: DeviceMesh) -> Iterator[tuple[nn.Module, Split]]:
    """Prepare a mixer, which has no weights yet, to hold its part of them. A mixture of experts stays whole, and
    takes only this process's tokens."""
    if isinstance(mixer, Mamba):
        yield from _split_mamba(mixer, tp)
        _enclose(mixer.in_proj, mixer.out_proj, tp)
    elif isinstance(mixer, Attention):
        yield from _split_attention(mixer, tp)
        _enclose(mixer, mixer.o_proj, tp)
    elif isinstance(mixer, Mlp):
        yield mixer.up_proj, Split(tp, ROWS)
        yield mixer.down_proj, Split(tp, COLUMNS)
        _enclose(mixer.up_proj, mixer.down_proj, tp)


def _enclose(first: nn.Module, last: nn.Module, tp: DeviceMesh) -> None:
    first.register_forward_pre_hook(lambda _, inputs: (gather(inputs[0], tp), *inputs[1:]))
    last.register_forward_hook(lambda _, inputs, output: scatter_sum(output, tp))


def _split_mamba(mamba: Mamba, tp: DeviceMesh) -> Iterator[tuple[nn.Module, Split]]:
    """Whole groups of heads, since a group shares its B, its C and its norm."""
    config = mamba.config
    xbc = config.mamba_width, *[config.n_groups * config.ssm_state_size] * 2
    yield mamba.in_proj, Split(tp, ROWS, (config.mamba_width, *xbc, config.mamba_num_heads))
    yield mamba.conv1d, Split(tp, sections=xbc)
    yield mamba, Split(tp)
    yield mamba.norm, Split(tp)
    yield mamba.out_proj, Split(tp, COLUMNS)
    heads, mamba.norm.groups = config.mamba_num_heads // tp.size(), config.n_groups // tp.size()
    mamba.config = config.model_copy(update={"mamba_num_heads": heads, "n_groups": mamba.norm.groups})


def _split_attention(attention: Attention, tp: DeviceMesh) -> Iterator[tuple[nn.Module, Split]]:
    """Too few key heads to divide are all computed, and each query head here then takes its own."""
    yield attention.q_proj, Split(tp, ROWS)
    yield attention.o_proj, Split(tp, COLUMNS)
    queries, keys = (layer.weight.shape[0] // attention.head_dim for layer in (attention.q_proj, attention.k_proj))
    for layer in attention.k_proj, attention.v_proj:
        if keys % tp.size() == 0:
            yield layer, Split(tp, ROWS)
        else:
            own = torch.arange(queries).chunk(tp.size())[tp.get_local_rank()] // (queries // keys)
            layer.register_forward_hook(partial(_take_heads, own.to(tp.device_type), keys))


def _take_heads(own: Tensor, heads: int, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.unflatten(1, (heads, -1)).index_select(1, own).flatten(1)
