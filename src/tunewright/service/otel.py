"""The server's OpenTelemetry providers. Only a server that exports to a collector imports this module."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from typing import Self

from fastapi.telemetry import TelemetryConfig
from opentelemetry.logs import SeverityNumber
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import StatusCode, set_span_in_context, use_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tunewright.errors import SpecError
from tunewright.service.job_metrics import GAUGES, Gauge, JobMetrics
from tunewright.service.jobs.job import JobRecord
from tunewright.tracking import without_secrets
from tunewright.tracking.otel import exporting_spans, make_exporters, service_resource, with_ids

_EXCLUDED = "/v1/health/,/metrics$"
_LOGGERS = ("tunewright", "uvicorn.error")
_SEVERITIES = {logging.DEBUG: 5, logging.INFO: 9, logging.WARNING: 13, logging.ERROR: 17, logging.CRITICAL: 21}
_FLUSH_SECONDS = 3
_log = logging.getLogger("tunewright")


class Otel(ExitStack):
    """Exports the server's traces, metrics and logs. FastAPI records the requests' own, given `config`."""

    def __init__(self, job_metrics: JobMetrics) -> None:
        super().__init__()
        resource, spans = service_resource(), make_exporters("traces")
        self._job_exporters = make_exporters("traces")
        readers = [PeriodicExportingMetricReader(exporter) for exporter in make_exporters("metrics")]
        quiet = os.environ.get("OTEL_PYTHON_LOGGING_AUTO_INSTRUMENTATION_ENABLED", "").lower() == "false"
        logs = [] if quiet else make_exporters("logs")
        self._tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        self._loggers = LoggerProvider(resource, shutdown_on_exit=False)
        for exporter in spans:
            self._tracers.add_span_processor(BatchSpanProcessor(exporter))
        for exporter in logs:
            self._loggers.add_log_record_processor(BatchLogRecordProcessor(exporter))
        meter = self._meters.get_meter("tunewright")
        for gauge in GAUGES:
            observe = partial(_observe, job_metrics, gauge)
            meter.create_observable_gauge(f"tunewright.{gauge.name}", [observe], description=gauge.help)
        excluded = _excluded()
        self.config = TelemetryConfig(
            tracer_provider=self._tracers,
            meter_provider=self._meters,
            logger_provider=self._loggers,
            tracing=bool(spans),
            metrics=bool(readers),
            logs=bool(logs),
            operation_spans=False,
            auto_configure=False,
            exclude=lambda scope: any(pattern.search(scope["path"]) for pattern in excluded),
        )

    def __enter__(self) -> Self:
        self.callback(self._flush)
        handler = _Handler(self._loggers)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addHandler(handler)
            self.callback(logger.removeHandler, handler)
        return self

    def trace(self, job: JobRecord) -> None:
        """Send an ended job's stored timeline as spans. Raises an error if a collector does not accept them."""
        facts = {"id": job.id, "status": job.status, "model": job.inputs.target, "dataset": job.accepted.dataset}
        attributes = {f"tunewright.job.{name}": value for name, value in facts.items()}
        request = TraceContextTextMapPropagator().extract(job.inputs.trace)
        with exporting_spans(self._job_exporters) as tracer:
            with with_ids(span=job.span_id()):
                whole = tracer.start_span(
                    "job", request, start_time=_ns(job.accepted.created_at), attributes=attributes
                )
            for index, (period, following) in enumerate(pairwise(job.timeline)):
                with with_ids(span=job.span_id(index)):
                    part = tracer.start_span(period.name, set_span_in_context(whole), start_time=_ns(period.began_at))
                part.end(_ns(following.began_at))
            for entry in job.status_logs:
                whole.add_event(entry.message, {"detail": entry.detail} if entry.detail else {}, _ns(entry.updated_at))
            if job.status == "failed":
                whole.set_status(StatusCode.ERROR, job.status_logs[-1].detail)
            whole.end(_ns(job.timeline[-1].began_at))
        with use_span(whole):
            _log.info(f"The job {job.id} has ended as {job.status}.")

    def _flush(self) -> None:
        """Flush with a deadline, so that an unreachable collector cannot keep the server from stopping."""
        providers = self._tracers, self._meters, self._loggers
        threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in providers]
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class _Handler(logging.Handler):
    """Forwards log records to the collector, with secrets removed."""

    def __init__(self, provider: LoggerProvider) -> None:
        super().__init__()
        self._provider = provider

    def emit(self, record: logging.LogRecord) -> None:
        self._provider.get_logger(record.name).emit(
            timestamp=round(1e9 * record.created),
            severity_number=SeverityNumber(_SEVERITIES.get(record.levelno, 0)),
            severity_text=record.levelname,
            body=without_secrets(self.format(record)).encode(errors="replace").decode(),
        )


def _observe(job_metrics: JobMetrics, gauge: Gauge, _: CallbackOptions) -> Iterator[Observation]:
    for label, value in job_metrics.values().get(gauge.name, {}).items():
        yield Observation(value, {gauge.label: label} if gauge.label else {})


def _excluded() -> list[re.Pattern[str]]:
    given = os.environ.get("OTEL_PYTHON_FASTAPI_EXCLUDED_URLS", os.environ.get("OTEL_PYTHON_EXCLUDED_URLS", _EXCLUDED))
    try:
        return [re.compile(pattern.strip()) for pattern in given.split(",") if pattern.strip()]
    except re.error as error:
        raise SpecError(
            f"OTEL_PYTHON_EXCLUDED_URLS must be regular expressions with commas between: {error}."
        ) from None


def _ns(moment: datetime) -> int:
    return 1000 * round(1e6 * moment.replace(tzinfo=UTC).timestamp())
