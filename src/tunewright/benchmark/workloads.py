"""What `bench` trains on: model shapes without weights, and made-up rows of set lengths."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

from tunewright.benchmark import debug_model, rewards
from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.cookbook.rows import Row, chat_row, draw_table, made_up_table, write_rows
from tunewright.data import stars
from tunewright.errors import SpecError
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.registry import find_family

DECODE = "decode"  # the workload that generates, a token for each sequence in each step
_CROP_WIDTH, _CROP_HEIGHTS = 1275, (432, 580)  # pixels; about 650 tokens on average
_TEMPLATE_TOKENS = 9  # that the chat template adds to a prompt, with two more around an image
_LONGEST = 3  # times the mean, for log-normal lengths


class RowKind(NamedTuple):
    share: float  # of the rows
    prompt: int  # mean tokens of text
    answer: int
    image: bool = False


@dataclass(frozen=True)
class Workload:
    """A model's config, its settings, and the mix of rows to train it on."""

    config: dict[str, Any]
    settings: Mapping[str, Any]
    kinds: tuple[RowKind, ...]
    spread: float = 0.0  # lengths lie within this share of their mean
    sigma: float = 0.0  # if set, the rows' lengths are log-normal, and this is their logarithm's standard deviation

    def write(self, folder: Path, spec: Spec, count: int) -> Spec:
        """Write a model folder and `count` rows, and return `spec` with their paths."""
        config = hub.read_json(hub.locate_config(spec.model)) if spec.model.path else self.config
        family = find_family(config)
        architecture = family.architecture if isinstance(family, NemotronHFamily) else None
        if not architecture and "text_config" in config:  # such as Qwen3.5's, whose language model is timed alone
            config = config["text_config"]
        if not architecture and ("vision_config" in config or "vocab_size" not in config):
            raise SpecError("The benchmark is for Nemotron-H, and for other families' text models.")
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        vocabulary = architecture.language.vocab_size if architecture else config["vocab_size"]
        words = [f"w{rank}" for rank in range(vocabulary - debug_model.ADDED_TOKENS)]
        vision = bool(architecture and architecture.vision)
        model = debug_model.write_debug_model(folder / "model", config, debug_model.word_tokenizer(words))
        rows = self._rows(folder, words, count, vision, random.Random(spec.train.seed))
        file = write_rows(folder / "rows.jsonl", rows)
        return spec.updated({"model.path": model, "model.revision": None, "data.path": file})

    def _rows(self, folder: Path, words: list[str], count: int, vision: bool, rng: random.Random) -> Iterator[Row]:
        text, limits = self._writer(words, rng), list(accumulate(kind.share for kind in self.kinds))
        for number in range(count):
            kind = next(kind for kind, limit in zip(self.kinds, limits, strict=True) if number / count < limit)
            image = f"{number}.png" if kind.image and vision else None
            if image:
                draw_table(made_up_table(rng, 9, 4), _CROP_WIDTH, rng.randint(*_CROP_HEIGHTS)).save(folder / image)
            scale = self._scale((number + 0.5) / count)
            prompt = text(scale * kind.prompt - _TEMPLATE_TOKENS - 2 * kind.image)
            yield chat_row(prompt, f"<think>\n{text(scale * kind.answer - 5)}</think>{text(3)}", image)

    def _writer(self, words: list[str], rng: random.Random) -> Callable[[float], str]:
        """Words follow Zipf's law, as in real text, so the experts are loaded unevenly."""
        frequencies = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

        def text(mean: float) -> str:
            length = round(mean * rng.uniform(1 - self.spread, 1 + self.spread))
            return " ".join(rng.choices(words, cum_weights=frequencies, k=length))

        return text

    def _scale(self, quantile: float) -> float:
        """Return a row's length over the mean. Even quantiles keep the mean near 1, and training shuffles the rows."""
        return min(_LONGEST, math.exp(self.sigma * NormalDist().inv_cdf(quantile) - self.sigma**2 / 2))


class StarCounting(Workload):
    """The first kind of row has a picture of stars. A text model gets the second, with words in the picture's place."""

    def _rows(self, folder: Path, words: list[str], count: int, vision: bool, rng: random.Random) -> Iterator[Row]:
        text, kind, first = self._writer(words, rng), self.kinds[not vision], rng.getrandbits(32)
        for row in stars.draw_rows(folder, range(first, first + count)) if vision else [{}] * count:
            yield row | {"prompt": text(kind.prompt - _TEMPLATE_TOKENS - 2 * kind.image)}


WORKLOADS = {
    "finance": Workload(
        debug_model.super_vl_config(),
        {},
        (
            RowKind(0.364, 82, 58, image=True),
            RowKind(0.294, 367, 62),
            RowKind(0.217, 1067, 64),
            RowKind(0.125, 408, 90),
        ),
        spread=0.5,
    ),
    DECODE: Workload(
        debug_model.super_vl_config(), {"model.weights": "nvfp4", "train.max_steps": 131}, (RowKind(1, 512, 8),)
    ),
    "eighth": Workload(
        debug_model.super_vl_config("MEMEMEM*EME")["llm_config"] | {"num_nextn_predict_layers": 0},
        {"model.weights": "bf16", "lora.experts": "none"},
        (RowKind(1, 960, 64),),
    ),
    "lightning": Workload(
        debug_model.LIGHTNING, {"model.weights": "bf16", "train.batch_size": 4}, (RowKind(1, 2048, 2048),)
    ),
    "llama": Workload(debug_model.LLAMA_8B, {"model.weights": "bf16"}, (RowKind(1, 512, 512),)),
    "moe": Workload(
        debug_model.QWEN3_30B, {"train.batch_size": 4, "lora.experts": "shared"}, (RowKind(1, 2048, 2048),)
    ),
    "moe-ragged": Workload(
        debug_model.QWEN3_30B,
        {"train.batch_size": 4, "lora.experts": "shared", "data.max_length": _LONGEST * 4096},
        (RowKind(1, 2048, 2048),),
        sigma=0.5,
    ),
    "stars": StarCounting(
        debug_model.super_vl_config(),
        {"objective": "grpo", "model.weights": "nvfp4", "train.max_steps": 4}
        | {"grpo.reward": f"{rewards.__file__}:mean_token_id", "grpo.max_new_tokens": 256, "grpo.ignore_eos": True},
        (RowKind(1, 40, 0, image=True), RowKind(1, 1024, 0)),
    ),
}
