"""Choosing a layout, and within it the storage, the recomputation and the size of packs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from tunewright.config.spec import Recompute, WeightFormat
from tunewright.errors import SpecError
from tunewright.plan import alone, memory, objectives, peak, rules, speed
from tunewright.plan.holdings import Holding, hold
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.memory import CPU_PACK_TOKENS, Plan
from tunewright.plan.shapes import Block

_MOST_STAGES, _MOST_CP = 16, 64  # that the planner chooses by itself
_LEAST_SLICE = 256  # tokens of the longest row on each rank, below which the planner does not split it further
_TIE = 1.02  # estimates closer than this do not justify a more intricate layout


@dataclass(frozen=True)
class Option:
    """A way to run a job. Memory is that of the worst-off rank."""

    layout: Layout
    plan: Plan
    peak: peak.Peak
    skew_bytes: float  # the margin for uneven routing
    seconds: float  # a step

    @property
    def need(self) -> float:
        return self.peak.total - self.peak.spare + self.skew_bytes


def layouts(job: Job, given: Layout | None) -> list[Layout]:
    """The given one or else those worth comparing, each with its stages."""
    processes, domain = job.spec.parallel.processes, job.card.domain
    found: Iterable[Layout]
    if given:
        if cause := objectives.teacher_obstacle(job, given):
            raise SpecError(cause)
        found = [given]
    elif job.spec.train.device == "cpu":  # the processes share one memory, so only the sum of it matters
        found = [Layout(processes, shard=processes)]
    else:
        found = _promising(job, list(rules.possible(processes, job.shape.language)), domain)
        found = [layout for layout in found if not objectives.teacher_obstacle(job, layout)]
    stages = cache(partial(speed.balanced_stages, job))
    return [replace(one, stages=stages(one.pp)) if one.pp > 1 and not one.stages else one for one in found]


def best(job: Job, candidates: Sequence[Layout]) -> Option | None:
    """Of those that fit: the most exact storage, then the fastest, then the simplest."""
    if job.lora_alone:
        try:
            return on_its_own(job)
        except SpecError:
            return None
    for storage in job.shape.storages(job.spec):
        if options := [option for layout in candidates for option in _fitting(job, layout, storage)]:
            limit = _TIE * min(option.seconds for option in options)
            return min((option for option in options if option.seconds <= limit), key=_intricacy)
    return None


def leanest(job: Job, candidates: Sequence[Layout]) -> Option:
    """The option that needs the least memory, whether or not that fits."""
    storage, mode = job.shape.storages(job.spec)[-1], _modes(job)[-1]
    if job.lora_alone:  # its budget may be what refuses it
        sizes = objectives.with_teacher(alone.footprint(job), job)
        option = assess(job, Layout(), Plan(storage, mode, job.rows.longest, 0, 0))
        lacking = max(0, sizes.fixed(storage) + job.rows.longest * sizes.per_token[mode] - option.peak.total)
        return replace(option, peak=replace(option.peak, activations=option.peak.activations + lacking))
    plan = Plan(storage, mode, job.spec.train.pack_tokens or job.rows.longest, 0, 0)
    return min((assess(job, layout, plan) for layout in candidates), key=lambda option: option.need)


def assess(job: Job, layout: Layout, plan: Plan) -> Option:
    holdings = _holdings(job, layout, plan.storage)
    work = speed.stage_work(job, layout, holdings, plan.recompute)
    return _option(job, layout, plan, objectives.stages(job, layout, holdings, plan.recompute), work)


def _promising(job: Job, possible: list[Layout], domain: int) -> Iterator[Layout]:
    """Experts and shards are each spread over a stage, over the part of it in one domain, or not at all."""
    eps: dict[int, set[int]] = {}
    for layout in possible:
        eps.setdefault(layout.pp, set()).add(layout.ep)
    for layout in possible:
        group, near = layout.tp * layout.cp, partial(_widest, domain)
        if layout.tp > domain or layout.pp > _MOST_STAGES or layout.cp > _MOST_CP:
            continue
        if group > 1 and job.rows.longest < _LEAST_SLICE * group:
            continue
        if layout.ep in (1, near(eps[layout.pp]), max(eps[layout.pp])):
            shards = {1, near(rules.divisors(layout.stage_size)), layout.stage_size}
            yield from (replace(layout, shard=shard) for shard in sorted(shards))


def _widest(domain: int, sizes: Iterable[int]) -> int:
    return max(size for size in sizes if size <= domain)


def on_its_own(job: Job, sizes: memory.Footprint | None = None) -> Option:
    """LoRA on one process, within both its budget and the estimate of its peak. `sizes` are those of the built model,
    where they say more than its shape does. Refused if it does not fit."""
    sizes, rows = objectives.with_teacher(sizes or alone.footprint(job), job), job.rows

    @cache
    def resident(storage: WeightFormat, mode: Recompute) -> peak.Stage:
        (stage,) = objectives.stages(job, Layout(), _holdings(job, Layout(), storage), mode)
        return replace(stage, weights=stage.weights + sizes.weights[storage] - alone.weight_bytes(job, storage))

    def stage_for(storage: WeightFormat, mode: Recompute, streamed: tuple[int, ...]) -> peak.Stage:
        whole = resident(storage, mode)
        weights = whole.weights - sizes.on_host(storage, streamed)
        return replace(whole, weights=weights, buffers=whole.buffers + sizes.slots(storage, streamed))

    def ceiling(storage: WeightFormat, mode: Recompute, streamed: tuple[int, ...]) -> int:
        return stage_for(storage, mode, streamed).capacity(job.usable_bytes)

    plan = memory.choose(job.spec, sizes, job.device_bytes, rows.longest, rows.fullest(1), job.host_bytes, ceiling)
    stage, tokens = stage_for(plan.storage, plan.recompute, plan.streamed), _largest(job, Layout(), plan.pack_tokens)
    if stage.peak(tokens, plan.spare_bytes(tokens)).total > job.usable_bytes:  # less is spare than the budget says
        plan = replace(plan, capacity=tokens + int((job.usable_bytes - stage.peak(tokens).total) // plan.token_bytes))
    work = speed.stage_work(job, Layout(), _holdings(job, Layout(), plan.storage), plan.recompute)
    return _option(job, Layout(), plan, [stage], work)


def _fitting(job: Job, layout: Layout, storage: WeightFormat) -> Iterator[Option]:
    holdings = _holdings(job, layout, storage)
    for mode in _modes(job):
        stages = objectives.stages(job, layout, holdings, mode)
        capacity = min(stage.capacity(job.usable_bytes) for stage in stages)
        if sizes := _pack_sizes(job, layout, stages, capacity):
            token_bytes = int(min(stage.token_bytes / stage.in_flight for stage in stages))  # each spends what is spare
            work = speed.stage_work(job, layout, holdings, mode)
            for size in sizes:
                yield _option(job, layout, Plan(storage, mode, size, capacity, token_bytes), stages, work)


def _pack_sizes(job: Job, layout: Layout, stages: list[peak.Stage], capacity: int) -> list[int]:
    """As large as fits. A pipeline may do better with smaller ones, which leave a shorter bubble."""
    train, longest = job.spec.train, job.rows.longest
    if train.pack_tokens:
        # A resumed run has resolved all these, and must not fail for having a little less memory.
        if job.resumes and "auto" not in (train.recompute, job.spec.parallel.shard, job.spec.parallel.tp):
            capacity = min(stage.capacity(job.device_bytes) for stage in stages)
        return [train.pack_tokens] if _largest(job, layout, train.pack_tokens) <= capacity else []
    if capacity < longest:
        return []
    limit = min(capacity, CPU_PACK_TOKENS) if train.device == "cpu" else capacity
    counts = [layout.pp * 2**power for power in range(5)] if layout.pp > 1 else [1]
    sizes = {_largest(job, layout, min(limit, math.ceil(job.rows.fullest(layout.dp) / count))) for count in counts}
    return sorted(sizes, reverse=True)


def _option(job: Job, layout: Layout, plan: Plan, stages: list[peak.Stage], work: list[speed.Work]) -> Option:
    tokens = _largest(job, layout, plan.pack_tokens)
    spare, limit = plan.spare_bytes(tokens), plan.pack_tokens if job.spec.data.packing else 1
    highest, stage = max(((stage.peak(tokens, spare), stage) for stage in stages), key=lambda pair: pair[0].total)
    seconds = objectives.step_seconds(job, layout, limit, speed.step_seconds(job, layout, work, limit, plan.host_bytes))
    return Option(layout, plan, highest, stage.skew_rate * tokens, seconds)


def _largest(job: Job, layout: Layout, pack_tokens: int) -> int:
    return job.rows.largest_pack(layout.dp, pack_tokens, layout.pp) if job.spec.data.packing else job.rows.longest


def _holdings(job: Job, layout: Layout, storage: WeightFormat) -> dict[Block, Holding]:
    return {block: hold(job, layout, storage, block) for block in job.shape.blocks}


def _modes(job: Job) -> list[Recompute]:
    return ["none", "selective", "full"] if job.spec.train.recompute == "auto" else [job.spec.train.recompute]


def _intricacy(option: Option) -> tuple[int, float]:
    layout = option.layout
    return sum(degree > 1 for degree in (layout.tp, layout.pp, layout.cp, layout.ep)), option.seconds
