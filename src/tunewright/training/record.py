"""What a run writes to its folder: events, and checkpoints that are written while training goes on."""

from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewright.distributed.store import poll
from tunewright.distributed.world import World
from tunewright.errors import RunError, TunewrightError
from tunewright.runs import atomic, checksums
from tunewright.runs.folder import IDENTITY, STATE, Event, Run, RunWriter, checkpoint_folder, is_claimed, read_inputs
from tunewright.training.checkpoints import Snapshot
from tunewright.weights.files import save_tensors
from tunewright.weights.pieces import file_name

_BRIEF_BYTES = 2**30
_GRACE_SECONDS = 30


@dataclass
class Record:
    """Only the leader has a `writer`. The others add their files to its checkpoints, and write nothing else."""

    run: Run
    writer: RunWriter | None
    world: World
    on_event: Callable[[Event], None]
    keep_checkpoints: int | None
    host_bytes: Callable[[], int]  # free for this process
    _pending: Future[int] | None = field(default=None, init=False)
    _brief: bool = field(default=False, init=False)

    def check_shared(self) -> None:
        """Every process must see the folder that the leader has just claimed. NFS may take a while to show it."""
        self.world.gather()
        if not poll(lambda: is_claimed(self.run), _GRACE_SECONDS):
            raise RunError(f"{self.run.path} is not the folder that rank 0 has. It must be on a shared file system.")

    def log(self, kind: str, **fields: Any) -> None:
        if self.writer:
            self.on_event(self.writer.log(kind, **fields))

    def save(self, snapshot: Snapshot) -> None:
        """Returns once training may change the tensors: when they are copied or, with no room for that, written."""
        self.settle(wait=True)
        copied, pool = 2 * snapshot.nbytes < self.host_bytes(), ThreadPoolExecutor(1)
        self._pending = pool.submit(self._write, snapshot.copy_to_host() if copied else snapshot)
        self._brief = self.world.is_main and snapshot.nbytes < _BRIEF_BYTES
        pool.shutdown(wait=not copied)

    def settle(self, *, wait: bool) -> None:
        """Announce a checkpoint that has now been written. One that takes only moments is always waited for."""
        if self._pending and (wait or self._brief or self._pending.done()):
            pending, self._pending = self._pending, None
            self.log("checkpoint", step=pending.result())
            self.prune()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A checkpoint of a good step is finished even if a later step fails. Other processes must soon hear of the
        failure, though, and that ends it."""
        try:
            yield
        except Exception:
            if self._pending and futures.wait([self._pending], _GRACE_SECONDS if self.world.size > 1 else None).done:
                with suppress(TunewrightError):
                    self.settle(wait=True)
            raise
        self.settle(wait=True)

    def prune(self) -> None:
        if self.writer and self.keep_checkpoints:
            self.writer.prune(self.keep_checkpoints)

    def _write(self, snapshot: Snapshot) -> int:
        world, step, written = self.world, snapshot.step, {}
        with self.writer.checkpoint(step) if self.writer else nullcontext(Path()) as draft:
            folder = self.run.path / world.gather(draft.name, name=f"draft {step}")[0]
            for stem, pieces in snapshot.files.items():
                if pieces or world.is_main:
                    with atomic.writing(checkpoint_folder(self.run, step)):
                        file = folder / file_name(stem, world.rank)
                        written[file.name] = save_tensors(file, pieces, world.advance)
                        atomic.sync(file)
            everyones = world.gather(written, name=f"written {step}")
            if world.is_main:
                files = {name: checksum for ranks in everyones for name, checksum in ranks.items()}
                own = {IDENTITY: read_inputs(self.run)[IDENTITY], "checksums": files}
                (folder / STATE).write_text(checksums.dumps(snapshot.state | own))
        return step
