"""The public `train`, which runs a job in this process, in local workers, or as one of a launcher's ranks.

Also here is what a job of several ranks needs around its training: a layout that suits their number, and an `error`
event if rank 0 cannot write one.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from tunewright.config import hub
from tunewright.config.spec import UNSET_LAYOUT, Spec, settings
from tunewright.data import loader
from tunewright.data.chat_template import template_text
from tunewright.data.in_memory import Data, with_data
from tunewright.distributed.rendezvous import AbortHandler
from tunewright.distributed.world import ALONE, joined, launched_size, print_error, validating_together
from tunewright.errors import SpecError, StopTraining, TunewrightError
from tunewright.launch import Task
from tunewright.launch.dist_env import is_secondary_rank
from tunewright.launch.slurm import Jobs, Slurm, folder_beside, submit
from tunewright.launch.torchrun import Caller, run_in_workers
from tunewright.plan.validate import validated
from tunewright.runs.folder import SPEC, Event, Run, RunWriter, check_available, locked
from tunewright.tracking.uploader import uploading
from tunewright.training import hardware, identity, planning
from tunewright.training.job import run_job
from tunewright.training.objectives import objective_of
from tunewright.training.report import showing_progress, write_run_report
from tunewright.training.rewards import RewardFunction, with_rewards

Listener = Callable[[Event], None]
_CPU_WORKERS = 16  # allowed however few cores there are, for trying layouts out
_log = logging.getLogger("tunewright")


def train(
    spec: Spec,
    out: str | Path,
    *,
    data: Data | None = None,
    validation: Data | float | None = None,
    reward: RewardFunction | str | Sequence[RewardFunction | str] | None = None,
    resume: bool = False,
    on_event: Listener | None = None,
) -> Run:
    """Train into the run folder `out`, calling `on_event` with each event as it is written.

    `data` and `validation` replace `data.path` and `data.validation`. Each may be a list of dicts, a `datasets.Dataset`
    or a DataFrame, whose rows the run then keeps. `reward` replaces `grpo.reward`, and may have functions.

    With `resume`, a run that is there continues from its latest checkpoint. Ctrl-C, SIGTERM and raising `StopTraining`
    in `on_event` all save and return, and the run's last event is then "stop", not "end".

    Under a launcher every process calls this, and rank 0 gets the events; without one, it starts `parallel.processes`
    workers. Trackers that the environment names get the run, and a notebook shows its progress.
    """
    run = Run(out)
    on_event = showing_progress(run, on_event or (lambda event: None))
    with (
        with_rewards(spec, reward) as spec,
        with_data(spec, run, data, validation) as spec,
        uploading(run, on_event) as listener,
    ):
        return train_untracked(spec, out, resume=resume, on_event=listener)


def train_untracked(spec: Spec, out: str | Path, *, resume: bool = False, on_event: Listener | None = None) -> Run:
    """Do what `train` does, but send nothing to trackers."""
    run = Run(out)
    on_event = on_event or (lambda event: None)
    if launched_size():
        with _recording_failure(run, on_event) as on_abort:
            _train_as_rank(spec, run, resume, on_event, on_abort)
    elif spec.parallel.processes > 1:
        with _recording_failure(run, on_event):
            _train_in_workers(with_usable_layout(spec, run), run, resume, on_event)
    else:
        run_job(with_usable_layout(spec, run), run, resume, on_event, ALONE)
    return run


def _train_as_rank(spec: Spec, run: Run, resume: bool, on_event: Listener, on_abort: AbortHandler) -> None:
    with validating_together():
        device = hardware.choose_device(spec.train.device)
    with joined(device, spec.parallel.timeout, on_abort) as world:
        run_job(with_world_size(spec, run, world.size), run, resume, on_event, world)


def _train_in_workers(spec: Spec, run: Run, resume: bool, on_event: Listener) -> None:
    """Start the workers, unless the job is certain to be refused."""
    check_available(run, resume)
    count, device = spec.parallel.processes, hardware.choose_device(spec.train.device)
    if device.type == "cuda" and count > (gpus := torch.cuda.device_count()):
        raise SpecError(f"parallel.processes={count}, but each needs a GPU and there are {gpus} here. Use {gpus}.")
    if device.type == "cpu" and count > (most := max(_CPU_WORKERS, os.cpu_count() or 1)):
        raise SpecError(f"parallel.processes={count} is too many for this machine's CPU. Use at most {most}.")
    check_layout(spec)
    run_in_workers(_worker, [spec.model_dump(mode="json"), str(run.path), resume], count, on_event)


def _worker(caller: Caller, spec: dict[str, Any], out: str, resume: bool) -> None:
    _train_as_rank(Spec.model_validate(spec), Run(out), resume, caller.on_event, caller.on_error)


def with_world_size(spec: Spec, run: Run, size: int) -> Spec:
    """Return the spec for the number of processes that a launcher started, which wins over `parallel.processes`."""
    if spec.parallel.processes == size:
        return with_usable_layout(spec, run)
    if spec.parallel.processes > 1:
        _log.warning(f"parallel.processes is {spec.parallel.processes}, but the job has {size}, and uses those.")
    spec = spec.updated({"parallel.processes": size})
    return spec.updated(UNSET_LAYOUT) if _has_stale_layout(spec, run) else spec


def with_usable_layout(spec: Spec, run: Run) -> Spec:
    """Return the spec, leaving its layout to the planner if the stored one cannot work with this many processes."""
    if _has_stale_layout(spec, run):
        try:
            check_layout(spec)
        except SpecError:
            return spec.updated(UNSET_LAYOUT)
    return spec


def check_layout(spec: Spec) -> None:
    planning.check_layout(spec, hub.locate(spec.model, weights=False))


def _has_stale_layout(spec: Spec, run: Run) -> bool:
    """Return whether the spec has the layout that the run stored, but another number of processes."""
    if not run.exists() or run.spec.parallel.processes == spec.parallel.processes:
        return False
    stored, given = settings(run.spec), settings(spec)
    return all(stored[key] == given[key] for key in UNSET_LAYOUT)


@contextmanager
def _recording_failure(run: Run, on_event: Listener) -> Iterator[AbortHandler]:
    """Give the run its `error` event if rank 0's trainer could not, because it was stuck, dead or not the cause."""
    since = time.time()

    def on_abort(error: TunewrightError) -> None:
        _log_error(run, since, error, holds_lock=not is_secondary_rank())
        print_error(error)

    try:
        yield on_abort
    except TunewrightError as error:
        if event := _log_error(run, since, error, holds_lock=False):
            with suppress(StopTraining):
                on_event(event)
        raise


