"""Everything that can be checked and decided before a weight loads."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import chain

import torch

from tunewright.config import hub
from tunewright.config.conditions import Facts
from tunewright.config.spec import Spec
from tunewright.config.targets import MEGATRON, as_megatron_means
from tunewright.data import dataset, reading
from tunewright.data.encoder import sides_of
from tunewright.data.loader import Data, total_steps
from tunewright.data.vision import NemotronVision
from tunewright.distributed.world import ALONE, World
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models import lora
from tunewright.models.dropout import check_dropout
from tunewright.models.families import open_model
from tunewright.models.hf.model import HuggingFace
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.precision import check_formats
from tunewright.models.protocol import Model, Part
from tunewright.plan import memory, precision, suitability
from tunewright.plan.layout import Layout
from tunewright.plan.settings import check_acting
from tunewright.runs.folder import Run, checkpoint_folder, read_inputs, read_state
from tunewright.training import hardware, identity, planning, refusals, teaching
from tunewright.training.warm_start import Earlier, read_earlier
from tunewright.weights.matrix import FORMATS

_MTP_WEIGHT = 0.3
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class Job:
    spec: Spec  # resolved: no "auto" is left
    model: Model  # not yet loaded
    device: torch.device
    data: Data
    parts: frozenset[Part]  # whose own weights `method=full` trains
    layout: Layout
    plan: memory.Plan
    smaller: Callable[[], str]  # advice, if it runs out of memory all the same
    fingerprints: dict[str, str]
    notes: list[str]
    reports: list[dataset.DataReport]
    earlier: Earlier | None
    teacher: teaching.Teacher | None


def prepare(spec: Spec, today: date, from_checkpoint: bool, world: World = ALONE, run: Run | None = None) -> Job:
    """`run` is the one that the job continues, if any."""
    notes: list[str] = []

    def note(text: str) -> None:
        _log.warning(text)
        notes.append(text)

    device = hardware.numbered(hardware.choose_device(spec.train.device))
    dtype = hardware.choose_dtype(spec.train, device)
    hardware.check_toolchain(device, dtype)
    if spec.frozen_fp8:
        hardware.check_fp8(device)
    spec = refusals.checked(spec, note, run, world.size)
    earlier = read_earlier(spec) if spec.lora.init and not from_checkpoint else None
    if earlier and spec.objective == "dpo" and not spec.train.mtp_weight:
        earlier = _without_mtp(earlier, note)
    spec = reading.pinned(spec)
    with world.main_first():
        folder = hub.locate(spec.model, weights=False)
    planning.check_layout(spec, folder)
    spec = spec.updated(
        {"model": hub.pin(spec.model, folder).model_dump()},
        {"train.device": device.type, "train.dtype": str(dtype).removeprefix("torch.")},
    )
    with world.main_first():  # the others then find the rows encoded
        data, reports = reading.read_data(spec, folder, today, begun=from_checkpoint)
    spec = spec.updated({"data.template_args": spec.data.template_args | reports[0].template_args})
    for text in reading.notes(spec, data, reports):
        note(text)
    if (warmup := spec.train.warmup_steps or 0) > (steps := total_steps(data.feed.count(spec.train), spec.train)):
        note(f"The warm-up of {warmup:,} steps outlasts the run's {steps:,}, so the rate never reaches its peak.")
    if spec.objective == "distill":
        spec = teaching.check_reading(spec, folder, data, world, note)

    with world.main_first():
        hub.locate(spec.model, weights=True)
    model = open_model(folder, spec, device)
    check_acting(spec, Facts(has_mtp=model.has_mtp), run.spec if run else None)
    if run and from_checkpoint:
        spec = _with_its_adapters(spec, model, run)
    if earlier and earlier.run:
        vocabulary = identity.tokenizer_fingerprints(folder, data.encoder).get("vocabulary")
        is_retokenized = vocabulary and read_inputs(earlier.run).get("vocabulary", vocabulary) != vocabulary
        if part := "tokenizer" if is_retokenized else identity.unlike_base(earlier.run, model.source):
            raise SpecError(
                f"lora.init: {earlier.path} was trained on another base than {folder}, whose {part} differs."
            )
    _check_model(spec, model, hardware.host_share(world))
    parts = _trained_parts(spec, model, data, note)
    _check_fit(spec, model, data)
    check_dropout(model, spec)
    if precision.is_used(spec):
        check_formats(model, spec.train, parts)
    if spec.train.mtp_weight is None:
        spec = spec.updated({"train.mtp_weight": _MTP_WEIGHT if model.has_mtp else 0})
    teacher = teaching.open_teacher(spec, model, device, world) if spec.objective == "distill" else None
    beside = teacher.shape if teacher else None
    room = hardware.room(device, spec.train.memory_gib, world)
    layout, plan = planning.plan_job(spec, folder, model, data, room, note, beside, from_checkpoint)
    if plan.storage != "bf16":
        origin = "as the checkpoint stores them" if plan.storage == model.stored_as() else "packed as they load"
        size = f"{plan.storage.upper()} ({FORMATS[plan.storage].BITS} bits a weight)"
        note(f"The frozen experts or MLPs are held in {size}, {origin}. That is less exact than BF16.")
    if plan.streamed:
        note(planning.streaming_note(plan, model))
    if spec.frozen_fp8:
        emulated = "" if device.type == "cuda" and dtype == torch.bfloat16 else " Here they are emulated, and slower."
        note(f"The large frozen products are in FP8 (train.matmul=fp8). That is less exact than BF16.{emulated}")
    if spec.model.init == "random" and not spec.model.init_std:
        note("The base weights are random (model.init=random), so this run tests the machinery and nothing more.")
    spec = spec.updated(
        {"model.weights": plan.storage, "train.recompute": plan.recompute, "train.pack_tokens": plan.pack_tokens},
        layout.settings(),
    )
    fingerprints = {"data": data.feed.fingerprint(), "validation": dataset.fingerprint(data.validation)}
    if any(other != fingerprints for other in world.gather(fingerprints)):
        raise DataError(f"The rows of {reports[0].path} differ between the nodes. Give them all the same files.")
    if world.is_main:
        fingerprints |= identity.base_fingerprints(folder, model.source)
        fingerprints |= identity.tokenizer_fingerprints(folder, data.encoder)
        fingerprints |= {"teacher": teacher.fingerprint()} if teacher else {}
    smaller = partial(planning.smaller_layout, spec, folder, data, room, beside)
    return Job(spec, model, device, data, parts, layout, plan, smaller, fingerprints, notes, reports, earlier, teacher)


def _with_its_adapters(spec: Spec, model: Model, run: Run) -> Spec:
    """Release 0.1.0 gave a target such as `*_proj` Megatron's meaning, and a run goes on with the adapters it has."""
    meanings = run.spec.lora.targets, as_megatron_means(run.spec.lora.targets)
    if spec.method != "lora" or not any(MEGATRON in target for target in meanings[1] or ()):
        return spec
    with suppress(SpecError):  # a meaning may match nothing
        saved = read_state(checkpoint_folder(run, run.last_step))["sites"]
        for option in (spec.updated({"lora.targets": targets}) for targets in meanings):
            if len(lora.select(model.sites(), option.lora)) == len(saved):
                return option
    return spec


