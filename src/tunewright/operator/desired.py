"""The pure function from a resource to its objects, and to the notes that its status shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright.launch.kubernetes.settings import SERVER_RULES, Manifest
from tunewright.operator import manifests
from tunewright.operator.inputs import (
    Inputs,
    access_token,
    access_token_secret,
    is_nvidias,
    references,
    server_env,
    wandb_key,
)
from tunewright.operator.spec import Customizer, Section
from tunewright.service.catalogue.schemas import NewTarget
from tunewright.service.catalogue.storage import ngc_equivalent
from tunewright.tracking.tracker import TRACKER_PREFIXES

_OPEN_ACCESS = (
    "Anyone who can reach the service can run jobs and read data. "
    "To require a token, add TUNEWRIGHT_TOKEN to spec.env, from a Secret."
)


@dataclass(frozen=True)
class Desired:
    pvcs: list[Manifest]
    children: list[Manifest]  # in the order in which to apply them
    notes: dict[str, list[str]]  # sentences, by the type of the condition that shows them


def desired(resource: Customizer, inputs: Inputs) -> Desired:
    """Return what the resource stands for. Raise `ReconcileError` if something that it names is missing or unusable."""
    cluster = manifests.launcher_settings(resource, inputs)
    files = {manifests.CLUSTER_FILE: cluster.model_dump_json(indent=2)}
    if catalogue := inputs.catalogue(resource):
        files[manifests.MODELS_FILE] = catalogue[0]
    for reference in references([*cluster.env, *cluster.network_env]):
        inputs.fingerprint(*reference)  # raises if it is missing, or else every job would wait for it
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": resource.name}
    account = {"kind": "ServiceAccount", "name": resource.name, "namespace": resource.namespace}
    children = [
        manifests.child(resource, "ServiceAccount"),
        manifests.child(resource, "Role", rules=SERVER_RULES),
        manifests.child(resource, "RoleBinding", roleRef=role, subjects=[account]),
        manifests.child(resource, "ConfigMap", data=files),
        manifests.deployment(resource, inputs, files),
        *manifests.services(resource),
        manifests.ingress(resource),
        manifests.http_route(resource),
        manifests.autoscaler(resource, inputs),
        manifests.service_monitor(resource),
    ]
    return Desired(
        pvcs=manifests.pvcs(resource, inputs),
        children=[child for child in children if child and child["kind"] not in inputs.absent_kinds],
        notes={
            "OpenAccess": [] if access_token(resource.spec) else [_OPEN_ACCESS],
            "Substituted": list(_substitutions(resource, inputs)),
            "Unsupported": [
                *_ignored_fields(resource, inputs),
                *_job_notes(resource, inputs),
                *_server_notes(resource, inputs),
                *_unknown_keys(resource, inputs),
                *_model_notes(resource, inputs),
            ],
        },
    )


def _substitutions(resource: Customizer, inputs: Inputs) -> Iterator[str]:
    """Say which of NVIDIA's images and models were replaced, and by what."""
    spec = resource.spec
    images = [image.reference for image in (spec.image, spec.training_config.image) if image]
    if replaced := dict.fromkeys(filter(is_nvidias, images)):
        yield f"The image {inputs.image.reference} runs in place of {' and '.join(replaced)}."
    if mapped := [f"{uri} is hf://{name}" for uri, name in _ngc_models(resource, inputs).items() if name]:
        yield f"Models come from Hugging Face: {', '.join(mapped)}."
        if not any(variable["name"] == "HF_TOKEN" for variable in server_env(spec)):
            yield "Gated ones, such as Llama, need a token in modelDownloadJobs.hfSecret."


def _ignored_fields(resource: Customizer, inputs: Inputs) -> Iterator[str]:
    """Name the fields that were given and have no effect."""
    spec, service, router = resource.spec, resource.spec.expose.service, resource.spec.expose.router
    if spec.command:
        yield "command is ignored, with args: the server is `tunewright serve`."
    if spec.nemo_datastore_tools:
        yield "nemoDatastoreTools is ignored: jobs move their own files."
    if downloads := spec.model_download_jobs.model_dump(by_alias=True, exclude_none=True, exclude={"hf_secret"}):
        yield f"modelDownloadJobs: {', '.join(downloads)} cannot apply, as the server does the downloading."
    if spec.wandb and spec.wandb.encryption_key:
        yield "wandb.encryptionKey is ignored: keys are not in the database."
    if any(not inputs.fingerprint(*reference) for reference in references(wandb_key(spec))):
        yield "wandb.secretName gives no key, so only jobs that bring their own are sent to W&B."
    if spec.otel.log_level != "INFO":
        yield "otel.logLevel is ignored: the server logs at INFO."
    if spec.scheduler.type == "runai":
        yield "scheduler.type runai gives plain Jobs on the default scheduler."
    if spec.training_config.runai_queue != "default":
        yield "trainingConfig.runaiQueue is ignored."
    if service.grpc_port:
        yield "expose.service.grpcPort is ignored: there is no gRPC."
    if service.metrics_port:
        yield "expose.service.metricsPort is ignored: /metrics is on the API's port."
    if router.epp_config:
        yield "expose.router.eppConfig is ignored."
    if router.gateway and router.gateway.grpc_routes_enabled:
        yield "expose.router.gateway.grpcRoutesEnabled is ignored."


