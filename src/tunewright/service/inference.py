"""Serving generation requests: finding a model's files, queueing, and running the chat worker where training is not."""

from __future__ import annotations

import asyncio
import hashlib
import os
import shutil
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self

from fastapi import HTTPException
from pydantic import TypeAdapter, ValidationError

from tunewright.errors import ModelError
from tunewright.inference.chat_messages import (
    BROKEN_OFF,
    WORKER_MESSAGE,
    Failure,
    Finished,
    GenerateRequest,
    ModelFiles,
    TextDelta,
    WorkerMessage,
)
from tunewright.inference.chat_worker import BESIDE_TRAINING
from tunewright.runs.child import Child
from tunewright.service.api import DEFAULT_NAMESPACE, Conflict, FullName, NotFound, Unavailable
from tunewright.service.catalogue import storage
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.datastore import DamagedFile, DataStore, first_damaged, weights_digest
from tunewright.service.db import Database
from tunewright.service.devices import CPU, Devices, confined_to
from tunewright.service.entities import EntityStore
from tunewright.service.openai_schemas import GenerationError
from tunewright.service.server import inheritable_variables
from tunewright.service.tasks import PeriodicTask

MAX_REQUESTS = 80  # that are being answered or are waiting
IDLE_SECONDS = 600.0
_WATCH_SECONDS = 0.5  # far less than another server's job takes to reach its GPU
_TAKEN = "A training job has taken the device that this model ran on. Ask again."
_STOPPING = "The server is stopping."
_QUIET_AND_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
KEPT_SECONDS = 3600  # longer than a model takes to load, and than an idle one stays loaded
_NUMBERS = count()
_NAME = TypeAdapter[str](FullName)


class PendingRequest:
    """A queued request. Its caller waits in the server's event loop, and so takes no thread."""

    def __init__(self, prepare: Callable[[], GenerateRequest]) -> None:
        """`prepare` is called when its turn comes, and may be slow."""
        self.prepare, self.number = prepare, next(_NUMBERS)
        self.abandoned = False  # by its caller
        self.ended = False  # once no more work is being done for it
        self._loop, self._messages = asyncio.get_running_loop(), asyncio.Queue[WorkerMessage | Exception]()

    async def next(self) -> TextDelta | Finished:
        message = await self._messages.get()
        if isinstance(message, Failure):
            raise GenerationError(message)
        if isinstance(message, Exception):
            raise message
        return message

    def end(self, message: Finished | Failure | Exception) -> None:
        self.ended = True
        self.post(message)

    def post(self, message: WorkerMessage | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._messages.put_nowait, message)


