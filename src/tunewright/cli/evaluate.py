from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import tunewright
from tunewright.cli.options import Base, Json, Step, Subject, Tolerance
from tunewright.cli.output import counting_progress, print_json
from tunewright.cli.scores import say_scores, say_skipped, without_rows
from tunewright.config.spec import keys_in
from tunewright.errors import SpecError


def evaluate(
    model: Subject,
    data: Annotated[str, typer.Option(help="Held-out rows: a file, or the test split of a folder or a hub data set.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[data.max_skipped=SHARE]", help="The share of rows that may be left unscored."),
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=NAME", help="As data.columns, in place of the run's; repeatable.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where answers are kept: RUN/eval, or ./eval for a model.")] = None,
    step: Step = None,
    base: Base = None,
    metric: Annotated[str, typer.Option(help="auto, exact, number or tatqa.")] = "auto",
    tolerance: Tolerance = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The longest answer, reasoning included: 512, or more for a longer reference.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Rows answered at once: on a GPU all that fit, else 16.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Ask this OpenAI-compatible server, and load nothing.")] = None,
    served_model: Annotated[str | None, typer.Option(help="The model's name on the server.")] = None,
    served_base: Annotated[str | None, typer.Option(help="The base's name on the server, to compare with.")] = None,
    as_json: Json = False,
) -> None:
    """Answer held-out rows, score them beside the base's answers, and write the report."""
    mapped = tunewright.Spec().updated(*(f"data.columns.{change}" for change in column or []))
    if others := keys_in(*settings or []) - {"data.max_skipped"}:
        raise SpecError(f"eval takes only the setting data.max_skipped, and not {min(others)}.")
    with counting_progress() as show:
        result = tunewright.evaluate(
            model,
            data,
            out=out,
            step=step,
            base=base,
            columns=mapped.data.columns if column else None,
            metric=metric,
            tolerance=tolerance,
            max_skipped=tunewright.Spec().updated(*settings).data.max_skipped if settings else None,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            url=url,
            served_model=served_model,
            served_base=served_base,
            on_progress=partial(show, "answered"),
        )
    say_skipped(result)
    if as_json:
        print_json(without_rows(result))
    else:
        say_scores(result)
