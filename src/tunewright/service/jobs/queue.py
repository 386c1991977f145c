"""The queue, which takes each job through the stages that `job.py` defines, and retries its commands.

All its state is in the database and the jobs' folders, so any server may work on any job, and may be killed at any
moment.
"""

from __future__ import annotations

import json
import logging
import math
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from fastapi import HTTPException

from tunewright.errors import RunError, TunewrightError
from tunewright.launch import State
from tunewright.runs import atomic
from tunewright.runs.folder import (
    NO_GAIN,
    SAMPLING_FIGURES,
    Event,
    EventTail,
    Measure,
    Run,
    Verdict,
    best_of,
    measured,
    numbers_of,
    timed_tokens,
)
from tunewright.service.api import FULL_DISK, Conflict, describe_error, is_expected, is_transient, now
from tunewright.service.catalogue import storage
from tunewright.service.datastore import DataStore
from tunewright.service.entities import EntityStore
from tunewright.service.jobs.commands import Commands, JobFolder, job_variables
from tunewright.service.jobs.job import AttemptState, CommandStage, JobRecord, JobStore, Stage
from tunewright.service.jobs.outputs import output_url, publish, register_output
from tunewright.service.jobs.schemas import Hyperparameters, MetricPoint, Metrics, Progress
from tunewright.service.server import Settings
from tunewright.service.tasks import PeriodicTask
from tunewright.tracking import enabled_trackers, is_uploaded
from tunewright.tracking.uploader import catch_up

_LANES: dict[str, tuple[Stage, ...]] = {  # each has a thread, so that a slow store holds up no running job
    "Fetching data": ("fetch",),
    "Running jobs": ("download", "check", "train", "export"),
    "Publishing models": ("publish",),
}

_BACKOFF = (0, 1, 10, 60, 300)  # seconds before each retry; a new checkpoint restarts the count
_MAX_HOLD_SECONDS = 10  # a job keeps its place in the queue through a backoff no longer than this
_DISK_FULL_BACKOFF = (0, *[3600] * 72)
_PVC_FULL_BACKOFF = (0,)  # nobody will free space on a job's own PVC
_PVC_HINT = (
    "A volume of the job's pods is too small. Raise trainingConfig.workspacePVC.size (workspace.size in the file for "
    "--kubernetes), or the model volume's size if the model could not be fetched."
)
_HOST_HINT = "That is the last of several attempts that saved nothing. Is there enough host memory and disk?"
_MIN_FREE_BYTES = 16 * 2**20
_CHECK_HOURS = 4
_STORED_EVERY, _LONGEST_UNWATCHED = timedelta(seconds=30), timedelta(minutes=2)
# How the status log names each command. It adds Created, Running or Completed.
_LOG_NAMES = {"check": "DatasetCheck", "train": "TrainingJob", "export": "Export"}

_MAX_POINTS = 500
_CURVE_PREFIXES = {"step": "train", "validation": "val"}

_UPLOAD_BACKOFF = (2, 5, 15, 60, 300, 900)  # seconds, after each failed attempt
_UPLOAD_DEADLINE = timedelta(days=3)  # the job's W&B key is kept that long
_UPLOAD_ATTEMPT_SECONDS = 600
_log = logging.getLogger("tunewright")


