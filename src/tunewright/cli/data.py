from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import tunewright
from tunewright.cli.options import DATA_HELP, MODEL_HELP, Json, Settings
from tunewright.cli.output import plain, print_json, results, say
from tunewright.data.report import group_by_reason
from tunewright.errors import DataError

if TYPE_CHECKING:
    from tunewright.data.inspection import ShownRow
    from tunewright.data.report import DataReport

app = typer.Typer(help="Look at data as a model will see it.", no_args_is_help=True)

_MOST_NAMED = 10  # rows skipped for one reason; of more, the reason is given once with their count

File = Annotated[str, typer.Argument(help=DATA_HELP)]
Model = Annotated[str, typer.Option(help=MODEL_HELP)]


@app.command()
def check(file: File, model: Model, settings: Settings = None, as_json: Json = False) -> None:
    """Count rows, tokens, duplicates and overlap, and say which rows training would skip, and why."""
    report = tunewright.check_data(spec := _spec(file, model, settings))
    refusal = _refusal(report, spec.data.max_skipped)
    if as_json:
        print_json(_report_as_json(report))
    else:
        _describe(report, str(refusal or ""))
    if refusal:
        raise refusal


@app.command()
def show(file: File, model: Model, settings: Settings = None, as_json: Json = False) -> None:
    """Print each row as the model sees it. What carries loss is green or, without colour, in ⟦brackets⟧."""
    for row in tunewright.show_data(_spec(file, model, settings)):
        if as_json:
            print_json(_as_json(row))
        elif row.rejected:
            _print(row, ", chosen")
            _print(row.rejected, ", rejected")
        else:
            for number, example in enumerate((*row.earlier, row), start=1):
                _print(example, f", example {number} of {len(row.earlier) + 1}" if row.earlier else "")


def _report_as_json(report: "DataReport") -> dict[str, object]:
    validation = report.validation and _report_as_json(report.validation)
    return asdict(report) | {"skipped": [row.as_json() for row in report.skipped], "validation": validation}


def _as_json(row: "ShownRow") -> dict[str, object]:
    def tokens(example: "ShownRow") -> dict[str, object]:
        return {"input_ids": example.input_ids, "supervised": example.supervised}

    optional = {
        "file": row.file,
        "rejected": row.rejected and tokens(row.rejected),
        "earlier": [*map(tokens, row.earlier)],
    }
    return {"line": row.line, **tokens(row), "skipped": row.skipped} | {key: x for key, x in optional.items() if x}


def _print(row: "ShownRow", side: str = "") -> None:
    counts = f"{len(row.input_ids):,} tokens, {sum(row.supervised):,} with loss"
    file = f" of {row.file}" if row.file and not row.skipped else ""  # the reason names it
    say(f"--- line {row.line}{file}{side}: {f'skipped: {row.skipped}' if row.skipped else counts}", "bold")
    marks = "{}" if results.color_system and not results.no_color else "⟦{}⟧"
    pieces = (plain(marks.format(text), "green") if target else plain(text, "dim") for text, target in row.pieces)
    results.print(Text.assemble(*pieces))


def _spec(file: str, model: str, settings: list[str] | None) -> tunewright.Spec:
    return tunewright.Spec().updated({"data.path": file, "model.path": model}, *settings or [])


def _refusal(report: "DataReport", max_skipped: float) -> DataError | None:
    from tunewright.data.report import require_rows  # it imports torch, which --help must not

    try:
        for part in filter(None, [report, report.validation]):
            require_rows(part, max_skipped)
    except DataError as error:
        return error
    return None


def _describe(report: "DataReport", refusal: str) -> None:
    """A reason that the refusal will give with its count is not given twice."""
    from tunewright.data.dataset import describe_template_args

    for reason, rows in zip(report.skipped_reasons, group_by_reason(report.skipped), strict=True):
        if len(rows) <= _MOST_NAMED:
            for row in rows:
                say(f"{report.path}, line {row.line}: {row.reason}", "yellow")
        elif (line := f"{report.path}, {reason}") not in refusal:
            say(line, "yellow")
    say(f"{report.rows:,} usable rows, {len(report.skipped):,} skipped; {report.images:,} images.")
    for columns, count in report.columns.items():
        say(f"  {count:,} read as {columns}")
    if report.preference_pairs:
        say(f"{report.preference_pairs:,} are preference pairs. The counts of tokens cover both sides.")
    say(f"{report.tokens:,} tokens, {report.supervised_tokens:,} with loss.")
    say(f"Tokens in a row: {', '.join(f'{name} {count:,}' for name, count in report.lengths.items())}.")
    overlap = "" if report.overlap is None else f"; {report.overlap:,} validation rows are also asked in training"
    say(f"{report.duplicates:,} duplicates{overlap}.")
    for sentence in describe_template_args(report):
        say(sentence)
    for note in report.notes:
        say(note, "yellow")
    if report.validation:
        say(f"\nValidation, {report.validation.path}:", "bold")
        _describe(report.validation, refusal)
