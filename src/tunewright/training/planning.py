"""Asking the planner: from a config alone for `tunewright plan`, or from an opened model and its rows for `train`.

torch is imported only once data is read, so that `plan` answers quickly without it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from itertools import chain, cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tunewright.config.spec import Spec
from tunewright.data.sources import is_streaming
from tunewright.errors import SpecError
from tunewright.models.registry import read_family
from tunewright.plan import forecast, search
from tunewright.plan.forecast import Forecast
from tunewright.plan.job import GPUS, SAMPLED_STEPS, BatchStats, JobProfile, find_gpu, read_gpus, unknown_gpu
from tunewright.plan.layout import Layout, note_idle_sharding, requested_layout
from tunewright.plan.memory import GIB
from tunewright.plan.sampling import layout_obstacle, with_answers
from tunewright.plan.search import Plan
from tunewright.plan.validate import settle_cuda_graphs, validated
from tunewright.training.objectives import Objective, objective_of

if TYPE_CHECKING:
    from tunewright.data.loader import TrainingData
    from tunewright.models.base import Model
    from tunewright.training.hardware import Resources

_ASSUMED_STEPS = 1000
_MOST_ROWS = 100_000  # in a step, since the planner assigns each one to a rank
_STEPS_PLANNED = 10_000  # a longer step after these is merely split


def plan_training(spec: Spec, gpus: str, *, host_gib: float = 128, host_gbs: float | None = None) -> Forecast:
    """Say whether a job fits on `gpus`, such as "8xH100", and give its layout, memory, disk and hours.

    No weight is read. `host_gib` is the free host memory to which a single GPU could offload layers, and
    `host_gbs` is the GB/s at which they are copied back, if that is not the usual rate for the GPU.
    """
    count, gpu = read_gpus(gpus)
    if not 0 <= host_gib < 2**40:
        raise SpecError(f"The host's memory should be a number of GiB, 0 or more, not {host_gib}.")
    if host_gbs is not None and not 0 < host_gbs < math.inf:
        raise SpecError(f"The rate of copies from the host should be a number of GB/s above 0, not {host_gbs}.")
    gpu = replace(gpu, host_gbs=host_gbs or gpu.host_gbs)
    processes = count or spec.parallel.processes
    spec = validated(spec, processes=processes).updated({"parallel.processes": processes})
    return forecast.forecast_from_config(spec, gpu, int(host_gib * GIB), _read_or_assume_data)


def _read_or_assume_data(spec: Spec, config: Path, notes: list[str]) -> tuple[Spec, BatchStats]:
    if not spec.data.path or is_streaming(spec):
        return spec, _assumed_batches(spec, notes)
    if config.name != "config.json":
        raise SpecError(f"Counting the data's tokens needs the model's folder or hub id, not only {config.name}.")
    from tunewright.data import loader

    data, _ = loader.read_data(loader.pin_data(spec), config.parent, date.today())
    return as_data_allows(spec, data), describe_batches(spec, data)


def _assumed_batches(spec: Spec, notes: list[str]) -> BatchStats:
    train, length = spec.train, spec.data.max_length
    if train.batch_size > _MOST_ROWS:
        raise SpecError(f"train.batch_size counts rows, not tokens, and a plan is for at most {_MOST_ROWS:,} a step.")
    steps = train.max_steps or _ASSUMED_STEPS
    reason = "This data is read only as training goes, so" if spec.data.path or spec.data.blend else "Without data,"
    what = "before its answers" if objective_of(spec).sampling(spec) else "all with loss"
    notes.append(
        f"{reason} the plan is for {steps:,} steps (train.max_steps) of {train.batch_size:,} rows "
        f"(train.batch_size), each of {length:,} tokens (data.max_length), {what}."
    )
    if train.cuda_graphs and (spec.data.path or spec.data.blend):
        notes.append("train.cuda_graphs needs the real rows to be of one length too, each a single sequence.")
    examples = train.batch_size * (2 if objective_of(spec).takes_pairs else 1)
    return _as_trained_on(spec, BatchStats.alike(length, examples, steps))


def _as_trained_on(spec: Spec, rows: BatchStats) -> BatchStats:
    return with_answers(rows, plan) if (plan := objective_of(spec).sampling(spec)) else rows


def check_layout(spec: Spec, folder: Path) -> None:
    """Refuse an impossible layout, from the model's config alone."""
    layout = requested_layout(spec, read_family(folder).sharding)
    if layout and objective_of(spec).sampling(spec) and (cause := layout_obstacle(layout)):
        raise SpecError(cause)


def profile_job(
    spec: Spec, model: Model, batches: BatchStats, resources: Resources, objective: Objective, resumes: bool = False
) -> JobProfile:
    """Describe a job whose model is open to the planner. A CPU is planned with the speeds of an H100."""
    _check_quantizable(spec, model)
    usual = GPUS["H100"]
    gpu = usual if spec.train.device == "cpu" else find_gpu(resources.gpu) or unknown_gpu(resources.gpu)
    if gpu.domain <= usual.domain:  # only a rack's NVLink reaches beyond a node
        gpu = replace(gpu, domain=resources.per_node)
    gpu = replace(gpu, host_gbs=resources.host_gbs or gpu.host_gbs)
    shape = model.shape(spec).with_matmul_formats(spec)
    return JobProfile(spec, shape, batches, gpu, resources.device_bytes, resources.host_bytes, objective, resumes)


