"""When each setting acts. `docs/settings.md` has the same table, and `plan/settings.py` refuses what would not.

A setting that has no row here always acts, is a limit that a job need not reach, or depends on what a model is built
of, which `plan/suitability.py` checks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tunewright.config.spec import Spec, settings


@dataclass(frozen=True)
class Facts:
    """What a spec does not say of its job. Each default lets the most settings act, and so stands for "not known"."""

    processes: int | None = None
    data_format: str = "auto"  # as its files show it
    streams: bool = False
    has_mtp: bool = True


@dataclass(frozen=True)
class Condition:
    keys: str  # patterns, with spaces between them
    holds: Callable[[Spec, Facts], object]
    purpose: str  # the jobs that the setting is for
    advice: str = ""  # if there is more to say than that it can be left out
    harmful: bool = False  # whether the setting would otherwise do harm, so that not even a recipe may keep it
    exempt: object = ...  # a value that is honoured all the same, such as one that turns the thing off


def _is_on_hub(name: str | None) -> bool:
    return not (name and (name.startswith((".", "/", "~")) or Path(name).exists()))


def _validates(spec: Spec, _: Facts) -> object:
    return spec.data.validation and (spec.train.validate_every or spec.train.validate_epochs)


def _predicts_ahead(spec: Spec, facts: Facts) -> object:
    weight = spec.train.mtp_weight
    return facts.has_mtp and (spec.objective != "dpo" if weight is None else weight)


def _reads_rows(spec: Spec, facts: Facts) -> bool:
    return not {spec.data.format, facts.data_format} & {"text", "megatron", "mock"}


# The first that fails is the one that is told.
CONDITIONS = (
    Condition(
        "lora.init",
        lambda spec, _: spec.method == "lora",
        "method=lora",
        "Export those adapters --to merged, and give that as --model.",
        harmful=True,
    ),
    Condition("lora.*", lambda spec, _: spec.method == "lora", "method=lora"),
    Condition("full.*", lambda spec, _: spec.method == "full", "method=full"),
    Condition("dpo.*", lambda spec, _: spec.objective == "dpo", "objective=dpo", harmful=True),
    Condition("distill.*", lambda spec, _: spec.objective == "distill", "objective=distill", harmful=True),
    Condition(
        "dpo.beta dpo.average_preference", lambda spec, _: spec.dpo.preference_weight, "a dpo.preference_weight above 0"
    ),
    Condition("dpo.average_sft", lambda spec, _: spec.dpo.sft_weight, "a dpo.sft_weight above 0"),
    Condition("model.revision", lambda spec, _: _is_on_hub(spec.model.path), "a model on the hub, not a folder"),
    Condition("distill.revision", lambda spec, _: _is_on_hub(spec.distill.teacher), "a teacher on the hub"),
    Condition("model.init_std", lambda spec, _: spec.model.init == "random", "model.init=random", harmful=True),
    Condition(
        "model.weights",
        lambda spec, _: spec.method == "lora",
        "method=lora",
        "It packs frozen weights, but method=full trains them. Use model.weights=auto.",
        harmful=True,
        exempt="bf16",
    ),
    Condition("data.split_by", lambda spec, _: spec.data.validation, "a job with data.validation"),
    Condition(
        "data.columns data.user_template data.completion_template data.prompt_template data.truncate",
        _reads_rows,
        "rows, not running text or tokens",
    ),
    Condition("data.fill", lambda spec, _: spec.objective != "dpo", "another objective than dpo", harmful=True),
    Condition("train.min_lr", lambda spec, _: spec.train.schedule != "constant", "a train.schedule that falls"),
    Condition("train.decay", lambda spec, _: spec.train.schedule == "wsd", "train.schedule=wsd"),
    Condition("train.warmup", lambda spec, _: spec.train.warmup_steps is None, "a job without train.warmup_steps"),
    Condition(
        "train.epochs",
        lambda _, facts: not facts.streams,
        "data that is counted first",
        "This data streams, so set train.max_steps, and not train.epochs.",
        harmful=True,
    ),
    Condition("train.save_every train.keep_checkpoints", lambda spec, _: spec.train.save, "train.save=true", exempt=0),
    Condition(
        "train.validate_every train.validate_epochs",
        lambda spec, _: spec.data.validation,
        "a job with data.validation",
        exempt=0,
    ),
    Condition(
        "train.patience train.patience_epochs",
        _validates,
        "a job that validates as it goes",
        "It counts validations, so set data.validation, and train.validate_every or train.validate_epochs.",
        harmful=True,
    ),
    Condition(
        "train.min_gain",
        lambda spec, _: spec.train.patience or spec.train.patience_epochs,
        "a job with train.patience or train.patience_epochs",
    ),
    Condition("train.mtp_depth", _predicts_ahead, "a model with an MTP block, and a train.mtp_weight above 0"),
    Condition("train.pack_tokens", lambda spec, _: spec.data.packing, "data.packing=true"),
    Condition(
        "train.matmul",
        lambda spec, _: spec.method == "full",
        "method=full",
        "With method=lora, use bf16 or fp8.",
        harmful=True,
        exempt="fp8",
    ),
    Condition("train.matmul_exceptions", lambda spec, _: spec.method == "full", "method=full", harmful=True),
    Condition(
        "moe.bias_rate",
        lambda spec, _: spec.method == "full" and spec.full.language,
        "method=full with full.language=true",
        "It changes the routers' own weights, which an adapter or a frozen model would not keep. Set it to 0.",
        harmful=True,
    ),
    Condition(
        "moe.capacity moe.force_balance",
        lambda spec, _: spec.objective != "dpo",
        "another objective than dpo",
        "These act only in training, so DPO would take their effect for a reward. Leave them unset.",
        harmful=True,
    ),
    Condition("parallel.overlap parallel.reduce_dtype", lambda _, facts: facts.processes != 1, "several processes"),
)


def unmet(spec: Spec, facts: Facts) -> Iterator[tuple[str, Condition]]:
    """Each setting that is not at its default and cannot act, with the condition that fails."""
    given, defaults = settings(spec), settings(Spec())
    changed = [key for key, value in given.items() if value != defaults[key]]
    for condition in CONDITIONS:
        keys = [key for key in changed if any(fnmatchcase(key, pattern) for pattern in condition.keys.split())]
        if keys and not condition.holds(spec, facts):
            yield from ((key, condition) for key in keys if given[key] != condition.exempt)
