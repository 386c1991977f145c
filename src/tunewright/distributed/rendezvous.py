"""How a job's ranks find each other: the key-value store that they share, and the list of who has joined.

The store is PyTorch's `TCPStore`, which works even when collectives do not. PyTorch's `env://` rendezvous is not used
to open it, because that listens on every interface, ignores Ctrl-C while it waits, and cannot name a missing rank.
"""

import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count, groupby
from typing import NamedTuple

import psutil
import torch.distributed as dist

from tunewright.errors import RunError
from tunewright.launch.dist_env import LOOPBACK, DistEnv, node_name

_LEAVING_SECONDS = 10.0
_rounds = count()
_connections: dict[DistEnv, dist.Store] = {}  # kept open, so that no rank can reach a server that is about to close


class RankInfo(NamedTuple):
    """Where one rank runs."""

    rank: int
    node: str
    pid: int
    started: float
    affinity: int  # equal for ranks that may run on the same cores

    def __str__(self) -> str:
        return f"Rank {self.rank} on {self.node}"

    def process(self) -> psutil.Process | None:
        """Return the rank's process, or None if it cannot be seen from this machine or container."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.started) < 0.005:
                return process
        return None


def open_store(env: DistEnv | None, seconds: float) -> dist.Store:
    """Return the job's store, under a prefix that no earlier call or restart has used.

    Without `env`, it is the store of the process group that the caller has initialized.
    """
    if env and env not in _connections:
        _connections[env] = _host_store(env.host, env.port) if env.hosts_store else _connect(env, seconds)
    store = _connections[env] if env else dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(f"tunewright/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rounds)}", store)


def wait_for_ranks(store: dist.Store, rank: int, size: int, nodes: Sequence[str], seconds: float) -> list[RankInfo]:
    """Wait until every rank has joined, and return them in order. Otherwise name the missing ranks and `nodes`."""
    keys = [f"rank/{other}" for other in range(size)]
    affinity = hash(frozenset(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else 0
    me = RankInfo(rank, node_name(), os.getpid(), psutil.Process().create_time(), affinity)
    try:
        store.set(keys[rank], json.dumps(me))
        if store.add("joined", 1) < size and not poll(lambda: store.check(["present"]), seconds):
            keys = [key for key in keys if store.check([key])]
        # The last rank to join, or else the first to time out, decides for all who is present.
        keys = json.loads(store.compare_set("present", "", json.dumps(keys)))
        present = [RankInfo(*json.loads(entry)) for entry in store.multi_get(keys)]
    except dist.DistError:
        raise RunError(f"Rank {rank} lost contact with rank 0's node before all {size} processes had joined.") from None
    if len(present) == size:
        return present
    missing = sorted({*range(size)} - {peer.rank for peer in present})
    silent = [node for node in nodes if all(peer.node != node for peer in present)]
    error = RunError(
        f"Of {size} processes, {_format_ranks(missing)} did not join within {seconds:g} s. "
        + (f"Nothing came from {', '.join(silent)}. " if silent else "")
        + f"Present: {describe_ranks(present)}. Look at the others' logs, and at their nodes' network."
    )
    error.shown_elsewhere = rank != present[0].rank
    raise error


def leave(store: dist.Store, rank: int, leaving: int) -> None:
    """Finish with the store. It may end with rank 0, which therefore waits for all `leaving` ranks to finish."""
    with suppress(dist.DistError):
        store.add("gone", 1)
        if rank == 0:
            poll(lambda: store.add("gone", 0) >= leaving, _LEAVING_SECONDS)


def poll(condition: Callable[[], object], seconds: float = float("inf")) -> bool:
    """Return whether the condition comes true in time. The store's own `wait` would block threads and signals."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
    return True


def describe_ranks(peers: Sequence[RankInfo]) -> str:
    """Return text such as "ranks 0-7 on n1; rank 9 on n2"."""
    nodes = dict.fromkeys(peer.node for peer in peers)
    return "; ".join(f"{_format_ranks(peer.rank for peer in peers if peer.node == node)} on {node}" for node in nodes)


def _format_ranks(ranks: Iterable[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if spans.isdigit() else f"ranks {spans}"


def is_loopback(host: str) -> bool:
    # Names are not resolved, since Debian gives a machine's own name a loopback address.
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host_store(host: str, port: int) -> dist.TCPStore:
    """Serve the store, on loopback alone if that is where the others look for it."""
    try:
        if is_loopback(host):
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
    except OSError as error:
        raise RunError(f"Rank 0 cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT.") from None
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(
        address if is_loopback(host) else LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _connect(env: DistEnv, seconds: float) -> dist.Store:
    deadline = time.monotonic() + seconds
    while True:
        try:
            # A plain socket tries first, because a TCPStore that finds nobody fills the log and ignores Ctrl-C.
            socket.create_connection((env.host, env.port), min(seconds, 10)).close()
            return dist.TCPStore(env.host, env.port, timeout=timedelta(seconds=max(seconds, 60)))
        except (OSError, dist.DistError) as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {env.rank} could not reach rank 0 at {env.host}, port {env.port}, within {seconds:g} s "
                    f"({error}). If rank 0 is running, set MASTER_ADDR to an address of its node that all can reach."
                ) from None
        time.sleep(0.25)
