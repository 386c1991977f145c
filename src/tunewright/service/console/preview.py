"""Previewing a job before it starts: checking its data, estimating its cost, and writing it as shell or SDK code."""

from __future__ import annotations

import json
import logging
import math
import shlex
import subprocess
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from fastapi import HTTPException
from pydantic import Field

from tunewright.config.spec import Spec, TrainSpec, settings
from tunewright.errors import SpecError
from tunewright.launch.dist_env import free_memory
from tunewright.plan.forecast import Forecast, forecast_from_config
from tunewright.plan.gpus import GPUS, Gpu, find_gpu, read_gpus
from tunewright.plan.job import BatchStats
from tunewright.runs.child import Child
from tunewright.service.api import ApiModel, Unavailable, describe_error
from tunewright.service.catalogue.catalogue import Catalogue
from tunewright.service.datastore.base import DataStore
from tunewright.service.devices import CPU, Devices, confined_to
from tunewright.service.jobs.commands import Commands, in_api_terms, spec_of
from tunewright.service.jobs.job import JobRecord
from tunewright.service.jobs.schemas import JobRequest
from tunewright.service.jobs.submissions import Submissions
from tunewright.service.server import Settings, inheritable_variables
from tunewright.service.tasks import PeriodicTask, scratch
from tunewright.training.objectives import objective_of

_DOWNLOADING, _CHECKING = {"waiting": "Downloading the model"}, {"waiting": "Checking the rows"}
_DEFAULT_GPU = "H100"
MAX_WAITING, MAX_SECONDS = 8, 600
UNWANTED_SECONDS = 3.0  # a page that waits asks twice a second
_RESULTS_KEPT = 32
_MESSAGE_KEYS = ("problem", "reason", "path", "notes")
_log = logging.getLogger("tunewright")
CheckResult = dict[str, Any]  # what `child_tasks.check_dataset` returns
_FLAGS = {"model.path": "--model", "data.path": "--data"}


class PreviewRequest(ApiModel):
    job: JobRequest
    url: Annotated[str, Field(max_length=2000)]
    card: Annotated[str, Field(max_length=100)] | None = None


class JobPreview:
    """Answers the console's questions about a job that has not been submitted, and stores nothing.

    An answer has `waiting` if the page should ask again later.
    """

    def __init__(
        self,
        settings: Settings,
        submissions: Submissions,
        commands: Commands,
        catalogue: Catalogue,
        devices: Devices,
        checks: DataChecks,
    ) -> None:
        self._settings, self._submissions, self._commands = settings, submissions, commands
        self._catalogue, self._devices, self._checks = catalogue, devices, checks

    def check(self, request: JobRequest) -> dict[str, Any]:
        job = self._submissions.draft(request)
        found = self._check_data(job, spec) if (spec := self._spec(job)) else _DOWNLOADING
        return {key: value for key, value in found.items() if key != "statistics"}

    def preview(self, request: PreviewRequest) -> dict[str, Any]:
        job = self._submissions.draft(request.job)
        if not (spec := self._spec(job)):
            return _DOWNLOADING
        found = self._check_data(job, spec)
        url, guarded = request.url.rstrip("/"), bool(self._settings.token)
        portable, store = spec.updated(self._hub_names(job)), None if self._settings.data_store else url
        answer = {key: found[key] for key in ("waiting", "problem", "passing", "report") if key in found} | {
            "command": shell_commands(portable, job.inputs.export, job.inputs.files_url, store, guarded),
            "sdk": sdk_code(request.job.model_dump(mode="json", exclude_unset=True), url, guarded),
            "warnings": [warning.message for warning in job.warnings],
        }
        if "statistics" not in found:
            return answer
        on_cluster = self._settings.slurm or self._settings.kubernetes
        own = None if on_cluster else local_gpu()
        _, gpu = read_gpus(request.card or (own.name if own else _DEFAULT_GPU))
        return answer | {
            "plan": asdict(estimate(spec, found["statistics"], gpu)),
            "card": gpu.name,
            "cards": list(GPUS),
            "own_card": own and own.name,
            "on_cpu": not on_cluster and self._devices.all == (CPU,),
        }

    def _spec(self, job: JobRecord) -> Spec | None:
        models = self._commands.models(job)
        return None if None in models.values() else spec_of(job).updated(models, self._commands.layout(job))

    def _check_data(self, job: JobRecord, spec: Spec) -> CheckResult:
        return self._checks.result(job.accepted.dataset, job.inputs.files_url, spec) or _CHECKING

    def _hub_names(self, job: JobRecord) -> dict[str, str | Path]:
        """Return the model's name on the hub, if it has one, so that the command also works on another machine."""
        target = self._catalogue.target(job.inputs.target)
        if target.hf_endpoint != "https://huggingface.co" or not (target.model_uri or "").startswith("hf://"):
            return {}
        name, _, revision = (target.model_uri or "").removeprefix("hf://").partition("@")
        return {"model.path": name, **({"model.revision": revision} if revision else {})}


