"""The parts of a transformers model: which modules belong to the language model, and which a gradient can reach."""

import re
from typing import Any

from torch import nn

from tunewright.models.base import Part

_UNREACHED = ("audio", "indexer", "moe_statics")  # the last two only choose tokens or experts, which has no gradient


def find_parts(net: Any, vision: bool) -> dict[nn.Module, Part]:
    """Return the part of the model that each module is in, for those that a gradient can reach."""
    language = {net.get_output_embeddings(), *net.get_decoder().modules()}
    encoder = set(net.get_encoder(modality="image").modules()) if vision else set()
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
