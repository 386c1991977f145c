"""Arguments that several commands take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import tunewright
from tunewright.config.spec import UNSET_LAYOUT, keys_in, read_settings
from tunewright.errors import SpecError

Change = str | Mapping[str, Any]

Settings = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Settings such as train.lr=2e-4; a later one wins.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
DATA_HELP = "Rows: a JSONL, JSON, CSV, TSV, Excel or Parquet file, a folder, or a hub data set."
MODEL_HELP = "A hub id or a folder."
Subject = Annotated[str, typer.Argument(metavar="RUN|MODEL", help="A run folder, or a model's hub id or folder.")]
NewTokens = Annotated[int, typer.Option(help="The longest answer, reasoning included.")]
Tolerance = Annotated[
    float | None, typer.Option(help="Let a number be off by this share of the reference, not only by rounding.")
]
Step = Annotated[
    str | None,
    typer.Option(help="A run's checkpoint: its step, best or last. By default, the best if it was validated."),
]
Base = Annotated[str | None, typer.Option("--model", help="Where the run's base is now: a folder or a hub id.")]
Out = Annotated[Path, typer.Option(help="The run folder.")]
Model = Annotated[str | None, typer.Option(help=MODEL_HELP)]
Data = Annotated[str | None, typer.Option(help=DATA_HELP)]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
Recipe = Annotated[str | None, typer.Option(help="Start from these settings; `tunewright recipes` lists them.")]
Tiny = Annotated[
    bool, typer.Option("--tiny", help="Shrink the recipe's model, rows and processes, to try it anywhere.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run, with its own settings.")]
ConfigEnv = Annotated[Path, typer.Argument(metavar="CONFIG.env", help="NVIDIA's config.env works as it is.")]
Steps = Annotated[
    list[str] | None,
    typer.Argument(metavar="STEP...", help="download dataprep convert train merge try (the default), or try base."),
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
    run, changes = tunewright.Run(out), changes_from(settings, model, data, config)
    if not (resume and (run.exists() or not (model or config or settings or recipe))):
        return new_spec(recipe, changes)
    if recipe and tunewright.recipe(recipe).recipe.name != run.spec.recipe.name:
        raise SpecError(f"Cannot resume {out} with the recipe {recipe}, which it did not begin as. Start a new run.")
    return run.spec.updated(UNSET_LAYOUT if _touch_layout(*changes) else {}, *changes)


def new_spec(recipe: str | None, changes: list[Change]) -> tunewright.Spec:
    return tunewright.recipe(recipe, *changes) if recipe else tunewright.Spec().updated(*changes)


def changes_from(settings: list[str] | None, model: str | None, data: str | None, config: Path | None) -> list[Change]:
    flags = {key: value for key, value in (("model.path", model), ("data.path", data)) if value is not None}
    return [read_settings(config) if config else {}, flags, *(settings or [])]


def _touch_layout(*changes: Change) -> bool:
    """A stored layout is a whole. Any new part of one, with the rest of the old, would seldom work."""
    return any(key in UNSET_LAYOUT or key == "parallel.processes" for key in keys_in(*changes))
