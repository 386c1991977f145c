"""Running a step's packs through a model, alone or with other processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from tunewright.data.encoder import Example
from tunewright.data.packing import MicroBatch, balanced, group, make_micro_batch
from tunewright.data.vision import Media
from tunewright.distributed.context import part_of
from tunewright.distributed.meshes import Meshes
from tunewright.distributed.sharding import Root
from tunewright.distributed.splitting import Splits
from tunewright.distributed.world import World
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.protocol import Model, Output

Loss = Callable[[int, Output], Tensor]  # of the pack with that number


class Passes:
    """On one process."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.models = [model]  # all that its packs must suit
        self.keeping: Callable[[], AbstractContextManager[None]] = nullcontext  # what backward needs

    def pack(self, rows: Sequence[Example], limit: int, media: Callable[[Example], Media]) -> list[MicroBatch]:
        """This process's packs of a step's rows. Each has at most `limit` tokens, or one row."""
        groups = group([len(row) for row in rows], limit)
        return [make_micro_batch([rows[index] for index in indices], media) for indices in groups]

    def scored(self, pack: MicroBatch) -> slice:
        """The positions whose output is here."""
        return slice(0, len(pack.ids))

    def run(self, packs: Sequence[MicroBatch], mtp_depth: int, loss: Loss) -> Tensor | None:
        """Where gradients are enabled, they are accumulated. Returns the whole step's load on each expert."""
        loads = []
        for number, pack in enumerate(packs):
            with self.keeping():
                output = self.model(pack, mtp_depth)
            _backward(loss(number, output))
            loads += [] if output.expert_loads is None else [output.expert_loads]
        return torch.stack(loads).sum(0) if loads else None

    @contextmanager
    def holding_head(self) -> Iterator[None]:
        """Within this, `model.logits` works outside a pass."""
        yield

    def total(self, x: Tensor) -> Tensor:
        """The sum over all processes."""
        return x

    def stage_total(self, x: Tensor) -> Tensor:
        """And over those that have the same layers."""
        return x

    def most(self, value: int) -> int:
        """The largest on any process."""
        return value


class SpreadPasses(Passes):
    """Processes exchange weights or tokens in every layer, so all run the same number of packs, in step."""

    def __init__(self, root: Root, meshes: Meshes, splits: Splits, world: World) -> None:
        super().__init__(root.model)
        self.root, self.meshes, self._splits, self._world = root, meshes, splits, world
        self._loads: list[Tensor] = []

    def pack(self, rows: Sequence[Example], limit: int, media: Callable[[Example], Media]) -> list[MicroBatch]:
        layout = self.meshes.layout
        groups = spread([len(row) for row in rows], limit, layout.dp, least=layout.pp)
        passes = [[rows[index] for index in indices] for indices in groups if indices]
        for model in self.models:
            passes = [[pack[index] for index in indices] for pack in passes for indices in model.passes(pack)]
        turns = deal([sum(map(len, own)) for own in passes], layout.dp, least=layout.pp)
        own = [[] if index is None else passes[index] for index in turns[self.meshes.dp.get_local_rank()]]
        media = media if self.meshes.is_first else lambda row: {}
        return [make_micro_batch(rows, media, self._filler(sum(map(len, rows)))) for rows in own]

    def scored(self, pack: MicroBatch) -> slice:
        return self.own(pack) if self.meshes.is_last else slice(0, 0)

    def own(self, pack: MicroBatch) -> slice:
        return part_of(slice(0, len(pack.ids)), self.meshes.cp, self.meshes.tp)

    def run(self, packs: Sequence[MicroBatch], mtp_depth: int, loss: Loss) -> Tensor | None:
        self._loads = []
        self._run(packs, mtp_depth, loss)
        self.root.release()
        if not (isinstance(self.model, NemotronH) and "moe" in (config := self.model.architecture.language).layers):
            return None
        none = torch.zeros(0, config.n_routed_experts, dtype=torch.long, device=self.model.device)
        loads = torch.stack(self._loads or [none]).sum(0)
        return self.total(F.pad(loads, (0, 0, *self._splits.experts_elsewhere)))

    @contextmanager
    def holding_head(self) -> Iterator[None]:
        self.root.gather()
        yield
        self.root.release()

    def total(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def stage_total(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.meshes.holders[1].same.get_group())
        return x

    def most(self, value: int) -> int:
        dist.all_reduce(largest := torch.tensor([int(value)], device=self.model.device), dist.ReduceOp.MAX)
        return int(largest)

    def forward(self, run_model: Callable[[], Output], then: Callable[[Output], Tensor]) -> Tensor:
        """The head is among the root's weights, so the loss too is found within it."""

        def work() -> Tensor:
            with self.keeping():
                output = run_model()
            self._loads += [] if output.expert_loads is None else [output.expert_loads]
            return then(output)

        self._world.advance()
        return self.root(work)

    def _run(self, packs: Sequence[MicroBatch], mtp_depth: int, loss: Loss) -> None:
        for number, pack in enumerate(packs):
            _backward(self.forward(partial(self.model, pack, mtp_depth), partial(loss, number)))

    def _filler(self, tokens: int) -> int:
        """Each process gets as many tokens, and enough for the next one's convolution to look back on."""
        parts = self.meshes.layout.tp * self.meshes.layout.cp
        least = max(m.architecture.language.conv_kernel if isinstance(m, NemotronH) else 1 for m in self.models)
        return parts * max(least, -(-tokens // parts)) - tokens


def spread(lengths: Sequence[int], limit: int, groups: int, least: int) -> list[list[int]]:
    """Rows in packs of similar size: few of them, but at least `least` for each of the groups. Some may be empty."""
    rounds = max(least, -(-len(group(lengths, limit)) // groups))
    while True:
        packs = balanced(range(len(lengths)), lengths, rounds * groups)
        if all(len(pack) < 2 or sum(lengths[index] for index in pack) <= limit for pack in packs):
            return packs
        rounds += 1


def deal(sizes: Sequence[int], groups: int, least: int) -> list[list[int | None]]:
    """Each group's packs, with None for one of filler alone. Packs that run at the same time are of similar size, and
    the largest of them goes to the group that has had the least."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    hands: list[list[int | None]] = [[] for _ in range(groups)]
    totals = [0] * groups
    for start in range(0, max(len(order), least * groups), groups):
        cards = iter(order[start : start + groups])
        for number in sorted(range(groups), key=totals.__getitem__):
            hands[number].append(card := next(cards, None))
            totals[number] += 0 if card is None else sizes[card]
    return hands


def _backward(loss: Tensor) -> None:
    if loss.requires_grad:
        loss.backward()
