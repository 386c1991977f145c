"""How quantized checkpoints name and lay out the values and scales of a weight.

| Convention | Values | Scales |
| --- | --- | --- |
| FP8 of ModelOpt and compressed-tensors | `weight` | `weight_scale` |
| FP8 of DeepSeek, Qwen and GLM | `weight` | `weight_scale_inv`, which multiplies despite its name |
| NVFP4 of ModelOpt | `weight` | `weight_scale` and `weight_scale_2` |
| NVFP4 of compressed-tensors | `weight_packed` | `weight_scale` and `weight_global_scale`, which divides |
| MXFP4 of gpt-oss | `gate_up_proj_blocks` | `gate_up_proj_scales` |

A weight's logical name and shape are those that it has in the unquantized checkpoint.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tunewright.config.hub import refuse_quantization
from tunewright.config.spec import WeightFormat
from tunewright.errors import ModelError
from tunewright.kernels.quantization import MX_BLOCK, NVFP4_BLOCK, from_e8m0
from tunewright.weights.matrix import Fp8Matrix, Mxfp4Matrix, Nvfp4Matrix, StoredMatrix

if TYPE_CHECKING:
    from tunewright.weights.io import TensorInfo

# The scales that no weight needs, such as those of activations and of the KV cache.
UNUSED_SCALES = (
    *(".weight_scale", ".weight_scale_2", ".input_scale", ".input_global_scale", ".activation_scale"),
    *("_proj_activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # the dtypes in which powers of two are stored
_OTHER_METHODS = {  # by the end of a name that only they use
    ".qweight": "GPTQ or AWQ",
    ".absmax": "bitsandbytes",
    ".pre_quant_scale": "AWQ or SmoothQuant",
    ".weight_zero_point": "zero points",
    ".weight_g_idx": "reordered groups",
}


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix, or a stack of them, that a checkpoint stores as several tensors."""

    weight_format: WeightFormat
    shape: tuple[int, ...]  # the logical one
    names: tuple[str, ...]  # of the values, and then of the scales
    block: tuple[int, int] | None = None  # the rows and columns that share an FP8 scale, unless all do

    @property
    def transposed(self) -> bool:
        """Whether the stored matrices are the transposes of the logical ones."""
        return self.weight_format == "mxfp4"

    def assemble(self, parts: Sequence[Tensor]) -> StoredMatrix:
        """Make a matrix of the tensors in `names`, or of one expert's share of each."""
        values, *block_scales, scale = parts
        if self.weight_format == "mxfp4":
            return Mxfp4Matrix(values.flatten(-2), scale.view(torch.uint8))
        scale = from_e8m0(scale) if scale.dtype in _E8M0 else scale.float()
        if self.block:
            return Fp8Matrix.in_blocks(values, scale, self.block)
        stack = values.shape[:-2]
        scale = scale.reshape(stack if scale.numel() > 1 else ()).expand(stack).contiguous()
        if self.weight_format == "fp8":
            return Fp8Matrix(values, scale)
        if not block_scales[0].is_meta and block_scales[0].view(torch.uint8).max() >= 0x7F:  # the kernels assume not
            raise ModelError(f"{self.names[1]} has a scale that is negative or not a number. Download the model again.")
        return Nvfp4Matrix(values, *block_scales, 1 / scale if self.names[-1].endswith("global_scale") else scale)


def logical_name(name: str, info: TensorInfo) -> str:
    """Return the name of the weight whose values a tensor holds. Any other tensor keeps its own."""
    if name.endswith(".weight_packed"):
        return name.removesuffix("_packed")
    return name.removesuffix("_blocks") if info.dtype == torch.uint8 else name


def find_quantized(tensors: Mapping[str, TensorInfo], blocks: Sequence[tuple[int, int]]) -> dict[str, QuantizedWeight]:
    """Return the quantized weights by their logical names, and check that each has its scales.

    `blocks` are the sizes that the config allows for FP8 blocks. Shapes cannot tell, since edge blocks may be partial.
    """
    for name in tensors:
        if method := _OTHER_METHODS.get(name[name.rfind(".") :]):
            refuse_quantization(f"{name} shows that the checkpoint is quantized with {method}")
    found = {}
    for name, info in tensors.items():
        logical = logical_name(name, info)
        if logical != name and logical in tensors:
            raise ModelError(f"The checkpoint has both {logical} and {name}. Remove the files of one of them.")
        if info.dtype == torch.float8_e4m3fn and "_scale" not in name[name.rfind(".") :]:
            found[logical] = _fp8(tensors, name, blocks)
        elif logical != name and name.endswith("_blocks"):
            found[logical] = _mxfp4(tensors, logical)
        elif logical.endswith(".weight") and info.dtype == torch.uint8:
            found[logical] = _nvfp4(tensors, name, logical)
        elif logical != name or (name.endswith(".weight") and not info.dtype.is_floating_point):
            refuse_quantization(f"{name} holds quantized values in {info.dtype}")
    return found


