"""The service's work that needs torch or a tokenizer. It runs only in child processes; the server never imports it.

`vet` and `export_job` are the commands of a job's `check` and `export` stages. Run as a module, this is the console's
data check: it receives a spec from its parent and replies with `check_dataset`'s result.
"""

import base64
import io
import logging
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from tunewright.config import hub
from tunewright.config.spec import Spec
from tunewright.data import dataset, loader
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.images import open_image
from tunewright.data.loader import ShuffledLoader, TrainingData
from tunewright.data.report import DataReport
from tunewright.errors import ModelError, SpecError, TunewrightError
from tunewright.exporting.export import export
from tunewright.models import lora
from tunewright.models.registry import open_model
from tunewright.plan import validate
from tunewright.runs.child import collect_less, connect_to_parent
from tunewright.service.jobs import VLLM_FOLDER
from tunewright.training import planning

_log = logging.getLogger("tunewright")
_MAX_SKIPPED, _MAX_LENGTHS, _BINS = 500, 100_000, 30
_SAMPLES, _MAX_IMAGES, _THUMBNAIL = 12, 4, (480, 320)
_MAX_CHARACTERS, _MAX_PIECES, _MAX_REPEATS = 3000, 200, 8


def vet(spec: Spec) -> list[str]:
    """Raise the errors that `train` would for the settings and data, and return its notes. Examples stay cached."""
    notes: list[str] = []
    spec = loader.pin_data(validate.validated(spec, notes.append))
    folder = hub.locate(spec.model, weights=True)
    if spec.method == "lora":
        lora.select(open_model(folder, spec, torch.device("cpu")).lora_targets(), spec.lora)
    return [*notes, *loader.data_notes(spec, *loader.read_data(spec, folder, date.today()))]


def export_job(run: Path, out: Path, to: Literal["peft", "merged"]) -> None:
    """Export the best checkpoint. An adapter is also written in vLLM's layout, if vLLM can load it.

    Only a merge is run and compared with the trained model, since an adapter's export holds no GPU.
    """
    report = export(run, out, to=to, step="best", compare=False)
    _log.info(f"Wrote step {report.step}.")
    if report.fidelity:
        _log.info(report.fidelity.text)
    if to == "peft":
        try:
            report = export(run, out / VLLM_FOLDER, to="vllm", step="best", compare=False)
        except (SpecError, ModelError) as error:
            _log.warning(f"The adapter is not offered in vLLM's layout: {error}")
    for note in report.notes:
        _log.warning(note)


def check_dataset(spec: Spec) -> dict[str, Any]:
    """Return the data report, a length histogram, some sample examples and the statistics that the planner needs."""
    encoder = Encoder(Path(spec.model.path), spec.data)
    split = dataset.read_split(spec, encoder)
    found = {"report": _report(split.report), "held_out": 0 if split.report.validation else len(split.validation)}
    if not split.training:
        return found
    data = TrainingData(encoder, split.training, split.validation, ShuffledLoader(split.training))
    lengths = [len(sequence) for rows in (data.training, data.validation) for sequence in flatten_examples(rows)]
    width = max(lengths) // _BINS + 1
    return found | {
        "histogram": {"width": width, "counts": np.bincount(np.array(lengths) // width).tolist()},
        "samples": [_sample(encoder, row) for row in data.training[:_SAMPLES]],
        "statistics": _statistics(spec, data),
    }


def _report(report: DataReport) -> dict[str, Any]:
    shortened = asdict(replace(report, skipped=report.skipped[:_MAX_SKIPPED], skipped_reasons=()))
    validation = report.validation and _report(report.validation)
    return shortened | {"skipped_count": len(report.skipped), "validation": validation}


def _statistics(spec: Spec, data: TrainingData) -> dict[str, Any]:
    """Summarize the data for the planner. `lengths` has each example's sequence lengths, in the first epoch's order."""
    batches = planning.describe_batches(spec, data)
    order = dataset.shuffled_indices(len(data.training), spec.train.seed, 0)
    return {
        "rows": len(order),
        "lengths": [list(map(len, flatten_examples([data.training[row]]))) for row in order[:_MAX_LENGTHS]],
        "longest": batches.longest,
        "shares": {"supervised_share": batches.supervised_share, "image_share": batches.image_share},
        "learns_from_images": any(row.learns_from_images for row in data.training),
    }


def _sample(encoder: Encoder, row: Example) -> dict[str, Any]:
    sequences = [
        {"tokens": len(example), "supervised": int(example.loss_mask.sum()), "pieces": _pieces(encoder, example)}
        for example in flatten_examples([row])
    ]
    images = [_thumbnail(place) for place in row.images[:_MAX_IMAGES]]
    return {"line": row.line, "file": row.file, "pair": bool(row.rejected), "sequences": sequences, "images": images}


def _pieces(encoder: Encoder, example: Example) -> list[tuple[str, bool]]:
    """Return the example's text, split wherever the loss mask changes."""
    runs = groupby(zip(example.ids.tolist(), example.loss_mask.tolist(), strict=True), key=lambda pair: pair[1])
    pieces = [(_abridged("".join(_texts(encoder, [token for token, _ in run]))), target) for target, run in runs]
    rest = len(pieces) - _MAX_PIECES
    return pieces[:_MAX_PIECES] + [(f"\n[{rest:,} more pieces]", False)] * (rest > 0)


def _texts(encoder: Encoder, ids: list[int]) -> Iterator[str]:
    """Decode the tokens, abbreviating long runs of one token, such as an image's."""
    plain = list[int]()
    for token, run in groupby(ids):
        if (times := len(list(run))) <= _MAX_REPEATS:
            plain += [token] * times
        else:
            yield f"{encoder.decode(plain)}[{encoder.decode([token])} {times:,} times]"
            plain = []
    yield encoder.decode(plain)


def _abridged(text: str) -> str:
    half, extra = _MAX_CHARACTERS // 2, len(text) - _MAX_CHARACTERS
    return f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}" if extra > 0 else text


def _thumbnail(place: str) -> str:
    image = open_image(place)
    image.thumbnail(_THUMBNAIL)
    image.save(encoded := io.BytesIO(), "WEBP")
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


if __name__ == "__main__":
    collect_less()
    parent = connect_to_parent()
    signal.alarm(int(sys.argv[1]))  # so that it ends in time even if the server has been killed
    try:
        parent.send(check_dataset(Spec.model_validate_json(parent.receive())))
    except TunewrightError as error:
        parent.send({"problem": str(error)})
