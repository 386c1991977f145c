"""The training loop. One step is `Trainer.train_step`, whose forward and backward passes are `run_micro_batches`."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from signal import NSIG, Signals
from typing import Any, TypeVar

import torch
from torch import Tensor

from tunewright.config.spec import MoeSpec, Spec
from tunewright.data.encoder import Example, Media, flatten_examples
from tunewright.data.loader import TrainingData, total_steps
from tunewright.data.packing import MicroBatch, pack_by_length, prefetched
from tunewright.data.prefixes import Prefixes, find_prefixes
from tunewright.data.report import TooManySkipped
from tunewright.distributed.fsdp import all_reduce_gradients
from tunewright.distributed.parallelize import ParallelModel
from tunewright.distributed.runner import DistributedRunner, ModelRunner
from tunewright.errors import RewardError
from tunewright.kernels.backend import send
from tunewright.kernels.loss import summed_cross_entropy
from tunewright.models.common.moe import LoadBalancer
from tunewright.plan.memory import GIB
from tunewright.plan.shapes import MoeBlock
from tunewright.runs import atomic
from tunewright.runs.child import stop_requests
from tunewright.runs.folder import checkpoint_folder, seed_for, validation_losses
from tunewright.training import checkpoint, checks, predictions
from tunewright.training.checkpoint import Checkpointer
from tunewright.training.checks import QueuedStep, StepLog
from tunewright.training.objectives import Objective
from tunewright.training.optimizer import Validations, build_optimizer, learning_rate, take_step

Result = TypeVar("Result")
_log = logging.getLogger("tunewright")


@dataclass(frozen=True)
class PackedBatch:
    """One step's rows for the whole job, and this process's micro-batches of them."""

    rows: Sequence[Example]
    micro_batches: Sequence[MicroBatch]
    fields: Mapping[str, Any] = field(default_factory=dict)  # an objective's own, for the event
    has_gradient: bool = field(default=True, kw_only=True)  # false if the objective knows that it is zero

    @cached_property
    def examples(self) -> list[Example]:
        """Every example of the rows. A preference pair has two, and a conversation may have several."""
        return list(flatten_examples(self.rows))

    def positions_of(self, micro_batch: MicroBatch, device: torch.device) -> Tensor:
        """Return where each of a micro-batch's sequences is in `examples`, with -1 for the padding."""
        positions = {example: position for position, example in enumerate(self.examples)}
        return send(torch.tensor([positions.get(example, -1) for example in micro_batch.rows]), device)


@dataclass(frozen=True)
class LossInput:
    """What a loss function gets for one micro-batch. It covers only the tokens in the loss mask."""

    index: int  # of the micro-batch
    batch: MicroBatch
    hidden: Tensor  # [targets, width]: the head's input
    targets: Tensor  # [targets]: the token that follows each
    positions: Tensor  # [targets]: in the micro-batch, on the host
    batch_targets: int  # how many the whole step has, over all micro-batches and processes
    head: Callable[[Tensor], Tensor]  # from hidden states to logits

    def sequence_log_probs(self) -> Tensor:
        """Return each sequence's log-probability, summed over those of its targets that are in this process."""
        ends = torch.searchsorted(self.positions, torch.tensor(self.batch.lengths).cumsum(0))
        counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
        sequences = zip(self.hidden.split(counts), self.targets.split(counts), strict=True)
        return -torch.stack([summed_cross_entropy(hidden, targets, self.head) for hidden, targets in sequences])


LossFunction = Callable[[LossInput], Tensor]  # returns the micro-batch's share of the step's loss


def cross_entropy(inputs: LossInput) -> Tensor:
    """Divide by the whole step's targets, so that the loss does not depend on how the batch is split."""
    return summed_cross_entropy(inputs.hidden, inputs.targets, inputs.head) / inputs.batch_targets


@dataclass(frozen=True)
class StepLoss:
    """A whole batch's losses. Reading one waits for the GPU, so it is best to queue other work first."""

    means: Tensor  # the loss, and then that of each depth of multi-token prediction (MTP)
    supervised_tokens: int
    expert_loads: Tensor | None = None
    metrics: dict[str, Tensor] = field(default_factory=dict)  # an objective's own, for the event
    pairs: int = 0  # if there are any, the loss and the metrics are means over pairs and not over tokens

    @property
    def loss(self) -> float:
        return self.means[0].item()

    @property
    def fields(self) -> dict[str, float]:
        return {"loss": self.loss} | {name: metric.item() for name, metric in self.metrics.items()}

    @property
    def results(self) -> dict[str, Tensor]:
        """Those fields and any MTP loss, still on the device."""
        ahead = {"mtp_loss": self.means[1:].double().mean()} if len(self.means) > 1 else {}
        return {"loss": self.means[0]} | self.metrics | ahead


