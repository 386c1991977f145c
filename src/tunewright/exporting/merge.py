"""Merging a run into its base model, and checking that the result is the trained model.

The base's shards are rewritten with each trained tensor in place of its original. Every such tensor is then read back,
and the merged model, never quantized, is compared with the base and with the trained model.
"""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config.hub import read_json
from tunewright.config.spec import Spec, WeightFormat
from tunewright.data.encoder import Vision
from tunewright.errors import CheckError, DiskFull, ModelError, RoundedAway, RunError, TunewrightError
from tunewright.exporting.adapters import by_stored_name
from tunewright.exporting.serving import stated_dtype, stop_tokens
from tunewright.inference.engine import DoesNotFit, Engine
from tunewright.inference.trained import TrainedRun
from tunewright.models.base import LoraTarget, Model
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.runs import atomic
from tunewright.runs.folder import is_training, seed_for
from tunewright.training import hardware
from tunewright.training.predictions import Fidelity, Predictions
from tunewright.training.samples import is_from_first_release, probe_length, probe_logits
from tunewright.weights.io import (
    SINGLE_FILE,
    Checkpoint,
    TensorInfo,
    WeightSource,
    write_index,
    write_json,
    write_tensors,
)
from tunewright.weights.matrix import Region

OTHER_TEMPLATES = "additional_chat_templates"

_MIN_UPDATE_KEPT = 0.9
_MIN_EFFECT_KEPT = 0.8  # of the change that training makes to the logits
_MIN_SHARD_UPDATE = 0.5  # a shard of a finished merge with less of its update is the base's
_DEVIATIONS = 5  # of stochastic rounding, which chance does not exceed
_BF16_NOISE = 2 * torch.finfo(torch.bfloat16).eps  # about the relative error of logits that are computed in BF16
_SHARDS_AT_ONCE = 4  # so that reading, arithmetic and writing overlap
_VALUES_AT_ONCE = 2**28  # in those shards' largest matrices together; checking one takes several float32 copies
_PIECE = 2**26  # values that are rounded or checked at a time
_HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_STALE_WEIGHTS = ("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack")
_NOT_COPIED = (".*", "readme*", "hf_quant_config.json", *_STALE_WEIGHTS)
_ROUNDED_AWAY = (
    "The update is too small for the checkpoint's precision, and rounding undid it. Nothing was written. "
    "Merge with --float32, train for longer or, with method=lora, export the adapter (--to peft or vllm)."
)


@dataclass(frozen=True)
class ExportReport:
    """The result of an export. Only a merge has `update_kept` and, if it fits in float32, the distances."""

    path: str
    step: int
    notes: tuple[str, ...]
    update_kept: float | None = None  # the share of the weight update that survived rounding
    distance_to_trained: float | None = None  # both distances are root mean squares over logits
    distance_to_base: float | None = None
    serve: str | None = None  # the command for vLLM or llama.cpp, if it can serve the export
    fidelity: Fidelity | None = None  # without it, a note says why
    url: str | None = None  # of the repository that it was pushed to


