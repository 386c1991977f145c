"""One named run in a workspace: training it, merging it and checking the merge, its layout, and its disk space."""

import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from tunewright.config.recipes import recipe
from tunewright.config.spec import UNSET_LAYOUT, Spec
from tunewright.cookbook.base_model import BaseModelFolder
from tunewright.cookbook.config import DEGREE_KEYS, CookbookConfig
from tunewright.data import loader
from tunewright.data.columns import Columns
from tunewright.data.dataset import fingerprint
from tunewright.data.encoder import Encoder
from tunewright.data.questions import Question
from tunewright.data.sources import find_source
from tunewright.distributed.world import launched_size
from tunewright.errors import CheckError, Conflict, DataError, DiskFull, ModelError, RoundedAway, RunError, SpecError
from tunewright.evaluation.evaluate import read_questions
from tunewright.exporting.export import export
from tunewright.exporting.merge import verify_merged
from tunewright.inference.engine import DoesNotFit, Engine
from tunewright.inference.trained import TrainedRun
from tunewright.models import lora
from tunewright.models.registry import open_model, read_family
from tunewright.runs import atomic, folder
from tunewright.runs.folder import Event
from tunewright.training import identity, launch
from tunewright.training.predictions import SAMPLE, Fidelity, Sample, choose_sample, spread
from tunewright.training.report import EVALUATION, MERGE_CHECK, read_merge_check, write_run_report
from tunewright.training.samples import PROBE, PROMPTS, is_from_first_release, trained_on

_CHECKPOINT_BYTES = 12  # for each trained parameter: its value and two moments, in float32
# What a run writes before its first checkpoint. Removed in this order, a kill leaves either a valid run or nothing.
_BEFORE_A_CHECKPOINT = (
    f".*{atomic.PARTIAL}", PROBE, PROMPTS, SAMPLE, folder.REPORT, folder.TRACKING, folder.EVENTS, folder.SPEC,
    folder.INPUTS,
)  # fmt: skip
_HELD_OUT_ROWS = 32  # on which a merge is run
# Rounding a merge to BF16 moves its loss, and now and then sends a token to another expert.
_LOSS_TOLERANCE, _STANDARD_ERRORS = 0.02, 3  # the first is a share of the loss, or nats if that is below 1
_MOST_KL = 0.1  # two models may have the same loss by chance
_log = logging.getLogger("tunewright")

DiskNeed = tuple[str, Path, int]  # the step, the folder that it writes to, and the bytes


