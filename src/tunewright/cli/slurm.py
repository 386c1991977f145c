from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import tunewright
from tunewright.cli.options import (
    Config,
    ConfigEnv,
    Data,
    Json,
    Model,
    Out,
    Recipe,
    Resume,
    Settings,
    Steps,
    training_spec,
)
from tunewright.cli.output import print_json, say

app = typer.Typer(help="Queue jobs on a Slurm cluster, and follow them.", no_args_is_help=True)

Target = Annotated[Path, typer.Argument(metavar="RUN|CONFIG.env", help="What the jobs were submitted for.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the scripts, and submit nothing.")]


@app.callback()
def cluster(
    context: typer.Context,
    account: str | None = None,
    partition: Annotated[str | None, typer.Option(help="For the steps that take a GPU.")] = None,
    cpu_partition: Annotated[str | None, typer.Option(help="For the other steps.")] = None,
    time: Annotated[str | None, typer.Option(help="The limit for each job, such as 4:00:00.")] = None,
    gpus: Annotated[str, typer.Option(help="On each node that trains: a count, or such as h200:8.")] = "1",
    nodes: Annotated[int, typer.Option(help="That train.")] = 1,
    cpus: Annotated[int | None, typer.Option(help="On each node. By default 8 a GPU, and at least 16.")] = None,
    memory: Annotated[str | None, typer.Option(help="On each node. By default 64G a GPU.")] = None,
    save_seconds: Annotated[int, typer.Option(help="How long before its limit a job saves and requeues.")] = 300,
    image: Annotated[
        str | None, typer.Option(help="A container image or its file, with Tunewright, for Pyxis.")
    ] = None,
    mount: Annotated[list[Path] | None, typer.Option(help="Another folder for the container; repeatable.")] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(help="Another option, as --sbatch=--qos=high; repeatable.")
    ] = None,
) -> None:
    context.obj = tunewright.Slurm(
        account=account,
        partition=partition,
        cpu_partition=cpu_partition,
        time=time,
        gpus=gpus,
        nodes=nodes,
        cpus=cpus,
        memory=memory,
        save_seconds=save_seconds,
        image=image,
        mounts=tuple(mount or ()),
        sbatch=tuple(sbatch or ()),
    )


@app.command()
def train(
    context: typer.Context,
    out: Out,
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    config: Config = None,
    recipe: Recipe = None,
    resume: Resume = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Queue `tunewright train`."""
    spec = training_spec(out, settings, model, data, config, resume, recipe)
    _say_submitted(tunewright.submit_training(spec, out, context.obj, resume=resume, dry_run=dry_run), dry_run, as_json)


@app.command()
def run(
    context: typer.Context, config: ConfigEnv, steps: Steps = None, dry_run: DryRun = False, as_json: Json = False
) -> None:
    """Queue the cookbook's steps, each to start when the one before has succeeded."""
    _say_submitted(
        tunewright.submit_cookbook(config, *steps or [], slurm=context.obj, dry_run=dry_run), dry_run, as_json
    )


@app.command()
def status(target: Target, as_json: Json = False) -> None:
    """Show each job's state."""
    _say_status(_jobs(target), as_json)


@app.command()
def logs(target: Target, step: Annotated[str | None, typer.Argument(help="By default, the latest.")] = None) -> None:
    """Print a job's log."""
    say(_jobs(target).log(step).rstrip() or "Nothing has been logged yet.")


@app.command()
def cancel(target: Target, as_json: Json = False) -> None:
    """Cancel the jobs that have not ended."""
    names = _jobs(target).cancel()
    if as_json:
        print_json({"cancelled": names})
    else:
        say(f"Cancelled {', '.join(names)}." if names else "Every job had ended.")


def _jobs(target: Path) -> "tunewright.Jobs":
    from tunewright.cookbook.config import read_config
    from tunewright.launch.jobs import folder_beside

    return tunewright.Jobs(read_config(target).jobs if target.is_file() else folder_beside(target))


def _say_submitted(jobs: "tunewright.Jobs", dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        _say_status(jobs, as_json)
    elif as_json:
        print_json(jobs.scripts)
    else:
        say("\n".join(jobs.scripts.values()))


def _say_status(jobs: "tunewright.Jobs", as_json: bool) -> None:
    if as_json:
        print_json([asdict(job) for job in jobs.status()])
        return
    for job in jobs.status():
        say(f"{job.name:<10}{job.id:<10}{job.state}{'' if job.reason == 'None' else f' ({job.reason})'}")
    say(f"The scripts and logs are in {jobs.folder}.")
