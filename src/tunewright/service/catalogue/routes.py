"""The routes under `/v1/customization/targets` and `/v1/customization/configs`, with the filters of their lists."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel
from sqlalchemy import JSON, ColumnElement, Connection, column, false, func, or_, select, true

from tunewright.service.api import (
    Document,
    Filter,
    Listing,
    ListQuery,
    Name,
    Page,
    RawBody,
    equal,
    now,
    unknown_field_warnings,
)
from tunewright.service.catalogue.catalogue import CONFIGS, TARGETS
from tunewright.service.catalogue.schemas import (
    Config,
    ConfigChanges,
    ConfigFields,
    FinetuningType,
    NewConfig,
    NewTarget,
    OptionTypes,
    Target,
    TargetChanges,
    TargetStatus,
    TrainingOption,
    TrainingType,
    changed_config,
)
from tunewright.service.container import ServicesDep
from tunewright.service.db import documents
from tunewright.service.entities import Deleted

_own, _targets = documents.c, documents.alias("targets")
_AGES = {"created_at": _own.created_at, "updated_at": _own.updated_at, "name": _own.name}
_STATUSES = Literal[TargetStatus, "unknown", "deleting", "deleted", "delete_failed"]  # only NVIDIA has the last four
router = APIRouter(prefix="/v1/customization", tags=["Catalogue"])
Body = dict[str, Any]


def _of_target(value: ColumnElement[Any]) -> ColumnElement[Any]:
    """Select a value from the target of the config in the current row."""
    is_its_own = _targets.c.namespace + "/" + _targets.c.name == _own.body["target"].as_string()
    return select(value).where(_targets.c.kind == TARGETS.kind, is_its_own).scalar_subquery()


def _named(namespace: ColumnElement[str], name: ColumnElement[str]) -> Filter:
    return Filter(str, lambda given: or_(name == given, namespace + "/" + name == given))


_enabled = _of_target(_targets.c.body["enabled"].as_boolean())
_base_model = _of_target(_targets.c.body["base_model"].as_string())
_COMMON = {"filter[name]": _named(_own.namespace, _own.name), "filter[namespace]": equal(_own.namespace)}

TARGET_LIST = Listing(
    _COMMON
    | {
        "filter[base_model]": equal(_own.body["base_model"].as_string()),
        "filter[enabled]": equal(_own.body["enabled"].as_boolean(), bool),
        "filter[status]": equal(_own.body["status"].as_string(), _STATUSES),
    },
    _AGES,
)
CONFIG_LIST = Listing(
    _COMMON
    | {
        "filter[training_type]": Filter(TrainingType, lambda _: true()),  # `narrow_to_options` applies these two
        "filter[finetuning_type]": Filter(FinetuningType, lambda _: true()),
        "filter[target_name]": _named(_of_target(_targets.c.namespace), _of_target(_targets.c.name)),
        "filter[target_base_model]": equal(_base_model),
        "filter[target_enabled]": equal(_enabled, bool),
        "filter[base_model]": equal(_base_model),  # these two are older spellings
        "filter[enabled]": equal(_enabled, bool),
    },
    _AGES
    | {
        "num_parameters": func.coalesce(_of_target(_targets.c.body["num_parameters"].as_float()), 0),
        "target_enabled": func.coalesce(_enabled, false()),
        "enabled": func.coalesce(_enabled, false()),
    },
)


def narrow_to_options(connection: Connection, query: ListQuery) -> None:
    """Apply the filters on training type and fine-tuning type, which one and the same option must match."""
    wanted = {key: value for key, value in query.echo.get("filter", {}).items() if key in OptionTypes.model_fields}
    if wanted:
        is_sqlite = connection.dialect.name == "sqlite"
        each = func.json_each if is_sqlite else func.json_array_elements
        options = each(_own.body["training_options"]).table_valued(column("value", JSON))
        matches = (options.c.value[key].as_string() == value for key, value in wanted.items())
        query.conditions.append(select(options).where(*matches).correlate(documents).exists())


class ShownConfig(ConfigFields, Document):
    id: str
    training_options: list[TrainingOption]
    target: Target | str  # its name, if it has been deleted


class ChangedConfig(ShownConfig):
    warning_message: str | None = None


class ChangedTarget(Target):
    warning_message: str | None = None


def _returns(kind: type[BaseModel]) -> dict[str, Any]:
    """Return a route's options. The response model is also what hides a stored target's private fields."""
    return {"response_model": kind, "response_model_exclude_none": True}


@router.post("/targets", **_returns(ChangedTarget))
def create_target(given: NewTarget, sent: RawBody, services: ServicesDep) -> Body:
    """Create a target. An enabled one is downloaded in the background, and its `status` shows the progress."""
    with services.catalogue.changing() as connection:
        target = services.catalogue.add_target(connection, given)
    return _with_warnings(target.json_body(), unknown_field_warnings(sent, given))


@router.get("/targets", **_returns(Page[Target]), openapi_extra=TARGET_LIST.openapi)
def list_targets(request: Request, services: ServicesDep) -> Body:
    with services.database.read() as connection:
        return TARGETS.page(connection, TARGET_LIST.parse(request))


@router.get("/targets/{namespace}/{name}", **_returns(Target))
def get_target(namespace: Name, name: Name, services: ServicesDep) -> Body:
    with services.database.read() as connection:
        return TARGETS.get(connection, f"{namespace}/{name}").json_body()


@router.patch("/targets/{namespace}/{name}", **_returns(ChangedTarget))
def update_target(namespace: Name, name: Name, changes: TargetChanges, services: ServicesDep) -> Body:
    """Change a target. `{"enabled": true}` also retries a failed download."""
    warnings = [*changes.ignored()]
    with services.catalogue.changing() as connection:
        target = services.catalogue.change_target(connection, f"{namespace}/{name}", changes.given())
        if changes.enabled is False and services.catalogue.in_use(connection, target.full_name):
            fate = "They go on" if target.status == "ready" else "They will fail, since its files are not here"
            warnings.append(f"Unfinished jobs use this target. {fate}.")
    return _with_warnings(target.json_body(), warnings)


@router.delete("/targets/{namespace}/{name}")
def delete_target(namespace: Name, name: Name, services: ServicesDep) -> Deleted:
    """Delete a target and any files that the server downloaded for it. Answers 409 while an unfinished job needs it."""
    with services.catalogue.changing() as connection:
        return _deleted("target", services.catalogue.delete_target(connection, f"{namespace}/{name}"))


@router.post("/configs", **_returns(ChangedConfig))
def create_config(given: NewConfig, sent: RawBody, services: ServicesDep) -> Body:
    """Create a config. An inline target is created too, unless one with its name exists."""
    with services.catalogue.changing() as connection:
        config = CONFIGS.add(connection, services.catalogue.make_config(connection, given))
        return _with_warnings(_with_target(connection, config.json_body()), unknown_field_warnings(sent, given))


@router.get("/configs", **_returns(Page[ShownConfig]), openapi_extra=CONFIG_LIST.openapi)
def list_configs(request: Request, services: ServicesDep) -> Body:
    query = CONFIG_LIST.parse(request)
    with services.database.read() as connection:
        narrow_to_options(connection, query)
        page = CONFIGS.page(connection, query)
        return page | {"data": [_with_target(connection, config) for config in page["data"]]}


@router.get("/configs/{namespace}/{name}", **_returns(ShownConfig))
def get_config(namespace: Name, name: Name, services: ServicesDep) -> Body:
    with services.database.read() as connection:
        return _with_target(connection, CONFIGS.get(connection, f"{namespace}/{name}").json_body())


@router.patch("/configs/{namespace}/{name}", **_returns(ChangedConfig))
def update_config(namespace: Name, name: Name, changes: ConfigChanges, sent: RawBody, services: ServicesDep) -> Body:
    """Change a config.

    Training options are matched by their two types, `pod_spec` is merged, and the rest is replaced.
    """
    with services.database.write() as connection:
        config, warnings = changed_config(CONFIGS.get(connection, f"{namespace}/{name}"), changes)
        warnings += unknown_field_warnings(sent, changes)
        target = TARGETS.find(connection, config.target)
        if not (target and target.enabled):
            warnings.append(f"No job can use it while its target, {config.target}, is disabled or deleted.")
        return _with_warnings(_with_target(connection, CONFIGS.replace(connection, config).json_body()), warnings)


@router.delete("/configs/{namespace}/{name}")
def delete_config(namespace: Name, name: Name, services: ServicesDep) -> Deleted:
    with services.database.write() as connection:
        return _deleted("config", CONFIGS.remove(connection, f"{namespace}/{name}"))


def _with_target(connection: Connection, config: Body) -> Body:
    """Replace the name of the config's target with the target itself, unless it has been deleted."""
    target = TARGETS.find(connection, config["target"])
    return config | {"target": target.json_body()} if target else config


def _with_warnings(body: Body, warnings: list[str]) -> Body:
    return body | {"warning_message": " ".join(warnings) or None}


def _deleted(kind: str, gone: Config | Target) -> Deleted:
    return Deleted(id=gone.id, message=f"The {kind} {gone.full_name} has been deleted.", deleted_at=now())
