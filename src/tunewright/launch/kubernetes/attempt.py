"""One attempt at a job's step: its record on the server, and the manifests of its PVC, Secret, Job and pods.

Nothing here touches the cluster. Pods see the job's folder and its models at the same paths as the server, so one spec
and one command work in both places. Those paths hold the job's own PVC and copies of the models.
"""

import hashlib
import hmac
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from tunewright.config.hub import SIDE_FILES
from tunewright.errors import RunError
from tunewright.launch import State
from tunewright.launch.kubernetes.pod import MASTER_PORT, TOKEN_VARIABLE, URL_VARIABLE
from tunewright.launch.kubernetes.settings import (
    NEEDS_GPU,
    PVC,
    VOLCANO_JOB,
    Cluster,
    Manifest,
    escape,
    from_secret,
    non_empty,
    pod_security_context,
    pvc_manifest,
    restricted_container,
)
from tunewright.runs import atomic
from tunewright.tracking import TRACKER_PREFIXES

ATTEMPT_FILE = "kubernetes.json"
JOB_LABEL, ATTEMPT_LABEL = "tunewright/job", "tunewright/try"

_GPU = "nvidia.com/gpu"
_MODELS_MOUNT = PurePosixPath("/mount/models")
_GRACE_SECONDS = 300  # for all ranks to finish their step and save
_COMPLETION_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# Under other domains, an annotation may ask a controller for credentials, networks or privileges.
_HARMLESS_ANNOTATION = re.compile(
    r"[^./]+/.*|[^./]+|prometheus\.io/.*|cluster-autoscaler\.kubernetes\.io/safe-to-evict|karpenter\.sh/do-not-disrupt"
)
_SYSTEM_TAINT = re.compile(r"|CriticalAddonsOnly|node(-role)?\.kubernetes\.io/.*")  # an empty key matches every taint


class Attempt(BaseModel):
    """What the server stores about an attempt, in the step's folder."""

    format_version: Literal[1] = 1
    name: str  # of its Job, Secret and Service
    folder: Path  # the step's folder, which is inside the job's
    arguments: tuple[str, ...]
    nodes: int
    processes: int  # on each node
    on_gpu: bool
    models: dict[str, Path]  # by their names on the model volume
    pod_spec: Manifest
    token_digest: str
    secret: dict[str, str] | None  # the Secret's content, until all the objects have been created
    on_volcano: bool | None = None
    end: State | None = None

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        file = folder / ATTEMPT_FILE
        try:
            return cls.model_validate_json(file.read_bytes()).model_copy(update={"folder": folder})
        except FileNotFoundError:
            return None
        except ValidationError:
            raise RunError(f"{file} is damaged, or a newer release wrote it.") from None

    def save(self) -> None:
        with atomic.staged(self.folder / ATTEMPT_FILE) as draft:
            draft.touch(0o600)
            draft.write_text(self.model_dump_json(), encoding="utf-8")

    @property
    def job_id(self) -> str:
        return self.folder.parent.name

    @property
    def pvc_name(self) -> str:
        return object_name(self.job_id)

    @property
    def job_kind(self) -> str:
        return VOLCANO_JOB if self.on_volcano else "Job"

    @property
    def succeeded(self) -> bool:
        return self.end is not None and self.end.phase == "succeeded"

    def admits(self, token: str) -> bool:
        """Check a pod's token. Pods that are being stopped may still report, but after a success nothing may change."""
        return hmac.compare_digest(digest(token), self.token_digest) and not self.succeeded


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def object_name(job_id: str) -> str:
    """Return a valid Kubernetes name that is unique to the job, even among ids that differ only in case.

    It leaves room within 63 characters for a step, an attempt and a pod's number.
    """
    readable = re.sub(r"[^a-z0-9]+", "-", job_id.lower()).lstrip("-0123456789")[:27].rstrip("-")
    return f"{readable or 'job'}-{digest(job_id)[:8]}"


