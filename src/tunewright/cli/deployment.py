"""The commands for servers and clusters: `serve`, `operator`, `slurm`, and the hidden ones that the service runs."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Exit, Option, Typer

import tunewright
from tunewright.cli import options
from tunewright.cli.options import Json, training_spec
from tunewright.cli.output import print_json, print_result, say
from tunewright.runs import atomic
from tunewright.service.server import DEFAULT_HOME, Settings

slurm_app = Typer(help="Submit jobs to a Slurm cluster, and follow them.", no_args_is_help=True)
pod_app = Typer(help="Internal: the commands that run in the service's training pods on Kubernetes.")

Target = Annotated[Path, Argument(metavar="RUN|CONFIG.env", help="The run or cookbook whose jobs were submitted.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the batch scripts without submitting them.")]
PodFolder = Annotated[Path, Argument(help="The job's working folder.")]


def serve(
    context: Context,
    home: Annotated[Path, Option(help="The folder for the service's files, jobs and database.")] = DEFAULT_HOME,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs TUNEWRIGHT_TOKEN or --no-auth.")
    ] = Settings.host,
    port: Annotated[int, Option(help="The port to listen on, or 0 for any free one.")] = Settings.port,
    root_path: Annotated[str, Option(help="The path prefix under which a proxy exposes the service.")] = "",
    no_auth: Annotated[bool, Option("--no-auth", help="Listen on any address without requiring a token.")] = False,
    allowed_hosts: Annotated[
        list[str] | None, Option("--allow-host", help="Another host name that clients use. Repeatable.")
    ] = None,
    database: Annotated[
        str | None, Option(envvar="TUNEWRIGHT_DATABASE", help="A PostgreSQL URL. The default is SQLite in --home.")
    ] = None,
    models: Annotated[Path | None, Option(help="A model catalogue in Customizer's YAML format.")] = None,
    runs: Annotated[Path | None, Option(help="A folder of command-line runs to show in the console.")] = None,
    data_store: Annotated[
        str | None, Option(envvar="TUNEWRIGHT_DATA_STORE", help="The URL of an external Data Store to use.")
    ] = None,
    entity_store: Annotated[
        str | None, Option(envvar="TUNEWRIGHT_ENTITY_STORE", help="The URL of an external Entity Store to use.")
    ] = None,
    kubernetes: Annotated[Path | None, Option(help="Train in Kubernetes pods, with the settings in this file.")] = None,
    max_upload_gb: Annotated[
        float, Option(min=0, help="The size limit of one upload, in GB.")
    ] = Settings.max_upload_gb,
    timeout_hours: Annotated[float | None, Option(min=0, help="Fail a job if one of its stages takes longer.")] = None,
    keep_days: Annotated[
        float,
        Option(min=0, max=36_500, help="Remove a job's folder this long after it ends. Unpublished work is kept."),
    ] = Settings.keep_days,
    llama_cpp: Annotated[
        Path | None, Option(help="A checkout of llama.cpp, with which the console can export GGUF files.")
    ] = None,
) -> None:
    """Serve NeMo Customizer's API, its data and entity stores, and inference on one port."""
    tunewright.serve(
        home,
        host=host,
        port=port,
        root_path=root_path,
        token=os.environ.get("TUNEWRIGHT_TOKEN", "").strip() or None,  # a Secret made from a file ends in a newline
        no_auth=no_auth,
        allowed_hosts=tuple(allowed_hosts or ()),
        database=database,
        models=models,
        runs=runs,
        data_store=data_store,
        entity_store=entity_store,
        max_upload_gb=max_upload_gb,
        slurm=context.obj,  # which `tunewright slurm serve` sets
        kubernetes=kubernetes,
        timeout_hours=timeout_hours,
        keep_days=keep_days,
        llama_cpp=llama_cpp,
    )


def operator(
    image: Annotated[str | None, Option(help="The Tunewright image to run in place of NVIDIA's.")] = None,
    pull_secret: Annotated[list[str] | None, Option(help="An image pull Secret for that image. Repeatable.")] = None,
    namespace: Annotated[list[str] | None, Option(help="A namespace to watch; by default, all. Repeatable.")] = None,
    own_kind_only: Annotated[
        bool, Option("--own-kind-only", help="Handle only Customizer resources, so as to run beside NVIDIA's operator.")
    ] = False,
) -> None:
    """Run the Kubernetes operator, which deploys the service for each NemoCustomizer resource."""
    tunewright.operate(image, namespaces=namespace or (), pull_secrets=pull_secret or (), own_kind_only=own_kind_only)