def plan_job(job: JobProfile, note: Callable[[str], object]) -> tuple[Layout, Plan]:
    """Choose the job's layout and plan, or refuse it. Every process gets the same answer."""
    spec, requested = job.spec, requested_layout(job.spec, job.shape.sharding, note)
    if job.is_single_process_lora:
        if job.resumes:  # what the run once chose may no longer fit, and recomputing more changes no result
            any_recompute = replace(job, spec=spec.updated({"train.recompute": "auto"}))
            option = search.best(job, [Layout()]) or search.plan_single_process(any_recompute)
        else:
            option = search.plan_single_process(job)
        return Layout(), settle_cuda_graphs(job, [Layout()], option, note).plan

    if job.gpu.name not in GPUS:
        note(
            f"The planner does not know the {job.gpu.name}. It uses the free memory that it found, and assumes an "
            "A100's speed without NVLink. If your GPUs have faster links, a layout that you set in parallel.* may be "
            "faster."
        )
    layouts = search.candidate_layouts(job, requested)
    if not (fitting := search.best(job, layouts)):
        raise SpecError(forecast.explain_shortfall(job, search.leanest(job, layouts)))
    option = settle_cuda_graphs(job, layouts, fitting, note)
    if not requested and spec.parallel.processes > 1:
        note(forecast.explain_choice(job, option))
    note_idle_sharding(spec.parallel, option.layout, note)
    return option.layout, option.plan


def plan_generation(spec: Spec, model: Model, longest: int, device_bytes: int, host_bytes: int) -> Plan:
    """Choose the most exact weights that fit on the device beside a sequence of `longest` tokens.

    Layers are offloaded only if no format fits. The frozen model is estimated as if it trained with full
    recomputation, which is a safe bound.
    """
    _check_quantizable(spec, model)
    shape = model.shape(spec.updated("method=full")).as_frozen()
    spec = spec.updated("method=lora", "parallel.processes=1", "train.recompute=full", "train.offload=false")
    spec = spec.updated("train.matmul=bf16")  # generation never multiplies in FP8
    job = JobProfile(spec, shape, BatchStats.alike(longest, 1, steps=1), GPUS["H100"], device_bytes)
    formats = shape.weight_formats(spec)
    for weight_format in formats:
        if option := next(search.single_process_options(job, weight_format), None):
            return option.plan

    # With offloading every token waits for the copies, so it pays to make room for many sequences.
    batches = BatchStats.alike(longest, math.ceil(search.AMPLE_MICRO_BATCH_TOKENS / longest), steps=1)
    job = replace(job, batches=batches, host_bytes=host_bytes)
    plans = [option.plan for option in search.single_process_options(job, formats[-1])]
    if not plans:
        raise SpecError(search.explain_single_process_shortfall(job))
    return min(plans, key=lambda plan: (-plan.micro_batch_tokens, plan.host_bytes))


def _check_quantizable(spec: Spec, model: Model) -> None:
    if not model.quantizable and spec.model.weights not in ("auto", "bf16"):
        raise SpecError(f"model.weights={spec.model.weights}, but this family's weights cannot be quantized. Use auto.")


def suggest_smaller(job: JobProfile, resolved: Spec) -> str:
    """For a job that ran out of memory with the `resolved` settings, name settings that need clearly less."""
    shape = job.shape
    if resolved.model.weights != "auto":  # only a narrower format takes less
        shape = replace(shape, stored=resolved.model.weights)
    job = replace(job, spec=resolved, shape=shape, resumes=True)
    return forecast.explain_smaller(job, Layout.given(resolved.parallel))


def describe_offloading(plan: Plan, model: Model) -> str:
    return (
        f"{len(plan.offloaded)} of {model.layer_count} layers ({plan.host_bytes / GIB:.1f} GiB) are offloaded to host "
        "memory, to make room on the GPU. That changes no result."
    )


def as_data_allows(spec: Spec, data: TrainingData) -> Spec:
    """Return the spec with the projector frozen, if `method=full` has no image to train it on."""
    if spec.method == "full" and not (data.vision and any(row.learns_from_images for row in data.training)):
        return spec.updated({"full.projector": False})
    return spec


def describe_batches(spec: Spec, data: TrainingData) -> BatchStats:
    from tunewright.data import loader
    from tunewright.data.encoder import flatten_examples
    from tunewright.data.prefixes import packed_share

    image_token = data.vision.token_id if data.vision else None
    lengths, supervised, in_images = list[list[int]](), 0, 0
    for row in data.training:
        lengths.append([len(example) for example in flatten_examples([row])])
        for example in flatten_examples([row]):
            supervised += int(example.loss_mask.sum())
            in_images += 0 if image_token is None else int((example.ids == image_token).sum())
    tokens = sum(map(sum, lengths))
    shares = {"supervised_share": supervised / tokens, "image_share": in_images / tokens}
    if isinstance(data.loader, loader.StreamingLoader):  # any later sample may be one document of the full length
        size, longest = spec.train.batch_size, spec.data.max_length
        typical = [length for sample in islice(cycle(data.loader.first_lengths), size) for length in sample]
        return BatchStats([typical], [[longest] * size], longest, spec.train.max_steps or 0, **shares)
    planned = list(islice(loader.batch_indices(len(data.training), spec.train), _STEPS_PLANNED))
    first = (list(flatten_examples(data.training[row] for row in batch)) for batch in planned[:SAMPLED_STEPS])
    depth = 0 if spec.train.mtp_weight == 0 else spec.train.mtp_depth
    shares["packed_share"] = max(packed_share(examples, data.image_token, depth) for examples in first)
    stats = BatchStats.sampled(
        ([length for row in batch for length in lengths[row]] for batch in planned),
        longest=max(chain(map(max, lengths), map(len, flatten_examples(data.validation)))),
        steps=loader.total_steps(len(data.training), spec.train),
        **shares,
    )
    return _as_trained_on(spec, stats)
