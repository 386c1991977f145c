"""This machine's GPUs, and the table of which job has claimed each."""

import os
import re
import socket
import subprocess
from collections.abc import Sequence
from itertools import takewhile

from sqlalchemy import Column, Connection, String, Table, select

from tunewright.errors import SpecError
from tunewright.service.db import PREFIX, metadata

CPU = "cpu"  # the one device of a machine without GPUs
_NUMBER = re.compile(r"\+?\d+")  # CUDA ignores what follows it

claims = Table(
    f"{PREFIX}claims",
    metadata,
    Column("host", String, primary_key=True),
    Column("device", String, primary_key=True),
    Column("job", String, nullable=False),
)


class Devices:
    """A pool of devices that jobs claim. GPUs are named by UUID, so that servers that see different subsets agree."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        """By default the pool is the visible GPUs. Give `names` to share out something else."""
        self.host = socket.gethostname()
        self.all = tuple(names) or _visible_gpus() or (CPU,)

    def free(self, connection: Connection) -> list[str]:
        held = set(connection.scalars(select(claims.c.device).where(claims.c.host == self.host)))
        return [device for device in self.all if device not in held]

    def claim(self, connection: Connection, job: str, count: int) -> list[str]:
        """Claim `count` free devices for the job. If there are fewer, claim none."""
        if len(chosen := self.free(connection)[:count]) < count:
            return []
        connection.execute(claims.insert(), [{"host": self.host, "device": device, "job": job} for device in chosen])
        return chosen

    def release(self, connection: Connection, job: str) -> None:
        connection.execute(claims.delete().where(claims.c.job == job))


def confined_to(devices: Sequence[str]) -> dict[str, str]:
    """Return the variables that let a process see only these devices."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(device for device in devices if device != CPU)}


def listed_gpus() -> dict[str, str]:
    """Return the GPUs' names by UUID, in PCI order. A broken driver is an error, not a fallback to the CPU."""
    command = ["nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except FileNotFoundError:
        return {}
    except (OSError, subprocess.SubprocessError) as error:
        said = str(getattr(error, "stdout", None) or error).strip()
        raise SpecError(f"nvidia-smi failed: {said}\nFix that, or set CUDA_VISIBLE_DEVICES= to use no GPU.") from None
    return dict(re.findall(r"(GPU-[\w-]+)(?:, (.*))?", listed))


def _visible_gpus() -> tuple[str, ...]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that does not name exactly one GPU."""
    gpus = {} if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) == "" else listed_gpus()
    if visible is None or not gpus:
        return tuple(gpus)
    entries = [entry.strip() for entry in visible.split(",")]
    chosen = tuple(takewhile(bool, (_resolve_uuid(entry, list(gpus)) for entry in entries)))
    if len(set(chosen)) < len(chosen):
        raise SpecError(f"CUDA_VISIBLE_DEVICES={visible} names a GPU twice, so CUDA would use none. Name each once.")
    numbered = any(map(_NUMBER.match, entries[: len(chosen)])) and len(chosen) < len(gpus)
    if numbered and len(set(gpus.values())) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise SpecError(
            f"This machine's GPUs differ, so CUDA and nvidia-smi may number them differently in "
            f"CUDA_VISIBLE_DEVICES={visible}. Name them by UUID, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return chosen


def _resolve_uuid(entry: str, uuids: Sequence[str]) -> str:
    """Return the full UUID that an entry names, or "". A MIG instance is not listed, and keeps its name."""
    if number := _NUMBER.match(entry):
        return uuids[int(number[0])] if int(number[0]) < len(uuids) else ""
    if entry.startswith("MIG-"):
        return entry
    matching = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
    return matching[0] if len(matching) == 1 else ""
