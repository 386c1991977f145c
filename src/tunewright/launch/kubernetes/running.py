"""A pod's main container: it runs a step's command, and tells the server how that goes. The command never waits."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from tunewright.errors import RunError, Unanswered
from tunewright.launch import launchers
from tunewright.launch.kubernetes.link import OUTPUT, Link
from tunewright.launch.kubernetes.mirror import Mirror
from tunewright.launch.seat import LOOPBACK
from tunewright.runs import atomic

PORT = 23456
_EVERY_SECONDS, _PARTING_SECONDS, _MEETING_SECONDS = 1, 10, 3600
_OF_PODS = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(PORT)}


def run(folder: Path, processes: int, arguments: list[str]) -> int:
    """The command's exit status. It is 0 only once the server has everything."""
    link = Link()
    mirror, stopped = Mirror(link, folder), list[float]()
    seat = {name: os.environ.pop(name, default) for name, default in _OF_PODS.items()}
    is_main, several = seat["RANK"] == "0", processes * int(seat["WORLD_SIZE"]) > 1
    if is_main:
        atomic.remove(folder / OUTPUT)
    command = [*_torchrun(seat, processes), *launchers.COMMAND] if several else launchers.COMMAND
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    child = subprocess.Popen([*command, *arguments], env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def stop(*_: object) -> None:
        stopped.append(time.monotonic())
        _terminate(child, several)

    def send() -> None:
        mirror.send_log()
        if is_main:
            mirror.send_run()

    signal.signal(signal.SIGTERM, stop)
    (listener := threading.Thread(target=_listen, args=[child.stdout, mirror], daemon=True)).start()
    while child.poll() is None:
        for work in (mirror.send_log, mirror.send_run)[: 1 + is_main]:
            with suppress(RunError, OSError):
                work()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EVERY_SECONDS)
    listener.join(_EVERY_SECONDS)
    status = child.returncode if child.returncode >= 0 else 128 - child.returncode

    def is_late() -> bool:
        return bool(stopped) and time.monotonic() > stopped[0] + _PARTING_SECONDS

    try:
        link.patiently(send, is_late)
        if is_main and not status:
            link.patiently(mirror.send_output, is_late)
    except RunError as error:
        print(said := f"Error: {error}", file=sys.stderr)
        mirror.hear(f"{said}\n".encode())
        with suppress(RunError):
            mirror.send_log()
        status = status or (os.EX_TEMPFAIL if isinstance(error, Unanswered) else 2)
    return 128 + signal.SIGTERM if stopped and status else status


def _torchrun(seat: dict[str, str], processes: int) -> list[str]:
    """The variables count pods. One may wait long for another, whose node has yet to get the image or the model."""
    options = {
        "nnodes": seat["WORLD_SIZE"],
        "node-rank": seat["RANK"],
        "nproc-per-node": processes,
        "master-addr": seat["MASTER_ADDR"],
        "master-port": seat["MASTER_PORT"],
        "rdzv-conf": f"timeout={_MEETING_SECONDS}",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-P", "-m", "tunewright.launch.torchrun", *flags, "--no-python"]


def _terminate(child: subprocess.Popen[bytes], is_torchrun: bool) -> None:
    """torchrun would give its workers only 30 s to save, so they are told directly."""
    with suppress(psutil.Error):
        process = psutil.Process(child.pid)
        for target in (process.children() if is_torchrun else []) or [process]:
            target.terminate()


def _listen(output: IO[bytes], mirror: Mirror) -> None:
    while text := os.read(output.fileno(), 2**16):
        mirror.hear(text)
        sys.stdout.buffer.write(text)
        sys.stdout.flush()
