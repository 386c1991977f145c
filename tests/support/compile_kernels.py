"""Compile every Triton kernel at true widths for the GPUs named on the command line (90 is Hopper), with no GPU."""

import multiprocessing
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tunewright.kernels.experts import best_experts
from tunewright.kernels.triton.block_scaled import quantize
from tunewright.kernels.triton.elementwise import adam

from support.kernel_cases import Cases, forced, outputs_and_gradients


def compile_instead_of_launching(kernel, grid):
    def compile_only(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        print(compiled.metadata.target.arch, name, compiled.metadata.shared)

    return compile_only


def compile_for(architecture):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    with forced(fast=True):
        for case in every + (with_fp8 if architecture >= 89 else []):
            outputs_and_gradients(*case)
        best_experts(cases.random(8, 512, exact=True), 22, torch.bfloat16)
        weight, one = torch.nn.Parameter(torch.ones(16)), torch.ones(())
        adam(weight, weight, [weight, weight], one, one, torch.optim.AdamW([weight]).param_groups[0])
    if architecture == 100:
        x, ends = cases.random(8, 2688), torch.tensor([3, 3, 8], dtype=torch.int32)
        quantize(x.float()[None], None, "mxfp8", x.dtype)
        quantize(x, ends, "nvfp4", x.dtype, transposed=True, square=True, rotated=True, stochastic=True)


torch.set_num_threads(1)  # OpenMP's threads survive no fork
triton.JITFunction.__getitem__ = compile_instead_of_launching

cases, many_rows = Cases([3, 5], torch.bfloat16, "cpu"), Cases([64], torch.bfloat16, "cpu")
every = [
    cases.scan(128, 64, 8, 128, False),
    cases.scan(256, 64, 8, 256, True),
    Cases([3, 5], torch.bfloat16, "cpu", parents=[-1, 0]).scan(128, 64, 8, 128, False),
    cases.decoding(128, 64, 8, 128),
    cases.decoding_attention(16, 2, 256),
    Cases([1], torch.bfloat16, "cpu").decoding_moe("nvfp4", 8, 3, 1024, 0, 512, 32),
    Cases([20], torch.bfloat16, "cpu").decoding_moe("bf16", 8, 3, 1024, 0, 512, 32),
    cases.decoding_dora(1024, 512, 32, True),
    cases.relu_squared(5376),
    cases.gated_silu(14336),
    cases.loss(16, 131072),
    cases.conv(10240, False),
    cases.norm(8192, 8, True),
    cases.norm(4096, 1, False),
    cases.experts(26, 22, 1024, 2688, True),
    cases.swiglu(26, 8, 768, False),
    cases.swiglu(26, 4, 2880, True),
    cases.rotary(16, 256, 32, True),
    cases.rotary(8, 64, 32, False),
    cases.gated_norm(32, 128),
    cases.bare_steps(26, 22, 1024, 2688),
    cases.frozen("nvfp4", 7, 1024, 2688),
    many_rows.frozen("nvfp4", 7, 1024, 2688),
    many_rows.frozen("fp8", 7, 1024, 2688),
    cases.frozen("fp8", 7, 1024, 2688),
    *[cases.frozen(weight_format, 7, 256, 384) for weight_format in ("mxfp4", "fp8 tiles", "nvfp4 tiles")],
    cases.frozen("compressed", 7, 1024, 2688),
    cases.trained("bf16", 7, 1024, 2688),
]
with_fp8 = [cases.frozen(weight_format, 7, 1024, 2688, True) for weight_format in ("bf16", "fp8", "nvfp4")]
with_fp8 += [cases.frozen("mxfp4", 7, 256, 384, True), cases.frozen("bf16", 0, 1024, 384, True)]
with_fp8 += [cases.fp8_steps(26, 22, 2688), cases.trained("fp8", 7, 1024, 2688)]

for architecture in sys.argv[1:]:  # each in a copy of this process, since the inputs take long to make
    (child := multiprocessing.get_context("fork").Process(target=compile_for, args=(int(architecture),))).start()
    child.join()
    assert child.exitcode == 0, f"compiling for {architecture} failed"
