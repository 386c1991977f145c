"""Every check of a job's settings that needs no weights. A setting either acts or is refused.

These run when a job starts or is planned, and never when a spec is loaded, so that any stored spec still opens.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tunewright.config import recipes
from tunewright.config.conditions import Facts, unmet
from tunewright.config.matrix_names import (
    MEGATRON,
    check_matmul_exceptions,
    check_reach,
    matches,
    trains_in_low_precision,
)
from tunewright.config.spec import MoeSpec, Spec, settings
from tunewright.data.sources import check_streaming, format_of, is_streaming
from tunewright.errors import SpecError
from tunewright.plan.job import Gpu, JobProfile
from tunewright.plan.layout import Layout
from tunewright.plan.memory import KEEPS_LAYERS
from tunewright.plan.search import Option, fastest_layout
from tunewright.plan.shapes import BITS, ModelShape
from tunewright.runs.folder import Run
from tunewright.training.objectives import objective_of

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MOST_SLOWDOWN_FOR_GRAPHS = 1.1  # in the estimate, which misses some of what they save


def validated(
    spec: Spec, note: Callable[[str], object] = str, run: Run | None = None, processes: int | None = None
) -> Spec:
    """Refuse what no model, rows or machine could put right, and return the spec with its objective's defaults.

    If the `run` exists, it keeps whatever settings it began with. `processes` is their number, once that is settled.
    """
    if is_streamed := is_streaming(spec):
        check_streaming(spec.data)
    facts = Facts(processes, format_of(spec.data.path, spec.data.format), is_streamed)
    check_settings(spec, note, facts, run.spec if run and run.exists() else None)
    return objective_of(spec).with_defaults(spec)


def check_settings(
    spec: Spec, note: Callable[[str], object] = str, facts: Facts | None = None, stored: Spec | None = None
) -> None:
    """Refuse settings that do nothing or contradict each other, and note those that make a run unusual."""
    train, facts = spec.train, facts or Facts()
    objective_of(spec).check_settings(spec, facts)
    check_acting(spec, facts, stored)
    if not train.lr and not (stored and stored.train.lr == 0):
        raise SpecError("train.lr=0 would have no effect, since no step would change a weight. Set it above 0.")
    if train.min_lr > train.lr and train.schedule != "constant":
        raise SpecError(f"train.min_lr={train.min_lr} is above train.lr={train.lr}. Lower it too.")
    if train.trace and not Path(train.trace).expanduser().parent.is_dir():
        raise SpecError(f"train.trace: there is no folder {Path(train.trace).parent} to write it in.")

    if spec.method == "full" and train.lr == Spec().train.lr and spec.model.init == "checkpoint":
        note(f"train.lr={train.lr} is meant for adapters. NVIDIA's recipes train all weights at 6e-6.")
    if spec.recipe.differences:
        note("\n  - ".join([f"{spec.recipe.name} departs from NVIDIA's recipe:", *spec.recipe.differences]))
    if spec.moe.force_balance:
        note("Tokens take the experts in turn (moe.force_balance). This is a benchmark, and trains no usable model.")
    if not train.save:
        note("Nothing that is trained will be saved (train.save=false).")


def check_acting(spec: Spec, facts: Facts, stored: Spec | None = None) -> None:
    """Refuse the settings that would do nothing. `stored` is the spec of the run that this job continues."""
    given, defaults = settings(spec), settings(Spec())
    idle = [(key, rule) for key, rule in unmet(spec, facts) if rule.harmful or not _is_inherited(spec, key, stored)]
    if not idle:
        return
    rule = idle[0][1]
    keys = [key for key, other in idle if other is rule]
    named = " and ".join(key if isinstance(given[key], dict) else f"{key}={as_typed(given[key])}" for key in keys)
    usual = " ".join(f"{key}={as_typed(defaults[key])}" for key in keys)
    verb, them = ("is", "it") if len(keys) == 1 else ("are", "them")
    advice = rule.advice or f"Change the job, or leave {them} out ({usual})."
    raise SpecError(f"{named} {verb} for {rule.purpose}, and would have no effect here. {advice}")


def check_fp8(gpu: str, *, has_fp8: bool) -> None:
    if not has_fp8:
        raise SpecError(f"train.matmul=fp8 needs an Ada, Hopper or later GPU, not the {gpu}. Use train.matmul=bf16.")


def check_features(spec: Spec, shape: ModelShape) -> None:
    """Refuse settings for features that the model lacks."""
    if spec.moe != MoeSpec() and not shape.has_router:
        raise SpecError("The moe.* settings are for a Nemotron-H with routed experts, which this model is not.")
    if (spec.train.recompute == "expert_activation" or spec.train.offload == "experts") and not shape.has_router:
        raise SpecError(
            "train.recompute=expert_activation and train.offload=experts are for a Nemotron-H with routed experts, "
            "which this model is not. Use train.recompute=auto and train.offload=false."
        )
    if (
        BITS[shape.stored] < BITS["fp8"]
        and "mxfp4" in (shape.stored, asked := spec.model.weights)
        and asked not in ("auto", "bf16", shape.stored)
    ):
        raise SpecError(
            f"model.weights={asked}, but the checkpoint is already in {shape.stored.upper()}, and quantizing it again "
            "would only lose more. Use auto."
        )
    if spec.train.mtp_weight and not shape.has_mtp:
        raise SpecError(f"train.mtp_weight={spec.train.mtp_weight}, but this model has no MTP block. Set it to 0.")
    if spec.frozen_fp8 and not (shape.fused and any(block.has_fp8_matmuls for block in shape.blocks)):
        raise SpecError(
            "train.matmul=fp8 is for Nemotron-H and the families that run packed, not this family. Use bf16."
        )
    if spec.train.hidden_dropout and not shape.has_hidden_dropout:
        raise SpecError("train.hidden_dropout is for Nemotron-H, Llama and its close kin, and Phi-3. Set it to 0.")
    if spec.train.attention_dropout and not shape.has_attention_dropout:
        raise SpecError("train.attention_dropout is for Llama and its close kin, and Phi-3. Set it to 0.")
    if trains_in_low_precision(spec):
        check_matmul_exceptions(shape.matmul_names(), len(shape.layers), spec.train)


def settle_cuda_graphs(job: JobProfile, layouts: list[Layout], plain: Option, note: Callable[[str], object]) -> Option:
    """Return the best option with CUDA graphs, if the job is to have them, in place of `plain`, the best without.

    A recipe or a resumed run can also do without.
    """
    if not job.spec.train.cuda_graphs:
        return plain
    able = [layout for layout in layouts if not _lacking_for_cuda_graphs(job, layout)]
    option = fastest_layout(replace(job, has_cuda_graphs=True), able, plain.plan.storage)
    if not option:
        need = "more memory, or a lower train.pack_tokens" if able else _lacking_for_cuda_graphs(job, plain.layout)
    elif option.seconds > _MOST_SLOWDOWN_FOR_GRAPHS * plain.seconds:
        need = (
            "equal micro-batches that fit without recomputation, and for this train.batch_size those "
            f"({option.plan.micro_batch_tokens:,} tokens each) would make a step "
            f"{option.seconds / plain.seconds - 1:.0%} longer"
        )
    else:
        return option
    if not _is_inherited(job.spec, "train.cuda_graphs", job.spec if job.resumes else None):
        raise SpecError(f"train.cuda_graphs needs {need}. Change the job, or set train.cuda_graphs=false.")
    note(f"train.cuda_graphs needs {need}, so this job runs without CUDA graphs.")
    return plain


def _lacking_for_cuda_graphs(job: JobProfile, layout: Layout) -> str | None:
    """A graph has fixed shapes, keeps its activations on the GPU, and exchanges nothing with other processes."""
    train, lora = job.spec.train, job.spec.lora
    needs = {
        "a Nemotron-H": job.shape.can_capture,
        "a GPU": train.device != "cpu",
        "rows of one length, each a single sequence": job.batches.is_uniform and not job.sampling,
        "a layout without parallel.pp and parallel.cp": layout.pp == layout.cp == 1,
        f"a train.batch_size that {layout.dp} data-parallel ranks share equally": train.batch_size % layout.dp == 0,
        "parallel.tp=1 for DoRA": layout.tp == 1 or not lora.dora,
        "lora.dropout=0": not lora.dropout,
        "a job without train.offload=true": train.offload is not True,
        f"train.recompute=none, not {train.recompute}": train.recompute in ("auto", *KEEPS_LAYERS),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def check_shape(spec: Spec, shape: ModelShape, gpu: Gpu) -> None:
    """Refuse, from the model's config alone, what `train` would refuse once it had built the model."""
    if spec.frozen_fp8:
        check_fp8(gpu.name, has_fp8=gpu.fp8)
    check_features(spec, shape)
    if spec.method == "lora":
        _check_lora_targets(spec, shape)
    elif spec.full.tower and not any(block.role == "tower" for block in shape.first):
        raise SpecError("full.tower=true needs a model with a vision encoder, and rows with images to learn from.")


