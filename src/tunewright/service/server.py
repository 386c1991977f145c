"""The server's settings, and `serve`, which runs it. This module can be imported without the service's dependencies."""

import gc
import ipaddress
import logging
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewright.errors import SpecError, needs_extra
from tunewright.exporting.llama_cpp import LlamaCpp
from tunewright.launch.slurm import Slurm

DEFAULT_HOME = Path("~/.local/share/tunewright")
_SECRET_VARIABLES = (
    *(f"TUNEWRIGHT_{name}" for name in ("TOKEN", "DATABASE", "DATA_STORE", "ENTITY_STORE")),
    "PGPASSWORD",
)
_log = logging.getLogger("tunewright")


def inheritable_variables() -> dict[str, str]:
    """Return the server's environment without its secrets, for child processes."""
    return {name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a server is set up. `docs/reference.md` explains each setting."""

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
    llama_cpp: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "home", Path(self.home).expanduser().resolve())
        object.__setattr__(self, "runs", self.runs and Path(self.runs).expanduser().resolve())
        if self.runs and not self.runs.is_dir():
            raise SpecError(f"--runs should be a folder that holds runs, and {self.runs} is not a folder.")
        object.__setattr__(self, "llama_cpp", self.llama_cpp and LlamaCpp.find(self.llama_cpp, None).converter.parent)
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


def serve(home: str | Path = DEFAULT_HOME, **options: Any) -> None:
    """Serve until SIGTERM or Ctrl-C. Running jobs continue, and the next server picks them up.

    `docs/reference.md` lists the options, which are those of `tunewright serve`.
    """
    settings = Settings(home=Path(home), **options)
    with needs_extra("The service", "service"):
        import uvicorn

        from tunewright.service.app import make_app
    with _listening(settings) as listener:
        app = make_app(settings)
        _log.info(f"Devices here: {', '.join(app.state.services.devices.all)}")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10, ws="none")
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        _log.info(f"Serving {settings.home} at http://{host}:{listener.getsockname()[1]}{settings.root_path}")
        gc.freeze()  # a full collection of all that is imported would stall requests for a tenth of a second
        uvicorn.Server(config).run([listener])


def _listening(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise SpecError(f"Cannot listen on {settings.host}, port {settings.port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
