"""How long a step takes. `docs/planning.md` explains the model, and says what it has been checked against."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from tunewright.config.spec import Recompute
from tunewright.plan.activations import PATCHES_PER_TOKEN, block_values
from tunewright.plan.holdings import Holding
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.peak import skew
from tunewright.plan.shapes import LAYERS, Block, Matrix

# From an H200.
_DENSE_EFFICIENCY, _EXPERT_EFFICIENCY, _ATTENTION_EFFICIENCY = 0.69, 0.54, 0.33  # of the card's TFLOP/s
_FP8_GAIN = 1.9
_PASSES = 13  # over a layer's activations, at the speed of memory: all the work that is not a large product
_ISSUE_SECONDS = 0.007  # that the host needs to launch a layer's kernels, forward and backward
_REDONE = 0.6  # of a forward pass, since recomputation stops before a layer's last product

# Assumed.
_TRAINED_FP8_GAIN = 1.4  # below that of frozen products, since more operands must be quantised
_LINK_EFFICIENCY = 0.7
_COLLECTIVE_SECONDS = 1e-4
_OVERLAP = 0.5  # of the work, that can hide FSDP2's traffic: it fetches only one unit ahead


@dataclass(frozen=True)
class Work:
    """A rank's seconds in one pack, forward and backward. Rates are for each token of the whole pack."""

    rate: float = 0
    fixed: float = 0  # reading and unpacking weights
    issue: float = 0  # the host's, beside the GPU's
    fetching: float = 0  # FSDP2's traffic
    exchange_rate: float = 0  # traffic that the GPU waits for
    exchange: float = 0
    closing: float = 0  # once a step: summing gradients over copies, and the optimizer

    def seconds(self, tokens: float, copying: float = 0) -> float:
        """`copying` is the time to stream layers once, which forward and backward each need."""
        busy = self.rate * tokens + self.fixed
        busy = max(busy / 3, copying) + max(2 * busy / 3, copying)
        busy = max(busy, self.issue)
        return busy + max(0, self.fetching - _OVERLAP * busy) + self.exchange_rate * tokens + self.exchange


def stage_work(job: Job, layout: Layout, holdings: Mapping[Block, Holding], mode: Recompute) -> list[Work]:
    each = {block: vars(_work(job, layout, block, holding, mode)).values() for block, holding in holdings.items()}

    def total(blocks: Counter[Block]) -> Work:
        scaled = ([count * seconds for seconds in each[block]] for block, count in blocks.items())
        return Work(*map(sum, zip(*scaled, strict=True)))

    return [total(blocks) for blocks in job.shape.stages(layout.stages)]


def step_seconds(job: Job, layout: Layout, work: list[Work], pack_tokens: int, streamed_bytes: int = 0) -> float:
    """The first pack goes through every stage, and each later one adds the time of the slowest."""
    packs, tokens = job.rows.packs(layout.dp, pack_tokens)
    packs = max(packs, layout.pp)
    tokens = max(tokens / packs, job.rows.step_tokens / job.spec.train.batch_size if layout.pp > 1 else 0)
    seconds = [stage.seconds(tokens, streamed_bytes / (1e9 * job.card.host_gbs)) for stage in work]
    return sum(seconds) + (packs - 1) * max(seconds) + max(stage.closing for stage in work)


def balanced_stages(job: Job, pp: int) -> tuple[int, ...]:
    """Each stage's layers, so that all have about the same arithmetic."""
    shape = job.shape
    cost = {block: _rate(job, Layout(), block, "none") for block in shape.blocks}
    before = list(accumulate((cost[layer] for layer in shape.layers), initial=sum(map(cost.__getitem__, shape.first))))
    total, cuts = before[-1] + sum(cost[block] for block in shape.last), [0]
    for later in range(pp - 1, 0, -1):
        done = before[cuts[-1]] if cuts[-1] else 0
        target = done + (total - done) / (later + 1)
        places = range(cuts[-1] + 1, len(shape.layers) - later + 1)
        cuts.append(min((abs(before[place] - target), place) for place in places)[1])
    return tuple(end - start for start, end in zip(cuts, [*cuts[1:], len(shape.layers)], strict=True))


