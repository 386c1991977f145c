"""The schemas of targets and configs, of changes to them, and of the file in which an operator declares them.

A target is a base model's weights, and a config says how it may be trained. Nothing here touches a file or the network.
"""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from tunewright.config.yaml_files import parse_yaml
from tunewright.errors import SpecError
from tunewright.service.api import (
    DEFAULT_NAMESPACE,
    ApiModel,
    Described,
    Document,
    FullName,
    Invalid,
    Name,
    new_id,
    qualified,
)

Precision = Literal["int8", "bf16", "fp16", "fp32", "fp8-mixed", "bf16-mixed"]
TrainingType = Literal["sft", "dpo", "distillation", "grpo"]
FinetuningType = Literal["lora", "lora_merged", "all_weights", "p_tuning"]
TargetStatus = Literal["created", "pending", "downloading", "ready", "failed", "cancelled"]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Parameters = Annotated[int, Field(ge=0, lt=2**53)]
Address = Annotated[str, Field(max_length=1000)]
Endpoint = Annotated[Address, Field(pattern=r"^(https?://[^\s@?#]+)?$")]  # it is shown, so it has no password
# With a discriminator, validation errors mention only the alternative that was given.
_NAME_OR_OBJECT = Discriminator(lambda given: "name" if isinstance(given, str) else "object")
ModelT = TypeVar("ModelT", bound=BaseModel)
_MODELS, _TARGETS, _TEMPLATES = _SECTIONS = "models", "customizationTargets", "customizationConfigTemplates"
MAX_CATALOGUE_BYTES = 2**20  # a ConfigMap holds 1 MiB
_TARGET_DEFAULTS = {"num_parameters": 0, "precision": "bf16-mixed"}


class _Kubernetes(ApiModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)


class Requirement(_Kubernetes):
    key: str
    operator: str
    values: list[str] | None = None


class Term(_Kubernetes):
    match_expressions: list[Requirement] | None = None
    match_fields: list[Requirement] | None = None


class Preference(_Kubernetes):
    weight: int
    preference: Term


class NodeSelector(_Kubernetes):
    node_selector_terms: list[Term]


class NodeAffinity(_Kubernetes):
    preferred_during_scheduling_ignored_during_execution: list[Preference] | None = None
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class Toleration(_Kubernetes):
    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None
    toleration_seconds: int | None = None


class PodSpec(ApiModel):
    """Where a config's jobs run on Kubernetes. The inner fields keep Kubernetes's spelling."""

    annotations: dict[str, str] | None = None
    node_selectors: dict[str, str] | None = None
    node_affinity: NodeAffinity | None = None
    tolerations: list[Toleration] | None = None


class OptionTypes(ApiModel):
    """The two types that identify one of a config's training options."""

    training_type: TrainingType
    finetuning_type: FinetuningType

    @property
    def types(self) -> str:
        return f"{self.training_type} with {self.finetuning_type}"


class TrainingOption(OptionTypes):
    num_gpus: Count = Field(description="On each node.")
    micro_batch_size: Count
    num_nodes: Count = 1
    tensor_parallel_size: Count = 1
    pipeline_parallel_size: Count = 1
    data_parallel_size: Count | None = None
    expert_model_parallel_size: Count | None = None
    use_sequence_parallel: bool = False

    @property
    def gpus(self) -> int:
        return self.num_gpus * self.num_nodes

    @model_validator(mode="after")
    def _divides(self) -> Self:
        replicas, spare = divmod(self.gpus, self.tensor_parallel_size * self.pipeline_parallel_size)
        gpus = f"num_gpus times num_nodes, which is {self.gpus}"
        if spare:
            raise ValueError(f"tensor_parallel_size times pipeline_parallel_size must divide {gpus}")
        if self.gpus % (self.expert_model_parallel_size or 1):
            raise ValueError(f"expert_model_parallel_size must divide {gpus}")
        if self.data_parallel_size not in (None, replicas, self.gpus):
            raise ValueError(f"data_parallel_size must be {replicas} on these GPUs, or be left out")
        return self


