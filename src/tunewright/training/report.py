"""A run's `report.html`: its curves, checks and scores in one file that needs no scripts and no network."""

import base64
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from tunewright.data.images import open_image
from tunewright.errors import DataError, RunError
from tunewright.runs import atomic
from tunewright.runs.figures import EACH_REWARD, describe_figures, has_rewards, label_of_answer, numbers_of
from tunewright.runs.folder import (
    REPORT,
    Event,
    Run,
    Verdict,
    checkpoint_folder,
    read_exports,
    read_state,
    read_with_checksum,
)

EVALUATION, RESULTS = "eval", "results.json"
MERGE_CHECK = "merge_check.json"  # beside the results: what the cookbook's `try` found in its merged model
_MAX_POINTS = 600  # in each line of a chart
_MAX_ROWS = 40  # in each list of rows
_MAX_SAMPLED = 8  # steps whose answers are shown
_IMAGE_SIZE = (900, 900)
_CHARTS = {  # the title for each field of the step and validation events
    "reward": "Reward",
    "reward_std": "Reward spread",
    "loss": "Loss",
    "answer_length": "Answer length, tokens",
    "cut_off": "Share of answers cut off",
    "entropy": "Entropy",
    "equal_groups": "Share of groups with equal rewards",
    "sampler_kl": "Divergence of the sampler from the trainer",
    "reward_margin": "Reward margin",
    "reward_accuracy": "Reward accuracy",
    "chosen_reward": "Reward of the chosen answers",
    "kl": "Divergence from the teacher",
    "sft_loss": "Supervised loss",
    "mtp_loss": "Multi-token prediction loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
_WITH_REWARDS = {"loss": "Policy loss", "kl": "Divergence from the model as it began"}


def write_run_report(run: Run) -> Path:
    """Write the report into the run's folder, with the run's evaluation if it has one."""
    file = run.path / EVALUATION / RESULTS
    try:
        results = json.loads(file.read_bytes())
    except (OSError, ValueError):  # absent or damaged; evaluating again writes it
        results = None
    return write_report(run.path, run, results)


def write_report(folder: Path, run: Run | None, results: dict[str, Any] | None, step: int | None = None) -> Path:
    """Write a report of a run, an evaluation or both.

    It opens with the verdict on `step` or, if that was not validated, on the checkpoint that an export would use.
    """
    try:
        page = _template().render(
            run=run and _describe(run),
            verdict=run and (Verdict.of(run, step) or Verdict.of(run)),
            results=results,
            overlap=run and results and describe_overlap(results.get("overlap"), results["all"]["rows"]),
            most=_MAX_ROWS,
            thumbnail=_thumbnail,
            describe_figures=describe_figures,
            label_of_answer=label_of_answer,
        )
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:  # an event lacks a field, say
        raise RunError(
            f"Cannot write a report in {folder}: the run's events or results are damaged ({error})."
        ) from None
    atomic.write_text(folder / REPORT, page.encode(errors="replace").decode())
    return folder / REPORT


def describe_overlap(overlap: int | None, rows: int) -> str | None:
    """Return a warning about the evaluation rows that were trained on, or None if there are none."""
    if overlap is None:
        return "The overlap of these rows with training is unknown, since not all of the training data can be read."
    if not overlap:
        return None
    return f"{overlap:,} of {rows:,} rows overlap with training, which inflates the scores."


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))


def _describe(run: Run) -> dict[str, Any]:
    events, state = run.events(), None
    with suppress(RunError):  # there may be no checkpoint, and a damaged one is reported when it is used
        state = read_state(checkpoint_folder(run, run.last_step))
    steps, validations = ([event for event in events if event["event"] == kind] for kind in ("step", "validation"))
    sampled = [step for step in steps if step.get("answers")]
    places = sorted({round(at * (len(sampled) - 1) / (_MAX_SAMPLED - 1)) for at in range(_MAX_SAMPLED) if sampled})
    folder = run.path.resolve()
    return {
        "name": f"{folder.parent.name}/run" if folder.name == "run" else folder.name,
        "spec": run.spec,
        "start": next((event for event in reversed(events) if event["event"] in ("start", "resume")), {}),
        "last": events[-1] if events else {},
        "steps": steps,
        "charts": _charts(steps, validations),
        "sampled": [sampled[at] for at in places],
        "state": state,
        "exports": read_exports(run),
        "merge_check": read_merge_check(run),
    }


def read_merge_check(run: Run) -> dict[str, Any]:
    """Return the last check of the run's merged model, or nothing if it is absent or damaged."""
    with suppress(RunError):
        return read_with_checksum(run.path / EVALUATION / MERGE_CHECK)
    return {}


def _charts(steps: Sequence[Event], validations: Sequence[Event]) -> dict[str, Any]:
    """Return the charts by title. Any rewards come first, and their policy loss last, since it tells little."""
    lines = {"training": steps, "validation": validations}
    numbers = {name: [numbers_of(one) | {"step": one["step"]} for one in own] for name, own in lines.items()}
    titles = _CHARTS
    if any(map(has_rewards, steps)):
        each = {EACH_REWARD + name: f"Reward: {name}" for step in steps for name in step.get("rewards", ())}
        titles = {"reward": "Reward"} | each | {key: x for key, x in _CHARTS.items() if key != "loss"} | _WITH_REWARDS
    series = {title: {name: _series(own, key) for name, own in numbers.items()} for key, title in titles.items()}
    return {title: _chart(own) for title, own in series.items() if own["training"]}


def _series(events: Sequence[Event], key: str) -> list[tuple[float, float]]:
    """Return the steps and values of one field. A long run is averaged over equal windows."""
    points = [(event["step"], event[key]) for event in events if key in event]
    size = len(points) // _MAX_POINTS + 1
    windows = (points[start : start + size] for start in range(0, len(points), size))
    return [(window[-1][0], sum(value for _, value in window) / len(window)) for window in windows]


def _chart(lines: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    """Scale the points to fractions of the chart's width and height. Both axes include zero."""
    xs, ys = zip((0, 0), *(point for line in lines.values() for point in line), strict=True)
    steps = max(xs) or 1
    bottom, height = min(ys), max(ys) - min(ys) or 1
    scaled = {name: [(x / steps, (y - bottom) / height) for x, y in line] for name, line in lines.items() if line}
    return {"steps": steps, "bottom": bottom, "height": height, "lines": scaled}


def _thumbnail(source: str) -> str | None:
    try:
        image = open_image(source)
    except DataError:
        return None
    image.thumbnail(_IMAGE_SIZE)
    image.save(encoded := io.BytesIO(), "WEBP", quality=80)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
