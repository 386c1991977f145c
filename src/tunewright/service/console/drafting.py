"""The routes that look at a job before it is started. They store nothing.

Each answers with `waiting` until it is asked again later, or with the `problem` that the job would be refused for.
"""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from pydantic import Field

from tunewright.config.spec import Spec
from tunewright.errors import TunewrightError
from tunewright.plan.gpus import GPUS, read_gpus
from tunewright.service import problems
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.console import snippets
from tunewright.service.console.checks import Checks, Survey
from tunewright.service.console.estimates import estimate, own_card
from tunewright.service.console.pages import PRIVATE, json_reply
from tunewright.service.devices import CPU, Devices
from tunewright.service.jobs.commands import Commands, spec_of
from tunewright.service.jobs.job import Job
from tunewright.service.jobs.objects import JobRequest
from tunewright.service.jobs.submissions import Submissions
from tunewright.service.parts import part
from tunewright.service.settings import Settings
from tunewright.service.wire import Wire

_DOWNLOADING, _CHECKING = {"waiting": "Downloading the model"}, {"waiting": "Checking the rows"}
_USUAL_CARD = "H100"

router = APIRouter(prefix=PRIVATE, include_in_schema=False)


class PreviewRequest(Wire):
    job: JobRequest
    url: Annotated[str, Field(max_length=2000)]
    card: Annotated[str, Field(max_length=100)] | None = None


class Drafts:
    def __init__(
        self,
        settings: Annotated[Settings, part(Settings)],
        submissions: Annotated[Submissions, part(Submissions)],
        commands: Annotated[Commands, part(Commands)],
        catalogue: Annotated[Catalogue, part(Catalogue)],
        devices: Annotated[Devices, part(Devices)],
        checks: Annotated[Checks, part(Checks)],
    ) -> None:
        self._settings, self._submissions, self._commands = settings, submissions, commands
        self._catalogue, self._devices, self._checks = catalogue, devices, checks

    def check(self, request: JobRequest) -> dict[str, Any]:
        job = self._submissions.draft(request)
        found = self._survey(job, spec) if (spec := self._spec(job)) else _DOWNLOADING
        return {key: value for key, value in found.items() if key != "statistics"}

    def preview(self, request: PreviewRequest) -> dict[str, Any]:
        job = self._submissions.draft(request.job)
        if not (spec := self._spec(job)):
            return _DOWNLOADING
        url, guarded, found = request.url.rstrip("/"), bool(self._settings.token), self._survey(job, spec)
        portable, store = spec.updated(self._hub_names(job)), None if self._settings.data_store else url
        answer = {key: found[key] for key in ("waiting", "problem", "passing", "report") if key in found} | {
            "command": snippets.commands(portable, job.order.export, job.order.files_url, store, guarded),
            "sdk": snippets.sdk_code(request.job.model_dump(mode="json", exclude_unset=True), url, guarded),
            "warnings": [warning.message for warning in job.warnings],
        }
        if "statistics" not in found:
            return answer
        on_cluster = self._settings.slurm or self._settings.kubernetes
        own = None if on_cluster else own_card()
        _, card = read_gpus(request.card or (own.name if own else _USUAL_CARD))
        return answer | {
            "plan": asdict(estimate(spec, found["statistics"], card)),
            "card": card.name,
            "cards": list(GPUS),
            "own_card": own and own.name,
            "on_cpu": not on_cluster and self._devices.all == (CPU,),
        }

    def _spec(self, job: Job) -> Spec | None:
        models = self._commands.models(job)
        return None if None in models.values() else spec_of(job).updated(models, self._commands.layout(job))

    def _survey(self, job: Job, spec: Spec) -> Survey:
        return self._checks.result(job.accepted.dataset, job.order.files_url, spec) or _CHECKING

    def _hub_names(self, job: Job) -> dict[str, str | Path]:
        """So that the command works on another machine too."""
        target = self._catalogue.target(job.order.target)
        if target.hf_endpoint != "https://huggingface.co" or not (target.model_uri or "").startswith("hf://"):
            return {}
        name, _, revision = (target.model_uri or "").removeprefix("hf://").partition("@")
        return {"model.path": name, **({"model.revision": revision} if revision else {})}


@router.post("/check")
def check(request: JobRequest, drafts: Annotated[Drafts, Depends()]) -> Response:
    return _explained(lambda: drafts.check(request))


@router.post("/preview")
def preview(request: PreviewRequest, drafts: Annotated[Drafts, Depends()]) -> Response:
    return _explained(lambda: drafts.preview(request))


def _explained(answer: Callable[[], dict[str, Any]]) -> Response:
    """That a job would be refused is an answer, and no error."""
    try:
        return json_reply(answer())
    except (TunewrightError, problems.Invalid, problems.NotFound) as error:
        return json_reply({"problem": problems.cause(error)})
