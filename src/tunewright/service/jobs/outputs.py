"""What a job leaves behind: its model in the two stores, and its folder and workspace until they expire."""

import filecmp
import json
import logging
import re
import shlex
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tunewright.errors import TunewrightError
from tunewright.launch.kubernetes.attempt import ATTEMPT_FILE
from tunewright.runs import atomic
from tunewright.runs.folder import MARKER, read_exports
from tunewright.service.api import Conflict, Invalid, NotFound, Unavailable, now
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.datastore import DamagedFile, DataStore, branch_name, sha256_of, weights_digest
from tunewright.service.entities import EntityStore
from tunewright.service.jobs import VLLM_FOLDER
from tunewright.service.jobs.commands import JobFolder
from tunewright.service.jobs.job import UNFINISHED, JobRecord, JobStore
from tunewright.service.server import Settings
from tunewright.service.tasks import scratch

if TYPE_CHECKING:  # its client is an extra
    from tunewright.launch.kubernetes.launcher import KubernetesLauncher

_NAME = re.compile(r"[^/]+/(?=.{,200}$)[^@]+@[^@]{1,195}")
_VLLM_SUFFIX = ".vllm"  # added to the version
_ATTENTION = re.compile(r"qkv|linear_proj|\b[qkvo]_proj")
_README, _MODEL_CARD, _REPLACED = "README.md", "MODEL_CARD.md", "replaced"
ArtifactStatus = Literal["created", "upload_completed", "upload_failed"]
_log = logging.getLogger("tunewright")


def output_url(job: JobRecord) -> str:
    return f"hf://{job.accepted.output_model}"


def vllm_output_url(job: JobRecord) -> str:
    return output_url(job) + _VLLM_SUFFIX


def check_output_is_free(job: JobRecord, catalogue: Catalogue, files: DataStore, entities: EntityStore) -> None:
    """Refuse an output name that is malformed or taken. That of a job that published nothing is free again."""
    name, remedy = job.accepted.output_model, "Choose another version, or leave the version out."
    place = ("body", "output_model")
    if not _NAME.fullmatch(name):
        raise Invalid("It should be NAME or NAME@VERSION, in at most 200 characters.", *place)
    if name.endswith(_VLLM_SUFFIX):
        raise Invalid(f"Versions that end in {_VLLM_SUFFIX} are kept for vLLM's layout. {remedy}", *place)
    branch_name(name.partition("@")[2])
    with suppress(NotFound):
        raise Conflict(f"{name} names the target {catalogue.target(name).full_name}. {remedy}")
    model = _stored_model(job, entities)
    if model and (not _producing_job(model) or (model.get("artifact") or {}).get("status") == "upload_completed"):
        raise Conflict(f"The model {name} already exists. {remedy}")
    with suppress(NotFound):
        paths = files.digests(files.pin(output_url(job)))
        if not model or any(path.endswith(".safetensors") for path in paths):  # a job may be cancelled as it publishes
            raise Conflict(f"The Data Store already has {name}. {remedy}")


def register_output(job: JobRecord, entities: EntityStore, status: ArtifactStatus, **fields: str) -> None:
    """Create or update the output model in the Entity Store, with these custom fields.

    Users' changes are kept, and a model that they deleted is not recreated just to record a failure.
    """
    if not (model := _stored_model(job, entities)) or _producing_job(model) not in (job.id, None):
        if status == "upload_failed":
            return
        model = _new_model(job)
    weights = {"base_weights": job.base_weights} if job.base_weights else {}
    artifact = {"files_url": output_url(job), "status": status, "backend_engine": "hugging_face"}
    own = {"job": job.id, "target": job.inputs.target, **weights, **job.base_digests, **fields}
    if status == "upload_completed" and job.progress.verdict:
        own["verdict"] = job.progress.verdict.text
    entities.register(model | {"artifact": artifact, "custom_fields": model.get("custom_fields", {}) | own})


def _stored_model(job: JobRecord, entities: EntityStore) -> dict[str, Any]:
    with suppress(NotFound):
        return entities.model(job.accepted.output_model)
    return {}


def _producing_job(model: dict[str, Any]) -> str | None:
    return (model.get("custom_fields") or {}).get("job")


