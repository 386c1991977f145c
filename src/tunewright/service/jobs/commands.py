"""How a job's commands run: their launcher, devices, spec, folder and environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from tunewright.config.matrix_names import as_megatron_means
from tunewright.config.spec import Spec, settings
from tunewright.errors import RunError, Unanswered
from tunewright.launch import Launcher, Task
from tunewright.launch.kubernetes.attempt import ATTEMPT_FILE, ignored_pod_settings
from tunewright.launch.local import LocalLauncher
from tunewright.launch.slurm import Slurm, SlurmLauncher
from tunewright.runs import atomic
from tunewright.runs.folder import Run
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.devices import Devices, confined_to
from tunewright.service.inference import InferenceQueue
from tunewright.service.jobs.job import CommandStage, JobRecord, LauncherName
from tunewright.service.jobs.schemas import JobWarning, WandbSettings
from tunewright.service.server import Settings, inheritable_variables
from tunewright.service.tasks import try_lock
from tunewright.tracking import TRACKER_PREFIXES, enabled_trackers

if TYPE_CHECKING:  # its client is an extra
    from tunewright.launch.kubernetes.launcher import KubernetesLauncher

_CORES_FOR_A_COMMAND = 4
_LOG_BYTES = 2**18
_NOT_INHERITED = ("MLFLOW_RUN_ID", "TRACEPARENT", "TRACESTATE")
_DEFAULT_WANDB_PROJECT = "nvidia-nemo-customizer"
_NOT_IN_A_PROJECT = re.compile(r"[/\\#?%:]")
_MAX_NAME, _MAX_TAG, _MAX_TEXT = 128, 64, 16_000  # the last, since a variable's size is limited
# Two errors recommend settings that a job does not have. They are found by those settings' names, not their wording.
_COLUMN_ADVICE = re.compile(r"(?:, or |\. )(?:(?!, or )[^.;:\n])*data\.columns\.(?:completion=)?chosen(?:[^.\n]|\.\w)*")
_VALIDATION_ERROR = re.compile(r"data\.validation=[\d.]+( [^.\n]*\.).*")
_API_NAMES = {
    "objective=dpo": "training_type dpo",
    "objective=sft": "training_type sft",
    "objective=grpo": "training_type grpo",
    "grpo.generations": "grpo.num_generations_per_prompt",
    "grpo.temperature": "grpo.generation_temperature",
    "train.lr": "learning_rate",
    "train.batch_size": "batch_size",
    "train.attention_dropout": "sft.attention_dropout",
    "train.hidden_dropout": "sft.hidden_dropout",
    "data.max_length": "the config's max_seq_length",
    "data.max_skipped": "dataset_parameters.max_skipped",
    "data.prompt_template": "the config's prompt_template",
    "lora.rank": "lora.adapter_dim",
    "lora.targets": "lora.target_modules",
}
_SETTING = re.compile(rf"(?<![\w./=-])(?:{'|'.join(map(re.escape, _API_NAMES))})(?![\w/]|\.\w)")
# The parts of a message that are a user's own words, and are never reworded. The console's script reads this too.
USERS_TEXT = re.compile(
    r"""(?<=with the answer )['"].*|(?<=on no answer alone: ).*"""  # a reward's error
    r"""|(?<![\w\\])(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)"""  # a quotation
    r"|(?:(?<=its keys are )|(?<=are not read: )|(?<=but the row has )|(?<=a second header \())"
    r".{1,600}?(?=, and none is known as|\) differs|\. [A-Z]|\n|$)"  # a list of columns
    r"|\{\w+\}|\S{1,40}(?= names (?:images|videos), )"  # one column
)


def spec_of(job: JobRecord) -> Spec:
    """Return the job's spec, without its paths or its parallel layout."""
    spec = Spec().updated(job.inputs.settings)
    return spec.updated({"lora.targets": as_megatron_means(spec.lora.targets)})  # for jobs stored by release 0.1.0