def run_micro_batches(
    runner: ModelRunner,
    micro_batches: Sequence[MicroBatch],
    loss_function: LossFunction = cross_entropy,
    mtp_weight: float = 0.0,
    mtp_depth: int = 0,
    mtp_batches: Sequence[MicroBatch] | None = None,
) -> StepLoss:
    """Run each micro-batch forward and, where gradients are enabled, backward. This is gradient accumulation.

    With multi-token prediction (MTP), the gradient is that of loss + mtp_weight * mtp_loss, and `mtp_batches` may give
    MTP a different loss mask.
    """
    model, depth = runner.model, mtp_depth if mtp_weight else 0
    all_targets = [_Targets(runner, micro_batches, ahead=1)]  # the next token, and then those that MTP predicts
    all_targets += [_Targets(runner, mtp_batches or micro_batches, ahead) for ahead in range(2, depth + 2)]
    counts = [max(1, count) for count in runner.sum_counts([targets.count for targets in all_targets])]
    loss_functions = [loss_function, *[cross_entropy] * depth]
    weights = send(torch.tensor([1.0, *[mtp_weight / max(1, depth)] * depth]), model.device)
    totals, expert_loads = torch.zeros_like(weights), []

    def forward(index: int, previous_stage: Tensor | None = None) -> Tensor:
        with runner.saving_activations():
            output = model(micro_batches[index], depth if runner.is_last_stage else 0, previous_stage)
        if output.expert_loads is not None:
            expert_loads.append(output.expert_loads)
        if not runner.is_last_stage:
            return output.hidden
        terms = zip(loss_functions, all_targets, (output.hidden, *output.lookahead), counts, strict=True)
        losses = torch.stack([loss(targets.select(index, hidden, count)) for loss, targets, hidden, count in terms])
        totals.add_(losses.detach())
        return (losses * weights).sum()

    if isinstance(runner, DistributedRunner) and runner.meshes.layout.pp > 1:
        runner.run_pipeline(micro_batches, lambda index, hidden: runner.call(partial(forward, index, hidden)))
    else:
        for index in range(len(micro_batches)):
            loss = runner.call(partial(forward, index))  # on one process, this is just forward(index)
            if loss.requires_grad:
                loss.backward()
    loads = runner.finish_batch(expert_loads)
    return StepLoss(runner.all_reduce_sum(totals), counts[0], loads)


class _Targets:
    """The tokens that this process must predict in each micro-batch, a given number of positions ahead."""

    def __init__(self, runner: ModelRunner, micro_batches: Sequence[MicroBatch], ahead: int) -> None:
        self._runner, self._batches = runner, micro_batches
        self._on_host = [batch.targets(ahead, runner.scored(batch)) for batch in micro_batches]
        self._on_device = [
            [send(x, runner.model.device) for x in (self._places(batch, positions), targets)]
            for batch, (positions, targets) in zip(micro_batches, self._on_host, strict=True)
        ]
        self.count = sum(len(targets) for _, targets in self._on_host)

    def select(self, index: int, hidden: Tensor, batch_targets: int) -> LossInput:
        """Pick out the hidden states that have a target."""
        batch, (indices, targets) = self._batches[index], self._on_device[index]
        selected, positions = hidden.index_select(0, indices), self._on_host[index][0]
        return LossInput(index, batch, selected, targets, positions, batch_targets, self._runner.model.logits)

    def _places(self, batch: MicroBatch, positions: Tensor) -> Tensor:
        """Return where these positions are in this process's hidden states."""
        return torch.from_numpy(batch.tree.places[positions.numpy()] - self._runner.scored(batch).start)