@slurm_app.callback()
def slurm_options(
    context: Context,
    account: Annotated[str | None, Option(help="The Slurm account to charge.")] = None,
    partition: Annotated[str | None, Option(help="The partition for jobs that need a GPU.")] = None,
    cpu_partition: Annotated[str | None, Option(help="The partition for jobs that need no GPU.")] = None,
    time: Annotated[str | None, Option(help="The time limit of each job, such as 4:00:00.")] = None,
    gpus: Annotated[str, Option(help="The GPUs per training node: a count, or a type and count such as h200:8.")] = "1",
    nodes: Annotated[int, Option(help="The number of training nodes.")] = 1,
    cpus: Annotated[int | None, Option(help="The CPUs per node. The default is 8 per GPU, and at least 16.")] = None,
    memory: Annotated[str | None, Option(help="The memory per node. The default is 64G per GPU.")] = None,
    save_seconds: Annotated[int, Option(help="Save a checkpoint and requeue this long before the time limit.")] = 300,
    image: Annotated[str | None, Option(help="Run in this container image, which has Tunewright, with Pyxis.")] = None,
    mounts: Annotated[
        list[Path] | None, Option("--mount", help="Another folder to mount in the container. Repeatable.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, Option(help="An option for sbatch, as in --sbatch=--qos=high. Repeatable.")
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
        mounts=tuple(mounts or ()),
        sbatch=tuple(sbatch or ()),
    )


@slurm_app.command("train")
def slurm_train(
    context: Context,
    out: options.Out,
    settings: options.Settings = None,
    model: options.Model = None,
    data: options.Data = None,
    config: options.Config = None,
    recipe: options.Recipe = None,
    resume: options.Resume = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Submit `tunewright train` as a Slurm job."""
    spec = training_spec(out, settings, model, data, config, resume, recipe)
    jobs = tunewright.submit_training(spec, out, context.obj, resume=resume, dry_run=dry_run)
    _print_submitted(jobs, dry_run, as_json)


@slurm_app.command("run")
def slurm_run(
    context: Context,
    config: options.ConfigEnv,
    steps: options.Steps = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Submit the cookbook's steps as Slurm jobs, each of which starts when the one before has succeeded."""
    jobs = tunewright.submit_cookbook(config, *steps or [], slurm=context.obj, dry_run=dry_run)
    _print_submitted(jobs, dry_run, as_json)


@slurm_app.command("status")
def slurm_status(target: Target, as_json: Json = False) -> None:
    """Print the state of each job."""
    _print_status(_jobs_of(target), as_json)


@slurm_app.command("logs")
def slurm_logs(
    target: Target, step: Annotated[str | None, Argument(help="The step's name. The default is the latest.")] = None
) -> None:
    """Print a job's log."""
    say(_jobs_of(target).log(step).rstrip() or "Nothing has been logged yet.")


@slurm_app.command("cancel")
def slurm_cancel(target: Target, as_json: Json = False) -> None:
    """Cancel the jobs that have not ended."""
    names = _jobs_of(target).cancel()
    text = f"Cancelled {', '.join(names)}." if names else "Every job had already ended."
    print_result({"cancelled": names}, as_json, text)


def _jobs_of(target: Path) -> "tunewright.Jobs":
    from tunewright.cookbook.config import read_config
    from tunewright.launch.slurm import folder_beside

    return tunewright.Jobs(read_config(target).jobs if target.is_file() else folder_beside(target))


def _print_submitted(jobs: "tunewright.Jobs", dry_run: bool, as_json: bool) -> None:
    if dry_run:
        print_result(jobs.scripts, as_json, *jobs.scripts.values())
    else:
        _print_status(jobs, as_json)


def _print_status(jobs: "tunewright.Jobs", as_json: bool) -> None:
    if as_json:
        print_json([asdict(job) for job in jobs.status()])
        return
    for job in jobs.status():
        say(f"{job.name:<10}{job.id:<10}{job.state}{'' if job.reason == 'None' else f' ({job.reason})'}")
    say(f"The scripts and logs are in {jobs.folder}.")


# The service runs the remaining commands itself. They import torch or the service's extras, which --help must not.


def vet(
    config: Annotated[Path, Argument(help="The job's YAML file of settings.")],
    notes: Annotated[Path, Argument(help="The JSON file to which warnings are written.")],
) -> None:
    """Internal: validate a service job's settings and data."""
    from tunewright.service import child_tasks

    atomic.write_text(notes, json.dumps(child_tasks.vet(tunewright.Spec.load(config))))


def export_job(
    run: options.RunFolder,
    to: Annotated[Literal["peft", "merged"], Option(help="Write an adapter or a merged model.")],
    out: Annotated[Path, Option(help="The folder to write.")],
) -> None:
    """Internal: export the files that a service job publishes."""
    from tunewright.service import child_tasks

    child_tasks.export_job(run, out, to)


def score_job(
    run: options.RunFolder,
    data: Annotated[Path, Argument(help="A dataset's folder.")],
    name: Annotated[str, Argument(help="The dataset's name, for the report.")],
    split: Annotated[str, Argument(help="The dataset's rows to score.")],
    metric: Annotated[str, Argument(help="A built-in metric.")],
    longest: Annotated[int, Argument(help="The most tokens to generate, unless a reference needs more.")],
    out: Annotated[Path, Argument(help="The folder to which progress and scores are written.")],
) -> None:
    """Internal: score a service job against its base."""
    from tunewright.service import child_tasks

    child_tasks.score_job(tunewright.Run(run), data, name, split, metric, longest, out)


@pod_app.command("fetch")
def pod_fetch(folder: PodFolder, models: Annotated[Path, Argument(help="The folder of base models.")]) -> None:
    """Internal: download a job's inputs into its pod."""
    from tunewright.launch.kubernetes import pod

    pod.fetch(folder, models)


@pod_app.command("run")
def pod_run(
    folder: PodFolder,
    processes: Annotated[int, Argument(help="The number of processes in this pod.")],
    arguments: Annotated[list[str], Argument(help="The tunewright command to run.")],
) -> None:
    """Internal: run one step of a job in its pod."""
    from tunewright.launch.kubernetes import pod

    raise Exit(pod.run(folder, processes, arguments))