class InferenceQueue:
    """Hands requests to a chat worker, on a device that no job has claimed.

    They keep their order. Those for a model and one adapter of it are answered together, and any other waits.
    """

    def __init__(self, database: Database, devices: Devices) -> None:
        self._database, self._devices = database, devices
        self._waiting = deque[PendingRequest]()
        self._open: list[PendingRequest] = []  # which only the event loop touches
        self._worker: ChatWorker | None = None  # only the thread that serves sets it
        self._worker_lock = threading.Lock()
        self._stopping = False
        self._server = PeriodicTask("Serving inference", self._serve, 1)
        self._tasks = ExitStack()

    def __enter__(self) -> Self:
        self._tasks.enter_context(self._server)
        self._tasks.enter_context(PeriodicTask("Watching device claims", self._watch, _WATCH_SECONDS))
        return self

    def __exit__(self, *_: object) -> None:
        with self._worker_lock:
            self._stopping = True
            if worker := self._worker:
                worker.kill(_STOPPING)
        self._tasks.close()
        self._unload()

    def release_devices(self, devices: Sequence[str]) -> None:
        """Kill the worker if it is on one of these newly claimed devices, and wait until it has gone."""
        with self._worker_lock:
            if (worker := self._worker) and worker.device in devices:
                worker.kill(_TAKEN)

    def submit(self, pending: PendingRequest) -> None:
        self._open = [one for one in self._open if not one.ended]
        if len(self._open) >= MAX_REQUESTS:
            raise HTTPException(429, f"{MAX_REQUESTS} requests are already under way. Ask again.", {"retry-after": "5"})
        self._open.append(pending)
        self._waiting.append(pending)
        self._server.wake()

    def abandon(self, pending: PendingRequest) -> None:
        """Stop the work on a request. This may wait for the worker to read its input."""
        pending.abandoned = True
        pending.post(BROKEN_OFF)
        with suppress(ValueError):  # its turn has come
            self._waiting.remove(pending)
            pending.ended = True
        if worker := self._worker:
            worker.cancel(pending)

    def _serve(self) -> None:
        while pending := self._next():
            try:
                self._start(pending)
            except Exception as error:
                pending.end(error)
        if self._worker and self._worker.can_be_closed:
            self._unload()

    def _start(self, pending: PendingRequest) -> None:
        request = pending.prepare()
        if worker := self._worker:
            worker.wait_until_idle(unless=lambda: pending.abandoned or worker.can_take(request.files))
        self._ready_worker().start(request, pending)

    def _next(self) -> PendingRequest | None:
        with suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _ready_worker(self) -> ChatWorker:
        """Return a live worker on the best device, starting one if necessary.

        The choice is made in a writing transaction, so that a job's claim is either seen here or finds the worker to
        kill.
        """
        while True:
            with self._database.write() as connection, self._worker_lock:
                if self._stopping:
                    raise HTTPException(503, _STOPPING)
                free = self._devices.free(connection)
                if not self._worker:
                    self._worker = ChatWorker(free)
                    return self._worker
                if (worker := self._worker).usable and worker.is_well_placed(free):
                    return worker
            worker.wait_until_idle()
            self._unload()

    def _unload(self) -> None:
        if worker := self._worker:
            worker.close()
            self._worker = None

    def _watch(self) -> None:
        """Kill the worker if another server on this machine has claimed its device."""
        if (worker := self._worker) and not worker.beside_training:
            with self._database.read() as connection:
                free = self._devices.free(connection)
            if worker.device not in free:
                worker.kill(_TAKEN)


