"""How a server is set up. `docs/service.md` explains each setting."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path

from tunewright.errors import SpecError
from tunewright.launch.slurm import Slurm

DEFAULT_HOME = Path("~/.local/share/tunewright")
_SECRETS = (*(f"TUNEWRIGHT_{name}" for name in ("TOKEN", "DATABASE", "DATA_STORE", "ENTITY_STORE")), "PGPASSWORD")


def inheritable() -> dict[str, str]:
    """The server's variables, without those that only it may know."""
    return {name: value for name, value in os.environ.items() if name not in _SECRETS}


@dataclass(frozen=True, kw_only=True)
class Settings:
    home: Path = DEFAULT_HOME
    host: str = "127.0.0.1"
    port: int = 8000
    root_path: str = ""
    token: str | None = field(default=None, repr=False)
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    database: str | None = field(default=None, repr=False)
    models: Path | None = None
    runs: Path | None = None
    data_store: str | None = field(default=None, repr=False)
    entity_store: str | None = field(default=None, repr=False)
    max_upload_gb: float = 50.0
    slurm: Slurm | None = None
    kubernetes: Path | None = None
    timeout_hours: float | None = None
    keep_days: float = 30.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "home", Path(self.home).expanduser().resolve())
        object.__setattr__(self, "runs", self.runs and Path(self.runs).expanduser().resolve())
        if self.runs and not self.runs.is_dir():
            raise SpecError(f"--runs should be a folder that holds runs, and {self.runs} is not a folder.")
        if self.slurm and self.kubernetes:
            raise SpecError("A server trains on Slurm or on Kubernetes, and not on both. Leave one out.")
        if not (self.on_loopback or self.token or self.no_auth):
            raise SpecError(
                f"Anyone who can reach {self.host} could run jobs and read data. "
                "Set TUNEWRIGHT_TOKEN, or add --no-auth if something else guards the way."
            )

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
