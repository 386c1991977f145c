"""Offloading: frozen layers stay in host memory, and each is copied to the GPU while the one before it runs.

Model code knows nothing of this, since an offloaded weight is just another `Matrix`.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from tunewright.errors import RunError
from tunewright.kernels.quantization import Fp8Tensor
from tunewright.weights.matrix import Matrix, StoredMatrix

_ALIGNMENT = 512  # bytes, as in PyTorch's CUDA allocator


class LayerOffloader:
    """Two GPU buffers that take the layers in turn. While one is in use, the next layer is copied to the other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._layers: list[Tensor] = []  # one block of host memory for each
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: list[int | None] = [None, None]  # the layer in each buffer
        self._copy_events: list[torch.Event | None] = [None, None]
        self._current = -1
        if self._stream:
            weakref.finalize(self, _unpin, self._layers, self._stream).atexit = False

    def add_layer(self, matrices: Sequence[StoredMatrix]) -> list["OffloadedMatrix"]:
        """Move the next layer's matrices to the host, as one block. Add every layer before using any."""
        parts = [part for matrix in matrices for part in matrix.parts]
        *starts, size = accumulate((-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in parts), initial=0)
        block = torch.zeros(size, dtype=torch.uint8, device="cpu")  # touching the pages first makes pinning quick
        if self._stream:
            _pin(block)
        self._layers.append(block)
        views = (_view(block, start, part).copy_(part) for start, part in zip(starts, parts, strict=True))
        on_host = [type(matrix)(*(next(views) for _ in matrix.parts)) for matrix in matrices]
        return [OffloadedMatrix(matrix, self, len(self._layers) - 1) for matrix in on_host]

    def buffer(self, layer: int) -> Tensor:
        return self._buffers[layer % 2]

    def fetch(self, layer: int) -> None:
        """Make the compute stream wait until this layer is in its buffer, and start to copy the next layer.

        The next is the one below during a backward pass. This layer stays valid until another is fetched.
        """
        if layer == self._current:
            return
        self._copy_to_device(layer)
        if self._stream and (copied := self._copy_events[layer % 2]):
            torch.cuda.current_stream(self._device).wait_event(copied)
        is_forward = layer > self._current or layer == 0
        following = layer + 1 if is_forward else layer - 1
        self._current = layer
        if following < len(self._layers):
            self._copy_to_device(following)

    @cached_property
    def _buffers(self) -> list[Tensor]:
        buffers = [torch.empty(max(map(len, self._layers)), dtype=torch.uint8, device=self._device) for _ in range(2)]
        if self._stream:
            for buffer in buffers:
                buffer.record_stream(self._stream)
        return buffers

    def _copy_to_device(self, layer: int) -> None:
        if self._held[layer % 2] == layer:
            return
        block, buffer = self._layers[layer], self.buffer(layer)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # the buffer may still be in use
            with torch.cuda.stream(self._stream):
                buffer[: len(block)].copy_(block, non_blocking=True)
            self._copy_events[layer % 2] = self._stream.record_event()
        else:
            buffer[: len(block)].copy_(block)
        self._held[layer % 2] = layer


class OffloadedMatrix(Matrix):
    """A matrix, in any format, that lives on the host and is fetched to the GPU when it is used."""

    def __init__(self, on_host: StoredMatrix, offloader: LayerOffloader, layer: int) -> None:
        super().__init__(*on_host.parts)
        self._kind = type(on_host)
        self._shape = on_host.shape
        self._offloader = offloader
        self._layer = layer

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def dense(self, dtype: torch.dtype) -> Tensor:
        self._offloader.fetch(self._layer)
        return self._on_device.dense(dtype)

    def operand(self, transposed: bool) -> Fp8Tensor:
        self._offloader.fetch(self._layer)
        return self._on_device.operand(transposed)

    def raw_matmul(self, x: Tensor | Fp8Tensor, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        """Use the format's own matmul, which may round differently from one with a dequantized weight."""
        self._offloader.fetch(self._layer)
        self._on_device.fp8_matmuls = self.fp8_matmuls
        return self._on_device.raw_matmul(x, ends, backward=backward)

    @cached_property
    def _on_device(self) -> StoredMatrix:
        buffer = self._offloader.buffer(self._layer)
        return self._kind(*(_view(buffer, part.storage_offset() * part.itemsize, part) for part in self.parts))


def _view(block: Tensor, start: int, like: Tensor) -> Tensor:
    return block[start : start + like.nbytes].view(like.dtype).view(like.shape)


def _pin(block: Tensor) -> None:
    """Pin a block in place. PyTorch's pinned allocator rounds up to powers of two, which could waste half."""
    if error := int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), len(block), 0)):
        raise RunError(
            f"Cannot pin host memory for offloading layers (CUDA error {error}). "
            "Free some host memory, raise the limit on locked memory (ulimit -l), or use a larger GPU."
        )


def _unpin(blocks: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
    stream.synchronize()
    for block in blocks:
        torch.cuda.cudart().cudaHostUnregister(block.data_ptr())
