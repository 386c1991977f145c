"""Where weights come from: named tensors that are read one at a time."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tunewright.config.spec import WeightFormat
from tunewright.errors import ModelError
from tunewright.kernels.low_precision import NVFP4_BLOCK
from tunewright.runs.checksums import seed_for
from tunewright.weights.cut import Box
from tunewright.weights.matrix import FORMATS, Stored

# A quantised checkpoint's other tensors: the weights' scales, and those for activations and the attention cache.
_SCALES = (".weight_scale", ".weight_scale_2", ".input_scale", ".k_scale", ".v_scale")
_PACKED: dict[torch.dtype, WeightFormat] = {torch.float8_e4m3fn: "fp8", torch.uint8: "nvfp4"}
_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Source(ABC):
    tensors: Mapping[str, TensorInfo]
    files: Mapping[str, str]  # each tensor's shard

    @abstractmethod
    def read(self, name: str, device: torch.device) -> Tensor: ...

    def read_box(self, name: str, box: Box, device: torch.device) -> Tensor:
        return self.read(name, device)[box]

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the weights do."""

    def storage(self, name: str) -> WeightFormat:
        """ "bf16" stands for any tensor that is not packed."""
        return _PACKED.get(self.tensors[name].dtype, "bf16") if name.endswith(".weight") else "bf16"

    @property
    def quantized(self) -> bool:
        return any(self.storage(name) != "bf16" for name in self.tensors)

    def unpacked(self) -> dict[str, TensorInfo]:
        """The tensors as they would be without quantisation. Checks that each packed one has its scales."""
        quantized = self.quantized
        return {name: self._unpacked(name) for name in self.tensors if not (quantized and name.endswith(_SCALES))}

    def matrix(self, name: str, device: torch.device) -> Stored:
        """A tensor with its scales, in the format it is stored in."""
        kind = FORMATS[self.storage(name)]
        parts = [self.read(name + suffix, device) for suffix in kind.SUFFIXES]
        if len(parts) > 1:
            parts[-1] = parts[-1].float().reshape(())
        return kind(*parts)

    def first_values(self, name: str, count: int) -> Tensor:
        """Of a matrix, unpacked, on the host and in float32."""
        return self.matrix(name, torch.device("cpu")).dense(torch.float32).flatten()[:count]

    def matrices(self, names: Sequence[str], device: torch.device) -> list[Stored]:
        return [self.matrix(name, device) for name in names]

    def _unpacked(self, name: str) -> TensorInfo:
        info, storage = self.tensors[name], self.storage(name)
        if storage == "bf16":
            return info
        shape = info.shape if storage == "fp8" else (*info.shape[:-1], 2 * info.shape[-1])
        *block_scales, scale = (name + suffix for suffix in FORMATS[storage].SUFFIXES[1:])
        for needed in (*block_scales, scale):
            if needed not in self.tensors:
                raise ModelError(f"The checkpoint lacks {needed}, without which its {storage} weight cannot be read.")
        if math.prod(self.tensors[scale].shape) != 1:
            raise ModelError(f"{scale} has shape {list(self.tensors[scale].shape)}, but should be one number.")
        wanted = TensorInfo((*shape[:-1], shape[-1] // NVFP4_BLOCK), torch.float8_e4m3fn)
        for needed in block_scales:
            if self.tensors[needed] != wanted:
                raise ModelError(f"{needed} is {self.tensors[needed]}, but {name} needs {wanted}.")
        return TensorInfo(shape, torch.bfloat16)


Draw = Callable[[str, TensorInfo, torch.Generator], Tensor]


class RandomWeights(Source):
    """Each tensor is drawn on the device from the seed and its own name, so the order of reading does not matter."""

    def __init__(self, tensors: Mapping[str, TensorInfo], draw: Draw, seed: int, device: torch.device) -> None:
        self.tensors, self._draw, self._seed, self._device = tensors, draw, seed, device
        shards = [end // _SHARD_BYTES + 1 for end in accumulate(info.nbytes for info in tensors.values())]
        self.files = {
            name: f"model-{shard:05d}-of-{shards[-1]:05d}.safetensors"
            for name, shard in zip(tensors, shards, strict=True)
        }

    def read(self, name: str, device: torch.device) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(seed_for(self._seed, name))
        return self._draw(name, self.tensors[name], generator).to(device, self.tensors[name].dtype)

    def fingerprint(self) -> str:
        """Another kind of device, or another PyTorch, may draw other values from the same seed."""
        device, generator = self._device, torch.Generator(self._device).manual_seed(0)
        sample = torch.empty(2**22, dtype=torch.bfloat16, device=device).normal_(generator=generator)
        digest = hashlib.sha256(sample.view(torch.uint8).cpu().numpy().data).hexdigest()
        return f"random, seed {self._seed}, drawn on {device.type} by generator {digest[:8]}"
