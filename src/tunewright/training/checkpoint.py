"""Saving and restoring checkpoints. `docs/reference.md` gives their format."""

from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from tunewright.distributed.fsdp import to_local
from tunewright.distributed.parallelize import ParallelModel
from tunewright.distributed.rendezvous import poll
from tunewright.distributed.world import ALONE, World
from tunewright.errors import CheckError, ModelError, RunError, StopTraining, TunewrightError
from tunewright.models.base import LoraTarget
from tunewright.models.lora import Factors, factor_names
from tunewright.runs import atomic
from tunewright.runs.folder import (
    IDENTITY,
    STATE,
    Event,
    Run,
    RunWriter,
    checkpoint_folder,
    dumps_with_checksum,
    is_claimed,
    read_inputs,
    read_state,
    verify_checksum,
)
from tunewright.training import hardware
from tunewright.training.optimizer import MOMENTS
from tunewright.weights.io import ShardedCheckpoint, named_shards, save_tensors, shard_file_name

_ADAPTER, _WEIGHTS, _OPTIMIZER = "adapter", "weights", "optimizer"
_SMALL_BYTES = 2**30
_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Snapshot:
    """One process's part of a checkpoint.

    The order of the rows, the learning rate and the random state all follow from the step, so none of them is saved.
    """

    step: int
    files: dict[str, dict[str, Tensor]]  # by their stems
    state: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shards in self.files.values() for shard in shards.values())

    def copy_to_host(self) -> "Snapshot":
        files = {stem: {k: x.to("cpu", copy=True) for k, x in shards.items()} for stem, shards in self.files.items()}
        return Snapshot(self.step, files, self.state)


def snapshot(
    step: int, parallel: ParallelModel, optimizer: torch.optim.Optimizer, progress: Mapping[str, Any]
) -> Snapshot:
    """Return views of the live tensors. Of those that several processes hold, only the primary's are included.

    `progress` is what else the loop needs to go on, which `restore` gives back.
    """
    files: dict[str, dict[str, Tensor]] = {_stem(parallel): {}, _OPTIMIZER: {}}
    for name, param in parallel.parameters.items():
        tensors = [(_stem(parallel), name, param.parameter)]
        tensors += [(_OPTIMIZER, f"{name}.{moment}", optimizer.state[param.parameter][moment]) for moment in MOMENTS]
        for stem, key, tensor in tensors if param.is_primary else ():
            if not to_local(tensor).isfinite().all():
                raise CheckError(
                    f"Step {step}: {key} is not finite after the update, so it was not saved. Lower train.lr."
                )
            files[stem].update(named_shards(key, to_local(tensor), param.shard))
    files[_stem(parallel)] |= {name: bias.parameter for name, bias in parallel.router_biases.items() if bias.is_primary}
    state = {"step": step, **progress, "sites": [asdict(target) for target in parallel.trainable.targets]}
    weights = [weight.name for weight in (*parallel.trainable.weights, *parallel.trainable.router_biases)]
    state |= {"weights": weights} if weights else {}
    return Snapshot(step, files, state)


