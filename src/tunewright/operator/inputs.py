"""What a resource's objects depend on besides the resource, and the environment variables that refer to it.

That is the operator's image, and the ConfigMaps, Secrets and PVCs that the resource names. A Secret's value is only
ever referred to, and never copied.
"""

import functools
import hmac
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import quote

import yaml
from pydantic import Field, ValidationError

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.settings import FORWARDED_PREFIXES, PVC, Manifest, escape, non_empty
from tunewright.operator.spec import (
    REFERENCE_KINDS,
    WANDB_PROJECT,
    Customizer,
    CustomizerSpec,
    EnvVar,
    Image,
    Otel,
    ReconcileError,
    Section,
    first_problem,
)
from tunewright.service.catalogue.schemas import CatalogueFile, parse_yaml, read_catalogue


@dataclass(frozen=True)
class OwnImage:
    """Tunewright's image, which runs in place of NVIDIA's."""

    reference: str
    pull_secrets: tuple[str, ...] = ()

    def choose(self, asked: Image | None) -> str:
        return asked.reference if asked and not is_nvidias(asked.reference) else self.reference

    def secrets(self, *images: Image | None) -> tuple[str, ...]:
        """Return the pull secrets of these images, and then our own."""
        theirs = [name for image in images if image for name in image.pull_secrets]
        return tuple(dict.fromkeys([*theirs, *self.pull_secrets]))


def is_nvidias(reference: str) -> bool:
    """Return whether an image is NVIDIA's, in its own registry or in a mirror."""
    name = reference.partition("@")[0].rpartition("/")[2].partition(":")[0]
    return reference.startswith("nvcr.io/nvidia/") or name in ("customizer", "customizer-api")


class ContainerDefaults(Section):
    image_pull_policy: str | None = None
    env: list[EnvVar] = Field(default_factory=list)
    resources: Manifest | None = None


class TrainingFile(Section):
    """The key `training` of the ConfigMap that `trainingConfig.configMap` names."""

    queue: str = "default"
    annotations: dict[str, str] = Field(default_factory=dict)
    container_defaults: ContainerDefaults = Field(ContainerDefaults(), alias="container_defaults")


@dataclass(frozen=True)
class Inputs:
    """What was read from the cluster for one resource. Asking for a missing object raises `ReconcileError`."""

    image: OwnImage
    found: Mapping[tuple[str, str], Manifest]  # ConfigMaps, Secrets and PVCs, by kind and name
    absent_kinds: frozenset[str] = frozenset()  # whose CRDs the cluster lacks

    def data(self, kind: str, name: str) -> dict[str, str]:
        if (kind, name) not in self.found:
            message = f"There is no {kind} {name} in this namespace. Create it, or name another."
            raise ReconcileError(f"{kind}Missing", message)
        return self.found[kind, name].get("data") or {}

    def fingerprint(self, kind: str, reference: Manifest) -> str | None:
        """Return a hash of the value that a variable refers to, or None if it is optional and absent.

        The object's uid salts the hash, so that it is no help in guessing a password.
        """
        name, key = reference["name"], reference["key"]
        if reference.get("optional") and (kind, name) not in self.found:
            return None
        if (value := self.data(kind, name).get(key)) is not None:
            return hmac.digest(self.found[kind, name]["metadata"]["uid"].encode(), value.encode(), "sha256").hex()
        if reference.get("optional"):
            return None
        raise ReconcileError(f"{kind}Missing", f"The {kind} {name} has no key {key}. Add it, or name another.")

    def pvc(self, name: str) -> Manifest | None:
        return self.found.get((PVC, name))

    def catalogue(self, resource: Customizer) -> tuple[str, CatalogueFile] | None:
        """Return the text for `--models`, and what it declares. Checking it here keeps a bad edit from any server."""
        if not (named := resource.spec.catalogue):
            return None
        data = self.data("ConfigMap", named.name)
        try:
            return _parse_catalogue(tuple(sorted(data.items())))
        except SpecError as error:
            raise ReconcileError("InvalidConfigMap", f"Cannot use the ConfigMap {named.name}. {error}") from None

    def training(self, resource: Customizer) -> TrainingFile:
        if not (named := resource.spec.training_config.config_map):
            return TrainingFile()
        self.fingerprint("ConfigMap", {"name": named.name, "key": "training"})  # raises if it is missing
        try:
            documents = parse_yaml(self.data("ConfigMap", named.name)["training"], "Its key training")
            return TrainingFile.model_validate(next(iter(documents), None) or {})
        except (SpecError, ValidationError) as error:
            problem = f"training: {first_problem(error)}" if isinstance(error, ValidationError) else error
            raise ReconcileError("InvalidConfigMap", f"Cannot use the ConfigMap {named.name}. {problem}") from None


