"""A setting acts or is refused. This is asked when a job starts or is planned, and never when a spec is loaded."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from tunewright.config import recipes
from tunewright.config.conditions import Facts, unmet
from tunewright.config.spec import Spec, settings
from tunewright.errors import SpecError

_COMMIT = re.compile(r"[0-9a-f]{40}")


def check_settings(
    spec: Spec, note: Callable[[str], object] = str, facts: Facts | None = None, stored: Spec | None = None
) -> None:
    """Also refuses settings that contradict each other, and points out those that make a run unusual."""
    train = spec.train
    check_acting(spec, facts or Facts(), stored)
    if not train.lr and not (stored and stored.train.lr == 0):
        raise SpecError("train.lr=0 would have no effect, since no step would change a weight. Set it above 0.")
    if train.min_lr > train.lr and train.schedule != "constant":
        raise SpecError(f"train.min_lr={train.min_lr} is above train.lr={train.lr}. Lower it too.")
    if spec.objective == "dpo" and train.mtp_weight and spec.drops:
        raise SpecError("DPO's two passes must drop the same values, which train.mtp_weight prevents. Set it to 0.")
    if train.trace and not Path(train.trace).expanduser().parent.is_dir():
        raise SpecError(f"train.trace: there is no folder {Path(train.trace).parent} to write it in.")

    if spec.method == "full" and train.lr == Spec().train.lr and spec.model.init == "checkpoint":
        note(f"train.lr={train.lr} is meant for adapters. NVIDIA's recipes train all weights at 6e-6.")
    if spec.recipe.differences:
        note("\n  - ".join([f"{spec.recipe.name} departs from NVIDIA's recipe:", *spec.recipe.differences]))
    if spec.moe.force_balance:
        note("Tokens take the experts in turn (moe.force_balance). This is a benchmark, and trains no usable model.")
    if not train.save:
        note("Nothing that is trained will be saved (train.save=false).")


def check_acting(spec: Spec, facts: Facts, stored: Spec | None = None) -> None:
    """Refuse the settings that would do nothing. `stored` is the spec of the run that this job continues."""
    given, defaults = settings(spec), settings(Spec())
    idle = [(key, rule) for key, rule in unmet(spec, facts) if rule.harmful or not _is_inherited(spec, key, stored)]
    if not idle:
        return
    rule = idle[0][1]
    keys = [key for key, other in idle if other is rule]
    told = " and ".join(key if isinstance(given[key], dict) else f"{key}={_shown(given[key])}" for key in keys)
    usual = " ".join(f"{key}={_shown(defaults[key])}" for key in keys)
    verb, them = ("is", "it") if len(keys) == 1 else ("are", "them")
    advice = rule.advice or f"Change the job, or leave {them} out ({usual})."
    raise SpecError(f"{told} {verb} for {rule.purpose}, and would have no effect here. {advice}")


def _is_inherited(spec: Spec, key: str, stored: Spec | None) -> bool:
    """Whether the value is not the user's request, but the run's own, the recipe's, or what a run resolved."""
    value, name = settings(spec)[key], spec.recipe.name
    origins = [stored, recipes.find(name).spec if name and name in recipes.recipes() else None]
    if any(origin and settings(origin)[key] == value for origin in origins):
        return True
    is_recorded = key == "train.pack_tokens" or (key.endswith(".revision") and _COMMIT.fullmatch(value))
    resolved = (spec.model.weights, spec.train.recompute, spec.train.dtype, spec.train.device)
    return bool(is_recorded) and "auto" not in resolved and spec.train.mtp_weight is not None  # a run's spec.yaml


def _shown(value: object) -> str:
    """As it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value)
