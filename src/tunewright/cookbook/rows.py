"""Chat rows in the cookbook's schema, and made-up pages of financial tables to show in them."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

Row = dict[str, Any]
Progress = Callable[[str, int, int], None]  # called with a label, the number done, and the total
Table = Sequence[Sequence[str]]
_ITEMS = (
    "Revenue", "Cost of sales", "Gross profit", "Operating income", "Net income", "Interest expense", "Income tax",
    "Cash", "Inventories", "Goodwill", "Total assets", "Long-term debt", "Dividends paid", "Depreciation",
)  # fmt: skip


def chat_row(question: str, answer: str, *images: str | None) -> Row:
    """Return a conversation of one question, about the images that are given, and its answer."""
    parts = [{"type": "image", "image": image} for image in images if image]
    return {
        "messages": [
            {"role": "user", "content": [*parts, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
    }


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    """Write the rows as JSON lines, and return the path."""
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def made_up_table(rng: random.Random, items: int, years: int) -> Table:
    """Return a random table. Its first row holds the unit and the years, and each other an item and its figures."""
    last = rng.randint(2016, 2025)
    heading = [f"In {rng.choice(['thousands', 'millions'])}", *(str(last - age) for age in range(years))]
    rows = ([item, *(f"{rng.randint(10, 9999):,}" for _ in range(years))] for item in rng.sample(_ITEMS, items))
    return [heading, *rows]


def draw_table(table: Table, width: int, height: int) -> Image.Image:
    """Draw a table with its labels on the left and its figures on the right, in the largest font that fits."""
    page = Image.new("RGB", (width, height), "white")
    pen, margin, columns = ImageDraw.Draw(page), width // 24, max(map(len, table))
    line = (height - 2 * margin) / len(table)
    unit = ImageFont.load_default(100)
    widths = [100 + max(unit.getlength(row[c]) for row in table if c < len(row)) for c in range(columns)]
    stretch = (width - 2 * margin) / sum(widths)
    font = ImageFont.load_default(max(6, min(0.6 * line, 100 * stretch, 28)))
    for number, row in enumerate(table):
        middle = margin + (number + 0.5) * line
        pen.text((margin, middle), row[0], "black", font, anchor="lm")
        for column, cell in enumerate(row[1:], start=2):
            pen.text((margin + stretch * sum(widths[:column]), middle), cell, "black", font, anchor="rm")
        bottom = middle + line / 2
        pen.line([(margin, bottom), (width - margin, bottom)], "lightgrey" if number else "black")
    return page