@dataclass(frozen=True)
class _CheckRequest:
    files_url: str
    spec: str
    dataset: str = field(compare=False)


class DataChecks:
    """Checks datasets in child processes, one at a time, and caches the results by commit."""

    def __init__(self, home: Path, files: DataStore) -> None:
        self._home, self._files, self._lock = home, files, threading.Lock()
        self._waiting = dict[_CheckRequest, float]()  # with when each was last asked
        self._results = OrderedDict[_CheckRequest, CheckResult]()
        self._task = PeriodicTask("Checking data", self._work, 60)
        self._child: Child | None = None
        self._current: _CheckRequest | None = None  # None too once it has been dropped

    def __enter__(self) -> Self:
        self._task.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            for request in list(self._waiting):
                self._drop(request)
        self._task.__exit__()

    def result(self, dataset: str, pinned_url: str, spec: Spec) -> CheckResult | None:
        """Return the check's result, or queue it and return None.

        Only settings that affect reading count, so one check serves many jobs.
        """
        objective = (
            spec.objective if objective_of(spec).takes_pairs else "sft"
        )  # a row may be a pair beside its messages
        settings = Spec(model=spec.model, data=spec.data, objective=objective).updated({"data.confined": True})
        request = _CheckRequest(pinned_url, settings.model_dump_json(), dataset)
        with self._lock:
            if found := self._results.pop(request, None):
                if not found.get("passing"):  # or else asking again tries again
                    self._results[request] = found
                return found
            self._drop_unwanted(but=request)
            if request not in self._waiting and len(self._waiting) >= MAX_WAITING:
                raise HTTPException(429, f"{MAX_WAITING} checks are already waiting. Try again later.")
            self._waiting[request] = time.monotonic()
        self._task.wake()
        return None

    def _drop_unwanted(self, but: _CheckRequest) -> None:
        """Drop the checks that no page is polling for any more."""
        for request, asked in list(self._waiting.items()):
            if request != but and time.monotonic() - asked > UNWANTED_SECONDS:
                self._drop(request)

    def _drop(self, request: _CheckRequest) -> None:
        del self._waiting[request]
        if request == self._current:
            self._current = None
            if self._child:
                self._child.process.kill()

    def _next(self) -> _CheckRequest | None:
        with self._lock:
            self._current, self._child = next(iter(self._waiting), None), None
            return self._current

    def _work(self) -> None:
        while request := self._next():
            try:
                found = self._check(request)
            except Exception as error:
                found = {"problem": describe_error(error), "passing": True}
            with self._lock:
                if self._current:
                    self._results[request] = found
                    del self._waiting[request]
                if len(self._results) > _RESULTS_KEPT:
                    self._results.popitem(last=False)

    def _check(self, request: _CheckRequest) -> CheckResult:
        with scratch(self._home) as folder:
            data = folder / "data"
            self._files.fetch(request.files_url, data)
            spec = Spec.model_validate_json(request.spec).updated({"data.path": data})
            return _reworded(self._run_child(spec, folder / "cache"), {str(data): request.dataset})

    def _run_child(self, spec: Spec, cache: Path) -> CheckResult:
        """Run the check with a cache of its own, since examples are cached by a path that is about to be deleted."""
        variables = inheritable_variables() | confined_to([]) | {"TUNEWRIGHT_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
        with self._lock:
            if not self._current:
                raise Unavailable("The check is no longer wanted.")
            self._child = child = Child("tunewright.service.child_tasks", MAX_SECONDS, variables=variables)
        deadline = time.monotonic() + MAX_SECONDS
        timer = threading.Timer(MAX_SECONDS, child.process.kill)
        timer.start()
        with closing(child):
            try:
                child.send(spec.model_dump_json())
                result = child.receive()
            finally:
                timer.cancel()
        if result is not None:
            return result
        if time.monotonic() >= deadline:
            limit = f"The check passed its limit of {MAX_SECONDS // 60} minutes."
            raise Unavailable(f"{limit} A job can still be started, and checks its own rows.")
        if self._current:
            _log.error(f"A data check ended with status {child.process.returncode}.")
        raise Unavailable("The check broke off. The server's log has the cause.")


def _reworded(value: Any, folders: dict[str, str], is_message: bool = False) -> Any:
    """Put the messages in a check's result in the API's terms, leaving the text of the rows as it is."""
    if isinstance(value, dict):
        return {key: _reworded(part, folders, key in _MESSAGE_KEYS) for key, part in value.items()}
    if isinstance(value, list):
        return [_reworded(part, folders, is_message) for part in value]
    return in_api_terms(value, folders) if is_message and isinstance(value, str) else value


def estimate(spec: Spec, statistics: dict[str, Any], gpu: Gpu) -> Forecast:
    """Return the planner's forecast for a job, from the statistics of its data check."""

    def count_rows(spec: Spec, *_: object) -> tuple[Spec, BatchStats]:
        blind = spec.method == "full" and not statistics["learns_from_images"]
        return spec.updated({"full.projector": False} if blind else {}), _rows(statistics, spec.train)

    return forecast_from_config(objective_of(spec).with_defaults(spec), gpu, free_memory(), count_rows)


@cache
def local_gpu() -> Gpu | None:
    """Return this machine's first GPU, if the planner knows its type."""
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return find_gpu(names.partition("\n")[0])


def _rows(statistics: dict[str, Any], train: TrainSpec) -> BatchStats:
    """Describe the batches for the planner. The first epoch stands for the others."""
    lengths, size = statistics["lengths"], train.batch_size
    in_epochs = math.ceil(statistics["rows"] / size) * train.epochs if train.epochs else None
    steps = min(filter(None, (in_epochs, train.max_steps)))

    def batches() -> Iterator[list[int]]:
        for start in range(0, len(lengths), size):
            yield [length for sides in lengths[start : start + size] for length in sides]

    return BatchStats.sampled(islice(batches(), steps), statistics["longest"], steps, **statistics["shares"])


def shell_commands(spec: Spec, export: str, files_url: str, url: str | None, guarded: bool) -> str:
    """Write the job as shell commands.

    `files_url` is pinned, and `url` is the server's address, or None with an external Data Store.
    """
    repository, _, rest = files_url.removeprefix("hf://").removeprefix("datasets/").partition("@")
    commit, _, within = rest.partition("/")
    data = f"data/{repository.partition('/')[2]}-{commit[:8]}"  # a download keeps whatever else is in its folder
    kind = "dataset" if files_url.startswith("hf://datasets/") else "model"
    ours = f"HF_ENDPOINT={shlex.quote(f'{url}/v1/hf')}" + ' HF_TOKEN="$TUNEWRIGHT_TOKEN"' * guarded
    download = [
        ours if url else 'HF_ENDPOINT="${DATA_STORE_URL:?}/v1/hf"',
        shlex.join(["hf", "download", repository, "--repo-type", kind, "--local-dir", data]),
        shlex.join(["--revision", commit]),
    ]
    spec, usual = spec.updated({"data.path": f"{data}/{within}".rstrip("/")}), settings(Spec())
    changed = {key: value for key, value in settings(spec).items() if value != usual[key]}
    flags = [shlex.join([flag, changed.pop(key)]) for key, flag in _FLAGS.items()]
    train = ["tunewright train --out run", *flags, *(shlex.quote(_setting(*change)) for change in changed.items())]
    lines = (download, train, [f"tunewright export run --to {export} --step best --out tuned"])
    return "\n\n".join(" \\\n  ".join(_wrap(words)) for words in lines)


def sdk_code(request: dict[str, Any], url: str, guarded: bool) -> str:
    token = {"Authorization": _Code('"Bearer " + os.environ["TUNEWRIGHT_TOKEN"]')}
    client = {"base_url": url, "inference_base_url": url} | ({"default_headers": token} if guarded else {})
    return (
        "import os\n\n" * guarded
        + "from nemo_microservices import NeMoMicroservices\n\n"
        + f"client = NeMoMicroservices({_keywords(client)})\n"
        + f"job = client.customization.jobs.create({_keywords(request)})\n"
        + "print(job.id, job.output_model)"
    )


def _setting(key: str, value: Any) -> str:
    """Write a setting as KEY=VALUE.

    Text that would be misread that way, such as a template's `{%`, goes inside its section.
    """
    plain = f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
    with suppress(SpecError):
        if settings(Spec().updated(plain))[key] == value:
            return plain
    section, _, name = key.partition(".")
    inside = yaml.safe_dump({name: value}, default_flow_style=True, sort_keys=False, width=math.inf)
    return f"{section}={inside.strip()}"


def _wrap(words: list[str], width: int = 56) -> list[str]:
    lines = words[:1]
    for word in words[1:]:
        lines += [f"{lines.pop()} {word}"] if len(lines[-1]) + len(word) < width else [word]
    return lines


class _Code(str):
    """Python source, which `_literal` does not quote."""


def _keywords(arguments: dict[str, Any]) -> str:
    return "".join(f"\n    {name}={_literal(value, '    ')}," for name, value in arguments.items()) + "\n"


def _literal(value: Any, indent: str) -> str:
    if isinstance(value, dict) and value:
        inner = indent + "    "
        entries = "".join(f"\n{inner}{_literal(key, '')}: {_literal(part, inner)}," for key, part in value.items())
        return f"{{{entries}\n{indent}}}"
    if isinstance(value, _Code):
        return value
    quoted = repr(value)
    return f'"{quoted[1:-1]}"' if isinstance(value, str) and not {'"', "'"} & {*value} else quoted
