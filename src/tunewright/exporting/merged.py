"""A full checkpoint: the source, shard by shard, with each trained tensor in place of its original."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.data.vision import NemotronVision, Vision
from tunewright.errors import CheckError, RunError
from tunewright.exporting.updates import Update
from tunewright.runs import atomic
from tunewright.runs.checksums import seed_for
from tunewright.weights.io import SINGLE_FILE, Checkpoint, TensorInfo, WeightSource, write_index, write_tensors

LEAST_KEPT = 0.9  # of the update
OTHER_TEMPLATES = "additional_chat_templates"
_STALE_WEIGHTS = ("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack")
_NOT_COPIED = (".*", "readme*", "hf_quant_config.json", *_STALE_WEIGHTS)
_SHARDS_AT_ONCE = 4  # so that reading, arithmetic and writing overlap
_VALUES_AT_ONCE = 2**28  # in their largest matrices together; checking one takes several float32 copies


def merged_tensors(source: WeightSource, float32: bool) -> dict[str, TensorInfo]:
    """Each keeps its dtype, and a packed one becomes BF16, unless all are to be `float32`."""
    return {
        name: TensorInfo(info.shape, torch.float32) if float32 and info.dtype.is_floating_point else info
        for name, info in source.dequantized_tensors().items()
    }


class Merge:
    """Rounding to nearest undoes a change of under half a step, which is most of what a short run changes. A tensor
    that would lose much of its update in that way is rounded stochastically, which keeps it on average."""

    def __init__(
        self,
        source: WeightSource,
        updates: Mapping[str, Update],
        float32: bool,
        loaded_as: torch.dtype,
        device: torch.device,
    ) -> None:
        """`loaded_as` is the dtype to which transformers casts the merged model's matrices."""
        self._source, self._updates, self._loaded_as, self._device = source, updates, loaded_as, device
        self.tensors = merged_tensors(source, float32)
        self.stochastic = set[str]()  # the tensors that were rounded so
        for name in self._updates.keys() - self.tensors.keys():
            raise RunError(
                f"The checkpoint has no {name} to merge into; transformers makes it on loading. Use --to peft."
            )

    def write(self, folder: Path) -> float:
        """Returns the share of the update that survived rounding. Each shard is read back and checked."""
        shards: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, info in self.tensors.items():
            shards[self._source.files[name]][name] = info
        largest = max((math.prod(self.tensors[name].shape) for name in self._updates), default=1)
        with ThreadPoolExecutor(min(max(_VALUES_AT_ONCE // largest, 1), _SHARDS_AT_ONCE)) as pool:
            sums = torch.stack(list(pool.map(self._write_shard, map(folder.joinpath, shards), shards.values()))).sum(0)
        if list(shards) != [SINGLE_FILE]:
            write_index(folder, self.tensors, self._source.files)
        kept, whole = sums.tolist()
        return kept / whole if whole else 1.0

    def _write_shard(self, path: Path, tensors: Mapping[str, TensorInfo]) -> Tensor:
        write_tensors(path, tensors, self._merged)
        written, sums = Checkpoint(path.parent, [path.name]), torch.zeros(2, dtype=torch.float64, device=self._device)
        for name in filter(self._updates.__contains__, tensors):
            sums += self._check(name, written.read(name, self._device))
        atomic.sync(path)
        return sums

    def _merged(self, name: str) -> Tensor:
        if name not in self._updates:
            is_packed = self._source.weight_format(name) != "bf16"
            return self._base(name) if is_packed else self._source.read(name, torch.device("cpu"))
        base, dtype = self._base(name), self._dtype(name)
        exact = self._updates[name].applied(base)  # in float32; writing rounds it, once
        kept, whole = _survival(exact, base, exact - base, dtype)
        if dtype.itemsize > 2 or kept >= LEAST_KEPT * whole:
            return exact
        self.stochastic.add(name)
        return round_stochastically(exact, dtype, seed_for("merge", name))

    def _base(self, name: str) -> Tensor:
        return self._source.matrix(name, self._device).dense(torch.float32)

    def _dtype(self, name: str) -> torch.dtype:
        """The one to which it is rounded, by the file or on loading."""
        info = self.tensors[name]
        return self._loaded_as if len(info.shape) > 1 and self._loaded_as.itemsize < info.dtype.itemsize else info.dtype

    def _check(self, name: str, written: Tensor) -> Tensor:
        base, precision = self._base(name), torch.finfo(self._dtype(name) if name in self.stochastic else written.dtype)
        update = self._updates[name].difference(base)
        allowed = precision.eps * (base.abs() + update.abs()) + 1e-5 * update.abs().max() + precision.tiny
        if not ((written - base - update).abs() <= allowed).all():
            raise CheckError(
                f"The merged {name} is not the trained one as it was read back. Check the disk and the source."
            )
        return _survival(written, base, update, self._dtype(name))


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, the nearer the likelier, so that its mean is exact."""
    nearest = exact.to(dtype)
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
    chance = torch.rand(exact.shape, generator=torch.Generator(exact.device).manual_seed(seed), device=exact.device)
    return other.where(chance * (other.float() - nearest).abs() < error.abs(), nearest)


def _survival(merged: Tensor, base: Tensor, update: Tensor, dtype: torch.dtype) -> Tensor:
    """<what changed once it is in `dtype`, the update> and <the update, the update>."""
    return torch.stack([((merged.to(dtype).float() - base.to(dtype)) * update).sum(), update.square().sum()])


def copy_side_files(source: Path, folder: Path, float32: bool, vision: Vision | None, image_id: int | None) -> None:
    """Config, tokenizer, template, processor and code, changed only where the merged model differs from the source."""
    for file in source.iterdir():
        if file.is_file() and not any(fnmatch(file.name.lower(), pattern) for pattern in _NOT_COPIED):
            shutil.copyfile(file, folder / file.name)
    if (source / OTHER_TEMPLATES).is_dir():
        shutil.copytree(source / OTHER_TEMPLATES, folder / OTHER_TEMPLATES)

    config = json.loads((folder / "config.json").read_bytes())
    changed = _merged_config(config, float32)
    if image_id is not None:  # a stand-in's tokenizer is not the one that its config was written for
        changed["image_token_id" if "image_token_id" in config else "img_context_token_id"] = image_id
    if isinstance(vision, NemotronVision):
        changed = _overlaid(changed, vision.config_changes(config))
    if changed != config:
        _write_json(folder / "config.json", changed)
    if vision and vision.options:
        _write_image_options(folder, vision.options)


def _write_image_options(folder: Path, options: Mapping[str, Any]) -> None:
    """The model was trained on images prepared this way. Readers differ in which file they take, so both say so."""
    nesting, flat = folder / "processor_config.json", folder / "preprocessor_config.json"
    outer = json.loads(nesting.read_bytes()) if nesting.exists() else {}
    if "image_processor" in outer:
        _write_json(nesting, outer | {"image_processor": _with_options(outer["image_processor"], options)})
    if flat.exists() or "image_processor" not in outer:
        _write_json(flat, _with_options(json.loads(flat.read_bytes()) if flat.exists() else {}, options))


def _with_options(stored: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A file may have a setting under an older name too, which then prevails."""
    size = options.get("size") or {}
    older = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    older |= {"norm_mean": options.get("image_mean"), "norm_std": options.get("image_std")}
    return stored | {key: value for key, value in older.items() if value and key in stored} | dict(options)


def _overlaid(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _overlaid(config.get(key) or {}, value) for key, value in changes.items() if isinstance(value, dict)}
    return {**config, **changes, **nested}


def _merged_config(config: dict[str, Any], float32: bool) -> dict[str, Any]:
    merged = {key: value for key, value in config.items() if key != "quantization_config"}
    for key, value in merged.items():
        if isinstance(value, dict):
            merged[key] = _merged_config(value, float32)
        elif float32 and key in ("dtype", "torch_dtype"):
            merged[key] = "float32"
    return merged


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
