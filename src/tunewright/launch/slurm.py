"""Running tasks on Slurm: its settings, submitting and following jobs, and each job's options, variables and script.

Jobs that are submitted together share a folder, which holds their scripts, logs, exit statuses and ids.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunewright.errors import EXIT_CODES_VARIABLE, RunError, SpecError, Unanswered
from tunewright.launch import State, Task, state_after_exit
from tunewright.runs import atomic
from tunewright.runs.folder import locked
from tunewright.tracking import TRACKER_PREFIXES

FORMAT_VERSION = 1
RECORD = "jobs.json"
_POLL_SECONDS = 3
_NO_ANSWER = re.compile("Unable to contact|timed out|Zero Bytes were transmitted|temporarily unavailable")
_STOPPED_STATES = ("CANCELLED", "TIMEOUT", "DEADLINE")  # by the user or by a limit, so a retry would not help
_INTERRUPTED_STATES = ("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "GONE")
_EXITED_STATES = ("COMPLETED", "FAILED")
_UNTRACKED = "the job could not be followed or cancelled"
_UNTRACKED_OPTIONS = ("--array", "--test-only", "--clusters", "--wrap", "--wait", "--output")
_UNTRACKED_LETTERS = ("-a", "-M", "-W", "-o")
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_CPUS_PER_JOB, _CPUS_PER_PROCESS, _GIB_PER_PROCESS = 16, 8, 64
_GPU_OPTIONS = ("--gres=gpu", "--gpus", "-G")  # Slurm refuses these beside our --gpus-per-node
_NODE_LIST_OPTIONS = ("--nodel", "-w", "--nodef", "-F")  # --nodelist and --nodefile, however they are shortened

# sbatch and srun read their options from variables too.
_UNTRACKED_VARIABLES = {
    "SBATCH_ARRAY_INX": "--array",
    "SBATCH_WAIT": "--wait",
    "SBATCH_CLUSTERS": "--clusters",
    "SLURM_CLUSTERS": "--clusters",
}
# An allocation describes itself in these, and the new job's srun would take them for requests.
_OF_ANOTHER_JOB = ("SLURM_", "SLURMD_", "SRUN_", "_SLURM_SPANK_", "SBATCH_MEM_BIND_", "TORCHELASTIC_")
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
# We choose each job's GPUs and log. Slurm would add these to our options, and not replace them.
_OURS_TO_CHOOSE = ("SBATCH_GPUS", "SBATCH_ERROR")
_READ_BY_A_JOB = (*TRACKER_PREFIXES, "TUNEWRIGHT_", "HF_", "TRACEPARENT", "TRACESTATE", "XDG_CACHE_HOME", "PYTHONPATH")

_SCRIPT = """\
#!/bin/bash
cd {home} || exit
rm -f {status}
export PYTHONUNBUFFERED=1 SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"{offline}
{kernel_cache}saved() {{ {saved}; }}
before=$(saved)
{master_addr}{command}
status=$?
if [ "$status" = 143 ]; then  # SIGTERM: the time limit is near, or the job is being pre-empted
  if [ "$(saved)" != "$before" ] || scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
    exec scontrol requeue "$SLURM_JOB_ID"
  fi
  echo "Stopped before it could save anything, so it is not requeued. Give it more --time." >&2
