"""What the planner tells the user: the answer of `tunewright plan`, why a job does not fit, and what would."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tunewright.config import hub
from tunewright.config.conditions import Facts
from tunewright.config.spec import BLOCK_SCALED, UNSET_LAYOUT, ParallelSpec, Recompute, Spec, WeightFormat, settings
from tunewright.models.registry import read_shape
from tunewright.plan import search
from tunewright.plan.job import BatchStats, Gpu, JobProfile
from tunewright.plan.layout import Layout, note_idle_sharding, requested_layout
from tunewright.plan.memory import GIB
from tunewright.plan.search import Option, Plan
from tunewright.plan.shapes import BITS
from tunewright.plan.validate import as_typed, check_acting, check_shape, settle_cuda_graphs
from tunewright.training.objectives import objective_of

_CHECKPOINT_BYTES = 12  # for each trained value: itself and two moments, in float32
_MOST_GPUS = 4096
_CLEARLY_LESS, _CLEARLY_FASTER = 0.8, 1.05
_LEFT_TO_PLANNER = {"model.weights": "auto", "train.recompute": "auto", "train.pack_tokens": None}

# Given the spec, the model's config file and the notes so far, returns the spec as the data allows it, and the batches.
DescribeData = Callable[[Spec, Path, list[str]], tuple[Spec, BatchStats]]


@dataclass(frozen=True)
class FormatChoice:
    """A weight format in which a job would fit, and the job's predicted time in it."""

    weights: WeightFormat
    hours: float
    tokens_per_s: int


@dataclass(frozen=True)
class Forecast:
    """The answer of `plan`, whose fields the manual explains. A job that does not fit is described at its leanest."""

    fits: bool
    reason: str | None
    gpus: str
    parallel: dict[str, Any]
    dp: int
    storage: WeightFormat
    compressed: bool
    recompute: Recompute
    pack_tokens: int
    cuda_graphs: bool
    streamed_layers: int
    host_gib: float
    peak_gib: float
    memory_gib: dict[str, float]
    cache_gib: float
    skew_margin_gib: float
    usable_gib: float
    disk_gb: float
    disk_parts_gb: dict[str, float]
    adapter_gb: float | None
    hours: float
    steps: int
    tokens_per_s: float
    formats: list[FormatChoice]
    parameters: int
    parameters_trained: int
    calibrated: dict[str, bool]
    notes: list[str]


def forecast_from_config(spec: Spec, gpu: Gpu, host_bytes: int, describe_data: DescribeData) -> Forecast:
    """Plan a job from its model's config alone. The data is read last, since that can take minutes."""
    asked, spec = spec, spec.updated({"train.device": "cuda"})
    file, notes, objective = hub.locate_config(spec.model), list[str](), objective_of(spec)
    shape = read_shape(file, spec, notes.append)
    check_acting(asked, Facts(has_mtp=shape.has_mtp))
    check_shape(spec, shape, gpu)
    requested = requested_layout(spec, shape.sharding, notes.append)
    spec, batches = describe_data(spec, file, notes)
    shape = shape.as_trained(spec).with_matmul_formats(spec)  # a projector may now be frozen
    if any(gpu.emulates(matrix) for matrix in shape.matrices):
        notes.append(f"Low-precision matmuls are emulated on the {gpu.name}, which is slower than these times allow.")
    elif any(matrix.matmul in BLOCK_SCALED for matrix in shape.matrices):
        notes.append("Native MXFP8 and NVFP4 matmuls have never been timed, so these times are those of BF16.")
    objective.read_configs(spec, shape, notes.append)
    device_bytes = int(min(gpu.gib, spec.train.memory_gib or gpu.gib) * GIB)
    job = JobProfile(spec, shape, batches, gpu, device_bytes, 0 if gpu.shares_memory else host_bytes, objective)

    layouts = search.candidate_layouts(job, requested)
    fitting = search.best(job, layouts)
    if fitting:
        fitting = settle_cuda_graphs(job, layouts, fitting, notes.append)
    option = fitting or search.leanest(job, layouts)
    layout, plan, disk = option.layout, option.plan, _disk_bytes(job)
    note_idle_sharding(spec.parallel, layout, notes.append)
    formats = format_choices(job) if fitting else []
    return Forecast(
        fits=fitting is not None,
        reason=None if fitting else explain_shortfall(job, option),
        gpus=f"{layout.processes}x{job.gpu.name}",
        parallel=asdict(layout),
        dp=layout.dp,
        storage=plan.weight_format,
        compressed=plan.storage == "compressed",
        recompute=plan.recompute,
        pack_tokens=plan.micro_batch_tokens,
        cuda_graphs=plan.cuda_graphs,
        streamed_layers=len(plan.offloaded),
        host_gib=_rounded(option.host_bytes / GIB),
        peak_gib=_rounded(option.peak_bytes / GIB),
        memory_gib={part: _rounded(size / GIB) for part, size in asdict(option.peak).items()},
        cache_gib=_rounded(option.cache_bytes / GIB),
        skew_margin_gib=_rounded(option.skew_bytes / GIB),
        usable_gib=_rounded(job.usable_bytes / GIB),
        disk_gb=_rounded(sum(disk.values()) / 1e9),
        disk_parts_gb={part: _rounded(size / 1e9) for part, size in disk.items()},
        adapter_gb=_rounded(_adapter_bytes(job) / 1e9) if spec.method == "lora" else None,
        hours=_rounded(job.batches.steps * option.seconds / 3600),
        steps=job.batches.steps,
        tokens_per_s=round(job.batches.step_tokens / option.seconds),
        formats=formats,
        parameters=job.shape.values,
        parameters_trained=job.shape.trained_values(job.spec),
        calibrated=_calibrated(job),
        notes=[*notes, *_caveats(job, layout, plan), *explain_formats(job, formats, plan.weight_format)]
        if fitting
        else notes,
    )


