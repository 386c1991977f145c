"""Offloading: frozen layers stay in host memory, and each is copied to the GPU while those before it run.

Model code knows nothing of this, since an offloaded weight is just another `Matrix`. `plan/offloading.py` decides which
layers are on the GPU at each moment.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from tunewright.errors import RunError
from tunewright.kernels.quantization import Fp8Tensor
from tunewright.plan.offloading import Schedule
from tunewright.weights.matrix import Matrix, StoredMatrix

_ALIGNMENT = 512  # bytes, as in PyTorch's CUDA allocator
_ALIKE = 1.05  # layers whose sizes are this close get buffers of one size, so that each fits where another has been


class LayerOffloader:
    """Copies layers to the GPU ahead of their use, on a stream of its own, and frees them when their memory is needed.

    A layer's buffer comes from the compute stream's allocator, so activations can take its place once it is freed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []  # of host memory, one for each layer
        self._matrices: list[list[StoredMatrix]] = []  # whose parts are views of a layer's block, or of its buffer
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: dict[int, torch.Event | None] = {}  # the layers on the GPU, each with the end of its copy
        self._schedule: Schedule | None = None
        self._current = -1
        if self._stream:
            weakref.finalize(self, _unpin, self._blocks, self._stream).atexit = False

    @property
    def host_bytes(self) -> int:
        return sum(map(len, self._blocks))

    def add_layer(self, matrices: Sequence[StoredMatrix]) -> list["OffloadedMatrix"]:
        """Move the next layer's matrices to the host, as one block. Add every layer before using any."""
        parts = [part for matrix in matrices for part in matrix.parts]
        *starts, size = accumulate((-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in parts), initial=0)
        block = torch.zeros(size, dtype=torch.uint8, device="cpu")  # touching the pages first makes pinning quick
        if self._stream:
            _pin(block)
        for start, part in zip(starts, parts, strict=True):
            part.data = _view(block, start, part).copy_(part)
        self._blocks.append(block)
        self._matrices.append(list(matrices))
        return [OffloadedMatrix(matrix, self, len(self._blocks) - 1, index) for index, matrix in enumerate(matrices)]

    def start_pass(self, budgets: Sequence[float] = ()) -> Schedule:
        """Begin a forward pass with these `Offloading.budgets`. Without them, two layers are on the GPU at a time."""
        self._schedule, self._current = Schedule.of(self._buffer_sizes, budgets or [0] * len(self._blocks)), -1
        self._hold(self._schedule.forward[0])
        return self._schedule

    def fetch(self, layer: int) -> list[StoredMatrix]:
        """Return a layer's matrices on the GPU, and start to copy the layers that will be needed next.

        Those are the earlier ones during a backward pass. The matrices stay valid until another layer is fetched.
        """
        if layer != self._current:
            schedule = self._schedule or self.start_pass()
            self._hold((schedule.forward if layer > self._current else schedule.backward)[layer])
            self._wait_for(layer)
            self._current = layer
        return self._matrices[layer]

    def _hold(self, layers: Sequence[int]) -> None:
        """Free every other layer's buffer, and copy those of these layers that are missing, in this order."""
        for layer in self._held.keys() - layers:
            self._wait_for(layer)  # or an unfinished copy would overwrite what gets the memory next
            self._point_at(layer, self._blocks[layer])
            del self._held[layer]
        for layer in layers:
            if layer not in self._held:
                self._held[layer] = self._copy_to_device(layer)

    def _copy_to_device(self, layer: int) -> torch.Event | None:
        block = self._blocks[layer]
        buffer = torch.empty(self._buffer_sizes[layer], dtype=torch.uint8, device=self._device)[: len(block)]
        self._point_at(layer, buffer)
        if not self._stream:
            buffer.copy_(block)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # the memory may still be in use
        with torch.cuda.stream(self._stream):
            buffer.copy_(block, non_blocking=True)
        return self._stream.record_event()

    def _wait_for(self, layer: int) -> None:
        if copied := self._held[layer]:
            torch.cuda.current_stream(self._device).wait_event(copied)

    def _point_at(self, layer: int, memory: Tensor) -> None:
        for matrix in self._matrices[layer]:
            for part in matrix.parts:
                part.data = _view(memory, part.storage_offset() * part.itemsize, part)

    @cached_property
    def _buffer_sizes(self) -> list[int]:
        sizes = [len(block) for block in self._blocks]
        return [max(other for other in sizes if other <= _ALIKE * size) for size in sizes]


class OffloadedMatrix(Matrix):
    """A matrix, in any format, that lives on the host and is fetched to the GPU when it is used."""

    def __init__(self, on_host: StoredMatrix, offloader: LayerOffloader, layer: int, index: int) -> None:
        super().__init__(*(part.data for part in on_host.parts))
        self._shape, self._offloader, self._layer, self._index = on_host.shape, offloader, layer, index

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self._on_device().dense(dtype)

    def operand(self, transposed: bool) -> Fp8Tensor:
        return self._on_device().operand(transposed)

    def raw_matmul(self, x: Tensor | Fp8Tensor, ends: Tensor | None = None, *, backward: bool = False) -> Tensor:
        """Use the format's own matmul, which may round differently from one with a dequantized weight."""
        matrix = self._on_device()
        matrix.fp8_matmuls = self.fp8_matmuls
        return matrix.raw_matmul(x, ends, backward=backward)

    def _on_device(self) -> StoredMatrix:
        return self._offloader.fetch(self._layer)[self._index]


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
