"""The memory estimator: the most that PyTorch will have allocated on a rank.

`estimate` gives a `StageMemory` for each pipeline stage. That says what a micro-batch of a given size needs, and how
large a micro-batch a given amount of memory allows. `docs/models.md` explains the parts.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul
from typing import Self

from tunewright.config.spec import BLOCK_SCALED, Recompute, Spec
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.offloading import Offloading
from tunewright.plan.shapes import (
    BITS,
    EXPERT_CHUNK_TOKENS,
    Activations,
    Block,
    MatrixShape,
    MlpBlock,
    ModelShape,
    Storage,
)

GIB = 2**30
KEEPS_LAYERS: tuple[Recompute, ...] = ("none", "expert_activation")  # the modes that repeat no matmul or exchange
_RESIDUAL_COPIES = 8  # of the residual stream and its gradient, that exist outside the layers
_EMULATION_BYTES = 20  # for each value of an operand that is being quantized: five float32 copies
_LOSS_CHUNK = 1024  # tokens whose logits exist at once
_LOAD_VARIATION = 1.2  # deviation over mean of an expert's tokens; the busiest of 512 gets about 8 times the mean


@dataclass(frozen=True)
class Peak:
    """The parts of the peak in bytes, if every expert gets the same number of tokens."""

    weights: float
    optimizer: float  # gradients and moments
    buffers: float  # weights gathered, cast or dequantized for use, gradients in transit, and a pipeline's messages
    activations: float
    spare: float = 0  # activations, or casts of master weights, that are kept only because there is room

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.buffers + self.activations + self.spare


@dataclass(frozen=True)
class StageMemory:
    """The memory of one rank of a pipeline stage. Sizes are in bytes, and rates in bytes for each token."""

    weights: float
    optimizer: float
    buffers: float
    in_flight: int  # micro-batches that have run forward and not yet backward
    kept_rate: float  # for each of them
    working_rate: float  # of the largest layer's backward pass
    skew_rate: float  # the margin for uneven routing
    optional_rate: float  # what selective recomputation keeps if there is room
    layer_gradients: float
    root_gradients: float
    logits: float
    host_rate: float = 0  # of the activations that `train.offload` sends to the host

    @property
    def fixed(self) -> float:
        return self.weights + self.optimizer + self.buffers

    @property
    def pinned_rate(self) -> float:
        """The most host memory that `host_rate` takes, since PyTorch rounds each tensor up to a power of two."""
        return 2 * self.host_rate

    @property
    def token_bytes(self) -> float:
        return self.in_flight * self.kept_rate + self.working_rate + self.skew_rate

    def peak(self, tokens: int, spare: float = 0) -> Peak:
        """Return the highest of three moments: the loss, the start of the backward pass, and its end."""
        spare = max(0, min(spare, self.optional_rate * tokens))
        kept = self.kept_rate * tokens
        gradients, activations, spare_in_use = max(
            (0, kept + self.logits, spare),
            (self.layer_gradients, kept + self.working_rate * tokens, spare),
            (self.root_gradients, 0, 0),
            key=sum,
        )
        waiting = self.in_flight - 1
        return Peak(
            self.weights,
            self.optimizer,
            self.buffers + gradients,
            waiting * kept + activations,
            waiting * spare + spare_in_use,
        )

    def capacity(self, memory: float) -> int:
        """Return the most tokens in a micro-batch for which the peak and the margin for skew fit in `memory`."""
        memory -= self.fixed
        rate_at_loss = self.in_flight * self.kept_rate + self.skew_rate
        limits = (
            (memory - self.logits, rate_at_loss),
            (memory - self.layer_gradients, self.token_bytes),
            (memory - self.root_gradients, rate_at_loss - self.kept_rate),
        )
        return int(min(left / rate if rate > 0 else math.inf if left >= 0 else 0 for left, rate in limits))

    def offloading(self, offloading: Offloading) -> Self:
        """Return the memory when some layers stay on the host. What their buffers can lend is left for activations."""
        buffers = offloading.buffers * offloading.buffer_bytes - offloading.lendable_bytes
        return replace(self, weights=self.weights - sum(offloading.sizes), buffers=self.buffers + buffers)


@dataclass
class FsdpUnit:
    """Matrices that FSDP2 gathers together, counted in values after any split by tensor or expert parallelism."""

    used: float = 0
    copied: float = 0  # those that are gathered, or cast from float32, for use
    trained: float = 0
    fetched: float = 0  # those that come from other ranks
    largest: float = 0  # of its trained matrices

    @property
    def in_use(self) -> float:
        """The values that are copied at one time. Master weights that FSDP2 does not gather are cast one by one."""
        return self.copied if self.fetched else min(self.copied, self.largest)


@dataclass
class LocalWeights:
    """What one rank holds of a block's weights. All but `frozen_bytes` are counted in values."""

    frozen_bytes: float = 0
    trained: float = 0  # with the adapters
    replicated: float = 0  # the trained values that another rank holds too
    resident: float = 0  # those that `parallel.shard_optimizer` keeps gathered for a whole step
    quantized: float = 0  # or compressed
    largest_operand: float = 0  # the largest matrix that is dequantized or rescaled for each use
    dense: FsdpUnit = field(default_factory=FsdpUnit)
    experts: FsdpUnit = field(default_factory=FsdpUnit)


