"""The stored targets and configs, and the background work that downloads targets and registers them as models."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from tunewright.errors import ModelError, SpecError
from tunewright.service.api import (
    Conflict,
    Document,
    Invalid,
    NotFound,
    describe_error,
    is_expected,
    is_transient,
    new_id,
    qualified,
)
from tunewright.service.catalogue import storage
from tunewright.service.catalogue.schemas import (
    MAX_CATALOGUE_BYTES,
    CatalogueFile,
    Config,
    ModelSource,
    NewConfig,
    NewTarget,
    Target,
    TargetRecord,
    read_catalogue,
    validated,
)
from tunewright.service.datastore import DataStore
from tunewright.service.db import Database, DocumentTable, documents
from tunewright.service.entities import EntityStore
from tunewright.service.server import Settings
from tunewright.service.tasks import PeriodicTask

TARGETS = DocumentTable("target", TargetRecord)
CONFIGS = DocumentTable("config", Config)
_LOCATION_FIELDS = ("model_uri", "hf_endpoint", "model_path")
BUILT_IN = Path(__file__).with_name("built_in.yaml")
_log = logging.getLogger("tunewright")
_MAX_CONCURRENT_DOWNLOADS, _PAUSE_SECONDS = 4, 10
_WANTED = ("pending", "downloading")
_MARK = "customization_target"  # in `custom_fields`. A model without it is not ours to replace or remove.
TargetInUse = Callable[[Connection, str], bool]  # whether an unfinished job needs the named target


class Leftover(Document):
    """A download to remove, because its target was deleted or given other files."""

    target: str


LEFTOVERS = DocumentTable("leftover", Leftover)
# The model names that we have sent to the Entity Store for targets. The model there may be somebody else's.
REGISTRATIONS = DocumentTable("registration", Document)


class Catalogue:
    """Looks up and changes targets and configs, for the routes, the queue and inference."""

    def __init__(self, database: Database, home: Path, declared: CatalogueFile, in_use: TargetInUse) -> None:
        self.database = database
        self.folders = storage.ModelFolders(home)
        self.in_use = in_use
        self.watchers: list[PeriodicTask] = []  # woken after each change
        self._declared = declared

    def config(self, given: str | NewConfig | Config) -> tuple[Config, Target]:
        """Resolve a job's `config` and its target. An inline config is not stored, but a new target in it is."""
        with self.database.read() if isinstance(given, str) else self.changing() as connection:
            config = _named_config(connection, given) if isinstance(given, str) else self.make_config(connection, given)
            target = TARGETS.get(connection, config.target)
            if not target.enabled:
                raise Invalid(_disabled_message(target), "body", "config")
        return config, target

    def target(self, name: str) -> TargetRecord:
        """Find a target by its own name or its base model's."""
        with self.database.read() as connection:
            return _named_target(connection, name)

    def origin(self, name: str) -> tuple[str, str | None]:
        """Return the name and revision by which a target's model is known outside this server."""
        target = self.target(name)
        return target.source.repository or target.base_model, target.source.revision

    def folder(self, target_name: str) -> Path | None:
        """Return the target's folder, or None while it downloads. Raises `ModelError` if it never will."""
        try:
            target = self.target(target_name)
        except NotFound:
            raise ModelError(f"The target {target_name} is gone. Create it again, or use another.") from None
        if found := self.folders.find(target):
            return found
        if not target.enabled:
            raise ModelError(_disabled_message(target))
        if (target := self.folders.with_status(target)).status == "failed":
            raise ModelError(f"The target {target.full_name} has no files. {target.status_detail}")
        return None

    @contextmanager
    def changing(self) -> Iterator[Connection]:
        """Open a transaction for the methods below, and wake the watchers after it."""
        with self.database.write() as connection:
            yield connection
        self.changed()

    def changed(self) -> None:
        for watcher in self.watchers:
            watcher.wake()

    def make_config(self, connection: Connection, given: NewConfig | Config) -> Config:
        """Build a config without storing it. Its target must exist, or be given inline."""
        if isinstance(given.target, str):
            target = _named_target(connection, given.target)
        elif known := TARGETS.find(connection, given.target.full_name):
            if any(getattr(given.target, key) not in (None, getattr(known, key)) for key in _LOCATION_FIELDS):
                raise Conflict(f"The target {known.full_name} already exists, with other files.")
            target = known
        else:
            target = self.add_target(connection, given.target)
        return Config.model_validate(given.json_body() | {"target": target.full_name})

    def add_target(self, connection: Connection, given: NewTarget) -> TargetRecord:
        return TARGETS.add(connection, self._requested(given, None))

    def change_target(self, connection: Connection, name: str, changes: dict[str, Any]) -> TargetRecord:
        """Apply a PATCH to a target. Setting `enabled` retries a failed download."""
        old = TARGETS.get(connection, name)
        given = validated(NewTarget, old.json_body() | changes)
        if all(getattr(given, key) == getattr(old, key) for key in _LOCATION_FIELDS):
            target = self.folders.with_status(_record(given, old.source, old), retry="enabled" in changes)
        else:
            self._check_unused(connection, old, "change its files")
            target = self._requested(given, old)
        return _replace(connection, old, target)

    def delete_target(self, connection: Connection, name: str) -> TargetRecord:
        self._check_unused(connection, target := TARGETS.get(connection, name), "delete it")
        _schedule_removal(connection, target)
        return TARGETS.remove(connection, name)

    def _requested(self, given: NewTarget, old: TargetRecord | None) -> TargetRecord:
        source = storage.requested_source(given, self._declared)
        target = self.folders.with_status(_record(given, source, old), retry=True)
        if target.status == "failed":
            raise Invalid(target.status_detail or "", "body", "model_uri")
        return target

    def _check_unused(self, connection: Connection, target: Target, action: str) -> None:
        if self.in_use(connection, target.full_name):
            raise Conflict(f"An unfinished job needs {target.full_name}. Wait for it, or cancel it, to {action}.")


