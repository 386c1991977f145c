"""The job description. `docs/settings.md` explains each key."""

import difflib
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from tunewright.errors import SpecError
from tunewright.training.objectives import OBJECTIVES

FORMAT_VERSION = 1

WeightFormat = Literal["bf16", "fp8", "nvfp4"]
Matmul = Literal["bf16", "fp8", "mxfp8", "nvfp4"]
Recompute = Literal["none", "selective", "full"]


def _whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdigit() else value


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _layers_or_name(key: str) -> str:
    if not re.fullmatch(r"(first|last):[1-9][0-9]{0,5}|[\w.]+", key):
        raise ValueError("should be first:N or last:N with N at least 1, mtp, or a matrix's name such as q_proj")
    return key


def _known_objective(name: str) -> str:
    if name not in OBJECTIVES:
        raise ValueError(f"should be one of {', '.join(OBJECTIVES)}")
    return name


Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
One = Annotated[Literal[1], BeforeValidator(_whole_number)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSpec(_Section):
    path: str = ""
    revision: str | None = None
    weights: Literal["auto"] | WeightFormat = "auto"
    init: Literal["checkpoint", "random"] = "checkpoint"
    init_std: Annotated[float, Field(gt=0)] | None = None


class DataSpec(_Section):
    path: str = ""
    format: Literal["auto", "rows", "text", "megatron", "webdataset", "mock", "customizer"] = "auto"
    blend: dict[str, Annotated[float, Field(gt=0)]] = {}
    fill: bool = False
    max_length: Count = 4096
    truncate: bool = False
    max_skipped: Annotated[float, Field(ge=0, le=1)] = 0.05
    packing: bool = True
    validation: float | str = Field(default=0.0, union_mode="left_to_right")
    split_by: str | None = None
    columns: dict[str, str | tuple[str, ...]] = {}
    template: str | None = None
    template_args: dict[str, Any] = {}
    system: str | None = None
    user_template: str | None = None
    completion_template: str | None = None
    prompt_template: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    confined: bool = False
    image_tokens: Count | None = None
    image_processor: dict[str, Any] = {}

    @field_validator("validation")
    @classmethod
    def _share_or_file(cls, value: float | str) -> float | str:
        if isinstance(value, float) and not 0 <= value < 1:
            raise ValueError("should be a file, or a share from 0 up to but not including 1")
        return value


class LoraSpec(_Section):
    rank: Count = 32
    alpha: Annotated[float, Field(gt=0)] = 32.0
    dropout: Share = 0.0
    targets: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = None
    experts: Literal["shared", "per_expert", "none"] = "shared"
    projector: bool = False
    tower: bool = False
    init: str | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class MoeSpec(_Section):
    balance_weight: Annotated[float, Field(ge=0)] = 0.0
    bias_rate: Annotated[float, Field(ge=0)] = 0.0
    capacity: Annotated[float, Field(gt=0)] | None = None
    force_balance: bool = False


class RecipeSpec(_Section):
    name: str | None = None
    differences: tuple[str, ...] = ()


class FullSpec(_Section):
    language: bool = True
    projector: bool = True
    tower: bool = False


class DpoSpec(_Section):
    beta: Annotated[float, Field(gt=0)] = 0.1
    preference_weight: Annotated[float, Field(ge=0)] = 1.0
    sft_weight: Annotated[float, Field(ge=0)] = 0.0
    average_preference: bool = False
    average_sft: bool = False


class DistillSpec(_Section):
    teacher: str | None = None
    revision: str | None = None
    weights: WeightFormat | None = None
    temperature: Annotated[float, Field(gt=0)] = 1.0
    ratio: Annotated[float, Field(gt=0, le=1)] = 0.5


class TrainSpec(_Section):
    epochs: Count | None = None
    max_steps: Count | None = None
    batch_size: Count = 16
    lr: Annotated[float, Field(ge=0)] = 1e-4
    min_lr: Annotated[float, Field(ge=0)] = 0.0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    warmup: Share = 0.1
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    optimizer: Literal["adamw", "adam"] = "adamw"
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    beta1: Share = 0.9
    beta2: Share = 0.95
    hidden_dropout: Share = 0.0
    attention_dropout: Share = 0.0
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    seed: Annotated[int, Field(ge=0)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    matmul: Matmul = "bf16"
    matmul_exceptions: dict[Annotated[str, AfterValidator(_layers_or_name)], Matmul] = {}
    mtp_weight: Annotated[float, Field(ge=0)] | None = None
    mtp_depth: Count = 2
    save: bool = True
    save_every: Annotated[int, Field(ge=0)] = 100
    validate_every: Annotated[int, Field(ge=0)] = 100
    validate_epochs: Annotated[float, Field(gt=0)] | None = None
    keep_checkpoints: Count | None = None
    patience: Count | None = None
    patience_epochs: Annotated[float, Field(gt=0)] | None = None
    min_gain: Annotated[float, Field(ge=0)] = 0.0
    pack_tokens: Count | None = None
    recompute: Literal["auto"] | Recompute = "auto"
    offload: bool = False
    trace: str | None = None
    memory_gib: Annotated[float, Field(gt=0)] | None = None


class ParallelSpec(_Section):
    processes: Count = 1
    tp: Literal["auto"] | Count = "auto"
    pp: Literal["auto"] | Count = "auto"
    cp: Literal["auto"] | Count = "auto"
    ep: Literal["auto"] | Count = "auto"
    shard: Literal["auto"] | Count = "auto"
    stages: Annotated[tuple[Count, ...] | None, BeforeValidator(_listed)] = None
    overlap: bool = True
    reduce_dtype: Literal["float32", "bfloat16"] = "float32"
    timeout: Annotated[float, Field(gt=0)] = 600.0


UNSET_LAYOUT = {f"parallel.{key}": "auto" for key in ("tp", "pp", "cp", "ep", "shard")} | {"parallel.stages": None}


class Spec(_Section):
    """Everything that decides a run's result. Frozen: `updated` returns a changed copy."""

    format_version: One = 1
    method: Literal["lora", "full"] = "lora"
    objective: Annotated[str, AfterValidator(_known_objective)] = "sft"
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    lora: LoraSpec = LoraSpec()
    full: FullSpec = FullSpec()
    dpo: DpoSpec = DpoSpec()
    distill: DistillSpec = DistillSpec()
    moe: MoeSpec = MoeSpec()
    train: TrainSpec = TrainSpec()
    parallel: ParallelSpec = ParallelSpec()
    recipe: RecipeSpec = RecipeSpec()

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a YAML file of settings; those it leaves out keep their defaults."""
        return cls().updated(read_settings(Path(path)))

    def updated(self, *changes: str | Mapping[str, Any]) -> Self:
        """Apply `"KEY=VALUE"` strings and mappings (dotted or nested) in order, so that a later one wins."""
        tree = self.model_dump()
        for change in changes:
            for key, value in _flatten(_parse(change) if isinstance(change, str) else change):
                _assign(tree, key, str(value) if isinstance(value, Path) else value)
        try:
            return self.model_validate(tree)
        except ValidationError as error:
            raise SpecError(_explain(error)) from None

    def trains(self, part: Literal["tower", "projector"]) -> bool:
        return getattr(self.lora if self.method == "lora" else self.full, part)

    @property
    def frozen_fp8(self) -> bool:
        """Whether the large frozen products are in FP8. With `method=full`, `train.matmul` is for trained ones."""
        return self.method == "lora" and self.train.matmul == "fp8"

    @property
    def drops(self) -> bool:
        """Whether the job asks for dropout."""
        return any(
            (self.method == "lora" and self.lora.dropout, self.train.hidden_dropout, self.train.attention_dropout)
        )

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


_CHECKPOINT_KEYS = ("data.image_processor", "data.template_args")  # what is under these belongs to the checkpoint
_TEXT_KEYS = ("data.system", "data.user_template", "data.completion_template", "data.prompt_template")
_OPEN_KEYS = (*_CHECKPOINT_KEYS, "data.columns", "data.blend", "train.matmul_exceptions")


def settings(spec: Spec, mode: Literal["python", "json"] = "python") -> dict[str, Any]:
    """Every dotted key with its value."""
    return dict(_flatten(spec.model_dump(mode=mode)))


def keys_in(*changes: str | Mapping[str, Any]) -> set[str]:
    """The dotted keys that `Spec.updated` would set."""
    return {key for change in changes for key, _ in _flatten(_parse(change) if isinstance(change, str) else change)}


def read_settings(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise SpecError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SpecError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise SpecError(f"{path} should hold settings such as `train: {{lr: 0.0001}}`.")
    if (version := tree.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise SpecError(f"{path} has format version {version}, but this release reads {FORMAT_VERSION}. Upgrade.")
    return tree


def _parse(change: str) -> dict[str, Any]:
    key, equals, text = change.partition("=")
    if not equals:
        raise SpecError(f"{change!r} is not a setting. Write KEY=VALUE, such as train.lr=1e-4.")
    # Other values stay text for the key's own type to read, so a file named 007 or `no` keeps its name.
    structured = text.startswith(("[", "{")) and key not in _TEXT_KEYS
    if not (structured or text == "null" or key.startswith(_CHECKPOINT_KEYS)):
        return {key: text}
    try:
        return {key: yaml.safe_load(text)}
    except yaml.YAMLError:
        raise SpecError(f"{key}: cannot read {text!r}. Check its brackets and quotes.") from None


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not prefix and key not in _OPEN_KEYS:
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


@cache
def _known_keys() -> tuple[str, ...]:
    return tuple(settings(Spec()))


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    known = _known_keys()
    if key not in known and not key.startswith(tuple(f"{name}." for name in _OPEN_KEYS)):
        if value is None and key in tree:  # a YAML heading with nothing under it
            return
        nearest = [name for name in known if name.endswith(f".{key}") or name.startswith(f"{key}.")]
        nearest = nearest or difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise SpecError(f"Unknown setting {key!r}. Did you mean {nearest[0]}?")
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = value


def _explain(error: ValidationError) -> str:
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        setting = f"{'.'.join(map(str, problem['loc'][:2]))}={problem['input']}"
        reasons.setdefault(setting, []).append(problem["msg"].removeprefix("Value error, ").removeprefix("Input "))
    return " ".join(f"{setting}: {', or '.join(texts)}." for setting, texts in reasons.items())
