"""Compile our kernels of the gated delta rule for the GPU named on the command line (90 is Hopper), with no GPU."""

import sys
from types import SimpleNamespace

import fla.ops  # noqa: F401  it must not see the stand-in for the driver
import torch
import triton
from triton.backends.compiler import GPUTarget

from support.delta_rule_cases import delta_rule_case
from support.kernel_cases import forced, outputs_and_gradients


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        print(compiled.name, compiled.metadata.shared, compiled.hash)

    return launch


target = GPUTarget("cuda", int(sys.argv[1]), 32)
driver = SimpleNamespace(
    get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
)
triton.runtime.driver.set_active(driver)
triton.JITFunction.__getitem__ = compile_only
triton.runtime.autotuner.Autotuner.run = lambda *arguments, **options: None  # FLA's kernels
with forced(fast=True):
    for lengths in [1], [64], [3, 130]:
        outputs_and_gradients(*delta_rule_case(lengths, 16, 32, 128, 128, torch.bfloat16))
