"""The public `evaluate`: answer held-out rows, score them with confidence intervals, and write the results."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tunewright.config.spec import Spec, WeightFormat
from tunewright.data.columns import MEDIA, ColumnMapping, Columns
from tunewright.data.conversation import text_of
from tunewright.data.files import RawRow, threaded_map
from tunewright.data.in_memory import Data
from tunewright.data.metrics import Score, score_text, scored_part, suitable_metrics
from tunewright.data.questions import Question, parse_question
from tunewright.data.report import SkippedRow, check_skipped, describe_skipped, skip_reasons
from tunewright.data.rows import notes_on_columns
from tunewright.data.sources import DataSource, find_source
from tunewright.errors import DataError, RunError, SpecError, TunewrightError
from tunewright.evaluation.backends import DEFAULT_MAX_NEW_TOKENS, LocalBackend, ServerBackend, cache_key
from tunewright.evaluation.scores import box_scores, details_of, open_metric
from tunewright.inference.engine import Answer, DoesNotFit, Engine, RunOrModel
from tunewright.runs import atomic
from tunewright.runs.folder import REPORT, Step, Verdict, locked
from tunewright.tracking.uploader import upload_report
from tunewright.training.objectives import objective_of
from tunewright.training.predictions import Fidelity, Predictions
from tunewright.training.report import EVALUATION, RESULTS, answer_progress, describe_overlap, write_report
from tunewright.training.rewards import Reward, RewardFunction
from tunewright.training.samples import trained_on

_Backend = LocalBackend | ServerBackend
_Keys = dict[str, dict[Question, str]]  # in the cache, of each role's answer to each question

ANSWERS = "answers.jsonl"
_CACHE_OPENING = b'\n{"key": "'
_FORMATS: tuple[WeightFormat, ...] = get_args(WeightFormat)  # the most exact first
_RESAMPLES, _PARTS = 10_000, 20  # they are drawn in parts, to bound the memory
_MOST_NOTES = 5  # on columns
_log = logging.getLogger("tunewright")


def evaluate(
    model: RunOrModel,
    data: Data | DataSource,
    *,
    out: str | Path | None = None,
    step: Step = None,
    base: str | Path | None = None,
    columns: ColumnMapping | None = None,
    column_overrides: ColumnMapping | None = None,
    metric: str | RewardFunction = "auto",
    tolerance: float | None = None,
    max_skipped: float | None = None,
    max_new_tokens: int | None = None,
    default_max_new_tokens: int | None = None,
    batch_size: int | None = None,
    url: str | None = None,
    served_model: str | None = None,
    served_base: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Answer and score every row of `data`. A run is compared with its base. `docs/reference.md` lists the results.

    Answers are cached in `out`, so a second call generates only those that are missing or whose inputs have changed.
    `columns` replaces the run's `data.columns`, and `column_overrides` changes only the fields that it names.
    `max_skipped` overrides the run's `data.max_skipped`. Without `max_new_tokens`, each row's limit starts from
    `default_max_new_tokens`, which is 512 or, if the run sampled longer answers, their limit.
    """
    metric, reward = open_metric(metric, tolerance)
    held_out = data if isinstance(data, DataSource) else find_source(data, "test")
    default_limit = default_max_new_tokens or DEFAULT_MAX_NEW_TOKENS
    least_limit = min(default_limit, DEFAULT_MAX_NEW_TOKENS) if max_new_tokens is None else max_new_tokens
    if url and isinstance(model, str | Path) and not Path(model).expanduser().is_dir():
        model = Spec().updated({"model.path": model})  # a server's name for its model, which is not looked up
    engine = Engine(model, step, least_limit, batch_size, base)
    run = engine.trained.run if engine.trained else None
    if not url and (served_model or served_base):
        raise SpecError("--served-model and --served-base name models on a server, so they need --url.")
    if url and run and not served_model:
        raise SpecError("With --url, give the tuned model's name on the server as --served-model.")
    served = served_model or engine.spec.model.path
    sampling = objective_of(run.spec).sampling(run.spec) if run else None
    if sampling and not default_max_new_tokens:
        default_limit = max(default_limit, sampling.max_new_tokens)
    if with_boxes := metric == "boxed" or bool(sampling and "boxed" in sampling.metrics):
        metric = "boxed" if metric == "auto" else metric
    usual_limit, limits = max_new_tokens or default_limit, (max_new_tokens, default_limit)
    backend = ServerBackend(engine, *limits, url, served, served_base) if url else LocalBackend(engine, *limits)
    spec = engine.spec.updated({} if max_skipped is None else {"data.max_skipped": max_skipped})

    mapped = {**(spec.data.columns if columns is None else columns), **(column_overrides or {})}
    questions, skipped = read_questions(held_out, Columns(mapped, spec.data, optional=MEDIA), metric, not reward)
    if not (run or url or engine.styles or spec.data.template_args):
        # Only the rows can say how this model should be prompted.
        engine.styles = {question.style for question in questions if question.style}
    prompt_keys = _prepare(backend, questions, skipped)
    if not prompt_keys:
        reasons = describe_skipped(held_out.name, skipped)
        raise DataError(f"{held_out.name} has no row to score.{reasons or ' It is empty.'}")
    check_skipped(held_out.name, len(prompt_keys), skipped, spec.data.max_skipped)
    raised_limits = [limit for limit in backend.limits.values() if limit > usual_limit]
    if raised_limits:
        _log.warning(
            f"The limit of {usual_limit:,} new tokens leaves too little room for {len(raised_limits):,} of the "
            f"references, so those rows get up to {max(raised_limits):,}."
        )
    column_notes = [] if reward else _notes_on_columns(prompt_keys, spec)  # a reward gets every column
    seen = trained_on(run, (question.prompt for question in prompt_keys)) if run else None
    overlap = None if seen is None else sum(seen)
    if run and (warning := describe_overlap(overlap, len(prompt_keys))):
        _log.warning(warning)

    default_folder = run.path / EVALUATION if run else Path(EVALUATION)
    folder = Path(out).expanduser() if out else default_folder
    _create_folder(folder)
    with locked(folder):
        cache = _Cache(folder / ANSWERS)
        if reward and not url:  # an earlier release kept no tokens
            cache.answers = {key: answer for key, answer in cache.answers.items() if answer.tokens}
        tuning = engine.trained.fingerprint() if engine.trained else None
        keys = partial(_answer_keys, backend, tuning, prompt_keys)
        weight_format = _choose_format(backend, engine, keys, cache) if isinstance(backend, LocalBackend) else None
        answers = _answer_all(backend, keys(), cache, on_progress or answer_progress())
        fidelity, notes = None, [_describe_format(weight_format, engine)] if weight_format else []
        if engine.trained and weight_format:
            fidelity, note = _compare_with_training(engine, cache_key(backend.identity("model"), tuning), cache)
            notes.append(note)
        metrics = suitable_metrics(metric, [q.reference for q in prompt_keys], [q.task for q in prompt_keys])
        rows = [
            _score_row(question, answers[question], own, tolerance, with_boxes)
            | {"trained_on": seen[index] if seen else None}
            for index, (question, own) in enumerate(zip(prompt_keys, metrics, strict=True))
        ]
        if reward:
            notes += _add_rewards(reward, rows, answers)
        checkpoint = engine.trained.step if engine.trained and not url else None
        verdict = Verdict.of(run, checkpoint) if run and checkpoint else None
        results = {
            "model": str(run.path) if run else spec.model.path,
            "step": checkpoint,
            "server": f"{served} at {url}" if url else None,
            "data": held_out.name,
            "verdict": verdict and asdict(verdict),
            "weight_format": weight_format,
            "fidelity": fidelity,
            "notes": notes + column_notes,
            "max_new_tokens": max(backend.limits.values()),
            "longer_rows": len(raised_limits),
            "skipped": [row.as_json() for row in skipped],
            "skipped_reasons": [asdict(reason) for reason in skip_reasons(skipped)],
        } | _aggregate(rows, overlap)
        atomic.write_text(folder / RESULTS, json.dumps(results) + "\n")
    report_folder = run.path if run and folder.resolve() == default_folder.resolve() else folder
    report = write_report(report_folder, run, results, checkpoint)
    if run and report_folder == run.path:
        upload_report(run)
    return results | {"report": str(report)}


