"""The models that a server has loaded."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from tunewright.config.spec import Spec
from tunewright.errors import RunError, SpecError
from tunewright.inference.engine import load_to_answer
from tunewright.models.base import Model
from tunewright.models.lora import Factors
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.plan.search import CPU_MICRO_BATCH_TOKENS
from tunewright.training import hardware
from tunewright.training.warm_start import read_adapter

_SHARE_BESIDE_TRAINING = 1 / 3  # of the memory that is free, since a job may not have reached its peak
_GPU_TOKENS = 8192  # the weights are packed if they would leave room for fewer

Version = tuple[Path, frozenset[tuple[str, int, int]]]


class NoRoom(RunError):
    """The model does not fit in the memory that is free now."""


def version_of(folder: Path) -> Version:
    """A model may be deleted, and another put in its place."""
    files = (file for file in folder.iterdir() if file.is_file())
    return folder, frozenset((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


@dataclass
class Loaded:
    model: Model
    weight_bytes: int
    token_bytes: int
    _adapters: dict[Path, tuple[Factors, float]] = field(default_factory=dict)  # the latest only

    def adapter(self, folder: Path | None) -> tuple[Factors, float]:
        if folder and folder not in self._adapters:
            self._adapters = {folder: read_adapter(folder, self.model.lora_targets())}
        return self._adapters[folder] if folder else ({}, 1.0)


class Shelf:
    """It keeps the last two if there is room, so that a base and a whole tuned model can be asked in turn."""

    def __init__(self, device: torch.device, beside_training: bool) -> None:
        self._device, self._beside_training = device, beside_training
        self._spec = Spec().updated({"train.mtp_weight": 0, "train.device": device.type, "train.recompute": "full"})
        self._dtype = hardware.choose_dtype(self._spec.train, device)
        self._loaded: dict[Version, Loaded] = {}  # the latest last
        self._spare_bytes = 0

    def get(self, version: Version) -> Loaded:
        loaded = self._loaded.pop(version) if version in self._loaded else self._load(version[0])
        self._loaded[version] = loaded
        return loaded

    def most_tokens(self, loaded: Loaded) -> int:
        return self._spare_bytes // loaded.token_bytes

    def _load(self, folder: Path) -> Loaded:
        model = open_model(folder, self._spec, self._device)
        size = model.weight_bytes(model.stored_format(), self._dtype)
        self._loaded = dict(list(self._loaded.items())[-1:])
        if self._loaded and 2 * size > self._room():
            self._loaded.clear()
        room = self._room()
        lack = f"its weights take {size / GIB:.1f} GiB, and {room / GIB:.1f} GiB"
        if self._beside_training:
            lack = f"Training holds every device, and the model does not fit beside it on the CPU: {lack} can be spared"
        else:
            lack = f"The model does not fit on the {hardware.describe(self._device)}: {lack} is free"
        on_cpu = self._device.type == "cpu"
        if on_cpu and size > room:  # packing them there would make answers too slow
            raise NoRoom(f"{lack}.")
        try:
            tokens = CPU_MICRO_BATCH_TOKENS if on_cpu else _GPU_TOKENS
            plan = load_to_answer(model, self._spec, self._device, self._dtype, room, tokens)
        except SpecError:
            raise NoRoom(f"{lack}, which leaves too little for a prompt.") from None
        self._spare_bytes = plan.spare_bytes(0)
        return Loaded(model.eval(), size, plan.token_bytes)

    def _room(self) -> int:
        free, held = hardware.free_bytes(self._device), sum(one.weight_bytes for one in self._loaded.values())
        return int(_SHARE_BESIDE_TRAINING * (free + held)) - held if self._beside_training else free
