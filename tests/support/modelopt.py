"""Checkpoints in ModelOpt's layout, and their values decoded from the format's description alone."""

import json
import shutil

import torch

from tunewright.kernels.quantization import quantize_fp8, quantize_nvfp4

from support import tiny
from support.oracle import read_all

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def like_super_vl(name):
    """The format of each module in Super VL's NVFP4 release."""
    if "experts." in name:
        return "nvfp4"
    dense = ("in_proj", "out_proj", "q_proj", "k_proj", "v_proj", "lm_head")
    return "fp8" if "mtp" not in name and any(part in name for part in dense) else None


def quantised_tensors(name, tensor, storage):
    parts = {"fp8": quantize_fp8, "nvfp4": quantize_nvfp4}[storage](tensor)
    tensors = dict(zip((name, f"{name}_scale", f"{name}_scale_2"), parts, strict=False))
    tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.01)
    return tensors | ({name.replace(".weight", ".k_scale"): torch.tensor(1.0)} if "k_proj" in name else {})


def quantise(source, folder, storage_of=like_super_vl):
    folder = shutil.copytree(source, folder / "quantised")
    tensors = {}
    for name, tensor in read_all(source).items():
        storage = storage_of(name) if tensor.dim() == 2 else None
        tensors |= quantised_tensors(name, tensor, storage) if storage else {name: tensor}
    tiny.write_shards(folder, tensors)
    description = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": description}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": description}))
    return folder


def decode(tensors, name):
    stored, scale = tensors[name], tensors.get(f"{name}_scale")
    if stored.dtype != torch.uint8:
        return stored if scale is None else stored.float() * scale
    nibbles = stored.new_empty(len(stored), 2 * stored.shape[1], dtype=torch.long)
    nibbles[:, 0::2], nibbles[:, 1::2] = stored % 16, stored // 16
    values = torch.where(nibbles >= 8, -1, 1) * E2M1.to(stored.device)[nibbles % 8]
    return (values * scale.double().repeat_interleave(16, dim=1) * tensors[f"{name}_scale_2"]).float()


def decode_all(folder):
    tensors = read_all(folder)
    return {name: decode(tensors, name) for name in tensors if "scale" not in name}