class ChatWorker(Child):
    """The server's end of the child process that runs models. The child exits when the server does."""

    def __init__(self, free: Sequence[str]) -> None:
        self.device = free[-1] if free else CPU  # jobs take the first free one
        self.beside_training = not free
        self._stop_reason: str | None = None
        flags = [BESIDE_TRAINING] if self.beside_training else []
        variables = inheritable_variables() | _QUIET_AND_OFFLINE | confined_to([self.device])
        super().__init__("tunewright.inference.chat_worker", *flags, variables=variables)
        self._running: dict[int, tuple[PendingRequest, ModelFiles]] = {}
        self._changed, self._last_used = threading.Condition(), time.monotonic()
        self._has_failed = False  # if so, a GPU's context may be corrupt
        self._exit: Failure | None = None
        self._reader = threading.Thread(target=self._relay, name="Reading the chat worker", daemon=True)
        self._reader.start()

    @property
    def usable(self) -> bool:
        return self.process.poll() is None and not self._has_failed

    @property
    def can_be_closed(self) -> bool:
        return not self._running and (not self.usable or time.monotonic() - self._last_used > IDLE_SECONDS)

    def is_well_placed(self, free: Sequence[str]) -> bool:
        """Return whether its device is still free or, if it runs beside training, jobs still hold every device."""
        return not free if self.beside_training else self.device in free

    def can_take(self, files: ModelFiles) -> bool:
        """Return whether a request for these files could join those that are running."""
        with self._changed:
            return all(files.can_join(other) for _, other in self._running.values())

    def start(self, request: GenerateRequest, pending: PendingRequest) -> None:
        """Have the request answered. Its text deltas are posted to it, and then `Finished` or `Failure`."""
        body = request.model_dump(mode="json")
        with self._changed:
            if failure := BROKEN_OFF if pending.abandoned else self._exit:
                pending.end(failure)
                return
            self._running[pending.number] = pending, request.files
        self.send([pending.number, body])
        if pending.abandoned:  # its cancellation may have overtaken it
            self.cancel(pending)

    def cancel(self, pending: PendingRequest) -> None:
        with self._changed:
            self._changed.notify_all()
        if pending.number in self._running:
            with suppress(ValueError):  # the channel has just been closed
                self.send([pending.number, None])

    def wait_until_idle(self, unless: Callable[[], bool] = lambda: False) -> None:
        """Wait until no request is running. `unless` is asked again whenever one ends or is cancelled."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running or unless())

    def _relay(self) -> None:
        """Pass each of the child's messages to its request, and end those that remain when it exits."""
        try:
            for number, received in self:
                message: WorkerMessage = WORKER_MESSAGE.validate_python(received)
                if isinstance(message, TextDelta):
                    self._running[number][0].post(message)
                else:
                    self._end([number], message)
        except Exception:
            self.process.kill()
            raise
        finally:
            with self._changed:
                self._exit = self._explain(self.process.wait())
                self._end(list(self._running), self._exit)

    def _end(self, numbers: Sequence[int], message: Finished | Failure) -> None:
        with self._changed:
            self._has_failed |= isinstance(message, Failure) and message.code == "failure"
            self._last_used = time.monotonic()
            for number in numbers:
                self._running.pop(number)[0].end(message)
            self._changed.notify_all()

    def _explain(self, status: int) -> Failure:
        if self._stop_reason:
            return Failure(code="no_room", message=self._stop_reason)
        how = f"was killed by signal {-status}, perhaps for lack of memory" if status < 0 else f"exited with {status}"
        return Failure(code="failure", message=f"The model's process {how}. The next request starts a new one.")

    def close(self) -> None:
        self.process.kill()
        self._reader.join()
        super().close()

    def kill(self, reason: str) -> None:
        """Kill the child from any thread, and wait until its memory is free. An interrupted request gets `reason`."""
        self._stop_reason = self._stop_reason or reason
        self.process.kill()
        self.process.wait()


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    base: Path | None = None  # a target's folder, or that of an adapter's base model
    pinned_url: str | None = None
    custom_fields: dict[str, Any] = field(default_factory=dict)  # where a job records its digests


