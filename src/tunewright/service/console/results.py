"""The routes for trying and taking a finished job's model."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from tunewright.config.hub import read_json
from tunewright.errors import ModelError
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.console.pages import HEADERS, PRIVATE
from tunewright.service.console.scratch import scratch
from tunewright.service.jobs import outputs
from tunewright.service.jobs.ledger import Ledger
from tunewright.service.parts import part
from tunewright.service.problems import NotFound
from tunewright.service.settings import Settings
from tunewright.service.stores.protocols import DataStore

_PIECE = 2**20

router = APIRouter(prefix=PRIVATE, include_in_schema=False)


@router.get("/abilities")
def abilities(target: str, catalogue: Annotated[Catalogue, part(Catalogue)]) -> dict[str, bool]:
    """Of a model that has gone, asking it will say more."""
    try:
        folder = catalogue.folder(target)
        return {"images": bool(folder and "vision_config" in read_json(folder / "config.json"))}
    except ModelError:
        return {"images": False}


@router.get("/download")
def download(
    job: str,
    jobs: Annotated[Ledger, part(Ledger)],
    files: Annotated[DataStore, part(DataStore)],
    settings: Annotated[Settings, part(Settings)],
    layout: Literal["vllm"] | None = None,
) -> Response:
    """The model's files as one ZIP, which the Data Store has no route for."""
    if (found := jobs.get(job)).status != "completed":
        raise NotFound("This job has published no model.")
    url = outputs.vllm_files_url(found) if layout else outputs.files_url(found)
    name = re.sub(r"[^\w.-]", "-", url.rpartition("/")[2], flags=re.ASCII)
    pieces = _archive(files, files.pin(url), name, settings.home)
    first = next(pieces)  # while a failure can still be the reply
    headers = HEADERS | {"content-disposition": f'attachment; filename="{name}.zip"'}
    return StreamingResponse(chain([first], pieces), headers=headers, media_type="application/zip")


def _archive(files: DataStore, pinned_url: str, name: str, home: Path) -> Iterator[bytes]:
    with scratch(home) as folder:
        files.fetch(pinned_url, folder / name)
        with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
            for file in sorted(filter(Path.is_file, folder.rglob("*"))):
                entry = zipfile.ZipInfo.from_file(file, file.relative_to(folder), strict_timestamps=False)
                entry.external_attr = 0o100644 << 16  # stored files are read-only
                with file.open("rb") as source, archive.open(entry, "w") as sink:
                    while piece := source.read(_PIECE):
                        sink.write(piece)
                        yield pipe.drain()
        yield pipe.drain()


class _Pipe(io.RawIOBase):
    """It cannot seek, so zipfile never goes back to what has been sent."""

    _held = b""

    def write(self, content: Any) -> int:
        self._held += content
        return len(content)

    def drain(self) -> bytes:
        held, self._held = self._held, b""
        return held
