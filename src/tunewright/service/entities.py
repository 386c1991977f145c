"""The built-in Entity Store of namespaces, projects, datasets and models: its schemas, search, storage and routes.

Each kind of entity has three schemas: the fields that PATCH takes, those that POST takes, and those that are stored.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import partial
from typing import Annotated, Any, Literal, Protocol

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, field_validator
from sqlalchemy import ColumnElement, func, or_

from tunewright.service.api import (
    DEFAULT_NAMESPACE,
    ApiModel,
    Condition,
    Described,
    Document,
    Filter,
    Invalid,
    Listing,
    Name,
    NotFound,
    Page,
    equal,
    full_name,
    new_id,
    now,
    qualified,
)
from tunewright.service.catalogue.schemas import FinetuningType, Precision
from tunewright.service.db import Database, DocumentTable, documents

NonNegativeCount = Annotated[int, Field(ge=0, lt=2**63)]
Url = Annotated[str, Field(min_length=1, max_length=4000)]
_PARAMETER = re.compile(r"search(\[[\w.:/@+ -]{1,200}\]){1,8}", re.ASCII)
_MAX_TERMS = 50
_columns = documents.c


class NewEntity(Described):
    name: Name | None = Field(None, description="By default, a new id.")
    namespace: Name = DEFAULT_NAMESPACE


class NewNamespace(Described):
    id: Name = Field(default_factory=lambda: new_id("namespace"))


class Namespace(Document):
    """A namespace, which is stored as `default/ID`."""

    id: Name
    name: Annotated[Name, Field(validation_alias="id", exclude=True)]
    namespace: Name = Field(DEFAULT_NAMESPACE, exclude=True)


class Project(Document):
    pass


class DatasetChange(Described):
    files_url: Url | None = None
    format: str | None = None
    hf_endpoint: Annotated[Url, Field(pattern=r"^[^@]*$")] | None = None
    limit: NonNegativeCount | None = None
    split: str | None = None


class NewDataset(NewEntity, DatasetChange):
    files_url: Url


class Dataset(Document, DatasetChange):
    id: str = Field(default_factory=lambda: new_id("dataset"))
    files_url: Url


class ModelSpec(ApiModel):
    num_parameters: NonNegativeCount
    context_size: NonNegativeCount
    num_virtual_tokens: NonNegativeCount
    is_chat: bool


class Artifact(ApiModel):
    files_url: Url
    status: Literal["created", "upload_failed", "upload_completed"]
    backend_engine: Literal["nemo", "trt_llm", "vllm", "faster_transformer", "hugging_face"] | None = None
    precision: Precision | None = None
    gpu_arch: str | None = None
    tensor_parallelism: NonNegativeCount | None = None


class LoraData(ApiModel):
    alpha: int
    apply_lora_to_mlp: bool
    apply_lora_to_output: bool


class PTuningData(ApiModel):
    token_embeddings: list[list[float]]


class Peft(ApiModel):
    finetuning_type: FinetuningType
    lora: LoraData | None = None
    p_tuning: PTuningData | None = None


class ApiEndpoint(ApiModel):
    """A model's external endpoint. It is never called, so its `api_key` is not kept."""

    url: Url
    model_id: str
    format: Literal["nim", "openai", "lama_stack"] | None = None  # NVIDIA's spelling


class InferenceParams(ApiModel):
    max_tokens: int | None = None
    stop: list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None


class ReasoningParams(ApiModel):
    effort: str | None = None
    end_token: str | None = None
    include_if_not_finished: bool | None = None


class Prompt(ApiModel):
    system_prompt: str | None = None
    system_prompt_template: str | None = None
    icl_few_shot_examples: str | None = None
    inference_params: InferenceParams | None = None
    reasoning_params: ReasoningParams | None = None


class Guardrails(Described):
    name: str | None = None
    namespace: str | None = None
    files_url: Url | None = None
    schema_version: str | None = None
    created_at: datetime | None = None
    updated_at: datetime | None = None
    data: None = None

    @field_validator("data", mode="before")
    @classmethod
    def _by_reference(cls, data: Any) -> None:
        if data is not None:
            raise ValueError("this server runs no guardrails; name a configuration by its files_url or name instead")


def _without_keys(model: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_keys(x) if isinstance(x, dict) else x for key, x in model.items() if key != "api_key"}


class ModelChange(Described):
    schema_version: str = "1.0"
    base_model: str | Annotated[dict[str, Any], AfterValidator(_without_keys)] | None = None
    spec: ModelSpec | None = None
    artifact: Artifact | None = None
    peft: Peft | None = None
    prompt: Prompt | None = None
    api_endpoint: ApiEndpoint | None = None
    guardrails: Guardrails | None = None
    model_providers: list[str] | None = None


class NewModel(NewEntity, ModelChange):
    pass


class Model(Document, ModelChange):
    """A model. It also has the fields of OpenAI's model list, since both lists are at `/v1/models`."""

    id: str = ""
    object: str = "model"
    created: int = 0
    owned_by: str = ""

    def json_body(self) -> dict[str, Any]:
        return for_openai(super().json_body())