def format_choices(job: JobProfile) -> list[FormatChoice]:
    """Return every weight format in which LoRA on one GPU would fit, the most exact first."""
    if not job.is_single_process_lora or job.spec.train.device == "cpu":
        return []
    options = search.fastest_by_format(replace(job, spec=job.spec.updated("model.weights=auto")))
    if job.spec.model.weights not in ("auto", *options):  # it is wider than the checkpoint's own
        options = search.fastest_by_format(job) | options
    return [
        FormatChoice(
            name, _rounded(job.batches.steps * one.seconds / 3600), max(1, round(job.batches.step_tokens / one.seconds))
        )
        for name, one in options.items()
    ]


def explain_formats(job: JobProfile, formats: Sequence[FormatChoice], chosen: WeightFormat) -> Iterator[str]:
    """Name the formats that are faster than the chosen one, and those that are more exact, with their times."""
    if not (own := next((one for one in formats if one.weights == chosen), None)):
        return

    def listed(others: Iterable[FormatChoice]) -> str:
        return " and ".join(
            f"{_duration(one.hours)} ({own.tokens_per_s / one.tokens_per_s - 1:+.0%}) with model.weights={one.weights}"
            for one in others
        )

    predicted = f"The steps are predicted to take {_duration(own.hours)} in {chosen.upper()}, against"
    narrower = (one for one in formats if BITS[one.weights] < BITS[chosen])
    if faster := listed(one for one in narrower if one.tokens_per_s > _CLEARLY_FASTER * own.tokens_per_s):
        yield f"Less exact weights would be faster. {predicted} {faster}."
    if wider := listed(one for one in formats if BITS[one.weights] > BITS[chosen]):
        slow = (
            "not stay on the GPU with their cache" if job.sampling else "take over three times as long as the fastest"
        )
        why = f", but {'would ' * bool(job.sampling)}{slow}" * (job.spec.model.weights == "auto")
        yield f"More exact weights would fit too{why}. {predicted} {wider}."
    if job.host_bytes and chosen != job.shape.weight_formats(job.spec)[0]:
        option = search.most_exact(job, search.fastest_with_ample_host(job))
        if option and BITS[option.plan.weight_format] > BITS[chosen]:
            yield (
                f"The host has {job.host_bytes / GIB:.0f} GiB free. With "
                f"{math.ceil(search.host_bytes_needed(option.plan) / GIB)} GiB, "
                f"{option.plan.weight_format.upper()} weights would be chosen, and would run at their full speed."
            )


def _duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:,.1f} hours"
    return f"{60 * hours:.0f} minutes" if hours >= 0.05 else f"{3600 * hours:.0f} s"


