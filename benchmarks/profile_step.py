"""Run `bench finance` and print where the GPU's time goes in its last warm-up step.

python benchmarks/profile_step.py [KEY=VALUE...]
"""

import json
import sys

from torch.profiler import ProfilerActivity, profile

import tunewright
from tunewright.worker.timing import WARM_UP_STEPS

profiler = profile(activities=[ProfilerActivity.CUDA])


def watch(event: dict) -> None:
    print(json.dumps(event), flush=True)
    if event["event"] == "step" and event["step"] == WARM_UP_STEPS - 1:
        profiler.start()
    elif event["event"] == "step" and event["step"] == WARM_UP_STEPS:
        profiler.stop()


result = tunewright.bench("finance", *sys.argv[1:], on_event=watch)
kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
print(f"{sum(kernel.self_device_time_total for kernel in kernels) / 1000:8.1f} ms in all")
for kernel in kernels[:36]:
    print(f"{kernel.self_device_time_total / 1000:8.1f} ms {kernel.count:6} x {kernel.key[:110]}")
print(json.dumps(result))
