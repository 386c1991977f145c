"""Settings that a model or a card cannot take. `plan` knows a model by its config, and `train` has opened it."""

from tunewright.config.spec import MoeSpec, Spec
from tunewright.config.targets import MEGATRON, check_reach, matches
from tunewright.errors import SpecError
from tunewright.plan import precision
from tunewright.plan.cards import Card
from tunewright.plan.shapes import LAYERS, Shape


def check_fp8(card: str, *, has_fp8: bool) -> None:
    if not has_fp8:
        raise SpecError(f"train.matmul=fp8 needs an Ada, Hopper or later GPU, not the {card}. Use train.matmul=bf16.")


def check_model(spec: Spec, *, has_mtp: bool, has_fp8: bool, routes: bool) -> None:
    if spec.moe != MoeSpec() and not routes:
        raise SpecError("The moe.* settings are for a Nemotron-H with routed experts, which this model is not.")
    if spec.train.mtp_weight and not has_mtp:
        raise SpecError(f"train.mtp_weight={spec.train.mtp_weight}, but this model has no MTP block. Set it to 0.")
    if spec.frozen_fp8 and not has_fp8:
        raise SpecError("train.matmul=fp8 is for Nemotron-H, Llama and its close kin, not this family. Use bf16.")


def check_shape(spec: Spec, shape: Shape, card: Card) -> None:
    if spec.frozen_fp8:
        check_fp8(card.name, has_fp8=card.fp8)
    routes = shape.language is not None and "moe" in shape.language.layers
    check_model(spec, has_mtp=shape.has_mtp, has_fp8=shape.fused, routes=routes)
    if precision.is_used(spec):
        precision.check_shape(shape, spec)
    if spec.train.attention_dropout and shape.language:
        raise SpecError("train.attention_dropout is for Llama and its close kin, and Phi-3. Set it to 0.")
    if spec.method != "lora":
        if spec.full.tower and not any(block.kind == "tower" for block in shape.first):
            raise SpecError("full.tower=true needs a model with a vision tower, and rows with images to learn from.")
        return
    matrices = [matrix for block in shape.blocks if block.kind in LAYERS for matrix in block.matrices]
    names = {matrix.name.rpartition(".")[2] for matrix in matrices if matrix.adapter != "never"}
    for target in spec.lora.targets or ():
        leaf = MEGATRON * target.startswith(MEGATRON) + target.removeprefix(MEGATRON).rpartition(".")[2]
        if not any(matches(f"layers.0.{name}", leaf) for name in names):
            valid = ", ".join(sorted(names))
            raise SpecError(f"lora.targets: {target!r} matches nothing that the planner sees here: {valid}.")
    experts = any(matrix.experts and matrix.adapted for matrix in matrices)
    check_reach(spec.lora, {block.kind for block in shape.first}, experts=experts)
