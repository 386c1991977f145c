"""The environment in which this process runs: its rank, as torchrun or srun tells it, and its limits on memory."""

import math
import os
import re
import resource
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tunewright.errors import RunError

OUT_OF_MEMORY_HINT = "Its host may have run out of memory: look in dmesg, or give the job more."
KILLED_MESSAGE = f"died without a word, as by SIGKILL. {OUT_OF_MEMORY_HINT}"
LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)  # below those that the kernel hands out
_CGROUPS, _PROCESS, _INFINIBAND = Path("/sys/fs/cgroup"), Path("/proc/self"), Path("/dev/infiniband")
_ENOUGH_LOCKED = 2**30  # NCCL registers some megabytes for each peer and channel
_CAP_IPC_LOCK = 1 << 14


@dataclass(frozen=True)
class DistEnv:
    """This process's place in a job that a launcher has started."""

    rank: int
    size: int
    local_rank: int | None  # on its node, if the launcher says
    host: str  # of the job's store
    port: int
    hosts_store: bool  # whether this process must serve the store, since the launcher does not
    nodes: tuple[str, ...]  # those that should take part, if the launcher says


def read_dist_env() -> DistEnv | None:
    """Read the variables of torchrun or srun. Return None if neither started this process."""
    variables = os.environ
    try:
        if "RANK" in variables and (int(variables.get("WORLD_SIZE", 0)) > 1 or "MASTER_PORT" in variables):
            return _from_torchrun()
        # A batch script and the shell of `srun --pty` inherit a number of tasks too, but only one process runs them.
        if int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in variables:
            return _from_srun()
    except KeyError as error:
        raise RunError(f"This process seems to be one of several, but its launcher did not set {error}.") from None
    except ValueError as error:
        raise RunError(f"A launcher's variable, such as RANK or MASTER_PORT, is wrong: {error}.") from None
    return None


def is_secondary_rank() -> bool:
    """Return whether this is a rank other than the main one, which alone prints and gets the events."""
    env = read_dist_env()
    return env is not None and env.rank > 0


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _from_torchrun() -> DistEnv:
    variables = os.environ
    rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} among {size}")
    return DistEnv(
        rank,
        size,
        int(variables["LOCAL_RANK"]) if "LOCAL_RANK" in variables else None,
        variables["MASTER_ADDR"],
        int(variables["MASTER_PORT"]),
        hosts_store=rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        nodes=(),
    )


def _from_srun() -> DistEnv:
    variables = os.environ
    rank = int(variables["SLURM_PROCID"])
    nodes = tuple(_expand_node_list(variables["SLURM_STEP_NODELIST"]))
    step = 17 * int(variables["SLURM_JOB_ID"]) + int(variables["SLURM_STEP_ID"])
    return DistEnv(
        rank,
        int(variables["SLURM_STEP_NUM_TASKS"]),
        int(variables["SLURM_LOCALID"]),
        variables.get("MASTER_ADDR") or (nodes[0] if len(nodes) > 1 else LOOPBACK),
        int(variables.get("MASTER_PORT") or _PORTS[step % len(_PORTS)]),
        hosts_store=rank == 0,
        nodes=nodes,
    )


def _expand_node_list(names: str) -> Iterator[str]:
    """Yield the names in a Slurm node list such as `n[08-09,12],login`. A container may have no scontrol to ask."""
    for name in re.findall(r"(?:[^,\[]|\[.*?])+", names):
        if not (found := re.fullmatch(r"(.*?)\[(.*?)](.*)", name)):
            yield name
            continue
        for first, _, last in (span.partition("-") for span in found[2].split(",")):
            for number in range(int(first), int(last or first) + 1):
                yield from _expand_node_list(f"{found[1]}{number:0{len(first)}}{found[3]}")


def free_memory() -> int:
    """Return the bytes of host memory that this process may still use. The page cache counts as free."""
    return max(0, min([psutil.virtual_memory().available, *_left_in_cgroups()]))


def pinnable_memory() -> int:
    """Return `free_memory`, within what Slurm gave this job. Not every cluster enforces that with cgroups."""
    given = os.environ.get("SLURM_MEM_PER_NODE", "0")  # in MiB, where 0 means all of it
    left = int(given) * 2**20 - psutil.Process().memory_info().rss if given.isdecimal() and int(given) else math.inf
    return int(max(0, min(free_memory(), left)))


def _left_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each limit of this process's cgroups, v2 or v1. A container may not see them all."""
    for line in _read(_PROCESS / "cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (_CGROUPS / controllers / name for name in (own, *own.parents)):
            stat = dict(entry.split() for entry in _read(group / "memory.stat").splitlines())
            if controllers:
                limits = [_read(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit", "")]
                held = ("total_rss", "total_shmem")
            else:
                limits = [_read(group / "memory.max"), _read(group / "memory.high")]
                held = ("anon", "shmem")
            used = sum(int(stat.get(name, 0)) for name in held)
            yield from (int(limit) - used for limit in limits if limit.isdecimal())  # "max" is no limit


def allow_locked_memory() -> str | None:
    """Lift the limit on locked memory as far as allowed. Return a warning if InfiniBand will still lack it."""
    wanted = os.environ.get("NCCL_IB_DISABLE", "0") == "0" and os.environ.get("NCCL_NET", "").lower() != "socket"
    if not (wanted and any(_INFINIBAND.glob("uverbs*"))):
        return None
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    capabilities = re.search(r"CapEff:\s*(\w+)", _read(_PROCESS / "status"))
    exempt = capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK
    if exempt or limit == resource.RLIM_INFINITY or limit >= _ENOUGH_LOCKED:
        return None
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        remedy = "A pod cannot raise it: set LimitMEMLOCK=infinity in the nodes' containerd service, and restart that."
    elif "SLURM_JOB_ID" in os.environ:
        remedy = (
            "Set LimitMEMLOCK=infinity in the slurmd service, and PropagateResourceLimitsExcept=MEMLOCK in slurm.conf."
        )
    else:
        remedy = "Set memlock to unlimited in /etc/security/limits.conf, or give a container --ulimit memlock=-1."
    return (
        f"On {socket.gethostname()}, a process may lock only {limit / 2**20:g} MiB of memory (memlock, ulimit -l). "
        f"That is too little for InfiniBand, so NCCL will fail or fall back to TCP, which is far slower. {remedy}"
    )


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
