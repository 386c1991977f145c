"""Exporting a run, and checking the result before it takes its name."""

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from tunewright.data.encoder import Encoder
from tunewright.data.vision import NemotronVision
from tunewright.errors import CheckError, RunError, SpecError
from tunewright.evaluation.report import write_run_report
from tunewright.exporting.adapters import write_peft, write_vllm
from tunewright.exporting.merged import Merge, copy_side_files
from tunewright.exporting.probe import probe_logits
from tunewright.exporting.serving import VLLM_RANKS, serve_command
from tunewright.models import lora
from tunewright.models.families import open_model
from tunewright.models.protocol import Model
from tunewright.plan.memory import GIB
from tunewright.runs import atomic
from tunewright.runs.folder import Run, record_export
from tunewright.spec import hub
from tunewright.spec.job import Spec, Storage
from tunewright.worker import hardware
from tunewright.worker.trained import Step, Trained

_ROUNDED_AWAY = (
    "The update is too small for the checkpoint's precision, and rounding undid it. Nothing was written. "
    "Merge with --float32, export the adapter (--to peft or vllm), or train for longer."
)


@dataclass(frozen=True)
class ExportReport:
    """The measures are for a merge. The distances are root mean squares of logits, or None if the model did not fit."""

    path: str
    step: int
    notes: tuple[str, ...]
    update_kept: float | None = None  # the share of BA that survived rounding
    distance_to_trained: float | None = None
    distance_to_base: float | None = None
    serve: str | None = None  # the vLLM command, if vLLM can serve it


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    to: Literal["merged", "peft", "vllm"],
    step: Step = None,
    float32: bool = False,
) -> ExportReport:
    """Write one of the run's checkpoints to the new folder `out`. `float32` keeps a merge from rounding."""
    if to not in ("merged", "peft", "vllm"):
        raise SpecError(f"Cannot export to {to!r}. Choose merged, peft or vllm.")
    if float32 and to != "merged":
        raise SpecError("--float32 is for --to merged.")
    trained, folder = Trained.open(run if isinstance(run, Run) else Run(run), step), Path(out).expanduser().resolve()
    if not atomic.is_vacant(folder):
        raise RunError(f"{folder} already exists and is not an empty folder. Choose another --out.")
    spec, report = trained.spec, ExportReport(str(folder), trained.step, ())
    source = hub.locate(spec.model, weights=False)
    config, encoder = hub.read_json(source / "config.json"), Encoder(source, spec.data)
    with atomic.new_folder(folder) as draft:
        if to == "merged":
            report = _merge(trained, encoder, draft, float32, report)
        elif to == "peft":
            report = replace(report, notes=tuple(write_peft(draft, trained.factors, spec, config)))
        else:
            report = replace(report, notes=tuple(write_vllm(draft, trained.factors, spec)))
        if encoder.own_template:
            (draft / "chat_template.jinja").write_text(encoder.own_template, encoding="utf-8")
            atomic.remove(draft / "chat_template.json")

    notes, serve = list(report.notes), None
    if to != "merged" and spec.data.image_processor:
        notes.append(f"Give the image processor the options that training used: {spec.data.image_processor}.")
    if to == "peft" and any(site.experts or site.part in ("tower", "projector") for site in trained.factors):
        notes.append("vLLM cannot read PEFT's layout of these adapters. To serve them, export --to vllm or merged.")
    elif not (
        serve := serve_command(folder, spec, config, adapter=to != "merged", own_template=bool(encoder.own_template))
    ):
        notes.append(f"vLLM takes no rank above {VLLM_RANKS[-1]}. To serve this run, export --to merged.")
    report = replace(report, notes=tuple(notes), serve=serve)
    with suppress(RunError):  # the export is whole, even if the run is somebody else's and read-only
        record_export(trained.run, {"to": to} | asdict(report))
        write_run_report(trained.run)
    return report


def _merge(trained: Trained, encoder: Encoder, draft: Path, float32: bool, report: ExportReport) -> ExportReport:
    spec = trained.spec
    device = hardware.choose_device("cpu" if spec.train.device == "cpu" else "auto")
    source, base = trained.base(device)
    merge = Merge(base.source, trained.factors, spec.lora.scale, float32, device)
    size, room = sum(info.nbytes for info in merge.tensors.values()), shutil.disk_usage(draft).free
    if size > room:
        raise RunError(f"The merged model needs {size / 1e9:.1f} GB, but {draft.parent} has {room / 1e9:.1f} GB free.")
    vision = encoder.vision if spec.model.init == "random" else None
    image_id = vision.token_id if isinstance(vision, NemotronVision) else None
    copy_side_files(source, draft, float32, spec.data.image_processor, image_id)
    report = replace(report, update_kept=(kept := merge.write(draft)))

    packed = (
        None if spec.model.weights == "auto" or spec.model.weights in ("bf16", base.stored_as()) else spec.model.weights
    )
    notes = [f"Training packed the base to {packed.upper()}; the merge is into its unpacked weights."] if packed else []
    merged = open_model(draft, Spec().updated("train.mtp_weight=0"), device)
    needed, free = _needed(merged), hardware.free_bytes(device)
    if needed > free:
        if kept < 0.5:
            raise CheckError(f"Only {kept:.0%} of the training is in the merged weights. {_ROUNDED_AWAY}")
        notes.append(f"Logits were not compared: that needs {needed / GIB:.0f} GiB, and {free / GIB:.0f} GiB are free.")
        return replace(report, notes=tuple(notes))

    (logits,) = _logits(merged, None, trained, device, adapt=False)
    del merged
    to_base, to_adapted = (_distance(logits, other) for other in _logits(base, None, trained, device))
    del base
    if not to_adapted <= to_base:
        raise CheckError(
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


def _logits(
    model: Model, storage: Storage | None, trained: Trained, device: torch.device, adapt: bool = True
) -> list[Tensor]:
    """As loaded, then with the adapters. In float32, because BF16 moves logits by more than a short training does."""
    hardware.free_bytes(device)
    model.load(storage, torch.float32, device)
    logits = [probe_logits(model, trained.run.path)]
    if adapt:
        lora.attach(model, trained.answering_factors, trained.spec.lora.scale)
        logits.append(probe_logits(model, trained.run.path))
    return logits


def _distance(logits: Tensor, other: Tensor) -> float:
    return (logits - other).square().mean().sqrt().item()


def _needed(model: Model) -> int:
    return int(1.1 * model.weight_bytes(None, torch.float32)) + 4096 * model.token_bytes(torch.float32, False)["full"]