def estimate(job: JobProfile, layout: Layout, storage: Storage, mode: Recompute) -> list[StageMemory]:
    """Estimate each pipeline stage's memory, with whatever the job's objective adds."""
    weights = {block: local_weights(job, layout, storage, block) for block in job.shape.blocks}
    activations = {block: _activations(job, layout, block) for block in weights}
    stages = [
        _stage_memory(job, layout, number, blocks, weights, activations, storage, mode)
        for number, blocks in enumerate(job.shape.stages(layout.stages))
    ]
    if job.is_single_process_lora and (measured := job.shape.measured.get(storage)):
        stages = [replace(stages[0], weights=measured.total + 4 * job.shape.trained_values(job.spec))]
    return job.objective.add_memory(job, layout, stages)


def offloadable_bytes(job: JobProfile, storage: Storage) -> Sequence[int]:
    """Return how much each layer can leave in host memory: all but a router or, off our kernels, its experts or MLP."""
    if measured := job.shape.measured.get(storage):
        return measured.layers

    def size(matrix: MatrixShape) -> float:
        leaves = matrix.adapter != "never" if job.shape.fused else matrix.quantizable
        return matrix.values * _value_bytes(job, matrix, storage) * leaves

    return [int(sum(map(size, layer.matrices))) for layer in job.shape.layers] if job.shape.can_offload else []


def rates_by_layer(job: JobProfile, stage: StageMemory, mode: Recompute) -> tuple[list[float], list[float]]:
    """On one process, return how much of `kept_rate` and of `optional_rate` is in use once each layer has run."""
    each = {block: _activations(job, Layout(), block) for block in job.shape.blocks}
    before = sum(each[block].kept(mode) for block in job.shape.first)
    kept = accumulate(each[layer].kept(mode) for layer in job.shape.layers)
    optional = accumulate(each[layer].optional for layer in job.shape.layers)
    return (
        [min(stage.kept_rate, job.itemsize * (before + values)) for values in kept],
        [min(stage.optional_rate, job.itemsize * values) for values in optional],
    )


def inference_token_bytes(shape: ModelShape, itemsize: int) -> int:
    """Return a generous allowance for each token of a forward pass: what training needs with full recomputation."""
    layers = [layer.activations(Spec(), Layout(), 0) for layer in shape.layers]
    working = max(layer.whole + layer.gradients for layer in layers)
    return itemsize * (sum(layer.input for layer in layers) + working + _RESIDUAL_COPIES * shape.width)


def routing_skew(job: JobProfile, ep: int) -> float:
    """Return the busiest rank's routed tokens over the mean: the largest of `ep` sums of independent loads."""
    if ep == 1 or not job.shape.sharding:
        return 1
    deviation = _LOAD_VARIATION / math.sqrt(job.shape.sharding.experts / ep)
    return min(ep, 1 + deviation * math.sqrt(2 * math.log(ep)))


def local_weights(job: JobProfile, layout: Layout, storage: Storage, block: Block) -> LocalWeights:
    """Return what one rank holds of a block under a layout."""
    small = block.small * block.trained
    local = LocalWeights((block.small - small) * job.itemsize + 4 * block.constants, trained=small, replicated=small)
    for matrix in block.matrices:
        tp = layout.tp if matrix.tp_heads is not None and matrix.tp_heads % layout.tp == 0 else 1
        split, quantized = layout.ep if matrix.experts else tp, matrix.quantizable and storage != "bf16"
        # An FSDP2 unit has one mesh, which is that of its split matrices. It leaves the others whole.
        unsharded = quantized or (matrix.tp_heads is not None and split < layout.tp)
        values, shards = matrix.values / split, 1 if unsharded else layout.shards(split)
        replicas = layout.stage_size // split
        stays = job.spec.parallel.shard_optimizer and block.trained and not unsharded and shards == 1 < replicas
        shards = replicas if stays else shards
        per_expert = matrix.experts and job.spec.lora.experts == "per_expert"
        adapter = matrix.adapter_values(job.spec) / (split if per_expert else 1)
        trained = block.trained * values / shards
        local.trained += adapter + trained
        local.replicated += adapter * (not per_expert or split < layout.stage_size)
        local.replicated += trained * (split * shards < layout.stage_size)
        if not block.trained:
            local.frozen_bytes += values / shards * _value_bytes(job, matrix, storage)
        local.resident += values * stays
        local.quantized += values * quantized
        if quantized or (matrix.quantizable and job.spec.frozen_fp8):
            local.largest_operand = max(local.largest_operand, values)

        unit = local.experts if matrix.experts and block.has_experts_layer else local.dense
        unit.used += values
        unit.copied += values * (not stays and (shards > 1 or (block.trained and job.itemsize < 4)))
        unit.trained += values * block.trained
        unit.largest = max(unit.largest, values * block.trained)
        unit.fetched += values * (1 - 1 / shards) * (not stays)
    return local


