"""The routes under `/v1/customization/jobs`, and the routes that a job's pods call on Kubernetes."""

import os
import re
from datetime import UTC
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from tunewright.launch.kubernetes.attempt import Attempt, model_files
from tunewright.launch.kubernetes.pod import CALLBACK_PREFIX, DATA, OUTPUT, RUN, RUN_FILES
from tunewright.runs import atomic
from tunewright.service.api import Conflict, NotFound, Page, RawBody, unknown_field_warnings
from tunewright.service.container import ServicesDep
from tunewright.service.jobs.commands import JobFolder
from tunewright.service.jobs.job import COMMAND_STAGES, LISTING
from tunewright.service.jobs.schemas import CustomizationJob, JobLogs, JobRequest, LogEntry, LogError, StatusDetails
from tunewright.service.jobs.submissions import submit
from tunewright.service.server import Settings

_JOBS = "/customization/jobs"
router = APIRouter(prefix="/v1", tags=["Customization jobs"])
_RUN_FILE_BYTES, _LOG_BYTES, _OUTPUT_ENTRIES = 2**30, 2**26, 10_000
_OUTPUT_FILE = re.compile(rf"{OUTPUT}(/[\w+-][\w.+-]{{0,199}}){{1,4}}", re.ASCII)
pod_router = APIRouter(prefix=CALLBACK_PREFIX + "/{job_id}/{stage}", include_in_schema=False)


@router.post(_JOBS, response_model=CustomizationJob)
def create_job(
    request: JobRequest, services: ServicesDep, sent: RawBody, wandb_api_key: Annotated[str | None, Header()] = None
) -> Response:
    job_id = submit(services, request, wandb_api_key, unknown_field_warnings(sent, request))
    reply = services.jobs.reply(job_id)
    services.queue.wake()
    return JSONResponse(reply)


@router.get(_JOBS, response_model=Page[CustomizationJob], openapi_extra=LISTING.openapi)
def list_jobs(request: Request, services: ServicesDep) -> Response:
    """List jobs, without their `metrics`."""
    return JSONResponse(services.jobs.page(LISTING.parse(request)))


@router.get(_JOBS + "/{job_id}", response_model=CustomizationJob)
def get_job(job_id: str, services: ServicesDep) -> Response:
    return JSONResponse(services.jobs.reply(job_id))


@router.get(_JOBS + "/{job_id}/status", response_model=StatusDetails)
def get_job_status(job_id: str, services: ServicesDep) -> Response:
    return JSONResponse(services.jobs.reply(job_id)["status_details"])


@router.post("/customizations/{job_id}/cancel", include_in_schema=False)  # as NVIDIA's data flywheel calls it
@router.post(_JOBS + "/{job_id}/cancel", response_model=CustomizationJob)
def cancel_job(job_id: str, services: ServicesDep) -> Response:
    services.queue.cancel(job_id)
    return JSONResponse(services.jobs.reply(job_id))


@router.delete(_JOBS + "/{job_id}/files", response_model=CustomizationJob)
def delete_job_files(job_id: str, services: ServicesDep) -> Response:
    """Delete an ended job's checkpoints, logs and copy of the data. Its record and its published model stay."""
    services.retention.delete(job_id)
    return JSONResponse(services.jobs.reply(job_id))


@router.get(_JOBS + "/{job_id}/container-logs", response_model_exclude_none=True)
def get_job_logs(job_id: str, services: ServicesDep) -> JobLogs:
    """Return the end of each command's output, and the job's own events."""
    job, events = services.jobs.get(job_id), []
    for entry in job.status_logs:
        seen = int(entry.updated_at.replace(tzinfo=UTC).timestamp())
        kind = "Warning" if job.status == "failed" and entry is job.status_logs[-1] else "Normal"
        said = {"type": kind, "reason": entry.message, "message": entry.detail or entry.message}
        events.append(said | {"count": "1", "first_seen": seen, "last_seen": seen})
    folder, last = JobFolder(services.settings.home, job.id), job.status_logs[-1]
    logs = {stage: text for stage in COMMAND_STAGES if (text := folder.log(stage, job))}
    return JobLogs(
        entries={job.id: LogEntry(status={"phase": job.status}, logs=logs, events=events)},
        error=LogError(message=last.detail, timestamp=last.updated_at.isoformat()) if job.status == "failed" else None,
    )


