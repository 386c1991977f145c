"""Starting from the adapters of an earlier run, or from a PEFT or vLLM adapter folder."""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config.hub import read_json
from tunewright.config.spec import LoraSpec, Spec
from tunewright.data.dataset import may_be_chosen
from tunewright.data.videos import DEFAULT_FRAMES
from tunewright.distributed.parallelize import ParallelModel
from tunewright.errors import SpecError
from tunewright.models.base import LoraTarget
from tunewright.models.lora import MAGNITUDE, Factors, factor_names, factor_shapes, reset_magnitudes
from tunewright.runs.folder import Run, checkpoint_folder, choose_step, run_at, stored_spec
from tunewright.training.checkpoint import read_factors
from tunewright.weights.io import load_tensors
from tunewright.weights.loading import expert_name

UNAPPLIED = "unapplied_adapters.safetensors"
_UNSUPPORTED = ("rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "alora_invocation_tokens")
_EXPERT_MATRIX = re.compile(r"(.*\.experts\.\d+)\.(\w+)")
_UP_BESIDE = {"gate_proj": "up_proj", "w1": "w3"}  # an expert's gate projection, and its up projection
_FUSED_PATTERN = r".*\.gate_up_proj"  # PEFT doubles its rank and alpha when the targets name both gate_proj and up_proj
_PROMPT_KEYS = {"template", "prompt_template", "user_template", "system", "tools", "image_tokens", "image_processor"}
_log = logging.getLogger("tunewright")

Pair = tuple[Tensor, ...]  # A and B and, with DoRA, the magnitudes


@dataclass(frozen=True)
class InitialAdapters:
    """The adapters that `lora.init` names."""

    path: Path
    factors: dict[str, Pair]  # by whatever name their files use
    scale: float
    rank: int  # the largest
    stated_rank: int  # half of `rank` if experts' gate and up projections each have an adapter of this rank
    run: Run | None = None  # if they are a run's

    @property
    def dora(self) -> bool:
        return any(len(pair) > 2 for pair in self.factors.values())


def read_initial_adapters(spec: Spec) -> InitialAdapters:
    lora = spec.lora
    path = Path(lora.init or "").expanduser()
    run = run_at(path)
    if run.exists() and run.spec.method != "lora":
        raise SpecError(
            f"lora.init: {run.path} trained whole weights. Export it --to merged, and give that as --model."
        )
    if run.exists():
        step = choose_step(run, None) if path == run.path and run.saved_steps else 0
        folder = path if path != run.path else checkpoint_folder(run, step)
        if not folder.exists():
            raise SpecError(f"lora.init: {path} is not saved. The run's checkpoints: {run.saved_steps or 'none yet'}.")
        then, now = _prompt_settings(run.spec), _prompt_settings(spec)
        if changed := [f"data.{key}" for key in then if then[key] != now[key]]:
            _log.warning(f"{run.path} was trained with another {' and '.join(changed)} than this run has.")
        earlier = stored_spec(run).lora
        factors = {target.name: pair for target, pair in read_factors(folder, earlier.dora).items()}
        initial = InitialAdapters(path, factors, earlier.scale, earlier.rank, earlier.rank, run)
    elif (path / "adapter_config.json").exists():
        initial = _read_peft(path)
    else:
        raise SpecError(f"lora.init: {path} is neither a run, one of its checkpoints, nor a PEFT adapter's folder.")
    if (rank := initial.rank) != lora.rank:
        where = " on the experts' gate and up projections together" * (rank != initial.stated_rank)
        raise SpecError(f"lora.init: the adapters in {path} have rank {rank}{where}. Set lora.rank={rank}.")
    if initial.dora and not lora.dora:
        raise SpecError(f"lora.init: the adapters in {path} are DoRA's. Set lora.dora=true.")
    if lora.dora and any("experts" in name.split(".") for name in initial.factors):
        raise SpecError(
            f"lora.init: {path} has adapters on the routed experts, which DoRA cannot have. Set lora.dora=false, or "
            "export it --to merged and give that as --model."
        )
    return initial


def _prompt_settings(spec: Spec) -> dict[str, object]:
    """Return the settings that shape a prompt, without the arguments that each run chooses from its own rows."""
    arguments = {name: x for name, x in spec.data.template_args.items() if not may_be_chosen(name)}
    given = spec.data.model_dump(include=_PROMPT_KEYS)
    return given | {"template_args": arguments, "video_frames": spec.data.video_frames or DEFAULT_FRAMES}


def start_from(initial: InitialAdapters, parallel: ParallelModel, settings: LoraSpec) -> int:
    """Copy the adapters into the model, and return how many were filled. One with no place in it is an error."""
    left, filled = dict(initial.factors), 0
    for target in parallel.trainable.targets:
        if pair := _take(target, left, initial):
            a, b, *magnitude = _widened(pair, initial)
            pair = a, b * (initial.scale / settings.scale), *magnitude  # the same update under another alpha
            names = factor_names(target, settings.dora)
            for name, factor, shape in zip(names, pair, factor_shapes(target, settings), strict=False):
                whole = _fitted(factor, shape, target).expand(shape)
                if param := parallel.parameters.get(name):
                    param.shard.fill(param.parameter.detach(), whole.__getitem__)
            filled += 1
    if left:
        raise SpecError(
            f"lora.init: {len(left)} adapters in {initial.path} have no place in this run, such as {min(left)}. "
            "Check the model, and adapt the same layers (lora.targets, lora.experts, lora.tower, lora.projector, "
            "train.mtp_weight)."
        )
    if not initial.dora:
        reset_magnitudes(parallel.model)
    return filled


def read_adapter(path: Path, targets: Iterable[LoraTarget]) -> tuple[Factors, float]:
    """Read a PEFT or vLLM folder's factors and scale for generation, which has no use for the MTP block's."""
    stored = _read_peft(path)
    left, rank, factors = dict(stored.factors), stored.rank, {}
    for target in targets:
        if pair := _take(target, left, stored):
            pair = _widened(pair, stored)
            shared = all(factor.dim() < 3 or (factor == factor[0]).all() for factor in pair)
            settings = LoraSpec(rank=rank, dora=len(pair) > 2, experts="shared" if shared else "per_expert")
            fitted = (_fitted(x, shape, target) for x, shape in zip(pair, factor_shapes(target, settings), strict=True))
            factors[target] = tuple(x.contiguous().clone() for x in fitted)  # a view would keep every expert's copy
    if strays := [name for name in left if "mtp." not in name]:
        raise SpecError(f"{len(strays)} adapters in {path} have no place in its base model, such as {min(strays)}.")
    if not factors:
        raise SpecError(f"{path} holds no adapter.")
    return factors, stored.scale


def _read_peft(path: Path) -> InitialAdapters:
    config = read_json(path / "adapter_config.json")
    has_sizes = all(isinstance(config.get(key), int | float) for key in ("r", "lora_alpha"))
    if config.get("peft_type") != "LORA" or not has_sizes:
        raise SpecError(f"lora.init: {path} is not a LoRA adapter with `r` and `lora_alpha`.")
    doubled = ("rank_pattern", "alpha_pattern") if _doubles_fused_rank(config) else ()
    if unsupported := [key for key in _UNSUPPORTED if config.get(key) and key not in doubled]:
        raise SpecError(f"lora.init: the adapter in {path} uses {unsupported[0]}, which is not supported.")
    method = str(config.get("init_lora_weights"))
    if method.startswith(("pissa", "olora", "corda", "loftq", "lora_ga", "astra")):
        raise SpecError(f"lora.init: the adapter in {path} began as {method}, which changes the base.")
    tensors = load_tensors(path / "adapter_model.safetensors")
    tensors |= load_tensors(path / UNAPPLIED) if (path / UNAPPLIED).exists() else {}
    named = {key.removeprefix("base_model.model.").removesuffix(".weight"): x.float() for key, x in tensors.items()}
    modules = [key.removesuffix(".lora_A") for key in named if key.endswith(".lora_A") and f"{key[:-1]}B" in named]
    leaves = ("lora_A", "lora_B", MAGNITUDE) if (dora := config.get("use_dora")) else ("lora_A", "lora_B")
    for module in modules if dora else ():
        if named.get(f"{module}.{MAGNITUDE}", torch.empty(0, 0)).shape != named[f"{module}.lora_B"].shape[:1]:
            raise SpecError(f"lora.init: {path} has use_dora, but not a magnitude for each output of {module}.")
    factors = {module: tuple(named.pop(f"{module}.{leaf}") for leaf in leaves) for module in modules}
    if not all(factor.isfinite().all() for pair in factors.values() for factor in pair):
        raise SpecError(f"lora.init: the adapter in {path} is damaged: it holds values that are not finite.")
    if named:
        raise SpecError(f"lora.init: {path} holds {min(named)}, which is not half of a LoRA pair.")
    if (rank := int(config["r"])) < 1:
        raise SpecError(f"lora.init: the adapter in {path} has rank {rank}.")
    if not dora:
        fused = _with_fused_experts(factors, path).items()
        factors = {module: (a, b) for module, (a, b) in fused if a.any() or b.any()}  # zeros only fill a place
    two_as = any(module.endswith(".gate_up_proj") and len(a) == 2 * rank for module, (a, *_) in factors.items())
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return InitialAdapters(path, factors, scale, 2 * rank if doubled or two_as else rank, rank)


def _doubles_fused_rank(config: dict[str, Any]) -> bool:
    """Return whether the only patterns are PEFT's own for fused experts, which leave the scale as it is."""
    patterns = config.get("rank_pattern"), config.get("alpha_pattern")
    doubled = {_FUSED_PATTERN: 2 * config["r"]}, {_FUSED_PATTERN: 2 * config["lora_alpha"]}
    return patterns == doubled and not config.get("use_rslora")


def _with_fused_experts(factors: dict[str, Pair], path: Path) -> dict[str, Pair]:
    """Name each expert's adapters as transformers names its matrices, with one for the gate and up projections.

    If those two have different A's, that one has twice the rank, and its B is block-diagonal.
    """
    fused = dict(factors)
    for found in filter(None, map(_EXPERT_MATRIX.fullmatch, factors)):
        expert, leaf = found.groups()
        if leaf == "w2":
            fused[f"{expert}.down_proj"] = fused.pop(found[0])
        elif (up := f"{expert}.{_UP_BESIDE.get(leaf)}") in factors:
            (gate_a, gate_b), (up_a, up_b) = fused.pop(found[0]), fused.pop(up)
            if (gate_a.shape, gate_b.shape) != (up_a.shape, up_b.shape):
                raise SpecError(f"lora.init: the adapter in {path} is damaged: {found[0]} and {up} differ in shape.")
            if torch.equal(gate_a, up_a):
                fused[f"{expert}.gate_up_proj"] = gate_a, torch.cat([gate_b, up_b])
            else:
                fused[f"{expert}.gate_up_proj"] = torch.cat([gate_a, up_a]), torch.block_diag(gate_b, up_b)
    return fused


def _take(target: LoraTarget, left: dict[str, Pair], stored: InitialAdapters) -> Pair | None:
    """Remove this target's factors from `left`, whichever of the four ways they are stored."""
    if target.experts and stored.dora:
        return None
    if target.name in left:
        return left.pop(target.name)
    # Of the families with transposed experts, gpt-oss interleaves the rows of its gate and up projections.
    for stack in (target.name, *target.modules) if target.experts and not target.transposed else ():
        each = [expert_name(stack, expert) for expert in range(target.experts)]
        if all(name in left for name in each):
            a, b = map(torch.stack, zip(*(_widened(left.pop(name), stored) for name in each), strict=True))
            return a, b
    if target.experts and target.modules:  # PEFT's stacks, told apart by their shapes, the inner one first
        owner, (experts, outputs, inputs) = target.modules[0].rpartition(".")[0], target.shape
        for name, rank in product((f"{owner}.base_layer", owner), (stored.stated_rank, stored.rank)):
            if name in left and [x.shape for x in left[name]] == [(experts * rank, inputs), (outputs, rank * experts)]:
                a, b = left.pop(name)
                return a.view(experts, rank, inputs), b.view(outputs, rank, experts).permute(2, 0, 1)
    elif target.modules and all(module in left for module in target.modules):
        as_, *by_rows = zip(*map(left.pop, target.modules), strict=True)
        if not all(torch.equal(a, as_[0]) for a in as_):
            raise SpecError(f"lora.init: {target.name} takes one A, but the adapter has one for each of q, k and v.")
        return as_[0], *map(torch.cat, by_rows)
    return None


def _widened(pair: Pair, stored: InitialAdapters) -> Pair:
    """Give an adapter the largest rank and the same update. Its A is repeated, since zeros in both would not learn."""
    a, b, *magnitude = pair
    if stored.rank == stored.stated_rank or a.shape[-2] != stored.stated_rank:
        return pair
    return torch.cat([a, a], dim=-2), torch.cat([b, torch.zeros_like(b)], dim=-1), *magnitude


def _fitted(factor: Tensor, shape: tuple[int, ...], target: LoraTarget) -> Tensor:
    """Check a factor's shape. A shared one serves each expert, and experts' own can be shared only if all are equal."""
    if factor.shape[-2:] != shape[-2:] or (factor.dim() == 3 and len(factor) != target.experts):
        raise SpecError(f"lora.init: the adapter of {target.name} is for a model of another shape.")
    if factor.dim() <= len(shape):
        return factor
    if (factor != factor[0]).any():
        raise SpecError(f"lora.init: each expert of {target.name} has its own adapter. Set lora.experts=per_expert.")
    return factor[0]