class JobQueue:
    """Polls the unfinished jobs, in the threads of its `lanes`."""

    def __init__(
        self, jobs: JobStore, commands: Commands, files: DataStore, entities: EntityStore, settings: Settings
    ) -> None:
        self._jobs, self._commands, self._files, self._entities = jobs, commands, files, entities
        self._home = settings.home
        self._runner = CommandRunner(jobs, commands, settings)
        self.lanes = [PeriodicTask(name, partial(self._poll, stages), 0.5) for name, stages in _LANES.items()]

    def wake(self) -> None:
        for lane in self.lanes:
            lane.wake()

    def cancel(self, job_id: str) -> None:
        """End the job now. Its GPUs are released once its processes have gone."""
        with self._jobs.editing(job_id) as (job, _):
            if job.status in ("completed", "failed"):
                raise Conflict(f"The job has already {job.status}.")
            job.end("cancelled", "Cancelled")
        self.wake()

    def backfill_verdicts(self) -> None:
        """Compute the verdicts of jobs from release 0.1.0, which stored none, from their events."""
        for job_id in self._jobs.without_verdict():
            run = JobFolder(self._home, job_id).run
            with suppress(TunewrightError):  # a damaged run is left as it is
                reader = ProgressReader(run, self._jobs.get(job_id).accepted.hyperparameters)
                if run.exists() and (progress := reader.read()):
                    with self._jobs.editing(job_id) as (job, _):
                        job.progress.verdict = progress.verdict
                        job.progress.last_train_loss = progress.last_train_loss
                        if job.status == "completed":
                            job.warn_unless_it_helped()

    def _poll(self, stages: Collection[Stage]) -> None:
        """Work on the jobs at these stages, oldest first, so that none takes what an older one is waiting for."""
        rows = self._jobs.at_stages(stages)
        taken = set[str]()
        for row in rows:
            if row.waits_for in taken:
                continue
            folder = JobFolder(self._home, row.id)
            with folder.try_lock() as locked:
                waits_for = self._drive(row.id, stages, folder, taken) if locked else row.waits_for
            if waits_for:
                taken.add(waits_for)
        if "train" in stages:
            self._runner.keep_only({row.id for row in rows})

    def _drive(self, job_id: str, stages: Collection[Stage], folder: JobFolder, taken: set[str]) -> str | None:
        """Take the job as far as it can go now, and return what it then waits for."""
        job, stage = self._jobs.get(job_id), None
        while job.stage != stage and job.stage in stages:
            stage = job.stage
            try:
                self._work_on(job, folder, taken)
            except Exception as error:
                self._handle_error(job, folder, error)
            job = self._jobs.get(job_id)
        if job.stage not in stages:
            self.wake()
        return job.waits_for

    def _work_on(self, job: JobRecord, folder: JobFolder, taken: set[str]) -> None:
        match job.stage:
            case "check" | "train" | "export":
                self._runner.poll(job, job.stage, folder, taken)
            case "publish" if job.ended:
                self._record_failure(job)
            case "publish":
                self._publish(job, folder)
            case _ if job.ended:
                with self._jobs.editing(job.id) as (job, _):
                    job.skip_to_publish()
            case "fetch":
                self._fetch(job, folder)
            case "download":
                self._await_models(job)

    def _fetch(self, job: JobRecord, folder: JobFolder) -> None:
        with self._jobs.editing(job.id) as (job, _):
            job.mark_pending()
        if not folder.data.exists():
            self._files.fetch(job.inputs.files_url, folder.data)
        register_output(job, self._entities, "created")
        with self._jobs.editing(job.id) as (job, _):
            job.log("DatasetFetched", job.inputs.files_url)
            job.advance()

    def _await_models(self, job: JobRecord) -> None:
        folders, names = self._commands.models(job), [*filter(None, [job.inputs.target, job.inputs.teacher])]
        base = folders["model.path"]
        digests = storage.digest_model_parts(base) if base and all(folders.values()) else None
        with self._jobs.editing(job.id) as (job, _):
            if digests:
                job.base_digests = digests
                job.model_folders = dict(zip(map(str, folders.values()), names, strict=True))
                job.advance()
            elif not job.ended:
                job.waits_for = " and ".join(names)
                job.log("ModelDownloading", f"Waiting for {job.waits_for}.")

    def _publish(self, job: JobRecord, folder: JobFolder) -> None:
        """Put the model in the stores. A job that is cancelled meanwhile stays at this stage, to record that."""
        fields, notes = publish(job, folder, self._files)
        register_output(job, self._entities, "upload_completed", **fields)
        with self._jobs.editing(job.id) as (job, _):
            if job.ended:
                return
            job.progress.percentage_done = 100.0
            job.progress.vllm_files_url = fields.get("vllm_files_url")
            job.published_weights = fields.get("published_weights")
            for note in notes:
                job.warn(note)
            job.warn_unless_it_helped()
            if verdict := job.progress.verdict:
                job.log("TuningHelped" if verdict.helped else "TuningDidNotHelp", verdict.text)
            job.end("completed", "ModelPublished", output_url(job))
            job.advance()

    def _record_failure(self, job: JobRecord) -> None:
        try:
            register_output(job, self._entities, "upload_failed")
        except HTTPException as error:
            if is_transient(error):
                raise
        with self._jobs.editing(job.id) as (job, _):
            job.advance()

    def _handle_error(self, job: JobRecord, folder: JobFolder, error: Exception) -> None:
        """Leave the job to try again after a transient error, and fail it after any other."""
        cause = folder.for_users(describe_error(error), job)
        if not (job.ended or is_expected(error)):
            _log.error(f"The job {job.id} failed.", exc_info=error)
        with self._jobs.editing(job.id) as (job, _):
            if is_transient(error):
                job.log("Waiting", cause)
            else:
                job.end("failed", "Failed", cause)


