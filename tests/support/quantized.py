"""Rewrite a checkpoint as the quantized releases on the hub are written, with torchao's quantizers and not ours."""

import json
import re
import shutil

import torch
from torch.nn import functional as F
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from support import tiny
from support.oracle import read_all

E4M3 = torch.float8_e4m3fn
CONVENTIONS = [
    "mxfp4",  # gpt-oss
    "block-fp8",  # Qwen, GLM and DeepSeek
    "modelopt-fp8",
    "modelopt-nvfp4",
    "compressed-tensors-fp8-channel",
    "compressed-tensors-fp8-block",
    "compressed-tensors-nvfp4",
]
_NEVER_QUANTIZED = re.compile(r"embed|lm_head|router|gate\.weight|conv|visual|vision|bias")


def write_quantized(source, folder, convention, chosen=None, block=(128, 128), scale_dtype=torch.float32):
    """Write `folder`/quantized and `folder`/twin, and return both. The twin has the dequantized values, in float32.

    `chosen(name)` narrows which weights are quantized. `block` and `scale_dtype` are for FP8.
    """
    stored, twin, left = {}, {}, []
    for name, tensor in read_all(source).items():
        if _suits(convention, name, tensor) and (chosen is None or chosen(name)):
            parts, twin[name] = quantized_tensors(name, tensor, convention, block, scale_dtype)
            stored |= parts
        else:
            stored[name] = twin[name] = tensor
            left += [name.removesuffix(".weight")] if tensor.dim() == 2 and name.endswith(".weight") else []
    assert stored.keys() != twin.keys(), f"no tensor suits {convention}"
    folders = [shutil.copytree(source, folder / name) for name in ("quantized", "twin")]
    for one, tensors in zip(folders, (stored, twin), strict=True):
        tiny.write_shards(one, tensors)
    stated = quantization_config(convention, block, sorted(left))
    config = json.loads((source / "config.json").read_text())
    (folders[0] / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    if convention.startswith("modelopt"):
        described = {"quant_algo": stated["quant_algo"], "kv_cache_quant_algo": None, "exclude_modules": sorted(left)}
        (folders[0] / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    return folders


def _suits(convention, name, tensor):
    if _NEVER_QUANTIZED.search(name):
        return False
    is_stack = tensor.dim() == 3 and ("experts" in name or "moe" in name)
    if convention == "mxfp4":
        return is_stack and name.endswith("_proj") and tensor.shape[1] % 32 == 0
    is_linear = tensor.dim() == 2 and name.endswith(".weight")
    if convention.endswith("nvfp4"):
        return is_linear and tensor.shape[1] % 16 == 0
    return is_linear or (is_stack and convention == "block-fp8")


def quantized_tensors(name, tensor, convention, block=(128, 128), scale_dtype=torch.float32):
    """Return the tensors that stand for one weight, and the values that they decode to."""
    tensor, module = tensor.float(), name.removesuffix(".weight")
    if convention == "mxfp4":
        scales, codes = to_mx(tensor.mT.contiguous(), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
        codes = codes.view(torch.uint8)
        parts = {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales.view(torch.uint8)}
        return parts, (_decoded(codes) * scales.float().repeat_interleave(32, -1)).mT.contiguous()
    if convention.endswith("nvfp4"):
        divisor = 6 * 448 / tensor.abs().max()
        scales, codes = nvfp4_quantize(tensor.contiguous(), 16, 1 / divisor)
        values = _decoded(codes) * (scales.float() * (1 / divisor)).repeat_interleave(16, -1)
        if convention == "modelopt-nvfp4":
            parts = {name: codes, f"{name}_scale_2": 1 / divisor, f"{module}.input_scale": torch.tensor(0.01)}
        else:
            parts = {f"{name}_packed": codes, f"{name}_global_scale": divisor[None]}
            parts[f"{module}.input_global_scale"] = torch.tensor([100.0])
        return parts | {f"{name}_scale": scales}, values
    rows, columns = tensor.shape[-2:]
    block = (rows, columns) if convention == "modelopt-fp8" else (1, columns) if "channel" in convention else block
    scales = F.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0] / 448
    scales = torch.where(scales > 0, scales, 1.0)
    scales = (scales.log2().ceil().exp2() if scale_dtype.itemsize == 1 else scales).to(scale_dtype)
    spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    values = (tensor / spread).clamp(-448, 448).to(E4M3)
    if convention == "modelopt-fp8":
        parts = {f"{name}_scale": scales.reshape(()), f"{module}.input_scale": torch.tensor(0.01)}
    else:
        parts = {f"{name}_scale_inv" if convention == "block-fp8" else f"{name}_scale": scales}
    return parts | {name: values}, values.float() * spread


def _decoded(codes):
    return f4_unpacked_to_f32(unpack_uint4(codes.contiguous()))


def quantization_config(convention, block=(128, 128), left=()):
    """`left` names the modules that stay unquantized."""
    if convention == "mxfp4":
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(left)}
    if convention == "block-fp8":
        scheme = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(block)}
        return {"quant_method": "fp8", "modules_to_not_convert": list(left)} | scheme
    if convention.startswith("modelopt"):
        return {"quant_method": "modelopt", "quant_algo": convention.split("-")[1].upper(), "ignore": list(left)}
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    weights |= {"group_size": None, "block_structure": None}
    weights |= {
        "channel": {"strategy": "channel"},
        "block": {"strategy": "block", "block_structure": list(block)},
        "nvfp4": {"strategy": "tensor_group", "num_bits": 4, "group_size": 16},
    }[convention.rpartition("-")[2]]
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized" if convention.endswith("nvfp4") else "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": list(left),
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }
