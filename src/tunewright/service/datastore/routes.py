"""The built-in Data Store's routes: its namespaces, and the part of the Hugging Face hub's API that clients use.

The Data Store's namespaces are separate from the Entity Store's.
"""

import binascii
import json
import re
from collections.abc import Callable, Coroutine, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Form, HTTPException, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.routing import APIRoute

from tunewright.service.api import (
    DEFAULT_NAMESPACE,
    ApiModel,
    Conflict,
    Document,
    Invalid,
    Name,
    check_storable,
    describe_error,
    error_response,
    handle_error,
    is_transient,
)
from tunewright.service.container import ServicesDep
from tunewright.service.datastore import (
    MAIN,
    MAX_FILES,
    HubNotFound,
    Repository,
    RepositoryKind,
    RepositoryName,
    TooManyFiles,
    branch_name,
    checked_path,
    folders_of,
    local,
)
from tunewright.service.datastore.local import Blob, CommitChanges, LocalDataStore, StagingArea, namespaces

REPOSITORY = "/api/{kind}/{namespace}/{name}"
namespace_router = APIRouter(prefix="/v1/datastore/namespaces", tags=["Data Store"])
_FILE = "/{namespace}/{name}/resolve/{revision}/{path:path}"
_NOT_A_PAGE = {"x-content-type-options": "nosniff", "content-security-policy": "sandbox; default-src 'none'"}
_BATCH = 2**20  # bytes handed to a thread at once
_NDJSON = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}}

# These are for reading a commit.
_MAX_LINE_BYTES = 2**18  # without its content
_MAX_LINES = 2 * MAX_FILES + 3  # a header, and every file of a revision replaced by another
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^"\n]+|\n', re.DOTALL)  # a string, text between strings, or a line's end
_HALF_AN_ESCAPE = re.compile(rb"\\(u[0-9A-Fa-f]{0,3})?\Z")


