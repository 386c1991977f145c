"""Metrics on jobs and requests, and their export to Prometheus.

Every server on one database gives the same job figures.
"""

import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPMethod
from typing import get_args

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import exc, func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright.service.api import now
from tunewright.service.db import Database
from tunewright.service.jobs.job import COMMAND_STAGES, UNFINISHED, jobs
from tunewright.service.jobs.schemas import Status

_CACHE_FACTOR = 50  # counts are reused for this many times as long as they took, so counting costs 2% of a core
_METHODS = frozenset(HTTPMethod)
_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


@dataclass(frozen=True)
class Gauge:
    name: str
    help: str
    label: str | None = None


GaugeValues = dict[str, dict[str, float]]  # by gauge, and then by its label's value, or under "" if it has no label
GAUGES = (
    Gauge("jobs", "Stored jobs.", label="status"),
    Gauge("queued_jobs", "Jobs that wait for a model's files, a CPU or a GPU.", label="stage"),
    Gauge("oldest_queued_job_age_seconds", "Time since the oldest of the queued jobs was submitted."),
    Gauge("training_tokens_per_second", "The speed of the running jobs together, over their latest steps."),
    Gauge("jobs_awaiting_trackers", "Jobs that have ended, and that a tracker does not yet have all of."),
    Gauge("database_up", "Whether the database answers."),
)


class JobMetrics:
    """Counts the jobs in the database, and caches the result briefly."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._values, self._fresh_until = GaugeValues(), 0.0

    def values(self) -> GaugeValues:
        """Return the current values. While the database is unreachable, only `database_up` has one."""
        with self._lock:
            if (started := time.monotonic()) >= self._fresh_until:
                try:
                    self._values = self._count() | {"database_up": {"": 1}}
                except exc.SQLAlchemyError:
                    self._values = {"database_up": {"": 0}}
                self._fresh_until = time.monotonic() + min(10, _CACHE_FACTOR * (time.monotonic() - started))
            return self._values

    def _count(self) -> GaugeValues:
        """Query the gauges cheaply: the first query reads only an index, and the others only unfinished jobs."""
        by_status = select(jobs.c.status, func.count()).group_by(jobs.c.status)
        waiting = jobs.c.waits_for.is_not(None)
        queue = select(jobs.c.stage, func.count(), func.min(jobs.c.created_at)).group_by(jobs.c.stage)
        training = select(jobs.c.state).where(jobs.c.stage == "train", jobs.c.status == "running", ~waiting)
        with self._database.read() as connection:
            counts = dict[str, int](connection.execute(by_status).all())
            queued = connection.execute(queue.where(jobs.c.stage.in_(UNFINISHED), waiting)).all()
            speeds = [state["progress"].get("tokens_per_second", 0) for state in connection.scalars(training)]
            behind = connection.scalar(select(func.count()).where(jobs.c.stage == "track"))
        oldest = min((created for _, _, created in queued), default=None)
        return {
            "jobs": {status: counts.get(status, 0) for status in get_args(Status)},
            "queued_jobs": dict.fromkeys(("download", *COMMAND_STAGES), 0.0)
            | {stage: count for stage, count, _ in queued},
            "oldest_queued_job_age_seconds": {"": (now() - oldest).total_seconds() if oldest else 0},
            "training_tokens_per_second": {"": sum(speeds)},
            "jobs_awaiting_trackers": {"": behind or 0},
        }


class Prometheus(Collector):
    """The registry behind `/metrics`."""

    def __init__(self, job_metrics: JobMetrics) -> None:
        self._job_metrics, self.registry = job_metrics, CollectorRegistry()
        self.requests = Counter(
            "tunewright_http_requests", "Requests answered.", ["method", "route", "status"], registry=self.registry
        )
        self.seconds = Histogram(
            "tunewright_http_request_duration_seconds",
            "From a request's start to its answer's last byte.",
            ["method", "route"],
            buckets=_BUCKETS,
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def scrape(self) -> Response:
        return Response(generate_latest(self.registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    def collect(self) -> Iterator[GaugeMetricFamily]:
        values = self._job_metrics.values()
        for gauge in GAUGES:
            labels = [gauge.label] if gauge.label else []
            family = GaugeMetricFamily(f"tunewright_{gauge.name}", gauge.help, labels=labels)
            for label, value in values.get(gauge.name, {}).items():
                family.add_metric([label], value)
            yield family


class RequestMetricsMiddleware:
    """Counts and times requests. A route is labelled by its template, or `other`, and never by a caller's text."""

    def __init__(self, app: ASGIApp, prometheus: Prometheus) -> None:
        self._app, self._prometheus = app, prometheus

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, record_status)
        finally:
            method = scope["method"] if scope["method"] in _METHODS else "other"
            route = getattr(scope.get("route"), "path_format", "other")
            self._prometheus.requests.labels(method, route, status).inc()
            self._prometheus.seconds.labels(method, route).observe(seconds := time.perf_counter() - started)
            logging.getLogger("tunewright").debug(f"{method} {route} gave {status} in {seconds:.3f} s.")