class Experiment:
    """The run that EXPERIMENT_NAME names. It is only ever resumed with the same settings, model and data."""

    step = "train"  # that trains it
    keys: Mapping[str, str] = {"train.max_steps": "MAX_STEPS", "train.epochs": "EPOCHS"}  # that stand for settings

    def __init__(self, config: CookbookConfig) -> None:
        self._spec, self.base = config.spec, BaseModelFolder(config)
        self.run, self.merged = config.run, config.run.path / "merged_hf"
        self._verified = False

    @property
    def finished(self) -> bool:
        """Whether training has ended. A run that stopped early is unfinished again if `train.patience` changes."""
        events = self.run.events()
        if not events or events[-1]["event"] != "end":
            return False
        return not events[-1]["early"] or self.run.spec.train.patience == self._spec.train.patience

    @property
    def _remedy(self) -> str:
        return "Choose a new EXPERIMENT_NAME; what is there stays as it is."

    def check_settings(self) -> None:
        """Refuse a run that has other settings, so that a smoke run is never taken for a full one."""
        with _suggesting(self._remedy):
            if not folder.has_begun(self.run):
                return folder.check_available(self.run, resume=True)
            if self.run.spec.data.prompt_template and is_from_first_release(self.run):
                self._rewrite_spec({"data.prompt_template": None})  # release 0.1.0 recorded it, and did not apply it
            if self.run.last_step and (changes := identity.changed_settings(self._spec, self.run)):
                described = "; ".join(_describe_change(self.keys.get(key, key), *both) for key, both in changes.items())
                raise Conflict(f"Cannot use {self.run.path} with changed settings: {described}.")

    def disk_needs(self, merging: bool) -> list[DiskNeed]:
        """Estimate the space for the checkpoints and, if `merging`, for the merged model."""
        model, spec = self.base.open(), self._spec
        tensors = model.source.dequantized_tensors().values()
        if spec.method == "full":  # an overestimate if the vision encoder is frozen
            trained = sum(math.prod(info.shape) for info in tensors)
        else:
            trained = lora.count_values(lora.select(model.lora_targets(), spec.lora), spec.lora)
        checkpoints = 0 if self.finished else _CHECKPOINT_BYTES * trained * ((spec.train.keep_checkpoints or 1) + 2)
        merged = sum(info.nbytes for info in tensors) if merging and not self.merged.exists() else 0
        return [(self.step, self.run.path, checkpoints), ("merge", self.merged, merged)]

    def prepare(self) -> bool:
        """Make the run folder ready, and return whether any training is left. Only one process may call this."""
        if folder.has_begun(self.run) and not self.run.last_step:  # it then starts again, under any settings
            with folder.locked(self.run.path):
                for pattern in _BEFORE_A_CHECKPOINT:
                    for leftover in self.run.path.glob(pattern):
                        atomic.remove(leftover)
        elif self.run.exists():
            self._verify()
        return not self.finished

    def train(self, layout: dict[str, Any], on_event: Callable[[Event], None] | None) -> None:
        launch.train(self._spec.updated(layout), self.run.path, resume=True, on_event=on_event)
        self._verified = True

    def require_finished(self) -> None:
        if not self.finished:
            raise RunError(f"{self.run.path} has not finished training. Run the {self.step} step.")
        self._verify()

    def merge(self) -> bool:
        """Export the merged model, and return False if it was already there."""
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
        if report.fidelity:
            _log.info(report.fidelity.text)
        _log.info(f"Merged into {self.merged}, keeping {report.update_kept:.1%} of the update. To serve it:")
        _log.info(f"  {report.serve}")
        return True

    def try_merged(self, test_file: Path) -> tuple[dict[str, Any] | None, bool]:
        """Require that any merged model has the trained model's tensors, and its loss on some held-out rows.

        Return what was found, and whether that took any work. A check stands until a file of the merge changes.
        """
        record, earlier = self.run.path / EVALUATION / MERGE_CHECK, read_merge_check(self.run)
        atomic.remove(record)  # so that a failure leaves none
        if atomic.is_vacant(self.merged):
            write_run_report(self.run)
            return None, False
        trained = TrainedRun.open(self.run, self._check_merged())
        try:
            sample = self._held_out_sample(trained, test_file)
            files = {file.name: file.stat() for file in self.merged.iterdir() if file.is_file()}
            versions = {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files.items()}
            key = folder.digest_of([versions, trained.fingerprint(), fingerprint([*sample])])
            found = earlier if earlier.pop("key", None) == key else {}
            if not (tensors := found.get("tensors")):
                _log.info(f"Reading every tensor of {self.merged}.")
                tensors = verify_merged(self.merged, trained)
            if not found.get("fidelity"):
                found = self._run_merged(trained, sample, tensors)
        except CheckError as error:
            remedy = (
                f"Remove it, and run the merge step again. The run's own scores are in {write_run_report(self.run)}."
            )
            raise CheckError(f"{self.merged} is damaged. {error} {remedy}") from None
        atomic.write_text(record, folder.dumps_with_checksum(found | {"key": key}))
        write_run_report(self.run)
        return found, found != earlier

    def _held_out_sample(self, trained: TrainedRun, test_file: Path) -> Sample:
        """Choose some test rows, and check that the merged model is given the same prompts as the trained one."""
        ours, theirs = Engine(trained), Engine(self.merged)
        questions = read_questions(find_source(test_file, "test"), Columns.of(trained.spec.data), "auto")[0]
        questions = spread(questions, 4 * _HELD_OUT_ROWS)
        seen = trained_on(self.run, (question.prompt for question in questions)) or [False] * len(questions)
        unseen = [question for question, was_seen in zip(questions, seen, strict=True) if not was_seen]
        examples = []
        for question in spread(unseen or questions, _HELD_OUT_ROWS):
            with suppress(DataError):  # the evaluation has named such rows
                _require_same_prompt(question, ours, theirs)
                example = ours.encoder.encode(question.answered)
                if len(example) <= (ours.encoder.context or len(example)):
                    examples.append(example)
        return choose_sample(examples, ours.encoder.media, _HELD_OUT_ROWS)

    def _run_merged(self, trained: TrainedRun, sample: Sample, tensors: int) -> dict[str, Any]:
        """Run the trained model and then the merged one, both unquantized, and require the same loss."""
        fidelity, outcome = None, "It was not run, since no test row could be encoded with its answer."
        try:
            if sample:
                _log.info(f"Running the trained model, and then {self.merged}, on {len(sample)} test rows.")
                Engine.for_check(trained, merged=self.merged).choose_format(max(map(len, sample)))
                expected = Engine.for_check(trained).predict(sample)
                fidelity = Engine.for_check(trained, merged=self.merged).compare(expected, "test rows")
                _require_agreement(fidelity)
                outcome = f"It was run unquantized. {fidelity.text}"
                if trained.spec.model.weights != "bf16" or trained.spec.train.matmul != "bf16":
                    outcome += " For this, the trained model was run unquantized too."
        except DoesNotFit as error:
            outcome = f"Its loss was not checked. {error}"
        text = f"All {tensors:,} tensors of {self.merged.name} are the trained model's. {outcome}"
        return {"step": trained.step, "tensors": tensors, "fidelity": fidelity and asdict(fidelity), "text": text}

    def _check_merged(self) -> int:
        """Check that an existing merged model is complete and holds the run's result, and return its step."""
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
        return int(steps[-1]) if steps else self.run.best_step or self.run.last_step

    def _verify(self) -> None:
        """Check that the model and the data are those that the run began with, and record their current paths."""
        if self._verified:
            return
        spec, inputs = self._spec, folder.read_inputs(self.run)
        validation = spec.data.validation
        validation_gone = self.finished and isinstance(validation, str) and not Path(validation).exists()
        readable = identity.with_own_template(spec.updated("data.validation=0") if validation_gone else spec, self.run)
        data, reports = loader.read_data(readable, self.base.folder, date.fromisoformat(inputs["date"]), begun=True)
        rows = {"data": data.loader.fingerprint()}
        if not validation_gone:
            rows["validation"] = fingerprint(data.validation)
        if self.finished and is_from_first_release(self.run):
            # Release 0.1.0 may have made other tokens from the same rows, so only their number can be compared.
            then, now = self.run.events("start")[0]["data"][0], reports[0]
            if then["rows"] + then["skipped"] == now.rows + len(now.skipped):
                rows = {}
        base = identity.base_fingerprints(self.base.folder, self.base.open().source)
        tokenizer = identity.tokenizer_fingerprints(self.base.folder, data.encoder)
        with _suggesting(self._remedy):
            identity.check_unchanged(self.run, base | tokenizer | rows)
        self._rewrite_spec({"model.path": self.base.folder.resolve(), "data.path": spec.data.path})
        self._verified = True

    def _rewrite_spec(self, changes: dict[str, Any]) -> None:
        if (changed := self.run.spec.updated(changes)) != self.run.spec:
            with folder.locked(self.run.path):
                atomic.write_text(self.run.path / folder.SPEC, changed.to_yaml())


