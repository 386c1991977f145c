"""Filling a model that was built on the meta device, and packing its weights as they arrive."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tunewright.config.spec import WeightFormat
from tunewright.errors import ModelError
from tunewright.kernels.low_precision import NVFP4_BLOCK
from tunewright.weights.cut import Box
from tunewright.weights.files import READERS
from tunewright.weights.matrix import FORMATS, Matrix, Nvfp4, Plain, Stored
from tunewright.weights.source import Source, TensorInfo
from tunewright.weights.streaming import Conveyor

_EXPERTS_AT_ONCE = 32


@dataclass(frozen=True)
class WeightSpec:
    """A place in a model, and the checkpoint's tensors that fill it: one, or one for each expert."""

    owner: nn.Module
    attribute: str
    name: str  # for a stack, without an expert's number
    names: tuple[str, ...]
    info: TensorInfo  # of each

    @property
    def content(self) -> Tensor | Matrix:
        return getattr(self.owner, self.attribute)

    @property
    def stacked(self) -> bool:
        return self.names != (self.name,)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole, however little of it this process holds."""
        return (len(self.names), *self.info.shape) if self.stacked else self.info.shape

    @property
    def tensor(self) -> Tensor:
        """Its values, if it is not packed."""
        return self.content.parts[0] if isinstance(self.content, Matrix) else self.content

    @property
    def quantizable(self) -> bool:
        return isinstance(self.content, Matrix) and bool(self.owner.quantizable)

    def storage(self, source: Source, wanted: WeightFormat | None) -> WeightFormat:
        """What it is held in. "bf16" unpacks all; otherwise what is stored packed stays so. None packs nothing."""
        if wanted == "bf16" or not isinstance(self.content, Matrix):
            return "bf16"
        stored = {source.storage(name) for name in self.names}
        held = stored.pop() if len(stored) == 1 else "bf16"
        if wanted and self.quantizable and FORMATS[wanted].BITS < FORMATS[held].BITS:
            return wanted
        return held

    def nbytes(self, source: Source, wanted: WeightFormat | None) -> int:
        storage, stored = self.storage(source, wanted), source.tensors[self.names[0]].dtype
        bits = max(16, 8 * stored.itemsize) if storage == "bf16" else FORMATS[storage].BITS
        return math.ceil(len(self.names) * math.prod(self.info.shape) * bits / 8)


def expert_name(stack: str, expert: int) -> str:
    """`experts.up_proj` of expert 3 is `experts.3.up_proj`."""
    parent, _, leaf = stack.rpartition(".")
    return f"{parent}.{expert}.{leaf}"


def find_slots(model: nn.Module, rename: Callable[[str], str] = str, path: str = "") -> Iterator[WeightSpec]:
    """`rename` turns a path in the model into the checkpoint's name."""
    for attribute, tensor in model.named_parameters(recurse=False):
        name = rename(path + attribute)
        yield WeightSpec(model, attribute, name, (name,), TensorInfo(tuple(tensor.shape), tensor.dtype))
    for attribute, child in model.named_children():
        if not isinstance(child, Matrix):
            yield from find_slots(child, rename, f"{path}{attribute}.")
            continue
        name = rename(path + attribute).removesuffix(".weight")
        stems = [expert_name(name, expert) for expert in range(child.shape[0])] if len(child.shape) == 3 else [name]
        names = tuple(f"{stem}.weight" for stem in stems)
        yield WeightSpec(model, attribute, f"{name}.weight", names, TensorInfo(child.shape[-2:], torch.bfloat16))


def inventory(slots: Iterable[WeightSpec]) -> dict[str, TensorInfo]:
    return {name: slot.info for slot in slots for name in slot.names}


def stored_as(slots: Iterable[WeightSpec], source: Source) -> WeightFormat:
    """The format in which the source keeps most of the packable weights."""
    formats = Counter(slot.storage(source, None) for slot in slots if slot.quantizable)
    return formats.most_common(1)[0][0] if formats else "bf16"


def verify(source: Source, needed: Mapping[str, TensorInfo], optional: Mapping[str, TensorInfo]) -> None:
    """Refuse a source with a tensor missing, left over, or of the wrong shape or kind."""
    found, known = source.unpacked(), {**optional, **needed}
    refuse_mismatch(
        missing=[name for name in needed if name not in found],
        extra=[name for name in found if name not in known],
        misshapen=[
            f"{name} is {list(info.shape)} {info.dtype}, not {list(wanted.shape)} {wanted.dtype}"
            for name, info in found.items()
            if (wanted := known.get(name))
            and (info.shape != wanted.shape or (name in needed and not info.dtype.is_floating_point))
        ],
    )


