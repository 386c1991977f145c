"""Measure the KL divergence between GRPO's sampler and its trainer, with the sampler's routing replayed and without.

    python benchmarks/sampler_mismatch.py [KEY=VALUE...]

The model is the first 11 layers of Super at full width, with random weights and NVFP4 experts. Its adapters are first
trained for 30 supervised steps. GRPO then takes the steps of `tunewright bench stars`, with words for pictures.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import tunewright
from tunewright.benchmark.bench import WORKLOADS, write_workload
from tunewright.data.packing import MicroBatch

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "config.json").write_text(json.dumps(WORKLOADS["eighth"].config))
    shared = f"model.path={folder}", "model.weights=nvfp4", "lora.experts=shared", *sys.argv[1:]
    for part in "sft", "grpo":
        (folder / part).mkdir()
    spec = write_workload("moe", folder / "sft", "train.max_steps=30", "train.lr=1e-3", "train.save=true", *shared)
    start = tunewright.train(spec, folder / "start")
    result = {"supervised_losses": [round(step["loss"], 3) for step in start.events("step")[::29]]}

    spec = write_workload("stars", folder / "grpo", "train.max_steps=2", *shared).updated({"lora.init": start.path})
    for kind in "replayed", "own_routing":
        steps = tunewright.train(spec, folder / kind).events("step")
        result[kind] = {key: fmean(step[key] for step in steps) for key in ("sampler_kl", "entropy")}
        MicroBatch.computed_routes = lambda _: None  # no setting turns replaying off
print(json.dumps(result))
