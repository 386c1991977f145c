"""How long a step takes. `docs/performance.md` says which measurements the estimate has been checked against."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

from tunewright.config.spec import Recompute
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.memory import KEEPS_LAYERS, local_weights, routing_skew
from tunewright.plan.offloading import Offloading, waiting_seconds
from tunewright.plan.shapes import BITS, PATCHES_PER_TOKEN, Block, MatrixShape, Storage, VisionBlock

# Measured on an H200.
_DENSE_EFFICIENCY, _EXPERT_EFFICIENCY, _ATTENTION_EFFICIENCY = 0.69, 0.54, 0.33  # of the GPU's TFLOP/s
_CUDNN_EFFICIENCY = 0.44  # of its attention
_FP8_GAIN = 1.9
_MIXED_INPUT_SAVING = 0.5  # of the time to write and read a dequantized copy, when the matmul dequantizes instead
_MEMORY_PASSES = 13  # over a layer's activations, at the speed of memory: all the work that is not a large matmul
_LAUNCH_SECONDS = 0.007  # that the host needs to launch a layer's kernels, forward and backward
_GRAPHED_LAUNCH_SHARE = 0.57  # of that, with CUDA graphs
_RECOMPUTED_SHARE = 0.6  # of a forward pass, since recomputation stops before a layer's last matmul

# Assumed.
FORWARD_SHARE = {"lora": 1 / 2, "full": 1 / 3}  # of a step's time
_TRAINED_FP8_GAIN = 1.4  # less than for frozen matmuls, since more operands must be quantized
_LINK_EFFICIENCY = 0.7
_COLLECTIVE_SECONDS = 1e-4
_OVERLAP = 0.5  # of the compute, that can hide FSDP2's traffic: it fetches only one unit ahead


@dataclass(frozen=True)
class StageTime:
    """A rank's seconds for one micro-batch, forward and backward. Rates are seconds for each token."""

    compute_rate: float = 0
    forward_rate: float = 0  # the forward pass's part of that
    optional_rate: float = 0  # the part that is saved if selective recomputation has all the spare memory it can use
    weights: float = 0  # reading and dequantizing them
    forward_weights: float = 0
    launch: float = 0  # the host's time, which runs beside the GPU's
    fsdp: float = 0
    collective_rate: float = 0  # traffic that the GPU waits for
    collective_latency: float = 0
    optimizer: float = 0  # once a step, with the sum of the gradients over their copies

    def computing(self, tokens: float, optional_share: float) -> float:
        """Return the time for which the GPU works, if this share of the optional activations is kept."""
        return (self.compute_rate - optional_share * self.optional_rate) * tokens + self.weights

    def seconds(self, tokens: float, optional_share: float = 0) -> float:
        busy = max(self.computing(tokens, optional_share), self.launch)
        return busy + max(0, self.fsdp - _OVERLAP * busy) + self.collective_rate * tokens + self.collective_latency


def block_times(job: JobProfile, layout: Layout, storage: Storage, mode: Recompute) -> dict[Block, StageTime]:
    return {block: _block_time(job, layout, block, storage, mode) for block in job.shape.blocks}


def stage_times(job: JobProfile, layout: Layout, times: Mapping[Block, StageTime]) -> list[StageTime]:
    def total(blocks: Counter[Block]) -> StageTime:
        scaled = ([count * seconds for seconds in vars(times[block]).values()] for block, count in blocks.items())
        return StageTime(*map(sum, zip(*scaled, strict=True)))

    return [total(blocks) for blocks in job.shape.stages(layout.stages)]


def typical_micro_batches(job: JobProfile, layout: Layout, micro_batch_tokens: int) -> tuple[float, float]:
    """Return how many micro-batches an average step has, and the tokens of each."""
    count, tokens = job.batches.micro_batches(layout.dp, math.ceil(micro_batch_tokens / job.packed_share))
    count, tokens = max(count, layout.pp), tokens * job.packed_share
    return count, max(tokens / count, job.batches.step_tokens / job.spec.train.batch_size if layout.pp > 1 else 0)


def step_seconds(stages: list[StageTime], count: float, tokens: float, optional_share: float = 0) -> float:
    """Return a supervised step's time. The first micro-batch crosses every stage, and each other adds the slowest."""
    seconds = [stage.seconds(tokens, optional_share) for stage in stages]
    return sum(seconds) + (count - 1) * max(seconds) + max(stage.optimizer for stage in stages)


