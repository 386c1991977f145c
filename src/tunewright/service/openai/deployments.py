"""Enough of NVIDIA's deployment service for clients that deploy a model before they chat. Nothing is started."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import Field, field_validator

from tunewright.errors import ModelError
from tunewright.service import problems
from tunewright.service.database import Database
from tunewright.service.documents import Documents, documents
from tunewright.service.listing import Listing, equal
from tunewright.service.openai.library import Library
from tunewright.service.parts import full_name, part
from tunewright.service.wire import Described, Document, FullName, Name, new_id, now

router = APIRouter(prefix="/v1/deployment", tags=["Deployments"])


class Served(Described):
    """`nim_deployment` describes a container and may hold keys, so it is not kept."""

    model: FullName
    external_endpoint: None = None

    @field_validator("external_endpoint", mode="before")
    @classmethod
    def _never_called(cls, endpoint: Any) -> None:
        if endpoint is not None:
            raise ValueError("requests are not passed on to other servers")


class DeploymentConfig(Served, Document):
    name: Name = Field(default_factory=lambda: new_id("deployment_config"))


class Deployment(Document):
    name: Name = Field(default_factory=lambda: new_id("model_deployment"))
    config: Served | FullName


_CONFIGS = Documents("deployment config", DeploymentConfig)
_DEPLOYMENTS = Documents("model deployment", Deployment)
_LISTING = Listing(
    {f"filter[{name}]": equal(documents.c[name]) for name in ("name", "namespace", "project")},
    {name: documents.c[name] for name in ("created_at", "name")},
)


Json = dict[str, Any]
Named = Annotated[str, Depends(full_name)]
TheDatabase = Annotated[Database, part(Database)]
TheLibrary = Annotated[Library, part(Library)]


@router.post("/configs")
def create_deployment_config(config: DeploymentConfig, database: TheDatabase) -> Json:
    with database.write() as connection:
        return _CONFIGS.add(connection, config).json_body()


@router.get("/configs", openapi_extra=_LISTING.openapi)
def list_deployment_configs(request: Request, database: TheDatabase) -> Json:
    with database.read() as connection:
        return _CONFIGS.page(connection, _LISTING.parse(request))


@router.get("/configs/{namespace}/{name}")
def get_deployment_config(full_name: Named, database: TheDatabase) -> Json:
    with database.read() as connection:
        return _CONFIGS.get(connection, full_name).json_body()


@router.delete("/configs/{namespace}/{name}")
def delete_deployment_config(full_name: Named, database: TheDatabase) -> Json:
    return _delete(_CONFIGS, full_name, database)


@router.post("/model-deployments")
def create_deployment(deployment: Deployment, request: Request, database: TheDatabase, library: TheLibrary) -> Json:
    """A config that is given by name is copied."""
    with database.write() as connection:
        if _DEPLOYMENTS.find(connection, deployment.full_name):  # NVIDIA's flywheel looks for these words
            raise problems.Conflict(f"This model deployment already exists: {deployment.full_name}.")
        if isinstance(deployment.config, str):
            deployment.config = Served(model=_CONFIGS.get(connection, deployment.config).model)
        _DEPLOYMENTS.add(connection, deployment)
    return _with_status(deployment.json_body(), request, library)


@router.get("/model-deployments", openapi_extra=_LISTING.openapi)
def list_deployments(request: Request, database: TheDatabase, library: TheLibrary) -> Json:
    with database.read() as connection:
        page = _DEPLOYMENTS.page(connection, _LISTING.parse(request))
    return page | {"data": [_with_status(deployment, request, library) for deployment in page["data"]]}


@router.get("/model-deployments/{namespace}/{name}")
def get_deployment(full_name: Named, request: Request, database: TheDatabase, library: TheLibrary) -> Json:
    """It is `ready` when its model's files are here."""
    with database.read() as connection:
        deployment = _DEPLOYMENTS.get(connection, full_name)
    return _with_status(deployment.json_body(), request, library)


@router.delete("/model-deployments/{namespace}/{name}")
def delete_deployment(full_name: Named, database: TheDatabase) -> Json:
    return _delete(_DEPLOYMENTS, full_name, database)


def _delete(kind: Documents[Any], name: str, database: Database) -> Json:
    with database.write() as connection:
        kind.remove(connection, name)
    return {"id": name, "message": f"The {kind.kind} is deleted.", "deleted_at": now().isoformat()}


def _with_status(deployment: Json, request: Request, library: Library) -> Json:
    model = deployment["config"]["model"]
    try:
        library.find(model)
        details = {"status": "ready", "description": f"{model} is loaded when it is asked."}
    except (HTTPException, ModelError) as error:
        later = isinstance(error, problems.Conflict | problems.Unavailable)
        details = {"status": "pending" if later else "failed", "description": problems.cause(error)}
    url, ready = str(request.base_url).rstrip("/"), details["status"] == "ready"
    return deployment | {"models": [model], "url": url, "deployed": ready, "status_details": details}
