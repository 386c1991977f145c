"""The causal convolution. A program takes ROWS tokens of COLUMNS channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.conv import delayed
from tunewright.kernels.documents import Documents
from tunewright.kernels.triton.tiles import with_dense_rows

_ROWS, _COLUMNS = 4, 1024


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    xs: tensor, weights: tensor, biases: tensor, reaches: tensor, dys: tensor, outs: tensor,
    tokens: tensor, stride: tensor, TRANSPOSED: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write SiLU of the sum; with `dys`, the gradient of the sum; TRANSPOSED, the bare sum over later tokens."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < tokens) & (columns < CHANNELS)
    reach = tl.load(reaches + rows, mask=rows < tokens, other=0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for steps in tl.static_range(TAPS):
        source = rows + steps if TRANSPOSED else rows - steps
        x = tl.load(xs + source * stride + columns, mask=inside & (reach >= steps), other=0.0)
        tap = tl.load(weights + (TAPS - 1 - steps) * CHANNELS + columns, mask=columns < CHANNELS, other=0.0)
        total += x.to(tl.float32) * tap.to(tl.float32)
    if not TRANSPOSED:
        if biases is not None:
            total += tl.load(biases + columns, mask=columns < CHANNELS, other=0.0).to(tl.float32)
        gate = tl.sigmoid(total)
        if dys is None:
            total *= gate
        else:
            total = tl.load(dys + rows * CHANNELS + columns, mask=inside, other=0.0) * gate * (1 + total * (1 - gate))
    tl.store(outs + rows * CHANNELS + columns, total, mask=inside)


def _launch(
    x: Tensor, taps: Tensor, bias: Tensor | None, reach: Tensor, dy: Tensor | None = None, transposed: bool = False
) -> Tensor:
    out = x.new_empty(x.shape)
    tokens, channels = x.shape
    _convolve[triton.cdiv(tokens, _ROWS), triton.cdiv(channels, _COLUMNS)](
        x, taps, bias, reach, dy, out, tokens, x.stride(0), transposed, channels, len(taps), _ROWS, _COLUMNS
    )
    return out


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        x, taps = with_dense_rows(x), weight.T.contiguous()
        ctx.save_for_backward(x, taps, bias)
        ctx.documents = documents
        return _launch(x, taps, bias, documents.before)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps, bias), documents = ctx.saved_tensors, ctx.documents
        dtotal = _launch(x, taps, bias, documents.before, dy.contiguous())
        dweight = dbias = None
        if ctx.needs_input_grad[1]:
            sums = [(dtotal.float() * delayed(x, steps, documents)).sum(0) for steps in range(len(taps))]
            dweight = torch.stack(sums[::-1], dim=1)
        if ctx.needs_input_grad[2]:
            dbias = dtotal.sum(0, dtype=torch.float32)
        return _launch(dtotal, taps, None, documents.after, transposed=True), dweight, dbias, None
