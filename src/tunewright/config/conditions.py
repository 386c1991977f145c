"""The conditions under which each setting acts. `plan/validate.py` refuses a setting whose condition fails.

A setting that is not listed here always acts, is a limit that a job need not reach, or depends on what the model is
built of. An objective adds conditions of its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tunewright.config.spec import Spec, settings
from tunewright.training.objectives import OBJECTIVES, objective_of


@dataclass(frozen=True)
class Facts:
    """What is known of a job beyond its spec. Each default lets the most settings act, and so means "not known"."""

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


def is_on_hub(name: str | None) -> bool:
    return not (name and (name.startswith((".", "/", "~")) or Path(name).exists()))


def _predicts_ahead(spec: Spec, facts: Facts) -> object:
    return facts.has_mtp and objective_of(spec).with_defaults(spec).train.mtp_weight != 0


def _trains_language(spec: Spec) -> bool:
    return spec.method == "full" and spec.full.language


def _needs(setting: str, keys: str, advice: str = "", *, harmful: bool = False, exempt: object = ...) -> Condition:
    """Return the condition that the job has a setting, given as `KEY=VALUE`."""
    return Condition(keys, lambda spec, _: spec.updated(setting) == spec, setting, advice, harmful, exempt)


# The user is told of the first that fails.
CONDITIONS = (
    _needs("method=lora", "lora.init", "Export those adapters --to merged, and give that as --model.", harmful=True),
    _needs("method=lora", "lora.*", exempt="shared"),  # every spec that release 0.1.0 wrote has lora.experts=shared
    _needs("method=full", "full.*"),
    *(_needs(f"objective={name}", f"{name}.*", harmful=True) for name in OBJECTIVES if name in Spec.model_fields),
    Condition("model.revision", lambda spec, _: is_on_hub(spec.model.path), "a model on the hub, not a folder"),
    _needs("model.init=random", "model.init_std", harmful=True),
    _needs(
        "method=lora",
        "model.weights",
        "It quantizes frozen weights, but method=full trains them. Use model.weights=auto.",
        harmful=True,
        exempt="bf16",
    ),
    Condition("data.split_by", lambda spec, _: spec.data.validation, "a job with data.validation"),
    Condition(
        "data.columns data.user_template data.completion_template data.prompt_template data.truncate",
        lambda spec, facts: not {spec.data.format, facts.data_format} & {"text", "megatron", "mock"},
        "rows, not running text or tokens",
    ),
    Condition("train.min_lr", lambda spec, _: spec.train.schedule != "constant", "a train.schedule that falls"),
    _needs("train.schedule=wsd", "train.decay"),
    Condition("train.warmup", lambda spec, _: spec.train.warmup_steps is None, "a job without train.warmup_steps"),
    Condition(
        "train.epochs",
        lambda _, facts: not facts.streams,
        "data that is counted first",
        "This data streams, so set train.max_steps, and not train.epochs.",
        harmful=True,
    ),
    _needs("train.save=true", "train.save_every train.keep_checkpoints", exempt=0),
    Condition(
        "train.validate_every train.validate_epochs",
        lambda spec, _: spec.data.validation,
        "a job with data.validation",
        exempt=0,
    ),
    Condition(
        "train.patience train.patience_epochs",
        lambda spec, _: spec.data.validation and (spec.train.validate_every or spec.train.validate_epochs),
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
    _needs("data.packing=true", "train.pack_tokens"),
    _needs("method=full", "train.matmul", "With method=lora, use bf16 or fp8.", harmful=True, exempt="fp8"),
    _needs("method=full", "train.matmul_exceptions", harmful=True),
    Condition(
        "moe.bias_rate",
        lambda spec, _: _trains_language(spec),
        "method=full with full.language=true",
        "It changes the routers' own weights, which an adapter or a frozen model would not keep. Set it to 0.",
        harmful=True,
    ),
    Condition(
        "train.recompute",
        lambda spec, _: spec.train.recompute != "expert_activation" or _trains_language(spec),
        "method=full with full.language=true",
        "Frozen experts do not keep their activation. Use train.recompute=auto.",
        harmful=True,
    ),
    Condition(
        "train.offload",
        lambda spec, _: _trains_language(spec) and spec.train.recompute in ("auto", "expert_activation"),
        "method=full with full.language=true and train.recompute=expert_activation",
        "Change the job, or set train.offload to true or false.",
        exempt=True,
    ),
    _needs("method=full", "parallel.shard_optimizer"),
    Condition(
        "parallel.overlap parallel.reduce_dtype parallel.shard_optimizer",
        lambda _, facts: facts.processes != 1,
        "several processes",
    ),
)


def unmet(spec: Spec, facts: Facts) -> Iterator[tuple[str, Condition]]:
    """Yield each setting that is not at its default and cannot act, with the condition that fails."""
    given, defaults = settings(spec), settings(Spec())
    changed = [key for key, value in given.items() if value != defaults[key]]
    for condition in (*CONDITIONS, *objective_of(spec).conditions):
        keys = [key for key in changed if any(fnmatchcase(key, pattern) for pattern in condition.keys.split())]
        if keys and not condition.holds(spec, facts):
            yield from ((key, condition) for key in keys if given[key] != condition.exempt)
