"""The cookbook's steps, run in order on this machine or queued as a chain of Slurm jobs."""

import json
import logging
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from tunewright.cookbook.config import CookbookConfig, read_config
from tunewright.cookbook.dataprep import TEST, TRAIN, Dataprep, DataprepSources
from tunewright.cookbook.experiment import DiskNeed, Experiment, check_disk_space, choose_layout, choose_processes
from tunewright.cookbook.rows import Progress, Row
from tunewright.data.conversation import text_of
from tunewright.data.sources import find_source
from tunewright.distributed.world import together, validating_together
from tunewright.errors import RunError, SpecError
from tunewright.evaluation.evaluate import ANSWERS, evaluate, interval
from tunewright.inference.engine import RunOrModel
from tunewright.launch import Task
from tunewright.launch.slurm import Jobs, Slurm, is_image_file, submit
from tunewright.runs import atomic
from tunewright.runs.folder import Event, Verdict, checkpoint_folder, locked
from tunewright.training.report import EVALUATION

_NEMO_IMAGE = re.compile(r"[/#]nvidian?/nemo(:|$)")
_STEPS = ("download", "dataprep", "convert", "try base", "train", "merge", "try", "grpo", "try grpo")
_TRAINING_STEPS, _GRPO_STEPS = ("train", "grpo"), {"grpo", "try grpo"}
_RUN_STEPS = {"train", "merge", "try", *_GRPO_STEPS}  # those that use the experiment's run
_MAX_NEW_TOKENS = 2048  # as in NVIDIA's cookbook
_log = logging.getLogger("tunewright")
_TASK = re.compile(r"Task: (TAT-DQA|CodeFinQA|CodeTAT-QA)(/\S+)?\n")


