"""Run one rank of each stage of a many-GPU job on one GPU, and compare its peak memory with the plan's.

    python benchmarks/one_rank.py cookbook|sft|long [KEY=VALUE...]

The other ranks are PyTorch's fake process group, which moves no data. So the routers are made to share tokens evenly,
the losses mean nothing and are not checked, nothing is saved, and the time is that of the arithmetic alone.
"""

import gc
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import tunewright
from tunewright.benchmark.bench import WORKLOADS, RowKind
from tunewright.plan.layout import Layout
from tunewright.training import checks
from tunewright.training.checkpoint import Checkpointer

FINANCE = WORKLOADS["finance"]
FULL = {"method": "full", "train.lr": 6e-6}
CASES = {  # rows, and settings; the GPUs are those of NVIDIA's recipes, but that an H200 stands in for a GB200
    "cookbook": (FINANCE, "H200", {"parallel": {"processes": 8, "tp": 2, "ep": 8}}),
    "sft": (
        replace(FINANCE, kinds=(RowKind(0.5, 1300, 2000, image=True), RowKind(0.5, 2096, 2000)), spread=0),
        "H100",
        FULL | {"parallel": {"processes": 64, "stages": (44, 44), "ep": 32}, "train.batch_size": 1280},
    ),
    "long": (
        replace(FINANCE, kinds=(RowKind(1, 65536, 65536),), spread=0),
        "H200",
        FULL
        | {"parallel": {"processes": 128, "stages": (38, 50), "cp": 32, "ep": 64}}
        | {"train.batch_size": 8, "data.max_length": 131072},
    ),
}
MEMORY_GIB = {"H100": 78, "H200": None}
STEPS = 2  # the optimizer's moments exist from the end of the first


def echo(output, rows, *_):
    output.copy_(rows)


def run_rank(spec, rank, out):
    steps = []

    def log(checkpointer, kind, **fields):
        if kind == "step":
            steps.append(fields)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=spec.parallel.processes)
    with (
        patch.object(dist, "all_to_all_single", echo),
        patch.multiple(checks, check_finite=lambda *_: None, check_gradients_arrive=lambda *_: None),
        patch.object(Checkpointer, "log", log),
        patch("tunewright.training.job.write_run_report"),
    ):
        tunewright.train(spec, out)
    dist.destroy_process_group()
    gc.collect()
    seconds = median(step["seconds"] for step in steps[1:])
    return {"rank": rank, "seconds": seconds} | {key: steps[-1].get(key) for key in ("peak_gib", "packs")}


def main(case, *settings):
    workload, gpu, given = CASES[case]
    usual = {"model.init": "random", "train.max_steps": STEPS, "train.memory_gib": MEMORY_GIB[gpu]}
    spec = tunewright.Spec().updated(usual, {"moe.force_balance": True, "train.save": False}, given, *settings)
    with tempfile.TemporaryDirectory() as name:
        spec = workload.write(Path(name), spec, spec.train.batch_size)
        plan = tunewright.plan_training(spec, f"{spec.parallel.processes}x{gpu}")
        chosen = {
            "parallel": plan.parallel,
            "model.weights": plan.storage,
            "train.recompute": plan.recompute,
            "train.pack_tokens": plan.pack_tokens,
        }
        print(json.dumps({"case": case, "planned_gib": plan.peak_gib, "parts": plan.memory_gib} | chosen), flush=True)
        peaks = []
        for rank in range(0, spec.parallel.processes, Layout.given(spec.parallel).stage_size):
            print(json.dumps(result := run_rank(spec.updated(chosen), rank, Path(name) / f"run-{rank}")), flush=True)
            peaks += filter(None, [result["peak_gib"]])
    if peaks:
        print(json.dumps({"case": case, "measured_gib": max(peaks), "error": round(plan.peak_gib / max(peaks) - 1, 3)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
