"""Arguments that several commands take."""

from typing import Annotated

import typer

Settings = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Settings such as train.lr=2e-4; a later one wins.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
MODEL_HELP = "A hub id or a folder."
