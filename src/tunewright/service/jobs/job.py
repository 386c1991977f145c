"""A job's state machine, and the table that stores it. Only the methods of `JobRecord` change a stage or a status.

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
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import JSON, Column, Connection, DateTime, Index, Integer, Row, String, Table, func, or_, select

from tunewright.service.api import Conflict, Filter, Listing, ListQuery, NonNegativeInt, NotFound, equal, now, qualified
from tunewright.service.catalogue.schemas import FinetuningType, TrainingType
from tunewright.service.db import PREFIX, Database, metadata
from tunewright.service.jobs.schemas import AcceptedJob, JobWarning, Metrics, Progress, Status, StatusLog

CommandStage = Literal["check", "train", "export"]
Stage = Literal["fetch", "download", "publish", "track", "kept", "removed"] | CommandStage
STAGES: tuple[Stage, ...] = ("fetch", "download", "check", "train", "export", "publish", "track", "kept", "removed")
COMMAND_STAGES: tuple[CommandStage, ...] = ("check", "train", "export")
UNFINISHED = STAGES[: STAGES.index("track")]
_ENDED: tuple[Status, ...] = ("completed", "failed", "cancelled")
LauncherName = Literal["local", "slurm", "kubernetes"]

_MAX_STATUS_LOGS, _MAX_TIMELINE = 100, 200
_IF_IT_DID_NOT_HELP = {
    "loss": "Try a lower learning_rate or more rows, and check that the validation rows are of the same kind.",
    "reward": "GRPO learns only where the answers to a prompt differ in reward. If they do, try more steps.",
}
_STORED_BY_ALIAS = ConfigDict(validate_by_name=True, serialize_by_alias=True)  # an alias is the key in the database

_MAX_UNFINISHED = 10_000
_NAMES = ("namespace", "project", "base_model", "dataset")
_KINDS = ("training_type", "finetuning_type")
_NUMBERS = ("epochs", "batch_size", "log_every_n_steps")
_COVERING = (*_KINDS, *_NUMBERS)  # short columns in each index, so that a second filter seldom has to read the table

jobs = Table(
    f"{PREFIX}jobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("created_at", DateTime, nullable=False),
    Column("updated_at", DateTime, nullable=False),
    *(Column(name, String) for name in ("status", *_NAMES, *_KINDS)),
    *(Column(name, String) for name in ("stage", "waits_for", "output_model", "target", "teacher")),
    *(Column(name, Integer) for name in _NUMBERS),
    Column("accepted", JSON, nullable=False),
    Column("state", JSON, nullable=False),
    Column("order", JSON, nullable=False),  # `JobRecord.inputs`
    Column("metrics", JSON),
    Index(f"{PREFIX}jobs_by_age", "created_at", "id", *_COVERING),
    Index(f"{PREFIX}jobs_by_status", "status", "created_at", "id", *_COVERING),
    *(Index(f"{PREFIX}jobs_by_{name}", name, "created_at", "id", "status", *_COVERING) for name in _NAMES),
    Index(f"{PREFIX}jobs_by_stage", "stage", "updated_at"),
    Index(f"{PREFIX}jobs_by_output", "output_model"),
)

LISTING = Listing(
    {
        "filter[status]": equal(jobs.c.status, Literal[Status, "cancelling", "ready", "unknown"]),
        **{f"filter[{name}]": equal(jobs.c[name]) for name in ("namespace", "project", "base_model")},
        "filter[dataset]": Filter(str, lambda name: jobs.c.dataset == qualified(name)),
        "filter[training_type]": equal(jobs.c.training_type, TrainingType),
        "filter[finetuning_type]": equal(jobs.c.finetuning_type, FinetuningType),
        **{f"filter[{name}]": equal(jobs.c[name], NonNegativeInt) for name in _NUMBERS},
    },
    {"created_at": jobs.c.created_at},
)
_SELECT_REPLY = select(jobs.c.accepted, jobs.c.state)
_UNFINISHED = jobs.c.stage.in_(UNFINISHED)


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
        return self.status in _ENDED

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


class JobStore:
    """The jobs table. Replies are assembled directly from stored JSON, since clients poll statuses and lists often."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def add(self, job: JobRecord) -> None:
        output = job.accepted.output_model
        with self.database.write() as connection:
            rivals = select(jobs.c.id).where(jobs.c.output_model == output, jobs.c.status.not_in(_ENDED))
            if other := connection.scalar(rivals):
                raise Conflict(f"The job {other} is already making {output}.")
            if connection.execute(select(func.count()).where(_UNFINISHED)).scalar_one() >= _MAX_UNFINISHED:
                raise HTTPException(429, f"{_MAX_UNFINISHED:,} jobs are unfinished. Wait, or cancel some.")
            connection.execute(jobs.insert().values(columns_of(job)))

    def reply(self, job_id: str) -> dict[str, Any]:
        """Return the job as the API shows it."""
        with self.database.read() as connection:
            row = _row(connection, job_id, jobs.c.metrics)
        reply = _reply(row)
        reply["status_details"]["metrics"] = row.metrics or Metrics().model_dump()
        return reply

    def page(self, query: ListQuery) -> dict[str, Any]:
        with self.database.read() as connection:
            rows, total = query.rows(connection, _SELECT_REPLY, [jobs.c.id])
        return query.reply(list(map(_reply, rows)), total)

    def get(self, job_id: str) -> JobRecord:
        with self.database.read() as connection:
            return _load(connection, job_id)

    @contextmanager
    def editing(self, job_id: str, metrics: Metrics | None = None) -> Iterator[tuple[JobRecord, Connection]]:
        """Load the job in a writing transaction, and store any changes to it when the block ends."""
        with self.database.write() as connection:
            job = _load(connection, job_id)
            before = job.model_copy(deep=True)
            yield job, connection
            job.update_timeline()
            if job != before or metrics:
                job.updated_at = job.updated_at if before.ended else now()
                curves = {"metrics": metrics.model_dump()} if metrics else {}
                connection.execute(jobs.update().where(jobs.c.id == job_id).values(**_mutable_columns(job), **curves))

    def at_stages(self, stages: Collection[Stage]) -> list[Row[Any]]:
        """Return the `id` and `waits_for` of each job at one of these stages, oldest first."""
        columns = jobs.c.created_at, jobs.c.id, jobs.c.waits_for
        with self.database.read() as connection:
            return sorted(connection.execute(select(*columns).where(jobs.c.stage.in_(stages))))

    def kept_since(self, time: datetime) -> list[str]:
        """Return the ended jobs whose folders have been kept since before this time."""
        with self.database.read() as connection:
            return list(connection.scalars(select(jobs.c.id).where(jobs.c.stage == "kept", jobs.c.updated_at < time)))

    def without_verdict(self) -> list[str]:
        """Return the jobs that release 0.1.0 trained and whose folders are still kept."""
        progress = jobs.c.state["progress"]
        old = progress["val_loss"].as_float().is_not(None), progress["last_train_loss"].as_float().is_(None)
        with self.database.read() as connection:
            return list(connection.scalars(select(jobs.c.id).where(jobs.c.stage != "removed", *old)))


