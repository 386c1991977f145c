"""Tensors that several processes have saved in pieces, read back in any other pieces.

A piece is a tensor in a safetensors file whose name says where it belongs: `NAME[0:8/32,0:48/48]`. A whole tensor has
its plain name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tunewright.errors import ModelError
from tunewright.weights.cut import Box, ShardSpec
from tunewright.weights.files import Checkpoint

_PIECE = re.compile(r"(.*)\[((?:\d+:\d+/\d+,?)+)\]")


def pieces_of(name: str, part: Tensor, cut: ShardSpec) -> Iterator[tuple[str, Tensor]]:
    for there, here in cut.boxes():
        place = ",".join(f"{axis.start}:{axis.stop}/{size}" for axis, size in zip(there, cut.whole, strict=True))
        yield name if part[here].shape == cut.whole else f"{name}[{place}]", part[here]


def file_name(stem: str, rank: int) -> str:
    return f"{stem}.{rank:05d}.safetensors" if rank else f"{stem}.safetensors"


class Pieces:
    def __init__(self, folder: Path, stem: str) -> None:
        """Opening reads only the headers, and checks that every tensor is whole."""
        others = sorted(file.name for file in folder.glob(f"{stem}.{'[0-9]' * 5}.safetensors"))
        self._files = Checkpoint(folder, [file_name(stem, 0), *others])
        self._boxes: dict[str, dict[str, Box]] = defaultdict(dict)
        self.shapes: dict[str, tuple[int, ...]] = {}
        for key, info in self._files.tensors.items():
            name, axes = key, [(0, size, size) for size in info.shape]
            if found := _PIECE.fullmatch(key):
                name = found[1]
                axes = [(int(a), int(b), int(size)) for a, b, size in re.findall(r"(\d+):(\d+)/(\d+)", found[2])]
            self._boxes[name][key] = tuple(slice(start, stop) for start, stop, _ in axes)
            self.shapes[name] = tuple(size for _, _, size in axes)
        for name, shape in self.shapes.items():
            if sum(math.prod(self._files.tensors[key].shape) for key in self._boxes[name]) != math.prod(shape):
                raise ModelError(f"{folder} lacks one of its {stem} files, which has part of {name}.")

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """On the host, in float32."""
        box = tuple(slice(0, size) for size in self.shapes[name]) if box is None else box
        values = torch.empty([axis.stop - axis.start for axis in box], dtype=torch.float32, device="cpu")
        for key, stored in self._boxes[name].items():
            shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, stored, strict=True)]
            if all(axis.start < axis.stop for axis in shared):
                values[_within(shared, box)] = self._files.read_box(key, _within(shared, stored), values.device)
        return values

    def fingerprint(self) -> str:
        return self._files.fingerprint()


def _within(inner: list[slice], outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
