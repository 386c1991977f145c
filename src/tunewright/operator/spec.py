"""The resource: every field of NVIDIA's NemoCustomizer. What Tunewright can do without is optional."""

from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.faults import Fault, first_problem
from tunewright.operator.fields import Endpoint, Image, Labels, Name, Named, Placement, Port, Section, Variable
from tunewright.operator.spec_exposure import Expose, Metrics, Otel, Scale

WANDB_PROJECT = "nvidia-nemo-customizer"


class Credentials(Section):
    user: Name
    secret_name: Name
    password_key: str = "password"


class Database(Section):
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
    security_context: Native | None = None
    ttl_seconds_after_finished: int | None = Field(None, ge=60)
    poll_interval_seconds: int | None = Field(None, ge=15)


class Tools(Section):
    image: Name


class Volume(Section):
    storage_class: str | None = None
    volume_access_mode: str | None = None
    size: str | None = None


class ModelClaim(Volume):
    name: str | None = None
    """By default, NAME-pvc."""
    create: bool = False
    """Make the claim if it is absent. It outlives the resource."""
    sub_path: str | None = None
    annotations: Labels = Field(default_factory=dict)


class WorkspaceClaim(Volume):
    mount_path: str = "/pvc/workspace"


class Training(Placement):
    image: Image | None = None
    config_map: Named | None = None
    """Its key `training` gives `queue`, `annotations`, and `container_defaults` (imagePullPolicy, env, resources)."""
    model_pvc: ModelClaim = Field(ModelClaim(create=True), alias="modelPVC")
    """Keeps base models. The server's own claim, NAME-home, is made with the same class, mode and size."""
    workspace_pvc: WorkspaceClaim = Field(WorkspaceClaim(), alias="workspacePVC")
    """The claim that each job gets."""
    network_config: list[Variable] = Field(default_factory=list)
    """Variables for jobs of several nodes."""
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


class Spec(Placement):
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
    """More than one needs PostgreSQL, and a ReadWriteMany claim NAME-home."""
    scale: Scale = Scale()
    """Autoscaling, instead of `replicas` and with the same needs."""
    expose: Expose = Expose()
    metrics: Metrics = Metrics()
    """A ServiceMonitor for Prometheus."""
    database_config: Database | None = None
    """PostgreSQL. Without it, SQLite on the server's claim."""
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
    training_config: Training = Training()

    @model_validator(mode="after")
    def _check(self) -> Self:
        ingress = self.expose.ingress
        faults = {
            "scale.enabled needs scale.hpa": self.scale.enabled and not self.scale.hpa,
            "give replicas or scale.enabled, not both": self.scale.enabled and self.replicas,
            "expose.ingress.enabled needs expose.ingress.spec": ingress.enabled and not ingress.spec,
            "give expose.ingress or expose.router.ingress, not both": ingress.enabled and self.expose.router.ingress,
            "userID may not be 0, since no pod runs as root": self.user_id == 0,
        }
        if found := [fault for fault, holds in faults.items() if holds]:
            raise ValueError("; ".join(found))
        return self


class Metadata(Section):
    name: str
    namespace: str
    uid: str


class Resource(Section):
    api_version: str
    kind: str
    metadata: Metadata
    spec: Spec = Spec()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def names(self) -> list[str]:
        """Of its Services. NVIDIA's operator uses only the first, whatever `expose.service.name` says."""
        return list(dict.fromkeys([self.name, self.spec.expose.service.name or self.name]))

    @property
    def home_claim(self) -> str:
        return f"{self.name}-home"

    @property
    def model_claim(self) -> str:
        return self.spec.training_config.model_pvc.name or f"{self.name}-pvc"


def read_resource(body: Native) -> Resource:
    try:
        return Resource.model_validate(body)
    except ValidationError as error:
        raise Fault("InvalidSpec", first_problem(error)) from None
