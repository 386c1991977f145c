"""A model as transformers builds it: building one without weights, its tied tensors, its parts and its shape."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from tunewright.config.spec import Spec
from tunewright.models import lora
from tunewright.models.base import Model, Part
from tunewright.models.hf.family import transformer_shape
from tunewright.plan.shapes import Block, MatrixShape, ModelShape, Role, VisionBlock, may_learn
from tunewright.weights.io import Checkpoint
from tunewright.weights.loading import WeightSpec

_UNREACHED = ("audio", "indexer", "moe_statics")  # the last two only choose tokens or experts, which has no gradient
_ROWS_AT_ONCE = 4096


def build(config: Any, dtype: torch.dtype) -> Any:
    """Return the model without its weights. Its tensors have the dtypes that loading in `dtype` would give them."""
    auto = transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM
    with init_empty_weights(include_buffers=False):
        net = auto.from_config(deepcopy(config), dtype=dtype, trust_remote_code=False)
    net.tie_weights()
    for pattern, wider in net._get_dtype_plan(dtype).items():
        for name, tensor in (*net.named_parameters(), *net.named_buffers()):
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.to(wider)
    return net.requires_grad_(False).eval()


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def tied_names(net: Any) -> dict[str, str]:
    """Return each further name of a tensor that has several, with its first name. The embeddings' comes first."""
    named = sorted(net.named_parameters(remove_duplicate=False), key=lambda one: one[0].startswith("lm_head"))
    first: dict[int, str] = {}
    return {name: first[id(x)] for name, x in named if first.setdefault(id(x), name) != name}


def tie(net: nn.Module, ties: Mapping[str, str]) -> None:
    """Make each further name refer to whatever its first name holds now."""
    for name, first in ties.items():
        (owner, _, attribute), (first_owner, _, first_attribute) = name.rpartition("."), first.rpartition(".")
        content = getattr(net.get_submodule(first_owner), first_attribute)
        setattr(net.get_submodule(owner), attribute, content)


def has_tied_head(net: Any) -> bool:
    return getattr(net.get_output_embeddings(), "weight", None) is net.get_input_embeddings().weight


def has_own_head(checkpoint: Checkpoint, net: Any) -> bool:
    """Whether the stored head differs from the embeddings. transformers then leaves it untied, whatever the config."""
    paths, shape = {module: path for path, module in net.named_modules()}, net.get_input_embeddings().weight.shape
    alike = [name for name, info in checkpoint.tensors.items() if info.shape == shape]
    if len(alike) < 2:
        return False
    wanted = [f"{paths[layer]}.weight" for layer in (net.get_output_embeddings(), net.get_input_embeddings())]
    head, table = (max(alike, key=partial(_shared_ending, name)) for name in wanted)
    if head.split(".")[-2] != wanted[0].split(".")[-2]:  # some other matrix has that shape
        return False
    for start in range(0, shape[0], _ROWS_AT_ONCE):
        box = slice(start, min(start + _ROWS_AT_ONCE, shape[0])), slice(0, shape[1])
        if not torch.equal(*(checkpoint.read_region(name, box, torch.device("cpu")).float() for name in (head, table))):
            return True
    return False


def _shared_ending(name: str, other: str) -> int:
    return len(commonprefix([name[::-1], other[::-1]]))


def find_parts(net: Any) -> dict[nn.Module, Part]:
    """Return the part of the model that each module is in, for those that a gradient can reach."""
    language = {net.get_output_embeddings(), *net.get_decoder().modules()}
    encoder = set(net.get_encoder(modality="image").modules()) if has_vision(net.config) else set()
    parts: dict[nn.Module, Part] = {}
    for path, layer in net.named_modules():
        in_encoder = layer in encoder and "merger" not in path
        part: Part = "language" if layer in language else "tower" if in_encoder else "projector"
        if not any(name in path for name in _UNREACHED) and not (part == "tower" and _is_unused(path, net.config)):
            parts[layer] = part
    return parts


def _is_unused(path: str, config: Any) -> bool:
    """Whether a vision module is the pooling head, or comes after the layer that LLaVA takes its features from."""
    taken, layer = getattr(config, "vision_feature_layer", None), re.search(r"layers\.(\d+)\.", path)
    if taken is None or not layer:
        return ".head." in path
    states = config.vision_config.num_hidden_layers + 1  # the embeddings come first
    return int(layer[1]) >= max(index % states for index in (taken if isinstance(taken, list) else [taken]))


def measured_shape(model: Model, config: Any, spec: Spec) -> ModelShape:
    """Count the built model's weights for the planner, where the family's config is not known.

    The language model's weights that are outside its layers go with the head.
    """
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