def refuse_mismatch(missing: Collection[str], extra: Collection[str], misshapen: Collection[str]) -> None:
    problems = [
        f"{label}: {'; '.join(sorted(names)[:5])}" + (f" and {len(names) - 5:,} more." if len(names) > 5 else ".")
        for label, names in (("Missing", missing), ("Not expected", extra), ("Wrong shape or type", misshapen))
        if names
    ]
    if problems:
        raise ModelError(" ".join(["The checkpoint's tensors do not match its config.json.", *problems]))


def fill(
    slots: Iterable[WeightSpec],
    source: Source,
    wanted: WeightFormat | None,
    dtype: torch.dtype,
    device: torch.device,
    streamed: Sequence[Sequence[WeightSpec]] = (),
) -> None:
    """Tensors keep their stored dtype, except that a matrix is never held wider than the `dtype` it is used in.

    `streamed` has the matrices that are to stay in host memory, layer by layer in the order of their use.
    """

    def read(slot: WeightSpec) -> Stored:
        kind = FORMATS[slot.storage(source, wanted)]
        if slot.stacked:
            return read_stack(slot.names, source, kind, dtype, device)
        return convert(source.matrix(slot.names[0], device), kind, dtype, slot.names[0])

    conveyor, stowed = Conveyor(device), {slot for layer in streamed for slot in layer}
    for layer in streamed:
        for slot, matrix in zip(layer, conveyor.stow([read(slot) for slot in layer]), strict=True):
            setattr(slot.owner, slot.attribute, matrix)
    for slot in (slot for slot in slots if slot not in stowed):
        if isinstance(slot.content, Matrix):
            setattr(slot.owner, slot.attribute, read(slot))
        else:
            stored = source.matrix(slot.names[0], device)
            tensor = stored.parts[0].data if isinstance(stored, Plain) else stored.dense(dtype)
            setattr(slot.owner, slot.attribute, nn.Parameter(tensor, requires_grad=False))


def read_box(slot: WeightSpec, source: Source, device: torch.device, box: Box) -> Tensor:
    """Part of a slot's values, unpacked."""

    def read(name: str, box: Box) -> Tensor:
        if source.storage(name) == "bf16":
            return source.read_box(name, box, device)
        return source.matrix(name, device).dense(torch.float32)[box]

    if not slot.stacked:
        return read(slot.name, box)
    with ThreadPoolExecutor(READERS) as pool:  # a new thread would launch its unpacking on the first GPU
        each = pool.map if all(source.storage(name) == "bf16" for name in slot.names) else map
        return torch.stack(list(each(lambda name: read(name, box[1:]), slot.names[box[0]])))


def convert(matrix: Stored, kind: type[Stored], dtype: torch.dtype, name: str) -> Stored:
    stored = matrix.parts[0].dtype
    if isinstance(matrix, kind) and stored.itemsize <= dtype.itemsize:
        return matrix
    if kind is Nvfp4 and matrix.shape[-1] % NVFP4_BLOCK:
        raise ModelError(
            f"{name} has {matrix.shape[-1]} columns, and NVFP4 needs a multiple of {NVFP4_BLOCK}. "
            "Use model.weights=fp8 or bf16."
        )
    if kind is Plain:
        return Plain(matrix.dense(dtype))
    return kind.of(matrix.dense(stored if isinstance(matrix, Plain) else torch.float32))


def read_stack(
    names: tuple[str, ...], source: Source, kind: type[Stored], dtype: torch.dtype, device: torch.device
) -> Stored:
    """Experts are converted a few at a time, so an unpacked stack never exists."""
    whole: list[Tensor] = []
    alike = len({source.tensors[name].dtype for name in names}) == 1
    for start in range(0, len(names), _EXPERTS_AT_ONCE):
        experts = source.matrices(names[start : start + _EXPERTS_AT_ONCE], device)
        experts = experts if alike else [Plain(expert.dense(dtype)) for expert in experts]
        stack = type(experts[0])(*map(torch.stack, zip(*(expert.parts for expert in experts), strict=True)))
        parts = convert(stack, kind, dtype, names[start]).parts
        whole = whole or [part.new_empty(len(names), *part.shape[1:]) for part in parts]
        for target, part in zip(whole, parts, strict=True):
            target[start : start + len(part)] = part
    return kind(*whole)