def _check_lora_targets(spec: Spec, shape: ModelShape) -> None:
    matrices = [matrix for block in shape.blocks if block.role == "layer" for matrix in block.matrices]
    names = {matrix.name for matrix in matrices if matrix.adapter != "never"}
    for target in spec.lora.targets or ():
        leaf = MEGATRON * target.startswith(MEGATRON) + target.removeprefix(MEGATRON).rpartition(".")[2]
        if not any(matches(f"layers.0.{name}", leaf) for name in names):
            valid = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise SpecError(f"lora.targets: {target!r} matches nothing that the planner sees here: {valid}.")
    experts = any(matrix.experts and matrix.adapted for matrix in matrices)
    check_reach(spec.lora, {block.role for block in shape.first}, experts=experts)


def _is_inherited(spec: Spec, key: str, stored: Spec | None) -> bool:
    """Whether the value is not the user's request, but the run's own, the recipe's, or one that a run resolved."""
    value, name = settings(spec)[key], spec.recipe.name
    origins = [stored, recipes.find(name).spec if name and name in recipes.recipes() else None]
    if any(origin and settings(origin)[key] == value for origin in origins):
        return True
    is_recorded = key == "train.pack_tokens" or (key.endswith(".revision") and _COMMIT.fullmatch(value))
    resolved = (spec.model.weights, spec.train.recompute, spec.train.dtype, spec.train.device)
    return bool(is_recorded) and "auto" not in resolved and spec.train.mtp_weight is not None  # a run's spec.yaml


def as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
