"""The Triton kernels, with their launchers and autograd functions.

Each module is imported when it is first used, since some machines have no Triton. Our kernels are not autotuned, and
nothing is recompiled when the number of tokens changes. In a kernel, a plural name such as `xs` is a pointer.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunewright.kernels.triton import (
        decoding,
        delta_rule,
        elementwise,
        experts,
        heads,
        mamba,
        matmul,
        mixed_input,
        quantization,
        tiles,
    )

__all__ = [
    "decoding", "delta_rule", "elementwise", "experts", "heads", "mamba", "matmul", "mixed_input", "quantization",
    "tiles",
]  # fmt: skip


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")