class HubRoute(APIRoute):
    """A route that repeats an error's message in `X-Error-Message`, which huggingface_hub shows instead of `detail`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explaining(request: Request) -> Response:
            try:
                return await handle(request)
            except Exception as error:
                if isinstance(error, HTTPException):
                    response = error_response(error.status_code, error.detail, error.headers)
                elif is_transient(error):
                    response = await handle_error(request, error)
                else:
                    raise
                response.headers["x-error-message"] = describe_error(error).encode("unicode_escape").decode()[:2000]
                return response

        return explaining


async def _local_store(services: ServicesDep) -> LocalDataStore:
    assert isinstance(services.data_store, LocalDataStore)  # these routes are not mounted otherwise
    return services.data_store


Store = Annotated[LocalDataStore, Depends(_local_store)]
RepositoryInPath = Annotated[Repository, Depends()]
StartingPoint = Annotated[Name, Body(embed=True, alias="startingPoint")]


def timestamp(time: datetime) -> str:
    return f"{time.isoformat(timespec='seconds')}Z"


@namespace_router.post("", status_code=201)
@namespace_router.post("/", status_code=201, include_in_schema=False)
def create_file_namespace(store: Store, namespace: Annotated[Name, Form()]) -> dict[str, str]:
    with store.database.write() as connection:
        if namespaces.find(connection, namespace):
            raise Conflict(f"The Data Store already has the namespace {namespace}.")
        return _namespace_body(namespaces.add(connection, Document(name=namespace)))


@namespace_router.get("")
@namespace_router.get("/", include_in_schema=False)
def list_file_namespaces(store: Store) -> list[dict[str, str]]:
    with store.database.read() as connection:
        return [_namespace_body(found) for found in sorted(namespaces.all(connection), key=lambda found: found.name)]


@namespace_router.get("/{namespace}")
def get_file_namespace(store: Store, namespace: Name) -> dict[str, str]:
    with store.database.read() as connection:
        return _namespace_body(namespaces.get(connection, namespace))


@namespace_router.delete("/{namespace}")
def delete_file_namespace(store: Store, namespace: Name) -> dict[str, str]:
    """Delete a namespace, which must be empty."""
    with store.database.write() as connection:
        for kind in ("datasets", "models"):
            if held := local.repository_keys(connection, f"{kind}/{namespace}/"):
                raise Conflict(f"Delete the namespace's repositories first, such as {held[0]}.")
        return _namespace_body(namespaces.remove(connection, namespace))


def _namespace_body(namespace: Document) -> dict[str, str]:
    made = timestamp(namespace.created_at)
    return {"namespace": namespace.name, "created_at": made, "updated_at": made}


router = APIRouter(prefix="/v1/hf", tags=["Data Store"], route_class=HubRoute)


@router.get("/api/{kind}")
def list_repositories(store: Store, kind: RepositoryKind, author: Name | None = None, search: str = "") -> Response:
    with store.database.read() as connection:
        keys = local.repository_keys(connection, f"{kind}/{author}/" if author else f"{kind}/")
    names = (key.partition("/")[2] for key in keys)
    return JSONResponse([{"id": name} for name in names if search.lower() in name.lower()])


@router.get(REPOSITORY)
def describe_repository(store: Store, repository: RepositoryInPath) -> Response:
    return describe_revision(store, repository, MAIN)


@router.get(REPOSITORY + "/revision/{revision}")
def describe_revision(store: Store, repository: RepositoryInPath, revision: Name) -> Response:
    commit, tree = store.read(repository, revision)
    about = {"id": repository.id, "author": repository.namespace, "private": False, "sha": commit.id}
    siblings = [{"rfilename": path, "size": blob.size} for path, blob in tree.items()]
    return JSONResponse(about | {"lastModified": timestamp(commit.created_at), "siblings": siblings})


@router.get(REPOSITORY + "/refs")
def list_branches(store: Store, repository: RepositoryInPath) -> dict[str, Any]:
    with store.database.read() as connection:
        local.get_commit(connection, repository)
        heads = sorted(local.branch_heads(connection, repository).items())
    branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": head} for name, head in heads]
    return {"branches": branches, "tags": [], "converts": [], "pullRequests": []}


@router.get(REPOSITORY + "/commits/{revision}")
def list_commits(store: Store, repository: RepositoryInPath, revision: Name) -> list[dict[str, Any]]:
    with store.database.read() as connection:
        log = local.commit_log(connection, local.get_commit(connection, repository, revision))
    return [
        {"id": commit.id, "title": commit.summary, "message": "", "date": timestamp(commit.created_at), "authors": []}
        for commit in log
    ]


@router.get(REPOSITORY + "/tree/{revision}")
def list_files(store: Store, repository: RepositoryInPath, revision: Name, recursive: bool = False) -> Response:
    return list_folder(store, repository, revision, "", recursive)


@router.get(REPOSITORY + "/tree/{revision}/{path:path}")
def list_folder(
    store: Store, repository: RepositoryInPath, revision: Name, path: str, recursive: bool = False
) -> Response:
    commit, tree = store.read(repository, revision)
    start = f"{path.rstrip('/')}/".lstrip("/")
    inside = [
        entry
        for name, entry in _entries(tree, commit.id).items()
        if name.startswith(start) and (recursive or "/" not in name.removeprefix(start))
    ]
    if start and not inside:
        raise HubNotFound("Entry", f"hf://{repository.url}@{revision} has no folder {path!r}.")
    return JSONResponse(inside)


@router.post(REPOSITORY + "/paths-info/{revision}")
def describe_paths(
    store: Store, repository: RepositoryInPath, revision: Name, paths: Annotated[list[str], Form()]
) -> Response:
    commit, tree = store.read(repository, revision)
    entries = _entries(tree, commit.id)
    return JSONResponse([entries[path] for path in paths if path in entries])


def _add_download_route(kind: RepositoryKind, route: str, operation: str) -> None:
    @router.get(route, response_class=FileResponse, name=operation)
    @router.head(route, include_in_schema=False)
    def download(
        store: Store, namespace: Name, name: RepositoryName, revision: Name, path: str, request: Request
    ) -> Response:
        repository = Repository(kind, namespace, name)
        commit, tree = store.read(repository, revision, only=path)
        if not tree:
            missing = HubNotFound("Entry", f"hf://{repository.url}@{revision} has no file {path!r}.")
            missing.headers["x-repo-commit"] = commit.id
            raise missing
        digest = tree[path].digest
        headers = {"etag": f'"{digest}"', "x-repo-commit": commit.id, "cache-control": "no-cache", **_NOT_A_PAGE}
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        file, name = store.content(digest), path.rpartition("/")[2]
        response = FileResponse(file, 200, headers, "application/octet-stream", filename=name, stat_result=file.stat())
        response.chunk_size = 2**20
        return response


_add_download_route("datasets", f"/datasets{_FILE}", "download_dataset_file")
_add_download_route("models", _FILE, "download_model_file")


def _entries(tree: Mapping[str, Blob], commit: str) -> dict[str, dict[str, Any]]:
    """Describe the folders and then the files. A folder has no id of its own, so it gets the commit's."""
    folders = sorted({folder for path in tree for folder in folders_of(path)})
    return {path: {"type": "directory", "path": path, "size": 0, "oid": commit} for path in folders} | {
        path: {"type": "file", "path": path, "size": blob.size, "oid": blob.digest} for path, blob in tree.items()
    }


