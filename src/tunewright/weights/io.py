"""Weight sources and safetensors files, read and written one tensor at a time.

A `WeightSource` is a checkpoint or a seed. A `ShardedCheckpoint` reads tensors that several ranks saved in shards.

The safetensors library is not used: it cannot say which tensor a truncated file lacks, and it writes a file only from
all its tensors at once. The format is just a length, a JSON header and raw bytes.
"""

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config.hub import Quantization, read_json, read_quantization, refuse_quantization
from tunewright.config.spec import WeightFormat
from tunewright.errors import ModelError
from tunewright.runs.folder import seed_for
from tunewright.weights.matrix import DenseMatrix, Fp8Matrix, Region, ShardSpec, StoredMatrix
from tunewright.weights.quantized import UNUSED_SCALES, QuantizedWeight, find_quantized, logical_name

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
READERS = 4  # threads, since a disk needs several requests in flight

_SHARD_BYTES = 5 * 10**9  # for each file of random weights, if they are exported
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER = 100_000_000  # the format's own limit
_HASH_WHOLE_UP_TO = 2**30  # bytes in a checkpoint
_HASH_SAMPLE = 16_384  # bytes of each tensor of a larger one
_TRANSFER_BYTES = 2**24  # bytes that pass through pinned memory at a time, on their way to a GPU or from it
_SHARD_NAME = re.compile(r"(.*)\[((?:\d+:\d+/\d+,?)+)\]")


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Draw = Callable[[str, TensorInfo, torch.Generator], Tensor]


