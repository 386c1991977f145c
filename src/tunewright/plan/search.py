"""Choosing how a job runs: its layout, weight format, recomputation, offloaded layers and micro-batch size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product

from tunewright.config.spec import Recompute, WeightFormat
from tunewright.errors import SpecError
from tunewright.plan import sampling, speed
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout, divisors, possible_layouts
from tunewright.plan.memory import GIB, Peak, StageMemory, estimate, offloadable_bytes, rates_by_layer
from tunewright.plan.offloading import LEAST_BUFFERS, Offloading, layer_choices
from tunewright.plan.shapes import Block, Storage

CPU_MICRO_BATCH_TOKENS = 2048  # a CPU gains nothing from more
AMPLE_MICRO_BATCH_TOKENS = 16384  # and a GPU gains little from more than this
_MOST_SLOWDOWN = 3  # `auto` passes over a weight format whose steps take more than this many times the fastest's
_HOST_RESERVE_SHARE, _LEAST_HOST_RESERVE = 0.1, 4 * GIB
_MOST_STAGES, _MOST_CP = 16, 64  # that the planner chooses by itself
_LEAST_TOKENS_PER_RANK = 256  # the planner does not split the longest example into smaller parts
_TIE = 1.02  # estimates closer than this do not justify a more complicated plan
_FURTHER_LAYERS = 5  # that the planner tries to offload once the activations lack nothing
_BUFFER_COUNTS = 4  # that it compares for each set of offloaded layers, besides the least
_PINNING_COST = 0.01 / (20 * GIB)  # the share of a step that each byte of pinned host memory must save


@dataclass(frozen=True)
class Plan:
    """How each process uses its memory."""

    storage: Storage
    recompute: Recompute
    micro_batch_tokens: int
    capacity: int = 0  # the most tokens that would fit in a micro-batch
    token_bytes: int = 0  # that each token below the capacity leaves to spare
    offloading: Offloading = field(default_factory=Offloading)
    cast_bytes: int = 0  # for copies of the master weights, which are then cast only once in a step
    cuda_graphs: bool = False

    @property
    def weight_format(self) -> WeightFormat:
        return "bf16" if self.storage == "compressed" else self.storage

    @property
    def offloaded(self) -> tuple[int, ...]:
        """The layers whose matrices stay in host memory."""
        return self.offloading.layers

    @property
    def host_bytes(self) -> int:
        return sum(self.offloading.sizes)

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
    host_bytes: float  # pinned, for offloaded layers and activations
    cache_bytes: float = 0  # while the job samples, when it holds no activations

    @property
    def peak_bytes(self) -> float:
        return max(self.peak.total, replace(self.peak, activations=self.cache_bytes, spare=0).total)

    @property
    def needed_bytes(self) -> float:
        return replace(
            self.peak, activations=max(self.peak.activations + self.skew_bytes, self.cache_bytes), spare=0
        ).total


def candidate_layouts(job: JobProfile, requested: Layout | None) -> list[Layout]:
    """Return the requested layout or else those that are worth comparing, each with its pipeline stages."""
    processes = job.spec.parallel.processes
    if requested:
        if cause := _obstacle(job, requested):
            raise SpecError(cause)
        found = [requested]
    elif job.spec.train.device == "cpu":  # the processes share one memory, so only the total matters
        found = [Layout(processes, shard=1 if job.sampling else processes)]
    else:
        promising = _promising(job, list(possible_layouts(processes, job.shape.sharding)))
        found = [layout for layout in promising if not _obstacle(job, layout)]
    stages = cache(partial(speed.balanced_stages, job))
    return [replace(one, stages=stages(one.pp)) if one.pp > 1 and not one.stages else one for one in found]


def _obstacle(job: JobProfile, layout: Layout) -> str | None:
    return (sampling.layout_obstacle(layout) if job.sampling else None) or job.objective.layout_obstacle(job, layout)


def best(job: JobProfile, layouts: Sequence[Layout]) -> Option | None:
    """Of the options that fit, return the one with the most exact weights, then the fastest, then the simplest."""
    if job.is_single_process_lora:
        return most_exact(job, fastest_by_format(job))
    found = None
    for weight_format in job.shape.weight_formats(job.spec):
        found = fastest_layout(job, layouts, weight_format) or found
        if found and _holds_its_cache(job, found):
            break
    return found


def fastest_layout(job: JobProfile, layouts: Sequence[Layout], storage: Storage) -> Option | None:
    """Return the fastest option that fits and offloads no layers, or a simpler one that is as good."""
    options = [option for layout in layouts for option in _fitting(job, layout, storage)]
    limit = _TIE * min((option.seconds for option in options), default=0)
    tied = (option for option in options if option.seconds <= limit)
    return min(tied, key=lambda option: (len(option.layout.degrees), option.seconds), default=None)


def _holds_its_cache(job: JobProfile, option: Option) -> bool:
    return option.cache_bytes >= sampling.wanted_cache_bytes(job, option.layout)


def leanest(job: JobProfile, layouts: Sequence[Layout]) -> Option:
    """Return the option that needs the least memory, whether or not it fits."""
    tokens = (not job.is_single_process_lora and job.spec.train.pack_tokens) or job.batches.longest
    weight_format, mode = job.shape.weight_formats(job.spec)[-1], _recompute_modes(job)[-1]
    storage = job.shape.storages(weight_format)[-1] if job.is_single_process_lora else weight_format

    def option(layout: Layout) -> Option:
        stages, times = estimate(job, layout, storage, mode), speed.block_times(job, layout, storage, mode)
        return _option(job, layout, Plan(storage, mode, tokens), stages, times)

    return min(map(option, layouts), key=lambda option: option.needed_bytes)


def plan_single_process(job: JobProfile) -> Option:
    """Plan LoRA on one process, or refuse it if nothing fits."""
    if option := most_exact(job, fastest_by_format(job)):
        return option
    raise SpecError(explain_single_process_shortfall(job))


def fastest_by_format(job: JobProfile) -> dict[WeightFormat, Option]:
    """For LoRA on one process, return the fastest option for each weight format that fits, the most exact first."""
    options = {name: list(single_process_options(job, name)) for name in job.shape.weight_formats(job.spec)}
    return {name: _fastest(job, found) for name, found in options.items() if found}


def most_exact(job: JobProfile, options: Mapping[WeightFormat, Option]) -> Option | None:
    """Return the option with the most exact weights, of those that are not far slower than the fastest.

    Sampling reads every weight for each token, so it takes those that stay on the GPU with its cache, or the fastest.
    """
    if job.sampling:
        staying = (one for one in options.values() if not one.plan.offloaded and _holds_its_cache(job, one))
        return next(staying, None) or min(options.values(), key=lambda one: one.seconds, default=None)
    least = min((option.seconds for option in options.values()), default=0)
    on_cpu = job.spec.train.device == "cpu"  # whose times are not known
    return next((one for one in options.values() if on_cpu or one.seconds <= _MOST_SLOWDOWN * least), None)


def single_process_options(job: JobProfile, weight_format: WeightFormat) -> Iterator[Option]:
    """Yield the ways to run LoRA on one process that fit, for each storage and each kind of recomputation."""
    for storage, mode in product(job.shape.storages(weight_format), _recompute_modes(job)):
        (whole,), times = estimate(job, Layout(), storage, mode), speed.block_times(job, Layout(), storage, mode)
        for least_buffers in _offloading_ever_more(job, Plan(storage, mode, 0), whole):
            for plan in (least_buffers, *_with_more_buffers(job, least_buffers, whole)):
                stages = [whole.offloading(plan.offloading)]
                yield _option(job, Layout(), plan, stages, times)
                if plan.offloaded and whole.optional_rate:  # spare memory may do more good by holding layers
                    yield _option(job, Layout(), replace(plan, token_bytes=0), stages, times)


def _offloading_ever_more(job: JobProfile, base: Plan, whole: StageMemory) -> Iterator[Plan]:
    """Yield the plans that fit, from that which offloads nothing. `whole` is the memory of that one.

    Offloading more allows a larger micro-batch, less recomputation and more buffers, until activations lack nothing.
    """
    sizes, (kept, optional) = offloadable_bytes(job, base.storage), rates_by_layer(job, whole, base.recompute)
    wanted, ample = _wanted_tokens(job), 0
    for layers in ((), *layer_choices(sizes, host_room(job))):
        offloading = Offloading(
            layers,
            tuple(sizes[layer] for layer in layers),
            kept_rates=(*(kept[layer] for layer in layers[1:]), whole.kept_rate),
            optional_rates=(*(optional[layer] for layer in layers[1:]), whole.optional_rate),
        )
        if plan := _fitted(job, replace(base, offloading=offloading) if layers else base, whole):
            yield plan
            ample += plan.spare_bytes(wanted) >= whole.optional_rate * wanted and plan.capacity >= wanted
            if ample > (_FURTHER_LAYERS if layers else 0):
                return


def _with_more_buffers(job: JobProfile, plan: Plan, whole: StageMemory) -> Iterator[Plan]:
    """Yield a few plans that turn some of the activations' memory into buffers, which are lent back to them."""
    if not plan.offloaded or job.offloads_activations:
        return
    layers = (layer.activations(job.spec, Layout(), job.batches.longest) for layer in set(job.shape.layers))
    kept = max(one.kept(plan.recompute) + one.optional * (plan.recompute == "selective") for one in layers)
    largest = kept * job.itemsize * min(plan.micro_batch_tokens, _wanted_tokens(job))
    if largest > plan.offloading.buffer_bytes:
        return  # a layer's activations might not fit in a buffer
    most = min(len(plan.offloaded) - 1 - LEAST_BUFFERS, int(plan.offloading.room // plan.offloading.buffer_bytes))
    for more in sorted({most * part // _BUFFER_COUNTS for part in range(_BUFFER_COUNTS + 1)} - {0}):
        offloading = replace(plan.offloading, buffers=LEAST_BUFFERS + more)
        if fitted := _fitted(job, replace(plan, offloading=offloading), whole):
            yield fitted


def _fitted(job: JobProfile, plan: Plan, whole: StageMemory) -> Plan | None:
    """Give a plan the largest micro-batch that is wanted and fits, or return None if the longest row does not."""
    stage, wanted = whole.offloading(plan.offloading), _wanted_tokens(job)
    capacity = _capacity(job, stage, plan.host_bytes)
    if capacity < job.batches.longest or not _can_sample(job, Layout(), stage):
        return None
    tokens = job.spec.train.pack_tokens or wanted if wanted <= capacity else capacity
    largest = _largest_micro_batch(job, Layout(), tokens)
    left = job.usable_bytes - stage.peak(largest).total
    if stage.peak(largest, (capacity - largest) * stage.token_bytes).total > job.usable_bytes:
        # The peak is at the loss, where less is spare than in the backward pass.
        capacity = largest + int(left // stage.token_bytes)
    room = max(0, left + stage.kept_rate * largest - plan.offloading.lendable_bytes)
    offloading = replace(plan.offloading, room=room) if plan.offloaded else plan.offloading
    return Plan(plan.storage, plan.recompute, tokens, capacity, int(stage.token_bytes), offloading)


def _capacity(job: JobProfile, stage: StageMemory, offloaded_bytes: int = 0) -> int:
    """Return the most tokens that the device has room for, and the host too if their activations are offloaded."""
    capacity = stage.capacity(job.usable_bytes)
    if stage.host_rate and job.host_bytes:
        return min(capacity, int((host_room(job) - offloaded_bytes) // stage.pinned_rate))
    return capacity


def _can_sample(job: JobProfile, layout: Layout, stage: StageMemory) -> bool:
    return not job.sampling or stage.fixed + sampling.cache_bytes(job, layout, 0) <= job.usable_bytes


def _fastest(job: JobProfile, options: list[Option]) -> Option:
    """Return the fastest option, counting a small cost for offloading and for splitting a step.

    A micro-batch size that the spec fixes is kept, unless nothing makes room for it.
    """
    wanted = _wanted_tokens(job)
    if job.spec.train.pack_tokens:
        options = [option for option in options if option.plan.micro_batch_tokens >= wanted] or options

    def cost(option: Option) -> float:
        plan = option.plan
        offloading = _TIE + _PINNING_COST * plan.host_bytes if plan.offloaded else 1
        # The estimate is less sure of small micro-batches, and may have missed the longest steps.
        halvings = max(0, math.log2(min(wanted, AMPLE_MICRO_BATCH_TOKENS) / plan.micro_batch_tokens))
        return option.seconds * offloading * math.pow(_TIE, halvings + (plan.micro_batch_tokens < wanted))

    return min(options, key=cost)


def _wanted_tokens(job: JobProfile) -> int:
    """Return the size of a micro-batch on one process, if there is room for it."""
    spec, longest, step_tokens = job.spec, job.batches.longest, job.batches.most_tokens(1)
    packed = math.ceil(step_tokens * job.packed_share)
    wanted = spec.train.pack_tokens or (CPU_MICRO_BATCH_TOKENS if spec.train.device == "cpu" else packed)
    return max(longest, min(wanted, step_tokens)) if spec.data.packing else longest


def fastest_with_ample_host(job: JobProfile) -> dict[WeightFormat, Option]:
    """Return what `fastest_by_format` would, if the host could hold every layer."""
    return fastest_by_format(replace(job, host_bytes=4 * job.shape.values + _LEAST_HOST_RESERVE))


def host_bytes_needed(plan: Plan) -> float:
    """Return the free host memory that a plan's offloaded layers need, with the reserve."""
    return max(plan.host_bytes / (1 - _HOST_RESERVE_SHARE), plan.host_bytes + _LEAST_HOST_RESERVE)


def host_room(job: JobProfile) -> float:
    """Return the host memory that the job may pin. That cannot be paged out, so a reserve is left free."""
    return job.host_bytes - max(_HOST_RESERVE_SHARE * job.host_bytes, _LEAST_HOST_RESERVE)


def explain_single_process_shortfall(job: JobProfile) -> str:
    spec, longest, mode = job.spec, job.batches.longest, _recompute_modes(job)[-1]
    weight_format = job.shape.weight_formats(spec)[-1]
    storage = job.shape.storages(weight_format)[-1]
    sizes, host = offloadable_bytes(job, storage), ""
    *_, layers = (), *layer_choices(sizes, host_room(job))
    stage = estimate(job, Layout(), storage, mode)[0].offloading(Offloading(layers, tuple(sizes[n] for n in layers)))
    if job.host_bytes and len(layers) < len(sizes):
        host = (
            f"The host's {job.host_bytes / GIB:.1f} GiB of free memory can hold only {len(layers)} of its layers; "
            "with more, more would be offloaded. "
        )
    if job.host_bytes and stage.host_rate:
        host += f"For that row, train.offload=true also needs {stage.pinned_rate * longest / GIB:.1f} GiB of the host. "
    return (
        f"This job does not fit: with model.weights={weight_format} it needs {stage.fixed / GIB:.1f} GiB for weights, "
        f"adapters and optimizer, and at least {(stage.peak(longest).total - stage.fixed) / GIB:.1f} GiB for its "
        f"longest row ({longest:,} tokens), but the {spec.train.device} device has {job.usable_bytes / GIB:.1f} GiB "
        f"to use. {host}{_single_process_remedy(job)}{job.objective.memory_advice}"
    )


def _single_process_remedy(job: JobProfile) -> str:
    spec = job.spec
    if job.resumes:
        options = fastest_with_ample_host(job).values() if job.host_bytes else ()
        needs = [math.ceil(host_bytes_needed(option.plan) / GIB) for option in options]
        where = f"with {needs[0]} GiB of free host memory, or " if needs else ""
        return f"A run keeps its weight format, so resume it {where}with more memory on the device."
    if spec.model.weights not in ("auto", "nvfp4", "mxfp4"):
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


def _fitting(job: JobProfile, layout: Layout, storage: Storage) -> Iterator[Option]:
    for mode in _recompute_modes(job):
        stages = estimate(job, layout, storage, mode)
        capacity = min(_capacity(job, stage) for stage in stages)
        if _can_sample(job, layout, stages[0]) and (sizes := _micro_batch_sizes(job, layout, stages, capacity)):
            # Each micro-batch in flight spends what is spare.
            token_bytes = int(min(stage.token_bytes / stage.in_flight for stage in stages))
            times = speed.block_times(job, layout, storage, mode)
            for size in sizes:
                plan = Plan(storage, mode, size, capacity, token_bytes, cuda_graphs=job.has_cuda_graphs)
                yield _option(job, layout, _with_casts(job, layout, plan, stages[0]), stages, times)


def _with_casts(job: JobProfile, layout: Layout, plan: Plan, stage: StageMemory) -> Plan:
    """Give the master weights' casts what the peak leaves, unless activations take it or no step can be retried."""
    if job.spec.method != "full" or job.itemsize == 4 or plan.recompute == "selective" or layout.processes > 1:
        return plan
    largest, blocks = _largest_micro_batch(job, layout, plan.micro_batch_tokens), job.shape.blocks.items()
    room = job.usable_bytes - stage.peak(largest).total - stage.skew_rate * largest
    values = sum(count * matrix.values for block, count in blocks if block.trained for matrix in block.matrices)
    return replace(plan, cast_bytes=int(max(0, min(room, job.itemsize * values))))


def _micro_batch_sizes(job: JobProfile, layout: Layout, stages: list[StageMemory], capacity: int) -> list[int]:
    """Return the largest size that fits and, for a pipeline, smaller ones, which leave a shorter bubble."""
    train, length = job.spec.train, job.batches.longest
    if job.has_cuda_graphs:  # all of a step's micro-batches must have the same number of rows
        sizes = (rows * length for rows in divisors(job.batches.most_tokens(layout.dp) // length))
        size = max((size for size in sizes if size <= (train.pack_tokens or capacity)), default=length)
        return [size] if _largest_micro_batch(job, layout, size) <= capacity else []
    if train.pack_tokens:
        # A resumed run has resolved all of these, and must not fail for having a little less memory.
        if job.resumes and "auto" not in (train.recompute, job.spec.parallel.shard, job.spec.parallel.tp):
            capacity = min(stage.capacity(job.device_bytes) for stage in stages)
        return [train.pack_tokens] if _largest_micro_batch(job, layout, train.pack_tokens) <= capacity else []
    if capacity < length:
        return []
    limit = min(capacity, CPU_MICRO_BATCH_TOKENS) if train.device == "cpu" else capacity
    counts = [layout.pp * 2**power for power in range(5)] if layout.pp > 1 else [1]
    limits = (min(limit, math.ceil(job.batches.most_tokens(layout.dp) / count)) for count in counts)
    return sorted({_largest_micro_batch(job, layout, tokens) for tokens in limits}, reverse=True)


def _option(
    job: JobProfile, layout: Layout, plan: Plan, stages: list[StageMemory], times: Mapping[Block, speed.StageTime]
) -> Option:
    """Estimate the memory and the time of one plan."""
    largest = _largest_micro_batch(job, layout, plan.micro_batch_tokens)
    worst = max(stages, key=lambda stage: stage.peak(largest, plan.spare_bytes(largest)).total)
    peak = worst.peak(largest, plan.spare_bytes(largest))
    peak = replace(peak, spare=peak.spare + plan.cast_bytes)

    limit = plan.micro_batch_tokens if job.spec.data.packing else 1
    count, tokens = speed.typical_micro_batches(job, layout, limit)
    spare, waiting = plan.spare_bytes(round(tokens)), 0.0
    if plan.offloaded:
        waiting = count * speed.offloading_seconds(job, times, plan.offloading, tokens, spare)
        unlent = min(plan.offloading.lendable_bytes, job.usable_bytes - peak.total)
        peak = replace(peak, buffers=peak.buffers + max(0, unlent))
    stage_times, copy_rate = speed.stage_times(job, layout, times), worst.host_rate / (1e9 * job.gpu.host_gbs)
    if job.offloads_experts(plan.recompute):  # each pass waits only for what its layers cannot hide
        own = stage_times[stages.index(worst)]
        passes = own.forward_rate, own.compute_rate - own.forward_rate
        waiting += count * tokens * sum(max(0, copy_rate - rate) for rate in passes)
    else:  # tensors are saved in bursts, so little is hidden
        waiting += 2 * count * tokens * copy_rate
    kept = speed.optional_share(spare, worst.optional_rate * tokens)
    supervised = speed.step_seconds(stage_times, count, tokens, kept) + waiting
    cache = sampling.cache_bytes(job, layout, job.usable_bytes - peak.total + peak.activations + peak.spare)
    seconds = job.objective.step_seconds(job, layout, limit, supervised)
    seconds += sampling.sampling_seconds(job, layout, plan.storage, cache, plan.host_bytes, stage_times[0].forward_rate)
    host_bytes = plan.host_bytes + worst.pinned_rate * largest
    return Option(layout, plan, peak, worst.skew_rate * largest, seconds, host_bytes, cache)


def _largest_micro_batch(job: JobProfile, layout: Layout, limit: int) -> int:
    if not job.spec.data.packing:
        return job.batches.longest
    return job.batches.largest_micro_batch(layout.dp, limit, layout.pp)


def _recompute_modes(job: JobProfile) -> list[Recompute]:
    spec = job.spec
    if spec.train.recompute != "auto":
        return [spec.train.recompute]
    offloads_experts = spec.train.offload == "experts" and spec.method == "full" and spec.full.language
    if offloads_experts:
        return ["expert_activation"]
    return ["none"] if job.has_cuda_graphs else ["none", "selective", "full"]
