"""The Nemotron-H model: the shared backbone, with multi-token prediction, images and the hub's names for tensors."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from tunewright.data.encoder import Vision
from tunewright.data.packing import MicroBatch
from tunewright.errors import ModelError
from tunewright.kernels.backend import send
from tunewright.models.base import LoraTarget, Part
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Backbone, Linear
from tunewright.models.common.model import PackedModel
from tunewright.models.nemotron_h import parallelize
from tunewright.models.nemotron_h.config import VisionConfig
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.nemotron_h.layers import Mtp, build_layer
from tunewright.models.nemotron_h.vision import Projector, Radio, images_of
from tunewright.weights import loading
from tunewright.weights.io import TensorInfo, WeightSource
from tunewright.weights.loading import WeightSpec

_RADIO = "vision_model.radio_model."
_PATCHES = f"{_RADIO}model.patch_generator."
_VIDEO_EMBEDDER = f"{_PATCHES}video_embedder.weight"
_RESIDUAL_OUTPUTS = ("out_proj.weight", "o_proj.weight", "down_proj.weight", "attn.proj.weight", "mlp.fc2.weight")


class NemotronH(PackedModel):
    split = parallelize.split
    shares_prefixes = True

    def __init__(self, family: NemotronHFamily) -> None:
        config, vision = family.architecture.language, family.architecture.vision
        layers = (build_layer(config, kind) for kind in config.layers)
        super().__init__(family, Backbone(config.vocab_size, config.hidden_size, layers, config.layer_norm_epsilon))
        self.architecture = family.architecture
        self.mtp = Mtp(config) if config.mtp_layers else None
        self.vision_encoder = Radio(vision) if vision else None
        self.projector = Projector(self.architecture, vision) if vision else None
        self.least_tokens_per_rank = config.conv_kernel  # for the next rank's convolution to look back on

    def embed(self, ids: Tensor, batch: MicroBatch, context: ForwardContext) -> Tensor:
        """Return the embeddings of this process's tokens, with the images' features in place of their tokens."""
        x = super().embed(ids, batch, context)
        if not any(batch.media):
            return x
        places = batch.tree.first_places(context.local)
        if not (images := [one for one in images_of(batch) if places[one.positions.numpy()].max() >= 0]):
            return x
        assert self.vision_encoder and self.projector
        patches = [image.patches.to(self.device, non_blocking=True).to(self.dtype) for image in images]
        places = places[np.concatenate([image.positions.numpy() for image in images])]
        inside = np.flatnonzero(places >= 0)  # the rest of an image may be in another process or a shared prefix
        rows, positions = (send(torch.from_numpy(index), self.device) for index in (inside, places[inside]))
        features = self.projector(self.vision_encoder(patches, [image.grid for image in images], context))
        return x.index_copy(0, positions, features if len(rows) == len(features) else features[rows])

    def predict_ahead(
        self, batch: MicroBatch, hidden: Tensor, context: ForwardContext, depth: int
    ) -> tuple[Tensor, ...]:
        outputs = []
        for ahead in range(1, depth + 1):
            assert self.mtp
            embedded = self.embeddings(send(batch.computed_ids(ahead)[context.local], self.device)).to(self.dtype)
            hidden = self.mtp(embedded, hidden, context)
            outputs.append(hidden)
        return tuple(outputs)

    def checkpoint_name(self, path: str) -> str:
        language = "language_model." if self.architecture.vision else ""
        last_mtp_layer = len(self.architecture.language.mtp_layers) - 1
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

    def lora_target(self, path: str, layer: Linear, part: Part, kind: str) -> LoraTarget:
        modules = self._transformers_names(path)
        return LoraTarget(self.checkpoint_name(path), modules, part, kind, layer.weight.shape, "latent" not in path)

    def _transformers_names(self, path: str) -> tuple[str, ...]:
        """Return transformers' names for a linear layer. It has no MTP block, and splits the encoder's qkv in three."""
        if path.startswith("mtp."):
            return ()
        if path.startswith("projector."):
            return (f"multi_modal_{path}",)
        if path.startswith("vision_encoder."):
            name = path.replace("vision_encoder.blocks", "vision_model.encoder.layer")
            name = name.replace("attn.proj", "attention.o_proj")
            return tuple(name.replace("attn.qkv", f"attention.{p}_proj") for p in "qkv") if "qkv" in name else (name,)
        return (self.checkpoint_name(path).replace("backbone.", "model."),)

    def lora_targets(self) -> dict[LoraTarget, nn.Module]:
        targets = super().lora_targets()
        if self.vision_encoder and self.projector:
            parts: dict[Part, str] = {"tower": "vision_encoder.blocks", "projector": "projector"}
            for part, prefix in parts.items():
                for path, layer in self.get_submodule(prefix).named_modules(prefix=prefix):
                    if isinstance(layer, Linear):
                        targets[self.lora_target(path, layer, part, part)] = layer
        return targets

    def matmul_targets(self) -> dict[LoraTarget, Linear]:
        targets = super().matmul_targets()
        if self.mtp:
            targets[self.lora_target("mtp.eh_proj", self.mtp.eh_proj, "mtp", "other")] = self.mtp.eh_proj
        return targets

    def trainable(self) -> dict[WeightSpec, Part]:
        others: dict[Part, nn.Module | None] = {
            "mtp": self.mtp,
            "tower": self.vision_encoder,
            "projector": self.projector,
        }
        parts = {inner: part for part, outer in others.items() if outer for inner in outer.modules()}
        if self.projector:
            parts[self.projector.encoder_norm] = "tower"
        if self.vision_encoder:
            parts[self.vision_encoder.embedder] = "image_embedder"
            if self.vision_encoder.video_embedder:
                parts[self.vision_encoder.video_embedder] = "video_embedder"
        return {weight: parts.get(weight.owner, "language") for weight in super().trainable()}

    def hub_tensors(self) -> dict[str, TensorInfo]:
        vision = self.architecture.vision
        return self._needed_tensors() | (_optional_tensors(vision) if vision else {})

    def _needed_tensors(self) -> dict[str, TensorInfo]:
        return {name: info for name, info in super().hub_tensors().items() if name != _VIDEO_EMBEDDER}

    def draw(self, name: str, info: TensorInfo, generator: torch.Generator, *, std: float | None) -> Tensor:
        """Draw a random tensor that behaves like a trained one or, given `std`, one that pretraining starts from.

        A deep network that is drawn carelessly maps all tokens to nearly one vector, and its routers then send them all
        to the same few experts. Here the embeddings have unit size and the layers together add about as much. So tokens
        stay distinct, and every router spreads them unevenly over all its experts.
        """
        shape, device, layers = info.shape, generator.device, self.layer_count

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

    def use(self, source: WeightSource, mtp: bool) -> None:
        vision = self.architecture.vision
        if not any("mtp." in name for name in source.tensors):  # transformers saves without it, but leaves the config
            self.mtp = None
        if self.vision_encoder and _VIDEO_EMBEDDER not in source.tensors:
            self.vision_encoder.video_embedder = None
        optional = _optional_tensors(vision) | _saved_by_transformers(vision) if vision else {}
        loading.verify_tensors(source, self._needed_tensors(), optional)
        for name in optional.keys() & source.tensors.keys():
            if "layer_scale" in name and (source.read(name, torch.device("cpu")) != 1).any():
                raise ModelError(f"{name} is not all ones, and the RADIO vision encoder has no layer scale.")
        self.source, self.has_mtp = source, mtp and self.mtp is not None
        if not self.has_mtp:
            self.mtp = None

    def check_tokenizer(self, vision: Vision | None) -> None:
        stated = self.architecture.image_token_id
        if vision and stated not in (None, vision.token_id):
            raise ModelError(
                f"config.json gives <image> the id {stated}, but the tokenizer gives it {vision.token_id}."
            )


def _optional_tensors(vision: VisionConfig) -> dict[str, TensorInfo]:
    """Return the hub's tensors that no image or text needs. A checkpoint may lack them, and an export keeps them."""
    tensors = {
        f"{_RADIO}input_conditioner.norm_mean": TensorInfo((3, 1, 1), torch.float32),
        f"{_RADIO}input_conditioner.norm_std": TensorInfo((3, 1, 1), torch.float32),
        "vision_model.summary_idxs": TensorInfo((len(vision.summary_idxs or (0, 1)),), torch.int64),
    }
    if frames := vision.video_temporal_patch_size:
        shape = (vision.hidden_size, frames * 3 * vision.patch_size**2)
        tensors[_VIDEO_EMBEDDER] = TensorInfo(shape, torch.bfloat16)
    return tensors


def _saved_by_transformers(vision: VisionConfig) -> dict[str, TensorInfo]:
    """Return what `save_pretrained` adds to the vision encoder: layer scales of all ones, and one renamed tensor."""
    blocks = (f"{_RADIO}model.blocks.{block}" for block in range(vision.num_hidden_layers))
    info = TensorInfo((vision.hidden_size,), torch.bfloat16)
    scales = {f"{block}.layer_scale{number}.lambda1": info for block in blocks for number in (1, 2)}
    return scales | {f"{_RADIO}summary_idxs": _optional_tensors(vision)["vision_model.summary_idxs"]}
