"""Time the finance workload on BF16 weights, with as many of Super VL's layers as the GPU and the host hold together.

    python benchmarks/exact_weights.py [KEY=VALUE...]

It pins most of the host's free memory.
"""

import json
import sys
import tempfile
from bisect import bisect
from pathlib import Path

import tunewright
from tunewright.benchmark.debug_model import SUPER_PATTERN, super_vl_config
from tunewright.errors import SpecError
from tunewright.models.registry import find_family
from tunewright.plan import memory
from tunewright.plan.gpus import GPUS
from tunewright.plan.job import BatchStats, JobProfile
from tunewright.plan.search import AMPLE_MICRO_BATCH_TOKENS, plan_single_process
from tunewright.training import hardware

SETTINGS = ("model.weights=bf16", *sys.argv[1:])
DEVICE, SPEC = hardware.choose_device("cuda"), tunewright.Spec().updated(*SETTINGS)
FREE = hardware.free_bytes(DEVICE, SPEC.train.memory_gib)
HOST = hardware.host_bytes(DEVICE) - 2 * memory.GIB  # the rows are yet to be read


def too_many(layers: int) -> bool:
    """Whether a step needs more than one micro-batch. Each of those copies every offloaded layer twice."""
    shape = find_family(super_vl_config(SUPER_PATTERN[:layers])).shape(SPEC, "bf16", print).as_trained(SPEC)
    batches = BatchStats.alike(AMPLE_MICRO_BATCH_TOKENS, 1, steps=1)
    try:
        plan_single_process(JobProfile(SPEC, shape, batches, GPUS["H200"], FREE, HOST))
    except SpecError:
        return True
    return False


with tempfile.TemporaryDirectory() as folder:
    layers = bisect(range(1, len(SUPER_PATTERN) + 1), False, key=too_many)
    Path(folder, "config.json").write_text(json.dumps(super_vl_config(SUPER_PATTERN[:layers])))
    print(json.dumps(tunewright.bench("finance", f"model.path={folder}", *SETTINGS)))
