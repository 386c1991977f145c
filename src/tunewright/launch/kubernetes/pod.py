"""What runs in a job's pods, which share no disk with the server and reach it over HTTP.

`fetch` is the init container, and `run` is the main one. Each reports the kind of a failure in its exit status.
"""

import fcntl
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx2
import psutil

from tunewright.errors import DISK_FULL_STATUS, ERROR_STATUS, EXIT_CODES_VARIABLE, RunError, Unanswered, is_disk_full
from tunewright.launch.dist_env import LOOPBACK
from tunewright.launch.local import COMMAND
from tunewright.runs import atomic
from tunewright.runs.child import child_environment, python_command
from tunewright.runs.folder import EVENTS, EXPORTS, INPUTS, MARKER, REPORT, SPEC, TRACKING, EventTail, Run

CALLBACK_PREFIX = "/internal/v1/jobs"
URL_VARIABLE, TOKEN_VARIABLE = "TUNEWRIGHT_CALLBACK_URL", "TUNEWRIGHT_CALLBACK_TOKEN"
CHUNK_BYTES = 16 * 2**20
MASTER_PORT = 23456
DATA, RUN, OUTPUT = "data", "run", "output"  # in a job's folder
_TRACKER_FILES = [f"{TRACKING}/{name}.json" for name in ("mlflow", "wandb", "otel")]
# What the server keeps of a run, in the order in which it is sent. Checkpoints stay on the workspace.
RUN_FILES = (INPUTS, SPEC, EVENTS, MARKER, REPORT, EXPORTS, *_TRACKER_FILES)

_UPLOAD_INTERVAL_SECONDS = 1
_RETRY_SECONDS = 3600  # how long a pod waits for the server
_SHUTDOWN_SECONDS = 10  # the same, once the pod has been told to stop
_RENDEZVOUS_SECONDS = 3600  # another pod's node may have yet to get the image or the model
_LOG_BUFFER_BYTES = 2**20  # of output, while the server is away
# The Job sets these if there are several pods. WORLD_SIZE and RANK count pods, not processes.
_NODE_DEFAULTS = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(MASTER_PORT)}

T = TypeVar("T")


