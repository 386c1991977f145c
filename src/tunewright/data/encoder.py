"""Encoding a conversation as token ids and a loss mask, with a checkpoint's tokenizer, template and image processor."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL.Image import Image
from PIL.Image import new as new_image
from tokenizers import normalizers
from torch import Tensor
from torch.nn import functional as F

from tunewright.config.hub import check_inert, read_json
from tunewright.config.spec import DataSpec
from tunewright.data import chat_template
from tunewright.data.chat_template import ESCAPE, PLAIN_TEMPLATE, ChatTemplate, TurnFormat, single_template
from tunewright.data.columns import PromptTemplate
from tunewright.data.conversation import Conversation
from tunewright.data.files import describe_line
from tunewright.data.images import is_video, open_images, pixel_digest, sized_digest
from tunewright.data.report import TooLong
from tunewright.data.sandbox import Sandbox
from tunewright.data.schemas import PlainText
from tunewright.data.supervision import RenderedTurn, TurnRenderer
from tunewright.data.videos import Video
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.registry import Family, read_family

Media = dict[str, Tensor]

Ids = NDArray[np.int32]

MAX_TEXT = 4_000_000  # characters of plain text in a row
_CHARACTERS_PER_TOKEN = 64  # no real text comes near this
_MANY_TURNS = 64  # each turn's prompt is rendered, so a longer row's length is checked first
_NO_VIDEO = "Tunewright reads video only for Nemotron's vision models, such as Super VL"
_FILES = ("config.json", "*_config.json", "token*", "*token*.json", "vocab*", "merges*", "chat_template*", "*/*.jinja")


@dataclass(frozen=True, eq=False)
class Example:
    """An encoded row. Pixels are not kept: `Encoder.media` reads them when its micro-batch is built."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]  # true where the token is a target
    line: int = 0
    images: tuple[str, ...] = ()  # the locations of its images and videos
    image_digest: str = ""
    text: str = ""  # kept only beside images, for processors that need it
    learns_from_images: bool = False
    notes: frozenset[str] = frozenset()
    rejected: "Example | None" = None  # if this is the chosen answer of a preference pair
    file: str = ""  # which `line` is in, if the data has several
    earlier: "tuple[Example, ...]" = ()  # for turns that the template rewrites once they are history
    scoring: Mapping[str, Any] | None = None  # if this is a prompt to sample from: what rewards need of its row
    routes: tuple[NDArray[np.int16], ...] = ()  # if it was sampled: its tokens' experts, as in `Completion.routes`

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def origin(self) -> str:
        return describe_line(self.line, self.file)

    @property
    def embedders(self) -> set[str]:
        """The vision encoder's input layers that it trains, as `Part` names them."""
        return {
            "video_embedder" if is_video(one) else "image_embedder" for one in self.images if self.learns_from_images
        }


def flatten_examples(rows: Iterable[Example]) -> Iterator[Example]:
    """Yield every sequence to train on: each row's earlier turns, the row itself, and any rejected answer."""
    return (one for row in rows for one in (*row.earlier, row, row.rejected) if one is not None)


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


