"""A run folder: reading it, writing it, following and describing its events, and verifying its files.

`docs/reference.md` describes it for users.
"""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic_core import from_json

from tunewright.config.spec import Spec, settings
from tunewright.errors import Conflict, RunError
from tunewright.runs import atomic
from tunewright.training.objectives import objective_of

Event = dict[str, Any]
Step = int | str | None  # a checkpoint's step, "best", "last", or None for the default
Measure = Literal["loss", "reward"]  # what a run validates by
BEST_BY = {"loss": "the lowest validation loss", "reward": "the highest validation reward"}
NO_GAIN = {"loss": "the validation loss no longer fell", "reward": "the validation reward no longer rose"}

SPEC = "spec.yaml"
INPUTS = "inputs.json"
EVENTS = "events.jsonl"
MARKER = "latest_checkpointed_iteration.txt"
STATE = "state.json"  # in a checkpoint's folder
EXPORTS = "exports.jsonl"
REPORT = "report.html"
TRACKING = "tracking"
GIVEN_ROWS = "given_rows"  # a folder, for data that was given in Python
STYLES = "styles"  # in INPUTS: how the rows' answers are asked for. Runs from release 0.1.0 lack it
IDENTITY = "run"  # in INPUTS and STATE: a digest of the inputs with which the run began
SETTINGS = "settings"  # in INPUTS: those that decide the result
FROM_SHARED = "from_shared_experts"  # in INPUTS: the run said lora.experts=shared, adapted none, and now says none
RESTARTS = "restarts"  # in INPUTS: the steps at which the run had finished, and was then trained for longer
LENGTH = ("train.epochs", "train.max_steps")
_CHECKSUM = "checksum"  # the key in a JSON object that holds a digest of the rest
_LOCK = ".lock"
_DIGITS = 4  # of a loss or a reward in a verdict; a smaller change counts as none
_log = logging.getLogger("tunewright")

EACH_REWARD = "rewards."  # begins the name of one of several rewards
SAMPLING_FIGURES = {  # the label and the format of each field that describes sampled answers
    "reward": ("reward", ".4f"),
    "reward_std": ("reward spread", ".4f"),
    "answer_length": ("answer length", ",.1f"),
    "cut_off": ("cut off", ".0%"),
    "entropy": ("entropy", ".3f"),
}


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
        """The checkpoint with the lowest validation loss or the highest reward, if any was validated."""
        losses = validation_losses(self)
        return best_of({step: losses[step] for step in self.saved_steps if step in losses})

    def events(self, kind: str | None = None) -> list[Event]:
        """Return the events so far, of one kind or of all."""
        file, events = self.path / EVENTS, []
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []  # an unended line is still being written
        for number, line in enumerate(lines, start=1):
            try:
                event = json.loads(line)
                if kind in (event["event"], None):
                    events.append(event)
                if event["event"] in ("step", "validation") and not {"step", "loss"} <= event.keys():
                    raise KeyError
            except (ValueError, KeyError, TypeError):
                raise RunError(f"{file} is damaged. Remove line {number}, which is not an event.") from None
        return events


def checkpoint_folder(run: Run, step: int) -> Path:
    return run.path / f"iter_{step:07d}"


def _checkpoint_steps(run: Run) -> list[int]:
    return sorted(int(folder.name[5:]) for folder in run.path.glob("iter_" + "[0-9]" * 7))


def run_at(path: Path) -> Run:
    """Return the run that this folder is, or of which it is a checkpoint."""
    return Run(path.parent if path.name.startswith("iter_") else path)


def choose_step(run: Run, step: Step) -> int:
    """Return the step of the checkpoint to use: by default the best if any was validated, and otherwise the last."""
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
    if step == "last":
        return last
    if not (best := run.best_step):
        if step is None:
            return last
        raise RunError(f"{run.path} has no best checkpoint, since none was validated. Train with data.validation.")
    if step is None:
        other = "" if best == last else f" The last is step {last}, which --step last gives."
        level = logging.WARNING if other else logging.INFO
        _log.log(level, f"Using step {best} of {run.path}, which has {BEST_BY[measure_of(run)]}.{other}")
    return best


