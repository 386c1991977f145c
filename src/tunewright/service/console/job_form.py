"""The server's side of the console's job form.

It fills the form as a job or a command-line run was made. It also previews a job before it starts: it checks the data,
estimates the cost, and writes the job as shell or SDK code.
"""

import json
import logging
import math
import os
import re
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from fastapi import HTTPException
from pydantic import ValidationError

from tunewright.config.matrix_names import as_megatron_means
from tunewright.config.spec import MTP_WEIGHT, GrpoSpec, Spec, settings
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, text_of
from tunewright.data.files import Cell, ConfinedFolder, RawRow, column_name
from tunewright.data.questions import parse_question
from tunewright.data.schemas import PlainText, parse_row
from tunewright.errors import DataError, SpecError
from tunewright.launch.dist_env import free_memory
from tunewright.plan.forecast import Forecast, forecast_from_config
from tunewright.plan.job import BatchStats, Gpu, find_gpu
from tunewright.plan.sampling import with_answers
from tunewright.runs.child import Child
from tunewright.service.api import Unavailable, describe_error
from tunewright.service.datastore import DataStore, Location
from tunewright.service.devices import confined_to, listed_gpus
from tunewright.service.jobs.commands import in_api_terms
from tunewright.service.jobs.job import JobRecord
from tunewright.service.jobs.schemas import (
    DpoParameters,
    GrpoParameters,
    Hyperparameters,
    LoraParameters,
    SftParameters,
)
from tunewright.service.jobs.submissions import JOB_SETTINGS, TRAINING_OBJECTIVES, custom_settings
from tunewright.service.server import inheritable_variables
from tunewright.service.tasks import PeriodicTask, scratch
from tunewright.training.objectives import objective_of

Form = dict[str, Any]  # the query of the page for a new job
_TRAINING_TYPES = {objective: training_type for training_type, objective in TRAINING_OBJECTIVES.items()}
_SECTIONS = {"lora": LoraParameters(), "sft": SftParameters(), "dpo": DpoParameters(), "grpo": GrpoParameters()}
_FIELDS = {
    "training_type": "training",
    "finetuning_type": "finetuning",
    "epochs": "epochs",
    "max_steps": "steps",
    "batch_size": "batch",
    "learning_rate": "rate",
    "seed": "seed",
    "lora.adapter_dim": "rank",
    "lora.alpha": "alpha",
    "distillation.teacher": "teacher",
    "grpo.reward": "reward",
    "grpo.num_prompts_per_step": "batch",
    "grpo.num_generations_per_prompt": "answers",
    "grpo.max_new_tokens": "length",
    "grpo.generation_temperature": "temperature",
}
_SETTING_FIELDS = {"train.patience_epochs": "patience", "parallel.processes": "gpus"}
# A run stores what was chosen for it: these for its machine, and the usual values below for its model.
_FOR_THE_MACHINE = ("parallel.", "train.device", "train.dtype", "train.pack_tokens", "train.recompute", "train.offload")
_FOR_THE_MODEL = {"model.weights": ("bf16",), "lora.experts": ("none", "shared"), "train.mtp_weight": (0, MTP_WEIGHT)}

MAX_WAITING, MAX_SECONDS = 8, 600
UNWANTED_SECONDS = 3.0  # a page that waits asks twice a second
_RESULTS_KEPT = 32
_MESSAGE_KEYS = ("problem", "reason", "path", "notes", "obstacle")
_log = logging.getLogger("tunewright")
CheckResult = dict[str, Any]  # what `child_tasks.inspect_dataset` returns
_NOT_ON_A_HUB = re.compile(r"--|\.\.|[@+]|\.git$|[.-](/|$)|[^/]{97}")  # the Data Store takes more names than `hf` does
_FLAGS = {"model.path": "--model", "data.path": "--data"}


# Filling the form


def form_of_job(job: JobRecord) -> Form:
    accepted, data = job.accepted, job.accepted.dataset_parameters
    own = custom_settings(accepted.custom_fields)
    tools = {"dataset_parameters.tools": data.tools} if data and data.tools else {}
    form = _form(accepted.hyperparameters, own, tools) | {"dataset": accepted.dataset, "config": accepted.config}
    if data and data.max_skipped is not None:
        form["skipped"] = _percent(data.max_skipped)
    return form | {key: value for key, value in (("name", accepted.name), ("teacher", job.inputs.teacher)) if value}


