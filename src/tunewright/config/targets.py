"""Which matrices an entry of `lora.targets` names: in the checkpoint's words or in Megatron's, with or without `*`."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from tunewright.config.spec import LoraSpec
from tunewright.errors import SpecError

MEGATRON = "megatron:"  # before a target, so that its last part is matched against Megatron's names alone

_ATTENTION = dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), "linear_qkv") | {"o_proj": "linear_proj"}
_MLP = dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), "linear_fc1") | {"down_proj": "linear_fc2"}
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(.+)")


def matches(name: str, target: str) -> bool:
    """Whole parts at the end of a name."""
    names = (megatron_name(name),) if target.startswith(MEGATRON) else (name, megatron_name(name))
    if "*" not in (target := target.removeprefix(MEGATRON)):
        return any(f".{one}".endswith(f".{target}") for one in names)
    return any(fnmatchcase(f".model.{one}", f"*.{target}") for one in names)


def as_megatron_means(targets: Iterable[str] | None) -> tuple[str, ...] | None:
    """There `*_proj` does not reach `q_proj`, which is a part of `linear_qkv`. Only a wildcard within the last part
    means anything else than it does here."""

    def marked(target: str) -> str:
        leaf = target.rpartition(".")[2]
        return MEGATRON + target.removeprefix(MEGATRON) if "*" in leaf and leaf != "*" else target

    return None if targets is None else tuple(map(marked, targets))


def megatron_name(name: str) -> str:
    """Megatron fuses some matrices, so several may have the same name there."""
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
    """`parts` are those that the model has, and `experts` is whether the targets reach routed ones."""
    if lora.experts == "per_expert" and not experts:
        raise SpecError("lora.experts=per_expert, but the targets reach no routed experts that can be adapted.")
    for part, wanted in (("tower", lora.tower), ("projector", lora.projector)):
        if wanted and part not in parts:
            raise SpecError(f"lora.{part}=true, but this model has no vision {part}.")
