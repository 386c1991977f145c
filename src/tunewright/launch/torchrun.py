"""Starting ranks with PyTorch's elastic launcher, as local workers or in a pod.

For local workers, `run_in_workers` starts the launcher as a child, and the launcher starts the workers. They all
share the child's pipes, through which events, log records and errors reach the caller. The launcher has a process of
its own because it takes over signal handlers and environment variables, and cannot be stopped from another thread.

`python -m tunewright.launch.torchrun` takes `local FOLDER COUNT` to be that launcher, `worker FOLDER` to be a worker,
and otherwise torchrun's own arguments. torch is imported only after each has set itself up, since that takes seconds.
"""

import json
import logging
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from tunewright.errors import (
    ERROR_STATUS,
    RankKilled,
    RunError,
    StopTraining,
    TunewrightError,
    class_name,
    from_class_name,
)
from tunewright.launch.dist_env import KILLED_MESSAGE, LOOPBACK, is_secondary_rank, node_name
from tunewright.runs.child import (
    Channel,
    Child,
    collect_less,
    connect_to_parent,
    exit_with_parent,
    python_command,
    stop_requests,
)
from tunewright.runs.folder import Event

_MODULE = "tunewright.launch.torchrun"
_CALL_FILE = "call.json"
# Workers block SIGINT and get this in its place, so a Ctrl-C that a scheduler sends to every process counts only once.
_RELAYED_SIGINT = signal.SIGUSR1
_RECORD_FIELDS = ("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName", "created")
_REAPING_SECONDS = 30
_log = logging.getLogger("tunewright")


def run_in_workers(
    function: Callable[..., None], arguments: list[Any], count: int, on_event: Callable[[Event], None]
) -> None:
    """Call `function(caller, *arguments)` in `count` new ranks on this machine. The arguments must be JSON values.

    Their events, log records and errors arrive here, and Ctrl-C and SIGTERM are passed on to rank 0. However this call
    ends, the workers have ended.
    """
    with tempfile.TemporaryDirectory(prefix="tunewright-") as folder:
        Path(folder, _CALL_FILE).write_text(json.dumps([f"{function.__module__}:{function.__name__}", arguments]))
        try:
            workers = _Workers(_MODULE, "local", folder, count)
        except OSError as error:
            raise RunError(f"Cannot start the workers: {error.strerror}.") from None
        with closing(workers), workers.following_ctrl_z(), stop_requests(workers.relay_signal) as signals:
            failure = workers.serve(on_event, signals)
    if workers.interrupted:  # there was nothing to save yet, so the signal does what it would have done to the caller
        signal.raise_signal(signals[0])
        raise RunError(f"{signals[0].name} stopped the workers before they could save.")
    if failure:
        raise failure


class _Workers(Child):
    """The launcher's process, as the caller's handle on it and its workers."""

    interrupted = False
    _main_pid: int | None = None  # known from rank 0's first event, after which it can handle a signal

    def serve(self, on_event: Callable[[Event], None], signals: list[signal.Signals]) -> TunewrightError | None:
        """Handle the workers' messages until they finish or are interrupted. Return the error of any that fails."""
        failure: TunewrightError = RankKilled(f"The process that started the workers {KILLED_MESSAGE}")
        for kind, *content in self:
            if self.interrupted or kind == "finished":
                return None
            if kind == "log" and _log.isEnabledFor(content[0]["levelno"]):
                _log.handle(logging.makeLogRecord(content[0]))
            elif kind == "event":
                self._main_pid, event = content
                try:
                    on_event(event)
                    self.send("continue")
                except StopTraining:
                    self.send("stop")
            elif kind == "error":
                failure = from_class_name(*content)
                if not isinstance(failure, RankKilled):  # for that, wait: only the launcher knows the signal
                    return failure
            elif kind == "interrupted":
                self.interrupted = bool(signals)
                return RunError("A worker was interrupted.")
            elif kind == "exited":
                rank, status = content
                self.interrupted = -status in signals
                return _exit_error(rank, status)
        return failure

    def relay_signal(self, number: signal.Signals) -> None:
        if self._main_pid is None:
            self.interrupted = True
            self._kill()
            return
        with suppress(ProcessLookupError):
            os.kill(self._main_pid, _RELAYED_SIGINT if number == signal.SIGINT else number)

    @contextmanager
    def following_ctrl_z(self) -> Iterator[None]:
        """Suspend the workers whenever the caller is. They have their own sessions, which a terminal does not reach."""

        def suspend(*_: object) -> None:
            self._signal_all(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal_all(signal.SIGCONT)

        is_main_thread = threading.current_thread() is threading.main_thread()  # only it may set a handler
        with ExitStack() as restore:
            if is_main_thread and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
                restore.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, suspend))
            yield

    def _signal_all(self, number: signal.Signals) -> None:
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(self.process.pid)
            for process in (launcher, *launcher.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def close(self) -> None:
        self._kill()
        super().close()

    def _kill(self) -> None:
        """Kill the workers, and then the launcher once it has had time to see them end."""
        if self.process.poll() is not None:
            return
        workers = psutil.Process(self.process.pid).children(recursive=True)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_REAPING_SECONDS if workers else 0)
        self.process.kill()


