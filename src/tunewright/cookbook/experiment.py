"""One named run in a workspace, and its steps: train and merge."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import torch

from tunewright.config.spec import Spec
from tunewright.cookbook.base import Base
from tunewright.cookbook.config import Config
from tunewright.cookbook.room import Need
from tunewright.data import reading
from tunewright.data.dataset import DataReport, fingerprint
from tunewright.data.encoder import Encoder
from tunewright.errors import Conflict, ModelError, RoundedAway, RunError
from tunewright.exporting.export import export
from tunewright.models import lora
from tunewright.models.registry import open_model
from tunewright.runs import atomic, folder
from tunewright.runs.folder import Event, Run
from tunewright.training import identity
from tunewright.training.launch import train
from tunewright.training.overlap import PROMPTS
from tunewright.training.probe import PROBE

_CHECKPOINT_BYTES = 12  # for each trained value: itself and two moments, in float32
# In this order, so that what a kill leaves is still a run, or nothing.
_BEFORE_A_CHECKPOINT = (
    *(f".*{atomic.PARTIAL}", PROBE, PROMPTS, folder.REPORT, folder.TRACKING),
    *(folder.EVENTS, folder.SPEC, folder.INPUTS),
)
_KEYS = {"train.max_steps": "MAX_STEPS", "train.epochs": "EPOCHS"}
_log = logging.getLogger("tunewright")


class Experiment:
    def __init__(self, config: Config, base: Base) -> None:
        self._spec, self._base = config.spec, base
        self.run, self.merged = Run(config.run), config.run / "merged_hf"
        self._verified = False

    @property
    def finished(self) -> bool:
        """A run that stopped early is not, once it is given more patience."""
        ends = [event for event in self.run.events()[-1:] if event["event"] == "end"]
        return bool(ends) and (not ends[0]["early"] or self.run.spec.train.patience == self._spec.train.patience)

    def check_settings(self) -> None:
        """A smoke run must never pass for the full run that is now asked for."""
        with _refusing():
            if not self.run.exists():
                return folder.check_available(self.run, resume=True)
            if self.run.spec.data.prompt_template and folder.STYLES not in folder.read_inputs(self.run):
                self._rewrite_spec({"data.prompt_template": None})  # release 0.1.0 recorded it, and did not apply it
            if self.run.last_step and (changes := identity.changed_settings(self._spec, self.run)):
                told = "; ".join(_told(key, *values) for key, values in changes.items())
                raise Conflict(f"Cannot use {self.run.path} with changed settings: {told}.")

    def needs(self, merging: bool) -> list[Need]:
        model, spec = self._base.open(), self._spec
        if spec.method == "full":  # a little too many, if the tower stays frozen
            trained = sum(math.prod(info.shape) for info in model.source.dequantized_tensors().values())
        else:
            trained = lora.count_values(lora.select(model.lora_targets(), spec.lora), spec.lora)
        each = _CHECKPOINT_BYTES * trained
        checkpoints = 0 if self.finished else each * ((spec.train.keep_checkpoints or 1) + 2)
        merged = sum(info.nbytes for info in model.source.dequantized_tensors().values()) if merging else 0
        return [("train", self.run.path, checkpoints), ("merge", self.merged, merged * (not self.merged.exists()))]

    def prepare(self) -> bool:
        """Whether there is any training to do. Only one process may call it."""
        if self.run.exists() and not self.run.last_step:  # it saved nothing, so its settings bind nothing
            with folder.locked(self.run.path):
                for pattern in _BEFORE_A_CHECKPOINT:
                    for leftover in self.run.path.glob(pattern):
                        atomic.remove(leftover)
        elif self.run.exists():
            self._verify()
        return not self.finished

    def train(self, layout: dict[str, Any], on_event: Callable[[Event], None] | None) -> None:
        train(self._spec.updated(layout), self.run.path, resume=True, on_event=on_event)
        self._verified = True

    def require_finished(self) -> None:
        if not self.finished:
            raise RunError(f"{self.run.path} has not finished training. Run the train step.")
        self._verify()

    def merge(self) -> bool:
        self.require_finished()
        if not atomic.is_vacant(self.merged):
            self._check_merged()
            return False
        try:
            report = export(self.run, self.merged, to="merged")
        except RoundedAway:
            _log.warning(
                "This run is too short to show in 16-bit weights, so it is merged in float32, at twice the size."
            )
            report = export(self.run, self.merged, to="merged", float32=True)
        for note in report.notes:
            _log.warning(note)
        _log.info(f"Merged into {self.merged}, keeping {report.update_kept:.1%} of the update. To serve it:")
        _log.info(f"  {report.serve}")
        return True

    def _check_merged(self) -> None:
        steps = [entry["step"] for entry in folder.read_exports(self.run) if Path(entry["path"]).name == "merged_hf"]
        if steps and steps[-1] != (self.run.best_step or self.run.last_step):
            stale = f"{self.merged} holds step {steps[-1]}, not the run's result. Remove it to merge again."
            if steps[-1] != self.run.last_step:  # release 0.1.0 merged the last step
                raise RunError(stale)
            _log.warning(stale)
        try:
            open_model(self.merged, Spec().updated("train.mtp_weight=0"), torch.device("cpu"))
            Encoder(self.merged, Spec().data)
        except ModelError as error:
            raise RunError(f"{error} Remove {self.merged} to merge again.") from None

    def _verify(self) -> None:
        """That the model and the rows are those that the run began with. Tells it if they have moved."""
        if self._verified:
            return
        spec, began = self._spec, date.fromisoformat(folder.read_inputs(self.run)["date"])
        gone = self.finished and isinstance(spec.data.validation, str) and not Path(spec.data.validation).exists()
        readable = identity.with_own_template(spec.updated("data.validation=0") if gone else spec, self.run)
        data, reports = reading.read_data(readable, self._base.folder, began, begun=True)
        rows = {"data": data.feed.fingerprint()} | ({} if gone else {"validation": fingerprint(data.validation)})
        if self.finished and self._was_tokenized_differently(reports[0]):
            rows = {}
        base = identity.base_fingerprints(self._base.folder, self._base.open().source)
        with _refusing():
            identity.check_unchanged(
                self.run, base | identity.tokenizer_fingerprints(self._base.folder, data.encoder) | rows
            )
        self._rewrite_spec({"model.path": self._base.folder.resolve(), "data.path": spec.data.path})
        self._verified = True

    def _rewrite_spec(self, changes: dict[str, Any]) -> None:
        if (changed := self.run.spec.updated(changes)) != self.run.spec:
            with folder.locked(self.run.path):
                atomic.write_text(self.run.path / folder.SPEC, changed.to_yaml())

    def _was_tokenized_differently(self, report: DataReport) -> bool:
        """Release 0.1.0 may have made other tokens of the same rows, so only their number can be compared."""
        then = self.run.events("start")[0]["data"][0]
        is_old = folder.STYLES not in folder.read_inputs(self.run)
        return is_old and then["rows"] + then["skipped"] == report.rows + len(report.skipped)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Conflict as conflict:
        raise Conflict(conflict.cause, "Choose a new EXPERIMENT_NAME; what is there stays as it is.") from None


def _told(key: str, *values: object) -> str:
    before, now = ("unset" if value is None else value for value in values)
    return f"{_KEYS.get(key, key)} was {before} and is now {now}"
