"""Starting a job's processes on this machine, and standing in for them: the caller sees what it would of one."""

import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from tunewright.config.spec import Spec
from tunewright.distributed import failures, store
from tunewright.distributed.roll import node_name
from tunewright.errors import RankKilled, RunError, SpecError, from_class_name
from tunewright.launch.seat import LOOPBACK
from tunewright.runs.folder import Event, Run, check_available
from tunewright.training import hardware, ranks
from tunewright.training.child import RELAYED_SIGINT
from tunewright.training.signals import stop_requests

_CPU_WORKERS = 16  # allowed however few cores there are, for trying layouts out
_log = logging.getLogger("tunewright")


def train_in_workers(spec: Spec, run: Run, resume: bool, on_event: Callable[[Event], None]) -> None:
    """However this ends, the workers have ended."""
    check_available(run, resume)
    _check_count(spec.parallel.processes, hardware.choose_device(spec.train.device))
    ranks.check_layout(spec)
    size, server = spec.parallel.processes, store.serve()
    order = {"spec": spec.model_dump(mode="json"), "out": str(run.path), "resume": resume, "parent": os.getpid()}
    with stop_requests() as signals, ExitStack() as stack:
        workers = [stack.enter_context(_started(rank, size, server.port)) for rank in range(size)]
        interrupted = not _serve(workers, order, on_event, signals)
    if interrupted:  # before there was anything to save, so it does what it would have done to the caller
        signal.raise_signal(signals[0])
        raise RunError(f"{signals[0].name} stopped the workers before they could save.")


def _check_count(count: int, device: torch.device) -> None:
    if device.type == "cuda" and count > (gpus := torch.cuda.device_count()):
        raise SpecError(f"parallel.processes={count}, but each needs a GPU and there are {gpus} here. Use {gpus}.")
    if device.type == "cpu" and count > (most := max(_CPU_WORKERS, os.cpu_count() or 1)):
        raise SpecError(f"parallel.processes={count} is too many for this machine's CPU. Use at most {most}.")


class _Worker:
    def __init__(self, rank: int, process: subprocess.Popen[bytes], line: socket.socket) -> None:
        self.rank, self.process, self.open = rank, process, True
        self._line, self._unread = line, b""

    def fileno(self) -> int:
        return self._line.fileno()

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # its exit status will tell
            self._line.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any]:
        try:
            data = self._line.recv(1 << 16)
        except ConnectionError:
            data = b""
        self.open = bool(data)
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def check(self) -> None:
        if not (status := self.process.poll()):
            return
        how = f"exited with status {status}" if status > 0 else f"was killed by {signal.Signals(-status).name}"
        # Another rank may notice a kill first, and it cannot know the signal.
        what = failures.KILLED if status == -signal.SIGKILL else f"{how}. Anything that it printed is above."
        kind = RankKilled if -status in (signal.SIGKILL, signal.SIGTERM) else RunError
        raise kind(f"Rank {self.rank} on {node_name()} {what}")


@contextmanager
def _started(rank: int, size: int, port: int) -> Iterator[_Worker]:
    """A new interpreter, since forking is unsafe with CUDA and multiprocessing would run the caller's script again."""
    variables = {
        **{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port},
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path),
        **({"HF_HUB_DISABLE_PROGRESS_BARS": 1} if rank else {}),
    }
    ours, theirs = socket.socketpair()
    # A terminal's Ctrl-C reaches the workers too, and would count twice. They inherit this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with ours, theirs:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunewright.training.child", str(theirs.fileno())],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        except OSError as error:
            raise RunError(f"Cannot start rank {rank}: {error.strerror}.") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        try:
            yield _Worker(rank, process, ours)
        finally:
            process.kill()
            process.wait()


def _serve(
    workers: Sequence[_Worker], order: dict[str, Any], on_event: Callable[[Event], None], signals: list[signal.Signals]
) -> bool:
    """Until the workers have finished, or one has failed. False if a signal came too early for them to save."""
    leader, training, relayed = workers[0], False, 0

    def relay_signals() -> None:
        nonlocal relayed
        for number in signals[relayed:]:
            leader.process.send_signal(RELAYED_SIGINT if number == signal.SIGINT else number)
            relayed += 1

    for worker in workers:
        worker.send(order)
    while any(worker.open or worker.process.poll() != 0 for worker in workers):
        if signals and not training:
            return False
        relay_signals()
        speaking = select.select([worker for worker in workers if worker.open], [], [], 0.1)[0]
        for kind, content in (message for worker in speaking for message in worker.receive()):
            if kind == "log" and _log.isEnabledFor(content["levelno"]):
                _log.handle(logging.makeLogRecord(content))
            elif kind == "event":
                on_event(content)
                training = True
                relay_signals()  # first, so that a signal that the listener sent takes effect at this very step
                leader.send("go on")
            elif kind == "error":
                raise from_class_name(*content)
            elif kind == "interrupted":
                return False
        for worker in (worker for worker in workers if not worker.open):
            if signals and worker.process.poll() == -signals[0]:
                return False
            worker.check()
    return True