def run_cookbook(
    config: str | Path,
    *steps: str,
    on_event: Callable[[Event], None] | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Run these steps from a `config.env`, or all but "try base". `docs/reference.md` has the result's keys.

    An interrupted step continues, and a finished one is skipped if its inputs are unchanged.
    """
    try:
        with validating_together():
            settings = read_config(Path(config).expanduser())
            cookbook = _Cookbook(settings, _choose_steps(steps, settings), on_progress or (lambda *_: None))
        return cookbook.run(on_event)
    except OSError as error:
        if not error.filename:
            raise
        raise RunError(f"Cannot use {error.filename}: {error.strerror}.") from None


class GrpoStage(Experiment):
    """The optional GRPO stage, a second run that starts from the supervised adapters.

    It lies in the supervised run's folder, so that it cannot outlive the adapters that it started from.
    """

    step = "grpo"
    keys: Mapping[str, str] = {"train.max_steps": "GRPO_STEPS", "lora.init": "the supervised checkpoint"}

    def __init__(self, config: CookbookConfig) -> None:
        """It can train only if it is made after the supervised run has finished."""
        super().__init__(config)
        assert config.grpo_spec
        supervised, self.run, self._spec = config.run, config.grpo_run, config.grpo_spec
        self._config, self._rows = config, config.dataprep_dir / TRAIN
        if supervised.exists() and supervised.last_step:
            start = checkpoint_folder(supervised, supervised.best_step or supervised.last_step)
            then = Path(self.run.spec.lora.init or "") if self.run.exists() and self.run.last_step else start
            start = then if then.name == start.name else start  # the workspace may have moved since
            arguments = supervised.spec.data.template_args | self._spec.data.template_args
            self._spec = self._spec.updated({"lora.init": start, "data.template_args": arguments})

    @property
    def _remedy(self) -> str:
        return f"Move {self.run.path} away, and the grpo step starts again from the supervised adapters."

    def check_settings(self) -> None:
        """A missing reward should not wait until the supervised run has finished."""
        super().check_settings()
        for file in (name.rpartition(":")[0] for name in self._spec.grpo.reward):
            if file.endswith(".py") and not (self.finished or Path(file).expanduser().is_file()):
                raise SpecError(f"GRPO_SETTINGS names a reward in {file}, but there is no such file.")

    def write_rows(self) -> None:
        """Copy the training rows with what their rewards need: a finance row's task, or a user's row's columns."""
        file, config = Path(self._spec.data.path), self._config
        if config.source_path("TRAIN_FILE") and not config.has_source("TRAIN_FILE"):
            if file.exists() and self.run.exists():
                return
            raise SpecError("The GRPO stage takes each row's answer from TRAIN_FILE, which is gone. Put it back.")
        columns = defaultdict[str, deque[Row]](deque)  # equal rows may have different ones
        for row in DataprepSources(config).training_rows():
            columns[json.dumps(row.training)].append(row.scoring)
        text = b"".join(_with_columns(line, columns) + b"\n" for line in self._rows.read_bytes().splitlines())
        if not (file.exists() and file.read_bytes() == text):
            with atomic.staged(file) as draft:
                draft.write_bytes(text)


class _Cookbook:
    """One call of `run_cookbook`. Each step returns whether it had any work to do."""

    def __init__(self, config: CookbookConfig, steps: list[str], progress: Progress) -> None:
        self._config, self._steps, self._progress = config, steps, progress
        self._data = Dataprep(config)
        self._experiment = Experiment(config)
        self._result: dict[str, Any] = {"workspace": str(config.workspace), "steps": {}}

    def run(self, on_event: Callable[[Event], None] | None) -> dict[str, Any]:
        """Run the steps. Under a launcher the main rank runs them all, and the others join it only to train."""
        left = self._steps
        for number, step in enumerate([step for step in left if step in _TRAINING_STEPS] or [""]):
            before, layout = list(takewhile(step.__ne__, left)), None
            with together(self._config.spec.parallel.timeout) as world:
                if world.is_main and number == 0:
                    self._preflight()
                if world.is_main and "signal" not in self._result:
                    self._run_steps(before)
                    layout = self._prepare_training(step) if step else None
                layout = world.gather(layout)[0]
            if layout is not None:
                self._stage(step).train(layout, on_event)
            if world.is_main and step and "signal" not in self._result:
                self._record_training(step, worked=layout is not None)
            left = left[len(before) + 1 :]
        if world.is_main and "signal" not in self._result:
            self._run_steps(left)
        if world.is_main and _RUN_STEPS & {*self._steps}:
            verdict = Verdict.of(self._experiment.run)
            self._result["verdict"] = verdict and asdict(verdict)
        return self._result

    def _run_steps(self, steps: list[str]) -> None:
        base_eval = self._config.workspace / "base" / "eval"
        base = self._config.spec.updated("model.weights=auto")  # the setting is for training
        actions: dict[str, Callable[[], bool]] = {
            "download": self._download,
            "dataprep": self._dataprep,
            "convert": self._experiment.base.convert,
            "try base": lambda: self._try("base_evaluation", base, base_eval),
            "merge": self._experiment.merge,
            "try": self._try_tuned,
            "try grpo": self._try_grpo,
        }
        for step in steps:
            _log.info(f"== {step} ==")
            self._record_step(step, actions[step]())

    def _record_step(self, step: str, worked: bool) -> None:
        self._result["steps"][step] = "done" if worked else "skipped"
        if not worked:
            _log.info("Nothing to do: its result is there, from the same inputs.")

    def _preflight(self) -> None:
        """Check the settings, the inputs and the disk space of every step before the first one starts."""
        steps, needs = set(self._steps), list[DiskNeed]()
        experiment, base = self._experiment, self._experiment.base
        if steps & _RUN_STEPS:
            experiment.check_settings()
        if steps & _GRPO_STEPS:
            GrpoStage(self._config).check_settings()
        validation = self._config.spec.data.validation
        if "train" in steps and not experiment.finished and isinstance(validation, str):
            find_source(validation, "validation")
        if "download" in steps and (size := sum(base.missing().values())):
            needs.append(("download", base.folder, size))
            if "merge" in steps and not experiment.merged.exists():
                needs.append(("merge", experiment.merged, size))
        elif steps - {"dataprep"}:
            base.require()
            if not self._config.is_local and base.was_copied_in():
                _log.warning(f"{base.folder} holds a model that Tunewright did not fetch. It is taken for HF_MODEL.")
            if "train" in steps:
                needs += experiment.disk_needs("merge" in steps)
            if "grpo" in steps:
                needs += GrpoStage(self._config).disk_needs(merging=False)
        if steps - {"download", "convert"} and (reason := self._data.pending()):
            if "dataprep" not in steps:
                raise RunError(f"The rows in {self._data.path} are not ready: {reason}. Run the dataprep step.")
            needs += [("dataprep", *need) for need in self._data.sources.disk_needs().items()]
        check_disk_space(needs)
        self._config.workspace.mkdir(parents=True, exist_ok=True)

    def _download(self) -> bool:
        with locked(self._config.workspace):
            return self._experiment.base.download()

    def _dataprep(self) -> bool:
        with locked(self._config.workspace):
            if reason := self._data.pending():
                self._data.make(self._progress)
        self._result["data"] = self._data.describe()
        return bool(reason)

    def _stage(self, step: str) -> Experiment:
        return GrpoStage(self._config) if step == "grpo" else self._experiment

    def _ready_grpo(self) -> GrpoStage:
        self._experiment.require_finished()
        (stage := GrpoStage(self._config)).check_settings()
        with locked(self._config.workspace):
            stage.write_rows()
        return stage

    def _prepare_training(self, step: str) -> dict[str, Any] | None:
        """Return the parallel settings to train with, or None if the run has finished."""
        _log.info(f"== {step} ==")
        config, stage = self._config, self._ready_grpo() if step == "grpo" else self._experiment
        # The preflight could not size the checkpoints of a model that was still to be downloaded.
        check_disk_space(stage.disk_needs("merge" in self._steps))
        if not stage.prepare():
            return None
        if step == "grpo":  # each process samples with the whole model, so the file's degrees do not apply
            return {} if "parallel.processes" in config.grpo_settings else choose_processes(config)
        return choose_layout(config)

    def _record_training(self, step: str, worked: bool) -> None:
        run = (stage := self._stage(step)).run
        rows = run.events("start")[0]["data"][0]
        fields = {"run": str(run.path), "trained_rows": rows["rows"], "skipped_rows": rows["skipped"]}
        self._result |= {"grpo": fields} if step == "grpo" else fields
        self._record_step(step, worked)
        if not stage.finished:
            self._result["steps"][step] = "stopped"
            self._result["signal"] = run.events()[-1]["signal"]

    def _try_grpo(self) -> bool:
        (stage := self._ready_grpo()).require_finished()
        supervised, answered = self._experiment.run, False
        if "evaluation" not in self._result:
            answered = self._try("evaluation", supervised, None)
        if not (answers := stage.run.path / EVALUATION / ANSWERS).exists():  # the base's need not be generated again
            answers.parent.mkdir(exist_ok=True)
            atomic.write_text(answers, (supervised.path / EVALUATION / ANSWERS).read_text("utf-8"))
        answered |= self._try("grpo_evaluation", stage.run, None)
        self._result["comparison"] = _compare_stages(self._result["evaluation"], self._result["grpo_evaluation"])
        return answered

    def _try_tuned(self) -> bool:
        self._experiment.require_finished()
        answered = self._try("evaluation", self._experiment.run, None)
        found, checked = self._experiment.try_merged(self._data.path / TEST)
        self._result["merge_check"] = found
        if found:
            self._result["evaluation"]["notes"].append(found["text"])
        return answered or checked

    def _try(self, key: str, subject: RunOrModel, out: Path | None) -> bool:
        """Evaluate `subject` on the test rows, and put the scores in the result under `key`."""
        config, answered = self._config, []

        def count(done: int, total: int) -> None:
            answered.append(done)
            self._progress("answered", done, total)

        self._result[key] = evaluate(
            subject,
            self._data.path / TEST,
            out=out,
            max_new_tokens=config.max_new_tokens,
            default_max_new_tokens=_MAX_NEW_TOKENS,
            batch_size=config.try_batch_size,
            on_progress=count,
        )
        return bool(answered)


def submit_cookbook(config: str | Path, *steps: str, slurm: Slurm, dry_run: bool = False) -> Jobs:
    """Queue these steps, or all but "try base", as Slurm jobs. Each job reads the file again when it starts."""
    path = Path(config).expanduser().absolute()
    settings = read_config(path)
    chosen = _choose_steps(steps, settings)
    if settings.image and not slurm.image:
        if _NEMO_IMAGE.search(settings.image):
            _log.warning("CONTAINER_IMAGE is NVIDIA's NeMo image, which has no Tunewright, so no container is used.")
        else:
            image = settings.image
            slurm = replace(slurm, image=str(path.parent / Path(image).expanduser()) if is_image_file(image) else image)
    _check_before_submitting(settings, chosen)
    processes = slurm.processes(settings.spec.parallel.processes)
    if "train" in chosen and slurm.gpu_count and processes < (asked := settings.layout.get("GPUS_PER_NODE", 0)):
        _log.warning(f"The file asks for GPUS_PER_NODE={asked}, but training gets only what --gpus={slurm.gpus} gives.")
    workspace, spec = settings.workspace, settings.spec
    grpo = settings.grpo_spec or spec
    named = (spec.model.path, spec.lora.init, spec.data.validation, *map(settings.source_path, settings.sources))
    named += (grpo.data.validation, *(name.rpartition(":")[0] for name in grpo.grpo.reward if ":" in name))
    asked_for_grpo = grpo if "parallel.processes" in settings.grpo_settings else spec
    counts = {"train": processes, "grpo": slurm.processes(asked_for_grpo.parallel.processes)}
    places = [path, workspace, settings.hub_cache, *(Path(name) for name in named if isinstance(name, str | Path))]
    saves = {
        "download": (settings.model_dir, "*.safetensors"),
        "dataprep": (settings.dataprep_dir, "*.png"),
        "train": (settings.run.path, "state.json"),
        "try": (settings.run.path / "eval", "answers.jsonl"),
        "try base": (workspace / "base" / "eval", "answers.jsonl"),
        "grpo": (settings.grpo_run.path, "state.json"),
        "try grpo": (settings.grpo_run.path / "eval", "answers.jsonl"),
    }
    tasks = [
        Task(
            name=step.replace(" ", "-"),
            arguments=("run", str(path), step),
            on_gpu=step in ("train", "try", "try base", *_GRPO_STEPS),
            online=step in ("download", "dataprep"),
            saves=saves.get(step),
            uses=tuple(places),
            processes=counts.get(step, 1),
        )
        for step in chosen
    ]
    return submit(slurm, tasks, settings.jobs, {}, dry_run)


def _check_before_submitting(settings: CookbookConfig, steps: list[str]) -> None:
    """Refuse the mistakes that can be found without waiting in the queue."""
    if _RUN_STEPS & {*steps}:
        Experiment(settings).check_settings()
    if _GRPO_STEPS & {*steps}:
        GrpoStage(settings).check_settings()
    if "dataprep" in steps and Dataprep(settings).pending():
        for key in settings.sources:
            if (source := settings.source_path(key)) and not settings.has_source(key):
                raise SpecError(f"{key} names {source}, which does not exist.")


def _choose_steps(words: Sequence[str], config: CookbookConfig) -> list[str]:
    """Return the named steps in the cookbook's order, or the default steps if none is named."""
    left_out = {"try base", *(() if config.grpo_spec else _GRPO_STEPS)}
    given = re.findall(r"try base\b|try grpo\b|\S+", " ".join(words).lower())
    names = given or [step for step in _STEPS if step not in left_out]
    if unknown := [name for name in names if name not in _STEPS]:
        raise SpecError(f"There is no step {unknown[0]!r}. Choose from {', '.join(_STEPS)}.")
    if _GRPO_STEPS & {*names} and not config.grpo_spec:
        raise SpecError("The GRPO stage is off. To turn it on, set GRPO_STEPS in the file.")
    return [step for step in _STEPS if step in names]


def _with_columns(line: bytes, columns: Mapping[str, deque[Row]]) -> bytes:
    with suppress(ValueError, LookupError, TypeError):  # it was edited, and training judges it
        row = json.loads(line)
        own = waiting.popleft() if (waiting := columns.get(json.dumps(row))) else {}
        if "messages" in row and (found := _TASK.match(text_of(row["messages"][-2]))):
            task = found[1] + (found[2] or "/" * (found[1] == "TAT-DQA"))  # an answer's type changes only its F1
            own = {"task": task} | own
        return json.dumps(own | row).encode()
    return line


def _compare_stages(supervised: dict[str, Any], grpo: dict[str, Any]) -> dict[str, Any]:
    """Return the three models' exact match on each task, and what GRPO gained on the supervised model, row by row."""
    pairs = list(zip(supervised["rows"], grpo["rows"], strict=True))

    def summary(own: list[tuple[Any, Any]]) -> dict[str, Any]:
        scores = [(first["base"]["em"], first["model"]["em"], second["model"]["em"]) for first, second in own]
        columns = zip(*((*row, row[2] - row[1]) for row in scores), strict=True)
        names = "base", "supervised", "grpo", "gain"
        return {"rows": len(own)} | {name: {"em": interval(ems)} for name, ems in zip(names, columns, strict=True)}

    tasks = {task: summary([pair for pair in pairs if pair[0]["task"] == task]) for task in supervised["tasks"]}
    return {"all": summary(pairs), "tasks": tasks}
