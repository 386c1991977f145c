"""Writing adapters for PEFT and for vLLM. Both use PEFT's two files, but most families' experts differ between them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tunewright.config.spec import Spec
from tunewright.errors import SpecError
from tunewright.models.base import LoraTarget
from tunewright.models.lora import MAGNITUDE, Factors, factor_names
from tunewright.models.registry import find_family
from tunewright.training.warm_start import UNAPPLIED
from tunewright.weights.io import TensorInfo, save_tensors, write_json, write_tensors
from tunewright.weights.loading import expert_name

ADAPTER = "adapter_model.safetensors"

_PARTS = {"mtp": "the MTP block", "tower": "the vision encoder", "projector": "the projector"}
_MAMBA_FAMILIES = ("nemotron_h", "falcon_h1", "mamba", "mamba2", "falcon_mamba")  # as PEFT lists them

# How vLLM reads the adapters of routed experts in the families that transformers runs. It ignores some wrong names
# with no error, so a family is listed only if `make test-vllm` covers it.
VLLM_STACKED = ("gemma4", "gemma4_text", "gpt_oss", "qwen3_5_moe", "qwen3_vl_moe")  # in PEFT's own layout
VLLM_AS_STORED = ("lfm2_moe", "minimax_m2", "mixtral")  # each expert's matrices, by their names in the checkpoint
VLLM_SPLIT = (  # each expert's gate_proj, up_proj and down_proj, whatever the checkpoint calls them
    "deepseek_v2",
    "deepseek_v3",
    "dots1",
    "ernie4_5_moe",
    "exaone_moe",
    "glm4_moe",
    "glm4_moe_lite",
    "granitemoe",
    "granitemoe_swa",
    "granitemoeshared",
    "hunyuan_v1_moe",
    "laguna",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
)
_SPLIT_NAMES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# How a checkpoint names an expert's other matrices, given how it names some.
_OTHER_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {("w1", "w3"): ("w2",), ("gate_proj", "up_proj"): ("down_proj",)}
_OTHER_NAMES |= {down: up for up, down in _OTHER_NAMES.items()}

# A module's name and its factors. They are views, so an adapter that 512 experts share is copied only as it is written.
_Entry = tuple[str, tuple[Tensor, ...]]


def write_peft(folder: Path, factors: Factors, spec: Spec, config: dict[str, Any]) -> list[str]:
    """Write an adapter in PEFT's layout, and return notes for the user."""
    applied = applied_by("peft", factors)
    modules = [module for target in applied if not target.experts for module in target.modules]
    parameters = [target.modules[0] for target in applied if target.experts]
    # Use a pattern, because PEFT shortens a long list of names to suffixes, which may match more than was trained.
    to_adapt = "|".join(map(re.escape, modules)) if find_family(config).peft_takes_pattern else modules
    task = None if "vision_config" in config else "CAUSAL_LM"  # PEFT has no task for image-and-text models
    if parameters:  # PEFT refuses dropout on a stack of experts
        spec = spec.updated("lora.dropout=0")
    entries = _peft_entries(applied, config)
    _write(folder, entries, spec, task_type=task, target_modules=to_adapt or [], target_parameters=parameters or None)
    notes = _save_unapplied(folder, factors, applied, "transformers")
    if peft_refuses(factors, config):
        notes.append("PEFT refuses an adapter on Mamba's out_proj unless it is loaded as README.md shows.")
    return notes


def write_vllm(folder: Path, factors: Factors, spec: Spec, config: dict[str, Any]) -> list[str]:
    """Write an adapter in vLLM's layout, and return notes for the user."""
    applied, family = applied_by("vllm", factors), config.get("model_type", "")
    if not vllm_takes_experts(applied, config):
        raise SpecError(
            f"vLLM is not known to apply adapters to the experts of this {family} checkpoint. "
            "Export --to merged, or train with lora.experts=none."
        )
    written = _with_both_projections({_as_in_vllm(target, family): pair for target, pair in applied.items()})
    stacks = {target: pair for target, pair in written.items() if target.stacked}
    entries = [*by_stored_name(written), *_peft_entries(stacks, config)]
    names = sorted({name.removesuffix(".base_layer").rpartition(".")[2] for name, _ in entries})
    _write(folder, entries, spec, task_type="CAUSAL_LM", target_modules=names)
    return _save_unapplied(folder, factors, applied, "vLLM")


