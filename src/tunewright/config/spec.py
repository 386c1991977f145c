"""`Spec`, the settings of a job, and how they are read from YAML and from `KEY=VALUE` arguments.

The docstring under each field is its entry in `docs/reference.md`. After changing one, run `scripts/reference.py`.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from tunewright.config.other_tools import suggest
from tunewright.config.yaml_files import parse_document
from tunewright.errors import SpecError
from tunewright.training.objectives import OBJECTIVES

FORMAT_VERSION = 1
JOINER = " + "  # between the names of data sets that are read as one
MTP_WEIGHT = 0.3  # for a model with an MTP block, if `train.mtp_weight` is unset

WeightFormat = Literal["bf16", "fp8", "nvfp4", "mxfp4"]
Matmul = Literal["bf16", "fp8", "mxfp8", "nvfp4"]
BLOCK_SCALED: tuple[Matmul, ...] = ("mxfp8", "nvfp4")  # the formats that only Blackwell multiplies in
Recompute = Literal["none", "expert_activation", "selective", "full"]


def _parse_int(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdigit() else value


def _split_commas(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _check_layer_pattern(key: str) -> str:
    if not re.fullmatch(r"(first|last):[1-9][0-9]{0,5}|[\w.]+", key):
        raise ValueError("should be first:N or last:N with N at least 1, mtp, or a matrix's name such as q_proj")
    return key


def _known_objective(name: str) -> str:
    if name not in OBJECTIVES:
        raise ValueError(f"should be one of {', '.join(OBJECTIVES)}")
    return name


Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSpec(_Section):
    """The base model."""

    path: str = ""
    """Hub id or folder of the base model (`--model`)."""
    revision: str | None = None
    """Hub branch, tag or commit."""
    weights: Literal["auto"] | WeightFormat = "auto"
    """Format of the frozen expert or MLP weights: `bf16`, `fp8`, `nvfp4` (4-bit, as in QLoRA) or `mxfp4`."""
    init: Literal["checkpoint", "random"] = "checkpoint"
    """`random` draws the weights from `train.seed`, so the folder needs none."""
    init_std: Annotated[float, Field(gt=0)] | None = None
    """Standard deviation of random weights, for pretraining. Nemotron-H divides it by the square root of its
    depth for output projections.
    """


class DataSpec(_Section):
    """The training data, and how it becomes tokens."""

    path: str = ""
    """File, folder or hub dataset to train on (`--data`). Join several as in `a.jsonl + b.csv`."""
    format: Literal["auto", "rows", "text", "megatron", "webdataset", "mock", "customizer"] = "auto"
    """The kind of data: `rows`, `text`, `megatron`, `webdataset`, `mock` or `customizer`. `auto` goes by file names."""
    blend: dict[str, Annotated[float, Field(gt=0)]] = {}
    """Several datasets with sampling weights, in place of `data.path`, as in `data.blend={web: 3, code: 1}`."""
    fill: bool = False
    """Join whole rows into samples of up to `data.max_length` tokens."""
    max_length: Count = 4096
    """Maximum tokens in a row, including image tokens. Longer rows are skipped, but plain text is split."""
    truncate: bool = False
    """Truncate long rows instead of skipping them."""
    max_skipped: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The job is refused if a larger fraction of its rows is skipped."""
    packing: bool = True
    """Pack several rows into each micro-batch."""
    validation: float | str = Field(default=0.0, union_mode="left_to_right")
    """Validation data, or the fraction of rows to hold out."""
    split_by: str | None = None
    """Hold out together all rows that share this column's value."""
    columns: dict[str, str | tuple[str, ...]] = {}
    """Maps fields to your column names, as in `data.columns.prompt=question`."""
    template: str | None = None
    """Jinja file that replaces the model's chat template."""
    template_args: dict[str, Any] = {}
    """Chat template arguments, as in `data.template_args.reasoning_effort=low`."""
    system: str | None = None
    """System prompt for rows that have none. Evaluation and exports use it too."""
    user_template: str | None = None
    """Builds the user's turn from columns, which are named in braces, as in `Ticket: {Body}`."""
    completion_template: str | None = None
    """Builds the answer from columns in the same way."""
    prompt_template: str | None = None
    """Joins columns as plain text, without the chat template."""
    tools: tuple[dict[str, Any], ...] = ()
    """Tool definitions for conversations that have none."""
    confined: bool = False
    """Treat the rows and the chat template as untrusted."""
    image_tokens: Count | None = None
    """Maximum tokens for one image, or for one pair of a video's frames."""
    video_frames: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many evenly spaced frames of each video the model sees. By default, 8."""
    image_processor: dict[str, Any] = {}
    """Image processor options, as in `data.image_processor.max_num_patches=4096`."""

    @field_validator("validation")
    @classmethod
    def _check_fraction(cls, value: float | str) -> float | str:
        if isinstance(value, float) and not 0 <= value < 1:
            raise ValueError("should be a file, or a share from 0 up to but not including 1")
        return value


class LoraSpec(_Section):
    """The adapters, for `method=lora`."""

    rank: Count = 32
    """Rank of each adapter."""
    alpha: Annotated[float, Field(gt=0)] = 32.0
    """The update is scaled by alpha divided by rank."""
    dropout: Fraction = 0.0
    """Dropout on each adapter's input."""
    dora: bool = False
    """Use DoRA, which also learns the length of each row of an adapted matrix. Routed experts then stay frozen."""
    targets: Annotated[tuple[str, ...] | None, BeforeValidator(_split_commas)] = None
    """Comma-separated names of the modules to adapt. Unset adapts the language model's usual linear layers, and
    `all-linear` all of them and the routed experts, but not the head or the routers."""
    experts: Literal["auto", "shared", "per_expert", "none"] = "auto"
    """Whether a layer's routed experts get one `shared` adapter, one `per_expert`, or `none`. `auto` means `shared` for
    Nemotron-H and for experts that `lora.targets` names, and otherwise `none`."""
    projector: bool = False
    """Also adapt the vision projector."""
    tower: bool = False
    """Also adapt the vision encoder."""
    init: str | None = None
    """Run or adapter folder to start from."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def skips_experts(self) -> bool:
        """Whether routed experts get no adapters, even if the targets match them."""
        return self.experts == "none" or (self.dora and self.experts == "auto")


class MoeSpec(_Section):
    """Load balancing among Nemotron-H's experts. These settings act only in training."""

    balance_weight: Annotated[float, Field(ge=0)] = 0.0
    """Weight of the load-balancing loss."""
    bias_rate: Annotated[float, Field(ge=0)] = 0.0
    """How far each router bias moves towards an even load in a step. Needs `method=full`."""
    capacity: Annotated[float, Field(gt=0)] | None = None
    """Capacity factor: an expert drops tokens beyond this multiple of its even share."""
    force_balance: bool = False
    """Route tokens to the experts in turn. For benchmarks only, since the model learns nothing usable."""


