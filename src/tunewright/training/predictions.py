"""The trained model's predictions on a few rows, and how far another model's are from them.

A run keeps the rows once, and each checkpoint keeps what the model predicted on them while it was loaded for training.
Whatever is later scored or exported may hold its weights in another format, or have them merged and rounded.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from tunewright.data.encoder import Example, Media
from tunewright.data.packing import MicroBatch
from tunewright.errors import CheckError, ModelError, RunError
from tunewright.models.base import Model
from tunewright.runs import atomic
from tunewright.runs.folder import Run, checkpoint_folder, read_state, verify_checksum
from tunewright.weights.io import load_tensors, save_with_checksum

SAMPLE = "sample.safetensors"  # the rows, in the run's folder
PREDICTIONS = "predictions"  # the stem of a checkpoint's file

_ROWS = 8
_CANDIDATES = 4  # for each row that is chosen
_TOKENS, _IMAGE_BYTES = 512, 2**21  # for each row, on average
_TARGETS = 64  # in a row, and in one call of the head
_TOP_TOKENS = 32
_LEAST_PROBABILITY = 1e-6  # a smaller remainder of float32 probabilities is mostly their rounding
_LEAST_LOG_PROB = -1e4  # stands for a token that a model rules out

Item = TypeVar("Item")
Sample = dict[Example, Media]  # rows, with their images as the model takes them


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def choose_sample(rows: Sequence[Example], media: Callable[[Example], Media], count: int = _ROWS) -> Sample:
    """Choose up to `count` short rows from all through the data. The first has an image, if one is found."""
    candidates = sorted(filter(None, map(_with_first_targets, spread(rows, _CANDIDATES * count))), key=len)
    with_image = [row for row in candidates if row.learns_from_images][:1]
    sample: Sample = {}
    tokens, image_bytes = count * _TOKENS, count * _IMAGE_BYTES
    for row in dict.fromkeys([*with_image, *candidates]):
        if sample and (len(sample) == count or len(row) > tokens):
            break
        images = media(row) if row.images else {}
        size = sum(tensor.nbytes for tensor in images.values())
        if not sample or size <= max(image_bytes, 0):
            sample[row], tokens, image_bytes = images, tokens - len(row), image_bytes - size
    return sample


def _with_first_targets(row: Example) -> Example | None:
    """Return the row's own sequence with only its first targets, or None if it has none. A prompt gives its end."""
    targets = np.arange(1, len(row))[-_TARGETS:] if row.scoring else np.flatnonzero(row.loss_mask[1:])[:_TARGETS] + 1
    if not len(targets):
        return None
    end = len(row) if row.images else targets[-1] + 1  # a cut could fall inside an image
    mask = np.isin(np.arange(end), targets)
    return replace(row, ids=row.ids[:end], loss_mask=mask, rejected=None, earlier=())


def save_sample(run: Run, sample: Sample) -> None:
    tensors: dict[str, Tensor] = {}
    for number, (row, media) in enumerate(sample.items()):
        own = {"ids": torch.tensor(row.ids), "supervised": torch.tensor(row.loss_mask), **media}
        tensors |= {f"{number}.{name}": tensor for name, tensor in own.items()}
    with atomic.staged(run.path / SAMPLE) as draft:
        save_with_checksum(draft, tensors)


def _read_sample(run: Run) -> Sample:
    rows: dict[int, dict[str, Tensor]] = {}
    for key, tensor in load_tensors(run.path / SAMPLE).items():
        number, _, name = key.partition(".")
        rows.setdefault(int(number), {})[name] = tensor
    return {Example(row.pop("ids").numpy(), row.pop("supervised").numpy()): row for _, row in sorted(rows.items())}


@dataclass(frozen=True)
class Predictions:
    """What a model predicts for each target of a sample, row after row."""

    sample: Sample
    tokens: Tensor  # [targets, 1 + top tokens]: the target, and then the likeliest tokens in order
    log_probs: Tensor  # of each of `tokens`

    @classmethod
    def of(cls, model: Model, sample: Sample, micro_batch_tokens: int) -> Self:
        """Run a model that is whole in this process."""
        parts = [_likeliest(*chunk) for chunk in _run(model, sample, micro_batch_tokens)]
        tokens, log_probs = (torch.cat(tensors).cpu() for tensors in zip(*parts, strict=True))
        return cls(sample, tokens, log_probs)

    @classmethod
    def read(cls, run: Run, step: int) -> Self:
        """Read a checkpoint's predictions. The error says why there are none."""
        file = checkpoint_folder(run, step) / f"{PREDICTIONS}.safetensors"
        if not (checksum := read_state(file.parent)["checksums"].get(file.name)):
            raise RunError(f"Step {step} was saved without its predictions, so there is nothing to compare with.")
        try:
            verify_checksum(file, checksum)
        except RunError:
            raise RunError(f"{file} is missing or damaged.") from None
        try:
            stored, sample = load_tensors(file), _read_sample(run)
        except (ModelError, KeyError, ValueError):
            raise RunError(f"{run.path / SAMPLE} is missing or damaged.") from None
        if stored["tokens"][:, 0].tolist() != [token for row in sample for token in row.ids[row.loss_mask].tolist()]:
            raise RunError(f"{run.path / SAMPLE} holds other rows than step {step} predicted.")
        return cls(sample, stored["tokens"].long(), stored["log_probs"])

    @property
    def longest(self) -> int:
        return max(map(len, self.sample))


