"""Putting the service's telemetry together."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from fastapi import FastAPI
from fastapi.telemetry import TelemetryConfig

from tunewright.errors import SpecError
from tunewright.service.chores import Chore
from tunewright.service.jobs.ledger import Ledger
from tunewright.service.settings import Settings
from tunewright.service.telemetry import prometheus
from tunewright.service.telemetry.catching_up import CatchingUp
from tunewright.service.telemetry.census import Census
from tunewright.tracking.tracker import otel_exporter_names

if TYPE_CHECKING:
    from tunewright.service.telemetry.otel import Otel

_OFF = TelemetryConfig(tracing=False, metrics=False, logs=False, auto_configure=False)


class Telemetry(ExitStack):
    def __init__(self, parts: dict[type, Any]) -> None:
        super().__init__()
        jobs, home = parts[Ledger], parts[Settings].home
        self._census = Census(jobs.database)
        self._otel = _otel(self._census) if any(map(otel_exporter_names, ("traces", "metrics", "logs"))) else None
        self._catching_up = CatchingUp(jobs, home, self._otel.trace if self._otel else None)
        self.config = self._otel.config if self._otel else _OFF

    def __enter__(self) -> Self:
        if self._otel:
            self.enter_context(self._otel)
        self.enter_context(Chore("Catching trackers up", self._catching_up.go_round, 1))
        return self

    def watch(self, app: FastAPI) -> None:
        """After any other middleware, so that what they refuse is counted too."""
        app.state.parts[prometheus.Prometheus] = counts = prometheus.Prometheus(self._census)
        app.add_middleware(prometheus.Counting, counts)
        app.include_router(prometheus.router)


def _otel(census: Census) -> "Otel":
    try:
        from tunewright.service.telemetry.otel import Otel

        return Otel(census)
    except ModuleNotFoundError as error:
        raise SpecError(
            f"OpenTelemetry is asked for, and needs {error.name}. Run: pip install 'tunewright[otel]'"
        ) from None
