"""OpenTelemetry: a run's spans and gauges, and the exporters that the SDK's variables choose, for the service too.

Each attempt at a run, from its start or resume to its end, is a span. The gauges show its latest step.
"""

import hashlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.metadata import entry_points, version
from itertools import pairwise
from typing import Any

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tunewright.errors import RunError, SpecError
from tunewright.runs.folder import SAMPLING_FIGURES, Event, numbers_of
from tunewright.tracking import (
    ENDINGS,
    Outcome,
    Tracker,
    otel_exporter_names,
    otlp_setting,
    without_secrets,
)

_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}  # their entry points, by protocol
_GAUGES = {"step": "{step}", "loss": "1", "grad_norm": "1", "lr": "1", "tokens_per_s": "{token}/s"}
_GAUGES |= dict.fromkeys(SAMPLING_FIGURES, "1") | {"answer_length": "{token}"}
_chosen_ids = ContextVar[tuple[int | None, int | None]]("ids", default=(None, None))


class OpenTelemetry(Tracker):
    """The spans carry the parameters and the gauges read the history, so nothing is sent as it comes."""

    _meters: MeterProvider | None = None

    def locate(self) -> str:
        return without_secrets(otlp_setting("traces", "ENDPOINT"))

    def open(self) -> None:
        self._exporters = make_exporters("traces")
        readers = [PeriodicExportingMetricReader(exporter) for exporter in make_exporters("metrics")]
        self._meters = MeterProvider(readers, service_resource(), shutdown_on_exit=False)
        meter = self._meters.get_meter("tunewright")
        for name, unit in _GAUGES.items():
            meter.create_observable_gauge(f"tunewright.train.{name}", [partial(self._observe, name)], unit)
        meter.create_observable_counter("tunewright.train.tokens", [partial(self._observe, "tokens")], "{token}")

    def close(self, outcome: Outcome) -> None:
        attempts = self._attempts()[: -1 if outcome == "running" else None]
        with exporting_spans(self._exporters) as tracer:
            for attempt in attempts:
                if _nanoseconds(attempt[0]) > self.state.sent.get("attempts", 0):
                    self._trace(tracer, attempt)
        if attempts:
            self.state.sent["attempts"] = _nanoseconds(attempts[-1][0])
        self.abandon()

    def abandon(self) -> None:
        meters, self._meters = self._meters, None
        if meters:
            meters.shutdown()  # which sends the last values

    def _observe(self, name: str, _: CallbackOptions) -> Iterable[Observation]:
        if latest := self.history.latest:
            values = latest.values | {"step": latest.step, "tokens": self.history.tokens}
            if name in values:
                yield Observation(values[name], {"tunewright.run": self.name, "tunewright.run.id": self.state.id})

    def _attempts(self) -> list[list[Event]]:
        milestones, latest = self.history.milestones, self.history.latest
        if latest and milestones and latest.time > milestones[-1]["time"]:  # it was killed
            milestones = [*milestones, {"event": "step", "step": latest.step, "time": latest.time}]
        starts = [index for index, event in enumerate(milestones) if event["event"] in ("start", "resume")]
        return [milestones[start:stop] for start, stop in pairwise([*starts, len(milestones)])]

    def _trace(self, tracer: Tracer, attempt: list[Event]) -> None:
        """Make an attempt's span. Its ids follow from the run's, so a resumed run is one trace, with no duplicates."""
        first, last, spec = attempt[0], attempt[-1], self.run.spec
        carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
        facts = {"run": self.name, "model": spec.model.path, "method": spec.method, "objective": spec.objective}
        facts |= {name: first[name] for name in ("device", "world_size") if name in first}
        facts |= {"first_step": first.get("step", 0) + 1, "last_step": last.get("step", 0)}
        facts |= {"outcome": ENDINGS.get(last["event"], "killed")}
        digest = hashlib.sha256(f"{self.state.id} {first['time']}".encode()).hexdigest()
        with with_ids(trace=int(self.state.id, 16), span=int(digest[:16], 16)):
            span = tracer.start_span(
                "training",
                TraceContextTextMapPropagator().extract(carrier),
                attributes={f"tunewright.{name}": value for name, value in facts.items()},
                start_time=_nanoseconds(first),
            )
        for event in attempt[1:]:
            numbers = {key: x for key, x in numbers_of(event).items() if key in ("loss", *SAMPLING_FIGURES)}
            step = {"step": event["step"]} if "step" in event else {}
            span.add_event(event["event"], step | numbers, _nanoseconds(event))
        if last["event"] == "error":
            span.set_status(StatusCode.ERROR, last["message"])
        if self._exporters and span.is_recording():
            self.state.link = f"trace {span.get_span_context().trace_id:032x}"
        span.end(_nanoseconds(last))


