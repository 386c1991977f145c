"""The command line. Each command is a thin call of the public API."""

import logging
import os
import sys
import time

import typer

from tunewright.cli import (
    ask,
    bench,
    data,
    demo,
    evaluate,
    export,
    operator,
    plan,
    pod,
    recipes,
    run,
    score,
    serve,
    slurm,
    track,
    train,
    vet,
)
from tunewright.cli.output import NoteHandler, say
from tunewright.errors import TunewrightError
from tunewright.launch.seat import follows
from tunewright.runs.child import collect_less

app = typer.Typer(
    help="Fine-tune Nemotron-H and Hugging Face models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(run.run)
app.add_typer(data.app, name="data")
app.command()(plan.plan)
app.command()(train.train)
app.command()(track.track)
app.command()(recipes.recipes)
app.command()(export.export)
app.command("eval")(evaluate.evaluate)
app.command()(ask.ask)
app.command()(score.score)
app.command()(bench.bench)
app.command()(serve.serve)
app.command()(operator.operator)
app.command(hidden=True)(vet.vet)
app.command(hidden=True)(vet.export_job)
app.add_typer(pod.app, name="pod", hidden=True)
slurm.app.command()(serve.serve)
app.add_typer(slurm.app, name="slurm")


def main() -> None:
    collect_less()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("tunewright")
    log.addHandler(NoteHandler())
    log.setLevel(logging.INFO)
    try:
        log.disabled = follows()
        app(prog_name="tunewright")
    except TunewrightError as error:
        if error.echo:
            time.sleep(1)  # a launcher may kill the rank that shows it as soon as this one exits
        else:
            say(f"Error: {error}", style="red", aside=True)
        sys.exit(2)
