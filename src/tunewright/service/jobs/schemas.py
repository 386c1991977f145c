"""The bodies of job requests and responses, with their hyperparameters. `docs/reference.md` explains each field."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

from tunewright.config.spec import LoraSpec, Spec, TrainSpec, settings
from tunewright.data.metrics import METRICS
from tunewright.runs.folder import Verdict
from tunewright.service.api import DEFAULT_NAMESPACE, ApiModel, Described, FullName, Name, now, one_or_many
from tunewright.service.catalogue.schemas import FinetuningType, GivenConfig, Precision, TrainingOption, TrainingType

_MAX_RANK = 4096
_METRICS = ("auto", *METRICS)
_SPEC_DEFAULTS = settings(Spec())
Count = Annotated[int, Field(ge=1, le=1_000_000)]
StepCount = Annotated[int, Field(ge=0, le=1_000_000_000)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, le=1_000_000)]
ShortText = Annotated[str, Field(min_length=1, max_length=256)]
Optimizer = Literal[
    "adam_with_cosine_annealing", "adam_with_flat_lr", "adamw_with_cosine_annealing", "adamw_with_flat_lr"
]
Status = Literal["created", "pending", "running", "completed", "failed", "cancelled"]


def _built_in(metric: str) -> str:
    if metric not in _METRICS:
        raise ValueError(f"should be one of {', '.join(_METRICS)}, since the service never runs a user's code")
    return metric


BuiltInMetric = Annotated[str, AfterValidator(_built_in), Field(json_schema_extra={"enum": [*_METRICS]})]


@dataclass(frozen=True)
class Sets:
    """Marks a hyperparameter whose value goes unchanged to this key of the Spec."""

    key: str


class _Parameters(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def spec_keys(self) -> dict[str, str]:
        """Return the Spec's key for each field that is marked with `Sets`."""
        fields = type(self).model_fields
        return {name: mark.key for name in fields for mark in fields[name].metadata if isinstance(mark, Sets)}

    def spec_defaults(self) -> dict[str, Any]:
        return {name: _SPEC_DEFAULTS[key] for name, key in self.spec_keys().items()}

    def with_defaults(self, **defaults: Any) -> Self:
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) is None})


class LoraParameters(_Parameters):
    model_config = ConfigDict(extra="allow")  # llama-stack sends keys of its own

    adapter_dim: Annotated[int | None, Field(ge=1, le=_MAX_RANK), Sets("lora.rank")] = None
    adapter_dropout: Annotated[Fraction | None, Sets("lora.dropout")] = None
    alpha: Annotated[Count | None, Sets("lora.alpha")] = None
    target_modules: Annotated[list[ShortText], Field(max_length=256)] | None = None
    use_dora: Annotated[Any, Sets("lora.dora")] = None  # the Spec checks it, since a stored job may hold any value


class SftParameters(_Parameters):
    attention_dropout: Annotated[Fraction | None, Sets("train.attention_dropout")] = None
    hidden_dropout: Annotated[Fraction | None, Sets("train.hidden_dropout")] = None


class DpoParameters(_Parameters):
    max_grad_norm: Annotated[Weight | None, Sets("train.max_grad_norm")] = None
    preference_average_log_probs: Annotated[bool | None, Sets("dpo.average_preference")] = None
    preference_loss_weight: Annotated[Weight | None, Sets("dpo.preference_weight")] = None
    ref_policy_kl_penalty: Annotated[Annotated[Weight, Field(gt=0)] | None, Sets("dpo.beta")] = None
    sft_average_log_probs: Annotated[bool | None, Sets("dpo.average_sft")] = None
    sft_loss_weight: Annotated[Weight | None, Sets("dpo.sft_weight")] = None

    def ineffective(self) -> dict[str, str]:
        """Find the fields that are set for a loss term whose weight is 0, and map each to that weight's name."""
        weights = {
            "sft_average_log_probs": "sft_loss_weight",
            "preference_average_log_probs": "preference_loss_weight",
            "ref_policy_kl_penalty": "preference_loss_weight",
        }
        changed = {name for name, default in self.spec_defaults().items() if getattr(self, name) != default}
        return {name: weight for name, weight in weights.items() if name in changed and not getattr(self, weight)}


class DistillationParameters(_Parameters):
    teacher: ShortText