def form_of_run(spec: Spec) -> tuple[Form | None, list[str]]:
    """Return the form and the run's own settings that it leaves out. There is no form if no job could be like it."""
    try:
        given, carried = _hyperparameters(spec)
    except ValidationError:  # as for pretraining, or a user's own reward
        return None, []
    defaults = settings(Spec())
    others = {
        key: value
        for key, value in settings(spec).items()
        if value not in (defaults[key], *_FOR_THE_MODEL.get(key, ()))
        and key not in (*carried, "model.path", "data.path", "data.max_skipped")
        and not key.startswith((*_FOR_THE_MACHINE, "recipe."))
    }
    own = {key: value for key, value in others.items() if JOB_SETTINGS.fullmatch(key)}
    form = _form(given.resolved(), own, {}) | {
        "config": spec.model.path,
        "dataset": Path(spec.data.path).name or "Its data",  # which is no dataset's name, so the form asks for one
        "skipped": _percent(spec.data.max_skipped),
    }
    return form, [key for key in others if key not in own]


def _hyperparameters(spec: Spec) -> tuple[Hyperparameters, set[str]]:
    """Return the hyperparameters that stand for a spec, and the keys of the settings that they reproduce."""
    values, train, training_type = settings(spec), spec.train, _TRAINING_TYPES.get(spec.objective, spec.objective)
    keys = Hyperparameters(finetuning_type="lora").spec_keys()
    tree: dict[str, Any] = {name: values[key] for name, key in keys.items()} | {
        "training_type": training_type,
        "finetuning_type": "lora" if spec.method == "lora" else "all_weights",
        "max_steps": train.max_steps,
        "optimizer": f"{train.optimizer}_with_{'flat_lr' if train.schedule == 'constant' else 'cosine_annealing'}",
    }
    carried = {*keys.values(), "objective", "method", "train.max_steps", "train.optimizer", "distill.teacher"}
    for section in _SECTIONS.keys() & {spec.method, training_type}:
        keys = _SECTIONS[section].spec_keys()
        tree[section] = {name: values[key] for name, key in keys.items()}
        carried |= {*keys.values()}
    if train.schedule == "constant":
        tree["min_learning_rate"] = None
        carried.add("train.schedule")
    if "lora" in tree and as_megatron_means(spec.lora.targets) == spec.lora.targets:
        tree["lora"]["target_modules"] = spec.lora.targets
        carried.add("lora.targets")
    if "grpo" in tree and spec.grpo.scale_rewards == "none":
        tree["grpo"]["normalize_rewards"] = False
        carried.add("grpo.scale_rewards")
    if spec.distill.teacher:
        tree["distillation"] = {"teacher": spec.distill.teacher}
    return Hyperparameters.model_validate(tree), carried


def _form(given: Hyperparameters, own: dict[str, Any], more: dict[str, Any]) -> Form:
    """Fill the fields. A hyperparameter with none goes in `others`, unless a new job would get that value anyway."""
    values = dict(_flattened(given))
    decisive = given.model_dump(include={"training_type", "finetuning_type", "learning_rate", "optimizer"})
    sft = SftParameters(**SftParameters().spec_defaults())
    usual = dict(_flattened(Hyperparameters(**decisive, sft=sft).resolved()))
    usual["lora.use_dora"] = False
    usual["optimizer"] = Hyperparameters(finetuning_type="lora").resolved().optimizer
    others = {name: value for name, value in values.items() if name not in _FIELDS and value != usual.get(name)}
    written = {key: _as_typed(value) for key, value in own.items() if value is not None}
    form = {field: _as_typed(values[name]) for name, field in _FIELDS.items() if name in values}
    form |= {field: written.pop(key) for key, field in _SETTING_FIELDS.items() if key in written}
    if (given.max_steps or 0) < 1:
        form.pop("steps", None)
    form["settings"] = " ".join(f"{key}={value}" for key, value in written.items())
    form["others"] = "\n".join(f"{name}={_as_json(value)}" for name, value in (others | more).items())
    return {"epochs": ""} | {field: value for field, value in form.items() if value}  # no epochs means no limit


