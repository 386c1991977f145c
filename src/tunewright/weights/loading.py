"""Loading weights into a model that was built on the meta device, compressing or quantizing them as they arrive."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tunewright.config.spec import WeightFormat
from tunewright.errors import ModelError
from tunewright.kernels.quantization import COMPRESSED_BLOCK, compress
from tunewright.plan.shapes import BITS, Storage
from tunewright.weights.io import READERS, TensorInfo, WeightSource
from tunewright.weights.matrix import FORMATS, DenseMatrix, Matrix, Region, StoredMatrix
from tunewright.weights.offload import LayerOffloader

_EXPERTS_AT_ONCE = 32
_SAMPLED_TENSORS, _SAMPLED_VALUES = 128, 4 * COMPRESSED_BLOCK


@dataclass(frozen=True)
class WeightSpec:
    """One weight of a model, and the checkpoint's tensors that fill it: a single one, or one for each expert."""

    owner: nn.Module
    attribute: str
    name: str  # for a stack, without an expert's number
    names: tuple[str, ...]
    info: TensorInfo  # of each tensor in `names`

    @property
    def content(self) -> Tensor | Matrix:
        return getattr(self.owner, self.attribute)

    @property
    def stacked(self) -> bool:
        return self.names != (self.name,)

    @property
    def shape(self) -> tuple[int, ...]:
        """The full shape, even if this rank holds only a shard."""
        return (len(self.names), *self.info.shape) if self.stacked else self.info.shape

    @property
    def tensor(self) -> Tensor:
        """The values of an unquantized weight."""
        return self.content.parts[0] if isinstance(self.content, Matrix) else self.content

    @property
    def quantizable(self) -> bool:
        return isinstance(self.content, Matrix) and bool(self.owner.quantizable)

    def weight_format(self, source: WeightSource, wanted: WeightFormat | None) -> WeightFormat:
        """Return the format that this weight is held in once it is loaded.

        If `wanted` is "bf16", every weight is dequantized. If it is None, each keeps its stored format. Otherwise a
        quantizable weight takes the smaller of its stored format and the wanted one, but one 4-bit format never
        becomes the other, which would round every value twice and save next to nothing.
        """
        if wanted == "bf16" or not isinstance(self.content, Matrix):
            return "bf16"
        stored = {source.weight_format(name) for name in self.names}
        held = stored.pop() if len(stored) == 1 else "bf16"
        if wanted and self.quantizable and BITS[wanted] < BITS[held] and BITS[held] >= BITS["fp8"]:
            return wanted
        return held

    def storage(self, source: WeightSource, wanted: Storage | None) -> Storage:
        """Like `weight_format`, but "compressed" may be wanted too. Only quantizable weights in BF16 are compressed."""
        if wanted != "compressed":
            return self.weight_format(source, wanted)
        is_bf16 = self.quantizable and _stored_as(self.names, source) == {("bf16", torch.bfloat16)}
        return "compressed" if is_bf16 else "bf16"

    def nbytes(self, source: WeightSource, wanted: Storage | None, sizes: Mapping[Storage, float] = BITS) -> int:
        """Return the weight's size once it is loaded, given each format's bits for a value."""
        held, stored = self.storage(source, wanted), source.dequantized_tensors()[self.names[0]].dtype
        bits = max(16, 8 * stored.itemsize) if held == "bf16" else sizes[held]
        return math.ceil(len(self.names) * math.prod(self.info.shape) * bits / 8)


def _stored_as(names: Iterable[str], source: WeightSource) -> set[tuple[WeightFormat, torch.dtype]]:
    tensors = source.dequantized_tensors()
    return {(source.weight_format(name), tensors[name].dtype) for name in names}