def _job_notes(resource: Customizer, inputs: Inputs) -> Iterator[str]:
    """Say which settings of jobs will not work as written."""
    training, catalogue = resource.spec.training_config, inputs.catalogue(resource)
    env = [*inputs.training(resource).container_defaults.env, *training.env, *training.network_config]
    if trackers := dict.fromkeys(variable.name for variable in env if variable.name.startswith(TRACKER_PREFIXES)):
        yield (
            f"Jobs' env: {', '.join(trackers)} may be overridden, since the server sets the trackers' variables: "
            "move them to spec.env."
        )
    configs = catalogue[1].configs if catalogue else []
    is_multi_node = any(option.num_nodes > 1 for config in configs for option in config.training_options)
    if is_multi_node and training.workspace_pvc.volume_access_mode != "ReadWriteMany":
        yield (
            "trainingConfig.workspacePVC is not ReadWriteMany, which the catalogue's options on several nodes ask for "
            "all the same: their jobs wait for ever unless its storageClass offers that, and local-path does not."
        )
    if unmet := _unmet_pvc_fields(resource, inputs):
        yield (
            f"trainingConfig.modelPVC: {', '.join(unmet)} cannot apply, as the PVC {resource.model_pvc_name} is not "
            "Tunewright's, and is used as it is."
        )


def _unmet_pvc_fields(resource: Customizer, inputs: Inputs) -> list[str]:
    """Return the fields of `modelPVC` that differ from a PVC that someone else created."""
    asked, pvc = resource.spec.training_config.model_pvc, inputs.pvc(resource.model_pvc_name)
    if not pvc or manifests.is_ours(pvc):
        return []
    has = pvc["spec"]
    differences = {
        "storageClass": asked.storage_class and asked.storage_class != has.get("storageClassName"),
        "volumeAccessMode": asked.volume_access_mode and asked.volume_access_mode not in has["accessModes"],
        "size": asked.size and not manifests.is_same_quantity(asked.size, has["resources"]["requests"]["storage"]),
    }
    return [field for field, differs in differences.items() if differs]


def _server_notes(resource: Customizer, inputs: Inputs) -> Iterator[str]:
    """Say what keeps the server from being scaled, reached or scraped as the resource asks."""
    spec = resource.spec
    if (spec.scale.enabled or (spec.replicas or 1) > 1) and not manifests.may_scale(resource, inputs):
        yield (
            f"{'scale' if spec.scale.enabled else 'replicas'} is held to one server: more need databaseConfig, and "
            f"the PVC {resource.home_pvc_name} to be ReadWriteMany."
        )
    if manifests.http_route(resource) and "HTTPRoute" in inputs.absent_kinds:
        yield "expose.router.gateway waits for the Gateway API to be installed."
    if spec.metrics.enabled and "ServiceMonitor" in inputs.absent_kinds:
        yield "metrics waits for the Prometheus Operator to be installed."
    if spec.metrics.enabled and access_token(spec) and not access_token_secret(spec):
        yield "metrics cannot be scraped until TUNEWRIGHT_TOKEN comes from a Secret."
    if any(not host or "*" in host for host in manifests.external_hosts(resource)):
        remedy = "add --allow-host NAME to args"
        yield f"expose names no exact host, and the server refuses names that it was not given: {remedy}."


def _unknown_keys(resource: Customizer, inputs: Inputs) -> list[str]:
    places = [*_extra_keys(resource.spec, "spec"), *_extra_keys(inputs.training(resource), "The ConfigMap's training")]
    if catalogue := inputs.catalogue(resource):
        places += [f"The catalogue's {place}" for place in catalogue[1].ignored]
    return [f"{place} is unknown, and is ignored." for place in places]


def _extra_keys(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _extra_keys(item, place)
    elif isinstance(value, Section):
        yield from (f"{place}.{key}" for key in value.model_extra or ())
        for name, field in type(value).model_fields.items():
            yield from _extra_keys(getattr(value, name), f"{place}.{field.alias}")


def _model_notes(resource: Customizer, inputs: Inputs) -> Iterator[str]:
    """Name the catalogue's models that the server cannot download."""
    for uri, name in _ngc_models(resource, inputs).items():
        if not name:
            yield f"{uri} has no known equivalent: give its target an hf:// model_uri."
    if without_uri := [target.full_name for target in _targets(resource, inputs) if not target.model_uri]:
        yield (
            f"With no model_uri, the files of {', '.join(without_uri)} are not looked for on modelPVC, but under "
            f"home/models on the PVC {resource.home_pvc_name}."
        )


def _ngc_models(resource: Customizer, inputs: Inputs) -> dict[str, str | None]:
    """Return each ngc:// URI in the catalogue, with its equivalent on Hugging Face if one is known."""
    uris = [target.model_uri or "" for target in _targets(resource, inputs)]
    return {uri: ngc_equivalent(uri) for uri in uris if uri.startswith("ngc://")}


def _targets(resource: Customizer, inputs: Inputs) -> Sequence[NewTarget]:
    catalogue = inputs.catalogue(resource)
    return catalogue[1].targets if catalogue else []
