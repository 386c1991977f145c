"""The server's variables. A secret is only ever referred to."""

from collections.abc import Iterable
from urllib.parse import quote

from tunewright.launch.kubernetes.settings import PASSED_ON, Native
from tunewright.operator.objects import given
from tunewright.operator.spec import WANDB_PROJECT, Spec
from tunewright.operator.spec_exposure import Otel


def server_variables(spec: Spec) -> list[Native]:
    services = {
        "TUNEWRIGHT_DATA_STORE": spec.datastore,
        "TUNEWRIGHT_ENTITY_STORE": spec.entitystore,
        "MLFLOW_TRACKING_URI": spec.mlflow,
    }
    own = _plain(HOME="/tmp", **{name: service.endpoint for name, service in services.items() if service})
    own += _database(spec) + _hub_token(spec) + _wandb(spec) + _otel(spec.otel)
    return merged(own, (variable.native() for variable in spec.env))


def token(spec: Spec) -> Native | None:
    """The one setting that closes the service."""
    found = (one for one in server_variables(spec) if one["name"] == "TUNEWRIGHT_TOKEN")
    return next((one for one in found if one.get("value") or one.get("valueFrom")), None)


def trackers_secrets(spec: Spec) -> list[Native]:
    """Jobs refer to these too, so that the server need not copy them."""
    passed = (one for one in server_variables(spec) if one["name"].startswith(PASSED_ON))
    return [one for one in passed if "secretKeyRef" in one.get("valueFrom", {})]


def _hub_token(spec: Spec) -> list[Native]:
    secret = spec.model_download_jobs.hf_secret
    return [_secret("HF_TOKEN", secret.name, secret.key)] if secret else []


def wandb_key(spec: Spec) -> list[Native]:
    wandb = spec.wandb
    return [_secret("WANDB_API_KEY", wandb.secret_name, wandb.api_key_key, optional=True)] if wandb else []


def merged(*groups: Iterable[Native]) -> list[Native]:
    """The last of a name wins, and keeps its place, since $(NAME) sees only the variables before it."""
    latest: dict[str, Native] = {}
    for variable in (variable for group in groups for variable in group):
        latest.pop(variable["name"], None)
        latest[variable["name"]] = variable
    return list(latest.values())


def literal(text: str) -> str:
    """The kubelet would expand $(NAME)."""
    return text.replace("$", "$$")


def _database(spec: Spec) -> list[Native]:
    if not (database := spec.database_config):
        return []
    credentials, host = database.credentials, database.host.strip("[]")
    user, name = quote(credentials.user, safe=""), quote(database.database_name, safe="")
    url = f"postgresql://{user}@{f'[{host}]' if ':' in host else host}:{database.port}/{name}"
    return [*_plain(TUNEWRIGHT_DATABASE=url), _secret("PGPASSWORD", credentials.secret_name, credentials.password_key)]


def _wandb(spec: Spec) -> list[Native]:
    """The usual project is left to the server, which puts a job's own `project` before it."""
    if not (wandb := spec.wandb):
        return []
    return wandb_key(spec) + _plain(
        WANDB_ENTITY=None if wandb.entity == "null" else wandb.entity,
        WANDB_PROJECT=None if wandb.project_name == WANDB_PROJECT else wandb.project_name,
    )


def _otel(otel: Otel) -> list[Native]:
    if not otel.enabled:
        return _plain(OTEL_SDK_DISABLED="true")
    exporters = dict(otel.exporter_config or {})
    return _plain(
        OTEL_EXPORTER_OTLP_ENDPOINT=otel.exporter_otlp_endpoint,
        OTEL_TRACES_EXPORTER=exporters.get("traces_exporter"),
        OTEL_METRICS_EXPORTER=exporters.get("metrics_exporter"),
        OTEL_LOGS_EXPORTER=exporters.get("logs_exporter"),
        OTEL_PYTHON_EXCLUDED_URLS=",".join(otel.excluded_urls),
        OTEL_PYTHON_LOGGING_AUTO_INSTRUMENTATION_ENABLED="false" if otel.disable_logging else "true",
    )


def _plain(**values: str | None) -> list[Native]:
    return [{"name": name, "value": literal(value)} for name, value in given(**values).items()]


def _secret(variable: str, name: str, key: str, optional: bool | None = None) -> Native:
    return {"name": variable, "valueFrom": {"secretKeyRef": given(name=name, key=key, optional=optional)}}