def read_questions(
    held_out: DataSource, columns: Columns, metric: str, needs_reference: bool = True
) -> tuple[list[Question], list[SkippedRow]]:
    questions, skipped = [], []
    for record in held_out.rows(columns.known):
        try:
            question = parse_question(record, columns, needs_reference)
            score_text(metric, question.reference, "")  # skip an unreadable reference before generating for it
            questions.append(question)
        except DataError as error:
            skipped.append(SkippedRow.of(record.line, record.explain(error), error))
    return questions, skipped


def _notes_on_columns(questions: Iterable[Question], spec: Spec) -> list[str]:
    counts = Counter(note for question in questions for note in notes_on_columns(question.row.fields, spec.data))
    return [f"In {count:,} of the rows, {note}." for note, count in counts.most_common(_MOST_NOTES)]


def _prepare(backend: _Backend, questions: list[Question], skipped: list[SkippedRow]) -> dict[Question, str]:
    """Return the prompt's cache key for each question that the backend can answer. Add the others to `skipped`."""

    def prepare(question: Question) -> str | None:
        try:
            return backend.prepare(question)
        except DataError as error:
            skipped.append(SkippedRow(question.line, RawRow(question.line, file=question.file).explain(error)))
            return None

    keys = {question: key for question, key in zip(questions, threaded_map(prepare, questions), strict=True) if key}
    skipped.sort(key=lambda row: row.line)

    # Rows with the same prompt share one answer, so they all get the highest of their limits.
    highest: dict[str, int] = {}
    for question, key in keys.items():
        highest[key] = max(highest.get(key, 0), backend.limits[question])
    backend.limits = {question: highest[key] for question, key in keys.items()}
    return keys


