"""The arguments and options that several commands share, and how they become a `Spec`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tunewright
from tunewright.config.spec import UNSET_LAYOUT, keys_in, read_settings
from tunewright.errors import SpecError

Change = str | Mapping[str, Any]

DATA_HELP = "The training data: a JSONL, JSON, CSV, TSV, Excel or Parquet file, a folder, or a hub dataset."
MODEL_HELP = "The base model's hub id or folder."

Settings = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE...", help="Settings such as train.lr=2e-4. A later one wins.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else on standard output.")]
RunFolder = Annotated[Path, Argument(help="The run's folder.")]
Out = Annotated[Path, Option(help="The folder for the run's checkpoints, events and report.")]
Model = Annotated[str | None, Option(help=MODEL_HELP)]
Data = Annotated[str | None, Option(help=DATA_HELP)]
Config = Annotated[Path | None, Option(help="A YAML file of settings.")]
Recipe = Annotated[str | None, Option(help="Start from this recipe's settings. `tunewright recipes` lists them.")]
Resume = Annotated[
    bool, Option("--resume", help="Resume the run in --out. Raise train.epochs to train a finished run for longer.")
]
ConfigEnv = Annotated[
    Path, Argument(metavar="CONFIG.env", help="The cookbook's settings. NVIDIA's file works as it is.")
]
Steps = Annotated[
    list[str] | None,
    Argument(
        metavar="STEP...",
        help="The steps to run; by default: download dataprep convert train merge try, and with GRPO_STEPS also grpo "
        "and `try grpo`. `try base` scores the base.",
    ),
]


def training_spec(
    out: Path,
    settings: list[str] | None,
    model: str | None,
    data: str | None,
    config: Path | None,
    resume: bool,
    recipe: str | None = None,
) -> tunewright.Spec:
    """Build the spec for a new run or, when resuming, apply the options to the run's own spec."""
    run = tunewright.Run(out)
    changes = changes_from(settings, model, data, config)
    names_data = settings and any(key.startswith("data.") for key in keys_in(*changes))
    describes_a_run = model or config or recipe or names_data
    if not resume or (describes_a_run and not run.exists()):
        return new_spec(recipe, changes)
    if recipe and tunewright.recipe(recipe).recipe.name != run.spec.recipe.name:
        raise SpecError(f"Cannot resume {out} with the recipe {recipe}, which it did not begin as. Start a new run.")
    # Part of a new layout would seldom work with the rest of the old one, so any change discards the old one.
    changes_layout = any(key in UNSET_LAYOUT or key == "parallel.processes" for key in keys_in(*changes))
    return run.spec.updated(UNSET_LAYOUT if changes_layout else {}, *changes)


def new_spec(recipe: str | None, changes: list[Change]) -> tunewright.Spec:
    return tunewright.recipe(recipe, *changes) if recipe else tunewright.Spec().updated(*changes)


def changes_from(settings: list[str] | None, model: str | None, data: str | None, config: Path | None) -> list[Change]:
    """List the changes in rising order of precedence: the config file, the flags, and KEY=VALUE settings."""
    flags = {key: value for key, value in (("model.path", model), ("data.path", data)) if value is not None}
    return [read_settings(config) if config else {}, flags, *(settings or [])]
