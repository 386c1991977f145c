"""How a job's ranks find each other, and how they notice that one has failed.

They share PyTorch's `TCPStore`, which works even when collectives do not. PyTorch's `env://` rendezvous is not used to
open it, because that listens on every interface, ignores Ctrl-C while it waits, and cannot name a missing rank.

A launcher sees only the exits on its own node, and srun reports none to the ranks. So each rank has a watchdog, which
names a failed rank and ends this process even if it is stuck in a collective. One of its two threads writes heartbeats
to the store and looks for failures, of which the first to be stored wins. The other keeps time, since the store may be
what has frozen. Both count heartbeats, not seconds, so a job that is suspended as a whole can go on.
"""

import ipaddress
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import count, groupby
from typing import NamedTuple

import psutil
import torch.distributed as dist

from tunewright.errors import RankKilled, RunError, TunewrightError, class_name, exit_status, from_class_name
from tunewright.launch.dist_env import KILLED_MESSAGE, LOOPBACK, OUT_OF_MEMORY_HINT, DistEnv, node_name

_LEAVING_SECONDS = 10.0
_rounds = count()
_connections: dict[DistEnv, dist.Store] = {}  # kept open, so that no rank can reach a server that is about to close

# All in seconds.
HEARTBEAT = 0.5
SILENCE = 30.0  # without a heartbeat, after which a rank counts as lost
_GRACE = 4.0  # for a rank to notice a failure and raise by itself
_EARLY_GRACE = 20.0  # for it to reach the same validation error as another
_LINGER = 2.0  # before exiting, since a launcher may then kill the other ranks, and the store ends with rank 0
_CLEANUP = 15.0

_SHOWN_FRAMES, _SHOWN_GROUPS = 14, 6
_WAITING_FRAME = re.compile(r"torch/(distributed|cuda)/|distributed/rendezvous\.py")

AbortHandler = Callable[[TunewrightError], None]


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


# The watchdog


class PeerFailed(Exception):
    """Raised in a rank that waits for the others after one of them has failed."""


class Failure(NamedTuple):
    """Why the job stopped, as the ranks pass it to each other."""

    message: str
    bare_message: str | None = None  # if a rank raised an error: its message, without the rank's name
    kind: str = RunError.__name__
    early: bool = False  # raised before the work began, so the others may be about to raise the same
    from_main: bool = False
    lost: int = 0  # how many ranks will send nothing more
    reporter: int = 0  # the rank that shows it to the user

    @property
    def grace(self) -> float:
        return _EARLY_GRACE if self.early else _GRACE


