"""The console's routes for what an ended job leaves: its scores, its exports and their downloads."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from tunewright.service.api import ApiModel, FullName, Invalid, NotFound
from tunewright.service.console.routes import HEADERS, PRIVATE, json_reply
from tunewright.service.container import Services, ServicesDep
from tunewright.service.jobs import outputs
from tunewright.service.jobs.job import UNFINISHED, JobRecord
from tunewright.service.jobs.job_tasks import SCORE
from tunewright.service.jobs.schemas import BuiltInMetric
from tunewright.service.jobs.submissions import find_dataset
from tunewright.service.tasks import scratch

router = APIRouter(prefix=PRIVATE + "/jobs/{job_id}", include_in_schema=False)
_PIECE = 2**20


class ScoreRequest(ApiModel):
    metric: BuiltInMetric = "auto"
    longest: Annotated[int, Field(ge=1, le=2**17)] = 512  # new tokens, which a long reference raises
    split: Literal["validation", "test"] = "validation"
    dataset: FullName | None = None  # to score on in place of the job's own


@router.get("")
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


@router.post("/score")
def score(job_id: str, request: ScoreRequest, services: ServicesDep) -> None:
    files_url = find_dataset(services, request.dataset).files_url if request.dataset else None
    rows = request.dataset or request.split
    services.job_tasks.score(services.jobs.get(job_id), request.metric, request.longest, rows, files_url)


@router.post("/{name}")
def export(job_id: str, name: str, services: ServicesDep) -> None:
    services.job_tasks.export(services.jobs.get(job_id), name)


@router.delete("/{name}")
def discard(job_id: str, name: str, services: ServicesDep) -> None:
    services.job_tasks.discard(services.jobs.get(job_id), name)


@router.get("/{name}")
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
