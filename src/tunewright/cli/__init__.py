"""The command line. Each command is a thin call of the public API."""

import logging
import os
import sys
import time
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from tunewright.cli import deployment, evaluation, training
from tunewright.cli.output import NoteHandler, say
from tunewright.errors import DiskFull, TunewrightError, exit_status, is_disk_full
from tunewright.launch.dist_env import is_secondary_rank
from tunewright.runs.child import collect_less

_HELP = """Fine-tune Nemotron-H, other mixtures of experts and Hugging Face models. Begin with:

tunewright train --model MODEL --data rows.jsonl --out RUN
"""

app = typer.Typer(help=_HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(training.train)
app.add_typer(training.data_app, name="data")
app.command()(training.plan)
app.command("eval")(evaluation.evaluate)
app.command()(evaluation.chat)
app.command()(evaluation.ask)
app.command()(evaluation.compare)
app.command()(evaluation.score)
app.command()(evaluation.export)
app.command()(training.track)
app.command()(training.recipes)
app.command("import")(training.import_config)
app.command()(training.demo)
app.command()(training.run)
app.command()(training.bench)
app.command()(deployment.serve)
app.command()(deployment.operator)
app.command(hidden=True)(deployment.vet)
app.command(hidden=True)(deployment.export_job)
app.command(hidden=True)(deployment.score_job)
app.add_typer(deployment.pod_app, name="pod", hidden=True)
deployment.slurm_app.command()(deployment.serve)
app.add_typer(deployment.slurm_app, name="slurm")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"tunewright {version('tunewright')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Take the options that come before a command."""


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
    log.disabled = is_secondary_rank()
    level = logging.getLevelNamesMapping().get((os.environ.get("LOG_LEVEL") or "INFO").strip().upper())
    log.setLevel(level or logging.INFO)
    if not level:  # it may be meant for another program
        log.warning("LOG_LEVEL is ignored, since it is not DEBUG, INFO, WARNING or ERROR.")


def _fail(error: TunewrightError) -> NoReturn:
    if error.shown_elsewhere:
        time.sleep(1)  # a launcher may kill the rank that shows the error as soon as this one exits
    else:
        with suppress(OSError):  # the log may be on the disk that is full
            say(f"Error: {error}", style="red", aside=True)
    sys.exit(exit_status(error))
