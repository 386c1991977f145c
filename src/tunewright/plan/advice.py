"""What to tell the user about a layout: what was chosen, why a job does not fit, and what would."""

from dataclasses import replace

from tunewright.config.spec import ParallelSpec, settings
from tunewright.plan import search
from tunewright.plan.job import Job
from tunewright.plan.layout import Layout
from tunewright.plan.memory import GIB
from tunewright.plan.search import Option

_MOST_GPUS = 4096
_CLEARLY_LESS = 0.8
_FREED = {"model.weights": "auto", "train.recompute": "auto", "train.pack_tokens": None}


def chosen(job: Job, option: Option) -> str:
    said = f"No layout was given, so the {option.layout.processes} processes use {option.layout}"
    if job.spec.train.device == "cpu":
        return f"{said} (FSDP2), since they share one memory."
    return f"{said}. By the estimate it is the fastest that fits, and needs {option.need / GIB:.1f} GiB on a GPU."


def shortfall(job: Job, leanest: Option) -> str:
    peak, processes = leanest.peak, leanest.layout.processes
    where = "It" if processes == 1 else f"With {leanest.layout}, one of its {processes} processes"
    streams = job.lora_alone and job.shape.language and job.host_bytes
    host = f" Streaming layers from {job.host_bytes / GIB:.0f} GiB of host memory is not enough." if streams else ""
    teacher = " The teacher counts among the weights, and distill.weights packs it." if job.teacher else ""
    return (
        f"This job does not fit. {where} needs at least {leanest.need / GIB:.1f} GiB, of which "
        f"{(peak.weights + peak.optimizer) / GIB:.1f} are weights and optimizer, but has "
        f"{job.usable_bytes / GIB:.1f} GiB to use. Its longest row has {job.rows.longest:,} tokens.{host}{teacher}"
    )


def remedy(job: Job) -> str:
    """The smallest change that fits: another layout, then the planner's own settings, then more GPUs."""
    for changed in (_on(job, job.spec.parallel.processes), _freed(job)):
        if option := _best(changed):
            return f"It would fit with {_settings(changed, job, option)}."
    return ("Raise train.memory_gib. " if job.spec.train.memory_gib else "") + _more_gpus(_freed(job), job)


def smaller(job: Job, layout: Layout) -> str:
    """For a job that ran out of memory, although the estimate said that it would fit. Recomputation is full, since
    selective recomputation would spend whatever the other changes saved."""
    candidates = search.layouts(job, layout)
    before = search.best(job, candidates) or search.leanest(job, candidates)
    share = _CLEARLY_LESS * min(1, before.peak.total / job.usable_bytes)
    less = _freed(replace(job, device_bytes=int(share * job.device_bytes), host_bytes=0))
    less = replace(less, spec=less.spec.updated({"train.recompute": "full"}))
    if not (found := _best(less)):
        return f"No settings would need clearly less memory on these processes. {_more_gpus(less, job)}"
    said = [_in_full(found.layout)] if layout.processes > 1 else []
    said += [f"model.weights={found.plan.storage} (in a new run)"] if found.plan.storage != before.plan.storage else []
    said += ["train.recompute=full", f"train.pack_tokens={found.plan.pack_tokens}"]
    return f"With {' '.join(said)} it would need about {found.peak.total / before.peak.total:.0%} as much memory."


def _more_gpus(job: Job, asked: Job) -> str:
    if job.spec.train.device == "cpu":
        return "Use a machine with more memory, or lower data.max_length."
    processes = 2 ** job.spec.parallel.processes.bit_length()
    state = job.shape.values / 2 + 15 * job.shape.trained_values(job.spec)  # less than any storage takes
    while processes <= _MOST_GPUS:
        larger = _on(job, processes)
        if state / processes < job.device_bytes and (option := _best(larger)):
            return f"It would fit on {processes} such GPUs, with {_settings(larger, asked, option)}."
        processes *= 2
    return "More such GPUs would not help. Use larger ones, or lower data.max_length or train.pack_tokens."


def _best(job: Job) -> Option | None:
    return search.best(job, search.layouts(job, None))


def _on(job: Job, processes: int) -> Job:
    """On so many processes, with the layout left to the planner."""
    return replace(job, spec=job.spec.model_copy(update={"parallel": ParallelSpec(processes=processes)}))


def _freed(job: Job) -> Job:
    return _on(replace(job, spec=job.spec.updated(_FREED)), job.spec.parallel.processes)


def _settings(changed: Job, job: Job, option: Option) -> str:
    """What must be added to the job's settings to get the option."""
    now, before = settings(changed.spec), settings(job.spec)
    said = [f"{key}={now[key] or 'null'}" for key in _FREED if now[key] != before[key]]
    if option.layout.processes > 1:
        given = job.spec.parallel != _on(job, job.spec.parallel.processes).spec.parallel
        said.insert(0, _in_full(option.layout) if given else str(option.layout))
    if option.plan.storage != job.shape.storages(job.spec)[0]:
        said.append(f"(the frozen weights packed in {option.plan.storage.upper()})")
    return " ".join(said)


def _in_full(layout: Layout) -> str:
    """Settings that override any earlier layout."""
    stages = ",".join(map(str, layout.stages or ())) or "null"
    degrees = (f"parallel.{key}={getattr(layout, key)}" for key in ("tp", "pp", "cp", "ep", "shard"))
    return " ".join([*degrees, f"parallel.stages={stages}"])