def columns_of(job: JobRecord) -> dict[str, Any]:
    accepted, inputs = job.accepted, job.inputs
    return {
        **{name: getattr(accepted, name) for name in ("id", "created_at", "namespace", "project", "dataset")},
        **{name: getattr(accepted.hyperparameters, name) for name in (*_KINDS, *_NUMBERS)},
        "base_model": accepted.config_snapshot.base_model,
        "output_model": accepted.output_model,
        "target": inputs.target,
        "teacher": inputs.teacher,
        "accepted": accepted.json_body(),
        "order": inputs.model_dump(mode="json"),
        **_mutable_columns(job),
    }


def needs_target(connection: Connection, target: str) -> bool:
    """Return whether an unfinished job uses this target as its base model or teacher."""
    users = select(jobs.c.id).where(_UNFINISHED, or_(jobs.c.target == target, jobs.c.teacher == target))
    return connection.scalar(users) is not None


def _mutable_columns(job: JobRecord) -> dict[str, Any]:
    state = job.model_dump(mode="json", exclude={"accepted", "inputs"}, exclude_none=True)
    return {name: getattr(job, name) for name in ("status", "stage", "waits_for", "updated_at")} | {"state": state}


def _load(connection: Connection, job_id: str) -> JobRecord:
    row = _row(connection, job_id, jobs.c.order)
    return JobRecord(accepted=row.accepted, inputs=row.order, **row.state)


def _row(connection: Connection, job_id: str, extra: Column[Any]) -> Row[Any]:
    row = connection.execute(_SELECT_REPLY.add_columns(extra).where(jobs.c.id == job_id)).first()
    if row is None:
        raise NotFound("There is no job with this id.")
    return row


def _reply(row: Row[Any]) -> dict[str, Any]:
    state = row.state
    shared = {"status": state["status"], "created_at": row.accepted["created_at"], "updated_at": state["updated_at"]}
    opening = {"verdict": state["progress"].get("verdict")}
    details = {**opening, **shared, **state["progress"], "status_logs": state["status_logs"]}
    return {**opening, **row.accepted, **shared, "status_details": details, "warnings": state["warnings"]}
