"""The cookbook's `config.env`: its keys, their checks, and the shell parser that reads it.

The keys are NVIDIA's, with a few additions. `docs/recipes.md` explains each.
"""

import difflib
import logging
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from tunewright.config.spec import Spec, keys_in, settings
from tunewright.data.chat_template import template_text
from tunewright.data.columns import Columns
from tunewright.data.files import is_utf8, open_text
from tunewright.data.sources import is_on_hub
from tunewright.errors import SpecError
from tunewright.plan import validate
from tunewright.runs.folder import Run

DEGREE_KEYS = {"TRAIN_TP": "parallel.tp", "TRAIN_PP": "parallel.pp", "TRAIN_EP": "parallel.ep"}
_LAYOUT_KEYS = ("GPUS_PER_NODE", *DEGREE_KEYS)
_SOURCE_KEYS = ("TRAIN_FILE", "TEST_FILE", "TATDQA_DIR", "BIZBENCH_DIR")
_OTHER_KEYS = (
    "CONTAINER_IMAGE", "WORKSPACE", "MODEL_DIR", "HF_HOME", "HF_TOKEN", "HF_REVISION",
    "MAX_STEPS", "SETTINGS", "MAX_NEW_TOKENS", "TRY_BATCH_SIZE", "GRPO_STEPS", "GRPO_SETTINGS",
)  # fmt: skip
DEFAULTS = {
    "HF_MODEL": "nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16",
    "EXPERIMENT_NAME": "finance-lora",
    "DATA_MODE": "cookbook",
    "EPOCHS": "1",
} | dict.fromkeys((*_OTHER_KEYS, *_LAYOUT_KEYS, *_SOURCE_KEYS), "")
_GRPO_ROWS = ".grpo.jsonl"  # beside train.jsonl, for the sake of the images' paths
_GRPO_DEFAULTS = {"train.lr": 1e-5, "train.schedule": "constant", "train.keep_checkpoints": 2}
_GRPO_SHARES = ("model.", "data.", "lora.", "train.seed", "train.device", "train.dtype", "train.memory_gib")
_NOT_FOR_GRPO = ("data.fill", "data.truncate", "lora.dropout")
_PLACEHOLDER = "/path/to/"
_FINANCE_LENGTH = 8192  # tokens: an excerpt has up to three pages of about 2,100 tokens, or as much text

_MAX_SIZE = 2**20  # characters, of the file and of a value
_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_SKIPPED = re.compile(r"(?:[\s;]+|#.*|set[ \t]+[-+][a-z]+(?: pipefail)?(?=\s|$))*")
_ASSIGNMENT = re.compile(rf"(?:export[ \t]+)?({_NAME})=")
_EXPORT = re.compile(rf"export(?:[ \t]+{_NAME})+[ \t]*(?=[#;\n]|$)")
_VARIABLE = re.compile(rf"\$(?:(?P<bare>{_NAME})|\{{(?P<name>{_NAME})(?:(?P<operator>:?-)|\}}))")
_END = re.compile(r"[\s;]|$")

_log = logging.getLogger("tunewright")


def read_config(path: Path) -> "CookbookConfig":
    """Read a `config.env`. A misspelt key is refused, since MAX_STEP=3 would start a full run."""
    file = ShellAssignments(path)
    unknown = [name for name in file.values if name not in DEFAULTS and name not in file.used]
    for name in unknown:
        if nearest := difflib.get_close_matches(name.upper(), DEFAULTS, n=1, cutoff=0.85):
            raise SpecError(f"{path}: {name} is not a key. Did you mean {nearest[0]}?")
    if unknown:  # they may be for other programs
        _log.warning(f"{path}: {', '.join(unknown)} means nothing to the cookbook, and is ignored.")
    values = {name: value.strip() for name, value in file.values.items() if value.strip()}
    return CookbookConfig(path, DEFAULTS | values)


