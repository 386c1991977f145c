"""The ranks of a job: `World`, through which they exchange small values, and `joined`, which sets them up.

Joining gives each rank its GPU and its share of the node, makes the process group, and proves that tensors can pass
between the nodes before anything loads. `docs/scaling.md` describes it for users.
"""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tunewright.distributed import rendezvous
from tunewright.distributed.rendezvous import (
    AbortHandler,
    PeerFailed,
    RankInfo,
    Watchdog,
    describe_ranks,
    is_loopback,
    poll,
)
from tunewright.errors import RunError, SpecError, TunewrightError
from tunewright.launch.dist_env import allow_locked_memory, read_dist_env

_JOINING_SECONDS = 300.0  # at most; importing torch from a cold shared disk can take minutes
_SIGTERM_DELAY_SECONDS = 10.0
_TIMEOUT_MARGIN = timedelta(hours=1)  # so that the watchdog, which can say why, gives up before a collective does
_NETWORK_REMEDY = (
    "Check the network between them, and that NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME on CPUs) names its interface. "
    "NCCL_DEBUG=INFO says more."
)
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class World:
    """This process's place among the ranks of a job. By default, it is the only one."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this node
    _store: dist.Store | None = None
    _watchdog: Watchdog | None = None
    _turns: dict[str | None, Iterator[int]] = field(default_factory=lambda: defaultdict(count))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any = None, name: str | None = None) -> list[Any]:
        """Wait for a JSON value from every rank, and return them in rank order. With no value, this is a barrier.

        All ranks must make their calls in the same order, so a second thread gives a `name` of its own. Under PyTorch's
        fake process group, every rank has this one's value.
        """
        if self._store is None:
            return [value]
        if _is_fake():
            return [json.loads(json.dumps(value))] * self.size
        store, turn = self._store, f"gather/{name}/{next(self._turns[name])}"
        keys = [f"{turn}/{rank}" for rank in range(self.size)]

        def all_have_written() -> bool:
            failed = self._watchdog and self._watchdog.failure
            complete = store.add(turn, 0) >= self.size
            if failed and not complete:
                raise PeerFailed
            return complete

        store.set(keys[self.rank], json.dumps(value))
        store.add(turn, 1)  # each rank counts once when it has written, and once when it has read
        poll(all_have_written)
        values = [json.loads(value) for value in store.multi_get(keys)]
        if store.add(turn, 1) == 2 * self.size:
            for key in (*keys, turn):
                store.delete_key(key)
        return values

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Let the main rank finish the block before the others enter it."""
        if not self.is_main:
            self.gather()
        yield
        if self.is_main:
            self.gather()

    def advance(self) -> None:
        """Report progress. From the first call on, the job has stalled if no rank does so for `parallel.timeout`."""
        if self._watchdog:
            self._watchdog.progress += 1


ALONE = World()


def launched_size() -> int | None:
    """Return how many ranks `joined` would join, or None if neither a launcher nor the caller has provided any."""
    if dist.is_initialized():
        return dist.get_world_size()
    return env.size if (env := read_dist_env()) else None


def print_error(error: TunewrightError) -> None:
    if not error.shown_elsewhere:
        print(f"Error: {error}", file=sys.stderr, flush=True)


@contextmanager
def joined(device: torch.device, timeout: float, on_abort: AbortHandler = print_error) -> Iterator[World]:
    """Join the ranks that a launcher has started, if any, in a process group. They leave the block together.

    If one fails, each raises a TunewrightError with that cause. One that is stuck cannot: it hands the error to
    `on_abort`, on another thread, and exits.
    """
    if (size := launched_size()) is None:
        yield ALONE
        return
    if _is_fake():
        yield World(dist.get_rank(), size, min(size, 8), dist.HashStore())
        return
    with _watched_world(timeout, on_abort) as (world, watchdog, store, cleanup):
        me, peers = watchdog.me, watchdog.peers
        _share_node(me, peers, cleanup)
        _check_devices(world.gather([me.node, device.type, take_gpu(me, peers, device)]))
        prepare_network(world, peers, device)

        seconds = min(timeout, _JOINING_SECONDS)
        _set_subgroup_timeout(timeout, cleanup)
        if not dist.is_initialized():
            _test_each_node(world, watchdog, store, device, seconds)
        with _testing_network(watchdog, f"A first all-reduce over {describe_ranks(peers)} did not finish", seconds):
            if not dist.is_initialized():  # a group that the caller has made is used, and left in place
                cleanup.enter_context(_process_group(store, world.rank, size, device, timeout))
            _test_all_reduce(device)
        yield world


