"""The custom resource, with every field of NVIDIA's NemoCustomizer. What Tunewright can do without is optional.

The docstring of a field or a section is its description in the CRD.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic.alias_generators import to_camel

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.settings import Manifest, non_empty

Name = Annotated[str, Field(min_length=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
Labels = dict[str, str]
Exporter = Literal["otlp", "console", "none"]

# NVIDIA's operator takes every NemoCustomizer, so the same spec has a second kind of our own.
KINDS = ("NemoCustomizer", "Customizer")
REFERENCE_KINDS = {"secretKeyRef": "Secret", "configMapKeyRef": "ConfigMap"}
WANDB_PROJECT = "nvidia-nemo-customizer"
# Our CRDs keep unknown fields for the operator to refuse, and show that by this default in every resource's status.
OWN_CRD_STATUS = {"crd": "tunewright"}


class ReconcileError(SpecError):
    """Why a resource cannot be served. It becomes the reason and the message of the condition Failed."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Section(BaseModel):
    """A part of the resource. Unknown fields are kept, so that they can be reported with the nearest names."""

    model_config = ConfigDict(frozen=True, extra="allow", alias_generator=to_camel, use_attribute_docstrings=True)

    def manifest(self) -> Manifest:
        return self.model_dump(by_alias=True, exclude_none=True, exclude=set(self.model_extra or ()))


class Named(Section):
    name: Name


class EnvVar(Section):
    name: str
    value: str | None = None
    value_from: Manifest | None = None
    """As in a container: a key of a Secret or ConfigMap, or a field of the pod."""

    @field_validator("value_from")
    @classmethod
    def _check_references(cls, source: Manifest | None) -> Manifest | None:
        for field, reference in (source or {}).items():
            parts = [reference.get("name"), reference.get("key")] if isinstance(reference, dict) else [None]
            if field in REFERENCE_KINDS and not all(isinstance(part, str) for part in parts):
                raise ValueError(f"{field} needs a name and a key")
        return source


class Image(Section):
    repository: str
    """One of NVIDIA's is replaced by the operator's image. Any other must hold Tunewright."""
    tag: str
    pull_policy: str | None = None
    pull_secrets: list[str] = Field(default_factory=list)

    @property
    def reference(self) -> str:
        return f"{self.repository}{'@' if self.tag.startswith('sha256:') else ':'}{self.tag}"


class Endpoint(Section):
    endpoint: str = Field(pattern="^http")
    """Its URL, as pods reach it."""


class PodSettings(Section):
    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables. They override those that the operator sets."""
    resources: Manifest | None = None
    """The container's requests and limits."""
    node_selector: Labels = Field(default_factory=dict)
    tolerations: list[Manifest] = Field(default_factory=list)
    affinity: Manifest | None = None
    pod_affinity: Manifest | None = None
    """Used where `affinity` has no podAffinity."""

    @property
    def merged_affinity(self) -> Manifest | None:
        return non_empty(podAffinity=self.pod_affinity) | (self.affinity or {}) or None


class ServiceConfig(Section):
    name: str | None = None
    """A second name, beside the resource's."""
    type: str | None = None
    port: Port = 8000
    labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)
    grpc_port: Port | None = None
    """Unsupported."""
    metrics_port: Port | None = None
    """Unsupported: /metrics is on the API's port."""


class IngressPath(Section):
    path: str = "/"
    path_type: str = "Prefix"


class IngressRule(Section):
    ingress_class_name: str
    host: str | None = None
    paths: list[IngressPath] = Field(default_factory=list)


class Ingress(Section):
    enabled: bool = False
    annotations: Labels = Field(default_factory=dict)
    spec: IngressRule | None = None


class RouterIngress(Section):
    ingress_class: Name
    tls_secret_name: str | None = None


class Gateway(Section):
    name: Name
    namespace: Name
    http_routes_enabled: bool = True
    grpc_routes_enabled: bool = False
    """Unsupported."""
    backend_ref: Manifest | None = None
    """Where the route leads, if not to the server's Service."""


class Router(Section):
    host_domain_name: str | None = None
    """The host is NAME.NAMESPACE. followed by this."""
    annotations: Labels = Field(default_factory=dict)
    ingress: RouterIngress | None = None
    """Makes an Ingress."""
    gateway: Gateway | None = None
    """Makes an HTTPRoute on this Gateway."""
    epp_config: Manifest | None = None
    """Unsupported."""


class Expose(Section):
    service: ServiceConfig = ServiceConfig()
    ingress: Ingress = Ingress()
    """An Ingress with a host and paths of your choice. Not together with router.ingress."""
    router: Router = Router()


class Autoscaler(Section):
    min_replicas: int = Field(1, ge=1)
    max_replicas: int
    metrics: list[Manifest] = Field(default_factory=list)
    behavior: Manifest | None = None


class Scale(Section):
    enabled: bool = False
    annotations: Labels = Field(default_factory=dict)
    hpa: Autoscaler | None = None


class Monitor(Section):
    additional_labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)
    interval: str | None = None
    scrape_timeout: str | None = None


class MetricsConfig(Section):
    enabled: bool = False
    service_monitor: Monitor = Monitor()


class Exporters(Section):
    traces_exporter: Exporter = "otlp"
    metrics_exporter: Exporter = "otlp"
    logs_exporter: Exporter = "otlp"


