"""Compile every Triton kernel at true widths for the card named on the command line (90 is Hopper), with no card."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tunewright.kernels import low_precision
from tunewright.kernels.choice import forced

from support.kernel_cases import Cases, outputs_and_gradients


def compile_instead_of_launching(kernel, grid):
    def compile_only(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        print(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}", compiled.metadata.shared)

    return compile_only


target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
triton.JITFunction.__getitem__ = compile_instead_of_launching

cases, matrix = Cases([3, 5], torch.bfloat16, "cpu"), torch.randn(2, 2688, 1024)
with forced(fast=True):
    for case in (
        cases.scan(128, 64, 8, 128, False),
        cases.scan(256, 64, 8, 256, True),
        cases.relu_squared(5376),
        cases.conv(10240, False),
        cases.norm(8192, 8, True),
        cases.norm(4096, 1, False),
        cases.experts(26, 22, 1024, 2688, True),
    ):
        outputs_and_gradients(*case)
    low_precision.unpack_fp8(*low_precision.pack_fp8(matrix), torch.bfloat16)
    low_precision.unpack_nvfp4(*low_precision.pack_nvfp4(matrix), torch.bfloat16)
