"""The task of NVIDIA's GRPO cookbook for Super VL: count the stars of one colour in a picture."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from tunewright.data.files import cache_folder
from tunewright.runs import atomic

TRAINING, VALIDATION = "builtin://stars-train", "builtin://stars-validation"
SEEDS = {TRAINING: range(1024), VALIDATION: range(1_000_000, 1_000_256)}  # a change to the rows needs new names
COLOURS = {
    "red": (220, 30, 30),
    "orange": (255, 140, 0),
    "yellow": (245, 215, 0),
    "green": (30, 150, 50),
    "cyan": (0, 205, 220),
    "blue": (30, 60, 220),
    "purple": (130, 40, 170),
    "pink": (255, 140, 195),
}
_QUESTION = "How many {} stars are in this picture? End your answer with the count in digits, inside \\boxed{{}}."
_SIDES, _RADII, _COLOURS_USED = (800, 1200), (24, 48), (2, 4)  # each from the least to the most
_INNER_RADIUS, _GAP = 0.4, 4


def cached_rows(name: str) -> Path:
    """Return the file of a built-in data set, which is drawn if it is not in the cache. Of several ranks, one wins."""

    def write(folder: Path) -> None:
        folder.mkdir()
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in draw_rows(folder, SEEDS[name])))

    return atomic.write_folder_once(cache_folder() / name.rpartition("/")[2], write) / "rows.jsonl"


def draw_rows(folder: Path, seeds: range, most_stars: int = 30) -> Iterator[dict[str, Any]]:
    """Save each seed's picture in `folder`, and yield its row."""
    for seed in seeds:
        rng = random.Random(seed)
        palette = rng.sample(list(COLOURS), rng.randint(*_COLOURS_USED))
        count = rng.randint(1, most_stars)
        stars = [*palette, *rng.choices(palette, k=count)][:count]
        _draw(stars, rng).save(folder / f"{seed}.png")
        asked = rng.choice(palette[:count])
        yield {"image": f"{seed}.png", "prompt": _QUESTION.format(asked), "answer": str(stars.count(asked))}


def _draw(stars: list[str], rng: random.Random) -> Image.Image:
    """Draw a star of each of these colours. Even the most and the largest leave room for another."""
    side, placed = rng.randint(*_SIDES), list[tuple[tuple[int, int], int]]()
    pen = ImageDraw.Draw(picture := Image.new("P", (side, side), "white"))
    for colour in stars:
        radius, turn = rng.randint(*_RADII), rng.uniform(0, math.tau)
        while True:
            x, y = (rng.randint(radius, side - radius - 1) for _ in "xy")
            if all(math.dist((x, y), centre) > radius + other + _GAP for centre, other in placed):
                break
        placed.append(((x, y), radius))
        corners = ((radius * (_INNER_RADIUS if n % 2 else 1), turn + n * math.tau / 10) for n in range(10))
        pen.polygon([(x + far * math.cos(angle), y + far * math.sin(angle)) for far, angle in corners], COLOURS[colour])
    return picture
