"""Scoring and exporting an ended job's checkpoint, which the console asks for.

A task is one command, with a folder of its own in the job's. While it is unfinished, it also has an empty file in
`HOME/tasks`. Those files are the queue, so a task outlives its server as a job does.
"""

import json
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunewright.errors import SpecError, TunewrightError
from tunewright.exporting.llama_cpp import LlamaCpp, Quantization
from tunewright.launch import Launcher, Task
from tunewright.launch.local import LocalLauncher
from tunewright.launch.slurm import Slurm, SlurmLauncher
from tunewright.runs import atomic
from tunewright.runs.folder import read_exports
from tunewright.service.api import Conflict, NotFound, describe_error, is_transient
from tunewright.service.datastore import DataStore
from tunewright.service.devices import Devices, confined_to
from tunewright.service.inference import InferenceQueue
from tunewright.service.jobs import PROGRESS, SCORES
from tunewright.service.jobs.commands import JobFolder, spec_of, untracked_variables
from tunewright.service.jobs.job import UNFINISHED, JobRecord, JobStore
from tunewright.service.jobs.outputs import hide_paths
from tunewright.service.jobs.queue import error_in
from tunewright.service.server import Settings
from tunewright.service.tasks import PeriodicTask

SCORE = "score"
_GGUF: dict[str, Quantization | None] = {"gguf": None, "gguf-q8_0": "q8_0", "gguf-q4_k_m": "q4_k_m"}
_RECORD, _UNWANTED = "task.json", "unwanted"
_LOCK_SECONDS = 30


class _Record(BaseModel):
    arguments: tuple[str, ...]
    on_slurm: bool
    asked: dict[str, str] = {}  # the user's choices, to show with the result
    succeeded: bool = False
    error: str | None = None