def find_weights(model: nn.Module, rename: Callable[[str], str] = str, path: str = "") -> Iterator[WeightSpec]:
    """Yield every weight of a model. `rename` turns a path in the model into the checkpoint's name for it."""
    for attribute, tensor in model.named_parameters(recurse=False):
        name = rename(path + attribute)
        yield WeightSpec(model, attribute, name, (name,), TensorInfo(tuple(tensor.shape), tensor.dtype))
    for attribute, child in model.named_children():
        if not isinstance(child, Matrix):
            yield from find_weights(child, rename, f"{path}{attribute}.")
            continue
        name = rename(path + attribute).removesuffix(".weight")
        stems = [expert_name(name, expert) for expert in range(child.shape[0])] if len(child.shape) == 3 else [name]
        names = tuple(f"{stem}.weight" for stem in stems)
        yield WeightSpec(model, attribute, f"{name}.weight", names, TensorInfo(child.shape[-2:], torch.bfloat16))


def expert_name(stack: str, expert: int) -> str:
    """Name one expert of a stack: expert 3 of `experts.up_proj` is `experts.3.up_proj`."""
    parent, _, leaf = stack.rpartition(".")
    return f"{parent}.{expert}.{leaf}"


def expected_tensors(weights: Iterable[WeightSpec]) -> dict[str, TensorInfo]:
    """Describe the tensors that a checkpoint must have to fill these weights."""
    return {name: weight.info for weight in weights for name in weight.names}


def stored_format(weights: Iterable[WeightSpec], source: WeightSource) -> WeightFormat:
    """Return the format in which the source stores most of the quantizable weights."""
    formats = Counter(weight.weight_format(source, None) for weight in weights if weight.quantizable)
    return formats.most_common(1)[0][0] if formats else "bf16"


