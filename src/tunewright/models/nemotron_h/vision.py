"""Nemotron-H's images: their preprocessing, the RADIO vision encoder and the projector.

A micro-batch's images are packed together, each as a sequence of its own.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.config.spec import DataSpec
from tunewright.data.chat_template import single_template, with_image_parts
from tunewright.data.packing import MicroBatch
from tunewright.data.vision import Media, Vision, set_processor_options
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.kernels.attention import attend
from tunewright.kernels.elementwise import relu_squared
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Linear, RMSNorm, empty_parameter
from tunewright.models.nemotron_h.config import NemotronHConfig, VisionConfig

Grid = tuple[int, int]  # an image's height and width in patches
_STATISTICS = {"image_mean": "norm_mean", "image_std": "norm_std"}  # the image processor's names, and the config's
_BUDGET = ("min_num_patches", "max_num_patches", "max_model_len")


class ImagePatches(NamedTuple):
    patches: Tensor
    grid: Grid
    positions: Tensor  # of its tokens, in the micro-batch


def images_of(batch: MicroBatch) -> Iterator[ImagePatches]:
    for row, start in zip(batch.media, accumulate(batch.lengths, initial=0), strict=False):
        if row:
            grids = [(height, width) for height, width in row["image_grid_hw"].tolist()]
            patches = row["pixel_values"].split([height * width for height, width in grids])
            positions = (row["image_mask"].nonzero()[:, 0] + start).split([len(image) // 4 for image in patches])
            yield from map(ImagePatches, patches, grids, positions)


class LayerNorm(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.weight, self.bias = empty_parameter(config.hidden_size), empty_parameter(config.hidden_size)
        self.eps = config.layer_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class EncoderBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, int(config.hidden_size * config.mlp_ratio)
        self.heads = config.num_attention_heads
        self.norm1, self.norm2 = LayerNorm(config), LayerNorm(config)
        self.attn = nn.ModuleDict(
            {"qkv": Linear(width, 3 * width, bias=config.qkv_bias), "proj": Linear(width, width, bias=True)}
        )
        self.mlp = nn.ModuleDict({"fc1": Linear(width, inner, bias=True), "fc2": Linear(inner, width, bias=True)})

    def forward(self, x: Tensor, images: SequenceBoundaries) -> Tensor:
        q, k, v = self.attn["qkv"](self.norm1(x)).unflatten(-1, (3, self.heads, -1)).unbind(1)
        x = x + self.attn["proj"](attend(q, k, v, images, causal=False).flatten(1))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class Radio(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.side = config.max_img_size // config.patch_size
        self.embedder = Linear(3 * config.patch_size**2, config.hidden_size)
        self.pos_embed = empty_parameter(1, self.side**2, config.hidden_size)
        self.prefix = empty_parameter(config.num_cls_tokens + config.num_registers, config.hidden_size)
        self.blocks = nn.ModuleList(EncoderBlock(config) for _ in range(config.num_hidden_layers))

    def forward(self, patches: Tensor, grids: Sequence[Grid], context: ForwardContext) -> list[Tensor]:
        """Return each image's features, [height, width, channels]."""
        sizes = [height * width for height, width in grids]
        embedded = zip(self.embedder(patches).split(sizes), grids, strict=True)
        prefix = self.prefix.to(patches.dtype)
        x = torch.cat([torch.cat([prefix, image + self._positions(grid).to(image.dtype)]) for image, grid in embedded])
        images = SequenceBoundaries([len(prefix) + size for size in sizes], x.device)
        for block in self.blocks:  # four patches for each token make these too large to keep, even selectively
            x = context.run(block, x, images, recomputed_in="selective" if context.recompute == "selective" else "full")
        features = zip(x.split(images.lengths), grids, strict=True)
        return [image[len(prefix) :].unflatten(0, grid) for image, grid in features]

    def _positions(self, grid: Grid) -> Tensor:
        """Return the position embeddings: the table resized to a square of the longer side, and then cropped."""
        table = self.pos_embed.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2).float()
        square = F.interpolate(table, size=max(grid), mode="bilinear", align_corners=False)
        return square[0, :, : grid[0], : grid[1]].permute(1, 2, 0).flatten(0, 1)


class Projector(nn.Module):
    def __init__(self, architecture: NemotronHConfig, vision: VisionConfig) -> None:
        super().__init__()
        language, merged = architecture.language, 4 * vision.hidden_size
        # Megatron gives the encoder a final norm exactly when the language model has an MTP block.
        self.encoder_norm = LayerNorm(vision) if language.mtp_layers else nn.Identity()
        self.layer_norm = RMSNorm(merged, eps=1e-5)
        self.linear_1 = Linear(merged, architecture.projector_hidden_size)
        self.linear_2 = Linear(architecture.projector_hidden_size, language.hidden_size)

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        tokens = torch.cat([_merge_squares(self.encoder_norm(image)) for image in images])
        return self.linear_2(relu_squared(self.linear_1(self.layer_norm(tokens))))


