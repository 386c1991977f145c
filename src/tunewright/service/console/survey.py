"""The process that checks a data set for the console: its report, some rows, and what the planner needs.

Its arguments are a spec's file, the file to answer in, and the seconds after which it ends
even if its server has been killed.
"""

import base64
import io
import json
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tunewright.config.spec import Spec
from tunewright.data import dataset
from tunewright.data.encoder import Encoder, Example, flatten_examples
from tunewright.data.images import open_image
from tunewright.data.loader import ShuffledLoader, TrainingData
from tunewright.data.report import DataReport
from tunewright.errors import TunewrightError
from tunewright.runs.child import collect_less
from tunewright.training import planning

_MOST_SKIPPED, _MOST_LENGTHS, _BINS = 500, 100_000, 30
_SAMPLES, _MOST_IMAGES, _THUMBNAIL = 12, 4, (480, 320)
_MOST_CHARACTERS, _MOST_PIECES, _MOST_REPEATS = 3000, 200, 8


def survey(spec: Spec) -> dict[str, Any]:
    encoder = Encoder(Path(spec.model.path), spec.data)
    split = dataset.read_split(spec, encoder)
    found = {"report": _report(split.report), "held_out": 0 if split.report.validation else len(split.validation)}
    if not split.training:
        return found
    data = TrainingData(encoder, split.training, split.validation, ShuffledLoader(split.training))
    return found | {
        "histogram": _histogram(
            [len(side) for rows in (data.training, data.validation) for side in flatten_examples(rows)]
        ),
        "samples": [_sample(encoder, row) for row in data.training[:_SAMPLES]],
        "statistics": _statistics(spec, data),
    }


def _report(report: DataReport) -> dict[str, Any]:
    shortened = asdict(replace(report, skipped=report.skipped[:_MOST_SKIPPED], skipped_reasons=()))
    validation = report.validation and _report(report.validation)
    return shortened | {"skipped_count": len(report.skipped), "validation": validation}


def _histogram(lengths: list[int]) -> dict[str, Any]:
    width = max(lengths) // _BINS + 1
    return {"width": width, "counts": np.bincount(np.array(lengths) // width).tolist()}


def _statistics(spec: Spec, data: TrainingData) -> dict[str, Any]:
    """`lengths` has each row's sides, in the first epoch's order."""
    rows, order = (
        planning.describe_batches(spec, data),
        dataset.shuffled_indices(len(data.training), spec.train.seed, 0),
    )
    return {
        "rows": len(order),
        "lengths": [[len(side) for side in flatten_examples([data.training[row]])] for row in order[:_MOST_LENGTHS]],
        "longest": rows.longest,
        "shares": {"supervised_share": rows.supervised_share, "image_share": rows.image_share},
        "learns_from_images": any(row.learns_from_images for row in data.training),
    }


def _sample(encoder: Encoder, row: Example) -> dict[str, Any]:
    sides = [
        {"tokens": len(side), "supervised": int(side.loss_mask.sum()), "pieces": _pieces(encoder, side)}
        for side in flatten_examples([row])
    ]
    images = [_thumbnail(place) for place in row.images[:_MOST_IMAGES]]
    return {"line": row.line, "file": row.file, "pair": bool(row.rejected), "sides": sides, "images": images}


def _pieces(encoder: Encoder, side: Example) -> list[tuple[str, bool]]:
    """Its text, cut wherever the loss begins or ends."""
    runs = groupby(zip(side.ids.tolist(), side.loss_mask.tolist(), strict=True), key=lambda pair: pair[1])
    pieces = [(_abridged("".join(_texts(encoder, [token for token, _ in run]))), target) for target, run in runs]
    rest = len(pieces) - _MOST_PIECES
    return pieces[:_MOST_PIECES] + [(f"\n[{rest:,} more pieces]", False)] * (rest > 0)


def _texts(encoder: Encoder, ids: list[int]) -> Iterator[str]:
    """An image is one token, hundreds of times."""
    plain = list[int]()
    for token, run in groupby(ids):
        if (times := len(list(run))) <= _MOST_REPEATS:
            plain += [token] * times
        else:
            yield f"{encoder.decode(plain)}[{encoder.decode([token])} {times:,} times]"
            plain = []
    yield encoder.decode(plain)


def _abridged(text: str) -> str:
    half, extra = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return f"{text[:half]}\n[{extra:,} more characters]\n{text[-half:]}" if extra > 0 else text


def _thumbnail(place: str) -> str:
    image = open_image(place)
    image.thumbnail(_THUMBNAIL)
    image.save(encoded := io.BytesIO(), "WEBP")
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def main(spec: str, answer: str, seconds: str) -> None:
    collect_less()
    signal.alarm(int(seconds))
    try:
        found = survey(Spec.load(Path(spec)))
    except TunewrightError as error:
        found = {"problem": str(error)}
    Path(answer).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
