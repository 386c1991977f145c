"""The RADIO vision encoder and the projector. A micro-batch's images are packed, each as a sequence of its own."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.data.packing import MicroBatch
from tunewright.kernels.attention import attend
from tunewright.kernels.elementwise import relu_squared
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Linear, RMSNorm, empty_parameter
from tunewright.models.nemotron_h.config import NemotronHConfig, VisionConfig

Grid = tuple[int, int]  # an image's height and width in patches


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
        self.weight, self.bias, self.eps = (
            empty_parameter(config.hidden_size),
            empty_parameter(config.hidden_size),
            config.layer_norm_eps,
        )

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
