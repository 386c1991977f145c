"""Time the finance workload on BF16 weights, with as many of Super VL's layers as the card and the host hold together.

    python benchmarks/exact_weights.py [KEY=VALUE...]

It pins most of the host's free memory.
"""

import json
import sys
import tempfile
from bisect import bisect
from pathlib import Path

import torch

import tunewright
from tunewright.benchmark.stand_in import SUPER_PATTERN, super_vl_config
from tunewright.errors import SpecError
from tunewright.models import lora
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.plan import memory, search
from tunewright.training import hardware
from tunewright.training.planning import footprint

SETTINGS = ("model.weights=bf16", *sys.argv[1:])
DEVICE, SPEC = hardware.choose_device("cuda"), tunewright.Spec().updated(*SETTINGS)
FREE = hardware.free_bytes(DEVICE, SPEC.train.memory_gib)
HOST = hardware.host_bytes(DEVICE) - 2 * memory.GIB  # the rows are yet to be read


def too_many(layers: int) -> bool:
    """For a step to go through in one pack. Each pack copies every streamed layer twice."""
    model, tokens = (
        NemotronH(NemotronHFamily(super_vl_config(SUPER_PATTERN[:layers]))),
        search.AMPLE_MICRO_BATCH_TOKENS,
    )
    model.use(model.random_weights(0, DEVICE), mtp=True)
    trained_values = lora.count_values(lora.select(model.lora_targets(), SPEC.lora), SPEC.lora)
    try:
        memory.choose(SPEC, footprint(SPEC, model, torch.bfloat16, trained_values), FREE, tokens, tokens, HOST)
    except SpecError:
        return True
    return False


with tempfile.TemporaryDirectory() as folder:
    layers = bisect(range(1, len(SUPER_PATTERN) + 1), False, key=too_many)
    Path(folder, "config.json").write_text(json.dumps(super_vl_config(SUPER_PATTERN[:layers])))
    print(json.dumps(tunewright.bench("finance", f"model.path={folder}", *SETTINGS)))
