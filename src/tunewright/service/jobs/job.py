"""A job's state machine. Only the methods of `JobRecord` change a job's stage or status.

The *stage* is what the queue is doing with the job. It only moves forward, and each stage is safe to repeat:

    fetch -> download -> check -> train -> export -> publish -> track -> kept -> removed
      |         |          |        |        |          ^
      +---------+----------+--------+--------+----------+   once the job has failed or been cancelled

    fetch      copy the dataset from the Data Store
    download   wait for the files of the base model and any teacher
    check      run the command that validates the settings and the rows
    train      run the command that trains
    export     run the command that writes the adapter or the merged model
    publish    put the export in the stores, or record there that there is none
    track      finish uploading the run to its trackers
    kept       keep the job's folder, until it expires or a user deletes it
    removed    keep only the job's record

The *status* is what Customizer's clients see. The three on the right are final, and mean that the job has *ended*:

    created --(fetch begins)--> pending --(train begins)--> running --(publish succeeds)--> completed
       |                           |                           |
       +---------------------------+---------------------------+--> failed or cancelled

An *attempt* is one run of a stage's command, and is retried if it is killed or the disk is full. A *step* is always
an optimizer step.
"""

import hashlib
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tunewright.service.api import now
from tunewright.service.jobs.schemas import AcceptedJob, JobWarning, Progress, Status, StatusLog

CommandStage = Literal["check", "train", "export"]
Stage = Literal["fetch", "download", "publish", "track", "kept", "removed"] | CommandStage
STAGES: tuple[Stage, ...] = ("fetch", "download", "check", "train", "export", "publish", "track", "kept", "removed")
COMMAND_STAGES: tuple[CommandStage, ...] = ("check", "train", "export")
UNFINISHED = STAGES[: STAGES.index("track")]
ENDED: tuple[Status, ...] = ("completed", "failed", "cancelled")
LauncherName = Literal["local", "slurm", "kubernetes"]

_MAX_STATUS_LOGS, _MAX_TIMELINE = 100, 200
_IF_IT_DID_NOT_HELP = {
    "loss": "Try a lower learning_rate or more rows, and check that the validation rows are of the same kind.",
    "reward": "GRPO learns only where the answers to a prompt differ in reward. If they do, try more steps.",
}
_STORED_BY_ALIAS = ConfigDict(validate_by_name=True, serialize_by_alias=True)  # an alias is the key in the database


class JobInputs(BaseModel):
    """What the job is to do, fixed when it was accepted."""

    settings: dict[str, Any]  # the spec's keys, without its paths
    export: Literal["peft", "merged"]
    files_url: str  # the dataset, pinned to a commit
    target: str
    teacher: str | None
    parameters: int  # the size of the target
    origin: tuple[str, str | None]  # the target's name and revision on a hub
    pod_spec: dict[str, Any] = {}
    trace: dict[str, str] = {}  # the W3C headers of the request's span, if it was traced


class AttemptState(BaseModel):
    """The current attempt at the current stage, and what the earlier attempts have used up."""

    model_config = _STORED_BY_ALIAS

    hours_used: float = 0.0  # by all the attempts
    counted_to: datetime | None = None  # the time up to which `hours_used` is counted, while an attempt runs
    retries: int = Field(default=0, alias="setbacks")  # since `saved_step` last rose
    saved_step: int = 0
    not_before: datetime | None = None  # the end of the backoff
    enough_room: int | None = None  # the free bytes that end the backoff early
    log_start: int = 0  # where this attempt's output begins in the log
    devices: list[str] = []
    launcher: LauncherName = "local"

    @property
    def on_cluster(self) -> bool:
        return self.launcher != "local"


class TimelineEntry(BaseModel):
    """A span of the job's trace. It lasts until the next entry, and `track` marks the end."""

    name: Stage | Literal["queue"]
    began_at: datetime


