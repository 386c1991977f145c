"""The cookbook's optional GRPO stage: a second run that starts from the supervised adapters, and its scores."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewright.cookbook.config import CookbookConfig
from tunewright.cookbook.dataprep import TRAIN
from tunewright.cookbook.experiment import Experiment
from tunewright.data.conversation import text_of
from tunewright.evaluation.evaluate import interval
from tunewright.runs import atomic
from tunewright.runs.folder import checkpoint_folder

_TASK = re.compile(r"Task: (TAT-DQA|CodeFinQA|CodeTAT-QA)(/\S+)?\n")


class GrpoStage(Experiment):
    """Its run lies in the supervised run's folder, so that it cannot outlive the adapters that it started from."""

    step = "grpo"
    keys: Mapping[str, str] = {"train.max_steps": "GRPO_STEPS", "lora.init": "the supervised checkpoint"}

    def __init__(self, config: CookbookConfig) -> None:
        """It can train only if it is made after the supervised run has finished."""
        super().__init__(config)
        assert config.grpo_spec
        supervised, self.run, self._spec = config.run, config.grpo_run, config.grpo_spec
        self._rows = config.dataprep_dir / TRAIN
        if supervised.exists() and supervised.last_step:
            start = checkpoint_folder(supervised, supervised.best_step or supervised.last_step)
            then = Path(self.run.spec.lora.init or "") if self.run.exists() and self.run.last_step else start
            start = then if then.name == start.name else start  # the workspace may have moved since
            arguments = supervised.spec.data.template_args | self._spec.data.template_args
            self._spec = self._spec.updated({"lora.init": start, "data.template_args": arguments})

    @property
    def _remedy(self) -> str:
        return f"Move {self.run.path} away, and the grpo step starts again from the supervised adapters."

    def write_rows(self) -> None:
        """Copy the training rows with their tasks, which choose the metrics. Only their prompts name them."""
        lines = self._rows.read_bytes().splitlines()
        file, text = Path(self._spec.data.path), b"".join(_with_task(line) + b"\n" for line in lines)
        if not (file.exists() and file.read_bytes() == text):
            with atomic.staged(file) as draft:
                draft.write_bytes(text)


def _with_task(line: bytes) -> bytes:
    with suppress(ValueError, LookupError, TypeError):  # it is not a finance row, and training judges it
        row = json.loads(line)
        if found := _TASK.match(text_of(row["messages"][-2])):
            task = found[1] + (found[2] or "/" * (found[1] == "TAT-DQA"))  # an answer's type changes only its F1
            return json.dumps({"task": task} | row).encode()
    return line


def compare_stages(supervised: dict[str, Any], grpo: dict[str, Any]) -> dict[str, Any]:
    """Return the three models' exact match on each task, and what GRPO gained on the supervised model, row by row."""
    pairs = list(zip(supervised["rows"], grpo["rows"], strict=True))

    def summary(own: list[tuple[Any, Any]]) -> dict[str, Any]:
        scores = [(first["base"]["em"], first["model"]["em"], second["model"]["em"]) for first, second in own]
        columns = zip(*((*row, row[2] - row[1]) for row in scores), strict=True)
        names = "base", "supervised", "grpo", "gain"
        return {"rows": len(own)} | {name: {"em": interval(ems)} for name, ems in zip(names, columns, strict=True)}

    tasks = {task: summary([pair for pair in pairs if pair[0]["task"] == task]) for task in supervised["tasks"]}
    return {"all": summary(pairs), "tasks": tasks}
