"""A job's hyperparameters, as requests and replies have them. `docs/hyperparameters.md` explains each."""

import secrets
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError

from tunewright.config.spec import DpoSpec, LoraSpec, TrainSpec

_MOST_RANK = 4096

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Steps = Annotated[int, Field(ge=0, le=1_000_000_000)]
Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, le=1_000_000)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
TrainingType = Literal["sft", "dpo", "distillation", "grpo"]
Optimizer = Literal[
    "adam_with_cosine_annealing", "adam_with_flat_lr", "adamw_with_cosine_annealing", "adamw_with_flat_lr"
]


class _Parameters(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


Parameters = TypeVar("Parameters", bound=_Parameters)


class LoraParameters(_Parameters):
    model_config = ConfigDict(extra="allow")  # llama-stack sends keys of its own

    adapter_dim: Annotated[int, Field(ge=1, le=_MOST_RANK)] | None = None
    adapter_dropout: Share | None = None
    alpha: Count | None = None
    target_modules: Annotated[list[Name], Field(max_length=256)] | None = None


class SftParameters(_Parameters):
    attention_dropout: Share | None = None
    hidden_dropout: Share | None = None


class DpoParameters(_Parameters):
    max_grad_norm: Weight | None = None
    preference_average_log_probs: bool | None = None
    preference_loss_weight: Weight | None = None
    ref_policy_kl_penalty: Annotated[Weight, Field(gt=0)] | None = None
    sft_average_log_probs: bool | None = None
    sft_loss_weight: Weight | None = None

    def idle(self) -> dict[str, tuple[str, str]]:
        """The Spec's `dpo` keys that are set for a term of no weight, each with its name here and that weight's."""
        terms = {
            "average_sft": ("sft_average_log_probs", "sft_loss_weight"),
            "average_preference": ("preference_average_log_probs", "preference_loss_weight"),
            "beta": ("ref_policy_kl_penalty", "preference_loss_weight"),
        }
        return {
            key: (name, weight)
            for key, (name, weight) in terms.items()
            if getattr(self, name) != getattr(DpoSpec(), key) and not getattr(self, weight)
        }


class DistillationParameters(_Parameters):
    teacher: Name


class Hyperparameters(_Parameters):
    """Every field of SDK 1.0.1 and 1.5.0. Those that cannot take effect are here too, for `translate` to refuse."""

    finetuning_type: Literal["lora", "lora_merged", "all_weights", "p_tuning"]
    training_type: Annotated[TrainingType, BeforeValidator(lambda given: "sft" if given is None else given)] = "sft"
    epochs: Count | None = None
    max_steps: Annotated[int, Field(ge=-1, le=1_000_000_000)] | None = None
    batch_size: Count | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    min_learning_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    warmup_steps: Steps | None = None
    optimizer: Optimizer | None = None
    adam_beta1: Share | None = None
    adam_beta2: Share | None = None
    weight_decay: Weight | None = None
    seed: Annotated[int, Field(ge=0, le=2**53)] | None = None
    val_check_interval: Annotated[float, Field(gt=0, le=1_000_000_000)] | None = None
    log_every_n_steps: Count | None = None  # for the status's metrics: the run itself records every step
    sequence_packing_enabled: bool | None = None
    lora: LoraParameters | None = None
    sft: SftParameters | None = None
    dpo: DpoParameters | None = None
    distillation: DistillationParameters | None = None
    grpo: dict[str, Any] | None = None
    p_tuning: dict[str, Any] | None = None

    @property
    def adapts(self) -> bool:
        return self.finetuning_type in ("lora", "lora_merged")

    @property
    def anneals(self) -> bool:
        return not (self.optimizer or "").endswith("flat_lr")

    @property
    def decouples(self) -> bool:
        """Whether weight decay is AdamW's. As L2, our usual amount would outweigh the loss."""
        return not (self.optimizer or "").startswith("adam_")

    def resolved(self) -> Self:
        """With the defaults, and a random seed, filled in. What depends on the model or the rows stays unset."""
        train, dpo = TrainSpec(), DpoSpec()
        rate = self.learning_rate or (9e-6 if self.training_type == "dpo" else train.lr if self.adapts else 1e-5)
        sections: dict[str, Any] = {}
        if self.adapts:
            given = self.lora or LoraParameters()
            rank = (given.model_extra or {}).get("rank")  # llama-stack's name for it
            rank = rank if type(rank) is int and 1 <= rank <= _MOST_RANK else LoraSpec().rank
            sections["lora"] = _filled(given, adapter_dim=rank, alpha=16, adapter_dropout=0.0)
        if self.training_type == "dpo":
            sections["dpo"] = _filled(
                self.dpo or DpoParameters(),
                max_grad_norm=train.max_grad_norm,
                preference_average_log_probs=dpo.average_preference,
                preference_loss_weight=dpo.preference_weight,
                ref_policy_kl_penalty=dpo.beta,
                sft_average_log_probs=dpo.average_sft,
                sft_loss_weight=dpo.sft_weight,
            )
        return _filled(
            self.model_copy(update=sections | {"min_learning_rate": self.min_learning_rate or None}),
            epochs=None if (self.max_steps or 0) > 0 else 1,
            batch_size=train.batch_size,
            learning_rate=rate,
            min_learning_rate=float(f"{rate / 10:.12g}") if self.anneals else None,
            optimizer="adamw_with_cosine_annealing",
            adam_beta1=train.beta1,
            adam_beta2=train.beta2,
            weight_decay=train.weight_decay if self.decouples else 0.0,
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


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It must be one that the SDK can read back. It is kept as it came, since the model reads its keys in order."""
    try:
        _Tool.model_validate(tool)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    return tool


class DatasetParameters(_Parameters):
    tools: Annotated[list[Annotated[dict[str, Any], AfterValidator(_tool)]], Field(max_length=1024)] | None = None
    max_skipped: Annotated[float, Field(ge=0, le=1)] | None = None
    in_batch_negatives: bool | None = None
    negative_sample_strategy: Name | None = None
    num_hard_negatives: Steps | None = None


def _filled(given: Parameters, **defaults: Any) -> Parameters:
    return given.model_copy(update={name: value for name, value in defaults.items() if getattr(given, name) is None})
