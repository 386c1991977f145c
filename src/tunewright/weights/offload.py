"""Offloading: frozen layers stay in host memory, and each is copied to the GPU while those before it run.

Model code knows nothing of this, since an offloaded weight is just another `Matrix`. `plan/offloading.py` decides which
layers are on the GPU at each moment. Activations can wait in host memory too, until the backward pass needs them.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from tunewright.errors import RunError
from tunewright.kernels.quantization import Fp8Tensor
from tunewright.plan.offloading import LEAST_BUFFERS, backward_order, forward_schedule
from tunewright.weights.matrix import Matrix, StoredMatrix

_ALIGNMENT = 512  # bytes, as in PyTorch's CUDA allocator
_SMALLEST_MOVED = 1 / 1024  # of a buffer. Moving smaller activations would take many copies, and free little.


class LayerOffloader:
    """Copies layers to buffers on the GPU ahead of their use, on a stream of its own, and lends buffers to activations.

    The buffers are never freed. If PyTorch's allocator had them in between, activations would fragment them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []  # of host memory, one for each layer
        self._matrices: list[list[StoredMatrix]] = []  # whose parts are views of a layer's block, or of its buffer
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = 0
        self._free: list[Tensor] = []
        self._held: dict[int, tuple[Tensor, torch.Event | None]] = {}  # each layer's buffer, and the end of its copy
        self._lent: dict[StorageWeakRef, Tensor] = {}  # each buffer, by the alias of it that activations refer to
        self._schedule: list[list[int]] = []
        self._current = -1
        if self._stream:
            weakref.finalize(self, _unpin, self._blocks, self._stream).atexit = False

    @property
    def host_bytes(self) -> int:
        return sum(map(len, self._blocks))

    def add_layer(self, matrices: Sequence[StoredMatrix]) -> list["OffloadedMatrix"]:
        """Move the next layer's matrices to the host, as one block. Add every layer before using any."""
        parts = [part for matrix in matrices for part in matrix.parts]
        *starts, size = accumulate((_aligned(part.nbytes) for part in parts), initial=0)
        block = torch.zeros(size, dtype=torch.uint8, device="cpu")  # touching the pages first makes pinning quick
        if self._stream:
            _pin(block)
        for start, part in zip(starts, parts, strict=True):
            part.data = _view(block, start, part).copy_(part)
        self._blocks.append(block)
        self._matrices.append(list(matrices))
        return [OffloadedMatrix(matrix, self, len(self._blocks) - 1, index) for index, matrix in enumerate(matrices)]

    @contextmanager
    def forward_pass(self, buffers: int, lent: Sequence[int]) -> Iterator[None]:
        """Run a forward pass with so many buffers. `lent` is from `Offloading.lent`, and may be empty."""
        lends = torch.is_grad_enabled() and any(lent)
        self._start(buffers, lent if lends else ())
        mover = _ActivationMover(self._lend, max(map(len, self._blocks)))
        try:
            with saved_tensors_hooks(mover.move, lambda x: x) if lends else nullcontext():
                yield
        finally:
            mover.finish()

    def fetch(self, layer: int) -> list[StoredMatrix]:
        """Return a layer's matrices on the GPU, and start to copy the layers that will be needed next.

        Those are the earlier ones during a backward pass. The matrices stay valid until another layer is fetched.
        """
        if layer != self._current:
            if not self._schedule:
                self._start(LEAST_BUFFERS, ())
            self._hold(self._schedule[layer] if layer > self._current else backward_order(layer, len(self._blocks)))
            self._wait_for(layer)
            self._current = layer
        return self._matrices[layer]

    def _start(self, buffers: int, lent: Sequence[int]) -> None:
        for _ in range(self._buffers, buffers):
            self._free.append(torch.empty(max(map(len, self._blocks)), dtype=torch.uint8, device=self._device))
            self._buffers += 1
            if self._stream:
                self._free[-1].record_stream(self._stream)
        self._schedule, self._current = forward_schedule(buffers, lent or [0] * len(self._blocks)), -1
        self._hold(self._schedule[0])

    def _hold(self, layers: Sequence[int]) -> None:
        """Give buffers to as many of these layers as can have one, in this order, and take them from all others."""
        self._free += [self._lent.pop(alias) for alias in list(self._lent) if alias.expired()]
        layers = layers[: self._buffers - len(self._lent)]
        for layer in self._held.keys() - layers:
            self._wait_for(layer)  # or an unfinished copy could overwrite activations
            self._free.append(self._held.pop(layer)[0])
        for layer in layers:
            if layer not in self._held:
                buffer = self._free.pop()
                self._held[layer] = buffer, self._copy(layer, buffer)

    def _copy(self, layer: int, buffer: Tensor) -> torch.Event | None:
        block = self._blocks[layer]
        for part in (part for matrix in self._matrices[layer] for part in matrix.parts):
            part.data = _view(buffer, part.storage_offset() * part.itemsize, part)
        if not self._stream:
            buffer[: len(block)].copy_(block)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # the buffer may still be in use
        with torch.cuda.stream(self._stream):
            buffer[: len(block)].copy_(block, non_blocking=True)
        return self._stream.record_event()

    def _wait_for(self, layer: int) -> None:
        if copied := self._held[layer][1]:
            torch.cuda.current_stream(self._device).wait_event(copied)

    def _lend(self) -> UntypedStorage | None:
        """Return an alias of a free buffer. The buffer is free again once nothing refers to the alias."""
        if not self._free or self._buffers - len(self._lent) <= LEAST_BUFFERS:
            return None
        alias = self._free[-1].untyped_storage()[:]
        self._lent[StorageWeakRef(alias)] = self._free.pop()
        return alias


