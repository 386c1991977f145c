import json
from pathlib import Path
from typing import Annotated, Literal

import typer

import tunewright
from tunewright.runs import atomic


def vet(config: Path, notes: Path) -> None:
    """For the service alone: check a job's settings and rows, and write what there is to say of them."""
    from tunewright.service.jobs import vetting  # it imports torch, which --help must not

    atomic.write_text(notes, json.dumps(vetting.vet(tunewright.Spec.load(config))))


def export_job(
    run: Path, to: Annotated[Literal["peft", "merged"], typer.Option()], out: Annotated[Path, typer.Option()]
) -> None:
    """For the service alone: write all that a job publishes."""
    from tunewright.service.jobs import vetting

    vetting.export_job(run, out, to)
