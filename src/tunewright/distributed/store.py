"""The key-value store through which a job's processes find each other. It works when their collectives do not."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from tunewright.errors import RunError
from tunewright.launch.seat import LOOPBACK, Seat

_PARTING_SECONDS = 10.0
_meetings = count()
_connections: dict[Seat, dist.Store] = {}  # kept, so that no rank can reach a server that is about to close


def serve(host: str = LOOPBACK, port: int = 0) -> dist.TCPStore:
    """Left to itself, a TCPStore would listen on every interface even for a job on one machine."""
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


def next_meeting(seat: Seat | None, seconds: float) -> dist.Store:
    """Keys that no earlier call or attempt has used. Without a seat, they are in the caller's process group's store."""
    if seat and seat not in _connections:
        _connections[seat] = serve(seat.host, seat.port) if seat.serves else _connect(seat, seconds)
    store = _connections[seat] if seat else dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(f"tunewright/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}", store)


def poll(condition: Callable[[], object], seconds: float = float("inf")) -> bool:
    """Whether it came true in time. The store's own waiting would block other threads, and signals."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
    return True


def leave(store: dist.Store, rank: int, leaving: int) -> None:
    """The store may end with rank 0, so it is the last to go."""
    with suppress(dist.DistError):
        store.add("gone", 1)
        poll(lambda: rank or store.add("gone", 0) >= leaving, _PARTING_SECONDS)


def is_loopback(host: str) -> bool:
    """Names are not resolved, since Debian gives a machine's own name a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _connect(seat: Seat, seconds: float) -> dist.Store:
    """We knock first, because a TCPStore that finds nobody fills the log and ignores Ctrl-C."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((seat.host, seat.port), min(seconds, 10)).close()
            return dist.TCPStore(seat.host, seat.port, timeout=timedelta(seconds=max(seconds, 60)))
        except (OSError, dist.DistError) as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {seat.rank} could not reach rank 0 at {seat.host}, port {seat.port}, within {seconds:g} s "
                    f"({error}). If rank 0 is running, set MASTER_ADDR to an address of its node that all can reach."
                ) from None
        time.sleep(0.25)
