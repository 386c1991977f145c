"""The routes that a job's pods call. Each needs the token of the step's present try, and reaches only that job."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request
from fastapi.responses import FileResponse

from tunewright.launch.kubernetes.attempt import Attempt, model_files
from tunewright.launch.kubernetes.pod import CALLBACK_PREFIX, DATA, OUTPUT, RUN, RUN_FILES
from tunewright.runs import atomic
from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import STEPS
from tunewright.service.parts import part
from tunewright.service.problems import Conflict, NotFound
from tunewright.service.settings import Settings

_RUN_FILE_BYTES, _LOG_BYTES, _OUTPUT_ENTRIES = 2**30, 2**26, 10_000
_OUTPUT_FILE = re.compile(rf"{OUTPUT}(/[\w+-][\w.+-]{{0,199}}){{1,4}}", re.ASCII)

TheSettings = Annotated[Settings, part(Settings)]
router = APIRouter(prefix=CALLBACK_PREFIX + "/{job_id}/{step}", include_in_schema=False)


def _admitted(job_id: str, step: str, settings: TheSettings, authorization: Annotated[str, Header()] = "") -> Attempt:
    known = step in STEPS and re.fullmatch(r"[\w-]{1,63}", job_id, re.ASCII)
    attempt = Attempt.load(JobFolder(settings.home, job_id).path / step) if known else None
    if not (attempt and attempt.admits(authorization.removeprefix("Bearer "))):
        raise HTTPException(401, "This is not the token of a step that is running.")
    return attempt


Caller = Annotated[Attempt, Depends(_admitted)]


async def _content(request: Request, _: Caller) -> bytes:
    """It is read only once the caller is known."""
    return await request.body()


Content = Annotated[bytes, Depends(_content)]


@router.get("/inputs")
def list_inputs(attempt: Caller, settings: TheSettings) -> dict[str, Any]:
    folder = JobFolder(settings.home, attempt.job_id)
    data = {file.relative_to(folder.data).as_posix(): file for file in folder.data.rglob("*") if file.is_file()}
    parts = {DATA: data} | {name: model_files(path) for name, path in attempt.models.items()}
    sizes = {key: {name: file.stat().st_size for name, file in files.items()} for key, files in parts.items()}
    return {"spec": folder.spec.read_text(encoding="utf-8"), "parts": sizes}


@router.get("/inputs/{key}")
def get_input(key: str, name: str, attempt: Caller, settings: TheSettings) -> FileResponse:
    data, file = JobFolder(settings.home, attempt.job_id).data, None
    if key in attempt.models:
        file = model_files(attempt.models[key]).get(name)
    elif key == DATA and not {"", ".."} & set(name.split("/")):
        file = data / name
    if not (file and os.path.isfile(file)):  # noqa: PTH113, which raises if the name is too long
        raise NotFound("The job has no such file.")
    return FileResponse(file)


@router.put("/files", status_code=204)
def put_piece(
    name: str, offset: Annotated[int, Query(ge=0)], attempt: Caller, content: Content, settings: TheSettings
) -> None:
    """The file then ends with this piece, so a piece may be sent twice."""
    file = attempt.folder.parent / name
    if name in (f"{RUN}/{known}" for known in RUN_FILES):
        room = _RUN_FILE_BYTES
    elif attempt.folder.name == "export" and _OUTPUT_FILE.fullmatch(name):
        room = _room_for_output(attempt, file, settings)
    else:
        raise HTTPException(403, "The step may not write this file.")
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
            atomic.sync(draft)


@router.post("/log", status_code=204)
def add_to_log(attempt: Caller, content: Content) -> None:
    """Past the limit it is dropped, since that is no reason for a job to fail."""
    with (attempt.folder / f"{attempt.folder.name}.log").open("ab") as log:
        log.write(content[: max(0, _LOG_BYTES - log.tell())])


def _room_for_output(attempt: Attempt, file: Path, settings: Settings) -> int:
    """A merge of a quantised model may be four times as large."""
    others = [other for other in (attempt.folder.parent / OUTPUT).rglob("*") if other != file]
    models = sum(_size(one) for path in attempt.models.values() for one in model_files(path).values())
    room = int(settings.max_upload_gb * 1e9) + 4 * models - sum(map(_size, others))
    return room if len(others) < _OUTPUT_ENTRIES else -1


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
