"""A finished or paused run, opened for use. Whatever exports a run or answers with it comes through here."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data.chat_template import USE_PROMPT_TEMPLATE
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation
from tunewright.data.encoder import Encoder
from tunewright.data.schemas import parse_row
from tunewright.data.sources import find_rows, is_streaming
from tunewright.data.supervision import styles_of
from tunewright.errors import DataError, ModelError, RunError, TunewrightError
from tunewright.models import lora
from tunewright.models.base import Model
from tunewright.models.lora import Factors
from tunewright.models.registry import open_model
from tunewright.runs.folder import STYLES, Run, Step, checkpoint_folder, choose_step, read_inputs, stored_spec
from tunewright.runs.verdict import Verdict
from tunewright.training import identity
from tunewright.training.checkpoint import open_weights, read_factors
from tunewright.training.objectives import objective_of
from tunewright.training.probe import last_prompt
from tunewright.weights.io import Checkpoint, ShardedCheckpoint

_ROW_SETTINGS = "tunewright.json"
_TURN_SETTINGS = ("columns", "user_template", "completion_template")
_MOST_ROWS = 5000  # of an earlier run, that are read to see how they were written
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class Trained:
    run: Run
    spec: Spec  # with the run's own template, and where its base is now
    step: int
    styles: list[str]  # in which the rows' answers were trained
    factors: Factors
    weights: ShardedCheckpoint | None  # in their place, with `method=full`
    may_be_quantized: bool = False  # whether a quantized release may stand in for the base

    @classmethod
    def open(
        cls, run: Run, step: Step = None, base: str | Path | None = None, *, may_be_quantized: bool = False
    ) -> "Trained":
        """Its settings and the checkpoint's files are verified now, and the base when it is first used."""
        spec, step = identity.with_own_template(stored_spec(run), run), choose_step(run, step)
        if base is not None and str(base) != spec.model.path:
            spec = spec.updated({"model.path": base, "model.revision": None})
        folder, is_full = checkpoint_folder(run, step), spec.method == "full"
        factors, weights = ({}, open_weights(folder)) if is_full else (read_factors(folder), None)
        if (verdict := Verdict.of(run, step)) and not verdict.helped:
            _log.warning(verdict.text)
        inputs = read_inputs(run)
        spec, styles = (spec, inputs[STYLES]) if STYLES in inputs else _as_first_released(run, spec)
        return cls(run, spec, step, styles, factors, weights, may_be_quantized and base is not None and not is_full)

    def locate(self, *, weights: bool) -> Path:
        try:
            return hub.locate(self.spec.model, weights=weights)
        except ModelError as error:
            raise ModelError(f"{error} If the base of {self.run.path} has moved, name it with --model.") from None

    @cached_property
    def encoder(self) -> Encoder:
        """Refused if the tokenizer has changed."""
        encoder = Encoder(folder := self.locate(weights=False), self.spec.data)
        fingerprints = identity.tokenizer_fingerprints(folder, encoder)
        if self.on_quantized_release:  # whose files other software wrote
            del fingerprints["tokenizer"]
        identity.check_unchanged(self.run, fingerprints)
        return encoder

    @cached_property
    def on_quantized_release(self) -> bool:
        """Whether the model that was named is not the base, but the base quantized. Any other is refused."""
        if not (self.may_be_quantized and self.spec.model.init == "checkpoint"):
            return False
        source = Checkpoint(folder := self.locate(weights=True))
        if not source.quantized or source.fingerprint() == read_inputs(self.run)["weights"]:
            return False
        identity.check_unchanged(self.run, {"processor": identity.config_fingerprints(folder)["processor"]})
        if name := identity.unlike_base(self.run, source):
            raise RunError(f"{folder} is not a quantized release of the base of {self.run.path}: its {name} differs.")
        _log.warning(
            f"{self.spec.model.path} is a quantized release of the run's base, so answers may differ a little."
        )
        return True

    def base(self, device: torch.device) -> tuple[Path, Model]:
        """The base model's folder, and the model without its weights or MTP block. Refused if it has changed."""
        folder = self.locate(weights=True)
        model = open_model(folder, self.spec.updated("train.mtp_weight=0"), device)
        if not self.on_quantized_release:
            identity.check_unchanged(self.run, identity.base_fingerprints(folder, model.source))
        elif strays := {(site.name, site.shape) for site in self.factors if site.part != "mtp"} - {
            (site.name, site.shape) for site in model.lora_targets()
        }:
            raise RunError(f"{folder} is not a release of the base of {self.run.path}: it lacks {min(strays)[0]}.")
        return folder, model

    def check_base(self) -> Path:
        """For an export that reads no weights. A commit on the hub cannot change, so its weights are not fetched."""
        model = self.spec.model
        has_weights = model.init == "checkpoint" and not (model.revision and not Path(model.path).is_dir())
        folder = self.locate(weights=has_weights)
        fingerprints = identity.base_fingerprints(folder, Checkpoint(folder) if has_weights else None)
        identity.check_unchanged(self.run, fingerprints)
        return folder

    def apply(self, base: Model) -> None:
        """Make the loaded base the trained model. With `method=full`, its weights must not be packed."""
        lora.attach(
            base, {site: pair for site, pair in self.factors.items() if site.part != "mtp"}, self.spec.lora.scale
        )
        for slot in base.weight_specs():
            if self.weights and slot.name in self.weights.shapes:
                tensor = slot.tensor
                if tensor.itemsize < base.dtype.itemsize:
                    tensor.data = tensor.to(base.dtype)
                if not tensor.copy_(self.weights.read(slot.name)).isfinite().all():  # where there is no checksum
                    raise RunError(f"Step {self.step} of {self.run.path} is damaged: {slot.name} is not finite.")

    def write_row_settings(self, folder: Path) -> None:
        """What a merged model's chat template cannot hold, for `eval` and `generate` to read rows as the run would."""
        data = self.spec.data
        built = _TURN_SETTINGS if data.user_template or data.completion_template else ()
        settings = data.model_dump(mode="json", include={*built, "tools"}, exclude_defaults=True)
        (folder / _ROW_SETTINGS).unlink(missing_ok=True)  # the base's own
        if settings or len(self.styles) > 1:
            (folder / _ROW_SETTINGS).write_text(json.dumps({STYLES: self.styles, "data": settings}, indent=2) + "\n")

    def fingerprint(self) -> str:
        if self.weights:
            return self.weights.fingerprint()
        digest = hashlib.sha256(str(self.spec.lora.scale).encode())
        for factor in (factor for pair in self.factors.values() for factor in pair):
            digest.update(factor.numpy().data)
        return digest.hexdigest()


