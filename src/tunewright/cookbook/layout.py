"""From the GPUs and the degrees that `config.env` asks for, and those that are there, to `parallel.*` settings."""

import logging
from typing import Any

import torch

from tunewright.config.spec import UNSET_LAYOUT
from tunewright.cookbook.config import Config
from tunewright.distributed.world import launched_size
from tunewright.errors import SpecError
from tunewright.training import ranks

_DEGREES = {"TRAIN_TP": "parallel.tp", "TRAIN_PP": "parallel.pp", "TRAIN_EP": "parallel.ep"}
_log = logging.getLogger("tunewright")


def choose_layout(config: Config) -> dict[str, Any]:
    """What it leaves out is for the planner. It says so wherever the file's keys are not followed."""
    asked, launched = config.layout, launched_size()
    gpus = 0 if config.spec.train.device == "cpu" else torch.cuda.device_count()
    if launched or "parallel.processes" in config.settings:
        processes = launched or config.spec.parallel.processes
    else:
        processes = max(1, min(gpus, asked.get("GPUS_PER_NODE", gpus))) if asked else 1
    count = {} if launched else {"parallel.processes": processes}
    degrees = {setting: asked[key] for key, setting in _DEGREES.items() if key in asked}
    used = f"{processes} {'GPUs' if gpus else 'CPU processes'}" if processes > 1 else "one GPU" if gpus else "the CPU"

    def instead(what: str) -> dict[str, Any]:
        if max(asked.values(), default=1) > 1:
            _log.warning(f"The file asks for {' '.join(f'{key}={value}' for key, value in asked.items())}, {what}")
        return count

    if config.settings & UNSET_LAYOUT.keys():
        return instead(f"but the layout in SETTINGS wins. This run uses {used}.") if degrees else count
    planned = f"This run uses {used}{', in the layout that the planner chooses' * (processes > 1)}."
    if processes < asked.get("GPUS_PER_NODE", 1):
        return instead(f"which is more than this job has. {planned}")
    try:
        ranks.check_layout(config.spec.updated({"parallel.processes": processes}, degrees))
    except SpecError as error:
        return instead(f"which cannot work here. {error} {planned}")
    return count | degrees