class Encoder:
    """Turns parsed rows into examples, and prompts into tokens, for the checkpoint in a folder."""

    def __init__(self, folder: Path, data: DataSpec, today: date | None = None) -> None:
        family = read_family(folder)
        self.data = data
        self.files = sorted({file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()})
        self.context = family.context_length
        self.max_length = min(data.max_length, self.context or data.max_length)
        cause = "data.max_length" if self.max_length == data.max_length else "model context"
        self.limit = f"{self.max_length} ({cause})"  # for messages
        self.tokenizer, self.vision, template = _load_processors(folder, family, data)
        self.takes_video = bool(self.vision and self.vision.video_placeholder)
        if data.video_frames and not self.takes_video:
            raise SpecError(f"data.video_frames is set, but {_NO_VIDEO}.")
        if not template and (folder / "chat_template.json").exists():
            template = read_json(folder / "chat_template.json").get("chat_template")

        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()  # a tokenizer's file may ask for these
        backend.no_padding()
        unescape = normalizers.Replace(ESCAPE, "")
        backend.normalizer = normalizers.Sequence([unescape, *filter(None, [backend.normalizer])])
        self._open_template(template or self.tokenizer.chat_template, today or date.today())
        added = self.tokenizer.get_added_vocab()
        try:
            self.format = TurnFormat(self.template, added, _declared_stops(folder, self.tokenizer), data.template_args)
            self._renderer = TurnRenderer(self.template, self.format)
            self.framing = self._renderer.framing
        except DataError as error:
            what = "data.system, a question and its answer" if data.system else "a question and its answer"
            raise ModelError(f"The model's chat template cannot render {what}: {error}.") from None
        self.stop_ids = frozenset(added[token] for token in self.format.stop_tokens)

    def _open_template(self, stock: Any, today: date) -> None:
        """Choose the chat template and write the settings into it. `stock` is the checkpoint's own."""
        data = self.data
        opened = partial(ChatTemplate, self.tokenizer, today=today, sandbox=Sandbox() if data.confined else None)
        source = chat_template.template_text(data.template) or stock or PLAIN_TEMPLATE
        is_one = isinstance(source, str) or "default" in source
        self.given_template = single_template(source) if is_one else None  # before anything is added to it
        if stock and not isinstance(stock, str) and "default" in stock:
            source = stock if source == single_template(stock) else source
        self.template = opened(source)
        self.has_plain_template = source == PLAIN_TEMPLATE
        if self.vision and not self.template.takes_parts:
            source = self.vision.template_for_images(source)
        if data.system:
            source = chat_template.with_system(single_template(source), data.system, not self.template.takes_text)
        if data.prompt_template:
            joining = PromptTemplate.parse(data.prompt_template)
            beginning = self.decode(self._with_bos(np.zeros(0, np.int32)).tolist())
            source = chat_template.with_prompt_template(single_template(source), joining, beginning)
        if data.template_args:
            source = chat_template.with_defaults(single_template(source), data.template_args)
        self.own_template: str | None = None if source == stock else source  # None if it is unchanged
        if source != self.template.text:
            self.template = opened(source)

    @property
    def settings(self) -> list[Any]:
        """The settings that, together with `files`, decide how a row is encoded."""
        others = {"path", "validation", "packing", "format", "max_skipped", "template"}
        return [self.data.model_dump(mode="json", exclude=others), self.own_template, self.template.day]

    def encode(self, conversation: Conversation | PlainText, line: int = 0, file: str = "") -> Example:
        """Encode a row for training, whatever its length.

        Each trained turn follows exactly the tokens that a server sends for it, and carries loss through its stop
        token. Turns share one example wherever that allows.
        """
        if isinstance(conversation, PlainText):
            return replace(self._encode_text(conversation), line=line, file=file)
        if not conversation.trained:
            raise DataError("no assistant turn to learn from")
        if conversation.plain:
            prompt, completion = (message["content"] for message in conversation.messages)
            return replace(self._encode_plain(prompt, completion), line=line, file=file)
        if len(conversation.messages) > max(self.max_length, 4096):
            raise DataError(f"{len(conversation.messages):,} messages, far over the token limit of {self.limit}")
        conversation = self._prepared(conversation)
        whole = self._renderer.whole(conversation)
        self._check_size(whole)
        if len(conversation.trained) > _MANY_TURNS and not self.data.truncate:
            self.check_length(len(self._ids(whole)))
        if conversation.images:
            self._check_placeholders(whole, [*map(is_video, conversation.images)])
        images, drafts = open_images(conversation.images, self.data.video_frames), list[_Draft]()
        for turn in self._renderer.turns(conversation, whole):
            self._check_size(text := turn.prompt + turn.completion)
            if not any(self._add_turn(turn, draft) for draft in drafts):
                shared = not drafts and whole.startswith(text)
                draft = self._draft(whole, images) if shared else self._draft(text, images[: turn.images])
                drafts.append(draft if self._add_turn(turn, draft) else self._split_draft(turn, images[: turn.images]))
        last, *earlier = (draft.example(conversation, line, file) for draft in drafts)
        notes = ["the chat template rewrites earlier turns, so those are trained as separate examples"] * bool(earlier)
        if conversation.tools and whole == self._renderer.whole(replace(conversation, tools=None)):
            notes.append("the chat template leaves out the tool definitions")
        return replace(last, earlier=tuple(reversed(earlier)), notes=frozenset(notes))

    def encode_prompt(self, conversation: Conversation, arguments: Mapping[str, Any] | None = None) -> Example:
        """Encode the prompt for generating the next assistant turn. `arguments` override the template's defaults."""
        if conversation.plain:
            ids = self._with_bos(self._ids(text := conversation.messages[0]["content"]))
            return Example(ids, np.zeros(len(ids), bool), text=text)
        conversation = self._prepared(conversation)
        text = self.template.serving_prompt(conversation.messages, conversation.tools, arguments or {})
        images = open_images(conversation.images, self.data.video_frames)
        ids, digest = self._expanded(text, self._ids(text), images), sized_digest(images) if images else ""
        return Example(ids, np.zeros(len(ids), bool), images=conversation.images, image_digest=digest, text=text)

    def check_length(self, tokens: int, images: Sequence[str] = ()) -> None:
        if tokens > self.max_length:
            remedy = "; data.image_tokens makes images smaller" if images else ""
            remedy += ", and data.video_frames shows fewer frames" if any(map(is_video, images)) else ""
            reason = f"{tokens} tokens, over the limit of {self.limit}{remedy}"
            raise TooLong(reason, tokens) if tokens <= (self.context or tokens) else DataError(reason)

    def check_room(self, tokens: int, new_tokens: int, remedy: str = "") -> None:
        """Refuse a prompt after which the model's context has no room for an answer."""
        if self.context and tokens + new_tokens > self.context:
            raise DataError(f"{tokens} tokens and {new_tokens} new ones exceed the model's {self.context}{remedy}")

    def media(self, example: Example) -> Media:
        """Read an example's images, and return the tensors that the model takes for them."""
        if not (self.vision and example.images):
            return {}
        images = open_images(example.images, self.data.video_frames)
        return self.vision.media(example.text, torch.from_numpy(example.ids).long(), images)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _prepared(self, conversation: Conversation) -> Conversation:
        if not self.takes_video and any(map(is_video, conversation.images)):
            raise DataError(f"it has a video, but {_NO_VIDEO if self.vision else 'the model takes only text'}")
        if not self.vision:
            if conversation.images:
                raise DataError("it has an image, but the model takes only text")
            return self._renderer.prepared(conversation, ())
        placeholder = (self.vision.placeholder,) if all(map(is_video, conversation.images)) else ()
        return self._renderer.prepared(conversation, (*placeholder, *self.vision.brackets))

    def _draft(self, text: str, images: Sequence[Image | Video]) -> "_Draft":
        ids = self._ids(text)
        if len(self._stops(ids)) != len(self.format.stop.findall(text)):
            raise DataError("it quotes an end-of-turn token, which this tokenizer cannot keep as text")
        return _Draft(text, images, ids, self._expanded(text, ids, images))

    def _add_turn(self, turn: RenderedTurn, draft: "_Draft") -> bool:
        """Give the turn loss in the draft and return true, if the draft begins with the turn's exact tokens."""
        if not draft.text.startswith(turn.prompt + turn.completion):
            return False
        prompt = self._ids(turn.prompt)
        if not _starts_with(draft.ids, prompt):
            return False
        completion = draft.ids[len(prompt) :]
        completion = completion[: self._stops(completion)[0] + 1]
        if turn.images == len(draft.images):  # all that follows the prompt is then text
            start = len(draft.expanded) - len(draft.ids) + len(prompt)
        else:  # a later image may change the size of an earlier one
            start = len(prompt := self._expanded(turn.prompt, prompt, draft.images[: turn.images]))
            if not _starts_with(draft.expanded, prompt):
                return False
        if not _starts_with(draft.expanded[start:], completion):
            return False
        draft.spans.append(slice(start, start + len(completion)))
        draft.learns_from_images |= turn.images > 0
        return True

    def _split_draft(self, turn: RenderedTurn, images: Sequence[Image | Video]) -> "_Draft":
        """Tokenize a turn apart from its prompt, for when the tokenizer would merge tokens across their boundary."""
        prompt = self._expanded(turn.prompt, self._ids(turn.prompt), images)
        ids = np.concatenate([prompt, self._continuation(turn.prompt, turn.completion)])
        return _Draft(turn.prompt, images, ids, ids, [slice(len(prompt), None)], bool(images))

    def _continuation(self, prompt: str, completion: str) -> Ids:
        """Return the tokens that spell the completion after the prompt's own tokens.

        Some tokenizers put a space before text that stands alone, so it is tokenized after an anchor it does not merge
        with.
        """
        asked, whole = self._ids(prompt), self._ids(prompt + completion)
        if _starts_with(whole, asked):
            return whole[len(asked) :]
        for anchor in ("", min(self.format.stop_tokens), "\n", "."):
            before, both = self._ids(anchor), self._ids(anchor + completion)
            rest = both[len(before) :]
            if _starts_with(both, before) and self.decode([*asked, *rest]) == self.decode(whole.tolist()):
                return rest
        raise DataError("the tokenizer cannot write its answer after the tokens of its prompt")

    def _encode_plain(self, prompt: str, completion: str) -> Example:
        _check_plain_size(prompt + completion)
        asked = self._with_bos(self._ids(prompt))
        ids = np.concatenate([asked, self._continuation(prompt, completion)])
        ids = self._with_eos(ids, completion, fallback=min(self.stop_ids))
        return Example(ids, np.arange(len(ids)) >= len(asked))

    def _encode_text(self, row: PlainText) -> Example:
        """Encode plain text. A token carries loss if it overlaps a piece that does, and EOS if the last piece does."""
        _check_plain_size(text := "".join(piece for piece, _ in row.pieces))
        (encoding,) = self.tokenizer.backend_tokenizer.encode_batch([text], add_special_tokens=False)
        starts, ends = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
        touched = np.zeros(len(starts), bool)
        for (piece, loss), end in zip(row.pieces, accumulate(len(piece) for piece, _ in row.pieces), strict=True):
            touched |= (ends > end - len(piece)) & (starts < end) & loss
        begun = self._with_bos(np.array(encoding.ids, np.int32))
        ids = self._with_eos(begun, text)
        loss_mask = np.full(len(ids), row.pieces[-1][1])
        loss_mask[len(begun) - len(touched) : len(begun)] = touched
        loss_mask[:1] = False  # nothing comes before it to predict it from
        if not loss_mask.any():
            raise DataError("it has no token to learn from")
        return Example(ids, loss_mask)

    def _with_bos(self, ids: Ids) -> Ids:
        """Add the BOS token, if the tokenizer begins texts with one and it is not there yet."""
        if self.tokenizer("a")["input_ids"][0] == (first := self.tokenizer.bos_token_id) and first not in ids[:1]:
            return np.insert(ids, 0, first)
        return ids

    def _with_eos(self, ids: Ids, text: str, fallback: int | None = None) -> Ids:
        """Add the EOS token, or `fallback` if the tokenizer has none, unless the text ends with a stop token."""
        last = fallback if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id
        if last is None or any(map(text.rstrip().endswith, self.format.stop_tokens)):
            return ids
        return np.insert(ids, len(ids), last)

    def _ids(self, text: str) -> Ids:
        (encoding,) = self.tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def _expanded(self, text: str, ids: Ids, images: Sequence[Image | Video]) -> Ids:
        """Replace each image's placeholder with its tokens."""
        if not (self.vision and images):
            return ids
        self._check_placeholders(text, [isinstance(one, Video) for one in images])
        return np.array(self.vision.expand(text, ids.tolist(), images), np.int32)

    def _check_placeholders(self, text: str, are_videos: Sequence[bool]) -> None:
        assert self.vision
        videos, video_tag = sum(are_videos), self.vision.video_placeholder
        if videos and video_tag and (count := text.count(video_tag)) != videos:
            raise DataError(f"{videos} video(s), but {count} {video_tag} once rendered")
        if (count := text.count(self.vision.placeholder)) != (images := len(are_videos) - videos):
            raise DataError(f"{images} image(s), but {count} {self.vision.placeholder} once rendered")

    def _check_size(self, text: str) -> None:
        if len(text) > _CHARACTERS_PER_TOKEN * max(self.max_length, 4096):
            raise DataError(f"{len(text):,} characters, far over the token limit of {self.limit}")

    def _stops(self, ids: Ids) -> NDArray[np.intp]:
        return np.flatnonzero(np.isin(ids, list(self.stop_ids)))


