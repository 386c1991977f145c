"""What all of the service's routes share: base models, error responses and paginated lists.

The shapes follow NeMo Customizer's API, so that NVIDIA's SDK and other existing clients can read them.
"""

import json
import logging
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, TypeVar

from base58 import b58encode
from fastapi import Depends, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from sqlalchemy import ColumnElement, Connection, Row, Select, exc, func, select, tuple_
from starlette.requests import ClientDisconnect

from tunewright.errors import TunewrightError, Unanswered, is_disk_full

DEFAULT_NAMESPACE = "default"
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,199}"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_MAX_JSON_DEPTH = 64
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
_NO_RETRY = {"x-should-retry": "false"}  # NVIDIA's SDK would otherwise ask twice more
FULL_DISK = "The server's disk is full. What was stored before is intact; free some space and try again."
_log = logging.getLogger("tunewright")
# A client may send these back in an object that it has read.
_SERVER_SET_FIELDS = {"id", "created_at", "updated_at", "status", "schema_version", "model_type"}
HANDLED_ERRORS = (RequestValidationError, TunewrightError, OSError, exc.SQLAlchemyError, ClientDisconnect)
Item = TypeVar("Item")
Condition = ColumnElement[bool]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**31)]
_PAGE = TypeAdapter[int](Annotated[int, Field(ge=1, lt=2**31)])
_PAGE_SIZE = TypeAdapter[int](Annotated[int, Field(ge=1, le=1000)])


def new_id(prefix: str) -> str:
    return f"{prefix}-{b58encode(uuid.uuid4().bytes).decode()}"


def now() -> datetime:
    """Return the time in UTC without a time zone, as NVIDIA's API gives it."""
    return datetime.now(UTC).replace(tzinfo=None)


def one_or_many(given: Any) -> Any:
    """Let a field that is a list of strings be given as one string."""
    return [given] if isinstance(given, str) else given


def qualified(name: str) -> str:
    """Return `NAMESPACE/NAME`, adding the default namespace if the name has none."""
    return name if "/" in name else f"{DEFAULT_NAMESPACE}/{name}"


FullName = Annotated[str, Field(pattern=f"^({NAME}/)?{NAME}$"), AfterValidator(qualified)]


class ApiModel(BaseModel):
    """The base of request and response bodies. It accepts only JSON that both SQLite and PostgreSQL can store."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=(), hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _storable(cls, given: Any) -> Any:
        check_storable(given)
        return given

    def json_body(self) -> dict[str, Any]:
        """Return the object as JSON, without the fields that are None."""
        return self.model_dump(mode="json", exclude_none=True, by_alias=True)


class Ownership(ApiModel):
    created_by: str | None = None
    updated_by: str | None = None
    access_policies: dict[str, str] | None = None


class Described(ApiModel):
    """The descriptive fields that a user may set on any object."""

    description: str | None = None
    project: Annotated[str, Field(max_length=400)] | None = None
    custom_fields: dict[str, Any] | None = None
    ownership: Ownership | None = None


class Document(Described):
    """A stored object that is identified by its namespace and name."""

    name: Name
    namespace: Name = DEFAULT_NAMESPACE
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"


def check_storable(value: Any, depth: int = 0) -> None:
    """Raise `ValueError` for JSON that a database would reject."""
    if depth > _MAX_JSON_DEPTH:
        raise ValueError(f"JSON may be nested at most {_MAX_JSON_DEPTH} deep")
    if isinstance(value, str) and _UNSTORABLE.search(value):
        raise ValueError("text may hold neither NUL nor half of a surrogate pair")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("numbers must be finite")
    if isinstance(value, dict | list):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            check_storable(part, depth + 1)


async def full_name(namespace: Name, name: Name) -> str:
    """Join the `{namespace}` and `{name}` of a route's path. Use it with `Depends`."""
    return f"{namespace}/{name}"


class NotFound(HTTPException):
    def __init__(self, detail: str) -> None:
        super().__init__(404, detail)


class Conflict(HTTPException):
    def __init__(self, detail: str) -> None:
        super().__init__(409, detail, _NO_RETRY)


class Unavailable(HTTPException):
    """Something that the server depends on is temporarily unreachable."""

    def __init__(self, detail: str) -> None:
        super().__init__(503, detail, {"retry-after": "5"})