def _create_folder(folder: Path) -> None:
    if not (atomic.is_vacant(folder) or _is_evaluation(folder)):
        raise RunError(f"{folder} is neither an evaluation nor an empty folder. Choose another --out.")
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ANSWERS).touch()


def _is_evaluation(folder: Path) -> bool:
    """Tell our cache, even one that was cut short, from a user's own file of that name."""
    with suppress(OSError), (folder / ANSWERS).open("rb") as stream:
        opening = stream.read(len(_CACHE_OPENING))
        is_unused = not any((folder / name).exists() for name in (RESULTS, REPORT))
        return _CACHE_OPENING.startswith(opening) if opening else is_unused
    return False


class _Cache:
    """What the models have computed so far, by key. Each entry is a line of a file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.answers: dict[str, Answer] = {}
        self.fidelities: dict[str, Fidelity] = {}
        for line in file.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # what a truncated line held is computed again
                entry = json.loads(line)
                if "fidelity" in entry:
                    self.fidelities[entry["key"]] = Fidelity(**entry["fidelity"])
                else:
                    self.answers[entry["key"]] = Answer(entry["text"], entry["finished"], entry.get("tokens", ()))

    def add_answer(self, key: str, answer: Answer) -> None:
        self.answers[key] = answer
        self._append({"key": key, "tokens": answer.tokens} | answer.summary())

    def add_fidelity(self, key: str, fidelity: Fidelity) -> None:
        self.fidelities[key] = fidelity
        self._append({"key": key, "fidelity": asdict(fidelity)})

    def _append(self, entry: dict[str, Any]) -> None:
        with atomic.writing(self._file), self._file.open("a") as stream:
            # The line break comes first, so that it also ends a line that an interruption truncated.
            stream.write("\n" + json.dumps(entry))


def _answer_keys(backend: _Backend, tuning: str | None, prompt_keys: dict[Question, str]) -> _Keys:
    keys = {}
    for role in backend.roles:
        identity = backend.identity(role), tuning if role == "model" else None
        model_keys = {limit: cache_key(*identity, limit) for limit in set(backend.limits.values())}
        keys[role] = {q: cache_key(model_keys[backend.limits[q]], key) for q, key in prompt_keys.items()}
    return keys


def _choose_format(backend: LocalBackend, engine: Engine, keys: Callable[[], _Keys], cache: _Cache) -> WeightFormat:
    """Take the format that fits here. If none does, answers that were all given in one format can still be scored."""
    try:
        chosen = backend.weight_format = engine.choose_format(backend.longest, len(backend.limits))
        return chosen
    except DoesNotFit:
        for weight_format in _FORMATS:
            backend.weight_format = weight_format
            if all(key in cache.answers for own in keys().values() for key in own.values()):
                return weight_format
        raise


def _describe_format(weight_format: WeightFormat, engine: Engine) -> str:
    if weight_format != "bf16":
        held = f"experts or MLPs in {weight_format.upper()}"
    else:
        held = "a quantized checkpoint, dequantized (bf16)" if engine.reads_quantized else "unquantized weights (bf16)"
    text = f"The answers came from {held}."
    if trained := engine.trained:
        text += f" The run was trained with model.weights={trained.spec.model.weights}"
        matmul = trained.spec.train.matmul
        text += "." if matmul == "bf16" else f" and train.matmul={matmul}."
        if trained.on_quantized_release:
            text += f" {trained.spec.model.path}, a quantized release, stood in for its base."
    return text


def _compare_with_training(engine: Engine, model_key: str, cache: _Cache) -> tuple[dict[str, Any] | None, str]:
    """Return how far the model that answered is from the trained one, and a sentence that says so or why not."""
    assert engine.trained
    try:
        stored = Predictions.read(engine.trained.run, engine.trained.step)
        if (key := cache_key(model_key, stored.log_probs.tolist())) in cache.fidelities:
            return asdict(cache.fidelities[key]), cache.fidelities[key].text
        fidelity = engine.compare(stored)
    except TunewrightError as error:  # the scores stand without it
        return None, f"The predictions were not compared with the trained model's. {error}"
    cache.add_fidelity(key, fidelity)
    return asdict(fidelity), fidelity.text


def _answer_all(
    backend: _Backend, keys: _Keys, cache: _Cache, on_progress: Callable[[int, int], None] | None
) -> dict[Question, dict[str, Answer]]:
    """Return each question's answer from each model, generating and caching those that the file lacks."""
    missing = {key: (role, q) for role, own in keys.items() for q, key in own.items() if key not in cache.answers}
    for done, ((role, question), answer) in enumerate(backend.answer(list(missing.values())), start=1):
        cache.add_answer(keys[role][question], answer)
        if on_progress:
            on_progress(done, len(missing))
    return {question: {role: cache.answers[keys[role][question]] for role in keys} for question in keys["model"]}


