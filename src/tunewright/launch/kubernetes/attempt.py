"""One try at a step, as its folder on the server records it."""

import hashlib
import hmac
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from tunewright.config.hub import SIDE_FILES
from tunewright.errors import RunError
from tunewright.launch.kubernetes.settings import Native
from tunewright.launch.launchers import State
from tunewright.runs import atomic

RECORD = "kubernetes.json"


class Attempt(BaseModel):
    format_version: Literal[1] = 1
    name: str  # of its Job, Secret and Service
    folder: Path  # the step's, which is in the job's
    arguments: tuple[str, ...]
    nodes: int
    processes: int  # on each node
    on_gpu: bool
    models: dict[str, Path]  # by their names on the model volume
    pod_spec: Native
    token_digest: str
    secret: dict[str, str] | None  # the Secret's content, until all its objects have been made
    on_volcano: bool | None = None
    end: State | None = None

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / RECORD).read_bytes()).model_copy(update={"folder": folder})
        except FileNotFoundError:
            return None
        except ValidationError:
            raise RunError(f"{folder / RECORD} is damaged, or a newer release wrote it.") from None

    def save(self) -> None:
        with atomic.staged(self.folder / RECORD) as draft:
            draft.touch(0o600)
            draft.write_text(self.model_dump_json(), encoding="utf-8")
            atomic.sync(draft)

    @property
    def job_id(self) -> str:
        return self.folder.parent.name

    @property
    def succeeded(self) -> bool:
        return self.end is not None and self.end.phase == "succeeded"

    def admits(self, token: str) -> bool:
        """Pods that are being stopped still report. After a success, nothing may change."""
        return hmac.compare_digest(digest(token), self.token_digest) and not self.succeeded


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def object_name(job_id: str) -> str:
    """Ids that differ only in case get different names. It leaves room in 63 for a step, a try and a pod's number."""
    readable = re.sub(r"[^a-z0-9]+", "-", job_id.lower()).lstrip("-0123456789")[:27].rstrip("-")
    return f"{readable or 'job'}-{digest(job_id)[:8]}"


def model_files(folder: Path) -> dict[str, Path]:
    """Those that training reads."""
    patterns = (*SIDE_FILES, "*.safetensors")
    found = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {name: file for name, file in found.items() if name[0] != "." and any(fnmatch(name, p) for p in patterns)}


def model_name(folder: Path) -> str:
    """It changes with the files, so a copy on the model volume is never stale."""
    stamps = [(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in model_files(folder).items()]
    return digest(repr([str(folder), stamps]))[:20]