def _without_mtp(earlier: Earlier, note: Callable[[str], None]) -> Earlier:
    factors = {name: pair for name, pair in earlier.factors.items() if "mtp." not in name}
    if len(factors) < len(earlier.factors):
        note(f"The MTP block's adapters in {earlier.path} are left out. With train.mtp_weight, they go on learning.")
    return replace(earlier, factors=factors)


def _trained_parts(spec: Spec, model: Model, data: Data, note: Callable[[str], None]) -> frozenset[Part]:
    """A part that no row reaches is left frozen, since weight decay alone would wear it down."""
    has_images = partial(any, (row.learns_from_images for row in data.training))
    if spec.method == "lora":
        lora.select(model.sites(), spec.lora)
        if (spec.lora.tower or spec.lora.projector) and not has_images():
            raise SpecError("lora.tower and lora.projector need rows with images to learn from, and the data has none.")
        return frozenset()
    present = set(model.trainable().values())
    vision = {part for part in present if part in ("tower", "projector") and spec.trains(part)}
    images = bool(vision) and has_images()
    if spec.full.tower and not ("tower" in present and images):
        raise SpecError("full.tower=true needs a model with a vision tower, and rows with images to learn from.")
    if vision and not images:
        note("No row has an image to learn from, so the projector stays as it is.")
    if not (spec.full.language or images):
        raise SpecError("With full.language=false, only a projector or a tower can learn, from rows with images.")
    return frozenset({*(("language", "mtp") if spec.full.language else ()), *(vision if images else ())})


def _check_model(spec: Spec, model: Model, host_bytes: int) -> None:
    if isinstance(model, HuggingFace) and model.renames and spec.parallel.processes > 1:
        needed = model.weight_bytes(None, getattr(torch, "float32" if spec.method == "full" else spec.train.dtype))
        if needed > host_bytes:
            raise SpecError(
                f"transformers renames this family's tensors, so each process loads all {needed / memory.GIB:.1f} GiB "
                f"into host memory, and has {host_bytes / memory.GIB:.1f} GiB. Use fewer processes on each node."
            )
    routes = isinstance(model, NemotronH) and "moe" in model.architecture.language.layers
    suitability.check_model(spec, has_mtp=model.has_mtp, has_fp8=bool(model.fp8_sites()), routes=routes)


def _check_fit(spec: Spec, model: Model, data: Data) -> None:
    """That the tokenizer and the rows suit this model."""
    rows = sides_of(chain(data.training, data.validation))
    if (largest := max(int(row.ids.max()) for row in rows)) >= model.vocabulary:
        raise ModelError(f"The tokenizer gives id {largest}, but the model's vocabulary has {model.vocabulary} tokens.")
    vision = data.vision
    if isinstance(model, NemotronH) and isinstance(vision, NemotronVision) and spec.model.init == "checkpoint":
        stated = model.architecture.image_token_id
        if stated not in (None, vision.token_id):
            raise ModelError(
                f"config.json gives <image> the id {stated}, but the tokenizer gives it {vision.token_id}."
            )
