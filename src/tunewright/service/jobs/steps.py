"""Seeing one of a job's commands through: its turn, its progress, its end, and starting it again."""

import json
import logging
import math
import re
import shutil
from datetime import timedelta

from tunewright.errors import RunError
from tunewright.launch.launcher import State
from tunewright.service import problems
from tunewright.service.jobs.commands import Commands
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import Effort, Job, Step
from tunewright.service.jobs.ledger import Ledger
from tunewright.service.jobs.progress import Follower
from tunewright.service.settings import Settings
from tunewright.service.wire import now

_PAUSES = (0, 1, 10, 60, 300)  # seconds, after each setback that follows the last with no checkpoint between
_LONGEST_HOLD = 10  # a pause of no more seconds keeps the job's place in the queue
_PAUSES_FOR_ROOM = (0, *[3600] * 72)
_PAUSES_FOR_A_CLAIM = (0,)  # nobody makes room on a job's own volume
_LARGER_CLAIM = (
    "A volume of the job's pods is too small. Raise trainingConfig.workspacePVC.size (workspace.size in the file for "
    "--kubernetes), or the model volume's size if the model could not be fetched."
)
_LARGER_HOST = "That is the last of several tries that saved nothing. Is there enough host memory and disk?"
_LEAST_ROOM = 16 * 2**20
_CHECK_HOURS = 4
_STORED_EVERY, _LONGEST_UNWATCHED = timedelta(seconds=30), timedelta(minutes=2)
NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|disk is full|needs [\d.]+ GB, but .* GB free")
_KILLED = re.compile(r"Rank \d+ .* SIG(KILL|TERM)")
_MESSAGES = {  # when it has started, is running and has ended
    "check": ("DatasetCheckCreated", "DatasetCheckRunning", "DatasetCheckCompleted"),
    "train": ("TrainingJobCreated", "TrainingJobRunning", "TrainingJobCompleted"),
    "export": ("ExportCreated", "ExportRunning", "ExportCompleted"),
}
_log = logging.getLogger("tunewright")