def _new_model(job: JobRecord) -> dict[str, Any]:
    accepted, snapshot = job.accepted, job.accepted.config_snapshot
    namespace, name = accepted.output_model.split("/")
    model = {
        **accepted.model_dump(include={"description", "project", "ownership", "custom_fields"}, exclude_none=True),
        "namespace": namespace,
        "name": name,
        "base_model": snapshot.base_model,
        "spec": {
            "num_parameters": job.inputs.parameters,
            "context_size": snapshot.max_seq_length,
            "num_virtual_tokens": 0,
            "is_chat": True,
        },
    }
    if job.inputs.export == "peft" and (lora := accepted.hyperparameters.lora):
        beyond_attention = not (lora.target_modules and all(map(_ATTENTION.search, lora.target_modules)))
        facts = {"alpha": lora.alpha, "apply_lora_to_mlp": beyond_attention, "apply_lora_to_output": False}
        model["peft"] = {"finetuning_type": "lora", "lora": facts}
    return model


def publish(job: JobRecord, folder: JobFolder, files: DataStore) -> tuple[dict[str, str], list[str]]:
    """Put the job's export in the Data Store, and return custom fields for its model and notes for its owner.

    This is safe to repeat. The vLLM layout gets its own branch, so that nobody has to download both.
    """
    url, for_vllm = output_url(job), folder.output.with_name(f"{folder.output.name}-{VLLM_FOLDER}")
    if (folder.output / VLLM_FOLDER).is_dir():
        (folder.output / VLLM_FOLDER).rename(for_vllm)
    exports = {url: folder.output}
    fields: dict[str, str] = {}
    notes: list[str] = []
    if for_vllm.is_dir():
        fields["vllm_files_url"] = vllm_output_url(job)
        exports[fields["vllm_files_url"]] = for_vllm
    for address, export in exports.items():
        hide_paths(job, folder, export)
        notes += _preserve_user_files(export, address, files, folder.home)
        files.publish(export, address)
    if digest := weights_digest(files.digests(files.pin(url))):
        fields["published_weights"] = digest
    return fields, notes


def hide_paths(job: JobRecord, folder: JobFolder, export: Path) -> None:
    """Replace the server's and the pods' folders in the export's config and model card with public names."""
    if (config := export / "adapter_config.json").exists():
        base = dict(zip(("base_model_name_or_path", "revision"), job.inputs.origin, strict=True))
        atomic.write_text(config, json.dumps(json.loads(config.read_bytes()) | base, indent=2) + "\n")
    if (card := export / _README).exists():
        text = card.read_text("utf-8")
        for path, name in public_names(job, folder).items():
            for spelled in (shlex.quote, lambda plain: plain.replace("'", "''"), str):  # for a shell, YAML and prose
                text = text.replace(spelled(path), spelled(name))
        model, revision = job.inputs.origin
        command = shlex.join(["vllm", "serve", model])
        if revision and "--revision" not in text:
            text = text.replace(f"{command} ", f"{command} --revision {shlex.quote(revision)} ")
        atomic.write_text(card, text)


def public_names(job: JobRecord, folder: JobFolder) -> dict[str, str]:
    """Return the name to show for each of the server's paths, the longest paths first."""
    names = {**job.model_folders, str(folder.data): job.accepted.dataset, str(folder.run.path): job.id}
    names |= dict.fromkeys((str(folder.output), str(folder.output / VLLM_FOLDER)), ".")
    names |= {path: job.inputs.origin[0] for path, target in job.model_folders.items() if target == job.inputs.target}
    with suppress(TunewrightError):  # these are as the commands saw them
        spec = folder.run.spec
        names |= {spec.distill.teacher or "": job.inputs.teacher or "", spec.data.path: job.accepted.dataset}
        names |= {spec.model.path: job.inputs.origin[0], **{one["path"]: "." for one in read_exports(folder.run)}}
    names[f"{folder.home}/"] = ""
    return {path: names[path] for path in sorted(names, key=len, reverse=True) if path}


