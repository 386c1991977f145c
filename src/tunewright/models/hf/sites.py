"""Where a transformers model can take adapters."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from tunewright.models.layers import Linear
from tunewright.models.protocol import LoraTarget, Part

_ONLY_IF_NAMED = ("gate", "router", "shared_expert_gate", "dt_proj")  # routers, and a layer that Mamba never calls
_UNREACHED = ("audio", "indexer", "moe_statics")  # the last two only choose tokens or experts, which has no gradient


def find_parts(net: Any, vision: bool) -> dict[nn.Module, Part]:
    """For each module that a gradient from text or images can reach."""
    language = {net.get_output_embeddings(), *net.get_decoder().modules()}
    tower = set(net.get_encoder(modality="image").modules()) if vision else set()
    parts: dict[nn.Module, Part] = {}
    for path, layer in net.named_modules():
        part: Part = (
            "language" if layer in language else "tower" if layer in tower and "merger" not in path else "projector"
        )
        if not any(name in path for name in _UNREACHED) and not (part == "tower" and _is_unused(path, net.config)):
            parts[layer] = part
    return parts


def find_sites(net: Any, vision: bool, renamed: Mapping[str, str]) -> dict[LoraTarget, nn.Module]:
    """Every linear layer but the head. `renamed` has the checkpoint's name for those that transformers renames."""
    head, parts = net.get_output_embeddings(), find_parts(net, vision)
    sites: dict[LoraTarget, nn.Module] = {}
    for path, layer in net.named_modules():
        if not isinstance(layer, nn.Linear | Linear) or layer is head or layer not in parts:
            continue
        kind = "attention" if "att" in path else "mlp" if "mlp" in path or "feed" in path else "other"
        default = path.rpartition(".")[2] not in _ONLY_IF_NAMED
        sites[LoraTarget(renamed.get(path, path), (path,), parts[layer], kind, tuple(layer.weight.shape), default)] = (
            layer
        )
    return sites


def _is_unused(path: str, config: Any) -> bool:
    """A tower's pooling head is never used, and LLaVA and its kin take their features from before its last layer."""
    taken, layer = getattr(config, "vision_feature_layer", None), re.search(r"layers\.(\d+)\.", path)
    if taken is None or not layer:
        return ".head." in path
    states = config.vision_config.num_hidden_layers + 1  # the embeddings come first
    return int(layer[1]) >= max(index % states for index in (taken if isinstance(taken, list) else [taken]))