def _first_repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _distinct(options: list[TrainingOption]) -> list[TrainingOption]:
    if twice := _first_repeated(option.types for option in options):
        raise ValueError(f"there are two training options for {twice}")
    return options


def _no_overrides(tokenizer: dict[str, Any] | None) -> None:
    if tokenizer:
        raise ValueError("overrides are not supported. Put the tokenizer's files beside the weights")


class TargetFields(Described):
    num_parameters: Parameters
    precision: Precision
    enabled: bool = True
    model_uri: Address | None = None
    hf_endpoint: Endpoint | None = None
    tokenizer: Annotated[dict[str, Any] | None, AfterValidator(_no_overrides)] = None


class NewTarget(TargetFields):
    name: Name = Field(default_factory=lambda: new_id("customization_target"))
    namespace: Name = DEFAULT_NAMESPACE
    base_model: FullName | None = None
    model_path: Address | None = None

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"


class Target(TargetFields, Document):
    id: str
    base_model: str
    model_path: str
    model_type: Literal["hf"] | None = None
    status: TargetStatus = "created"
    status_detail: str | None = Field(None, description="A download's progress, or why it failed and the remedy.")


class _OptionalConfigFields(Described):
    training_precision: Precision | None = None
    prompt_template: str | None = None
    chat_prompt_template: str | None = None
    dataset_schemas: list[dict[str, Any]] | None = None
    pod_spec: PodSpec | None = None


class ConfigFields(_OptionalConfigFields):
    max_seq_length: Count
    training_options: Annotated[list[TrainingOption], Field(min_length=1), AfterValidator(_distinct)]


class NewConfig(ConfigFields):
    name: Name = Field(default_factory=lambda: new_id("customization_config"))
    namespace: Name = DEFAULT_NAMESPACE
    target: Annotated[Annotated[FullName, Tag("name")] | Annotated[NewTarget, Tag("object")], _NAME_OR_OBJECT]


class Config(ConfigFields, Document):
    id: str = Field(default_factory=lambda: new_id("customization_config"))
    target: str


GivenConfig = Annotated[Annotated[FullName, Tag("name")] | Annotated[NewConfig, Tag("object")], _NAME_OR_OBJECT]


class ModelSource(ApiModel):
    """The places that a target's files may come from, in the order in which they are tried."""

    folder: str = Field(description="Filled by the operator. If relative, it is in the home's models folder.")
    store_url: str | None = None
    repository: str | None = None
    revision: str | None = None
    endpoint: str | None = None  # None: the public hub, or its mirror at HF_ENDPOINT

    @property
    def is_remote(self) -> bool:
        return bool(self.store_url or self.repository)


class TargetRecord(Target):
    """A stored target, with the fields that only the server sees."""

    source: ModelSource
    download: str  # the name of its download folder, which changes when the source does
    cached: str | None = None  # its folder in the hub's cache, which is not ours


class _Patch(Described):
    """The body of a PATCH. A field that is left out stays as it is, and null clears one."""

    model_config = ConfigDict(extra="allow")

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True, exclude=set(self.model_extra or ()))

    def ignored(self) -> Iterator[str]:
        if self.model_extra:
            yield f"PATCH does not change {', '.join(self.model_extra)}."


class TargetChanges(_Patch):
    enabled: bool | None = None
    base_model: FullName | None = None
    model_uri: Address | None = None
    hf_endpoint: Endpoint | None = None
    model_path: Address | None = None
    num_parameters: Parameters | None = None
    precision: Precision | None = None
    tokenizer: dict[str, Any] | None = None


