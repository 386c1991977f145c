"""Adding inference to the service."""

from contextlib import AbstractContextManager
from typing import Any

from fastapi import APIRouter

from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.chores import Chore
from tunewright.service.database import Database
from tunewright.service.devices import Devices
from tunewright.service.openai import deployments, routes
from tunewright.service.openai.inference import Inference
from tunewright.service.openai.library import Library
from tunewright.service.settings import Settings
from tunewright.service.stores.protocols import DataStore, EntityStore


def add_inference(parts: dict[type, Any], background: list[AbstractContextManager[Any]]) -> APIRouter:
    parts[Inference] = Inference(parts[Database], parts[Devices])
    parts[Library] = Library(parts[Settings].home, parts[Catalogue], parts[EntityStore], parts[DataStore])
    background += [parts[Inference], Chore("inference's cache", parts[Library].sweep, 60)]
    router = APIRouter()
    router.include_router(routes.router)
    router.include_router(deployments.router)
    return router
