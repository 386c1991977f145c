"""The `data check` and `data show` commands."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Option, Typer

import tunewright
from tunewright.cli.options import DATA_HELP, MODEL_HELP, Json, Settings, changes_from, new_spec
from tunewright.cli.output import plain, print_json, say, stdout
from tunewright.data.report import DataReport, group_by_reason, require_rows
from tunewright.errors import DataError
from tunewright.training.objectives import SamplingPlan, objective_of

if TYPE_CHECKING:
    from tunewright.data.inspection import ShownRow

app = Typer(help="Inspect training data as a model will see it.", no_args_is_help=True)

_MAX_LISTED = 10  # if more rows are skipped for one reason, the reason is printed once, with their count

File = Annotated[str, Argument(help=DATA_HELP)]
Model = Annotated[str, Option(help=MODEL_HELP)]


@app.command()
def check(file: File, model: Model, settings: Settings = None, as_json: Json = False) -> None:
    """Count the rows, tokens and duplicates, and list the rows that training would skip."""
    spec = new_spec(None, changes_from(settings, model, file, None))
    report = tunewright.check_data(spec)
    error = _training_error(report, spec.data.max_skipped)
    if as_json:
        print_json(_report_json(report))
    else:
        _print_report(report, str(error or ""), objective_of(spec).sampling(spec))
    if error:
        raise error


@app.command()
def show(file: File, model: Model, settings: Settings = None, as_json: Json = False) -> None:
    """Print each row as the model sees it. Tokens in the loss mask are green or, without colour, in ⟦brackets⟧."""
    spec = new_spec(None, changes_from(settings, model, file, None))
    for row in tunewright.show_data(spec):
        if as_json:
            print_json(_row_json(row))
        elif row.rejected:
            _print_row(row, ", chosen")
            _print_row(row.rejected, ", rejected")
        else:
            for number, example in enumerate((*row.earlier, row), start=1):
                _print_row(example, f", example {number} of {len(row.earlier) + 1}" if row.earlier else "")


def _training_error(report: DataReport, max_skipped: float) -> DataError | None:
    """Return the error with which training would refuse this data, if any."""
    try:
        for part in filter(None, [report, report.validation]):
            require_rows(part, max_skipped)
    except DataError as error:
        return error
    return None


def _report_json(report: DataReport) -> dict[str, object]:
    validation = report.validation and _report_json(report.validation)
    return asdict(report) | {"skipped": [row.as_json() for row in report.skipped], "validation": validation}


def _print_report(report: DataReport, error: str, sampling: SamplingPlan | None) -> None:
    """Print the report, leaving out any summary of skipped rows that the `error` will repeat."""
    from tunewright.data.dataset import describe_template_args  # it imports torch, which --help must not

    for reason, rows in zip(report.skipped_reasons, group_by_reason(report.skipped), strict=True):
        if len(rows) <= _MAX_LISTED:
            for row in rows:
                say(f"{report.path}, line {row.line}: {row.reason}", "yellow")
        elif (line := f"{report.path}, {reason}") not in error:
            say(line, "yellow")
    media = f"{report.images:,} images" + (f" and {report.videos:,} videos" if report.videos else "")
    say(f"Found {report.rows:,} usable rows with {media}, and skipped {len(report.skipped):,} rows.")
    for columns, count in report.columns.items():
        say(f"  {count:,} read as {columns}")
    if report.preference_pairs:
        say(f"{report.preference_pairs:,} rows are preference pairs. The token counts include both answers.")
    if sampling:
        answers = f"{sampling.generations:,} answer{'s' * (sampling.generations > 1)}"
        say(f"The rows are prompts, with {report.tokens:,} tokens in all.")
        say(f"Training samples {answers} to each, of up to {sampling.max_new_tokens:,} tokens, and learns from those.")
    else:
        say(f"There are {report.tokens:,} tokens, of which {report.supervised_tokens:,} count in the loss.")
    say(f"Tokens per row: {', '.join(f'{name} {count:,}' for name, count in report.lengths.items())}.")
    say(f"{report.duplicates:,} rows are duplicates.")
    if report.overlap is not None:
        say(f"{report.overlap:,} validation rows have a prompt that is also in the training data.")
    for sentence in describe_template_args(report):
        say(sentence)
    for note in report.notes:
        say(note, "yellow")
    if report.validation:
        say(f"\nValidation data, {report.validation.path}:", "bold")
        _print_report(report.validation, error, sampling)


def _row_json(row: "ShownRow") -> dict[str, object]:
    def tokens(example: "ShownRow") -> dict[str, object]:
        return {"input_ids": example.input_ids, "supervised": example.supervised}

    optional = {
        "file": row.file,
        "reference": row.reference,
        "rejected": row.rejected and tokens(row.rejected),
        "earlier": [*map(tokens, row.earlier)],
    }
    return {"line": row.line, **tokens(row), "skipped": row.skipped} | {key: x for key, x in optional.items() if x}


def _print_row(row: "ShownRow", label: str) -> None:
    counts = f"{len(row.input_ids):,} tokens"
    counts = f"{counts}, {sum(row.supervised):,} in the loss" if row.reference is None else f"a prompt of {counts}"
    file = f" of {row.file}" if row.file and not row.skipped else ""  # a skipped row's reason names its file
    say(f"--- line {row.line}{file}{label}: {f'skipped: {row.skipped}' if row.skipped else counts}", "bold")
    marks = "{}" if stdout.color_system and not stdout.no_color else "⟦{}⟧"
    pieces = (plain(marks.format(text), "green") if in_loss else plain(text, "dim") for text, in_loss in row.pieces)
    stdout.print(Text.assemble(*pieces))
    if row.reference:
        say(f"Reference, which the model does not see: {row.reference}", "green")
