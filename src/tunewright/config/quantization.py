"""What a checkpoint's config files say about its quantization. The planner reads this too, so it needs no torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tunewright.config.hub import read_json
from tunewright.config.spec import WeightFormat
from tunewright.errors import ModelError

_USUAL_BLOCK = (128, 128)
_MODELOPT_ALGORITHMS = re.compile(r"(W4A16_)?NVFP4|W4A8_NVFP4_FP8|FP8|MIXED_PRECISION")


@dataclass(frozen=True)
class Quantization:
    weight_format: WeightFormat = "bf16"  # the narrowest, if the checkpoint has several
    blocks: tuple[tuple[int, int], ...] = (_USUAL_BLOCK,)  # the rows and columns that may share an FP8 scale


def read_quantization(config_file: Path) -> Quantization:
    """Describe the quantization that a config.json, or ModelOpt's file beside it, states. Refuse any other kind."""
    side_file = config_file.with_name("hf_quant_config.json")
    config = read_json(config_file) if config_file.exists() else {}
    try:
        stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
        method = stated.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in stated else "modelopt")
        if method.startswith("modelopt"):
            return _modelopt(read_json(side_file) if side_file.exists() else stated)
        if method == "compressed-tensors":
            return _compressed_tensors(stated)
        if method == "fp8":
            return Quantization("fp8", (_block(stated.get("weight_block_size") or _USUAL_BLOCK),))
        if method == "mxfp4":
            return Quantization("mxfp4")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"The quantization_config in {config_file} is malformed. Download the model again.") from None
    refuse_quantization(f"The checkpoint is quantized with {method}")


def refuse_quantization(cause: str) -> NoReturn:
    raise ModelError(
        f"{cause}, which cannot be read. Weights must be floating-point, FP8 (E4M3), NVFP4 or gpt-oss's MXFP4. "
        "Use the model's unquantized release, with model.weights=nvfp4 if it must fit in 4 bits."
    )


def _modelopt(stated: dict[str, Any]) -> Quantization:
    algorithms = sorted(set(_algorithms(stated)))
    for algorithm in algorithms:
        if not _MODELOPT_ALGORITHMS.fullmatch(algorithm):
            refuse_quantization(f"The checkpoint is quantized with ModelOpt's {algorithm}")
    return Quantization("nvfp4" if "NVFP4" in str(algorithms) else "fp8" if "FP8" in algorithms else "bf16")


def _algorithms(section: dict[str, Any]) -> Iterator[str]:
    """Yield the algorithm of the whole model and, in mixed precision, that of each layer."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _algorithms(value)
        elif key == "quant_algo" and value:
            yield value.upper()


def _compressed_tensors(stated: dict[str, Any]) -> Quantization:
    if stated.get("transform_config"):
        refuse_quantization("The checkpoint has compressed-tensors' rotations (transform_config)")
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse_quantization(f"The checkpoint is in compressed-tensors' {sparsity} format")
    schemes = [group["weights"] for group in (stated.get("config_groups") or {}).values() if group.get("weights")]
    for scheme in schemes:
        kind, bits = scheme.get("type", "int"), scheme["num_bits"]
        if kind != "float" or not (bits == 8 or (bits, scheme.get("group_size")) == (4, 16)):
            name = f"INT{bits}" if kind == "int" else f"MXFP{bits}" if scheme.get("group_size") == 32 else f"FP{bits}"
            refuse_quantization(f"The checkpoint is quantized with compressed-tensors' {name}")
    widths = {scheme["num_bits"] for scheme in schemes}
    blocks = {_block(scheme["block_structure"]) for scheme in schemes if scheme.get("block_structure")}
    return Quantization("nvfp4" if 4 in widths else "fp8" if widths else "bf16", tuple(blocks) or (_USUAL_BLOCK,))


def _block(stated: Any) -> tuple[int, int]:
    """Read a block's size, which older versions of compressed-tensors write as "128x128"."""
    height, width = map(int, stated.split("x") if isinstance(stated, str) else stated)
    if min(height, width) < 1:
        raise ValueError(stated)
    return height, width
