"""Scoring a file of predictions that were made elsewhere."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tunewright.data.files import column_name
from tunewright.data.readers import read_file
from tunewright.errors import DataError
from tunewright.evaluation import tatqa
from tunewright.evaluation.metrics import Score, check_metric, score_text
from tunewright.evaluation.questions import final_answer, scored_part


@dataclass(frozen=True)
class Scores:
    em: float
    f1: float
    rows: tuple[Score, ...]


def score(file: str | Path, metric: str = "auto", *, tolerance: float | None = None) -> Scores:
    """Score a file of `gold` and `pred`. A bad line is an error, since leaving it out would change the mean."""
    check_metric(metric, tolerance)
    rows = []
    for record in read_file(Path(file).expanduser(), ("gold", "pred", "pred_scale")):
        try:
            rows.append(_score_row(record.row(), metric, tolerance))
        except DataError as error:
            raise DataError(f"{file}, line {record.line}: {record.explain(error)}.") from None
    if not rows:
        raise DataError(f"{file} has no predictions. It is empty.")
    return Scores(fmean(row.em for row in rows), fmean(row.f1 for row in rows), tuple(rows))


def _score_row(row: Any, metric: str, tolerance: float | None) -> Score:
    row = {column_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
    if row.get("gold") is None or "pred" not in row:
        raise DataError('a row must be an object with "gold" and "pred"')
    gold, pred = row["gold"], row["pred"]
    if metric != "tatqa" and not (metric == "auto" and isinstance(gold, dict)):
        if not (_is_scalar(gold) and (pred is None or _is_scalar(pred))):
            raise DataError('"gold" and "pred" must be text or numbers; for TAT-QA questions, use --metric tatqa')
        if not (reference := final_answer(str(gold))):
            raise DataError('"gold" is empty')
        answer = "" if pred is None else scored_part(str(pred))
        return score_text(metric, reference, answer, tolerance, str(row.get("task") or ""))
    if not isinstance(gold, dict) or gold.get("answer_type") not in tatqa.TYPES or not _is_answer(gold.get("answer")):
        raise DataError(f'"gold" needs an "answer", a "scale" and an "answer_type" ({", ".join(tatqa.TYPES)})')
    scales = [str(scale or "").strip().lower() for scale in (gold.get("scale"), row.get("pred_scale"))]
    for scale in (scale for scale in scales if scale and not any(word in scale for word in tatqa.SCALES)):
        raise DataError(f"the scale {scale!r} is none of {', '.join(tatqa.SCALES)}; leave it empty for none")
    if not (pred is None or _is_answer(pred)):
        raise DataError('"pred" must be text, a number or a list of them')
    return Score(*tatqa.score(gold["answer"], gold["answer_type"], scales[0], pred, scales[1]))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float)


def _is_answer(value: Any) -> bool:
    return all(map(_is_scalar, value)) if isinstance(value, list) else _is_scalar(value)