class OptionChanges(OptionTypes):
    num_gpus: Count | None = None
    micro_batch_size: Count | None = None
    num_nodes: Count | None = None
    tensor_parallel_size: Count | None = None
    pipeline_parallel_size: Count | None = None
    data_parallel_size: Count | None = None
    expert_model_parallel_size: Count | None = None
    use_sequence_parallel: bool | None = None


class ConfigChanges(_Patch, _OptionalConfigFields):
    max_seq_length: Count | None = None
    training_options: list[OptionChanges] | None = None
    add_training_options: list[TrainingOption] | None = None
    remove_training_options: list[OptionTypes] | None = None


def changed_config(config: Config, changes: ConfigChanges) -> tuple[Config, list[str]]:
    """Apply a PATCH, and return the new config with any warnings.

    Options are edited, then removed, then added, so that one PATCH can replace an option.
    """
    options = {option.types: option.json_body() for option in config.training_options}
    warnings = [*changes.ignored()]
    for number, edit in enumerate(changes.training_options or ()):
        if edit.types not in options:
            remedy = "Use add_training_options for a new one."
            raise Invalid(f"There is no training option for {edit.types}. {remedy}", "body", "training_options", number)
        options[edit.types] |= edit.model_dump(exclude_unset=True)
    for removal in changes.remove_training_options or ():
        if not options.pop(removal.types, None):
            warnings.append(f"There was no training option for {removal.types} to remove.")
    old, given = config.json_body(), changes.given()
    if given.get("pod_spec") is not None:
        given["pod_spec"] = old.get("pod_spec", {}) | given["pod_spec"]
    given["training_options"] = [*options.values(), *(one.json_body() for one in changes.add_training_options or ())]
    return validated(Config, old | given), warnings


def validated(kind: type[ModelT], body: dict[str, Any]) -> ModelT:
    """Validate a changed object as strictly as a new one, and report errors as the request's."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError([one | {"loc": ("body", *one["loc"])} for one in error.errors()]) from None


class HubAccess(BaseModel):
    """Which models a request may have the server download from the hub."""

    enabled: bool = False
    organisations: list[str] | None = Field(None, alias="allowedHfOrgs")


class _Targets(BaseModel):
    targets: dict[str, dict[str, Any]] | None = None
    override: bool = Field(True, alias="overrideExistingTargets")
    hub: HubAccess = Field(HubAccess(), alias="hfTargetDownload")


class _Templates(BaseModel):
    templates: dict[str, dict[str, Any]] | None = None
    override: bool = Field(True, alias="overrideExistingTemplates")


@dataclass
class CatalogueFile:
    """The contents of the operator's catalogue file."""

    targets: list[NewTarget] = field(default_factory=list)
    configs: list[NewConfig] = field(default_factory=list)
    override_targets: bool = True
    override_configs: bool = True
    hub: HubAccess = field(default_factory=HubAccess)
    ignored: list[str] = field(default_factory=list)  # the places of unknown keys

    def add_models(self, models: Any) -> None:
        """Read the format of Customizer 25.04, in which one entry is both a target and its config."""
        if not isinstance(models, dict):
            raise SpecError(f"{_MODELS} should map each model's name to its settings.")
        for key, given in models.items():
            if not (isinstance(key, str) and isinstance(given, dict)):
                raise SpecError(f"{key} should be a model's name with its settings, or one of {', '.join(_SECTIONS)}.")
            entry = _with_name(key, given)
            shared = {"micro_batch_size": entry.pop("micro_batch_size", 1)}
            if isinstance(options := entry.get("training_options"), list):
                entry["training_options"] = [shared | one if isinstance(one, dict) else one for one in options]
            target = _validate_entry(NewTarget, _TARGET_DEFAULTS | entry, key)
            config = _validate_entry(NewConfig, entry | {"target": target.full_name}, key)
            self.targets.append(target)
            self.configs.append(config)
            others = {name: value for name, value in entry.items() if name not in NewTarget.model_fields}
            self.ignored += _unknown_keys(config, others, key, beside=NewTarget.model_fields)

    def add_targets(self, content: Any) -> None:
        section = self._entry(_Targets, content, _TARGETS)
        self.override_targets, self.hub = section.override, section.hub
        for key, entry in (section.targets or {}).items():
            self.targets.append(self._entry(NewTarget, _TARGET_DEFAULTS | _with_name(key, entry), key))

    def add_templates(self, content: Any) -> None:
        section = self._entry(_Templates, content, _TEMPLATES)
        self.override_configs = section.override
        for key, entry in (section.templates or {}).items():
            self.configs.append(config := self._entry(NewConfig, _with_name(key, entry), key))
            if not isinstance(config.target, str):
                raise SpecError(f"{key}: target should be the name of one of {_TARGETS}.")

    def _entry(self, kind: type[ModelT], given: Any, place: str) -> ModelT:
        checked = _validate_entry(kind, given, place)
        self.ignored += _unknown_keys(checked, given, place)
        return checked


