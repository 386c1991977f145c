"""One process's part of a training job: it prepares the job, claims the run folder, loads the model and trains.

`prepare` is the preflight. It checks and decides everything that can be known before a weight loads.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from tunewright.config import hub
from tunewright.config.conditions import Facts
from tunewright.config.matrix_names import MEGATRON, as_megatron_means, trains_in_low_precision
from tunewright.config.spec import MTP_WEIGHT, Spec
from tunewright.data import dataset, loader
from tunewright.data.chat_template import SWITCH_NAME, template_text
from tunewright.data.encoder import flatten_examples
from tunewright.data.loader import TrainingData, total_steps
from tunewright.data.packing import make_micro_batch
from tunewright.data.report import DataReport
from tunewright.data.videos import DEFAULT_FRAMES
from tunewright.distributed.parallelize import ParallelModel, base_values, parallelize
from tunewright.distributed.world import ALONE, World
from tunewright.errors import DataError, ModelError, RunError, SpecError, TunewrightError
from tunewright.models import lora
from tunewright.models.base import Model, Part
from tunewright.models.registry import open_model
from tunewright.plan.forecast import explain_formats, format_choices
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.memory import GIB
from tunewright.plan.search import Plan
from tunewright.plan.shapes import BITS
from tunewright.plan.validate import check_acting, check_features, validated
from tunewright.runs.folder import (
    RESTARTS,
    STYLES,
    Event,
    Run,
    check_available,
    checkpoint_folder,
    claim,
    lacks_expert_adapters,
    read_inputs,
    read_state,
)
from tunewright.training import checkpoint, hardware, identity, planning
from tunewright.training.checkpoint import Checkpointer
from tunewright.training.objectives import Objective, objective_of
from tunewright.training.optimizer import warmup_steps
from tunewright.training.report import write_run_report
from tunewright.training.samples import save_probe, save_prompts
from tunewright.training.trainer import Trainer
from tunewright.training.warm_start import InitialAdapters, read_initial_adapters, start_from

_MOST_REASONS = 20
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class PreparedJob:
    """A job that has passed every check, and only has to load its weights."""

    spec: Spec  # resolved: no "auto" is left
    objective: Objective
    model: Model
    device: torch.device
    data: TrainingData
    parts: frozenset[Part]  # whose own weights `method=full` trains
    layout: Layout
    plan: Plan
    profile: JobProfile  # what the plan was made for
    fingerprints: dict[str, str]
    notes: list[str]
    reports: list[DataReport]
    initial_adapters: InitialAdapters | None
    restarts: list[int]  # the steps after which the learning rate's schedule begins again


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


def prepare(
    spec: Spec, today: date, from_checkpoint: bool, world: World = ALONE, run: Run | None = None
) -> PreparedJob:
    """Check a job, with the quickest checks first. `run` is the one that it continues, if any."""
    notes: list[str] = []

    def note(text: str) -> None:
        _log.warning(text)
        notes.append(text)

    # The machine and the settings
    device = hardware.choose_device(spec.train.device)
    if device.type == "cuda":  # to any other thread, a plain "cuda" means the first GPU, and not this process's
        device = torch.device("cuda", torch.cuda.current_device())
    dtype = hardware.choose_dtype(spec.train, device)
    hardware.check_toolchain(device, dtype)
    if spec.frozen_fp8:
        hardware.check_fp8(device)
    spec, objective = validated(spec, note, run, world.size), objective_of(spec)
    initial = read_initial_adapters(spec) if spec.lora.init and not from_checkpoint else None
    if initial and not (spec.train.mtp_weight or objective.mtp_is_default(spec)):
        initial = _without_mtp(initial, note)
    if initial and initial.run and objective.sampling(spec):  # prompts alone do not show how the adapters were asked
        chosen = {key: x for key, x in initial.run.spec.data.template_args.items() if SWITCH_NAME.fullmatch(key)}
        spec = spec.updated({"data.template_args": chosen | spec.data.template_args})

    # The model's config and the data
    spec = loader.pin_data(spec)
    with world.main_first():
        folder = hub.locate(spec.model, weights=False)
    planning.check_layout(spec, folder)
    spec = spec.updated(
        {"model": hub.pin(spec.model, folder).model_dump()},
        {"train.device": device.type, "train.dtype": str(dtype).removeprefix("torch.")},
    )
    with world.main_first():  # the others then find the rows encoded
        data, reports = loader.read_data(spec, folder, today, begun=from_checkpoint)
    spec = spec.updated({"data.template_args": spec.data.template_args | reports[0].template_args})
    for text in loader.data_notes(spec, data, reports):
        note(text)
    rows = data.loader.count(spec.train)
    restarts = identity.restarts_of(spec, run, rows) if run and from_checkpoint else []
    steps = total_steps(rows, spec.train) - max(restarts, default=0)
    if run and restarts and restarts[-1] == run.last_step:
        note(_describe_restart(spec, restarts[-1], steps))
    if (warmup := spec.train.warmup_steps or 0) > steps:
        note(f"The warm-up of {warmup:,} steps outlasts the run's {steps:,}, so the rate never reaches its peak.")
    spec = objective.check_data(spec, folder, data, world, note)

    # The model, built without its weights
    with world.main_first():
        hub.locate(spec.model, weights=True)
    model = open_model(folder, spec, device)
    if not model.causal:
        raise ModelError(
            f"The attention of {spec.model.path} is bidirectional, so in training each token would see the next, which "
            "it should learn to predict. Only causal models can be trained."
        )
    check_acting(spec, Facts(has_mtp=model.has_mtp), run.spec if run else None)
    if run and from_checkpoint:
        spec = _with_saved_targets(_with_saved_experts(spec, model, run, note), model, run)
    if spec.method == "lora" and spec.lora.experts == "auto":
        adapts_experts = any(target.experts for target in lora.select(model.lora_targets(), spec.lora))
        spec = spec.updated({"lora.experts": "shared" if adapts_experts else "none"})
    if initial:
        _check_same_base(initial, folder, model, data)
    check_features(spec, model.shape(spec))
    if any(report.videos for report in reports):  # exports then prepare videos as the run did
        if "video_embedder" not in model.trainable().values():
            raise ModelError(f"The data has videos, but {spec.model.path} has no video embedder, so it takes no video.")
        spec = spec.updated({"data.video_frames": spec.data.video_frames or DEFAULT_FRAMES})
    parts = _trained_parts(spec, model, data, note)
    _check_tokens(spec, model, data)
    if spec.train.mtp_weight is None:
        spec = spec.updated({"train.mtp_weight": MTP_WEIGHT if model.has_mtp else 0})
    objective.open_models(spec, model, device, world)

    # Memory
    resources, batches = hardware.resources(device, spec.train.memory_gib, world), planning.describe_batches(spec, data)
    allowed = planning.as_data_allows(spec, data)
    profile = planning.profile_job(allowed, model, batches, resources, objective, from_checkpoint)
    layout, plan = planning.plan_job(profile, note)
    formats = [] if from_checkpoint else format_choices(profile)  # a resumed run keeps its format
    for text in chain(_caveats(spec, model, plan), explain_formats(profile, formats, plan.weight_format)):
        note(text)
    spec = spec.updated(
        {"model.weights": plan.weight_format, "train.recompute": plan.recompute},
        {"train.pack_tokens": plan.micro_batch_tokens, **layout.settings()},
    )

    fingerprints = {"data": data.loader.fingerprint(), "validation": dataset.fingerprint(data.validation)}
    if any(other != fingerprints for other in world.gather(fingerprints)):
        raise DataError(f"The rows of {reports[0].path} differ between the nodes. Give them all the same files.")
    if world.is_main:
        fingerprints |= identity.base_fingerprints(folder, model.source)
        fingerprints |= identity.tokenizer_fingerprints(folder, data.encoder) | objective.fingerprints()
    return PreparedJob(
        spec, objective, model, device, data, parts, layout, plan, profile, fingerprints, notes, reports, initial,
        restarts,
    )  # fmt: skip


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
    if trainer.validations.are_too_few(trainer.steps):
        _log.warning(
            f"These {trainer.steps:,} steps have too few validations for train.patience={spec.train.patience} to stop "
            "them early. Lower train.validate_every, or set train.validate_epochs."
        )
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
        "cuda_graphs": job.plan.cuda_graphs,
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


def _describe_restart(spec: Spec, done: int, added: int) -> str:
    train = spec.train
    decay = "stays there" if train.schedule == "constant" else f"then decays ({train.schedule}) to {train.min_lr:g}"
    return (
        f"The run had finished at step {done:,}, and now goes on to step {done + added:,}. The learning rate warms up "
        f"again, reaches {train.lr:g} at step {done + warmup_steps(added, train):,}, and {decay}."
    )


def _caveats(spec: Spec, model: Model, plan: Plan) -> Iterator[str]:
    if (weight_format := plan.weight_format) != "bf16":
        origin = "as the checkpoint stores them" if weight_format == model.stored_format() else "quantized as they load"
        size = f"{weight_format.upper()} ({BITS[weight_format]} bits a weight)"
        yield f"The frozen experts or MLPs are held in {size}, {origin}. That is less exact than BF16."
    if spec.method == "lora" and spec.lora.experts != "none" and _has_unadaptable_experts(model):
        yield (
            "This family's routed experts cannot take adapters, since they are not behind transformers' experts "
            "interface. They stay frozen, as with lora.experts=none. To train them, use method=full."
        )
    if spec.lora.dora and any(target.experts for target in model.lora_targets()):
        yield "DoRA is not for routed experts, so they stay frozen."
    if plan.offloaded:
        yield planning.describe_offloading(plan, model)
    if spec.frozen_fp8:
        is_native = spec.train.device == "cuda" and spec.train.dtype == "bfloat16"
        emulated = "" if is_native else " Here they are emulated, and slower."
        yield f"The large frozen matmuls are in FP8 (train.matmul=fp8). That is less exact than BF16.{emulated}"
    if spec.model.init == "random" and not spec.model.init_std:
        yield "The base weights are random (model.init=random), so this run tests the machinery and nothing more."


def _has_unadaptable_experts(model: Model) -> bool:
    targets = model.lora_targets()
    if any(target.experts for target in targets):
        return False
    layers = set(targets.values())  # a few families' experts are plain linear layers
    return any(".experts." in weight.name and weight.owner not in layers for weight in model.weight_specs())


def _with_saved_experts(spec: Spec, model: Model, run: Run, note: Callable[[str], None]) -> Spec:
    """Keep a run's experts without adapters. Release 0.1.0 adapted only Nemotron-H's, whatever the setting said."""
    if spec.lora.experts != "shared" or not lacks_expert_adapters(run):
        return spec
    if not any(target.is_transformers_stack for target in lora.select(model.lora_targets(), spec.lora)):
        return spec
    note(
        f"{run.path} began before this family's experts could take adapters, so it continues with lora.experts=none. "
        "To adapt them too, start a new run from it with lora.init and lora.experts=shared."
    )
    return spec.updated("lora.experts=none")


def _with_saved_targets(spec: Spec, model: Model, run: Run) -> Spec:
    """Keep the adapters that a run has. Release 0.1.0 gave a target such as `*_proj` Megatron's meaning."""
    meanings = run.spec.lora.targets, as_megatron_means(run.spec.lora.targets)
    if spec.method != "lora" or not any(MEGATRON in target for target in meanings[1] or ()):
        return spec
    with suppress(SpecError):  # a meaning may match nothing
        saved = read_state(checkpoint_folder(run, run.last_step))["sites"]
        for option in (spec.updated({"lora.targets": targets}) for targets in meanings):
            if len(lora.select(model.lora_targets(), option.lora)) == len(saved):
                return option
    return spec


