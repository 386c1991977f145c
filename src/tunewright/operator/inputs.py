"""What the desired objects depend on, beside the resource itself."""

import functools
import hmac
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import yaml
from pydantic import Field, ValidationError

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.faults import Fault, first_problem
from tunewright.operator.fields import REFERENCES, Section, Variable
from tunewright.operator.images import OwnImage
from tunewright.operator.spec import Resource
from tunewright.service.catalogue.reading import Declared, parse_yaml, read_catalogue


class ContainerDefaults(Section):
    image_pull_policy: str | None = None
    env: list[Variable] = Field(default_factory=list)
    resources: Native | None = None


class TrainingFile(Section):
    queue: str = "default"
    annotations: dict[str, str] = Field(default_factory=dict)
    container_defaults: ContainerDefaults = Field(ContainerDefaults(), alias="container_defaults")


@dataclass(frozen=True)
class Inputs:
    image: OwnImage
    found: Mapping[tuple[str, str], Native]  # ConfigMaps, Secrets and claims, by kind and name
    absent_kinds: frozenset[str] = frozenset()  # whose CRDs the cluster lacks

    def data(self, kind: str, name: str) -> dict[str, str]:
        if (kind, name) not in self.found:
            raise Fault(f"{kind}Missing", f"There is no {kind} {name} in this namespace. Create it, or name another.")
        return self.found[kind, name].get("data") or {}

    def fingerprint(self, kind: str, reference: Native) -> str | None:
        """Changes with the key's value. The object's uid salts it, so that it is no help in guessing a password."""
        name, key = reference["name"], reference["key"]
        if reference.get("optional") and (kind, name) not in self.found:
            return None
        if (value := self.data(kind, name).get(key)) is not None:
            return hmac.digest(self.found[kind, name]["metadata"]["uid"].encode(), value.encode(), "sha256").hex()
        if reference.get("optional"):
            return None
        raise Fault(f"{kind}Missing", f"The {kind} {name} has no key {key}. Add it, or name another.")

    def claim(self, name: str) -> Native | None:
        return self.found.get(("PersistentVolumeClaim", name))

    def catalogue(self, resource: Resource) -> tuple[str, Declared] | None:
        """The file for `--models`, and what it says. It is checked here, so that a bad edit stops no server."""
        if not (named := resource.spec.catalogue):
            return None
        data = self.data("ConfigMap", named.name)
        try:
            return _catalogue(tuple(sorted(data.items())))
        except SpecError as error:
            raise Fault("InvalidConfigMap", f"Cannot use the ConfigMap {named.name}. {error}") from None

    def training(self, resource: Resource) -> TrainingFile:
        if not (named := resource.spec.training_config.config_map):
            return TrainingFile()
        self.fingerprint("ConfigMap", {"name": named.name, "key": "training"})
        try:
            documents = parse_yaml(self.data("ConfigMap", named.name)["training"], "Its key training")
            return TrainingFile.model_validate(next(iter(documents), None) or {})
        except (SpecError, ValidationError) as error:
            problem = f"training: {first_problem(error)}" if isinstance(error, ValidationError) else error
            raise Fault("InvalidConfigMap", f"Cannot use the ConfigMap {named.name}. {problem}") from None


def references(variables: list[Native]) -> Iterator[tuple[str, Native]]:
    for variable in variables:
        for key, kind in REFERENCES.items():
            if reference := variable.get("valueFrom", {}).get(key):
                yield kind, reference


@functools.lru_cache(maxsize=64)
def _catalogue(data: tuple[tuple[str, str], ...]) -> tuple[str, Declared]:
    text = yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "data": dict(data)}, width=2**20)
    return text, read_catalogue(text)