@contextmanager
def together(timeout: float) -> Iterator[World]:
    """Do what `joined` does, for work that needs no process group and no GPU."""
    if launched_size() is None:
        yield ALONE
        return
    with _watched_world(timeout, print_error) as (world, *_):
        yield world


@contextmanager
def validating_together() -> Iterator[None]:
    """Wrap checks that come before joining, so that an error reaches the ranks that pass them and is shown once."""
    try:
        yield
    except TunewrightError:
        with together(_JOINING_SECONDS):
            raise


@contextmanager
def _watched_world(timeout: float, on_abort: AbortHandler) -> Iterator[tuple[World, Watchdog, dist.Store, ExitStack]]:
    """Meet the other ranks, and run the block under a watchdog. It also covers the stack's cleanup, which can hang."""
    env = None if dist.is_initialized() else read_dist_env()
    rank, size = (env.rank, env.size) if env else (dist.get_rank(), dist.get_world_size())
    seconds = min(timeout, _JOINING_SECONDS)
    group_store = rendezvous.open_store(env, seconds)
    store = group_store.clone()  # a process group blocks its own connection while it waits
    peers = rendezvous.wait_for_ranks(store, rank, size, env.nodes if env else (), seconds)
    with closing(Watchdog(store, rank, peers, timeout, on_abort)) as watchdog, ExitStack() as cleanup:
        world = World(rank, size, sum(peer.node == watchdog.me.node for peer in peers), store, watchdog)
        cleanup.callback(setattr, _log, "disabled", _log.disabled)
        _log.disabled = _log.disabled or not world.is_main
        cleanup.enter_context(_delaying_sigterm())
        try:
            yield world, watchdog, group_store, cleanup
            world.gather(name="end")
            cleanup.close()
            world.gather(name="end")  # a rank that left while another cleaned up would be taken for dead
        except BaseException as error:
            watchdog.report(error)
            if not isinstance(error, Exception):
                raise
            raise watchdog.agreed_error() from (None if isinstance(error, PeerFailed | TunewrightError) else error)
    rendezvous.leave(store, rank, size)


def _is_fake() -> bool:
    return dist.is_initialized() and dist.get_backend() == "fake"


# A rank's share of its node


def take_gpu(me: RankInfo, peers: Sequence[RankInfo], device: torch.device) -> str | None:
    """Make this rank's GPU the current one, unless the caller has set things up, and return its UUID."""
    if device.type != "cuda":
        return None
    if not (dist.is_initialized() and torch.cuda.is_initialized()):
        env = read_dist_env()
        local_rank = env.local_rank if env else None
        if local_rank is None:
            local_rank = sum(peer.node == me.node for peer in peers[: me.rank])
        torch.cuda.set_device(local_rank % torch.cuda.device_count())  # Slurm may show each task only its own
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def _check_devices(devices: list[list[str]]) -> None:
    """Refuse a mix of CPUs and GPUs, and ranks that share a GPU. Each entry is a node, a device type and a UUID."""
    for node, kind, gpu in devices:
        if kind != devices[0][1]:
            without = node if kind == "cpu" else devices[0][0]
            raise SpecError(f"PyTorch sees no GPU on {without}, but does elsewhere. Fix that, or set train.device=cpu.")
        if gpu and devices.count([node, kind, gpu]) > 1:
            there = [other for where, _, other in devices if where == node]
            raise SpecError(f"{node} has {len(there)} processes for {len({*there})} GPUs. Start one for each GPU.")


def _share_node(me: RankInfo, peers: Sequence[RankInfo], cleanup: ExitStack) -> None:
    """Choose this rank's kernel cache, network interface and number of threads, unless the user's variables do."""
    defaults = {"TRITON_CACHE_DIR": _kernel_cache()}
    env = read_dist_env()
    if all(peer.node == me.node and peer.process() for peer in peers) or (env and is_loopback(env.host)):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    for name in defaults.keys() - os.environ.keys():
        os.environ[name] = defaults[name]
        cleanup.callback(os.environ.pop, name, None)
    if "OMP_NUM_THREADS" not in os.environ:
        sharers = sum((peer.node, peer.affinity) == (me.node, me.affinity) for peer in peers)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))


