"""relu squared. Backward needs only the output, which the next layer's adapter keeps anyway."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_BLOCK = 2048


@triton.jit
def _relu_squared(xs: tensor, dys: tensor, outs: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write the result or, given that result as `xs` and its gradient, the input's gradient."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    here, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(xs + here, mask=inside, other=0.0).to(tl.float32)
    out = tl.where(x < 0, 0.0, x * x) if dys is None else 2 * tl.sqrt(x) * tl.load(dys + here, mask=inside, other=0.0)
    tl.store(outs + here, out, mask=inside)


def _launch(x: Tensor, dy: Tensor | None) -> Tensor:
    out = torch.empty_like(x)
    _relu_squared[len(x), triton.cdiv(x.shape[1], _BLOCK)](x, dy, out, x.shape[1], _BLOCK)
    return out


class ReluSquared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := _launch(x.contiguous(), None))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return _launch(ctx.saved_tensors[0], dy.contiguous())
