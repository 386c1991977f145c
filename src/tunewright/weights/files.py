"""Safetensors files, one tensor at a time.

The safetensors library cannot say which tensor a truncated file lacks, and it writes a file only from all its tensors
at once. The format is a length, a JSON header and raw bytes, so both are done here.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config.hub import read_json
from tunewright.errors import ModelError
from tunewright.weights.cut import Box
from tunewright.weights.matrix import Stored
from tunewright.weights.source import Source, TensorInfo

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
READERS = 4  # a disk needs several requests in flight

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER = 100_000_000  # the format's own limit
_HASH_WHOLE_UP_TO = 2**30
_HASH_SAMPLE = 16_384
_PIECE = 2**24  # bytes that pass through pinned memory at a time, on their way to a GPU or from it


class Checkpoint(Source):
    """Opening reads only the headers."""

    def __init__(self, folder: Path, names: list[str] | None = None) -> None:
        """`names` are the files to open; by default, those of the folder's index."""
        self.folder = folder
        self.tensors: dict[str, TensorInfo] = {}
        self.files: dict[str, str] = {}
        self._offsets: dict[str, int] = {}
        self.metadata: Any = None  # of the last file
        index = read_json(folder / INDEX).get("weight_map", {}) if not names and (folder / INDEX).exists() else {}
        if not names and not index and not (folder / SINGLE).exists():
            raise ModelError(
                f"{folder} has no {SINGLE} or {INDEX}. Only safetensors weights are read; "
                "to train without weights, set model.init=random."
            )
        if not (isinstance(index, dict) and all(str(file).endswith(".safetensors") for file in index.values())):
            raise ModelError(f"{folder / INDEX} names other kinds of file. Only safetensors weights are read.")
        for name, file in index.items():
            if Path(file).name != file or not (folder / file).is_file():
                raise ModelError(f"{folder} lacks the shard {file}, which holds {name}. Download the model again.")
        for file in names or sorted(set(index.values())) or [SINGLE]:
            self._read_header(file)
        for name, file in index.items():
            if name not in self.tensors:
                raise ModelError(f"{name} is missing from {folder / file}, where the index puts it.")

    def read(self, name: str, device: torch.device) -> Tensor:
        return self._read(name, self.tensors[name], 0, device)

    def read_box(self, name: str, box: Box, device: torch.device) -> Tensor:
        """Only the box's rows are read, but each of them whole."""
        if not box:
            return self.read(name, device)
        info, rows = self.tensors[name], box[0]
        wanted = TensorInfo((rows.stop - rows.start, *info.shape[1:]), info.dtype)
        return self._read(name, wanted, rows.start * info.nbytes // info.shape[0], device)[:, *box[1:]]

    def matrices(self, names: Sequence[str], device: torch.device) -> list[Stored]:
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(lambda name: self.matrix(name, device), names))

    def first_values(self, name: str, count: int) -> Tensor:
        if self.storage(name) != "bf16":
            return super().first_values(name, count)
        info = self.tensors[name]
        return self._bytes(name, min(count * info.dtype.itemsize, info.nbytes)).view(info.dtype).float()

    def fingerprint(self) -> str:
        """Covers every byte of a small checkpoint, and the start of every tensor of a large one."""
        whole = sum(info.nbytes for info in self.tensors.values()) <= _HASH_WHOLE_UP_TO
        digest = hashlib.sha256()
        for name, info in sorted(self.tensors.items()):
            digest.update(f"{name} {list(info.shape)} {info.dtype.itemsize}".encode())
            digest.update(self._bytes(name, info.nbytes if whole else min(info.nbytes, _HASH_SAMPLE)).numpy().data)
        return digest.hexdigest()

    def fingerprint_of_ends(self) -> str:
        """Covers the end of every tensor, where added tokens and a download that stopped short show."""
        digest = hashlib.sha256()
        for name, info in sorted(self.tensors.items()):
            count = min(info.nbytes, _HASH_SAMPLE)
            digest.update(self._bytes(name, count, info.nbytes - count).numpy().data)
        return digest.hexdigest()

    def _read(self, name: str, info: TensorInfo, start: int, device: torch.device) -> Tensor:
        if device.type != "cuda":
            return self._bytes(name, info.nbytes, start).view(info.dtype).view(info.shape).to(device)
        data = torch.empty(info.nbytes, dtype=torch.uint8, device=device)
        for number, piece in enumerate(data.split(_PIECE)):
            piece.copy_(self._bytes(name, len(piece), start + number * _PIECE, pinned=True), non_blocking=True)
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
        room = path.stat().st_size - 8 - length
        for start, end, name, dtype, shape in entries:
            if dtype not in _DTYPES:
                raise ModelError(f"{name} in {path} is {dtype}. Weights must be floating-point, FP8 (E4M3) or NVFP4.")
            info = TensorInfo(shape, _DTYPES[dtype])
            if not 0 <= start <= end <= room or end - start != info.nbytes:
                raise ModelError(f"{path} is truncated or damaged: it does not hold all of {name}. Fetch it again.")
            if name in self.tensors:
                raise ModelError(f"{name} is in both {self.files[name]} and {file}.")
            self.tensors[name], self.files[name], self._offsets[name] = info, file, 8 + length + start


def write_tensors(
    path: Path,
    tensors: Mapping[str, TensorInfo],
    make: Callable[[str], Tensor],
    on_bytes: Callable[[Any], None] = lambda data: None,
    **metadata: str,
) -> None:
    """Write a safetensors file, asking `make` for each tensor when its turn comes."""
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
            for piece in tensor.contiguous().view(-1).view(torch.uint8).split(_PIECE):
                host = torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece) if piece.is_cuda else piece
                stream.write(host.numpy().data)
                on_bytes(host.numpy().data)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], on_each: Callable[[], None] = lambda: None) -> str:
    """Returns the file's SHA-256."""

    def take(name: str) -> Tensor:
        on_each()
        return tensors[name]

    digest = hashlib.sha256()
    write_tensors(path, _infos(tensors), take, digest.update)
    return digest.hexdigest()


def save_with_checksum(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """For a small file. Its header holds the checksum, which `load_tensors` verifies."""
    write_tensors(path, _infos(tensors), tensors.__getitem__, checksum=_checksum(tensors))


def load_tensors(path: Path) -> dict[str, Tensor]:
    file = Checkpoint(path.parent, [path.name])
    tensors = {name: file.read(name, torch.device("cpu")) for name in file.tensors}
    stated = file.metadata.get("checksum") if isinstance(file.metadata, dict) else None
    if stated is not None and stated != _checksum(tensors):
        raise ModelError(f"{path} is damaged: it does not match its checksum.")
    return tensors


def _infos(tensors: Mapping[str, Tensor]) -> dict[str, TensorInfo]:
    return {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_index(folder: Path, tensors: Mapping[str, TensorInfo], files: Mapping[str, str]) -> None:
    size = sum(info.nbytes for info in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": {name: files[name] for name in sorted(tensors)}}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
