"""A resource with everything that its objects depend on, and the environment variables of its server.

They depend on its spec, the operator's image, and the ConfigMaps, Secrets and PVCs that it names. A Secret's value is
only ever referred to, and never copied.
"""

import functools
import hmac
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import Any
from urllib.parse import quote

import yaml
from pydantic import Field, ValidationError

from tunewright.config.yaml_files import parse_yaml
from tunewright.errors import SpecError
from tunewright.launch.kubernetes.settings import Manifest, escape, from_secret, non_empty
from tunewright.operator.spec import (
    OWN_CRD_STATUS,
    REFERENCE_KINDS,
    WANDB_PROJECT,
    CustomizerSpec,
    EnvVar,
    Image,
    Otel,
    ReconcileError,
    Section,
    Wandb,
    first_problem,
)
from tunewright.service.catalogue.schemas import CatalogueFile, read_catalogue, with_nearest

_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")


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


class Customizer:
    """A resource of either kind. Asking for a ConfigMap or a Secret that is missing raises `ReconcileError`.

    `read` returns an object of the namespace by its kind and name, or None. Reading by name needs no right to list
    Secrets. The cluster has no CRD for `absent_kinds`.
    """

    def __init__(
        self, body: Manifest, image: OwnImage, read: Callable[[str, str], Manifest | None], absent_kinds: list[str]
    ) -> None:
        try:
            self.spec = CustomizerSpec.model_validate(body.get("spec", {}))
        except ValidationError as error:
            raise ReconcileError("InvalidSpec", first_problem(error, "spec")) from None
        self.misspelt_fields = _misspelt_fields(body, self.spec)
        self.image, self.absent_kinds = image, absent_kinds
        self.read = functools.cache(read)
        self.api_version, self.kind = body["apiVersion"], body["kind"]
        self.name, self.namespace, self.uid = (body["metadata"][key] for key in ("name", "namespace", "uid"))
        # NVIDIA's operator uses only the first name, whatever `expose.service.name` says.
        self.service_names = list(dict.fromkeys([self.name, self.spec.expose.service.name or self.name]))
        self.home_pvc_name = f"{self.name}-home"
        self.model_pvc_name = self.spec.training_config.model_pvc.name or f"{self.name}-pvc"
        self.server_env = _server_env(self.spec)

    @property
    def token_variable(self) -> Manifest:
        """The variable that makes the server require a token. It is empty if there is no token."""
        found = (variable for variable in self.server_env if variable["name"] == "TUNEWRIGHT_TOKEN")
        return next((variable for variable in found if variable.get("value") or variable.get("valueFrom")), {})

    @property
    def has_hub_token(self) -> bool:
        """Whether the server gets a Hugging Face token. A Secret that is named but missing gives none."""
        given = [variable for variable in self.server_env if variable["name"] == "HF_TOKEN"]
        try:
            return any(variable.get("value") for variable in given) or any(self.fingerprints(given))
        except ReconcileError:
            return False

    def catalogue(self) -> tuple[str, CatalogueFile]:
        """Return the text for `--models`, and what it declares. Checking it here keeps a bad edit from any server."""
        if not (named := self.spec.catalogue):
            return "", CatalogueFile()
        data = self._require("ConfigMap", named.name).get("data", {})
        try:
            return _parse_catalogue(tuple(sorted(data.items())))
        except SpecError as error:
            raise ReconcileError("InvalidConfigMap", f"Cannot use the ConfigMap {named.name}. {error}") from None

    def training_file(self) -> TrainingFile:
        if not (named := self.spec.training_config.config_map):
            return TrainingFile()
        text = self._value("ConfigMap", named.name, "training")
        try:
            return TrainingFile.model_validate(next(iter(parse_yaml(text, "Its key training")), None) or {})
        except (SpecError, ValidationError) as error:
            problem = f"training: {first_problem(error)}" if isinstance(error, ValidationError) else error
            raise ReconcileError("InvalidConfigMap", f"Cannot use the ConfigMap {named.name}. {problem}") from None

    def fingerprints(self, env: Iterable[Manifest]) -> list[str | None]:
        """Hash the value of each variable that comes from a Secret or a ConfigMap. An absent, optional one is None.

        The object's uid salts the hash, so that it is no help in guessing a password.
        """
        hashes: list[str | None] = []
        for variable, (field, kind) in product(env, REFERENCE_KINDS.items()):
            if reference := variable.get("valueFrom", {}).get(field):
                name, key = reference["name"], reference["key"]
                if reference.get("optional") and key not in (self.read(kind, name) or {}).get("data", {}):
                    hashes.append(None)
                else:
                    salt = self._require(kind, name)["metadata"]["uid"]
                    hashes.append(hmac.digest(salt.encode(), self._value(kind, name, key).encode(), "sha256").hex())
        return hashes

    def _value(self, kind: str, name: str, key: str) -> str:
        if (value := self._require(kind, name).get("data", {}).get(key)) is None:
            raise ReconcileError(f"{kind}Missing", f"The {kind} {name} has no key {key}. Add it, or name another.")
        return value

    def _require(self, kind: str, name: str) -> Manifest:
        if not (body := self.read(kind, name)):
            message = f"There is no {kind} {name} in this namespace. Create it, or name another."
            raise ReconcileError(f"{kind}Missing", message)
        return body


