"""Which matrices a setting names: the entries of `lora.targets` and of `train.matmul_exceptions`.

A LoRA target may use the checkpoint's names or Megatron's, with or without `*`.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from tunewright.config.spec import LoraSpec, Matmul, Spec, TrainSpec
from tunewright.errors import SpecError

MEGATRON = "megatron:"  # before a target, so that its last part is matched against Megatron's names alone
ALL_LINEAR = "all-linear"  # as in PEFT
# Routers, and a layer that Mamba never calls
ONLY_IF_NAMED = (".gate", ".router", ".router.classifier", ".shared_expert_gate", ".dt_proj")

_ATTENTION = dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), "linear_qkv") | {"o_proj": "linear_proj"}
_MLP = dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), "linear_fc1") | {"down_proj": "linear_fc2"}
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(.+)")


def matches(name: str, target: str) -> bool:
    """Whether a LoRA target matches the last parts of a matrix's name."""
    if target == ALL_LINEAR:
        return not f".{name}".endswith(ONLY_IF_NAMED)
    names = [megatron_name(name)] + ([] if target.startswith(MEGATRON) else [name, *_fused_halves(name)])
    if "*" not in (target := target.removeprefix(MEGATRON)):
        return any(f".{one}".endswith(f".{target}") for one in names)
    return any(fnmatchcase(f".model.{one}", f"*.{target}") for one in names)


def _fused_halves(name: str) -> list[str]:
    """Return the names of routed experts' gate and up projections, if this is the stack that holds them both."""
    is_fused = f".{name}".endswith(".experts.gate_up_proj")
    return [name.removesuffix("gate_up_proj") + half for half in ("gate_proj", "up_proj") if is_fused]


def as_megatron_means(targets: Iterable[str] | None) -> tuple[str, ...] | None:
    """Mark the targets so that they mean what they do in Megatron.

    There `*_proj` does not reach `q_proj`, which is a part of `linear_qkv`. Only a wildcard within the last part of a
    name has a different meaning.
    """

    def marked(target: str) -> str:
        leaf = target.rpartition(".")[2]
        return MEGATRON + target.removeprefix(MEGATRON) if "*" in leaf and leaf != "*" else target

    return None if targets is None else tuple(map(marked, targets))


def megatron_name(name: str) -> str:
    """Return a matrix's name in Megatron, which fuses some matrices, so that several may share one."""
    if not (found := _IN_LAYER.search(name)):
        return name
    *parents, leaf = found[2].split(".")
    if leaf in _ATTENTION:
        inner = ["self_attention", _ATTENTION[leaf]]
    elif leaf in _MLP:
        inner = ["mlp", *(parent for parent in parents if "expert" in parent), _MLP[leaf]]
    else:
        inner = [*parents, leaf]
    return ".".join(["model", "mtp" if "mtp." in name else "decoder", "layers", found[1], *inner])


def check_reach(lora: LoraSpec, parts: Collection[str], *, experts: bool) -> None:
    """Refuse LoRA settings for parts that the model lacks. `experts` says whether the targets reach routed experts."""
    if lora.dora and experts:
        raise SpecError("DoRA is not for routed experts. Set lora.experts=none, or lora.dora=false.")
    if lora.experts == "per_expert" and not experts:
        raise SpecError("lora.experts=per_expert, but the targets reach no routed experts that can be adapted.")
    for part, what in (("tower", "encoder"), ("projector", "projector")):
        if getattr(lora, part) and part not in parts:
            raise SpecError(f"lora.{part}=true, but this model has no vision {what}.")


def trains_in_low_precision(spec: Spec) -> bool:
    """Whether any trained matrix may multiply in less than BF16. LoRA's frozen FP8 matmuls do not count."""
    return spec.method == "full" and (spec.train.matmul != "bf16" or bool(spec.train.matmul_exceptions))


def matmul_format(names: Sequence[str], layers: int, train: TrainSpec) -> Matmul:
    """Return the format that a trained matrix multiplies in.

    `names` are its name in the checkpoint and then any in transformers. The whole model has `layers` layers.
    """
    matching = (matmul for key, matmul in train.matmul_exceptions.items() if _is_exception(key, names, layers))
    return next(matching, train.matmul)


def check_matmul_exceptions(matrices: Collection[Sequence[str]], layers: int, train: TrainSpec) -> None:
    """Refuse an exception that matches nothing. `matrices` has the names of all that could take a format."""
    if not matrices:
        raise SpecError(
            "train.matmul and train.matmul_exceptions act on the trained language model of Nemotron-H and the families "
            "that run packed, and this job has none. Use train.matmul=bf16, without exceptions."
        )
    for key in train.matmul_exceptions:
        if not any(_is_exception(key, names, layers) for names in matrices):
            valid = {"mtp" for names in matrices if _is_exception("mtp", names, layers)}
            valid |= {names[0].rpartition(".")[2] for names in matrices}
            raise SpecError(
                f"train.matmul_exceptions: {key!r} matches nothing that this job trains in low precision. "
                f"Valid entries: first:N, last:N, {', '.join(sorted(valid))}."
            )


def _is_exception(key: str, names: Sequence[str], layers: int) -> bool:
    in_mtp, number = ".mtp." in f".{names[0]}", re.search(r"\blayers\.(\d+)\.", names[0])
    end, _, count = key.partition(":")
    if not count:
        return in_mtp if key == "mtp" else any(f".{name}".endswith(f".{key}") for name in names)
    if in_mtp or not number:
        return False
    return int(number[1]) < int(count) if end == "first" else int(number[1]) >= layers - int(count)
