"""Matmuls: grouped ones for experts, weight gradients, LoRA's dropout, and training in low precision.

A stack holds one matrix for each expert. Its input holds routed tokens, sorted by expert, and `ends` says where each
expert's tokens end. Where `ends` may be None, None means a single matrix. FP8 matmuls with frozen weights are in
`fp8.py`.

A float32 master weight can be cast or quantized once for a whole step, and not for each matmul that uses it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from tunewright.config.spec import Matmul
from tunewright.errors import CheckError
from tunewright.kernels import quantization
from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast
from tunewright.kernels.quantization import dequantize

Quantizer = Callable[[Tensor], Tensor]
FEW_TOKENS = 20  # for each expert; up to this many, weights are dequantized within the matmul
_CHECKED_TOKENS = (150, 0, 37, 261)  # of each expert, in `check_native`
_NATIVE_ERROR = 0.01  # rounding the result to BF16 gives 0.002, and unquantized operands would give 0.04 or more

Result = TypeVar("Result")
_COPY_BYTES = 2  # for each value: a BF16 copy, or an FP8 one and its transpose
_KEPT = WeakTensorKeyDictionary()  # for each weight: what has been made of it, and whether there is room for a copy


def grouped_matmul(routed: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's tokens by its own matrix. routed: [tokens, in]; matrices: [experts, in, out]."""
    if is_fast(routed) and has_fast_matmul(matrices.shape):
        if not (torch.is_grad_enabled() and (routed.requires_grad or matrices.requires_grad)):
            return fast.matmul.grouped(routed, matrices, ends, routed.dtype)
        if routed.is_cuda:
            return F.grouped_mm(routed, matrices, offs=ends)
    return looped_matmul(routed, matrices, ends)


def quantized_matmul(
    routed: Tensor, values: Tensor, block_scales: Tensor | None, scale: Tensor | None, ends: Tensor
) -> Tensor:
    """Multiply each expert's tokens by the transpose of its matrix, [experts, out, in], outside autograd.

    The matrices are in any format that `dequantize` takes. With few tokens, as in generation, dequantizing every
    expert first would cost more than the matmul.
    """
    if is_fast(routed) and len(routed) <= FEW_TOKENS * len(ends):
        return fast.decoding_experts.matmul(routed, values, block_scales, scale, ends)
    return grouped_matmul(routed, dequantize(values, block_scales, scale, routed.dtype).mT, ends)


