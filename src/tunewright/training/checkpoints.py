"""What a checkpoint folder holds. `docs/runs.md` gives the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.errors import CheckError, ModelError, RunError
from tunewright.models.lora import Adapters
from tunewright.models.protocol import Site
from tunewright.weights.files import load_tensors, save_tensors

Factors = dict[Site, tuple[Tensor, Tensor]]

_ADAPTER, _OPTIMIZER, _STATE = "adapter.safetensors", "optimizer.safetensors", "state.json"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def save(folder: Path, step: int, adapters: Adapters, optimizer: torch.optim.Optimizer, unproven: set[str]) -> None:
    """The order of rows, the rate and the random state all follow from the step, so it is the only counter."""
    factors = _named(adapters)
    moments = {f"{name}.{moment}": optimizer.state[x][moment] for name, x in factors.items() for moment in _MOMENTS}
    for name, tensor in (factors | moments).items():
        if not tensor.isfinite().all():
            raise CheckError(
                f"Step {step}: {name} is not finite after the update, so it was not saved. Lower train.lr."
            )
    save_tensors(folder / _ADAPTER, factors)
    save_tensors(folder / _OPTIMIZER, moments)
    state = {"step": step, "unproven": sorted(unproven), "sites": [asdict(site) for site in adapters]}
    (folder / _STATE).write_text(json.dumps(state) + "\n")


def restore(folder: Path, adapters: Adapters, optimizer: torch.optim.Optimizer) -> set[str]:
    """Returns the adapters whose gradient is still unproven. Anything missing is an error."""
    state, factors = _read_state(folder), _named(adapters)
    values = _read(folder / _ADAPTER, {name: x.shape for name, x in factors.items()})
    moments = _read(folder / _OPTIMIZER, {f"{name}.{m}": x.shape for name, x in factors.items() for m in _MOMENTS})
    for name, factor in factors.items():
        factor.detach().copy_(values[name])
        optimizer.state[factor] = {moment: moments[f"{name}.{moment}"].to(factor.device) for moment in _MOMENTS}
        optimizer.state[factor]["step"] = torch.tensor(float(state["step"]), device=factor.device)
    return set(state["unproven"])


def read_factors(folder: Path) -> Factors:
    """Each site's A and B, with no need of the model."""
    stored = _read_state(folder)["sites"]
    sites = [Site(**site | {"modules": tuple(site["modules"]), "shape": tuple(site["shape"])}) for site in stored]
    values = _read(folder / _ADAPTER, {f"{site.name}.lora_{factor}": None for site in sites for factor in "AB"})
    return {site: (values[f"{site.name}.lora_A"], values[f"{site.name}.lora_B"]) for site in sites}


def _named(adapters: Adapters) -> dict[str, Tensor]:
    pairs = ((site.name, {"A": adapter.a, "B": adapter.b}) for site, adapter in adapters.items())
    return {f"{name}.lora_{letter}": factor for name, pair in pairs for letter, factor in pair.items()}


def _read_state(folder: Path) -> dict[str, Any]:
    try:
        state = json.loads((folder / _STATE).read_bytes())
        return {key: state[key] for key in ("step", "unproven", "sites")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{folder / _STATE} is missing or damaged: {error}.") from None


def _read(path: Path, shapes: Mapping[str, torch.Size | None]) -> dict[str, Tensor]:
    try:
        tensors = load_tensors(path)
    except ModelError as error:
        raise RunError(f"The checkpoint is not whole. {error}") from None
    for name in sorted(tensors.keys() | shapes.keys()):
        if name not in tensors or name not in shapes or shapes[name] not in (None, tensors[name].shape):
            raise RunError(f"{path} does not match the run: {name} is missing, unknown or of another shape.")
    return tensors