def model_files(folder: Path) -> dict[str, Path]:
    """Return the files of a model that training reads, by their relative paths."""
    patterns = (*SIDE_FILES, "*.safetensors")
    found = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {name: file for name, file in found.items() if name[0] != "." and any(fnmatch(name, p) for p in patterns)}


def model_name(folder: Path) -> str:
    """Return a model's name on the model volume. It changes with the files, so a copy there is never stale."""
    stamps = [(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in model_files(folder).items()]
    return digest(repr([str(folder), stamps]))[:20]


def workspace_pvc(cluster: Cluster, attempt: Attempt) -> Manifest:
    """Return the PVC that all of a job's steps and attempts use. Nodes share it, since all write one checkpoint."""
    workspace, labels = cluster.workspace, cluster.labels | {JOB_LABEL: attempt.job_id}
    access_mode = "ReadWriteMany" if attempt.nodes > 1 else workspace.access_mode
    return pvc_manifest(access_mode, workspace.storage_class, workspace.size, name=attempt.pvc_name, labels=labels)


def attempt_objects(cluster: Cluster, attempt: Attempt, pvc: Manifest) -> Iterator[tuple[str, Manifest]]:
    """Yield the kind and manifest of each object to create, the Job last. The PVC owns them, so they go with it."""
    owner = {"apiVersion": "v1", "kind": PVC, "name": attempt.pvc_name, "uid": pvc["metadata"]["uid"]}
    metadata = {"name": attempt.name, "labels": _labels(cluster, attempt), "ownerReferences": [owner]}

    def manifest(version: str, kind: str, **content: object) -> Manifest:
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    yield "Secret", manifest("v1", "Secret", immutable=True, stringData=attempt.secret)
    if attempt.on_volcano:
        yield VOLCANO_JOB, manifest("batch.volcano.sh/v1alpha1", "Job", spec=_volcano_job(cluster, attempt))
        return
    if attempt.nodes > 1:
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {ATTEMPT_LABEL: attempt.name}}
        yield "Service", manifest("v1", "Service", spec=headless)
    yield "Job", manifest("batch/v1", "Job", spec=_plain_job(cluster, attempt))


def _volcano_job(cluster: Cluster, attempt: Attempt) -> Manifest:
    """Return the spec of a Volcano Job. The server's queue retries it, so Volcano must not.

    Pods that fail are left to stop each other, so that their statuses can tell an error from an eviction.
    """
    counts = {"master": 1, "worker": attempt.nodes - 1}
    plugins = {
        "pytorch": ["--master=master", "--worker=worker", f"--port={MASTER_PORT}"],
        "svc": ["--publish-not-ready-addresses"],
    }
    template = _pod_template(cluster, attempt)
    return non_empty(
        schedulerName="volcano",
        queue=cluster.queue,
        minAvailable=attempt.nodes,
        plugins=plugins if attempt.nodes > 1 else None,
        policies=[{"event": "PodEvicted", "action": "TerminateJob"}],
        tasks=[{"name": name, "replicas": count, "template": template} for name, count in counts.items() if count],
    )


def _plain_job(cluster: Cluster, attempt: Attempt) -> Manifest:
    """Return the spec of a batch Job. On several nodes, its pods get the variables that Volcano's plugin would set."""
    nodes, template = attempt.nodes, _pod_template(cluster, attempt)
    if nodes == 1:
        return {"backoffLimit": 0, "template": template}
    values = {"MASTER_ADDR": f"{attempt.name}-0.{attempt.name}", "MASTER_PORT": MASTER_PORT, "WORLD_SIZE": nodes}
    env = [{"name": name, "value": str(value)} for name, value in values.items()]
    template["spec"]["containers"][0]["env"] += [*env, {"name": "RANK", "valueFrom": _COMPLETION_INDEX}]
    template["spec"]["subdomain"] = attempt.name
    counts = {"completions": nodes, "parallelism": nodes, "backoffLimitPerIndex": 0}
    return {"completionMode": "Indexed", **counts, "template": template}


