"""Turning a vision model's images into tokens and tensors, with the checkpoint's own image processor."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from PIL.Image import new as new_image
from torch import Tensor
from torch.nn import functional as F

from tunewright.config.spec import DataSpec
from tunewright.data.videos import Video
from tunewright.errors import DataError, SpecError

Media = dict[str, Tensor]


class Vision(ABC):
    """The image preprocessing of one model. If it has a `video_placeholder`, a row's images may include videos."""

    placeholder: str  # what the chat template writes for an image
    video_placeholder: str | None = None  # and for a video, if the model takes any
    token_id: int | None = None  # of an image's tokens, if they are all the same and known
    brackets: tuple[str, ...] = ()  # the tokens around an image's own
    loading_code = "processor"  # the branch of the model card's code that prepares its images
    options: dict[str, Any]  # what the spec changes in the checkpoint's image processor

    @abstractmethod
    def expand(self, text: str, ids: list[int], images: Sequence[Image | Video]) -> list[int]:
        """Return the tokens of `text`, with each placeholder replaced by its image's tokens."""

    @abstractmethod
    def media(self, text: str, ids: Tensor, images: Sequence[Image | Video]) -> Media:
        """Return the tensors that the model needs beside the expanded `ids`."""

    def template_for_images(self, template: Any) -> Any:
        """Extend a chat template that takes only text so that it takes images, or return it unchanged."""
        return template

    def config_changes(self, config: Mapping[str, Any], *, is_debug_model: bool = False) -> dict[str, Any]:
        """Return the keys that a merged model's `config.json` needs, for its images to be prepared alike."""
        return {}

    def video_options(self) -> dict[str, Any]:
        """Return the settings of the video processor, if the spec has `data.video_frames`, for an export to carry."""
        return {}

    def vllm_flags(self, config: Mapping[str, Any]) -> list[str]:
        """Return the flags that make vLLM prepare images alike when it serves an adapter."""
        return ["--mm-processor-kwargs", json.dumps(self.options)] if self.options else []

    def unknown_to_vllm(self) -> list[str]:
        """Return the options that change the pixels, but that vLLM cannot be told."""
        return []


class ProcessorVision(Vision):
    """Uses a transformers `AutoProcessor`, for any model that has one."""

    def __init__(self, processor: Any, data: DataSpec) -> None:
        self._processor = processor
        self.options = set_processor_options(processor.image_processor, data.image_processor)
        self.placeholder = str(getattr(processor, "image_token", None) or processor.boi_token)
        if data.image_tokens and self._most_tokens() > data.image_tokens:
            self._shrink_to(data.image_tokens)

    def expand(self, text: str, ids: list[int], images: Sequence[Image | Video]) -> list[int]:
        return self._process(text, images)["input_ids"][0].tolist()

    def media(self, text: str, ids: Tensor, images: Sequence[Image | Video]) -> Media:
        media = self._process(text, images)
        made = media.pop("input_ids")
        if not torch.equal(made[0], ids[: made.shape[1]]):
            raise DataError("an image changed size after the data was checked")
        rest = (0, len(ids) - made.shape[1])  # `text` may be only the prompt, and the rest is then text
        media.pop("attention_mask", None)
        return {name: F.pad(x, rest) if x.shape == made.shape else x for name, x in media.items()}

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

    def _process(self, text: str, images: Sequence[Image | Video]) -> Media:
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
