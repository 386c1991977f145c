"""A training job for a Slurm cluster, whose compute nodes may have no network."""

from pathlib import Path

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data import loader
from tunewright.data.chat_template import template_text
from tunewright.launch.cluster import Slurm, Task
from tunewright.launch.jobs import Jobs, folder_beside, submit
from tunewright.plan.validate import validated
from tunewright.runs.folder import SPEC, Run, check_available
from tunewright.training import identity, ranks
from tunewright.training.objectives import objective_of


def submit_training(spec: Spec, out: str | Path, slurm: Slurm, *, resume: bool = False, dry_run: bool = False) -> Jobs:
    """Fetch the model and the data here, then queue `train`. It saves and requeues before its time runs out."""
    run, folder = Run(Path(out).expanduser().resolve()), folder_beside(out)
    check_available(run, resume)
    spec = loader.pin_data(validated(spec, run=run))
    sources = loader.data_sources(spec)
    model = hub.locate(spec.model, weights=not dry_run)
    spec = spec.updated(
        {"model": hub.pin(spec.model, model).model_dump(), "data.template": template_text(spec.data.template)},
    )
    spec, other_models = objective_of(spec).fetch(spec, weights=not dry_run)
    if run.exists():  # a changed setting should not wait in the queue to be refused
        identity.resumed_spec(spec, run)
    processes = slurm.processes(spec.parallel.processes)
    if processes > 1 or not slurm.gpus_by_hand:  # otherwise one task starts its own workers, on GPUs unknown to us
        spec = ranks.for_launcher(spec, run, processes)
    ranks.check_layout(spec)
    used = [run.path, model, *other_models, *(file for source in sources.values() for file in source.files.values())]
    used += [Path(spec.lora.init).expanduser().absolute()] if spec.lora.init else []
    task = Task(
        name="train",
        arguments=("train", "--config", str(folder / SPEC), "--out", str(run.path), "--resume"),
        on_gpu=True,
        saves=(run.path, "state.json"),
        uses=tuple(map(_with_its_blobs, used)),
        processes=processes,
    )
    return submit(slurm, [task], folder, {SPEC: spec.to_yaml()}, dry_run)


def _with_its_blobs(path: Path) -> Path:
    """A snapshot in the hub's cache holds only links to files beside it."""
    return next((folder.parent for folder in path.parents if folder.name == "snapshots"), path)
