"""Everything that can be checked and decided before a weight loads."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from tunewright.config import hub
from tunewright.config.conditions import Facts
from tunewright.config.matrix_names import MEGATRON, as_megatron_means
from tunewright.config.spec import MTP_WEIGHT, Spec
from tunewright.data import dataset, loader, report
from tunewright.data.chat_template import SWITCH_NAME
from tunewright.data.encoder import flatten_examples
from tunewright.data.loader import TrainingData, total_steps
from tunewright.data.videos import DEFAULT_FRAMES
from tunewright.distributed.world import ALONE, World
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models import lora
from tunewright.models.base import Model, Part
from tunewright.models.registry import open_model
from tunewright.plan.forecast import explain_formats, format_choices
from tunewright.plan.job import JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.search import Plan
from tunewright.plan.shapes import BITS
from tunewright.plan.validate import check_acting, check_features, validated
from tunewright.runs.folder import Run, checkpoint_folder, lacks_expert_adapters, read_inputs, read_state
from tunewright.training import hardware, identity, planning
from tunewright.training.objectives import Objective, objective_of
from tunewright.training.optimizer import warmup_steps
from tunewright.training.warm_start import InitialAdapters, read_initial_adapters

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
    reports: list[report.DataReport]
    initial_adapters: InitialAdapters | None
    restarts: list[int]  # the steps after which the learning rate's schedule begins again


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