class Steps:
    """Each method is called with the job's turn held, and is safe to repeat after a crash at any point in it."""

    def __init__(self, jobs: Ledger, commands: Commands, settings: Settings) -> None:
        self._jobs, self._commands, self._hours = jobs, commands, settings.timeout_hours
        self._followers: dict[str, Follower] = {}

    def attend(self, job: Job, step: Step, folder: JobFolder, taken: set[str]) -> None:
        """`taken` is what older jobs are waiting for."""
        if job.ended:
            return self._abandon(job, step, folder)
        launcher = self._commands.launcher(job)
        if (state := launcher.state(folder.path / step)).phase == "unstarted":
            self._start(job, step, folder, taken)
        else:
            if step == "train":
                self._follow(job, folder)
            if state.alive:
                self._watch(job, step, state)
            elif state.phase == "succeeded":
                self._finish(job, step, folder)
            else:
                self._recover(job, step, folder, state)
                launcher.forget(folder.path / step)

    def keep_only(self, job_ids: set[str]) -> None:
        self._followers = {job_id: follower for job_id, follower in self._followers.items() if job_id in job_ids}

    def _start(self, job: Job, step: Step, folder: JobFolder, taken: set[str]) -> None:
        effort, room = job.effort, shutil.disk_usage(folder.path).free
        if effort.not_before and now() < effort.not_before and room < (effort.enough_room or math.inf):
            return
        need, log = self._commands.need(job), folder.log_file(step)
        with self._jobs.editing(job.id) as (job, connection):
            self._commands.release(job, connection)
            if job.ended:
                return
            if room < _LEAST_ROOM:
                return job.wait(problems.FULL_DISK)
            if need in taken or not self._commands.claim(job, connection):
                job.waits_for = need
                return job.wait(f"Waiting for {need}.")
            job.waits_for, job.effort.log_start = None, log.stat().st_size if log.exists() else 0
            job.say(_MESSAGES[step][0])
        self._commands.start(job, step, folder)

    def _follow(self, job: Job, folder: JobFolder) -> None:
        follower = self._followers.pop(job.id, None) or Follower(folder.run, job.accepted.hyperparameters)
        if news := follower.update():
            with self._jobs.editing(job.id, news.metrics) as (job, _):
                job.progress = news.progress
                _warn(job, folder, news.notes)
        self._followers[job.id] = follower  # only now, since what could not be stored must be read again

    def _watch(self, job: Job, step: Step, state: State) -> None:
        hours = self._hours or (_CHECK_HOURS if step == "check" else None)
        with self._jobs.editing(job.id) as (job, _):
            if state.phase == "queued":
                return job.wait(f"{state.reason}.")
            job.become("running" if step == "train" else job.status, _MESSAGES[step][1])
            if hours and _count_hours(job.effort) > hours:
                job.become("failed", "DeadlineExceeded", f"The {step} step passed its limit of {hours:g} hours.")

    def _finish(self, job: Job, step: Step, folder: JobFolder) -> None:
        with self._jobs.editing(job.id) as (job, connection):
            if step == "check":
                _warn(job, folder, json.loads(folder.notes.read_bytes()))
            self._commands.release(job, connection)
            job.become("running" if step == "train" else job.status, _MESSAGES[step][2])
            job.advance()

    def _recover(self, job: Job, step: Step, folder: JobFolder, state: State) -> None:
        """Start it again, unless the error is its own or it keeps being cut short."""
        log, saved = folder.log(step, job, job.effort.log_start), folder.run.last_step
        cause = _error_in(log) or f"The {step} step ended: {state.reason}."
        room = shutil.disk_usage(folder.path).free
        full = room < _LEAST_ROOM or bool(NO_ROOM.search(cause))
        pauses: tuple[int, ...]
        pauses, hint = _PAUSES_FOR_ROOM if full else _PAUSES, _LARGER_HOST
        if full and job.effort.launcher == "kubernetes" and room >= _LEAST_ROOM:
            pauses, hint = _PAUSES_FOR_A_CLAIM, _LARGER_CLAIM
        with self._jobs.editing(job.id) as (job, connection):
            self._commands.release(job, connection)
            effort = job.effort
            effort.setbacks, effort.saved_step = 1 + (effort.setbacks if saved == effort.saved_step else 0), saved
            effort.hours_used, effort.counted_to = _count_hours(effort), None
            if state.phase == "failed" and not (full or _KILLED.search(cause)):
                job.become("failed", "DatasetCheckFailed" if step == "check" else "TrainingJobFailed", cause)
            elif effort.setbacks > len(pauses):
                job.become("failed", "BackoffLimitExceeded", f"{cause} {hint}")
            else:
                pause = pauses[effort.setbacks - 1]
                effort.not_before = now() + timedelta(seconds=pause)
                effort.enough_room = room + _LEAST_ROOM if full else None
                job.waits_for = self._commands.need(job) if pause <= _LONGEST_HOLD and not job.ended else None
                job.say("Restarting", f"{cause} It will go on from step {saved}." if step == "train" else cause)

    def _abandon(self, job: Job, step: Step, folder: JobFolder) -> None:
        """Once its processes have gone, or can never be asked after."""
        launcher = self._commands.launcher(job)
        try:
            if launcher.state(folder.path / step).alive:
                return launcher.stop(folder.path / step)
        except RunError as error:
            if problems.is_passing(error):
                raise
            _log.warning(f"The {step} step of {job.id} may still be running: {error}")
        with self._jobs.editing(job.id) as (job, connection):
            self._commands.release(job, connection)
            job.stage = "publish"


def _count_hours(effort: Effort) -> float:
    """Those in which no server watched are left out, since a pod may have spent them waiting to report."""
    effort.counted_to = effort.counted_to or now()
    passed = min(now() - effort.counted_to, _LONGEST_UNWATCHED)
    hours = effort.hours_used + passed / timedelta(hours=1)
    if passed > _STORED_EVERY:
        effort.hours_used, effort.counted_to = hours, now()
    return hours


def _warn(job: Job, folder: JobFolder, notes: list[str]) -> None:
    for note in notes:
        job.warn(folder.for_users(note, job))


def _error_in(log: str) -> str | None:
    """The command's own message, or else the last line of a traceback."""
    found = re.findall(r"(?ms)^Error: (.*?)(?=^srun: |\Z)", log) or re.findall(r"(?m)^[\w.]+Error: .*", log)
    return found[-1].strip()[:4000] if found else None
