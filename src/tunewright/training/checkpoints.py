"""What a checkpoint folder holds. `docs/runs.md` gives the format."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.distributed.held import local
from tunewright.distributed.placement import Placement
from tunewright.distributed.world import ALONE, World
from tunewright.errors import CheckError, ModelError, RunError
from tunewright.models.lora import Factors, factor_names
from tunewright.models.protocol import LoraTarget
from tunewright.runs import checksums
from tunewright.runs.folder import read_state
from tunewright.weights.pieces import Pieces, pieces_of

_ADAPTER, _WEIGHTS, _OPTIMIZER = "adapter", "weights", "optimizer"
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Snapshot:
    """One process's part of a checkpoint. The order of rows, the rate and the random state all follow from the step,
    so it is the only counter."""

    step: int
    files: dict[str, dict[str, Tensor]]  # by their stems
    state: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for pieces in self.files.values() for piece in pieces.values())

    def copy_to_host(self) -> "Snapshot":
        files = {stem: {k: x.to("cpu", copy=True) for k, x in pieces.items()} for stem, pieces in self.files.items()}
        return Snapshot(self.step, files, self.state)


def snapshot(
    step: int, placement: Placement, optimizer: torch.optim.Optimizer, progress: Mapping[str, Any]
) -> Snapshot:
    """It has views of the live tensors. Of those that several processes hold, only the first has them.

    `progress` is what else the loop needs to go on, which `restore` gives back.
    """
    files: dict[str, dict[str, Tensor]] = {_stem(placement): {}, _OPTIMIZER: {}}
    for name, held in placement.trained.items():
        tensors = [(_stem(placement), name, held.parameter)]
        tensors += [(_OPTIMIZER, f"{name}.{moment}", optimizer.state[held.parameter][moment]) for moment in _MOMENTS]
        for stem, key, tensor in tensors if held.first else ():
            if not local(tensor).isfinite().all():
                raise CheckError(
                    f"Step {step}: {key} is not finite after the update, so it was not saved. Lower train.lr."
                )
            files[stem].update(pieces_of(key, local(tensor), held.cut))
    files[_stem(placement)] |= {name: bias.parameter for name, bias in placement.biases.items() if bias.first}
    state = {"step": step, **progress, "sites": [asdict(site) for site in placement.learning.sites]}
    weights = [slot.name for slot in (*placement.learning.slots, *placement.learning.biases)]
    state |= {"weights": weights} if weights else {}
    return Snapshot(step, files, state)


def restore(
    folder: Path, placement: Placement, optimizer: torch.optim.Optimizer, on_each: Callable[[], None]
) -> dict[str, Any]:
    """From any layout's checkpoint, once `verify` has passed it. Returns its state. Anything missing is an error."""
    state, learning = read_state(folder), placement.learning
    names = [*(slot.name for slot in learning.slots), *(name for site in learning.sites for name in factor_names(site))]
    shapes = dict.fromkeys(names) | {name: held.cut.whole for name, held in placement.trained.items()}
    # Release 0.1.0 did not train a head that the config called tied. It begins now, from the base's.
    unsaved = set() if state["checksums"] else {slot.name for slot in learning.slots} - {*state["weights"]}
    shapes = {name: shape for name, shape in shapes.items() if name not in unsaved}
    values = _open(folder, _stem(placement), shapes | {slot.name: slot.shape for slot in learning.biases})
    for name, bias in placement.biases.items():
        bias.parameter.copy_(values.read(name))
    moments = _open(folder, _OPTIMIZER, {f"{name}.{m}": shape for name, shape in shapes.items() for m in _MOMENTS})
    for name, held in placement.trained.items():
        if name in unsaved:
            continue
        held.cut.fill(local(held.parameter), partial(values.read, name))
        kept = optimizer.state[held.parameter] = {moment: torch.zeros_like(held.parameter) for moment in _MOMENTS}
        for moment, tensor in kept.items():
            held.cut.fill(local(tensor), partial(moments.read, f"{name}.{moment}"))
        on_each()
        kept["step"] = torch.tensor(float(state["step"]), device=held.parameter.device)
    return state


def verify(folder: Path, world: World, stems: tuple[str, ...] = (_ADAPTER, _WEIGHTS, _OPTIMIZER)) -> None:
    """Compare the files of these kinds with their checksums. Each process reads its share of them."""
    files = [file for file in read_state(folder)["checksums"].items() if file[0].startswith(stems)]
    for name, checksum in files[world.rank :: world.size]:
        checksums.check_file(folder / name, checksum)


def read_factors(folder: Path) -> Factors:
    """Each site's A and B, with no need of the model."""
    verify(folder, ALONE, (_ADAPTER,))
    stored = read_state(folder)["sites"]
    sites = [LoraTarget(**site | {"modules": tuple(site["modules"]), "shape": tuple(site["shape"])}) for site in stored]
    values = _open(folder, _ADAPTER, {name: None for site in sites for name in factor_names(site)})
    factors = {site: (values.read(a), values.read(b)) for site in sites for a, b in [factor_names(site)]}
    if not all(factor.isfinite().all() for pair in factors.values() for factor in pair):  # where there is no checksum
        raise RunError(f"{folder / _ADAPTER}.safetensors is damaged: it holds values that are not finite.")
    return factors


def open_weights(folder: Path) -> Pieces:
    """Those that `method=full` trained."""
    verify(folder, ALONE, (_WEIGHTS,))
    return _open(folder, _WEIGHTS, dict.fromkeys(read_state(folder)["weights"]))


def _stem(placement: Placement) -> str:
    return _ADAPTER if placement.learning.sites else _WEIGHTS


def _open(folder: Path, stem: str, shapes: Mapping[str, tuple[int, ...] | None]) -> Pieces:
    try:
        pieces = Pieces(folder, stem)
    except ModelError as error:
        raise RunError(f"The checkpoint is not whole. {error}") from None
    for name in sorted(pieces.shapes.keys() | shapes.keys()):
        if name not in pieces.shapes or name not in shapes or shapes[name] not in (None, pieces.shapes[name]):
            path = folder / f"{stem}.safetensors"
            raise RunError(f"{path} does not match the run: {name} is missing, unknown or of another shape.")
    return pieces