def read_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's state. Refuse one that is damaged, or that belongs to another step or run."""
    state: dict[str, Any] = {"weights": [], "checksums": {}} | read_with_checksum(folder / STATE)
    if missing := {"step", "unproven", "sites"} - state.keys():
        raise RunError(f"{folder / STATE} is damaged: it has no {min(missing)}.")
    run = Run(folder.parent)
    if folder.name != checkpoint_folder(run, int(state["step"])).name:
        raise RunError(f"{folder} holds the checkpoint of step {state['step']}. Give it its own name again.")
    if IDENTITY in state and state[IDENTITY] != read_inputs(run).get(IDENTITY, state[IDENTITY]):
        raise RunError(f"{folder} is a checkpoint of another run. Move it back there.")
    return state


def read_inputs(run: Run) -> dict[str, Any]:
    """Return what the run was made from: its settings, its chat template, and fingerprints of the model and data."""
    return read_with_checksum(run.path / INPUTS)


def stored_spec(run: Run) -> Spec:
    """Return the run's settings. Refuse them if any that decides the result was changed after training."""
    spec = run.spec
    inputs = read_inputs(run)
    if inputs.get(FROM_SHARED) and spec.lora.experts == "shared":  # a resume was killed between writing the two files
        spec = spec.updated("lora.experts=none")
    if inputs.get(RESTARTS):  # as above, for a resume that raised these
        spec = spec.updated({key: inputs[SETTINGS][key] for key in LENGTH})
    now = settings(spec, "json")
    for key, then in inputs.get(SETTINGS, {}).items():
        if now.get(key, then) != then:
            raise RunError(
                f"{run.path / SPEC} is damaged or was edited: the run was trained with {key}={then}, "
                f"not {now[key]}. Restore that value."
            )
    return spec


def lacks_expert_adapters(run: Run) -> bool:
    """Return whether the run has a checkpoint of adapters, and none of them is for routed experts."""
    folder = checkpoint_folder(run, run.last_step)
    targets = read_state(folder)["sites"] if folder.exists() else []
    return bool(targets) and all(len(target["shape"]) == 2 for target in targets)


def read_exports(run: Run) -> list[dict[str, Any]]:
    """Return the run's recorded exports. This is only a log, so a damaged line is skipped."""
    file, exports = run.path / EXPORTS, []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            entry = _loads_with_checksum(line)
            if {"path", "step"} <= entry.keys():
                exports.append(entry)
    return exports


def record_export(run: Run, report: dict[str, Any]) -> None:
    """Append an export to the run's log of them. Several exports may end at once."""
    file = run.path / EXPORTS
    with atomic.writing(file), file.open("a") as stream:
        was_cut = stream.tell() and not file.read_bytes().endswith(b"\n")
        stream.write(("\n" if was_cut else "") + dumps_with_checksum(report))


# Events


@dataclass
class EventTail:
    """Follows a run's events without reading them all again."""

    run: Run
    offset: int = 0
    _last_line: bytes = b""

    def read(self, most_bytes: int = -1) -> tuple[list[Event], bool]:
        """Return the new events and False or, if a resume has dropped some that were read, all of them and True."""
        file = self.run.path / EVENTS
        try:
            with file.open("rb") as stream:
                stream.seek(self.offset - len(self._last_line))
                if rewound := stream.read(len(self._last_line)) != self._last_line:
                    stream.seek(0)
                start, lines = stream.tell(), stream.readlines(most_bytes)
        except FileNotFoundError:
            return [], False
        if lines and not lines[-1].endswith(b"\n"):  # it is still being written
            lines.pop()
        try:
            events = [_parse_event(line) for line in lines]
        except ValueError as error:
            raise RunError(f"{file} is damaged: {error}. Remove the line that is not JSON.") from None
        if lines or rewound:
            self.offset = start + sum(map(len, lines))
            self._last_line = lines[-1] if lines else b""
        return events, rewound


def _parse_event(line: bytes) -> Event:
    try:
        return from_json(line)  # three times as fast
    except ValueError:  # it refuses a lone surrogate, as in a file's name that is not UTF-8
        return json.loads(line)


def validation_losses(run: Run) -> dict[int, float]:
    """Return the losses by step. The latest checkpoint's record wins over the events, since it has a checksum."""
    with suppress(RunError, KeyError):
        return dict(read_state(checkpoint_folder(run, run.last_step))["validations"])
    return {event["step"]: event["loss"] for event in run.events("validation")}


def best_of(losses: Mapping[int, float]) -> int | None:
    """Return the step with the lowest validation loss. Rewards often tie, and the latest then wins."""
    return min(losses, key=lambda step: (losses[step], -step), default=None)


