"""Disk space, checked before the work that would fill it."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from tunewright.errors import RunError

Need = tuple[str, Path, int]  # for what, where, and how many bytes


def check_room(needs: Iterable[Need]) -> None:
    """Needs on one file system add up."""
    disks = defaultdict(list)
    for what, place, size in needs:
        existing = next(folder for folder in (place, *place.parents) if folder.exists())
        disks[existing.stat().st_dev].append((what, existing, size))
    for shared in disks.values():
        folder, total = shared[0][1], sum(size for *_, size in shared)
        if total > (free := shutil.disk_usage(folder).free):
            parts = ", ".join(f"{decimal(size)} for {what}" for what, _, size in shared if size)
            raise RunError(
                f"{folder} has {decimal(free)} free, and these steps need {decimal(total)} ({parts}). "
                "Make room, or leave out a step: try does not need merge."
            )
