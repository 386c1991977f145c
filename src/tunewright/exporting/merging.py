"""Merging a run into its base, and proving that the result is the trained model."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tunewright.config.hub import read_json
from tunewright.config.spec import Spec, WeightFormat
from tunewright.data.vision import NemotronVision, Vision
from tunewright.errors import RoundedAway, RunError
from tunewright.exporting import updates
from tunewright.exporting.merged import LEAST_KEPT, Merge, copy_side_files
from tunewright.exporting.report import ExportReport
from tunewright.inference.trained import Trained
from tunewright.models.base import Model
from tunewright.models.hf.model import TransformersModel
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.training import hardware
from tunewright.training.probe import probe_logits

_LEAST_EFFECT = 0.8  # of the change that training makes to the logits
_NOISE = 2 * torch.finfo(torch.bfloat16).eps  # of the logits, which arithmetic in BF16 moves about as much
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ROUNDED_AWAY = (
    "The update is too small for the checkpoint's precision, and rounding undid it. Nothing was written. "
    "Merge with --float32, train for longer or, with method=lora, export the adapter (--to peft or vllm)."
)


def merge_and_check(
    trained: Trained, vision: Vision | None, draft: Path, float32: bool, report: ExportReport
) -> ExportReport:
    spec = trained.spec
    device = hardware.choose_device("cpu" if spec.train.device == "cpu" else "auto")
    source, base = trained.base(device)
    merge = _merge(trained, base, float32, torch.float32 if float32 else _loaded_as(source), device)
    _check_room(merge, draft)
    report = replace(report, update_kept=(kept := merge.write(draft)))
    if kept < LEAST_KEPT:
        raise RoundedAway(f"Only {kept:.0%} of the training is in the merged weights. {_ROUNDED_AWAY}")
    stochastic = len(merge.stochastic)
    del merge
    image_id = vision.token_id if isinstance(vision, NemotronVision) and spec.model.init == "random" else None
    copy_side_files(source, draft, float32, vision, image_id)

    trained.write_row_settings(draft)

    packed = (
        None
        if spec.model.weights == "auto" or spec.model.weights in ("bf16", base.stored_format())
        else spec.model.weights
    )
    notes = [f"Training packed the base to {packed.upper()}; the merge is into its unpacked weights."] if packed else []
    if stochastic:
        notes.append(
            f"{stochastic:,} tensors were rounded stochastically, since rounding to nearest would undo the update."
        )
    merged = open_model(draft, Spec().updated("train.mtp_weight=0"), device)
    needed, free = _needed(merged) * (2 if trained.weights else 1), hardware.free_bytes(device)
    if needed > free:
        notes.append(f"Logits were not compared: that needs {needed / GIB:.0f} GiB, and {free / GIB:.0f} GiB are free.")
        return replace(report, notes=tuple(notes))

    (logits,) = _logits(merged, None, trained, device, adapt=False)
    del merged
    before, after = _logits(base, "bf16" if trained.weights else None, trained, device)
    del base
    to_base, to_adapted = _distance(logits, before), _distance(logits, after)
    effect = float(((logits - before) * (after - before)).sum() / (after - before).square().sum())
    if effect < _LEAST_EFFECT:
        raise RoundedAway(f"The merge has only {effect:.0%} of the training's effect on the logits. {_ROUNDED_AWAY}")
    if not to_adapted <= max(to_base, _NOISE * _distance(before, before * 0) if stochastic else 0):
        raise RoundedAway(
            f"The merged logits are closer to the base's ({to_base:.2g}) than to the trained model's "
            f"({to_adapted:.2g}). {_ROUNDED_AWAY}"
        )
    to_trained = to_adapted
    if packed:
        to_trained = _distance(logits, _logits(trained.base(device)[1], packed, trained, device)[1])
        notes.append(
            f"Packing accounts for the gap: against the unpacked base with its adapters, it is {to_adapted:.2g}."
        )
    return replace(report, notes=tuple(notes), distance_to_trained=to_trained, distance_to_base=to_base)


def _merge(trained: Trained, base: Model, float32: bool, loaded_as: torch.dtype, device: torch.device) -> Merge:
    if trained.weights is None:
        changes = updates.from_adapters(trained.factors, trained.spec.lora.scale, device)
    elif isinstance(base, TransformersModel) and base.renames_tensors:
        changes = updates.from_tensors(base.as_stored(trained.weights))
    else:
        changes = updates.from_weights(trained.weights, base.source.tensors)
    return Merge(base.source, changes, float32, loaded_as, device)


def _loaded_as(folder: Path) -> torch.dtype:
    """transformers loads a model in the dtype that its config states, whatever its files hold."""
    config = read_json(folder / "config.json")
    return _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.float32)


def _check_room(merge: Merge, draft: Path) -> None:
    size, room = sum(info.nbytes for info in merge.tensors.values()), shutil.disk_usage(draft).free
    if size > room:
        raise RunError(f"The merged model needs {size / 1e9:.1f} GB, but {draft.parent} has {room / 1e9:.1f} GB free.")


def _logits(
    model: Model, storage: WeightFormat | None, trained: Trained, device: torch.device, adapt: bool = True
) -> list[Tensor]:
    """As loaded, then as trained. In float32, because BF16 moves logits by more than a short training does."""
    hardware.free_bytes(device)
    model.load(storage, torch.float32, device)
    logits = [probe_logits(model, trained.run.path)]
    if adapt:
        trained.apply(model)
        logits.append(probe_logits(model, trained.run.path))
    return logits


def _distance(logits: Tensor, other: Tensor) -> float:
    return (logits - other).square().mean().sqrt().item()


def _needed(model: Model) -> int:
    return int(1.1 * model.weight_bytes(None, torch.float32)) + 4096 * model.token_bytes(torch.float32)