def for_openai(model: Mapping[str, Any]) -> dict[str, Any]:
    """Add OpenAI's fields.

    Clients chat as soon as an `id` equals their job's `output_model`, so a model without files gets another.
    """
    namespace, status = model.get("namespace") or DEFAULT_NAMESPACE, (model.get("artifact") or {}).get("status")
    made = datetime.fromisoformat(model.get("created_at") or "1970-01-01")
    return {
        **model,
        "id": f"{namespace}/{model['name']}" + ("" if status in (None, "upload_completed") else f" ({status})"),
        "object": "model",
        "created": int(made.replace(tzinfo=made.tzinfo or UTC).timestamp()),
        "owned_by": namespace,
    }


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except OverflowError:
        raise ValueError("the time is out of range") from None


def _end_of_day(text: Any) -> Any:
    return datetime.combine(date.fromisoformat(text), time.max) if re.fullmatch(r"\d{4}-\d\d-\d\d", str(text)) else text


Start = Annotated[datetime, AfterValidator(_in_utc)]
End = Annotated[Start, BeforeValidator(_end_of_day)]
_BOUNDS: dict[str, TypeAdapter[datetime]] = {"start": TypeAdapter(Start), "end": TypeAdapter(End)}


def _search_condition(fields: Collection[str], parameter: str, values: list[str]) -> Condition:
    """Translate `search[FIELD]...=TERM` into a case-insensitive substring match, or a time range.

    Any value may match, and so may any of its comma-separated terms.
    """
    path = re.findall(r"\[(.*?)\]", parameter)
    if not _PARAMETER.fullmatch(parameter) or path[0] not in fields:
        raise Invalid(f"Search with search[FIELD] or search[FIELD][KEY]: {', '.join(fields)}.", "query", parameter)
    if path[0] in ("created_at", "updated_at"):
        return _in_range(parameter, path, values[-1])
    terms = [term for value in values for term in value.split(",") if term] or [""]
    if len(terms) > _MAX_TERMS or max(map(len, terms)) > 1000:
        raise Invalid(f"A search may have {_MAX_TERMS} terms of 1,000 characters.", "query", parameter)
    text = _text(*path)
    spellings = {spelling for term in terms for spelling in (term, json.dumps(term)[1:-1])}  # an object is JSON text
    truths = [digit for word, digit in (("true", "1"), ("false", "0")) if word in terms]  # as SQLite gives them
    return or_(*(text.icontains(spelling, autoescape=True) for spelling in spellings), *map(text.like, truths))


def _in_range(parameter: str, path: list[str], value: str) -> Condition:
    if len(path) != 2 or path[1] not in _BOUNDS:
        raise Invalid(f"Give search[{path[0]}][start] or search[{path[0]}][end].", "query", parameter)
    try:
        moment = _BOUNDS[path[1]].validate_python(value)
    except ValidationError as error:
        raise Invalid(error.errors()[0]["msg"], "query", parameter) from None
    return _columns[path[0]] >= moment if path[1] == "start" else _columns[path[0]] <= moment


class EntityKind:
    """How one kind of entity is stored, created, changed and listed. The options are those of `Listing`."""

    def __init__(
        self, model: type[Document], new: type, change: type, filters: Mapping[str, Filter], **options: Any
    ) -> None:
        self.stored: DocumentTable[Any] = DocumentTable(model.__name__.lower(), model)
        self.new, self.change = new, change  # the schemas of POST and PATCH
        self.has_namespace = model is not Namespace
        self.route = f"/v1/{self.stored.kind}s"
        common = {f"filter[{name}]": equal(_columns[name]) for name in ("name", "namespace", "project")}
        sorts = {name: _columns[name] for name in ("created_at", "updated_at", "name")}
        searching = partial(_search_condition, sorted({"id", *model.model_fields}))
        self.listing = Listing({**common, **filters}, sorts, search=searching, **options)


def _text(*path: str) -> ColumnElement[str]:
    return _columns.body[path].as_string()


def _whether(found: ColumnElement[Any]) -> Filter:
    return Filter(bool, lambda wanted: found if wanted else ~found)


# The base model's name, with any namespace. It is stored either as a name or as an object.
_base_namespace = func.coalesce(_text("base_model", "namespace") + "/", "")
_base_model = func.coalesce(_base_namespace + _text("base_model", "name"), _text("base_model"))
_MODEL_FILTERS = {
    "filter[base_model]": Filter(str, lambda name: _base_model.in_([name, qualified(name)])),
    "filter[base_model][name]": Filter(
        str, lambda name: func.substr("/" + _base_model, func.length(_base_model) - len(name) + 1) == f"/{name}"
    ),
    "filter[peft]": _whether(_text("peft").is_not(None)),
    "filter[peft][lora]": _whether(func.coalesce(_text("peft", "finetuning_type"), "") == "lora"),
    "filter[prompt]": _whether(_text("prompt").is_not(None)),
    "filter[created_at][gte]": Filter(Start, lambda moment: _columns.created_at >= moment),
    "filter[created_at][lte]": Filter(End, lambda moment: _columns.created_at <= moment),
}

