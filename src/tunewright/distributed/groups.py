"""Making a job's process group, and proving that tensors can pass between its nodes before anything loads."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from tunewright.distributed.roll import Member, whereabouts
from tunewright.distributed.watch import Watch
from tunewright.errors import RunError

_REMEDY = (
    "Check the network between them, and that NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME on CPUs) names its interface. "
    "NCCL_DEBUG=INFO says more."
)
_DEFAULT_TIMEOUTS = ["default_pg_timeout", "default_pg_nccl_timeout"]
_SPARE = timedelta(hours=1)  # so that the watch, which can say why, gives up before a collective does


def first_of_other_nodes(members: Sequence[Member]) -> list[Member]:
    return sorted({member.node: member for member in reversed(members)}.values(), key=lambda member: member.rank)[1:]


def exchange(store: dist.Store, watch: Watch, other: Member, device: torch.device, seconds: float) -> None:
    """Between rank 0 and `other`, in a group of their own. A group of all could not say who was at fault."""
    leader = watch.members[0]
    if watch.me not in (leader, other):
        return
    complaint = f"{other} could not exchange a tensor with rank 0 on {leader.node}"
    pair = dist.PrefixStore(f"pair/{other.rank}", store)
    with _trying(watch, complaint, seconds), _group(pair, int(watch.me == other), 2, device, seconds):
        _all_reduce(device)


@contextmanager
def everyone(store: dist.Store, watch: Watch, device: torch.device, seconds: float, timeout: float) -> Iterator[None]:
    """The default group. One that the caller has made is used and left."""
    with ExitStack() as stack:
        stack.enter_context(_patient_subgroups(timeout))
        with _trying(watch, f"A first all-reduce over {whereabouts(watch.members)} did not finish", seconds):
            if not dist.is_initialized():
                stack.enter_context(_group(store, watch.me.rank, len(watch.members), device, timeout))
            _all_reduce(device)
        yield


@contextmanager
def _trying(watch: Watch, complaint: str, seconds: float) -> Iterator[None]:
    try:
        with watch.expecting(seconds, f"{complaint} within {seconds:g} s. {_REMEDY}"):
            yield
    except RuntimeError as error:
        raise RunError(f"{complaint}. {_REMEDY}\n{error}") from error


@contextmanager
def _group(store: dist.Store, rank: int, size: int, device: torch.device, seconds: float) -> Iterator[None]:
    backend, hook = "nccl" if device.type == "cuda" else "gloo", sys.excepthook
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds) + _SPARE
    )
    sys.excepthook = hook  # each new group would add a prefix to tracebacks
    try:
        yield
    except BaseException:
        dist.distributed_c10d._abort_process_group()  # destroying it would wait for collectives that cannot end
        raise
    dist.destroy_process_group()


@contextmanager
def _patient_subgroups(seconds: float) -> Iterator[None]:
    """A DeviceMesh's groups do not inherit the default group's timeout, and NCCL's own is ten minutes."""
    defaults = vars(dist.distributed_c10d)
    before = {name: defaults[name] for name in _DEFAULT_TIMEOUTS if name in defaults}
    defaults |= dict.fromkeys(before, timedelta(seconds=seconds) + _SPARE)
    try:
        yield
    finally:
        defaults |= before


def _all_reduce(device: torch.device) -> None:
    ones = torch.ones(1024, device=device)
    dist.all_reduce(ones)
    if (total := ones.mean().item()) != dist.get_world_size():
        raise RuntimeError(f"The sum of {dist.get_world_size()} ones came back as {total}.")
