"""The service's work that needs torch or a tokenizer. It runs only in child processes; the server never imports it.

`vet` and `export_job` are the commands of a job's `check` and `export` stages, and `score_job` scores an ended job. Run
as a module, this is the console's data check: it receives a spec and replies with `inspect_dataset`'s result.
"""

import json
import logging
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import date
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data import dataset, loader
from tunewright.data.columns import MAX_COLUMNS, Columns
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.files import RawRow, column_name
from tunewright.data.images import thumbnail
from tunewright.data.loader import ShuffledLoader, TrainingData
from tunewright.data.questions import prompt_of
from tunewright.data.report import DataReport, require_rows
from tunewright.data.schemas import parse_row
from tunewright.data.sources import DataSource, find_rows, validation_setting
from tunewright.data.tables import UnknownColumns
from tunewright.errors import DataError, ModelError, SpecError, TunewrightError
from tunewright.evaluation.evaluate import evaluate
from tunewright.exporting.export import export
from tunewright.models import lora
from tunewright.models.registry import open_model
from tunewright.plan import validate
from tunewright.runs import atomic
from tunewright.runs.child import collect_less, connect_to_parent
from tunewright.runs.folder import Run
from tunewright.service.jobs import PROGRESS, SCORES, VLLM_FOLDER
from tunewright.training import planning
from tunewright.training.samples import trained_on

_log = logging.getLogger("tunewright")
_MAX_SKIPPED, _MAX_LENGTHS, _BINS = 500, 100_000, 30
_SAMPLES, _MAX_IMAGES, _THUMBNAIL = 12, 4, (480, 320)
_MAX_CHARACTERS, _MAX_PIECES, _MAX_REPEATS = 3000, 200, 8
_FIRST_ROWS, _MAX_CELL, _EXAMPLES = 5, 50_000, 20


def vet(spec: Spec) -> list[str]:
    """Raise the errors that `train` would for the settings and data, and return its notes. Examples stay cached."""
    notes: list[str] = []
    spec = loader.pin_data(validate.validated(spec, notes.append))
    folder = hub.locate(spec.model, weights=True)
    planning.check_layout(spec, folder)
    if spec.method == "lora":
        lora.select(open_model(folder, spec, torch.device("cpu")).lora_targets(), spec.lora)
    return [*notes, *loader.data_notes(spec, *loader.read_data(spec, folder, date.today()))]


def export_job(run: Path, out: Path, to: Literal["peft", "merged"]) -> None:
    """Export the best checkpoint. An adapter is also written in vLLM's layout, if vLLM can load it.

    Only a merge is run and compared with the trained model, since an adapter's export holds no GPU.
    """
    report = export(run, out, to=to, step="best", compare=False)
    _log.info(f"Wrote step {report.step}.")
    if report.fidelity:
        _log.info(report.fidelity.text)
    if to == "peft":
        try:
            report = export(run, out / VLLM_FOLDER, to="vllm", step="best", compare=False)
        except (SpecError, ModelError) as error:
            _log.warning(f"The adapter is not offered in vLLM's layout: {error}")
    for note in report.notes:
        _log.warning(note)


def score_job(run: Run, data: Path, name: str, split: str, metric: str, longest: int, out: Path) -> None:
    """Score the run and its base on a split of a dataset, and write a summary with some of the wrong answers."""

    def on_progress(done: int, total: int) -> None:
        atomic.write_text(out / PROGRESS, json.dumps([done, total]))

    rows = replace(_held_out(run, data, split), name=name)
    results = evaluate(run, rows, metric=metric, max_skipped=1, default_max_new_tokens=longest, on_progress=on_progress)
    wrong = [row | {"images": []} for row in results["rows"] if not row["model"]["em"]][:_EXAMPLES]
    summary = {
        key: value for key, value in results.items() if key not in ("rows", "skipped", "model", "data", "report")
    }
    atomic.write_text(out / SCORES, json.dumps({"results": summary | {"wrong": wrong}}))


