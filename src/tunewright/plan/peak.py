"""The most memory that PyTorch will have allocated on a rank."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import mul

from tunewright.config.spec import Recompute
from tunewright.plan.activations import EXPERT_TOKENS, STREAMS, Values, block_values
from tunewright.plan.holdings import Holding, Unit
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.precision import is_emulated
from tunewright.plan.shapes import LAYERS, Block

_EMULATION_BYTES = 20  # for each value of the operand that is being quantised: five float32 copies
_LOSS_CHUNK = 1024  # tokens whose logits exist at once
_LOAD_VARIATION = 1.2  # an expert's rows: deviation over mean, which makes the busiest of 512 about 8 times the mean


@dataclass(frozen=True)
class Peak:
    """In bytes, with every expert getting the same number of rows."""

    weights: float
    optimizer: float  # gradients and moments
    buffers: float  # weights gathered, cast or unpacked for use, gradients on their way, and a pipeline's messages
    activations: float
    spare: float = 0  # activations that are kept only because there is room

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.buffers + self.activations + self.spare


@dataclass(frozen=True)
class Stage:
    """A rank of one pipeline stage. Sizes are in bytes; rates are for each token of a whole pack."""

    weights: float
    optimizer: float
    buffers: float
    in_flight: int  # packs that have run forward and not yet backward
    kept_rate: float  # for each of them
    working_rate: float  # of the largest layer, in backward
    skew_rate: float
    optional_rate: float
    layer_gradients: float
    root_gradients: float
    logits: float

    def peak(self, tokens: int, spare: float = 0) -> Peak:
        """The highest of three moments: the loss, backward's first layers, and backward's end."""
        spare = max(0, min(spare, self.optional_rate * tokens))
        pack = self.kept_rate * tokens
        waiting = (self.in_flight - 1) * pack, (self.in_flight - 1) * spare
        gradients, activations, spare = max(
            (0, pack + self.logits, spare),
            (self.layer_gradients, pack + self.working_rate * tokens, spare),
            (self.root_gradients, 0, 0),
            key=sum,
        )
        buffers = self.buffers + gradients
        return Peak(self.weights, self.optimizer, buffers, waiting[0] + activations, waiting[1] + spare)

    @property
    def token_bytes(self) -> float:
        return self.in_flight * self.kept_rate + self.working_rate + self.skew_rate

    def capacity(self, room: float) -> int:
        """The most tokens in a pack for which the peak, with the margin for skew, is within `room`."""
        room -= self.weights + self.optimizer + self.buffers
        at_the_loss = self.in_flight * self.kept_rate + self.skew_rate
        limits = (
            (room - self.logits, at_the_loss),
            (room - self.layer_gradients, self.token_bytes),
            (room - self.root_gradients, at_the_loss - self.kept_rate),
        )
        return int(min(left / rate if rate > 0 else math.inf if left >= 0 else 0 for left, rate in limits))


def skew(job: Job, ep: int) -> float:
    """The rows of a layer's busiest rank, over the mean: the largest of `ep` sums of independent loads."""
    if ep == 1 or not job.shape.language:
        return 1
    deviation = _LOAD_VARIATION / math.sqrt(job.shape.language.n_routed_experts / ep)
    return min(ep, 1 + deviation * math.sqrt(2 * math.log(ep)))


def stages(job: Job, layout: Layout, holdings: Mapping[Block, Holding], mode: Recompute) -> list[Stage]:
    values = {block: block_values(block, job.shape, job.spec, layout, job.rows.longest) for block in holdings}
    return [
        _stage(job, layout, number, blocks, holdings, values, mode)
        for number, blocks in enumerate(job.shape.stages(layout.stages))
    ]