def has_mixed_input_matmul(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a stack of NVFP4 matrices can be dequantized within a matmul of many tokens."""
    suits = scale.dim() == 1 and dtype == torch.bfloat16 and not (codes.shape[1] % 128 or codes.shape[2] % 64)
    return suits and is_fast(codes) and fast.tiles.architecture() == 90


def has_fast_matmul(stack: Sequence[int]) -> bool:
    """Return whether a stack of this shape suits the fast grouped matmul, which loads 16 bytes at a time."""
    return not any(size % 8 for size in stack[1:])


def looped_matmul(routed: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """The reference for `grouped_matmul`."""
    return torch.cat([group @ matrix for group, matrix in zip(split_by_expert(routed, ends), matrices, strict=True)])


def split_by_expert(routed: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return routed.split(ends.diff(prepend=ends.new_zeros(1)).tolist())


def weight_gradient(dy: Tensor, x: Tensor, ends: Tensor | None, weight: Tensor, accumulated: Tensor | None) -> Tensor:
    """Return dy' @ x in the weight's dtype, outside autograd. If `accumulated` is given, add to it in place.

    For a float32 master weight the cast and the addition are fused into the matmul, since as passes of their own they
    would take longer than it does.
    """
    master = is_fast(x) and weight.dtype == torch.float32
    if ends is None:
        if not (master and x.is_cuda):
            return accumulate_gradient(dy.T @ x, weight, accumulated)
        if accumulated is None:
            return torch.mm(dy.T, x, out_dtype=weight.dtype)
        return torch.addmm(accumulated, dy.T, x, out_dtype=weight.dtype, out=accumulated)
    if master and has_fast_matmul(weight.shape):
        out = weight.new_empty(weight.shape) if accumulated is None else accumulated
        return fast.matmul.grouped_weight_gradient(dy, x, ends, out, add=accumulated is not None)
    if is_fast(x) and x.is_cuda and has_fast_matmul(weight.shape):
        return accumulate_gradient(F.grouped_mm(dy.T, x, offs=ends), weight, accumulated)
    pairs = zip(split_by_expert(dy, ends), split_by_expert(x, ends), strict=True)
    return accumulate_gradient(torch.stack([left.T @ right for left, right in pairs]), weight, accumulated)


def accumulate_gradient(gradient: Tensor, weight: Tensor, accumulated: Tensor | None) -> Tensor:
    """Add `gradient` to `accumulated` in place or, if there is none, cast it to the weight's dtype."""
    return gradient.to(weight.dtype) if accumulated is None else accumulated.add_(gradient)


@contextmanager
def keeping_casts(weights: Iterable[Tensor], room: int) -> Iterator[None]:
    """Keep copies of as many master weights as fit in `room` bytes. None may change until the block ends."""
    masters = [one for one in weights if one.requires_grad and one.dtype == torch.float32]
    for weight in sorted(masters, key=Tensor.numel, reverse=True):
        fits = _COPY_BYTES * weight.numel() <= room
        room -= fits * _COPY_BYTES * weight.numel()
        _KEPT[weight] = {}, fits
    try:
        yield
    finally:
        for weight in masters:
            _KEPT.pop(weight, None)


def once(weight: Tensor, name: object, make: Callable[[], Result], *, is_copy: bool = True) -> Result:
    """Return `make()`, or what it returned before if that was kept. Anything smaller than a copy always is."""
    made, has_room = _KEPT.get(weight, (None, False))
    if made is None or (is_copy and not has_room) or torch.is_grad_enabled():
        return make()
    if name not in made:
        made[name] = make()
    return made[name]


def dropout_matmul(x: Tensor, a: Tensor, p: float) -> Tensor:
    """Return `F.linear(F.dropout(x, p), a)`. The mask is drawn again in the backward pass, so it is never kept."""
    return _DropoutMatmul.apply(x.reshape(-1, x.shape[-1]), a / (1 - p), p).unflatten(0, x.shape[:-1])


class _DropoutMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, p: float) -> Tensor:
        generator = torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator
        ctx.save_for_backward(x, a)
        ctx.p, ctx.state = p, generator.get_state()
        return F.linear(x * _dropout_mask(x, p, generator), a)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, a = ctx.saved_tensors
        mask = _dropout_mask(x, ctx.p, torch.Generator(x.device).set_state(ctx.state))
        dx = (dy @ a).mul_(mask) if ctx.needs_input_grad[0] else None
        return dx, dy.T @ (x * mask), None


def _dropout_mask(x: Tensor, p: float, generator: torch.Generator) -> Tensor:
    return torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - p, generator=generator)


def low_precision_matmuls(
    matmul: Matmul, weight: Tensor, dtype: torch.dtype
) -> "fast.matmul.NativeFp8 | fast.block_scaled.NativeBlocks | _Emulated":
    """Return a trained matrix's three matmuls, which run outside autograd: Y = X W', dX = dY W and dW = dY' X.

    In a stack, each expert is a linear layer of its own, with its own scales and blocks. W is rounded to X's dtype
    before it is quantized, as FSDP2 rounds the weights that it gathers. Every result is rounded to that dtype.
    """
    if not is_native(matmul, weight, dtype):
        return _EMULATED[matmul]
    return fast.matmul.NativeFp8() if matmul == "fp8" else fast.block_scaled.NativeBlocks(matmul)


