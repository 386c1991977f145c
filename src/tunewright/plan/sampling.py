"""What it takes for a job to sample its own answers: the settings and layouts that allow it, the cache and the time."""

import math
from dataclasses import replace

from tunewright.config.conditions import Facts
from tunewright.config.spec import MoeSpec, Spec
from tunewright.data.prefixes import fork_tokens
from tunewright.errors import SpecError
from tunewright.plan.job import BatchStats, JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.shapes import BITS, Storage
from tunewright.training.objectives import SamplingPlan

_ENOUGH_SLOTS = 128  # a larger step takes turns, and loses little by it
_BANDWIDTH_SHARE = 0.54  # of the GPU's, that a decoding step reaches; measured on an H200
_UNCAPTURED_SECONDS = 0.001  # that the host takes to launch a layer of transformers' own code


def check_can_sample(spec: Spec, facts: Facts, what: str) -> None:
    """Refuse what would make the trained model differ from the one that sampled."""
    if facts.streams:
        raise SpecError(f"{what} takes a file of prompts, not a corpus, a blend or data.fill, which stream.")
    if spec.drops:
        raise SpecError(f"With dropout, {what} would train another model than the one that sampled. Set it to 0.")
    if spec.moe != MoeSpec():
        raise SpecError(
            f"{what} trains with the sampler's routing, so the moe.* settings cannot act. Leave them unset."
        )
    if spec.parallel.shard_optimizer:
        raise SpecError(f"With {what}, each process must hold the whole model. Set parallel.shard_optimizer=false.")
    if spec.train.mtp_weight:
        raise SpecError(f"With {what}, an MTP block would learn the bad answers too. Set train.mtp_weight=0.")


def layout_obstacle(layout: Layout) -> str | None:
    split = [f"parallel.{key}={n}" for key, n in (layout.degrees | {"shard": layout.shard}).items() if n > 1]
    if not split:
        return None
    return (
        f"A job that samples cannot use {' and '.join(split)}. Each process decodes its own prompts at its own pace, "
        "so it must hold the whole model. Give parallel.processes alone, or with parallel.shard=1."
    )


def with_answers(prompts: BatchStats, plan: SamplingPlan) -> BatchStats:
    """Describe the batches that are trained on, if every answer is as long as it may be and every group differs."""
    count, answer = plan.generations, plan.max_new_tokens
    typical, heaviest = (
        [[length + answer for length in step for _ in range(count)] for step in steps]
        for steps in (prompts.typical, prompts.heaviest)
    )
    prompt = sum(map(sum, prompts.typical)) / sum(map(len, prompts.typical))
    packed = prompt + count * answer + (count - 1) * fork_tokens(round(prompt))
    return replace(
        prompts,
        typical=typical,
        heaviest=heaviest,
        longest=prompts.longest + answer,
        supervised_share=answer / (prompt + answer),
        image_share=prompts.image_share * prompt / (prompt + answer),
        packed_share=min(1, packed / count / (prompt + answer)),
    )


def wanted_cache_bytes(job: JobProfile, layout: Layout) -> float:
    """Return the cache with which a process would sample at full speed, or 0 if the job does not sample."""
    return (
        min(_sequences(job, layout), _ENOUGH_SLOTS) * _sequence_bytes(job, job.batches.longest) if job.sampling else 0
    )


def cache_bytes(job: JobProfile, layout: Layout, room: float) -> float:
    """Return the cache that it takes of the `room` that the weights leave. It needs at least one sequence's."""
    if not job.sampling:
        return 0
    each = _sequence_bytes(job, job.batches.longest)
    return each * max(1, min(_sequences(job, layout), room // each))


def sampling_seconds(
    job: JobProfile, layout: Layout, storage: Storage, cache: float, offloaded_bytes: int, forward_rate: float
) -> float:
    """Return the time to read a step's prompts and decode their answers. Decoding waits for memory, not arithmetic."""
    if not (plan := job.sampling):
        return 0
    sequences, shape = _sequences(job, layout), job.shape
    slots = max(1, round(cache / _sequence_bytes(job, job.batches.longest)))
    length = job.batches.step_tokens / (job.spec.train.batch_size * plan.generations)
    read = float(slots * _sequence_bytes(job, math.ceil(length)))
    for block in (*shape.layers, *(block for block in shape.last if block.role == "head")):
        for matrix in block.matrices:
            used = 1 - (1 - matrix.top_k / matrix.experts) ** slots if matrix.experts else 1
            size = BITS[storage] / 8 if matrix.quantizable and storage != "bf16" else job.itemsize
            if matrix.quantizable and storage == "compressed":  # all of it is decompressed, and then read again
                used, size = 1, size + 2 * job.itemsize
            read += used * matrix.values * (size + block.trained * (4 + job.itemsize))
    step = read / (1e9 * _BANDWIDTH_SHARE * job.gpu.memory_gbs)
    step = max(
        step, offloaded_bytes / (1e9 * job.gpu.host_gbs), (not shape.fused) * len(shape.layers) * _UNCAPTURED_SECONDS
    )
    prefill = forward_rate * sequences / plan.generations * max(0, length - plan.max_new_tokens)
    return prefill + math.ceil(sequences / slots) * plan.max_new_tokens * step


def _sequences(job: JobProfile, layout: Layout) -> int:
    assert job.sampling
    return math.ceil(job.spec.train.batch_size / layout.dp) * job.sampling.generations


def _sequence_bytes(job: JobProfile, length: int) -> int:
    blocks = job.shape.blocks.items()
    return max(1, sum(n * block.cache_bytes(job.itemsize, length) for block, n in blocks if block.role == "layer"))
