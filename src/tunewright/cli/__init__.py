"""The command line. Each command is a thin call of the public API."""

import logging
import os
import sys
import time
from contextlib import suppress
from typing import NoReturn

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
from tunewright.errors import DiskFull, TunewrightError, exit_status, is_disk_full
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
    try:
        _set_up_process()
        app(prog_name="tunewright")
    except TunewrightError as error:
        _fail(error)
    except Exception as error:
        if not is_disk_full(error):
            raise
        _fail(DiskFull(f"The disk is full ({error}). Free some space and try again."))


def _set_up_process() -> None:
    """Quieten the libraries, and print our own log unless this is a rank other than the main one."""
    collect_less()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("tunewright")
    log.addHandler(NoteHandler())
    log.setLevel(logging.INFO)
    log.disabled = follows()


def _fail(error: TunewrightError) -> NoReturn:
    if error.echo:
        time.sleep(1)  # a launcher may kill the rank that shows the error as soon as this one exits
    else:
        with suppress(OSError):  # the log may be on the disk that is full
            say(f"Error: {error}", style="red", aside=True)
    sys.exit(exit_status(error))