@dataclass(frozen=True)
class _ListedRows(DataSource):
    listed: tuple[RawRow, ...] = ()

    def rows(self, columns: Collection[str]) -> Iterator[RawRow]:
        return iter(self.listed)


def _held_out(run: Run, data: Path, split: str) -> DataSource:
    """Read a split, confined to its dataset. Without files of its own, validation is the rows not trained on."""
    is_share = split == "validation" and not isinstance(validation_setting(run.spec.data), str)
    source, columns = find_rows(str(data), "customizer", "train" if is_share else split), Columns.of(run.spec.data)
    rows, prompts, unreadable = [], [], []
    for raw in source.rows(columns.known):
        try:
            prompts.append(prompt_of(parse_row(raw.row(), raw.image_root(confined=True), columns)))
            rows.append(raw)
        except DataError as error:
            unreadable.append(replace(raw, problem=str(error)))
    if is_share and rows:
        rows = [raw for raw, seen in zip(rows, trained_on(run, prompts) or (), strict=False) if not seen]
        if not rows:
            raise DataError("The rows that this job held out cannot be told from the others. Choose another dataset.")
    listed = rows if is_share and rows else rows + unreadable
    return _ListedRows(source.name, source.files, source.root, listed=tuple(listed))


def inspect_dataset(spec: Spec) -> dict[str, Any]:
    """Return the first rows with the check's result, or with the problem that stopped it."""
    found: dict[str, Any] = {}
    with suppress(TunewrightError):  # the check meets the same error
        found["first_rows"] = _first_rows(spec)
    try:
        return found | check_dataset(spec)
    except TunewrightError as error:
        return found | {"problem": str(error)}


def _first_rows(spec: Spec) -> list[dict[str, Any]]:
    """Return the first rows as cells of text, whatever their columns are named, for the user to choose among those."""
    source, known = find_rows(spec.data.path, spec.data.format), Columns.of(spec.data).known
    try:
        rows = list(islice(source.rows(known), 10 * _FIRST_ROWS))
    except UnknownColumns as error:
        rows = list(islice(source.rows({*known, *map(column_name, error.names)}), 10 * _FIRST_ROWS))
    objects = [row for row in rows if isinstance(row.value, dict)][:_FIRST_ROWS]
    return [{"line": row.line, "cells": [*map(_cell, islice(row.value.items(), 2 * MAX_COLUMNS))]} for row in objects]


def _cell(column: tuple[object, object]) -> tuple[str, str]:
    name, value = column
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return str(name), "" if value is None else text[:_MAX_CELL]