def write_merged(folder: Path, trained: TrainedRun, vision: Vision | None, float32: bool) -> ExportReport:
    """Write the merged model to `folder`. Raise RoundedAway if it has lost the effect of training."""
    spec, device = trained.spec, trained.device
    source, base = trained.base(device)
    writer = ShardWriter(base.source, _updates(trained, base, device), float32, _loaded_as(source, float32), device)
    if (kept := writer.write(folder)) < _MIN_UPDATE_KEPT:
        raise RoundedAway(f"Only {kept:.0%} of the training is in the merged weights. {_ROUNDED_AWAY}")
    stochastic = len(writer.stochastic)
    del writer
    copy_config_files(source, folder, float32, vision, spec.model.init == "random")
    trained.write_row_settings(folder)

    notes: list[str] = []
    quantized_to = None
    if spec.model.weights != "auto" and spec.model.weights not in ("bf16", base.stored_format()):
        quantized_to = spec.model.weights
        notes.append(f"Training quantized the base to {quantized_to.upper()}; the merge uses its original weights.")
    if stochastic:
        notes.append(
            f"{stochastic:,} tensors were rounded stochastically, since rounding to nearest would undo the update."
        )
    merged = open_model(folder, Spec().updated("train.mtp_weight=0"), device)
    each = int(1.1 * merged.weight_bytes(None, torch.float32)) + 4096 * merged.token_bytes(torch.float32)
    needed, free = each * (2 if trained.weights else 1), hardware.free_bytes(device, spec.train.memory_gib)
    report = ExportReport(str(folder), trained.step, tuple(notes), kept)
    if needed > free:
        lack = f"that needs {needed / GIB:,.2f} GiB, and the export may use {free / GIB:,.2f}"
    else:
        try:
            return _with_distances(report, trained, base.stored_format(), quantized_to, bool(stochastic))
        except DoesNotFit:
            lack = "a row does not fit beside the model"
    report = with_note(report, f"Logits were not compared in float32 with the base's: {lack}.")
    return with_fidelity(report, trained, lambda _: Engine.for_check(trained, merged=folder))


def with_note(report: ExportReport, note: str) -> ExportReport:
    return replace(report, notes=(*report.notes, note))


def with_fidelity(report: ExportReport, trained: TrainedRun, open_export: Callable[[int], Engine]) -> ExportReport:
    """Add how far the export is from the trained model, or else a note on why that is unknown.

    `open_export` gets the length of the longest row, and returns an engine that runs the export.
    """
    try:
        stored = Predictions.read(trained.run, trained.step)
        if is_training(trained.run):
            raise RunError("The run is still training, and needs the memory.")
        return replace(report, fidelity=open_export(stored.longest).compare(stored))
    except TunewrightError as error:
        return with_note(report, f"The export's predictions were not checked against the trained model's. {error}")


def _with_distances(
    report: ExportReport, trained: TrainedRun, stored: WeightFormat, quantized_to: WeightFormat | None, stochastic: bool
) -> ExportReport:
    """Check the merged model's logits on the run's probe, with one model in memory at a time.

    They are computed in float32, because BF16 moves logits by more than a short training does.
    """
    run, length = trained.run.path, probe_length(trained.run.path)

    def logits_of(engine: Engine, tuned: bool = True) -> Tensor:
        with engine.loaded(length, tuned=tuned) as (model, _):
            return probe_logits(model, run)

    engine = Engine.for_check(trained, merged=Path(report.path), float32=True)
    logits = logits_of(engine)
    report = with_fidelity(report, trained, lambda _: engine)
    engine = Engine.for_check(trained, "bf16" if trained.weights else stored, float32=True)
    to_trained, to_base = _compare_logits(logits, logits_of(engine, tuned=False), logits_of(engine), stochastic)
    if quantized_to:
        gap = f"Quantization explains the gap: to the original base with its adapters, it is {to_trained:.2g}."
        report, engine = with_note(report, gap), Engine.for_check(trained, quantized_to, float32=True)
        to_trained = _rms(logits - logits_of(engine))
    return replace(report, distance_to_trained=to_trained, distance_to_base=to_base)


def verify_merged(folder: Path, trained: TrainedRun) -> int:
    """Raise CheckError unless a finished merge has the trained model's config and tensors. Return their number."""
    device = trained.device
    source, base = trained.base(device)
    try:
        written = Checkpoint(folder)
    except ModelError as error:
        raise CheckError(str(error)) from None
    float32 = stated_dtype(folder) == "float32" and stated_dtype(source) in _HALF_DTYPES
    _verify_configs(folder, source, trained, float32)
    writer = ShardWriter(base.source, _updates(trained, base, device), float32, _loaded_as(source, float32), device)
    return writer.verify(written)


