"""Frozen layers that live in host memory, and pass through the card one ahead of their use."""

import weakref
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from tunewright.errors import RunError
from tunewright.kernels.low_precision import Scaled
from tunewright.weights.matrix import Matrix, Stored

_ALIGNMENT = 512  # as the card's allocator gives


class Conveyor:
    """Two slots on the card take the layers in turn. While one layer is used, the next is copied into the other."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._layers = device, list[Tensor]()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: list[int | None] = [None, None]
        self._arrivals: list[torch.Event | None] = [None, None]
        self._current = -1
        if self._stream:
            weakref.finalize(self, _unpin, self._layers, self._stream).atexit = False

    def stow(self, matrices: Sequence[Stored]) -> list["Offloaded"]:
        """Move the next layer's matrices to the host, as one block. Every layer is stowed before any is used."""
        parts = [part for matrix in matrices for part in matrix.parts]
        *starts, size = accumulate((-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in parts), initial=0)
        block = torch.zeros(size, dtype=torch.uint8, device="cpu")  # touching the pages first makes pinning quick
        if self._stream:
            _pin(block)
        self._layers.append(block)
        views = (_view(block, start, part).copy_(part) for start, part in zip(starts, parts, strict=True))
        stowed = [type(matrix)(*(next(views) for _ in matrix.parts)) for matrix in matrices]
        return [Offloaded(matrix, self, len(self._layers) - 1) for matrix in stowed]

    def slot(self, layer: int) -> Tensor:
        return self._slots[layer % 2]

    def fetch(self, layer: int) -> None:
        """Work queued from now until another layer is fetched finds this one in its slot."""
        if layer == self._current:
            return
        self._send(layer)
        if self._stream and (arrival := self._arrivals[layer % 2]):
            torch.cuda.current_stream(self._device).wait_event(arrival)
        following, self._current = layer + (1 if layer > self._current or layer == 0 else -1), layer
        if following < len(self._layers):
            self._send(following)

    @cached_property
    def _slots(self) -> list[Tensor]:
        slots = [torch.empty(max(map(len, self._layers)), dtype=torch.uint8, device=self._device) for _ in range(2)]
        if self._stream:
            for slot in slots:
                slot.record_stream(self._stream)
        return slots

    def _send(self, layer: int) -> None:
        if self._held[layer % 2] == layer:
            return
        block, slot = self._layers[layer], self.slot(layer)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # until the slot's last layer is done
            with torch.cuda.stream(self._stream):
                slot[: len(block)].copy_(block, non_blocking=True)
            self._arrivals[layer % 2] = self._stream.record_event()
        else:
            slot[: len(block)].copy_(block)
        self._held[layer % 2] = layer


class Offloaded(Matrix):
    """A matrix in any format whose parts are on the host."""

    def __init__(self, stowed: Stored, conveyor: Conveyor, layer: int) -> None:
        super().__init__(*stowed.parts)
        self._kind, self._shape, self._conveyor, self._layer = type(stowed), stowed.shape, conveyor, layer

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def dense(self, dtype: torch.dtype) -> Tensor:
        self._conveyor.fetch(self._layer)
        return self._in_slot.dense(dtype)

    def operand(self, transposed: bool) -> Scaled:
        self._conveyor.fetch(self._layer)
        return self._in_slot.operand(transposed)

    def product(self, x: Tensor | Scaled, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        """A format may have a product of its own, which rounds differently."""
        self._conveyor.fetch(self._layer)
        self._in_slot.fp8_products = self.fp8_products
        return self._in_slot.product(x, ends, backward=backward)

    @cached_property
    def _in_slot(self) -> Stored:
        slot = self._conveyor.slot(self._layer)
        return self._kind(*(_view(slot, part.storage_offset() * part.itemsize, part) for part in self.parts))


def _view(block: Tensor, start: int, like: Tensor) -> Tensor:
    return block[start : start + like.nbytes].view(like.dtype).view(like.shape)


def _pin(block: Tensor) -> None:
    """PyTorch's own pinned memory comes in powers of two, which would waste up to half of it."""
    if error := int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), len(block), 0)):
        raise RunError(
            f"Cannot pin host memory for streaming layers to the GPU (CUDA error {error}). "
            "Free some host memory, raise the limit on locked memory (ulimit -l), or use a larger GPU."
        )


def _unpin(blocks: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
    stream.synchronize()
    for block in blocks:
        torch.cuda.cudart().cudaHostUnregister(block.data_ptr())