def applied_by(reader: str, factors: Factors) -> Factors:
    """Return the adapters that "peft" or "vllm" applies."""
    return {t: pair for t, pair in factors.items() if (t.modules if reader == "peft" else t.part == "language")}


def peft_refuses(factors: Factors, config: dict[str, Any]) -> bool:
    """Return whether PEFT refuses to load these adapters because one is on Mamba's `out_proj`.

    Its reason is that a fused training kernel would skip that adapter, but inference does not use the kernel.
    """
    modules = (module for target in factors for module in target.modules)
    return config.get("model_type") in _MAMBA_FAMILIES and any(module.endswith(".out_proj") for module in modules)


def vllm_takes_experts(factors: Factors, config: dict[str, Any]) -> bool:
    """Return whether vLLM applies these adapters' experts, if there are any, in some layout."""
    family = config.get("model_type")
    return all(
        family in (*VLLM_STACKED, *VLLM_SPLIT) or (family in VLLM_AS_STORED and not target.stacked)
        for target in factors
        if target.is_transformers_stack
    )


def vllm_reads_peft(factors: Factors, config: dict[str, Any]) -> bool:
    """Return whether vLLM can use PEFT's layout. It refuses most stacks of experts, and ignores unknown names."""
    family, applied = config.get("model_type"), [target for target in factors if target.modules]
    same_names = all(target.experts or target.modules == (target.name,) for target in applied)
    knows_names = same_names or family == "nemotron_h"  # for it, vLLM knows transformers' names too
    projections = Counter(target.modules[0].rpartition(".")[0] for target in applied if target.experts)
    reads_stacks = all(family in VLLM_STACKED and count == 2 for count in projections.values())
    return knows_names and reads_stacks and all(target.part == "language" for target in applied)


def _as_in_vllm(target: LoraTarget, family: str) -> LoraTarget:
    """Describe a stack of experts as if the checkpoint held it in the way that vLLM reads its adapter."""
    if not target.is_transformers_stack or family in VLLM_AS_STORED:
        return target
    (name,), stacked = target.modules, family in VLLM_STACKED
    leaves = () if stacked else _SPLIT_NAMES[name.rpartition(".")[2]]
    return replace(target, name=name, stacked=stacked, stored_as=leaves)


def _with_both_projections(factors: Factors) -> Factors:
    """Add zero factors for an expert projection that has no adapter, since vLLM needs both of an expert's two."""
    zeros, names = Factors(), {target.name for target in factors}
    for target, (a, _) in factors.items():
        if target.experts and (other := _other_projection(target)).name not in names:
            (_, outputs, inputs), rank = other.shape, a.shape[-2]
            zeros[other] = torch.zeros(rank, inputs), torch.zeros(outputs, rank)
    return factors | zeros