def _pod_template(cluster: Cluster, attempt: Attempt) -> Manifest:
    """Return a pod whose init container fetches the inputs, and whose main container runs the step."""
    model_volume, model_cache = _model_volume(cluster, attempt)
    folder = str(attempt.folder.parent)
    fetch = _container(
        cluster,
        attempt,
        ["fetch", folder, str(_MODELS_MOUNT / model_cache)],
        mounts=[{"name": "models", "mountPath": str(_MODELS_MOUNT)}],  # a subPath that the kubelet made would be root's
        env=[from_secret(name, attempt.name, name) for name in (URL_VARIABLE, TOKEN_VARIABLE)],
    )
    run = _container(
        cluster,
        attempt,
        ["run", folder, str(attempt.processes), "--", *attempt.arguments],
        mounts=[
            {"name": "models", "mountPath": str(path), "subPath": str(model_cache / name), "readOnly": True}
            for name, path in attempt.models.items()
        ],
        env=_env(cluster, attempt),
        gpus=attempt.processes if attempt.on_gpu else 0,
    )
    spec = non_empty(
        restartPolicy="Never",
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        terminationGracePeriodSeconds=_GRACE_SECONDS,
        runtimeClassName=cluster.runtime_class,
        imagePullSecrets=[{"name": name} for name in cluster.pull_secrets],
        securityContext=pod_security_context(cluster.user_id, cluster.group_id),
        initContainers=[fetch],
        containers=[run | {"envFrom": [{"secretRef": {"name": attempt.name}}]}],
        volumes=[
            {"name": "workspace", "persistentVolumeClaim": {"claimName": attempt.pvc_name}},
            {"name": "models", **model_volume},
            {"name": "shm", "emptyDir": non_empty(medium="Memory", sizeLimit=cluster.shared_memory)},
            {"name": "tmp", "emptyDir": {}},
        ],
        **_scheduling(cluster, attempt),
    )
    metadata = {"labels": _labels(cluster, attempt), "annotations": _annotations(cluster, attempt.pod_spec)}
    return {"metadata": metadata, "spec": spec}


def _labels(cluster: Cluster, attempt: Attempt) -> dict[str, str]:
    return cluster.labels | {JOB_LABEL: attempt.job_id, ATTEMPT_LABEL: attempt.name}


def _model_volume(cluster: Cluster, attempt: Attempt) -> tuple[Manifest, PurePosixPath]:
    """Return the volume for models and our folder on it. If not every pod can write to the PVC, each uses its node."""
    models = cluster.models
    usable = ["ReadWriteMany"] if attempt.nodes > 1 else ["ReadWriteMany", "ReadWriteOnce", "ReadWriteOncePod"]
    if not models or models.access_mode not in usable:
        return {"emptyDir": {}}, PurePosixPath("tunewright")
    return {"persistentVolumeClaim": {"claimName": models.claim}}, PurePosixPath(models.sub_path or "", "tunewright")


def _container(
    cluster: Cluster, attempt: Attempt, arguments: list[str], mounts: list[Manifest], env: list[Manifest], gpus: int = 0
) -> Manifest:
    workspace_paths = dict.fromkeys([cluster.workspace.mount_path, str(attempt.folder.parent)])
    return restricted_container(
        name=arguments[0],
        image=cluster.image,
        imagePullPolicy=cluster.image_pull_policy,
        command=["tunewright", "pod", *map(escape, arguments)],
        workingDir=cluster.workspace.mount_path,
        env=env,
        resources=_resources(cluster, gpus),
        volumeMounts=[
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "shm", "mountPath": "/dev/shm"},
            *({"name": "workspace", "mountPath": path} for path in workspace_paths),
            *mounts,
        ],
    )