def _stage(
    job: Job,
    layout: Layout,
    number: int,
    blocks: Counter[Block],
    holdings: Mapping[Block, Holding],
    values: Mapping[Block, Values],
    mode: Recompute,
) -> Stage:
    size, shape, in_flight = job.itemsize, job.shape, layout.pp - number
    rate = size / (layout.tp * layout.cp)
    uses = {block: count * block.uses for block, count in blocks.items()}
    layers = [block for block in blocks if block.kind in LAYERS]
    trained = sum(count * holdings[block].trained for block, count in blocks.items())

    # The root stays gathered. Of the other units, one is in use while the next arrives.
    root = [holdings[block].dense for block in blocks if block.kind not in LAYERS]
    units = [unit for block in layers for unit in (holdings[block].dense, holdings[block].experts)]
    gathered = sum(map(_in_use, root)) + max(_in_use(unit) * (2 if unit.fetched else 1) for unit in units)
    operand = max(holdings[block].largest_operand for block in blocks) * (1 if job.spec.frozen_fp8 else size)
    emulated = [m for block in blocks for m in block.matrices if is_emulated(m.matmul, job.card)]
    operand += _EMULATION_BYTES * max((m.outputs * m.inputs for m in emulated), default=0)
    widest = _EMULATION_BYTES / size * max((max(m.outputs, m.inputs) for m in emulated), default=0)
    messages = ((number > 0) + (number < layout.pp - 1)) * job.rows.fullest(layout.dp) * shape.width * rate
    head = next((block for block in blocks if block.kind == "head"), None)
    head_gradient = size * holdings[head].dense.trained if head else 0
    states = _scan_states(job, layout, sum(count for block, count in uses.items() if block.kind == "mamba"), mode)

    # Each layer has its own busiest rank, so what several layers keep evens out.
    routed = max((values[block] for block in layers), key=lambda layer: layer.rows)
    kept_layers = sum(count for block, count in uses.items() if values[block].rows) if mode == "none" else 1
    skewed = routed.rows * math.sqrt(kept_layers) * (in_flight if mode == "none" else 1) + routed.gradients
    kept = [values[block].kept(mode) for block in uses]
    freed = {} if job.offloads else _freed(job, layout, number, values, mode)
    working = max(_working(job, layout, b, values[b], holdings[b], mode) - freed.get(b, 0) for b in layers)
    return Stage(
        weights=sum(count * holdings[block].frozen_bytes for block, count in blocks.items()) + 4 * trained,
        optimizer=12 * trained,
        buffers=size * gathered + operand + messages + states,
        in_flight=in_flight,
        kept_rate=rate * (max(kept) if job.offloads else sum(map(mul, kept, uses.values()))),
        working_rate=rate * (working + STREAMS * shape.width + widest),
        skew_rate=rate * skewed * (skew(job, layout.ep) - 1) if routed.rows and not job.spec.moe.force_balance else 0,
        optional_rate=rate * sum(n * values[block].optional for block, n in uses.items()) * (mode == "selective"),
        layer_gradients=head_gradient + max(_gradient_bytes(job, block, holdings[block]) for block in layers),
        root_gradients=(size + 4) * sum(unit.trained for unit in root),
        logits=head_gradient + _logit_bytes(job, head) if head else 0,
    )


def _in_use(unit: Unit) -> float:
    """Masters that FSDP2 does not gather are cast one at a time."""
    return unit.copied if unit.fetched else min(unit.copied, unit.largest)


def _gradient_bytes(job: Job, block: Block, holding: Holding) -> float:
    """FSDP2 has a unit's gradients twice over. Without it they are made in place, but for a matrix that one pass uses
    several times, or whose product is emulated."""
    each = 4 * (block.uses > 1) + job.itemsize * any(is_emulated(matrix.matmul, job.card) for matrix in block.matrices)
    units = holding.dense, holding.experts
    return max((job.itemsize + 4) * unit.trained if unit.fetched else each * unit.largest for unit in units)


def _working(job: Job, layout: Layout, block: Block, values: Values, holding: Holding, mode: Recompute) -> float:
    """Experts that take a long pack in pieces hold one piece's rows, and its gradient for a stack of them."""
    tokens = job.rows.longest / (layout.tp * layout.cp)
    if not (block.kind == "moe" and block.trained and layout.ep == 1 and mode != "none" and tokens > EXPERT_TOKENS):
        return values.working(mode)
    others = (1 - EXPERT_TOKENS / tokens) * (values.rows + values.gradients)
    return values.working(mode) - others + 4 * holding.experts.largest / job.itemsize / tokens


def _freed(job: Job, layout: Layout, number: int, values: Mapping[Block, Values], mode: Recompute) -> dict[Block, int]:
    """What later layers have let go of when backward reaches the stage's last layer of each kind."""
    counts = layout.stages or (len(job.shape.layers),)
    backward = job.shape.layers[sum(counts[:number]) : sum(counts[: number + 1])][::-1]
    return {block: sum(values[b].kept(mode) for b in backward[: backward.index(block)]) for block in set(backward)}


def _logit_bytes(job: Job, head: Block) -> int:
    """Logits and their gradient. The fast loss is for a frozen head; otherwise there are three float32 copies."""
    return min(_LOSS_CHUNK, job.rows.fullest(1)) * job.shape.vocabulary * (12 if head.trained else 2 * job.itemsize)


def _scan_states(job: Job, layout: Layout, layers: int, mode: Recompute) -> float:
    """Under cp, a Mamba layer gathers each rank's float32 state. One more set is for their gradients."""
    config = job.shape.language
    if not (config and layers and layout.cp > 1):
        return 0
    return (
        ((layers if mode == "none" else 1) + 1) * layout.cp * 4 * config.mamba_width * config.ssm_state_size / layout.tp
    )