def _verify_configs(folder: Path, source: Path, trained: TrainedRun, float32: bool) -> None:
    """Each setting must be the base's or the one that a merge gives it. Release 0.1.0 added no stop tokens."""
    config, vision = read_json(source / "config.json"), trained.encoder.vision
    expected = _config_of_merge(config, float32, vision, trained.spec.model.init == "random")
    before, after, found = (dict(_flattened(one)) for one in (config, expected, read_json(folder / "config.json")))
    for key in sorted(after.keys() | found.keys()):
        if found.get(key) not in (before.get(key), after.get(key)):
            raise CheckError(f"Its config.json has {key}={found.get(key)}, and not {after.get(key)}.")
    stops, of_base = set(stop_tokens(folder)), set(stop_tokens(source))
    needed = of_base | trained.encoder.stop_ids
    if stops != needed and not (stops == of_base and is_from_first_release(trained.run)):
        raise CheckError(f"It stops at the tokens {sorted(stops)}, and not at {sorted(needed)}.")


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _loaded_as(source: Path, float32: bool) -> torch.dtype:
    """transformers loads a model in the dtype that its config states, whatever its files hold."""
    return torch.float32 if float32 else _HALF_DTYPES.get(stated_dtype(source), torch.float32)


def _compare_logits(merged: Tensor, base: Tensor, trained: Tensor, stochastic: bool) -> tuple[float, float]:
    """Check the merged model's logits, and return their distances to the trained model's and to the base's."""
    effect = float(((merged - base) * (trained - base)).sum() / (trained - base).square().sum())
    if effect < _MIN_EFFECT_KEPT:
        raise RoundedAway(f"The merge has only {effect:.0%} of the training's effect on the logits. {_ROUNDED_AWAY}")
    to_trained, to_base = _rms(merged - trained), _rms(merged - base)
    if not to_trained <= max(to_base, _BF16_NOISE * _rms(base) if stochastic else 0):
        raise RoundedAway(
            f"The merged logits are closer to the base's ({to_base:.2g}) than to the trained model's "
            f"({to_trained:.2g}). {_ROUNDED_AWAY}"
        )
    return to_trained, to_base


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


@dataclass(frozen=True)
class _LoraUpdate:
    a: Tensor
    b: Tensor
    scale: float

    def applied(self, base: Tensor) -> Tensor:
        return torch.addmm(base, self.b, self.a, alpha=self.scale)

    def difference(self, base: Tensor) -> Tensor:
        return self.scale * self.b @ self.a


@dataclass(frozen=True)
class _DoraUpdate(_LoraUpdate):
    magnitude: Tensor

    def applied(self, base: Tensor) -> Tensor:
        return self.difference(base).add_(base)

    def difference(self, base: Tensor) -> Tensor:
        """The norms are in float64, so that a merge can be verified on a device that sums in another order."""
        update = super().difference(base)
        norms = torch.linalg.vector_norm(adapted := base + update, dim=1, dtype=torch.float64)
        gain = torch.where(norms > 0, self.magnitude / norms - 1, 0)
        return update.addcmul_(adapted, gain.float()[:, None])


def _adapter_update(factors: tuple[Tensor, ...], scale: float) -> _LoraUpdate:
    a, b, *magnitude = factors
    return _DoraUpdate(a, b, scale, magnitude[0]) if magnitude else _LoraUpdate(a, b, scale)


@dataclass(frozen=True)
class _FullUpdate:
    read: Callable[[], Tensor]  # returns the trained tensor

    def applied(self, base: Tensor) -> Tensor:
        return self.read().view(base.shape).to(base.device)

    def difference(self, base: Tensor) -> Tensor:
        return self.applied(base) - base


_Updates = Mapping[str, _LoraUpdate | _FullUpdate]  # by the tensor's name in the base's files; all are in float32