def compressed_bits(weights: Iterable[WeightSpec], source: WeightSource) -> float:
    """Estimate the bits that a compressed value takes, from the start of some tensors. Random weights are normal."""
    names = [name for weight in weights if weight.storage(source, "compressed") != "bf16" for name in weight.names]
    if source.is_random or not names:
        return BITS["compressed"]
    samples = [source.first_values(name, _SAMPLED_VALUES) for name in names[:: -(-len(names) // _SAMPLED_TENSORS)]]
    parts = (part for sample in samples for part in compress(sample[None].bfloat16()))
    return 8 * sum(part.nbytes for part in parts) / sum(map(len, samples))


def verify_tensors(source: WeightSource, needed: Mapping[str, TensorInfo], optional: Mapping[str, TensorInfo]) -> None:
    """Refuse a source in which a tensor is missing, unexpected, or of the wrong shape or type."""
    found, known = source.dequantized_tensors(), {**optional, **needed}
    raise_on_mismatch(
        missing=[name for name in needed if name not in found],
        extra=[name for name in found if name not in known],
        misshapen=[
            f"{name} is {list(info.shape)} {info.dtype}, not {list(wanted.shape)} {wanted.dtype}"
            for name, info in found.items()
            if (wanted := known.get(name))
            and (info.shape != wanted.shape or (name in needed and not info.dtype.is_floating_point))
        ],
    )


def raise_on_mismatch(missing: Collection[str], extra: Collection[str], misshapen: Collection[str]) -> None:
    problems = [
        f"{label}: {'; '.join(sorted(names)[:5])}" + (f" and {len(names) - 5:,} more." if len(names) > 5 else ".")
        for label, names in (("Missing", missing), ("Not expected", extra), ("Wrong shape or type", misshapen))
        if names
    ]
    if problems:
        raise ModelError(" ".join(["The checkpoint's tensors do not match its config.json.", *problems]))


def load_weights(
    weights: Iterable[WeightSpec],
    source: WeightSource,
    wanted: Storage | None,
    dtype: torch.dtype,
    device: torch.device,
    offloaded: Sequence[Sequence[WeightSpec]] = (),
) -> LayerOffloader | None:
    """Read each weight from the source, convert it to its format, and put it in the model.

    Tensors keep their stored dtype, except that a matrix is never held in a wider one than `dtype`, in which it is
    used. `offloaded` lists the matrices that stay in host memory, layer by layer in the order of their use. If there
    are any, their offloader is returned.
    """

    def read(weight: WeightSpec) -> StoredMatrix:
        kind = FORMATS[weight.storage(source, wanted)]
        if weight.stacked:
            return read_stack(weight.names, source, kind, dtype, device)
        return convert(source.matrix(weight.names[0], device), kind, dtype, weight.names[0])

    offloader = LayerOffloader(device)
    on_host = {weight for layer in offloaded for weight in layer}
    for layer in offloaded:
        for weight, matrix in zip(layer, offloader.add_layer([read(weight) for weight in layer]), strict=True):
            setattr(weight.owner, weight.attribute, matrix)
    for weight in weights:
        if not isinstance(weight.content, Matrix):
            stored = source.matrix(weight.names[0], device)
            tensor = stored.parts[0].data if isinstance(stored, DenseMatrix) else stored.dense(dtype)
            setattr(weight.owner, weight.attribute, nn.Parameter(tensor, requires_grad=False))
        elif weight not in on_host:
            setattr(weight.owner, weight.attribute, read(weight))
    return offloader if offloaded else None


def read_stack(
    names: tuple[str, ...], source: WeightSource, kind: type[StoredMatrix], dtype: torch.dtype, device: torch.device
) -> StoredMatrix:
    """Read a stack of experts. They are converted a few at a time, so the whole stack never exists dequantized."""
    alike, layouts = len(_stored_as(names, source)) == 1, set[tuple[torch.Size, ...]]()

    def read_some(start: int) -> StoredMatrix:
        experts = source.matrices(names[start : start + _EXPERTS_AT_ONCE], device)
        experts = experts if alike else [DenseMatrix(expert.dense(dtype)) for expert in experts]
        layouts.update(tuple(part.shape for part in expert.parts) for expert in experts)
        if len(layouts) > 1:
            raise ModelError(f"{names[0]} and the other experts of its layer differ in their shapes or their blocks.")
        stack = type(experts[0])(*map(torch.stack, zip(*(expert.parts for expert in experts), strict=True)))
        return convert(stack, kind, dtype, names[start])

    return kind.joined(map(read_some, range(0, len(names), _EXPERTS_AT_ONCE)), len(names))


def read_region(weight: WeightSpec, source: WeightSource, device: torch.device, region: Region) -> Tensor:
    """Read part of a weight, dequantized."""

    def read(name: str, region: Region) -> Tensor:
        if source.weight_format(name) == "bf16":
            return source.read_region(name, region, device)
        return source.matrix(name, device).dense(torch.float32)[region]

    if not weight.stacked:
        return read(weight.name, region)
    with ThreadPoolExecutor(READERS) as pool:  # a new thread would dequantize on the first GPU
        each = pool.map if all(source.weight_format(name) == "bf16" for name in weight.names) else map
        return torch.stack(list(each(lambda name: read(name, region[1:]), weight.names[region[0]])))


def convert(matrix: StoredMatrix, kind: type[StoredMatrix], dtype: torch.dtype, name: str) -> StoredMatrix:
    """Return the matrix in the format `kind`, and no wider than `dtype`. `name` is for error messages."""
    stored = matrix.parts[0].dtype
    if isinstance(matrix, kind) and stored.itemsize <= dtype.itemsize:
        return matrix
    if matrix.shape[-1] % kind.BLOCK:
        raise ModelError(
            f"{name} has {matrix.shape[-1]} columns, and {kind.__name__.removesuffix('Matrix').upper()} needs a "
            f"multiple of {kind.BLOCK}. Use model.weights=fp8 or bf16."
        )
    if kind is DenseMatrix:
        return DenseMatrix(matrix.dense(dtype))
    return kind.of(matrix.dense(stored if isinstance(matrix, DenseMatrix) else torch.float32))
