"""The device that a job runs on, and the memory that is free there."""

import gc
import os
import platform
import shutil
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from tunewright.config.spec import TrainSpec
from tunewright.distributed.world import World
from tunewright.errors import RunError, SpecError
from tunewright.kernels.backend import HAS_TRITON
from tunewright.launch.dist_env import free_memory
from tunewright.launch.kubernetes.settings import NEEDS_GPU
from tunewright.plan import validate
from tunewright.plan.memory import GIB

_COPIED_BYTES, _COPIES = 2**27, 15


@dataclass(frozen=True)
class Resources:
    """What the worst-off process has free. Processes that share a host's memory each have their part of it."""

    device_bytes: int
    host_bytes: int  # to which layers could be offloaded
    gpu: str
    per_node: int  # processes
    host_gbs: float | None = None  # the measured rate of copies to the GPU, where layers could be offloaded


def choose_device(wanted: str = "auto") -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise SpecError("train.device=cuda, but PyTorch sees no GPU here.")
    if wanted == "auto" and os.environ.get(NEEDS_GPU) == "1" and not torch.cuda.is_available():
        raise RunError(
            f"The pod holds GPUs, but PyTorch {torch.__version__} cannot use them. Check that the node's driver "
            f"supports CUDA {torch.version.cuda}, and that the pod has NVIDIA's runtime class if the cluster needs one."
        )
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def using(device: torch.device, memory_gib: float | None) -> Iterator[None]:
    """Set a GPU's allocator up for a job. Beyond `memory_gib` it fails, as it would on a GPU of that size."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.reset_peak_memory_stats(device)
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Steps differ in length, so they would fragment fixed segments. The variable is read too early to set here.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    before = torch.cuda.get_per_process_memory_fraction()
    if memory_gib:
        torch.cuda.set_per_process_memory_fraction(min(before, memory_gib * GIB / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def check_toolchain(device: torch.device, dtype: torch.dtype) -> None:
    """Make sure that Triton can build its small C module, which it would first try long after the weights load."""
    if not (HAS_TRITON and device.type == "cuda" and dtype != torch.float32):
        return
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        named = f"CC names {os.environ['CC']!r}, which is not there" if "CC" in os.environ else "there is none here"
        raise RunError(f"The GPU kernels need a C compiler, and {named}. Install gcc (apt install gcc), or set CC.")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    if not (header := Path(sysconfig.get_path("include", scheme)) / "Python.h").exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        raise RunError(f"The GPU kernels need Python's headers, and {header} is missing. Install {package}.")


def check_fp8(device: torch.device) -> None:
    if device.type == "cuda":
        validate.check_fp8(describe(device), has_fp8=torch.cuda.get_device_capability(device) >= (8, 9))


def choose_dtype(train: TrainSpec, device: torch.device) -> torch.dtype:
    if train.dtype != "auto":
        return getattr(torch, train.dtype)
    native_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native_bf16 else torch.float32


def free_bytes(device: torch.device, memory_gib: float | None = None) -> int:
    gc.collect()
    held = 0
    if device.type == "cuda":
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved(device)
    # Of memory that it shares, CUDA counts the page cache as used, and reading a model fills that.
    free = free_memory() if _shares_memory(device) else torch.cuda.mem_get_info(device)[0]
    return min(free, int(memory_gib * GIB) - held) if memory_gib else free


def _shares_memory(device: torch.device) -> bool:
    """Whether the device uses the host's memory, as a CPU or DGX Spark's GPU does."""
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


def host_bytes(device: torch.device) -> int:
    """Return the host memory to which layers could be offloaded."""
    return 0 if _shares_memory(device) else free_memory()


def host_share(world: World) -> int:
    return free_memory() // world.local_size


def resources(device: torch.device, memory_gib: float | None, world: World) -> Resources:
    free = free_bytes(device, memory_gib)
    own = [min(free, host_share(world)) if _shares_memory(device) else free, host_bytes(device) // world.local_size]
    device_bytes, host = map(min, zip(*world.gather(own), strict=True))
    gpu, per_node = world.gather([describe(device), world.local_size])[0]
    return Resources(device_bytes, host, gpu, per_node, copy_rate(device) if host and world.size == 1 else None)


def copy_rate(device: torch.device) -> float:
    """Measure the GB/s at which pinned host memory is copied to the GPU. It differs between hosts with the same GPU."""
    host = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    copy, seconds = torch.empty_like(host, device=device), []
    for _ in range(_COPIES):
        torch.cuda.synchronize(device)
        started = time.perf_counter()
        copy.copy_(host)
        seconds.append(time.perf_counter() - started)
    return round(_COPIED_BYTES / statistics.median(seconds) / 1e9, 1)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"


@contextmanager
def explaining_out_of_memory(remedy: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(f"The GPU ran out of memory. {remedy()}\n{'. '.join(str(error).split('. ')[1:4])}.") from None
