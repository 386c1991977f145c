"""The device that a job runs on."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tunewright.errors import RunError, SpecError
from tunewright.spec.job import TrainSpec


def choose_device(wanted: str = "auto") -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise SpecError("train.device=cuda, but PyTorch sees no GPU here.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


def start_training_on(device: torch.device) -> None:
    if device.type != "cuda":
        return
    torch.cuda.reset_peak_memory_stats(device)
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Steps differ in length, so they would fragment fixed segments. The variable is read too early to set here.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def choose_dtype(train: TrainSpec, device: torch.device) -> torch.dtype:
    if train.dtype != "auto":
        return getattr(torch, train.dtype)
    native_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native_bf16 else torch.float32


def free_bytes(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit; the file says "max" when there is none
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return available


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(f"The GPU ran out of memory. {remedy}\n{'. '.join(str(error).split('. ')[1:4])}.") from None
