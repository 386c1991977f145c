"""What the status tells of a resource that is served: each note is a sentence or two."""

from collections.abc import Iterator, Sequence
from typing import Any

from tunewright.operator import network, variables, volumes
from tunewright.operator.fields import Section
from tunewright.operator.images import is_nvidias
from tunewright.operator.inputs import Inputs, references
from tunewright.operator.spec import Resource
from tunewright.service.catalogue.ngc import equivalent
from tunewright.service.catalogue.objects import NewTarget
from tunewright.tracking.variables import PREFIXES

_NGC = "ngc://"


def open_access(resource: Resource) -> Iterator[str]:
    if not variables.token(resource.spec):
        yield (
            "Anyone who can reach the service can run jobs and read data. "
            "To require a token, add TUNEWRIGHT_TOKEN to spec.env, from a Secret."
        )


def substitutions(resource: Resource, inputs: Inputs) -> Iterator[str]:
    spec = resource.spec
    images = [image.reference for image in (spec.image, spec.training_config.image) if image]
    if replaced := dict.fromkeys(filter(is_nvidias, images)):
        yield f"The image {inputs.image.reference} runs in place of {' and '.join(replaced)}."
    if mapped := [f"{uri} is hf://{name}" for uri, name in _ngc_models(resource, inputs).items() if name]:
        yield f"Models come from Hugging Face: {', '.join(mapped)}."
        if not any(variable["name"] == "HF_TOKEN" for variable in variables.server_variables(spec)):
            yield "Gated ones, such as Llama, need a token in modelDownloadJobs.hfSecret."


def unsupported(resource: Resource, inputs: Inputs) -> Iterator[str]:
    yield from (f"{field} {why}." for field, why in _fields(resource, inputs))
    yield from (f"{place} is unknown, and is ignored." for place in _unknown_keys(resource, inputs))
    for uri in (uri for uri, name in _ngc_models(resource, inputs).items() if not name):
        yield f"{uri} has no known equivalent: give its target an hf:// model_uri."
    if bare := [target.full_name for target in _targets(resource, inputs) if not target.model_uri]:
        yield (
            f"With no model_uri, the files of {', '.join(bare)} are not looked for on modelPVC, but under home/models "
            f"on the claim {resource.home_claim}."
        )


def _fields(resource: Resource, inputs: Inputs) -> Iterator[tuple[str, str]]:
    spec, service, router = resource.spec, resource.spec.expose.service, resource.spec.expose.router
    alone = not volumes.may_scale(resource, inputs)
    shared = f"is held to one server: more need databaseConfig, and the claim {resource.home_claim} to be ReadWriteMany"
    keyless = any(not inputs.fingerprint(*reference) for reference in references(variables.wandb_key(spec)))
    downloads = spec.model_download_jobs.model_dump(by_alias=True, exclude_none=True, exclude={"hf_secret"})
    training, unapplied = spec.training_config, volumes.unapplied(resource, inputs)
    of_jobs = [*inputs.training(resource).container_defaults.env, *training.env, *training.network_config]
    trackers = dict.fromkeys(one.name for one in of_jobs if one.name.startswith(PREFIXES))
    cases: list[tuple[Any, str, str]] = [
        (spec.command, "command", "is ignored, with args: the server is `tunewright serve`"),
        (spec.nemo_datastore_tools, "nemoDatastoreTools", "is ignored: jobs move their own files"),
        (downloads, f"modelDownloadJobs: {', '.join(downloads)}", "cannot apply, as the server does the downloading"),
        (spec.wandb and spec.wandb.encryption_key, "wandb.encryptionKey", "is ignored: keys are not in the database"),
        (keyless, "wandb.secretName", "gives no key, so only jobs that bring their own are sent to W&B"),
        (spec.otel.log_level != "INFO", "otel.logLevel", "is ignored: the server logs at INFO"),
        (spec.scheduler.type == "runai", "scheduler.type", "runai gives plain Jobs on the default scheduler"),
        (spec.training_config.runai_queue != "default", "trainingConfig.runaiQueue", "is ignored"),
        (
            trackers,
            f"Jobs' env: {', '.join(trackers)}",
            "may be overridden, since the server sets the trackers' variables: move them to spec.env",
        ),
        (
            _has_several_nodes(resource, inputs) and training.workspace_pvc.volume_access_mode != "ReadWriteMany",
            "trainingConfig.workspacePVC",
            "is not ReadWriteMany, which the catalogue's options on several nodes ask for all the same: "
            "their jobs wait for ever unless its storageClass offers that, and local-path does not",
        ),
        (
            unapplied,
            f"trainingConfig.modelPVC: {', '.join(unapplied)}",
            f"cannot apply, as the claim {resource.model_claim} is not Tunewright's, and is used as it is",
        ),
        (service.grpc_port, "expose.service.grpcPort", "is ignored: there is no gRPC"),
        (service.metrics_port, "expose.service.metricsPort", "is ignored: /metrics is on the API's port"),
        (router.epp_config, "expose.router.eppConfig", "is ignored"),
        (
            router.gateway and router.gateway.grpc_routes_enabled,
            "expose.router.gateway.grpcRoutesEnabled",
            "is ignored",
        ),
        (alone and (spec.replicas or 1) > 1, "replicas", shared),
        (alone and spec.scale.enabled, "scale", shared),
        (
            network.route(resource) and "HTTPRoute" in inputs.absent_kinds,
            "expose.router.gateway",
            "waits for the Gateway API to be installed",
        ),
        (
            spec.metrics.enabled and "ServiceMonitor" in inputs.absent_kinds,
            "metrics",
            "waits for the Prometheus Operator to be installed",
        ),
        (
            spec.metrics.enabled and variables.token(spec) and not network.token_secret(resource),
            "metrics",
            "cannot be scraped until TUNEWRIGHT_TOKEN comes from a Secret",
        ),
        (
            any(not host or "*" in host for host in network.outer_hosts(resource)),
            "expose",
            "names no exact host, and the server refuses names that it was not given: add --allow-host NAME to args",
        ),
    ]
    return ((field, why) for holds, field, why in cases if holds)


def _has_several_nodes(resource: Resource, inputs: Inputs) -> bool:
    catalogue = inputs.catalogue(resource)
    configs = catalogue[1].configs if catalogue else []
    return any(option.num_nodes > 1 for config in configs for option in config.training_options)


def _unknown_keys(resource: Resource, inputs: Inputs) -> Iterator[str]:
    yield from _extras(resource.spec, "spec")
    yield from _extras(inputs.training(resource), "The ConfigMap's training")
    if catalogue := inputs.catalogue(resource):
        yield from (f"The catalogue's {place}" for place in catalogue[1].ignored)


def _extras(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _extras(item, place)
    elif isinstance(value, Section):
        yield from (f"{place}.{key}" for key in value.model_extra or ())
        for name, field in type(value).model_fields.items():
            yield from _extras(getattr(value, name), f"{place}.{field.alias}")


def _ngc_models(resource: Resource, inputs: Inputs) -> dict[str, str | None]:
    uris = [target.model_uri or "" for target in _targets(resource, inputs)]
    return {uri: equivalent(uri) for uri in uris if uri.startswith(_NGC)}


def _targets(resource: Resource, inputs: Inputs) -> Sequence[NewTarget]:
    catalogue = inputs.catalogue(resource)
    return catalogue[1].targets if catalogue else []