def _merge_squares(image: Tensor) -> Tensor:
    """Make one token of each 2 x 2 square of patches, in reading order."""
    height, width, channels = image.shape
    return image.view(height // 2, 2, width // 2, 2, channels).transpose(1, 2).reshape(-1, 4 * channels)


class NemotronVision(Vision):
    """Uses only the image processor, since transformers' full processor for this family needs an audio extractor."""

    placeholder = "<image>"
    brackets = ("<img>", "</img>")
    loading_code = "nemotron"
    token_id: int

    def __init__(self, folder: Path, config: VisionConfig, tokenizer: Any, data: DataSpec) -> None:
        kind = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor
        stored = any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))
        self._processor = kind.from_pretrained(folder) if stored else kind()
        self.options = set_processor_options(self._processor, data.image_processor)
        if data.image_tokens and 4 * data.image_tokens < (self._processor.max_num_patches or math.inf):
            # Enlarging a small image rounds up, so the minimum must stay well below the maximum.
            least = min(self._processor.min_num_patches, 2 * data.image_tokens)
            budget = {"max_num_patches": 4 * data.image_tokens, "min_num_patches": least}
            self.options |= set_processor_options(self._processor, budget)
        if (self._processor.patch_size, self._processor.downsample_ratio) != (config.patch_size, 0.5):
            raise SpecError(
                f"This model's image processor needs patch_size={config.patch_size} and downsample_ratio=0.5."
            )
        vocabulary, tokens = tokenizer.get_vocab(), (self.placeholder, *self.brackets)
        if missing := [token for token in tokens if token not in vocabulary]:
            raise ModelError(f"The tokenizer in {folder} lacks the image tokens {', '.join(missing)}.")
        self.token_id, self._open, self._close = (vocabulary[token] for token in tokens)

    def expand(self, text: str, ids: list[int], images: Sequence[Image]) -> list[int]:
        patches = (self._patches(image, len(images)) for image in images)
        expanded: list[int] = []
        for token in ids:
            if token == self.token_id:
                expanded += [self._open, *[token] * (next(patches) // 4), self._close]
            else:
                expanded.append(token)
        return expanded

    def media(self, text: str, ids: Tensor, images: Sequence[Image]) -> Media:
        media = dict(self._processor(images=list(images), return_tensors="pt")) | {"image_mask": ids == self.token_id}
        if len(media["pixel_values"]) != 4 * media["image_mask"].sum():
            raise DataError("an image changed size after the data was checked")
        return media

    def template_for_images(self, template: Any) -> Any:
        return with_image_parts(single_template(template))

    def config_changes(self, config: Mapping[str, Any], *, is_debug_model: bool = False) -> dict[str, Any]:
        """Return the `config.json` keys that make vLLM, which ignores the processor's files, prepare images alike."""
        processor, changes = self._processor, dict[str, Any]()
        least, in_context = processor.min_num_patches, 4 * (processor.max_model_len - 4)
        budget = {"min_num_patches": least, "max_num_patches": min(processor.max_num_patches or in_context, in_context)}
        stated = config["vision_config"].get("args") or {}
        if (stated or self.options.keys() & _BUDGET) and budget != {key: stated.get(key) for key in budget}:
            changes["vision_config"] = {"args": budget}
        if is_debug_model:  # whose tokenizer is not the one that its config was written for
            changes["image_token_id" if "image_token_id" in config else "img_context_token_id"] = self.token_id
        return changes | {key: self.options[name] for name, key in _STATISTICS.items() if name in self.options}

    def vllm_flags(self, config: Mapping[str, Any]) -> list[str]:
        changes = self.config_changes(config)
        return ["--hf-overrides", json.dumps(changes)] if changes else []

    def unknown_to_vllm(self) -> list[str]:
        """Return the options that change the pixels but that `config.json` cannot express."""
        usual, others = type(self._processor)(), self.options.keys() - {*_BUDGET, *_STATISTICS, "do_convert_rgb"}
        context = self.options.get("max_model_len")
        if context is not None and 4 * (context - 4) < self._processor.max_num_patches:
            others.add("max_model_len")  # each image's budget then depends on their number
        return sorted(name for name in others if self.options[name] != getattr(usual, name))

    def _patches(self, image: Image, among: int) -> int:
        with suppress(ZeroDivisionError):
            if count := self._processor.get_number_of_image_patches(image.height, image.width, {}, among):
                return count
        raise DataError(f"an image of {image.width} by {image.height} pixels is too thin for the model's grid")
