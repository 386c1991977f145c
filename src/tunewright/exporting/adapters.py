"""Adapter folders for PEFT and for vLLM. Both have PEFT's two files, but they name and lay out experts differently."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config.spec import Spec
from tunewright.models.base import LoraTarget
from tunewright.models.lora import Factors
from tunewright.models.registry import read_architecture
from tunewright.training.warm_start import UNAPPLIED
from tunewright.weights.io import TensorInfo, save_tensors, write_tensors
from tunewright.weights.loading import expert_name

_PARTS = {"mtp": "the MTP block", "tower": "the vision tower", "projector": "the projector"}

ADAPTER = "adapter_model.safetensors"
_MAMBA_FAMILIES = ("nemotron_h", "falcon_h1", "mamba", "mamba2", "falcon_mamba")  # as PEFT lists them

# A module's name, then A and B. Both are views, so an adapter that 512 experts share is not copied until it is written.
_Entry = tuple[str, Tensor, Tensor]


def write_peft(folder: Path, factors: Factors, spec: Spec, config: dict[str, Any]) -> list[str]:
    """Returns what the user must know."""
    applied = {site: pair for site, pair in factors.items() if site.modules}
    modules = [module for site in applied if not site.experts for module in site.modules]
    parameters = [site.modules[0] for site in applied if site.experts]
    entries = (entry for site, (a, b) in applied.items() for entry in _peft_entries(site, a, b, parameters))
    # A pattern, because PEFT shortens a long list of names to suffixes, which may match more than was trained.
    # But in transformers' MoE families it reduces a pattern to last parts, which reach the routed experts too.
    is_stock_moe = "expert" in json.dumps(config) and not read_architecture(config)
    targets = modules if is_stock_moe else "|".join(map(re.escape, modules))
    task = None if "vision_config" in config else "CAUSAL_LM"  # PEFT has no task for image-and-text models
    spec = spec.updated("lora.dropout=0") if parameters else spec  # PEFT refuses dropout on a stack of experts
    _write(folder, entries, spec, task_type=task, target_modules=targets or [], target_parameters=parameters or None)
    notes = _set_aside(folder, factors, applied, "transformers")
    if peft_refuses(factors, config):
        notes.append("PEFT refuses an adapter on Mamba's out_proj unless it is loaded as README.md shows.")
    return notes


def peft_refuses(factors: Factors, config: dict[str, Any]) -> bool:
    """It does so because a fused training kernel would skip the adapter. Inference does not use that kernel."""
    modules = (module for site in factors for module in site.modules)
    return config.get("model_type") in _MAMBA_FAMILIES and any(module.endswith(".out_proj") for module in modules)


def vllm_reads_peft(factors: Factors, config: dict[str, Any]) -> bool:
    """vLLM refuses stacked experts, and passes silently over a name that it does not know. It knows the checkpoint's
    names, and Nemotron-H's in transformers."""
    applied = [site for site in factors if site.modules]
    is_known = config.get("model_type") == "nemotron_h" or all(site.modules == (site.name,) for site in applied)
    return is_known and all(site.part == "language" and not site.experts for site in applied)


def write_vllm(folder: Path, factors: Factors, spec: Spec) -> list[str]:
    applied = {site: pair for site, pair in factors.items() if site.part == "language"}
    written = _with_both_projections(applied)
    entries = (entry for site, (a, b) in written.items() for entry in _vllm_entries(site, a, b))
    _write(
        folder,
        entries,
        spec,
        task_type="CAUSAL_LM",
        target_modules=sorted({site.name.rpartition(".")[2] for site in written}),
    )
    return _set_aside(folder, factors, applied, "vLLM")


def _with_both_projections(factors: Factors) -> Factors:
    """vLLM packs an expert's two projections together, so one that was not adapted gets factors of zero."""
    zeros = {}
    for site in (site for site in factors if site.experts):
        (stack, _, projection), (experts, outputs, inputs) = site.name.rpartition("."), site.shape
        name = f"{stack}.{'down_proj' if projection == 'up_proj' else 'up_proj'}"
        if all(other.name != name for other in factors):
            rank, other = factors[site][0].shape[-2], replace(site, name=name, shape=(experts, inputs, outputs))
            zeros[other] = torch.zeros(rank, outputs), torch.zeros(inputs, rank)
    return factors | zeros


def _peft_entries(site: LoraTarget, a: Tensor, b: Tensor, parameters: list[str]) -> Iterator[_Entry]:
    if not site.experts:
        yield from ((module, a, rows) for module, rows in zip(site.modules, b.chunk(len(site.modules)), strict=True))
        return
    # PEFT wraps the experts once for each projection, up first, so with both the up adapter is the inner one.
    experts, _, projection = site.modules[0].rpartition(".")
    inner = projection == "up_proj" and f"{experts}.down_proj" in parameters
    a, b = _for_each_expert(site, a, b)
    yield experts + (".base_layer" if inner else ""), a, b.permute(1, 2, 0)


def _vllm_entries(site: LoraTarget, a: Tensor, b: Tensor) -> Iterator[_Entry]:
    if not site.experts:
        yield site.name, a, b
        return
    for expert, (own_a, own_b) in enumerate(zip(*_for_each_expert(site, a, b), strict=True)):
        yield expert_name(site.name, expert), own_a, own_b


def _for_each_expert(site: LoraTarget, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.expand(site.experts, -1, -1), b.expand(site.experts, -1, -1)


def _write(folder: Path, entries: Iterable[_Entry], spec: Spec, **targets: Any) -> None:
    """PEFT stores a stack's A as [experts * rank, in] and its B as [out, rank * experts]."""
    dtype = torch.bfloat16 if spec.train.dtype == "bfloat16" else torch.float32  # as the factors were multiplied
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
    (folder / "adapter_config.json").write_text(json.dumps(config | targets, indent=2) + "\n")


def _set_aside(folder: Path, factors: Factors, applied: Factors, reader: str) -> list[str]:
    """No adapter is dropped: those that the reader cannot apply go into a file of their own, and are named."""
    rest = {site: pair for site, pair in factors.items() if site not in applied}
    if not rest:
        return []
    tensors = {f"{site.name}.lora_{k}": x for site, pair in rest.items() for k, x in zip("AB", pair, strict=True)}
    save_tensors(folder / UNAPPLIED, tensors)
    parts = {site.part for site in rest}
    effect = (
        "Answers do not depend on them." if parts == {"mtp"} else "Answers about images need an export --to merged."
    )
    named = " and ".join(_PARTS[part] for part in sorted(parts))
    return [f"{reader} cannot apply the {len(rest)} adapters of {named}; they are kept in {UNAPPLIED}. {effect}"]
