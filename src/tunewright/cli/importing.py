"""The `import` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tunewright
from tunewright.cli.options import Json
from tunewright.cli.output import print_json, say


def import_config(
    file: Annotated[Path, Argument(metavar="FILE.yaml", help="A config of Axolotl or LLaMA-Factory.")],
    gpus: Annotated[int, Option(help="The number of GPUs that it ran on, which multiplies its batch size.")] = 1,
    as_json: Json = False,
) -> None:
    """Print the settings for an Axolotl or LLaMA-Factory config, and list what became of each of its keys."""
    imported = tunewright.import_config(file, gpus=gpus)
    if as_json:
        print_json(asdict(imported))
        return
    say(imported.to_yaml().rstrip())
    say(f"\n{imported.report()}\n\nSave the settings as a file, and give it to `train` as --config.", aside=True)
