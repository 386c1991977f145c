"""What the service runs before and after training: the checks that precede a GPU, and the exports."""

import logging
from datetime import date
from pathlib import Path
from typing import Literal

import torch

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data import loader
from tunewright.errors import ModelError, SpecError
from tunewright.exporting.export import export
from tunewright.inference.orders import VLLM_FOLDER
from tunewright.models import lora
from tunewright.models.registry import open_model
from tunewright.plan import validate

_log = logging.getLogger("tunewright")


def vet(spec: Spec) -> list[str]:
    """Raises what `train` would of the settings and the rows, and gives its notes on them. The rows stay encoded."""
    notes: list[str] = []
    spec = loader.pin_data(validate.validated(spec, notes.append))
    folder = hub.locate(spec.model, weights=True)
    if spec.method == "lora":
        lora.select(open_model(folder, spec, torch.device("cpu")).lora_targets(), spec.lora)
    return [*notes, *loader.data_notes(spec, *loader.read_data(spec, folder, date.today()))]


def export_job(run: Path, out: Path, to: Literal["peft", "merged"]) -> None:
    """The best checkpoint. An adapter is also written in vLLM's layout, unless vLLM could not take it."""
    report = export(run, out, to=to, step="best")
    _log.info(f"Wrote step {report.step}.")
    if to == "peft":
        try:
            report = export(run, out / VLLM_FOLDER, to="vllm", step="best")
        except (SpecError, ModelError) as error:
            _log.warning(f"The adapter is not offered in vLLM's layout: {error}")
    for note in report.notes:
        _log.warning(note)
