"""A run as HTML: its `report.html`, and its progress in a notebook's cell.

The report has the run's curves, checks and scores in one file that needs no scripts and no network. Outside a notebook
no progress is shown, and IPython is not imported.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path
from statistics import fmean, median
from typing import Any

import jinja2

from tunewright.data.images import thumbnail
from tunewright.errors import DataError, RunError
from tunewright.runs import atomic
from tunewright.runs.folder import (
    EACH_REWARD,
    REPORT,
    Event,
    Run,
    Verdict,
    answers_as_text,
    checkpoint_folder,
    describe_figures,
    describe_speed,
    has_rewards,
    label_of_answer,
    numbers_of,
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


_REFRESH_SECONDS, _CELL_POINTS = 0.5, 300
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 640, 240, 60, 24
_CURVES = {"step": ("training", "#3b82c4"), "validation": ("validation", "#e0782a")}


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


def _series(events: Iterable[Event], key: str, most: int = _MAX_POINTS) -> list[tuple[float, float]]:
    """Return the steps and values of one field. A long run is averaged over equal windows."""
    points = [(event["step"], event[key]) for event in events if key in event]
    size = len(points) // most + 1
    windows = (points[start : start + size] for start in range(0, len(points), size))
    return [(window[-1][0], fmean(value for _, value in window)) for window in windows]


def _chart(lines: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    """Scale the points to fractions of the chart's width and height. Both axes include zero."""
    xs, ys = zip((0, 0), *(point for line in lines.values() for point in line), strict=True)
    steps = max(xs) or 1
    bottom, height = min(ys), max(ys) - min(ys) or 1
    scaled = {name: [(x / steps, (y - bottom) / height) for x, y in line] for name, line in lines.items() if line}
    return {"steps": steps, "bottom": bottom, "height": height, "lines": scaled}


def _thumbnail(source: str) -> str | None:
    try:
        return thumbnail(source, _IMAGE_SIZE)
    except DataError:
        return None


# Notebooks


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def answer_progress() -> Callable[[int, int], None] | None:
    """Return an `on_progress` for evaluation, if this is a notebook."""
    output = _Output()

    def show(done: int, total: int) -> None:
        if output.is_due or done == total:
            output.show(done, total, f"Answered {done:,} of {total:,}")

    return show if in_notebook() else None


def showing_progress(run: Run, on_event: Callable[[Event], object]) -> Callable[[Event], None]:
    """Return a listener that shows the run, if this is a notebook, and then calls `on_event`."""
    output, events, is_shown = _Output(), list[Event](), in_notebook()

    def listen(event: Event) -> None:
        if is_shown:
            events.extend([event] if events else run.events())  # a resumed run's curves begin at its first step
            if event["event"] != "step" or output.is_due:
                total = next((one["steps"] for one in reversed(events) if "steps" in one), 1)
                done = max(one.get("step", 0) for one in events)
                output.show(
                    done, total, _status(run, events, done, total), _cell_chart(events, total) + _latest_answers(events)
                )
        on_event(event)

    return listen


class _Output:
    """One output of a cell, which is updated in place. It is plain HTML, so it needs no widgets and is saved."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown_at = -_REFRESH_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= _REFRESH_SECONDS

    def show(self, done: int, total: int, text: str, chart: str = "") -> None:
        html = f'<div><progress value="{done}" max="{total}"></progress> {escape(text)}</div>{chart}'
        content = {"text/html": html, "text/plain": text}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        self._shown_at = time.monotonic()


def _status(run: Run, events: list[Event], done: int, total: int) -> str:
    steps, last = [event for event in events if event["event"] == "step"], events[-1]
    text = f"Step {done:,} of {total:,}" + (f", {describe_figures(steps[-1])}." if steps else ".")
    if last["event"] == "end":
        verdict = Verdict.of(run)
        return f"{text} {'Ended early' if last['early'] else 'Finished'}. {verdict.text if verdict else ''}".rstrip()
    if last["event"] == "stop":
        return f"{text} Stopped." + " Pass resume=True to continue." * (run.last_step == done)
    if last["event"] == "error":
        return f"{text} Failed: {last['message']}"
    if not steps:
        return text
    left = timedelta(seconds=round(median(step["seconds"] for step in steps[-50:]) * (total - done)))
    return f"{text} {describe_speed(steps[-1])}, {left} left."


def _latest_answers(events: list[Event]) -> str:
    """Show the latest sampled answers. Notebooks typeset no mathematics within `pre`."""
    text = next(filter(None, map(answers_as_text, reversed(events))), "")
    return text and f'<pre style="white-space: pre-wrap; max-height: 24em; overflow: auto">{escape(text)}</pre>'


def _cell_chart(events: list[Event], total: int) -> str:
    """Draw the losses or the rewards as SVG, in the colour of the notebook's text so that it suits a dark theme."""
    key = "reward" if any(map(has_rewards, events)) else "loss"
    curves = {kind: _series((one for one in events if one["event"] == kind), key, _CELL_POINTS) for kind in _CURVES}
    if not (values := [value for points in curves.values() for _, value in points]):
        return ""
    low, high, right, bottom = min(values), max(values), _WIDTH - _MARGIN, _HEIGHT - _MARGIN
    parts = [
        f'<path d="M{_LEFT} {_MARGIN}V{bottom}H{right}" fill="none" stroke="currentColor" opacity="0.4"/>',
        f'<text x="{_LEFT - 6}" y="{_MARGIN + 4}">{high:#.4g}</text>',
        f'<text x="{_LEFT - 6}" y="{bottom}">{low:#.4g}</text>',
        f'<text x="{_LEFT + 4}" y="{bottom + 16}">0</text><text x="{right}" y="{bottom + 16}">step {total:,}</text>',
    ]
    for place, (kind, points) in enumerate(item for item in curves.items() if item[1]):
        name, colour = _CURVES[kind]
        xs = (_LEFT + (right - _LEFT) * step / total for step, _ in points)
        ys = (bottom - (bottom - _MARGIN) * (value - low) / (high - low or 1) for _, value in points)
        line = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)]
        style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"'
        parts.append(f'<polyline points="{" ".join([line[0], *line])}" {style}/>')  # so that a lone point shows
        parts.append(f'<text x="{right - 120 * place}" y="14" fill="{colour}">{name} {key}</text>')
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" style="max-width: 100%"'
    text = 'fill="currentColor" font-size="12" text-anchor="end"'
    return f'<svg role="img" aria-label="{key.capitalize()} by step" {size} {text}>{"".join(parts)}</svg>'
