"""Run `bench finance` on this GPU, compare it with what `plan` predicts, and show whether its memory stays flat.

    python benchmarks/exact_weights.py [KEY=VALUE...]

The plan is given this host's free memory and its rate of copies, and nothing else from the run.
"""

import json
import sys
import tempfile
from pathlib import Path

import psutil
import torch

import tunewright
from tunewright.benchmark.bench import measure, write_workload
from tunewright.plan.memory import GIB
from tunewright.training import hardware

DEVICE, STEPS_IN_A_LINE = torch.device("cuda"), 20


def show_memory(event: dict) -> None:
    if event["event"] == "step" and event["step"] % STEPS_IN_A_LINE == 3:
        held, resident = torch.cuda.memory_allocated() / GIB, psutil.Process().memory_info().rss / GIB
        retries = torch.cuda.memory_stats()["num_alloc_retries"]
        print(
            f"After step {event['step']}, the GPU holds {held:.2f} GiB and the host {resident:.2f}. "
            f"The peak is {event['peak_gib']}, and the allocator has had to free its cache {retries} times.",
            flush=True,
        )


with tempfile.TemporaryDirectory() as name:
    spec, host_gib = write_workload("finance", Path(name), *sys.argv[1:]), hardware.host_bytes(DEVICE) / GIB
    result = measure(tunewright.train(spec, Path(name, "run"), on_event=show_memory))
    plan = tunewright.plan_training(spec, result["device"], host_gib=host_gib, host_gbs=result["host_gbs"])

print(json.dumps(result))
for key in ("storage", "recompute", "streamed_layers", "tokens_per_s", "peak_gib", "host_gib"):
    print(f"{key}: measured {result[key]}, planned {getattr(plan, key)}")