@dataclass
class _Draft:
    """An example to which turns are still being added."""

    text: str
    images: Sequence[Image | Video]
    ids: Ids
    expanded: Ids  # the same, with the images' tokens
    spans: list[slice] = field(default_factory=list)  # of `expanded`, which carry loss
    learns_from_images: bool = False

    def example(self, conversation: Conversation, line: int, file: str) -> Example:
        loss_mask = np.zeros(len(self.expanded), bool)
        for span in self.spans:
            loss_mask[span] = True
        if not self.images:
            return Example(self.expanded, loss_mask, line, file=file)
        images, digest = conversation.images[: len(self.images)], pixel_digest(self.images)
        return Example(self.expanded, loss_mask, line, images, digest, self.text, self.learns_from_images, file=file)


def _starts_with(ids: Ids, prefix: Ids) -> bool:
    return np.array_equal(ids[: len(prefix)], prefix)


def _check_plain_size(text: str) -> None:
    if len(text) > MAX_TEXT:
        raise DataError(f"{len(text):,} characters, over the limit of {MAX_TEXT:,} for plain text")


def _declared_stops(folder: Path, tokenizer: Any) -> list[str]:
    """Return the added tokens that the tokenizer or `generation_config.json` declares as EOS."""
    file = folder / "generation_config.json"
    declared = read_json(file).get("eos_token_id") if file.exists() else None
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return [token for token, number in tokenizer.get_added_vocab().items() if number in ids]


def _load_processors(folder: Path, family: Family, data: DataSpec) -> tuple[Any, Vision | None, Any]:
    """Load the tokenizer, the `Vision` if the model takes images, and any chat template of its processor."""
    if family.uses_auto_processor:
        processor = _load(transformers.AutoProcessor, folder)
        return processor.tokenizer, ProcessorVision(processor, data), processor.chat_template
    tokenizer = _load(transformers.AutoTokenizer, folder)
    if vision := family.load_vision(folder, tokenizer, data):
        return tokenizer, vision, None
    if data.image_processor or data.image_tokens:
        raise SpecError("data.image_processor or data.image_tokens is set, but this model takes no images.")
    return tokenizer, None, None


def _load(kind: Any, folder: Path) -> Any:
    if not any(folder.glob("tokenizer*")):
        raise ModelError(f"{folder} has no tokenizer. Copy the checkpoint's tokenizer files into it.")
    check_inert(folder)
    try:
        return kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise ModelError(f"transformers cannot load the tokenizer or processor in {folder}: {error}") from None