class Otel(Section):
    enabled: bool = False
    exporter_otlp_endpoint: str | None = None
    exporter_config: Exporters | None = None
    excluded_urls: list[str] = Field(default=["health"])
    """Patterns of paths that get no span."""
    disable_logging: bool = False
    """Do not export the server's log."""
    log_level: Literal["INFO", "DEBUG"] = "INFO"
    """The server's LOG_LEVEL. DEBUG adds a line for each request."""


class Credentials(Section):
    user: Name
    secret_name: Name
    password_key: str = "password"


class DatabaseConfig(Section):
    host: Name
    port: Port = 5432
    database_name: Name
    credentials: Credentials


class Wandb(Section):
    secret_name: Name
    """If this Secret has the key, every job is sent to W&B."""
    api_key_key: Name = "apiKey"
    encryption_key: str = "encryptionKey"
    """Unsupported."""
    entity: str = "null"
    """The text "null" means none."""
    project_name: str = WANDB_PROJECT


class HubSecret(Named):
    key: str = "HF_TOKEN"


class NgcSecret(Named):
    key: str = "NGC_API_KEY"


class DownloadJobs(Section):
    """The server downloads models itself, so only hfSecret takes effect."""

    hf_secret: HubSecret | None = None
    """A Hugging Face token, for gated models."""
    ngc_secret: NgcSecret | None = Field(None, alias="ngcAPISecret")
    image: Name | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    security_context: Manifest | None = None
    ttl_seconds_after_finished: int | None = Field(None, ge=60)
    poll_interval_seconds: int | None = Field(None, ge=15)


class Tools(Section):
    image: Name


class Volume(Section):
    storage_class: str | None = None
    volume_access_mode: str | None = None
    size: str | None = None


class ModelPvc(Volume):
    name: str | None = None
    """By default, NAME-pvc."""
    create: bool = False
    """Create the PVC if it is absent. It outlives the resource."""
    sub_path: str | None = None
    annotations: Labels = Field(default_factory=dict)


class WorkspacePvc(Volume):
    mount_path: str = "/pvc/workspace"


class TrainingConfig(PodSettings):
    image: Image | None = None
    config_map: Named | None = None
    """Its key `training` gives `queue`, `annotations`, and `container_defaults` (imagePullPolicy, env, resources)."""
    model_pvc: ModelPvc = Field(ModelPvc(create=True), alias="modelPVC")
    """Caches base models. The server's own PVC, NAME-home, is made with the same class, mode and size."""
    workspace_pvc: WorkspacePvc = Field(WorkspacePvc(), alias="workspacePVC")
    """The PVC that each job gets."""
    network_config: list[EnvVar] = Field(default_factory=list)
    """Environment variables for jobs on several nodes."""
    shared_memory_size_limit: int | str | None = None
    timeout: int | None = None
    """The most seconds that a job may train."""
    ttl_seconds_after_finished: int | None = None
    """How long an ended job's pods and workspace are kept."""
    runai_queue: str = "default"
    """Unsupported."""


class Scheduler(Section):
    type: Literal["volcano", "runai"] = "volcano"
    """Run:ai is unsupported, and gives plain Jobs."""


class CustomizerSpec(PodSettings):
    """A Tunewright service. The fields at this level are the server's; those of jobs are in trainingConfig."""

    image: Image | None = None
    command: list[str] = Field(default_factory=list)
    """Unsupported. If it is given, `args` is ignored too."""
    args: list[str] = Field(default_factory=list)
    """More flags for `tunewright serve`."""
    labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)
    user_id: int = Field(1000, alias="userID")
    group_id: int = Field(2000, alias="groupID")
    runtime_class: str | None = None
    replicas: int | None = Field(None, ge=1)
    """More than one needs PostgreSQL, and a ReadWriteMany PVC NAME-home."""
    scale: Scale = Scale()
    """Autoscaling, instead of `replicas` and with the same needs."""
    expose: Expose = Expose()
    metrics: MetricsConfig = MetricsConfig()
    """A ServiceMonitor for Prometheus."""
    database_config: DatabaseConfig | None = None
    """PostgreSQL. Without it, SQLite on the server's PVC."""
    datastore: Endpoint | None = None
    """A NeMo Data Store. Without it, the server's own."""
    entitystore: Endpoint | None = None
    """A NeMo Entity Store. Without it, the server's own."""
    mlflow: Endpoint | None = None
    wandb: Wandb | None = None
    otel: Otel = Otel()
    catalogue: Named | None = Field(None, alias="modelConfig")
    """The ConfigMap of base models. Without it, the built-in catalogue."""
    model_download_jobs: DownloadJobs = DownloadJobs()
    nemo_datastore_tools: Tools | None = None
    """Unsupported: jobs move their own files."""
    scheduler: Scheduler = Scheduler()
    training_config: TrainingConfig = TrainingConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        ingress = self.expose.ingress
        rules = {
            "scale.enabled needs scale.hpa": self.scale.enabled and not self.scale.hpa,
            "give replicas or scale.enabled, not both": self.scale.enabled and self.replicas,
            "expose.ingress.enabled needs expose.ingress.spec": ingress.enabled and not ingress.spec,
            "give expose.ingress or expose.router.ingress, not both": ingress.enabled and self.expose.router.ingress,
            "userID may not be 0, since no pod runs as root": self.user_id == 0,
        }
        if problems := [rule for rule, is_broken in rules.items() if is_broken]:
            raise ValueError("; ".join(problems))
        return self


def first_problem(error: ValidationError, *parents: str) -> str:
    """Describe the first validation error without its value, which may be a secret."""
    first = error.errors()[0]
    problem = "should be a map" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, [".".join(map(str, (*parents, *first["loc"]))), problem])) + "."
