"""The console's routes: its pages and static files, and the private API behind them."""

import hashlib
import html
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from itertools import chain
from pathlib import Path, PurePosixPath
from string import Template
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from markupsafe import escape
from pydantic import Field

from tunewright.config.hub import read_json
from tunewright.config.spec import read_settings
from tunewright.errors import ModelError, RunError, TunewrightError
from tunewright.plan.job import GPUS, read_gpus
from tunewright.runs.folder import REPORT, SPEC, Run
from tunewright.service.api import ApiModel, FullName, Invalid, NotFound, describe_error
from tunewright.service.catalogue.schemas import Target
from tunewright.service.console.job_form import (
    estimate,
    form_of_job,
    form_of_run,
    local_gpu,
    read_row,
    sdk_code,
    shell_commands,
)
from tunewright.service.console.runs import find_runs, run_folder, run_history, summarize_run
from tunewright.service.container import Services, ServicesDep
from tunewright.service.devices import CPU
from tunewright.service.jobs import outputs
from tunewright.service.jobs.commands import USERS_TEXT, JobFolder, in_api_terms
from tunewright.service.jobs.job import UNFINISHED, JobRecord
from tunewright.service.jobs.job_tasks import SCORE
from tunewright.service.jobs.schemas import BuiltInMetric, JobRequest
from tunewright.service.jobs.submissions import JOB_SETTINGS, dataset_settings, draft, find_dataset
from tunewright.service.server import Settings
from tunewright.service.tasks import scratch

PRIVATE = "/_console"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_SWAGGER = ("swagger-ui-bundle.js", "swagger-ui.css")
_OURS_ONLY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_NO_MARKUP = "require-trusted-types-for 'script'; trusted-types 'none'"  # the browser then refuses innerHTML
HEADERS = {"cache-control": "no-cache", "x-content-type-options": "nosniff", "referrer-policy": "same-origin"}
router = APIRouter(include_in_schema=False)
private_router = APIRouter(prefix=PRIVATE, include_in_schema=False)
# The report quotes rows and answers. Sandboxed, it has an origin of its own even when it is opened in a tab.
_SANDBOX = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"
_REFUSALS = (TunewrightError, Invalid, NotFound)  # a job's, which a check or a preview reports under `problem`
_DOWNLOADING = {"waiting": "Downloading the model"}  # the page asks again while an answer has `waiting`
_CHECKING: dict[str, Any] = {"waiting": "Checking the rows"}
_DEFAULT_GPU = "H100"
job_router = APIRouter(prefix=PRIVATE + "/jobs/{job_id}", include_in_schema=False)
_PIECE = 2**20


@router.get("/")
def console(services: ServicesDep) -> Response:
    return _page("index.html", services, f"{_OURS_ONLY}; {_NO_MARKUP}")


@router.get("/docs")
def docs(services: ServicesDep) -> Response:
    return _page("docs.html", services, _OURS_ONLY)


@router.get(PRIVATE + "/static/{name:path}")
def static(name: str, request: Request) -> Response:
    """Serve a static file. A StaticFiles mount would be lost behind a proxy that strips the path prefix."""
    if name not in _assets() and name not in _SWAGGER:
        raise NotFound("The console has no such file.")
    content = _assets().get(name) or files("fastapi_swagger.resources").joinpath(name).read_bytes()
    headers = HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[PurePosixPath(name).suffix])


def json_reply(content: Any) -> Response:
    """Return JSON in ASCII, since rows and names may hold text that is not valid Unicode."""
    return Response(json.dumps(content, separators=(",", ":")), headers=HEADERS, media_type="application/json")


def _page(name: str, services: Services, policy: str) -> Response:
    page = Template(files(__package__).joinpath(name).read_text("utf-8"))
    root = html.escape(services.settings.root_path.rstrip("/"))
    limits = {"gpus": services.commands.most_gpus or "", "settings": html.escape(JOB_SETTINGS.pattern)}
    content = page.substitute(
        limits, users_text=html.escape(USERS_TEXT.pattern), root=root, static=f"{root}{PRIVATE}/static"
    )
    return Response(content, headers=HEADERS | {"content-security-policy": policy}, media_type="text/html")