def _nanoseconds(event: Event) -> int:
    return 1_000_000 * round(1000 * event["time"])


def make_exporters(signal: str) -> list[Any]:
    """Return the exporters for traces, metrics or logs. Each reads its own address, headers and limits."""
    logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
    exporters = []
    for name in otel_exporter_names(signal):
        if name == "otlp":
            protocol = otlp_setting(signal, "PROTOCOL") or "grpc"  # the default of Python's SDK
            if protocol not in _OTLP_EXPORTERS:
                raise SpecError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Choose grpc or http/protobuf.")
            exporters.append(_exporter_class(signal, _OTLP_EXPORTERS[protocol])())
        elif name == "console":
            exporters.append(_exporter_class(signal, name)(out=sys.stderr))
        else:
            raise SpecError(f"OTEL_{signal.upper()}_EXPORTER names {name!r}. Choose otlp, console or none.")
    return exporters


def _exporter_class(signal: str, name: str) -> Any:
    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()
    raise SpecError(f"The exporter {name} is not installed. Run: pip install 'tunewright[otel]'")


def _hide_header(record: logging.LogRecord) -> bool:
    """Reword the SDK's warning of a malformed header, which quotes what is usually a key."""
    record.msg, record.args = "One of OTEL_EXPORTER_OTLP_HEADERS is left out. Write NAME=VALUE, URL-encoded.", ()
    return True


def service_resource() -> Resource:
    found = Resource.create({"service.version": version("tunewright")})
    unnamed = str(found.attributes["service.name"]).startswith("unknown_service")
    return found.merge(Resource({"service.name": "tunewright"})) if unnamed else found


@contextmanager
def exporting_spans(to: Sequence[SpanExporter]) -> Iterator[Tracer]:
    """Yield a tracer for past work. Its spans are sent together when the block ends, and a failure is raised."""
    made = InMemorySpanExporter()
    provider = TracerProvider(resource=service_resource(), shutdown_on_exit=False, id_generator=_Ids())
    provider.add_span_processor(SimpleSpanProcessor(made))
    yield provider.get_tracer("tunewright")
    if (spans := made.get_finished_spans()) and any(one.export(spans) != SpanExportResult.SUCCESS for one in to):
        address = without_secrets(otlp_setting("traces", "ENDPOINT")) or "The collector"
        raise RunError(f"{address} did not take the trace. Check it, and OTEL_EXPORTER_OTLP_PROTOCOL.")


@contextmanager
def with_ids(*, span: int, trace: int | None = None) -> Iterator[None]:
    """Give these ids to the span that the block starts. A span with a known id can be a parent before it is sent."""
    token = _chosen_ids.set((trace, span))
    try:
        yield
    finally:
        _chosen_ids.reset(token)


class _Ids(RandomIdGenerator):
    """Generates random ids, except within `with_ids`."""

    def generate_trace_id(self) -> int:
        return _chosen_ids.get()[0] or super().generate_trace_id()

    def generate_span_id(self) -> int:
        return _chosen_ids.get()[1] or super().generate_span_id()