def _env(cluster: Cluster, attempt: Attempt) -> list[Manifest]:
    """Return the main container's variables, without those that the attempt's Secret overrides."""
    defaults = {
        "HOME": "/tmp",
        "USER": "tunewright",  # torch asks for the user's name, which the image need not know
        "TUNEWRIGHT_CACHE": f"{escape(cluster.workspace.mount_path)}/cache",
        "HF_HUB_OFFLINE": "1",
    }
    if attempt.on_gpu:
        defaults[NEEDS_GPU] = "1"
    listed = [*({"name": name, "value": value} for name, value in defaults.items()), *cluster.env]
    if attempt.nodes > 1:
        listed += cluster.network_env
    unwanted = () if attempt.folder.name == "train" else TRACKER_PREFIXES  # only training is tracked
    latest = {variable["name"]: variable for variable in listed if not variable["name"].startswith(unwanted)}
    return [variable for name, variable in latest.items() if name not in (attempt.secret or {})]


def _resources(cluster: Cluster, gpus: int) -> Manifest:
    resources = dict(cluster.resources or {})
    for bound in ("limits", "requests"):
        others = {name: amount for name, amount in (resources.get(bound) or {}).items() if name != _GPU}
        resources[bound] = others | ({_GPU: str(gpus)} if gpus else {})
    return non_empty(**resources)


def _scheduling(cluster: Cluster, attempt: Attempt) -> Manifest:
    """Combine the cluster's choice of nodes with that of a config's `pod_spec`.

    Any client may write a `pod_spec`, so it only narrows the choice, and gains nothing that an administrator withheld.
    """
    pod_spec = attempt.pod_spec
    tolerations = [*cluster.tolerations, *filter(_may_tolerate, pod_spec.get("tolerations", []))]
    if not attempt.on_gpu:
        # Some clusters let only pods that ask for a GPU onto GPU nodes, where an export's workspace may be.
        tolerations.append({"key": _GPU, "operator": "Exists", "effect": "NoSchedule"})
    return {
        "nodeSelector": pod_spec.get("node_selectors", {}) | cluster.node_selector,
        "tolerations": tolerations,
        "affinity": _affinity(cluster.affinity or {}, pod_spec.get("node_affinity", {})),
    }


def ignored_pod_settings(cluster: Cluster, pod_spec: Manifest) -> Iterator[str]:
    """Describe each part of a config's `pod_spec` that its pods will not get."""
    kept = _annotations(cluster, pod_spec)
    for key, value in pod_spec.get("annotations", {}).items():
        if kept.get(key) != value:
            yield f"the annotation {key}"
    for key, value in pod_spec.get("node_selectors", {}).items():
        if cluster.node_selector.get(key, value) != value:
            yield f"the node selector {key}"
    for toleration in pod_spec.get("tolerations", []):
        if not _may_tolerate(toleration):
            yield f"the toleration of {toleration.get('key') or 'every taint'}"


def _annotations(cluster: Cluster, pod_spec: Manifest) -> dict[str, str]:
    asked = pod_spec.get("annotations", {})
    return {key: value for key, value in asked.items() if _HARMLESS_ANNOTATION.fullmatch(key)} | cluster.annotations


def _may_tolerate(toleration: Manifest) -> bool:
    return not _SYSTEM_TAINT.fullmatch(toleration.get("key", ""))


def _affinity(ours: Manifest, asked: Manifest) -> Manifest:
    """Add a node affinity to the cluster's. A node may meet any one term, so each of ours is joined with each of it."""
    nodes = dict(ours.get("nodeAffinity") or {})
    if preferred := asked.get(_PREFERRED):
        nodes[_PREFERRED] = [*nodes.get(_PREFERRED, []), *preferred]
    if terms := asked.get(_REQUIRED, {}).get("nodeSelectorTerms"):
        own = nodes.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
        joined = [{key: [*a.get(key, []), *b.get(key, [])] for key in a | b} for a in own for b in terms]
        nodes[_REQUIRED] = {"nodeSelectorTerms": joined}
    return ours | non_empty(nodeAffinity=nodes)