class CommandRunner:
    """Starts, watches and retries the command of a job's stage.

    Each method is called with the job's folder locked, and is safe to repeat after a crash at any point in it.
    """

    def __init__(self, jobs: JobStore, commands: Commands, settings: Settings) -> None:
        self._jobs, self._commands, self._hours = jobs, commands, settings.timeout_hours
        self._readers: dict[str, ProgressReader] = {}

    def poll(self, job: JobRecord, stage: CommandStage, folder: JobFolder, taken: set[str]) -> None:
        """Act on the state of the stage's command. `taken` holds the resources that older jobs are waiting for."""
        if job.ended:
            return self._abandon(job, stage, folder)
        launcher = self._commands.launcher(job)
        state = launcher.state(folder.path / stage)
        if state.phase == "unstarted":
            return self._start(job, stage, folder, taken)
        if stage == "train":
            self._read_progress(job, folder)
        if state.alive:
            self._watch(job, stage, state)
        elif state.phase == "succeeded":
            self._finish(job, stage, folder)
        else:
            self._retry_or_fail(job, stage, folder, state)
            launcher.forget(folder.path / stage)

    def keep_only(self, job_ids: set[str]) -> None:
        """Forget the progress readers of all other jobs."""
        self._readers = {job_id: reader for job_id, reader in self._readers.items() if job_id in job_ids}

    def _start(self, job: JobRecord, stage: CommandStage, folder: JobFolder, taken: set[str]) -> None:
        attempt, free = job.attempt, shutil.disk_usage(folder.path).free
        if attempt.not_before and now() < attempt.not_before and free < (attempt.enough_room or math.inf):
            return
        resource, log = self._commands.resource(job), folder.log_file(stage)
        with self._jobs.editing(job.id) as (job, connection):
            self._commands.release(job, connection)
            if job.ended:
                return
            if free < _MIN_FREE_BYTES:
                return job.log_waiting(FULL_DISK)
            if resource in taken or not self._commands.claim(job, folder, connection):
                job.waits_for = resource
                return job.log_waiting(f"Waiting for {resource}.")
            job.waits_for = None
            job.attempt.log_start = log.stat().st_size if log.exists() else 0
            job.log(f"{_LOG_NAMES[stage]}Created")
        self._commands.start(job, stage, folder)

    def _read_progress(self, job: JobRecord, folder: JobFolder) -> None:
        reader = self._readers.pop(job.id, None) or ProgressReader(folder.run, job.accepted.hyperparameters)
        if progress := reader.read():
            with self._jobs.editing(job.id, reader.metrics()) as (job, _):
                job.progress = progress
                _warn(job, folder, reader.notes)
        self._readers[job.id] = reader  # only now, since what could not be stored must be read again

    def _watch(self, job: JobRecord, stage: CommandStage, state: State) -> None:
        """Record that the command is queued or running, and enforce its time limit."""
        hours = self._hours or (_CHECK_HOURS if stage == "check" else None)
        with self._jobs.editing(job.id) as (job, _):
            if state.phase == "queued":
                return job.log_waiting(f"{state.reason}.")
            job.note_activity(f"{_LOG_NAMES[stage]}Running")
            if hours and _count_hours(job.attempt) > hours:
                job.end("failed", "DeadlineExceeded", f"The {stage} stage passed its limit of {hours:g} hours.")

    def _finish(self, job: JobRecord, stage: CommandStage, folder: JobFolder) -> None:
        with self._jobs.editing(job.id) as (job, connection):
            if stage == "check":
                _warn(job, folder, json.loads(folder.notes.read_bytes()))
            self._commands.release(job, connection)
            job.note_activity(f"{_LOG_NAMES[stage]}Completed")
            job.advance()

    def _retry_or_fail(self, job: JobRecord, stage: CommandStage, folder: JobFolder, state: State) -> None:
        """Schedule a retry if the command was killed or the disk was full. Fail the job if the error is its own.

        The launcher's failure code decides. The command's message is only shown to the user.
        """
        cause = error_in(folder.log(stage, job, job.attempt.log_start)) or f"The {stage} stage ended: {state.reason}."
        saved, free = folder.run.last_step, shutil.disk_usage(folder.path).free
        disk_full = free < _MIN_FREE_BYTES or state.failure == "disk_full"
        retryable = disk_full or state.phase == "interrupted" or state.failure == "killed"
        backoff: tuple[int, ...] = _DISK_FULL_BACKOFF if disk_full else _BACKOFF
        hint = _HOST_HINT
        if disk_full and job.attempt.launcher == "kubernetes" and free >= _MIN_FREE_BYTES:
            backoff, hint = _PVC_FULL_BACKOFF, _PVC_HINT

        with self._jobs.editing(job.id) as (job, connection):
            self._commands.release(job, connection)
            attempt = job.attempt
            attempt.retries = attempt.retries + 1 if saved == attempt.saved_step else 1
            attempt.saved_step = saved
            attempt.hours_used, attempt.counted_to = _count_hours(attempt), None
            if not retryable:
                job.end("failed", "DatasetCheckFailed" if stage == "check" else "TrainingJobFailed", cause)
            elif attempt.retries > len(backoff):
                job.end("failed", "BackoffLimitExceeded", f"{cause} {hint}")
            else:
                pause = backoff[attempt.retries - 1]
                attempt.not_before = now() + timedelta(seconds=pause)
                attempt.enough_room = free + _MIN_FREE_BYTES if disk_full else None
                job.waits_for = self._commands.resource(job) if pause <= _MAX_HOLD_SECONDS and not job.ended else None
                job.log("Restarting", f"{cause} It will go on from step {saved}." if stage == "train" else cause)

    def _abandon(self, job: JobRecord, stage: CommandStage, folder: JobFolder) -> None:
        """Stop an ended job's command. Move on once its processes have gone, or their state can never be known."""
        launcher = self._commands.launcher(job)
        try:
            if launcher.state(folder.path / stage).alive:
                return launcher.stop(folder.path / stage)
        except RunError as error:
            if is_transient(error):
                raise
            _log.warning(f"The {stage} stage of {job.id} may still be running: {error}")
        if stage == "train":
            with suppress(TunewrightError):  # damaged events must not keep it from ending
                self._read_progress(job, folder)  # of the steps that it took while it stopped
        with self._jobs.editing(job.id) as (job, connection):
            self._commands.release(job, connection)
            job.skip_to_publish()


