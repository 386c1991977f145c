"""Clients of an Entity Store and a Data Store that run elsewhere. Their addresses never come from a request.

huggingface_hub cannot be the Data Store's client. It holds a whole commit in memory, sends large files only by Xet,
which no Data Store has, and calls no server at all under HF_HUB_OFFLINE.
"""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import httpx2
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from tunewright.errors import SpecError
from tunewright.runs import atomic
from tunewright.service.api import DEFAULT_NAMESPACE, Conflict, FullName, Invalid, NotFound, Unavailable
from tunewright.service.datastore import (
    COMMIT_ID,
    MAX_FILES,
    DamagedFile,
    Digests,
    Location,
    TooManyFiles,
    check_tree,
    checked_path,
    files_to_publish,
    first_damaged,
    folders_of,
    sha256_of,
)
from tunewright.service.entities import DATASETS, KINDS, MODELS, EntityKind, ModelChange, for_openai

_FULL_NAME = TypeAdapter[str](FullName)
_CHUNK = 3 * 2**18  # a whole number of base64's groups
_PREUPLOAD_BATCH = 250
_SHA256 = re.compile("(?:sha256:)?([0-9a-f]{64})")
_COMMIT_TIMEOUT = 600  # seconds that a store may take over a commit
_LFS = dict.fromkeys(("accept", "content-type"), "application/vnd.git-lfs+json")
_NDJSON = {"content-type": "application/x-ndjson"}
Reply = TypeVar("Reply")
FORWARDED = "x-tunewright-forwarded"


