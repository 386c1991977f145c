"""The roll call: which processes have come, and where they are."""

import json
import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Self

import psutil
import torch.distributed as dist

from tunewright.distributed.store import poll
from tunewright.errors import RunError


@dataclass(frozen=True)
class Member:
    rank: int
    node: str
    pid: int
    born: float
    cores: int  # the same for those that may run on the same ones

    @classmethod
    def here(cls, rank: int) -> Self:
        cores = hash(frozenset(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else 0
        return cls(rank, node_name(), os.getpid(), psutil.Process().create_time(), cores)

    def __str__(self) -> str:
        return f"Rank {self.rank} on {self.node}"

    def process(self) -> psutil.Process | None:
        """If it can be seen from here, as it cannot from another machine or container."""
        with suppress(psutil.Error):
            if abs((process := psutil.Process(self.pid)).create_time() - self.born) < 0.005:
                return process
        return None


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def call_roll(store: dist.Store, rank: int, size: int, nodes: Sequence[str], seconds: float) -> list[Member]:
    """Everyone, in order. The first to lose patience decides for all who is missing from the expected `nodes`."""
    keys = [f"member/{other}" for other in range(size)]
    try:
        store.set(keys[rank], json.dumps(astuple(Member.here(rank))))
        if store.add("members", 1) < size:
            poll(lambda: store.check(["present"]), seconds)
            here = [key for key in keys if store.check([key])] if not store.check(["present"]) else keys
        else:
            here = keys
        here = json.loads(store.compare_set("present", "", json.dumps(here)))
        members = [Member(*json.loads(entry)) for entry in store.multi_get(here)]
    except dist.DistError:
        raise RunError(f"Rank {rank} lost contact with rank 0's node before all {size} processes had joined.") from None
    if len(members) == size:
        return members
    missing = sorted({*range(size)} - {member.rank for member in members})
    silent = [node for node in nodes if all(member.node != node for member in members)]
    error = RunError(
        f"Of {size} processes, {ranks(missing)} did not join within {seconds:g} s. "
        + (f"Nothing came from {', '.join(silent)}. " if silent else "")
        + f"Present: {whereabouts(members)}. Look at the others' logs, and at their nodes' network."
    )
    error.echo = rank != members[0].rank
    raise error


def whereabouts(members: Sequence[Member]) -> str:
    """Such as "ranks 0-7 on n1; rank 9 on n2"."""
    nodes = dict.fromkeys(member.node for member in members)
    return "; ".join(f"{ranks(member.rank for member in members if member.node == node)} on {node}" for node in nodes)


def ranks(numbers: Iterable[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if spans.isdigit() else f"ranks {spans}"
