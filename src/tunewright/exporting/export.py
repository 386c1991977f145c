"""Exporting a run. The result takes its name only when it is whole and checked."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

from tunewright.config import hub
from tunewright.errors import RunError, SpecError
from tunewright.exporting.adapters import write_peft, write_vllm
from tunewright.exporting.card import write_card
from tunewright.exporting.merged import OTHER_TEMPLATES
from tunewright.exporting.merging import merge_and_check
from tunewright.exporting.report import Exported, ExportReport
from tunewright.exporting.serving import plan_serving, write_stop_tokens
from tunewright.inference.trained import Trained
from tunewright.runs import atomic
from tunewright.runs.folder import Run, Step, read_inputs, record_export
from tunewright.runs.report import write_run_report
from tunewright.tracking.following import refresh


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    to: Literal["merged", "peft", "vllm"],
    step: Step = None,
    base: str | Path | None = None,
    float32: bool = False,
) -> ExportReport:
    """Write one of the run's checkpoints to the new folder `out`.

    `base` is where the run's base is now, and `float32` keeps a merge from rounding.
    """
    if to not in ("merged", "peft", "vllm"):
        raise SpecError(f"Cannot export to {to!r}. Choose merged, peft or vllm.")
    if float32 and to != "merged":
        raise SpecError("--float32 is for --to merged.")
    trained = Trained.open(run if isinstance(run, Run) else Run(run), step, base)
    if trained.weights and to != "merged":
        raise SpecError(f"{trained.run.path} trained the weights themselves, so it has no adapter. Export --to merged.")
    folder = Path(out).expanduser().resolve()
    spec, report = trained.spec, ExportReport(str(folder), trained.step, ())
    source = trained.locate(weights=False) if to == "merged" else trained.check_base()
    config = hub.read_json(source / "config.json")
    has_tokenizer = any(source.glob("tokenizer*")) or "vocabulary" in read_inputs(trained.run)  # or it must have
    encoder = trained.encoder if has_tokenizer else None  # a run on tokens needs none
    vision, template = (encoder.vision, encoder.own_template) if encoder else (None, None)
    spec = spec.updated({"model": hub.pin(spec.model, source).model_dump()}) if base is not None else spec
    spec = spec.updated({"data.image_processor": vision.options}) if vision else spec
    with atomic.only_new_folder(folder) as draft:
        if to == "merged":
            report = merge_and_check(trained, vision, draft, float32, report)
        elif to == "peft":
            report = replace(report, notes=tuple(write_peft(draft, trained.factors, spec, config)))
        else:
            report = replace(report, notes=tuple(write_vllm(draft, trained.factors, spec)))
        if template:
            (draft / "chat_template.jinja").write_text(template, encoding="utf-8")
            atomic.remove(draft / "chat_template.json")
            atomic.remove(draft / OTHER_TEMPLATES)
        if encoder:
            write_stop_tokens(source, draft, encoder.stop_ids)
        exported = Exported(to, draft, trained.run, trained.step, spec, trained.factors, source, config, encoder)
        write_card(exported, report.notes)
        serving = plan_serving(exported, folder)

    notes = [*report.notes, *serving.notes]
    if not has_tokenizer:
        notes.append(f"{source} has no tokenizer, so serving needs the one that made the training data.")
    report = replace(report, notes=tuple(notes), serve=serving.command)
    with suppress(RunError):  # the export is whole, even if the run is somebody else's and read-only
        record_export(trained.run, {"to": to} | asdict(report))
        write_run_report(trained.run)
        refresh(trained.run)
    return report