def offloading_seconds(
    job: JobProfile, times: Mapping[Block, StageTime], offloading: Offloading, tokens: float, spare_bytes: float
) -> float:
    """Return how long a micro-batch waits for offloaded layers, and for moving activations into lent buffers."""
    blocks = [times[block] for block in (*job.shape.first, *job.shape.layers, *job.shape.last)]
    share = optional_share(spare_bytes, offloading.optional_rates[-1] * tokens)
    forward = list(accumulate((one.forward_rate * tokens + one.forward_weights for one in blocks), initial=0))
    both = list(accumulate((one.computing(tokens, share) for one in blocks), initial=0))
    places = [len(job.shape.first) + layer for layer in offloading.layers]
    # The backward pass reaches a layer when only its own backward work, and that of the layers before it, is left.
    needed = [forward[place] for place in places]
    needed += [both[-1] - (both[place + 1] - forward[place + 1]) for place in reversed(places[:-1])]
    needed.append(both[-1] + needed[1])
    stretch = max(1, sum(one.launch for one in blocks) / both[-1])
    lent = offloading.lent(tokens, spare_bytes)
    copies = [size / (1e9 * job.gpu.host_gbs) for size in offloading.sizes]
    moving = 2 * lent[-1] * offloading.buffer_bytes / (1e9 * job.gpu.memory_gbs)
    return moving + waiting_seconds(offloading.buffers, lent, copies, [stretch * time for time in needed])


def optional_share(spare_bytes: float, optional_bytes: float) -> float:
    """Return the share of the optional activations that this much spare memory keeps."""
    return max(0, min(1, spare_bytes / optional_bytes)) if optional_bytes else 0


def balanced_stages(job: JobProfile, pp: int) -> tuple[int, ...]:
    """Return each pipeline stage's number of layers, so that all have about the same compute."""
    shape = job.shape
    cost = {block: sum(_compute_rates(job, Layout(), block, "none")) for block in shape.blocks}
    before = list(accumulate((cost[layer] for layer in shape.layers), initial=sum(map(cost.__getitem__, shape.first))))
    total, cuts = before[-1] + sum(cost[block] for block in shape.last), [0]
    for later in range(pp - 1, 0, -1):
        done = before[cuts[-1]] if cuts[-1] else 0
        target = done + (total - done) / (later + 1)
        candidates = range(cuts[-1] + 1, len(shape.layers) - later + 1)
        cuts.append(min((abs(before[cut] - target), cut) for cut in candidates)[1])
    return tuple(end - start for start, end in pairwise([*cuts, len(shape.layers)]))


def _block_time(job: JobProfile, layout: Layout, block: Block, storage: Storage, mode: Recompute) -> StageTime:
    size, memory_speed, group = job.itemsize, 1e9 * job.gpu.memory_gbs, layout.tp * layout.cp
    local, is_layer = local_weights(job, layout, storage, block), block.role == "layer"
    recomputed = _recomputed(block, mode)
    units = () if block.role == "embeddings" else (local.dense, local.experts)
    read = size * sum(unit.used for unit in units) + (size + BITS[storage] / 8) * local.quantized  # in each pass
    if storage == "nvfp4" and job.gpu.is_hopper and block.has_experts_layer and size == 2:
        read -= _MIXED_INPUT_SAVING * 2 * size * local.quantized
    forward_rate, backward_rate, recompute_rate = (rate / group for rate in _compute_rates(job, layout, block, mode))
    keeps_more = mode == "selective" and block.activations(job.spec, layout, 0).optional > 0
    keeps_more = keeps_more and not (layout.ep > 1 and block.has_experts_layer)  # most of that time is the experts'

    value_traffic = (2 if is_layer else 1) * size + 4 * block.trained  # the gathers, and the gradient's way back
    fsdp = value_traffic * local.dense.fetched / _bandwidth(job, layout.shard)
    fsdp += value_traffic * local.experts.fetched / _bandwidth(job, max(layout.shard, layout.ep))
    gather_once = size * local.resident / _bandwidth(job, layout.stage_size)
    fsdp += 4 / size * gather_once
    collectives = block.collectives(layout, job.batches.longest, routing_skew(job, layout.ep))
    rounds = block.uses * (3 if recomputed else 2)
    all_reduce = 8 * local.replicated / _bandwidth(job, layout.stage_size) if layout.stage_size > 1 else 0
    return StageTime(
        compute_rate=forward_rate + backward_rate + recompute_rate,
        forward_rate=forward_rate,
        optional_rate=keeps_more * block.optional_share * recompute_rate,
        weights=(3 if recomputed == 1 else 2) * block.uses * read / memory_speed,
        forward_weights=block.uses * read / memory_speed,
        launch=block.uses
        * _LAUNCH_SECONDS
        * (_GRAPHED_LAUNCH_SHARE if job.has_cuda_graphs else 1)
        * (1 + (1 - keeps_more * block.optional_share) * recomputed / 3)
        * is_layer
        * block.sublayers,
        fsdp=fsdp,
        collective_rate=rounds * sum(size * one.values / _bandwidth(job, one.ranks) for one in collectives) / group,
        collective_latency=rounds * len(collectives) * _COLLECTIVE_SECONDS,
        optimizer=all_reduce + gather_once + 32 * local.trained / memory_speed,
    )