class Commands:
    """Chooses where a job's commands run, claims devices for them and starts them."""

    def __init__(
        self,
        settings: Settings,
        catalogue: Catalogue,
        gpus: Devices,
        inference: InferenceQueue,
        kubernetes: KubernetesLauncher | None = None,
    ) -> None:
        self._slurm, self._kubernetes = settings.slurm, kubernetes
        self._catalogue, self._gpus, self._inference = catalogue, gpus, inference
        shares = max(2, (os.cpu_count() or 1) // _CORES_FOR_A_COMMAND)
        self._cpus = Devices([f"slot {number}" for number in range(shares)])  # for the commands that need no GPU
        self._slurm_launcher = SlurmLauncher(settings.slurm or Slurm())

    @property
    def most_gpus(self) -> int | None:
        """How many GPUs one job can have. Kubernetes does not say."""
        if self._kubernetes:
            return None
        return max(self._slurm.gpu_count, 1) * self._slurm.nodes if self._slurm else len(self._gpus.all)

    def launcher(self, job: JobRecord) -> Launcher:
        """Return the launcher that the current stage was given to, even if this server was started with another."""
        if job.attempt.launcher != "kubernetes":
            return self._slurm_launcher if job.attempt.launcher == "slurm" else LocalLauncher()
        if not self._kubernetes:
            raise Unanswered("The job is on Kubernetes, and waits for a server that has --kubernetes.")
        return self._kubernetes

    def resource(self, job: JobRecord) -> str:
        """Name what the current stage waits for when it cannot start."""
        return "a GPU" if _takes_gpu(job) else "a CPU"

    def claim(self, job: JobRecord, folder: JobFolder, connection: Connection) -> bool:
        """Choose the stage's launcher, and return whether its devices could be claimed. A cluster queues by itself."""
        job.attempt.launcher = self._choose_launcher(job, folder)
        if not job.attempt.on_cluster:
            pool = self._gpus if _takes_gpu(job) else self._cpus
            job.attempt.devices = pool.claim(connection, job.id, self._processes(job) if job.stage == "train" else 1)
        return job.attempt.on_cluster or bool(job.attempt.devices)

    def release(self, job: JobRecord, connection: Connection) -> None:
        self._gpus.release(connection, job.id)
        job.attempt.devices = []

    def start(self, job: JobRecord, stage: CommandStage, folder: JobFolder) -> None:
        """Start the stage's command. The spec is rewritten, since the home or the GPU count may have changed."""
        if not (spec := self.spec(job)):
            raise RunError(f"The files of {job.inputs.target}, or of the teacher, have gone.")
        spec = spec.updated({"data.path": folder.data}, _ineffective_dpo_keys(job, folder))
        atomic.write_text(folder.spec, spec.to_yaml())
        atomic.remove(folder.output)
        run = folder.run.path
        arguments = {
            "check": ("vet", folder.spec, folder.notes),
            "train": ("train", "--config", folder.spec, "--out", run, "--resume"),
            "export": ("export-job", run, "--to", job.inputs.export, "--out", folder.output),
        }
        task = Task(
            name=stage,
            arguments=tuple(map(str, arguments[stage])),
            on_gpu=_takes_gpu(job),
            saves=(run, "state.json") if stage == "train" else None,
            uses=(folder.path, *map(Path, filter(None, [spec.model.path, spec.distill.teacher]))),
            processes=spec.parallel.processes if stage == "train" else 1,
            nodes=job.accepted.config_snapshot.training_option.num_nodes if stage == "train" else 1,
            pod_spec=job.inputs.pod_spec,
        )
        variables = job_variables(job, folder)
        if not job.attempt.on_cluster:
            devices = job.attempt.devices if task.on_gpu else []
            self._inference.release_devices(devices)
            variables |= confined_to(devices)
        self.launcher(job).start(task, folder.path / stage, variables)

    def spec(self, job: JobRecord) -> Spec | None:
        """Return the job's spec with its models and its parallel layout, or None while a model is missing."""
        models = self.models(job)
        return None if None in models.values() else spec_of(job).updated(models, self._layout(job))

    def models(self, job: JobRecord) -> dict[str, Path | None]:
        """Return the model folders by their keys in the spec. A model that is still downloading has None."""
        targets = {"model.path": job.inputs.target, "distill.teacher": job.inputs.teacher}
        return {key: self._catalogue.folder(target) for key, target in targets.items() if target}

    def warnings(self, job: JobRecord) -> Iterator[JobWarning]:
        if (given := self._processes(job)) != (asked := _gpus_asked(job)):
            why = "The steps are the same. The layout and the storage of weights are chosen to fit, and are stated."
            yield JobWarning(message=f"The config asks for {asked} GPUs, and the job gets {given}.", explanation=why)
        if self._kubernetes and (ignored := list(ignored_pod_settings(self._kubernetes.cluster, job.inputs.pod_spec))):
            why = "Only the cluster's own settings may set these."
            yield JobWarning(message=f"Ignored in pod_spec: {', '.join(ignored)}.", explanation=why)

    def _choose_launcher(self, job: JobRecord, folder: JobFolder) -> LauncherName:
        """Choose where the stage runs. An export runs where the checkpoints are."""
        if job.stage == "export" and (folder.path / "train" / ATTEMPT_FILE).exists():
            return "kubernetes"
        if job.stage == "train" and self._kubernetes:
            return "kubernetes"
        return "slurm" if self._slurm and _takes_gpu(job) else "local"

    def _processes(self, job: JobRecord) -> int:
        """Return how many of the GPUs that the config asks for the job can have."""
        wanted = min(_gpus_asked(job), self.most_gpus or _gpus_asked(job))
        on_a_node = max(self._slurm.gpu_count, 1) if self._slurm else wanted
        return wanted if wanted <= on_a_node else wanted - wanted % on_a_node

    def _layout(self, job: JobRecord) -> dict[str, int]:
        """Return the config's parallel layout, if the job gets all its GPUs. The planner chooses sizes left at 1."""
        option, processes = job.accepted.config_snapshot.training_option, self._processes(job)
        sizes = {
            "parallel.tp": option.tensor_parallel_size,
            "parallel.pp": option.pipeline_parallel_size,
            "parallel.ep": option.expert_model_parallel_size,
        }
        chosen = {key: size for key, size in sizes.items() if size and size > 1 and processes == _gpus_asked(job)}
        return {"parallel.processes": processes, **chosen}


def _ineffective_dpo_keys(job: JobRecord, folder: JobFolder) -> dict[str, object]:
    """Reset the ineffective DPO settings that release 0.1.0 accepted, unless the run has already begun with them."""
    given = job.accepted.hyperparameters
    if given.training_type != "dpo" or not given.dpo:
        return {}
    keys = [given.dpo.spec_keys()[name] for name in given.dpo.ineffective()]
    return {key: settings(folder.run.spec if folder.run.exists() else Spec())[key] for key in keys}


def _takes_gpu(job: JobRecord) -> bool:
    """Return whether the stage needs a GPU. A merge does, because it is checked by comparing logits."""
    return job.stage == "train" or (job.stage == "export" and job.inputs.export == "merged")


def _gpus_asked(job: JobRecord) -> int:
    return job.accepted.config_snapshot.training_option.gpus


class JobFolder:
    """A job's files, which `docs/service.md` describes."""

    def __init__(self, home: Path, job_id: str) -> None:
        self.home = home
        self.path = home / "jobs" / job_id
        self.data = self.path / "data"
        self.output = self.path / "output"
        self.spec = self.path / "spec.yaml"
        self.notes = self.path / "notes.json"
        self.run = Run(self.path / "run")
        self.key_file = self.path / "wandb.key"

    def keep_key(self, wandb_key: str | None) -> None:
        if wandb_key:
            with atomic.staged(self.key_file) as draft:
                draft.touch(0o600)
                draft.write_text(wandb_key)

    @property
    def wandb_key(self) -> str | None:
        return self.key_file.read_text() if self.key_file.exists() else None

    def try_lock(self) -> AbstractContextManager[bool]:
        """Yield whether this thread now has the job to itself, among all servers, until the block ends."""
        return try_lock(self.path / ".turn")

    def log_file(self, stage: str) -> Path:
        return self.path / stage / f"{stage}.log"

    def log(self, stage: str, job: JobRecord, start: int = 0) -> str:
        """Return the end of the stage's output, from no earlier than the byte `start`."""
        try:
            with self.log_file(stage).open("rb") as stream:
                stream.seek(max(start, stream.seek(0, os.SEEK_END) - _LOG_BYTES))
                return self.for_users(stream.read(_LOG_BYTES).decode(errors="replace"), job)
        except FileNotFoundError:
            return ""

    def for_users(self, text: str, job: JobRecord) -> str:
        """Replace the server's paths and settings in a message with the names that the job's owner knows."""
        return in_api_terms(text, {**job.model_folders, str(self.data): job.accepted.dataset, f"{self.home}/": ""})


def job_variables(job: JobRecord, folder: JobFolder) -> dict[str, str]:
    """Return the current stage's environment. Only training and the final upload get the trackers' variables."""
    if job.stage in ("check", "export"):
        return untracked_variables(folder)
    return _inherited(folder) | _mlflow(job) | _wandb(job, folder.wandb_key) | _tensorboard(job) | _otel(job)


def untracked_variables(folder: JobFolder) -> dict[str, str]:
    return {name: value for name, value in _inherited(folder).items() if not name.startswith(TRACKER_PREFIXES)}


def _inherited(folder: JobFolder) -> dict[str, str]:
    inherited = {name: value for name, value in inheritable_variables().items() if name not in _NOT_INHERITED}
    return inherited | {"TUNEWRIGHT_CACHE": str(folder.path / "cache")}  # so that its encoded rows go when the job does


def tracker_warnings(job: JobRecord, wandb_key: str | None) -> Iterator[JobWarning]:
    """Warn if the job asks for Weights & Biases but will not reach it."""
    if not (wandb_key or job.accepted.integrations):
        return
    if "wandb" in enabled_trackers({**os.environ, **_wandb(job, wandb_key)}):
        cause = None if find_spec("wandb") else "Its client is not installed on the server: see tunewright[wandb]."
    else:
        cause = "It is disabled on this server." if wandb_key else "Send a key in the wandb-api-key header."
    if cause:
        yield JobWarning(message="Weights & Biases will not get this job.", explanation=cause)


def _mlflow(job: JobRecord) -> dict[str, str]:
    named = os.environ.get("MLFLOW_EXPERIMENT_NAME") or os.environ.get("MLFLOW_EXPERIMENT_ID")
    return {"MLFLOW_RUN_NAME": job.id} | ({} if named else {"MLFLOW_EXPERIMENT_NAME": job.id})


def _wandb(job: JobRecord, key: str | None) -> dict[str, str]:
    """Return W&B's variables. A key or a mode turns it on, and the server's own project is only a default."""
    if not (key := key or os.environ.get("WANDB_API_KEY")) and not os.environ.get("WANDB_MODE"):
        return {"WANDB_MODE": "disabled"}
    accepted, own = job.accepted, os.environ.get
    asked = accepted.integrations[0].wandb if accepted.integrations else WandbSettings()
    project = asked.project or own("WANDB_PROJECT") or accepted.project or _DEFAULT_WANDB_PROJECT
    tags = (tag.replace(",", ";")[:_MAX_TAG] for tag in (asked.tags or [])[: _MAX_TEXT // _MAX_TAG] if tag)
    values = {
        "API_KEY": key,
        "PROJECT": _NOT_IN_A_PROJECT.sub("-", project)[:_MAX_NAME],
        "ENTITY": (asked.entity or "")[:_MAX_NAME],
        "NOTES": (asked.notes or own("WANDB_NOTES") or accepted.description or "")[:_MAX_TEXT],
        "TAGS": ",".join(tags),
        "NAME": (accepted.name or job.id)[:_MAX_NAME],
        "RUN_ID": job.id,
    }
    return {f"WANDB_{name}": value for name, value in values.items() if value}


def _tensorboard(job: JobRecord) -> dict[str, str]:
    folder = os.environ.get("TENSORBOARD_LOGGING_DIR")
    return {"TENSORBOARD_LOGGING_DIR": str(Path(folder).expanduser().absolute() / job.id)} if folder else {}


def _otel(job: JobRecord) -> dict[str, str]:
    """Return the variables that put training's spans under the job's latest `train` span."""
    attributes = filter(None, [os.environ.get("OTEL_RESOURCE_ATTRIBUTES"), f"tunewright.job.id={job.id}"])
    values = {"OTEL_RESOURCE_ATTRIBUTES": ",".join(attributes)}
    if trains := [index for index, entry in enumerate(job.timeline) if entry.name == "train"]:
        version, trace, _, flags = job.inputs.trace["traceparent"].split("-")
        values["TRACEPARENT"] = f"{version}-{trace}-{job.span_id(trains[-1]):016x}-{flags}"
        values["TRACESTATE"] = job.inputs.trace.get("tracestate", "")
    return values


def in_api_terms(text: str, folders: dict[str, str]) -> str:
    """Rewrite a command's message for API users, who know hyperparameters and names, not settings and folders.

    `folders` gives the name to show for each folder.
    """
    parts = re.split(f"({USERS_TEXT.pattern})", text)
    parts[::2] = map(_with_api_names, parts[::2])
    text = "".join(parts)
    for folder, name in folders.items():
        text = text.replace(folder, name)
    return text.replace("\0", "").encode(errors="replace").decode()


def _with_api_names(text: str) -> str:
    text = _COLUMN_ADVICE.sub("", text)
    text = _VALIDATION_ERROR.sub(r"Holding rows out for validation\1 Add rows, or a file under validation/.", text)
    return _SETTING.sub(lambda found: _API_NAMES[found[0]], text)
