"""Choosing how a job runs: its layout, weight format, recomputation, offloaded layers and micro-batch size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from tunewright.config.spec import Recompute, Spec, WeightFormat
from tunewright.errors import SpecError
from tunewright.plan import speed
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout, divisors, possible_layouts
from tunewright.plan.memory import GIB, Peak, StageMemory, estimate, offloadable_bytes

CPU_MICRO_BATCH_TOKENS = 2048  # a CPU gains nothing from more
AMPLE_MICRO_BATCH_TOKENS = 16384  # and a GPU gains little from more than this
_WORKABLE_MICRO_BATCH_TOKENS = 8192  # with far fewer, most of the time goes on reading and dequantizing experts
_HOST_SHARE = 0.9  # pinned memory cannot be paged out, and the rest of the process needs some
_MOST_STAGES, _MOST_CP = 16, 64  # that the planner chooses by itself
_LEAST_TOKENS_PER_RANK = 256  # the planner does not split the longest example into smaller parts
_TIE = 1.02  # estimates closer than this do not justify a more complicated layout


@dataclass(frozen=True)
class Plan:
    """How each process uses its memory."""

    weight_format: WeightFormat
    recompute: Recompute
    micro_batch_tokens: int
    capacity: int = 0  # the most tokens that would fit in a micro-batch
    token_bytes: int = 0
    offloaded: tuple[int, ...] = ()  # the layers whose matrices stay in host memory
    host_bytes: int = 0

    def spare_bytes(self, tokens: int) -> int:
        """Return the memory that a micro-batch of this size leaves free, which is used to recompute less."""
        return (self.capacity - tokens) * self.token_bytes


@dataclass(frozen=True)
class Option:
    """A way to run a job, with the memory of its worst-off rank and the time of a step."""

    layout: Layout
    plan: Plan
    peak: Peak
    skew_bytes: float  # the margin for uneven routing
    seconds: float

    @property
    def needed_bytes(self) -> float:
        return self.peak.total - self.peak.spare + self.skew_bytes


def candidate_layouts(job: JobProfile, requested: Layout | None) -> list[Layout]:
    """Return the requested layout or else those that are worth comparing, each with its pipeline stages."""
    processes = job.spec.parallel.processes
    if requested:
        if cause := job.objective.layout_obstacle(job, requested):
            raise SpecError(cause)
        found = [requested]
    elif job.spec.train.device == "cpu":  # the processes share one memory, so only the total matters
        found = [Layout(processes, shard=processes)]
    else:
        promising = _promising(job, list(possible_layouts(processes, job.shape.sharding)))
        found = [layout for layout in promising if not job.objective.layout_obstacle(job, layout)]
    stages = cache(partial(speed.balanced_stages, job))
    return [replace(one, stages=stages(one.pp)) if one.pp > 1 and not one.stages else one for one in found]


def best(job: JobProfile, layouts: Sequence[Layout]) -> Option | None:
    """Of the options that fit, return the one with the most exact weights, then the fastest, then the simplest."""
    if job.is_single_process_lora:
        try:
            return assess(job, Layout(), plan_single_process(job))
        except SpecError:
            return None
    for weight_format in job.shape.weight_formats(job.spec):
        if options := [option for layout in layouts for option in _fitting(job, layout, weight_format)]:
            limit = _TIE * min(option.seconds for option in options)
            tied = (option for option in options if option.seconds <= limit)
            return min(tied, key=lambda option: (len(option.layout.degrees), option.seconds))
    return None


def leanest(job: JobProfile, layouts: Sequence[Layout]) -> Option:
    """Return the option that needs the least memory, whether or not it fits."""
    tokens = (not job.is_single_process_lora and job.spec.train.pack_tokens) or job.batches.longest
    plan = Plan(job.shape.weight_formats(job.spec)[-1], _recompute_modes(job)[-1], tokens)
    return min((assess(job, layout, plan) for layout in layouts), key=lambda option: option.needed_bytes)


def assess(job: JobProfile, layout: Layout, plan: Plan) -> Option:
    """Estimate the memory and the time of one plan."""
    stages = estimate(job, layout, plan.weight_format, plan.recompute)
    if plan.offloaded:
        sizes = offloadable_bytes(job, plan.weight_format)
        stages = [stages[0].offloading([sizes[layer] for layer in plan.offloaded])]
    return _option(job, layout, plan, stages, speed.stage_times(job, layout, plan.weight_format, plan.recompute))


def plan_single_process(job: JobProfile) -> Plan:
    """Plan LoRA on one process, or refuse it if nothing fits.

    The most exact weights that leave room for a workable micro-batch win, and then the least recomputation. Failing
    that, the smallest weights are taken and layers are offloaded. Whatever the spec fixes is kept, except for a
    micro-batch size that nothing makes room for.
    """
    spec, longest, step_tokens = job.spec, job.batches.longest, job.batches.most_tokens(1)
    formats, modes = job.shape.weight_formats(spec), _recompute_modes(job)
    smallest, sizes = formats[-1], offloadable_bytes(job, formats[-1])
    offloads = list(_offload_choices(sizes, _HOST_SHARE * job.host_bytes))
    wanted = spec.train.pack_tokens or (CPU_MICRO_BATCH_TOKENS if spec.train.device == "cpu" else step_tokens)
    wanted = max(longest, min(wanted, step_tokens)) if spec.data.packing else longest
    workable = max(longest, min(wanted, _WORKABLE_MICRO_BATCH_TOKENS))
    ample = max(longest, min(wanted, AMPLE_MICRO_BATCH_TOKENS))
    estimated = cache(partial(estimate, job, Layout()))

    def memory(weight_format: WeightFormat, mode: Recompute, offloaded: tuple[int, ...] = ()) -> StageMemory:
        return estimated(weight_format, mode)[0].offloading([sizes[layer] for layer in offloaded])

    def candidates() -> Iterator[tuple[WeightFormat, Recompute, tuple[int, ...], int]]:
        """Yield the best first, each with the smallest micro-batch that makes it worth taking."""
        # Splitting a step costs more than selective recomputation, where a model has that, but less than full.
        has_selective = len(modes) > 1 and memory(smallest, "selective").kept_rate > memory(smallest, "full").kept_rate
        for weight_format in formats:
            for mode in modes:
                if weight_format == smallest and mode == "full" and len(modes) > 1:  # a few copies cost less
                    yield from ((smallest, "selective", layers, ample) for layers in offloads)
                yield weight_format, mode, (), ample if mode == "none" and has_selective else workable
        yield from ((smallest, modes[-1], layers, ample) for layers in offloads)
        yield from ((smallest, modes[-1], layers, longest) for layers in offloads[-1:])
        for weight_format in formats:
            for mode in modes:
                yield weight_format, mode, (), wanted if mode == "none" and len(modes) > 1 else longest

    for weight_format, mode, offloaded, least in candidates():
        if memory(weight_format, mode, offloaded).capacity(job.usable_bytes) < least:
            continue
        if spec.train.pack_tokens:  # which is worth more recomputation, but not less exact weights
            later = modes[modes.index(mode) :]
            roomy = (one for one in later if memory(weight_format, one, offloaded).capacity(job.usable_bytes) >= wanted)
            mode = next(roomy, mode)
        stage = memory(weight_format, mode, offloaded)
        capacity = stage.capacity(job.usable_bytes)
        tokens = spec.train.pack_tokens or wanted if wanted <= capacity else capacity
        largest = _largest_micro_batch(job, Layout(), tokens)
        if stage.peak(largest, (capacity - largest) * stage.token_bytes).total > job.usable_bytes:
            # The peak is at the loss, where less is spare than in the backward pass.
            capacity = largest + int((job.usable_bytes - stage.peak(largest).total) // stage.token_bytes)
        on_host = sum(sizes[layer] for layer in offloaded)
        return Plan(weight_format, mode, tokens, capacity, int(stage.token_bytes), offloaded, on_host)

    offloaded = offloads[-1] if offloads else ()
    stage = memory(smallest, modes[-1], offloaded)
    host = ""
    if job.host_bytes and len(offloaded) < len(sizes):
        host = (
            f"The host's {job.host_bytes / GIB:.1f} GiB of free memory can hold only {len(offloaded)} of its layers; "
            "with more, more would be offloaded. "
        )
    raise SpecError(
        f"This job does not fit: with model.weights={smallest} it needs {stage.fixed / GIB:.1f} GiB for weights, "
        f"adapters and optimizer, and at least {(stage.peak(longest).total - stage.fixed) / GIB:.1f} GiB for its "
        f"longest row ({longest:,} tokens), but the {spec.train.device} device has {job.usable_bytes / GIB:.1f} GiB "
        f"to use. {host}{_single_process_remedy(spec)}{job.objective.memory_advice}"
    )


def _offload_choices(sizes: Sequence[int], host_bytes: float) -> Iterator[tuple[int, ...]]:
    """Yield ever more layers to offload. The largest go first, evenly spaced, so those between hide their copies."""
    taken: list[int] = []
    for size in sorted(set(sizes), reverse=True):
        alike = [layer for layer, other in enumerate(sizes) if other == size]
        for count in range(1, len(alike) + 1):
            layers = sorted([*taken, *(alike[turn * len(alike) // count] for turn in range(count))])
            if sum(sizes[layer] for layer in layers) > host_bytes:
                return
            if len(layers) > 2:  # two would only fill their two buffers on the GPU
                yield tuple(layers)
        taken += alike


def _single_process_remedy(spec: Spec) -> str:
    if spec.model.weights not in ("auto", "nvfp4"):
        return "Try model.weights=auto."
    if spec.train.recompute not in ("auto", "full"):
        return "Try train.recompute=auto."
    if spec.lora.experts == "per_expert":
        return "Try lora.experts=shared."
    if spec.train.memory_gib:
        return "Raise train.memory_gib, or lower data.max_length or lora.rank."
    return "Use a larger device, or lower data.max_length or lora.rank."


def _promising(job: JobProfile, possible: list[Layout]) -> Iterator[Layout]:
    """Yield the layouts that spread experts and shards over a stage, over one NVLink domain, or not at all."""
    domain, ep_choices = job.gpu.domain, defaultdict[int, set[int]](set)
    for layout in possible:
        ep_choices[layout.pp].add(layout.ep)

    def widest_in_domain(sizes: Iterable[int]) -> int:
        return max(size for size in sizes if size <= domain)

    for layout in possible:
        group = layout.tp * layout.cp
        if layout.tp > domain or layout.pp > _MOST_STAGES or layout.cp > _MOST_CP:
            continue
        if group > 1 and job.batches.longest < _LEAST_TOKENS_PER_RANK * group:
            continue
        if layout.ep in (1, widest_in_domain(ep_choices[layout.pp]), max(ep_choices[layout.pp])):
            shards = {1, widest_in_domain(divisors(layout.stage_size)), layout.stage_size}
            yield from (replace(layout, shard=shard) for shard in sorted(shards))


def _fitting(job: JobProfile, layout: Layout, weight_format: WeightFormat) -> Iterator[Option]:
    for mode in _recompute_modes(job):
        stages = estimate(job, layout, weight_format, mode)
        capacity = min(stage.capacity(job.usable_bytes) for stage in stages)
        if sizes := _micro_batch_sizes(job, layout, stages, capacity):
            # Each micro-batch in flight spends what is spare.
            token_bytes = int(min(stage.token_bytes / stage.in_flight for stage in stages))
            times = speed.stage_times(job, layout, weight_format, mode)
            for size in sizes:
                yield _option(job, layout, Plan(weight_format, mode, size, capacity, token_bytes), stages, times)


def _micro_batch_sizes(job: JobProfile, layout: Layout, stages: list[StageMemory], capacity: int) -> list[int]:
    """Return the largest size that fits and, for a pipeline, smaller ones, which leave a shorter bubble."""
    train = job.spec.train
    if train.pack_tokens:
        # A resumed run has resolved all of these, and must not fail for having a little less memory.
        if job.resumes and "auto" not in (train.recompute, job.spec.parallel.shard, job.spec.parallel.tp):
            capacity = min(stage.capacity(job.device_bytes) for stage in stages)
        return [train.pack_tokens] if _largest_micro_batch(job, layout, train.pack_tokens) <= capacity else []
    if capacity < job.batches.longest:
        return []
    limit = min(capacity, CPU_MICRO_BATCH_TOKENS) if train.device == "cpu" else capacity
    counts = [layout.pp * 2**power for power in range(5)] if layout.pp > 1 else [1]
    limits = (min(limit, math.ceil(job.batches.most_tokens(layout.dp) / count)) for count in counts)
    return sorted({_largest_micro_batch(job, layout, tokens) for tokens in limits}, reverse=True)


def _option(
    job: JobProfile, layout: Layout, plan: Plan, stages: list[StageMemory], times: list[speed.StageTime]
) -> Option:
    tokens = _largest_micro_batch(job, layout, plan.micro_batch_tokens)
    worst = max(stages, key=lambda stage: stage.peak(tokens, plan.spare_bytes(tokens)).total)
    limit = plan.micro_batch_tokens if job.spec.data.packing else 1
    supervised = speed.step_seconds(job, layout, times, limit, plan.host_bytes)
    seconds = job.objective.step_seconds(job, layout, limit, supervised)
    return Option(layout, plan, worst.peak(tokens, plan.spare_bytes(tokens)), worst.skew_rate * tokens, seconds)


def _largest_micro_batch(job: JobProfile, layout: Layout, limit: int) -> int:
    if not job.spec.data.packing:
        return job.batches.longest
    return job.batches.largest_micro_batch(layout.dp, limit, layout.pp)


def _recompute_modes(job: JobProfile) -> list[Recompute]:
    return ["none", "selective", "full"] if job.spec.train.recompute == "auto" else [job.spec.train.recompute]