def _record(given: NewTarget, source: ModelSource, old: TargetRecord | None) -> TargetRecord:
    """Build a target's record, keeping the old download if the source is unchanged."""
    fields: dict[str, Any] = {"id": new_id("customization_target"), "download": uuid.uuid4().hex}
    fields |= {"base_model": given.full_name, "source": source}
    fields |= given.json_body() | {"model_path": storage.model_path(given)}
    if old:
        fields |= old.model_dump(include={"id", "created_at", "updated_at"})
    if old and old.source == source:
        fields |= old.model_dump(include={"download", "cached", "status", "status_detail", "model_type"})
    return TargetRecord.model_validate(fields)


def _replace(connection: Connection, old: TargetRecord, new: TargetRecord) -> TargetRecord:
    if new.download != old.download:
        _schedule_removal(connection, old)
    return old if new == old else TARGETS.replace(connection, new)


def _schedule_removal(connection: Connection, target: TargetRecord) -> None:
    LEFTOVERS.add(connection, Leftover(name=target.download, target=target.full_name))


def _precedence(target: Target) -> tuple[Any, ...]:
    """Return a sort key. Among the targets of one base model, its name stands for the first."""
    return not target.enabled, target.created_at, target.name


def _named_target(connection: Connection, name: str) -> TargetRecord:
    if found := TARGETS.find(connection, name):
        return found
    alike = TARGETS.all(connection, documents.c.body["base_model"].as_string() == qualified(name))
    if not alike:
        raise NotFound(f"There is no target {qualified(name)}. GET /v1/customization/targets lists them.")
    return min(alike, key=_precedence)


def _named_config(connection: Connection, name: str) -> Config:
    """Find a config by name. Clients of 25.04 name a model instead, which stands for its first config."""
    if found := CONFIGS.find(connection, name):
        return found
    try:
        target = _named_target(connection, name).full_name
        configs = CONFIGS.all(connection, documents.c.body["target"].as_string() == target)
        return min(configs, key=lambda config: (config.created_at, config.name))
    except (NotFound, ValueError):
        raise NotFound(f"There is no config {qualified(name)}. GET /v1/customization/configs lists them.") from None


def _disabled_message(target: Target) -> str:
    route = f"/v1/customization/targets/{target.full_name}"
    return f'The target {target.full_name} is disabled. To enable it, PATCH {route} with {{"enabled": true}}.'


