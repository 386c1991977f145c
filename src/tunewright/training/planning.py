"""Asking the planner about a job whose model and rows are at hand."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

import torch

from tunewright.config.architecture import Architecture, read_architecture
from tunewright.config.hub import read_json
from tunewright.config.spec import Spec, WeightFormat
from tunewright.data import loader
from tunewright.data.encoder import sides_of
from tunewright.data.loader import Data, Streamed
from tunewright.data.vision import NemotronVision
from tunewright.errors import ModelError, SpecError
from tunewright.models import lora
from tunewright.models.families import open_model
from tunewright.models.protocol import Model
from tunewright.plan import advice, families, memory, precision, rules, search
from tunewright.plan.cards import CARDS, find_card, stand_in
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.rows import Rows
from tunewright.plan.shapes import Shape
from tunewright.training.hardware import Room
from tunewright.training.measuring import measured_shape
from tunewright.weights.matrix import FORMATS

_CLOSE = 1e-3  # what a config leaves out, such as biases and small norms, is less than this share
_STEPS_PLANNED = 10_000  # a longer step after these is merely split


def check_layout(spec: Spec, folder: Path) -> None:
    """Refuse an impossible layout, from the model's config alone."""
    rules.given(spec, _architecture(folder))


def plan_job(
    spec: Spec,
    folder: Path,
    model: Model,
    data: Data,
    room: Room,
    note: Callable[[str], None],
    teacher: Shape | None = None,
    resumes: bool = False,
) -> tuple[Layout, memory.Plan]:
    """Every process gets the same answer."""
    given, rows = rules.given(spec, _architecture(folder), note), describe_rows(spec, data)
    _check_packable(spec, model)
    job = replace(_job(spec, _shape(as_data_allows(spec, data), folder, model), rows, room, teacher), resumes=resumes)
    if job.lora_alone:
        trained = lora.count_values(lora.select(model.sites(), spec.lora), spec.lora)
        sizes = footprint(spec, model, getattr(torch, spec.train.dtype), trained)
        is_estimated = not job.shape.architecture and _estimated_shape(spec, folder, model)
        choose = partial(search.on_its_own, sizes=None if is_estimated else sizes)
        try:
            return Layout(), choose(job).plan
        except SpecError:
            if not resumes:
                raise
        # What the run once chose no longer fits, and recomputing more changes no result.
        return Layout(), choose(replace(job, spec=spec.updated({"train.recompute": "auto"}))).plan

    if spec.train.device == "cuda" and not find_card(room.card):
        note(
            f"The planner does not know the {room.card}. It uses the free memory that it found, and assumes an A100's "
            "speed without NVLink. If your GPUs have faster links, a layout that you set in parallel.* may be faster."
        )
    candidates = search.layouts(job, given)
    if not (option := search.best(job, candidates)):
        raise SpecError(f"{advice.shortfall(job, search.leanest(job, candidates))} {advice.remedy(job)}")
    if not given and spec.parallel.processes > 1:
        note(advice.chosen(job, option))
    return option.layout, option.plan


def smaller_layout(job_spec: Spec, folder: Path, data: Data, room: Room, teacher: Shape | None = None) -> str:
    """For a resolved job that ran out of memory: a sentence with settings that would take clearly less of it.

    `room` is what the job was planned for, before its weights loaded. No other process is asked.
    """
    job_spec = as_data_allows(job_spec, data)
    if architecture := _architecture(folder):
        shape = families.nemotron(architecture, job_spec, "bf16")
    else:
        weightless = job_spec.updated({"model.init": "random"})
        shape = _shape(job_spec, folder, open_model(folder, weightless, torch.device("cpu")))
    if job_spec.model.weights != "auto":  # only a narrower storage takes less
        shape = replace(shape, stored=job_spec.model.weights)
    job = _job(job_spec, shape, describe_rows(job_spec, data), room, teacher)
    return advice.smaller(replace(job, resumes=True), Layout.given(job_spec.parallel))


def as_data_allows(spec: Spec, data: Data) -> Spec:
    """`method=full` leaves the projector alone if no row has an image to learn from."""
    if spec.method == "full" and not (data.vision and any(row.learns_from_images for row in data.training)):
        return spec.updated({"full.projector": False})
    return spec


