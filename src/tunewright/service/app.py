"""Putting the service together."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from tunewright.service import health, problems
from tunewright.service.catalogue.setup import add_catalogue
from tunewright.service.console.setup import add_console
from tunewright.service.database import Database
from tunewright.service.devices import Devices
from tunewright.service.guard import Guard
from tunewright.service.home import open_home
from tunewright.service.jobs.setup import add_jobs
from tunewright.service.openai.setup import add_inference
from tunewright.service.settings import Settings
from tunewright.service.stores.setup import add_stores
from tunewright.service.telemetry.setup import Telemetry


def make_app(settings: Settings) -> FastAPI:
    database = open_home(settings.home, settings.database)
    parts: dict[type, Any] = {Settings: settings, Database: database, Devices: Devices()}
    background: list[AbstractContextManager[Any]] = []
    store_routes = add_stores(parts, background)
    catalogue_routes = add_catalogue(parts, background)
    inference_routes = add_inference(parts, background)
    job_routes = add_jobs(parts, background)
    console_routes = add_console(parts, background)
    telemetry = Telemetry(parts)
    background.insert(0, telemetry)  # so that it hears the others start and stop

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            stack.callback(database.close)
            for work in background:
                stack.enter_context(work)
            yield

    app = FastAPI(
        title="Tunewright",
        version=version("tunewright"),
        lifespan=lifespan,
        telemetry=telemetry.config,
        docs_url=None,  # these load from a CDN, so the console has its own /docs
        redoc_url=None,
    )
    app.state.parts = parts
    app.add_middleware(Guard, settings)
    telemetry.watch(app)
    problems.explain_errors(app)
    app.include_router(health.router)
    app.include_router(store_routes)
    app.include_router(inference_routes)
    app.include_router(catalogue_routes)
    app.include_router(job_routes)
    app.include_router(console_routes)
    for route in app.routes:  # FastAPI would otherwise prepare them during the first request
        route.matches({"type": "http", "method": "GET", "path": "/-", "headers": []})
    return app