def _count_hours(attempt: AttemptState) -> float:
    """Return the hours that the stage has used.

    Time during which no server watched is left out, since a pod may have spent it waiting to report.
    """
    attempt.counted_to = attempt.counted_to or now()
    passed = min(now() - attempt.counted_to, _LONGEST_UNWATCHED)
    hours = attempt.hours_used + passed / timedelta(hours=1)
    if passed > _STORED_EVERY:
        attempt.hours_used, attempt.counted_to = hours, now()
    return hours


def _warn(job: JobRecord, folder: JobFolder, notes: list[str]) -> None:
    for note in notes:
        job.warn(folder.for_users(note, job))


def error_in(log: str) -> str | None:
    """Return the command's own error message, or else the last line of a traceback."""
    found = re.findall(r"(?ms)^Error: (.*?)(?=^srun: |\Z)", log) or re.findall(r"(?m)^[\w.]+Error: .*", log)
    return found[-1].strip()[:4000] if found else None


class ProgressReader:
    """Follows a run's events, and turns them into the progress and metrics of Customizer's status."""

    def __init__(self, run: Run, hyperparameters: Hyperparameters) -> None:
        self._run, self._given = run, hyperparameters
        self._tail = EventTail(run)
        self._measure: Measure = "reward" if hyperparameters.training_type == "grpo" else "loss"
        self._reset()

    def _reset(self) -> None:
        self._start: Event = {}
        self._validated: dict[int, tuple[float, float]] = {}  # the validation and the training loss, by step
        self._before: float | None = None  # the validation loss before training
        self.notes: list[str] = []
        self._recent, self._began = deque[Event](maxlen=20), 0.0
        self._curves: dict[str, list[Event]] = {kind: [] for kind in _CURVE_PREFIXES}

    def read(self) -> Progress | None:
        """Read the new events, and return the progress. Return None if there are none."""
        events, rewound = self._tail.read()
        if rewound:
            self._reset()
        for event in events:
            self._take(event)
        return self._progress(events[-1]["time"]) if events and self._start else None

    def _take(self, event: Event) -> None:
        if event["event"] in ("start", "resume"):
            self._start, self._began = event, self._began or event["time"]
            self.notes = list(event["notes"])
        elif event["event"] == "step":
            self._recent.append(event)
            if event["step"] % (self._given.log_every_n_steps or 1) == 0:
                self._curves["step"].append(event)
        elif event["event"] == "validation" and not self._recent:  # the one before training has no checkpoint
            self._before = event["loss"]
        elif event["event"] == "validation":
            self._curves["validation"].append(event)
            self._validated[event["step"]] = event["loss"], self._recent[-1]["loss"]
        elif event["event"] == "end" and self._recent:
            if self._curves["step"][-1:] != [self._recent[-1]]:
                self._curves["step"].append(self._recent[-1])
            self.notes += event.get("notes", ())
            if event["early"]:
                self.notes += [f"Training stopped at step {event['step']}, since {NO_GAIN[self._measure]}."]

    def _progress(self, time: float) -> Progress:
        """Summarize the run so far. The percentage stays under 100 until the result is published."""
        per_epoch = math.ceil(self._start["rows"] / (self._given.batch_size or 1))
        progress = Progress(steps_per_epoch=per_epoch, elapsed_time=round(time - self._began, 3))
        if self._recent:
            step, seconds = self._recent[-1]["step"], sum(event["seconds"] for event in self._recent)
            progress.steps_completed, progress.epochs_completed = step, step // per_epoch
            progress.percentage_done = round(99.9 * step / self._start["steps"], 4)
            progress.tokens_per_second = round(sum(map(timed_tokens, self._recent)) / (seconds or 1), 1)
            progress.train_loss = progress.last_train_loss = self._recent[-1]["loss"]
            progress.last_train_reward = self._recent[-1].get("reward")
        if best := best_of({step: loss for step, (loss, _) in self._validated.items()}):
            loss, progress.train_loss = self._validated[best]
            setattr(progress, f"val_{self._measure}", measured(loss, self._measure))
            progress.best_step, progress.best_epoch = best, math.ceil(best / per_epoch)
            if self._before is not None:
                progress.verdict = Verdict.between(self._run, self._before, loss, best, self._measure)
        return progress

    def metrics(self) -> Metrics:
        """NVIDIA's SDK refuses any `keys` but its own, so the curves of sampled answers are not named there."""
        fields = {"loss": "loss"} | ({"accuracy": "reward_accuracy"} if self._given.training_type == "dpo" else {})
        sampled = {name: name for name in SAMPLING_FIGURES if self._measure == "reward"}
        kept = {prefix: _downsample(self._curves[kind]) for kind, prefix in _CURVE_PREFIXES.items()}
        curves = {
            f"{prefix}_{name}": [_point(event, field) for event in events if field in numbers_of(event)]
            for name, field in (sampled | fields).items()
            for prefix, events in kept.items()
        }
        return Metrics(keys=[f"{prefix}_{name}" for name in fields for prefix in kept], metrics=curves)


