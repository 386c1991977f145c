"""`bench`: ordinary training on a workload, timed."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunewright.benchmark.shrinking import shrink
from tunewright.benchmark.timing import WARM_UP_STEPS, measure
from tunewright.benchmark.workloads import WORKLOADS
from tunewright.config import recipes
from tunewright.config import spec as spec_module
from tunewright.config.conditions import Facts, unmet
from tunewright.config.spec import Spec, keys_in
from tunewright.errors import SpecError
from tunewright.plan.validate import check_acting
from tunewright.runs.folder import Event
from tunewright.training.launch import train_untracked

_DEFAULTS = {"model.init": "random", "train.max_steps": 23, "train.save": False}
_MOCK = {"data": {"format": "mock", "fill": False}, "objective": "pretrain", "full.tower": False}


def bench(
    workload: str, *settings: str, tiny: bool = False, on_event: Callable[[Event], None] | None = None
) -> dict[str, Any]:
    """Time a workload or a recipe, changed by `KEY=VALUE` settings. `model.path` lends another model's config.json.

    Under a launcher every process calls this, and all but rank 0 get an empty answer.
    """
    if workload in WORKLOADS and tiny:
        raise SpecError(f"--tiny shrinks a recipe, and {workload} is not one.")
    with tempfile.TemporaryDirectory(prefix="tunewright-bench-") as name:
        folder = Path(name)
        if workload in WORKLOADS:
            spec, about = write_workload(workload, folder, *settings), dict[str, Any]()
        else:
            spec, about = _from_recipe(workload, folder if tiny else None, settings)
        run = train_untracked(spec, folder / "run", on_event=on_event)
        return {"workload": workload} | measure(run) | about if run.exists() else {}


def _from_recipe(name: str, tiny: Path | None, settings: Sequence[str]) -> tuple[Spec, dict[str, Any]]:
    """On mock tokens, unless it is given data. Beside it, what NVIDIA publishes."""
    try:
        found = recipes.find(name)
    except SpecError as error:
        raise SpecError(f"There is no workload {name!r}. Choose from {', '.join(WORKLOADS)}. {error}") from None
    spec, own_data = recipes.recipe(name, *settings), keys_in(*settings) & {"data.path", "data.blend"}
    spec = shrink(spec, tiny / "tiny") if tiny else spec
    spec = spec.updated(_DEFAULTS, recipes.NO_DATA, {} if own_data else _MOCK, *settings)
    _check_steps(spec)
    published = {f"nvidia_{key}_per_gpu": value for key, value in (found.published or {}).items()}
    return spec, published | {"nvidia_gpus": f"{found.spec.parallel.processes}x{found.card}"}


def write_workload(workload: str, folder: Path, *settings: str) -> Spec:
    """Write its model folder and rows, and return the job that trains on them."""
    spec = Spec().updated(_DEFAULTS, WORKLOADS[workload].settings, *settings)
    defaults, own = spec_module.settings(Spec()), WORKLOADS[workload].settings.keys() - keys_in(*settings)
    spec = spec.updated({key: defaults[key] for key, _ in unmet(spec, Facts()) if key in own})  # for another method
    check_acting(spec, Facts())
    if spec.data.path or spec.model.init != "random" or spec.train.epochs:
        raise SpecError(
            "The benchmark makes its own rows and weights: leave out data.path, model.init and train.epochs."
        )
    return WORKLOADS[workload].write(folder, spec, _check_steps(spec) * spec.train.batch_size)


def _check_steps(spec: Spec) -> int:
    untimed = WARM_UP_STEPS + bool(spec.train.trace)
    if (steps := spec.train.max_steps or 0) <= untimed:
        raise SpecError(f"train.max_steps must be more than the {untimed} steps of warm-up and tracing.")
    return steps