class WeightSource(ABC):
    """Named tensors that a model's weights are loaded from.

    `tensors`, `read` and `read_region` are about tensors as they are stored. The rest take logical names, which are
    those of the unquantized checkpoint.
    """

    tensors: Mapping[str, TensorInfo]
    files: Mapping[str, str]  # the file that holds each tensor, by its stored or its logical name
    is_random = False

    @abstractmethod
    def read(self, name: str, device: torch.device) -> Tensor:
        """Return a tensor as it is stored."""

    def read_region(self, name: str, region: Region, device: torch.device) -> Tensor:
        return self.read(name, device)[region]

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a string that changes when the weights do."""

    def weight_format(self, name: str) -> WeightFormat:
        """Return the format that a tensor is stored in. "bf16" stands for any unquantized dtype."""
        return "bf16"

    @cached_property
    def quantized(self) -> bool:
        return any(self.weight_format(name) != "bf16" for name in self.dequantized_tensors())

    def dequantized_tensors(self) -> Mapping[str, TensorInfo]:
        """Describe the tensors as they would be unquantized, and check that each quantized one has its scales."""
        return self.tensors

    def matrix(self, name: str, device: torch.device) -> StoredMatrix:
        """Read a weight in its logical shape and, unless it is stored transposed, in its stored format."""
        return DenseMatrix(self.read(name, device))

    def matrices(self, names: Sequence[str], device: torch.device) -> list[StoredMatrix]:
        """Read several weights, at the same time if they come from disk."""
        if self.is_random:
            return [self.matrix(name, device) for name in names]
        self.dequantized_tensors()  # or every thread would work them out
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(lambda name: self.matrix(name, device), names))

    def expert(self, name: str, number: int, device: torch.device, transposed: bool = False) -> StoredMatrix:
        """Read one matrix of a stack. A 4-bit one is dequantized unless its blocks then lie along its rows."""
        values = self._read_slices(name, number, number + 1, device)[0]
        return DenseMatrix((values.T if transposed else values).contiguous())

    def first_values(self, name: str, count: int) -> Tensor:
        """Return a tensor's first values, dequantized, on the CPU and in float32."""
        shape, cpu = self.dequantized_tensors()[name].shape, torch.device("cpu")
        if not shape or self.weight_format(name) != "bf16":
            return self.matrix(name, cpu).dense(torch.float32).flatten()[:count]
        rows = min(-(-count // max(1, math.prod(shape[1:]))), shape[0])
        return self._read_slices(name, 0, rows, cpu).flatten()[:count].float()

    def _read_slices(self, name: str, start: int, stop: int, device: torch.device) -> Tensor:
        """Read a range of a stored tensor's first axis."""
        others = (slice(0, size) for size in self.tensors[name].shape[1:])
        return self.read_region(name, (slice(start, stop), *others), device)


class Checkpoint(WeightSource):
    """A folder of safetensors files. Opening it reads and checks only their headers."""

    def __init__(self, folder: Path, names: list[str] | None = None) -> None:
        """Open the files in `names` or, by default, those that the folder's index lists."""
        self.folder = folder
        self.tensors: dict[str, TensorInfo] = {}
        self.files: dict[str, str] = {}
        self._offsets: dict[str, int] = {}
        self.metadata: Any = None  # of the last file
        self._quantization = Quantization() if names else read_quantization(folder / "config.json")
        index = {} if names else _read_index(folder)
        for file in names or sorted(set(index.values())) or [SINGLE_FILE]:
            self._read_header(file)
        for name, file in index.items():
            if name not in self.tensors:
                raise ModelError(f"{name} is missing from {folder / file}, where the index puts it.")

    def read(self, name: str, device: torch.device) -> Tensor:
        return self._read(name, self.tensors[name], 0, device)

    def read_region(self, name: str, region: Region, device: torch.device) -> Tensor:
        """Read part of a tensor. Only the region's rows are read from disk, but each of them in full."""
        if not region:
            return self.read(name, device)
        info, rows = self.tensors[name], region[0]
        wanted = TensorInfo((rows.stop - rows.start, *info.shape[1:]), info.dtype)
        return self._read(name, wanted, rows.start * info.nbytes // info.shape[0], device)[:, *region[1:]]

    def weight_format(self, name: str) -> WeightFormat:
        return self._quantized_weights[name].weight_format if name in self._quantized_weights else "bf16"

    def dequantized_tensors(self) -> Mapping[str, TensorInfo]:
        return self._logical_tensors

    def matrix(self, name: str, device: torch.device) -> StoredMatrix:
        if not (weight := self._quantized_weights.get(name)):
            return super().matrix(name, device)
        if not weight.transposed:
            return weight.assemble([self.read(part, device) for part in weight.names])
        stack = torch.empty(weight.shape, dtype=torch.bfloat16, device=device)  # which holds MXFP4 exactly
        for number, values in enumerate(stack):
            values.copy_(self.expert(name, number, device, transposed=True).dense(stack.dtype).T)
        return DenseMatrix(stack)

    def expert(self, name: str, number: int, device: torch.device, transposed: bool = False) -> StoredMatrix:
        if not (weight := self._quantized_weights.get(name)):
            return super().expert(name, number, device, transposed)

        def share_of(part: str) -> Tensor:
            is_shared = math.prod(self.tensors[part].shape) == 1
            return self.read(part, device) if is_shared else self._read_slices(part, number, number + 1, device)[0]

        matrix = weight.assemble([share_of(part) for part in weight.names])
        if transposed == weight.transposed:
            return matrix
        if isinstance(matrix, Fp8Matrix):
            return Fp8Matrix(*(part.t().contiguous() for part in matrix.parts))
        return DenseMatrix(matrix.dense(torch.float32).T.contiguous())

    def first_values(self, name: str, count: int) -> Tensor:
        info = self._logical_tensors[name]
        if self.weight_format(name) == "bf16":
            return self._bytes(name, min(count * info.dtype.itemsize, info.nbytes)).view(info.dtype).float()
        if len(info.shape) == 3 and count <= math.prod(info.shape[1:]):
            return self.expert(name, 0, torch.device("cpu")).dense(torch.float32).flatten()[:count]
        return super().first_values(name, count)

    def fingerprint(self) -> str:
        """Hash every byte of a small checkpoint, or the start of every tensor of a large one."""
        whole = sum(info.nbytes for info in self.tensors.values()) <= _HASH_WHOLE_UP_TO
        digest = hashlib.sha256()
        for name, info in sorted(self.tensors.items()):
            digest.update(f"{name} {list(info.shape)} {info.dtype.itemsize}".encode())
            digest.update(self._bytes(name, info.nbytes if whole else min(info.nbytes, _HASH_SAMPLE)).numpy().data)
        return digest.hexdigest()

    def fingerprint_of_ends(self) -> str:
        """Hash the end of every tensor, which is where added tokens and an interrupted download show."""
        digest = hashlib.sha256()
        for name, info in sorted(self.tensors.items()):
            count = min(info.nbytes, _HASH_SAMPLE)
            digest.update(self._bytes(name, count, info.nbytes - count).numpy().data)
        return digest.hexdigest()

    @cached_property
    def _quantized_weights(self) -> dict[str, QuantizedWeight]:
        return find_quantized(self.tensors, self._quantization.blocks)

    @cached_property
    def _logical_tensors(self) -> Mapping[str, TensorInfo]:
        if not (weights := self._quantized_weights):
            return self.tensors
        scales = {name for weight in weights.values() for name in weight.names[1:]}
        kept = {
            logical_name(name, info): info
            for name, info in self.tensors.items()
            if name not in scales and not name.endswith(UNUSED_SCALES)
        }
        return kept | {name: TensorInfo(weight.shape, torch.bfloat16) for name, weight in weights.items()}

    def _read(self, name: str, info: TensorInfo, start: int, device: torch.device) -> Tensor:
        if device.type != "cuda":
            return self._bytes(name, info.nbytes, start).view(info.dtype).view(info.shape).to(device)
        data = torch.empty(info.nbytes, dtype=torch.uint8, device=device)
        for number, piece in enumerate(data.split(_TRANSFER_BYTES)):
            piece.copy_(self._bytes(name, len(piece), start + number * _TRANSFER_BYTES, pinned=True), non_blocking=True)
        return data.view(info.dtype).view(info.shape)

    def _bytes(self, name: str, count: int, start: int = 0, pinned: bool = False) -> Tensor:
        data = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        with (self.folder / self.files[name]).open("rb") as stream:
            stream.seek(self._offsets[name] + start)
            if stream.readinto(data.numpy().data) != count:
                raise ModelError(f"{stream.name} was cut short, in {name}, after it was opened.")
        return data

    def _read_header(self, file: str) -> None:
        path = self.folder / file
        try:
            with path.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(length if length <= _MAX_HEADER else 0))
            self.metadata = header.pop("__metadata__", None)
            entries = sorted(
                (int(start), int(end), name, str(entry["dtype"]), tuple(map(int, entry["shape"])))
                for name, entry in header.items()
                for start, end in [entry["data_offsets"]]
            )
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ModelError(f"{path} is truncated, or is not a safetensors file (a Git LFS pointer, say).") from None
        data_bytes = path.stat().st_size - 8 - length
        for start, end, name, dtype, shape in entries:
            if dtype not in _DTYPES:
                refuse_quantization(f"{name} in {path} is {dtype}")
            info = TensorInfo(shape, _DTYPES[dtype])
            if not 0 <= start <= end <= data_bytes or end - start != info.nbytes:
                raise ModelError(f"{path} is truncated or damaged: it does not hold all of {name}. Fetch it again.")
            if name in self.tensors:
                raise ModelError(f"{name} is in both {self.files[name]} and {file}.")
            self.tensors[name] = info
            self.files[name] = self.files[logical_name(name, info)] = file
            self._offsets[name] = 8 + length + start


class RandomWeights(WeightSource):
    """Random weights. Each tensor is drawn from the seed and its own name, so the order of reading is free."""

    is_random = True

    def __init__(self, tensors: Mapping[str, TensorInfo], draw: Draw, seed: int, device: torch.device) -> None:
        self.tensors = tensors
        self._draw = draw
        self._seed = seed
        self._device = device
        shards = [end // _SHARD_BYTES + 1 for end in accumulate(info.nbytes for info in tensors.values())]
        self.files = {
            name: f"model-{shard:05d}-of-{shards[-1]:05d}.safetensors"
            for name, shard in zip(tensors, shards, strict=True)
        }

    def read(self, name: str, device: torch.device) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(seed_for(self._seed, name))
        return self._draw(name, self.tensors[name], generator).to(device, self.tensors[name].dtype)

    def fingerprint(self) -> str:
        """Name the seed and the generator: another device, or another PyTorch, may draw other values."""
        device, generator = self._device, torch.Generator(self._device).manual_seed(0)
        sample = torch.empty(2**22, dtype=torch.bfloat16, device=device).normal_(generator=generator)
        digest = hashlib.sha256(sample.view(torch.uint8).cpu().numpy().data).hexdigest()
        return f"random, seed {self._seed}, drawn on {device.type} by generator {digest[:8]}"


class ShardedCheckpoint:
    """Tensors that several ranks saved in shards, which can be read back under any other sharding.

    Each rank writes one safetensors file. A block's name says where it belongs in the full tensor, as in
    `NAME[0:8/32,0:48/48]`. An unsharded tensor has its plain name.
    """

    def __init__(self, folder: Path, stem: str) -> None:
        """Read the headers of every rank's file, and check that no part of a tensor is missing."""
        others = sorted(file.name for file in folder.glob(f"{stem}.{'[0-9]' * 5}.safetensors"))
        self._files = Checkpoint(folder, [shard_file_name(stem, 0), *others])
        self._regions: dict[str, dict[str, Region]] = defaultdict(dict)
        self.shapes: dict[str, tuple[int, ...]] = {}
        for key, info in self._files.tensors.items():
            name, axes = key, [(0, size, size) for size in info.shape]
            if found := _SHARD_NAME.fullmatch(key):
                name = found[1]
                axes = [(int(a), int(b), int(size)) for a, b, size in re.findall(r"(\d+):(\d+)/(\d+)", found[2])]
            self._regions[name][key] = tuple(slice(start, stop) for start, stop, _ in axes)
            self.shapes[name] = tuple(size for _, _, size in axes)
        for name, shape in self.shapes.items():
            if sum(math.prod(self._files.tensors[key].shape) for key in self._regions[name]) != math.prod(shape):
                raise ModelError(f"{folder} lacks one of its {stem} files, which has part of {name}.")

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Return a tensor, or a region of it, on the CPU and in float32."""
        region = tuple(slice(0, size) for size in self.shapes[name]) if region is None else region
        values = torch.empty([axis.stop - axis.start for axis in region], dtype=torch.float32, device="cpu")
        for key, stored in self._regions[name].items():
            shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(region, stored, strict=True)]
            if all(axis.start < axis.stop for axis in shared):
                values[_within(shared, region)] = self._files.read_region(key, _within(shared, stored), values.device)
        return values

    def fingerprint(self) -> str:
        return self._files.fingerprint()


def named_shards(name: str, shard: Tensor, spec: ShardSpec) -> Iterator[tuple[str, Tensor]]:
    """Yield the contiguous blocks of a rank's shard, under the names that `ShardedCheckpoint` reads."""
    for in_full, in_shard in spec.regions():
        place = ",".join(
            f"{axis.start}:{axis.stop}/{size}" for axis, size in zip(in_full, spec.full_shape, strict=True)
        )
        yield name if shard[in_shard].shape == spec.full_shape else f"{name}[{place}]", shard[in_shard]


def shard_file_name(stem: str, rank: int) -> str:
    return f"{stem}.{rank:05d}.safetensors" if rank else f"{stem}.safetensors"


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Read a whole safetensors file to the CPU, and verify its checksum if it has one."""
    file = Checkpoint(path.parent, [path.name])
    tensors = {name: file.read(name, torch.device("cpu")) for name in file.tensors}
    stated = file.metadata.get("checksum") if isinstance(file.metadata, dict) else None
    if stated is not None and stated != _checksum(tensors):
        raise ModelError(f"{path} is damaged: it does not match its checksum.")
    return tensors


def save_tensors(path: Path, tensors: Mapping[str, Tensor], on_each: Callable[[], None] = lambda: None) -> str:
    """Write a safetensors file and return its SHA-256. `on_each` is called before each tensor."""

    def take(name: str) -> Tensor:
        on_each()
        return tensors[name]

    digest = hashlib.sha256()
    write_tensors(path, _infos(tensors), take, digest.update)
    return digest.hexdigest()


def save_with_checksum(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a small safetensors file with a checksum in its header, which `load_tensors` verifies."""
    write_tensors(path, _infos(tensors), tensors.__getitem__, checksum=_checksum(tensors))


def write_tensors(
    path: Path,
    tensors: Mapping[str, TensorInfo],
    make: Callable[[str], Tensor],
    on_bytes: Callable[[Any], None] = lambda data: None,
    **metadata: str,
) -> None:
    """Write a safetensors file, calling `make` for each tensor in turn, and `on_bytes` with all that is written."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for name, info in ordered:
        header[name] = {"dtype": codes[info.dtype], "shape": info.shape, "data_offsets": [end, end + info.nbytes]}
        end += info.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(opening := len(text).to_bytes(8, "little") + text)
        on_bytes(opening)
        for name, info in ordered:
            tensor = make(name).detach().to(info.dtype)
            assert tensor.shape == info.shape, name
            for piece in tensor.contiguous().view(-1).view(torch.uint8).split(_TRANSFER_BYTES):
                host = torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece) if piece.is_cuda else piece
                stream.write(host.numpy().data)
                on_bytes(host.numpy().data)


def write_index(folder: Path, tensors: Mapping[str, TensorInfo], files: Mapping[str, str]) -> None:
    """Write the index that says which of a model's files holds each tensor."""
    size = sum(info.nbytes for info in tensors.values())
    weight_map = {name: files[name] for name in sorted(tensors)}
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": weight_map})


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _read_index(folder: Path) -> dict[str, str]:
    """Return the file of each tensor in a model's folder, or nothing if the model is a single file."""
    path = folder / INDEX_FILE
    index = read_json(path).get("weight_map", {}) if path.exists() else {}
    if not index and not (folder / SINGLE_FILE).exists():
        raise ModelError(
            f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}. Only safetensors weights are read; "
            "to train without weights, set model.init=random."
        )
    if not (isinstance(index, dict) and all(str(file).endswith(".safetensors") for file in index.values())):
        raise ModelError(f"{path} names other kinds of file. Only safetensors weights are read.")
    for name, file in index.items():
        if Path(file).name != file or not (folder / file).is_file():
            raise ModelError(f"{folder} lacks the shard {file}, which holds {name}. Download the model again.")
    return index


def _infos(tensors: Mapping[str, Tensor]) -> dict[str, TensorInfo]:
    return {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _within(inner: list[slice], outer: Region) -> Region:
    """Express `inner` relative to the start of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
