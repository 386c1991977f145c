"""The task of NVIDIA's GRPO cookbook for Super VL: count the stars of one colour in a picture."""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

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
_SIDES, _RADII, _STARS, _COLOURS_USED = (800, 1200), (24, 48), (1, 30), (2, 4)  # each from the least to the most
_INNER_RADIUS, _GAP = 0.4, 4


def draw_rows(folder: Path, seeds: range) -> Iterator[dict[str, Any]]:
    """Save each seed's picture in `folder`, and yield its row."""
    for seed in seeds:
        rng = random.Random(seed)
        palette = rng.sample(list(COLOURS), rng.randint(*_COLOURS_USED))
        count = rng.randint(*_STARS)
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