def _calibrated(job: JobProfile) -> dict[str, bool]:
    """Say for each estimate whether jobs of this kind have been measured."""
    spec, shape = job.spec, job.shape
    usual = shape.fused and job.itemsize == 2 and job.objective.cost_is_calibrated and not spec.train.offload
    if spec.method == "lora":
        usual = usual and not spec.lora.tower and spec.lora.experts != "per_expert"
    else:
        usual = usual and not spec.full.tower and not any(job.gpu.emulates(one) for one in shape.matrices)
    return {
        "peak_gib": usual and (job.is_single_process_lora or bool(shape.sharding and "pp" in shape.sharding.degrees)),
        "skew_margin_gib": False,
        "hours": usual and job.is_single_process_lora and job.gpu.name == "H200",
    }


def _caveats(job: JobProfile, layout: Layout, plan: Plan) -> Iterator[str]:
    if layout.dp > (rows := job.spec.train.batch_size):
        yield f"A step has {rows:,} rows for {layout.dp:,} groups of GPUs, so some are idle. Raise train.batch_size."
    if plan.weight_format != "bf16":
        yield f"The frozen experts or MLPs are held in {plan.weight_format.upper()}, which is less exact than BF16."
    if plan.offloaded:
        free, rate = job.host_bytes / GIB, job.gpu.host_gbs
        yield f"The host is taken to have {free:g} GiB free, and to copy to the GPU at {rate:g} GB/s."


def _disk_bytes(job: JobProfile) -> dict[str, float]:
    spec, shape, train = job.spec, job.shape, job.spec.train
    saves = math.ceil(job.batches.steps / train.save_every) if train.save_every else 1
    if train.keep_checkpoints:  # the oldest is removed once the next is whole, and the best is kept too
        saves = min(saves, train.keep_checkpoints + 1 + bool(spec.data.validation))
    return {
        **job.objective.disk_bytes(),
        "model": shape.stored_bytes * (spec.model.init == "checkpoint"),
        "checkpoints": saves * _CHECKPOINT_BYTES * shape.trained_values(spec),
        "merged": 2 * shape.values,
    }


def _adapter_bytes(job: JobProfile) -> int:
    """Return the size of an export for PEFT, which repeats a shared adapter for each expert."""
    return job.itemsize * job.shape.trained_values(job.spec.updated("lora.experts=per_expert"))


def _rounded(number: float) -> float:
    """Keep two decimals, or two significant figures of a smaller number."""
    return round(float(number), 2) if number >= 0.1 else float(f"{number:.2g}")


def explain_choice(job: JobProfile, option: Option) -> str:
    """Say which layout the planner chose, and why."""
    chosen = f"No layout was given, so the {option.layout.processes} processes use {option.layout}"
    if job.sampling:
        return f"{chosen}. Each holds the whole model, and samples its share of the prompts."
    if job.spec.train.device == "cpu":
        return f"{chosen} (FSDP2), since they share one memory."
    needed = option.needed_bytes / GIB
    return f"{chosen}. By the estimate it is the fastest that fits, and needs {needed:.1f} GiB on a GPU."


def explain_shortfall(job: JobProfile, leanest: Option) -> str:
    """Say why a job does not fit, and the smallest change that would make it fit."""
    peak, processes = leanest.peak, leanest.layout.processes
    if job.host_bytes and leanest.host_bytes > max(0, search.host_room(job)):
        return (
            f"This job does not fit. For its longest row, train.offload={as_typed(job.spec.train.offload)} needs "
            f"{leanest.host_bytes / GIB:.1f} GiB of host memory, and only {max(0, search.host_room(job)) / GIB:.1f} "
            f"GiB may be pinned. {_remedy(job)}"
        )
    where = "It" if processes == 1 else f"With {leanest.layout}, one of its {processes} processes"
    offloads = job.is_single_process_lora and job.shape.can_offload and job.host_bytes
    host = f" Offloading layers to {job.host_bytes / GIB:.0f} GiB of host memory is not enough." if offloads else ""
    return (
        f"This job does not fit. {where} needs at least {leanest.needed_bytes / GIB:.1f} GiB, of which "
        f"{(peak.weights + peak.optimizer) / GIB:.1f} are weights and optimizer, but has "
        f"{job.usable_bytes / GIB:.1f} GiB to use. Its longest row has {job.batches.longest:,} tokens.{host}"
        f"{job.objective.memory_advice} {_remedy(job)}"
    )


