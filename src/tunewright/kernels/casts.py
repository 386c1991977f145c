"""Casting or quantizing a float32 master weight once for a whole step, and not for each matmul that uses it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Result = TypeVar("Result")
_COPY_BYTES = 2  # for each value: a BF16 copy, or an FP8 one and its transpose
_KEPT = WeakTensorKeyDictionary()  # for each weight: what has been made of it, and whether there is room for a copy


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
