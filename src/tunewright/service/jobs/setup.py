"""Putting the job queue together."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.settings import Cluster
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.chores import Chore
from tunewright.service.database import Database
from tunewright.service.devices import Devices
from tunewright.service.jobs import callbacks, workspaces
from tunewright.service.jobs.commands import Commands
from tunewright.service.jobs.ledger import Ledger, needs_target
from tunewright.service.jobs.queue import Queue
from tunewright.service.jobs.retention import Retention
from tunewright.service.jobs.routes import router
from tunewright.service.jobs.submissions import Submissions
from tunewright.service.openai.inference import Inference
from tunewright.service.settings import Settings
from tunewright.service.stores.protocols import DataStore, EntityStore

if TYPE_CHECKING:
    from tunewright.launch.kubernetes.launcher import KubernetesLauncher


def add_jobs(parts: dict[type, Any], background: list[AbstractContextManager[Any]]) -> APIRouter:
    settings, catalogue, stores = parts[Settings], parts[Catalogue], (parts[DataStore], parts[EntityStore])
    jobs, kubernetes = Ledger(parts[Database]), _launcher(settings.kubernetes) if settings.kubernetes else None
    commands = Commands(settings, catalogue, parts[Devices], parts[Inference], kubernetes)
    catalogue.in_use = needs_target
    parts[Ledger], parts[Submissions] = jobs, Submissions(jobs, catalogue, *stores, commands)
    parts[Commands] = commands
    parts[Queue] = Queue(jobs, commands, *stores, settings)
    parts[Retention] = Retention(jobs, parts[DataStore], settings)
    background += [parts[Queue], Chore("Removing old jobs' files", parts[Retention].remove_old, 60)]
    if not kubernetes:
        return router
    clean = partial(workspaces.remove_old, jobs, kubernetes, settings.home)
    background.append(Chore("Removing old workspaces", clean, 30))
    both = APIRouter()
    both.include_router(router)
    both.include_router(callbacks.router)
    return both


def _launcher(file: Path) -> "KubernetesLauncher":
    try:
        from tunewright.launch.kubernetes.launcher import KubernetesLauncher
    except ModuleNotFoundError as error:
        raise SpecError(f"--kubernetes needs {error.name}. Run: pip install 'tunewright[kubernetes]'") from None
    return KubernetesLauncher(Cluster.load(Path(file).expanduser()))
