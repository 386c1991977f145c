"""The planner's shape of a transformers model, counted from the built model, for a family whose config is not known."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from tunewright.config.spec import Spec
from tunewright.models import lora
from tunewright.models.base import Model
from tunewright.models.hf.family import transformer_shape
from tunewright.plan.shapes import Block, MatrixShape, ModelShape, Role, VisionBlock, may_learn
from tunewright.weights.loading import WeightSpec


def measured_shape(model: Model, config: Any, spec: Spec) -> ModelShape:
    """Count the built model's weights. The language model's that are outside its layers go with the head."""
    targets, parts, stored = model.lora_targets(), model.trainable(), model.stored_format()
    adapted = {targets[target] for target in lora.select(targets, spec.lora)} if spec.method == "lora" else set()
    linear = {layer for target, layer in targets.items() if target.part == "language"}
    layers = [set(block.modules()) for block in model.blocks()] or [linear]
    numbers = {module: number for number, layer in enumerate(layers) for module in layer}
    top_k = getattr(config.get_text_config(), "num_experts_per_tok", None) or 2

    groups: dict[tuple[Role, int], list[WeightSpec]] = defaultdict(list)
    for weight in model.weight_specs():
        if weight.owner in numbers:
            groups["layer", numbers[weight.owner]].append(weight)
        else:
            part = parts.get(weight, "tower")  # or anything else that the language model does not need
            groups[part if part == "tower" or part == "projector" else "head", 0].append(weight)

    def matrix(weight: WeightSpec) -> MatrixShape:
        *stack, outputs, inputs = weight.shape
        name = ".".join(weight.name.removesuffix(".weight").split(".")[-2:])
        if getattr(weight.owner, "transposed", False):
            outputs, inputs = inputs, outputs
        shape = MatrixShape(name, outputs, inputs, quantizable=weight.quantizable, adapted=weight.owner in adapted)
        return replace(shape, experts=stack[0], top_k=top_k) if stack else shape

    def block(role: Role, weights: list[WeightSpec]) -> Block:
        matrices = tuple(matrix(weight) for weight in weights if _is_matrix(weight))
        small = sum(math.prod(weight.shape) for weight in weights if not _is_matrix(weight))
        kind = VisionBlock if role in ("tower", "projector") else Block
        return kind(role, matrices, small, trained=spec.method == "full" and may_learn(role, spec))

    blocks = [block(role, weights) for (role, _), weights in groups.items()]
    width = model.embeddings.get_parameter("weight").shape[1]
    return transformer_shape(config.to_dict(), blocks, width, width, model.vocabulary, stored)


def _is_matrix(weight: WeightSpec) -> bool:
    return len(weight.shape) == 2 or (len(weight.shape) == 3 and "experts" in weight.name)
