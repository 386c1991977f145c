"""Scores of many answers together: each JSON field's and each class's, and the public `score` for a file."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from tunewright.data.files import column_name
from tunewright.data.metrics import (
    METRICS,
    Score,
    boxed_part,
    final_answer,
    json_fields,
    label_of,
    score_tatqa_prediction,
    score_text,
    scored_part,
    suitable_metrics,
)
from tunewright.data.questions import RewardRow
from tunewright.data.readers import read_file
from tunewright.errors import DataError, SpecError
from tunewright.training.rewards import Reward, RewardFunction

Scored = tuple[str, str, str]  # a metric, a reference and an answer


@dataclass(frozen=True)
class Scores:
    em: float
    f1: float
    rows: tuple[Score, ...]
    details: dict[str, Any] = field(default_factory=dict)  # of `json`, `label` or `boxed`, or a function's `reward`


def open_metric(metric: str | RewardFunction, tolerance: float | None) -> tuple[str, Reward | None]:
    """Check the options. Return the metric for exact match and F1, and the user's own function if that was given."""
    if tolerance is not None and not 0 <= tolerance < 1:
        raise SpecError(f"The tolerance is a share of the reference, such as 0.01, and cannot be {tolerance}.")
    if tolerance is not None and metric not in ("auto", "number", "boxed"):
        raise SpecError(f"The tolerance is for numbers, and would have no effect on the metric {metric}.")
    if callable(metric) or ":" in metric or metric.endswith(".py"):
        return "auto", Reward.load(metric)
    if metric not in ("auto", *METRICS):
        raise SpecError(f"There is no metric {metric!r}. Choose auto, {', '.join(METRICS)} or FILE.py:FUNCTION.")
    return metric, None


def box_scores(reference: str, answer: str, tolerance: float | None, task: str) -> dict[str, float]:
    """Tell format from correctness: whether the answer has a box, and whether it is right if none is asked for."""
    boxed = boxed_part(answer)
    metric, wanted = ("boxed", reference) if boxed else ("auto", boxed_part(reference) or reference)
    right = {"em_any_form": score_text(metric, wanted, answer, tolerance, task).em} if reference else {}
    return {"has_box": float(bool(boxed))} | right


def details_of(rows: Sequence[Scored]) -> dict[str, Any]:
    """Return what the metrics `json` and `label` tell about their rows beyond exact match and F1."""
    details = {}
    for name, describe in (("json", _json_details), ("label", _label_details)):
        if pairs := [(reference, answer) for metric, reference, answer in rows if metric == name]:
            details[name] = describe(pairs)
    return details


def _json_details(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Return the share of valid answers, and each field's accuracy in the rows whose reference has that field."""
    valid, right = 0, defaultdict[str, list[bool]](list)
    for reference, answer in pairs:
        found = json_fields(answer)
        valid += found is not None
        for path, value in (json_fields(reference) or {}).items():
            right[".".join(path)].append(value == (found or {}).get(path))
    fields = {name: {"rows": len(own), "accuracy": fmean(own)} for name, own in right.items() if name}
    return {"valid": valid / len(pairs), "fields": fields}


def _label_details(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Score each class of the references. Its `answers` and `other` are its row of the confusion matrix."""
    names = {label_of(reference): reference for reference, _ in reversed(pairs)}  # as each is first written
    confusion = {name: Counter[str | None]() for name in sorted(names.values())}
    for reference, answer in pairs:
        confusion[names[label_of(reference)]][names.get(label_of(answer))] += 1
    predicted = Counter(name for answers in confusion.values() for name in answers.elements())
    classes: dict[str, dict[str, Any]] = {
        name: {
            "rows": answers.total(),
            "precision": answers[name] / max(predicted[name], 1),
            "recall": answers[name] / answers.total(),
            "f1": 2 * answers[name] / (predicted[name] + answers.total()),
            "answers": {answer: count for answer, count in answers.items() if answer is not None},
            "other": answers[None],
        }
        for name, answers in confusion.items()
    }
    return {"macro_f1": fmean(one["f1"] for one in classes.values()), "classes": classes}


def score(file: str | Path, metric: str | RewardFunction = "auto", *, tolerance: float | None = None) -> Scores:
    """Score a file of `gold` and `pred` fields. A bad line is an error, since skipping it would change the mean."""
    name, reward = open_metric(metric, tolerance)
    rows, scores, texts, tasks = [], [], [], []
    for record in read_file(Path(file).expanduser(), ("gold", "pred", "pred_scale")):
        try:
            given = record.row()
            row = {column_name(key): value for key, value in given.items()} if isinstance(given, dict) else {}
            if row.get("gold") is None or "pred" not in row:
                raise DataError('a row must be an object with "gold" and "pred"')
            gold, task = row["gold"], str(row.get("task") or "")
            if name == "tatqa" or (name == "auto" and isinstance(gold, dict) and "answer_type" in gold):
                scores.append(score_tatqa_prediction(gold, row["pred"], row.get("pred_scale")))
                texts.append(("", str(row["pred"])))
            else:
                texts.append(_texts(gold, row["pred"], name))
                scores.append(score_text(name, *texts[-1], tolerance, task))
        except DataError as error:
            raise DataError(f"{file}, line {record.line}: {record.explain(error)}.") from None
        rows.append(RewardRow(str(row.get("prompt") or ""), {"reference": gold} | given))
        tasks.append(task)
    if not rows:
        raise DataError(f"{file} has no predictions. It is empty.")
    metrics = suitable_metrics(name, [reference for reference, _ in texts], tasks)
    scores = [Score(one.em, one.em) if own == "label" else one for own, one in zip(metrics, scores, strict=True)]
    details = details_of([(own, *pair) for own, pair in zip(metrics, texts, strict=True)])
    if name == "boxed":
        boxes = [box_scores(*pair, tolerance, task) for pair, task in zip(texts, tasks, strict=True)]
        details = {"boxed": {key: fmean(one[key] for one in boxes) for key in boxes[0]}}
    if reward:
        values = reward(rows, [answer for _, answer in texts], [None] * len(rows))
        if not (scored := [value for value in values if value is not None]):
            raise SpecError(f"{reward.name} returned None for every row, so there is no score.")
        details = {"reward": {"mean": fmean(scored), "rows": values}}
    return Scores(fmean(one.em for one in scores), fmean(one.f1 for one in scores), tuple(scores), details)


def _texts(gold: Any, pred: Any, metric: str) -> tuple[str, str]:
    """Return a row's reference and answer as text. For `json`, either may be an object or a list."""
    if metric == "json" or (metric == "auto" and isinstance(gold, dict)):
        gold, pred = (json.dumps(one, default=str) if isinstance(one, dict | list) else one for one in (gold, pred))
    if not (isinstance(gold, str | int | float) and isinstance(pred, str | int | float | None)):
        raise DataError('"gold" and "pred" must be text or numbers; for others, use --metric tatqa or --metric json')
    if not (reference := final_answer(str(gold))):
        raise DataError('"gold" is empty')
    return reference, "" if pred is None else scored_part(str(pred))