def _score_row(
    question: Question, answers: Mapping[str, Answer], metric: str, tolerance: float | None, with_boxes: bool
) -> dict[str, Any]:
    """Score each model's answer to one question. An answer that was cut off is wrong."""
    row: dict[str, Any] = {
        "line": question.line,
        **({"file": question.file} if question.file else {}),
        "task": question.task,
        "metric": metric,
        "question": text_of(question.prompt.messages[-1]),
        "images": question.prompt.images,
        "reference": question.reference,
    }
    for role, answer in answers.items():
        text, score = scored_part(answer.text), Score(0, 0)
        if answer.finished and question.reference:
            score = score_text(metric, question.reference, text, tolerance, question.task)
        row[role] = {"answer": text, "cut_off": not answer.finished, **(asdict(score) if question.reference else {})}
        if with_boxes:
            row[role] |= box_scores(question.reference, text if answer.finished else "", tolerance, question.task)
    return row


def _add_rewards(reward: Reward, rows: list[dict[str, Any]], answers: dict[Question, dict[str, Answer]]) -> list[str]:
    """Give each answer its reward. Return a note on the rows that have none."""
    roles = list(next(iter(answers.values())))
    for role in roles:
        own = [one[role] for one in answers.values()]
        values = reward([q.for_reward for q in answers], [one.text for one in own], [one.tokens or None for one in own])
        for row, value in zip(rows, values, strict=True):
            row["metric"], row[role]["reward"] = reward.name, value
    unscored = sum(any(row[role]["reward"] is None for role in roles) for row in rows)
    if unscored == len(rows):
        raise SpecError(f"{reward.name} returned None for every row, so there is no score.")
    return [f"{reward.name} returned None for {unscored:,} of the rows, which its mean leaves out."] if unscored else []