class Watchdog:
    """One rank's watch on the job. If the rank cannot raise, `on_abort` gets the error and the process exits."""

    def __init__(
        self, store: dist.Store, rank: int, peers: Sequence[RankInfo], timeout: float, on_abort: AbortHandler
    ) -> None:
        self.me, self.peers = peers[rank], peers
        self.failure: Failure | None = None
        self.progress = 0  # how often this rank has reported some
        self._store, self._timeout, self._on_abort = store, timeout, on_abort
        self._local = {peer: process for peer in peers if peer.node == self.me.node and (process := peer.process())}
        self._watched = peers[rank - 1]  # the ranks form a ring, so that the store's load is linear
        self._watched_stack: list[str] = []
        self._deadline: tuple[float, str] | None = None
        self._deadline_age = _Staleness()
        self._store_silence = 0.0
        self._store_lost = self._raising = False
        self._main_thread = threading.get_ident()
        self._closed, self._exiting = threading.Event(), threading.Lock()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._threads = [self._heartbeat_thread, threading.Thread(target=self._abort_if_stuck, daemon=True)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._exiting:
            self._closed.set()
        for thread in self._threads:
            thread.join(HEARTBEAT if self._store_lost else _CLEANUP)

    @contextmanager
    def deadline(self, seconds: float, message: str) -> Iterator[None]:
        """Fail the job with this message if the block takes longer."""
        self._deadline = seconds, message
        try:
            yield
        finally:
            self._deadline = None

    def report(self, error: BaseException) -> None:
        """Tell the others that this rank has raised. For a broken connection, first wait for its cause to be found."""
        with self._exiting:
            self._raising = True
        if _is_connection_error(error):
            poll(lambda: self.failure, SILENCE + _GRACE)
        own = _raised(self.me, error, working=self.progress > 0)
        with self._using_store():
            if not self._store_lost:
                self._propose(own)
                self._store.set(f"report/{self.me.rank}", json.dumps(own))
                self._store.add("reports", 1)

    def agreed_error(self) -> TunewrightError:
        """Wait for the other ranks' reports, and return the error that all of them raise. Call `report` first."""
        assert self.failure
        failure, reports = self.failure, list[Failure]()
        expected = len(self.peers) - failure.lost
        if not self._wait_for_reports(expected, failure.grace):
            time.sleep(_LINGER)
            return _error_for(self.me.rank, failure)
        if not failure.lost:
            with self._using_store():
                entries = self._store.multi_get([f"report/{peer.rank}" for peer in self.peers])
                reports = [Failure(*json.loads(entry)) for entry in entries]
        self._heartbeat_thread.join(_LINGER)
        leave(self._store, self.me.rank, expected)
        return _error_for(self.me.rank, failure, reports)

    def _wait_for_reports(self, expected: int, seconds: float) -> bool:
        with self._using_store():
            return not self._store_lost and poll(lambda: self._store.add("reports", 0) >= expected, seconds)
        return False

    def _propose(self, failure: Failure) -> None:
        first = self._store.compare_set("failure", "", json.dumps(failure))
        self.failure = self.failure or Failure(*json.loads(first))

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            self._lose_store()

    def _lose_store(self) -> None:
        """Blame rank 0. Nothing can be agreed now, so rank 1 reports it, as does the first rank of each other node."""
        first_here = next(peer.rank for peer in self.peers if peer.node == self.me.node)
        what = f"does not answer: it or its launcher is frozen or was killed, or its node is down. {OUT_OF_MEMORY_HINT}"
        stack = self._watched_stack if self._watched.rank == 0 else []
        self._store_lost = True
        self.failure = self.failure or _lost(self.peers[0], first_here or 1, what, stack)

    def _send_heartbeats(self) -> None:
        silence, standstill, counted = _Staleness(), _Staleness(), 0
        with self._using_store(), suppress(KeyError):  # the main thread has ended, and has no stack
            for beat in count():
                self._store.set(f"beat/{self.me.rank}", json.dumps([beat, _stack_of(self._main_thread)]))
                fresh = self.progress - counted
                counted += fresh
                total = self._store.add("progress", fresh)
                watched_beat, self._watched_stack = self._read_heartbeat(self._watched)
                if self._store.check(["failure"]):
                    self.failure = self.failure or Failure(*json.loads(self._store.get("failure")))
                elif found := self._find_failure(silence.of(watched_beat), standstill.of(total) if total else 0):
                    self._propose(found)
                self._store_silence = 0
                if self.failure or self._closed.wait(HEARTBEAT):
                    return

    def _find_failure(self, silence: float, standstill: float) -> Failure | None:
        for peer, process in self._local.items():
            if not _is_alive(process):
                return _lost(peer, self.me.rank, KILLED_MESSAGE, kind=RankKilled)
        if silence >= SILENCE:
            what = f"has been silent for {SILENCE:g} s: it is frozen or was killed, or its node is down."
            return _lost(self._watched, self.me.rank, f"{what} {OUT_OF_MEMORY_HINT}", self._watched_stack)
        if standstill >= self._timeout:
            return _stalled(self.peers, [self._read_heartbeat(peer)[1] for peer in self.peers], self._timeout)
        if (deadline := self._deadline) and self._deadline_age.of(deadline) >= deadline[0]:
            return Failure(deadline[1])
        return None

    def _read_heartbeat(self, peer: RankInfo) -> tuple[int, list[str]]:
        key = f"beat/{peer.rank}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else (-1, [])

    def _abort_if_stuck(self) -> None:
        """Wait for a failure, and end the process if the main thread does not then raise it in time."""
        while not self.failure:
            if self._closed.wait(HEARTBEAT):
                return
            self._store_silence += HEARTBEAT
            if self._store_silence >= SILENCE and not self.failure:
                self._lose_store()
        if self._closed.wait(self.failure.grace) or (self._raising and self._closed.wait(_CLEANUP)):
            return
        with self._exiting:
            if self._closed.is_set():
                return
            error = _error_for(self.me.rank, self.failure)
            try:
                self._on_abort(error)
                time.sleep(_LINGER)
            finally:
                os._exit(exit_status(error))


@dataclass
class _Staleness:
    """Measures for how many seconds a value, which is checked once each heartbeat, has stayed the same."""

    _value: object = None
    _beats: int = 0

    def of(self, value: object) -> float:
        self._beats = self._beats + 1 if value == self._value else 0
        self._value = value
        return self._beats * HEARTBEAT


def _raised(peer: RankInfo, error: BaseException, working: bool) -> Failure:
    if isinstance(error, TunewrightError):
        return Failure(f"{peer}: {error}", str(error), class_name(error), early=not working, from_main=peer.rank == 0)
    if isinstance(error, KeyboardInterrupt):
        return Failure(f"{peer} was interrupted.", lost=1, reporter=int(peer.rank == 0))
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(f"{peer} failed:\n{trace}", f"Every rank failed:\n{trace}", class_name(error))


def _lost(peer: RankInfo, finder: int, what: str, stack: Sequence[str] = (), kind: type = RunError) -> Failure:
    """Describe a rank that will send nothing more. If it is rank 0, the rank that noticed reports it."""
    last_seen = "\n".join([" It was last at:", *stack[-_SHOWN_FRAMES:]]) if stack else ""
    return Failure(f"{peer} {what}{last_seen}", kind=kind.__name__, lost=1, reporter=0 if peer.rank else finder)


def _stalled(peers: Sequence[RankInfo], stacks: Sequence[Sequence[str]], seconds: float) -> Failure:
    """Group the ranks by their stacks. The likely culprit comes first: its group is smallest, and it is not waiting."""
    alike = defaultdict(list)
    for peer, stack in zip(peers, stacks, strict=True):
        waiting = next((depth for depth, frame in enumerate(stack) if _WAITING_FRAME.search(frame)), None)
        alike[waiting is not None, *stack[:waiting]].append(peer)
    groups = [alike[key] for key in sorted(alike, key=lambda key: (len(alike[key]), key[0]))]
    lines = [f"No rank has made progress for {seconds:g} s (parallel.timeout). Where they are, the odd ones first:"]
    for group in groups[:_SHOWN_GROUPS]:
        lines += [f"{describe_ranks(group)}:", *stacks[group[0].rank][-_SHOWN_FRAMES:]]
    if rest := sorted((peer for group in groups[_SHOWN_GROUPS:] for peer in group), key=lambda peer: peer.rank):
        lines.append(f"Elsewhere: {describe_ranks(rest)}.")
    return Failure("\n".join(lines))


def _error_for(rank: int, first: Failure, reports: Sequence[Failure] = ()) -> TunewrightError:
    """Return the error for a rank to raise. It names no rank if all had the same one, or if rank 0 refused the job."""
    cause = reports[0] if first.early and reports and reports[0].early else first
    unanimous = {report.bare_message for report in reports} == {cause.bare_message}
    bare = cause.bare_message if unanimous or (cause.early and cause.from_main) else None
    error = from_class_name(cause.kind, bare or cause.message)
    error.shown_elsewhere = rank != first.reporter
    return error


def _is_connection_error(error: BaseException | None) -> bool:
    """Return whether this is what a rank sees when another has gone."""
    if error is None or isinstance(error, TunewrightError):
        return False
    from_gloo = isinstance(error, RuntimeError) and re.search(r"gloo[/\\]|by peer", str(error)) is not None
    return isinstance(error, dist.DistError) or from_gloo or _is_connection_error(error.__cause__)


def _stack_of(thread: int) -> list[str]:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    return [f"  {file}:{line} in {name}" for file, line, name in reversed(places) if not name.endswith("_call_impl")]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