def measure_of(run: Run) -> Measure:
    """Return what the run validates by. If that is the reward, its validation losses are minus the rewards."""
    return "reward" if run.exists() and objective_of(run.spec).has_rewards else "loss"


def measured(loss: float, measure: Measure) -> float:
    """Return the figure that a validation's loss stands for."""
    return 0 - loss if measure == "reward" else loss


@dataclass(frozen=True)
class Verdict:
    """Whether tuning helped, going by the validation loss or reward before the first step and at a checkpoint."""

    before: float
    after: float
    step: int
    helped: bool
    text: str  # the same, as a sentence
    measure: Measure = "loss"

    @classmethod
    def of(cls, run: Run, step: int | None = None) -> Self | None:
        """Judge the checkpoint that an export takes, or the one at `step`. Return None if it was not validated."""
        losses = validation_losses(run)
        step = step or run.best_step or max(losses, default=0)
        if not (step and 0 in losses and step in losses):
            return None
        return cls.between(run, losses[0], losses[step], step, measure_of(run))

    @classmethod
    def between(cls, run: Run, before: float, after: float, step: int, measure: Measure) -> Self:
        """Judge two losses that the caller has already read."""
        gain = round(before, _DIGITS) - round(after, _DIGITS)
        before, after = measured(before, measure), measured(after, measure)
        moved = f"the validation {measure} {'rose' if after > before else 'fell'}"
        change = f"from {before:.{_DIGITS}f} before training to {after:.{_DIGITS}f} at step {step}"
        if gain > 0:
            text = f"Tuning helped: {moved} {change}."
        elif gain < 0:
            start = "the adapters that it started from" if run.spec.lora.init else "the base"
            text = f"Tuning did not help: {moved} {change}, so this model is worse than {start}."
        else:
            text = f"Tuning did not help: the validation {measure} stayed the same, going {change}."
        return cls(before, after, step, gain > 0, text, measure)


# Writing


@contextmanager
def claim(run: Run, resume: bool) -> Iterator["RunWriter"]:
    """Lock the folder, and yield its only writer."""
    with locked(run.path):
        _check_contents(run, resume)
        yield RunWriter(run)


@dataclass(frozen=True)
class RunWriter:
    run: Run

    def begin(self, spec: Spec, inputs: dict[str, Any]) -> None:
        """Record what is about to run, and forget whatever happened after the latest checkpoint."""
        path, step = self.run.path, self.run.last_step
        for leftover in path.glob(f".*{atomic.PARTIAL}"):
            atomic.remove(leftover)
        kept = [event for event in self.run.events() if step and event.get("step", 0) <= step]
        earlier = read_inputs(self.run) if step and (path / INPUTS).exists() else {}
        inputs = inputs | {IDENTITY: earlier.get(IDENTITY) or digest_of(inputs)}
        if earlier and spec.lora.experts == "none" and (FROM_SHARED in earlier or self.run.spec.lora.experts != "none"):
            inputs[FROM_SHARED] = True
        atomic.write_text(path / INPUTS, dumps_with_checksum(inputs, indent=2))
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


def check_available(run: Run, resume: bool) -> None:
    """Refuse a folder that is in use or that would be overwritten. Creates nothing."""
    if (run.path / _LOCK).exists():
        with locked(run.path):
            pass
    _check_contents(run, resume)


def has_begun(run: Run) -> bool:
    """Return whether training made the folder's `spec.yaml`. A user may have a file of that name too."""
    return run.exists() and any((run.path / name).exists() for name in (INPUTS, MARKER))


def _check_contents(run: Run, resume: bool) -> None:
    if has_begun(run):
        if not resume:
            raise RunError(f"{run.path} already holds a run. Continue it with --resume, or choose another --out.")
    elif run.path.exists() and not (run.path.is_dir() and all(map(_is_preliminary, run.path.iterdir()))):
        raise Conflict(f"{run.path} is neither a run nor an empty folder.", "Choose another --out.")


def _is_preliminary(path: Path) -> bool:
    """Return whether a process killed before it wrote its spec could have left this."""
    if path.name == INPUTS:
        return path.with_name(_LOCK).exists()
    return path.name in (_LOCK, GIVEN_ROWS, f".{INPUTS}{atomic.PARTIAL}", f".{SPEC}{atomic.PARTIAL}")


