"""Nemotron-H's images and videos: their preprocessing, the RADIO vision encoder and the projector.

A micro-batch's images are packed together, each as a sequence of its own. A video is a series of tubelets, each of
which stacks two frames. Apart from having an embedder of its own, a tubelet is encoded as an image is.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.config.spec import DataSpec
from tunewright.data.chat_template import single_template, with_image_parts
from tunewright.data.encoder import Media, Vision, set_processor_options
from tunewright.data.packing import MicroBatch
from tunewright.data.videos import Video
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
_VIDEO_SIZE = ("video_target_num_patches", "video_maintain_aspect_ratio")
_MEDIA_KEYS = (("pixel_values", "image_grid_hw", "image_mask"), ("video_patches", "video_grid_hw", "video_mask"))


class ImagePatches(NamedTuple):
    patches: Tensor
    grid: Grid
    positions: Tensor  # of its tokens, in the micro-batch


def images_of(batch: MicroBatch) -> Iterator[ImagePatches]:
    """Yield all of a micro-batch's images, and then all of its tubelets."""
    for pixels, grid, mask in _MEDIA_KEYS:
        for row, start in zip(batch.media, accumulate(batch.lengths, initial=0), strict=False):
            if pixels in row:
                grids = [(height, width) for height, width in row[grid].tolist()]
                patches = row[pixels].split([height * width for height, width in grids])
                positions = (row[mask].nonzero()[:, 0] + start).split([len(image) // 4 for image in patches])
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
        frames = config.video_temporal_patch_size
        self.video_embedder = Linear(frames * self.embedder.inputs, config.hidden_size) if frames else None
        self.pos_embed = empty_parameter(1, self.side**2, config.hidden_size)
        self.prefix = empty_parameter(config.num_cls_tokens + config.num_registers, config.hidden_size)
        self.blocks = nn.ModuleList(EncoderBlock(config) for _ in range(config.num_hidden_layers))

    def forward(self, patches: Sequence[Tensor], grids: Sequence[Grid], context: ForwardContext) -> list[Tensor]:
        """Return the features of each image or tubelet, [height, width, channels]."""
        sizes = [height * width for height, width in grids]
        alike = (self._embed(torch.cat(list(some))) for _, some in groupby(patches, key=lambda one: one.shape[1]))
        embedded = zip(torch.cat(list(alike)).split(sizes), grids, strict=True)
        prefix = self.prefix.to(patches[0].dtype)
        x = torch.cat([torch.cat([prefix, image + self._positions(grid).to(image.dtype)]) for image, grid in embedded])
        images = SequenceBoundaries([len(prefix) + size for size in sizes], x.device)
        for block in self.blocks:  # four patches for each token make these too large to keep, even selectively
            x = context.run(block, x, images, recomputed_in="selective" if context.recompute == "selective" else "full")
        features = zip(x.split(images.lengths), grids, strict=True)
        return [image[len(prefix) :].unflatten(0, grid) for image, grid in features]

    def _embed(self, patches: Tensor) -> Tensor:
        if patches.shape[1] == self.embedder.inputs:
            return self.embedder(patches)
        if not self.video_embedder:
            raise ModelError("The checkpoint has no video_embedder.weight, so it takes no video. Give it images.")
        return self.video_embedder(patches)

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
    """Uses the image and video processors alone, since transformers' full processor needs an audio extractor."""

    placeholder = "<image>"
    brackets = ("<img>", "</img>")
    loading_code = "nemotron"
    token_id: int

    def __init__(self, folder: Path, config: VisionConfig, tokenizer: Any, data: DataSpec) -> None:
        kind = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor
        stored = any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))
        self._folder, self._config, self._tokenizer, self._data = folder, config, tokenizer, data
        self.video_placeholder = "<video>" if (config.video_temporal_patch_size or 0) > 1 else None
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

    def expand(self, text: str, ids: list[int], images: Sequence[Image | Video]) -> list[int]:
        among, patches, captions = sum(isinstance(one, Image) for one in images), list[int](), list[str]()
        for one in _in_order(text, images):
            if isinstance(one, Video):
                labels = self._labels(one)
                width, height = self._video_processor._compute_target_patches(*reversed(one.outline.size))
                patches += [width * height] * len(labels)
                captions.append("\n".join(label + self.placeholder for label in labels))
            else:
                patches.append(self._patches(one, among))
        if captions:  # <video> is no token, so the text that takes its place is tokenized together with the rest
            text = re.sub("<video>", lambda _: captions.pop(0), text)
            ids = self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        expanded, counts = list[int](), iter(patches)
        for token in ids:
            if token == self.token_id:
                expanded += [self._open, *[token] * (next(counts) // 4), self._close]
            else:
                expanded.append(token)
        return expanded

    def media(self, text: str, ids: Tensor, images: Sequence[Image | Video]) -> Media:
        stills = [one for one in images if isinstance(one, Image)]
        media = dict(self._processor(images=stills, return_tensors="pt")) if stills else {}
        sizes = iter(media["image_grid_hw"].prod(1).tolist() if stills else ())
        tubelets, in_video = list[Tensor](), list[bool]()  # the latter for each image token
        for one in _in_order(text, images):
            own = list(self._tubelets(one)) if isinstance(one, Video) else []
            in_video += [bool(own)] * ((sum(x.shape[0] * x.shape[1] for x in own) or next(sizes)) // 4)
            tubelets += own
        if len(in_video) != (mask := ids == self.token_id).sum():
            raise DataError(f"{'a video' if tubelets else 'an image'} changed size after the data was checked")
        if tubelets:
            media["video_patches"] = torch.cat([x.flatten(0, 1) for x in tubelets])
            media["video_grid_hw"] = torch.tensor([x.shape[:2] for x in tubelets])
            media["video_mask"] = mask.masked_scatter(mask, torch.tensor(in_video))
            mask &= ~media["video_mask"]
        return media | ({"image_mask": mask} if stills else {})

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
        if video := self.video_options():
            changes["vision_config"] = changes.get("vision_config", {}) | {key: video[key] for key in _VIDEO_SIZE}
            changes["video_pruning_rate"] = 0.0  # transformers would otherwise drop tokens that training kept
        if is_debug_model:  # whose tokenizer is not the one that its config was written for
            changes["image_token_id" if "image_token_id" in config else "img_context_token_id"] = self.token_id
        return changes | {key: self.options[name] for name, key in _STATISTICS.items() if name in self.options}

    def video_options(self) -> dict[str, Any]:
        names = (*_VIDEO_SIZE, *_STATISTICS.values(), "patch_size", "temporal_patch_size")
        return {name: getattr(self._video_processor, name) for name in names} if self._data.video_frames else {}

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

    @cached_property
    def _video_processor(self) -> Any:
        """The checkpoint's own, within `data.image_tokens`. It normalizes as for images, unless it has its own way."""
        kind = transformers.NemotronH_Omni_Reasoning_V3VideoProcessor
        try:
            processor = kind.from_pretrained(self._folder)
        except OSError:  # the folder has no settings for it
            processor = kind()
        for name, key in _STATISTICS.items():
            own = name not in self.options and getattr(processor, key)
            setattr(processor, key, list(own or getattr(self._processor, name)))
        processor.patch_size, processor.downsample_ratio = self._config.patch_size, 0.5
        processor.temporal_patch_size = self._config.video_temporal_patch_size
        if self._data.image_tokens:
            processor.video_target_num_patches = min(processor.video_target_num_patches, 4 * self._data.image_tokens)
        return processor

    def _labels(self, video: Video) -> list[str]:
        """Return the text before each tubelet. As in the model's training, a steady frame lasts whole milliseconds."""
        (numbers, seconds, rate, _), size = video.outline, self._video_processor.temporal_patch_size
        times = [number * int(1000 / rate) / 1000 for number in numbers] if rate else seconds
        said = [f"frame {place} sampled at {time:.2f} seconds" for place, time in enumerate(times, start=1)]
        return [" and ".join(said[start : start + size]).capitalize() + ": " for start in range(0, len(said), size)]

    def _tubelets(self, video: Video) -> Iterator[Tensor]:
        """Yield the patches of each tubelet, [height, width, values]. Only its frames are held at full size."""
        processor, frames, side = self._video_processor, video.frames(), self._config.patch_size
        while stacked := [np.array(frame.image) for frame in islice(frames, processor.temporal_patch_size)]:
            made = processor(videos=[np.stack(stacked)], do_sample_frames=False, input_data_format="channels_last")
            pixels = made["pixel_values_videos"][0, 0]
            yield pixels.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).flatten(2)


def _in_order(text: str, images: Sequence[Image | Video]) -> Sequence[Image | Video]:
    """Order images and videos as their tags are in the text, since a chat template may put one kind first."""
    if not (videos := [one for one in images if isinstance(one, Video)]):
        return images
    stills = [one for one in images if isinstance(one, Image)]
    return [videos.pop(0) if tag == "<video>" else stills.pop(0) for tag in re.findall("<video>|<image>", text)]