NAMESPACES = EntityKind(Namespace, NewNamespace, Described, {"filter[namespace]": equal(_columns.name)})
PROJECTS = EntityKind(Project, NewEntity, Described, {})
DATASETS = EntityKind(Dataset, NewDataset, DatasetChange, {})
# OpenAI's clients read one page, and look there for the model that they have just trained.
MODELS = EntityKind(Model, NewModel, ModelChange, _MODEL_FILTERS, page_size=1000, descending=True)
KINDS = (NAMESPACES, PROJECTS, DATASETS, MODELS)


@dataclass
class LocalEntityStore:
    database: Database

    def dataset(self, name: str) -> dict[str, Any]:
        return self.get(DATASETS, name)

    def model(self, name: str) -> dict[str, Any]:
        return self.get(MODELS, name)

    def register(self, model: Mapping[str, Any]) -> None:
        new = _checked(MODELS, model)
        with self.database.write() as connection:
            if not (old := MODELS.stored.find(connection, new.full_name)):
                MODELS.stored.add(connection, new)
                return
            new = new.model_copy(update={"created_at": old.created_at, "updated_at": old.updated_at})
            if new.json_body() != old.json_body():
                MODELS.stored.replace(connection, new)

    def unregister(self, name: str) -> None:
        with suppress(NotFound), self.database.write() as connection:
            MODELS.stored.remove(connection, name)

    def get(self, kind: EntityKind, name: str) -> dict[str, Any]:
        with self.database.read() as connection:
            return kind.stored.get(connection, name).json_body()


def _checked(kind: EntityKind, fields: Mapping[str, Any]) -> Document:
    try:
        return kind.stored.model.model_validate(dict(fields))
    except ValidationError as error:
        first = error.errors()[0]
        raise Invalid(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", "body", *first["loc"]) from None


class EntityStore(Protocol):
    """What the service needs from an Entity Store.

    Every method raises `Unavailable` while the store is unreachable. Names are `NAMESPACE/NAME`, and objects are the
    JSON of NVIDIA's API.
    """

    def dataset(self, name: str) -> dict[str, Any]:
        """Return the dataset, or raise `NotFound`."""

    def model(self, name: str) -> dict[str, Any]:
        """Return the model, or raise `NotFound`."""

    def register(self, model: Mapping[str, Any]) -> None:
        """Add the model, or replace the one of its name. Safe to repeat."""

    def unregister(self, name: str) -> None:
        """Remove the model, if it is there."""


class Deleted(BaseModel):
    id: str
    message: str
    deleted_at: datetime


def entity_router(store: LocalEntityStore) -> APIRouter:
    routes = APIRouter(tags=["Entity Store"])
    for kind in KINDS:
        _add_routes(routes, kind, store)

    @routes.get(MODELS.route + "/{name}", include_in_schema=False)
    def get_model_of_default_namespace(name: Name) -> Response:
        return JSONResponse(store.get(MODELS, name))

    return routes


def _add_routes(routes: APIRouter, kind: EntityKind, store: LocalEntityStore) -> None:
    word, model = kind.stored.kind, kind.stored.model
    item = kind.route + ("/{namespace}/{name}" if kind.has_namespace else "/{name}")
    # FastAPI reads these types from the annotations below. They vary with the kind, so mypy cannot know them.
    Named: Any = Annotated[str, Depends(full_name)] if kind.has_namespace else Name
    New: Any = kind.new
    Change: Any = kind.change
    page: Any = Page

    @routes.post(kind.route, response_model=model, name=f"create_{word}")
    def create(body: New) -> Response:
        made, own_id = now(), new_id(word)
        fields = {"id": own_id, "name": own_id, **body.json_body(), "created_at": made, "updated_at": made}
        with store.database.write() as connection:
            return JSONResponse(kind.stored.add(connection, _checked(kind, fields)).json_body())

    @routes.get(kind.route, response_model=page[model], name=f"list_{word}s", openapi_extra=kind.listing.openapi)
    def list_page(request: Request) -> Response:
        with store.database.read() as connection:
            return JSONResponse(kind.stored.page(connection, kind.listing.parse(request)))

    @routes.get(item, response_model=model, name=f"get_{word}")
    def get(name: Named) -> Response:
        return JSONResponse(store.get(kind, name))

    @routes.patch(item, response_model=model, name=f"change_{word}")
    def change(name: Named, body: Change) -> Response:
        """Replace each given field whole. Null clears a field."""
        with store.database.write() as connection:
            fields = kind.stored.get(connection, name).json_body() | body.model_dump(mode="json", exclude_unset=True)
            return JSONResponse(kind.stored.replace(connection, _checked(kind, fields)).json_body())

    @routes.delete(item, name=f"delete_{word}")
    def delete(name: Named) -> Deleted:
        """Delete only this record, and neither its files nor anything that names it."""
        with store.database.write() as connection:
            gone = kind.stored.remove(connection, name)
        own_id = gone.id if kind is DATASETS else name
        return Deleted(id=own_id, message="Resource deleted successfully.", deleted_at=now())