def _without_mtp(initial: InitialAdapters, note: Callable[[str], None]) -> InitialAdapters:
    factors = {name: pair for name, pair in initial.factors.items() if "mtp." not in name}
    if len(factors) < len(initial.factors):
        note(f"The MTP block's adapters in {initial.path} are left out. With train.mtp_weight, they go on learning.")
    return replace(initial, factors=factors)


def _check_same_base(initial: InitialAdapters, folder: Path, model: Model, data: TrainingData) -> None:
    """Refuse the adapters of a run that had another base model."""
    if not initial.run:
        return
    vocabulary = identity.tokenizer_fingerprints(folder, data.encoder).get("vocabulary")
    is_retokenized = vocabulary and read_inputs(initial.run).get("vocabulary", vocabulary) != vocabulary
    if part := "tokenizer" if is_retokenized else identity.unlike_base(initial.run, model.source):
        raise SpecError(f"lora.init: {initial.path} was trained on another base than {folder}, whose {part} differs.")


def _trained_parts(spec: Spec, model: Model, data: TrainingData, note: Callable[[str], None]) -> frozenset[Part]:
    """Return the parts that `method=full` trains. One that no row reaches stays frozen, safe from weight decay."""
    has_images = partial(any, (row.learns_from_images for row in data.training))
    if spec.method == "lora":
        lora.select(model.lora_targets(), spec.lora)
        if (spec.lora.tower or spec.lora.projector) and not has_images():
            raise SpecError("lora.tower and lora.projector need rows with images to learn from, and the data has none.")
        return frozenset()
    present = set(model.trainable().values())
    vision: set[Part] = {part for part in present if part in ("tower", "projector") and spec.trains(part)}
    images = bool(vision) and has_images()
    if spec.full.tower and not ("tower" in present and images):
        raise SpecError("full.tower=true needs a model with a vision encoder, and rows with images to learn from.")
    if vision and not images:
        note("No row has an image to learn from, so the projector stays as it is.")
    if not (spec.full.language or images):
        raise SpecError(
            "With full.language=false, only a projector or a vision encoder can learn, from rows with images."
        )
    if spec.full.tower:
        vision |= present & {part for row in data.training for part in row.embedders}
    return frozenset({*(("language", "mtp") if spec.full.language else ()), *(vision if images else ())})


def _check_tokens(spec: Spec, model: Model, data: TrainingData) -> None:
    """Refuse a tokenizer that does not suit the model."""
    examples = flatten_examples(chain(data.training, data.validation))
    if (largest := max(int(example.ids.max()) for example in examples)) >= model.vocabulary:
        raise ModelError(f"The tokenizer gives id {largest}, but the model's vocabulary has {model.vocabulary} tokens.")
    if spec.model.init == "checkpoint":
        model.check_tokenizer(data.vision)