class ModelResolver:
    """Resolves a model's name to its files: a target's, or those that a job or a user put in the Data Store."""

    def __init__(self, home: Path, catalogue: Catalogue, entities: EntityStore, store: DataStore) -> None:
        self._cache, self._catalogue, self._entities, self._store = home / "inference", catalogue, entities, store

    def find(self, name: str) -> ResolvedModel:
        """Look the model up without fetching it. `Conflict` and `Unavailable` mean that it may be ready later."""
        try:
            name = _NAME.validate_python(name)
            with suppress(NotFound):
                return ResolvedModel(name, self._base(name))
            model = self._entities.model(name)
        except (ValidationError, NotFound):
            raise NotFound(f"There is no model {name[:200]!r}. GET /v1/models lists them.") from None
        artifact = model.get("artifact") or {}
        if not artifact.get("files_url"):
            raise ModelError(f"{name} has no files. Give it an artifact, or name a target.")
        if artifact.get("status") == "upload_failed":
            raise ModelError(f"{name} has no files: its job did not complete, or its upload failed.")
        if artifact.get("status") != "upload_completed":
            raise Conflict(f"{name} is not finished. It can answer once its artifact's status is upload_completed.")
        if unapplied := [key for key in ("prompt", "guardrails") if model.get(key)]:
            raise ModelError(f"{name} has `{unapplied[0]}`, which this server does not apply. Clear that field.")
        base = self._base_of(name, model)
        return ResolvedModel(name, base, self._store.pin(artifact["files_url"]), model.get("custom_fields") or {})

    def files(self, found: ResolvedModel) -> ModelFiles:
        """Fetch and verify the model's files. This is slow the first time."""
        if not found.pinned_url:
            return ModelFiles(name=found.name, weights=found.base)
        folder = self._checked(found, found.pinned_url)
        template = file if (file := folder / "chat_template.jinja").exists() else None
        if not (folder / "adapter_config.json").exists():
            if problem := storage.folder_problem(folder):
                raise ModelError(f"{found.name} is not an adapter, and {problem}.")
            return ModelFiles(name=found.name, weights=folder, template=template)
        if not found.base:
            raise ModelError(f"{found.name} is an adapter. Register it with `peft`, and a target as its `base_model`.")
        if not (folder / "adapter_model.safetensors").exists():
            raise ModelError(f"{found.name} has no adapter_model.safetensors, and other formats are never loaded.")
        if parts := storage.changed_model_parts(found.base, found.custom_fields, own_template=template is not None):
            raise ModelError(
                f"Since {found.name} was trained, its target's {' and '.join(parts)} changed, so its answers would be "
                "wrong. Restore the target's files, or give it its old model_uri."
            )
        return ModelFiles(name=found.name, weights=found.base, adapter=folder, template=template)

    def sweep(self) -> None:
        """Remove the fetched models that have not been used lately."""
        for folder in self._cache.glob("*"):
            with suppress(FileNotFoundError):  # another server has done it
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    self._drop(folder)

    def _base(self, name: str) -> Path:
        if folder := self._catalogue.folder(self._catalogue.target(name).full_name):
            return folder
        raise Unavailable(f"{name} is still downloading. GET /v1/customization/targets shows its state.")

    def _base_of(self, name: str, model: dict[str, Any]) -> Path | None:
        """Return the folder of an adapter's base model, or None if the model is not an adapter."""
        base, fields = model.get("base_model"), model.get("custom_fields") or {}
        if isinstance(target := fields.get("target"), str):
            base = target  # a job's own, since targets with other weights may have the same base model
        if (model.get("peft") or {}).get("finetuning_type") != "lora" or not base:
            return None
        if isinstance(base, dict):
            base = f"{base.get('namespace') or DEFAULT_NAMESPACE}/{base.get('name')}"
        try:
            folder = self._base(base)
        except NotFound:
            raise ModelError(f"{name} is an adapter of {base}, which is not a target here.") from None
        if "base_weights" in fields and fields["base_weights"] != storage.weights_fingerprint(folder):  # from 0.1.0
            raise ModelError(f"{name} was trained on other weights than {base} now has. Give that its old model_uri.")
        return folder

    def _checked(self, found: ResolvedModel, pinned_url: str) -> Path:
        """Return a folder of the model's files that matches the store's digests, refetching a damaged copy."""
        digests = self._store.digests(pinned_url)
        if (known := found.custom_fields.get("published_weights")) and known != weights_digest(digests):
            raise ModelError(
                f"The weights of {found.name} are not those that its job published. Restore them from the branch's "
                "history, or remove custom_fields.published_weights if they were replaced on purpose."
            )
        try:
            if first_damaged(folder := self._fetched(pinned_url), digests):
                self._drop(folder)
                return self._fetched(pinned_url)
        except DamagedFile as error:
            raise ModelError(f"{found.name} cannot answer: {error}") from None
        return folder

    def _drop(self, folder: Path) -> None:
        shutil.rmtree(folder.rename(self._draft()))

    def _fetched(self, pinned_url: str) -> Path:
        folder = self._cache / hashlib.sha256(pinned_url.encode()).hexdigest()
        if not folder.exists():
            self._cache.mkdir(exist_ok=True)
            try:
                self._store.fetch(pinned_url, draft := self._draft())
                if not folder.exists():
                    draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        os.utime(folder)
        return folder

    def _draft(self) -> Path:
        return self._cache / f"draft-{uuid.uuid4().hex}"
