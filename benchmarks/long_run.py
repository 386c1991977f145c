"""Over 200 steps on a true-width slice of Super VL: does FP8 follow BF16's loss, and does memory stay flat?

python benchmarks/long_run.py [KEY=VALUE...]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch

import tunewright
from tunewright.benchmark.bench import write_workload
from tunewright.benchmark.debug_model import super_vl_config

SETTINGS = ("model.weights=nvfp4", "train.max_steps=200", "train.batch_size=8", "train.recompute=selective")


def train(spec: tunewright.Spec, out: Path) -> list[dict]:
    """The steps, each with its own peak of memory, and what was held when it ended."""
    steps = []

    def watch(event: dict) -> None:
        if event["event"] == "step":
            steps.append(event | {"held_gib": round(torch.cuda.memory_allocated() / 2**30, 3)})
            torch.cuda.reset_peak_memory_stats()

    tunewright.train(spec, out, on_event=watch)
    return steps


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "config.json").write_text(json.dumps(super_vl_config("MEM*E")))
    spec = write_workload("finance", folder, f"model.path={folder}", *SETTINGS, *sys.argv[1:])
    runs = {matmul: train(spec.updated(f"train.matmul={matmul}"), folder / matmul) for matmul in ("bf16", "fp8")}

for matmul, steps in runs.items():
    print(f"{matmul}: steps, mean loss, longest step's tokens, peak GiB, GiB held after the last")
    for part in (steps[start : start + 40] for start in range(0, len(steps), 40)):
        loss, tokens, peak = mean(s["loss"] for s in part), *(max(s[k] for s in part) for k in ("tokens", "peak_gib"))
        print(f"{part[0]['step']:4}-{part[-1]['step']:<4}{loss:9.4f}{tokens:8}{peak:8.2f}{part[-1]['held_gib']:9.3f}")
gaps = [fp8["loss"] - bf16["loss"] for bf16, fp8 in zip(runs["bf16"], runs["fp8"], strict=True)]
print(f"BF16's loss goes from {runs['bf16'][0]['loss']:.3f} to {runs['bf16'][-1]['loss']:.3f}.")
print(f"FP8's minus BF16's: {mean(gaps):+.4f} on average, and {max(map(abs, gaps)):.4f} at most in any step.")