def _kernel_cache() -> str:
    """Return a local folder for Triton's cache, whose default is in the home folder, where nodes race over NFS."""
    folder = Path(tempfile.gettempdir(), f"tunewright-triton-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    is_ours = folder.lstat().st_uid == os.getuid()  # it must be, since code is loaded from it
    return str(folder) if is_ours else tempfile.mkdtemp(prefix="tunewright-triton-")


@contextmanager
def _delaying_sigterm() -> Iterator[None]:
    """Delay the SIGTERM that torchrun sends when one rank dies, so that the others have time to say why."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and "TORCHELASTIC_RUN_ID" in os.environ and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _resend_later)
    yield  # after an error the delay stays, since the error has yet to be shown
    if on_main_thread and signal.getsignal(signal.SIGTERM) == _resend_later:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _resend_later(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    timer = threading.Timer(_SIGTERM_DELAY_SECONDS, os.kill, (os.getpid(), number))
    timer.daemon = True
    timer.start()


# The network and the process group


def prepare_network(world: World, peers: Sequence[RankInfo], device: torch.device) -> None:
    """Let NCCL lock memory before it starts. Warn once if InfiniBand will not work, since NCCL does not."""
    spans_nodes = len({peer.node for peer in peers}) > 1
    warnings = world.gather(allow_locked_memory() if device.type == "cuda" and spans_nodes else None)
    if nodes := list(dict.fromkeys(filter(None, warnings))):
        _log.warning(nodes[0] + (f" In all, {len(nodes)} nodes have such a limit." if len(nodes) > 1 else ""))


def _test_each_node(world: World, watchdog: Watchdog, store: dist.Store, device: torch.device, seconds: float) -> None:
    """Pass a tensor between rank 0 and each other node in turn. A group of all ranks could not say who was at fault."""
    first_on_node: dict[str, RankInfo] = {}
    for peer in watchdog.peers:
        first_on_node.setdefault(peer.node, peer)
    main, *others = first_on_node.values()
    for other in others:
        if watchdog.me in (main, other):
            pair_store = dist.PrefixStore(f"pair/{other.rank}", store)
            with (
                _testing_network(watchdog, f"{other} could not exchange a tensor with rank 0 on {main.node}", seconds),
                _process_group(pair_store, int(watchdog.me == other), 2, device, seconds),
            ):
                _test_all_reduce(device)
        world.gather()


@contextmanager
def _testing_network(watchdog: Watchdog, complaint: str, seconds: float) -> Iterator[None]:
    try:
        with watchdog.deadline(seconds, f"{complaint} within {seconds:g} s. {_NETWORK_REMEDY}"):
            yield
    except RuntimeError as error:
        raise RunError(f"{complaint}. {_NETWORK_REMEDY}\n{error}") from error


def _test_all_reduce(device: torch.device) -> None:
    ones = torch.ones(1024, device=device)
    dist.all_reduce(ones)
    if (total := ones.mean().item()) != dist.get_world_size():
        raise RuntimeError(f"The sum of {dist.get_world_size()} ones came back as {total}.")


@contextmanager
def _process_group(store: dist.Store, rank: int, size: int, device: torch.device, seconds: float) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=seconds) + _TIMEOUT_MARGIN
    hook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    sys.excepthook = hook  # each new group would add a prefix to tracebacks
    try:
        yield
    except BaseException:
        dist.distributed_c10d._abort_process_group()  # destroying it would wait for collectives that cannot end
        raise
    dist.destroy_process_group()


def _set_subgroup_timeout(seconds: float, cleanup: ExitStack) -> None:
    """Set the timeout of a DeviceMesh's groups. They do not inherit the default group's, and NCCL's is ten minutes."""
    defaults = vars(dist.distributed_c10d)
    for name in defaults.keys() & {"default_pg_timeout", "default_pg_nccl_timeout"}:
        cleanup.callback(defaults.update, {name: defaults[name]})
        defaults[name] = timedelta(seconds=seconds) + _TIMEOUT_MARGIN
