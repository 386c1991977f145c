"""The launcher that runs each attempt at a step as one Kubernetes Job, and reads its state from the Job's pods.

An attempt's record is written first, and the cluster is then reconciled with it. So whichever server next asks for the
state finishes what a killed one began.
"""

import os
import secrets
import signal
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tunewright.errors import DISK_FULL_STATUS, RANK_KILLED_STATUS, RunError, Unanswered, is_disk_full
from tunewright.launch import FailureKind, State, Task, state_after_exit
from tunewright.launch.kubernetes.attempt import (
    ATTEMPT_FILE,
    ATTEMPT_LABEL,
    JOB_LABEL,
    Attempt,
    attempt_objects,
    digest,
    model_name,
    object_name,
    workspace_pvc,
)
from tunewright.launch.kubernetes.client import KubernetesClient, conditions, connect
from tunewright.launch.kubernetes.pod import CALLBACK_PREFIX, TOKEN_VARIABLE, URL_VARIABLE
from tunewright.launch.kubernetes.settings import (
    FORWARDED_PREFIXES,
    PVC,
    VOLCANO_JOB,
    Cluster,
    Manifest,
    secret_reference,
)
from tunewright.runs import atomic

_POLL_SECONDS = 2
_PEER_EXIT_TIMEOUT = timedelta(minutes=2)  # for the other pods to end after one has failed
_DEAD_NODE_TIMEOUT = timedelta(seconds=30)  # past a pod's grace period, after which its node is taken for dead
_STOPPED_VOLCANO_PHASES = ("Aborting", "Aborted", "Terminating", "Terminated", "Restarting")
_NORMAL_WAITS = (None, "ContainerCreating", "PodInitializing")
_POD_GONE = "one of its pods was evicted or deleted"