def read_row_settings(model: str | Path) -> tuple[Spec, list[str]]:
    """A model's spec and, if it is one of our merges, the styles in which it was trained."""
    spec = Spec().updated({"model.path": model})
    stored = hub.read_json(file) if (file := Path(model).expanduser() / _ROW_SETTINGS).exists() else {}
    data = {key: value for key, value in stored.get("data", {}).items() if key in (*_TURN_SETTINGS, "tools")}
    return spec.updated({"data": data}), stored.get(STYLES, [])


def _as_first_released(run: Run, spec: Spec) -> tuple[Spec, list[str]]:
    """A run from release 0.1.0 did not store how its answers are asked for. Its rows show it or, failing those, the
    one row that it keeps. Where they are of several kinds, it is asked as it was then."""
    try:
        encoder = Encoder(hub.locate(spec.model, weights=False), spec.data)
        prompt = encoder.decode(last_prompt(run.path))
    except ModelError:  # whatever needs the tokenizer will say what is wrong with it
        return spec, []
    form, styles, chosen = encoder.format, _styles_in_rows(spec), {}
    if not styles and spec.data.prompt_template and form.role_header.strip() not in prompt:
        styles = {"plain_text"}
    elif not styles and form.markup and form.markup.is_closed_in(prompt):
        styles = {"without_reasoning"}
        _log.warning(f"The rows of {run.path} are gone. The one that it keeps has no reasoning, so none is asked for.")
    if styles == {"plain_text"}:
        chosen = {USE_PROMPT_TEMPLATE: True}
    elif styles == {"without_reasoning"}:
        chosen = form.arguments(reasoning=False)
    return spec.updated({"data.template_args": chosen | spec.data.template_args}), sorted(styles)


def _styles_in_rows(spec: Spec) -> set[str]:
    styles, columns = set[str](), Columns.of(spec.data, pairs=objective_of(spec).takes_pairs)
    with suppress(TunewrightError):
        records = () if is_streaming(spec) else find_rows(spec.data.path, spec.data.format).rows(columns.known)
        for record in islice(records, _MOST_ROWS):
            with suppress(DataError):
                content = parse_row(record.row(), record.image_root(spec.data.confined), columns).content
                styles |= styles_of(content) if isinstance(content, Conversation) else set()
    return styles