def _other_projection(target: LoraTarget) -> LoraTarget:
    """Return the same experts' down projection for their up projection, and the reverse."""
    experts, outputs, inputs = target.shape
    # Each family of transformers that vLLM takes has a gate, and Nemotron-H has none.
    up, halves = ("gate_up_proj", 2) if target.is_transformers_stack else ("up_proj", 1)
    if target.name.endswith(".down_proj"):
        leaf, shape = up, (experts, halves * inputs, outputs)
    else:
        leaf, shape = "down_proj", (experts, inputs, outputs // halves)
    name, *modules = (f"{one.rpartition('.')[0]}.{leaf}" for one in (target.name, *target.modules))
    return replace(
        target, name=name, modules=tuple(modules), shape=shape, stored_as=_OTHER_NAMES.get(target.stored_as, ())
    )


def _peft_key(target: LoraTarget, module: str, config: dict[str, Any]) -> str:
    """Return the name under which PEFT finds a module's factors.

    PEFT applies transformers' renaming of checkpoints to an adapter's names. In a few families, such as Laguna, that
    garbles a name that is already right, and only the checkpoint's own name comes out as the module's.
    """
    rules = get_checkpoint_conversion_mapping(config.get("model_type")) or []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    wanted, stored = (f"base_model.model.{name}.lora_A.weight" for name in (module, target.name))
    if wanted.endswith(rename_source_key(wanted, renamings, [])[0]):  # PEFT undoes the removal of a prefix
        return module
    if rename_source_key(stored, renamings, [])[0] == wanted:
        return target.name
    raise SpecError(f"PEFT would rename the adapter of {module}, and then leave it out. Export --to merged.")


def _peft_entries(factors: Factors, config: dict[str, Any]) -> Iterator[_Entry]:
    """Yield the factors by PEFT's names. It lays a stack's out alike whether or not the experts are transposed."""
    parameters = {target.modules[0] for target in factors if target.experts}
    for target, (a, b, *magnitude) in factors.items():
        if not target.experts:
            parts = zip(*(x.chunk(len(target.modules)) for x in (b, *magnitude)), strict=True)
            for module, rows in zip(target.modules, parts, strict=True):
                yield _peft_key(target, module, config), (a, *rows)
            continue
        module, _, projection = target.modules[0].rpartition(".")
        if projection != "down_proj" and f"{module}.down_proj" in parameters:
            module += ".base_layer"  # PEFT wraps the experts once per projection, so the up adapter is nested
        yield module, (a.expand(target.experts, -1, -1), b.expand(target.experts, -1, -1).permute(1, 2, 0))


def by_stored_name(factors: Factors) -> Iterator[_Entry]:
    """Yield the factors for each matrix of the checkpoint, by name. A `stacked` target has no such matrices."""
    for target, (a, b, *magnitude) in factors.items():
        if not target.experts:
            yield target.name, (a, b, *magnitude)
        parent, _, leaf = target.name.rpartition(".")
        leaves = target.stored_as or (leaf,)
        for expert in range(0 if target.stacked else target.experts):
            own_a, own_b = (a[expert], b[expert]) if a.dim() == 3 else (a, b)
            for stored, rows in zip(leaves, own_b.chunk(len(leaves)), strict=True):
                yield expert_name(f"{parent}.{stored}", expert), (own_a, rows)


def _write(folder: Path, entries: Iterable[_Entry], spec: Spec, **options: Any) -> None:
    """Write PEFT's two files. A stack of experts has A as [experts * rank, in] and B as [out, rank * experts]."""
    dtype = torch.bfloat16 if spec.train.dtype == "bfloat16" else torch.float32  # as in training's matmuls
    views, infos = {}, {}
    for module, (a, b, *magnitude) in entries:
        for letter, factor, shape in (("A", a, (a[..., 0].numel(), a.shape[-1])), ("B", b, (len(b), b[0].numel()))):
            name = f"base_model.model.{module}.lora_{letter}.weight"
            views[name], infos[name] = factor, TensorInfo(shape, dtype)
        if magnitude:  # BF16 would round away most of what it has learned
            name = f"base_model.model.{module}.{MAGNITUDE}"
            views[name], infos[name] = magnitude[0], TensorInfo((len(b),), torch.float32)
    write_tensors(folder / ADAPTER, infos, lambda name: views[name].reshape(infos[name].shape))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": spec.model.path,
        "revision": spec.model.revision,
        "r": spec.lora.rank,
        "lora_alpha": int(spec.lora.alpha) if spec.lora.alpha.is_integer() else spec.lora.alpha,
        "lora_dropout": spec.lora.dropout,
        "use_dora": spec.lora.dora,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config | options)


def _save_unapplied(folder: Path, factors: Factors, applied: Factors, reader: str) -> list[str]:
    """Save the adapters that PEFT or vLLM cannot apply in a separate file, and return a note about them."""
    rest = {target: pair for target, pair in factors.items() if target not in applied}
    if not rest:
        return []
    named = (zip(factor_names(target, dora=len(own) > 2), own, strict=True) for target, own in rest.items())
    save_tensors(folder / UNAPPLIED, {name: x for pairs in named for name, x in pairs})
    parts = {target.part for target in rest}
    effect = "Answers do not depend on them." if parts == {"mtp"} else "For images, export --to merged."
    listed = " and ".join(_PARTS[part] for part in sorted(parts))
    return [f"{reader} cannot apply the {len(rest)} adapters of {listed}; they are kept in {UNAPPLIED}. {effect}"]