class RepositoryRequest(ApiModel):
    name: RepositoryName
    organization: Name | None = None
    type: Literal["dataset", "model"] | None = None

    @property
    def repository(self) -> Repository:
        kind: Any = f"{self.type or 'model'}s"
        return Repository(kind, self.organization or DEFAULT_NAMESPACE, self.name)


class PreuploadFile(ApiModel):
    path: str


@router.post("/api/repos/create")
def create_repository(store: Store, wanted: RepositoryRequest) -> Response:
    with store.database.write() as connection:
        is_new = local.init_repository(connection, wanted.repository)
    body = {"url": wanted.repository.url, "name": wanted.repository.id}  # `exist_ok` reads these from a 409 too
    taken = f"The repository hf://{wanted.repository.url} already exists."
    return JSONResponse(body) if is_new else JSONResponse(body | {"detail": taken, "error": taken}, 409)


@router.delete("/api/repos/delete")
def delete_repository(store: Store, unwanted: RepositoryRequest) -> dict[str, str]:
    store.remove(unwanted.repository)
    return {}


@router.post(REPOSITORY + "/branch/{branch}")
def create_branch(
    store: Store, repository: RepositoryInPath, branch: Name, start: StartingPoint = MAIN
) -> dict[str, str]:
    with store.database.write() as connection:
        origin = local.get_commit(connection, repository, start)
        if local.find_commit(connection, repository, branch_name(branch)):
            raise Conflict(f"hf://{repository.url} already has the branch {branch}.")
        local.start_branch(connection, repository, branch, origin)
    return {}


@router.delete(REPOSITORY + "/branch/{branch}")
def delete_branch(store: Store, repository: RepositoryInPath, branch: Name) -> dict[str, str]:
    if branch == MAIN:
        raise Invalid(f"{MAIN} goes only with its repository.", "path", "branch")
    store.remove(repository, branch)
    return {}


@router.post("/api/validate-yaml")
def validate_card() -> dict[str, str]:
    """Accept any model card. Clients call this before they upload a README.md."""
    return {}


@router.post(REPOSITORY + "/preupload/{branch}")
def preupload(
    store: Store, repository: RepositoryInPath, branch: Name, files: Annotated[list[PreuploadFile], Body(embed=True)]
) -> dict[str, Any]:
    """Tell the client to send every file inline. Recent clients take `lfs` to mean Xet, and have no fallback."""
    _check_branch(store, repository, branch)
    verdict = {"uploadMode": "regular", "shouldIgnore": False}
    return {"files": [{"path": checked_path(file.path), **verdict} for file in files]}


@router.post(REPOSITORY + "/commit/{branch}", openapi_extra=_NDJSON)
async def commit(store: Store, repository: RepositoryInPath, branch: Name, request: Request) -> dict[str, Any]:
    """Apply NDJSON lines of `header`, `file`, `deletedFile` and `deletedFolder` atomically."""
    if request.query_params.get("create_pr", "").lower() in ("1", "true"):
        raise Invalid("This store has no pull requests. Commit to a branch.", "query", "create_pr")
    await run_in_threadpool(_check_branch, store, repository, branch)
    async with contextmanager_in_threadpool(store.blobs.staging()) as staged:
        reader, batch = CommitReader(staged), bytearray()
        async for chunk in request.stream():  # the last is empty
            batch += chunk
            if len(batch) >= _BATCH or not chunk:
                await run_in_threadpool(reader.feed, bytes(batch))
                batch.clear()
        made = await run_in_threadpool(lambda: store.commit(repository, branch, staged, reader.finish()))
    return {"success": True, "commitOid": made.id, "commitUrl": f"{repository.url}/commit/{made.id}"}


def _check_branch(store: Store, repository: Repository, branch: str) -> None:
    with store.database.read() as connection:
        local.get_commit(connection, repository, branch_name(branch))


