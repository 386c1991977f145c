"""The variables of a job's commands: the server's own, and Customizer's settings as each tracker knows them."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tunewright.service.jobs.folder import JobFolder
from tunewright.service.jobs.job import Job
from tunewright.service.jobs.objects import JobWarning, WandbSettings
from tunewright.service.settings import inheritable
from tunewright.tracking.tracker import TRACKER_PREFIXES, enabled_trackers

_SERVERS_OWN = ("MLFLOW_RUN_ID", "TRACEPARENT", "TRACESTATE")
_PROJECT = "nvidia-nemo-customizer"
_NOT_IN_A_PROJECT = re.compile(r"[/\\#?%:]")
_LONGEST_NAME, _LONGEST_TAG, _LONGEST_TEXT = 128, 64, 16_000  # the last, since a variable's size is limited


def variables(job: Job, folder: JobFolder) -> dict[str, str]:
    """Only training, and catching up with it, get the trackers' variables."""
    inherited = {name: value for name, value in inheritable().items() if name not in _SERVERS_OWN}
    inherited["TUNEWRIGHT_CACHE"] = str(folder.path / "cache")  # so that its encoded rows go when the job does
    if job.stage in ("check", "export"):
        return {name: value for name, value in inherited.items() if not name.startswith(TRACKER_PREFIXES)}
    return inherited | _mlflow(job) | _wandb(job, folder.wandb_key) | _tensorboard(job) | _otel(job)


def present_trace() -> dict[str, str]:
    """The W3C headers that name the span of the request being served. There are none unless tracing is on."""
    TraceContextTextMapPropagator().inject(headers := dict[str, str]())
    return headers


def warnings(job: Job, wandb_key: str | None) -> Iterator[JobWarning]:
    if not (wandb_key or job.accepted.integrations):
        return
    if "wandb" in enabled_trackers({**os.environ, **_wandb(job, wandb_key)}):
        cause = None if find_spec("wandb") else "Its client is not installed on the server: see tunewright[wandb]."
    else:
        cause = "It is disabled on this server." if wandb_key else "Send a key in the wandb-api-key header."
    if cause:
        yield JobWarning(message="Weights & Biases will not get this job.", explanation=cause)


def _mlflow(job: Job) -> dict[str, str]:
    named = os.environ.get("MLFLOW_EXPERIMENT_NAME") or os.environ.get("MLFLOW_EXPERIMENT_ID")
    return {"MLFLOW_RUN_NAME": job.id} | ({} if named else {"MLFLOW_EXPERIMENT_NAME": job.id})


def _wandb(job: Job, key: str | None) -> dict[str, str]:
    """A key or a mode switches it on. A project among the server's variables is only a default."""
    if not (key := key or os.environ.get("WANDB_API_KEY")) and not os.environ.get("WANDB_MODE"):
        return {"WANDB_MODE": "disabled"}
    accepted, own = job.accepted, os.environ.get
    asked = accepted.integrations[0].wandb if accepted.integrations else WandbSettings()
    project = asked.project or own("WANDB_PROJECT") or accepted.project or _PROJECT
    tags = (tag.replace(",", ";")[:_LONGEST_TAG] for tag in (asked.tags or [])[: _LONGEST_TEXT // _LONGEST_TAG] if tag)
    values = {
        "API_KEY": key,
        "PROJECT": _NOT_IN_A_PROJECT.sub("-", project)[:_LONGEST_NAME],
        "ENTITY": (asked.entity or "")[:_LONGEST_NAME],
        "NOTES": (asked.notes or own("WANDB_NOTES") or accepted.description or "")[:_LONGEST_TEXT],
        "TAGS": ",".join(tags),
        "NAME": (accepted.name or job.id)[:_LONGEST_NAME],
        "RUN_ID": job.id,
    }
    return {f"WANDB_{name}": value for name, value in values.items() if value}


def _tensorboard(job: Job) -> dict[str, str]:
    folder = os.environ.get("TENSORBOARD_LOGGING_DIR")
    return {"TENSORBOARD_LOGGING_DIR": str(Path(folder).expanduser().absolute() / job.id)} if folder else {}


def _otel(job: Job) -> dict[str, str]:
    """Training's own spans go under the job's latest `train` span."""
    attributes = filter(None, [os.environ.get("OTEL_RESOURCE_ATTRIBUTES"), f"tunewright.job.id={job.id}"])
    values = {"OTEL_RESOURCE_ATTRIBUTES": ",".join(attributes)}
    if trains := [index for index, phase in enumerate(job.timeline) if phase.name == "train"]:
        version, trace, _, flags = job.order.trace["traceparent"].split("-")
        values["TRACEPARENT"] = f"{version}-{trace}-{job.span_id(trains[-1]):016x}-{flags}"
        values["TRACESTATE"] = job.order.trace.get("tracestate", "")
    return values
