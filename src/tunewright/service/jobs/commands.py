"""The commands that carry a job out: where each runs, on what, and with which spec."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from tunewright.config.matrix_names import as_megatron_means
from tunewright.config.spec import Spec
from tunewright.errors import RunError, Unanswered
from tunewright.launch.kubernetes import attempt
from tunewright.launch.kubernetes.attempt import ATTEMPT_FILE
from tunewright.launch.launcher import Launcher, Task
from tunewright.launch.local import LocalLauncher
from tunewright.launch.slurm import Slurm, SlurmLauncher
from tunewright.runs import atomic
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.devices import Devices, confined_to
from tunewright.service.jobs import environment
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import Job, LauncherName, Step
from tunewright.service.openai.inference import Inference
from tunewright.service.settings import Settings

if TYPE_CHECKING:  # its client is an extra
    from tunewright.launch.kubernetes.launcher import KubernetesLauncher

_CORES_FOR_A_COMMAND = 4


def spec_of(job: Job) -> Spec:
    """Without paths or a layout."""
    spec = Spec().updated(job.order.settings)
    return spec.updated({"lora.targets": as_megatron_means(spec.lora.targets)})  # an earlier release's job has no mark


class Commands:
    def __init__(
        self,
        settings: Settings,
        catalogue: Catalogue,
        gpus: Devices,
        inference: Inference,
        kubernetes: "KubernetesLauncher | None" = None,
    ) -> None:
        self.home, self._slurm, self._kubernetes = settings.home, settings.slurm, kubernetes
        self._catalogue, self._gpus, self._inference = catalogue, gpus, inference
        slots = max(2, (os.cpu_count() or 1) // _CORES_FOR_A_COMMAND)
        self._slots = Devices([f"slot {number}" for number in range(slots)])
        self._here, self._cluster = LocalLauncher(), SlurmLauncher(settings.slurm or Slurm())

    def launcher(self, job: Job) -> Launcher:
        """The one that its step was given to, even if this server was started with another."""
        if job.effort.launcher != "kubernetes":
            return self._cluster if job.effort.launcher == "slurm" else self._here
        if not self._kubernetes:
            raise Unanswered("The job is on Kubernetes, and waits for a server that has --kubernetes.")
        return self._kubernetes

    def need(self, job: Job) -> str:
        return "a GPU" if _takes_gpu(job) else "a CPU"

    def claim(self, job: Job, connection: Connection) -> bool:
        """Give the job's step what it runs on, if that is free. A cluster does its own queueing."""
        self.release(job, connection)
        job.effort.launcher = self._choose_launcher(job)
        if not job.effort.on_cluster:
            pool = self._gpus if _takes_gpu(job) else self._slots
            job.effort.devices = pool.claim(connection, job.id, self._processes(job) if job.stage == "train" else 1)
        return job.effort.on_cluster or bool(job.effort.devices)

    def release(self, job: Job, connection: Connection) -> None:
        self._gpus.release(connection, job.id)
        job.effort.devices = []

    def start(self, job: Job, step: Step, folder: JobFolder) -> None:
        """The spec is written each time, since the home, or the number of GPUs, may have changed."""
        models = self.models(job)
        if None in models.values():
            raise RunError(f"The files of {job.order.target}, or of the teacher, have gone.")
        spec = spec_of(job).updated(models, {"data.path": folder.data}, self.layout(job), _idle(job, folder))
        atomic.write_text(folder.spec, spec.to_yaml())
        atomic.remove(folder.output)
        run = folder.run.path
        arguments = {
            "check": ("vet", folder.spec, folder.notes),
            "train": ("train", "--config", folder.spec, "--out", run, "--resume"),
            "export": ("export-job", run, "--to", job.order.export, "--out", folder.output),
        }
        task = Task(
            name=step,
            arguments=tuple(map(str, arguments[step])),
            on_gpu=_takes_gpu(job),
            saves=(run, "state.json") if step == "train" else None,
            uses=(folder.path, *filter(None, models.values())),
            processes=spec.parallel.processes if step == "train" else 1,
            nodes=job.accepted.config_snapshot.training_option.num_nodes if step == "train" else 1,
            pod_spec=job.order.pod_spec,
        )
        variables = environment.variables(job, folder)
        if not job.effort.on_cluster:
            devices = job.effort.devices if task.on_gpu else []
            self._inference.give_way(devices)
            variables |= confined_to(devices)
        self.launcher(job).start(task, folder.path / step, variables)

    def models(self, job: Job) -> dict[str, Path | None]:
        """By their keys in the spec. None is for one that is still to be downloaded."""
        targets = {"model.path": job.order.target, "distill.teacher": job.order.teacher}
        return {key: self._catalogue.folder(target) for key, target in targets.items() if target}

    def warnings(self, job: Job) -> Iterator[tuple[str, str]]:
        if (given := self._processes(job)) != (asked := _gpus_asked(job)):
            yield (
                f"The config asks for {asked} GPUs, and the job gets {given}.",
                "The steps are the same. The layout and the storage of weights are chosen to fit, and are stated.",
            )
        if self._kubernetes and (
            ignored := list(attempt.ignored_pod_settings(self._kubernetes.cluster, job.order.pod_spec))
        ):
            yield f"Ignored in pod_spec: {', '.join(ignored)}.", "Only the cluster's own settings may set these."

    def _choose_launcher(self, job: Job) -> LauncherName:
        """An export goes where the checkpoints are."""
        if job.stage == "export" and (JobFolder(self.home, job.id).path / "train" / ATTEMPT_FILE).exists():
            return "kubernetes"
        if job.stage == "train" and self._kubernetes:
            return "kubernetes"
        return "slurm" if self._slurm and _takes_gpu(job) else "local"

    def _processes(self, job: Job) -> int:
        if self._kubernetes:
            return _gpus_asked(job)
        if not self._slurm:
            return min(_gpus_asked(job), len(self._gpus.all))
        on_a_node = max(self._slurm.gpu_count, 1)
        wanted = min(_gpus_asked(job), on_a_node * self._slurm.nodes)
        return wanted if wanted <= on_a_node else wanted - wanted % on_a_node

    def layout(self, job: Job) -> dict[str, int]:
        """The config's, if it has all its GPUs. What it leaves at 1 is the planner's to choose."""
        option, processes = job.accepted.config_snapshot.training_option, self._processes(job)
        sizes = {
            "parallel.tp": option.tensor_parallel_size,
            "parallel.pp": option.pipeline_parallel_size,
            "parallel.ep": option.expert_model_parallel_size,
        }
        chosen = {key: size for key, size in sizes.items() if size and size > 1 and processes == _gpus_asked(job)}
        return {"parallel.processes": processes, **chosen}


def _idle(job: Job, folder: JobFolder) -> dict[str, object]:
    """Release 0.1.0 accepted settings that do nothing. Only a run that has begun with them may keep them."""
    given = job.accepted.hyperparameters
    idle = given.dpo.idle() if given.training_type == "dpo" and given.dpo else {}
    return {f"dpo.{key}": getattr((folder.run.spec if folder.run.exists() else Spec()).dpo, key) for key in idle}


def _takes_gpu(job: Job) -> bool:
    """A merge is checked by its logits."""
    return job.stage == "train" or (job.stage == "export" and job.order.export == "merged")


def _gpus_asked(job: Job) -> int:
    return job.accepted.config_snapshot.training_option.gpus
