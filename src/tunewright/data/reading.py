"""A job's training and validation rows, and what the two have in common."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from tunewright.config.spec import Spec
from tunewright.data import dataset, loader, streaming
from tunewright.data.columns import Columns
from tunewright.data.corpus.locating import locate, streams, validation_format
from tunewright.data.dataset import DataReport
from tunewright.data.encoder import Encoder
from tunewright.data.files.source import Source, find_rows, held_out
from tunewright.data.loader import Data, Shuffled
from tunewright.data.rows import RowKind
from tunewright.data.skipped import describe_skipped, is_too_many
from tunewright.data.store import Examples
from tunewright.data.template_arguments import check_given_args, describe_template_args, with_template_args
from tunewright.errors import DataError, SpecError
from tunewright.training.objectives import objective_of


@dataclass(frozen=True)
class Split:
    training: Examples
    validation: Examples
    report: DataReport  # with the overlap, and any validation file's own report


def sources(spec: Spec) -> dict[str, Source]:
    """What each name of data stands for."""
    found = streaming.sources(spec) if streams(spec) else {"data.path": find_rows(spec.data.path, spec.data.format)}
    if isinstance(spec.data.validation, str):
        kind = validation_format(spec.data.validation, spec.data.format) if streams(spec) else "rows"
        kind = "customizer" if spec.data.format == "customizer" else kind
        found["data.validation"] = locate(spec.data.validation, kind, "validation")
    return found


def pinned(spec: Spec) -> Spec:
    """The same data, named so that it is found again. A mistake here should not wait for a model's download."""
    Columns.of(spec.data)
    if streams(spec):
        return streaming.pinned(spec)
    return spec.updated({key: source.name for key, source in sources(spec).items()})


def read_split(spec: Spec, encoder: Encoder) -> Split:
    kept, split_by = held_out(spec.data), spec.data.split_by
    training, report = _read(spec, encoder, spec.data.path, "train")
    report = with_template_args(report, encoder)
    if split_by and training and not any(training.keys("document")):
        raise DataError(f"data.split_by={split_by}, but no row of {spec.data.path} has a value for it.")
    if not (kept and training):
        return Split(training, training.subset([]), report)
    if isinstance(kept, str):
        validation, validation_report = _read(spec, encoder, kept, "validation")
        if kept == spec.data.path:
            validation_report = replace(validation_report, path=f"{kept} (validation)")
        report = replace(report, validation=validation_report)
    else:
        training, validation = _hold_out(training, kept, spec.train.seed)

    shared, notes = _shared(training, validation, "prompt"), list(report.notes)
    leaks = {"ask what a training row asks": shared}
    if split_by:
        leaks[f"share their {split_by} with a training row"] = _shared(training, validation, "document")
    for what, lines in leaks.items():
        if lines:
            counts, (line, twin) = f"{len(lines):,} of {len(validation):,}", lines[0]
            notes.append(f"{counts} validation rows {what}, which flatters the model: {line} matches {twin}.")
    return Split(training, validation, replace(report, overlap=len(shared), notes=tuple(notes)))


def _read(spec: Spec, encoder: Encoder, path: str, split: str) -> tuple[Examples, DataReport]:
    """A few pairs among conversations, or the reverse, are skipped as any bad row is. More refuse the job."""
    pairs = objective_of(spec).takes_pairs
    examples, report = dataset.read_examples(path, encoder, split, RowKind(pairs))
    unsuitable = report.rows - report.preference_pairs if pairs else report.preference_pairs
    if 0 < unsuitable < report.rows and not is_too_many(unsuitable, report.rows, spec.data.max_skipped):
        return dataset.read_examples(path, encoder, split, RowKind(pairs, only=True))
    return examples, report


def read_data(spec: Spec, folder: Path, today: date, begun: bool = False) -> tuple[Data, list[DataReport]]:
    """If the run has `begun`, its rows were accepted then, and their fingerprint will show any change."""
    if streams(spec):
        return streaming.read_data(spec, folder, today, begun)
    encoder = Encoder(folder, spec.data, today)
    split = read_split(spec, encoder)
    reports = [replace(split.report, validation=None), *filter(None, [split.report.validation])]
    for report in reports:
        if cause := unsuited(spec, report):
            raise SpecError(cause)
        dataset.require_rows(report, 1 if begun else spec.data.max_skipped)
    if not begun:
        check_given_args(split.report, encoder)
    return Data(encoder, split.training, split.validation, Shuffled(split.training)), reports


def notes(spec: Spec, data: Data, reports: list[DataReport]) -> Iterator[str]:
    if not objective_of(spec).trains_on_every_token and data.encoder and data.encoder.has_plain_template:
        yield "The model has no chat template, so a plain one is used (User: ... Assistant: ...). Exports include it."
    for report in reports:
        if report.skipped:
            counts = f"{len(report.skipped):,} of {len(report.skipped) + report.rows:,}"
            yield f"Skipping {counts} rows.{describe_skipped(report.path, report.skipped)}"
        yield from report.notes
        yield from describe_template_args(report)


def unsuited(spec: Spec, report: DataReport) -> str | None:
    pairs, others = report.preference_pairs, report.rows - report.preference_pairs
    if not objective_of(spec).takes_pairs and pairs:
        return (
            f"{report.path} holds {pairs:,} preference pairs, which need objective=dpo. "
            "To imitate the preferred answers, set data.columns.completion=chosen."
        )
    if objective_of(spec).takes_pairs and others:
        return (
            f"objective=dpo needs a chosen and a rejected answer in each row, and {others:,} of {report.rows:,} in "
            f"{report.path} have only one. Remove them, or set data.columns.chosen and data.columns.rejected."
        )
    return None


def _hold_out(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """Whole groups in a seeded order, while each brings the count nearer to the share."""
    groups, wanted, held = _groups(examples), max(1, round(share * len(examples))), set[int]()
    for number in loader.shuffled(len(groups), seed, "validation"):
        if len(groups[number]) < 2 * (wanted - len(held)):
            held.update(groups[number])
    held = held or {*min(groups, key=len)}
    if len(held) == len(examples):
        kind = "documents" if any(examples.keys("document")) else "different prompts"
        kind = "rows" if len(groups) == len(examples) else kind
        raise DataError(f"data.validation={share} leaves none of the {len(groups)} {kind} to train on. Lower it.")
    return examples.subset(index for index in range(len(examples)) if index not in held), examples.subset(sorted(held))


def _groups(examples: Examples) -> list[list[int]]:
    """Rows that a shared document or an equal prompt joins, directly or through other rows."""
    leaders = list(range(len(examples)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for kind in ("document", "prompt"):
        first = dict[bytes, int]()
        for row, key in enumerate(examples.keys(kind)):
            if key:
                leaders[leader(row)] = leader(first.setdefault(key, row))
    groups = defaultdict(list)
    for row in range(len(examples)):
        groups[leader(row)].append(row)
    return list(groups.values())


def _shared(training: Examples, validation: Examples, kind: str) -> list[tuple[str, str]]:
    """The line of each validation row whose key a training row has too, and the line of that row."""
    lines = dict(zip(reversed(training.keys(kind)), reversed(training.keys("origin")), strict=True))
    pairs = zip(validation.keys(kind), validation.keys("origin"), strict=True)
    return [(line, lines[key]) for key, line in pairs if key and key in lines]
