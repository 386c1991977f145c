"""The chat worker's loaded models."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tunewright.config.spec import Spec
from tunewright.errors import RunError, SpecError
from tunewright.inference.engine import load_to_answer
from tunewright.inference.trained import is_merged
from tunewright.models import lora
from tunewright.models.base import Model
from tunewright.models.generation import Request, Scheduler
from tunewright.models.registry import open_model
from tunewright.plan.memory import GIB
from tunewright.plan.search import CPU_MICRO_BATCH_TOKENS
from tunewright.training import hardware
from tunewright.training.warm_start import read_adapter

_SHARE_BESIDE_TRAINING = 1 / 3  # of the memory that is free, since a job may not have reached its peak
_GPU_TOKENS = 8192  # the weights are quantized if they would leave room for fewer
_MOST_SEQUENCES = 64  # in a batch
ModelVersion = tuple[Path, frozenset[tuple[str, int, int]]]


class InsufficientMemory(RunError):
    """The model does not fit in the memory that is free now."""


def version_of(folder: Path) -> ModelVersion:
    """Identify a folder by its files' sizes and times, since a model may be deleted and another put in its place."""
    files = (file for file in folder.iterdir() if file.is_file())
    return folder, frozenset((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


@dataclass
class LoadedModel:
    model: Model
    weight_bytes: int
    token_bytes: int
    _adapter: Path | None = None  # the folder of the one that is attached

    def attach(self, folder: Path) -> None:
        """Attach an adapter in place of any other. It stays, since a request for the base can do without it."""
        if folder != self._adapter:
            factors, scale = read_adapter(folder, self.model.lora_targets())
            self._adapter = None
            lora.detach(self.model)
            lora.attach(self.model, factors, scale)
            self._adapter = folder


class ModelCache:
    """Keeps the last two models loaded if they fit, so that a base and a fully tuned model can be asked in turn."""

    def __init__(self, device: torch.device, beside_training: bool) -> None:
        self._device, self._beside_training = device, beside_training
        self._spec = Spec().updated({"train.mtp_weight": 0, "train.device": device.type, "train.recompute": "full"})
        self._dtype = hardware.choose_dtype(self._spec.train, device)
        self._loaded: dict[ModelVersion, LoadedModel] = {}  # the latest last
        self._spare_bytes = 0

    def get(self, version: ModelVersion) -> LoadedModel:
        loaded = self._loaded.pop(version) if version in self._loaded else self._load(version[0])
        self._loaded[version] = loaded
        return loaded

    def max_tokens(self, loaded: LoadedModel) -> int:
        """Return how many tokens of prompt and answer fit in the remaining memory."""
        return self._spare_bytes // loaded.token_bytes

    def scheduler(self, loaded: LoadedModel, poll: Callable[[], Request | None]) -> Scheduler:
        return loaded.model.scheduler(poll, _MOST_SEQUENCES, self._spare_bytes, loaded.token_bytes)

    def _load(self, folder: Path) -> LoadedModel:
        model = open_model(folder, self._spec, self._device)
        size = model.weight_bytes(model.stored_format(), self._dtype)
        self._loaded = dict(list(self._loaded.items())[-1:])
        if self._loaded and 2 * size > self._usable_bytes():
            self._loaded.clear()
        room = self._usable_bytes()
        lack = f"its weights take {size / GIB:.1f} GiB, and {room / GIB:.1f} GiB"
        if self._beside_training:
            lack = f"Training holds every device, and the model does not fit beside it on the CPU: {lack} can be spared"
        else:
            lack = f"The model does not fit on the {hardware.describe(self._device)}: {lack} is free"
        on_cpu = self._device.type == "cpu"
        if on_cpu and size > room:  # quantizing them there would make answers too slow
            raise InsufficientMemory(f"{lack}.")
        try:
            tokens = CPU_MICRO_BATCH_TOKENS if on_cpu else _GPU_TOKENS
            spec = self._spec.updated("model.weights=bf16") if is_merged(folder, model) else self._spec
            plan = load_to_answer(model, spec, self._device, self._dtype, room, tokens)
        except SpecError:
            raise InsufficientMemory(f"{lack}, which leaves too little for a prompt.") from None
        self._spare_bytes = plan.spare_bytes(0)
        cached = model.cache_bytes(self._dtype, 2) - model.cache_bytes(self._dtype, 1)  # for each further token
        return LoadedModel(model.eval(), size, max(plan.token_bytes, cached))

    def _usable_bytes(self) -> int:
        free, held = hardware.free_bytes(self._device), sum(one.weight_bytes for one in self._loaded.values())
        return int(_SHARE_BESIDE_TRAINING * (free + held)) - held if self._beside_training else free
