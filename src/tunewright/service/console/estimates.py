"""What the planner expects of a job, from the statistics that the check of its data has kept."""

import math
import subprocess
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from tunewright.config.spec import Spec, TrainSpec
from tunewright.launch.dist_env import free_memory
from tunewright.plan.forecast import Forecast, forecast_from_config
from tunewright.plan.gpus import Gpu, find_gpu
from tunewright.plan.job import BatchStats
from tunewright.training.objectives import objective_of


def estimate(spec: Spec, statistics: dict[str, Any], card: Gpu) -> Forecast:
    def count_rows(spec: Spec, *_: object) -> tuple[Spec, BatchStats]:
        blind = spec.method == "full" and not statistics["learns_from_images"]
        return spec.updated({"full.projector": False} if blind else {}), _rows(statistics, spec.train)

    return forecast_from_config(objective_of(spec).with_defaults(spec), card, free_memory(), count_rows)


@cache
def own_card() -> Gpu | None:
    """This machine's first, if it has one that the planner knows."""
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return find_gpu(names.partition("\n")[0])


def _rows(statistics: dict[str, Any], train: TrainSpec) -> BatchStats:
    """The first epoch stands for the others."""
    lengths, size = statistics["lengths"], train.batch_size
    in_epochs = math.ceil(statistics["rows"] / size) * train.epochs if train.epochs else None
    steps = min(filter(None, (in_epochs, train.max_steps)))

    def batches() -> Iterator[list[int]]:
        for start in range(0, len(lengths), size):
            yield [length for sides in lengths[start : start + size] for length in sides]

    return BatchStats.sampled(islice(batches(), steps), statistics["longest"], steps, **statistics["shares"])
