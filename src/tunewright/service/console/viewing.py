"""The routes that show runs, be they jobs or folders. They only read."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from tunewright.config.spec import read_settings
from tunewright.errors import RunError, TunewrightError
from tunewright.runs.folder import REPORT, SPEC
from tunewright.service.console import places
from tunewright.service.console.histories import glance, history
from tunewright.service.console.pages import HEADERS, PRIVATE, json_reply
from tunewright.service.parts import part
from tunewright.service.problems import NotFound
from tunewright.service.settings import Settings

# The report quotes rows and answers. Sandboxed, it has an origin of its own even when it is opened in a tab.
_SANDBOX = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"

router = APIRouter(prefix=PRIVATE, include_in_schema=False)


@router.get("/runs")
def runs(settings: Annotated[Settings, part(Settings)]) -> Response:
    """Those in --runs. Jobs are listed by the public API."""
    found = places.folders(settings.runs) if settings.runs else ()
    return json_reply([_listed(folder, settings) | {"key": key} for key, folder in found])


@router.get("/run")
def run(key: str, settings: Annotated[Settings, part(Settings)]) -> Response:
    folder = places.folder_of(key, settings)
    report, spec = folder / REPORT, folder / SPEC
    return json_reply(
        history(folder).describe()
        | {
            "name": _name(folder, settings),
            "report": report.stat().st_mtime if report.is_file() else None,
            "spec": spec.read_text("utf-8", "replace") if spec.is_file() else None,
        }
    )


@router.get("/report")
def report(key: str, settings: Annotated[Settings, part(Settings)]) -> Response:
    if not (file := places.folder_of(key, settings) / REPORT).is_file():
        raise NotFound("This run has no report yet.")
    return FileResponse(file, headers=HEADERS | {"content-security-policy": _SANDBOX}, media_type="text/html")


def _listed(folder: Path, settings: Settings) -> dict[str, Any]:
    """One damaged run does not hide the others."""
    entry = {"name": _name(folder, settings)}
    with suppress(TunewrightError, LookupError, TypeError):
        entry["model"] = str(read_settings(folder / SPEC)["model"]["path"])
    try:
        return entry | glance(folder)
    except RunError as error:
        return entry | {"state": "damaged", "error": str(error)}


def _name(folder: Path, settings: Settings) -> str:
    path = folder.relative_to(settings.runs) if settings.runs and settings.runs in folder.parents else folder.name
    return os.fsencode(path).decode(errors="replace")