def _flattened(given: Hyperparameters) -> Iterator[tuple[str, Any]]:
    """Yield dotted names and their values, without llama-stack's extra keys, which do nothing."""
    extra = {*(given.lora.model_extra or ())} if given.lora else set()
    for name, value in given.model_dump(exclude_none=True, exclude={"lora": extra}).items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", part) for inner, part in value.items())
        else:
            yield name, value


def _as_typed(value: Any) -> str:
    return ",".join(map(_as_json, value)) if isinstance(value, list | tuple) else _as_json(value)


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _percent(share: float) -> str:
    return f"{100 * share:.6g}"


# Previewing a job


@dataclass(frozen=True)
class _CheckRequest:
    files_url: str
    spec: str
    dataset: str = field(compare=False)


class DataChecks(PeriodicTask):
    """Checks datasets in child processes, one at a time, and caches the results by commit."""

    def __init__(self, home: Path, files: DataStore) -> None:
        super().__init__("Checking data", self._check_waiting, 60)
        self._home, self._files, self._lock = home, files, threading.Lock()
        self._waiting = dict[_CheckRequest, float]()  # with when each was last asked
        self._results = dict[_CheckRequest, CheckResult]()
        self._child: Child | None = None
        self._current: _CheckRequest | None = None  # None too once it has been dropped

    def __exit__(self, *_: object) -> None:
        with self._lock:
            for request in list(self._waiting):
                self._drop(request)
        super().__exit__()

    def result(self, dataset: str, pinned_url: str, spec: Spec) -> CheckResult | None:
        """Return the check's result, or queue it and return None.

        Only settings that affect reading count, so one check serves many jobs.
        """
        own = objective_of(spec)
        objective = spec.objective if own.takes_pairs or own.sampling(spec) else "sft"  # these read rows differently
        grpo = GrpoSpec(reward=spec.grpo.reward, max_new_tokens=spec.grpo.max_new_tokens)
        settings = Spec(model=spec.model, data=spec.data, objective=objective, grpo=grpo).updated("data.confined=true")
        request = _CheckRequest(pinned_url, settings.model_dump_json(), dataset)
        with self._lock:
            if found := self._results.pop(request, None):
                if not found.get("passing"):  # or else asking again tries again
                    self._results[request] = found
                return found
            for other, asked in list(self._waiting.items()):
                if other != request and time.monotonic() - asked > UNWANTED_SECONDS:  # no page polls for it any more
                    self._drop(other)
            if request not in self._waiting and len(self._waiting) >= MAX_WAITING:
                raise HTTPException(429, f"{MAX_WAITING} checks are already waiting. Try again later.")
            self._waiting[request] = time.monotonic()
        self.wake()
        return None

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

    def _check_waiting(self) -> None:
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
                    del self._results[next(iter(self._results))]  # the least recently asked for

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


def read_row(cells: dict[str, str], changes: dict[str, Any], pairs: bool, prompts: bool) -> dict[str, Any]:
    """Return a row's messages under these settings, and the field that each of its columns was read as."""
    columns = Columns.of(Spec().updated(changes).data, pairs=pairs)
    given, nowhere = {name: Cell(cell) for name, cell in cells.items()}, Path(os.devnull)
    try:
        if prompts:
            question = parse_question(RawRow(1, given, folder=nowhere), columns, confined=True)
            asked = [[role, text, False] for role, text, _ in _turns(question.prompt)]
            row, turns = question.row, [*asked, ["reference", question.reference, False]]
        else:
            row = parse_row(given, ConfinedFolder(nowhere), columns)
            row.require_answer()
            turns = _turns(row.content) + ([["rejected", *_turns(row.rejected)[-1][1:]]] if row.rejected else [])
    except DataError as error:
        return {"problem": in_api_terms(str(error), {})}
    read = {name: field for field, names in row.fields.read.items() for name in names}
    return {"turns": turns, "read": {name: read.get(column_name(name)) for name in cells}}


def _turns(content: Conversation | PlainText) -> list[list[Any]]:
    """List each message's role and text, and whether it carries loss."""
    if isinstance(content, PlainText):
        return [["text", text, has_loss] for text, has_loss in content.pieces]
    return [[turn["role"], text_of(turn), index in content.trained] for index, turn in enumerate(content.messages)]


