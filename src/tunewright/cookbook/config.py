"""The cookbook's `config.env`: NVIDIA's keys and a few of ours. `docs/finance.md` explains each."""

import difflib
import logging
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from tunewright.config.spec import Spec, keys_in
from tunewright.cookbook.dataprep.recipe import Recipe
from tunewright.cookbook.shell import Assignments
from tunewright.data.columns import Columns
from tunewright.data.files.source import is_on_hub
from tunewright.data.template_source import template_text
from tunewright.errors import SpecError
from tunewright.plan import validate
from tunewright.runs.folder import Run

_SOURCES = ("TRAIN_FILE", "TEST_FILE", "TATDQA_DIR", "BIZBENCH_DIR")
DEFAULTS = {
    "HF_MODEL": "nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16",
    "EXPERIMENT_NAME": "finance-lora",
    "DATA_MODE": "cookbook",
    "EPOCHS": "1",
} | dict.fromkeys(
    (
        *("CONTAINER_IMAGE", "WORKSPACE", "MODEL_DIR", "HF_HOME", "HF_TOKEN", "HF_REVISION", "MAX_STEPS"),
        *("GPUS_PER_NODE", "TRAIN_TP", "TRAIN_PP", "TRAIN_EP"),
        *(*_SOURCES, "SETTINGS", "MAX_NEW_TOKENS", "TRY_BATCH_SIZE"),
    ),
    "",
)
_PLACEHOLDER = "/path/to/"
_FINANCE_LENGTH = 8192  # an excerpt has up to three pages of about 2,100 tokens, or as much text
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class Config:
    workspace: Path
    model: str | Path  # a hub id, or a folder that is used where it lies
    revision: str | None
    model_dir: Path
    run: Path
    jobs: Path  # Slurm's scripts and logs
    recipe: Recipe
    spec: Spec
    layout: dict[str, int]  # the GPUs and the parallel degrees that the file asks for
    settings: set[str]  # the keys in SETTINGS
    image: str | None  # for Slurm
    max_new_tokens: int | None
    try_batch_size: int | None
    token: str | None = field(repr=False)


