"""What a process must settle with the others on its machine: a GPU, cores, caches, and the terminal."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from tunewright.distributed.roll import Member
from tunewright.distributed.store import is_loopback
from tunewright.launch import limits
from tunewright.launch.seat import find_seat

_SIGTERM_SECONDS = 10.0
_log = logging.getLogger("tunewright")


def take_gpu(me: Member, members: Sequence[Member], device: torch.device) -> str | None:
    """Make this rank's GPU the current one, unless the caller has set things up, and return its identity."""
    if device.type != "cuda":
        return None
    if not (dist.is_initialized() and torch.cuda.is_initialized()):
        seat, before = find_seat(), sum(member.node == me.node for member in members[: me.rank])
        local_rank = seat.local_rank if seat and seat.local_rank is not None else before
        torch.cuda.set_device(local_rank % torch.cuda.device_count())  # Slurm may show each task only its own
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def prepare_network(members: Sequence[Member], device: torch.device) -> str | None:
    """Before NCCL starts. Returns a warning if this rank cannot use its InfiniBand, as NCCL says so only when asked."""
    spans_nodes = len({member.node for member in members}) > 1
    return limits.allow_locked_memory() if device.type == "cuda" and spans_nodes else None


def warn_of_locked_memory(warnings: Sequence[str | None]) -> None:
    """There is one entry for each rank."""
    if nodes := list(dict.fromkeys(filter(None, warnings))):
        _log.warning(nodes[0] + (f" In all, {len(nodes)} nodes have such a limit." if len(nodes) > 1 else ""))


@contextmanager
def shared(me: Member, members: Sequence[Member]) -> Iterator[None]:
    """A variable that the user has set is left alone."""
    defaults, seat, threads = {"TRITON_CACHE_DIR": _kernel_cache()}, find_seat(), torch.get_num_threads()
    if all(member.node == me.node and member.process() for member in members) or (seat and is_loopback(seat.host)):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    if "OMP_NUM_THREADS" not in os.environ:
        rivals = sum((member.node, member.cores) == (me.node, me.cores) for member in members)
        torch.set_num_threads(max(1, threads // rivals))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def quiet(wanted: bool) -> Iterator[None]:
    before, _log.disabled = _log.disabled, _log.disabled or wanted
    try:
        yield
    finally:
        _log.disabled = before


@contextmanager
def delaying_sigterm() -> Iterator[None]:
    """torchrun sends it as soon as one rank has died, which would end the others before they could say why."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and "TORCHELASTIC_RUN_ID" in os.environ and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _later)
    yield  # after an error the delay stays, since that has yet to be shown
    if on_main_thread and signal.getsignal(signal.SIGTERM) == _later:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _later(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    timer = threading.Timer(_SIGTERM_SECONDS, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()


def _kernel_cache() -> str:
    """Triton's own is in the home folder, where nodes race over NFS. Code is loaded from it, so it must be ours."""
    folder = Path(tempfile.gettempdir(), f"tunewright-triton-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return str(folder) if folder.lstat().st_uid == os.getuid() else tempfile.mkdtemp(prefix="tunewright-triton-")