def _aggregate(rows: list[dict[str, Any]], overlap: int | None) -> dict[str, Any]:
    """Summarize the scores of all rows, of each task, and of the rows that were not trained on."""
    tasks = sorted({row["task"] for row in rows})
    unseen = [row for row in rows if not row["trained_on"]]
    scores = {
        "all": _summarize(rows),
        "tasks": {task: _summarize([row for row in rows if row["task"] == task]) for task in tasks if any(tasks)},
        "overlap": overlap,
        "unseen": _summarize(unseen) if 0 < len(unseen) < len(rows) else None,
    }
    return scores | {"conclusion": _conclusion(scores), "rows": rows}


def _summarize(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"rows": len(rows), "metrics": sorted({row["metric"] for row in rows})}
    roles = [role for role in ("base", "model") if role in rows[0]]
    measured = {
        key: own
        for key in ("em", "f1", "reward", "has_box", "em_any_form")
        if (own := [row for row in rows if all(row[role].get(key) is not None for role in roles)])
    }
    for role in roles:
        summary[role] = {key: interval([row[role][key] for row in own]) for key, own in measured.items()}
        summary[role]["cut_off"] = sum(row[role]["cut_off"] for row in rows) / len(rows)
        answers = ("" if row[role]["cut_off"] else row[role]["answer"] for row in rows)
        summary[role] |= details_of([(r["metric"], r["reference"], a) for r, a in zip(rows, answers, strict=True)])
    if "base" in summary:
        gains = {key: [row["model"][key] - row["base"][key] for row in own] for key, own in measured.items()}
        summary["gain"] = {key: interval(values) for key, values in gains.items()}
        deciding = gains.get("reward", gains.get("em", []))
        summary["fixed"], summary["broken"] = sum(gain > 0 for gain in deciding), sum(gain < 0 for gain in deciding)
    return summary


def interval(values: Sequence[float]) -> dict[str, float]:
    """Return the mean and its 95% percentile bootstrap interval. On per-row differences, this is a paired bootstrap."""
    scale = 10 ** np.ceil(np.log10(np.abs(values).max() or 1))  # a user's own scores may be of any size
    distinct, counts = np.unique((np.asarray(values, float) / scale).round(4), return_counts=True)
    # Drawing how often each distinct value occurs is the same as drawing rows, and does not grow with their number.
    draw = partial(np.random.default_rng(0).multinomial, len(values), counts / len(values), _RESAMPLES // _PARTS)
    means = np.concatenate([draw() @ distinct for _ in range(_PARTS)]) * scale / len(values)
    low, high = np.quantile(means, [0.025, 0.975])
    return {"mean": float(np.mean(values)), "low": float(low), "high": float(high)}


def _conclusion(scores: Mapping[str, Any]) -> str | None:
    """Say whether tuning helped on the rows that were not trained on. Return None if there is no base to compare."""
    summary = scores["unseen"] if scores["overlap"] else scores["all"]
    if not summary:
        return "These scores do not show whether tuning helped, since the run was trained on every row."
    key = "reward" if "reward" in scores["all"]["model"] else "em"
    if key not in summary.get("gain", ()):
        return None
    before, after = (summary[role][key]["mean"] for role in ("base", "model"))
    change = f"exact match went from {before:.1%} to {after:.1%}"
    if key == "reward":
        change = f"{summary['metrics'][0]} went from {before:.4g} to {after:.4g}"
    if "has_box" in summary["model"]:
        before, after = (summary[role]["has_box"]["mean"] for role in ("base", "model"))
        change += f" (answers with a box, from {before:.1%} to {after:.1%})"
    scope = f" This counts only the {summary['rows']:,} rows that were not in training." if scores["overlap"] else ""
    if summary["gain"][key]["low"] > 0:
        return f"Tuning helped: {change}.{scope}"
    if summary["gain"][key]["high"] < 0:
        return f"Tuning did not help: {change}, so this model is worse than the base.{scope}"
    return f"Tuning made no clear difference: {change}, which chance could explain.{scope}"