def check_dataset(spec: Spec) -> dict[str, Any]:
    """Return the data report, a length histogram, some sample examples and the statistics that the planner needs."""
    encoder = Encoder(Path(spec.model.path), spec.data)
    split = dataset.read_split(spec, encoder)
    mostly_pairs = 2 * split.report.preference_pairs > split.report.rows
    if any(0 < part.preference_pairs < part.rows for part in filter(None, [split.report, split.report.validation])):
        split = dataset.read_split(
            spec.updated({"data.max_skipped": 1}), encoder
        )  # which lists those of the other kind
    found = {
        "report": _report(split.report),
        "obstacle": _obstacle(spec, split.report),
        "mostly_pairs": mostly_pairs,
        "held_out": 0 if split.report.validation else len(split.validation),
    }
    if not split.training:
        return found
    data = TrainingData(encoder, split.training, split.validation, ShuffledLoader(split.training))
    lengths = [len(sequence) for rows in (data.training, data.validation) for sequence in flatten_examples(rows)]
    width = max(lengths) // _BINS + 1
    return found | {
        "histogram": {"width": width, "counts": np.bincount(np.array(lengths) // width).tolist()},
        "samples": [_sample(encoder, row) for row in data.training[:_SAMPLES]],
        "statistics": _statistics(spec, data),
    }


def _obstacle(spec: Spec, report: DataReport) -> str | None:
    """Say why a job would refuse these rows, if it would."""
    for part in filter(None, [report, report.validation]):
        try:
            require_rows(part, spec.data.max_skipped)
        except DataError as error:
            return str(error)
        if dataset.objective_mismatch(spec, part):
            rows = "These rows" if part is report else "The validation rows"
            kind = "are preference pairs" if part.preference_pairs else "have one answer each"
            if part is not report:
                return f"{rows} {kind}, unlike the training rows. Replace the files with rows of one kind."
            return f"{rows} {kind}, so they need {'objective=dpo' if part.preference_pairs else 'objective=sft'}."
    return None


def _report(report: DataReport) -> dict[str, Any]:
    shortened = asdict(replace(report, skipped=report.skipped[:_MAX_SKIPPED], skipped_reasons=()))
    validation = report.validation and _report(report.validation)
    return shortened | {"skipped_count": len(report.skipped), "validation": validation}


def _statistics(spec: Spec, data: TrainingData) -> dict[str, Any]:
    """Summarize the data for the planner. `lengths` has each example's sequence lengths, in the first epoch's order."""
    without_answers = Spec(model=spec.model, data=spec.data)  # `estimate` adds those that a job samples
    batches = planning.describe_batches(without_answers if data.training[0].scoring else spec, data)
    order = dataset.shuffled_indices(len(data.training), spec.train.seed, 0)
    return {
        "rows": len(order),
        "lengths": [list(map(len, flatten_examples([data.training[row]]))) for row in order[:_MAX_LENGTHS]],
        "longest": batches.longest,
        "shares": {"supervised_share": batches.supervised_share, "image_share": batches.image_share},
        "learns_from_images": any(row.learns_from_images for row in data.training),
    }


def _sample(encoder: Encoder, row: Example) -> dict[str, Any]:
    sequences = [
        {"tokens": len(example), "supervised": int(example.loss_mask.sum()), "pieces": _pieces(encoder, example)}
        for example in flatten_examples([row])
    ]
    images = [thumbnail(place, _THUMBNAIL) for place in row.images[:_MAX_IMAGES]]
    sample = {"line": row.line, "file": row.file, "pair": bool(row.rejected), "sequences": sequences, "images": images}
    return sample | ({"reference": _abridged(row.scoring["reference"])} if row.scoring else {})


def _pieces(encoder: Encoder, example: Example) -> list[tuple[str, bool]]:
    """Return the example's text, split wherever the loss mask changes."""
    runs = groupby(zip(example.ids.tolist(), example.loss_mask.tolist(), strict=True), key=lambda pair: pair[1])
    pieces = [(_abridged("".join(_texts(encoder, [token for token, _ in run]))), target) for target, run in runs]
    rest = len(pieces) - _MAX_PIECES
    return pieces[:_MAX_PIECES] + [(f"\n[{rest:,} more pieces]", False)] * (rest > 0)


def _texts(encoder: Encoder, ids: list[int]) -> Iterator[str]:
    """Decode the tokens, abbreviating long runs of one token, such as an image's."""
    plain = list[int]()
    for token, run in groupby(ids):
        if (times := len(list(run))) <= _MAX_REPEATS:
            plain += [token] * times
        else:
            yield f"{encoder.decode(plain)}[{encoder.decode([token])} {times:,} times]"
            plain = []
    yield encoder.decode(plain)


def _abridged(text: str) -> str:
    half, extra = _MAX_CHARACTERS // 2, len(text) - _MAX_CHARACTERS
    return f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}" if extra > 0 else text


if __name__ == "__main__":
    collect_less()
    parent = connect_to_parent()
    signal.alarm(int(sys.argv[1]))  # so that it ends in time even if the server has been killed
    parent.send(inspect_dataset(Spec.model_validate_json(parent.receive())))