def _activations(job: JobProfile, layout: Layout, block: Block) -> Activations:
    """Add what CUDA graphs keep, and DoRA: each adapted matrix's output and, with dropout, its input."""
    kept, lora = block.activations(job.spec, layout, job.batches.longest), job.spec.lora
    if job.has_cuda_graphs and block.role == "layer" and not isinstance(block, MlpBlock):
        ends = 2 * job.shape.width * (1 if block.has_experts_layer else layout.tp)  # its output, and x's gradient
        kept = replace(kept, whole=kept.whole + ends)
    if not lora.dora:
        return kept
    more = sum(one.adapted * (one.outputs + 2 * one.inputs * bool(lora.dropout)) for one in block.matrices)
    more += (layout.tp - 1) * job.shape.width * bool(more)  # a layer's last output is for all the gathered tokens
    return replace(kept, whole=kept.whole + more, selective=kept.selective + more)


def _value_bytes(job: JobProfile, matrix: MatrixShape, storage: Storage) -> float:
    return BITS[storage] / 8 if matrix.quantizable and storage != "bf16" else job.itemsize


def _stage_memory(
    job: JobProfile,
    layout: Layout,
    number: int,
    blocks: Counter[Block],
    weights: Mapping[Block, LocalWeights],
    activations: Mapping[Block, Activations],
    storage: Storage,
    mode: Recompute,
) -> StageMemory:
    size, shape, in_flight = job.itemsize, job.shape, layout.pp - number
    rate = size / (layout.tp * layout.cp)
    uses = {block: count * block.uses for block, count in blocks.items()}
    layers = [block for block in blocks if block.role == "layer"]
    trained = sum(count * weights[block].trained for block, count in blocks.items())

    # FSDP2's root unit stays gathered. Of the other units, one is in use while the next arrives.
    root = [weights[block].dense for block in blocks if block.role != "layer"]
    units = [unit for block in layers for unit in (weights[block].dense, weights[block].experts)]
    gathered = sum(unit.in_use for unit in root) + max(unit.in_use * (2 if unit.fetched else 1) for unit in units)
    gathered += sum(count * weights[block].resident for block, count in blocks.items())

    operand_size = 1 if job.spec.frozen_fp8 else size
    operand_size += 2 * (storage == "compressed" and operand_size != 2)  # it is decompressed to BF16 first
    operand = max(weights[block].largest_operand for block in blocks) * operand_size
    emulated = [matrix for block in blocks for matrix in block.matrices if job.gpu.emulates(matrix)]
    operand += _EMULATION_BYTES * max((matrix.outputs * matrix.inputs for matrix in emulated), default=0)
    emulated_width = max((max(matrix.outputs, matrix.inputs) for matrix in emulated), default=0)
    # The native weight gradient needs both its operands quantized, at about a byte a value.
    native = [one for block in blocks for one in block.matrices if one.matmul in BLOCK_SCALED and one not in emulated]
    quantizing = max((one.top_k * (one.outputs + one.inputs) for one in native), default=0)
    quantizing += _EMULATION_BYTES * emulated_width

    neighbours = (number > 0) + (number < layout.pp - 1)
    messages = neighbours * job.batches.most_tokens(layout.dp) * shape.width * rate
    head = next((block for block in blocks if block.role == "head"), None)
    head_gradient = size * weights[head].dense.trained if head else 0

    # Each layer has its own busiest rank, so the skew in what several layers keep evens out.
    moe = max((activations[block] for block in layers), key=lambda layer: layer.routed)
    skewed: float = moe.routed + moe.gradients
    if mode in KEEPS_LAYERS:
        moe_layers = sum(count for block, count in uses.items() if activations[block].routed)
        dropped = moe.whole - moe.kept(mode) + moe.active * job.offloads_experts(mode)
        skewed += (moe.routed - dropped) * (math.sqrt(moe_layers) * in_flight - 1)
    skew = routing_skew(job, layout.ep) - 1 if moe.routed and not job.spec.moe.force_balance else 0

    kept = [activations[block].kept(mode) for block in uses]
    all_kept = sum(map(mul, kept, uses.values()))
    # Of the experts' offloaded tensors, the one that is in use stays on the GPU, and the next is on its way.
    offloaded = sum(count * activations[block].active for block, count in uses.items()) * job.offloads_experts(mode)
    all_kept -= max(0, offloaded - 2 * moe.active)
    optional = sum(count * activations[block].optional for block, count in uses.items()) * (mode == "selective")
    freed = {} if job.offloads_activations else _freed_by_later_layers(job, layout, number, activations, mode)
    working = max(
        _working_values(job, layout, block, activations[block], weights[block], mode) - freed.get(block, 0)
        for block in layers
    )
    if job.has_cuda_graphs:  # their pool lends nothing to the other layers, and frees nothing in backward
        working = sum(_working_values(job, layout, one, activations[one], weights[one], mode) for one in layers)
        gathered += sum(3 * weights[block].dense.used for block in layers) * (layout.processes > 1)
    return StageMemory(
        weights=sum(count * weights[block].frozen_bytes for block, count in blocks.items()) + 4 * trained,
        optimizer=12 * trained,
        buffers=size * gathered + operand + messages + _recurrent_state_bytes(layout, uses, mode),
        in_flight=in_flight,
        kept_rate=rate * (max(kept) if job.offloads_activations else all_kept),
        working_rate=rate * (working + _RESIDUAL_COPIES * shape.width + quantizing / size),
        skew_rate=rate * skewed * skew,
        optional_rate=rate * optional,
        layer_gradients=head_gradient + max(_gradient_bytes(job, block, weights[block]) for block in layers),
        root_gradients=(size + 4) * sum(unit.trained for unit in root),
        logits=head_gradient + _logit_bytes(job, head) if head else 0,
        host_rate=rate * (all_kept + optional if job.offloads_activations else offloaded),
    )