def _authenticate_pod(
    job_id: str, stage: str, services: ServicesDep, authorization: Annotated[str, Header()] = ""
) -> Attempt:
    """Require the token of the stage's current attempt, which gives access to that job only."""
    known = stage in COMMAND_STAGES and re.fullmatch(r"[\w-]{1,63}", job_id, re.ASCII)
    attempt = Attempt.load(JobFolder(services.settings.home, job_id).path / stage) if known else None
    if not (attempt and attempt.admits(authorization.removeprefix("Bearer "))):
        raise HTTPException(401, "This is not the token of a stage that is running.")
    return attempt


Caller = Annotated[Attempt, Depends(_authenticate_pod)]


async def _content(request: Request, _: Caller) -> bytes:
    """Read the body, but only once the caller is authenticated."""
    return await request.body()


Content = Annotated[bytes, Depends(_content)]


@pod_router.get("/inputs")
def list_inputs(attempt: Caller, services: ServicesDep) -> dict[str, Any]:
    folder = JobFolder(services.settings.home, attempt.job_id)
    data = {file.relative_to(folder.data).as_posix(): file for file in folder.data.rglob("*") if file.is_file()}
    parts = {DATA: data} | {name: model_files(path) for name, path in attempt.models.items()}
    sizes = {key: {name: file.stat().st_size for name, file in files.items()} for key, files in parts.items()}
    return {"spec": folder.spec.read_text(encoding="utf-8"), "parts": sizes}


@pod_router.get("/inputs/{key}")
def get_input(key: str, name: str, attempt: Caller, services: ServicesDep) -> FileResponse:
    data, file = JobFolder(services.settings.home, attempt.job_id).data, None
    if key in attempt.models:
        file = model_files(attempt.models[key]).get(name)
    elif key == DATA and not {"", ".."} & set(name.split("/")):
        file = data / name
    if not (file and os.path.isfile(file)):  # noqa: PTH113, which raises if the name is too long
        raise NotFound("The job has no such file.")
    return FileResponse(file)


@pod_router.put("/files", status_code=204)
def put_piece(
    name: str, offset: Annotated[int, Query(ge=0)], attempt: Caller, content: Content, services: ServicesDep
) -> None:
    """Write part of a file and truncate it there, so that sending a piece twice is harmless."""
    file = attempt.folder.parent / name
    if name in (f"{RUN}/{known}" for known in RUN_FILES):
        room = _RUN_FILE_BYTES
    elif attempt.folder.name == "export" and _OUTPUT_FILE.fullmatch(name):
        room = _room_for_output(attempt, file, services.settings)
    else:
        raise HTTPException(403, "The stage may not write this file.")
    if offset + len(content) > room:
        raise HTTPException(413, f"{name} is past the limit of what a job may send. See --max-upload-gb.")
    if file.is_dir() or any(map(Path.is_file, file.parents)) or offset > _size(file):
        raise Conflict(f"This piece of {name} does not fit what came before it.")
    file.parent.mkdir(parents=True, exist_ok=True)
    if offset:
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(content)
            stream.truncate()
        atomic.sync(file)
    else:
        with atomic.staged(file) as draft:
            draft.write_bytes(content)


@pod_router.post("/log", status_code=204)
def add_to_log(attempt: Caller, content: Content) -> None:
    """Append to the stage's log. Output past the limit is dropped, since it is no reason to fail a job."""
    with (attempt.folder / f"{attempt.folder.name}.log").open("ab") as log:
        log.write(content[: max(0, _LOG_BYTES - log.tell())])


def _room_for_output(attempt: Attempt, file: Path, settings: Settings) -> int:
    """Return how many bytes this file of an export may have. A merged quantized model can be four times as large."""
    others = [other for other in (attempt.folder.parent / OUTPUT).rglob("*") if other != file]
    models = sum(_size(one) for path in attempt.models.values() for one in model_files(path).values())
    room = int(settings.max_upload_gb * 1e9) + 4 * models - sum(map(_size, others))
    return room if len(others) < _OUTPUT_ENTRIES else -1


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