def read_config(path: Path) -> Config:
    """Relative paths start at the file's folder."""
    file, values, home = Assignments(path), DEFAULTS.copy(), path.absolute().parent
    _check_names(path, [name for name in file.values if name not in DEFAULTS and name not in file.used])
    values |= {name: value.strip() for name, value in file.values.items() if value.strip()}

    def folder(key: str, default: Path | None = None) -> Path:
        return default if default and not values[key] else home / values[key]

    def count(key: str) -> int:
        if values[key] and not re.fullmatch(r"0*[1-9][0-9]{0,8}", values[key]):
            raise SpecError(f"{path}: {key} must be a whole number from 1, and is {values[key][:20]!r}.")
        return int(values[key] or 0)

    if not values["WORKSPACE"] or values["WORKSPACE"].startswith(_PLACEHOLDER):
        raise SpecError(f"{path}: set WORKSPACE to a folder for the model, the data and the results.")
    if not re.fullmatch(r"[^./][^/]{0,99}", name := values["EXPERIMENT_NAME"]):
        raise SpecError(f"{path}: EXPERIMENT_NAME must be a folder's name, with no slash and no leading dot.")
    if (mode := values["DATA_MODE"].lower()) not in ("cookbook", "official"):
        raise SpecError(f"{path}: DATA_MODE must be cookbook or official.")
    if mode == "official" and values["TRAIN_FILE"]:
        raise SpecError(f"{path}: DATA_MODE is for the finance data sets, and TRAIN_FILE replaces them. Remove one.")
    workspace, token = folder("WORKSPACE"), values["HF_TOKEN"] or None
    is_local = values["HF_MODEL"].startswith((".", "/")) or folder("HF_MODEL").is_dir()
    model_dir = folder("MODEL_DIR", workspace / "model")
    fixed = {
        "model.path": folder("HF_MODEL") if is_local else model_dir,
        "data.path": workspace / "dataprep" / "train.jsonl",
    }
    usual = {
        "train.epochs": count("EPOCHS"),
        "train.max_steps": count("MAX_STEPS") or None,
        "train.keep_checkpoints": 2,
    }
    # A run that began with NVIDIA's limit, which leaves the longest rows out, keeps it.
    run = Run(workspace / "trained" / name)
    has_usual_limit = mode == "cookbook" and run.exists() and run.spec.data.max_length == Spec().data.max_length
    usual |= {} if values["TRAIN_FILE"] or has_usual_limit else {"data.max_length": _FINANCE_LENGTH}
    settings = _settings(path, values["SETTINGS"])
    spec = Spec().updated(fixed, usual, *settings)
    if not spec.train.save and "train.keep_checkpoints" not in keys_in(*settings):
        spec = spec.updated({"train.keep_checkpoints": None})
    if spec != spec.updated(fixed):
        raise SpecError(f"{path}: SETTINGS cannot name the model or the data. Use HF_MODEL and TRAIN_FILE.")
    if isinstance(spec.data.validation, str) and is_on_hub(spec.data.validation):
        raise SpecError(f"{path}: data.validation must be a share or a path here, since train uses no network.")
    Columns.of(spec.data)  # a mistake in a mapping or a template should not wait for the download
    run = Run(workspace / "trained" / name)
    if is_local and values["HF_REVISION"] and not run.exists():
        raise SpecError(f"{path}: HF_REVISION would have no effect, since HF_MODEL is a folder. Leave it out.")
    recipe = Recipe(
        official=mode == "official",
        names={key: values[key] for key in _SOURCES if values[key]},
        home=home,
        data=spec.data,
        hub_cache=folder("HF_HOME", workspace / "hf") / "hub",
        token=token,
    )
    return Config(
        workspace=workspace,
        model=folder("HF_MODEL") if is_local else values["HF_MODEL"],
        revision=values["HF_REVISION"] or None,
        model_dir=model_dir,
        run=run.path,
        jobs=workspace / "slurm" / name,
        recipe=recipe,
        spec=_for_training(path, spec, run, has_own_rows=bool(values["TRAIN_FILE"] or values["TEST_FILE"])),
        layout={key: count(key) for key in ("GPUS_PER_NODE", "TRAIN_TP", "TRAIN_PP", "TRAIN_EP") if values[key]},
        settings=keys_in(*settings),
        image=values["CONTAINER_IMAGE"] or None,
        max_new_tokens=count("MAX_NEW_TOKENS") or None,
        try_batch_size=count("TRY_BATCH_SIZE") or None,
        token=token,
    )


def _for_training(path: Path, spec: Spec, run: Run, has_own_rows: bool) -> Spec:
    """Without what dataprep has applied. A setting that would do nothing is refused before anything is downloaded."""
    begun = run if run.exists() and run.last_step else None  # one that saved nothing starts afresh
    if spec.data.columns and not (has_own_rows or begun):
        raise SpecError(f"{path}: data.columns would have no effect: it needs TRAIN_FILE or TEST_FILE. Leave it out.")
    # dataprep maps the columns, and writes rows that need no mapping. The templates stay: they leave its messages
    # as they are, and join the columns of a validation file and of the rows that it stores for a prompt template.
    spec = spec.updated({"data.columns": {}, "data.template": template_text(spec.data.template)})
    if has_own_rows and not spec.data.validation and not (begun and begun.spec.data.split_by):
        spec = spec.updated({"data.split_by": None})  # it has divided the test rows from the others
    try:
        validate.validated(spec, run=begun)
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None
    return spec


def _check_names(path: Path, unknown: list[str]) -> None:
    """MAX_STEP=3 must not start a whole run, but a file may set variables for other programs."""
    for name in unknown:
        if nearest := difflib.get_close_matches(name.upper(), DEFAULTS, n=1, cutoff=0.85):
            raise SpecError(f"{path}: {name} is not a key. Did you mean {nearest[0]}?")
    if unknown:
        _log.warning(f"{path}: {', '.join(unknown)} means nothing to the cookbook, and is ignored.")


def _settings(path: Path, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SpecError(f"{path}: SETTINGS cannot be read: {error}.") from None
