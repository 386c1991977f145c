"""The pure function from a resource to its objects, and to the notes that its status shows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunewright.launch.kubernetes.settings import PVC, SERVER_RULES, Manifest, secret_reference
from tunewright.operator import manifests
from tunewright.operator.resource import Customizer, is_nvidias, wandb_key
from tunewright.operator.spec import Section
from tunewright.service.catalogue.schemas import CatalogueFile, NewTarget, with_nearest
from tunewright.service.catalogue.storage import PUBLIC_HUB, ngc_equivalent
from tunewright.tracking.tracker import TRACKER_PREFIXES

_OPEN_ACCESS = (
    "Anyone who can reach the service can run jobs and read data. "
    "To require a token, add TUNEWRIGHT_TOKEN to spec.env, from a Secret."
)
_GATED_OWNERS = ("meta-llama/",)  # the operator cannot ask the hub, and these are the gated ones in NVIDIA's catalogues


@dataclass(frozen=True)
class Desired:
    pvcs: list[Manifest]
    children: list[Manifest]  # in the order in which to apply them
    notes: dict[str, list[str]]  # sentences, by the type of the condition that shows them


def desired(resource: Customizer) -> Desired:
    """Return what the resource stands for. Raise `ReconcileError` if something that it names is missing or unusable."""
    cluster = manifests.launcher_settings(resource)
    files = {manifests.CLUSTER_FILE: cluster.model_dump_json(indent=2)}
    catalogue_text, catalogue = resource.catalogue()
    if catalogue_text:
        files[manifests.MODELS_FILE] = catalogue_text
    resource.fingerprints([*cluster.env, *cluster.network_env])  # raises if one is missing, or every job would wait
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": resource.name}
    account = {"kind": "ServiceAccount", "name": resource.name, "namespace": resource.namespace}
    children = [
        manifests.child(resource, "ServiceAccount"),
        manifests.child(resource, "Role", rules=SERVER_RULES),
        manifests.child(resource, "RoleBinding", roleRef=role, subjects=[account]),
        manifests.child(resource, "ConfigMap", data=files),
        manifests.deployment(resource, files),
        *manifests.services(resource),
        manifests.ingress(resource),
        manifests.http_route(resource),
        manifests.autoscaler(resource),
        manifests.service_monitor(resource),
    ]
    return Desired(
        pvcs=manifests.pvcs(resource),
        children=[child for child in children if child and child["kind"] not in resource.absent_kinds],
        notes={
            "OpenAccess": [] if resource.token_variable else [_OPEN_ACCESS],
            "NeedsHubToken": hub_token_notes(resource),
            "Substituted": list(_substitutions(resource, catalogue)),
            "Unsupported": [
                *_ignored_fields(resource),
                *_job_notes(resource, catalogue),
                *_server_notes(resource),
                *_unknown_keys(resource, catalogue),
                *_model_notes(resource, catalogue),
            ],
        },
    )


def hub_token_notes(resource: Customizer) -> list[str]:
    """Name the enabled models that cannot be downloaded for lack of a token, and say how to give one."""
    gated = [
        f"{target.full_name} (https://huggingface.co/{name})"
        for target in resource.catalogue()[1].targets
        if target.enabled and (name := _hub_name(target)).startswith(_GATED_OWNERS)
    ]
    if not gated or resource.has_hub_token:
        return []
    kubectl = f"kubectl --namespace {resource.namespace}"
    patch = json.dumps({"spec": {"modelDownloadJobs": {"hfSecret": {"name": "hf-token", "key": "HF_TOKEN"}}}})
    return [
        f"A Hugging Face token is needed to download {', '.join(gated)}.",
        *["Remove HF_TOKEN from spec.env, where it is empty." for one in resource.spec.env if one.name == "HF_TOKEN"],
        "Accept the terms at each address, put that account's token in HF_TOKEN, and run:",
        f'`{kubectl} create secret generic hf-token --from-literal=HF_TOKEN="$HF_TOKEN" &&',
        f"{kubectl} patch {resource.kind.lower()} {resource.name} --type merge --patch '{patch}'`",
    ]


def _hub_name(target: NewTarget) -> str:
    """Return a target's repository on the public hub, or nothing if it comes from elsewhere."""
    uri = target.model_uri or ""
    is_public = uri.startswith("hf://") and (target.hf_endpoint or PUBLIC_HUB).rstrip("/") == PUBLIC_HUB
    return uri.removeprefix("hf://").partition("@")[0] if is_public else ngc_equivalent(uri) or ""


def _substitutions(resource: Customizer, catalogue: CatalogueFile) -> Iterator[str]:
    """Say which of NVIDIA's images and models were replaced, and by what."""
    spec = resource.spec
    images = [image.reference for image in (spec.image, spec.training_config.image) if image]
    if replaced := dict.fromkeys(filter(is_nvidias, images)):
        yield f"The image {resource.image.reference} runs in place of {' and '.join(replaced)}."
    if mapped := [f"{uri} is hf://{name}" for uri, name in _ngc_models(catalogue).items() if name]:
        yield f"Models come from Hugging Face: {', '.join(mapped)}."