class PredictionTable:
    """Collects predictions in training. Each process fills in its own targets, so the tables sum to the whole."""

    def __init__(self, sample: Sample, model: Model) -> None:
        self._places: dict[Example, Tensor] = {}  # in the table, of the target that follows each position
        count = 0
        for row in sample:
            self._places[row] = count - 1 + torch.tensor(np.roll(row.loss_mask, -1)).cumsum(0)
            count += int(row.loss_mask.sum())
        shape = count, 1 + min(_TOP_TOKENS, model.vocabulary)
        self._tokens = torch.zeros(shape, dtype=torch.int32, device=model.device)
        self._log_probs = torch.zeros(shape, dtype=torch.float32, device=model.device)
        self._head = model.logits

    def add(self, batch: MicroBatch, positions: Tensor, hidden: Tensor, targets: Tensor) -> None:
        """Take the head's input, and the targets, at these positions of a micro-batch."""
        places = torch.cat([self._places.get(row, torch.zeros(len(row), dtype=torch.long)) for row in batch.rows])
        chunks = _log_probs(self._head, hidden, targets)
        for rows, chunk in zip(places[positions].split(_TARGETS), chunks, strict=True):
            tokens, log_probs = _likeliest(*chunk)
            self._tokens[rows], self._log_probs[rows] = tokens.int(), log_probs

    def tensors(self, all_reduce_sum: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return the contents of a checkpoint's file. Every process must call this."""
        return {"tokens": all_reduce_sum(self._tokens).cpu(), "log_probs": all_reduce_sum(self._log_probs).cpu()}


@dataclass(frozen=True)
class Fidelity:
    """How far a model's predictions are from the trained model's. Divergence and losses are in nats per token."""

    rows: int
    tokens: int
    kl: float  # KL(trained || this), over the trained model's top tokens and one class for all the others
    same_top_token: float  # the share of the tokens
    loss: float
    trained_loss: float
    loss_error: float  # the standard error of the difference between the two losses
    text: str  # the same, as a sentence

    @classmethod
    @torch.no_grad()
    def measure(cls, model: Model, trained: Predictions, micro_batch_tokens: int, rows: str) -> Self:
        """Run the model on the same rows, which the sentence calls `rows`."""
        picked, same, done = [], 0, 0
        for log_probs, targets in _run(model, trained.sample, micro_batch_tokens):
            own = log_probs.gather(1, trained.tokens[done : done + len(targets)].to(log_probs.device))
            picked.append(own.cpu())
            same += int((own[:, 1] == log_probs.amax(1)).sum())
            done += len(targets)
        theirs, ours = trained.log_probs.double(), torch.cat(picked).double()
        if not (theirs.isfinite().all() and ours.isfinite().all()):
            raise CheckError("The predictions are not finite.")
        p, q = _with_remainder(theirs[:, 1:]), _with_remainder(ours[:, 1:])
        kl = max(0.0, (p.exp() * (p - q)).sum(1).mean().item())
        loss, trained_loss = -ours[:, 0].mean().item(), -theirs[:, 0].mean().item()
        error = (ours - theirs)[:, 0].std(correction=0).item() / math.sqrt(done)
        text = (
            f"On {done:,} tokens of {len(trained.sample)} {rows}, the KL divergence from the trained model is {kl:.4f} "
            f"and {same / done:.1%} have the same top token. "
            f"The loss is {loss:.4f}, and the trained model's is {trained_loss:.4f}."
        )
        return cls(len(trained.sample), done, kl, same / done, loss, trained_loss, error, text)


@torch.no_grad()
def _run(model: Model, sample: Sample, micro_batch_tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the log-probabilities of every token and the targets, for a few of the sample's targets at a time."""
    for rows in _in_order(sample, micro_batch_tokens):
        ids = torch.from_numpy(np.concatenate([row.ids for row in rows])).long()
        mask = torch.from_numpy(np.concatenate([row.loss_mask for row in rows]))
        batch = MicroBatch(ids, mask, tuple(map(len, rows)), tuple(sample[row] for row in rows))
        positions, targets = (tensor.to(model.device) for tensor in batch.targets())
        yield from _log_probs(model.logits, model.eval()(batch).hidden[positions], targets)


def _in_order(rows: Iterable[Example], limit: int) -> list[list[Example]]:
    """Group neighbouring rows, up to `limit` tokens. A longer row stands alone."""
    groups: list[list[Example]] = []
    for row in rows:
        if not groups or sum(map(len, groups[-1])) + len(row) > limit:
            groups.append([])
        groups[-1].append(row)
    return groups


def _log_probs(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for some, their_targets in zip(hidden.split(_TARGETS), targets.split(_TARGETS), strict=True):
        yield head(some).float().log_softmax(1).clamp(min=_LEAST_LOG_PROB), their_targets


def _likeliest(log_probs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    top = log_probs.topk(min(_TOP_TOKENS, log_probs.shape[1])).indices
    tokens = torch.cat([targets[:, None], top], dim=1)
    return tokens, log_probs.gather(1, tokens)


def _with_remainder(log_probs: Tensor) -> Tensor:
    """Add a class for all the other tokens."""
    remainder = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_PROBABILITY)
    return torch.cat([log_probs, remainder.log()], dim=1)