def extra_keys(value: Any, place: str) -> Iterator[str]:
    """Yield the path of each unknown key in a section, with the nearest name."""
    if isinstance(value, list):
        for item in value:
            yield from extra_keys(item, place)
    elif isinstance(value, Section):
        known = {field.alias: name for name, field in type(value).model_fields.items()}
        yield from (f"{place}.{with_nearest(key, known)}" for key in value.model_extra or ())
        for key, name in known.items():
            yield from extra_keys(getattr(value, name), f"{place}.{key}")


def _misspelt_fields(body: Manifest, spec: CustomizerSpec) -> list[str]:
    """Return the fields that neither we nor the CRD know. One that NVIDIA's CRD has kept is of another release."""
    kept = list(dict.fromkeys(extra_keys(spec, "spec")))
    if OWN_CRD_STATUS.items() <= body.get("status", {}).items():
        return [with_nearest(key, _TOP_FIELDS) for key in body if key not in _TOP_FIELDS] + kept
    return [place for place in dict.fromkeys(extra_keys(_applied_spec(body), "spec")) if place not in kept]


def _applied_spec(body: Manifest) -> CustomizerSpec | None:
    """Return the spec that `kubectl apply` was given. Without strict validation, NVIDIA's CRD drops unknown keys."""
    try:
        text = body["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"]
        return CustomizerSpec.model_validate(json.loads(text)["spec"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


@functools.lru_cache(maxsize=64)
def _parse_catalogue(data: tuple[tuple[str, str], ...]) -> tuple[str, CatalogueFile]:
    text = yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "data": dict(data)}, width=2**20)
    return text, read_catalogue(text)


def _server_env(spec: CustomizerSpec) -> list[Manifest]:
    """Return the server's environment variables. Those in `spec.env` override the rest."""
    env = _plain(
        HOME="/tmp",
        LOG_LEVEL=spec.otel.log_level,
        TUNEWRIGHT_DATA_STORE=spec.datastore.endpoint if spec.datastore else None,
        TUNEWRIGHT_ENTITY_STORE=spec.entitystore.endpoint if spec.entitystore else None,
        MLFLOW_TRACKING_URI=spec.mlflow.endpoint if spec.mlflow else None,
    )
    if database := spec.database_config:
        credentials, host = database.credentials, database.host.strip("[]")
        user, name = quote(credentials.user, safe=""), quote(database.database_name, safe="")
        url = f"postgresql://{user}@{f'[{host}]' if ':' in host else host}:{database.port}/{name}"
        env += _plain(TUNEWRIGHT_DATABASE=url)
        env.append(from_secret("PGPASSWORD", credentials.secret_name, credentials.password_key))
    if secret := spec.model_download_jobs.hf_secret:
        env.append(from_secret("HF_TOKEN", secret.name, secret.key))
    if wandb := spec.wandb:
        env.append(wandb_key(wandb))
        env += _plain(
            WANDB_ENTITY=None if wandb.entity == "null" else wandb.entity,
            # The default is left to the server, which prefers a job's own `project` to it.
            WANDB_PROJECT=None if wandb.project_name == WANDB_PROJECT else wandb.project_name,
        )
    return merge_env(env, _otel_env(spec.otel), (variable.manifest() for variable in spec.env))


def wandb_key(wandb: Wandb) -> Manifest:
    return from_secret("WANDB_API_KEY", wandb.secret_name, wandb.api_key_key, optional=True)


def merge_env(*groups: Iterable[Manifest]) -> list[Manifest]:
    """Join lists of variables. The last of a name wins and keeps its place, since $(NAME) sees only earlier ones."""
    latest: dict[str, Manifest] = {}
    for variable in chain(*groups):
        latest.pop(variable["name"], None)
        latest[variable["name"]] = variable
    return list(latest.values())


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
