"""What DPO and distillation add to a job's memory and time, and where a teacher goes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from tunewright.config.spec import Recompute, Spec, WeightFormat
from tunewright.errors import ModelError, SpecError
from tunewright.plan import peak, rules, speed
from tunewright.plan.holdings import Holding, hold
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.memory import Footprint
from tunewright.plan.shapes import Block, Shape

_LOSS_CHUNK, _LOGIT_BYTES = 512, 32  # both models' float32 logits, their softmaxes and the gradients
_FORWARD = {"lora": 1 / 2, "full": 1 / 3}  # of a step's time


def checked(spec: Spec) -> Spec:
    """With the objective's own defaults. Refuses one that lacks what it needs."""
    if spec.objective == "distill" and not spec.distill.teacher:
        raise SpecError("objective=distill needs distill.teacher: a hub id or a folder.")
    if spec.objective != "dpo":
        return spec
    if not (spec.dpo.preference_weight or spec.dpo.sft_weight):
        raise SpecError("dpo.preference_weight and dpo.sft_weight are both 0, which leaves nothing to learn.")
    return spec.updated({"train.mtp_weight": spec.train.mtp_weight or 0})


def check_vocabulary(spec: Spec, student: int, teacher: int) -> None:
    if teacher != student:
        raise ModelError(
            f"The teacher, {spec.distill.teacher}, has a vocabulary of {teacher:,} tokens, and the model one of "
            f"{student:,}. Choose one with the same."
        )


def teacher_spec(spec: Spec) -> Spec:
    """For finding and building the teacher: a checkpoint without adapters or MTP."""
    model = {"path": spec.distill.teacher, "revision": spec.distill.revision}
    return Spec().updated({"model": model, "method": "full", "train.mtp_weight": 0})


def frozen(shape: Shape) -> Shape:
    untrained = cache(lambda block: replace(block, trained=False))
    first, layers, last = (tuple(map(untrained, blocks)) for blocks in (shape.first, shape.layers, shape.last))
    return replace(shape, first=first, layers=layers, last=last)


def teacher_storage(spec: Spec, teacher: Shape) -> WeightFormat:
    return spec.distill.weights or teacher.stored


def teacher_layout(layout: Layout, teacher: Shape) -> Layout:
    """Each process has the same tokens of the teacher as of the student, and as even a share of its weights."""
    language, layers = teacher.language, len(teacher.layers)
    experts = language.n_routed_experts if language and "moe" in language.layers else 1
    stages = tuple((layers + stage) // layout.pp for stage in range(layout.pp))
    return replace(layout, ep=math.gcd(layout.ep, experts), stages=stages if layout.pp > 1 else None)


def teacher_obstacle(job: Job, layout: Layout) -> str | None:
    """Why the job's teacher cannot share the layout, if it cannot."""
    if not job.teacher:
        return None
    if job.teacher.language:
        cause = rules.obstacle(teacher_layout(layout, job.teacher), job.teacher.language)
    else:
        splits = [f"parallel.{key}={n}" for key in ("tp", "pp", "cp") if (n := getattr(layout, key)) > 1]
        cause = f"Only Nemotron-H has {' and '.join(splits)}." if splits else None
    return cause and f"The teacher, {job.spec.distill.teacher}, cannot share this layout. {cause} Lower that degree."


def stages(job: Job, layout: Layout, holdings: Mapping[Block, Holding], mode: Recompute) -> list[peak.Stage]:
    """The student's, with any teacher beside it. That runs while the student holds no activations."""
    own = peak.stages(job, layout, holdings, mode)
    if not job.teacher:
        return own
    return [
        replace(
            student,
            weights=student.weights + teacher.weights,
            buffers=student.buffers + teacher.buffers,
            working_rate=max(student.working_rate, teacher.working_rate),
            logits=student.logits + teacher.logits,
        )
        for student, teacher in zip(own, _teacher_stages(job, layout), strict=True)
    ]


def with_teacher(sizes: Footprint, job: Job) -> Footprint:
    """For LoRA on one process."""
    if not job.teacher:
        return sizes
    (teacher,) = _teacher_stages(job, Layout())
    per_token = {mode: max(size, int(teacher.working_rate)) for mode, size in sizes.per_token.items()}
    return replace(sizes, per_token=per_token, teacher=int(teacher.weights + teacher.buffers + teacher.logits))


def step_seconds(job: Job, layout: Layout, pack_tokens: int, supervised: float) -> float:
    """From the time of a supervised step on the same tokens. DPO's reference is spread over the epochs."""
    if job.spec.objective == "dpo":
        return supervised * (1 + _FORWARD[job.spec.method] * (1 + 1 / (job.spec.train.epochs or 1)))
    if not job.teacher:
        return supervised
    job, layout, holdings = _teaching(job, layout)
    work = speed.stage_work(job, layout, holdings, "none")
    return supervised + _FORWARD["lora"] * speed.step_seconds(job, layout, work, pack_tokens)


def _teaching(job: Job, layout: Layout) -> tuple[Job, Layout, dict[Block, Holding]]:
    assert job.teacher
    layout, storage = teacher_layout(layout, job.teacher), teacher_storage(job.spec, job.teacher)
    job = replace(job, shape=job.teacher, teacher=None)
    return job, layout, {block: hold(job, layout, storage, block) for block in job.shape.blocks}


def _teacher_stages(job: Job, layout: Layout) -> list[peak.Stage]:
    """The last keeps its head's input for the whole step."""
    job, layout, holdings = _teaching(job, layout)
    *earlier, last = peak.stages(job, layout, holdings, "full")
    tokens = job.rows.fullest(layout.dp)
    taught = tokens * job.shape.width * job.itemsize / (layout.tp * layout.cp)
    logits = min(_LOSS_CHUNK, tokens) * job.shape.vocabulary * _LOGIT_BYTES
    return [*earlier, replace(last, buffers=last.buffers + taught, logits=logits)]