class Invalid(HTTPException):
    """A 422 response in the shape of FastAPI's validation errors."""

    def __init__(self, message: str, *place: str | int) -> None:
        """`place` locates the fault in the request, such as "body", "dataset"."""
        super().__init__(422, [{"loc": list(place or ["body"]), "msg": message, "type": "value_error"}])
        self.message = message


def error_response(status: int, detail: Any, headers: Mapping[str, str] | None = None) -> Response:
    """Return a JSON error. It is ASCII, because the detail may quote text that is not valid Unicode."""
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


def describe_error(error: BaseException) -> str:
    """Return a message for a log or a job's status. A database's own is not used, as it may quote user data."""
    if is_full_disk(error):
        return FULL_DISK
    if isinstance(error, exc.SQLAlchemyError):
        return "The database is not answering. What was stored before is intact, and the service will reconnect."
    if isinstance(error, HTTPException):
        return error.message if isinstance(error, Invalid) else error.detail
    return str(error)


def is_full_disk(error: BaseException) -> bool:
    """Return whether the server's disk, or the database's, is full."""
    return is_disk_full(error) or (isinstance(error, exc.DBAPIError) and "No space left" in str(error.orig))


def is_transient(error: BaseException) -> bool:
    """Return whether the work that raised this error may succeed if it is retried later."""
    away = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError, Unavailable, Unanswered)
    return isinstance(error, away) or is_full_disk(error)


def is_expected(error: BaseException) -> bool:
    """Return whether the error's message explains it, so that a log needs no traceback."""
    return is_transient(error) or isinstance(error, TunewrightError | HTTPException)


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # its input is not echoed, since that may contain a key
        problems = [{key: problem[key] for key in ("loc", "msg", "type")} for problem in error.errors()[:20]]
        return error_response(422, problems)
    if is_full_disk(error):
        return error_response(507, describe_error(error), _NO_RETRY)
    if is_transient(error):
        return error_response(503, describe_error(error), {"retry-after": "5"})
    if isinstance(error, TunewrightError):
        return error_response(422, Invalid(str(error)).detail)
    if isinstance(error, ClientDisconnect):
        return error_response(400, "The request broke off.")
    _log.error(f"{request.method} {request.url.path!r} failed.", exc_info=error)
    return error_response(500, "The server failed. Its log has the cause.")


async def _raw_body(request: Request) -> Any:
    try:
        return await request.json()
    except (ValueError, RecursionError):  # the route refuses it
        return None


RawBody = Annotated[Any, Depends(_raw_body)]


def unknown_field_warnings(sent: Any, read: BaseModel) -> list[str]:
    """Warn of the request's keys that the model did not read. They are not errors, as clients add their own."""
    keys = list(_unknown_fields(sent, read, ""))
    return [f"Ignored, since there is no such field: {', '.join(keys)[:1000]}."] if keys else []


def _unknown_fields(sent: Any, read: Any, prefix: str) -> Iterator[str]:
    if isinstance(sent, list) and isinstance(read, list):
        for one, other in zip(sent, read, strict=False):
            yield from _unknown_fields(one, other, prefix)
    elif isinstance(sent, dict) and isinstance(read, BaseModel):
        known = {field.alias or name: name for name, field in type(read).model_fields.items()}
        if read.model_config.get("validate_by_name"):
            known |= {name: name for name in known.values()}
        for key, value in sent.items():
            if key in known:
                yield from _unknown_fields(value, getattr(read, known[key]), f"{prefix}{key}.")
            elif value is not None and key not in {*_SERVER_SET_FIELDS, *(read.model_extra or ())}:
                yield prefix + key


class Pagination(BaseModel):
    page: int
    page_size: int
    current_page_size: int
    total_pages: int
    total_results: int


class Page(BaseModel, Generic[Item]):
    """The schema of a list, for the OpenAPI document only. Responses are built directly from stored JSON."""

    object: str = "list"
    data: list[Item]
    pagination: Pagination
    sort: str
    filter: dict[str, Any] | None = None
    search: dict[str, Any] | None = None


class Filter:
    """A query parameter's type, and the function that turns its value into a SQL condition."""

    def __init__(self, kind: Any, condition: Callable[[Any], Condition]) -> None:
        self.kind = TypeAdapter[Any](kind)
        self.condition = condition


