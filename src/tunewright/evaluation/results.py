"""An evaluation's scores, for each task and for all rows, with their uncertainty."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tunewright.data.conversation import text_of
from tunewright.evaluation.metrics import Score, score_text, suitable_metric
from tunewright.evaluation.questions import Question, scored_part
from tunewright.inference.generation import Answer

_RESAMPLES = 10_000


def interval(values: Sequence[float]) -> dict[str, float]:
    """The mean, and its 95% percentile bootstrap interval. Given each row's difference, the bootstrap is paired."""
    distinct, counts = np.unique(np.asarray(values, float).round(4), return_counts=True)
    # Drawing how often each distinct value occurs is the same as drawing rows, and does not grow with their number.
    means = np.random.default_rng(0).multinomial(len(values), counts / len(values), _RESAMPLES) @ distinct / len(values)
    low, high = np.quantile(means, [0.025, 0.975])
    return {"mean": float(np.mean(values)), "low": float(low), "high": float(high)}


def score_row(
    question: Question, metric: str, tolerance: float | None, answers: Mapping[str, Answer]
) -> dict[str, Any]:
    """`answers` has one for each side: "model" and, beside a tuned one, "base". A cut-off answer is wrong."""
    metric = suitable_metric(metric, question.reference, question.task)
    row: dict[str, Any] = {
        "line": question.line,
        **({"file": question.file} if question.file else {}),
        "task": question.task,
        "metric": metric,
        "question": text_of(question.prompt.messages[-1]),
        "images": question.prompt.images,
        "reference": question.reference,
    }
    for side, answer in answers.items():
        text = scored_part(answer.text)
        score = (
            score_text(metric, question.reference, text, tolerance, question.task) if answer.finished else Score(0, 0)
        )
        row[side] = {"answer": text, "cut_off": not answer.finished, **asdict(score)}
    return row


def summarise(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"rows": len(rows), "metrics": sorted({row["metric"] for row in rows})}
    for side in ("base", "model"):
        if side in rows[0]:
            summary[side] = {key: interval([row[side][key] for row in rows]) for key in ("em", "f1")}
            summary[side]["cut_off"] = sum(row[side]["cut_off"] for row in rows) / len(rows)
    if "base" in summary:
        summary["gain"] = {
            key: interval([row["model"][key] - row["base"][key] for row in rows]) for key in ("em", "f1")
        }
        summary["fixed"] = sum(row["model"]["em"] > row["base"]["em"] for row in rows)
        summary["broken"] = sum(row["model"]["em"] < row["base"]["em"] for row in rows)
    return summary


def judge(summary: Mapping[str, Any]) -> str | None:
    """Whether tuning helped on these rows, as a sentence. None without a base to compare with."""
    if "gain" not in summary:
        return None
    gain, (before, after) = summary["gain"]["em"], (summary[side]["em"]["mean"] for side in ("base", "model"))
    change = f"exact match went from {before:.1%} to {after:.1%}"
    if gain["low"] > 0:
        return f"Tuning helped: {change}."
    if gain["high"] < 0:
        return f"Tuning did not help: {change}, so this model is worse than the base."
    return f"Tuning made no clear difference: {change}, which chance could explain."


def verdict_on(results: Mapping[str, Any]) -> str | None:
    """Rows that were trained on prove nothing, so only the others count."""
    if not results.get("overlap"):
        return judge(results["all"])
    if not results["unseen"]:
        return "These scores do not show whether tuning helped, since the run was trained on every row."
    said = judge(results["unseen"])
    return said and f"{said} This counts only the {results['unseen']['rows']:,} rows that were not in training."