fi
echo "$status" > {status}
exit "$status"
"""
_SET_KERNEL_CACHE = """\
# Kernel caches race on a shared file system. Code is loaded from this one, so it must be ours.
kernels="${TMPDIR:-/tmp}/tunewright-triton-$UID"
mkdir -p -m 700 "$kernels"
[ -O "$kernels" ] && [ ! -L "$kernels" ] || kernels=$(mktemp -d)
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$kernels}"
"""
_SET_MASTER_ADDR = r"""# A node's name need not be an address.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
"""
# When one task fails the others say why, and stop by themselves. Slurm ends any that cannot.
_MULTI_TASK_OPTIONS = ("--kill-on-bad-exit=0", "--wait=45")


@dataclass(frozen=True, kw_only=True)
class Slurm:
    """How to use a Slurm cluster, and what to ask it for. `docs/reference.md` explains each setting."""

    account: str | None = None
    partition: str | None = None
    cpu_partition: str | None = None
    time: str | None = None
    gpus: str = "1"
    nodes: int = 1
    cpus: int | None = None
    memory: str | None = None
    save_seconds: int = 300
    image: str | None = None
    mounts: tuple[str | Path, ...] = ()
    sbatch: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([\w.-]+:)?\d+", str(self.gpus)):
            raise SpecError(f"--gpus takes a count, or a type and a count such as h200:1, and not {self.gpus!r}.")
        if min(self.nodes, self.save_seconds, 1 if self.cpus is None else self.cpus) < 1:
            raise SpecError("--nodes, --cpus and --save-seconds must be at least 1.")
        if 0 < _seconds(self.time) < 2 * self.save_seconds + 60:
            raise SpecError(f"--time={self.time} leaves too little beside --save-seconds={self.save_seconds}.")
        if stray := [option for option in self.sbatch if not option.startswith("-")]:
            raise SpecError(f"--sbatch takes one whole option, as in --sbatch=--qos=high, and not {stray[0]!r}.")
        if untracked := list(filter(_is_untracked, self.sbatch)):
            raise SpecError(f"With {untracked[0]}, {_UNTRACKED}. Leave it out.")
        if absent := [mount for mount in self.mounts if not Path(mount).expanduser().exists()]:
            raise SpecError(f"--mount {absent[0]} does not exist.")

    @property
    def gpu_count(self) -> int:
        return int(str(self.gpus).rpartition(":")[2])

    @property
    def gpus_by_hand(self) -> bool:
        """Whether an --sbatch option asks for the GPUs instead of --gpus."""
        return any(option.startswith(_GPU_OPTIONS) for option in self.sbatch)

    def processes(self, asked: int) -> int:
        """Return how many processes train: one for each GPU or, on CPUs, the number asked for or one on each node."""
        if self.gpu_count or asked == 1:
            return self.nodes * (self.gpu_count or 1)
        if asked % self.nodes:
            raise SpecError(f"parallel.processes={asked} cannot be spread evenly over --nodes={self.nodes}.")
        return asked

    def on_nodes(self, nodes: int) -> "Slurm":
        """Return the settings for a job on this many nodes. A list of several nodes is not for a job on one."""
        dropped = _NODE_LIST_OPTIONS if nodes == 1 < self.nodes else ()
        return replace(self, nodes=nodes, sbatch=tuple(one for one in self.sbatch if not one.startswith(dropped)))


def _is_untracked(option: str) -> bool:
    """Return whether the option would keep us from following the job. sbatch accepts any unique prefix of a name."""
    name = option.partition("=")[0]
    is_prefix = len(name) > 3 and any(full.startswith(name) for full in _UNTRACKED_OPTIONS)
    return is_prefix or option.startswith(_UNTRACKED_LETTERS)


def _seconds(limit: str | None) -> int:
    """Parse a time limit: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Anything else gives 0, and is for Slurm to judge."""
    if not (found := _TIME.fullmatch(str(limit))):
        return 0
    days, *parts = found.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86_400 * int(days or 0) + sum(int(part or 0) * unit for part, unit in zip(parts, units, strict=True))


# Submitting and following jobs


@dataclass(frozen=True)
class JobStatus:
    name: str
    id: str
    state: str  # Slurm's word, or GONE if it has forgotten a job that never reported its end
    reason: str
    log: str

    @property
    def ended(self) -> bool:
        return self.state in (*_EXITED_STATES, *_STOPPED_STATES, *_INTERRUPTED_STATES)


class Jobs:
    """The jobs of one run, or of one cookbook experiment. After a dry run, there are only `scripts`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.scripts: dict[str, str] = {}

    def status(self) -> list[JobStatus]:
        """Return each job's status. Only `squeue` is asked, since a cluster may have no accounting."""
        ids = self._ids()
        listing = _slurm("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r")
        rows = (line.split("|", 2) for line in listing.splitlines())
        known = {number: (state, reason) for number, state, reason in rows}
        states = {name: known.get(number) or self._reported(name) for name, number in ids.items()}
        return [JobStatus(name, ids[name], *states[name], str(self.folder / f"{name}.log")) for name in ids]

    def log(self, name: str | None = None) -> str:
        """Return the log of the job with this name, or by default of the one that wrote last."""
        names = list(dict.fromkeys([*self._ids(), *(file.stem for file in self.folder.glob("*.log"))]))
        if name and (name := name.replace(" ", "-")) not in names:
            raise RunError(f"There is no job {name!r}. There are {', '.join(names)}.")
        files = [file for one in ([name] if name else names) if (file := self.folder / f"{one}.log").exists()]
        return max(files, key=lambda file: file.stat().st_mtime).read_text(errors="replace") if files else ""

    def cancel(self) -> list[str]:
        """Cancel the jobs that have not ended, and return their names. Training saves before it stops."""
        active = [job for job in self.status() if not job.ended]
        if active:
            _slurm("scancel", *(job.id for job in reversed(active)))
        return [job.name for job in active]

    def _ids(self) -> dict[str, str]:
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
        except (OSError, ValueError):
            raise RunError(f"No jobs were submitted for it: {self.folder / RECORD} is missing or damaged.") from None
        if record["format_version"] != FORMAT_VERSION:
            raise RunError(f"{self.folder} has format version {record['format_version']}. Upgrade.")
        return record["jobs"]

    def _reported(self, name: str) -> tuple[str, str]:
        """Return the state and reason of a job that Slurm has forgotten, going by the exit status that it wrote."""
        file = self.folder / f"{name}.status"
        if not file.exists():
            return "GONE", "None"
        status = file.read_text().strip()
        return ("COMPLETED", "None") if status == "0" else ("FAILED", f"exit status {status}")