class _StoreClient:
    """An HTTP client that sends a store its credentials, and turns its errors into ours."""

    kind: str  # as messages name the store

    def __init__(self, url: str) -> None:
        address = _parse_store_url(self.kind, url)
        self._root = str(address.copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1/hf").removesuffix("/v1")
        self.name = f"{self.kind} at {self._root}"
        self._headers, self._secrets = {FORWARDED: "1"}, []
        if address.username and address.password:
            pair = base64.b64encode(f"{address.username}:{address.password}".encode()).decode()
            self._headers["authorization"], self._secrets = f"Basic {pair}", [pair, address.password]
        elif token := address.username or address.password:
            self._headers["authorization"], self._secrets = f"Bearer {token}", [token]
        if not all(text.isascii() and text.isprintable() and text == text.strip() for text in self._headers.values()):
            raise SpecError(f"The token in the {self.kind}'s URL holds a character that cannot be sent in a header.")
        self._client = httpx2.Client(timeout=httpx2.Timeout(20, connect=5))

    def close(self) -> None:
        self._client.close()

    def call(self, method: str, route: str, **options: Any) -> httpx2.Response:
        with self.stream(method, route, **options) as response:
            response.read()
        return response

    @contextmanager
    def stream(self, method: str, route: str, allow: Collection[int] = (), **options: Any) -> Iterator[httpx2.Response]:
        """Send a request to a path, or to a URL that the store gave. Credentials go only to the store itself.

        `allow` lists the statuses that are not errors, and the other options are httpx's.
        """
        url = self._root + route if route.startswith("/") else route
        sent = httpx2.Headers(self._headers if url.startswith(f"{self._root}/") else {})
        sent.update(options.pop("headers", {}))
        try:
            with self._client.stream(method, url, headers=sent, **options) as response:
                if not (response.is_success or response.status_code in allow):
                    raise self._error_of(response)
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Unavailable(f"The {self.name} is not answering ({type(error).__name__}).") from None

    def read(self, response: httpx2.Response, shape: type[Reply]) -> Reply:
        try:
            return TypeAdapter(shape).validate_json(response.content)
        except ValueError:
            raise self.bad_reply() from None

    def bad_reply(self) -> Unavailable:
        return Unavailable(f"The {self.name} gave a reply that such a store would not. Check its address.")

    def _error_of(self, response: httpx2.Response) -> Exception:
        status, said = response.status_code, ""
        if status in (401, 403):
            return Unavailable(f"The {self.name} refuses this server ({status}). Check the credentials in its URL.")
        response.read()
        with suppress(ValueError, LookupError, TypeError):
            detail = response.json().get("detail") or response.json()["error"] if response.content[:1] == b"{" else ""
            said = str(detail[0]["msg"] if isinstance(detail, list) else detail)
        for secret in self._secrets:
            said = said.replace(secret, "***")
        text = f"The {self.name} answered {status}. {''.join(filter(str.isprintable, said[:500]))}".strip()
        kinds = {400: Invalid, 404: NotFound, 409: Conflict, 413: Invalid, 422: Invalid}
        return kinds.get(status, Unavailable)(text)


def _parse_store_url(kind: str, url: str) -> httpx2.URL:
    """Parse the URL strictly, since a / or ? in a password would move part of it into the path, which messages show."""
    with suppress(httpx2.InvalidURL, ValueError):
        address = httpx2.URL(url.strip())
        is_plain = not (address.query or address.fragment or "@" in address.path) and (address.port or 0) < 2**16
        if address.scheme in ("http", "https") and address.host and is_plain:
            return address
    raise SpecError(
        f"The {kind} must be http(s)://[USER:PASSWORD@]HOST[:PORT][/PATH], with a password percent-encoded."
    )


class ExternalEntityStore(_StoreClient):
    kind = "Entity Store"

    def dataset(self, name: str) -> dict[str, Any]:
        return self.read(self.call("GET", _item_route(DATASETS, name)), dict[str, Any])

    def model(self, name: str) -> dict[str, Any]:
        return self.read(self.call("GET", _item_route(MODELS, name)), dict[str, Any])

    def register(self, model: Mapping[str, Any]) -> None:
        namespace = model.get("namespace") or DEFAULT_NAMESPACE
        name = f"{namespace}/{model['name']}"
        try:
            old = self.model(name)
        except NotFound:
            self.call("POST", "/v1/namespaces", json={"id": namespace}, allow=(409, 422))
            if self.call("POST", MODELS.route, json=dict(model), allow=(409,)).is_success:
                return
            old = self.model(name)
        fields = ModelChange.model_fields.keys() - {"schema_version"}
        if change := {field: model.get(field) for field in fields if model.get(field) != old.get(field)}:
            self.call("PATCH", _item_route(MODELS, name), json=change)

    def unregister(self, name: str) -> None:
        self.call("DELETE", _item_route(MODELS, name), allow=(404,))

    def forwarding_routes(self) -> APIRouter:
        """Proxy to the store, since NVIDIA's SDK has one address for Customizer and the Entity Store."""
        router = APIRouter(include_in_schema=False)
        for kind in KINDS:
            self._add_route(router, kind)
        return router

    def _add_route(self, router: APIRouter, kind: EntityKind) -> None:
        @router.api_route(kind.route, methods=["GET", "POST"])
        @router.api_route(kind.route + "/{name:path}", methods=["GET", "PATCH", "DELETE"])
        async def forward(request: Request) -> Response:
            if FORWARDED in request.headers:
                raise HTTPException(421, f"This server has no Entity Store of its own. Use the {self.name}.")
            return await run_in_threadpool(self._forward, kind, request, await request.body())

    def _forward(self, kind: EntityKind, request: Request, body: bytes) -> Response:
        name, query = request.path_params.get("name"), request.query_params.multi_items()
        is_list = name is None and request.method == "GET"
        if is_list and kind is MODELS and "sort" not in request.query_params:
            query.append(("sort", "-created_at"))
        route = (kind.route if name is None else _item_route(kind, name)) + (f"?{urlencode(query)}" if query else "")
        reply = self.call(request.method, route, content=body or None, headers={"content-type": "application/json"})
        found = self.read(reply, dict[str, Any])
        try:
            if kind is MODELS and request.method != "DELETE":
                found = found | {"data": list(map(_public_model, found["data"]))} if is_list else _public_model(found)
            return JSONResponse(found)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self.bad_reply() from None


def _item_route(kind: EntityKind, name: str) -> str:
    """Return an entity's route. The name is validated, so that it cannot lead to any other route."""
    try:
        full_name = _FULL_NAME.validate_python(name)
    except ValidationError:
        raise NotFound(f"There is no {kind.stored.kind} {name[:200]!r}.") from None
    return f"{kind.route}/{full_name if kind.has_namespace else full_name.partition('/')[2]}"


def _public_model(model: dict[str, Any]) -> dict[str, Any]:
    (model.get("api_endpoint") or {}).pop("api_key", None)
    return for_openai(model)


class _Entry(BaseModel):
    type: str
    path: str
    oid: str | None = Field(None, validation_alias=AliasChoices(AliasPath("lfs", "oid"), "oid"))  # LFS's, or else Git's

    @property
    def sha256(self) -> str | None:
        """The file's SHA-256, if the store gives one. Git's own id is a SHA-1 of other bytes."""
        found = _SHA256.fullmatch(self.oid or "")
        return found[1] if found else None


class _Sibling(BaseModel):
    rfilename: str


class _Revision(BaseModel):
    sha: Annotated[str, Field(pattern=f"^{COMMIT_ID.pattern}$")]
    siblings: list[_Sibling] | None = None


class _UploadMode(BaseModel):
    path: str
    mode: str = Field(alias="uploadMode")


class _UploadModes(BaseModel):
    files: list[_UploadMode]


class _Action(BaseModel):
    href: str
    header: dict[str, str] | None = None


class _LfsObject(BaseModel):
    actions: dict[str, _Action] | None = None  # none if the store has it already
    error: Any = None


class _LfsBatch(BaseModel):
    objects: tuple[_LfsObject]


class ExternalDataStore(_StoreClient):
    kind = "Data Store"

    def pin(self, files_url: str) -> str:
        location = Location.parse(files_url)
        commit, paths = self._revision(location)
        location.select(paths)
        return str(replace(location, revision=commit))

    def fetch(self, pinned_url: str, folder: Path) -> None:
        location = Location.parse(pinned_url)
        commit, paths = self._revision(location)
        with atomic.new_folder(folder) as draft:
            for path, name in location.select(paths).items():
                route = f"/v1/hf/{location.repository.url}/resolve/{commit}/{quote(path)}"
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with self.stream("GET", route, follow_redirects=True) as reply, (draft / name).open("wb") as file:
                    file.writelines(reply.iter_bytes(_CHUNK))
                if first_damaged(draft, {name: paths[path]}):
                    raise DamagedFile(pinned_url, name)

    def digests(self, pinned_url: str) -> Digests:
        location = Location.parse(pinned_url)
        _, paths = self._revision(location)
        return {name: paths[path] for path, name in location.select(paths).items()}

    def check(self, pinned_url: str) -> None:
        """Do nothing, since an external store looks after its own disks."""

    def publish(self, folder: Path, files_url: str) -> None:
        location = Location.parse(files_url)
        files, repository = files_to_publish(folder, location), location.repository
        self.call("POST", "/v1/datastore/namespaces", data={"namespace": repository.namespace}, allow=(409, 422))
        wanted = {"organization": repository.namespace, "name": repository.name, "type": repository.kind[:-1]}
        self.call("POST", "/v1/hf/api/repos/create", json=wanted, allow=(409,))
        self.call("POST", _route(location, "branch"), json={}, allow=(409,))
        lines: list[Iterable[bytes]] = [_line("header", summary="Publish", description="")]
        large = self._wanted_by_lfs(location, files)
        for path, file in files.items():
            if path in large:
                lines.append(_line("lfsFile", path=path, **self._send_lfs(location, file)))
            else:
                lines.append(_file_line(path, file))
        commit = chain.from_iterable(lines)
        self.call("POST", _route(location, "commit"), content=commit, headers=_NDJSON, timeout=_COMMIT_TIMEOUT)

    def _revision(self, location: Location) -> tuple[str, Digests]:
        """Return a revision's commit and files. A store may truncate `siblings`, so that is only a check."""
        found = self.read(self.call("GET", _route(location, "revision")), _Revision)
        try:
            paths = self._tree(replace(location, revision=found.sha))
            check_tree(paths)
            if missing := {sibling.rfilename for sibling in found.siblings or ()} - paths.keys():
                raise Invalid(f"The store's list of its files leaves out {min(missing)[:200]!r}.")
        except Invalid as error:
            raise Invalid(f"{location} in the {self.name} cannot be used. {error.message}") from None
        return found.sha, paths

    def _tree(self, location: Location) -> Digests:
        """List the files on every page. A store that does not list recursively is asked for each folder."""
        files, folders, asked = dict[str, str | None](), set[str](), set[str]()
        pending = [f"{_route(location, 'tree')}?recursive=true"]
        while pending:
            if (route := pending.pop()) in asked or len(asked) > MAX_FILES:
                raise self.bad_reply()
            asked.add(route)
            reply = self.call("GET", route)
            for entry in self.read(reply, list[_Entry]):
                if entry.type == "directory":
                    folders.add(checked_path(entry.path))
                else:
                    files[checked_path(entry.path)] = entry.sha256
            if len(files) > MAX_FILES:
                raise TooManyFiles
            if following := reply.links.get("next", {}).get("url"):
                # Only its query is taken, since a store behind a proxy may not know its own address.
                pending.append(f"{route.partition('?')[0]}?{urlsplit(following).query}")
            elif not pending:
                unlisted = folders - {folder for path in (*files, *folders) for folder in folders_of(path)}
                routes = (f"{_route(location, 'tree')}/{quote(folder)}?recursive=true" for folder in sorted(unlisted))
                pending = [route for route in routes if route not in asked]
        return files

    def _wanted_by_lfs(self, location: Location, files: Mapping[str, Path]) -> set[str]:
        paths, large = list(files), set[str]()
        for first in range(0, len(paths), _PREUPLOAD_BATCH):
            pending = [_preupload_entry(path, files[path]) for path in paths[first : first + _PREUPLOAD_BATCH]]
            reply = self.call("POST", _route(location, "preupload"), json={"files": pending})
            large.update(file.path for file in self.read(reply, _UploadModes).files if file.mode == "lfs")
        return large

    def _send_lfs(self, location: Location, file: Path) -> dict[str, Any]:
        """Upload a file by Git LFS's basic transfer, and return its pointer."""
        pointer = {"oid": sha256_of(file), "size": file.stat().st_size}
        batch = {"operation": "upload", "transfers": ["basic"], "objects": [pointer], "hash_algo": "sha256"}
        route = f"/v1/hf/{location.repository.url}.git/info/lfs/objects/batch"
        (answer,) = self.read(self.call("POST", route, json=batch, headers=_LFS), _LfsBatch).objects
        if answer.error:
            raise Invalid(f"The {self.name} will not take {file.name}: {answer.error!r:.300}")
        if upload := (answer.actions or {}).get("upload"):
            headers = {"content-length": str(pointer["size"]), **(upload.header or {})}
            self.call("PUT", upload.href, content=_chunks(file), headers=headers, timeout=_COMMIT_TIMEOUT)
        if verify := (answer.actions or {}).get("verify"):
            self.call("POST", verify.href, json=pointer, headers=_LFS | (verify.header or {}), timeout=_COMMIT_TIMEOUT)
        return {"algo": "sha256", **pointer}


def _route(location: Location, verb: str) -> str:
    return f"/v1/hf/api/{location.repository.key}/{verb}/{location.revision}"


def _preupload_entry(path: str, file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {"path": path, "size": file.stat().st_size, "sample": base64.b64encode(stream.read(512)).decode()}


def _line(key: str, **value: Any) -> list[bytes]:
    return [json.dumps({"key": key, "value": value}).encode() + b"\n"]


def _file_line(path: str, file: Path) -> Iterator[bytes]:
    start, _, end = _line("file", path=path, encoding="base64", content="")[0].rpartition(b'"')
    yield start
    yield from map(base64.b64encode, _chunks(file))
    yield b'"' + end


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk
