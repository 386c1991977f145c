"""The cookbook's steps, in order, after all that can be checked ahead of them."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from tunewright.cookbook.base import Base
from tunewright.cookbook.config import read_config
from tunewright.cookbook.dataprep.folder import TEST, Dataprep
from tunewright.cookbook.dataprep.recipe import Progress
from tunewright.cookbook.experiment import Experiment
from tunewright.cookbook.layout import choose_layout
from tunewright.cookbook.order import chosen_steps
from tunewright.cookbook.room import Need, check_room
from tunewright.data.files.source import find
from tunewright.distributed.world import refusing_together, together
from tunewright.errors import RunError
from tunewright.evaluation.evaluate import evaluate
from tunewright.inference.engine import Subject
from tunewright.runs.folder import Event, locked
from tunewright.runs.verdict import Verdict

_log = logging.getLogger("tunewright")


def run_cookbook(
    config: str | Path,
    *steps: str,
    on_event: Callable[[Event], None] | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Run these steps from a `config.env`, or all but "try base". `docs/finance.md` has the result's keys.

    An interrupted step continues, and a finished one is skipped if its inputs are unchanged.
    """
    try:
        with refusing_together():
            path = Path(config).expanduser()
            cookbook = _Cookbook(path, chosen_steps(steps), on_event, on_progress or (lambda *_: None))
        return cookbook.run()
    except OSError as error:
        if not error.filename:
            raise
        raise RunError(f"Cannot use {error.filename}: {error.strerror}.") from None


class _Cookbook:
    def __init__(
        self, path: Path, steps: list[str], on_event: Callable[[Event], None] | None, progress: Progress
    ) -> None:
        self._config, self._steps, self._on_event, self._progress = read_config(path), steps, on_event, progress
        self._base = Base(self._config)
        self._data = Dataprep(self._config.workspace / "dataprep", self._config.recipe)
        self._experiment = Experiment(self._config, self._base)
        self._result: dict[str, Any] = {"workspace": str(self._config.workspace), "steps": {}}

    def run(self) -> dict[str, Any]:
        """Under a launcher, rank 0 takes every step, and the others join it only to train."""
        before, layout = list(takewhile(lambda step: step != "train", self._steps)), None
        with together(self._config.spec.parallel.timeout) as world:
            if world.is_main:
                self._check_ahead()
                self._take(before)
                layout = self._prepare_training() if "train" in self._steps else None
            layout = world.gather(layout)[0]
        if layout is not None:
            self._experiment.train(layout, self._on_event)
        if world.is_main and "train" in self._steps:
            self._note_training(worked=layout is not None)
            if "signal" not in self._result:
                self._take(self._steps[len(before) + 1 :])
        if world.is_main and {"train", "merge", "try"} & {*self._steps}:
            verdict = Verdict.of(self._experiment.run)
            self._result["verdict"] = verdict and asdict(verdict)
        return self._result

    def _take(self, steps: list[str]) -> None:
        actions: dict[str, Callable[[], bool]] = {
            "download": self._download,
            "dataprep": self._dataprep,
            "convert": self._base.convert,
            "try base": lambda: self._try("base_evaluation", self._config.spec, "base/eval"),
            "merge": self._experiment.merge,
            "try": self._try_tuned,
        }
        for step in steps:
            _log.info(f"== {step} ==")
            self._note(step, actions[step]())

    def _note(self, step: str, worked: bool) -> None:
        self._result["steps"][step] = "done" if worked else "skipped"
        if not worked:
            _log.info("Nothing to do: its result is there, from the same inputs.")

    def _check_ahead(self) -> None:
        """So that nothing fails after an hour that could have failed at once."""
        steps, needs, experiment = set(self._steps), list[Need](), self._experiment
        if steps & {"train", "merge", "try"}:
            experiment.check_settings()
        if "train" in steps and not experiment.finished and isinstance(held := self._config.spec.data.validation, str):
            find(held, "validation")
        if "download" in steps and (size := sum(self._base.missing().values())):
            needs += [("download", self._base.folder, size)]
            needs += [("merge", experiment.merged, size)] if "merge" in steps and not experiment.merged.exists() else []
        elif steps - {"dataprep"}:
            self._base.require()
            self._base.describe()
            needs += experiment.needs("merge" in steps) if "train" in steps else []
        if steps - {"download", "convert"} and (reason := self._data.pending()):
            if "dataprep" not in steps:
                raise RunError(f"The rows in {self._data.path} are not ready: {reason}. Run the dataprep step.")
            needs += [("dataprep", *need) for need in self._data.sources.needs(self._data.path).items()]
        check_room(needs)
        self._config.workspace.mkdir(parents=True, exist_ok=True)

    def _download(self) -> bool:
        with locked(self._config.workspace):
            return self._base.download()

    def _dataprep(self) -> bool:
        with locked(self._config.workspace):
            if reason := self._data.pending():
                self._data.make(self._progress)
        self._result["data"] = self._data.describe()
        return bool(reason)

    def _prepare_training(self) -> dict[str, Any] | None:
        """The layout to train with, unless the run has finished."""
        _log.info("== train ==")
        check_room(self._experiment.needs("merge" in self._steps))  # only now is a fresh download's shape known
        return choose_layout(self._config) if self._experiment.prepare() else None

    def _note_training(self, worked: bool) -> None:
        run = self._experiment.run
        rows = run.events("start")[0]["data"][0]
        self._result |= {"run": str(run.path), "trained_rows": rows["rows"], "skipped_rows": rows["skipped"]}
        self._note("train", worked)
        if not self._experiment.finished:
            self._result["steps"]["train"], self._result["signal"] = "stopped", run.events()[-1]["signal"]

    def _try_tuned(self) -> bool:
        self._experiment.require_finished()
        return self._try("evaluation", self._experiment.run, None)

    def _try(self, key: str, subject: Subject, out: str | None) -> bool:
        config, answered = self._config, []

        def count(done: int, total: int) -> None:
            answered.append(done)
            self._progress("answered", done, total)

        self._result[key] = evaluate(
            subject,
            self._data.path / TEST,
            out=config.workspace / out if out else None,
            max_new_tokens=config.max_new_tokens,
            batch_size=config.try_batch_size,
            on_progress=count,
        )
        return bool(answered)
