"""The Triton kernels, with their launchers and autograd functions.

Each module is imported when it is first used, since some machines have no Triton. Our kernels are not autotuned, and
nothing is recompiled when the number of tokens changes. In a kernel, a plural name such as `xs` is a pointer.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunewright.kernels.triton import (  # noqa: F401
        block_scaled,
        decoding,
        decoding_experts,
        delta_rule,
        elementwise,
        experts,
        mamba,
        matmul,
        mixed_input,
        quantization,
        tiles,
    )  # fmt: skip


def __getattr__(name: str) -> ModuleType:
    if not find_spec(module := f"{__name__}.{name}"):
        raise AttributeError(name)
    return import_module(module)
