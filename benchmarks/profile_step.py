"""Run `tunewright bench` and print where the GPU's time goes in its last step.

python benchmarks/profile_step.py WORKLOAD [KEY=VALUE...]
"""

import json
import sys
from itertools import pairwise

import torch
from torch.profiler import ProfilerActivity, profile

import tunewright
from tunewright.training.trainer import Trainer

profiler, train_step = profile(activities=[ProfilerActivity.CUDA]), Trainer.train_step


def profiling_the_last(trainer: Trainer, batch: object) -> object:
    """An event cannot start the profiler, since it may come once the next step has been queued."""
    if trainer.step < trainer.steps:
        return train_step(trainer, batch)
    torch.cuda.synchronize()
    with profiler:
        queued = train_step(trainer, batch)
        torch.cuda.synchronize()
    return queued


def watch(event: dict) -> None:
    if event["event"] == "step":
        print(*(f"{key} {event[key]}" for key in ("step", "tokens", "packs", "seconds", "peak_gib")), flush=True)


Trainer.train_step = profiling_the_last
result = tunewright.bench(*sys.argv[1:], on_event=watch)
kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
print(f"{sum(kernel.self_device_time_total for kernel in kernels) / 1000:8.1f} ms in all")
events = (e for e in profiler.events() if e.device_type.name == "CUDA" and "HtoD" not in e.name)
spans = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
gaps = [((after[0] - before[1]) / 1000, before[1] - spans[0][0], after[2]) for before, after in pairwise(spans)]
print(f"{sum(max(0, gap) for gap, *_ in gaps):8.1f} ms idle between kernels")
for gap, when, name in sorted(gaps, reverse=True)[:8]:
    print(f"{gap:8.1f} ms idle at {when / 1000:.0f} ms, before {name[:90]}")
for call in sorted(profiler.key_averages(), key=lambda call: -call.self_cpu_time_total)[:8]:
    print(f"{call.self_cpu_time_total / 1000:8.1f} ms {call.count:6} x {call.key}, on the host")
for kernel in kernels[:40]:
    name = kernel.key.replace("at::native::", "").replace("(anonymous namespace)::", "").removeprefix("void ")
    print(f"{kernel.self_device_time_total / 1000:8.1f} ms {kernel.count:6} x {name[:110]}")
print(json.dumps(result))