def open_catalogue(settings: Settings, database: Database, in_use: TargetInUse = lambda *_: False) -> Catalogue:
    """Load the operator's catalogue file into the database. The whole file takes effect, or none of it."""
    path = Path(settings.models or BUILT_IN).expanduser().absolute()
    try:
        with path.open("rb") as file:
            declared = read_catalogue(file.read(MAX_CATALOGUE_BYTES + 1))
        catalogue = Catalogue(database, settings.home, declared, in_use)
        with database.write() as connection:
            _declare_targets(catalogue, connection, declared, path.parent)
            _declare_configs(catalogue, connection, declared)
    except (OSError, SpecError) as error:
        reason = f"{error.strerror}." if isinstance(error, OSError) else error
        raise SpecError(f"Cannot use the catalogue {path}. {reason}") from None
    for place in declared.ignored:
        _log.warning(f"{path}: {place} is an unknown key, and is ignored.")
    return catalogue


def _declare_targets(catalogue: Catalogue, connection: Connection, declared: CatalogueFile, beside: Path) -> None:
    for given in declared.targets:
        try:
            source = storage.declared_source(given, beside)
        except Invalid as error:
            raise SpecError(f"{given.full_name}: {error.message}") from None
        if (old := TARGETS.find(connection, given.full_name)) is None:
            TARGETS.add(connection, catalogue.folders.with_status(_record(given, source, None)))
        elif declared.override_targets:
            _replace(connection, old, catalogue.folders.with_status(_record(given, source, old)))
    for target in TARGETS.all(connection):  # the remedy for a failed download may have been this restart
        if (current := catalogue.folders.with_status(target, retry=True)) != target:
            TARGETS.replace(connection, current)
        if current.status == "failed":
            _log.warning(f"{target.full_name} has no files. {current.status_detail}")


def _declare_configs(catalogue: Catalogue, connection: Connection, declared: CatalogueFile) -> None:
    for given in declared.configs:
        try:
            config = catalogue.make_config(connection, given)
        except NotFound:
            raise SpecError(f"{given.namespace}/{given.name}: there is no target {given.target}.") from None
        if (old := CONFIGS.find(connection, config.full_name)) is None:
            CONFIGS.add(connection, config)
        elif declared.override_configs:
            config = config.model_copy(update=old.model_dump(include={"id", "created_at", "updated_at"}))
            if config != old:
                CONFIGS.replace(connection, config)


class _DownloadCancelled(BaseException):
    """The target was disabled, changed or deleted. As with asyncio's cancellation, this is not caught as a failure."""


