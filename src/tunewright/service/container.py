"""The service's components, built in one place and handed to routes as one typed object."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import Depends, Request

from tunewright.errors import needs_extra
from tunewright.launch.kubernetes.settings import Cluster
from tunewright.service.catalogue.catalogue import Downloads, TargetRegistrar, open_catalogue
from tunewright.service.console.job_form import DataChecks
from tunewright.service.datastore.local import LocalDataStore
from tunewright.service.db import open_home
from tunewright.service.devices import Devices
from tunewright.service.entities import LocalEntityStore
from tunewright.service.external_stores import ExternalDataStore, ExternalEntityStore
from tunewright.service.inference import InferenceQueue, ModelResolver
from tunewright.service.job_metrics import JobMetrics
from tunewright.service.jobs.commands import Commands
from tunewright.service.jobs.job import JobStore, needs_target
from tunewright.service.jobs.job_tasks import JobTasks
from tunewright.service.jobs.outputs import Retention, remove_old_workspaces
from tunewright.service.jobs.queue import JobQueue, Uploader
from tunewright.service.server import Settings
from tunewright.service.tasks import PeriodicTask
from tunewright.tracking import otel_exporter_names

if TYPE_CHECKING:  # these need an extra, so only a server that uses them imports them
    from tunewright.launch.kubernetes.launcher import KubernetesLauncher
    from tunewright.service.otel import Otel

_CATALOGUE_SECONDS = 2  # how soon the catalogue notices other servers' changes, and folders that the operator fills


class Services:
    """Everything that one server is made of. Building it opens the database, and `running` starts the threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_home(settings.home, settings.database)
        self.devices = Devices()
        entity_url, data_url = settings.entity_store, settings.data_store
        self.entity_store = ExternalEntityStore(entity_url) if entity_url else LocalEntityStore(self.database)
        self.data_store = ExternalDataStore(data_url) if data_url else LocalDataStore(self.database, settings.home)
        self.catalogue = open_catalogue(settings, self.database, in_use=needs_target)

        self.inference = InferenceQueue(self.database, self.devices)
        self.model_resolver = ModelResolver(settings.home, self.catalogue, self.entity_store, self.data_store)

        self.jobs = JobStore(self.database)
        self.kubernetes = _kubernetes_launcher(settings.kubernetes) if settings.kubernetes else None
        self.commands = Commands(settings, self.catalogue, self.devices, self.inference, self.kubernetes)
        self.queue = JobQueue(self.jobs, self.commands, self.data_store, self.entity_store, settings)
        self.retention = Retention(self.jobs, self.data_store, settings)
        self.job_tasks = JobTasks(self.jobs, self.data_store, self.devices, self.inference, settings)
        self.data_checks = DataChecks(settings.home, self.data_store)

        self.job_metrics = JobMetrics(self.database)
        self.otel = _otel(self.job_metrics) if any(map(otel_exporter_names, ("traces", "metrics", "logs"))) else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the background work. On leaving, stop it in the reverse order and close the database."""
        with ExitStack() as stack:
            stack.callback(self.database.close)
            for work in self._background_work():
                stack.enter_context(work)
            yield

    def _background_work(self) -> Iterator[AbstractContextManager[Any]]:
        """Each task has its own thread, so that an unreachable store or a slow disk holds up no other."""
        home = self.settings.home
        if self.otel:
            yield self.otel  # first, so that it records the others starting and stopping
        uploader = Uploader(self.jobs, home, self.otel.trace if self.otel else None)
        yield PeriodicTask("Uploading to trackers", uploader.upload_due, 1)

        if not isinstance(self.entity_store, LocalEntityStore):
            yield closing(self.entity_store)
        yield self.data_store.collector if isinstance(self.data_store, LocalDataStore) else closing(self.data_store)

        downloads = Downloads(self.catalogue, self.data_store)
        registrar = TargetRegistrar(self.database, self.entity_store)
        self.catalogue.watchers = [
            PeriodicTask("Downloading targets", downloads.start_due, _CATALOGUE_SECONDS),
            PeriodicTask("Removing downloads", downloads.remove_leftovers, _CATALOGUE_SECONDS),
            PeriodicTask("Registering targets", registrar.sync, _CATALOGUE_SECONDS),
        ]
        yield from self.catalogue.watchers

        yield self.inference
        yield PeriodicTask("Cleaning the inference cache", self.model_resolver.sweep, 60)
        yield from self.queue.lanes
        yield self.job_tasks
        yield PeriodicTask("Backfilling verdicts", self.queue.backfill_verdicts, 24 * 3600)
        yield PeriodicTask("Removing old jobs' files", self.retention.remove_old, 60)
        if self.kubernetes:
            clean = partial(remove_old_workspaces, self.jobs, self.kubernetes, home)
            yield PeriodicTask("Removing old workspaces", clean, 30)
        yield self.data_checks


async def _services_of(request: Request) -> Services:
    return request.app.state.services


ServicesDep = Annotated[Services, Depends(_services_of)]


def _kubernetes_launcher(file: Path) -> "KubernetesLauncher":
    with needs_extra("--kubernetes", "kubernetes"):
        from tunewright.launch.kubernetes.launcher import KubernetesLauncher
    return KubernetesLauncher(Cluster.load(Path(file).expanduser()))


def _otel(job_metrics: JobMetrics) -> "Otel":
    with needs_extra("OpenTelemetry", "otel"):
        from tunewright.service.otel import Otel

        return Otel(job_metrics)
