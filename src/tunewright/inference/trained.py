"""A checkpoint of a run, opened for generation or export, with checks that its base model has not changed."""

import hashlib
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data.chat_template import USE_PROMPT_TEMPLATE
from tunewright.data.encoder import Encoder
from tunewright.errors import ModelError, RunError
from tunewright.models import lora
from tunewright.models.base import Model
from tunewright.models.lora import Factors
from tunewright.models.registry import open_model
from tunewright.runs.folder import STYLES, Run, Step, Verdict, checkpoint_folder, choose_step, read_inputs, stored_spec
from tunewright.training import hardware, identity
from tunewright.training.checkpoint import open_weights, read_factors
from tunewright.training.samples import is_from_first_release, probe_prompt, training_styles
from tunewright.weights.io import Checkpoint, ShardedCheckpoint, TensorInfo, WeightSource, write_json
from tunewright.weights.matrix import Region

_ROW_SETTINGS = "tunewright.json"  # every merged model has one, and so does an adapter for a vision model
_ROW_KEYS = {"columns", "user_template", "completion_template", "tools"}
_MEDIA_KEYS = {"image_processor", "image_tokens", "video_frames"}
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class TrainedRun:
    """The settings of a run, and the adapters or weights of one of its checkpoints."""

    run: Run
    spec: Spec  # with the run's own chat template, and the present location of its base
    step: int
    styles: list[str]  # the answer styles that it was trained on, such as "with_reasoning"
    factors: Factors  # with `method=lora`
    weights: ShardedCheckpoint | None  # with `method=full`
    may_be_quantized: bool = False  # whether a quantized release may stand in for the base

    @classmethod
    def open(
        cls, run: Run, step: Step = None, base: str | Path | None = None, *, may_be_quantized: bool = False
    ) -> "TrainedRun":
        """Open a checkpoint, and verify its files and settings. The base is verified when it is first used."""
        spec = identity.with_own_template(stored_spec(run), run)
        step = choose_step(run, step)
        if base is not None and str(base) != spec.model.path:
            spec = spec.updated({"model.path": base, "model.revision": None})
        folder, is_full = checkpoint_folder(run, step), spec.method == "full"
        factors, weights = ({}, open_weights(folder)) if is_full else (read_factors(folder, spec.lora.dora), None)
        if (verdict := Verdict.of(run, step)) and not verdict.helped:
            _log.warning(verdict.text)
        spec, styles = _infer_styles(run, spec) if is_from_first_release(run) else (spec, read_inputs(run)[STYLES])
        return cls(run, spec, step, styles, factors, weights, may_be_quantized and base is not None and not is_full)

    @property
    def device(self) -> torch.device:
        """Where to work with it. A run that trained on a GPU may still be used without one."""
        return hardware.choose_device("cpu" if self.spec.train.device == "cpu" else "auto")

    def locate(self, *, weights: bool) -> Path:
        """Return the base model's folder, downloading it if necessary."""
        try:
            return hub.locate(self.spec.model, weights=weights)
        except ModelError as error:
            raise ModelError(f"{error} If the base of {self.run.path} has moved, name it with --model.") from None

    @cached_property
    def encoder(self) -> Encoder:
        """The run's encoder. It is an error if the tokenizer has changed since training."""
        encoder = Encoder(folder := self.locate(weights=False), self.spec.data)
        fingerprints = identity.tokenizer_fingerprints(folder, encoder)
        if self.on_quantized_release:  # other software wrote its tokenizer files
            del fingerprints["tokenizer"]
        identity.check_unchanged(self.run, fingerprints)
        return encoder

    @cached_property
    def on_quantized_release(self) -> bool:
        """Whether the model that was named is a quantized release of the base. Any other quantized model is refused."""
        if not (self.may_be_quantized and self.spec.model.init == "checkpoint"):
            return False
        source = Checkpoint(folder := self.locate(weights=True))
        if not source.quantized or source.fingerprint() == read_inputs(self.run)["weights"]:
            return False
        identity.check_unchanged(self.run, {"processor": identity.config_fingerprints(folder)["processor"]})
        refusal = f"{folder} is not a quantized release of the base of {self.run.path}"
        if not identity.has_base_shapes(self.run, source):
            raise RunError(f"{refusal}: its layers have other names or shapes.")
        if name := identity.unlike_base(self.run, source):
            raise RunError(f"{refusal}: its {name} differs.")
        _log.warning(
            f"{self.spec.model.path} is a quantized release of the run's base, so answers may differ a little."
        )
        return True

    def base(self, device: torch.device) -> tuple[Path, Model]:
        """Check that the base is unchanged. Return its folder, and the model without its weights or MTP block."""
        folder = self.locate(weights=True)
        model = open_model(folder, self.spec.updated("train.mtp_weight=0"), device)
        if not self.on_quantized_release:
            identity.check_unchanged(self.run, identity.base_fingerprints(folder, model.source))
            return folder, model
        adapted = {(target.name, target.shape) for target in self.factors if target.part != "mtp"}
        if missing := adapted - {(target.name, target.shape) for target in model.lora_targets()}:
            raise RunError(f"{folder} is not a release of the base of {self.run.path}: it lacks {min(missing)[0]}.")
        return folder, model

    def check_base(self) -> Path:
        """Check that the base is unchanged without opening the model, and return its folder.

        A commit on the hub cannot change, so its weights are not downloaded.
        """
        model = self.spec.model
        has_weights = model.init == "checkpoint" and not (model.revision and not Path(model.path).is_dir())
        folder = self.locate(weights=has_weights)
        fingerprints = identity.base_fingerprints(folder, Checkpoint(folder) if has_weights else None)
        identity.check_unchanged(self.run, fingerprints)
        return folder

    def apply(self, base: Model) -> None:
        """Turn the loaded base into the trained model. With `method=full`, the base must not be quantized."""
        factors = {target: pair for target, pair in self.factors.items() if target.part != "mtp"}
        lora.attach(base, factors, self.spec.lora.scale)
        for weight in base.weight_specs():
            if self.weights and weight.name in self.weights.shapes:
                tensor = weight.tensor
                if tensor.itemsize < base.dtype.itemsize:
                    tensor.data = tensor.to(base.dtype)
                if not tensor.copy_(self.weights.read(weight.name)).isfinite().all():  # a file may have no checksum
                    raise RunError(f"Step {self.step} of {self.run.path} is damaged: {weight.name} is not finite.")

    def stored_tensors(self, base: Model) -> dict[str, Callable[[], Tensor]]:
        """Return a reader of each tensor that `method=full` trained, by its name in the base's files."""
        assert self.weights
        return base.as_stored({name: partial(self.weights.read, name) for name in self.weights.shapes})

    def replace_source(self, base: Model, dtype: torch.dtype) -> None:
        """Make a base that has not loaded yet read the weights of `method=full` in place of its own."""
        base.source = _TrainedWeights(self, base.source, self.stored_tensors(base), dtype)

    def write_row_settings(self, folder: Path) -> None:
        """Save, beside a merged model, the settings with which `eval` and `generate` read rows as its run does."""
        settings = self._data_settings(_ROW_KEYS)
        styles = self.styles if settings or len(self.styles) > 1 else []
        media = self._data_settings(_MEDIA_KEYS - {"image_processor"})  # which a merge has in its own files
        write_json(folder / _ROW_SETTINGS, {STYLES: styles, "data": settings | media})

    def write_media_settings(self, folder: Path) -> None:
        """Save, beside an adapter, the settings with which the service prepares images and videos as its run does."""
        write_json(folder / _ROW_SETTINGS, {"data": self._data_settings(_MEDIA_KEYS)})

    def _data_settings(self, keys: set[str]) -> dict[str, Any]:
        return self.spec.data.model_dump(mode="json", include=keys, exclude_defaults=True)

    def fingerprint(self) -> str:
        """Return a hash of the trained adapters or weights."""
        if self.weights:
            return self.weights.fingerprint()
        digest = hashlib.sha256(str(self.spec.lora.scale).encode())
        for factor in (factor for pair in self.factors.values() for factor in pair):
            digest.update(factor.numpy().data)
        return digest.hexdigest()


