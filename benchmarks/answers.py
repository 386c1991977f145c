"""Time the whole Super VL, with adapters, answering as many rows as the finance cookbook holds out.

    python benchmarks/answers.py [--rows N] [--batch-size N] [KEY=VALUE...]

The weights are random, so nearly every answer runs to the limit. The time includes loading the model and the images.
"""

import argparse
import json
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import torch

import tunewright
from tunewright.benchmark.bench import write_workload

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("settings", nargs="*")
parser.add_argument("--rows", type=int, default=2943)
parser.add_argument("--batch-size", type=int, help="by default, as many rows as fit")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    spec = write_workload(
        "finance", folder, "train.batch_size=1", f"train.max_steps={arguments.rows}", *arguments.settings
    )
    run = tunewright.train(spec.updated("train.max_steps=1", "train.save=true"), folder / "run")
    with chdir(folder):  # the rows name their images from here
        rows = [json.loads(line) for line in Path(spec.data.path).read_text().splitlines()]
        started = time.perf_counter()
        answers = tunewright.generate(run, rows, max_new_tokens=128, batch_size=arguments.batch_size)
        seconds = time.perf_counter() - started

words = [word for answer in answers for word in answer.text.split()]
result = {"rows": len(answers), "seconds": round(seconds, 1), "new_tokens": len(words)}
if torch.cuda.is_available():
    result["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
print(json.dumps(result | {"distinct_tokens": len(set(words)), "stopped_early": sum(a.finished for a in answers)}))
