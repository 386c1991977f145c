"""What the trainer needs of a model beyond its forward pass: its share of a batch, and sums over the processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from tunewright.data.encoder import Example, Media
from tunewright.data.packing import MicroBatch, make_micro_batch, pack_by_length, split_evenly
from tunewright.data.prefixes import Groups, Prefixes, PrefixTree, group_by_prefix, is_worthwhile
from tunewright.distributed import pp
from tunewright.distributed.fsdp import FsdpRoot, ModelSplit
from tunewright.distributed.mesh import Meshes, local_slice
from tunewright.distributed.world import ALONE, World
from tunewright.models.base import Model
from tunewright.models.common.model import PackedModel
from tunewright.plan.layout import Layout

Item = TypeVar("Item")
Result = TypeVar("Result")


class ModelRunner:
    """The runner for one process. It takes the whole batch, and has nothing to exchange."""

    is_last_stage = True
    layout = Layout()
    capacity = 0  # the most tokens in a micro-batch that the planner found memory for, if it is known

    def __init__(self, model: Model, world: World = ALONE) -> None:
        self.model, self.world = model, world
        self.root = FsdpRoot(model)
        self.models = [model]  # all that its micro-batches must suit, such as a teacher too
        self.saving_activations: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def shares_prefixes(self) -> bool:
        return self.layout.cp == 1 and all(model.shares_prefixes for model in self.models)

    def pack(
        self,
        examples: Sequence[Example],
        limit: int,
        media: Callable[[Example], Media],
        prefixes: Sequence[Prefixes] = (),
    ) -> list[MicroBatch]:
        """Return this process's micro-batches of a step. Each computes at most `limit` tokens, or one example.

        The examples' `prefixes` are shared if that saves enough.
        """
        lengths, ranks, stages = [len(example) for example in examples], self.layout.dp, self.layout.pp
        groups = self._split(lengths, limit)
        if any(prefixes):
            room = min(limit, self.capacity or limit)  # whole examples may be known never to fill the limit
            shared, sizes = group_by_prefix(lengths, prefixes, room, self._split, ranks, stages)
            if is_worthwhile(sizes, [sum(lengths[index] for index in indices) for indices in groups], ranks):
                return self._micro_batches(examples, shared, media, prefixes)
        return self._micro_batches(examples, groups, media, [()] * len(examples))

    def _split(self, sizes: Sequence[int], limit: int) -> Groups:
        return pack_by_length(sizes, limit)

    def _micro_batches(
        self,
        examples: Sequence[Example],
        groups: Groups,
        media: Callable[[Example], Media],
        prefixes: Sequence[Prefixes],
    ) -> list[MicroBatch]:
        return [make_micro_batch(_at(examples, group), media, 0, _at(prefixes, group)) for group in groups]

    def scored(self, batch: MicroBatch) -> slice:
        """Return those of the tree's tokens whose loss this process computes."""
        return slice(0, len(batch.tree.sources))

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

    def count_computed(self, batches: Sequence[MicroBatch]) -> int:
        """Return how many tokens the whole job computes in a step, given this process's micro-batches."""
        return self.sum_counts([sum(len(range(one.computed_tokens)[self.scored(one)]) for one in batches)])[0]

    def all_reduce_in_stage(self, x: Tensor) -> Tensor:
        """Sum over the processes that hold the same layers."""
        return x

    def all_reduce_max(self, value: int) -> int:
        return value

    def all_gather(self, own: Item) -> list[Item]:
        """Return every process's object, in the order of their ranks."""
        gathered = [own] * self.world.size
        if self.world.size > 1:
            dist.all_gather_object(gathered, own)
        return gathered


class DistributedRunner(ModelRunner):
    """The runner for one of several processes.

    They exchange weights or tokens in every layer, so all must run the same number of micro-batches.
    """

    def __init__(self, model: Model, world: World, meshes: Meshes, split: ModelSplit) -> None:
        super().__init__(model, world)
        self.meshes, self.split = meshes, split
        self.is_last_stage, self.layout = meshes.is_last, meshes.layout

    def _split(self, sizes: Sequence[int], limit: int) -> Groups:
        return [group for group in even_groups(sizes, limit, self.layout.dp, least=self.layout.pp) if group]

    def _micro_batches(
        self,
        examples: Sequence[Example],
        groups: Groups,
        media: Callable[[Example], Media],
        prefixes: Sequence[Prefixes],
    ) -> list[MicroBatch]:
        def size(group: list[int]) -> int:
            return len(PrefixTree.of([len(examples[index]) for index in group], _at(prefixes, group)).sources)

        for model in self.models:
            groups = [_at(group, some) for group in groups for some in model.sub_batches(_at(examples, group))]
        assigned = assign_to_ranks(list(map(size, groups)), self.layout.dp, least=self.layout.pp)
        own = [[] if index is None else groups[index] for index in assigned[self.meshes.dp.get_local_rank()]]
        media = media if self.meshes.is_first else lambda example: {}
        return [
            make_micro_batch(_at(examples, one), media, self._padding(size(one)), _at(prefixes, one)) for one in own
        ]

    def scored(self, batch: MicroBatch) -> slice:
        return self._local(batch) if self.is_last_stage else slice(0, 0)

    def run_pipeline(self, batches: Sequence[MicroBatch], forward: pp.StageForward) -> None:
        model = self.model
        assert isinstance(model, PackedModel)
        tokens = [len(batch.tree.sources[self._local(batch)]) for batch in batches]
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
        return local_slice(super().scored(batch), self.meshes.cp, self.meshes.tp)

    def _padding(self, tokens: int) -> int:
        """Return the padding that gives each process the same number of tokens, and as many as the models need."""
        parts = self.layout.tp * self.layout.cp
        least = max(model.least_tokens_per_rank for model in self.models)
        return parts * max(least, -(-tokens // parts)) - tokens


def _at(items: Sequence[Item], indices: Sequence[int]) -> list[Item]:
    return [items[index] for index in indices]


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
