"""Progress and curves in a notebook's cell. Anywhere else, nothing is shown and IPython is not imported."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from html import escape
from statistics import fmean, median
from typing import Any

from tunewright.runs.figures import answers_as_text, describe_figures, describe_speed, has_rewards
from tunewright.runs.folder import Event, Run, Verdict

Points = Sequence[tuple[float, float]]

_REFRESH_SECONDS, _MAX_POINTS = 0.5, 300
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 640, 240, 60, 24
_CURVES = {"step": ("training", "#3b82c4"), "validation": ("validation", "#e0782a")}


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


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
                output.show(done, total, _status(run, events, done, total), _chart(events, total) + _answers(events))
        on_event(event)

    return listen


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


def _answers(events: list[Event]) -> str:
    """Show the latest sampled answers. Notebooks typeset no mathematics within `pre`."""
    text = next(filter(None, map(answers_as_text, reversed(events))), "")
    return text and f'<pre style="white-space: pre-wrap; max-height: 24em; overflow: auto">{escape(text)}</pre>'


def _chart(events: list[Event], total: int) -> str:
    """Draw the losses or the rewards as SVG, in the colour of the notebook's text so that it suits a dark theme."""
    key = "reward" if any(map(has_rewards, events)) else "loss"
    curves = {
        kind: _thinned([(e["step"], e[key]) for e in events if e["event"] == kind and key in e]) for kind in _CURVES
    }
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


def _thinned(points: Points) -> Points:
    """Average a long curve over equal windows."""
    size = len(points) // _MAX_POINTS + 1
    windows = (points[start : start + size] for start in range(0, len(points), size))
    return [(window[-1][0], fmean(value for _, value in window)) for window in windows]