def restore(folder: Path, parallel: ParallelModel, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Load a verified checkpoint of any layout, and return its state. Anything missing is an error."""
    state, trainable = read_state(folder), parallel.trainable
    weights = {weight.name for weight in trainable.weights}
    factors = {name for target in trainable.targets for name in factor_names(target, trainable.dora)}
    shapes = dict.fromkeys(weights | factors) | {
        name: param.shard.full_shape for name, param in parallel.parameters.items()
    }
    # Release 0.1.0 did not train a head that the config called tied. It begins now, from the base's.
    unsaved = set() if state["checksums"] else weights - {*state["weights"]}
    shapes = {name: shape for name, shape in shapes.items() if name not in unsaved}
    values = _open(folder, _stem(parallel), shapes | {weight.name: weight.shape for weight in trainable.router_biases})
    for name, bias in parallel.router_biases.items():
        bias.parameter.copy_(values.read(name))
    moments = _open(folder, _OPTIMIZER, {f"{name}.{m}": shape for name, shape in shapes.items() for m in MOMENTS})
    for name, param in parallel.parameters.items():
        if name in unsaved:
            continue
        param.shard.fill(to_local(param.parameter), partial(values.read, name))
        kept = optimizer.state[param.parameter] = {moment: torch.zeros_like(param.parameter) for moment in MOMENTS}
        for moment, tensor in kept.items():
            param.shard.fill(to_local(tensor), partial(moments.read, f"{name}.{moment}"))
        parallel.runner.world.advance()
        kept["step"] = torch.tensor(float(state["step"]), device=param.parameter.device)
    return state


def verify(folder: Path, world: World, stems: tuple[str, ...] = (_ADAPTER, _WEIGHTS, _OPTIMIZER)) -> None:
    """Compare the files of these kinds with their checksums. Each process reads its share of them."""
    files = [file for file in read_state(folder)["checksums"].items() if file[0].startswith(stems)]
    for name, checksum in files[world.rank :: world.size]:
        verify_checksum(folder / name, checksum)


def read_factors(folder: Path, dora: bool) -> Factors:
    """Read each adapter's tensors, with no need of the model."""
    verify(folder, ALONE, (_ADAPTER,))
    targets = TypeAdapter(list[LoraTarget]).validate_python(read_state(folder)["sites"])
    values = _open(folder, _ADAPTER, {name: None for target in targets for name in factor_names(target, dora)})
    factors = {target: tuple(map(values.read, factor_names(target, dora))) for target in targets}
    if not all(factor.isfinite().all() for pair in factors.values() for factor in pair):  # where there is no checksum
        raise RunError(f"{folder / _ADAPTER}.safetensors is damaged: it holds values that are not finite.")
    return factors


def open_weights(folder: Path) -> ShardedCheckpoint:
    """Open the weights that `method=full` trained."""
    verify(folder, ALONE, (_WEIGHTS,))
    return _open(folder, _WEIGHTS, dict.fromkeys(read_state(folder)["weights"]))


def _stem(parallel: ParallelModel) -> str:
    return _ADAPTER if parallel.trainable.targets else _WEIGHTS


def _open(folder: Path, stem: str, shapes: Mapping[str, tuple[int, ...] | None]) -> ShardedCheckpoint:
    try:
        saved = ShardedCheckpoint(folder, stem)
    except ModelError as error:
        raise RunError(f"The checkpoint is not whole. {error}") from None
    for name in sorted(saved.shapes.keys() | shapes.keys()):
        if name not in saved.shapes or name not in shapes or shapes[name] not in (None, saved.shapes[name]):
            path = folder / f"{stem}.safetensors"
            raise RunError(f"{path} does not match the run: {name} is missing, unknown or of another shape.")
    return saved


@dataclass
class Checkpointer:
    """Writes a run's events, and its checkpoints while training goes on.

    Only the main rank has a `writer`. The others add their files to its checkpoints, and write nothing else.
    """

    run: Run
    writer: RunWriter | None
    world: World
    on_event: Callable[[Event], None]
    keep_checkpoints: int | None
    stop_requested: bool = False  # by the listener
    _pending: Future[int] | None = None
    _is_small: bool = False

    def check_shared(self) -> None:
        """Make sure that every process sees the folder that the main rank claimed. NFS may be slow to show it."""
        self.world.gather()
        if not poll(lambda: is_claimed(self.run), _GRACE_SECONDS):
            raise RunError(f"{self.run.path} is not the folder that rank 0 has. It must be on a shared file system.")

    def log(self, kind: str, **fields: Any) -> None:
        if self.writer:
            try:
                self.on_event(self.writer.log(kind, **fields))
            except StopTraining:
                self.stop_requested = True

    def save(self, snapshot: Snapshot) -> None:
        """Start writing. Return once the tensors may change: when they are copied or, failing that, written."""
        self.announce(wait=True)
        copied, pool = 2 * snapshot.nbytes < hardware.host_share(self.world), ThreadPoolExecutor(1)
        self._pending = pool.submit(self._write, snapshot.copy_to_host() if copied else snapshot)
        self._is_small = self.world.is_main and snapshot.nbytes < _SMALL_BYTES
        pool.shutdown(wait=not copied)

    def announce(self, *, wait: bool) -> None:
        """Log the `checkpoint` event of one that has now been written. A small one is always waited for."""
        if self._pending and (wait or self._is_small or self._pending.done()):
            pending, self._pending = self._pending, None
            self.log("checkpoint", step=pending.result())
            self.prune()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Finish the checkpoint that is being written when the block ends, even if a later step has failed.

        Other processes must soon hear of a failure, so with several that wait is limited.
        """
        try:
            yield
        except Exception:
            if self._pending and futures.wait([self._pending], _GRACE_SECONDS if self.world.size > 1 else None).done:
                with suppress(TunewrightError):
                    self.announce(wait=True)
            raise
        self.announce(wait=True)

    def prune(self) -> None:
        if self.writer and self.keep_checkpoints:
            self.writer.prune(self.keep_checkpoints)

    def _write(self, snapshot: Snapshot) -> int:
        world, step, written = self.world, snapshot.step, {}
        with self.writer.checkpoint(step) if self.writer else nullcontext(Path()) as draft:
            folder = self.run.path / world.gather(draft.name, name=f"draft {step}")[0]
            for stem, shards in snapshot.files.items():
                if shards or world.is_main:
                    with atomic.writing(checkpoint_folder(self.run, step)):
                        file = folder / shard_file_name(stem, world.rank)
                        written[file.name] = save_tensors(file, shards, world.advance)
                        atomic.sync(file)
            everyones = world.gather(written, name=f"written {step}")
            if world.is_main:
                files = {name: checksum for ranks in everyones for name, checksum in ranks.items()}
                own = {IDENTITY: read_inputs(self.run)[IDENTITY], "checksums": files}
                (folder / STATE).write_text(dumps_with_checksum(snapshot.state | own))
        return step
