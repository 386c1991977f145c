"""A run folder. `docs/runs.md` describes its files."""

import fcntl
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunewright.config.spec import Spec, settings
from tunewright.errors import Conflict, RunError
from tunewright.runs import atomic, checksums

Event = dict[str, Any]
Step = int | str | None  # a checkpoint's step, "best", "last", or None for the default

SPEC = "spec.yaml"
INPUTS = "inputs.json"
EVENTS = "events.jsonl"
MARKER = "latest_checkpointed_iteration.txt"
STATE = "state.json"  # in a checkpoint's folder
EXPORTS = "exports.jsonl"
REPORT = "report.html"
TRACKING = "tracking"
STYLES = "styles"  # in INPUTS: how the rows' answers are asked for. Runs from release 0.1.0 lack it
IDENTITY = "run"  # in INPUTS and STATE: a digest of the inputs with which the run began
SETTINGS = "settings"  # in INPUTS: those that decide the result
_LOCK = ".lock"
_log = logging.getLogger("tunewright")


class Run:
    """A run folder, to read from. It may still be training."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def exists(self) -> bool:
        return (self.path / SPEC).is_file()

    @property
    def spec(self) -> Spec:
        """The settings as the run resolved them."""
        if not self.exists():
            raise RunError(f"{self.path} is not a run: it has no {SPEC}.")
        return Spec.load(self.path / SPEC)

    @property
    def last_step(self) -> int:
        """The step of the latest whole checkpoint, or 0."""
        try:
            marked = int((self.path / MARKER).read_text())
        except (OSError, ValueError):
            marked = 0
        # A folder takes its name only once it is whole. A server's copy of a run has the marker alone.
        steps = _checkpoint_steps(self)
        return marked if marked in steps or not steps else steps[-1]

    @property
    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint."""
        last = self.last_step
        return [step for step in _checkpoint_steps(self) if step <= last]

    @property
    def best_step(self) -> int | None:
        """The checkpoint with the lowest validation loss, if any was validated."""
        losses = validation_losses(self)
        return min((step for step in self.saved_steps if step in losses), key=losses.__getitem__, default=None)

    def events(self, kind: str | None = None) -> list[Event]:
        """The events so far, of one kind or of all."""
        file, events = self.path / EVENTS, []
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []  # an unended line is still being written
        for number, line in enumerate(lines, start=1):
            try:
                event = json.loads(line)
                events += [event] if kind in (event["event"], None) else []
                if event["event"] in ("step", "validation") and not {"step", "loss"} <= event.keys():
                    raise KeyError
            except (ValueError, KeyError, TypeError):
                raise RunError(f"{file} is damaged. Remove line {number}, which is not an event.") from None
        return events


def checkpoint_folder(run: Run, step: int) -> Path:
    return run.path / f"iter_{step:07d}"


def run_at(path: Path) -> Run:
    """The run that this folder is, or of which it is a checkpoint."""
    return Run(path.parent if path.name.startswith("iter_") else path)


def choose_step(run: Run, step: Step) -> int:
    """The checkpoint to use: by default the best if any was validated, and else the last. It says which."""
    if not (saved := _checkpoint_steps(run)):
        raise RunError(f"{run.path} has no checkpoint yet. Train until it saves one.")
    if step not in (None, "best", "last"):
        if str(step).lstrip("0") not in map(str, saved):
            steps = ", ".join(map(str, saved))
            raise RunError(f"{run.path} has no checkpoint {step}. Choose best, last, or one of {steps}.")
        return int(str(step))
    last, newest = run.last_step, saved[-1]
    if newest > last and newest in [event.get("step") for event in run.events("checkpoint")]:
        raise RunError(
            f"{run.path / MARKER} names step {last}, but step {newest} is saved. Correct it, or give --step N."
        )
    if step == "last" or not ((best := run.best_step) or step):
        return last
    if not best:
        raise RunError(f"{run.path} has no best checkpoint, since none was validated. Train with data.validation.")
    if step is None:
        other = f" The last is step {last}, which --step last gives." * (best != last)
        level = logging.WARNING if other else logging.INFO
        _log.log(level, f"Using step {best} of {run.path}, which has the lowest validation loss.{other}")
    return best


def validation_losses(run: Run) -> dict[int, float]:
    """By step. The latest checkpoint's own record is preferred to the events, since it has a checksum."""
    with suppress(RunError, KeyError):
        return dict(read_state(checkpoint_folder(run, run.last_step))["validations"])
    return {event["step"]: event["loss"] for event in run.events("validation")}


def read_state(folder: Path) -> dict[str, Any]:
    """A checkpoint's, which is refused if it is damaged or belongs to another step or run."""
    state: dict[str, Any] = {"weights": [], "checksums": {}} | checksums.read(folder / STATE)
    if missing := {"step", "unproven", "sites"} - state.keys():
        raise RunError(f"{folder / STATE} is damaged: it has no {min(missing)}.")
    run = Run(folder.parent)
    if folder.name != checkpoint_folder(run, int(state["step"])).name:
        raise RunError(f"{folder} holds the checkpoint of step {state['step']}. Give it its own name again.")
    if IDENTITY in state and state[IDENTITY] != read_inputs(run).get(IDENTITY, state[IDENTITY]):
        raise RunError(f"{folder} is a checkpoint of another run. Move it back there.")
    return state


