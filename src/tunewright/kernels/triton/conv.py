"""The causal convolution. A program walks through ROWS tokens of COLUMNS channels, and reads each once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.columns import gradient_room
from tunewright.kernels.documents import SequenceBoundaries
from tunewright.kernels.triton.tiles import with_dense_rows

_ROWS, _COLUMNS, _WARPS, _STAGES = 64, 1024, 4, 4


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    xs: tensor, weights: tensor, biases: tensor, befores: tensor, dys: tensor, outs: tensor, dweights: tensor,
    tokens: tensor, stride: tensor, out_stride: tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Write SiLU of the sum or, with `dys`, the gradient of x, which is complete TAPS - 1 tokens later.

    `dweights` takes these tokens' part of the gradients of the taps and then of the bias.
    """
    first, columns = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside, zero = columns < CHANNELS, tl.zeros((COLUMNS,), tl.float32)
    bias = zero if biases is None else tl.load(biases + columns, mask=inside, other=0.0).to(tl.float32)
    taps: tensor = ()  # for this token, the one before, and so on
    sums: tensor = ()  # so far, for this token and the next ones
    dxs: tensor = ()  # so far, for this token and the last ones
    recent: tensor = ()  # x, for this token and the last ones of its document
    dtaps: tensor = ()  # so far
    for steps in tl.static_range(TAPS):
        taps += (tl.load(weights + (TAPS - 1 - steps) * CHANNELS + columns, mask=inside, other=0.0).to(tl.float32),)
        sums += (zero,)
        dxs += (zero,)
        recent += (zero,)
        dtaps += (zero,)
    dbias = zero
    lag: tl.constexpr = 0 if dys is None else TAPS - 1
    for turn in tl.range(tl.maximum(first - TAPS + 1, 0), tl.minimum(first + ROWS, tokens) + lag, num_stages=STAGES):
        row, real = tl.cast(turn, tl.int64), turn < tokens
        before = tl.load(befores + row, mask=real, other=0)
        x = tl.load(xs + row * stride + columns, mask=inside & real, other=0.0).to(tl.float32)
        earlier, sums = sums[1:] + (bias,), ()  # noqa: RUF005  Triton does not unpack into a tuple
        for steps in tl.static_range(TAPS):
            sums += (tl.where(before > 0, earlier[steps], bias) + taps[steps] * x,)
        total = sums[0]
        gate = tl.sigmoid(total)
        if dys is None:
            out = total * gate
        else:
            dy = tl.load(dys + row * CHANNELS + columns, mask=inside & real, other=0.0)
            dtotal = dy * gate * (1 + total * (1 - gate))
            if dweights is not None:
                own = tl.where((turn >= first) & (turn < first + ROWS), dtotal, 0.0)
                earlier, recent, summed, dtaps = (x,) + recent, (), dtaps, ()  # noqa: RUF005
                for steps in tl.static_range(TAPS):
                    recent += (tl.where(before >= steps, earlier[steps], 0.0),)
                    dtaps += (summed[steps] + own * recent[steps],)
                dbias += own
            earlier, dxs = (zero,) + dxs, ()  # noqa: RUF005
            for steps in tl.static_range(TAPS):
                dxs += (tl.where(before >= steps, earlier[steps] + taps[steps] * dtotal, earlier[steps]),)
            out = dxs[lag]
        tl.store(outs + (row - lag) * out_stride + columns, out, mask=inside & (turn - lag >= first))
    if dweights is not None:
        dweights += tl.program_id(1).to(tl.int64) * (TAPS + 1) * CHANNELS + columns
        for steps in tl.static_range(TAPS):
            tl.store(dweights + (TAPS - 1 - steps) * CHANNELS, dtaps[steps], mask=inside)
        tl.store(dweights + TAPS * CHANNELS, dbias, mask=inside)


def _launch(
    out: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, before: Tensor,
    dy: Tensor | None = None, dweights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    tokens, channels = x.shape
    _convolve[triton.cdiv(channels, _COLUMNS), triton.cdiv(tokens, _ROWS)](
        x, taps, bias, before, dy, out, dweights, tokens, x.stride(0), out.stride(0),
        channels, len(taps), _ROWS, _COLUMNS, _STAGES, num_warps=_WARPS,
    )  # fmt: skip
    return out


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, documents: SequenceBoundaries) -> Tensor:
        ctx.documents, ctx.room = documents, gradient_room(x)
        x, taps = with_dense_rows(x), weight.T.contiguous()
        ctx.save_for_backward(x, taps, bias)
        return _launch(x.new_empty(x.shape), x, taps, bias, documents.before)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps, bias), documents = ctx.saved_tensors, ctx.documents
        if not any(ctx.needs_input_grad[1:]):
            return _launch(ctx.room(), x, taps, bias, documents.before, dy.contiguous()), None, None, None
        parts = x.new_empty(triton.cdiv(len(x), _ROWS), len(taps) + 1, x.shape[1], dtype=torch.float32)
        dx = _launch(ctx.room(), x, taps, bias, documents.before, dy.contiguous(), parts)
        dweights = parts.sum(0)
        return dx, dweights[:-1].T, None if bias is None else dweights[-1], None
