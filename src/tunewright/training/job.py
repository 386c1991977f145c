"""One process's part of a training job: it prepares the job, claims the run folder, loads the model and trains."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from typing import Any

import torch

from tunewright.config.matrix_names import trains_in_low_precision
from tunewright.config.spec import Spec
from tunewright.data.chat_template import template_text
from tunewright.data.loader import total_steps
from tunewright.data.packing import make_micro_batch
from tunewright.data.report import DataReport
from tunewright.distributed.parallelize import ParallelModel, base_values, parallelize
from tunewright.distributed.world import World
from tunewright.errors import RunError, TunewrightError
from tunewright.models import lora
from tunewright.plan.memory import GIB
from tunewright.runs.folder import RESTARTS, STYLES, Event, Run, check_available, checkpoint_folder, claim, read_inputs
from tunewright.training import checkpoint, hardware, identity, planning
from tunewright.training.checkpoint import Checkpointer
from tunewright.training.preflight import PreparedJob, prepare
from tunewright.training.report import write_run_report
from tunewright.training.samples import save_probe, save_prompts
from tunewright.training.trainer import Trainer
from tunewright.training.warm_start import start_from

_MOST_REASONS = 20
_log = logging.getLogger("tunewright")


def run_job(spec: Spec, run: Run, resume: bool, on_event: Callable[[Event], None], world: World) -> None:
    if world.is_main:
        check_available(run, resume)
    job, today = _prepare_or_resume(spec, run, world)
    with claim(run, resume) if world.is_main else nullcontext() as writer:
        if writer and run.exists():  # it may have appeared while the data was read
            identity.resumed_spec(job.spec, run)
            identity.check_unchanged(run, job.fingerprints)
        if len(set(world.gather(run.last_step))) > 1:
            raise RunError(f"{run.path} differs between the nodes. It must be on a file system that they all share.")
        checkpointer = Checkpointer(run, writer, world, on_event, job.spec.train.keep_checkpoints)
        if job.spec.train.save and world.size > 1:
            checkpointer.check_shared()
        with (
            hardware.using(job.device, job.spec.train.memory_gib),
            hardware.explaining_out_of_memory(partial(_out_of_memory_advice, job)),
        ):
            _load_and_train(job, checkpointer, today)


def _prepare_or_resume(spec: Spec, run: Run, world: World) -> tuple[PreparedJob, date]:
    """Check the job. A resumed run keeps its own settings, template and date, which chat templates may print."""
    resuming = run.exists()
    spec = spec.updated({"data.template": template_text(spec.data.template)})
    spec = identity.resumed_spec(spec, run) if resuming else spec
    today = date.fromisoformat(world.gather(read_inputs(run)["date"] if resuming else date.today().isoformat())[0])
    step = world.gather(run.last_step if resuming else 0)[0]
    if step and run.last_step == step:
        checkpoint.verify(checkpoint_folder(run, step), world)
    world.gather()  # wait until every process has verified its share of the files
    as_trained = identity.with_own_template(spec, run) if step else spec
    job = prepare(as_trained, today, step > 0, world, run if resuming else None)
    return replace(job, spec=job.spec.updated({"data.template": spec.data.template})), today


def _load_and_train(job: PreparedJob, checkpointer: Checkpointer, today: date) -> None:
    spec, data, run, world = job.spec, job.data, checkpointer.run, checkpointer.world
    size = job.model.weight_bytes(job.plan.storage, getattr(torch, spec.train.dtype)) / GIB
    over = f", over {world.size} processes" if world.size > 1 else ""
    _log.info(f"Loading {size:.1f} GiB on {hardware.describe(job.device)}{over}.")
    parallel = parallelize(job.model, spec, job.plan, job.parts, job.device, world)
    if job.initial_adapters:
        filled = start_from(job.initial_adapters, parallel, spec.lora)
        _log.info(f"{filled} of {len(parallel.trainable.targets)} adapters start from {job.initial_adapters.path}.")
    trainer = Trainer(spec, parallel, data, job.objective, checkpointer, job.restarts)
    fields = _start_fields(job, parallel, world)

    if checkpointer.writer:
        inputs: dict[str, Any] = {"date": today.isoformat(), STYLES: [*job.reports[0].answers]}
        inputs |= {RESTARTS: job.restarts} if job.restarts else {}
        checkpointer.writer.begin(spec, job.fingerprints | inputs | identity.inputs_of(spec, job.model, data.encoder))
        probe = min(data.training, key=lambda row: (not row.learns_from_images, len(row)))
        save_probe(run.path, make_micro_batch([probe], data.media))
        save_prompts(run, spec, data.training, world.advance)
    if trainer.step:
        checkpointer.log("resume", step=trainer.step, **fields)
    else:
        checkpointer.log("start", **fields)
    try:
        trainer.train()
    except TunewrightError as error:
        with suppress(TunewrightError):  # the disk may be what failed
            checkpointer.log("error", step=trainer.step_log.failed_step or trainer.step, message=str(error))
        raise
    finally:
        if checkpointer.writer:
            with suppress(RunError):  # the checkpoint matters more, and a full disk has been reported
                write_run_report(run)


def _out_of_memory_advice(job: PreparedJob) -> str:
    if job.layout.processes == 1:
        return "Set train.recompute=full and --resume, or lower data.max_length."
    return planning.suggest_smaller(job.profile, planning.as_data_allows(job.spec, job.data))


def _start_fields(job: PreparedJob, parallel: ParallelModel, world: World) -> dict[str, Any]:
    """Return the fields of the `start` or `resume` event."""
    targets, rows = parallel.trainable.targets, job.data.loader.count(job.spec.train)
    adapters = sum(one.shard.count for one in parallel.parameters.values()) if targets else 0
    return {
        "world_size": world.size,
        "parallel": asdict(job.layout),
        "parameters": base_values(job.model),
        "parameters_held": world.gather(parallel.base_values + adapters),
        "parameters_trained": parallel.trainable.count(job.spec),
        "layers": job.model.layer_count,
        "adapted_layers": lora.count_layers(targets),
        "device": hardware.describe(job.device),
        "storage": job.spec.model.weights,
        "compressed": job.plan.storage == "compressed",
        "streamed_layers": len(job.plan.offloaded),
        "host_gib": round(job.model.host_bytes / GIB, 2),
        "host_gbs": job.profile.gpu.host_gbs if job.profile.host_bytes and world.size == 1 else None,
        "rows": rows,
        "steps": total_steps(rows, job.spec.train),
        "data": [_summary(report) for report in job.reports],
        "notes": job.notes,
        **(_matmul_formats(job, world) if trains_in_low_precision(job.spec) else {}),
    }


def _summary(report: DataReport) -> dict[str, Any]:
    shortened = replace(report, skipped=(), skipped_reasons=report.skipped_reasons[:_MOST_REASONS])
    return asdict(shortened) | {"skipped": len(report.skipped)}


def _matmul_formats(job: PreparedJob, world: World) -> dict[str, Any]:
    """Say which formats the trained matrices got. That depends on their sizes after the layout has split them."""
    found = {name: tuple(kind) for own in world.gather(job.model.matmul_formats()) for name, kind in own.items()}
    counts = Counter(found.values()).most_common()

    def describe(matmul: str, emulated: bool) -> str:
        return matmul if matmul == "bf16" else f"{matmul} ({'emulated' if emulated else 'native'})"

    listed = ", ".join(f"{count} in {describe(*kind)}" for kind, count in counts)
    text = f"The layers' matrices multiply in these formats: {listed}."
    if any(emulated for _, emulated in found.values()):
        text += " Emulation has the format's rounding, and is slower than BF16."
    _log.warning(text)
    formats = [{"format": matmul, "emulated": emulated, "matrices": count} for (matmul, emulated), count in counts]
    return {"products": formats, "notes": [*job.notes, text]}