class Trainer:
    """Takes a run's steps, validates and saves. Every process has one, and they all make the same decisions."""

    def __init__(
        self, spec: Spec, parallel: ParallelModel, data: TrainingData, objective: Objective, checkpointer: Checkpointer,
        restarts: Sequence[int] = (),
    ) -> None:  # fmt: skip
        """Continue from the run's latest checkpoint, if it has one. The schedule begins again after each restart."""
        self.restarts = restarts
        self.spec, self.parallel, self.data, self.objective = spec, parallel, data, objective
        self.model, self.runner = parallel.model, parallel.runner
        self.checkpointer, self.log = checkpointer, checkpointer.log
        self.run, self.world = checkpointer.run, checkpointer.world
        self.micro_batch_tokens = spec.train.pack_tokens if spec.data.packing else 1  # then each example runs alone
        self.optimizer = build_optimizer(parallel, spec.train)
        self.steps = total_steps(data.loader.count(spec.train), spec.train)
        self.step = self.updated_step = self.saved_step = self.run.last_step
        losses = {step: loss for step, loss in validation_losses(self.run).items() if self.step and step <= self.step}
        self.validations = Validations.of(spec.train, data.loader.count(spec.train), losses, max(restarts, default=0))
        self.without_gradient = set(parallel.trainable.matrices)  # those that no gradient has been seen to reach
        self.data_position: dict[str, Any] = {}  # in streamed data, after the latest step
        past = self.run.events("step") if self.step else []
        self.step_log = StepLog(self._log_step, self.model.device, spec.data.path, past)
        self.sample: predictions.Sample = {}  # the rows whose predictions each checkpoint keeps
        self.notes: list[str] = []  # for the `end` event
        objective.setup(self)
        if self.step:
            state = checkpoint.restore(checkpoint_folder(self.run, self.step), parallel, self.optimizer)
            self.without_gradient, self.data_position = set(state["unproven"]), state.get("position", {})

    def train_step(self, batch: PackedBatch) -> QueuedStep:
        """Queue one step on the device, from a batch to the optimizer's update. Nothing here reads its results."""
        batch = self.objective.make_batch(self, batch)
        loss, batch = self._retry_if_out_of_memory(self._accumulate_gradients, batch)
        grad_norm = self._reduce_gradients()
        if batch.has_gradient:
            checks.check_gradients_arrive(self.parallel, self.without_gradient, self.step, batch.rows)

        lr = learning_rate(self.step, self.steps, self.spec.train, self.restarts)
        max_norm = self.spec.train.max_grad_norm
        clip = (max_norm / (grad_norm + 1e-6)).clamp(max=1) if max_norm else torch.ones_like(grad_norm)
        take_step(self.optimizer, lr, clip, self.model.dtype)
        self.updated_step = self.step

        results = (
            loss.results | self._balance_experts() | {"grad_norm": grad_norm} | _routing_metrics(loss.expert_loads)
        )
        fields = {
            "lr": lr,
            "rows": len(batch.rows),
            "images": sum(len(example.images) for example in batch.examples),
            "tokens": sum(map(len, batch.examples)),
            "computed_tokens": self.runner.count_computed(batch.micro_batches),
            "supervised_tokens": loss.supervised_tokens if batch.rows else 0,
            "packs": len(batch.micro_batches),
            **batch.fields,
        }
        return QueuedStep(self.step, batch.rows, results, fields | self._peak_memory() | self.data_position)

    def _accumulate_gradients(self, batch: PackedBatch) -> StepLoss:
        _seed(seed_for(self.spec.train.seed, "step", self.step) + self.world.rank, self.model.device)  # for dropout
        self.optimizer.zero_grad()
        if self.spec.moe != MoeSpec():
            self.model.balancer = LoadBalancer(self.spec.moe, len(batch.examples))
        return self.objective.compute_loss(self, batch)  # which calls `forward_backward`

    def _reduce_gradients(self) -> Tensor:
        """Sum the gradients over their replicas, and return their norm over the whole job."""
        parameters = self.parallel.parameters.values()
        all_reduce_gradients(parameters, getattr(torch, self.spec.parallel.reduce_dtype))
        local = torch.nn.utils.get_total_norm([one.gradient for one in parameters if one.is_primary])
        return self.runner.all_reduce_sum(local.to(self.model.device, torch.float64).square()).sqrt().float()

    def _balance_experts(self) -> dict[str, Tensor]:
        """Move the routers' biases, and return the balancing loss as a mean over the MoE layers."""
        balancer, self.model.balancer = self.model.balancer, None
        if balancer is None:
            return {}
        balancer.update_biases(self.runner.all_reduce_in_stage)
        if not self.spec.moe.balance_weight:
            return {}
        total = torch.stack([torch.zeros((), device=self.model.device), *balancer.losses]).sum()
        return {"balance_loss": self.runner.all_reduce_sum(total).double() / self._moe_layers}

    # What objectives call

    def forward_backward(
        self,
        micro_batches: Sequence[MicroBatch],
        loss_function: LossFunction = cross_entropy,
        mtp_batches: Sequence[MicroBatch] | None = None,
    ) -> StepLoss:
        """Run the micro-batches through this job's model. MTP counts only in training."""
        mtp_weight = (self.model.training and self.spec.train.mtp_weight) or 0.0
        with self.model.keeping_casts(self.model.cast_bytes) if self.spec.method == "full" else nullcontext():
            return run_micro_batches(
                self.runner, micro_batches, loss_function, mtp_weight, self.spec.train.mtp_depth, mtp_batches
            )

    @torch.no_grad()
    def forward_only(
        self, micro_batches: Sequence[MicroBatch], visit: Callable[[LossInput], None], runner: ModelRunner | None = None
    ) -> None:
        """Show each micro-batch's output to `visit`, without gradients. `runner` may be another model's."""

        def no_loss(inputs: LossInput) -> Tensor:
            visit(inputs)
            return torch.zeros((), device=self.model.device)

        run_micro_batches(runner or self.runner, micro_batches, no_loss)

    def log_probs(self, batch: PackedBatch) -> Tensor:
        """Return the log-probability of each example's targets, on every process and without gradients.

        The random state is left as it was, so that a later pass drops out the same values.
        """
        device = self.model.device
        totals = torch.zeros(len(batch.examples) + 1, device=device)  # the last is for padding

        def add(inputs: LossInput) -> None:
            totals[batch.positions_of(inputs.batch, device)] += inputs.sequence_log_probs()

        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self.forward_only(batch.micro_batches, add)
        return self.runner.all_reduce_sum(totals)[:-1]

    def pack(self, rows: Sequence[Example], media: Callable[[Example], Media] | None = None) -> PackedBatch:
        """Pack a step's rows into this process's micro-batches, and read their images."""
        examples = list(flatten_examples(rows))
        limit = self.micro_batch_tokens or sum(map(len, examples))
        prefixes = self._find_prefixes(examples)
        return PackedBatch(rows, self.runner.pack(examples, limit, media or self.pinned_media, prefixes))

    def pinned_media(self, example: Example) -> Media:
        media = self.data.media(example)
        return {name: x.pin_memory() for name, x in media.items()} if self.model.device.type == "cuda" else media

    @torch.no_grad()
    def evaluate_batches(
        self, batches: Iterable[Sequence[Example]], work: Callable[[PackedBatch], Result]
    ) -> list[Result]:
        """Call `work` on each batch, with the model in evaluation mode and without gradients."""
        self.model.eval()
        self.optimizer.zero_grad()
        read = partial(self.objective.read_batch, self)
        results = [self._retry_if_out_of_memory(work, batch)[0] for batch in prefetched(read, batches)]
        self.model.train()
        return results

    def all_batches(self) -> Iterator[Sequence[Example]]:
        """Yield the rows of every step of the run, and then those of validation."""
        yield from (batch.rows for batch in self.data.loader.batches(self.spec.train, 0))
        yield from self.validation_batches(self.spec.train.batch_size)

    def validation_batches(self, size: int) -> Iterator[Sequence[Example]]:
        return (self.data.validation[start : start + size] for start in range(0, len(self.data.validation), size))

    # The loop around the steps

    def train(self) -> None:
        """Take the run's remaining steps, until the last, early stopping, a signal or the listener's request."""
        settings = self.spec.train
        if settings.save:
            self.sample = predictions.choose_sample(self.data.validation or self.data.training, self.data.media)
            if self.world.is_main:
                predictions.save_sample(self.run, self.sample)
        if self.step == 0:
            self.objective.before_first_step(self)
        self.model.train()
        with (
            stop_requests() as signals,
            self.checkpointer.finishing(),
            self.step_log,
            self._saving_if_input_fails(),
            _gc_frozen(self.model.device),
        ):
            if self.step == 0:
                self.validate()
            self.step_log.start_clock()
            for position, batch in self._remaining_batches():
                self.step, self.data_position = self.step + 1, position
                is_last = self.step == self.steps
                if position:  # each process reads streamed data for itself
                    checks.check_same_rows(self.runner, self.step, batch.rows)
                with _profiled(settings.trace if is_last and self.world.is_main else None):
                    queued = self.train_step(batch)
                self.step_log.add(queued, may_wait=self._runs_ahead and not (is_last or signals))

                is_best = (is_last or self.validations.is_due(self.step)) and self.validate()
                ending = is_last or self.validations.out_of_patience
                stop_signal = self.runner.all_reduce_max(
                    signals[0] if signals else NSIG * self.checkpointer.stop_requested
                )
                is_due = settings.save_every and self.step % settings.save_every == 0
                if settings.save and (is_best or ending or stop_signal or is_due):
                    self._save()
                if ending:
                    break
                if stop_signal:
                    self.step_log.flush()
                    self.checkpointer.announce(wait=True)
                    self.log("stop", step=self.step, signal=Signals(stop_signal).name if stop_signal < NSIG else None)
                    return
                self.step_log.start_clock()
        self.checkpointer.prune()  # a process that was killed after its last save may have left some
        self.log("end", step=self.step, early=self.step < self.steps, **({"notes": self.notes} if self.notes else {}))

    def validate(self) -> bool:
        """Log the validation loss, and return whether it is the lowest that training has reached."""
        if not self.data.validation:
            return False
        self.step_log.flush()
        self.checkpointer.announce(wait=True)  # or pruning could see a new best step before it is saved
        fields = self.objective.validate(self)
        self.log("validation", step=self.step, **fields, rows=len(self.data.validation))
        self.validations.losses[self.step] = fields["loss"]
        return self.validations.last_is_best

    def validation_loss(self) -> dict[str, Any]:
        """Return the means of the objective's loss and metrics over the validation rows."""
        file = self.spec.data.validation if isinstance(self.spec.data.validation, str) else self.spec.data.path

        def measure(batch: PackedBatch) -> StepLoss:
            loss = self.objective.compute_loss(self, self.objective.make_batch(self, batch))
            checks.check_finite({"validation loss": loss.loss}, self.step, batch.rows, file)
            return loss

        losses = self.evaluate_batches(self.validation_batches(self.spec.train.batch_size), measure)
        weights = [loss.pairs or loss.supervised_tokens for loss in losses]
        means = {
            name: sum(loss.fields[name] * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)
            for name in losses[0].fields
        }
        return means | {"supervised_tokens": sum(loss.supervised_tokens for loss in losses)}

    def _remaining_batches(self) -> Iterator[tuple[dict[str, Any], PackedBatch]]:
        """Yield each step's position in the data and its batch, which is packed while the step before it runs."""
        if self.validations.out_of_patience:
            return
        past = self.run.events("step") if self.step else []
        past = [{"step": self.step, **self.data_position}] if self.data_position else past
        batches = self.data.loader.batches(self.spec.train, self.step, past)
        yield from prefetched(lambda batch: (batch.fields, self.objective.read_batch(self, batch.rows)), batches)

    @contextmanager
    def _saving_if_input_fails(self) -> Iterator[None]:
        """If streamed data or a reward turns out bad, keep what was learned until then."""
        try:
            yield
        except (TooManySkipped, RewardError) as error:
            if not (self.spec.train.save and self.updated_step):
                raise
            self.step = self.updated_step
            if self.saved_step < self.step:
                self._save()
            self.checkpointer.announce(wait=True)
            saved = f"Step {self.step} is saved, and --resume continues from it."
            raise type(error)(f"{str(error).removesuffix('.')}. {saved}") from error.__cause__

    def _retry_if_out_of_memory(
        self, work: Callable[[PackedBatch], Result], batch: PackedBatch
    ) -> tuple[Result, PackedBatch]:
        """Call `work`. If it runs out of memory, shrink the micro-batches for the rest of the run and call it again.

        Only a single process can retry, since others would be left waiting for it.
        """
        while True:
            try:
                return work(batch), batch
            except torch.OutOfMemoryError:
                splittable = max(
                    (one.computed_tokens for one in batch.micro_batches if len(one.lengths) > 1), default=0
                )
                if self.world.size > 1 or (not splittable and self.model.spare_bytes is None):
                    raise
            gc.collect()  # the failed pass's activations
            if self.model.cast_bytes:  # these only save time, so they go first
                self.model.cast_bytes = 0
                continue
            if self.model.cuda_graphs:
                self.model.cuda_graphs = None
                gc.collect()
                _log.warning(f"Step {self.step} ran out of memory, so the rest of this run uses no CUDA graphs.")
                continue
            limit = 3 * (splittable or max(one.tokens for one in batch.micro_batches)) // 4 or 1
            self.micro_batch_tokens, self.model.spare_bytes = min(limit, self.micro_batch_tokens or limit), None
            _log.warning(
                f"Step {self.step} ran out of memory. Micro-batches now have at most {limit:,} tokens, or one row."
            )
            smaller = [one.select(some) for one in batch.micro_batches for some in pack_by_length(one.lengths, limit)]
            batch = replace(batch, micro_batches=smaller)

    @property
    def _runs_ahead(self) -> bool:
        """Whether a step may be queued before the last is read. Several processes wait for each other in any case."""
        return self.model.device.type == "cuda" and self.world.size == 1 and not self.spec.train.trace

    def _log_step(self, **fields: Any) -> None:
        self.checkpointer.announce(wait=False)
        self.log("step", **fields)

    def _save(self) -> None:
        self.step_log.flush()  # which stops the run if the step was not finite
        progress = {
            "unproven": sorted(self.without_gradient),
            "validations": [*self.validations.losses.items()],
            "position": self.data_position,
        }
        snapshot = checkpoint.snapshot(self.step, self.parallel, self.optimizer, progress)
        if self.sample and (predicted := self._predict_sample()) and self.world.is_main:
            snapshot.files[predictions.PREDICTIONS] = predicted
        self.checkpointer.save(snapshot)
        self.saved_step = self.step

    def _predict_sample(self) -> dict[str, Tensor]:
        """Return the model's predictions on the sample. A lack of memory costs only them, and not the checkpoint."""
        table, device = predictions.PredictionTable(self.sample, self.model), self.model.device
        limit = self.micro_batch_tokens or sum(map(len, self.sample))
        micro_batches = self.runner.pack([*self.sample], limit, self.sample.__getitem__)
        self.model.eval()
        self.optimizer.zero_grad()
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self.forward_only(
                    micro_batches, lambda one: table.add(one.batch, one.positions, one.hidden, one.targets)
                )
        except torch.OutOfMemoryError:
            if self.world.size > 1:  # the others are waiting for this process
                raise
            _log.warning(f"Step {self.step} is saved without its predictions, for lack of memory.")
            return {}
        finally:
            self.model.train()
        return table.tensors(self.runner.all_reduce_sum)

    def _find_prefixes(self, examples: Sequence[Example]) -> list[Prefixes]:
        spec = self.spec
        if not (spec.treats_examples_alike and self.runner.shares_prefixes):
            return []
        return find_prefixes(examples, self.data.image_token, spec.train.mtp_depth if spec.train.mtp_weight else 0)

    def _peak_memory(self) -> dict[str, float]:
        if self.model.device.type != "cuda":
            return {}
        peak = self.runner.all_reduce_max(torch.cuda.max_memory_allocated(self.model.device))
        return {"peak_gib": round(peak / GIB, 2)}

    @cached_property
    def _moe_layers(self) -> int:
        """How many times a forward pass of the whole model goes through a mixture of experts."""
        blocks = self.model.family.shape(self.spec, "bf16", str).blocks
        return sum(count * block.uses for block, count in blocks.items() if isinstance(block, MoeBlock))


def _seed(seed: int, device: torch.device) -> None:
    """Seed only this device. `torch.manual_seed` also formats a traceback for each kind that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _routing_metrics(loads: Tensor | None) -> dict[str, Tensor]:
    """Return how unevenly the experts were used, as means over the MoE layers."""
    if loads is None:
        return {}
    idle, skew = (loads == 0).float().mean(), (loads.amax(1) / loads.float().mean(1)).mean()
    return {"idle_experts": idle, "max_over_mean_expert_load": skew}


@contextmanager
def _gc_frozen(device: torch.device) -> Iterator[None]:
    """Hide existing objects from the garbage collector, whose full passes over them would leave a GPU idle."""
    if device.type != "cuda":
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _profiled(file: str | None) -> Iterator[None]:
    """Write a trace in Chrome's format, which Perfetto reads. Without a file, nothing is profiled."""
    if not file:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    with atomic.staged(Path(file).expanduser()) as draft:
        profiler.export_chrome_trace(str(draft))