class JobRecord(BaseModel):
    """Everything that is stored about a job. Change it inside `JobStore.editing`."""

    model_config = _STORED_BY_ALIAS

    accepted: AcceptedJob
    inputs: JobInputs
    status: Status = "created"
    stage: Stage = "fetch"
    waits_for: str | None = None  # jobs that wait for the same thing get it in order of age
    attempt: AttemptState = Field(default_factory=AttemptState, alias="effort")
    model_folders: dict[str, str] = {}  # target names by folder
    base_weights: str | None = None  # the target's fingerprint, in a job that release 0.1.0 began
    base_digests: dict[str, str] = {}  # the digests of the target's parts
    published_weights: str | None = None  # the digest of the published weights
    progress: Progress = Progress()
    warnings: list[JobWarning] = []
    status_logs: list[StatusLog] = Field(default_factory=lambda: [StatusLog(message="created")])
    timeline: list[TimelineEntry] = []  # empty unless the job is traced
    traced: bool = False  # whether a collector has received the timeline
    updated_at: datetime = Field(default_factory=now)

    @property
    def id(self) -> str:
        return self.accepted.id

    @property
    def ended(self) -> bool:
        """Whether the status is final. The job's processes may still be stopping."""
        return self.status in ENDED

    def advance(self) -> None:
        """Move to the next stage."""
        self.stage = STAGES[STAGES.index(self.stage) + 1]
        self.attempt, self.waits_for = AttemptState(), None

    def skip_to_publish(self) -> None:
        self.stage = "publish"

    def mark_removed(self) -> None:
        self.stage = "removed"

    def mark_pending(self) -> None:
        if self.status == "created":
            self.status = "pending"

    def note_activity(self, message: str) -> None:
        """Record that the stage's command is running or has run. From training on, the job counts as running."""
        self.log(message)
        if self.stage == "train" and not self.ended:
            self.status = "running"

    def end(self, status: Literal["completed", "failed", "cancelled"], message: str, detail: str | None = None) -> None:
        """Give the job its final status, unless it already has one."""
        if not self.ended:
            self.log(message, detail)
            self.status, self.waits_for = status, None

    def log(self, message: str, detail: str | None = None) -> None:
        """Add a status log entry. An ended job gets no more, since clients take its last entry for the cause."""
        last = self.status_logs[-1]
        if not self.ended and (last.message, last.detail) != (message, detail):
            first, *rest = *self.status_logs, StatusLog(message=message, detail=detail)
            self.status_logs = [first, *rest[-_MAX_STATUS_LOGS:]]

    def log_waiting(self, detail: str) -> None:
        # NVIDIA's data flywheel gives up on a running job that says NotEnoughResources.
        self.log("Waiting" if self.status == "running" else "NotEnoughResources", detail)

    def warn(self, message: str, explanation: str | None = None) -> None:
        if (warning := JobWarning(message=message, explanation=explanation)) not in self.warnings:
            self.warnings.append(warning)

    def warn_unless_it_helped(self) -> None:
        """Repeat a bad verdict as the first warning, for clients that know no verdicts and may show only one."""
        if (verdict := self.progress.verdict) and not verdict.helped:
            warning = JobWarning(message=verdict.text, explanation=_IF_IT_DID_NOT_HELP[verdict.measure])
            self.warnings = [warning, *(other for other in self.warnings if other != warning)]

    def update_timeline(self) -> None:
        """Start a new entry if a traced job has changed its stage, or has entered or left the queue."""
        if not self.inputs.trace:
            return
        self.timeline = self.timeline or [TimelineEntry(name="queue", began_at=self.accepted.created_at)]
        queued = self.stage in COMMAND_STAGES and not (self.attempt.devices or self.attempt.on_cluster)
        name: Stage | Literal["queue"] = "queue" if queued else self.stage
        if self.timeline[-1].name not in (name, "track") and (len(self.timeline) < _MAX_TIMELINE or name == "track"):
            self.timeline.append(TimelineEntry(name=name, began_at=now()))

    def span_id(self, index: int | None = None) -> int:
        """Return the span id of the whole job, or of one timeline entry. Every server computes the same id."""
        return int(hashlib.sha256(f"{self.id} {index}".encode()).hexdigest()[:16], 16)