def explain_smaller(job: JobProfile, layout: Layout) -> str:
    """Suggest settings for a job that ran out of memory, although the estimate said that it would fit.

    Recomputation is full, since selective recomputation would spend whatever the other changes saved.
    """
    layouts = search.candidate_layouts(job, layout)
    before = search.best(job, layouts) or search.leanest(job, layouts)
    share = _CLEARLY_LESS * min(1, before.peak.total / job.usable_bytes)
    less = replace(job, device_bytes=int(share * job.device_bytes), host_bytes=0)
    less = _without_layout(less, _LEFT_TO_PLANNER | {"train.recompute": "full"})
    if not (found := _best(less)):
        return f"No settings would need clearly less memory on these processes. {_more_gpus(less, job)}"
    changes = [_every_degree(found.layout)] if layout.processes > 1 else []
    if found.plan.weight_format != before.plan.weight_format:
        changes.append(f"model.weights={found.plan.weight_format} (in a new run)")
    changes += ["train.recompute=full", f"train.pack_tokens={found.plan.micro_batch_tokens}"]
    changes += ["train.cuda_graphs=false"] * job.spec.train.cuda_graphs
    return f"With {' '.join(changes)} it would need about {found.peak.total / before.peak.total:.0%} as much memory."


def _remedy(job: JobProfile) -> str:
    """Try another layout, then the planner's own settings, then more GPUs."""
    unconstrained = _without_layout(job, _LEFT_TO_PLANNER)
    on_device = [_without_layout(unconstrained, {"train.offload": False})] if job.spec.train.offload else []
    for changed in (_without_layout(job, {}), unconstrained, *on_device):
        if option := _best(changed):
            return f"It would fit with {_changes(changed, job, option)}."
    return ("Raise train.memory_gib. " if job.spec.train.memory_gib else "") + _more_gpus(unconstrained, job)


def _more_gpus(job: JobProfile, asked: JobProfile) -> str:
    if job.spec.train.device == "cpu":
        return "Use a machine with more memory, or lower data.max_length."
    processes = 2 ** job.spec.parallel.processes.bit_length()
    least_bytes = job.shape.values / 2 + 15 * job.shape.trained_values(job.spec)  # less than any format takes
    while processes <= _MOST_GPUS:
        larger = _without_layout(job, {"parallel.processes": processes})
        if least_bytes / processes < job.device_bytes and (option := _best(larger)):
            return f"It would fit on {processes} such GPUs, with {_changes(larger, asked, option)}."
        processes *= 2
    return "More such GPUs would not help. Use larger ones, or lower data.max_length or train.pack_tokens."


def _best(job: JobProfile) -> Option | None:
    return search.best(job, search.candidate_layouts(job, None))


def _without_layout(job: JobProfile, changes: Mapping[str, Any]) -> JobProfile:
    """Return the job with these settings changed, and its layout left to the planner."""
    return replace(job, spec=job.spec.updated(UNSET_LAYOUT, changes))


def _changes(changed: JobProfile, job: JobProfile, option: Option) -> str:
    """Return what must be added to the job's settings to get the option."""
    now, before = settings(changed.spec), settings(job.spec)
    changes = [f"{key}={as_typed(now[key])}" for key in (*_LEFT_TO_PLANNER, "train.offload") if now[key] != before[key]]
    if option.layout.processes > 1:
        was_given = job.spec.parallel != ParallelSpec(processes=job.spec.parallel.processes)
        changes.insert(0, _every_degree(option.layout) if was_given else str(option.layout))
    if option.plan.weight_format != job.shape.weight_formats(job.spec)[0]:
        changes.append(f"(the frozen weights quantized to {option.plan.weight_format.upper()})")
    return " ".join(changes)


def _every_degree(layout: Layout) -> str:
    """Return settings that override any earlier layout."""
    stages = ",".join(map(str, layout.stages or ())) or "null"
    degrees = (f"parallel.{key}={getattr(layout, key)}" for key in ("tp", "pp", "cp", "ep", "shard"))
    return " ".join([*degrees, f"parallel.stages={stages}"])
