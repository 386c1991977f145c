"""The demo: draw pages, tune a small vision model on them, merge it, and score it beside the base."""

import logging
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tunewright.config.spec import Spec
from tunewright.cookbook.rows import chat_row, draw_table, made_up_table, write_rows
from tunewright.errors import RunError
from tunewright.exporting.export import export
from tunewright.inference.engine import generate
from tunewright.runs import atomic
from tunewright.runs.folder import Event
from tunewright.training.launch import train_untracked

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_ROWS, HELD_OUT_ROWS = 48, 12

_MARK = "Made by `tunewright demo`. The pages and their figures are generated.\n"
_SETTINGS = {
    "model.path": MODEL,
    "data.image_processor": {"do_image_splitting": False, "size": {"longest_edge": 512}},
    "train.batch_size": 4,
    "train.lr": 5e-4,
    "train.save_every": 4,
}
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class DemoRow:
    """A held-out question with its answer, and the answers of both models."""

    question: str
    reference: str
    base: str
    tuned: str


@dataclass(frozen=True)
class DemoResult:
    """The demo's merged model and its answers. Each score counts the right answers of the base and the tuned model."""

    merged: str
    rows: tuple[DemoRow, ...]
    exact: tuple[int, int]  # the figure and its unit, and nothing else
    figure_found: tuple[int, int]  # the right figure anywhere in the answer


def demo(workspace: str | Path = "tunewright-demo", *, on_event: Callable[[Event], None] | None = None) -> DemoResult:
    """Run the demo in `workspace`. If it was interrupted, it continues from where it stopped."""
    root = Path(workspace).expanduser().absolute()
    data, run_folder = root / "dataprep", root / "trained" / "demo"
    merged, rng = run_folder / "merged_hf", random.Random(0)
    mark = root / "demo.txt"
    if not (atomic.is_vacant(root) or (mark.is_file() and mark.read_bytes() == _MARK.encode())):
        raise RunError(f"{root} holds files that the demo did not make. Choose another --workspace.")
    with atomic.writing(root):
        root.mkdir(parents=True, exist_ok=True)
        atomic.write_text(mark, _MARK)
        (data / "images").mkdir(parents=True, exist_ok=True)
        pages = [_page(data, f"images/{number:03d}.png", rng) for number in range(TRAINING_ROWS + HELD_OUT_ROWS)]
        rows = [chat_row(*page) for page in pages]
        spec = Spec().updated(_SETTINGS, {"data.path": write_rows(data / "train.jsonl", rows[:TRAINING_ROWS])})
        write_rows(data / "test.jsonl", rows[TRAINING_ROWS:])
    _log.info(f"Drew {len(pages)} pages of made-up figures in {data}; {HELD_OUT_ROWS} are held out.")

    run = train_untracked(spec, run_folder, resume=True, on_event=on_event)
    if run.events()[-1]["event"] != "end":
        raise RunError("The demo was stopped. Run it again to continue.")
    if not merged.exists():
        _log.info(f"Merging into {merged}.")
        export(run, merged, to="merged")

    _log.info("Asking the base and the merged model.")
    held_out = pages[TRAINING_ROWS:]
    prompts = [chat_row(question, answer, str(data / image)) for question, answer, image in held_out]
    base, tuned = ([a.text.strip() for a in generate(model, prompts, max_new_tokens=24)] for model in (spec, merged))
    questions, references, _ = zip(*held_out, strict=True)
    results = tuple(DemoRow(*row) for row in zip(questions, references, base, tuned, strict=True))

    def score(right: Callable[[str, str], bool]) -> tuple[int, int]:
        return sum(right(r.base, r.reference) for r in results), sum(right(r.tuned, r.reference) for r in results)

    return DemoResult(str(merged), results, score(str.__eq__), score(_has_figure))


def _page(folder: Path, image: str, rng: random.Random) -> tuple[str, str, str]:
    """Draw a page, and return a question about it, the answer, and the image's name."""
    heading, *items = table = made_up_table(rng, items=5, years=3)
    draw_table(table, 512, 512).save(folder / image)
    item, column = rng.choice(items), rng.randrange(1, len(heading))
    unit = heading[0].removeprefix("In ").removesuffix("s")
    return f"What was {item[0].lower()} in {heading[column]}?", f"{item[column]} {unit}", image


def _has_figure(answer: str, reference: str) -> bool:
    return reference.split()[0].replace(",", "") in re.findall(r"\d+", answer.replace(",", ""))
