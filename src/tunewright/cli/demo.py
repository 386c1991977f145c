from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import tunewright
from tunewright.cli.options import Json
from tunewright.cli.output import print_json, say, training_progress


def demo(
    workspace: Annotated[Path, typer.Option(help="Where the pages, the run and the model go.")] = Path(
        "tunewright-demo"
    ),
    as_json: Json = False,
) -> None:
    """Tune a small vision model on generated finance pages, and score it beside the base."""
    with training_progress() as show:
        result = tunewright.demo(workspace, on_event=show)
    if as_json:
        print_json(asdict(result))
        return
    for row in result.rows:
        say(f"\n{row.question}\n  reference: {row.reference}")
        say(f"  model:     {row.tuned}", "green" if row.tuned == row.reference else "red")
        say(f"  base:      {row.base}", "dim")
    say("")
    for name, (base, tuned) in (("Exact match", result.exact), ("Right figure, in any form", result.figure_found)):
        say(f"{name}: base {base}/{len(result.rows)}, tuned {tuned}/{len(result.rows)}", "bold")
    say("The pages are generated and their figures made up, so these scores say nothing about real reports.")
    say(f"The merged model is in {result.merged}.")