def fetch(folder: Path, models: Path) -> None:
    """Download the job's spec, data and models from the server, unless they are here already."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # process 1 would ignore it
    try:
        server = CallbackClient()
        inputs = server.retry(server.inputs)
        with atomic.writing(models):
            models.mkdir(parents=True, exist_ok=True)
        with _locked(folder / SPEC):
            atomic.write_text(folder / SPEC, inputs["spec"])
        for part, sizes in inputs["parts"].items():
            target = (folder if part == DATA else models) / part
            with _locked(target):
                if not target.exists():
                    _download_folder(server, part, sizes, target)
    except RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_exit_status(error))


def run(folder: Path, processes: int, arguments: list[str]) -> int:
    """Run a step's command, and upload its log and files as it goes. The command never waits for the server.

    Return the command's exit status, which is 0 only once the server has everything.
    """
    server = CallbackClient()
    uploader = Uploader(server, folder)
    node = {name: os.environ.pop(name, default) for name, default in _NODE_DEFAULTS.items()}
    is_main = node["RANK"] == "0"
    distributed = processes * int(node["WORLD_SIZE"]) > 1
    if is_main:
        atomic.remove(folder / OUTPUT)
    child = subprocess.Popen(
        [*(_torchrun(node, processes) if distributed else []), *COMMAND, *arguments],
        env=child_environment(os.environ | {"PYTHONUNBUFFERED": "1", EXIT_CODES_VARIABLE: "1"}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    deadline: float | None = None

    def stop(*_: object) -> None:
        nonlocal deadline
        deadline = deadline or time.monotonic() + _SHUTDOWN_SECONDS
        _terminate(child, distributed)

    def is_late() -> bool:
        return deadline is not None and time.monotonic() > deadline

    signal.signal(signal.SIGTERM, stop)
    reader = threading.Thread(target=_tee, args=[child.stdout, uploader], daemon=True)
    reader.start()
    uploads = [uploader.send_log, uploader.send_run] if is_main else [uploader.send_log]
    while child.poll() is None:
        for upload in uploads:
            with suppress(RunError, OSError):
                upload()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_UPLOAD_INTERVAL_SECONDS)
    reader.join(_UPLOAD_INTERVAL_SECONDS)

    status = child.returncode if child.returncode >= 0 else 128 - child.returncode
    if is_main and not status:
        uploads.append(uploader.send_output)
    try:
        for upload in uploads:
            server.retry(upload, give_up=is_late)
    except RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        uploader.buffer_log(f"Error: {error}\n".encode())
        with suppress(RunError):
            uploader.send_log()
        status = status or _exit_status(error)
    return 128 + signal.SIGTERM if deadline and status else status


class CallbackClient:
    """Calls the server's routes for pods. It raises `Unanswered` whenever a retry may succeed."""

    def __init__(self) -> None:
        try:
            url, token = os.environ[URL_VARIABLE], os.environ.pop(TOKEN_VARIABLE)
        except KeyError as error:
            raise RunError(f"This command is for the service's own pods, and {error} is not set.") from None
        headers = {"authorization": f"Bearer {token}"}
        self._http = httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        self._last_answer = time.monotonic()

    def retry(self, work: Callable[[], T], give_up: Callable[[], bool] = lambda: False) -> T:
        """Repeat the work while the server is away, but not for ever, since the pod holds GPUs."""
        began, pause = time.monotonic(), 0.5
        last_message = None
        while True:
            try:
                return work()
            except Unanswered as error:
                if give_up() or time.monotonic() > max(began, self._last_answer) + _RETRY_SECONDS:
                    raise
                if str(error) != last_message:
                    last_message = str(error)
                    print(f"{error} Trying again.", file=sys.stderr, flush=True)
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def inputs(self) -> Any:
        """Return the job's spec, and the sizes of the files in each part: the data, and each model."""
        with self._request("GET", "inputs") as reply:
            reply.read()
            return reply.json()

    def download(self, part: str, name: str, size: int, file: Path) -> None:
        """Download one file of a part, resuming from what is there already."""
        with file.open("ab") as stream:
            if stream.tell() < size:
                headers = {"range": f"bytes={stream.tell()}-"}
                with self._request("GET", f"inputs/{part}", params={"name": name}, headers=headers) as reply:
                    stream.writelines(reply.iter_bytes())
            if stream.tell() != size:
                file.unlink()
                raise RunError(f"{name} changed on the server while it was being fetched.")

    def upload(self, name: str, file: Path, start: int = 0, end: int | None = None) -> Iterator[int]:
        """Upload a range of a file in chunks. After each, yield how many bytes of the file the server has."""
        with file.open("rb") as stream:
            end = os.fstat(stream.fileno()).st_size if end is None else end
            stream.seek(start)
            while (chunk := stream.read(min(CHUNK_BYTES, end - start))) or not end:  # an empty file is one empty chunk
                with self._request("PUT", "files", params={"name": name, "offset": start}, content=chunk):
                    start += len(chunk)
                yield start
                if not end:
                    return

    def log(self, text: bytes) -> None:
        with self._request("POST", "log", content=text):
            pass

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    transient = reply.is_server_error or reply.status_code in (408, 429)
                    text = re.sub(r"\s+", " ", reply.read()[:500].decode(errors="replace"))
                    raise (Unanswered if transient else RunError)(f"The server answered {reply.status_code}: {text}")
                try:
                    yield reply
                finally:
                    self._last_answer = time.monotonic()
        except httpx2.HTTPError as error:
            raise Unanswered(f"The server is not answering at {self._http.base_url.host}: {error}.") from None