def _require_same_prompt(question: Question, trained: Engine, merged: Engine) -> None:
    expected = trained.encode(question.prompt, question.style)
    with suppress(DataError):
        found = merged.encode(question.prompt, question.style)
        ours, theirs = trained.encoder.media(expected), merged.encoder.media(found)
        same_images = ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
        if found.ids.tolist() == expected.ids.tolist() and same_images:
            return
    raise CheckError(f"Its tokenizer, chat template or image settings change the prompt of line {question.line}.")


def _require_agreement(fidelity: Fidelity) -> None:
    allowed = _LOSS_TOLERANCE * max(1, fidelity.trained_loss) + _STANDARD_ERRORS * fidelity.loss_error
    if abs(fidelity.loss - fidelity.trained_loss) > allowed:
        raise CheckError(
            f"Its loss on {fidelity.rows} test rows is {fidelity.loss:.4f} and the trained model's is "
            f"{fidelity.trained_loss:.4f}, but rounding explains a difference of only {allowed:.4f}."
        )
    if fidelity.kl > _MOST_KL:
        raise CheckError(
            f"On {fidelity.rows} test rows, its KL divergence from the trained model is {fidelity.kl:.4f}, and "
            f"rounding explains less than {_MOST_KL}."
        )


def _gpus(config: CookbookConfig) -> int:
    return 0 if config.spec.train.device == "cpu" else torch.cuda.device_count()


