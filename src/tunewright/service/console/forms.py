"""The values that fill the console's job form as a job or a command-line run was made."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunewright.config.matrix_names import as_megatron_means
from tunewright.config.spec import MTP_WEIGHT, Spec, settings
from tunewright.service.jobs.job import JobRecord
from tunewright.service.jobs.schemas import (
    DpoParameters,
    GrpoParameters,
    Hyperparameters,
    LoraParameters,
    SftParameters,
)
from tunewright.service.jobs.submissions import JOB_SETTINGS, TRAINING_OBJECTIVES, custom_settings

Form = dict[str, Any]  # the query of the page for a new job
_TRAINING_TYPES = {objective: training_type for training_type, objective in TRAINING_OBJECTIVES.items()}
_SECTIONS = {"lora": LoraParameters(), "sft": SftParameters(), "dpo": DpoParameters(), "grpo": GrpoParameters()}
_FIELDS = {
    "training_type": "training",
    "finetuning_type": "finetuning",
    "epochs": "epochs",
    "max_steps": "steps",
    "batch_size": "batch",
    "learning_rate": "rate",
    "seed": "seed",
    "lora.adapter_dim": "rank",
    "lora.alpha": "alpha",
    "distillation.teacher": "teacher",
    "grpo.reward": "reward",
    "grpo.num_prompts_per_step": "batch",
    "grpo.num_generations_per_prompt": "answers",
    "grpo.max_new_tokens": "length",
    "grpo.generation_temperature": "temperature",
}
_SETTING_FIELDS = {"train.patience_epochs": "patience", "parallel.processes": "gpus"}
# A run stores what was chosen for it: these for its machine, and the usual values below for its model.
_FOR_THE_MACHINE = ("parallel.", "train.device", "train.dtype", "train.pack_tokens", "train.recompute", "train.offload")
_FOR_THE_MODEL = {"model.weights": ("bf16",), "lora.experts": ("none", "shared"), "train.mtp_weight": (0, MTP_WEIGHT)}


def form_of_job(job: JobRecord) -> Form:
    accepted, data = job.accepted, job.accepted.dataset_parameters
    own = custom_settings(accepted.custom_fields)
    tools = {"dataset_parameters.tools": data.tools} if data and data.tools else {}
    form = _form(accepted.hyperparameters, own, tools) | {"dataset": accepted.dataset, "config": accepted.config}
    if data and data.max_skipped is not None:
        form["skipped"] = _percent(data.max_skipped)
    return form | {key: value for key, value in (("name", accepted.name), ("teacher", job.inputs.teacher)) if value}


def form_of_run(spec: Spec) -> tuple[Form | None, list[str]]:
    """Return the form and the run's own settings that it leaves out. There is no form if no job could be like it."""
    try:
        given, carried = _hyperparameters(spec)
    except ValidationError:  # as for pretraining, or a user's own reward
        return None, []
    defaults = settings(Spec())
    others = {
        key: value
        for key, value in settings(spec).items()
        if value not in (defaults[key], *_FOR_THE_MODEL.get(key, ()))
        and key not in (*carried, "model.path", "data.path", "data.max_skipped")
        and not key.startswith((*_FOR_THE_MACHINE, "recipe."))
    }
    own = {key: value for key, value in others.items() if JOB_SETTINGS.fullmatch(key)}
    form = _form(given.resolved(), own, {}) | {
        "config": spec.model.path,
        "dataset": Path(spec.data.path).name or "Its data",  # which is no dataset's name, so the form asks for one
        "skipped": _percent(spec.data.max_skipped),
    }
    return form, [key for key in others if key not in own]


def _hyperparameters(spec: Spec) -> tuple[Hyperparameters, set[str]]:
    """Return the hyperparameters that stand for a spec, and the keys of the settings that they reproduce."""
    values, train, training_type = settings(spec), spec.train, _TRAINING_TYPES.get(spec.objective, spec.objective)
    keys = Hyperparameters(finetuning_type="lora").spec_keys()
    tree: dict[str, Any] = {name: values[key] for name, key in keys.items()} | {
        "training_type": training_type,
        "finetuning_type": "lora" if spec.method == "lora" else "all_weights",
        "max_steps": train.max_steps,
        "optimizer": f"{train.optimizer}_with_{'flat_lr' if train.schedule == 'constant' else 'cosine_annealing'}",
    }
    carried = {*keys.values(), "objective", "method", "train.max_steps", "train.optimizer", "distill.teacher"}
    for section in _SECTIONS.keys() & {spec.method, training_type}:
        keys = _SECTIONS[section].spec_keys()
        tree[section] = {name: values[key] for name, key in keys.items()}
        carried |= {*keys.values()}
    if train.schedule == "constant":
        tree["min_learning_rate"] = None
        carried.add("train.schedule")
    if "lora" in tree and as_megatron_means(spec.lora.targets) == spec.lora.targets:
        tree["lora"]["target_modules"] = spec.lora.targets
        carried.add("lora.targets")
    if "grpo" in tree and spec.grpo.scale_rewards == "none":
        tree["grpo"]["normalize_rewards"] = False
        carried.add("grpo.scale_rewards")
    if spec.distill.teacher:
        tree["distillation"] = {"teacher": spec.distill.teacher}
    return Hyperparameters.model_validate(tree), carried


def _form(given: Hyperparameters, own: dict[str, Any], more: dict[str, Any]) -> Form:
    """Fill the fields. A hyperparameter with none goes in `others`, unless a new job would get that value anyway."""
    values = dict(_flattened(given))
    decisive = given.model_dump(include={"training_type", "finetuning_type", "learning_rate", "optimizer"})
    sft = SftParameters(**SftParameters().spec_defaults())
    usual = dict(_flattened(Hyperparameters(**decisive, sft=sft).resolved()))
    usual["optimizer"] = Hyperparameters(finetuning_type="lora").resolved().optimizer
    others = {name: value for name, value in values.items() if name not in _FIELDS and value != usual.get(name)}
    written = {key: _as_typed(value) for key, value in own.items() if value is not None}
    form = {field: _as_typed(values[name]) for name, field in _FIELDS.items() if name in values}
    form |= {field: written.pop(key) for key, field in _SETTING_FIELDS.items() if key in written}
    if (given.max_steps or 0) < 1:
        form.pop("steps", None)
    form["settings"] = " ".join(f"{key}={value}" for key, value in written.items())
    form["others"] = "\n".join(f"{name}={_as_json(value)}" for name, value in (others | more).items())
    return {"epochs": ""} | {field: value for field, value in form.items() if value}  # no epochs means no limit


def _flattened(given: Hyperparameters) -> Iterator[tuple[str, Any]]:
    """Yield dotted names and their values, without llama-stack's extra keys, which do nothing."""
    extra = {*(given.lora.model_extra or ())} if given.lora else set()
    for name, value in given.model_dump(exclude_none=True, exclude={"lora": extra}).items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", part) for inner, part in value.items())
        else:
            yield name, value


def _as_typed(value: Any) -> str:
    return ",".join(map(_as_json, value)) if isinstance(value, list | tuple) else _as_json(value)


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _percent(share: float) -> str:
    return f"{100 * share:.6g}"