@cache
def _assets() -> dict[str, bytes]:
    found = files(__package__).joinpath("static").iterdir()
    return {file.name: file.read_bytes() for file in found if PurePosixPath(file.name).suffix in _TYPES}


@private_router.get("/runs")
def runs(services: ServicesDep) -> Response:
    """List the runs in --runs. The public API lists jobs."""
    found = find_runs(services.settings.runs) if services.settings.runs else ()
    return json_reply([_list_entry(folder, services.settings) | {"key": key} for key, folder in found])


@private_router.get("/run")
def run(key: str, services: ServicesDep) -> Response:
    folder = run_folder(key, services.settings)
    report, spec = folder / REPORT, folder / SPEC
    found = run_history(folder).describe()
    found["spec"] = spec.read_text("utf-8", "replace") if spec.is_file() else None
    form, left_out = None, list[str]()
    if key.startswith("job/"):
        form = form_of_job(services.jobs.get(key.removeprefix("job/")))
        found = json.loads(_without_paths(json.dumps(found), key, services, lambda text: json.dumps(text)[1:-1]))
    else:
        with suppress(TunewrightError):  # its spec is damaged
            form, left_out = form_of_run(Run(folder).spec)
    if form and found["error"]:
        found["error"] = in_api_terms(str(found["error"]), {})
    return json_reply(
        found
        | {
            "form": form,
            "left_out": left_out,
            "name": _run_name(folder, services.settings),
            "report": report.stat().st_mtime if report.is_file() else None,
        }
    )


@private_router.get("/report")
def report(key: str, services: ServicesDep) -> Response:
    if not (file := run_folder(key, services.settings) / REPORT).is_file():
        raise NotFound("This run has no report yet.")
    page = _without_paths(file.read_text("utf-8", "replace"), key, services, lambda text: str(escape(text)))
    if key.startswith("job/"):
        job = services.jobs.get(key.removeprefix("job/")).accepted
        title = str(escape(job.name or job.output_model))
        page = re.sub(r"<(title|h1)>[^<]*", lambda found: f"<{found[1]}>{title}", page, count=2)
    return HTMLResponse(page, headers=HEADERS | {"content-security-policy": _SANDBOX})


def _without_paths(text: str, key: str, services: Services, spelled: Callable[[str], str] = str) -> str:
    """Replace the server's folders in a job's file with the names that its owner knows."""
    if key.startswith("job/"):
        job = services.jobs.get(key.removeprefix("job/"))
        for path, name in outputs.public_names(job, JobFolder(services.settings.home, job.id)).items():
            text = text.replace(spelled(path), spelled(name))
    return text


def _list_entry(folder: Path, settings: Settings) -> dict[str, Any]:
    """Summarize a run for the list. A damaged one is marked as such, so that it does not hide the others."""
    entry = {"name": _run_name(folder, settings)}
    with suppress(TunewrightError, LookupError, TypeError):
        stored = read_settings(folder / SPEC)
        entry |= {"model": str(stored["model"]["path"]), "data": str(stored["data"]["path"])}
        entry["lr"] = str(stored["train"]["lr"])
    try:
        return entry | summarize_run(folder)
    except RunError as error:
        return entry | {"state": "damaged", "error": str(error)}


def _run_name(folder: Path, settings: Settings) -> str:
    path = folder.relative_to(settings.runs) if settings.runs and settings.runs in folder.parents else folder.name
    return os.fsencode(path).decode(errors="replace")


class PreviewRequest(ApiModel):
    job: JobRequest
    url: Annotated[str, Field(max_length=2000)]
    gpu: Annotated[str, Field(max_length=100)] | None = None


