"""Answers from a run or a model, with no server."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunewright.data.columns import Columns
from tunewright.data.schemas import parse_row
from tunewright.errors import DataError
from tunewright.evaluation.questions import prompt_of, style_of
from tunewright.inference.engine import Engine, Subject
from tunewright.inference.generation import Answer
from tunewright.runs.folder import Step


def generate(
    model: Subject,
    rows: Iterable[Mapping[str, Any]],
    *,
    step: Step = None,
    base: str | Path | None = None,
    max_new_tokens: int = 256,
    batch_size: int | None = None,
) -> list[Answer]:
    """Answer each row greedily. A final assistant turn is taken for the reference, and left out of the prompt.

    `model` is a run, a model's folder or hub id, or a spec that names a model and how to load it. `base` is
    where a run's base is now, or a quantized release of it.
    """
    engine, prompts = Engine(model, step, max_new_tokens, batch_size, base), []
    columns = Columns.of(engine.spec.data)
    for number, row in enumerate(rows, start=1):
        try:
            parsed = parse_row(dict(row) if isinstance(row, Mapping) else row, Path.cwd(), columns)
            prompts.append(engine.encode(prompt_of(parsed), style_of(parsed)))
        except DataError as error:
            raise DataError(f"Row {number}: {error}.") from None
    answers = dict(engine.answer(prompts, tuned=True))
    return [answers[index] for index in range(len(prompts))]


def ask(
    model: Subject,
    question: str,
    *,
    images: Sequence[str | Path] = (),
    step: Step = None,
    base: str | Path | None = None,
    max_new_tokens: int = 512,
) -> Answer:
    """One answer. The images come before the question, as in the finance cookbook."""
    parts = [*({"type": "image", "image": str(image)} for image in images), {"type": "text", "text": question}]
    row = {"messages": [{"role": "user", "content": parts}]}
    return generate(model, [row], step=step, base=base, max_new_tokens=max_new_tokens)[0]