class RecipeSpec(_Section):
    """A record of the recipe that the settings came from. It does not affect the result."""

    name: str | None = None
    """Records the recipe that the settings came from."""
    differences: tuple[str, ...] = ()
    """Records where that recipe departs from NVIDIA's."""


class FullSpec(_Section):
    """The parts of the model that `method=full` trains."""

    language: bool = True
    """Train the language model."""
    projector: bool = True
    """Train the vision projector."""
    tower: bool = False
    """Train the vision encoder."""


class DpoSpec(_Section):
    """Direct preference optimization, for `objective=dpo`."""

    beta: Annotated[float, Field(gt=0)] = 0.1
    """Scales the rewards. A higher value keeps the model closer to its reference."""
    preference_weight: Annotated[float, Field(ge=0)] = 1.0
    """Weight of the preference loss."""
    sft_weight: Annotated[float, Field(ge=0)] = 0.0
    """Weight of the supervised loss on the chosen answers."""
    average_preference: bool = False
    """Divide log-probabilities by the answer's length in the preference loss."""
    average_sft: bool = False
    """Divide log-probabilities by the answer's length in the supervised loss."""


class DistillSpec(_Section):
    """Knowledge distillation, for `objective=distill`."""

    teacher: str | None = None
    """Hub id or folder of the teacher."""
    revision: str | None = None
    """The teacher's hub branch, tag or commit."""
    weights: WeightFormat | None = None
    """Like `model.weights`, for the teacher. Unset keeps its checkpoint's format."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """Softmax temperature for both models."""
    ratio: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The teacher's share of the loss. The rest is cross-entropy."""
    on_policy: bool = False
    """The student samples an answer to each prompt, and learns the reverse KL divergence on it."""
    max_new_tokens: Count = 512
    """Maximum tokens in such an answer."""