def locked(folder: Path) -> AbstractContextManager[object]:
    """Hold the folder's lock. The kernel drops it when the process ends, so a killed run never blocks the folder."""
    refusal = f"{folder} is in use by another run. Stop that one, or choose another --out."
    return atomic.holding_lock(folder / _LOCK, refusal, 0.2)  # `is_training` holds it for a moment


def is_claimed(run: Run) -> bool:
    """Return whether a writer has ever claimed the folder."""
    with suppress(OSError):
        list(run.path.absolute().parent.iterdir())  # this makes NFS look again
    return (run.path / _LOCK).exists()


def is_training(run: Run) -> bool:
    with suppress(OSError), (run.path / _LOCK).open() as stream:
        return not atomic.try_lock(stream, shared=True)
    return False


# Checksums and digests


def dumps_with_checksum(content: dict[str, Any], indent: int | None = None) -> str:
    """Return JSON text that holds its own checksum."""
    content = json.loads(json.dumps(content))
    return json.dumps(content | {_CHECKSUM: digest_of(content)}, indent=indent) + "\n"


def _loads_with_checksum(text: bytes) -> dict[str, Any]:
    """Parse and verify a JSON object, or raise `ValueError`. One from release 0.1.0 has no checksum, and is trusted."""
    if not isinstance(content := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    if _CHECKSUM in content and content.pop(_CHECKSUM) != digest_of(content):
        raise ValueError("it does not match its checksum")
    return content


def read_with_checksum(path: Path) -> dict[str, Any]:
    try:
        return _loads_with_checksum(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RunError(f"{path} is missing or damaged: {getattr(error, 'strerror', error)}.") from None


def verify_checksum(path: Path, checksum: str) -> None:
    try:
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
    except OSError as error:
        raise RunError(f"The checkpoint is not whole. Cannot read {path}: {error.strerror}.") from None
    if digest.hexdigest() != checksum:
        raise RunError(
            f"{path} is damaged: it does not match its checksum. Restore it from a copy, or move {path.parent.name} "
            "out of the run, which then falls back to its other checkpoints."
        )


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def seed_for(*parts: object) -> int:
    """Return a seed that depends on these parts alone, in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


# An event's figures and sampled answers, as progress, reports and trackers show them


def has_rewards(event: Event) -> bool:
    """Return whether the event scored answers. A step has no `reward` if every reward returned None."""
    return "reward" in event or "equal_groups" in event


def numbers_of(event: Event) -> dict[str, float]:
    """Return the numbers that are worth a curve. A validation's loss is left out if it is only minus the reward."""
    numbers = {name: x for name, x in event.items() if type(x) in (int, float) and name not in ("step", "time")}
    if event["event"] == "validation" and has_rewards(event):
        numbers.pop("loss", None)
    return numbers | {EACH_REWARD + name: x for name, x in event.get("rewards", {}).items()}


def figures_of(event: Event) -> dict[str, str]:
    """Format the main figures of a step or a validation, by label. They begin with the reward, or else the loss."""
    shown = ({} if has_rewards(event) else {"loss": ("loss", ".4f")}) | SAMPLING_FIGURES
    return {label: format(event[key], form) for key, (label, form) in shown.items() if key in event}


def describe_figures(event: Event, separator: str = ", ") -> str:
    return separator.join(f"{label} {value}" for label, value in figures_of(event).items())


def timed_tokens(step: Event) -> int:
    """A step that samples may train on no tokens, so it is timed by those that it sampled."""
    return step["sampled_tokens" if "sampled_tokens" in step else "tokens"]


def describe_speed(step: Event) -> str:
    unit = "sampled tokens/s" if "sampled_tokens" in step else "tokens/s"
    return f"{timed_tokens(step) / step['seconds']:,.0f} {unit}"


def label_of_answer(answer: Event) -> str:
    reward = "" if answer["reward"] is None else f", reward {answer['reward']:.4g}"
    return f"Answer{reward}{', cut off' * answer['cut_off']}"


def answers_as_text(step: Event) -> str:
    """Return a step's prompt and sampled answers, or nothing if it kept none. The caller must escape the text."""
    if not (answers := step.get("answers")):
        return ""
    parts = [f"Step {step['step']:,}, {answers[0]['row']}:\n{answers[0]['prompt']}"]
    parts += [f"{label_of_answer(one)}:\n{one['answer']}" for one in answers]
    return "\n\n".join(parts).encode(errors="replace").decode()
