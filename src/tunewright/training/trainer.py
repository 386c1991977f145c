"""The training loop."""

import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from signal import Signals
from typing import Any, TypeVar

import torch
from torch import Tensor

from tunewright.config.spec import Spec
from tunewright.data import loader
from tunewright.data.encoder import Example, sides_of
from tunewright.data.loader import Batch, Data, Streamed
from tunewright.data.packing import MicroBatch, group, prefetched
from tunewright.data.skipped import TooManySkipped
from tunewright.distributed.placement import Placement
from tunewright.runs.checksums import seed_for
from tunewright.runs.folder import checkpoint_folder, validation_losses
from tunewright.training import balance, checkpoints, checks, optimizers, schedule
from tunewright.training.objective import Losses, Objective, Term, run_batch
from tunewright.training.record import Record
from tunewright.training.signals import stop_requests
from tunewright.training.stopping import Validations
from tunewright.training.tracing import traced

Result = TypeVar("Result")
_log = logging.getLogger("tunewright")


class Trainer:
    """Every process runs this, and takes the same decisions."""

    def __init__(self, spec: Spec, placement: Placement, data: Data, record: Record, objective: Objective) -> None:
        """Continues from the run's latest checkpoint, if it has one."""
        self.spec, self.placement, self.data, self.record = spec, placement, data, record
        self.model, self.passes, self.log = placement.model, placement.passes, record.log
        self.objective = objective
        train, run = spec.train, record.run
        self.pack_tokens = train.pack_tokens if spec.data.packing else 1
        self.optimizer = optimizers.adam(placement, train)
        self.steps, self.step = loader.total_steps(data.feed.count(train), train), run.last_step
        self.saved_step = self.step
        self.unproven = set(placement.learning.matrices)
        self.losses = {step: loss for step, loss in validation_losses(run).items() if self.step and step <= self.step}
        self.validations = Validations.of(train, data.feed.count(train), [x for x in self.losses.items() if x[0]])
        self.position: dict[str, Any] = {}  # in a stream, after the latest step
        if self.step:
            folder = checkpoint_folder(run, self.step)
            state = checkpoints.restore(folder, placement, self.optimizer, record.world.advance)
            self.unproven, self.position = set(state["unproven"]), state.get("position", {})

    def run(self) -> None:
        train, past = self.spec.train, self.record.run.events("step") if self.step else []
        past = [{"step": self.step, **self.position}] if self.position else past
        remaining = () if self.validations.out_of_patience else self.data.feed.batches(train, self.step, past)
        if self.step == 0:
            self.objective.begin(self._all_batches(), self._survey)
        self.model.train()
        with stop_requests() as signals, self.record.saving():
            if self.step == 0:
                self._validate()
            started = time.perf_counter()
            for batch, packs in self._saving_if_refused(prefetched(self._packed, remaining)):
                self.step, self.position = self.step + 1, batch.fields
                if isinstance(self.data.feed, Streamed):
                    checks.check_same_rows(self.placement, self.step, batch.rows)
                with traced(train.trace if self.step == self.steps and self.record.writer else None):
                    fields = self._take_step(batch.rows, packs) | batch.fields
                self.record.settle(wait=False)
                self.log("step", step=self.step, **fields, seconds=round(time.perf_counter() - started, 4))
                best = (self._due(train.validate_every) or self.validations.ends_share(self.step)) and self._validate()
                ending = self.step == self.steps or self.validations.out_of_patience
                stopping = self._stop_signal(signals)
                if train.save and (best or ending or stopping or self._due(train.save_every)):
                    self._save()
                if ending:
                    break
                if stopping:
                    self.record.settle(wait=True)
                    self.log("stop", step=self.step, signal=stopping.name)
                    return
                started = time.perf_counter()
        self.record.prune()  # a process killed after its last save may have left some
        self.log("end", step=self.step, early=self.step < self.steps)

    def _saving_if_refused(self, batches: Iterator[Result]) -> Iterator[Result]:
        """A stream may turn out to have too many bad rows. What was learned before that is kept."""
        try:
            yield from batches
        except TooManySkipped as error:
            if not (self.spec.train.save and self.step):
                raise
            if self.saved_step < self.step:
                self._save()
            self.record.settle(wait=True)
            raise TooManySkipped(f"{error} Step {self.step} is saved, and --resume continues from it.") from None

    def _save(self) -> None:
        progress = {"unproven": sorted(self.unproven), "validations": [*self.losses.items()], "position": self.position}
        self.record.save(checkpoints.snapshot(self.step, self.placement, self.optimizer, progress))
        self.saved_step = self.step

    def _take_step(self, rows: Sequence[Example], packs: Sequence[MicroBatch]) -> dict[str, Any]:
        train, sides = self.spec.train, list(sides_of(rows))
        losses, packs = self._run(packs, partial(self._losses, rows, train.mtp_weight or 0.0), len(sides))
        norm = optimizers.finish_gradients(self.placement, self.spec)
        routing = _routing(losses.expert_loads)  # the first to wait for the GPU, so that its own work is queued in time
        values = {"loss": losses.loss, "MTP loss": losses.mtp_loss, "gradient norm": norm.item()}
        checks.check_finite(values, self.step, rows, self.spec.data.path)
        checks.prove_gradients(self.placement, self.unproven, self.step, rows)
        rate = schedule.learning_rate(self.step, self.steps, train)
        for settings in self.optimizer.param_groups:
            settings["lr"] = rate
        self.optimizer.step()
        return {
            **losses.fields,
            **({} if losses.mtp_loss is None else {"mtp_loss": losses.mtp_loss}),
            **balance.finish(self.passes, self.spec),
            "grad_norm": values["gradient norm"],
            "lr": rate,
            "rows": len(rows),
            "images": sum(len(row.images) for row in sides),
            "tokens": sum(map(len, sides)),
            "supervised_tokens": losses.supervised_tokens,
            "packs": len(packs),
            **routing,
            **self._peak(),
        }

    def _peak(self) -> dict[str, float]:
        if self.model.device.type != "cuda":
            return {}
        return {"peak_gib": round(self.passes.most(torch.cuda.max_memory_allocated(self.model.device)) / 2**30, 2)}

    def _stop_signal(self, received: Sequence[Signals]) -> Signals | None:
        """One that any process has had."""
        number = self.passes.most(received[0] if received else 0)
        return Signals(number) if number else None

    def _losses(self, rows: Sequence[Example], mtp_weight: float, packs: Sequence[MicroBatch]) -> Losses:
        def supervise(packs: Sequence[MicroBatch], term: Term | None) -> Losses:
            return run_batch(self.passes, packs, mtp_weight, self.spec.train.mtp_depth, term)

        return self.objective.losses(rows, packs, supervise)

    @torch.no_grad()
    def _survey(
        self, batches: Iterable[Sequence[Example]], look: Callable[[Sequence[Example], Sequence[MicroBatch]], None]
    ) -> None:
        self.model.eval()
        for rows, packs in prefetched(self._packs, batches):
            self._run(packs, partial(look, rows))

    def _run(
        self, packs: Sequence[MicroBatch], work: Callable[[Sequence[MicroBatch]], Result], documents: int = 0
    ) -> tuple[Result, Sequence[MicroBatch]]:
        """A batch that outgrows the estimate of its memory starts again in smaller packs, as do all after it.
        Only a process on its own can do that: others would be left waiting for it."""
        world = self.record.world
        while True:
            if self.model.training:  # for dropout
                _seed(seed_for(self.spec.train.seed, "step", self.step) + world.rank, self.model.device)
            self.optimizer.zero_grad()
            if self.model.training:
                balance.begin(self.passes, self.spec.moe, documents)
            try:
                return work(packs), packs
            except torch.OutOfMemoryError:
                longest = max((pack.tokens for pack in packs if len(pack.lengths) > 1), default=0)
                if world.size > 1 or (not longest and self.model.spare_bytes is None):
                    raise
            gc.collect()  # the failed pass's activations
            limit = 3 * (longest or max(pack.tokens for pack in packs)) // 4 or 1
            self.pack_tokens, self.model.spare_bytes = min(limit, self.pack_tokens or limit), None
            _log.warning(f"Step {self.step} ran out of memory. Packs are now of at most {limit:,} tokens, or one row.")
            packs = [pack.select(rows) for pack in packs for rows in group(pack.lengths, limit)]

    @torch.no_grad()
    def _validate(self) -> bool:
        """Whether the loss is the lowest that training has reached."""
        if not (validation := self.data.validation):
            return False
        self.record.settle(wait=True)  # pruning must not yet know of a best step that has no checkpoint
        self.model.eval()
        totals, weight, tokens, path = defaultdict[str, float](float), 0, 0, self.spec.data.validation
        for rows, packs in prefetched(self._packs, self._validation_batches()):
            losses, _ = self._run(packs, partial(self._losses, rows, 0.0))
            file = path if isinstance(path, str) else self.spec.data.path
            checks.check_finite({"validation loss": losses.loss}, self.step, rows, file)
            weight, tokens = weight + losses.weight, tokens + losses.supervised_tokens
            for name, value in losses.fields.items():
                totals[name] += value * losses.weight
        self.model.train()
        means = {name: total / weight for name, total in totals.items()}
        self.log("validation", step=self.step, **means, rows=len(validation), supervised_tokens=tokens)
        self.losses[self.step] = means["loss"]
        self.validations.losses += [(self.step, means["loss"])] if self.step else []
        return self.validations.last_is_best

    def _all_batches(self) -> Iterator[Sequence[Example]]:
        yield from (batch.rows for batch in self.data.feed.batches(self.spec.train, 0))
        yield from self._validation_batches()

    def _validation_batches(self) -> Iterator[Sequence[Example]]:
        validation, size = self.data.validation, self.spec.train.batch_size
        return (validation[start : start + size] for start in range(0, len(validation), size))

    def _due(self, every: int) -> bool:
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    def _packed(self, batch: Batch) -> tuple[Batch, list[MicroBatch]]:
        return batch, self._packs(batch.rows)[1]

    def _packs(self, rows: Sequence[Example]) -> tuple[Sequence[Example], list[MicroBatch]]:
        sides = list(sides_of(rows))
        return rows, self.passes.pack(sides, self.pack_tokens or sum(map(len, sides)), self._media)

    def _media(self, row: Example) -> dict[str, Tensor]:
        media = self.data.media(row)
        return {name: x.pin_memory() for name, x in media.items()} if self.model.device.type == "cuda" else media


def _seed(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` also formats a traceback for each kind of device that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _routing(loads: Tensor | None) -> dict[str, float]:
    """Both are means over the MoE layers."""
    if loads is None:
        return {}
    idle, skew = (loads == 0).float().mean(), (loads.amax(1) / loads.float().mean(1)).mean()
    return {"idle_experts": round(idle.item(), 5), "max_over_mean_expert_load": round(skew.item(), 3)}
