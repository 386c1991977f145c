"""Finding a teacher, and making sure that it reads rows as its student does."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from tunewright.config import hub
from tunewright.config.architecture import read_architecture
from tunewright.config.spec import Spec
from tunewright.data.encoder import Encoder, Example
from tunewright.data.loader import Data
from tunewright.distributed.world import World
from tunewright.errors import DataError, ModelError, SpecError
from tunewright.models.families import open_model
from tunewright.models.protocol import Model
from tunewright.plan import families, objectives
from tunewright.plan.shapes import Shape
from tunewright.training import identity
from tunewright.training.measuring import measured_shape

_TOKENIZER_PARTS = {"model": "merges", "normalizer": "normalisation", "pre_tokenizer": "splitting of words"}


@dataclass(frozen=True)
class Teacher:
    folder: Path
    model: Model  # not yet loaded
    shape: Shape

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(identity.model_fingerprints(self.folder, self.model)).encode()).hexdigest()


def locate(spec: Spec, *, weights: bool) -> Path:
    try:
        return hub.locate(objectives.teacher_spec(spec).model, weights=weights)
    except ModelError as error:
        raise ModelError(f"distill.teacher: {error}") from None


def pinned(spec: Spec, folder: Path) -> Spec:
    model = hub.pin(objectives.teacher_spec(spec).model, folder)
    return spec.updated({"distill.teacher": model.path, "distill.revision": model.revision})


def check_reading(spec: Spec, model: Path, data: Data, world: World, note: Callable[[str], None]) -> Spec:
    """Before any weights are fetched. Returns the spec with its teacher pinned."""
    with world.main_first():
        folder = locate(spec, weights=False)
    if not (data.encoder or any(model.glob("tokenizer*"))):
        note("The model has no tokenizer, so only the size of its vocabulary is compared with the teacher's.")
        return pinned(spec, folder)
    name, student = f"The teacher, {spec.distill.teacher},", data.encoder or Encoder(model, spec.data)
    pictured = next((row for row in chain(data.training, data.validation) if row.images), None)
    teacher = Encoder(folder, spec.data.model_copy(update={"image_tokens": None, "image_processor": {}}))
    if difference := _difference(student, teacher):
        raise ModelError(f"{name} has another tokenizer than the model: {difference}. Choose one with the same.")
    if pictured and not (teacher.vision and _sees_alike(student, Encoder(folder, spec.data), pictured)):
        how = "makes other tokens or pixels of it" if teacher.vision else "takes only text"
        raise ModelError(
            f"The row of {pictured.origin} has an image. {name} {how}. Choose one with the model's image processor."
        )
    if data.encoder and teacher.tokenizer.chat_template != student.tokenizer.chat_template:
        note(f"{name} has another chat template than the model, but reads the rows as the model's renders them.")
    return pinned(spec, folder)


def open_teacher(spec: Spec, student: Model, device: torch.device, world: World) -> Teacher:
    with world.main_first():
        folder = locate(spec, weights=True)
    own = objectives.teacher_spec(spec)
    model, config = open_model(folder, own, device), hub.read_json(folder / "config.json")
    objectives.check_vocabulary(spec, student.vocabulary, model.vocabulary)
    if not model.quantizable and spec.distill.weights not in (None, "bf16"):
        raise SpecError(f"distill.weights={spec.distill.weights}, but this teacher cannot be packed. Set it to null.")
    if architecture := read_architecture(config):
        return Teacher(folder, model, objectives.frozen(families.nemotron(architecture, own, model.stored_as())))
    return Teacher(folder, model, objectives.frozen(measured_shape(own, config, model)))


def _difference(student: Encoder, teacher: Encoder) -> str | None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if unlike := ours.items() ^ theirs.items():
        _, token = min((number, token) for token, number in unlike)
        return f"{token!r} is {theirs.get(token, 'no token')} to it, and {ours.get(token, 'no token')} to the model"
    ours, theirs = (json.loads(encoder.tokenizer.backend_tokenizer.to_str()) for encoder in (student, teacher))
    parts = [what for key, what in _TOKENIZER_PARTS.items() if ours[key] != theirs[key]]
    return f"they differ in their {parts[0]}" if parts else None


def _sees_alike(student: Encoder, teacher: Encoder, row: Example) -> bool:
    ours = student.media(row)
    with suppress(DataError):
        theirs = teacher.media(row)
        return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    return False