def _downsample(events: list[Event]) -> list[Event]:
    """Keep at most `_MAX_POINTS` evenly spaced events, always including the last."""
    return events[:: -math.ceil(len(events) / _MAX_POINTS) or 1][::-1]


def _point(event: Event, name: str) -> MetricPoint:
    """Convert an event to a point on a curve. NVIDIA's steps count from 0."""
    time = datetime.fromtimestamp(event["time"], UTC).replace(tzinfo=None)
    return MetricPoint(step=event["step"] - 1, value=event[name], timestamp=time.isoformat(timespec="microseconds"))


class Uploader:
    """Runs the `track` stage, which sends an ended job's trace and remaining metrics to its trackers."""

    def __init__(self, jobs: JobStore, home: Path, trace: Callable[[JobRecord], None] | None) -> None:
        self._jobs, self._home, self._trace = jobs, home, trace
        self._schedule: dict[str, tuple[int, float]] = {}  # each job's failed attempts, and the time of its next

    def upload_due(self) -> None:
        """Try each job that is due, new ones first. A failed retry ends the round, since the rest may hang as long."""
        waiting = [row.id for row in self._jobs.at_stages(["track"])]
        self._schedule = {job_id: self._schedule.get(job_id, (0, 0.0)) for job_id in waiting}
        for job_id, (failures, due) in sorted(self._schedule.items(), key=lambda entry: entry[1][1]):
            if due > time.monotonic():
                continue
            folder = JobFolder(self._home, job_id)
            with folder.try_lock() as locked:
                if not locked or self._upload(self._jobs.get(job_id), folder, is_first=not failures):
                    continue
            pause = _UPLOAD_BACKOFF[min(failures, len(_UPLOAD_BACKOFF) - 1)]
            self._schedule[job_id] = failures + 1, time.monotonic() + pause
            if failures:
                return

    def _upload(self, job: JobRecord, folder: JobFolder, is_first: bool) -> bool:
        """Make one attempt, and return whether the job needs no more."""
        if job.stage != "track":
            return True
        causes = []
        for work in (self._send_trace, self._send_run):
            try:
                work(job, folder)
            except (TunewrightError, OSError) as error:
                causes.append(str(error))
        late = now() - job.updated_at > _UPLOAD_DEADLINE
        if causes and (is_first or late):
            then = f"Giving up; `tunewright track {folder.run.path}` tries again." if late else "Trying again later."
            _log.warning(f"The job {job.id}: {' '.join(causes)} {then}")
        if causes and not late:
            return False
        atomic.remove(folder.key_file)
        with self._jobs.editing(job.id) as (job, _):
            job.advance()
        return True

    def _send_trace(self, job: JobRecord, _: JobFolder) -> None:
        if self._trace and job.inputs.trace and not job.traced:
            self._trace(job)
            with self._jobs.editing(job.id) as (stored, _connection):
                stored.traced = True

    def _send_run(self, job: JobRecord, folder: JobFolder) -> None:
        variables = job_variables(job, folder)
        if folder.run.exists() and not is_uploaded(folder.run, enabled_trackers(variables)):
            catch_up(folder.run, variables, _UPLOAD_ATTEMPT_SECONDS)
