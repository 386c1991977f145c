"""Removing ended jobs' folders. Trained work that is nowhere else stays until a user deletes it."""

import logging
from contextlib import suppress
from datetime import timedelta

from tunewright.launch.kubernetes.attempt import ATTEMPT_FILE
from tunewright.runs import atomic
from tunewright.runs.folder import MARKER
from tunewright.service.jobs import outputs
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import UNFINISHED, Job
from tunewright.service.jobs.ledger import Ledger
from tunewright.service.problems import Conflict, Invalid, NotFound, Unavailable
from tunewright.service.settings import Settings
from tunewright.service.stores.files.digests import Damaged, weights_digest
from tunewright.service.stores.protocols import DataStore
from tunewright.service.wire import now

_log = logging.getLogger("tunewright")


class Retention:
    def __init__(self, jobs: Ledger, files: DataStore, settings: Settings) -> None:
        self._jobs, self._files, self._settings = jobs, files, settings
        self._spared = set[str]()  # each is judged once by a server, since that may read a whole model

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
        """At a user's word, whatever the folder holds."""
        if (job := self._jobs.get(job_id)).stage in UNFINISHED:
            raise Conflict(
                "The job is still stopping. Ask again." if job.ended else "The job has not ended. Cancel it."
            )
        with (folder := JobFolder(self._settings.home, job_id)).turn() as mine:
            if not mine:
                raise Unavailable("The job's trackers are being brought up to date. Ask again.")
            self._remove(job_id, folder)

    def _remove(self, job_id: str, folder: JobFolder) -> None:
        for entry in folder.path.glob("[!.]*"):  # NFS cannot remove a folder whose lock file is open
            atomic.remove(entry)
        with self._jobs.editing(job_id) as (job, _):
            job.stage = "removed"
        folder.vanish()

    def _is_published(self, job: Job) -> bool:
        """Its users may have deleted or replaced the files since, and a disk may have damaged them."""
        if job.status != "completed":
            return False
        try:
            digests = self._files.digests(pinned := self._files.pin(outputs.files_url(job)))
            self._files.check(pinned)
        except (NotFound, Invalid, Damaged):
            return False
        unchanged = job.published_weights in (None, weights_digest(digests))
        return unchanged and any(name.endswith(".safetensors") for name in digests)


def has_checkpoint(job: Job, folder: JobFolder) -> bool:
    """A pod's checkpoints are on its workspace, and one that is stopped saves another without telling the server."""
    run = folder.run.path
    stopped_in_a_pod = job.progress.steps_completed > 0 and (folder.path / "train" / ATTEMPT_FILE).exists()
    return stopped_in_a_pod or (run / MARKER).exists() or any(run.glob("iter_*"))