class GrpoParameters(_Parameters):
    """`reward`, `reward_weights`, `max_new_tokens` and `loss` are Tunewright's own. The other names are NVIDIA's."""

    reward: Annotated[
        Annotated[list[BuiltInMetric], Field(min_length=1, max_length=len(_METRICS))] | None,
        BeforeValidator(one_or_many),
        Sets("grpo.reward"),
    ] = None
    reward_weights: Annotated[
        Annotated[list[Weight], Field(max_length=len(_METRICS))] | None, Sets("grpo.reward_weights")
    ] = None
    max_new_tokens: Annotated[int | None, Field(ge=1, le=2**17), Sets("grpo.max_new_tokens")] = None
    loss: Annotated[Literal["dapo", "dr_grpo", "cispo"] | None, Sets("grpo.loss")] = None
    num_generations_per_prompt: Annotated[int | None, Field(ge=2, le=1024), Sets("grpo.generations")] = None
    num_prompts_per_step: Count | None = None
    generation_temperature: Annotated[float | None, Field(ge=0.001, le=100), Sets("grpo.temperature")] = None
    ref_policy_kl_penalty: Annotated[Weight | None, Sets("grpo.beta")] = None
    max_grad_norm: Annotated[Weight | None, Sets("train.max_grad_norm")] = None
    normalize_rewards: bool | None = None
    environment: dict[str, Any] | None = None  # NVIDIA's SDK needs one in a reply, so a job has an empty one


class Hyperparameters(_Parameters):
    """Every hyperparameter that Customizer has had. `translate` refuses the ones that cannot take effect."""

    finetuning_type: FinetuningType
    training_type: Annotated[TrainingType, BeforeValidator(lambda given: "sft" if given is None else given)] = "sft"
    epochs: Annotated[Count | None, Sets("train.epochs")] = None
    max_steps: Annotated[int, Field(ge=-1, le=1_000_000_000)] | None = None
    batch_size: Annotated[Count | None, Sets("train.batch_size")] = None
    learning_rate: Annotated[float | None, Field(gt=0, le=1), Sets("train.lr")] = None
    min_learning_rate: Annotated[float | None, Field(ge=0, le=1), Sets("train.min_lr")] = None
    warmup_steps: Annotated[StepCount | None, Sets("train.warmup_steps")] = None
    optimizer: Optimizer | None = None
    adam_beta1: Annotated[Fraction | None, Sets("train.beta1")] = None
    adam_beta2: Annotated[Fraction | None, Sets("train.beta2")] = None
    weight_decay: Annotated[Weight | None, Sets("train.weight_decay")] = None
    seed: Annotated[int | None, Field(ge=0, le=2**53), Sets("train.seed")] = None
    val_check_interval: Annotated[float, Field(gt=0, le=1_000_000_000)] | None = None
    log_every_n_steps: Count | None = None  # for the status's metrics: the run itself records every step
    sequence_packing_enabled: Annotated[bool | None, Sets("data.packing")] = None
    lora: LoraParameters | None = None
    sft: SftParameters | None = None
    dpo: DpoParameters | None = None
    distillation: DistillationParameters | None = None
    grpo: GrpoParameters | None = None
    p_tuning: dict[str, Any] | None = None

    @property
    def uses_lora(self) -> bool:
        return self.finetuning_type in ("lora", "lora_merged")

    @property
    def export(self) -> Literal["peft", "merged"]:
        return "peft" if self.finetuning_type == "lora" else "merged"

    @property
    def uses_cosine(self) -> bool:
        return not (self.optimizer or "").endswith("flat_lr")

    @property
    def uses_adamw(self) -> bool:
        """Whether weight decay is decoupled. Applied as an L2 penalty, our default amount would outweigh the loss."""
        return not (self.optimizer or "").startswith("adam_")

    def resolved(self) -> Self:
        """Fill in the defaults and a random seed. Values that depend on the model or the data stay unset."""
        train = TrainSpec()
        sft_lr = train.lr if self.uses_lora else 1e-5
        lr = self.learning_rate or (9e-6 if self.training_type == "dpo" else sft_lr)
        sections: dict[str, Any] = {}
        if self.uses_lora:
            given = self.lora or LoraParameters()
            rank = (given.model_extra or {}).get("rank")  # llama-stack's name for it
            rank = rank if type(rank) is int and 1 <= rank <= _MAX_RANK else LoraSpec().rank
            sections["lora"] = given.with_defaults(adapter_dim=rank, alpha=16, adapter_dropout=0.0)
        if self.training_type == "dpo":
            dpo = self.dpo or DpoParameters()
            sections["dpo"] = dpo.with_defaults(**dpo.spec_defaults())
        grpo = self.grpo or GrpoParameters()
        if self.training_type == "grpo":
            defaults = grpo.spec_defaults() | {"reward": ["auto"]}
            sections["grpo"] = grpo.with_defaults(**defaults, normalize_rewards=True, environment={})
        return self.model_copy(update=sections | {"min_learning_rate": self.min_learning_rate or None}).with_defaults(
            epochs=None if (self.max_steps or 0) > 0 else 1,
            batch_size=grpo.num_prompts_per_step or train.batch_size,
            learning_rate=lr,
            min_learning_rate=float(f"{lr / 10:.12g}") if self.uses_cosine else None,
            optimizer="adamw_with_cosine_annealing",
            adam_beta1=train.beta1,
            adam_beta2=train.beta2,
            weight_decay=train.weight_decay if self.uses_adamw else 0.0,
            seed=secrets.randbelow(2**31),
            val_check_interval=1.0,
            log_every_n_steps=10,
            sequence_packing_enabled=True,
        )