def estimate(spec: Spec, statistics: dict[str, Any], gpu: Gpu) -> Forecast:
    """Return the planner's forecast for a job, from the statistics of its data check."""

    def count_rows(spec: Spec, *_: object) -> tuple[Spec, BatchStats]:
        """Describe the batches. The first epoch stands for the others."""
        lengths, train = statistics["lengths"], spec.train
        in_epochs = math.ceil(statistics["rows"] / train.batch_size) * train.epochs if train.epochs else None
        steps = min(filter(None, (in_epochs, train.max_steps)))
        starts = range(0, len(lengths), train.batch_size)[:steps]
        batches = (list(chain.from_iterable(lengths[start : start + train.batch_size])) for start in starts)
        if spec.method == "full" and not statistics["learns_from_images"]:
            spec = spec.updated({"full.projector": False})
        stats = BatchStats.sampled(batches, statistics["longest"], steps, **statistics["shares"])
        return spec, with_answers(stats, sampling) if (sampling := objective_of(spec).sampling(spec)) else stats

    return forecast_from_config(objective_of(spec).with_defaults(spec), gpu, free_memory(), count_rows)


@cache
def local_gpu() -> Gpu | None:
    """Return this machine's first GPU, if the planner knows its type."""
    with suppress(SpecError):
        return find_gpu(next(iter(listed_gpus().values()), ""))
    return None


def shell_commands(spec: Spec, export: str, files_url: str, url: str | None, guarded: bool) -> str:
    """Write the job as shell commands.

    `files_url` is pinned, and `url` is the server's address, or None with an external Data Store.
    """
    location = Location.parse(files_url)
    repository, commit = location.repository, location.revision
    data = f"data/{repository.name}-{commit[:8]}"  # a download keeps whatever else is in its folder
    ours = f"HF_ENDPOINT={shlex.quote(f'{url}/v1/hf')}" + ' HF_TOKEN="$TUNEWRIGHT_TOKEN"' * guarded
    download = [
        ours if url else 'HF_ENDPOINT="${DATA_STORE_URL:?}/v1/hf"',
        shlex.join(["hf", "download", repository.id, "--repo-type", repository.kind[:-1], "--local-dir", data]),
        shlex.join(["--revision", commit]),
    ]
    spec, usual = spec.updated({"data.path": f"{data}/{location.path}".rstrip("/")}), settings(Spec())
    changed = {key: value for key, value in settings(spec).items() if value != usual[key]}
    flags = [shlex.join([flag, changed.pop(key)]) for key, flag in _FLAGS.items()]
    train = ["tunewright train --out run", *flags, *(shlex.quote(_setting(*change)) for change in changed.items())]
    lines = (download, train, [f"tunewright export run --to {export} --step best --out tuned"])
    refused = "# `hf` refuses this dataset's name. Upload its files under another.\n" * bool(
        _NOT_ON_A_HUB.search(repository.id)
    )
    return refused + "\n\n".join(" \\\n  ".join(_wrap(words)) for words in lines)


def sdk_code(request: dict[str, Any], url: str, guarded: bool) -> str:
    client = _keywords({"base_url": url, "inference_base_url": url})
    if guarded:
        header = '"Authorization": "Bearer " + os.environ["TUNEWRIGHT_TOKEN"]'
        client += f"    default_headers={{\n        {header},\n    }},\n"
    return (
        "import os\n\n" * guarded
        + "from nemo_microservices import NeMoMicroservices\n\n"
        + f"client = NeMoMicroservices({client})\n"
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


def _keywords(arguments: dict[str, Any]) -> str:
    return "".join(f"\n    {name}={_literal(value, '    ')}," for name, value in arguments.items()) + "\n"


def _literal(value: Any, indent: str) -> str:
    if isinstance(value, dict) and value:
        inner = indent + "    "
        entries = "".join(f"\n{inner}{_literal(key, '')}: {_literal(part, inner)}," for key, part in value.items())
        return f"{{{entries}\n{indent}}}"
    quoted = repr(value)
    return f'"{quoted[1:-1]}"' if isinstance(value, str) and not {'"', "'"} & {*value} else quoted
