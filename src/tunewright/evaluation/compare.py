"""The public `compare`: the results of several runs side by side, with the settings in which they differ."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tunewright.config.spec import Spec, settings
from tunewright.errors import RunError
from tunewright.runs.folder import (
    GIVEN_ROWS,
    SAMPLING_FIGURES,
    Run,
    digest_of,
    is_training,
    measure_of,
    measured,
    read_inputs,
    validation_losses,
)
from tunewright.training.report import EVALUATION, RESULTS

_ENDINGS = {"end": "finished", "error": "failed"}
_WORDING = ("data.columns", "data.user_template", "data.prompt_template")
_VALIDATIONS = {"loss": ("losses", "rows, tokens or objectives"), "reward": ("rewards", "rows, rewards or limits")}


def compare(*runs: Run | str | Path) -> dict[str, Any]:
    """Return each run's results, the settings that differ, and notes on what cannot be compared. Nothing is run."""
    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    specs, evaluations = list(map(_settings_of, opened)), list(map(_read_results, opened))
    values = {key: [spec.get(key) for spec in specs] for spec in specs for key in spec}
    inputs = list(map(read_inputs, opened))
    notes = [
        f"{run.path} has no scores. Get them with: tunewright eval {run.path} --data TEST"
        for run, results in zip(opened, evaluations, strict=True)
        if not results
    ]
    notes += _notes_on_scores([(spec, own) for spec, own in zip(specs, evaluations, strict=True) if own])
    validated = [(own, run) for own, run in zip(inputs, opened, strict=True) if validation_losses(run)]
    for measure, (name, causes) in _VALIDATIONS.items():
        if len({_validated_on(own, run.spec) for own, run in validated if measure_of(run) == measure}) > 1:
            notes.append(f"The validation {name} are not comparable, since their {causes} differ.")
    if len({own.get("data") for own in inputs}) > 1 and len({spec["data.path"] for spec in specs}) == 1:
        notes.append("The runs name the same data, but their training rows or tokens differ.")
    summaries = [_summarize(run, results) for run, results in zip(opened, evaluations, strict=True)]
    for own in summaries:
        if own["evaluation"] and own["evaluation"]["step"] not in (None, step := own["best_step"] or own["step"]):
            notes.append(f"The scores of {own['run']} are for step {own['evaluation']['step']}, and not step {step}.")
    differing = {key: own for key, own in values.items() if any(value != own[0] for value in own)}
    return {"runs": summaries, "settings": differing, "notes": notes}


def _notes_on_scores(evaluated: list[tuple[dict[str, Any], dict[str, Any]]]) -> Iterator[str]:
    """Say why scores cannot be compared, given each run's settings and results."""

    def differ(values: Iterable[object]) -> bool:
        return len({*map(digest_of, values)}) > 1

    results = [own for _, own in evaluated]
    # Runs may word one file's questions differently. Other questions with the same answers are another test.
    is_reworded = differ([spec[key] for key in _WORDING] for spec, _ in evaluated)
    may_differ = is_reworded and not differ(own["data"] for own in results)
    if differ(map(_expected, results)) or (differ(map(_questions, results)) and not may_differ):
        yield "The scores are not comparable, since the runs were evaluated on different rows or metrics."
    if differ(own["max_new_tokens"] for own in results) and any(own["all"]["model"]["cut_off"] for own in results):
        yield "The runs were evaluated with different limits on new tokens, and some answers were cut off."


def _settings_of(run: Run) -> dict[str, Any]:
    """Each run keeps its own copy of rows that were given in Python, in a file that is named by their hash."""
    own = settings(run.spec, "json")
    files = {key: Path(str(own[key])) for key in ("data.path", "data.validation")}
    return own | {key: f"{GIVEN_ROWS}/{file.name}" for key, file in files.items() if file.parent.name == GIVEN_ROWS}


def _validated_on(inputs: dict[str, Any], spec: Spec) -> tuple[object, ...]:
    grpo = spec.grpo
    return inputs.get("validation"), spec.objective, grpo.reward, grpo.reward_weights, grpo.max_new_tokens


def _summarize(run: Run, results: dict[str, Any] | None) -> dict[str, Any]:
    events, losses, best = run.events(), validation_losses(run), run.best_step
    steps = [event for event in events if event["event"] == "step"]
    ending = _ENDINGS.get(events[-1]["event"] if events else "", "stopped")
    last, measure = steps[-1] if steps else {}, measure_of(run)
    return {
        "run": str(run.path),
        "status": "training" if is_training(run) else ending,
        "step": last.get("step", 0),
        "steps": next((event["steps"] for event in reversed(events) if "steps" in event), None),
        "loss": last.get("loss"),
        "sampling": {key: last[key] for key in (*SAMPLING_FIGURES, "equal_groups") if key in last},
        "best_step": best,
        "validation_loss": losses[best] if best and measure == "loss" else None,
        "validation_reward": measured(losses[best], measure) if best and measure == "reward" else None,
        "tokens": sum(step.get("tokens", 0) for step in steps),
        "seconds": sum(step.get("seconds", 0) for step in steps),
        "evaluation": results and {key: results.get(key) for key in ("step", "data", "overlap")} | results["all"],
    }


def _read_results(run: Run) -> dict[str, Any] | None:
    file = run.path / EVALUATION / RESULTS
    try:
        results = json.loads(file.read_bytes())
        return results if _expected(results) and _questions(results) and results["all"]["model"] else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise RunError(f"{file} is damaged. Evaluate the run again.") from None


def _expected(results: dict[str, Any]) -> list[tuple[str, str]]:
    return sorted((row["reference"], row["metric"]) for row in results["rows"])


def _questions(results: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Return each row's question and the names of its images, which may have moved."""
    return sorted((row["question"], [Path(image).name for image in row["images"]]) for row in results["rows"])