class GrpoSpec(_Section):
    """Reinforcement learning by group relative policy optimization, for `objective=grpo`."""

    reward: Annotated[tuple[str, ...], BeforeValidator(_split_commas), Field(min_length=1)] = ("auto",)
    """Comma-separated rewards. Each is a metric of `eval`, such as `number` or `boxed`, or `FILE.py:FUNCTION`."""
    reward_weights: Annotated[tuple[float, ...] | None, BeforeValidator(_split_commas)] = None
    """Comma-separated weights, one for each reward. Unset gives each a weight of 1."""
    generations: Annotated[int, Field(ge=2)] = 8
    """Answers to sample for each prompt. `train.batch_size` counts the prompts."""
    max_new_tokens: Count = 512
    """Maximum tokens in an answer."""
    temperature: Annotated[float, Field(ge=0.001)] = 1.0
    """Sampling temperature."""
    loss: Literal["dapo", "dr_grpo", "cispo"] = "dapo"
    """The loss, as in TRL: `dapo`, `dr_grpo` or `cispo`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of the rewards in the `group`, of those in the `batch`, or `none`."""
    beta: Annotated[float, Field(ge=0)] = 0.0
    """Weight of the KL divergence from the model as the run began."""
    ignore_eos: bool = False
    """Sample `grpo.max_new_tokens` tokens for every answer, past any stop token. For benchmarks only."""


class TrainSpec(_Section):
    """The optimizer, the schedule, checkpoints and memory."""

    epochs: Count | None = None
    """Number of epochs. If `train.max_steps` is also unset, a run takes one epoch."""
    max_steps: Count | None = None
    """Number of optimizer steps, repeating the data as needed. With `train.epochs`, it is an upper limit."""
    batch_size: Count = 16
    """Rows in each optimizer step, over all GPUs. Gradient accumulation is automatic."""
    lr: Annotated[float, Field(ge=0)] = 1e-4
    """Peak learning rate."""
    min_lr: Annotated[float, Field(ge=0)] = 0.0
    """Learning rate that the schedule decays to."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """Learning rate schedule: `cosine`, `linear`, `constant` or `wsd` (warmup, stable, square-root decay)."""
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Fraction of the steps over which `wsd` decays. Megatron-Bridge's default is 1, which counts the warmup too."""
    warmup: Fraction = 0.1
    """Fraction of the steps spent warming up."""
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    """Number of warmup steps, in place of `train.warmup`."""
    optimizer: Literal["adamw", "adam"] = "adamw"
    """`adamw`, or `adam`, whose weight decay is an L2 penalty and should be far smaller."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """Weight decay, applied to matrices only."""
    beta1: Fraction = 0.9
    """Adam's first beta."""
    beta2: Fraction = 0.95
    """Adam's second beta."""
    hidden_dropout: Fraction = 0.0
    """Dropout on each layer's output."""
    attention_dropout: Fraction = 0.0
    """Dropout on the attention weights."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradient clipping threshold. 0 turns clipping off."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the adapters, the row order, dropout and the validation split."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to train on, `cuda` or `cpu`. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Compute in `bfloat16` (the choice on GPUs that have it) or `float32`. Trained parameters stay in float32."""
    matmul: Matmul = "bf16"
    """Matmul precision: `fp8`, `mxfp8`, `nvfp4`, or `bf16`, which means `train.dtype`."""
    matmul_exceptions: dict[Annotated[str, AfterValidator(_check_layer_pattern)], Matmul] = {}
    """Maps layers or modules to other matmul precisions, as in `{mtp: bf16}`. Needs `method=full`."""
    mtp_weight: Annotated[float, Field(ge=0)] | None = None
    """Weight of the multi-token prediction loss. Unset is 0.3 if the model has an MTP block, and 0 for DPO and
    for a job that samples."""
    mtp_depth: Count = 2
    """How many times the MTP block is applied."""
    save: bool = True
    """`false` saves no checkpoints, for benchmarks."""
    save_every: Annotated[int, Field(ge=0)] = 100
    """Steps between checkpoints. The last and the best step are saved even with 0."""
    validate_every: Annotated[int, Field(ge=0)] = 100
    """Steps between validations, besides those at the start and the end."""
    validate_epochs: Annotated[float, Field(gt=0)] | None = None
    """Also validate at this interval in epochs, such as 0.25."""
    keep_checkpoints: Count | None = None
    """Keep only this many recent checkpoints, and the best. Unset keeps them all."""
    patience: Count | None = None
    """Early stopping: stop after this many validations without improvement."""
    patience_epochs: Annotated[float, Field(gt=0)] | None = None
    """Early stopping: stop after this many epochs without improvement."""
    min_gain: Annotated[float, Field(ge=0)] = 0.0
    """Early stopping ignores improvements smaller than this."""
    pack_tokens: Count | None = None
    """Maximum tokens in a micro-batch. Unset takes what fits."""
    recompute: Literal["auto"] | Recompute = "auto"
    """Gradient checkpointing: `none`, `expert_activation`, `selective` or `full`. `auto` takes the fastest that
    fits."""
    offload: bool | Literal["experts"] = False
    """Offload activations to host memory until the backward pass. `experts` offloads only the input of
    the experts' activation."""
    cuda_graphs: bool = False
    """Replay attention, Mamba and the routers from CUDA graphs. The rows must all have one length."""
    trace: str | None = None
    """File for a Perfetto trace of the last step."""
    memory_gib: Annotated[float, Field(gt=0)] | None = None
    """Maximum device memory to use, in GiB. By default it is all that is free, less a margin."""


