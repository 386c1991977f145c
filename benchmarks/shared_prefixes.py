"""Time DPO on the whole Super VL with and without shared prefixes, in alternate steps of one run.

    python benchmarks/shared_prefixes.py [KEY=VALUE...]

Prompts have 1,000 tokens and answers 100, and every step takes the same pairs. `model.path` gives another config.json.
"""

import json
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from statistics import mean

import tunewright
from tunewright.benchmark.bench import RowKind, Workload
from tunewright.benchmark.debug_model import super_vl_config
from tunewright.cookbook.rows import write_rows
from tunewright.training.trainer import Trainer

SETTINGS = "objective=dpo", "model.init=random", "model.weights=nvfp4", "train.max_steps=8", "train.save=false"
WARM_UP_STEPS = 2
SHOWN = "step", "loss", "grad_norm", "tokens", "computed_tokens", "packs", "seconds", "peak_gib"


def write_pairs(folder: Path, spec: tunewright.Spec) -> tunewright.Spec:
    """Each row's rejected answer is the answer of the row before it."""
    spec = Workload(super_vl_config(), {}, (RowKind(1, 1000, 100),)).write(folder, spec, spec.train.batch_size)
    rows = [json.loads(line)["messages"] for line in Path(spec.data.path).read_text().splitlines()]
    pairs = ({"prompt": row[:1], "chosen": row[1:], "rejected": rows[n - 1][1:]} for n, row in enumerate(rows))
    return spec.updated({"data.path": write_rows(folder / "pairs.jsonl", pairs)})


def show(event: dict) -> None:
    if event["event"] == "step":
        print(json.dumps({key: event.get(key) for key in SHOWN}), flush=True)


# No setting turns sharing off, so every second batch hides its prefixes. The reference's batch is the first.
find_prefixes, turns = Trainer._find_prefixes, cycle([True, False])
Trainer._find_prefixes = lambda trainer, examples: find_prefixes(trainer, examples) if next(turns) else []

with tempfile.TemporaryDirectory() as name:
    spec = write_pairs(Path(name), tunewright.Spec().updated(*SETTINGS, *sys.argv[1:]))
    run = tunewright.train(spec, Path(name, "run"), on_event=show)
    steps, result = run.events("step")[WARM_UP_STEPS:], {"recompute": run.spec.train.recompute}
for kind, shares in ("unshared", False), ("shared", True):
    own = [step for step in steps if (step["computed_tokens"] < step["tokens"]) == shares]
    result |= {f"{kind}_{key}": round(mean(step[key] for step in own), 4) for key in ("computed_tokens", "seconds")}
print(json.dumps(result | {"speedup": round(result["unshared_seconds"] / result["shared_seconds"], 3)}))
