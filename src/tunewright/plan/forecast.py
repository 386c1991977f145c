"""What `tunewright plan` answers."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tunewright.config.spec import Recompute, WeightFormat
from tunewright.plan import advice, search
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.memory import GIB, Plan
from tunewright.plan.precision import is_emulated
from tunewright.plan.shapes import BITS, Shape

_CHECKPOINT_BYTES = 12  # for each trained value: itself and two moments, in float32


@dataclass(frozen=True)
class Forecast:
    """`docs/planning.md` explains each field. For a job that does not fit, they describe its leanest form."""

    fits: bool
    reason: str | None
    gpus: str
    parallel: dict[str, Any]
    dp: int
    storage: WeightFormat
    recompute: Recompute
    pack_tokens: int
    streamed_layers: int
    host_gib: float
    peak_gib: float
    memory_gib: dict[str, float]
    skew_margin_gib: float
    usable_gib: float
    disk_gb: float
    disk_parts_gb: dict[str, float]
    hours: float
    steps: int
    tokens_per_s: float
    parameters: int
    parameters_trained: int
    calibrated: dict[str, bool]
    notes: list[str]


def forecast(job: Job, given: Layout | None, notes: list[str]) -> Forecast:
    spec, shape, candidates = job.spec, job.shape, search.layouts(job, given)
    fitting = search.best(job, candidates)
    option = fitting or search.leanest(job, candidates)
    layout, plan, disk = option.layout, option.plan, _disk_bytes(job)
    return Forecast(
        fits=fitting is not None,
        reason=None if fitting else f"{advice.shortfall(job, option)} {advice.remedy(job)}",
        gpus=f"{layout.processes}x{job.card.name}",
        parallel=asdict(layout),
        dp=layout.dp,
        storage=plan.storage,
        recompute=plan.recompute,
        pack_tokens=plan.pack_tokens,
        streamed_layers=len(plan.streamed),
        host_gib=_figure(plan.host_bytes / GIB),
        peak_gib=_figure(option.peak.total / GIB),
        memory_gib={part: _figure(size / GIB) for part, size in asdict(option.peak).items()},
        skew_margin_gib=_figure(option.skew_bytes / GIB),
        usable_gib=_figure(job.usable_bytes / GIB),
        disk_gb=_figure(sum(disk.values()) / 1e9),
        disk_parts_gb={part: _figure(size / 1e9) for part, size in disk.items()},
        hours=_figure(job.rows.steps * option.seconds / 3600),
        steps=job.rows.steps,
        tokens_per_s=round(job.rows.step_tokens / option.seconds),
        parameters=shape.values,
        parameters_trained=shape.trained_values(spec),
        calibrated=_calibrated(job),
        notes=[*notes, *_caveats(job, layout, plan)] if fitting else notes,
    )


def _calibrated(job: Job) -> dict[str, bool]:
    """Whether jobs of this kind have been measured."""
    spec, shape = job.spec, job.shape
    usual = shape.fused and job.itemsize == 2 and spec.objective not in ("dpo", "distill") and not spec.train.offload
    if spec.method == "lora":
        usual = usual and not spec.lora.tower and spec.lora.experts != "per_expert"
    else:
        matrices = (matrix for block in shape.blocks for matrix in block.matrices)
        usual = usual and not spec.full.tower and not any(is_emulated(matrix.matmul, job.card) for matrix in matrices)
    return {
        "peak_gib": usual and (job.lora_alone or shape.language is not None),
        "skew_margin_gib": False,
        "hours": usual and job.lora_alone and job.card.name == "H200",
    }


def _caveats(job: Job, layout: Layout, plan: Plan) -> Iterator[str]:
    if layout.dp > (rows := job.spec.train.batch_size):
        yield f"A step has {rows:,} rows for {layout.dp:,} groups of GPUs, so some are idle. Raise train.batch_size."
    if plan.storage != "bf16":
        yield f"The frozen experts or MLPs are held in {plan.storage.upper()}, which is less exact than BF16."
    if plan.streamed:
        yield f"The host is taken to have {job.host_bytes / GIB:g} GiB free, to stream layers from."


def _disk_bytes(job: Job) -> dict[str, float]:
    spec, shape, train = job.spec, job.shape, job.spec.train
    saves = math.ceil(job.rows.steps / train.save_every) if train.save_every else 1
    if train.keep_checkpoints:  # the oldest is removed once the next is whole, and the best is kept too
        saves = min(saves, train.keep_checkpoints + 1 + bool(spec.data.validation))
    return {
        **({"teacher": _stored_bytes(job.teacher)} if job.teacher else {}),
        "model": _stored_bytes(shape) * (spec.model.init == "checkpoint"),
        "checkpoints": saves * _CHECKPOINT_BYTES * shape.trained_values(spec),
        "merged": 2 * shape.values,
    }


def _stored_bytes(shape: Shape) -> float:
    quantizable = sum(
        n * matrix.values for block, n in shape.blocks.items() for matrix in block.matrices if matrix.quantizable
    )
    return 2 * shape.values - quantizable * (16 - BITS[shape.stored]) / 8


def _figure(number: float) -> float:
    """Two decimals, or two figures of a smaller number."""
    return round(float(number), 2) if number >= 0.1 else float(f"{number:.2g}")
