"""`report.html`: one file that needs no other, no script and no network."""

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
from tunewright.runs.folder import REPORT, Event, Run, checkpoint_folder, read_exports, read_state
from tunewright.runs.verdict import Verdict
from tunewright.training.overlap import describe_overlap

EVALUATION, RESULTS = "eval", "results.json"
_MOST_POINTS, _MOST_ROWS, _IMAGE_SIZE = 600, 40, (900, 900)
_OWN = (  # to DPO and distillation
    ("reward_margin", "Reward margin"),
    ("reward_accuracy", "Share of pairs ranked rightly"),
    ("chosen_reward", "Reward of the chosen answers"),
    ("kl", "Divergence from the teacher"),
    ("sft_loss", "Supervised loss"),
)


def write_run_report(run: Run) -> Path:
    """With the run's own evaluation, if it has one."""
    file = run.path / EVALUATION / RESULTS
    try:
        results = json.loads(file.read_bytes())
    except (OSError, ValueError):  # absent or damaged; evaluating again writes it
        results = None
    return write_report(run.path, run, results)


def write_report(folder: Path, run: Run | None, results: dict[str, Any] | None, step: int | None = None) -> Path:
    """It opens with the verdict on `step` or, if that was not validated, on the checkpoint that an export takes."""
    try:
        page = _render(run, results, step)
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:  # such as a field of an event
        raise RunError(
            f"Cannot write a report in {folder}: the run's events or results are damaged ({error})."
        ) from None
    atomic.write_text(folder / REPORT, page.encode(errors="replace").decode())
    return folder / REPORT


def _render(run: Run | None, results: dict[str, Any] | None, step: int | None) -> str:
    return _template().render(
        run=run and _describe(run),
        verdict=run and (Verdict.of(run, step) or Verdict.of(run)),
        results=results,
        overlap=run and results and describe_overlap(results.get("overlap"), results["all"]["rows"]),
        most=_MOST_ROWS,
        thumbnail=_thumbnail,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))


def _describe(run: Run) -> dict[str, Any]:
    events, state = run.events(), None
    with suppress(RunError):  # there may be none, and whatever uses that checkpoint names any damage
        state = read_state(checkpoint_folder(run, run.last_step))
    steps, validations = ([event for event in events if event["event"] == kind] for kind in ("step", "validation"))
    charts = {
        "Loss": {"training": _series(steps, "loss"), "validation": _series(validations, "loss")},
        **{title: {"training": _series(steps, key), "validation": _series(validations, key)} for key, title in _OWN},
        "Multi-token prediction loss": {"training": _series(steps, "mtp_loss")},
        "Gradient norm": {"training": _series(steps, "grad_norm")},
        "Learning rate": {"training": _series(steps, "lr")},
    }
    return {
        "name": run.path.resolve().name,
        "spec": run.spec,
        "start": next((event for event in reversed(events) if event["event"] in ("start", "resume")), {}),
        "last": events[-1] if events else {},
        "steps": steps,
        "charts": {title: _chart(lines) for title, lines in charts.items() if lines["training"]},
        "state": state,
        "merges": [export for export in read_exports(run) if export.get("update_kept") is not None],
    }


def _series(events: Sequence[Event], key: str) -> list[tuple[float, float]]:
    """A long run is drawn as the means of equal stretches."""
    points = [(event["step"], event[key]) for event in events if key in event]
    size = len(points) // _MOST_POINTS + 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(stretch[-1][0], sum(value for _, value in stretch) / len(stretch)) for stretch in stretches]


def _chart(lines: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    """Points as shares of the width and the height, with zero on both axes."""
    xs, ys = zip((0, 0), *(point for line in lines.values() for point in line), strict=True)
    steps, bottom, height = max(xs) or 1, min(ys), max(ys) - min(ys) or 1
    scaled = {name: [(x / steps, (y - bottom) / height) for x, y in line] for name, line in lines.items() if line}
    return {"steps": steps, "bottom": bottom, "height": height, "lines": scaled}


def _thumbnail(place: str) -> str | None:
    try:
        image = open_image(place)
    except DataError:
        return None
    image.thumbnail(_IMAGE_SIZE)
    image.save(encoded := io.BytesIO(), "WEBP", quality=80)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