def describe_rows(spec: Spec, data: Data) -> Rows:
    vision, lengths, supervised, pictured = data.vision, list[list[int]](), 0, 0
    for row in data.training:
        lengths.append([len(example) for example in sides_of([row])])
        for example in sides_of([row]):
            supervised += int(example.loss_mask.sum())
            pictured += int((example.ids == vision.token_id).sum()) if isinstance(vision, NemotronVision) else 0
    tokens = sum(map(sum, lengths))
    shares = {"supervised_share": supervised / tokens, "image_share": pictured / tokens}
    if isinstance(data.feed, Streamed):  # any later sample may be one document of the full length
        size, longest = spec.train.batch_size, spec.data.max_length
        typical = [length for sample in islice(cycle(data.feed.opening), size) for length in sample]
        return Rows([typical], [[longest] * size], longest, spec.train.max_steps or 0, **shares)
    planned = islice(loader.batches(len(data.training), spec.train), _STEPS_PLANNED)
    return Rows.sampled(
        ([length for row in batch for length in lengths[row]] for batch in planned),
        longest=max(chain(map(max, lengths), map(len, sides_of(data.validation)))),
        steps=loader.total_steps(len(data.training), spec.train),
        **shares,
    )


def storage_bytes(spec: Spec, model: Model, dtype: torch.dtype) -> dict[WeightFormat, int]:
    """The weights' size in each storage to choose from. Unpacking a packed checkpoint would gain no precision."""
    _check_packable(spec, model)
    if spec.model.weights != "auto":
        return {spec.model.weights: model.weight_bytes(spec.model.weights, dtype)}
    stored = model.stored_as()
    narrower = [name for name, kind in FORMATS.items() if model.quantizable and kind.BITS < FORMATS[stored].BITS]
    return {name: model.weight_bytes(name, dtype) for name in (stored, *narrower)}


def footprint(spec: Spec, model: Model, dtype: torch.dtype, trained_values: int) -> memory.Footprint:
    weights = storage_bytes(spec, model, dtype)
    per_token = model.token_bytes(dtype, spec.lora.tower and trained_values > 0)
    return memory.Footprint(weights, per_token, trained_values, {name: model.layer_bytes(name) for name in weights})


def streaming_note(plan: memory.Plan, model: Model) -> str:
    return (
        f"{len(plan.streamed)} of {model.layer_count} layers ({plan.host_bytes / memory.GIB:.1f} GiB) stay in host "
        "memory and are streamed to the GPU, for lack of room there. That takes longer, and changes no result."
    )


def _check_packable(spec: Spec, model: Model) -> None:
    if not model.quantizable and spec.model.weights not in ("auto", "bf16"):
        raise SpecError(f"model.weights={spec.model.weights}, but this family's weights cannot be packed. Use auto.")


def _architecture(folder: Path) -> Architecture | None:
    return read_architecture(read_json(folder / "config.json"))


def _job(spec: Spec, shape: Shape, rows: Rows, room: Room, teacher: Shape | None) -> Job:
    """A CPU has no speeds of its own, and is planned as the usual GPU. Only a rack's NVLink reaches beyond a node."""
    card = CARDS["H100"] if spec.train.device == "cpu" else find_card(room.card) or stand_in(room.card)
    card = card if card.domain > CARDS["H100"].domain else replace(card, domain=room.per_node)
    return Job(spec, precision.with_formats(shape, spec), rows, card, room.device_bytes, room.host_bytes, teacher)


def _shape(spec: Spec, folder: Path, model: Model) -> Shape:
    if architecture := _architecture(folder):
        spec = spec if model.has_mtp else spec.updated({"train.mtp_weight": 0})
        return families.nemotron(architecture, spec, model.stored_as())
    return _estimated_shape(spec, folder, model) or measured_shape(spec, read_json(folder / "config.json"), model)


def _estimated_shape(spec: Spec, folder: Path, model: Model) -> Shape | None:
    """The one that `plan` reads from the config, if the built model bears it out. Both then choose alike."""
    try:
        shape = families.read_shape(folder / "config.json", spec, str)
    except ModelError:
        return None
    measured = measured_shape(spec, read_json(folder / "config.json"), model)
    counts = (shape.values, measured.values), (shape.trained_values(spec), measured.trained_values(spec))
    is_close = all(math.isclose(*pair, rel_tol=_CLOSE) for pair in counts)
    return shape if is_close and shape.stored == measured.stored == "bf16" else None
