"""What one rank holds of a block's weights under a layout."""

from dataclasses import dataclass, field

from tunewright.config.spec import WeightFormat
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.shapes import BITS, Block, Matrix, adapter_values


@dataclass
class Unit:
    """Matrices that FSDP2 gathers together, in values after any split by tp or ep."""

    used: float = 0
    copied: float = 0  # those that are gathered, or cast from float32, for use
    trained: float = 0
    fetched: float = 0  # those that come from other ranks
    largest: float = 0  # of its trained matrices


@dataclass
class Holding:
    frozen_bytes: float = 0
    trained: float = 0  # values, the adapters' included
    replicated: float = 0  # of those, what another rank holds too
    packed: float = 0  # values
    largest_operand: float = 0  # values of the largest matrix that is unpacked or rescaled for each use
    dense: Unit = field(default_factory=Unit)
    experts: Unit = field(default_factory=Unit)


def hold(job: Job, layout: Layout, storage: WeightFormat, block: Block) -> Holding:
    small = block.small * block.trained
    holding = Holding((block.small - small) * job.itemsize + 4 * block.constants, small, small)
    for matrix in block.matrices:
        split, packed = _split(job, layout, matrix), matrix.quantizable and storage != "bf16"
        whole = packed or (matrix.tp and split < layout.tp)  # a unit has one mesh, which is that of its split matrices
        values, shards = matrix.values / split, 1 if whole else layout.shards(split)
        per_expert = matrix.experts and job.spec.lora.experts == "per_expert"
        adapter = adapter_values(matrix, job.spec) / (split if per_expert else 1)
        trained = block.trained * values / shards
        holding.trained += adapter + trained
        holding.replicated += adapter * (not per_expert or split < layout.stage_size)
        holding.replicated += trained * (split * shards < layout.stage_size)
        if not block.trained:
            holding.frozen_bytes += values / shards * (BITS[storage] / 8 if packed else job.itemsize)
        holding.packed += values * packed
        if packed or (matrix.quantizable and job.spec.frozen_fp8):
            holding.largest_operand = max(holding.largest_operand, values)

        unit = holding.experts if matrix.experts and job.shape.language else holding.dense
        unit.used += values
        unit.copied += values * (shards > 1 or (block.trained and job.itemsize < 4))
        unit.trained += values * block.trained
        unit.largest = max(unit.largest, values * block.trained)
        unit.fetched += values * (1 - 1 / shards)
    return holding


def _split(job: Job, layout: Layout, matrix: Matrix) -> int:
    if matrix.experts:
        return layout.ep
    language = job.shape.language
    whole = matrix.tp == "kv_heads" and language and language.num_key_value_heads % layout.tp
    return layout.tp if matrix.tp and not whole else 1