def folder_beside(run: str | Path) -> Path:
    """Return the folder for a run's jobs. It is beside the run's own, which must be empty when training starts."""
    path = Path(run).expanduser().resolve()
    return path.with_name(f"{path.name}.slurm")


def submit(
    slurm: Slurm,
    tasks: Sequence[Task],
    folder: Path,
    files: dict[str, str],
    dry_run: bool,
    variables: Mapping[str, str] = os.environ,
) -> Jobs:
    """Queue the tasks, each to start when the one before it has succeeded. `files` are written into the folder."""
    for name, option in _UNTRACKED_VARIABLES.items():
        if variables.get(name):
            raise SpecError(f"{name} acts as {option}, with which {_UNTRACKED}. Unset it.")
    jobs = Jobs(folder)
    for task in tasks:
        command = shlex.join(["sbatch", *_sbatch_options(slurm, task, jobs.folder)]).replace("\n", "\n# ")
        jobs.scripts[task.name] = _batch_script(slurm, task, jobs.folder).replace("\n", f"\n# {command}\n", 1)
    if dry_run:
        return jobs
    with locked(folder):
        if (folder / RECORD).exists() and (active := [job for job in jobs.status() if not job.ended]):
            raise RunError(f"Job {active[0].id} ({active[0].name}) is still {active[0].state}. Wait, or cancel it.")
        for name, text in (files | {f"{name}.sbatch": text for name, text in jobs.scripts.items()}).items():
            atomic.write_text(folder / name, text)
        _submit_chain(slurm, tasks, jobs.folder, variables)
    return jobs


def _submit_chain(slurm: Slurm, tasks: Sequence[Task], folder: Path, variables: Mapping[str, str]) -> None:
    """Submit every task or, after an error, cancel those that were submitted."""
    ids: dict[str, str] = {}
    try:
        for task in tasks:
            options, passed = _inherited_by_job(_sbatch_options(slurm, task, folder), variables)
            if ids:  # last, so that it replaces a dependency that the user gave for the chain
                options += [f"--dependency=afterok:{[*ids.values()][-1]}", "--kill-on-invalid-dep=yes"]
            atomic.remove(folder / f"{task.name}.status")
            answer = _slurm("sbatch", "--parsable", *options, str(folder / f"{task.name}.sbatch"), variables=passed)
            ids[task.name] = answer.strip().rpartition("\n")[2].partition(";")[0]
        atomic.write_text(folder / RECORD, json.dumps({"format_version": FORMAT_VERSION, "jobs": ids}) + "\n")
    except BaseException:
        if ids:
            _slurm("scancel", *ids.values())
        raise