def _preserve_user_files(export: Path, url: str, files: DataStore, home: Path) -> list[str]:
    """Keep the files that users put on the branch under our names, and return notes on them.

    Their README stays in place, and the others move to a subfolder.
    """
    try:
        digests = files.digests(pinned := files.pin(url))
    except NotFound:
        return []
    for name in sorted(file.name for file in export.iterdir() if file.is_file() and file.name in digests):
        if digests[name] and digests[name] == sha256_of(export / name):
            continue
        with scratch(home) as place:
            files.fetch(f"{pinned}/{name}", place / "theirs")
            if filecmp.cmp(theirs := place / "theirs" / name, export / name, shallow=False):
                continue
            if name == _README:
                (export / name).replace(export / _MODEL_CARD)
            else:
                (export / _REPLACED).mkdir(exist_ok=True)
                theirs.replace(export / _REPLACED / name)
    notes = [f"{url} already had {file.name}, which is now in {_REPLACED}/." for file in export.glob(f"{_REPLACED}/*")]
    if (export / _MODEL_CARD).exists():
        notes.append(f"{url} already had a {_README}, so the model card is {_MODEL_CARD}.")
    return notes


class Retention:
    """Removes the folders of ended jobs. A checkpoint that exists nowhere else stays until a user deletes it."""

    def __init__(self, jobs: JobStore, files: DataStore, settings: Settings) -> None:
        self._jobs, self._files, self._settings = jobs, files, settings
        self._spared = set[str]()  # a server checks each only once, since that may read a whole model

    def remove_old(self) -> None:
        for job_id in set(self._jobs.kept_since(now() - timedelta(days=self._settings.keep_days))) - self._spared:
            job, folder = self._jobs.get(job_id), JobFolder(self._settings.home, job_id)
            with suppress(Unavailable):  # the next round asks the store again
                if has_checkpoint(job, folder) and not self._is_published(job):
                    self._spared.add(job_id)
                    _log.info(f"Keeping {folder.path}, since the Data Store does not have what that job trained.")
                else:
                    self._remove(job_id, folder)

    def delete(self, job_id: str) -> None:
        """Remove a job's folder at a user's request, whatever it holds."""
        if (job := self._jobs.get(job_id)).stage in UNFINISHED:
            raise Conflict(
                "The job is still stopping. Ask again." if job.ended else "The job has not ended. Cancel it."
            )
        folder = JobFolder(self._settings.home, job_id)
        with folder.try_lock() as locked:
            if not locked:
                raise Unavailable("The job's trackers are being brought up to date. Ask again.")
            self._remove(job_id, folder)

    def _remove(self, job_id: str, folder: JobFolder) -> None:
        for entry in folder.path.glob("[!.]*"):  # NFS cannot remove a folder whose lock file is open
            atomic.remove(entry)
        with self._jobs.editing(job_id) as (job, _):
            job.mark_removed()
        with suppress(OSError):  # only the lock file is left
            atomic.remove(folder.path)

    def _is_published(self, job: JobRecord) -> bool:
        """Check that the Data Store still has the job's weights, and that they are unchanged and undamaged."""
        if job.status != "completed":
            return False
        try:
            digests = self._files.digests(pinned := self._files.pin(output_url(job)))
            self._files.check(pinned)
        except (NotFound, Invalid, DamagedFile):
            return False
        unchanged = job.published_weights in (None, weights_digest(digests))
        return unchanged and any(name.endswith(".safetensors") for name in digests)


def has_checkpoint(job: JobRecord, folder: JobFolder) -> bool:
    """Return whether the job may have saved a checkpoint.

    A pod keeps them on its workspace, and saves one without telling the server when it is stopped.
    """
    run = folder.run.path
    stopped_in_a_pod = job.progress.steps_completed > 0 and (folder.path / "train" / ATTEMPT_FILE).exists()
    return stopped_in_a_pod or (run / MARKER).exists() or any(run.glob("iter_*"))


def remove_old_workspaces(jobs: JobStore, launcher: "KubernetesLauncher", home: Path) -> None:
    """Delete the Kubernetes objects of expired and removed jobs. An unknown job belongs to another service."""
    seconds = launcher.cluster.ttl_seconds
    for job_id in launcher.workspaces():
        with suppress(NotFound):
            job = jobs.get(job_id)
            expired = seconds is not None and (now() - job.updated_at) / timedelta(seconds=1) >= seconds
            if job.stage == "removed" or (expired and job.stage not in UNFINISHED and not _is_worth_keeping(job, home)):
                launcher.remove(job_id)


def _is_worth_keeping(job: JobRecord, home: Path) -> bool:
    """Return whether the workspace holds the only checkpoints of a job that failed or was cancelled."""
    return job.status != "completed" and has_checkpoint(job, JobFolder(home, job.id))
