"""From Customizer's hyperparameters to the Spec's keys. Each takes effect, or is refused by its own name.

The queue adds `model.path`, `distill.teacher`, `parallel.*` and `data.path`, which is the data set's folder. It needs
nothing else: the worker finds the training and validation files there, and holds out a share only if there are none
of the latter.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tunewright.config.matrix_names import as_megatron_means
from tunewright.data.columns import PromptTemplate
from tunewright.errors import SpecError
from tunewright.service.jobs.hyperparameters import DatasetParameters, DpoParameters, Hyperparameters, LoraParameters

Settings = dict[str, Any]

_OBJECTIVES = {"sft": "sft", "dpo": "dpo", "distillation": "distill"}
_LLAMA_STACKS_LAYERS = ("lora_attn_modules", "apply_lora_to_mlp", "apply_lora_to_output")
_PRECISIONS: dict[str, Settings] = {
    "bf16": {},
    "bf16-mixed": {},
    "fp32": {"train.dtype": "float32"},
    "fp8-mixed": {"train.matmul": "fp8"},
}


@dataclass(frozen=True)
class Translation:
    settings: Settings
    export: Literal["peft", "merged"]
    warnings: tuple[tuple[str, str], ...]  # each a message and its explanation


def translate(
    hyperparameters: Hyperparameters,
    dataset_parameters: DatasetParameters | None,
    *,
    max_seq_length: int,
    precision: str | None,
    prompt_template: str | None,
    chat_prompt_template: str | None,
) -> Translation:
    """Raises `SpecError`. The seed is a new one each time, unless the hyperparameters have been `resolved`."""
    given = hyperparameters.resolved()
    _check_types(given)
    if given.lora:
        _check_other_keys(given.lora)
    settings = {
        "method": "lora" if given.adapts else "full",
        "objective": _OBJECTIVES[given.training_type],
        "data.format": "customizer",
        "data.confined": True,
        "data.max_length": max_seq_length,
        "data.validation": 0.1,
        "data.packing": given.sequence_packing_enabled,
        **_rows(dataset_parameters or DatasetParameters(), prompt_template, chat_prompt_template),
        **_precision(precision),
        **_optimizer(given),
        **_duration(given),
        **(_lora(given.lora) if given.adapts and given.lora else {}),
        **({f"train.{name}": share for name, share in given.sft} if given.sft else {}),
        **(_dpo(given.dpo) if given.training_type == "dpo" and given.dpo else {}),
    }
    export: Literal["peft", "merged"] = "peft" if given.finetuning_type == "lora" else "merged"
    return Translation({key: x for key, x in settings.items() if x is not None}, export, tuple(_warnings(given)))


def _check_types(given: Hyperparameters) -> None:
    if given.finetuning_type == "p_tuning":
        raise SpecError("finetuning_type: p_tuning is not supported. Use lora, lora_merged or all_weights.")
    if given.training_type == "grpo":
        raise SpecError("training_type: grpo is not supported. Use sft, dpo or distillation.")
    chosen = {given.training_type, "lora" if given.adapts else None}
    for name, section in given.model_dump(exclude_none=True).items():
        if isinstance(section, dict) and section and name not in chosen:
            types = f"training_type {given.training_type} and finetuning_type {given.finetuning_type}"
            raise SpecError(f"{name}: these hyperparameters would do nothing with {types}. Leave them out.")
    if given.training_type == "distillation" and not given.distillation:
        raise SpecError("distillation.teacher is needed for training_type distillation. Name a target.")


def _check_other_keys(given: LoraParameters) -> None:
    """llama-stack sends its whole LoRA config. The rest of it is ignored with a warning, as it cannot be left out."""
    others = {name: value for name, value in (given.model_extra or {}).items() if value is not None}
    for name in others.keys() - {*_LLAMA_STACKS_LAYERS, "rank"}:
        if name not in ("use_dora", "quantize_base") or others[name]:
            keys = ", ".join(LoraParameters.model_fields)
            raise SpecError(f"lora.{name[:100]} would do nothing. Leave it out; the keys of lora are {keys}.")
    if others.get("rank", given.adapter_dim) != given.adapter_dim:
        raise SpecError("lora.rank would do nothing. Give the rank as lora.adapter_dim.")


def _rows(given: DatasetParameters, template: str | None, chat_template: str | None) -> Settings:
    for name, value in given.model_dump(exclude={"tools", "max_skipped"}).items():
        if value:
            raise SpecError(f"dataset_parameters.{name} is for embedding models, which are not supported.")
    if chat_template and "{%" not in chat_template:  # the Spec would take it for a file's name
        raise SpecError("chat_prompt_template should be the text of a Jinja template that loops over `messages`.")
    if template:
        PromptTemplate.parse(template, "prompt_template")
    tools = [
        tool if tool.get("type") else {"type": "function", "function": tool["function"]} for tool in given.tools or ()
    ]
    return {
        "data.template": chat_template or None,
        "data.prompt_template": template or None,
        "data.tools": tools or None,
        "data.max_skipped": given.max_skipped,
    }


def _precision(precision: str | None) -> Settings:
    if precision and precision not in _PRECISIONS:
        raise SpecError(f"precision: training in {precision} is not supported. Use one of {', '.join(_PRECISIONS)}.")
    return _PRECISIONS[precision or "bf16"]


def _optimizer(given: Hyperparameters) -> Settings:
    if given.min_learning_rate and not given.anneals:
        raise SpecError(f"min_learning_rate would do nothing with optimizer {given.optimizer}. Leave it out.")
    if (given.min_learning_rate or 0) > (given.learning_rate or 0):
        raise SpecError(f"min_learning_rate must not be above learning_rate, which is {given.learning_rate}.")
    return {
        "train.lr": given.learning_rate,
        "train.min_lr": given.min_learning_rate,
        "train.schedule": "cosine" if given.anneals else "constant",
        "train.warmup_steps": given.warmup_steps,
        "train.optimizer": "adamw" if given.decouples else "adam",
        "train.beta1": given.adam_beta1,
        "train.beta2": given.adam_beta2,
        "train.weight_decay": given.weight_decay,
    }


def _duration(given: Hyperparameters) -> Settings:
    interval = given.val_check_interval or 1.0
    if interval > 1 and interval != int(interval):
        raise SpecError("val_check_interval should be a whole number of steps, or a share of an epoch up to 1.")
    return {
        "train.epochs": given.epochs,
        "train.max_steps": max(given.max_steps or 0, 0) or None,
        "train.batch_size": given.batch_size,
        "train.seed": given.seed,
        "train.validate_every": int(interval) if interval > 1 else 0,
        "train.validate_epochs": min(interval, 1.0),
        "train.patience_epochs": 10,
        "train.min_gain": 0.001,
        "train.keep_checkpoints": 1,  # and the best, which is the one to publish
    }


def _lora(given: LoraParameters) -> Settings:
    return {
        "lora.rank": given.adapter_dim,
        "lora.alpha": given.alpha,
        "lora.dropout": given.adapter_dropout,
        "lora.targets": as_megatron_means(given.target_modules or None),
    }


def _dpo(given: DpoParameters) -> Settings:
    if not (given.preference_loss_weight or given.sft_loss_weight):
        raise SpecError("dpo.preference_loss_weight and dpo.sft_loss_weight are both 0, so nothing would be learned.")
    for name, weight in given.idle().values():
        raise SpecError(f"dpo.{name} would do nothing while dpo.{weight} is 0. Raise that, or leave this out.")
    return {
        "dpo.beta": given.ref_policy_kl_penalty,
        "dpo.preference_weight": given.preference_loss_weight,
        "dpo.sft_weight": given.sft_loss_weight,
        "dpo.average_preference": given.preference_average_log_probs,
        "dpo.average_sft": given.sft_average_log_probs,
        "train.max_grad_norm": given.max_grad_norm,
    }


def _warnings(given: Hyperparameters) -> Iterator[tuple[str, str]]:
    others = (given.lora and given.lora.model_extra) or {}
    if ignored := ", ".join(f"lora.{name}" for name in _LLAMA_STACKS_LAYERS if name in others):
        yield f"Ignored: {ignored}.", "lora.target_modules chooses the layers."
    if not given.sequence_packing_enabled:
        yield (
            "With sequence_packing_enabled false, each row runs alone, which is slower.",
            "Packed rows do not see each other and a step has the same rows, so packing loses nothing.",
        )
