"""`bench finance`: ordinary training on made-up rows with the lengths and images of NVIDIA's finance cookbook."""

import random
import tempfile
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from tunewright.errors import SpecError
from tunewright.finance.pages import draw_table, made_up_table
from tunewright.finance.rows import Row, chat_row, write_rows
from tunewright.runs.folder import Event
from tunewright.spec import hub
from tunewright.spec.architecture import read_architecture
from tunewright.spec.job import Spec
from tunewright.worker.stand_in import super_vl_config, write_stand_in
from tunewright.worker.timing import WARM_UP_STEPS, measure
from tunewright.worker.training import train

# Share of the rows, mean tokens of text in the prompt and in the answer, and whether there is an image.
_KINDS = ((0.364, 82, 58, True), (0.294, 367, 62, False), (0.217, 1067, 64, False), (0.125, 408, 90, False))
_CROP_WIDTH, _CROP_HEIGHTS = 1275, (432, 580)  # pixels; about 650 tokens on average
_TEMPLATE_TOKENS = 11
_DEFAULTS = {"model.weights": "nvfp4", "train.max_steps": 23, "train.save_every": 0}


def bench(workload: str, *settings: str, on_event: Callable[[Event], None] | None = None) -> dict[str, Any]:
    """Time a workload, changed by `KEY=VALUE` settings. `model.path` lends another Nemotron-H's config.json."""
    if workload != "finance":
        raise SpecError(f"There is no workload {workload!r}. The only one is finance.")
    spec = Spec().updated(_DEFAULTS, {"model.init": "random"}, *settings)
    if spec.data.path or spec.model.init != "random" or spec.train.epochs:
        raise SpecError(
            "The benchmark makes its own rows and weights: leave out data.path, model.init and train.epochs."
        )
    if (steps := spec.train.max_steps or 0) <= WARM_UP_STEPS:
        raise SpecError(f"train.max_steps must be more than the {WARM_UP_STEPS} steps of warm-up.")
    config = (
        hub.read_json(hub.locate(spec.model, weights=False) / "config.json") if spec.model.path else super_vl_config()
    )
    if not (architecture := read_architecture(config)):
        raise SpecError("The finance benchmark is for Nemotron-H models.")

    with tempfile.TemporaryDirectory(prefix="tunewright-bench-") as name:
        folder, words = Path(name), [f"w{rank}" for rank in range(architecture.language.vocab_size - 8)]
        model = write_stand_in(folder / "model", config, _tokenizer(words))
        rows = _rows(
            folder, words, steps * spec.train.batch_size, bool(architecture.tower), random.Random(spec.train.seed)
        )
        spec = spec.updated({"model.path": model, "data.path": write_rows(folder / "rows.jsonl", rows)})
        return {"workload": workload} | measure(train(spec, folder / "run", on_event=on_event))


def _tokenizer(words: list[str]) -> Any:
    """A token for each word, so that lengths are exact and nothing is downloaded."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(["?", *words])}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.TokenizersBackend(tokenizer_object=backend)


def _rows(folder: Path, words: list[str], count: int, vision: bool, rng: random.Random) -> Iterator[Row]:
    """Words follow Zipf's law, as real text does, so that frequent tokens load their experts unevenly."""
    frequencies = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    limits = list(accumulate(share for share, *_ in _KINDS))

    def text(mean: int) -> str:
        return " ".join(rng.choices(words, cum_weights=frequencies, k=round(mean * rng.uniform(0.5, 1.5))))

    for number in range(count):
        _, prompt, answer, pictured = next(k for k, limit in zip(_KINDS, limits, strict=True) if number / count < limit)
        image = f"{number}.png" if pictured and vision else None
        if image:
            draw_table(made_up_table(rng, 9, 4), _CROP_WIDTH, rng.randint(*_CROP_HEIGHTS)).save(folder / image)
        yield chat_row(text(prompt - _TEMPLATE_TOKENS), f"<think>\n{text(answer - 5)}</think>{text(3)}", image)
