"""From a model's name to its files: a target's, or those that a job or a user put in the Data Store."""

import hashlib
import os
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tunewright.errors import ModelError
from tunewright.inference.orders import Files
from tunewright.service.catalogue import checkpoints, identity
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.problems import Conflict, NotFound, Unavailable
from tunewright.service.stores.files.digests import Damaged, first_damaged, weights_digest
from tunewright.service.stores.protocols import DataStore, EntityStore
from tunewright.service.wire import DEFAULT_NAMESPACE, FullName

KEPT_SECONDS = 3600  # longer than a model takes to load, and than an idle one stays loaded
_NAME = TypeAdapter[str](FullName)


@dataclass(frozen=True)
class Found:
    name: str
    base: Path | None = None  # of a target, or of an adapter
    pinned_url: str | None = None
    known: dict[str, Any] = field(default_factory=dict)  # its custom fields, where a job notes its digests


class Library:
    def __init__(self, home: Path, catalogue: Catalogue, entities: EntityStore, store: DataStore) -> None:
        self._cache, self._catalogue, self._entities, self._store = home / "inference", catalogue, entities, store

    def find(self, name: str) -> Found:
        """Quick. `Conflict` and `Unavailable` mean that it may be there later."""
        try:
            name = _NAME.validate_python(name)
            with suppress(NotFound):
                return Found(name, self._base(name))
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
        return Found(name, base, self._store.pin(artifact["files_url"]), model.get("custom_fields") or {})

    def files(self, found: Found) -> Files:
        """Slow, the first time."""
        if not found.pinned_url:
            return Files(name=found.name, weights=found.base)
        folder = self._checked(found, found.pinned_url)
        template = file if (file := folder / "chat_template.jinja").exists() else None
        if not (folder / "adapter_config.json").exists():
            if fault := checkpoints.fault(folder):
                raise ModelError(f"{found.name} is not an adapter, and {fault}.")
            return Files(name=found.name, weights=folder, template=template)
        if not found.base:
            raise ModelError(f"{found.name} is an adapter. Register it with `peft`, and a target as its `base_model`.")
        if not (folder / "adapter_model.safetensors").exists():
            raise ModelError(f"{found.name} has no adapter_model.safetensors, and other formats are never loaded.")
        if parts := identity.changed(found.base, found.known, own_template=template is not None):
            raise ModelError(
                f"Since {found.name} was trained, its target's {' and '.join(parts)} changed, so its answers would be "
                "wrong. Restore the target's files, or give it its old model_uri."
            )
        return Files(name=found.name, weights=found.base, adapter=folder, template=template)

    def sweep(self) -> None:
        for folder in self._cache.glob("*"):
            with suppress(FileNotFoundError):  # another server has done it
                if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    self._drop(folder)

    def _base(self, name: str) -> Path:
        if folder := self._catalogue.folder(self._catalogue.target(name).full_name):
            return folder
        raise Unavailable(f"{name} is still downloading. GET /v1/customization/targets shows its state.")

    def _base_of(self, name: str, model: dict[str, Any]) -> Path | None:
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
        if "base_weights" in fields and fields["base_weights"] != checkpoints.fingerprint(folder):  # from 0.1.0
            raise ModelError(f"{name} was trained on other weights than {base} now has. Give that its old model_uri.")
        return folder

    def _checked(self, found: Found, pinned_url: str) -> Path:
        """The model's files, as the store was given them. A copy that has been damaged here is fetched again."""
        digests = self._store.digests(pinned_url)
        if (known := found.known.get("published_weights")) and known != weights_digest(digests):
            raise ModelError(
                f"The weights of {found.name} are not those that its job published. Restore them from the branch's "
                "history, or remove custom_fields.published_weights if they were replaced on purpose."
            )
        try:
            if first_damaged(folder := self._fetched(pinned_url), digests):
                self._drop(folder)
                return self._fetched(pinned_url)
        except Damaged as error:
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