def _log_error(run: Run, since: float, error: TunewrightError, holds_lock: bool) -> Event | None:
    """Append an `error` event, unless this attempt never began the run, it has ended, or another process holds it."""
    if error.shown_elsewhere:
        return None
    logged = None
    with suppress(TunewrightError, OSError):
        events = [event for event in run.events() if event["time"] >= since]
        if events and events[-1]["event"] not in ("end", "stop", "error"):
            with nullcontext() if holds_lock else locked(run.path):
                step = max(event.get("step", 0) for event in events)
                logged = RunWriter(run).log("error", step=step, message=str(error))
                write_run_report(run)
    return logged


def submit_training(spec: Spec, out: str | Path, slurm: Slurm, *, resume: bool = False, dry_run: bool = False) -> Jobs:
    """Fetch the model and the data here, then queue `train`. It saves and requeues before its time runs out."""
    run, folder = Run(Path(out).expanduser().resolve()), folder_beside(out)
    check_available(run, resume)
    spec = loader.pin_data(validated(spec, run=run))
    sources = loader.data_sources(spec)
    model = hub.locate(spec.model, weights=not dry_run)
    spec = spec.updated({"model": hub.pin(spec.model, model).model_dump()})
    spec = spec.updated({"data.template": template_text(spec.data.template)})
    spec, other_models = objective_of(spec).fetch(spec, weights=not dry_run)
    if run.exists():  # a changed setting should not wait in the queue to be refused
        identity.resumed_spec(spec, run)
    processes = slurm.processes(spec.parallel.processes)
    if processes > 1 or not slurm.gpus_by_hand:  # otherwise one task starts its own workers, on GPUs unknown to us
        spec = with_world_size(spec, run, processes)
    check_layout(spec)
    used = [run.path, model, *other_models, *(file for source in sources.values() for file in source.files.values())]
    used += [Path(spec.lora.init).expanduser().absolute()] if spec.lora.init else []
    task = Task(
        name="train",
        arguments=("train", "--config", str(folder / SPEC), "--out", str(run.path), "--resume"),
        on_gpu=True,
        saves=(run.path, "state.json"),
        uses=tuple(map(_with_its_blobs, used)),
        processes=processes,
    )
    return submit(slurm, [task], folder, {SPEC: spec.to_yaml()}, dry_run)


def _with_its_blobs(path: Path) -> Path:
    """A snapshot in the hub's cache holds only links to files beside it."""
    return next((folder.parent for folder in path.parents if folder.name == "snapshots"), path)