def _fp8(tensors: Mapping[str, TensorInfo], name: str, blocks: Sequence[tuple[int, int]]) -> QuantizedWeight:
    scale = f"{name}_scale_inv" if f"{name}_scale_inv" in tensors else f"{name}_scale"
    shape, grid = _matrix_shape(tensors, name), _needed(tensors, scale, "fp8").shape
    if _is_one_for_each(grid, shape):
        return QuantizedWeight("fp8", shape, (name, scale))
    *stack, rows, columns = shape
    sizes = {(min(height, rows), min(width, columns)) for height, width in (*blocks, (1, columns))}
    fitting = [size for size in sizes if grid == (*stack, -(-rows // size[0]), -(-columns // size[1]))]
    if len(fitting) != 1:
        stated = " or ".join(f"{height} x {width}" for height, width in blocks)
        raise ModelError(
            f"{scale} has shape {list(grid)}, but {name}, of shape {list(shape)}, needs one scale in all, "
            f"one for each row, or one for each block of a single size in config.json ({stated})."
        )
    return QuantizedWeight("fp8", shape, (name, scale), fitting[0])


def _nvfp4(tensors: Mapping[str, TensorInfo], name: str, logical: str) -> QuantizedWeight:
    *others, pairs = _matrix_shape(tensors, name)
    shape, block_scales = (*others, 2 * pairs), f"{logical}_scale"
    scale = f"{logical}_scale_2" if name == logical else f"{logical}_global_scale"
    found, wanted = _needed(tensors, block_scales, "nvfp4"), (*others, 2 * pairs / NVFP4_BLOCK)
    if (found.shape, found.dtype) != (wanted, torch.float8_e4m3fn):
        raise ModelError(
            f"{block_scales} is {list(found.shape)} {found.dtype}, but {name}, of shape {list(shape)} in NVFP4, "
            f"needs an E4M3 scale for each {NVFP4_BLOCK} columns."
        )
    if not _is_one_for_each(_needed(tensors, scale, "nvfp4").shape, shape):
        raise ModelError(f"{scale} has shape {list(tensors[scale].shape)}, but should be one number.")
    return QuantizedWeight("nvfp4", shape, (name, block_scales, scale))


def _mxfp4(tensors: Mapping[str, TensorInfo], logical: str) -> QuantizedWeight:
    name, scales = f"{logical}_blocks", f"{logical}_scales"
    shape, found = tensors[name].shape, _needed(tensors, scales, "mxfp4")
    if shape[3:] != (MX_BLOCK // 2,) or found.shape != shape[:3] or found.dtype not in _E8M0:
        raise ModelError(
            f"{name} is {list(shape)} and {scales} is {list(found.shape)} {found.dtype}, but MXFP4 needs "
            f"[experts, out, in / {MX_BLOCK}, {MX_BLOCK // 2}] and an E8M0 scale for each block."
        )
    experts, outputs, blocks, _ = shape
    return QuantizedWeight("mxfp4", (experts, blocks * MX_BLOCK, outputs), (name, scales))


def _matrix_shape(tensors: Mapping[str, TensorInfo], name: str) -> tuple[int, ...]:
    if len(shape := tensors[name].shape) < 2 or 0 in shape:
        refuse_quantization(f"{name} is a quantized tensor of shape {list(shape)}")
    return shape


def _needed(tensors: Mapping[str, TensorInfo], name: str, weight_format: WeightFormat) -> TensorInfo:
    if name not in tensors:
        raise ModelError(f"The checkpoint lacks {name}, without which its {weight_format} weight cannot be read.")
    return tensors[name]


def _is_one_for_each(scales: tuple[int, ...], matrices: tuple[int, ...]) -> bool:
    """Return whether scales of this shape are one number, or one for each matrix of a stack."""
    return math.prod(scales) == 1 or scales in (matrices[:-2], (*matrices[:-2], 1, 1))
