"""Writing adapters for PEFT and for vLLM. Both use PEFT's two files, but they name and lay out experts differently."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config.spec import Spec
from tunewright.models.lora import Factors
from tunewright.models.registry import find_family
from tunewright.training.warm_start import UNAPPLIED
from tunewright.weights.io import TensorInfo, save_tensors, write_json, write_tensors
from tunewright.weights.loading import expert_name

ADAPTER = "adapter_model.safetensors"

_PARTS = {"mtp": "the MTP block", "tower": "the vision encoder", "projector": "the projector"}
_MAMBA_FAMILIES = ("nemotron_h", "falcon_h1", "mamba", "mamba2", "falcon_mamba")  # as PEFT lists them

# A module's name, then A and B. Both are views, so an adapter that 512 experts share is not copied until it is written.
_Entry = tuple[str, Tensor, Tensor]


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
    entries = _peft_entries(applied, parameters)
    _write(folder, entries, spec, task_type=task, target_modules=to_adapt or [], target_parameters=parameters or None)
    notes = _save_unapplied(folder, factors, applied, "transformers")
    if peft_refuses(factors, config):
        notes.append("PEFT refuses an adapter on Mamba's out_proj unless it is loaded as README.md shows.")
    return notes


def write_vllm(folder: Path, factors: Factors, spec: Spec) -> list[str]:
    """Write an adapter in vLLM's layout, and return notes for the user."""
    applied = applied_by("vllm", factors)
    written = _with_both_projections(applied)
    names = sorted({target.name.rpartition(".")[2] for target in written})
    _write(folder, by_stored_name(written), spec, task_type="CAUSAL_LM", target_modules=names)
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


def vllm_reads_peft(factors: Factors, config: dict[str, Any]) -> bool:
    """Return whether vLLM can use PEFT's layout. It refuses stacked experts, and silently ignores unknown names."""
    applied = [target for target in factors if target.modules]
    same_names = all(target.modules == (target.name,) for target in applied)
    knows_names = same_names or config.get("model_type") == "nemotron_h"  # for it, vLLM knows transformers' names too
    return knows_names and all(target.part == "language" and not target.experts for target in applied)


def _with_both_projections(factors: Factors) -> Factors:
    """Add zero factors for an expert projection that has no adapter, since vLLM needs both of an expert's two."""
    zeros = {}
    for target, pair in factors.items():
        stack, _, projection = target.name.rpartition(".")
        name = f"{stack}.down_proj" if projection == "up_proj" else f"{stack}.up_proj"
        if target.experts and all(other.name != name for other in factors):
            experts, outputs, inputs = target.shape
            rank = pair[0].shape[-2]
            other = replace(target, name=name, shape=(experts, inputs, outputs))
            zeros[other] = torch.zeros(rank, outputs), torch.zeros(inputs, rank)
    return factors | zeros


def _peft_entries(factors: Factors, parameters: list[str]) -> Iterator[_Entry]:
    for target, (a, b) in factors.items():
        if not target.experts:
            for module, rows in zip(target.modules, b.chunk(len(target.modules)), strict=True):
                yield module, a, rows
            continue
        module, _, projection = target.modules[0].rpartition(".")
        if projection == "up_proj" and f"{module}.down_proj" in parameters:
            module += ".base_layer"  # PEFT wraps the experts once per projection, so the up adapter is nested
        yield module, a.expand(target.experts, -1, -1), b.expand(target.experts, -1, -1).permute(1, 2, 0)


def by_stored_name(factors: Factors) -> Iterator[_Entry]:
    """Yield the factors of each matrix under the checkpoint's name for it, with every expert on its own."""
    for target, (a, b) in factors.items():
        if not target.experts:
            yield target.name, a, b
        for expert in range(target.experts):
            own = (a[expert], b[expert]) if a.dim() == 3 else (a, b)
            yield expert_name(target.name, expert), *own


def _write(folder: Path, entries: Iterable[_Entry], spec: Spec, **options: Any) -> None:
    """Write PEFT's two files. A stack of experts has A as [experts * rank, in] and B as [out, rank * experts]."""
    dtype = torch.bfloat16 if spec.train.dtype == "bfloat16" else torch.float32  # as in training's matmuls
    views, infos = {}, {}
    for module, a, b in entries:
        for letter, factor, shape in (("A", a, (a[..., 0].numel(), a.shape[-1])), ("B", b, (len(b), b[0].numel()))):
            name = f"base_model.model.{module}.lora_{letter}.weight"
            views[name], infos[name] = factor, TensorInfo(shape, dtype)
    write_tensors(folder / ADAPTER, infos, lambda name: views[name].reshape(infos[name].shape))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": spec.model.path,
        "revision": spec.model.revision,
        "r": spec.lora.rank,
        "lora_alpha": int(spec.lora.alpha) if spec.lora.alpha.is_integer() else spec.lora.alpha,
        "lora_dropout": spec.lora.dropout,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config | options)


def _save_unapplied(folder: Path, factors: Factors, applied: Factors, reader: str) -> list[str]:
    """Save the adapters that PEFT or vLLM cannot apply in a separate file, and return a note about them."""
    rest = {target: pair for target, pair in factors.items() if target not in applied}
    if not rest:
        return []
    tensors = {f"{target.name}.lora_{k}": x for target, pair in rest.items() for k, x in zip("AB", pair, strict=True)}
    save_tensors(folder / UNAPPLIED, tensors)
    parts = {target.part for target in rest}
    effect = "Answers do not depend on them." if parts == {"mtp"} else "For images, export --to merged."
    named = " and ".join(_PARTS[part] for part in sorted(parts))
    return [f"{reader} cannot apply the {len(rest)} adapters of {named}; they are kept in {UNAPPLIED}. {effect}"]