def choose_processes(config: CookbookConfig) -> dict[str, Any]:
    """Return the setting for the number of processes, unless a launcher has decided it."""
    asked, gpus = config.layout, _gpus(config)
    processes = max(1, min(gpus, asked.get("GPUS_PER_NODE", gpus))) if asked else 1
    given = "parallel.processes" in config.settings
    return {} if launched_size() else {"parallel.processes": config.spec.parallel.processes if given else processes}


def choose_layout(config: CookbookConfig) -> dict[str, Any]:
    """Turn GPUS_PER_NODE and the TRAIN_ degrees into `parallel.*` settings that fit this job's GPUs.

    The planner chooses whatever is left out. A warning says when the file's keys are not followed.
    """
    asked, gpus, count = config.layout, _gpus(config), choose_processes(config)
    processes = launched_size() or count["parallel.processes"]
    degrees = {setting: asked[key] for key, setting in DEGREE_KEYS.items() if key in asked}
    if gpus:
        used = f"{processes} GPUs" if processes > 1 else "one GPU"
    else:
        used = f"{processes} CPU processes" if processes > 1 else "the CPU"

    def fall_back(what: str) -> dict[str, Any]:
        if max(asked.values(), default=1) > 1:
            _log.warning(f"The file asks for {' '.join(f'{key}={value}' for key, value in asked.items())}, {what}")
        return count

    if config.settings & UNSET_LAYOUT.keys():
        return fall_back(f"but the layout in SETTINGS wins. This run uses {used}.") if degrees else count
    planned = f"This run uses {used}{', in the layout that the planner chooses' if processes > 1 else ''}."
    if processes < asked.get("GPUS_PER_NODE", 1):
        return fall_back(f"which is more than this job has. {planned}")
    try:
        launch.check_layout(config.spec.updated({"parallel.processes": processes}, degrees))
    except SpecError as error:
        return fall_back(f"which cannot work here. {error} {planned}")
    return count | degrees | _nvidias_stages(config)


def _nvidias_stages(config: CookbookConfig) -> dict[str, Any]:
    """Split the layers as the recipe behind NVIDIA's cookbook does, if it has this many stages and layers."""
    stages, rules = recipe("super-vl-lora-h100").parallel.stages or (), read_family(config.model_path).sharding
    layers = rules and "pp" in rules.degrees and rules.layers
    applies = (config.layout.get("TRAIN_PP"), layers) == (len(stages), sum(stages))
    return {"parallel.stages": stages} if applies else {}


def check_disk_space(needs: Iterable[DiskNeed]) -> None:
    """Raise if a file system lacks the space for all the needs that are on it."""
    disks = defaultdict(list)
    for what, place, size in needs:
        existing = next(folder for folder in (place, *place.parents) if folder.exists())
        disks[existing.stat().st_dev].append((what, existing, size))
    for shared in disks.values():
        folder, total = shared[0][1], sum(size for *_, size in shared)
        if total > (free := shutil.disk_usage(folder).free):
            parts = ", ".join(f"{decimal(size)} for {what}" for what, _, size in shared if size)
            raise DiskFull(
                f"{folder} has {decimal(free)} free, and these steps need {decimal(total)} ({parts}). "
                "Make room, or leave out a step: try does not need merge."
            )


@contextmanager
def _suggesting(remedy: str) -> Iterator[None]:
    """Replace a conflict's remedy with the one that applies in the cookbook."""
    try:
        yield
    except Conflict as conflict:
        raise Conflict(conflict.cause, remedy) from None


def _describe_change(key: str, *values: object) -> str:
    before, now = ("unset" if value is None else value for value in values)
    return f"{key} was {before} and is now {now}"
