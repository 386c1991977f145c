"""The Nemotron-H model: the shared backbone, with multi-token prediction and images."""

from functools import partial

import torch
from torch import Tensor, nn

from tunewright.data.packing import MicroBatch
from tunewright.data.vision import Vision
from tunewright.errors import ModelError
from tunewright.models.base import LoraTarget, Part
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Backbone, Linear
from tunewright.models.common.model import PackedModel
from tunewright.models.nemotron_h import parallelize, weights
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.nemotron_h.layers import Mtp, build_layer
from tunewright.models.nemotron_h.vision import Projector, Radio, images_of
from tunewright.weights import loading
from tunewright.weights.io import RandomWeights, TensorInfo, WeightSource
from tunewright.weights.loading import WeightSpec


class NemotronH(PackedModel):
    split = parallelize.split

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
        x, local = super().embed(ids, batch, context), context.local
        images = [one for one in images_of(batch) if one.positions[0] < local.stop and one.positions[-1] >= local.start]
        if not images:
            return x
        assert self.vision_encoder and self.projector
        patches = torch.cat([image.patches.to(self.device, non_blocking=True).to(self.dtype) for image in images])
        positions = torch.cat([image.positions for image in images]) - local.start
        inside = slice(*torch.searchsorted(positions, torch.tensor([0, len(x)])).tolist())
        positions = positions[inside].to(self.device)
        features = self.projector(self.vision_encoder(patches, [image.grid for image in images], context))
        return x.index_copy(0, positions, features[inside])

    def predict_ahead(self, ids: Tensor, hidden: Tensor, context: ForwardContext, depth: int) -> tuple[Tensor, ...]:
        outputs = []
        for ahead in range(1, depth + 1):
            assert self.mtp
            embedded = self.backbone.embeddings(context.sequences.ahead(ids, ahead)[context.local], self.dtype)
            hidden = self.mtp(embedded, hidden, context)
            outputs.append(hidden)
        return tuple(outputs)

    def checkpoint_name(self, path: str) -> str:
        return weights.hub_name(path, self.architecture)

    def lora_target(self, path: str, layer: Linear, part: Part, kind: str) -> LoraTarget:
        modules = weights.transformers_names(path, self.architecture)
        return LoraTarget(self.checkpoint_name(path), modules, part, kind, layer.weight.shape, "latent" not in path)

    def lora_targets(self) -> dict[LoraTarget, nn.Module]:
        targets = super().lora_targets()
        if self.vision_encoder and self.projector:
            parts: dict[Part, str] = {"tower": "vision_encoder.blocks", "projector": "projector"}
            for part, prefix in parts.items():
                for path, layer in self.get_submodule(prefix).named_modules(prefix=prefix):
                    if isinstance(layer, Linear):
                        targets[self.lora_target(path, layer, part, part)] = layer
        return targets

    def matmul_targets(self) -> dict[LoraTarget, nn.Module]:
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
        return {weight: parts.get(weight.owner, "language") for weight in super().trainable()}

    def hub_tensors(self) -> dict[str, TensorInfo]:
        """Return every tensor of this architecture's BF16 release."""
        return loading.expected_tensors(self.weight_specs()) | weights.unused_tensors(self.architecture.vision)

    def random_weights(self, seed: int, device: torch.device, std: float | None = None) -> WeightSource:
        return RandomWeights(self.hub_tensors(), partial(weights.draw, layers=self.layer_count, std=std), seed, device)

    def use(self, source: WeightSource, mtp: bool) -> None:
        vision = self.architecture.vision
        if not any("mtp." in name for name in source.tensors):  # transformers saves without it, but leaves the config
            self.mtp = None
        scales = weights.layer_scales(vision)
        optional = weights.unused_tensors(vision) | weights.moved_tensors(vision) | scales
        loading.verify_tensors(source, loading.expected_tensors(self.weight_specs()), optional)
        for name in scales.keys() & source.tensors.keys():
            if (source.read(name, torch.device("cpu")) != 1).any():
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