def read_inputs(run: Run) -> dict[str, Any]:
    """What the run was made from: its settings, its chat template, and fingerprints of the model and the data."""
    return checksums.read(run.path / INPUTS)


def stored_spec(run: Run) -> Spec:
    """The run's settings. They are refused if any that decides the result is not the one that it was trained with."""
    now = settings(spec := run.spec, "json")
    for key, then in read_inputs(run).get(SETTINGS, {}).items():
        if now.get(key, then) != then:
            raise RunError(
                f"{run.path / SPEC} is damaged or was edited: the run was trained with {key}={then}, "
                f"not {now[key]}. Restore that value."
            )
    return spec


def read_exports(run: Run) -> list[dict[str, Any]]:
    """This is only a log, so a damaged line is passed over."""
    file, exports = run.path / EXPORTS, []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            exports += [entry] if {"path", "step"} <= (entry := checksums.loads(line)).keys() else []
    return exports


def record_export(run: Run, report: dict[str, Any]) -> None:
    """It is appended, since several exports may end at once."""
    file = run.path / EXPORTS
    with atomic.writing(file), file.open("a") as stream:
        was_cut = stream.tell() and not file.read_bytes().endswith(b"\n")
        stream.write("\n" * bool(was_cut) + checksums.dumps(report))


def _checkpoint_steps(run: Run) -> list[int]:
    return sorted(int(folder.name[5:]) for folder in run.path.glob("iter_" + "[0-9]" * 7))


def is_claimed(run: Run) -> bool:
    """Now, or at some time. Listing its parent makes NFS look again."""
    with suppress(OSError):
        list(run.path.absolute().parent.iterdir())
    return (run.path / _LOCK).exists()


def is_training(run: Run) -> bool:
    try:
        with (run.path / _LOCK).open() as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def check_available(run: Run, resume: bool) -> None:
    """Refuse a folder that is in use or that would be overwritten. Creates nothing."""
    if (run.path / _LOCK).exists():
        with locked(run.path):
            pass
    _check_contents(run, resume)


@contextmanager
def claim(run: Run, resume: bool) -> Iterator["RunWriter"]:
    """Be the folder's only writer."""
    with atomic.writing(run.path):
        run.path.mkdir(parents=True, exist_ok=True)
    with locked(run.path):
        _check_contents(run, resume)
        yield RunWriter(run)


class RunWriter:
    def __init__(self, run: Run) -> None:
        self.run = run

    def begin(self, spec: Spec, inputs: dict[str, Any]) -> None:
        """Record what is about to run, and forget whatever happened after the latest checkpoint."""
        path, step = self.run.path, self.run.last_step
        for leftover in path.glob(f".*{atomic.PARTIAL}"):
            atomic.remove(leftover)
        kept = [event for event in self.run.events() if step and event.get("step", 0) <= step]
        made = read_inputs(self.run).get(IDENTITY) if step and (path / INPUTS).exists() else None
        inputs = inputs | {IDENTITY: made or checksums.digest_of(inputs)}
        atomic.write_text(path / INPUTS, checksums.dumps(inputs, indent=2))
        atomic.write_text(path / SPEC, spec.to_yaml())
        atomic.write_text(path / EVENTS, "".join(json.dumps(event) + "\n" for event in kept))
        if step:  # it may have been lost or damaged
            atomic.write_text(path / MARKER, str(step))

    def log(self, kind: str, **fields: Any) -> Event:
        event = {"event": kind, **fields, "time": round(time.time(), 3)}
        file = self.run.path / EVENTS
        with atomic.writing(file), file.open("a") as stream:
            stream.write(json.dumps(event, allow_nan=False) + "\n")
        return event

    @contextmanager
    def checkpoint(self, step: int) -> Iterator[Path]:
        """Yield a folder to fill. The marker moves to it only when it, and the events before it, are on disk."""
        folder = checkpoint_folder(self.run, step)
        atomic.remove(folder)  # a process killed before it moved the marker leaves one
        with atomic.new_folder(folder) as draft:
            yield draft
            atomic.sync(self.run.path / EVENTS)
        atomic.write_text(self.run.path / MARKER, str(step))

    def prune(self, keep: int) -> None:
        """Remove all but the last `keep` checkpoints and the best. Each is renamed first, so none is half there."""
        for step in set(self.run.saved_steps[:-keep]) - {self.run.best_step}:
            folder = checkpoint_folder(self.run, step)
            with atomic.writing(folder):
                atomic.remove(folder.rename(folder.with_name(f".{folder.name}{atomic.PARTIAL}")))


def _check_contents(run: Run, resume: bool) -> None:
    if run.exists():
        if not resume:
            raise RunError(f"{run.path} already holds a run. Continue it with --resume, or choose another --out.")
    elif run.path.exists() and not (run.path.is_dir() and all(map(_is_preliminary, run.path.iterdir()))):
        raise Conflict(f"{run.path} is neither a run nor an empty folder.", "Choose another --out.")


def _is_preliminary(path: Path) -> bool:
    """Whether a process killed before it wrote its spec could have left this."""
    if path.name == INPUTS:
        return path.with_name(_LOCK).exists()
    return path.name in (_LOCK, f".{INPUTS}{atomic.PARTIAL}", f".{SPEC}{atomic.PARTIAL}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel drops this lock when its process ends, so a killed run never leaves the folder blocked."""
    with atomic.writing(folder):
        stream = (folder / _LOCK).open("a")
    with stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"{folder} is in use by another run. Stop that one, or choose another --out.") from None
        yield