class RowRequest(ApiModel):
    cells: dict[str, str]
    custom_fields: dict[str, str]  # the dataset's, as they would be saved
    pairs: bool = False
    prompts: bool = False


@private_router.post("/row")
def row(request: RowRequest) -> Response:
    """Read one row as a job would. This needs no tokenizer, so it is quick enough to follow the user's typing."""
    try:
        settings = dataset_settings(request.custom_fields)
        return json_reply(read_row(request.cells, settings, request.pairs, request.prompts))
    except _REFUSALS as error:
        return json_reply({"problem": describe_error(error), "invalid": True})


@private_router.post("/check")
def check(request: JobRequest, services: ServicesDep) -> Response:
    """Check the data of a job that has not been submitted."""
    try:
        job = draft(services, request)
        if not (spec := services.commands.spec(job)):
            return json_reply(_DOWNLOADING)
        found = services.data_checks.result(job.accepted.dataset, job.inputs.files_url, spec) or _CHECKING
        return json_reply({key: value for key, value in found.items() if key != "statistics"})
    except _REFUSALS as error:
        return json_reply({"problem": describe_error(error)})


@private_router.post("/preview")
def preview(request: PreviewRequest, services: ServicesDep) -> Response:
    """Plan a job that has not been submitted, and write it as shell commands and as SDK code."""
    try:
        job = draft(services, request.job)
        if not (spec := services.commands.spec(job)):
            return json_reply(_DOWNLOADING)
        found = services.data_checks.result(job.accepted.dataset, job.inputs.files_url, spec) or _CHECKING
        url, guarded = request.url.rstrip("/"), bool(services.settings.token)
        portable = spec.updated(_hub_names(services.catalogue.target(job.inputs.target)))
        store = None if services.settings.data_store else url
        answer = {
            key: found[key] for key in ("waiting", "problem", "passing", "report", "obstacle") if key in found
        } | {
            "command": shell_commands(portable, job.inputs.export, job.inputs.files_url, store, guarded),
            "sdk": sdk_code(request.job.model_dump(mode="json", exclude_unset=True), url, guarded),
            "warnings": [warning.message for warning in job.warnings],
        }
        if "statistics" in found:
            on_cluster = services.settings.slurm or services.settings.kubernetes
            own = None if on_cluster else local_gpu()
            _, gpu = read_gpus(request.gpu or (own.name if own else _DEFAULT_GPU))
            plan = estimate(spec, found["statistics"], gpu)
            reason, *notes = (in_api_terms(text or "", {}) for text in (plan.reason, *plan.notes))
            answer |= {
                "plan": asdict(plan) | {"reason": reason, "notes": notes},
                "gpu": gpu.name,
                "gpus": list(GPUS),
                "own_gpu": own and own.name,
                "on_cpu": not on_cluster and services.devices.all == (CPU,),
            }
        return json_reply(answer)
    except _REFUSALS as error:
        return json_reply({"problem": describe_error(error)})


def _hub_names(target: Target) -> dict[str, str]:
    """Return the model's name on the hub, if it has one, so that the command also works on another machine."""
    if target.hf_endpoint != "https://huggingface.co" or not (target.model_uri or "").startswith("hf://"):
        return {}
    name, _, revision = (target.model_uri or "").removeprefix("hf://").partition("@")
    return {"model.path": name, **({"model.revision": revision} if revision else {})}


@private_router.get("/abilities")
def abilities(target: str, services: ServicesDep) -> dict[str, bool]:
    """Say whether a target accepts images. A missing model does not, and chatting with it gives the full error."""
    try:
        folder = services.catalogue.folder(target)
        return {"images": bool(folder and "vision_config" in read_json(folder / "config.json"))}
    except ModelError:
        return {"images": False}


class ScoreRequest(ApiModel):
    metric: BuiltInMetric = "auto"
    longest: Annotated[int, Field(ge=1, le=2**17)] = 512  # new tokens, which a long reference raises
    split: Literal["validation", "test"] = "validation"
    dataset: FullName | None = None  # to score on in place of the job's own


