"""The cookbook's steps as a chain of Slurm jobs, each of which runs one step of `tunewright run`."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from tunewright.cookbook.base import Base
from tunewright.cookbook.config import Config, read_config
from tunewright.cookbook.dataprep.folder import Dataprep
from tunewright.cookbook.experiment import Experiment
from tunewright.cookbook.order import chosen_steps
from tunewright.errors import SpecError
from tunewright.launch.cluster import Slurm, Task
from tunewright.launch.jobs import Jobs, submit
from tunewright.launch.script import is_image_file

_NEMO_IMAGE = re.compile(r"[/#]nvidian?/nemo(:|$)")
_log = logging.getLogger("tunewright")


def submit_cookbook(config: str | Path, *steps: str, slurm: Slurm, dry_run: bool = False) -> Jobs:
    """Queue these steps, or the usual ones. Each job reads the file again when it starts."""
    path = Path(config).expanduser().absolute()
    settings, chosen = read_config(path), chosen_steps(steps)
    if settings.image and not slurm.image:
        if _NEMO_IMAGE.search(settings.image):
            _log.warning("CONTAINER_IMAGE is NVIDIA's NeMo image, which has no Tunewright, so no container is used.")
        else:
            image = settings.image
            slurm = replace(slurm, image=str(path.parent / Path(image).expanduser()) if is_image_file(image) else image)
    _check_ahead(settings, chosen)
    processes = slurm.processes(settings.spec.parallel.processes)
    if "train" in chosen and slurm.gpu_count and processes < (asked := settings.layout.get("GPUS_PER_NODE", 0)):
        _log.warning(f"The file asks for GPUS_PER_NODE={asked}, but training gets only what --gpus={slurm.gpus} gives.")
    recipe, workspace, spec = settings.recipe, settings.workspace, settings.spec
    named = (spec.model.path, spec.lora.init, spec.data.validation, *map(recipe.path, recipe.names))
    places = [path, workspace, recipe.hub_cache, *(Path(name) for name in named if isinstance(name, str | Path))]
    saves = {
        "download": (settings.model_dir, "*.safetensors"),
        "dataprep": (workspace / "dataprep", "*.png"),
        "train": (settings.run, "state.json"),
        "try": (settings.run / "eval", "answers.jsonl"),
        "try base": (workspace / "base" / "eval", "answers.jsonl"),
    }
    tasks = [
        Task(
            name=step.replace(" ", "-"),
            arguments=("run", str(path), step),
            on_gpu=step in ("train", "try", "try base"),
            online=step in ("download", "dataprep"),
            saves=saves.get(step),
            uses=tuple(places),
            processes=processes if step == "train" else 1,
        )
        for step in chosen
    ]
    return submit(slurm, tasks, settings.jobs, {}, dry_run)


def _check_ahead(settings: Config, steps: list[str]) -> None:
    """Mistakes that need not wait in the queue to be refused."""
    if {"train", "merge", "try"} & {*steps}:
        Experiment(settings, Base(settings)).check_settings()
    if "dataprep" in steps and Dataprep(settings.workspace / "dataprep", settings.recipe).pending():
        for key in settings.recipe.names:
            if (source := settings.recipe.path(key)) and not settings.recipe.is_here(key):
                raise SpecError(f"{key} names {source}, which does not exist.")