def _compute_rates(job: JobProfile, layout: Layout, block: Block, mode: Recompute) -> tuple[float, float, float]:
    """Return one GPU's seconds for each token in the forward pass, in the backward pass and in recomputation."""
    batches, flops = job.batches, 1e12 * job.gpu.tflops
    vision = {"tower": PATCHES_PER_TOKEN * batches.image_share, "projector": batches.image_share}
    tokens = {"embeddings": 0, "head": batches.supervised_share, **vision}.get(block.role, 1)  # for each of the batch's

    fp8_gain = _FP8_GAIN if job.spec.frozen_fp8 and block.has_fp8_matmuls else 1
    dense = sum(_multiplications(job, matrix) for matrix in block.matrices if not matrix.experts)
    routed = sum(_multiplications(job, matrix) for matrix in block.matrices if matrix.experts)
    routed *= routing_skew(job, layout.ep)
    forward = 2 * (dense / _DENSE_EFFICIENCY + routed / _EXPERT_EFFICIENCY) / (fp8_gain * flops)
    backward = 2 if block.trained else 1 if block.learns or not isinstance(block, VisionBlock) else 0

    attention_efficiency = _CUDNN_EFFICIENCY if job.shape.fused and job.gpu.is_hopper else _ATTENTION_EFFICIENCY
    other = 14 * block.query_width * batches.context / (attention_efficiency * flops)  # two matmuls, and five back
    if block.role == "layer":
        activations = block.activations(job.spec, layout, 0)
        experts_learn = block.trained or any(matrix.experts and matrix.adapted for matrix in block.matrices)
        fused = not (experts_learn or job.spec.frozen_fp8 or layout.ep > 1)  # the experts' matmuls then do that work
        values = activations.whole - fused * activations.routed
        other += _MEMORY_PASSES * job.itemsize * values / (1e9 * job.gpu.memory_gbs)
    forward, other = block.uses * tokens * forward, block.uses * tokens * other
    again = _recomputed(block, mode) * (_RECOMPUTED_SHARE * forward + other / 3)
    if mode == "expert_activation":  # it reads its input and writes its output
        again = (
            2 * block.uses * job.itemsize * block.activations(job.spec, layout, 0).active / (1e9 * job.gpu.memory_gbs)
        )
    return forward + other / 3, backward * forward + 2 * other / 3, again


def _multiplications(job: JobProfile, matrix: MatrixShape) -> float:
    """Return those for one token, less what training the matrix in FP8 saves."""
    gain = _TRAINED_FP8_GAIN if matrix.matmul == "fp8" and job.gpu.fp8 else 1
    return matrix.top_k * matrix.outputs * matrix.inputs / gain


def _recomputed(block: Block, mode: Recompute) -> float:
    """Return the share of the block that runs again in the backward pass."""
    if mode in KEEPS_LAYERS or not (block.role == "layer" or (block.role == "tower" and block.learns)):
        return 0
    return block.selective_share if mode == "selective" else 1


def _bandwidth(job: JobProfile, ranks: int) -> float:
    """Return the bytes a second within a group that spans so many neighbouring ranks."""
    return 1e9 * _LINK_EFFICIENCY * (job.gpu.link_gbs if ranks <= job.gpu.domain else job.gpu.network_gbs)
