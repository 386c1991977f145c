"""What the trainer needs of a model beyond its forward pass: its share of a batch, and sums over the processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch, make_micro_batch, pack_by_length, split_evenly
from tunewright.data.vision import Media
from tunewright.distributed import pp
from tunewright.distributed.fsdp import FsdpRoot, ModelSplit
from tunewright.distributed.mesh import Meshes, local_slice
from tunewright.distributed.world import ALONE, World
from tunewright.models.base import Model
from tunewright.models.common.model import PackedModel

Result = TypeVar("Result")


class ModelRunner:
    """The runner for one process. It takes the whole batch, and has nothing to exchange."""

    is_last_stage = True

    def __init__(self, model: Model, world: World = ALONE) -> None:
        self.model, self.world = model, world
        self.root = FsdpRoot(model)
        self.models = [model]  # all that its micro-batches must suit, such as a teacher too
        self.saving_activations: Callable[[], AbstractContextManager[None]] = nullcontext

    def pack(self, examples: Sequence[Example], limit: int, media: Callable[[Example], Media]) -> list[MicroBatch]:
        """Return this process's micro-batches of a step. Each has at most `limit` tokens, or one example."""
        groups = pack_by_length([len(example) for example in examples], limit)
        return [make_micro_batch([examples[index] for index in indices], media) for indices in groups]

    def scored(self, batch: MicroBatch) -> slice:
        """Return the positions whose loss this process computes."""
        return slice(0, len(batch.ids))

    def call(self, work: Callable[[], Result]) -> Result:
        """Call a function that runs the model and its head, with the weights outside the layers gathered."""
        self.world.advance()
        return self.root(work)

    def finish_batch(self, expert_loads: Sequence[Tensor]) -> Tensor | None:
        """Free what the batch left gathered, and return its load on each expert, given each micro-batch's."""
        return torch.stack(list(expert_loads)).sum(0) if expert_loads else None

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        return x

    def sum_counts(self, counts: list[int]) -> list[int]:
        """Sum numbers over the processes. A single process does not wait for its device to do so."""
        if self.world.size == 1:
            return counts
        return self.all_reduce_sum(torch.tensor(counts, device=self.model.device)).tolist()

    def all_reduce_in_stage(self, x: Tensor) -> Tensor:
        """Sum over the processes that hold the same layers."""
        return x

    def all_reduce_max(self, value: int) -> int:
        return value


class DistributedRunner(ModelRunner):
    """The runner for one of several processes.

    They exchange weights or tokens in every layer, so all must run the same number of micro-batches.
    """

    def __init__(self, model: Model, world: World, meshes: Meshes, split: ModelSplit) -> None:
        super().__init__(model, world)
        self.meshes, self.split = meshes, split
        self.is_last_stage = meshes.is_last

    def pack(self, examples: Sequence[Example], limit: int, media: Callable[[Example], Media]) -> list[MicroBatch]:
        layout = self.meshes.layout
        groups = even_groups([len(example) for example in examples], limit, layout.dp, least=layout.pp)
        batches = [[examples[index] for index in indices] for indices in groups if indices]
        for model in self.models:
            batches = [[one[index] for index in indices] for one in batches for indices in model.sub_batches(one)]
        assigned = assign_to_ranks([sum(map(len, one)) for one in batches], layout.dp, least=layout.pp)
        own = [[] if index is None else batches[index] for index in assigned[self.meshes.dp.get_local_rank()]]
        media = media if self.meshes.is_first else lambda example: {}
        return [make_micro_batch(one, media, self._padding(sum(map(len, one)))) for one in own]

    def scored(self, batch: MicroBatch) -> slice:
        return self._local(batch) if self.is_last_stage else slice(0, 0)

    def run_pipeline(self, batches: Sequence[MicroBatch], forward: pp.StageForward) -> None:
        model = self.model
        assert isinstance(model, PackedModel)
        tokens = [len(batch.ids[self._local(batch)]) for batch in batches]
        pp.run_pipeline(self.meshes, forward, tokens, torch.empty(model.width, dtype=model.dtype, device=model.device))

    def finish_batch(self, expert_loads: Sequence[Tensor]) -> Tensor | None:
        self.root.release()
        loads, (before, after) = super().finish_batch(expert_loads), self.split.moe_layers_elsewhere
        if loads is None:
            if not (rules := self.model.family.sharding) or not (before or after):
                return None
            loads = torch.zeros(0, rules.experts, dtype=torch.long, device=self.model.device)
        return self.all_reduce_sum(F.pad(loads, (0, 0, before, after)))

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def all_reduce_in_stage(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.meshes.by_ways[1].same.get_group())
        return x

    def all_reduce_max(self, value: int) -> int:
        dist.all_reduce(largest := torch.tensor([int(value)], device=self.model.device), dist.ReduceOp.MAX)
        return int(largest)

    def _local(self, batch: MicroBatch) -> slice:
        return local_slice(slice(0, len(batch.ids)), self.meshes.cp, self.meshes.tp)

    def _padding(self, tokens: int) -> int:
        """Return the padding that gives each process the same number of tokens, and as many as the models need."""
        parts = self.meshes.layout.tp * self.meshes.layout.cp
        least = max(model.least_tokens_per_rank for model in self.models)
        return parts * max(least, -(-tokens // parts)) - tokens


def even_groups(lengths: Sequence[int], limit: int, ranks: int, least: int) -> list[list[int]]:
    """Group examples into few micro-batches of similar size, at least `least` for each rank. Some may be empty."""
    rounds = max(least, -(-len(pack_by_length(lengths, limit)) // ranks))
    while True:
        groups = split_evenly(range(len(lengths)), lengths, rounds * ranks)
        if all(len(indices) < 2 or sum(lengths[index] for index in indices) <= limit for indices in groups):
            return groups
        rounds += 1


def assign_to_ranks(sizes: Sequence[int], ranks: int, least: int) -> list[list[int | None]]:
    """Return each data-parallel rank's micro-batches, with None for one that is all padding.

    Those that run at the same time are of similar size, and the largest goes to the rank that has had the least.
    """
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    assigned: list[list[int | None]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for start in range(0, max(len(order), least * ranks), ranks):
        this_round = iter(order[start : start + ranks])
        for rank in sorted(range(ranks), key=totals.__getitem__):
            assigned[rank].append(index := next(this_round, None))
            totals[rank] += 0 if index is None else sizes[index]
    return assigned