class CookbookConfig:
    """A checked `config.env`, with its training settings as a `Spec`. Relative paths start at the file's folder."""

    def __init__(self, path: Path, values: dict[str, str]) -> None:
        self._path, self._values = path, values
        if not values["WORKSPACE"] or values["WORKSPACE"].startswith(_PLACEHOLDER):
            raise self._error("set WORKSPACE to a folder for the model, the data and the results")
        if not re.fullmatch(r"[^./][^/]{0,99}", name := values["EXPERIMENT_NAME"]):
            raise self._error("EXPERIMENT_NAME must be a folder's name, with no slash and no leading dot")
        if (mode := values["DATA_MODE"].lower()) not in ("cookbook", "official"):
            raise self._error("DATA_MODE must be cookbook or official")
        if mode == "official" and values["TRAIN_FILE"]:
            raise self._error("DATA_MODE is for the finance data sets, and TRAIN_FILE replaces them. Remove one")

        home = path.absolute().parent
        self.workspace = home / values["WORKSPACE"]
        self.model_dir = home / (values["MODEL_DIR"] or self.workspace / "model")
        self.hub_cache = home / (values["HF_HOME"] or self.workspace / "hf") / "hub"
        self.dataprep_dir = self.workspace / "dataprep"
        self.run = Run(self.workspace / "trained" / name)
        self.jobs = self.workspace / "slurm" / name  # Slurm's scripts and logs

        self.model = values["HF_MODEL"]
        self.is_local = self.model.startswith((".", "/")) or (home / self.model).is_dir()  # or else it is a Hub id
        self.model_path = home / self.model if self.is_local else self.model_dir
        self.revision = values["HF_REVISION"] or None
        self.token = values["HF_TOKEN"] or None
        if self.is_local and self.revision and not self.run.exists():
            raise self._error("HF_REVISION would have no effect, since HF_MODEL is a folder. Leave it out")

        self.official = mode == "official"  # hold out the authors' test sets, and show whole pages
        self.sources = {key: values[key] for key in _SOURCE_KEYS if values[key]}  # as written
        self.layout = {key: self._count(key) for key in _LAYOUT_KEYS if values[key]}
        self.image = values["CONTAINER_IMAGE"]  # for Slurm
        self.max_new_tokens = self._count("MAX_NEW_TOKENS") or None
        self.try_batch_size = self._count("TRY_BATCH_SIZE") or None

        self.settings = keys_in(*self._words("SETTINGS"))
        spec = self._make_spec(self._words("SETTINGS"))
        self.data = spec.data  # for dataprep
        self.spec = self._for_training(spec)
        self.grpo_run, self.grpo_settings = Run(self.run.path / "grpo"), keys_in(*self._words("GRPO_SETTINGS"))
        self.grpo_spec = self._make_grpo_spec()  # None if that stage is off

    def source_path(self, key: str) -> Path | None:
        """Return the local path that a source's key names, or None if it is unset or names a Hub data set."""
        name, home = self.sources.get(key), self._path.absolute().parent
        return None if not name or (key.endswith("_FILE") and is_on_hub(name, home)) else home / name

    def has_source(self, key: str) -> bool:
        """Return whether a source exists on this machine, with or without a :SPLIT after its name."""
        path = self.source_path(key)
        return path is not None and (path.exists() or Path(str(path).rpartition(":")[0] or path).exists())

    def _make_spec(self, settings: list[str]) -> Spec:
        fixed = {"model.path": self.model_path, "data.path": self.dataprep_dir / "train.jsonl"}
        defaults = {"train.epochs": self._count("EPOCHS"), "train.max_steps": self._count("MAX_STEPS") or None}
        # A run that began with NVIDIA's length limit, which leaves out the longest rows, keeps that limit.
        has_nvidias_limit = self.run.exists() and self.run.spec.data.max_length == Spec().data.max_length
        if self.official or not ("TRAIN_FILE" in self.sources or has_nvidias_limit):
            defaults["data.max_length"] = _FINANCE_LENGTH
        spec = Spec().updated(fixed, defaults, *settings)
        if spec.train.save and "train.keep_checkpoints" not in self.settings:
            spec = spec.updated({"train.keep_checkpoints": 2})
        if spec != spec.updated(fixed):
            raise self._error("SETTINGS cannot name the model or the data. Use HF_MODEL and TRAIN_FILE")
        if isinstance(spec.data.validation, str) and is_on_hub(spec.data.validation):
            raise self._error("data.validation must be a share or a path here, since train uses no network")
        Columns.of(spec.data)  # a mistake in a mapping or a template should not wait for the download
        return spec

    def _for_training(self, spec: Spec) -> Spec:
        """Remove the settings that dataprep applies, and check the others before anything is downloaded."""
        begun = self.run if self.run.exists() and self.run.last_step else None  # with no checkpoint, it starts again
        has_user_rows = "TRAIN_FILE" in self.sources or "TEST_FILE" in self.sources
        if spec.data.columns and not (has_user_rows or begun):
            raise self._error("data.columns would have no effect: it needs TRAIN_FILE or TEST_FILE. Leave it out")
        # dataprep has already mapped the columns. The templates stay, since they do not change its messages, and they
        # are still needed for a validation file and for the rows that it stores as a prompt template's columns.
        spec = spec.updated({"data.columns": {}, "data.template": template_text(spec.data.template)})
        if has_user_rows and not spec.data.validation and not (begun and begun.spec.data.split_by):
            spec = spec.updated({"data.split_by": None})  # dataprep has used it to hold out the test rows
        try:
            validate.validated(spec, run=begun)
        except SpecError as error:
            raise SpecError(f"{self._path}: {error}") from None
        return spec

    def _make_grpo_spec(self) -> Spec | None:
        """GRPO has the supervised run's model, data and adapters, but its own optimizer and layout."""
        if not (steps := self._count("GRPO_STEPS")):
            if self.grpo_settings:
                raise self._error("GRPO_SETTINGS would have no effect without GRPO_STEPS")
            return None
        if self.spec.method != "lora":
            raise self._error("GRPO_STEPS starts from the supervised adapters, and method=full leaves none")
        shared = {
            key: value
            for key, value in settings(self.spec).items()
            if key.startswith(_GRPO_SHARES) and key not in _NOT_FOR_GRPO
        }
        fixed = {"objective": "grpo", "method": "lora", "lora.init": self.run.path, "train.max_steps": steps}
        fixed |= {"model.path": self.model_path, "data.path": self.dataprep_dir / _GRPO_ROWS, "train.save": True}
        mapped = {key for key in self.grpo_settings if key.startswith("data.columns")}
        if taken := sorted(self.grpo_settings & {*fixed, "lora.rank", *mapped}):
            raise self._error(f"GRPO_SETTINGS cannot set {taken[0]}, which the cookbook decides")
        spec = Spec().updated(shared, _GRPO_DEFAULTS, *self._words("GRPO_SETTINGS"), fixed)
        try:
            validate.validated(spec, run=self.grpo_run)
        except SpecError as error:
            raise SpecError(f"{self._path}, in the GRPO stage: {error}") from None
        return spec

    def _words(self, key: str) -> list[str]:
        try:
            return shlex.split(self._values[key])
        except ValueError as error:
            raise self._error(f"{key} cannot be read: {error}") from None

    def _count(self, key: str) -> int:
        """Return a key's whole number, or 0 if it is unset."""
        text = self._values[key]
        if text and not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
            raise self._error(f"{key} must be a whole number from 1, and is {text[:20]!r}")
        return int(text or 0)

    def _error(self, reason: str) -> SpecError:
        return SpecError(f"{self._path}: {reason}.")


