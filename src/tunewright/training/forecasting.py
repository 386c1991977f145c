"""`tunewright plan`. Only reading data imports torch."""

from datetime import date
from pathlib import Path

from tunewright.config.spec import Spec
from tunewright.data.corpus.locating import streams
from tunewright.errors import SpecError
from tunewright.plan.cards import read_gpus
from tunewright.plan.forecast import Forecast
from tunewright.plan.memory import GIB
from tunewright.plan.rows import Rows
from tunewright.plan.unopened import plan_unopened
from tunewright.training import refusals

_ASSUMED_STEPS = 1000
_MOST_ROWS = 100_000  # in a step, since the planner deals out each one


def plan_training(spec: Spec, gpus: str, *, host_gib: float = 128) -> Forecast:
    """Whether a job fits on `gpus`, such as "8xH100", and its layout, memory, disk and hours. No weight is read.

    `host_gib` is the free host memory that a single GPU could stream layers from.
    """
    count, card = read_gpus(gpus)
    if not 0 <= host_gib < 2**40:
        raise SpecError(f"The host's memory should be a number of GiB, 0 or more, not {host_gib}.")
    processes = count or spec.parallel.processes
    spec = refusals.checked(spec, processes=processes).updated({"parallel.processes": processes})
    return plan_unopened(spec, card, int(host_gib * GIB), _count_rows)


def _count_rows(spec: Spec, config: Path, notes: list[str]) -> tuple[Spec, Rows]:
    return _read_rows(spec, config) if spec.data.path and not streams(spec) else (spec, _assume_rows(spec, notes))


def _assume_rows(spec: Spec, notes: list[str]) -> Rows:
    train, length = spec.train, spec.data.max_length
    if train.batch_size > _MOST_ROWS:
        raise SpecError(f"train.batch_size counts rows, not tokens, and a plan is for at most {_MOST_ROWS:,} a step.")
    steps = train.max_steps or _ASSUMED_STEPS
    reason = "This data is read only as training goes, so" if spec.data.path or spec.data.blend else "Without data,"
    notes.append(
        f"{reason} the plan is for {steps:,} steps (train.max_steps) of {train.batch_size:,} rows "
        f"(train.batch_size), each of {length:,} tokens (data.max_length), all with loss."
    )
    return Rows.alike(length, train.batch_size * (2 if spec.objective == "dpo" else 1), steps)


def _read_rows(spec: Spec, config: Path) -> tuple[Spec, Rows]:
    if config.name != "config.json":
        raise SpecError(f"Counting the data's tokens needs the model's folder or hub id, not only {config.name}.")
    from tunewright.data import reading  # they import torch
    from tunewright.training import planning

    data, _ = reading.read_data(reading.pinned(spec), config.parent, date.today())
    return planning.as_data_allows(spec, data), planning.describe_rows(spec, data)