@job_router.get("")
def results(job_id: str, services: ServicesDep) -> Response:
    """Describe the job's scores, each export that it has or could have, and how it was prompted."""
    job, tasks = services.jobs.get(job_id), services.job_tasks
    published = {name: {"state": "published"} for name in _published(job, services)}
    return json_reply(
        {
            "busy": job.stage in UNFINISHED or tasks.any_unfinished(job),  # first, so that no ending is missed
            "obstacle": tasks.obstacle(job),
            "score": tasks.describe(job, SCORE),
            "exports": {name: published.get(name) or tasks.describe(job, name) for name in tasks.formats(job)},
            "system": job.inputs.settings.get("data.system"),
            "user_template": job.inputs.settings.get("data.user_template"),
        }
    )


@job_router.post("/score")
def score(job_id: str, request: ScoreRequest, services: ServicesDep) -> None:
    files_url = find_dataset(services, request.dataset).files_url if request.dataset else None
    rows = request.dataset or request.split
    services.job_tasks.score(services.jobs.get(job_id), request.metric, request.longest, rows, files_url)


@job_router.post("/{name}")
def export(job_id: str, name: str, services: ServicesDep) -> None:
    services.job_tasks.export(services.jobs.get(job_id), name)


@job_router.delete("/{name}")
def discard(job_id: str, name: str, services: ServicesDep) -> None:
    services.job_tasks.discard(services.jobs.get(job_id), name)


@job_router.get("/{name}")
def download(job_id: str, name: str, services: ServicesDep) -> Response:
    """Stream an export as one ZIP, for which the Data Store has no route."""
    job, tasks = services.jobs.get(job_id), services.job_tasks
    title = re.sub(r"[^\w.-]", "-", f"{job.accepted.output_model.rpartition('/')[2]}-{name}", flags=re.ASCII)
    if url := _published(job, services).get(name):
        pieces = _archive_from_store(services, url, title)
    elif name in tasks.formats(job) and (tasks.describe(job, name) or {}).get("state") == "done":
        pieces = _archive(tasks.output(job, name), title)
    else:
        raise NotFound("This job has no such export.")
    first = next(pieces)  # while a failure can still be the reply
    headers = HEADERS | {"content-disposition": f'attachment; filename="{title}.zip"'}
    return StreamingResponse(chain([first], pieces), headers=headers, media_type="application/zip")


def _published(job: JobRecord, services: Services) -> dict[str, str]:
    """Return the pinned URL of each export whose weights the Data Store still has."""
    urls = {job.inputs.export: outputs.output_url(job), "vllm": job.progress.vllm_files_url}
    found = {}
    for name, url in urls.items():
        with suppress(NotFound, Invalid):
            if url and job.status == "completed":
                pinned = services.data_store.pin(url)
                if any(path.endswith(".safetensors") for path in services.data_store.digests(pinned)):
                    found[name] = pinned
    return found


def _archive_from_store(services: Services, pinned_url: str, title: str) -> Iterator[bytes]:
    with scratch(services.settings.home) as folder:
        services.data_store.fetch(pinned_url, folder / "files")
        yield from _archive(folder / "files", title)


def _archive(folder: Path, title: str) -> Iterator[bytes]:
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo.from_file(file, title / file.relative_to(folder), strict_timestamps=False)
            entry.external_attr = 0o100644 << 16  # stored files are read-only
            with file.open("rb") as source, archive.open(entry, "w") as sink:
                while piece := source.read(_PIECE):
                    sink.write(piece)
                    yield pipe.drain()
    yield pipe.drain()


class _Pipe(io.RawIOBase):
    """A buffer that cannot seek, so that zipfile never goes back to bytes that have been sent."""

    _held = b""

    def write(self, content: Any) -> int:
        self._held += content
        return len(content)

    def drain(self) -> bytes:
        held, self._held = self._held, b""
        return held
