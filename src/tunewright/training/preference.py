"""Direct preference optimisation. `docs/objectives.md` has the formulas."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tunewright.config.spec import DpoSpec
from tunewright.data import dataset
from tunewright.data.encoder import Example, sides_of
from tunewright.data.packing import MicroBatch
from tunewright.distributed.passes import Passes
from tunewright.errors import ModelError, RunError
from tunewright.kernels.loss import summed_cross_entropy
from tunewright.models.protocol import Output
from tunewright.runs import atomic
from tunewright.training.objective import Losses, Objective, Supervise, Survey
from tunewright.training.record import Record
from tunewright.weights.files import load_tensors, save_with_checksum

REFERENCE = "reference.safetensors"
_PROGRESS_SECONDS = 30
_log = logging.getLogger("tunewright")


class Preference(Objective):
    """The reference is the model as the run begins. It scores each pair once, before the first step, and only those
    scores are kept."""

    def __init__(self, passes: Passes, settings: DpoSpec, record: Record) -> None:
        self._passes, self._settings, self._record = passes, settings, record
        self._file = record.run.path / REFERENCE
        self._reference = self._read() if record.run.last_step else {}

    def begin(self, batches: Iterable[Sequence[Example]], survey: Survey) -> None:
        _log.info("Scoring the pairs with the model as it is now, which is DPO's reference.")
        survey(self._unseen(batches), self._remember)
        if self._record.writer:
            keys, scores = torch.tensor([*self._reference]), torch.tensor([*self._reference.values()])
            with atomic.staged(self._file) as draft:
                save_with_checksum(draft, {"pairs": keys, "log_probabilities": scores})
                atomic.sync(draft)

    def losses(self, rows: Sequence[Example], packs: Sequence[MicroBatch], supervise: Supervise) -> Losses:
        """A pair's tokens may lie in several packs and processes. So a first pass finds the loss, and its slope in each
        side's log-probability; its gradient is then that of a cross-entropy with those weights."""
        scores, learning = self._scores(rows, packs), torch.is_grad_enabled()
        reference = scores.new_tensor([self._reference[_key(row)] for row in rows])
        lengths = torch.tensor([int(side.loss_mask.sum()) for side in sides_of(rows)]).view(-1, 2)
        with torch.enable_grad():
            loss, figures = _judge(scores.requires_grad_(), reference, lengths.to(scores), self._settings)
            (slopes,) = torch.autograd.grad(loss, scores)
        found = Losses(loss.detach()[None], int(lengths.sum()), None, figures, len(rows))
        if not learning:
            return found
        places, chosen = _places(rows), set(rows)
        weights = F.pad(-slopes.flatten(), (0, 1))  # the last is for filler

        def weighted(number: int, hidden: Tensor) -> Tensor:
            own = [places.get(row, -1) for row in packs[number].rows]
            return (self._cross_entropies(packs[number], hidden) * weights[own]).sum()

        learned = supervise([_supervising(pack, chosen) for pack in packs], weighted)  # for MTP, which imitates
        return replace(found, means=torch.cat([found.means, learned.means[1:]]), expert_loads=learned.expert_loads)

    def _scores(self, rows: Sequence[Example], packs: Sequence[MicroBatch]) -> Tensor:
        """[pairs, 2]: the log-probabilities of the chosen and the rejected answers, on every process."""
        places, device = _places(rows), self._passes.model.device
        totals = torch.zeros(len(places) + 1, device=device)

        def add(number: int, output: Output) -> Tensor:
            own = [places.get(row, -1) for row in packs[number].rows]
            totals[own] -= self._cross_entropies(packs[number], output.hidden)
            return totals.new_zeros(())

        # The pass with gradients must drop out the same values.
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._passes.run(packs, 0, add)
        return self._passes.total(totals)[:-1].view(-1, 2)

    def _cross_entropies(self, pack: MicroBatch, hidden: Tensor) -> Tensor:
        """Of each document, summed over those of its targets that are here."""
        among, head = self._passes.scored(pack), self._passes.model.logits
        at, ids = pack.targets(1, among)
        ends = torch.searchsorted(at + among.start, torch.tensor(pack.lengths).cumsum(0))
        counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
        hidden, ids = hidden.index_select(0, at.to(hidden.device)), ids.to(hidden.device)
        documents = zip(hidden.split(counts), ids.split(counts), strict=True)
        return torch.stack([summed_cross_entropy(*document, head) for document in documents])

    def _unseen(self, batches: Iterable[Sequence[Example]]) -> Iterator[Sequence[Example]]:
        """Batches stay whole, so that the first step is packed, and so rounded, as its reference was."""
        seen, told = set[int](), time.monotonic()
        for rows in batches:
            if not seen.issuperset(keys := [_key(row) for row in rows]):
                seen.update(keys)
                yield rows
            if time.monotonic() > told + _PROGRESS_SECONDS:
                _log.info(f"Scored {len(seen):,} pairs.")
                told = time.monotonic()

    def _remember(self, rows: Sequence[Example], packs: Sequence[MicroBatch]) -> None:
        for row, scores in zip(rows, self._scores(rows, packs).tolist(), strict=True):
            self._reference.setdefault(_key(row), scores)

    def _read(self) -> dict[int, list[float]]:
        try:
            tensors = load_tensors(self._file)
            return dict(zip(tensors["pairs"].tolist(), tensors["log_probabilities"].tolist(), strict=True))
        except (ModelError, KeyError, ValueError) as error:
            raise RunError(f"{self._file} is missing or damaged, and DPO cannot resume without it. {error}") from None


def _judge(scores: Tensor, reference: Tensor, lengths: Tensor, settings: DpoSpec) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and the figures of the event. Each input is [pairs, 2]."""
    chosen, rejected = (settings.beta * (scores - reference) / (lengths if settings.average_preference else 1)).T
    figures = {
        "preference_loss": -F.logsigmoid(chosen - rejected).mean(),
        "sft_loss": -(scores / (lengths if settings.average_sft else 1))[:, 0].mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).float().mean(),
    }
    loss = settings.preference_weight * figures["preference_loss"] + settings.sft_weight * figures["sft_loss"]
    return loss, {name: figure.detach() for name, figure in figures.items()}


def _places(rows: Sequence[Example]) -> dict[Example, int]:
    return {side: place for place, side in enumerate(sides_of(rows))}


def _supervising(pack: MicroBatch, rows: set[Example]) -> MicroBatch:
    """With targets in these rows alone."""
    kept = torch.tensor([row in rows for row in pack.rows]).repeat_interleave(torch.tensor(pack.lengths))
    return replace(pack, loss_mask=pack.loss_mask & kept)


def _key(pair: Example) -> int:
    return int(dataset.fingerprint([pair])[:15], 16)
