"""What the hub's files, and transformers in memory, call the parts of our model."""

import torch

from tunewright.config.architecture import Architecture, Tower
from tunewright.weights.source import TensorInfo

_RADIO = "vision_model.radio_model."
_PATCHES = f"{_RADIO}model.patch_generator."


def hub_name(path: str, architecture: Architecture) -> str:
    language = "language_model." if architecture.tower else ""
    last_mtp_layer = len(architecture.language.mtp_layers) - 1
    prefixes = {
        "tower.blocks.": f"{_RADIO}model.blocks.",
        "tower.prefix": f"{_PATCHES}cls_token.token",
        "tower.": _PATCHES,
        "projector.tower_norm": "vision_projector.vision_final_layernorm",
        "projector.layer_norm": "mlp1.0",
        "projector.linear_1": "mlp1.1",
        "projector.linear_2": "mlp1.3",
        "mtp.layers.": f"{language}mtp.layers.",
        "mtp.final_layernorm": f"{language}mtp.layers.{last_mtp_layer}.final_layernorm",
        "mtp.": f"{language}mtp.layers.0.",
        "": language,
    }
    return next(theirs + path.removeprefix(ours) for ours, theirs in prefixes.items() if path.startswith(ours))


def transformers_names(path: str, architecture: Architecture) -> tuple[str, ...]:
    """For a linear layer. transformers has no MTP block, and splits the tower's qkv in three."""
    if path.startswith("mtp."):
        return ()
    if path.startswith("projector."):
        return (f"multi_modal_{path}",)
    if path.startswith("tower."):
        name = path.replace("tower.blocks", "vision_model.encoder.layer").replace("attn.proj", "attention.o_proj")
        return tuple(name.replace("attn.qkv", f"attention.{p}_proj") for p in "qkv") if "qkv" in name else (name,)
    return (hub_name(path, architecture).replace("backbone.", "model."),)


def unused_tensors(tower: Tower | None) -> dict[str, TensorInfo]:
    """Tensors on the hub that no image or text needs. A checkpoint may lack them; an export keeps them."""
    if tower is None:
        return {}
    tensors = {
        f"{_RADIO}input_conditioner.norm_mean": TensorInfo((3, 1, 1), torch.float32),
        f"{_RADIO}input_conditioner.norm_std": TensorInfo((3, 1, 1), torch.float32),
        "vision_model.summary_idxs": TensorInfo((len(tower.summary_idxs or (0, 1)),), torch.int64),
    }
    if frames := tower.video_temporal_patch_size:
        shape = (tower.hidden_size, frames * 3 * tower.patch_size**2)
        tensors[f"{_PATCHES}video_embedder.weight"] = TensorInfo(shape, torch.bfloat16)
    return tensors


def layer_scales(tower: Tower | None) -> dict[str, TensorInfo]:
    """All-ones tensors that transformers' `save_pretrained` adds to the tower."""
    if tower is None:
        return {}
    blocks = (f"{_RADIO}model.blocks.{block}" for block in range(tower.num_hidden_layers))
    info = TensorInfo((tower.hidden_size,), torch.bfloat16)
    return {f"{block}.layer_scale{number}.lambda1": info for block in blocks for number in (1, 2)}


def other_spellings(tower: Tower | None) -> dict[str, TensorInfo]:
    """`save_pretrained` also moves one unused tensor."""
    summary = unused_tensors(tower).get("vision_model.summary_idxs")
    return {f"{_RADIO}summary_idxs": summary} if summary else {}
