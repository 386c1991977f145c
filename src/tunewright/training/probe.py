"""One training row, kept in the run so that an export can be tested on it after the data has gone."""

from pathlib import Path

import torch
from torch import Tensor

from tunewright.data.packing import MicroBatch
from tunewright.models.base import Model
from tunewright.runs import atomic
from tunewright.weights.io import load_tensors, save_with_checksum

PROBE = "probe.safetensors"
_POSITIONS = 256


def save_probe(run: Path, row: MicroBatch) -> None:
    with atomic.staged(run / PROBE) as draft:
        save_with_checksum(draft, {"ids": row.ids, "supervised": row.loss_mask, **row.media[0]})
        atomic.sync(draft)


def last_prompt(run: Path) -> list[int]:
    """The row's tokens before its last stretch of loss."""
    row = load_tensors(run / PROBE)
    starts = (row["supervised"].int().diff() == 1).nonzero()
    return row["ids"][: int(starts[-1]) + 1].tolist() if len(starts) else []


@torch.no_grad()
def probe_logits(model: Model, run: Path) -> Tensor:
    """The logits of the row's last positions."""
    media = load_tensors(run / PROBE)
    ids, loss_mask = media.pop("ids"), media.pop("supervised")
    hidden = model.eval()(MicroBatch(ids, loss_mask, (len(ids),), (media,))).hidden
    return model.logits(hidden[-_POSITIONS:]).float().cpu()
