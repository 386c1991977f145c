"""The settings file of `tunewright serve --kubernetes`, and the parts of manifests that the operator needs too.

The file names Secrets and never holds their values. The server needs `SERVER_RULES` in the namespace, and no port but
the API's, which pods call too. There are no download Jobs: the server downloads a model with its own HF_TOKEN, and a
job's pods copy it from there to the model volume.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from tunewright.config.yaml_files import parse_document
from tunewright.errors import SpecError

Manifest = dict[str, Any]  # a Kubernetes object, or a part of one, as JSON. The API server validates it

PVC = "PersistentVolumeClaim"
VOLCANO_JOB = "VolcanoJob"  # the client's name for it, since its kind is also Job
SERVER_RULES: list[Manifest] = [
    {"apiGroups": ["batch", "batch.volcano.sh"], "resources": ["jobs"], "verbs": ["create", "get", "list", "delete"]},
    {"apiGroups": ["scheduling.volcano.sh"], "resources": ["podgroups"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["create", "get", "list", "delete"]},
    {"apiGroups": [""], "resources": ["secrets", "services"], "verbs": ["create", "delete"]},
    {"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["list"]},
]
# The server's variables that its jobs get. TensorBoard's are not, since the server writes those files after a job.
FORWARDED_PREFIXES = ("MLFLOW_", "WANDB_", "OTEL_", "TRACEPARENT", "TRACESTATE")
NEEDS_GPU = "TUNEWRIGHT_NEEDS_GPU"  # 1 in a pod that holds GPUs, which must not fall back on the CPU
_MAX_FILE_BYTES = 2**20


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ModelVolume(_Section):
    """An existing PVC that caches base models between jobs."""

    claim: str
    sub_path: str | None = None
    access_mode: str = "ReadWriteOnce"


class Workspace(_Section):
    """The PVC that each job gets. A job on several nodes always asks for ReadWriteMany."""

    storage_class: str | None = None
    access_mode: str = "ReadWriteOnce"
    size: str = "10Gi"
    mount_path: str = "/pvc/workspace"


class Cluster(_Section):
    """Where and how the server runs its jobs' pods."""

    namespace: str
    callback_url: str = Field(pattern=r"^https?://[^\s@?#]+$")  # where pods reach the server
    image: str
    image_pull_policy: str | None = None
    pull_secrets: tuple[str, ...] = ()
    scheduler: Literal["volcano", "default"] = "volcano"  # "default" makes plain Jobs, as does a lack of Volcano
    queue: str = "default"
    user_id: int = 1000
    group_id: int = 2000
    runtime_class: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    tolerations: tuple[Manifest, ...] = ()
    affinity: Manifest | None = None
    resources: Manifest | None = None
    env: tuple[Manifest, ...] = ()  # may refer to Secrets; the trackers' variables come from the server's own
    network_env: tuple[Manifest, ...] = ()  # for jobs of several nodes
    shared_memory: str | None = None  # the limit of /dev/shm
    ttl_seconds: NonNegativeInt | None = None  # how long an ended job's pods and workspace are kept
    models: ModelVolume | None = None
    workspace: Workspace = Workspace()

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a YAML or JSON file."""
        try:
            with path.open("rb") as stream:
                if len(text := stream.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                    raise SpecError(f"{path} is larger than 1 MiB, so it cannot be a cluster's settings.")
            return cls.model_validate(parse_document(text, str(path)))
        except OSError as error:
            raise SpecError(f"Cannot read {path}: {error.strerror}.") from None
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc'])) or 'the file'}: {one['msg']}" for one in error.errors()[:10])
            raise SpecError(f"In {path}, {'; '.join(problems)}.") from None


def restricted_container(**fields: Any) -> Manifest:
    """Return a container with no privileges. After a failure, its status quotes its log."""
    security = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    return non_empty(**fields, securityContext=security, terminationMessagePolicy="FallbackToLogsOnError")


def pod_security_context(user_id: int, group_id: int) -> Manifest:
    """Return a security context that meets the restricted Pod Security Standard."""
    return {
        "runAsNonRoot": True,
        "runAsUser": user_id,
        "runAsGroup": group_id,
        "fsGroup": group_id,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def pvc_manifest(access_mode: str, storage_class: str | None, size: str, **metadata: Any) -> Manifest:
    resources = {"requests": {"storage": size}}
    spec = non_empty(accessModes=[access_mode], storageClassName=storage_class, resources=resources)
    return {"apiVersion": "v1", "kind": PVC, "metadata": non_empty(**metadata), "spec": spec}


def non_empty(**fields: Any) -> Manifest:
    """Return the fields without the empty ones, which the API server would drop."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {}, ())}


def from_secret(variable: str, name: str, key: str, optional: bool | None = None) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key} | non_empty(optional=optional)}}


def secret_reference(variable: Manifest) -> Manifest | None:
    """Return the key of a Secret from which a variable comes, if it comes from one."""
    return (variable.get("valueFrom") or {}).get("secretKeyRef")


def escape(text: str) -> str:
    """Keep the kubelet from expanding $(NAME) in an argument or a variable's value."""
    return text.replace("$", "$$")
