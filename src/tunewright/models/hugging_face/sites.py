"""Where a transformers model can take adapters."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from tunewright.models.layers import Linear
from tunewright.models.protocol import Part, Site

_ONLY_IF_NAMED = ("gate", "router", "shared_expert_gate", "dt_proj")  # routers, and a layer that Mamba never calls


def find_sites(net: Any, vision: bool, renamed: Mapping[str, str]) -> dict[Site, nn.Module]:
    """Every linear layer but the head. `renamed` has the checkpoint's name for those that transformers renames."""
    head, decoder = net.get_output_embeddings(), set(net.get_decoder().modules())
    tower = set(net.get_encoder(modality="image").modules()) if vision else set()
    sites: dict[Site, nn.Module] = {}
    for path, layer in net.named_modules():
        if not isinstance(layer, nn.Linear | Linear) or layer is head or "audio" in path:
            continue
        part: Part = (
            "language" if layer in decoder else "tower" if layer in tower and "merger" not in path else "projector"
        )
        if part == "tower" and _is_unused(path, net.config):
            continue
        kind = "attention" if "att" in path else "mlp" if "mlp" in path or "feed" in path else "other"
        default = path.rpartition(".")[2] not in _ONLY_IF_NAMED
        sites[Site(renamed.get(path, path), (path,), part, kind, tuple(layer.weight.shape), default)] = layer
    return sites


def _is_unused(path: str, config: Any) -> bool:
    """A tower's pooling head is never used, and LLaVA and its kin take their features from before its last layer."""
    taken, layer = getattr(config, "vision_feature_layer", None), re.search(r"layers\.(\d+)\.", path)
    if taken is None or not layer:
        return ".head." in path
    states = config.vision_config.num_hidden_layers + 1  # the embeddings come first
    return int(layer[1]) >= max(index % states for index in (taken if isinstance(taken, list) else [taken]))
