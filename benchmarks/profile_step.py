"""Run `bench finance` and print where the GPU's time goes in its last warm-up step.

python benchmarks/profile_step.py [KEY=VALUE...]
"""

import json
import sys
from itertools import pairwise

from torch.profiler import ProfilerActivity, profile

import tunewright
from tunewright.worker.timing import WARM_UP_STEPS

profiler = profile(activities=[ProfilerActivity.CUDA])


def watch(event: dict) -> None:
    print({key: event[key] for key in ("event", "tokens", "seconds", "peak_gib", "time") if key in event}, flush=True)
    if event["event"] == "step" and event["step"] == WARM_UP_STEPS - 1:
        profiler.start()
    elif event["event"] == "step" and event["step"] == WARM_UP_STEPS:
        profiler.stop()


result = tunewright.bench("finance", *sys.argv[1:], on_event=watch)
kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
print(f"{sum(kernel.self_device_time_total for kernel in kernels) / 1000:8.1f} ms in all")
spans = sorted(
    (e.time_range.start, e.time_range.end, e.name) for e in profiler.events() if e.device_type.name == "CUDA"
)
gaps = [((after[0] - before[1]) / 1000, before[1] - spans[0][0], after[2]) for before, after in pairwise(spans)]
print(f"{sum(max(0, gap) for gap, *_ in gaps):8.1f} ms idle between kernels")
for gap, when, name in sorted(gaps, reverse=True)[:12]:
    print(f"{gap:8.1f} ms idle at {when / 1000:.0f} ms, before {name[:90]}")
for kernel in kernels[:36]:
    print(f"{kernel.self_device_time_total / 1000:8.1f} ms {kernel.count:6} x {kernel.key[:110]}")
print(json.dumps(result))
