"""One training job, from a spec to a run folder."""

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from typing import Any

import torch

from tunewright.config.spec import Spec
from tunewright.data.dataset import DataReport
from tunewright.data.loader import total_steps
from tunewright.data.packing import make_micro_batch
from tunewright.data.template_source import template_text
from tunewright.distributed.frozen import place_frozen
from tunewright.distributed.placement import Placement, base_values, place
from tunewright.distributed.world import World
from tunewright.errors import RunError, TunewrightError
from tunewright.models import lora
from tunewright.plan.memory import GIB
from tunewright.plan.objectives import teacher_layout, teacher_storage
from tunewright.runs.folder import STYLES, Event, Run, check_available, checkpoint_folder, claim, read_inputs
from tunewright.runs.report import write_run_report
from tunewright.training import checkpoints, hardware, identity, precision
from tunewright.training.distillation import Distillation
from tunewright.training.objective import Objective
from tunewright.training.overlap import save_prompts
from tunewright.training.preference import Preference
from tunewright.training.preflight import Job, prepare
from tunewright.training.probe import save_probe
from tunewright.training.record import Record
from tunewright.training.trainer import Trainer
from tunewright.training.warm_start import start_from

_ALONE_OUT_OF_MEMORY = "Set train.recompute=full and --resume, or lower data.max_length."
_MOST_REASONS = 20
_log = logging.getLogger("tunewright")


def run_job(spec: Spec, run: Run, resume: bool, on_event: Callable[[Event], None] | None, world: World) -> None:
    if world.is_main:
        check_available(run, resume)
    resuming = run.exists()
    spec = spec.updated({"data.template": template_text(spec.data.template)})
    spec = identity.resumed_spec(spec, run) if resuming else spec
    today = date.fromisoformat(world.gather(read_inputs(run)["date"] if resuming else date.today().isoformat())[0])
    if (step := world.gather(run.last_step if resuming else 0)[0]) and run.last_step == step:
        checkpoints.verify(checkpoint_folder(run, step), world)
    world.gather()
    job = prepare(
        identity.with_own_template(spec, run) if step else spec, today, step > 0, world, run if resuming else None
    )
    job = replace(job, spec=job.spec.updated({"data.template": spec.data.template}))
    with claim(run, resume) if world.is_main else nullcontext() as writer:
        if writer and run.exists():  # it may have appeared while the data was read
            identity.resumed_spec(job.spec, run)
            identity.check_unchanged(run, job.fingerprints)
        if len(set(world.gather(run.last_step))) > 1:
            raise RunError(f"{run.path} differs between the nodes. It must be on a file system that they all share.")
        room = partial(hardware.host_share, world)
        record = Record(run, writer, world, on_event or (lambda event: None), spec.train.keep_checkpoints, room)
        if spec.train.save and world.size > 1:
            record.check_shared()
        with (
            hardware.using(job.device, spec.train.memory_gib),
            hardware.explaining_out_of_memory(job.smaller if world.size > 1 else lambda: _ALONE_OUT_OF_MEMORY),
        ):
            _run(job, record, today)


def _run(job: Job, record: Record, today: date) -> None:
    spec, data, world = job.spec, job.data, record.world
    size = job.model.weight_bytes(job.plan.storage, getattr(torch, spec.train.dtype)) / GIB
    over = f", over {world.size} processes" if world.size > 1 else ""
    _log.info(f"Loading {size:.1f} GiB on {hardware.describe(job.device)}{over}.")
    placement = place(job.model, spec, job.plan, job.parts, job.device, world)
    if job.earlier:
        filled = start_from(job.earlier, placement, spec.lora)
        _log.info(f"{filled} of {len(placement.learning.sites)} adapters start from {job.earlier.path}.")
    objective = _objective(job, placement, record)
    trainer, facts = Trainer(spec, placement, data, record, objective), _facts(job, placement, world)

    if record.writer:
        inputs = {"date": today.isoformat(), STYLES: [*job.reports[0].answers]}
        record.writer.begin(spec, job.fingerprints | inputs | identity.inputs_of(spec, job.model, data.encoder))
        probe = min(data.training, key=lambda row: (not row.learns_from_images, len(row)))
        save_probe(record.run.path, make_micro_batch([probe], data.media))
        save_prompts(record.run, spec, data.training, world.advance)
    if trainer.step:
        record.log("resume", step=trainer.step, **facts)
    else:
        record.log("start", **facts)
    try:
        trainer.run()
    except TunewrightError as error:
        with suppress(TunewrightError):  # the disk may be what failed
            record.log("error", step=trainer.step, message=str(error))
        raise
    finally:
        if record.writer:
            with suppress(RunError):  # the checkpoint matters more, and a full disk has been reported
                write_run_report(record.run)


def _objective(job: Job, placement: Placement, record: Record) -> Objective:
    spec = job.spec
    if job.teacher:
        layout, storage = teacher_layout(job.layout, job.teacher.shape), teacher_storage(spec, job.teacher.shape)
        _log.info(f"Loading the teacher, {spec.distill.teacher}.")
        teacher = place_frozen(job.teacher.model, spec, layout, storage, job.device, record.world)
        return Distillation(placement.passes, teacher, spec.distill)
    return Preference(placement.passes, spec.dpo, record) if spec.objective == "dpo" else Objective()


def _summary(report: DataReport) -> dict[str, Any]:
    shortened = replace(report, skipped=(), skipped_reasons=report.skipped_reasons[:_MOST_REASONS])
    return asdict(shortened) | {"skipped": len(report.skipped)}


def _facts(job: Job, placement: Placement, world: World) -> dict[str, Any]:
    sites = placement.learning.sites
    adapters = sum(held.cut.count for held in placement.trained.values()) if sites else 0
    return {
        "world_size": world.size,
        "parallel": asdict(job.layout),
        "parameters": base_values(job.model),
        "parameters_held": world.gather(placement.base_values + adapters),
        "parameters_trained": placement.learning.count(job.spec),
        "layers": job.model.layer_count,
        "adapted_layers": lora.count_layers(sites),
        "device": hardware.describe(job.device),
        "storage": job.spec.model.weights,
        "streamed_layers": len(job.plan.streamed),
        "rows": job.data.feed.count(job.spec.train),
        "steps": total_steps(job.data.feed.count(job.spec.train), job.spec.train),
        "data": [_summary(report) for report in job.reports],
        "notes": job.notes,
        **precision.announce(job, world),
    }