def equal(column: ColumnElement[Any], kind: Any = str) -> Filter:
    return Filter(kind, lambda value: column == value)


@dataclass(frozen=True)
class ListQuery:
    """A parsed request for one page of a list."""

    page: int
    page_size: int
    sort: str
    order: ColumnElement[Any]
    conditions: list[Condition] = field(default_factory=list)
    echo: dict[str, Any] = field(default_factory=dict)

    def rows(
        self, connection: Connection, statement: Select[Any], key: Sequence[ColumnElement[Any]]
    ) -> tuple[Sequence[Row[Any]], int]:
        """Return the page's rows and the total count. Only keys are counted and skipped, so an index can do both."""
        keys = statement.with_only_columns(*key).where(*self.conditions)
        total = connection.execute(select(func.count()).select_from(keys.subquery())).scalar_one()
        if (start := (self.page - 1) * self.page_size) >= total:
            return [], total
        order = [column.desc() if self.sort.startswith("-") else column for column in (self.order, *key)]
        chosen = keys.order_by(*order).offset(start).limit(self.page_size).correlate(None)
        return connection.execute(statement.where(tuple_(*key).in_(chosen)).order_by(*order)).all(), total

    def reply(self, items: list[dict[str, Any]], total: int) -> dict[str, Any]:
        pagination = {
            "page": self.page,
            "page_size": self.page_size,
            "current_page_size": len(items),
            "total_pages": math.ceil(total / self.page_size),
            "total_results": total,
        }
        return {"object": "list", "data": items, "pagination": pagination, "sort": self.sort, **self.echo}


@dataclass(frozen=True, eq=False)
class Listing:
    """The filters and sort orders that a list route accepts.

    `filters` has keys such as `filter[peft][lora]`, and the first of `sorts` is the default.
    """

    filters: Mapping[str, Filter]
    sorts: Mapping[str, ColumnElement[Any]]
    page_size: int = 10
    descending: bool = False  # by default
    search: Callable[[str, list[str]], Condition] | None = None  # from a `search...` parameter's name and values

    def parse(self, request: Request) -> ListQuery:
        given = request.query_params
        sort = given.get("sort") or "-" * self.descending + next(iter(self.sorts))
        if (order := self.sorts.get(sort.removeprefix("-"))) is None:
            raise Invalid(f"Sort by one of {', '.join(self.sorts)}; a - before it reverses.", "query", "sort")
        page = _parse_parameter(_PAGE, "page", given.get("page") or "1")
        page_size = _parse_parameter(_PAGE_SIZE, "page_size", given.get("page_size") or str(self.page_size))
        query = ListQuery(page, page_size, sort, order)
        for name, text in given.items():
            if name in self.filters:
                kind = self.filters[name].kind
                query.conditions.append(self.filters[name].condition(value := _parse_parameter(kind, name, text)))
                _nest(query.echo, re.findall(r"\w+", name), kind.dump_python(value, mode="json"))
            elif self.search and name.startswith("search") and text:
                query.conditions.append(self.search(name, given.getlist(name)))
            elif name.startswith(("filter", "search")) and text:
                raise Invalid(f"This list takes {', '.join(self.filters)}.", "query", name)
        return query

    @property
    def openapi(self) -> dict[str, Any]:
        """Describe the query parameters, for a route's `openapi_extra`."""
        schemas = {
            "page": _PAGE.json_schema(),
            "page_size": _PAGE_SIZE.json_schema() | {"default": self.page_size},
            "sort": {"type": "string", "enum": [sign + name for name in self.sorts for sign in ("", "-")]},
            **{name: one.kind.json_schema() for name, one in self.filters.items()},
        }
        return {"parameters": [{"name": name, "in": "query", "schema": schema} for name, schema in schemas.items()]}


def _parse_parameter(kind: TypeAdapter[Any], name: str, text: str) -> Any:
    try:
        return kind.validate_python(text)
    except ValidationError as error:
        raise Invalid(error.errors()[0]["msg"], "query", name) from None


def _nest(tree: dict[str, Any], path: list[str], value: Any) -> None:
    for step in path[:-1]:
        if not isinstance(tree.get(step), dict):
            tree[step] = {}
        tree = tree[step]
    tree[path[-1]] = value