def _exit_error(rank: int, status: int) -> RunError:
    who = f"Rank {rank} on {node_name()}"
    if status == -signal.SIGKILL:
        return RankKilled(f"{who} {KILLED_MESSAGE}")
    how = f"exited with status {status}" if status > 0 else f"was killed by {signal.Signals(-status).name}"
    kind = RankKilled if status == -signal.SIGTERM else RunError
    return kind(f"{who} {how}. Anything that it printed is above.")


def _launch_locally(folder: str, count: int) -> None:
    """Run the elastic launcher on loopback, and tell the caller how it ended."""
    # On these the launcher would give its workers only 30 s to save. Later threads, and the workers, inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    exit_with_parent()
    caller = Channel(sys.stdin.buffer, sys.stdout.buffer)  # left in place for the workers to inherit
    try:
        caller.send(_elastic_launch(folder, count))
    except Exception as error:
        caller.send(["error", class_name(error), f"Cannot start the workers: {error}"])


def _elastic_launch(folder: str, count: int) -> list[object]:
    """Run the workers. Return the caller's last message, with the rank and exit status of the first that fails."""
    _import_launcher_quietly()
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # The launcher's own store would listen on every interface. It shares this one instead, as both are multi-tenant.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id="tunewright",
        rdzv_backend="static",
        rdzv_endpoint=f"{LOOPBACK}:{store.port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(folder),
    )
    python, *arguments = python_command(_MODULE, "worker", folder)
    try:
        elastic_launch(config, python)(*arguments)
    except ChildFailedError as error:
        rank, failure = next(iter(error.failures.items()))  # the launcher ended those that follow
        return ["exited", rank, failure.exitcode]
    return ["finished"]


class Caller(logging.Handler):
    """A worker's connection to the process that called `run_in_workers`. Only rank 0 may send events."""

    def __init__(self) -> None:
        super().__init__()
        self.channel = connect_to_parent()
        self._awaiting_reply = threading.Lock()

    def on_event(self, event: Event) -> None:
        """Send an event and wait for the caller's listener, as training does in a single process."""
        with self._awaiting_reply:
            self.channel.send(["event", os.getpid(), event])
            if self.channel.receive() == "stop":
                raise StopTraining

    def on_error(self, error: TunewrightError) -> None:
        self.channel.send(["error", class_name(error), str(error)])

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: getattr(record, name) for name in _RECORD_FIELDS}
        self.channel.send(["log", fields | {"msg": record.getMessage()}])


def _work(folder: str) -> int:
    """Be one local worker, and return its exit status."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(_RELAYED_SIGINT, _handle_as_sigint)
    exit_with_parent()
    del os.environ["TORCHELASTIC_RUN_ID"]  # it would delay SIGTERM, which is needless when the launcher names the cause
    caller = Caller()
    _log.addHandler(caller)
    _log.setLevel(logging.DEBUG)
    _log.propagate = False
    if is_secondary_rank():
        _log.disabled = True
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    function, arguments = json.loads(Path(folder, _CALL_FILE).read_text())
    try:
        pkgutil.resolve_name(function)(caller, *arguments)
    except TunewrightError as error:
        caller.on_error(error)
        return ERROR_STATUS
    except KeyboardInterrupt:
        caller.channel.send(["interrupted"])
        return 128 + signal.SIGINT
    return 0


def _handle_as_sigint(_: int, frame: FrameType | None) -> None:
    if callable(handler := signal.getsignal(signal.SIGINT)):
        handler(signal.SIGINT, frame)


def _torchrun(arguments: list[str]) -> int:
    """Run torchrun for a pod. Return the status of a worker that failed, and add nothing to that worker's error."""
    _import_launcher_quietly()
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run.run(run.parse_args(arguments))
    except ChildFailedError as error:
        statuses = [failure.exitcode for failure in error.failures.values()]
        status = min(statuses, key=lambda status: (status < 0, status))  # it ends the others with a signal
        return status if status > 0 else 128 - status
    except Exception as error:  # the pods did not meet, or torchrun itself was told to stop
        print(f"torchrun stopped: {error}", file=sys.stderr)
        return os.EX_TEMPFAIL
    return 0


def _import_launcher_quietly() -> None:
    """Import the launcher with its logs off, since its store would print a stack whenever another node ends first."""
    level, before = "TORCH_CPP_LOG_LEVEL", dict(os.environ)
    os.environ[level] = "ERROR"  # torch reads this on import
    import_module("torch.distributed.run")
    del os.environ[level]
    os.environ.update(before)
    logging.disable()


if __name__ == "__main__":
    collect_less()
    match sys.argv[1:]:
        case ["local", folder, count]:
            _launch_locally(folder, int(count))
        case ["worker", folder]:
            sys.exit(_work(folder))
        case arguments:
            sys.exit(_torchrun(arguments))
