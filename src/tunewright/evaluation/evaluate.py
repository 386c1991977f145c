"""An evaluation, from held-out rows to scores and a report."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunewright.data.columns import ColumnMapping, Columns
from tunewright.data.files import RawRow
from tunewright.data.report import SkippedRow, check_skipped, describe_skipped, skip_reasons
from tunewright.data.sources import DataSource, find_source
from tunewright.errors import DataError, RunError, SpecError
from tunewright.evaluation import metrics, results
from tunewright.evaluation.journal import Journal, key_for
from tunewright.evaluation.limits import Limits
from tunewright.evaluation.questions import Question, parse_question
from tunewright.evaluation.respondents import Local, Remote
from tunewright.inference.engine import Engine, Subject
from tunewright.inference.generation import Answer
from tunewright.runs import atomic, report
from tunewright.runs.folder import Step, locked
from tunewright.runs.verdict import Verdict
from tunewright.tracking.following import refresh
from tunewright.training import overlap

_ANSWERS = "answers.jsonl"
_log = logging.getLogger("tunewright")


def evaluate(
    model: Subject,
    data: str | Path,
    *,
    out: str | Path | None = None,
    step: Step = None,
    base: str | Path | None = None,
    columns: ColumnMapping | None = None,
    metric: str = "auto",
    tolerance: float | None = None,
    max_skipped: float | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    url: str | None = None,
    served_model: str | None = None,
    served_base: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Answer and score every row of `data`; for a run, with the base too. `docs/evaluation.md` has the result's keys.

    Answers are kept in `out`, so a second call generates only those that are missing or whose inputs have changed.
    `max_skipped` takes the place of the run's `data.max_skipped`.
    """
    metrics.check_metric(metric, tolerance)
    limits = Limits(max_new_tokens)
    held_out, engine = find_source(data, "test"), Engine(model, step, limits.usual, batch_size, base)
    run = engine.trained.run if engine.trained else None
    if not url and (served_model or served_base):
        raise SpecError("--served-model and --served-base name models on a server, so they need --url.")
    if url and run and not served_model:
        raise SpecError("With --url, give the tuned model's name on the server as --served-model.")
    served = served_model or engine.spec.model.path
    source = Remote(engine, limits, url, served, served_base) if url else Local(engine, limits)
    names = Columns.of(engine.spec.data, columns)
    limit = engine.spec.updated({} if max_skipped is None else {"data.max_skipped": max_skipped}).data.max_skipped
    questions, skipped = _read(held_out, names, metric)
    if not (
        run or url or engine.styles or engine.spec.data.template_args
    ):  # nothing says how this model was trained but the rows
        engine.styles = {question.style for question in questions if question.style}
    questions, prompt_keys = _accepted(questions, source.accept, skipped)
    if not questions:
        reasons = describe_skipped(held_out.name, skipped)
        raise DataError(f"{held_out.name} has no row to score.{reasons or ' It is empty.'}")
    check_skipped(held_out.name, len(questions), skipped, limit)
    _share_limits(source.limits, dict(zip(questions, prompt_keys, strict=True)))
    longer = [tokens for question in questions if (tokens := source.limits[question]) > limits.usual]
    if longer:
        _log.warning(
            f"The limit of {limits.usual:,} new tokens leaves too little room for {len(longer):,} of the references, "
            f"so those rows get up to {max(longer):,}."
        )
    seen = overlap.trained_on(run, (question.prompt for question in questions)) if run else None
    if run and (sentence := overlap.describe_overlap(None if seen is None else sum(seen), len(questions))):
        _log.warning(sentence)

    own_folder = run.path / report.EVALUATION if run else Path(report.EVALUATION)
    folder = Path(out).expanduser() if out else own_folder
    if not (atomic.is_vacant(folder) or (folder / _ANSWERS).exists()):
        raise RunError(f"{folder} is neither an evaluation nor an empty folder. Choose another --out.")
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _ANSWERS).touch()
    with locked(folder):
        answers = _answer_all(source, engine, questions, prompt_keys, Journal(folder / _ANSWERS), on_progress)
        checkpoint = engine.trained.step if engine.trained and not url else None
        verdict = Verdict.of(run, checkpoint) if run and checkpoint else None
        summary = {
            "model": str(run.path) if run else engine.spec.model.path,
            "step": checkpoint,
            "server": f"{served} at {url}" if url else None,
            "data": held_out.name,
            "verdict": verdict and asdict(verdict),
            "max_new_tokens": max(longer, default=limits.usual),
            "longer_rows": len(longer),
            "skipped": [row.as_json() for row in skipped],
            "skipped_reasons": [asdict(reason) for reason in skip_reasons(skipped)],
        } | _score(questions, answers, seen, metric, tolerance)
        atomic.write_text(folder / report.RESULTS, json.dumps(summary) + "\n")
    place = run.path if run and folder.resolve() == own_folder.resolve() else folder
    page = report.write_report(place, run, summary, checkpoint)
    if run and page.parent == run.path:
        refresh(run)
    return summary | {"report": str(page)}