def _ignored_fields(resource: Customizer) -> list[str]:
    """Name the fields that were given and have no effect."""
    spec, service, router = resource.spec, resource.spec.expose.service, resource.spec.expose.router
    downloads = spec.model_download_jobs.model_dump(by_alias=True, exclude_none=True, exclude={"hf_secret"})
    lacks_wandb_key = spec.wandb and None in resource.fingerprints([wandb_key(spec.wandb)])
    notes = {
        "command is ignored, with args: the server is `tunewright serve`.": spec.command,
        "nemoDatastoreTools is ignored: jobs move their own files.": spec.nemo_datastore_tools,
        f"modelDownloadJobs: {', '.join(downloads)} cannot apply, as the server does the downloading.": downloads,
        "wandb.encryptionKey is ignored: keys are not in the database.": spec.wandb and spec.wandb.encryption_key,
        "wandb.secretName gives no key, so only jobs that bring their own are sent to W&B.": lacks_wandb_key,
        "scheduler.type runai gives plain Jobs on the default scheduler.": spec.scheduler.type == "runai",
        "trainingConfig.runaiQueue is ignored.": spec.training_config.runai_queue != "default",
        "expose.service.grpcPort is ignored: there is no gRPC.": service.grpc_port,
        "expose.service.metricsPort is ignored: /metrics is on the API's port.": service.metrics_port,
        "expose.router.eppConfig is ignored.": router.epp_config,
        "expose.router.gateway.grpcRoutesEnabled is ignored.": router.gateway and router.gateway.grpc_routes_enabled,
    }
    return [note for note, applies in notes.items() if applies]


def _job_notes(resource: Customizer, catalogue: CatalogueFile) -> Iterator[str]:
    """Say which settings of jobs will not work as written."""
    training = resource.spec.training_config
    env = [*resource.training_file().container_defaults.env, *training.env, *training.network_config]
    if trackers := dict.fromkeys(variable.name for variable in env if variable.name.startswith(TRACKER_PREFIXES)):
        yield (
            f"Jobs' env: {', '.join(trackers)} may be overridden, since the server sets the trackers' variables: "
            "move them to spec.env."
        )
    is_multi_node = any(option.num_nodes > 1 for config in catalogue.configs for option in config.training_options)
    if is_multi_node and training.workspace_pvc.volume_access_mode != "ReadWriteMany":
        yield (
            "trainingConfig.workspacePVC is not ReadWriteMany, which the catalogue's options on several nodes ask for "
            "all the same: their jobs wait for ever unless its storageClass offers that, and local-path does not."
        )
    if unmet := _unmet_pvc_fields(resource):
        yield (
            f"trainingConfig.modelPVC: {', '.join(unmet)} cannot apply, as the PVC {resource.model_pvc_name} is not "
            "Tunewright's, and is used as it is."
        )


def _unmet_pvc_fields(resource: Customizer) -> list[str]:
    """Return the fields of `modelPVC` that differ from a PVC that someone else created."""
    asked, pvc = resource.spec.training_config.model_pvc, resource.read(PVC, resource.model_pvc_name)
    if not pvc or manifests.is_ours(pvc):
        return []
    has = pvc["spec"]
    differences = {
        "storageClass": asked.storage_class and asked.storage_class != has.get("storageClassName"),
        "volumeAccessMode": asked.volume_access_mode and asked.volume_access_mode not in has["accessModes"],
        "size": asked.size and not manifests.is_same_quantity(asked.size, has["resources"]["requests"]["storage"]),
    }
    return [field for field, differs in differences.items() if differs]


def _server_notes(resource: Customizer) -> Iterator[str]:
    """Say what keeps the server from being scaled, reached or scraped as the resource asks."""
    spec = resource.spec
    if (spec.scale.enabled or (spec.replicas or 1) > 1) and not manifests.may_scale(resource):
        yield (
            f"{'scale' if spec.scale.enabled else 'replicas'} is held to one server: more need databaseConfig, and "
            f"the PVC {resource.home_pvc_name} to be ReadWriteMany."
        )
    if manifests.http_route(resource) and "HTTPRoute" in resource.absent_kinds:
        yield "expose.router.gateway waits for the Gateway API to be installed."
    if spec.metrics.enabled and "ServiceMonitor" in resource.absent_kinds:
        yield "metrics waits for the Prometheus Operator to be installed."
    if spec.metrics.enabled and resource.token_variable and not secret_reference(resource.token_variable):
        yield "metrics cannot be scraped until TUNEWRIGHT_TOKEN comes from a Secret."
    if any(not host or "*" in host for host in manifests.external_hosts(resource)):
        remedy = "add --allow-host NAME to args"
        yield f"expose names no exact host, and the server refuses names that it was not given: {remedy}."


def _unknown_keys(resource: Customizer, catalogue: CatalogueFile) -> list[str]:
    places = list(dict.fromkeys(_extra_keys([resource.spec, resource.applied_spec], "spec")))
    places += _extra_keys(resource.training_file(), "The ConfigMap's training")
    places += [f"The catalogue's {place}" for place in catalogue.ignored]
    return [f"{place} is unknown, and is ignored." for place in places]


def _extra_keys(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _extra_keys(item, place)
    elif isinstance(value, Section):
        known = {field.alias: name for name, field in type(value).model_fields.items()}
        yield from (f"{place}.{with_nearest(key, known)}" for key in value.model_extra or ())
        for key, name in known.items():
            yield from _extra_keys(getattr(value, name), f"{place}.{key}")


def _model_notes(resource: Customizer, catalogue: CatalogueFile) -> Iterator[str]:
    """Name the catalogue's models that the server cannot download."""
    for uri, name in _ngc_models(catalogue).items():
        if not name:
            yield f"{uri} has no known equivalent: give its target an hf:// model_uri."
    if without_uri := [target.full_name for target in catalogue.targets if not target.model_uri]:
        yield (
            f"With no model_uri, the files of {', '.join(without_uri)} are not looked for on modelPVC, but under "
            f"home/models on the PVC {resource.home_pvc_name}."
        )


def _ngc_models(catalogue: CatalogueFile) -> dict[str, str | None]:
    """Return each ngc:// URI in the catalogue, with its equivalent on Hugging Face if one is known."""
    uris = [target.model_uri or "" for target in catalogue.targets]
    return {uri: ngc_equivalent(uri) for uri in uris if uri.startswith("ngc://")}