class _TrainedWeights(WeightSource):
    """A base's tensors, dequantized, with the trained ones in their place and at least as wide as `dtype`."""

    def __init__(
        self, trained: TrainedRun, base: WeightSource, readers: Mapping[str, Callable[[], Tensor]], dtype: torch.dtype
    ) -> None:
        self._trained, self._base, self._readers, self.files = trained, base, readers, base.files
        self._last, self._lock = dict[str, Tensor](), threading.Lock()
        self.tensors = {
            name: TensorInfo(info.shape, dtype) if name in readers and info.dtype.itemsize < dtype.itemsize else info
            for name, info in base.dequantized_tensors().items()
        }

    def read(self, name: str, device: torch.device) -> Tensor:
        info, trained = self.tensors[name], self._trained
        if name not in self._readers:
            return self._base.matrix(name, device).dense(info.dtype)
        if not (tensor := self._readers[name]().view(info.shape).to(device, info.dtype)).isfinite().all():
            raise RunError(f"Step {trained.step} of {trained.run.path} is damaged: {name} is not finite.")
        return tensor

    def read_region(self, name: str, region: Region, device: torch.device) -> Tensor:
        """A stack is read an expert at a time, by several threads, so the latest tensor is kept on the host."""
        with self._lock:
            if name not in self._last:
                self._last.clear()
                self._last[name] = self.read(name, torch.device("cpu"))
            return self._last[name][region].to(device, copy=True)

    def fingerprint(self) -> str:
        return self._base.fingerprint() + self._trained.fingerprint()


