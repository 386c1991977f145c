"""The FastAPI application: its routers, its health probes, and the middleware that every request must pass."""

import base64
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, HTTPException
from fastapi.telemetry import TelemetryConfig
from sqlalchemy import select
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright.launch.kubernetes import pod
from tunewright.service import openai_routes
from tunewright.service.api import HANDLED_ERRORS, error_response, handle_error
from tunewright.service.catalogue import routes as catalogue_routes
from tunewright.service.console import routes as console_routes
from tunewright.service.container import Services, ServicesDep
from tunewright.service.datastore import routes as datastore_routes
from tunewright.service.datastore.local import LocalDataStore
from tunewright.service.entities import LocalEntityStore, entity_router
from tunewright.service.job_metrics import Prometheus, RequestMetricsMiddleware
from tunewright.service.jobs import routes as job_routes
from tunewright.service.server import Settings

_NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False, auto_configure=False)
health_router = APIRouter(prefix="/v1/health", tags=["Health"])
_OPEN_PATHS = ("/v1/health/live", "/v1/health/ready")
_UPLOAD_PATH = re.compile(r"/v1/hf/api/(datasets|models)/[^/]+/[^/]+/commit/.+")
_PROMPT_PATHS = ("/v1/chat/completions", "/v1/completions")
_MIB = 2**20


def make_app(settings: Settings) -> FastAPI:
    services = Services(settings)
    app = FastAPI(
        title="Tunewright",
        version=version("tunewright"),
        lifespan=lambda _: services.running(),
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, handle_error),
        telemetry=services.otel.config if services.otel else _NO_TELEMETRY,
        docs_url=None,  # these load from a CDN, so the console has its own /docs
        redoc_url=None,
    )
    app.state.services = services
    prometheus = Prometheus(services.job_metrics)
    app.add_middleware(Guard, settings)
    app.add_middleware(RequestMetricsMiddleware, prometheus)  # outermost, so that refused requests are counted too
    app.add_api_route("/metrics", prometheus.scrape, include_in_schema=False)
    for router in _routers(services):
        app.include_router(router)
    for route in app.routes:  # FastAPI would otherwise prepare them during the first request
        route.matches({"type": "http", "method": "GET", "path": "/-", "headers": []})
    return app


def _routers(services: Services) -> Iterator[APIRouter]:
    yield health_router
    entities, files = services.entity_store, services.data_store
    yield entity_router(entities) if isinstance(entities, LocalEntityStore) else entities.forwarding_routes()
    if isinstance(files, LocalDataStore):
        yield from (datastore_routes.namespace_router, datastore_routes.router)
    else:
        yield _refusing_router(files.name)
    yield from (openai_routes.router, openai_routes.deployment_router, catalogue_routes.router, job_routes.router)
    if services.kubernetes:
        yield job_routes.pod_router
    yield from (console_routes.router, console_routes.private_router, console_routes.job_router)


def _refusing_router(store: str) -> APIRouter:
    """Point clients to an external Data Store. They have a separate address for it, so nothing is proxied."""
    router = APIRouter(route_class=datastore_routes.HubRoute, include_in_schema=False)

    async def refuse() -> None:
        raise HTTPException(421, f"This server keeps no files. Use the {store}.")

    for start in ("/v1/hf", "/v1/datastore"):
        router.add_api_route(start + "/{rest:path}", refuse, methods=["GET", "HEAD", "POST", "PUT", "DELETE"])
    return router


@health_router.get("/live")
async def live() -> dict[str, str]:
    return {"status": "healthy"}


@health_router.get("/ready")
def ready(services: ServicesDep) -> dict[str, str]:
    """Answer 503 while the database is unreachable."""
    with services.database.read() as connection:
        connection.execute(select(1))
    return {"status": "ready"}


class Guard:
    """Middleware that checks a request's host, origin, token and size."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._named = {name.lower() for name in settings.allowed_hosts}
        self._hosts = {"localhost", settings.host.lower(), *self._named}
        if not settings.on_loopback:
            self._hosts.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["root_path"] = self._settings.root_path
        headers, path = Headers(scope=scope), scope["path"].removeprefix(self._settings.root_path)
        limit = self._limit(path)
        try:
            self._check_source(headers)
            if path not in _OPEN_PATHS and not self._is_callback(path):
                self._check_token(headers.get("authorization", ""))
            if "\0" in path or b"%00" in scope["query_string"]:
                raise HTTPException(400, "An address may not hold NUL.")
            _check_size(int(headers.get("content-length", 0)), limit)
        except HTTPException as refusal:
            return await error_response(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send)
        await self._app(scope, _with_size_limit(receive, limit), send)

    def _check_source(self, headers: Headers) -> None:
        """Refuse DNS rebinding and cross-site requests, by which a web page could reach this server."""
        host = headers.get("host", "").lower()
        if not self._is_ours(_hostname(f"//{host}")):
            raise HTTPException(403, f"This server does not answer to {host[:100]!r}. Name it with --allow-host.")
        origin = headers.get("origin", f"//{host}").lower()
        if origin.partition("//")[2] != host and _hostname(origin) not in self._named:
            raise HTTPException(403, f"Pages of {origin[:100]!r} may not call this server.")

    def _is_ours(self, name: str) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback or not self._settings.on_loopback or name in self._hosts
        return name in self._hosts

    def _check_token(self, authorization: str) -> None:
        """Accept the token as a bearer token, or as any user's Basic password, which browsers and URLs can send."""
        if not self._settings.token:
            return
        scheme, _, text = authorization.partition(" ")
        given = text.strip().encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        if not hmac.compare_digest(given, self._settings.token.encode()):
            challenge = {"www-authenticate": 'Basic realm="Tunewright", charset="UTF-8"'}
            raise HTTPException(401, "Send the server's token, as `Authorization: Bearer TOKEN`.", challenge)

    def _is_callback(self, path: str) -> bool:
        """Return whether this is a route for pods, which have their own tokens that the route checks."""
        return bool(self._settings.kubernetes) and path.startswith(f"{pod.CALLBACK_PREFIX}/")

    def _limit(self, path: str) -> int:
        """Return the most bytes that a request to this path may have."""
        if self._is_callback(path):
            return pod.CHUNK_BYTES
        if _UPLOAD_PATH.fullmatch(path):  # files travel in base64
            return int(self._settings.max_upload_gb * 1e9 * 4 / 3) + _MIB
        return 32 * _MIB if path in _PROMPT_PATHS else _MIB


def _hostname(url: str) -> str:
    try:
        parts = urlsplit(url)
        return "" if parts.username is not None or parts.path else parts.hostname or ""
    except ValueError:
        return ""


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"This request may have at most {limit:,} bytes.")


def _with_size_limit(receive: Receive, limit: int) -> Receive:
    """Count the body as it arrives, since a chunked request states no length."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        _check_size(size, limit)
        return message

    return counting
