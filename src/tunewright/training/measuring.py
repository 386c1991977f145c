"""The shape of a model that transformers has built, whatever its family."""

import math
from collections import defaultdict
from typing import Any

from tunewright.config.spec import Spec
from tunewright.models import lora
from tunewright.models.protocol import Model
from tunewright.plan.families import is_fused, with_scratch
from tunewright.plan.shapes import Block, Kind, Matrix, Shape, interned, is_wanted
from tunewright.weights.loading import WeightSpec


def measured_shape(spec: Spec, config: dict[str, Any], model: Model) -> Shape:
    """The language model's weights outside its layers, the embeddings among them, go with the head."""
    sites, parts = model.sites(), model.trainable()
    adapted = {sites[site] for site in lora.select(sites, spec.lora)} if spec.method == "lora" else set()
    linear = {layer for site, layer in sites.items() if site.part == "language"}
    layers = [set(block.modules()) for block in model.blocks()] or [linear]
    numbers = {module: number for number, layer in enumerate(layers) for module in layer}
    packed = model.stored_as() != "bf16"  # transformers loads a 16-bit checkpoint whole, so packing saves nothing

    groups: dict[tuple[Kind, int], list[WeightSpec]] = defaultdict(list)
    for slot in model.slots():
        if slot.owner in numbers:
            groups["decoder", numbers[slot.owner]].append(slot)
        else:
            part = parts.get(slot, "tower")  # or anything else that the language model does not need
            groups[part if part == "tower" or part == "projector" else "head", 0].append(slot)

    def matrix(slot: WeightSpec) -> Matrix:
        *stack, outputs, inputs = slot.shape
        name = ".".join(slot.name.removesuffix(".weight").split(".")[-2:])
        quantizable = packed and slot.quantizable
        return Matrix(name, outputs, inputs, sum(stack), quantizable=quantizable, adapted=slot.owner in adapted)

    def block(kind: Kind, slots: list[WeightSpec]) -> Block:
        matrices = tuple(matrix(slot) for slot in slots if _is_matrix(slot))
        small = sum(math.prod(slot.shape) for slot in slots if not _is_matrix(slot))
        return Block(kind, matrices, small, trained=spec.method == "full" and is_wanted(kind, spec))

    blocks = [block(kind, slots) for (kind, _), slots in groups.items()]
    width = model.embeddings.get_parameter("weight").shape[1]
    return Shape(
        first=tuple(block for block in blocks if block.kind in ("tower", "projector")),
        layers=interned(with_scratch((block for block in blocks if block.kind == "decoder"), config)),
        last=tuple(block for block in blocks if block.kind == "head"),
        width=width,
        vocabulary=model.vocabulary,
        query_width=width,
        chosen_experts=(config.get("text_config") or config).get("num_experts_per_tok") or 2,
        stored=model.stored_as(),
        fused=is_fused(config),
    )


def _is_matrix(slot: WeightSpec) -> bool:
    return len(slot.shape) == 2 or (len(slot.shape) == 3 and "experts" in slot.name)