def _updates(trained: TrainedRun, base: Model, device: torch.device) -> _Updates:
    if trained.weights:
        return {name: _FullUpdate(read) for name, read in trained.stored_tensors(base).items()}
    factors = {target: tuple(x.to(device) for x in own) for target, own in trained.factors.items()}
    scale, converted = trained.spec.lora.scale, {target: base.converted_name(target) for target in factors}

    def adapted(target: LoraTarget, name: str, region: Region | None) -> Tensor:
        whole = base.reader.read(name, device).to(torch.float32, copy=True)
        update = _adapter_update(factors[target], scale).difference(whole)
        whole.add_(update.mT if target.transposed else update)
        return whole if region is None else whole[region]

    plain = by_stored_name({target: pair for target, pair in factors.items() if not converted[target]})
    others = base.as_stored({name: partial(adapted, target, name) for target, name in converted.items() if name})
    updates: dict[str, _LoraUpdate | _FullUpdate] = {name: _FullUpdate(read) for name, read in others.items()}
    return updates | {f"{name}.weight": _adapter_update(own, scale) for name, own in plain}


class ShardWriter:
    """Writes the base's shards with the updates applied. Tensors keep their dtypes, and quantized ones become BF16.

    Rounding to nearest undoes any change of less than half a unit in the last place, which is most of a short run's
    update. A tensor that would lose much of its update is rounded stochastically instead, which keeps it on average.
    """

    def __init__(
        self, source: WeightSource, updates: _Updates, float32: bool, loaded_as: torch.dtype, device: torch.device
    ) -> None:
        """`loaded_as` is the dtype to which transformers will cast the merged model's matrices."""
        self._source, self._updates = source, updates
        self._loaded_as, self._device = loaded_as, device
        self._tensors = {
            name: TensorInfo(info.shape, torch.float32) if float32 and info.dtype.is_floating_point else info
            for name, info in source.dequantized_tensors().items()
        }
        self.stochastic = set[str]()  # the names of the tensors that were rounded stochastically
        if missing := updates.keys() - self._tensors.keys():
            raise RunError(
                f"The checkpoint has no {min(missing)} to merge into; transformers makes it on loading. Use --to peft."
            )

    def write(self, folder: Path) -> float:
        """Write and verify every shard, and return the share of the update that survived rounding."""
        size, room = sum(info.nbytes for info in self._tensors.values()), shutil.disk_usage(folder).free
        if size > room:
            raise DiskFull(
                f"The merged model needs {size / 1e9:.1f} GB, but {folder.parent} has {room / 1e9:.1f} GB free."
            )
        shards: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, info in self._tensors.items():
            shards[self._source.files[name]][name] = info
        with self._pool() as pool:
            sums = list(pool.map(self._write_shard, map(folder.joinpath, shards), shards.values()))
        if list(shards) != [SINGLE_FILE]:
            write_index(folder, self._tensors, self._source.files)
        kept, whole = torch.stack(sums).sum(0).tolist()
        return kept / whole if whole else 1.0

    def verify(self, written: Checkpoint) -> int:
        """Check every tensor of a merge that was written earlier, perhaps on another device. Return their number."""
        shards: dict[str, list[str]] = defaultdict(list)
        for name, info in self._tensors.items():
            if name not in written.tensors or written.tensors[name].shape != info.shape:
                raise CheckError(f"{name} is missing, or has another shape than in the base.")
            if written.weight_format(name) != "bf16":
                raise CheckError(f"{name} is quantized.")
            shards[written.files[name]].append(name)
        with self._pool() as pool:
            list(pool.map(partial(self._verify_shard, written), shards, shards.values()))
        return len(self._tensors)

    def _verify_shard(self, written: Checkpoint, file: str, names: list[str]) -> None:
        """An update that is smaller than the rounding shows in no single value, so it is also summed over the shard."""
        sums = torch.zeros(3, dtype=torch.float64, device=self._device)
        for name in names:
            tensor, base = written.read(name, self._device), self._source.matrix(name, self._device)
            if name not in self._updates:
                is_quantized = self._source.weight_format(name) != "bf16"
                expected = base.dense(torch.float32) if is_quantized else base.parts[0]
                # Another device may dequantize to the neighbouring value.
                rounding = torch.finfo(tensor.dtype).eps if is_quantized else 0
                if not tensor.isclose(expected.to(tensor.dtype), rtol=rounding, atol=0, equal_nan=True).all():
                    raise CheckError(f"{name} in {file} differs from the base's, though training left it alone.")
                continue
            before, dtype = base.dense(torch.float32), self._final_dtype(name)
            update = self._updates[name].difference(before)
            if not _is_rounded(tensor, before, update, dtype):
                raise CheckError(f"{name} in {file} is not the trained one.")
            # Stochastic rounding's variance is at most the spacing of the values, times the distance from one.
            spacing = torch.finfo(dtype).eps * (before.abs() + update.abs())
            variance = (update.square() * spacing * (update.abs() + (before - before.to(dtype)).abs())).sum()
            sums += torch.cat([_kept_and_whole(tensor, before, update, tensor.dtype), variance[None]])
        kept, whole, variance_of_kept = sums.tolist()
        if kept < _MIN_SHARD_UPDATE * whole - _DEVIATIONS * math.sqrt(variance_of_kept):
            raise CheckError(f"{file} holds only {max(kept / whole, 0):.0%} of what training changed in its tensors.")

    def _pool(self) -> ThreadPoolExecutor:
        largest = max((math.prod(self._tensors[name].shape) for name in self._updates), default=1)
        return ThreadPoolExecutor(min(max(_VALUES_AT_ONCE // largest, 1), _SHARDS_AT_ONCE))

    def _write_shard(self, path: Path, tensors: Mapping[str, TensorInfo]) -> Tensor:
        write_tensors(path, tensors, self._merged)
        written = Checkpoint(path.parent, [path.name])
        sums = torch.zeros(2, dtype=torch.float64, device=self._device)
        for name in tensors:
            if name in self._updates:
                sums += self._verify(name, written.read(name, self._device))
        atomic.sync(path)
        return sums

    def _merged(self, name: str) -> Tensor:
        if name not in self._updates:
            is_quantized = self._source.weight_format(name) != "bf16"
            return self._base(name) if is_quantized else self._source.read(name, torch.device("cpu"))
        base, dtype = self._base(name), self._final_dtype(name)
        exact = self._updates[name].applied(base)  # in float32; writing rounds it, once
        kept, whole = _kept_and_whole(exact, base, exact - base, dtype)
        if dtype.itemsize > 2 or kept >= _MIN_UPDATE_KEPT * whole:
            return exact
        self.stochastic.add(name)
        return round_stochastically(exact, dtype, seed_for("merge", name))

    def _base(self, name: str) -> Tensor:
        return self._source.matrix(name, self._device).dense(torch.float32)

    def _final_dtype(self, name: str) -> torch.dtype:
        """Return the dtype to which a tensor is rounded, whether in its file or on loading."""
        info = self._tensors[name]
        return self._loaded_as if len(info.shape) > 1 and self._loaded_as.itemsize < info.dtype.itemsize else info.dtype

    def _verify(self, name: str, written: Tensor) -> Tensor:
        """Check that a tensor that was read back equals the base plus the update, to rounding."""
        base, dtype = self._base(name), self._final_dtype(name)
        update = self._updates[name].difference(base)
        if not _is_rounded(written, base, update, dtype if name in self.stochastic else written.dtype):
            raise CheckError(f"The merged {name} is not the trained one when read back. Check the disk and the base.")
        return _kept_and_whole(written, base, update, dtype)


def _is_rounded(written: Tensor, base: Tensor, update: Tensor, dtype: torch.dtype) -> bool:
    """Return whether each value is the base's plus the update, rounded up or down to `dtype`."""
    precision = torch.finfo(dtype)
    slack = 1e-5 * torch.linalg.vector_norm(update, math.inf) + precision.tiny
    return all(
        bool(((now - then - change).abs() <= precision.eps * (then.abs() + change.abs()) + slack).all())
        for now, then, change in _in_pieces(written, base, update)
    )


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, with probabilities that keep its mean exact."""
    rounded, generator = exact.new_empty(exact.shape, dtype=dtype), torch.Generator(exact.device).manual_seed(seed)
    for values, out in _in_pieces(exact, rounded):
        nearest = values.to(dtype)
        error = values - nearest
        other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error.to(dtype)))
        chance = torch.rand(values.shape, generator=generator, device=exact.device)
        out.copy_(other.where(chance * (other.float() - nearest).abs() < error.abs(), nearest))
    return rounded


def _kept_and_whole(merged: Tensor, base: Tensor, update: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the update's dot products with the change that survives rounding to `dtype`, and with itself."""
    products = [
        torch.stack([((now.to(dtype).float() - then.to(dtype)) * change).sum(), change.square().sum()])
        for now, then, change in _in_pieces(merged, base, update)
    ]
    return torch.stack(products).sum(0)


def _in_pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split tensors of one shape alike, to keep temporaries small. A stack of experts may have billions of values."""
    return zip(*(tensor.flatten().split(_PIECE) for tensor in tensors), strict=True)


def copy_config_files(source: Path, folder: Path, float32: bool, vision: Vision | None, is_debug_model: bool) -> None:
    """Copy the base's config, tokenizer, template, processor and code, with the changes that the merged model needs."""
    for file in source.iterdir():
        if file.is_file() and not any(fnmatch(file.name.lower(), pattern) for pattern in _NOT_COPIED):
            shutil.copyfile(file, folder / file.name)
    if (source / OTHER_TEMPLATES).is_dir():
        shutil.copytree(source / OTHER_TEMPLATES, folder / OTHER_TEMPLATES)

    config = json.loads((folder / "config.json").read_bytes())
    if (changed := _config_of_merge(config, float32, vision, is_debug_model)) != config:
        write_json(folder / "config.json", changed)
    if vision and vision.options:
        _write_image_options(folder, vision.options)
    if vision and (video := vision.video_options()):
        _write_video_options(folder, video)


def _config_of_merge(
    config: dict[str, Any], float32: bool, vision: Vision | None, is_debug_model: bool
) -> dict[str, Any]:
    for_images = vision.config_changes(config, is_debug_model=is_debug_model) if vision else {}
    return _deep_update(_unquantized(config, float32), for_images)


def _unquantized(config: dict[str, Any], float32: bool) -> dict[str, Any]:
    merged = {key: value for key, value in config.items() if key != "quantization_config"}
    for key, value in merged.items():
        if isinstance(value, dict):
            merged[key] = _unquantized(value, float32)
        elif float32 and key in ("dtype", "torch_dtype"):
            merged[key] = "float32"
    return merged


def _deep_update(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _deep_update(config.get(key) or {}, new) for key, new in changes.items() if isinstance(new, dict)}
    return {**config, **changes, **nested}


def _write_image_options(folder: Path, options: Mapping[str, Any]) -> None:
    """Save training's image processor options in both of the files that libraries read them from."""
    nested, flat = folder / "processor_config.json", folder / "preprocessor_config.json"
    processor = json.loads(nested.read_bytes()) if nested.exists() else {}
    if "image_processor" in processor:
        write_json(nested, processor | {"image_processor": _with_options(processor["image_processor"], options)})
    if flat.exists() or "image_processor" not in processor:
        write_json(flat, _with_options(json.loads(flat.read_bytes()) if flat.exists() else {}, options))


def _write_video_options(folder: Path, options: Mapping[str, Any]) -> None:
    nested, flat = folder / "processor_config.json", folder / "video_preprocessor_config.json"
    if nested.exists() and "video_processor" in (processor := read_json(nested)):
        write_json(nested, _deep_update(processor, {"video_processor": dict(options)}))
    write_json(flat, (read_json(flat) if flat.exists() else {}) | dict(options))


def _with_options(stored: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the options, also under any older name that the file uses, since the older name takes precedence."""
    size = options.get("size") or {}
    older = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    older |= {"norm_mean": options.get("image_mean"), "norm_std": options.get("image_std")}
    return stored | {key: value for key, value in older.items() if value and key in stored} | dict(options)
