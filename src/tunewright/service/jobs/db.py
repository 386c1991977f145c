"""The jobs table. Responses are assembled directly from stored JSON, because clients poll statuses and lists often."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal

from fastapi import HTTPException
from sqlalchemy import JSON, Column, Connection, DateTime, Index, Integer, Row, String, Table, func, or_, select

from tunewright.service.api import Conflict, Filter, Listing, ListQuery, NonNegativeInt, NotFound, equal, now, qualified
from tunewright.service.catalogue.schemas import FinetuningType, TrainingType
from tunewright.service.db import PREFIX, Database, metadata
from tunewright.service.jobs.job import ENDED, UNFINISHED, JobRecord, Stage
from tunewright.service.jobs.schemas import Metrics, Status

MAX_UNFINISHED = 10_000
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


class JobStore:
    def __init__(self, database: Database) -> None:
        self.database = database

    def add(self, job: JobRecord) -> None:
        output = job.accepted.output_model
        with self.database.write() as connection:
            rivals = select(jobs.c.id).where(jobs.c.output_model == output, jobs.c.status.not_in(ENDED))
            if other := connection.scalar(rivals):
                raise Conflict(f"The job {other} is already making {output}.")
            if connection.execute(select(func.count()).where(_UNFINISHED)).scalar_one() >= MAX_UNFINISHED:
                raise HTTPException(429, f"{MAX_UNFINISHED:,} jobs are unfinished. Wait, or cancel some.")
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