def read_catalogue(text: str | bytes) -> CatalogueFile:
    """Parse a map of models, the keys of NVIDIA's ConfigMap, or manifests that include it. Raises `SpecError`."""
    if len(text) > MAX_CATALOGUE_BYTES:
        raise SpecError("A catalogue may have at most 1 MiB.")
    declared = CatalogueFile()
    readers = {_MODELS: declared.add_models, _TARGETS: declared.add_targets, _TEMPLATES: declared.add_templates}
    sections = [found for document in parse_yaml(text, "It") for found in _sections(document)]
    if not sections:
        raise SpecError(f"It holds no catalogue. That is a map of models, or has any of {', '.join(_SECTIONS)}.")
    for key, content in sections:
        if isinstance(content, str):
            content = next(iter(parse_yaml(content, f"The text of {key}")), None)
        readers[key](content or {})
    for kind, objects in (("target", declared.targets), ("config", declared.configs)):
        if twice := _first_repeated(f"{one.namespace}/{one.name}" for one in objects):
            raise SpecError(f"It has the {kind} {twice} twice.")
    return declared


def _sections(document: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(document, dict):
        return
    if "kind" in document and "apiVersion" in document:
        document = document.get("data") if document["kind"] == "ConfigMap" else None
    elif not any(key in document for key in _SECTIONS):
        document = {_MODELS: document}
    yield from ((key, document[key]) for key in _SECTIONS if isinstance(document, dict) and key in document)


def _with_name(key: str, entry: dict[str, Any]) -> dict[str, Any]:
    namespace, _, name = qualified(key).partition("/")
    given = {field: value for field, value in entry.items() if value is not None and field != "version"}
    return {"namespace": namespace, "name": name} | given


def _validate_entry(kind: type[ModelT], given: Any, place: str) -> ModelT:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "should be a map" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
        raise SpecError(": ".join(filter(None, [place, ".".join(map(str, first["loc"])), problem])) + ".") from None


def _unknown_keys(checked: Any, given: Any, place: str, beside: Iterable[str] = ()) -> Iterator[str]:
    if isinstance(checked, list) and isinstance(given, list):
        for number, pair in enumerate(zip(checked, given, strict=True)):
            yield from _unknown_keys(*pair, f"{place}: {number}")
    elif isinstance(checked, BaseModel):
        known = {key: name for name, one in type(checked).model_fields.items() for key in (name, one.alias)}
        for key, value in given.items():
            if key and key in known:
                yield from _unknown_keys(getattr(checked, known[key]), value, f"{place}: {key}")
            else:
                yield f"{place}: {with_nearest(key, [*known, *beside])}"


def with_nearest(key: object, known: Iterable[str | None]) -> str:
    """Return an unknown key, followed by the known one that it may be a misspelling of."""
    names = {name.lower(): name for name in known if name}
    close = difflib.get_close_matches(str(key)[:200].lower(), names, n=1)
    return f"{key} (did you mean {names[close[0]]}?)" if close else str(key)