@functools.lru_cache(maxsize=64)
def _parse_catalogue(data: tuple[tuple[str, str], ...]) -> tuple[str, CatalogueFile]:
    text = yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "data": dict(data)}, width=2**20)
    return text, read_catalogue(text)


def server_env(spec: CustomizerSpec) -> list[Manifest]:
    """Return the server's environment variables. Those in `spec.env` override the rest."""
    services = {
        "TUNEWRIGHT_DATA_STORE": spec.datastore,
        "TUNEWRIGHT_ENTITY_STORE": spec.entitystore,
        "MLFLOW_TRACKING_URI": spec.mlflow,
    }
    own = _plain(HOME="/tmp", **{name: service.endpoint for name, service in services.items() if service})
    own += _database_env(spec)
    if secret := spec.model_download_jobs.hf_secret:
        own.append(_from_secret("HF_TOKEN", secret.name, secret.key))
    return merge_env(own, _wandb_env(spec), _otel_env(spec.otel), (variable.manifest() for variable in spec.env))


def access_token(spec: CustomizerSpec) -> Manifest | None:
    """Return the variable that makes the server require a token, if it is set."""
    found = (variable for variable in server_env(spec) if variable["name"] == "TUNEWRIGHT_TOKEN")
    return next((variable for variable in found if variable.get("value") or variable.get("valueFrom")), None)


def access_token_secret(spec: CustomizerSpec) -> Manifest | None:
    """Return the key of a Secret from which that token comes, if it comes from one."""
    return (access_token(spec) or {}).get("valueFrom", {}).get("secretKeyRef")


def tracker_secrets(spec: CustomizerSpec) -> list[Manifest]:
    """Return the trackers' variables that come from Secrets. Jobs refer to them too, so the server copies no value."""
    forwarded = (variable for variable in server_env(spec) if variable["name"].startswith(FORWARDED_PREFIXES))
    return [variable for variable in forwarded if "secretKeyRef" in variable.get("valueFrom", {})]


def wandb_key(spec: CustomizerSpec) -> list[Manifest]:
    wandb = spec.wandb
    return [_from_secret("WANDB_API_KEY", wandb.secret_name, wandb.api_key_key, optional=True)] if wandb else []


def references(env: Iterable[Manifest]) -> Iterator[tuple[str, Manifest]]:
    """Yield the kind and the reference of each variable that comes from a Secret or a ConfigMap."""
    for variable in env:
        for key, kind in REFERENCE_KINDS.items():
            if reference := variable.get("valueFrom", {}).get(key):
                yield kind, reference


def merge_env(*groups: Iterable[Manifest]) -> list[Manifest]:
    """Join lists of variables. The last of a name wins and keeps its place, since $(NAME) sees only earlier ones."""
    latest: dict[str, Manifest] = {}
    for variable in (variable for group in groups for variable in group):
        latest.pop(variable["name"], None)
        latest[variable["name"]] = variable
    return list(latest.values())


def _database_env(spec: CustomizerSpec) -> list[Manifest]:
    if not (database := spec.database_config):
        return []
    credentials, host = database.credentials, database.host.strip("[]")
    user, name = quote(credentials.user, safe=""), quote(database.database_name, safe="")
    url = f"postgresql://{user}@{f'[{host}]' if ':' in host else host}:{database.port}/{name}"
    password = _from_secret("PGPASSWORD", credentials.secret_name, credentials.password_key)
    return [*_plain(TUNEWRIGHT_DATABASE=url), password]


def _wandb_env(spec: CustomizerSpec) -> list[Manifest]:
    if not (wandb := spec.wandb):
        return []
    return wandb_key(spec) + _plain(
        WANDB_ENTITY=None if wandb.entity == "null" else wandb.entity,
        # The default is left to the server, which prefers a job's own `project` to it.
        WANDB_PROJECT=None if wandb.project_name == WANDB_PROJECT else wandb.project_name,
    )


def _otel_env(otel: Otel) -> list[Manifest]:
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


def _plain(**values: str | None) -> list[Manifest]:
    return [{"name": name, "value": escape(value)} for name, value in non_empty(**values).items()]


def _from_secret(variable: str, name: str, key: str, optional: bool | None = None) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": non_empty(name=name, key=key, optional=optional)}}