class CommitReader:
    """Parses a commit as it arrives.

    It is NDJSON, but one line may hold gigabytes of base64, so no JSON library will do. Each file's content is cut out
    of its line and decoded to disk. What is left of the line is small, and is ordinary JSON.
    """

    def __init__(self, staged: StagingArea) -> None:
        self._staged, self._changes = staged, CommitChanges()
        self._waiting = b""  # the start of a string or an escape, which the next chunk continues
        self._line, self._number, self._depth = bytearray(), 1, 0
        self._string = slice(0, 0)  # the line's latest
        self._in_content = False
        self._undecoded = b""
        self._blob: Blob | None = None

    def feed(self, chunk: bytes) -> None:
        data, self._waiting, place = self._waiting + chunk, b"", 0
        try:
            while place < len(data):
                place = self._read_content(data, place) if self._in_content else self._read_token(data, place)
                if len(self._line) + len(self._waiting) > _MAX_LINE_BYTES:
                    raise ValueError(f"it has over {_MAX_LINE_BYTES:,} bytes besides a file's content")
        except (ValueError, RecursionError) as error:
            raise Invalid(f"Line {self._number} of the commit cannot be read: {error}.") from None

    def finish(self) -> CommitChanges:
        if self._in_content or self._waiting:
            raise Invalid(f"The commit breaks off in line {self._number}.")
        self.feed(b"\n")
        return self._changes

    def _read_token(self, data: bytes, place: int) -> int:
        """Read one token, or the quote that opens a file's content, and return the place after it."""
        is_string = data.startswith(b'"', place)
        if is_string and self._content_follows():
            if self._blob:
                raise ValueError("it has two contents")
            self._staged.begin()
            self._line += b'""'
            self._in_content = True
            return place + 1
        if not (token := _TOKEN.match(data, place)):
            self._waiting = data[place:]
            return len(data)
        self._line += token[0]
        if is_string:
            self._string = slice(len(self._line) - len(token[0]), len(self._line))
        elif token[0] == b"\n":
            self._end_line()
        else:
            self._depth += token[0].count(b"{") - token[0].count(b"}")
        return token.end()

    def _content_follows(self) -> bool:
        after_key = self._depth == 2 and self._line[self._string.stop :].strip() == b":"
        return after_key and json.loads(self._line[self._string]) == "content"

    def _read_content(self, data: bytes, place: int) -> int:
        """Decode base64 up to the next quote, which must end it."""
        if (end := data.find(b'"', place)) < 0:
            half = _HALF_AN_ESCAPE.search(data, max(place, len(data) - 5))
            self._waiting = half[0] if half else b""
            self._staged.write(self._decode(data[place : len(data) - len(self._waiting)], last=False))
            return len(data)
        self._staged.write(self._decode(data[place:end], last=True))
        self._blob, self._in_content = self._staged.end(), False
        return end + 1

    def _decode(self, text: bytes, last: bool) -> bytes:
        """Decode a piece of a JSON string. The latest group of four is held back, as only the last may be padded."""
        try:
            if b"\\" in text:
                text = json.loads(b'"%b"' % text).encode().translate(None, b"\r\n")
            text = self._undecoded + text
            end = len(text) if last else max(len(text) - 1, 0) // 4 * 4
            content, self._undecoded = binascii.a2b_base64(text[:end], strict_mode=True), text[end:]
            if end != (len(content) + 2) // 3 * 4 or (len(content) % 3 and not last):
                raise ValueError
        except ValueError:
            raise ValueError("its content is not base64, the only encoding taken") from None
        return content

    def _end_line(self) -> None:
        if self._line.strip():
            self._take(json.loads(self._line.decode()))
        self._line, self._string, self._depth, self._blob = bytearray(), slice(0, 0), 0, None
        self._number += 1
        if len(self._changes.added) > MAX_FILES or self._number > _MAX_LINES:
            raise TooManyFiles

    def _take(self, line: Any) -> None:
        match line:
            case {"key": "header", "value": dict(header)}:
                check_storable(header)
                summary, parent = header.get("summary", ""), header.get("parentCommit")
                if not (isinstance(summary, str) and isinstance(parent, str | None)):
                    raise ValueError("its summary and parentCommit should be strings")
                self._changes.summary, self._changes.parent = summary[:1000], parent
            case {"key": "deletedFolder", "value": {"path": str(path)}}:
                self._changes.deleted.add(checked_path(path.removesuffix("/")) + "/")
            case {"key": "deletedFile", "value": {"path": str(path)}}:
                self._changes.deleted.add(checked_path(path))
            case {"key": "file", "value": {"path": str(path), "content": "", "encoding": "base64"}} if self._blob:
                self._changes.added[checked_path(path)] = self._blob
            case {"key": "file"}:
                raise ValueError("a file needs a path, a content and the encoding base64")
            case _:
                raise ValueError(f"{line!a:.300} is not a valid header, file, deletedFile or deletedFolder")