class KubernetesLauncher:
    """Runs tasks in pods. A task's folder is inside its job's, and any other path that the task uses is a model."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._client = KubernetesClient(connect(), cluster.namespace)
        self._cache: dict[str, tuple[float, State]] = {}  # by attempt: when the entry expires, and the state

    def start(self, task: Task, folder: Path, variables: Mapping[str, str]) -> None:
        """Record a new attempt. The next call of `state` creates its objects."""
        if Attempt.load(folder):
            return
        job_id, token = folder.parent.name, secrets.token_urlsafe(32)
        url = f"{self.cluster.callback_url.rstrip('/')}{CALLBACK_PREFIX}/{job_id}/{folder.name}"
        folder.mkdir(parents=True, exist_ok=True)
        Attempt(
            name=f"{object_name(job_id)}-{task.name}-{secrets.token_hex(3)}",
            folder=folder,
            arguments=task.arguments,
            nodes=task.nodes,
            processes=task.processes // task.nodes,
            on_gpu=task.on_gpu,
            models={model_name(path): path for path in task.uses if path != folder.parent},
            pod_spec=dict(task.pod_spec),
            token_digest=digest(token),
            secret=self._forwarded(variables) | {URL_VARIABLE: url, TOKEN_VARIABLE: token},
        ).save()

    def state(self, folder: Path) -> State:
        if not (attempt := Attempt.load(folder)):
            return State("unstarted")
        self._cache = {name: entry for name, entry in self._cache.items() if entry[0] > time.monotonic()}
        if attempt.name in self._cache:
            return self._cache[attempt.name][1]
        state = self._reconcile(attempt)
        if state.alive:
            self._cache[attempt.name] = time.monotonic() + _POLL_SECONDS, state
        return state

    def stop(self, folder: Path) -> None:
        if (attempt := Attempt.load(folder)) and not attempt.end:
            attempt.end, attempt.secret = State("interrupted", "it was stopped"), None
            attempt.save()
            self._delete_objects(attempt)

    def forget(self, folder: Path) -> None:
        atomic.remove(folder / ATTEMPT_FILE)

    def workspaces(self) -> list[str]:
        """Return the ids of the jobs that have a workspace PVC, whichever server they belong to."""
        pvcs = [pvc["metadata"] for pvc in self._client.find(PVC, JOB_LABEL)]
        return [pvc["labels"][JOB_LABEL] for pvc in pvcs if "deletionTimestamp" not in pvc]

    def remove(self, job_id: str) -> None:
        """Delete a job's workspace. Its Jobs go first, since even a pod that has ended blocks the PVC's deletion."""
        for kind in (VOLCANO_JOB, "Job"):
            for job in self._client.find(kind, f"{JOB_LABEL}={job_id}"):
                self._client.delete(kind, _name(job))
        self._client.delete(PVC, object_name(job_id))

    def _forwarded(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the trackers' variables, except those of the server's own that the pods already get from a Secret."""
        from_secrets = {one.get("name") for one in self.cluster.env if secret_reference(one)}
        return {
            name: value
            for name, value in variables.items()
            if name.startswith(FORWARDED_PREFIXES) and not (name in from_secrets and value == os.environ.get(name))
        }

    def _reconcile(self, attempt: Attempt) -> State:
        """Create or delete the attempt's objects as needed, and return its state.

        It ends only when its pods have, so that they can save, and no two attempts share the workspace.
        """
        if not attempt.end:
            state = self._create_objects(attempt) or self._read_state(attempt)
            if state.alive:
                return state
            attempt.end, attempt.secret = state, None
            attempt.save()
        self._delete_objects(attempt)
        if not attempt.succeeded and any(map(_may_be_running, self._pods(attempt))):
            return State("queued", f"Waiting for its pods to stop, since {attempt.end.reason}")
        return attempt.end

    def _create_objects(self, attempt: Attempt) -> State | None:
        """Return None once all the objects exist, or else a state that says why they do not."""
        if attempt.secret is None:
            return None
        try:
            if attempt.on_volcano is None:
                attempt.on_volcano = self.cluster.scheduler == "volcano" and self._client.has_kind(VOLCANO_JOB)
                attempt.save()
            if not (pvc := self._client.get(PVC, attempt.pvc_name)):  # a full quota would refuse even a repeat
                self._client.create(PVC, workspace_pvc(self.cluster, attempt))
                pvc = self._client.get(PVC, attempt.pvc_name)
            if not pvc or "deletionTimestamp" in pvc["metadata"]:
                return State("queued", f"The PVC {attempt.pvc_name} is being deleted, and will be made again")
            for kind, body in attempt_objects(self.cluster, attempt, pvc):
                self._client.create(kind, body)
        except Unanswered as error:
            return State("queued", str(error).rstrip("."))
        except RunError as error:
            return State("failed", str(error).rstrip("."), "disk_full" if is_disk_full(error) else "error")
        attempt.secret = None
        attempt.save()
        return None

    def _read_state(self, attempt: Attempt) -> State:
        job, pods = self._client.get(attempt.job_kind, attempt.name), self._pods(attempt)
        state = job_state(job, pods, attempt.nodes)
        if not job or state.phase != "queued":
            return state
        # Some PVCs are bound only once their pod has a node, so both causes are given.
        causes = [next(self._pod_delays(pods), None) or self._job_delay(attempt, job, pods), self._pvc_delay(attempt)]
        return State("queued", ". ".join(cause.rstrip(". ")[:1000] for cause in causes if cause))

    def _delete_objects(self, attempt: Attempt) -> None:
        """Delete what the attempt created. A Job that succeeded stays for as long as the workspace."""
        if attempt.on_volcano is None:
            return
        if not attempt.succeeded:
            self._client.delete(attempt.job_kind, attempt.name)
        self._client.delete("Secret", attempt.name)
        if not attempt.on_volcano:
            self._client.delete("Service", attempt.name)

    def _pods(self, attempt: Attempt) -> list[Manifest]:
        return self._client.find("Pod", f"{ATTEMPT_LABEL}={attempt.name}")

    def _pod_delays(self, pods: list[Manifest]) -> Iterator[str]:
        """Yield the reasons why pods are pending, the most serious first."""
        pending = sorted((pod for pod in pods if pod["status"]["phase"] == "Pending"), key=_name)
        for pod in pending:
            for container in _containers(pod):
                waiting = container.get("state", {}).get("waiting", {})
                if waiting.get("reason") not in _NORMAL_WAITS:
                    yield f"The pod {_name(pod)} cannot start: {waiting['reason']}: {waiting.get('message', '')}"
            for condition in conditions(pod, "PodScheduled", "False"):
                yield f"The pod {_name(pod)} is unschedulable: {condition.get('message', '')}"
        for pod in pending:
            if any("running" in container.get("state", {}) for container in _containers(pod)):
                yield f"The pod {_name(pod)} is fetching the data and the model"
            yield _with_cause(f"The pod {_name(pod)} is starting", self._last_warning(pod))

    def _job_delay(self, attempt: Attempt, job: Manifest, pods: list[Manifest]) -> str:
        """Say how many pods the Job has, and why it has no more."""
        title, cause = "Job", None
        if attempt.on_volcano:
            title = "Volcano Job"
            group = self._client.get("PodGroup", f"{attempt.name}-{job['metadata']['uid']}")
            if blocked := conditions(group or {}, "Unschedulable", "True"):
                cause = blocked[-1].get("message")
        count = f"The {title} {attempt.name} has {len(pods)} of {attempt.nodes} pods"
        return _with_cause(count, cause or self._last_warning(job))

    def _pvc_delay(self, attempt: Attempt) -> str | None:
        """Say why the workspace is not bound, unless it is."""
        pvc = self._client.get(PVC, attempt.pvc_name)
        if not pvc or pvc["status"].get("phase") == "Bound":
            return None
        message = _with_cause(f"The PVC {attempt.pvc_name} is not bound", self._last_warning(pvc))
        if attempt.nodes > 1:
            return f"{message.rstrip('.')}. A job on several nodes needs a storage class that offers ReadWriteMany"
        return message

    def _last_warning(self, subject: Manifest) -> str | None:
        events = self._client.find("Event", fields=f"type=Warning,involvedObject.uid={subject['metadata']['uid']}")
        events.sort(key=lambda event: event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
        return events[-1].get("message") if events else None


def job_state(job: Manifest | None, pods: list[Manifest], nodes: int) -> State:
    """Work out an attempt's state from its Job and pods.

    It has `failed` only if every pod ended by itself, since the loss of one node makes the others fail too.
    """
    if job is None or "deletionTimestamp" in job["metadata"]:
        return State("interrupted", "its Kubernetes Job was deleted")
    status, phases = job.get("status", {}), [pod["status"]["phase"] for pod in pods]
    if max(status.get("succeeded", 0), phases.count("Succeeded")) >= nodes:
        return State("succeeded")

    # When one pod is told to stop, all save and exit with SIGTERM's status, so the cause is with that one.
    for pod in sorted(pods, key=_stopped_with_peer):
        if cause := _disruption(pod):
            if _stopped_with_peer(pod) and len(pods) < nodes:
                cause = _POD_GONE
            return State("interrupted", cause, _failure_kind(pods))
    volcano_phase = status.get("state", {}).get("phase")
    volcano_stopped = volcano_phase in _STOPPED_VOLCANO_PHASES or (volcano_phase == "Failed" and not pods)
    if volcano_stopped or status.get("failed", 0) > phases.count("Failed"):
        return State("interrupted", _POD_GONE)

    if failures := [(pod, name, end) for pod in pods for name, end in _terminations(pod) if end["exitCode"]]:
        # The first failure is the cause, unless another pod's exit status names one.
        specific = [failure for failure in failures if failure[2]["exitCode"] in (DISK_FULL_STATUS, RANK_KILLED_STATUS)]
        pod, container, end = min(specific or failures, key=lambda failure: failure[2].get("finishedAt") or "")
        failed = state_after_exit(end["exitCode"], f"the pod {_name(pod)}")
        if container == "fetch":
            last_line = (end.get("message") or "").strip().rpartition("\n")[2].removeprefix("Error: ").rstrip(".")
            return replace(failed, reason=f"{failed.reason} while fetching its files: {last_line}")
        if phases.count("Failed") + phases.count("Succeeded") >= nodes:
            return failed
        if _has_passed(end.get("finishedAt"), _PEER_EXIT_TIMEOUT):
            return replace(failed, phase="interrupted", reason=f"{failed.reason}, and the others did not answer")
    return State("running" if len(pods) >= nodes and "Pending" not in phases else "queued")


def _disruption(pod: Manifest) -> str | None:
    """Say what ended the pod from outside, if anything did."""
    name, status = _name(pod), pod["status"]
    if status["phase"] == "Succeeded":
        return None
    if evictions := conditions(pod, "DisruptionTarget", "True"):
        return f"the pod {name} was evicted ({evictions[0].get('reason')})"
    if "deletionTimestamp" in pod["metadata"]:
        return f"the pod {name} was evicted or deleted"
    for _, end in _terminations(pod):
        if end.get("reason") == "OOMKilled":
            return f"the pod {name} ran out of memory"
        if end["exitCode"] == os.EX_TEMPFAIL:
            return f"the pod {name} lost contact with the others, or with the server"
        if end["exitCode"] > 128:
            return f"the pod {name} got signal {end['exitCode'] - 128}"
    if status["phase"] == "Failed" and (status.get("reason") or not _terminations(pod)):
        return f"its node stopped the pod {name} ({status.get('message') or status.get('reason')})"
    return None


def _failure_kind(pods: list[Manifest]) -> FailureKind | None:
    """Return what the pods' exit statuses say of an interruption. A full disk comes first, since it would recur."""
    kinds = {state_after_exit(end["exitCode"]).failure for pod in pods for _, end in _terminations(pod)}
    if "disk_full" in kinds:
        return "disk_full"
    return "killed" if "killed" in kinds else None


def _stopped_with_peer(pod: Manifest) -> bool:
    """Return whether the pod exited with SIGTERM's status, though nobody is deleting it."""
    terminated = any(end["exitCode"] == 128 + signal.SIGTERM for _, end in _terminations(pod))
    return terminated and "deletionTimestamp" not in pod["metadata"]


def _may_be_running(pod: Manifest) -> bool:
    ended = pod["status"]["phase"] in ("Succeeded", "Failed")
    return not ended and not _has_passed(pod["metadata"].get("deletionTimestamp"), _DEAD_NODE_TIMEOUT)


def _containers(pod: Manifest) -> list[Manifest]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _terminations(pod: Manifest) -> list[tuple[str, Manifest]]:
    """Return the name and final state of each of our containers that has ended. A service mesh may add others."""
    ours = [container for container in _containers(pod) if container["name"] in ("fetch", "run")]
    return [(one["name"], one["state"]["terminated"]) for one in ours if "terminated" in one.get("state", {})]


def _has_passed(timestamp: str | None, margin: timedelta) -> bool:
    return timestamp is not None and datetime.now(UTC) > datetime.fromisoformat(timestamp) + margin


def _with_cause(message: str, cause: str | None) -> str:
    return f"{message}: {cause}" if cause else message


def _name(subject: Manifest) -> str:
    return subject["metadata"]["name"]
