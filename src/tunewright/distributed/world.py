"""The processes of a job, and what they say to each other beside their tensors. See `docs/processes.md`."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from tunewright.distributed import groups, host
from tunewright.distributed.roll import call_roll
from tunewright.distributed.store import leave, next_meeting, poll
from tunewright.distributed.watch import Abandoned, LastWords, Watch
from tunewright.errors import SpecError, TunewrightError
from tunewright.launch.seat import find_seat

_JOINING_SECONDS = 300.0  # at most; importing torch from a cold shared disk can take minutes


class World:
    """By default, a process on its own."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        local_size: int = 1,
        store: dist.Store | None = None,
        watch: Watch | None = None,
    ) -> None:
        self.rank, self.size, self.local_size, self._store, self._watch = rank, size, local_size, store, watch
        self._turns = defaultdict[str | None, Iterator[int]](count)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any = None, name: str | None = None) -> list[Any]:
        """Wait for every process's JSON value. They call in the same order; another thread gives a `name` of its own.

        Under PyTorch's fake process group, every process has this one's value.
        """
        if self._store is None:
            return [value]
        if dist.is_initialized() and dist.get_backend() == "fake":
            return [json.loads(json.dumps(value))] * self.size
        store, turn = self._store, f"gather/{name}/{next(self._turns[name])}"
        keys = [f"{turn}/{rank}" for rank in range(self.size)]

        def all_came() -> bool:
            failed = self._watch and self._watch.failure
            if not (complete := store.add(turn, 0) >= self.size) and failed:
                raise Abandoned
            return complete

        store.set(keys[self.rank], json.dumps(value))
        store.add(turn, 1)  # each counts once when it has written, and once when it has read
        poll(all_came)
        values = [json.loads(value) for value in store.multi_get(keys)]
        if store.add(turn, 1) == 2 * self.size:
            for key in (*keys, turn):
                store.delete_key(key)
        return values

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.gather()
        yield
        if self.is_main:
            self.gather()

    def advance(self) -> None:
        """Report progress. From the first call on, a job in which nobody does so for `parallel.timeout` has stalled."""
        if self._watch:
            self._watch.advances += 1


ALONE = World()


def launched_size() -> int | None:
    """How many processes `joined` would join, if a launcher or the caller has provided any."""
    if dist.is_initialized():
        return dist.get_world_size()
    return seat.size if (seat := find_seat()) else None


def show(error: TunewrightError) -> None:
    if not error.echo:
        print(f"Error: {error}", file=sys.stderr, flush=True)


@contextmanager
def joined(device: torch.device, timeout: float, last_words: LastWords = show) -> Iterator[World]:
    """Join the processes that a launcher has started, if any, in a process group. They leave the block together.

    If one fails, each raises a TunewrightError with that cause. One that is stuck cannot: it hands the error to
    `last_words`, on another thread, and exits with status 2.
    """
    if (size := launched_size()) is None:
        yield ALONE
        return
    if dist.is_initialized() and dist.get_backend() == "fake":
        yield World(dist.get_rank(), size, min(size, 8), dist.HashStore())
        return
    with _meeting(timeout, last_words) as (world, watch, store, cleanup):
        cleanup.enter_context(host.shared(watch.me, watch.members))
        _check_devices(world.gather([watch.me.node, device.type, host.take_gpu(watch.me, watch.members, device)]))
        host.warn_of_locked_memory(world.gather(host.prepare_network(watch.members, device)))
        seconds = min(timeout, _JOINING_SECONDS)
        if not dist.is_initialized():
            for other in groups.first_of_other_nodes(watch.members):
                groups.exchange(store, watch, other, device, seconds)
                world.gather()
        cleanup.enter_context(groups.everyone(store, watch, device, seconds, timeout))
        yield world


@contextmanager
def together(timeout: float) -> Iterator[World]:
    """As `joined`, for work that needs no process group and no GPU."""
    if launched_size() is None:
        yield ALONE
        return
    with _meeting(timeout, show) as (world, *_):
        yield world


@contextmanager
def refusing_together() -> Iterator[None]:
    """For checks that come before joining. A refusal reaches those that pass them, and is shown once."""
    try:
        yield
    except TunewrightError:
        with together(_JOINING_SECONDS):
            raise


@contextmanager
def _meeting(timeout: float, last_words: LastWords) -> Iterator[tuple[World, Watch, dist.Store, ExitStack]]:
    """What enters the stack is undone when the outcome is agreed, and under watch, since that too can hang."""
    seat, seconds = None if dist.is_initialized() else find_seat(), min(timeout, _JOINING_SECONDS)
    rank, size = (seat.rank, seat.size) if seat else (dist.get_rank(), dist.get_world_size())
    store = next_meeting(seat, seconds)
    side = store.clone()  # a process group blocks its connection while it waits
    members = call_roll(side, rank, size, seat.nodes if seat else (), seconds)
    with closing(Watch(side, rank, members, timeout, last_words)) as watch, ExitStack() as cleanup:
        world = World(rank, size, sum(member.node == watch.me.node for member in members), side, watch)
        cleanup.enter_context(host.quiet(not world.is_main))
        cleanup.enter_context(host.delaying_sigterm())
        try:
            yield world, watch, store, cleanup
            world.gather(name="end")
            cleanup.close()
            world.gather(name="end")  # a rank that left while another cleaned up would be taken for dead
        except BaseException as error:
            watch.report(error)
            if not isinstance(error, Exception):
                raise
            raise watch.verdict() from (None if isinstance(error, Abandoned | TunewrightError) else error)
    leave(side, rank, size)


def _check_devices(devices: list[list[str]]) -> None:
    """Each is a node, a kind of device and a GPU's identity."""
    for node, kind, gpu in devices:
        if kind != devices[0][1]:
            without = node if kind == "cpu" else devices[0][0]
            raise SpecError(f"PyTorch sees no GPU on {without}, but does elsewhere. Mend it, or set train.device=cpu.")
        if gpu and devices.count([node, kind, gpu]) > 1:
            there = [other for where, _, other in devices if where == node]
            raise SpecError(f"{node} has {len(there)} processes for {len({*there})} GPUs. Start one for each GPU.")