def _gradient_bytes(job: JobProfile, block: Block, local: LocalWeights) -> float:
    """Return the temporary gradients of a block.

    FSDP2 holds a unit's gradients twice. Without it they are accumulated in place, unless one pass uses the matrix
    several times, or its matmul is emulated or block-scaled.
    """
    is_apart = any(matrix.matmul in BLOCK_SCALED or job.gpu.emulates(matrix) for matrix in block.matrices)
    each = 4 * (block.uses > 1) + job.itemsize * is_apart
    units = local.dense, local.experts
    return max(
        (job.itemsize + 4) * unit.trained if unit.fetched or local.resident else each * unit.largest for unit in units
    )


def _working_values(
    job: JobProfile, layout: Layout, block: Block, activations: Activations, local: LocalWeights, mode: Recompute
) -> float:
    """Return what a layer's backward pass adds for each token.

    Experts that take a long micro-batch in chunks hold only one chunk's activations, and that chunk's weight gradient.
    """
    tokens = job.batches.longest / (layout.tp * layout.cp)
    chunked = block.has_experts_layer and block.trained and layout.ep == 1 and mode not in KEEPS_LAYERS
    if not (chunked and tokens > EXPERT_CHUNK_TOKENS):
        return activations.working(mode)
    gradients = activations.gradients if block.sublayers == 1 else 0  # attention's are not in chunks
    other_chunks = (1 - EXPERT_CHUNK_TOKENS / tokens) * (activations.routed + gradients)
    return activations.working(mode) - other_chunks + 4 * local.experts.largest / job.itemsize / tokens


def _freed_by_later_layers(
    job: JobProfile, layout: Layout, number: int, activations: Mapping[Block, Activations], mode: Recompute
) -> dict[Block, int]:
    """Return what has been freed by the time the backward pass reaches the stage's last layer of each kind."""

    def held(layer: Activations) -> int:
        return layer.kept(mode) - layer.active * job.offloads_experts(mode)

    counts = layout.stages or (len(job.shape.layers),)
    backward = job.shape.layers[sum(counts[:number]) : sum(counts[: number + 1])][::-1]
    return {
        block: sum(held(activations[later]) for later in backward[: backward.index(block)]) for block in set(backward)
    }


def _logit_bytes(job: JobProfile, head: Block) -> int:
    """Return the size of the logits and their gradient. A trained head or sampling needs three float32 copies."""
    tokens = min(_LOSS_CHUNK, job.batches.most_tokens(1))
    return tokens * job.shape.vocabulary * (12 if head.trained or job.sampling else 2 * job.itemsize)


def _recurrent_state_bytes(layout: Layout, uses: Mapping[Block, int], mode: Recompute) -> float:
    """Under context parallelism a recurrent layer gathers every rank's float32 state. Gradients take one more set."""
    if layout.cp == 1:
        return 0
    largest = max(block.state_values() for block in uses)
    kept = sum(count * block.state_values() for block, count in uses.items()) if mode in KEEPS_LAYERS else largest
    return (kept + largest) * layout.cp * 4 / layout.tp