class ShellAssignments:
    """A file of shell assignments, read as bash would read it but never executed.

    An error gives the line's number and never quotes the line, since it may hold a token.
    """

    def __init__(self, path: Path, environment: Mapping[str, str] = os.environ) -> None:
        with open_text(path) as stream:
            self._text = stream.read(_MAX_SIZE + 1)
        self._path, self._environment = path, environment
        self._at = 0  # the position in the text
        self.values: dict[str, str] = {}
        self.used: set[str] = set()  # the names that other assignments expand
        if len(self._text) > _MAX_SIZE:
            raise SpecError(f"{path} is longer than the limit of {_MAX_SIZE:,} characters.")
        while self._take(_SKIPPED) and self._at < len(self._text):
            if self._take(_EXPORT):
                continue
            if not (assignment := self._take(_ASSIGNMENT)):
                raise self._error("expected NAME=value, with no space around = and quotes around a value that has any")
            try:
                self.values[assignment[1]] = self._home() + self._word(_END, quoted=False)
            except RecursionError:
                raise self._error("nested too deeply") from None
            if not is_utf8(self.values[assignment[1]]) or "\0" in self.values[assignment[1]]:
                raise self._error("not UTF-8 text")

    def _word(self, end: re.Pattern[str], quoted: bool, wanted: bool = True) -> str:
        """Read and expand text up to `end`. In a default that is not `wanted`, variables may be unset."""
        pieces, size = [], 0
        while not end.match(self._text, self._at):
            if self._at >= len(self._text):
                raise self._error("a quote or a brace is never closed")
            pieces.append(self._piece(quoted, wanted))
            if (size := size + len(pieces[-1])) > _MAX_SIZE:
                raise self._error(f"a value is longer than the limit of {_MAX_SIZE:,} characters")
        return "".join(pieces)

    def _piece(self, quoted: bool, wanted: bool) -> str:
        """Read one variable, escape, quoted string or plain character."""
        if variable := self._take(_VARIABLE):
            return self._expanded(variable, quoted, wanted)
        if escape := self._take(re.compile(r'\\([$`"\\\n])' if quoted else r"(?s)\\(.)")):
            return escape[1].strip("\n")
        if not quoted and (literal := self._take(re.compile(r"'([^']*)'"))):
            return literal[1]
        if self._take(re.compile('"')):
            return self._closed('"', True, wanted)
        if self._take(re.compile(r"`|\$[\[({0-9@*#?$!-]" + ("" if quoted else r"""|\$['"]|[|&<>()']"""))):
            raise self._error("only text, $NAME and ${NAME:-default} are read, never commands; check its quotes too")
        self._at += 1
        return self._text[self._at - 1]

    def _expanded(self, variable: re.Match[str], quoted: bool, wanted: bool) -> str:
        """Return a variable's value, or its default."""
        name, operator = variable["bare"] or variable["name"], variable["operator"]
        self.used.add(name)
        value = self.values.get(name, self._environment.get(name))
        if operator:
            unset = value is None or (operator == ":-" and not value)
            default = ("" if quoted else self._home()) + self._closed("}", quoted, wanted and unset)
            return default if unset else str(value)
        if value is None and wanted and name != "HF_TOKEN":  # $WORKSPCE/model would be /model
            name = name if name.isupper() else "NAME"  # a token after a stray $ looks like one
            raise self._error(f"${name} is not set. If it may be empty, write ${{{name}:-}}")
        return value or ""

    def _closed(self, closer: str, quoted: bool, wanted: bool) -> str:
        """Read a word, and then the quote or brace that closes it."""
        word = self._word(re.compile(re.escape(closer)), quoted, wanted)
        self._at += 1
        return word

    def _home(self) -> str:
        """Expand a leading ~, if there is one."""
        return self._environment.get("HOME", "~") if self._take(re.compile(r"~(?=[/\s;}]|$)")) else ""

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match `pattern` at the current position, and move past it."""
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _error(self, reason: str) -> SpecError:
        line = self._text.count("\n", 0, min(self._at, len(self._text) - 1)) + 1
        return SpecError(f"{self._path}, line {line}: {reason}.")