class ParallelSpec(_Section):
    """How the job is spread over processes. If no degree is given, the planner chooses them all."""

    processes: Count = 1
    """Local processes to start, one for each GPU."""
    tp: Literal["auto"] | Count = "auto"
    """Tensor parallel degree. If every degree is `auto`, the planner chooses them; otherwise this one is 1."""
    pp: Literal["auto"] | Count = "auto"
    """Pipeline parallel degree."""
    cp: Literal["auto"] | Count = "auto"
    """Context parallel degree."""
    ep: Literal["auto"] | Count = "auto"
    """Expert parallel degree."""
    shard: Literal["auto"] | Count = "auto"
    """Processes over which FSDP2 shards each matrix. In a layout that you give, `auto` is a whole stage."""
    shard_optimizer: bool = False
    """Where `parallel.shard` leaves copies of a matrix unsharded, shard its master weights and optimizer among them."""
    stages: Annotated[tuple[Count, ...] | None, BeforeValidator(_split_commas)] = None
    """Layers in each pipeline stage, such as `38,50`. Unset balances them."""
    overlap: bool = True
    """Gather the next layer's weights while this one runs."""
    reduce_dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype in which gradients are summed across processes: `float32` or `bfloat16`."""
    timeout: Annotated[float, Field(gt=0)] = 600.0
    """Seconds without progress after which the job stops."""


UNSET_LAYOUT = {f"parallel.{key}": "auto" for key in ("tp", "pp", "cp", "ep", "shard")} | {"parallel.stages": None}


class Spec(_Section):
    """Everything that decides a run's result. Frozen: `updated` returns a changed copy."""

    format_version: Annotated[Literal[1], BeforeValidator(_parse_int)] = 1
    """Version of the run folder's format."""
    method: Literal["lora", "full"] = "lora"
    """`lora` trains adapters, and `full` trains the weights themselves."""
    objective: Annotated[str, AfterValidator(_known_objective)] = "sft"
    """The training objective: `sft` (supervised fine-tuning), `pretrain`, `dpo`, `distill` or `grpo`."""
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    lora: LoraSpec = LoraSpec()
    full: FullSpec = FullSpec()
    dpo: DpoSpec = DpoSpec()
    distill: DistillSpec = DistillSpec()
    grpo: GrpoSpec = GrpoSpec()
    moe: MoeSpec = MoeSpec()
    train: TrainSpec = TrainSpec()
    parallel: ParallelSpec = ParallelSpec()
    recipe: RecipeSpec = RecipeSpec()

    @field_validator("method", mode="before")
    @classmethod
    def _explain_qlora(cls, method: Any) -> Any:
        if method == "qlora":
            raise ValueError("QLoRA is LoRA on a quantized base, so set model.weights=nvfp4 in its place")
        return method

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a YAML file of settings; those it leaves out keep their defaults."""
        return cls().updated(read_settings(Path(path)))

    def updated(self, *changes: str | Mapping[str, Any]) -> Self:
        """Apply `"KEY=VALUE"` strings and mappings (dotted or nested) in order, so that a later one wins."""
        tree = self.model_dump()
        pairs = [pair for change in changes for pair in _flatten(_parse(change) if isinstance(change, str) else change)]
        # A YAML heading with nothing under it sets nothing.
        pairs = [(key, value) for key, value in pairs if key in _KEYS or value is not None or key not in tree]
        _refuse_unknown([key for key, _ in pairs])
        for key, value in pairs:
            _assign(tree, key, str(value) if isinstance(value, Path) else value)
        try:
            return self.model_validate(tree)
        except ValidationError as error:
            raise SpecError(_describe_errors(error)) from None

    def trains(self, part: Literal["tower", "projector"]) -> bool:
        """Whether the job trains this part of a vision model. The tower is the vision encoder."""
        return getattr(self.lora if self.method == "lora" else self.full, part)

    @property
    def frozen_fp8(self) -> bool:
        """Whether matmuls with frozen weights run in FP8, which is what `train.matmul=fp8` means for LoRA."""
        return self.method == "lora" and self.train.matmul == "fp8"

    @property
    def drops(self) -> bool:
        """Whether the job asks for dropout."""
        in_adapters = self.method == "lora" and self.lora.dropout
        return bool(in_adapters or self.train.hidden_dropout or self.train.attention_dropout)

    @property
    def treats_examples_alike(self) -> bool:
        """Whether examples get the same values for a common prefix, which dropout and most load balancing prevent."""
        return not self.drops and self.moe == MoeSpec(bias_rate=self.moe.bias_rate)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


# Options that are handed to the model's own processor or template. We do not know their types, so YAML decides.
_PASSTHROUGH_KEYS = ("data.image_processor", "data.template_args")
# Free text, which may begin with a bracket or a brace without being YAML.
_TEXT_KEYS = ("data.system", "data.user_template", "data.completion_template", "data.prompt_template")
# Mappings whose keys the user chooses.
_MAPPING_KEYS = (*_PASSTHROUGH_KEYS, "data.columns", "data.blend", "train.matmul_exceptions")


def settings(spec: Spec, mode: Literal["python", "json"] = "python") -> dict[str, Any]:
    """Return every setting as a dotted key with its value."""
    return dict(_flatten(spec.model_dump(mode=mode)))


def keys_in(*changes: str | Mapping[str, Any]) -> set[str]:
    """Return the dotted keys that `Spec.updated` would set."""
    return {key for change in changes for key, _ in _flatten(_parse(change) if isinstance(change, str) else change)}


def read_settings(path: Path, *, may_repeat_keys: bool = False) -> dict[str, Any]:
    """Read a YAML file of settings, without validating their keys or values."""
    try:
        tree = parse_document(path.read_bytes(), str(path), may_repeat_keys=may_repeat_keys) or {}
    except OSError as error:
        raise SpecError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise SpecError(f"{path} should hold settings such as `train: {{lr: 0.0001}}`.")
    if (version := tree.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise SpecError(f"{path} has format version {version}, but this release reads {FORMAT_VERSION}. Upgrade.")
    keys = [] if may_repeat_keys else [key for key, _ in _flatten(tree)]
    for number, key in enumerate(keys):  # a key may be both dotted and nested
        if key in _KEYS and any(f"{earlier}.".startswith(f"{key}.") for earlier in keys[:number]):
            raise SpecError(f"{path} gives {key} twice. Join the two.")
    return tree


def _parse(change: str) -> dict[str, Any]:
    """Parse one `KEY=VALUE` argument."""
    key, equals, text = change.partition("=")
    if not equals:
        raise SpecError(f"{change!r} is not a setting. Write KEY=VALUE, such as train.lr=1e-4.")
    # Other values stay text for the key's own type to read, so a file named 007 or `no` keeps its name.
    structured = text.startswith(("[", "{")) and key not in _TEXT_KEYS
    if not (structured or text == "null" or key.startswith(_PASSTHROUGH_KEYS)):
        return {key: text}
    try:
        return {key: parse_document(text, "It")}
    except SpecError as error:
        raise SpecError(f"{key}: cannot read {text!r}. {error} Check its brackets and quotes.") from None


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and their values. A setting whose value is itself a mapping stays whole."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not prefix and key not in _MAPPING_KEYS:
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


_KEYS = tuple(settings(Spec()))
_SEE_REFERENCE = "docs/reference.md lists the settings."


def _refuse_unknown(keys: list[str]) -> None:
    """Name every key that is not a setting, each with ours if it is another tool's or is close to one."""
    within = tuple(f"{name}." for name in _MAPPING_KEYS)
    unknown = dict.fromkeys(key for key in keys if key not in _KEYS and not key.startswith(within))
    lines = [f"Unknown setting {key!r}. {suggest(key, _KEYS) or _SEE_REFERENCE}" for key in unknown]
    if len(lines) > 1 and unknown.keys() & {"base_model", "model_name_or_path"}:
        lines.append("To convert a config of Axolotl or LLaMA-Factory, run `tunewright import FILE`.")
    if lines:
        raise SpecError("\n".join(lines))


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in the nested settings."""
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = value


def _describe_errors(error: ValidationError) -> str:
    """Turn pydantic's errors into one sentence for each bad setting."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        setting = f"{'.'.join(map(str, problem['loc'][:2]))}={problem['input']}"
        reasons.setdefault(setting, []).append(problem["msg"].removeprefix("Value error, ").removeprefix("Input "))
    return " ".join(f"{setting}: {', or '.join(texts)}." for setting, texts in reasons.items())
