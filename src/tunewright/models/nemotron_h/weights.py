"""Nemotron-H's tensors: their names on the hub and in transformers, and their values for `model.init=random`."""

import math

import torch
from torch import Tensor

from tunewright.models.nemotron_h.config import NemotronHConfig, VisionConfig
from tunewright.weights.io import TensorInfo

_RADIO = "vision_model.radio_model."
_PATCHES = f"{_RADIO}model.patch_generator."
_RESIDUAL_OUTPUTS = ("out_proj.weight", "o_proj.weight", "down_proj.weight", "attn.proj.weight", "mlp.fc2.weight")


def hub_name(path: str, architecture: NemotronHConfig) -> str:
    """Return the hub's name for a path in our model."""
    language = "language_model." if architecture.vision else ""
    last_mtp_layer = len(architecture.language.mtp_layers) - 1
    prefixes = {
        "vision_encoder.blocks.": f"{_RADIO}model.blocks.",
        "vision_encoder.prefix": f"{_PATCHES}cls_token.token",
        "vision_encoder.": _PATCHES,
        "projector.encoder_norm": "vision_projector.vision_final_layernorm",
        "projector.layer_norm": "mlp1.0",
        "projector.linear_1": "mlp1.1",
        "projector.linear_2": "mlp1.3",
        "mtp.layers.": f"{language}mtp.layers.",
        "mtp.final_layernorm": f"{language}mtp.layers.{last_mtp_layer}.final_layernorm",
        "mtp.": f"{language}mtp.layers.0.",
        "": language,
    }
    return next(theirs + path.removeprefix(ours) for ours, theirs in prefixes.items() if path.startswith(ours))


def transformers_names(path: str, architecture: NemotronHConfig) -> tuple[str, ...]:
    """Return transformers' names for a linear layer. It has no MTP block, and splits the encoder's qkv in three."""
    if path.startswith("mtp."):
        return ()
    if path.startswith("projector."):
        return (f"multi_modal_{path}",)
    if path.startswith("vision_encoder."):
        name = path.replace("vision_encoder.blocks", "vision_model.encoder.layer").replace(
            "attn.proj", "attention.o_proj"
        )
        return tuple(name.replace("attn.qkv", f"attention.{p}_proj") for p in "qkv") if "qkv" in name else (name,)
    return (hub_name(path, architecture).replace("backbone.", "model."),)


def unused_tensors(vision: VisionConfig | None) -> dict[str, TensorInfo]:
    """Return the hub's tensors that no image or text needs. A checkpoint may lack them, and an export keeps them."""
    if vision is None:
        return {}
    tensors = {
        f"{_RADIO}input_conditioner.norm_mean": TensorInfo((3, 1, 1), torch.float32),
        f"{_RADIO}input_conditioner.norm_std": TensorInfo((3, 1, 1), torch.float32),
        "vision_model.summary_idxs": TensorInfo((len(vision.summary_idxs or (0, 1)),), torch.int64),
    }
    if frames := vision.video_temporal_patch_size:
        shape = (vision.hidden_size, frames * 3 * vision.patch_size**2)
        tensors[f"{_PATCHES}video_embedder.weight"] = TensorInfo(shape, torch.bfloat16)
    return tensors


def layer_scales(vision: VisionConfig | None) -> dict[str, TensorInfo]:
    """Return the all-ones tensors that transformers' `save_pretrained` adds to the vision encoder."""
    if vision is None:
        return {}
    blocks = (f"{_RADIO}model.blocks.{block}" for block in range(vision.num_hidden_layers))
    info = TensorInfo((vision.hidden_size,), torch.bfloat16)
    return {f"{block}.layer_scale{number}.lambda1": info for block in blocks for number in (1, 2)}


def moved_tensors(vision: VisionConfig | None) -> dict[str, TensorInfo]:
    """Return the one unused tensor that `save_pretrained` renames."""
    summary = unused_tensors(vision).get("vision_model.summary_idxs")
    return {f"{_RADIO}summary_idxs": summary} if summary else {}


def draw(name: str, info: TensorInfo, generator: torch.Generator, *, layers: int, std: float | None = None) -> Tensor:
    """Draw a random tensor that behaves like a trained one or, given `std`, one that pretraining starts from.

    A deep network that is drawn carelessly maps all tokens to nearly one vector, and its routers then send them all to
    the same few experts. Here the embeddings have unit size and the layers together add about as much. So tokens stay
    distinct, and every router spreads them unevenly over all its experts.
    """
    shape, device = info.shape, generator.device

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    def normal(deviation: float) -> Tensor:
        return torch.empty(shape, dtype=info.dtype, device=device).normal_(0, deviation, generator=generator)

    if name.endswith("summary_idxs"):
        return torch.arange(shape[0], device=device)
    if name.endswith("A_log"):
        return uniform(1, 16).log()
    if name.endswith("dt_bias"):  # the inverse of softplus, for steps from 0.001 to 0.1
        return uniform(math.log(1e-3), math.log(1e-1)).exp().expm1().log()
    if name.endswith(("bias", "norm_mean")):
        return torch.zeros(shape, device=device)
    if len(shape) == 1 or name.endswith("norm_std"):
        return torch.ones(shape, device=device)
    if std and name.endswith("conv1d.weight"):
        return uniform(-(shape[-1] ** -0.5), shape[-1] ** -0.5)
    if std:  # a layer adds to the residual stream once, where a transformer's adds twice
        return normal(std / math.sqrt(layers) if name.endswith(_RESIDUAL_OUTPUTS) else std)
    if name.endswith(("embeddings.weight", "cls_token.token")):
        return normal(1)
    if name.endswith("pos_embed"):  # a page is mostly blank, so only their positions tell its patches apart
        return normal(8)
    return normal((shape[-1] * (2 * layers if name.endswith(_RESIDUAL_OUTPUTS) else 1)) ** -0.5)
