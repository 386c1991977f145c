"""Checking data sets in child processes, one at a time, and remembering the results by commit."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fastapi import HTTPException

from tunewright.config.spec import Spec
from tunewright.service import problems
from tunewright.service.chores import Chore
from tunewright.service.console.scratch import scratch
from tunewright.service.devices import confined_to
from tunewright.service.jobs.wording import in_api_terms
from tunewright.service.settings import inheritable
from tunewright.service.stores.protocols import DataStore
from tunewright.training.objectives import objective_of

MOST_WAITING, MOST_SECONDS = 8, 600
UNWANTED_SECONDS = 3.0  # a page that waits asks twice a second
_RESULTS_KEPT = 32
_log = logging.getLogger("tunewright")

Survey = dict[str, Any]  # what `worker.survey` answers


@dataclass(frozen=True)
class _Question:
    files_url: str
    spec: str
    dataset: str = field(compare=False)


class Checks:
    def __init__(self, home: Path, files: DataStore) -> None:
        self._home, self._files, self._lock = home, files, threading.Lock()
        self._waiting = dict[_Question, float]()  # with when each was last asked
        self._results = OrderedDict[_Question, Survey]()
        self._chore = Chore("Checking data", self._work, 60)
        self._child: subprocess.Popen[bytes] | None = None
        self._current: _Question | None = None  # None too once it has been dropped

    def __enter__(self) -> Self:
        self._chore.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._lock:
            for question in list(self._waiting):
                self._drop(question)
        self._chore.__exit__(kind, error, trace)

    def result(self, dataset: str, pinned_url: str, spec: Spec) -> Survey | None:
        """None until it is ready. Only what decides how rows are read counts, so one check serves many jobs."""
        objective = "dpo" if objective_of(spec).takes_pairs else "sft"  # a row may be a pair beside its messages
        settings = Spec(model=spec.model, data=spec.data, objective=objective).updated({"data.confined": True})
        question = _Question(pinned_url, settings.model_dump_json(), dataset)
        with self._lock:
            if found := self._results.pop(question, None):
                if not found.get("passing"):  # or else asking again tries again
                    self._results[question] = found
                return found
            self._drop_unwanted(but=question)
            if question not in self._waiting and len(self._waiting) >= MOST_WAITING:
                raise HTTPException(429, f"{MOST_WAITING} checks are already waiting. Try again later.")
            self._waiting[question] = time.monotonic()
        self._chore.wake()
        return None

    def _drop_unwanted(self, but: _Question) -> None:
        """A check that its page has left gives way to another."""
        for question, asked in list(self._waiting.items()):
            if question != but and time.monotonic() - asked > UNWANTED_SECONDS:
                self._drop(question)

    def _drop(self, question: _Question) -> None:
        del self._waiting[question]
        if question == self._current:
            self._current = None
            if self._child:
                self._child.kill()

    def _next(self) -> _Question | None:
        with self._lock:
            self._current, self._child = next(iter(self._waiting), None), None
            return self._current

    def _work(self) -> None:
        while question := self._next():
            try:
                found = self._check(question)
            except Exception as error:
                found = {"problem": problems.cause(error), "passing": True}
            with self._lock:
                if self._current:
                    self._results[question] = found
                    del self._waiting[question]
                if len(self._results) > _RESULTS_KEPT:
                    self._results.popitem(last=False)

    def _check(self, question: _Question) -> Survey:
        with scratch(self._home) as folder:
            self._files.fetch(question.files_url, data := folder / "data")
            spec = Spec.model_validate_json(question.spec).updated({"data.path": data})
            (folder / "spec.yaml").write_text(spec.to_yaml(), "utf-8")
            self._run(folder)
            reword = partial(_reworded, {str(data): question.dataset})
            return json.loads((folder / "answer.json").read_text(), object_hook=reword)

    def _run(self, folder: Path) -> None:
        """Its cache is its own, since rows are cached by their path, which is about to go."""
        arguments = (folder / "spec.yaml", folder / "answer.json", MOST_SECONDS)
        variables = inheritable() | confined_to([]) | {"TUNEWRIGHT_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
        variables["PYTHONPATH"] = os.pathsep.join(path or os.curdir for path in sys.path)
        with self._lock:
            if not self._current:
                raise problems.Unavailable("The check is no longer wanted.")
            command = [sys.executable, "-P", "-m", "tunewright.service.console.survey", *map(str, arguments)]
            self._child = child = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
            )
        with child:
            try:
                _, errors = child.communicate(timeout=MOST_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                limit = f"The check passed its limit of {MOST_SECONDS // 60} minutes."
                raise problems.Unavailable(f"{limit} A job can still be started, and checks its own rows.") from None
        if child.returncode:
            if self._current:
                _log.error(f"A check of data ended with {child.returncode}. {errors[-4000:].decode(errors='replace')}")
            raise problems.Unavailable("The check broke off. The server's log has the cause.")


def _reworded(folders: dict[str, str], fields: dict[str, Any]) -> dict[str, Any]:
    """What is said of the rows, but not their own text."""
    said = {
        key: in_api_terms(fields[key], folders)
        for key in ("problem", "reason", "path")
        if isinstance(fields.get(key), str)
    }
    notes = {"notes": [in_api_terms(note, folders) for note in fields["notes"]]} if "notes" in fields else {}
    return fields | said | notes