class _Argument(BaseModel):
    type: str
    description: str | None = None


class _Arguments(BaseModel):
    type: Literal["object"] | None = None
    properties: dict[str, _Argument] | None = None
    required: list[str] | None = None
    others: StrictBool | None = Field(default=None, alias="additionalProperties")


class _Function(BaseModel):
    name: str
    description: str
    parameters: _Arguments
    required: list[str] | None = None
    strict: StrictBool | None = None


class _Tool(BaseModel):
    type: Literal["function"] | None = None
    function: _Function


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Check that the SDK could read the tool back. Return it unchanged, since the model sees its keys' order."""
    try:
        _Tool.model_validate(tool)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    return tool


class DatasetParameters(_Parameters):
    tools: Annotated[list[Annotated[dict[str, Any], AfterValidator(_check_tool)]], Field(max_length=1024)] | None = None
    max_skipped: Annotated[float | None, Field(ge=0, le=1), Sets("data.max_skipped")] = None
    in_batch_negatives: bool | None = None
    negative_sample_strategy: ShortText | None = None
    num_hard_negatives: StepCount | None = None


class DatasetReference(ApiModel):
    name: Name | None = None
    namespace: Name | None = None
    files_url: str | None = None


class WandbSettings(ApiModel):
    project: str | None = None
    entity: str | None = None
    notes: str | None = None
    tags: list[str] | None = None


class Integration(ApiModel):
    type: Literal["wandb"] | None = "wandb"
    wandb: WandbSettings


class _RequestFields(Described):
    hyperparameters: Hyperparameters
    dataset_parameters: DatasetParameters | None = None
    integrations: Annotated[list[Integration], Field(max_length=1)] | None = None
    name: Annotated[str, Field(max_length=400)] | None = None


class JobRequest(_RequestFields):
    config: GivenConfig
    dataset: FullName | DatasetReference
    namespace: Name | None = None
    output_model: FullName | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_misplaced(cls, given: Any) -> Any:
        """Refuse a hyperparameter at the top level. Other unknown keys only get a warning."""
        for name in Hyperparameters.model_fields if isinstance(given, dict) else ():
            if given.get(name) is not None:
                raise ValueError(f"{name} would do nothing here. Put it in hyperparameters")
        return given


class ConfigSnapshot(BaseModel):
    base_model: str
    precision: Precision
    max_seq_length: int
    training_option: TrainingOption
    prompt_template: str | None = None


class AcceptedJob(_RequestFields):
    """The part of a job's response that never changes."""

    id: str
    config: str
    config_snapshot: ConfigSnapshot
    dataset: str
    namespace: str = DEFAULT_NAMESPACE
    output_model: str
    created_at: datetime = Field(default_factory=now)


class JobWarning(BaseModel):
    message: str
    explanation: str | None = None


class StatusLog(BaseModel):
    updated_at: datetime = Field(default_factory=now)
    message: str
    detail: str | None = None


class MetricPoint(BaseModel):
    step: int
    value: float
    timestamp: str


class Metrics(BaseModel):
    keys: list[str] = ["train_loss", "val_loss"]
    metrics: dict[str, list[MetricPoint]] = {"train_loss": [], "val_loss": []}


class Progress(BaseModel):
    verdict: Verdict | None = None  # on the best checkpoint so far, which is the one to be published
    steps_completed: int = 0
    epochs_completed: int = 0
    percentage_done: float = 0.0
    elapsed_time: float = 0.0
    steps_per_epoch: int | None = None
    best_step: int | None = None  # counted from 1
    best_epoch: int | None = None
    train_loss: float | None = None  # at the best step, once there is one
    last_train_loss: float | None = None
    val_loss: float | None = None
    last_train_reward: float | None = None
    val_reward: float | None = None  # which a job with rewards has in place of `val_loss`
    tokens_per_second: float | None = None
    vllm_files_url: str | None = None  # of a published adapter, in vLLM's layout


class StatusDetails(Progress):
    status: Status
    created_at: datetime
    updated_at: datetime
    status_logs: list[StatusLog]
    metrics: Metrics | None = None


class CustomizationJob(AcceptedJob):
    verdict: Verdict | None = None
    status: Status
    status_details: StatusDetails
    updated_at: datetime
    warnings: list[JobWarning]


class LogEntry(BaseModel):
    object: str = "Process"
    status: dict[str, Any] = {}
    logs: dict[str, str] = {}
    events: list[dict[str, Any]] = []


class LogError(BaseModel):
    message: str | None
    timestamp: str


class JobLogs(BaseModel):
    entries: dict[str, LogEntry]
    error: LogError | None = None