def _slurm(*command: str, variables: Mapping[str, str] = os.environ) -> str:
    # A user's defaults for these would hide jobs.
    environment = {name: value for name, value in variables.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", input="", env=environment)
    except FileNotFoundError:
        raise RunError(f"There is no {command[0]} here. Use a cluster's login node, or --dry-run.") from None
    if done.returncode:
        kind = Unanswered if _NO_ANSWER.search(done.stderr) else RunError
        raise kind(f"Slurm refused: {done.stderr.strip()}")
    return done.stdout


class SlurmLauncher:
    """Runs each task as a job that takes at most the nodes and GPUs in `slurm`. The folder's parent names the job."""

    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm
        self._seen: dict[Path, tuple[float, State]] = {}

    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None:
        slurm = self._slurm.on_nodes(-(-task.processes // max(self._slurm.gpu_count, 1)))
        alone = (f"--job-name={_job_name(folder)}", "--dependency=singleton")
        self.stop(folder)  # a server that was killed while it submitted may have left a job with no record
        slurm = replace(slurm, sbatch=(*slurm.sbatch, *alone))
        submit(slurm, [task], folder, {}, dry_run=False, variables={**variables, EXIT_CODES_VARIABLE: "1"})

    def state(self, folder: Path) -> State:
        if not (folder / RECORD).exists():
            return State("unstarted")
        asked, state = self._seen.pop(folder, (0.0, State("unstarted")))
        if time.monotonic() > asked + _POLL_SECONDS or not state.alive:
            asked, state = time.monotonic(), _task_state(Jobs(folder).status()[0])
        if state.alive:
            self._seen[folder] = asked, state
        return state

    def stop(self, folder: Path) -> None:
        _slurm("scancel", f"--user={os.getuid()}", f"--name={_job_name(folder)}")

    def forget(self, folder: Path) -> None:
        atomic.remove(folder / RECORD)


def _job_name(folder: Path) -> str:
    return f"{folder.parent.name}-{folder.name}"


def _task_state(job: JobStatus) -> State:
    reason = f"Slurm job {job.id} is {job.state}" + ("" if job.reason == "None" else f" ({job.reason})")
    if not job.ended:
        return State("running" if job.state in ("RUNNING", "COMPLETING") else "queued", reason)
    if job.state in _EXITED_STATES and (status := Path(job.log).with_suffix(".status")).exists():
        try:
            return state_after_exit(int(status.read_text()))
        except ValueError:
            raise RunError(f"{status} is damaged.") from None
    return State("failed" if job.state in _STOPPED_STATES else "interrupted", reason)


# One job's options, variables and script


def _sbatch_options(slurm: Slurm, task: Task, folder: Path) -> list[str]:
    """Return the job's options. They go on the command line, since #SBATCH lines cannot hold every path."""
    if "\\" in str(folder):
        raise SpecError(f"Slurm cannot write a log in {folder}, whose path has a backslash.")
    slurm = slurm.on_nodes(nodes := slurm.nodes if task.processes > 1 else 1)
    per_node = task.processes // nodes
    cpus = slurm.cpus or max(_CPUS_PER_JOB, _CPUS_PER_PROCESS * per_node)
    if cpus < per_node:
        raise SpecError(f"--cpus={cpus} is for a whole node, and is too few for its {per_node} processes.")
    kind, colon, _ = str(slurm.gpus).rpartition(":")
    options = {
        "job-name": f"tunewright-{task.name}",
        "account": slurm.account,
        "partition": slurm.partition if task.on_gpu else slurm.cpu_partition,
        "time": slurm.time,
        "nodes": nodes,
        "ntasks": task.processes,
        "ntasks-per-node": nodes > 1 and per_node,
        "cpus-per-task": cpus // per_node,
        "mem": slurm.memory or f"{_GIB_PER_PROCESS * per_node}G",
        "gpus-per-node": f"{kind}{colon}{per_node}"
        if task.on_gpu and slurm.gpu_count and not slurm.gpus_by_hand
        else None,
        "signal": task.saves and f"TERM@{slurm.save_seconds}",
        "output": str(folder / f"{task.name}.log").replace("%", "%%"),
        "open-mode": "append",
    }
    if any(option.startswith("--mem") for option in slurm.sbatch):  # Slurm refuses two ways of asking for it
        del options["mem"]
    given = [option for option in slurm.sbatch if task.on_gpu or not option.startswith(_GPU_OPTIONS)]
    return [*(f"--{name}={value}" for name, value in options.items() if value), "--requeue", *given]


def _inherited_by_job(options: Sequence[str], variables: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables for sbatch, without what the submitting shell must not pass on to the job.

    However few variables `--export` names, the job still gets those that Tunewright reads.
    """
    dropped = {*_UNTRACKED_VARIABLES, *_OF_A_LAUNCHER}
    if "SLURM_JOB_ID" in variables:
        dropped.add("CUDA_VISIBLE_DEVICES")
    kept = {
        name: value
        for name, value in variables.items()
        if name in _TO_REACH_SLURM or not (name in dropped or name.startswith((*_OF_ANOTHER_JOB, *_OURS_TO_CHOOSE)))
    }
    if others := [one for one in kept.pop("SBATCH_GRES", "").split(",") if one and "gpu" not in one.split(":")]:
        kept["SBATCH_GRES"] = ",".join(others)
    flags = [option for option in options if option.startswith("--export=")]
    if exported := flags[-1].removeprefix("--export=") if flags else kept.get("SBATCH_EXPORT"):
        kept["SBATCH_EXPORT"] = _also_exporting(exported, [name for name in kept if name.startswith(_READ_BY_A_JOB)])
    return [option for option in options if option not in flags], kept


def _also_exporting(exported: str, needed: Sequence[str]) -> str:
    """Add the needed names to a value of `--export`. A name without a value exports the variable as it is."""
    if exported.upper() in ("NONE", "NIL"):
        return ",".join(needed) or exported
    given = {entry.partition("=")[0] for entry in exported.split(",")}
    if "ALL" in map(str.upper, given):
        return exported
    return ",".join([exported, *(name for name in needed if name not in given)])


def _batch_script(slurm: Slurm, task: Task, folder: Path) -> str:
    home, saved = Path.cwd(), "true"
    if task.saves:
        find = ["find", "-H", str(task.saves[0]), "-name", task.saves[1], "-size", "+0", "-printf", r"%P %s\n"]
        saved = f"{shlex.join(find)} 2> /dev/null | sort | cksum"
    python = _in_container(slurm, [home, folder, *task.uses], home) if slurm.image else [sys.executable]
    srun = ["srun", "--export=ALL", f"--chdir={home}", *(_MULTI_TASK_OPTIONS if task.processes > 1 else ())]
    return _SCRIPT.format(
        home=shlex.quote(str(home)),
        status=shlex.quote(str(folder / f"{task.name}.status")),
        offline="" if task.online else " HF_HUB_OFFLINE=1",
        kernel_cache=_SET_KERNEL_CACHE if task.processes == 1 else "",  # several each choose one on their own node
        saved=saved,
        master_addr=_SET_MASTER_ADDR if task.processes > 1 and slurm.nodes > 1 else "",
        command=shlex.join([*srun, *python, "-m", "tunewright", *task.arguments]),
    )


def _in_container(slurm: Slurm, used: list[Path], home: Path) -> list[str]:
    """Return Pyxis's options and the image's Python. A folder is mounted both as it was named and as it resolves."""
    named = [Path(os.path.normpath(Path(path).expanduser().absolute())) for path in (*used, *slurm.mounts)]
    paths = {*named, *(path.resolve() for path in named)}
    folders = {next(p for p in (path, *path.parents) if p.is_dir()) for path in paths} - {Path("/")}
    mounts = sorted(str(folder) for folder in folders if not folders & set(folder.parents))
    if awkward := [path for path in mounts if re.search(r"[,:\s]", path)]:
        raise SpecError(f"Pyxis cannot mount {awkward[0]}, whose path has a comma, a colon or a space.")
    image = _for_pyxis(str(slurm.image))
    listed = ",".join(f"{path}:{path}" for path in mounts)
    options = [f"--container-image={image}", f"--container-mounts={listed}", f"--container-workdir={home}"]
    from huggingface_hub import constants  # which reads the environment, so the command line must set that first

    return [*options, "env", f"HF_HUB_CACHE={constants.HF_HUB_CACHE}", "python3"]  # an image may set its own


def is_image_file(image: str) -> bool:
    return "://" not in image and (image.startswith((".", "/", "~")) or image.endswith((".sqsh", ".squashfs")))


def _for_pyxis(image: str) -> str:
    """Spell an image as Pyxis does: a file has a leading dot or slash, and a # follows a registry's name."""
    if is_image_file(image):
        return image if image.startswith(".") else str(Path(image).expanduser().absolute())
    name = image.removeprefix("docker://")
    return name if "://" in name else re.sub(r"^([^/#]*[.:][^/#]*|localhost)/", r"\1#", name)
