"""Turning a vision model's images into tokens and tensors, with the checkpoint's own image processor."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from PIL.Image import Image
from PIL.Image import new as new_image
from torch import Tensor
from torch.nn import functional as F

from tunewright.config.spec import DataSpec
from tunewright.data.chat_template import single_template, with_image_parts
from tunewright.errors import DataError, ModelError, SpecError

Media = dict[str, Tensor]
_STATISTICS = {"image_mean": "norm_mean", "image_std": "norm_std"}  # the image processor's names, and the config's
_BUDGET = ("min_num_patches", "max_num_patches", "max_model_len")


class Vision(Protocol):
    """The image preprocessing of one model."""

    placeholder: str  # what the chat template writes for an image
    brackets: tuple[str, ...]  # the tokens around an image's own
    options: dict[str, Any]  # what the spec changes in the checkpoint's image processor

    def expand(self, text: str, ids: list[int], images: Sequence[Image]) -> list[int]:
        """Return the tokens of `text`, with each placeholder replaced by its image's tokens."""

    def media(self, text: str, ids: Tensor, images: Sequence[Image]) -> Media:
        """Return the tensors that the model needs beside the expanded `ids`."""

    def template_for_images(self, template: Any) -> Any:
        """Extend a chat template that takes only text so that it takes images, or return it unchanged."""


class ProcessorVision:
    """Uses a transformers `AutoProcessor`, for any model that has one."""

    def __init__(self, processor: Any, data: DataSpec) -> None:
        self._processor = processor
        self.options = set_processor_options(processor.image_processor, data.image_processor)
        self.placeholder = str(getattr(processor, "image_token", None) or processor.boi_token)
        self.brackets: tuple[str, ...] = ()
        if data.image_tokens and self._most_tokens() > data.image_tokens:
            self._shrink_to(data.image_tokens)

    def expand(self, text: str, ids: list[int], images: Sequence[Image]) -> list[int]:
        return self._process(text, images)["input_ids"][0].tolist()

    def media(self, text: str, ids: Tensor, images: Sequence[Image]) -> Media:
        media = self._process(text, images)
        made = media.pop("input_ids")
        if not torch.equal(made[0], ids[: made.shape[1]]):
            raise DataError("an image changed size after the data was checked")
        rest = (0, len(ids) - made.shape[1])  # `text` may be only the prompt, and the rest is then text
        media.pop("attention_mask", None)
        return {name: F.pad(x, rest) if x.shape == made.shape else x for name, x in media.items()}

    def template_for_images(self, template: Any) -> Any:
        return template

    def _most_tokens(self) -> int:
        """Count the tokens of a large square image and a large page, and return the greater."""
        probes = (self.expand(self.placeholder, [], [new_image("RGB", (width, 3000))]) for width in (3000, 2300))
        return max(Counter(ids).most_common(1)[0][1] for ids in probes)

    def _shrink_to(self, budget: int) -> None:
        """Search for a `size.longest_edge` that fits the budget. Some processors mean a side by it, others an area."""
        processor = self._processor.image_processor
        size = {key: value for key, value in dict(processor.size or {}).items() if value}

        def fits(edge: int) -> bool:
            chosen = {key: min(value, edge) for key, value in size.items()}
            self.options |= set_processor_options(processor, {"size": chosen})
            return self._most_tokens() <= budget

        edge = size.get("longest_edge", 0) // 2
        while edge >= 128 and not fits(edge):
            edge //= 2
        if edge < 128:
            raise SpecError(f"data.image_tokens={budget}, but this model needs {self._most_tokens()} for an image.")
        for step in (edge // 2, edge // 4, edge // 8):
            edge += step if fits(edge + step) else 0
        fits(edge)

    def _process(self, text: str, images: Sequence[Image]) -> Media:
        try:
            batch = self._processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise DataError(f"the model's processor refuses it: {error}") from None
        return dict(batch)


def set_processor_options(image_processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Set options on an image processor, check that it still works, and return them."""
    known = sorted(name for name in image_processor.valid_kwargs.__annotations__ if hasattr(image_processor, name))
    for name, value in options.items():
        if name not in known:
            raise SpecError(f"data.image_processor.{name} is unknown to this model. It has {', '.join(known)}.")
        if isinstance(usual := getattr(image_processor, name), int) and type(value) is not type(usual):
            raise SpecError(f"data.image_processor.{name}={value} should be a value like its default, {usual}.")
        setattr(image_processor, name, value)
    try:
        if options:
            image_processor(images=[new_image("RGB", (64, 48))])
    except Exception as error:  # a value of the wrong kind fails wherever it is first used
        raise SpecError(f"data.image_processor={dict(options)} does not suit the image processor: {error}") from None
    return dict(options)


# Nemotron-H


class NemotronVision:
    """Uses only the image processor, since transformers' full processor for this family needs an audio extractor."""

    placeholder = "<image>"
    brackets: tuple[str, ...] = ("<img>", "</img>")

    def __init__(self, folder: Path, tower: Tower, tokenizer: Any, data: DataSpec) -> None:
        kind = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor
        stored = any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))
        self._processor = kind.from_pretrained(folder) if stored else kind()
        self.options = set_processor_options(self._processor, data.image_processor)
        if data.image_tokens and 4 * data.image_tokens < (self._processor.max_num_patches or math.inf):
            # Enlarging a small image rounds up, so the minimum must stay well below the maximum.
            least = min(self._processor.min_num_patches, 2 * data.image_tokens)
            budget = {"max_num_patches": 4 * data.image_tokens, "min_num_patches": least}
            self.options |= set_processor_options(self._processor, budget)
        if (self._processor.patch_size, self._processor.downsample_ratio) != (tower.patch_size, 0.5):
            raise SpecError(
                f"This model's image processor needs patch_size={tower.patch_size} and downsample_ratio=0.5."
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

    def config_changes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `config.json` keys that make vLLM, which ignores the processor's files, prepare images alike."""
        processor, changes = self._processor, dict[str, Any]()
        least, in_context = processor.min_num_patches, 4 * (processor.max_model_len - 4)
        budget = {"min_num_patches": least, "max_num_patches": min(processor.max_num_patches or in_context, in_context)}
        stated = config["vision_config"].get("args") or {}
        if (stated or self.options.keys() & _BUDGET) and budget != {key: stated.get(key) for key in budget}:
            changes["vision_config"] = {"args": budget}
        return changes | {key: self.options[name] for name, key in _STATISTICS.items() if name in self.options}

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