class _ActivationMover:
    """Moves the activations that one forward pass saves into lent buffers, for as long as there are any."""

    def __init__(self, lend: Callable[[], UntypedStorage | None], buffer_bytes: int) -> None:
        self._lend, self._buffer_bytes = lend, buffer_bytes
        self._unused: list[UntypedStorage] = []  # the rest of each buffer
        self._moved: dict[tuple[StorageWeakRef, int], UntypedStorage | None] = {}  # since several ops may save one

    def move(self, x: Tensor) -> Tensor:
        """Return a tensor like `x` in a buffer or, if it is a weight, is small or finds no room, `x` itself."""
        storage = x.untyped_storage()
        if is_weight(x) or not _SMALLEST_MOVED <= storage.nbytes() / self._buffer_bytes <= 1:
            return x.detach()
        if (key := (StorageWeakRef(storage), x._version)) not in self._moved:
            self._moved[key] = self._copy(storage, x.device)
        if (moved := self._moved[key]) is None:
            return x.detach()
        return x.new_empty(0).set_(moved, x.storage_offset(), x.shape, x.stride())

    def finish(self) -> None:
        """Let go of the buffers, so that only the saved activations refer to them."""
        self._unused.clear()
        self._moved.clear()

    def _copy(self, storage: UntypedStorage, device: torch.device) -> UntypedStorage | None:
        size = storage.nbytes()
        if all(rest.nbytes() < size for rest in self._unused):
            if (buffer := self._lend()) is None:
                return None
            self._unused.append(buffer)
        index, rest = next(one for one in enumerate(self._unused) if one[1].nbytes() >= size)
        self._unused[index], moved = rest[_aligned(size) :], rest[:size]
        target, source = (torch.empty(0, dtype=torch.uint8, device=device).set_(one) for one in (moved, storage))
        target.copy_(source)
        return moved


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

    def dequantizes_in_matmul(self, dtype: torch.dtype) -> bool:
        return self._on_device().dequantizes_in_matmul(dtype)

    def _on_device(self) -> StoredMatrix:
        return self._offloader.fetch(self._layer)[self._index]


class ActivationOffloader:
    """Moves saved activations to host memory and back, on streams of its own, for `train.offload`.

    A tensor leaves the GPU when the next is saved, and starts to return when that next one is used. So each copy has
    a layer's time to run in, two tensors at most are on the GPU, and the last of a pass never leaves it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2)]
        self._latest: Callable[[], _OffloadedActivation | None] = lambda: None
        # PyTorch would pin more and more memory while the host runs ahead of the GPU, so buffers are reused here.
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def saving(self, least_values: int) -> saved_tensors_hooks:
        """Return a context in which autograd offloads what it saves, except for weights and smaller tensors."""

        def pack(x: Tensor) -> Tensor | _OffloadedActivation:
            stays = is_weight(x) or x.numel() < least_values or x.device.type != self._device_type
            return x.detach() if stays else self._pack(x.detach())

        return saved_tensors_hooks(pack, self._unpack)

    def _pack(self, x: Tensor) -> "_OffloadedActivation":
        if earlier := self._latest():
            earlier.leave_device()
        size = 1 << (x.nbytes - 1).bit_length()  # to which PyTorch rounds pinned memory
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=x.is_cuda)
        saved = _OffloadedActivation(x, buffer, self._latest, *self._streams)
        self._latest = weakref.ref(saved)
        return saved

    def _unpack(self, saved: "Tensor | _OffloadedActivation") -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        x = saved.on_device()
        if (buffer := saved.leave_host()) is not None:
            self._free[len(buffer)].append(buffer)
        if earlier := saved.earlier():
            earlier.prefetch()
        return x


class _OffloadedActivation:
    """A saved tensor, whose copy to the host starts at once."""

    def __init__(
        self, x: Tensor, buffer: Tensor, earlier: Callable[[], "_OffloadedActivation | None"],
        outward: torch.cuda.Stream | None, inward: torch.cuda.Stream | None,
    ) -> None:  # fmt: skip
        self.earlier, self._inward, self._device = earlier, inward, x.device
        self._tensor: Tensor | None = x
        self._buffer: Tensor | None = buffer
        self._host = _view(buffer, 0, x)
        self._copying: tuple[torch.cuda.Stream, torch.Event] | None = None  # until the main stream has waited for it
        self._copy(self._host, x, outward)

    def leave_device(self) -> None:
        if self._buffer is not None:
            self._wait()
            self._tensor = None

    def leave_host(self) -> Tensor | None:
        """Give up the buffer. Any later copy into it comes after this tensor's own, in the streams' order."""
        buffer, self._buffer = self._buffer, None
        return buffer

    def prefetch(self) -> Tensor:
        if self._tensor is None:
            self._tensor = torch.empty_like(self._host, device=self._device, pin_memory=False)
            self._copy(self._tensor, self._host, self._inward)
        return self._tensor

    def on_device(self) -> Tensor:
        x = self.prefetch()
        if self._copying and self._copying[0] is self._inward:
            self._wait()
        return x

    def _copy(self, target: Tensor, source: Tensor, stream: torch.cuda.Stream | None) -> None:
        if not stream:
            target.copy_(source)
            return
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copying = stream, stream.record_event()

    def _wait(self) -> None:
        if self._copying:
            torch.cuda.current_stream(self._device).wait_event(self._copying[1])
        self._copying = None

    def __del__(self) -> None:
        """The allocator must not hand out memory that an unfinished copy uses."""
        if self._copying and self._tensor is not None:
            self._tensor.record_stream(self._copying[0])


def is_weight(saved: Tensor) -> bool:
    """Return whether a tensor that autograd saves is a parameter or a view of one, and so no activation."""
    return isinstance(saved if saved._base is None else saved._base, nn.Parameter)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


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
