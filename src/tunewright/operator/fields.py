"""What the resource's sections are made of. A field's docstring is its description in the CRD."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.alias_generators import to_camel

from tunewright.launch.kubernetes.settings import Native

Name = Annotated[str, Field(min_length=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
Labels = dict[str, str]
REFERENCES = {"secretKeyRef": "Secret", "configMapKeyRef": "ConfigMap"}


class Section(BaseModel):
    """Unknown fields are kept, to be reported: NVIDIA's CRD may be the one installed, in any release."""

    model_config = ConfigDict(frozen=True, extra="allow", alias_generator=to_camel, use_attribute_docstrings=True)


class Named(Section):
    name: Name


class Variable(Section):
    name: str
    value: str | None = None
    value_from: Native | None = None
    """As in a container: a key of a Secret or ConfigMap, or a field of the pod."""

    @field_validator("value_from")
    @classmethod
    def _check_references(cls, source: Native | None) -> Native | None:
        for field, reference in (source or {}).items():
            parts = [reference.get("name"), reference.get("key")] if isinstance(reference, dict) else [None]
            if field in REFERENCES and not all(isinstance(part, str) for part in parts):
                raise ValueError(f"{field} needs a name and a key")
        return source

    def native(self) -> Native:
        return self.model_dump(by_alias=True, exclude_none=True, exclude=set(self.model_extra or ()))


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


class Placement(Section):
    env: list[Variable] = Field(default_factory=list)
    """Variables. They override those that the operator sets."""
    resources: Native | None = None
    """The container's requests and limits."""
    node_selector: Labels = Field(default_factory=dict)
    tolerations: list[Native] = Field(default_factory=list)
    affinity: Native | None = None
    pod_affinity: Native | None = None
    """Used where `affinity` has no podAffinity."""

    @property
    def whole_affinity(self) -> Native | None:
        return ({"podAffinity": self.pod_affinity} if self.pod_affinity else {}) | (self.affinity or {}) or None