class Downloads:
    """Downloads the files of enabled targets in background threads.

    The database says what is wanted, and a file lock says who is working on it. The lock ends with its process, so any
    server on the same home resumes the download of a server that was killed.
    """

    def __init__(self, catalogue: Catalogue, store: DataStore) -> None:
        self._catalogue, self._store = catalogue, store
        self._database, self._folders = catalogue.database, catalogue.folders
        self._threads: dict[str, threading.Thread] = {}
        self._paused_until: dict[str, float] = {}

    def start_due(self) -> None:
        """Bring each target's status up to date, and start the downloads that are due."""
        self._threads = {download: thread for download, thread in self._threads.items() if thread.is_alive()}
        self._paused_until = {key: end for key, end in list(self._paused_until.items()) if end > time.monotonic()}
        with self._database.read() as connection:
            targets = TARGETS.all(connection)
        for target in sorted(targets, key=lambda target: target.created_at):
            if (current := self._folders.with_status(target)) != target:
                with suppress(_DownloadCancelled):
                    self._update(target)
            waits = target.download in self._threads or target.download in self._paused_until
            if current.status in _WANTED and not waits and len(self._threads) < _MAX_CONCURRENT_DOWNLOADS:
                thread = threading.Thread(target=self._attempt, args=[target], name="download", daemon=True)
                self._threads[target.download] = thread
                thread.start()

    def remove_leftovers(self) -> None:
        """Remove the downloads that belong to no target, once no job may be reading them."""
        with self._database.read() as connection:
            due = [one for one in LEFTOVERS.all(connection) if not self._catalogue.in_use(connection, one.target)]
        for leftover in due:
            if self._folders.try_remove(leftover.name):
                with suppress(NotFound), self._database.write() as connection:
                    LEFTOVERS.remove(connection, leftover.name)

    def _attempt(self, target: TargetRecord) -> None:
        try:
            with suppress(_DownloadCancelled), self._folders.try_lock(target.download) as locked:
                if locked:
                    self._update(target, status="downloading", status_detail=None)
                    self._update(target, **self._outcome(target))
                    self._catalogue.changed()
        except Exception as error:  # not even the status could be written
            self._pause(target, error)

    def _outcome(self, target: TargetRecord) -> dict[str, Any]:
        """Download the target, and return the changes to make to its record."""
        try:
            return self._fetch(target)
        except Exception as error:
            cause = describe_error(error)
            if is_transient(error):
                self._pause(target, error)
                return {"status": "pending", "status_detail": f"{cause} It will be tried again."}
            _log.warning(f"{target.full_name} has failed. {cause}", exc_info=not is_expected(error))
            again = 'To try again, restart the server or PATCH the target with {"enabled": true}.'
            return {"status": "failed", "status_detail": f"{cause} {again}"}

    def _fetch(self, target: TargetRecord) -> dict[str, Any]:
        pinned = storage.pinned_in_store(target.source, self._store)
        if not pinned and (cached := storage.find_in_hub_cache(target.source)):
            return {"cached": str(cached)}
        _log.info(f"Downloading {target.full_name}.")
        with self._folders.staging(target.download) as folder:
            if pinned:
                storage.download_from_store(self._store, pinned, folder)
            else:
                storage.download_from_hub(target.source, folder, lambda news: self._update(target, status_detail=news))
        return {}

    def _update(self, target: TargetRecord, **changes: Any) -> None:
        """Refresh the target's status and apply the changes, or raise if the download is no longer wanted."""
        with self._database.write() as connection:
            stored = TARGETS.find(connection, target.full_name)
            if not stored or stored.download != target.download:
                raise _DownloadCancelled
            current = self._folders.with_status(stored)
            if is_wanted := current.status in _WANTED:
                current = self._folders.with_status(current.model_copy(update=changes))
            if current != stored:
                TARGETS.replace(connection, current)
        if changes and not is_wanted:
            raise _DownloadCancelled

    def _pause(self, target: TargetRecord, error: Exception) -> None:
        self._paused_until[target.download] = time.monotonic() + _PAUSE_SECONDS
        if (cause := describe_error(error)) not in (target.status_detail or ""):
            _log.warning(f"{target.full_name} has to wait. {cause}")


class TargetRegistrar:
    """Keeps ready targets among the Entity Store's models, where OpenAI's clients look for them."""

    def __init__(self, database: Database, entities: EntityStore) -> None:
        self._database, self._entities = database, entities
        self._registered: dict[str, str] = {}  # the target of each model that this server has registered

    def sync(self) -> None:
        with self._database.read() as connection:
            recorded = {one.full_name for one in REGISTRATIONS.all(connection)}
            wanted = _model_names(TARGETS.all(connection))
        for name, target in wanted.items():
            if name not in recorded or self._registered.get(name) != target.full_name:
                self._register(name, target)
        for name in recorded - wanted.keys():
            self._unregister(name)

    def _register(self, full_name: str, target: TargetRecord) -> None:
        """Add the target's model. The name is recorded first, so that a crash never leaves a model behind."""
        self._registered.pop(full_name, None)
        namespace, _, name = full_name.partition("/")
        with suppress(Conflict), self._database.write() as connection:
            REGISTRATIONS.add(connection, Document(namespace=namespace, name=name))
        try:
            is_due = self._target_of(full_name) not in (None, target.full_name)
        except NotFound:
            is_due = True
        if is_due:
            model = {"namespace": namespace, "name": name, "custom_fields": {_MARK: target.full_name}}
            self._entities.register(model | {"description": target.description or "A base model."})
        self._registered[full_name] = target.full_name

    def _unregister(self, name: str) -> None:
        with suppress(NotFound):
            if self._target_of(name):
                self._entities.unregister(name)
        with suppress(NotFound), self._database.write() as connection:
            REGISTRATIONS.remove(connection, name)

    def _target_of(self, name: str) -> str | None:
        return (self._entities.model(name).get("custom_fields") or {}).get(_MARK)


def _model_names(targets: list[TargetRecord]) -> dict[str, TargetRecord]:
    """Name each ready target by its base model if that name stands for it, and otherwise by its own name."""
    meant = {target.base_model: target for target in sorted(targets, key=_precedence, reverse=True)}
    meant |= {target.full_name: target for target in targets}
    ready = (target for target in targets if target.status == "ready")
    return {one.base_model if meant[one.base_model] is one else one.full_name: one for one in ready}