class Uploader:
    """Keeps the server's copy of a step's log and files up to date. Each call resumes where a failed one stopped."""

    def __init__(self, server: CallbackClient, folder: Path) -> None:
        self._server, self._folder = server, folder
        self._events = EventTail(Run(folder / RUN))
        self._stamps: dict[str, tuple[int, int]] = {}  # each file's time and size when it was last sent
        self._sent: dict[str, int] = {}  # how many bytes of each file the server has
        self._log = bytearray()
        self._log_lock = threading.Lock()

    def buffer_log(self, text: bytes) -> None:
        with self._log_lock:
            self._log += text
            del self._log[:-_LOG_BUFFER_BYTES]

    def send_log(self) -> None:
        with self._log_lock:
            unsent, self._log = bytes(self._log), bytearray()
        try:
            if unsent:
                self._server.log(unsent)
                unsent = b""
        finally:
            with self._log_lock:
                self._log[:0] = unsent

    def send_run(self) -> None:
        """Send the new events, and any other of the run's small files that has changed."""
        for name in (f"{RUN}/{name}" for name in RUN_FILES):
            if not (file := self._folder / name).exists():
                continue
            if file.name == EVENTS:
                _, rewound = self._events.read()
                if rewound:
                    self._sent.pop(name, None)
                self._send(name, self._events.offset)
            elif self._stamps.get(name) != (stamp := (file.stat().st_mtime_ns, file.stat().st_size)):
                self._sent.pop(name, None)
                self._send(name)
                self._stamps[name] = stamp

    def send_output(self) -> None:
        """Send the files that an export has written."""
        for file in sorted(filter(Path.is_file, (self._folder / OUTPUT).rglob("*"))):
            self._send(file.relative_to(self._folder).as_posix(), file.stat().st_size)

    def _send(self, name: str, end: int | None = None) -> None:
        if end is not None and self._sent.get(name) == end:
            return
        try:
            for size in self._server.upload(name, self._folder / name, self._sent.get(name, 0), end):
                self._sent[name] = size
        except RunError as error:
            if not isinstance(error, Unanswered):
                self._sent.pop(name, None)  # start over, since a server restored from a backup has less of the file
            raise


def _exit_status(error: RunError) -> int:
    if isinstance(error, Unanswered):
        return os.EX_TEMPFAIL  # so that a server that comes back retries the step
    return DISK_FULL_STATUS if is_disk_full(error) else ERROR_STATUS


def _download_folder(server: CallbackClient, part: str, sizes: dict[str, int], target: Path) -> None:
    """Download into a draft folder and rename it. If this pod is evicted, the next one resumes the draft."""
    draft = target.with_name(f".{target.name}{atomic.PARTIAL}")
    draft.mkdir(exist_ok=True)
    for name, size in sizes.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        server.retry(partial(server.download, part, name, size, draft / name))
        atomic.sync(draft / name)
    draft.rename(target)
    atomic.sync(target.parent)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep the other pods that share the volume from writing this path."""
    with atomic.writing(path), path.with_name(f".{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _torchrun(node: dict[str, str], processes: int) -> list[str]:
    """Return the start of a command that runs the rest once for each of this pod's ranks."""
    return python_command(
        "tunewright.launch.torchrun",
        f"--nnodes={node['WORLD_SIZE']}",
        f"--node-rank={node['RANK']}",
        f"--nproc-per-node={processes}",
        f"--master-addr={node['MASTER_ADDR']}",
        f"--master-port={node['MASTER_PORT']}",
        f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}",
        "--no-python",
    )


def _terminate(child: subprocess.Popen[bytes], is_torchrun: bool) -> None:
    """Send SIGTERM to the ranks themselves, because torchrun would give them only 30 s to save."""
    with suppress(psutil.Error):
        process = psutil.Process(child.pid)
        ranks = process.children() if is_torchrun else []
        for target in ranks or [process]:
            target.terminate()


def _tee(output: IO[bytes], uploader: Uploader) -> None:
    """Copy the command's output to the server's log and to the pod's own."""
    while text := os.read(output.fileno(), 2**16):
        uploader.buffer_log(text)
        sys.stdout.buffer.write(text)
        sys.stdout.flush()
