"""A job, its status and its logs, as requests and replies have them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tunewright.runs.folder import Verdict
from tunewright.service.catalogue.objects import GivenConfig, Precision, TrainingOption
from tunewright.service.jobs.hyperparameters import DatasetParameters, Hyperparameters
from tunewright.service.wire import DEFAULT_NAMESPACE, Described, FullName, Name, Wire, now

Status = Literal["created", "pending", "running", "completed", "failed", "cancelled"]
ENDED = ("completed", "failed", "cancelled")


class DatasetReference(Wire):
    name: Name | None = None
    namespace: Name | None = None
    files_url: str | None = None


class WandbSettings(Wire):
    project: str | None = None
    entity: str | None = None
    notes: str | None = None
    tags: list[str] | None = None


class Integration(Wire):
    type: Literal["wandb"] | None = "wandb"
    wandb: WandbSettings


class _Asked(Described):
    hyperparameters: Hyperparameters
    dataset_parameters: DatasetParameters | None = None
    integrations: Annotated[list[Integration], Field(max_length=1)] | None = None
    name: Annotated[str, Field(max_length=400)] | None = None


class JobRequest(_Asked):
    config: GivenConfig
    dataset: FullName | DatasetReference
    namespace: Name | None = None
    output_model: FullName | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_misplaced(cls, given: Any) -> Any:
        """Any other unknown key gets only a warning."""
        for name in Hyperparameters.model_fields if isinstance(given, dict) else ():
            if given.get(name) is not None:
                raise ValueError(f"{name} would do nothing here. Put it in hyperparameters")
        return given


class Snapshot(BaseModel):
    base_model: str
    precision: Precision
    max_seq_length: int
    training_option: TrainingOption
    prompt_template: str | None = None


class Accepted(_Asked):
    """The part of a job that never changes."""

    id: str
    config: str
    config_snapshot: Snapshot
    dataset: str
    namespace: str = DEFAULT_NAMESPACE
    output_model: str
    created_at: datetime = Field(default_factory=now)


class JobWarning(BaseModel):
    message: str
    explanation: str | None = None


class StatusLog(BaseModel):
    updated_at: datetime = Field(default_factory=now)
    message: str
    detail: str | None = None


class Point(BaseModel):
    step: int
    value: float
    timestamp: str


class Metrics(BaseModel):
    keys: list[str] = ["train_loss", "val_loss"]
    metrics: dict[str, list[Point]] = {"train_loss": [], "val_loss": []}


class Progress(BaseModel):
    verdict: Verdict | None = None  # on the best checkpoint so far, which is the one to be published
    steps_completed: int = 0
    epochs_completed: int = 0
    percentage_done: float = 0.0
    elapsed_time: float = 0.0
    steps_per_epoch: int | None = None
    best_step: int | None = None  # counted from 1
    best_epoch: int | None = None
    train_loss: float | None = None  # at the best step, once there is one
    last_train_loss: float | None = None
    val_loss: float | None = None
    tokens_per_second: float | None = None
    vllm_files_url: str | None = None  # of a published adapter, in vLLM's layout


class StatusDetails(Progress):
    status: Status
    created_at: datetime
    updated_at: datetime
    status_logs: list[StatusLog]
    metrics: Metrics | None = None


class CustomizationJob(Accepted):
    verdict: Verdict | None = None
    status: Status
    status_details: StatusDetails
    updated_at: datetime
    warnings: list[JobWarning]


class LogEntry(BaseModel):
    object: str = "Process"
    status: dict[str, Any] = {}
    logs: dict[str, str] = {}
    events: list[dict[str, Any]] = []


class LogError(BaseModel):
    message: str | None
    timestamp: str


class JobLogs(BaseModel):
    entries: dict[str, LogEntry]
    error: LogError | None = None
