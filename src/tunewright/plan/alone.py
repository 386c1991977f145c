"""The budget of LoRA on one process, from a shape. It is the one that a built model gives for itself."""

from tunewright.config.spec import Recompute, WeightFormat
from tunewright.plan import activations
from tunewright.plan.holdings import hold
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.memory import Footprint
from tunewright.plan.shapes import LAYERS, Block


def footprint(job: Job) -> Footprint:
    shape, size = job.shape, job.itemsize
    weights: dict[WeightFormat, int] = {}
    layers: dict[WeightFormat, list[int]] = {}
    for storage in shape.storages(job.spec):
        held = {block: int(hold(job, Layout(), storage, block).frozen_bytes) for block in shape.blocks}
        weights[storage] = weight_bytes(job, storage)
        layers[storage] = [held[layer] - _unstreamed(layer, size) for layer in shape.layers] if shape.language else []
    per_token = {mode: size * values for mode, values in _budget(job).items()}
    return Footprint(weights, per_token, shape.trained_values(job.spec), layers)


def weight_bytes(job: Job, storage: WeightFormat) -> int:
    """Nemotron-H's include room for one unpacked matrix."""
    blocks = job.shape.blocks
    largest = max(matrix.values for block in blocks for matrix in block.matrices) if job.shape.language else 0
    held = sum(count * int(hold(job, Layout(), storage, block).frozen_bytes) for block, count in blocks.items())
    return held + largest * job.itemsize


def _unstreamed(layer: Block, itemsize: int) -> int:
    """Only linear layers' matrices are streamed."""
    routers = sum(matrix.values for matrix in layer.matrices if matrix.adapter == "never")
    return itemsize * (layer.small + routers) + 4 * layer.constants


def _budget(job: Job) -> dict[Recompute, int]:
    shape, tower = job.shape, job.spec.lora.tower
    if shape.architecture:
        return activations.token_budget(shape.architecture, shape.has_mtp, tower)
    sides = sum(
        count * (matrix.outputs + matrix.inputs) * (1 if block.kind in LAYERS else 16 * tower)
        for block, count in shape.blocks.items()
        for matrix in block.matrices
        if matrix.adapter != "never"
    )
    return activations.decoder_budget(sides, len(shape.layers), shape.width, shape.fused)