def _work(job: Job, layout: Layout, block: Block, holding: Holding, mode: Recompute) -> Work:
    size, memory, group = job.itemsize, 1e9 * job.card.memory_gbs, layout.tp * layout.cp
    redone = _redone(block, mode)
    units = () if block.kind == "embeddings" else (holding.dense, holding.experts)
    read = 2 * size * (sum(unit.used for unit in units) + holding.packed)
    each_fetch = (2 if block.kind in LAYERS else 1) * size + 4 * block.trained  # gathers, and the gradient's way back
    fetching = each_fetch * holding.dense.fetched / _bandwidth(job, layout.shard)
    fetching += each_fetch * holding.experts.fetched / _bandwidth(job, max(layout.shard, layout.ep))
    exchanges = _exchanges(job, layout, block)
    rounds = block.uses * (3 if redone else 2)
    summing = 8 * holding.replicated / _bandwidth(job, layout.stage_size) if layout.stage_size > 1 else 0
    return Work(
        rate=_rate(job, layout, block, mode) / group,
        fixed=block.uses * read / memory,
        issue=block.uses * _ISSUE_SECONDS * (1 + redone / 3) * (block.kind in LAYERS) * (1 + (block.kind == "decoder")),
        fetching=fetching,
        exchange_rate=rounds * sum(size * values / _bandwidth(job, span) for values, span in exchanges) / group,
        exchange=rounds * len(exchanges) * _COLLECTIVE_SECONDS,
        closing=summing + 32 * holding.trained / memory,
    )


def _cost(job: Job, matrix: Matrix) -> float:
    """The values of one expert's matrix, or of a dense one, less what training it in FP8 saves."""
    return matrix.outputs * matrix.inputs / (_TRAINED_FP8_GAIN if matrix.matmul == "fp8" and job.card.fp8 else 1)


def _rate(job: Job, layout: Layout, block: Block, mode: Recompute) -> float:
    """Seconds of one GPU for each token."""
    shape, rows, flops = job.shape, job.rows, 1e12 * job.card.tflops
    fp8 = _FP8_GAIN if job.spec.frozen_fp8 and block.kind in ("mamba", "mlp", "moe", "decoder") else 1
    dense = sum(_cost(job, matrix) for matrix in block.matrices if not matrix.experts)
    routed = shape.chosen_experts * sum(_cost(job, matrix) for matrix in block.matrices if matrix.experts)
    tokens = {
        "embeddings": 0,
        "head": rows.supervised_share,
        "tower": PATCHES_PER_TOKEN * rows.image_share,
        "projector": rows.image_share,
    }.get(block.kind, 1)
    forward = 2 * (dense / _DENSE_EFFICIENCY + routed * skew(job, layout.ep) / _EXPERT_EFFICIENCY) / (fp8 * flops)
    backward = 2 if block.trained else 1 if block.learns or block.kind not in ("tower", "projector") else 0
    values = block_values(block, shape, job.spec, layout)
    learning = block.trained or any(matrix.experts and matrix.adapted for matrix in block.matrices)
    fused = not (learning or job.spec.frozen_fp8 or layout.ep > 1)  # the experts' products then do that work too
    other = _PASSES * job.itemsize * (values.whole - fused * values.rows) / (1e9 * job.card.memory_gbs)
    other *= block.kind in LAYERS
    if block.kind in ("attention", "decoder"):  # two products forward, and five backward
        other += 14 * shape.query_width * rows.context / (_ATTENTION_EFFICIENCY * flops)
    redone = _redone(block, mode)
    return block.uses * tokens * (forward * (1 + backward + _REDONE * redone) + other * (1 + redone / 3))


def _redone(block: Block, mode: Recompute) -> float:
    """How much of the block is recomputed. Of a mixture, selective recomputation redoes only the routed experts."""
    if mode == "none" or not (block.kind in LAYERS or (block.kind == "tower" and block.learns)):
        return 0
    return {"attention": 0, "mlp": 0, "moe": 0.5}.get(block.kind, 1) if mode == "selective" else 1


def _exchanges(job: Job, layout: Layout, block: Block) -> list[tuple[float, int]]:
    """The collectives of a forward pass: values that a rank sends for each of its tokens, and the ranks spanned."""
    config, tp, cp, ep = job.shape.language, layout.tp, layout.cp, layout.ep
    found: list[tuple[float, int]] = []
    if config and block.kind == "moe" and ep > 1:
        found += 2 * [(config.num_experts_per_tok * config.expert_width * (1 - 1 / ep) * skew(job, ep), ep)]
    if block.kind in ("mamba", "attention", "mlp") and tp > 1:
        found += 2 * [((tp - 1) * job.shape.width, tp)]
    if block.kind == "attention" and cp > 1:
        found += 4 * [(job.shape.query_width * (1 - 1 / cp), tp * cp)]
    if config and block.kind == "mamba" and cp > 1:  # a state for each rank, spread over the longest row's tokens
        states = 2 * (cp - 1) * cp * config.mamba_width * config.ssm_state_size
        found += [(0, tp * cp), (states / job.rows.longest, tp * cp)]
    return found


def _bandwidth(job: Job, span: int) -> float:
    """Bytes a second, in a group that lies within so many neighbouring ranks."""
    return 1e9 * _LINK_EFFICIENCY * (job.card.link_gbs if span <= job.card.domain else job.card.network_gbs)