def _read(held_out: DataSource, columns: Columns, metric: str) -> tuple[list[Question], list[SkippedRow]]:
    questions, skipped = [], []
    for record in held_out.rows(columns.known):
        try:
            question = parse_question(record, columns)
            metrics.score_text(metric, question.reference, "")  # one that it cannot read should cost no generation
            questions.append(question)
        except DataError as error:
            skipped.append(SkippedRow.of(record.line, record.explain(error), error))
    return questions, skipped


def _accepted(
    questions: list[Question], accept: Callable[[Question], str], skipped: list[SkippedRow]
) -> tuple[list[Question], list[str]]:
    """The questions that can be asked, and their prompts' keys. The others are added to `skipped`."""
    keys = {}
    for question in questions:
        try:
            keys[question] = accept(question)
        except DataError as error:
            skipped.append(SkippedRow(question.line, RawRow(question.line, file=question.file).explain(error)))
    skipped.sort(key=lambda row: row.line)
    return list(keys), list(keys.values())


def _share_limits(limits: dict[Question, int], prompt_keys: dict[Question, str]) -> None:
    """Rows that ask the same get one answer, so they all have the highest of their limits."""
    highest = {prompt_keys[question]: limits[question] for question in sorted(prompt_keys, key=limits.__getitem__)}
    limits.update((question, highest[key]) for question, key in prompt_keys.items())


def _answer_all(
    source: Local | Remote,
    engine: Engine,
    questions: list[Question],
    prompt_keys: list[str],
    journal: Journal,
    on_progress: Callable[[int, int], None] | None,
) -> list[dict[str, Answer]]:
    keys, missing = {}, {}
    for side in source.sides:
        tuning = engine.trained.fingerprint() if side == "model" and engine.trained else None
        identity = source.identity(side)
        who = {limit: key_for(identity, tuning, limit) for limit in set(source.limits.values())}
        keys[side] = [key_for(who[source.limits[q]], key) for q, key in zip(questions, prompt_keys, strict=True)]
        missing[side] = {key: q for key, q in zip(keys[side], questions, strict=True) if key not in journal.answers}

    done, total = 0, sum(map(len, missing.values()))
    for side, wanted in missing.items():
        order = list(wanted)
        for index, answer in source.answer(side, list(wanted.values())):
            journal.add(order[index], answer)
            done += 1
            if on_progress:
                on_progress(done, total)
    return [{side: journal.answers[keys[side][index]] for side in keys} for index in range(len(questions))]


def _score(
    questions: list[Question],
    answers: list[dict[str, Answer]],
    seen: list[bool] | None,
    metric: str,
    tolerance: float | None,
) -> dict[str, Any]:
    """`seen` has whether each question was trained on, if that is known."""
    rows = [
        results.score_row(question, metric, tolerance, given) | {"trained_on": seen[number] if seen else None}
        for number, (question, given) in enumerate(zip(questions, answers, strict=True))
    ]
    tasks, unseen = sorted({question.task for question in questions}), [row for row in rows if not row["trained_on"]]
    scores = {
        "all": results.summarise(rows),
        "tasks": {
            task: results.summarise([row for row in rows if row["task"] == task]) for task in tasks if any(tasks)
        },
        "overlap": sum(seen) if seen else None,
        "unseen": results.summarise(unseen) if 0 < len(unseen) < len(rows) else None,
    }
    return scores | {"conclusion": results.verdict_on(scores), "rows": rows}