class JobTasks(PeriodicTask):
    """Runs each task on a GPU that no job has claimed, or on Slurm, oldest first."""

    def __init__(
        self, jobs: JobStore, files: DataStore, gpus: Devices, inference: InferenceQueue, settings: Settings
    ) -> None:
        super().__init__("Scoring and exporting", self._poll, 0.5)
        self._jobs, self._files, self._gpus, self._inference, self._settings = jobs, files, gpus, inference, settings
        self._queue, self._slurm = settings.home / "tasks", SlurmLauncher(settings.slurm or Slurm())

    def obstacle(self, job: JobRecord) -> str | None:
        """Say why the job cannot be scored or exported, if it cannot."""
        run = self._folder(job).run
        if job.stage in UNFINISHED:
            return "The job has not ended."
        if job.stage == "removed":
            return "The job's checkpoints are no longer kept."
        if run.saved_steps:
            return None
        return "The job's checkpoints are on the cluster, not here." if run.last_step else "The job has no checkpoint."

    def any_unfinished(self, job: JobRecord) -> bool:
        return any(self._queue.glob(f"{job.id}.*"))

    def formats(self, job: JobRecord) -> list[str]:
        names = ["peft", "vllm", "merged"] if job.accepted.hyperparameters.uses_lora else ["merged"]
        if spec_of(job).lora.dora:
            names.remove("vllm")
        for name, quantization in _GGUF.items():
            with suppress(SpecError):
                if self._settings.llama_cpp and LlamaCpp.find(self._settings.llama_cpp, quantization):
                    names.append(name)
        return names

    def output(self, job: JobRecord, name: str) -> Path:
        return self._folder(job).path / name / "tuned"

    def score(self, job: JobRecord, metric: str, longest: int, rows: str, files_url: str | None) -> None:
        """Score the job against its base. `rows` is "validation" or "test", or names the dataset at `files_url`."""
        folder = self._folder(job)
        data, split = (folder.path / SCORE / "data", "train") if files_url else (folder.data, rows)
        name = rows if files_url else job.accepted.dataset
        arguments = "score-job", folder.run.path, data, name, split, metric, longest, folder.path / SCORE
        self._add(job, SCORE, arguments, {"metric": metric, "longest": str(longest), "rows": rows}, files_url)

    def export(self, job: JobRecord, name: str) -> None:
        if name not in self.formats(job):
            raise NotFound(f"This job can be exported as {', '.join(self.formats(job))}.")
        to: list[object] = ["gguf", "--llama-cpp", self._settings.llama_cpp] if name in _GGUF else [name]
        to += ["--quantize", _GGUF[name]] if _GGUF.get(name) else []
        self._add(job, name, ("export", self._folder(job).run.path, "--out", self.output(job, name), "--to", *to), {})

    def discard(self, job: JobRecord, name: str) -> None:
        """Stop the task, and delete what it made."""
        with self._locked():
            if name in (SCORE, *self.formats(job)) and (place := self._folder(job).path / name).is_dir():
                (place / _UNWANTED).touch()
                self._entry(job, name).touch()
        self.wake()

    def describe(self, job: JobRecord, name: str) -> dict[str, Any] | None:
        """Return the task's state, with its result or its error. Return None if it was never asked for."""
        place, unfinished = self._folder(job).path / name, self._entry(job, name).exists()
        try:
            record = _Record.model_validate_json((place / _RECORD).read_bytes())
            if (place / _UNWANTED).exists():
                return {"state": "stopping"}
            if unfinished:
                progress = json.loads((place / PROGRESS).read_bytes()) if (place / PROGRESS).exists() else None
                started = (place / f"{name}.log").exists()
                return record.asked | {"state": "running" if started else "waiting", "progress": progress}
            if not record.succeeded:
                return record.asked | {"state": "failed", "error": record.error}
            return record.asked | {"state": "done"} | self._result(job, name)
        except FileNotFoundError:
            return None

    def _result(self, job: JobRecord, name: str) -> dict[str, Any]:
        folder, output = self._folder(job), self.output(job, name)
        if name == SCORE:
            return json.loads((folder.path / SCORE / SCORES).read_bytes())
        made = {one["path"]: one for one in read_exports(folder.run)}.get(str(output), {})
        notes = [*filter(None, [(made.get("fidelity") or {}).get("text")]), *made.get("notes", ())]
        size = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
        return {"bytes": size, "notes": [folder.for_users(note, job) for note in notes]}

    def _add(
        self, job: JobRecord, name: str, arguments: tuple[object, ...], asked: dict[str, str], data: str | None = None
    ) -> None:
        if cause := self.obstacle(job):
            raise Conflict(cause)
        record = _Record(arguments=tuple(map(str, arguments)), on_slurm=bool(self._settings.slurm), asked=asked)
        with self._locked():
            if self._entry(job, name).exists():
                raise Conflict("That is already under way. Wait for it, or stop it.")
            atomic.remove(place := self._folder(job).path / name)
            place.mkdir()
            if data:
                self._files.fetch(data, place / "data")
            atomic.write_text(place / _RECORD, record.model_dump_json())
            self._entry(job, name).touch()
        self.wake()

    def _poll(self) -> None:
        if not any(self._queue.glob("[!.]*")):
            return
        with self._locked():
            for entry in sorted(self._queue.glob("[!.]*"), key=lambda file: file.stat().st_mtime):
                job_id, _, name = entry.name.partition(".")
                if self._has_ended(self._jobs.get(job_id), name):
                    with self._jobs.database.write() as connection:
                        self._gpus.release(connection, entry.name)
                    entry.unlink()

    def _has_ended(self, job: JobRecord, name: str) -> bool:
        """Take the task as far as it can go now. This is safe to repeat after a crash at any point in it."""
        place = self._folder(job).path / name
        if not (place / _RECORD).exists():  # the job's files were deleted, which also stops a local command
            return True
        record = _Record.model_validate_json((place / _RECORD).read_bytes())
        launcher = self._slurm if record.on_slurm else LocalLauncher()
        try:
            state = launcher.state(place)
            if (place / _UNWANTED).exists():
                launcher.stop(place) if state.alive else shutil.rmtree(place)
                return not state.alive
            if state.phase == "unstarted":
                self._start(job, name, record, launcher)
            if state.phase == "unstarted" or state.alive:
                return False
            if state.phase != "succeeded":
                record.error = error_in(self._folder(job).log(name, job)) or f"The command ended: {state.reason}."
            elif name != SCORE:
                hide_paths(job, self._folder(job), self.output(job, name))
        except (TunewrightError, OSError) as error:
            if is_transient(error):
                raise
            record.error = self._folder(job).for_users(describe_error(error), job)
        record.succeeded = not record.error
        with suppress(FileNotFoundError):
            atomic.write_text(place / _RECORD, record.model_dump_json())
        return True

    def _start(self, job: JobRecord, name: str, record: _Record, launcher: Launcher) -> None:
        folder, claimant = self._folder(job), self._entry(job, name).name
        variables = untracked_variables(folder)
        if not record.on_slurm:
            with self._jobs.database.write() as connection:
                self._gpus.release(connection, claimant)
                if not (devices := self._gpus.claim(connection, claimant, 1)):
                    return
            self._inference.release_devices(devices)
            variables |= confined_to(devices)
        uses = folder.path, *map(Path, job.model_folders), *filter(None, [self._settings.llama_cpp])
        launcher.start(Task(name, record.arguments, on_gpu=True, uses=uses), folder.path / name, variables)

    def _folder(self, job: JobRecord) -> JobFolder:
        return JobFolder(self._settings.home, job.id)

    def _entry(self, job: JobRecord, name: str) -> Path:
        return self._queue / f"{job.id}.{name}"

    def _locked(self) -> AbstractContextManager[object]:
        return atomic.holding_lock(self._queue / ".lock", "The server is busy. Ask again.", _LOCK_SECONDS)
