"""The operations of a Mamba-2 layer: splitting its input projection, the causal convolution, and the scan.

The convolution and the scan restart at each sequence, unless it continues a shared prefix. They read slices of the
projection's output in place, and write their gradients side by side into one tensor, so that the backward pass has
nothing to concatenate.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast
from tunewright.kernels.sequences import CHUNK, SequenceBoundaries

Shape = tuple[int, ...]


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, sequences: SequenceBoundaries, state: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Apply a depthwise causal convolution and SiLU. x: [T, channels]; weight: [channels, taps].

    `state`, [sequences, taps - 1, channels], holds the inputs that precede each sequence. Returns the output and, if
    `state` was given, the final state.
    """
    if sequences.forks:  # the first few tokens after each fork are convolved again, with those before it
        windows, tokens, own = sequences.around_forks(weight.shape[1] - 1)
        y, again = _convolve(x, weight, bias, sequences), _convolve(x[tokens], weight, bias, windows)
        return y.index_copy_(0, tokens[own], again.index_select(0, own)), None
    if state is None:
        return _convolve(x, weight, bias, sequences), None
    history = state.shape[1]
    with_history = SequenceBoundaries([history + length for length in sequences.lengths], x.device)
    token_idx = with_history.cu_seqlens[sequences.seq_idx] + history + sequences.position_ids
    history_idx = with_history.cu_seqlens[:-1, None] + torch.arange(history, device=x.device)
    extended = x.new_empty(len(x) + history_idx.numel(), x.shape[1])
    extended[token_idx], extended[history_idx] = x, state
    return _convolve(extended, weight, bias, with_history)[token_idx], extended[
        history_idx + sequences.cu_seqlens.diff()[:, None]
    ]


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    """Convolve one new token of each sequence, outside autograd, and update `state` in place."""
    if is_fast(x):
        return fast.decoding.conv_step(x, weight, bias, state)
    window = torch.cat([state, x[:, None]], dim=1)
    state.copy_(window[:, 1:])
    total = (window * weight.T.float()).sum(1)
    return F.silu(total if bias is None else total + bias).to(x.dtype)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, sequences: SequenceBoundaries) -> Tensor:
    if is_fast(x):
        return fast.mamba.Conv.apply(x, weight, bias, sequences)
    taps = weight.float().flip(1).unbind(1)
    total = torch.stack([_delayed(x, steps, sequences) * tap for steps, tap in enumerate(taps)]).sum(0)
    return F.silu(total if bias is None else total + bias).to(x.dtype)


def _delayed(x: Tensor, steps: int, sequences: SequenceBoundaries) -> Tensor:
    """Shift `x` right by `steps` tokens within each sequence, filling the start of each with zeros."""
    return torch.where(sequences.position_ids[:, None] >= steps, x.roll(steps, 0), 0)


def scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    sequences: SequenceBoundaries,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Run the Mamba-2 recurrence, S = exp(dt a) S + dt x b' and y = S c + d x, over each sequence.

    x: [T, heads, width]; dt: [T, heads]; a, d: [heads]; b, c: [T, groups, size]. dt, a and d are float32. `state`,
    [sequences, heads, width, size] in float32, is each sequence's initial state. Returns y and, if `state` was given,
    the final state.
    """
    dt = sequences.chunked(dt).transpose(1, 2).contiguous()
    steps = dt * a[:, None]  # the log of each token's decay
    if is_fast(x):
        return fast.mamba.Scan.apply(x, dt, steps.cumsum(-1), b, c, d, state, sequences)
    return _scan_reference(x, dt, steps, b, c, d, state, sequences)


def step_sizes(dt: Tensor, bias: Tensor, limits: tuple[float, float]) -> Tensor:
    """Turn the projection's `dt`, [T, heads], into the scan's."""
    dt = F.softplus(dt.float() + bias)
    return dt if limits == (0, math.inf) else dt.clamp(*(min(limit, torch.finfo().max) for limit in limits))


def scan_step(
    x: Tensor, dt: Tensor, dt_bias: Tensor, limits: tuple[float, float], a_log: Tensor,
    b: Tensor, c: Tensor, d: Tensor, state: Tensor,
) -> Tensor:  # fmt: skip
    """Scan one new token of each sequence, outside autograd, and update `state` in place.

    Unlike `scan`, it takes `dt` as projected, and the layer's parameters as they are stored.
    """
    if is_fast(x):
        return fast.decoding.scan_step(x, dt, dt_bias, limits, a_log, b, c, d, state)
    dt, a, d = step_sizes(dt, dt_bias, limits), -a_log.float().exp(), d.float()
    b, c = (m.float().repeat_interleave(x.shape[1] // m.shape[1], dim=1) for m in (b, c))
    state.mul_((dt * a).exp()[..., None, None]).addcmul_((dt[..., None] * x)[..., None], b[:, :, None])
    return ((state @ c[..., None])[..., 0] + d[:, None] * x).to(x.dtype)


def _scan_reference(
    x: Tensor,
    dt: Tensor,
    steps: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    state: Tensor | None,
    sequences: SequenceBoundaries,
) -> tuple[Tensor, Tensor | None]:
    """Compute the chunked scan in PyTorch.

    The axes are k for the chunk, i and j for its tokens, h for the head, p for its width and n for the state size. `dt`
    and `steps` are [k, h, i].
    """
    heads_per_group = x.shape[1] // b.shape[1]
    b, c = (sequences.chunked(m.float()).repeat_interleave(heads_per_group, dim=2) for m in (b, c))
    inputs = sequences.chunked(x.float()) * dt.mT[..., None]

    # The decay from token j to token i is summed directly. A difference of two sums would lose digits of its gradient.
    causal = steps.new_ones(CHUNK, CHUNK).tril()
    decay, between = steps.cumsum(-1), ((causal * steps[..., None, :]) @ causal.tril(-1)).exp() * causal
    within = torch.einsum("khij,kjhp->kihp", torch.einsum("kihn,kjhn->khij", c, b) * between, inputs)

    to_end = between[..., -1, :].mT[..., None]
    added = torch.einsum("kjhp,kjhn->khpn", inputs * to_end, b)
    chunks = zip(decay[..., -1, None, None].exp(), added, strict=True)
    entering, leaving = [], list[Tensor]()
    for sequence, (count, parent) in enumerate(zip(sequences.chunk_counts, sequences.parents, strict=True)):
        current = added.new_zeros(added.shape[1:]) if state is None else state[sequence]
        current = current if parent < 0 else leaving[parent]
        for _ in range(count):
            entering.append(current)
            kept, new = next(chunks)
            current = kept * current + new
        leaving.append(current)
    inherited = torch.einsum("kihn,khpn->kihp", c, torch.stack(entering)) * decay.exp().mT[..., None]

    y = (within + inherited).flatten(0, 1)[sequences.chunked_idx] + d[:, None] * x
    return y.to(x.dtype), None if state is None else torch.stack(leaving)


def split_columns(x: Tensor, *shapes: Shape) -> tuple[Tensor, ...]:
    """Split [T, columns] into one view, [T, *shape], for each shape."""
    return _Split.apply(x, shapes)


def gradient_allocator(x: Tensor) -> Callable[[], Tensor]:
    """Return a function that a kernel's backward pass calls to get an empty tensor for the gradient of `x`.

    If `x` came from `split_columns`, that tensor is a slice of the whole's gradient: each row is contiguous, but the
    rows may lie apart.
    """
    if isinstance(joined := getattr(x.grad_fn, "joined", None), _JoinedGradient):
        return partial(joined.claim, x.output_nr)
    return partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shapes: Sequence[Shape]) -> tuple[Tensor, ...]:
        ctx.joined = _JoinedGradient(x, shapes)
        return _slices(x, shapes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.joined.complete(gradients), None


class _JoinedGradient:
    """The gradient of a tensor that was split. It is allocated at the first `claim` and released by `complete`."""

    def __init__(self, x: Tensor, shapes: Sequence[Shape]) -> None:
        self._new = partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)
        self._shapes = shapes
        self._whole: Tensor | None = None
        self._claimed: set[int] = set()

    def claim(self, number: int) -> Tensor:
        """Return one slice's part of the gradient. A second caller gets a new tensor, and autograd adds the two."""
        self._whole = self._new() if self._whole is None else self._whole
        place = _slices(self._whole, self._shapes)[number]
        if number in self._claimed:
            return place.new_empty(place.shape)
        self._claimed.add(number)
        return place

    def complete(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return the whole gradient, copying in the slices that were not written in place."""
        whole = self._new() if self._whole is None else self._whole
        self._whole, self._claimed = None, set()
        for place, gradient in zip(_slices(whole, self._shapes), gradients, strict=True):
            if gradient.data_ptr() != place.data_ptr():
                place.copy_(gradient)
        return whole


def _slices(x: Tensor, shapes: Sequence[Shape]) -> tuple[Tensor, ...]:
    parts = x.split([math.prod(shape) for shape in shapes], dim=1)
    return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