def is_merged(folder: Path, model: Model) -> bool:
    """Return whether this is a merged model, with our settings or in a run's folder, and not a quantized copy."""
    return ((folder / _ROW_SETTINGS).exists() or Run(folder.parent).exists()) and not model.source.quantized


def read_row_settings(model: str | Path) -> tuple[Spec, list[str]]:
    """Return a spec for a model and its answer styles, with anything that `write_row_settings` saved."""
    spec = Spec().updated({"model.path": model})
    data, styles = _read_settings(hub.locate(spec.model, weights=False), _ROW_KEYS | _MEDIA_KEYS)
    return spec.updated({"data": data}), styles


def read_media_settings(folder: Path) -> dict[str, Any]:
    """Return the `data` settings for images and videos that were saved with a merged model or an adapter."""
    return _read_settings(folder, _MEDIA_KEYS)[0]


def _read_settings(folder: Path, keys: set[str]) -> tuple[dict[str, Any], list[str]]:
    stored = hub.read_json(file) if (file := folder / _ROW_SETTINGS).exists() else {}
    if not isinstance(data := stored.get("data", {}), dict):
        raise ModelError(f'The "data" in {file} should be a JSON object.')
    return {key: value for key, value in data.items() if key in keys}, stored.get(STYLES, [])


def _infer_styles(run: Run, spec: Spec) -> tuple[Spec, list[str]]:
    """Work out the answer styles of a run from release 0.1.0, and the template arguments that ask for them.

    They are read from the training data or, if that is gone, from the example that the run keeps. A run with several
    styles is prompted as that release prompted it.
    """
    try:
        encoder = Encoder(hub.locate(spec.model, weights=False), spec.data)
        prompt = encoder.decode(probe_prompt(run.path))
    except ModelError:  # whatever needs the tokenizer will say what is wrong with it
        return spec, []
    form, styles = encoder.format, training_styles(spec)
    if not styles and spec.data.prompt_template and form.role_header.strip() not in prompt:
        styles = {"plain_text"}
    elif not styles and form.markup and form.markup.is_closed_in(prompt):
        styles = {"without_reasoning"}
        _log.warning(f"The rows of {run.path} are gone. The one that it keeps has no reasoning, so none is asked for.")
    chosen = {}
    if styles == {"plain_text"}:
        chosen = {USE_PROMPT_TEMPLATE: True}
    elif styles == {"without_reasoning"}:
        chosen = form.arguments(reasoning=False)
    return spec.updated({"data.template_args": chosen | spec.data.template_args}), sorted(styles)