def is_native(matmul: Matmul, weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether this GPU's tensor cores can multiply `weight` in this format. They load 16 bytes at a time."""
    if matmul == "bf16" or not is_fast(weight, dtype) or any(size % 16 for size in weight.shape[-2:]):
        return False
    if not weight.is_cuda:  # Triton's interpreter
        return True
    capability = torch.cuda.get_device_capability(weight.device)
    if matmul == "fp8":
        return capability >= (8, 9)
    return capability[0] == 10 or (capability[0] > 10 and weight.dim() == 2)  # the others have no grouped matmul


def check_native(matmul: Matmul, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """Stop unless the native MXFP8 or NVFP4 matmuls of a weight of this shape give the emulation's results.

    Magnitudes vary along both axes of each operand, so that a misplaced scale shows. Both round to the nearest value.
    """
    generator, counts = torch.Generator(device).manual_seed(0), _CHECKED_TOKENS[: shape[0] if len(shape) == 3 else 1]

    def random(*size: int) -> Tensor:
        sizes = size, (*size[:-1], 1), (size[-1],)
        x, down, across = (torch.randn(one, generator=generator, device=device) for one in sizes)
        return x.mul_(down.exp2()).mul_(across.exp2())

    def results(matmuls: "fast.block_scaled.NativeBlocks | _Emulated") -> list[Tensor]:
        y, saved = matmuls.forward(x, weight, ends)
        return [y, *matmuls.backward(dy, weight, ends, saved, None)]

    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32) if len(shape) == 3 else None
    weight = random(*shape) if ends is None else random(len(counts), *shape[1:])
    x, dy = random(sum(counts), shape[-1]).to(dtype), random(sum(counts), shape[-2]).to(dtype)
    subject = f"The native {matmul.upper()} matmuls of a {list(shape)} weight"
    remedy = f"Nothing was trained. Try another release of torch, or use fp8 or bf16 in place of {matmul}."
    expected = results(replace(_EMULATED[matmul], gradients=_EMULATED[matmul].inputs))
    try:
        found = results(fast.block_scaled.NativeBlocks(matmul, stochastic=False))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's errors share no root with torch's
        raise CheckError(f"{subject} fail in torch {torch.__version__}: {error}\n{remedy}") from None
    for name, got, want in zip(("output", "input's gradient", "weight's gradient"), found, expected, strict=True):
        if not (distance := float((got.float() - want).norm() / want.float().norm())) <= _NATIVE_ERROR:
            raise CheckError(f"{subject} differ from their emulation, by {distance:.1%} in the {name}. {remedy}")


@dataclass(frozen=True)
class _Emulated:
    """The reference: each operand is fake-quantized along the axis that is summed, and multiplied in float32."""

    inputs: Quantizer
    weights: Quantizer
    gradients: Quantizer
    rotate: Quantizer = torch.Tensor.contiguous  # applied to both operands of dW, along their tokens

    def forward(self, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        """Return Y, and the tensors to save for `backward`."""
        y = x.new_empty(len(x), weight.shape[-2])
        for expert, tokens in _expert_slices(ends):
            y[tokens] = self.inputs(x[tokens]) @ self.weights(weight[expert].to(x.dtype)).T
        return y, [x]

    def backward(
        self, dy: Tensor, weight: Tensor, ends: Tensor | None, saved: Sequence[Tensor], accumulated: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return dX and dW. If `accumulated` is given, dW is added to it in place."""
        (x,) = saved
        dx, dweight = x.new_empty(x.shape), x.new_zeros(weight.shape)
        for expert, tokens in _expert_slices(ends):
            dx[tokens] = self.gradients(dy[tokens]) @ self.weights(weight[expert].to(x.dtype).T).T
            dweight[expert] = self.gradients(self.rotate(dy[tokens].T)) @ self.inputs(self.rotate(x[tokens].T)).T
        return dx, accumulate_gradient(dweight, weight, accumulated)


_EMULATED: dict[Matmul, _Emulated] = {
    "fp8": _Emulated(
        quantization.fake_quantize_fp8,
        quantization.fake_quantize_fp8,
        partial(quantization.fake_quantize_fp8, element=torch.float8_e5m2),
    ),
    "mxfp8": _Emulated(
        quantization.fake_quantize_mxfp8, quantization.fake_quantize_mxfp8, quantization.fake_quantize_mxfp8
    ),
    "nvfp4": _Emulated(
        inputs=quantization.fake_quantize_nvfp4,
        weights=partial(quantization.fake_quantize_nvfp4, square=True),
        gradients=partial(quantization.fake_quantize_nvfp4, stochastic=True),
        rotate=quantization.hadamard,
    ),
}


def _expert_slices(ends: Tensor | None) -> Iterator[tuple[int | slice, slice]]:
    """Yield each expert that has tokens, with the slice of those. Without `ends`, yield one pair of full slices."""
    if ends is None:
        yield slice(None), slice(None)
        return
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            yield expert, slice(start, end)
