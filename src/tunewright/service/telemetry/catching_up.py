"""A job's `track` stage: after its end, seeing that the collector and its trackers have all of it."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from tunewright.errors import TunewrightError
from tunewright.service.jobs import environment
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import Job
from tunewright.service.jobs.ledger import Ledger
from tunewright.service.wire import now
from tunewright.tracking.tracker import enabled_trackers, is_uploaded
from tunewright.tracking.uploader import catch_up

_PAUSES = (2, 5, 15, 60, 300, 900)  # seconds, after each failed try
_PATIENCE = timedelta(days=3)  # the job's W&B key is kept that long
_TRY_SECONDS = 600
_log = logging.getLogger("tunewright")


class CatchingUp:
    def __init__(self, jobs: Ledger, home: Path, trace: Callable[[Job], None] | None) -> None:
        self._jobs, self._home, self._trace = jobs, home, trace
        self._later: dict[str, tuple[int, float]] = {}  # failed tries, and the time of the next

    def go_round(self) -> None:
        """New jobs come first, and a second failure ends the round, since each of the rest may hang as long."""
        waiting = [row.id for row in self._jobs.at(["track"])]
        self._later = {job_id: self._later.get(job_id, (0, 0.0)) for job_id in waiting}
        for job_id, (tries, due) in sorted(self._later.items(), key=lambda entry: entry[1][1]):
            if due <= time.monotonic():
                with (folder := JobFolder(self._home, job_id)).turn() as mine:
                    if mine and not self._attend(self._jobs.get(job_id), folder, is_first=not tries):
                        self._later[job_id] = tries + 1, time.monotonic() + _PAUSES[min(tries, len(_PAUSES) - 1)]
                        if tries:
                            return

    def _attend(self, job: Job, folder: JobFolder, is_first: bool) -> bool:
        """Whether the job is done with."""
        if job.stage != "track":
            return True
        causes = []
        for work in (self._send_trace, self._send_run):
            try:
                work(job, folder)
            except (TunewrightError, OSError) as error:
                causes.append(str(error))
        late = now() - job.updated_at > _PATIENCE
        if causes and (is_first or late):
            then = f"Giving up; `tunewright track {folder.run.path}` tries again." if late else "Trying again later."
            _log.warning(f"The job {job.id}: {' '.join(causes)} {then}")
        if causes and not late:
            return False
        folder.forget_key()
        with self._jobs.editing(job.id) as (job, _):
            job.advance()
        return True

    def _send_trace(self, job: Job, _: JobFolder) -> None:
        if self._trace and job.order.trace and not job.traced:
            self._trace(job)
            with self._jobs.editing(job.id) as (stored, _connection):
                stored.traced = True

    def _send_run(self, job: Job, folder: JobFolder) -> None:
        variables = environment.variables(job, folder)
        if folder.run.exists() and not is_uploaded(folder.run, enabled_trackers(variables)):
            catch_up(folder.run, variables, _TRY_SECONDS)
