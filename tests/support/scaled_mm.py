"""A stand-in for Blackwell's block-scaled matmuls, so that the rest of the native path runs on any device.

It reads its operands as cuBLAS and PyTorch's grouped kernels lay them out, and makes the checks that they make.
"""

from itertools import pairwise

import torch
from torch.nn import functional as F

_SCALED_MM, _SCALED_GROUPED_MM = F.scaled_mm, F.scaled_grouped_mm
_E2M1 = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def use_stand_in(monkeypatch):
    monkeypatch.setattr(F, "scaled_mm", scaled_mm)
    monkeypatch.setattr(F, "scaled_grouped_mm", scaled_grouped_mm)


def elements(values):
    assert values.is_contiguous()
    if values.dtype == torch.float8_e4m3fn:
        return values.float()
    codes = values.view(torch.uint8).long()
    return torch.tensor(_E2M1, device=values.device)[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]


def dequantized(x, scales, expert=0, start=0):
    """Scale a matrix of elements by the tiles from `start` on. Return it, and where its tiles end."""
    block = 32 if scales[0].dtype == torch.float8_e8m0fnu else 16
    down, across = -(-len(x) // 128), -(-x.shape[1] // (4 * block))
    tiles = scales[0].flatten()[start : (end := start + 512 * down * across)].float().view(down, across, 32, 4, 4)
    plain = tiles.permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across).repeat_interleave(block, 1)
    return x * plain[: len(x), : x.shape[1]] * (scales[1][expert] if len(scales) > 1 else 1), end


def check_arguments(matmul, a, b, scales_a, recipe_a, scales_b, recipe_b, *swizzles, **offsets):
    """PyTorch's own checks, which it makes of meta tensors too. A GPU's machine may have a release without them."""
    if a.is_cpu:
        operands, scales_a, scales_b = ([x.to("meta") for x in some] for some in ((a, b), scales_a, scales_b))
        matmul(*operands, scales_a, recipe_a, scales_b, recipe_b, *swizzles, **offsets)


def scaled_mm(a, b, scales_a, recipe_a, scales_b, recipe_b, *swizzles, output_dtype):
    check_arguments(_SCALED_MM, a, b, scales_a, recipe_a, scales_b, recipe_b, *swizzles)
    return (dequantized(elements(a), scales_a)[0] @ dequantized(elements(b.T), scales_b)[0].T).to(output_dtype)


def scaled_grouped_mm(a, b, scales_a, recipe_a, scales_b, recipe_b, *swizzles, offs, output_dtype):
    check_arguments(_SCALED_GROUPED_MM, a, b, scales_a, recipe_a, scales_b, recipe_b, *swizzles, offs=offs.to("meta"))
    assert offs.dtype == torch.int32 and not any(size % 16 for size in (a.shape[1], *b.shape[-2:]))
    assert scales_a[0].dim() == scales_b[0].dim() == 2 and len(scales_a[0]) >= len(a)
    assert all(scale.shape == offs.shape for scale in (*scales_a[1:], *scales_b[1:]))
    a, b, results, at_a, at_b = elements(a), elements(b.mT), [], 0, 0
    for expert, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        own_a, own_b = (a[start:end], b[expert]) if b.dim() == 3 else (a[:, start:end], b[:, start:end])
        left, at_a = dequantized(own_a, scales_a, expert, at_a)
        right, at_b = dequantized(own_b, scales_b, expert, at_b)
        assert b.dim() == 3 or (start < end and end % 32 == 0)  # an empty group's result would be left unwritten
        results.append(left @ right.T)
    assert b.dim() == 2 or scales_b[0].shape == (len(b), at_b // len(b))
    return (torch.cat if b.dim() == 3 else torch.stack)(results).to(output_dtype)
