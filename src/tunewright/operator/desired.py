"""The pure function from a resource to its objects, and to the notes that its status shows.

Nothing here touches the cluster. The notes come first, and then the manifest of each object.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightkube.utils.quantity import parse_quantity
from pydantic import ValidationError

from tunewright.launch.kubernetes.client import RESOURCES
from tunewright.launch.kubernetes.settings import (
    FORWARDED_PREFIXES,
    PVC,
    SERVER_RULES,
    Cluster,
    Manifest,
    ModelVolume,
    Workspace,
    escape,
    non_empty,
    pod_security_context,
    pvc_manifest,
    restricted_container,
    secret_reference,
)
from tunewright.operator.resource import Customizer, extra_keys, is_nvidias, merge_env, wandb_key
from tunewright.operator.spec import IngressPath, Labels, ReconcileError, first_problem
from tunewright.runs.folder import digest_of
from tunewright.service.catalogue.schemas import CatalogueFile, NewTarget
from tunewright.service.catalogue.storage import PUBLIC_HUB, ngc_equivalent
from tunewright.tracking import TRACKER_PREFIXES

_OPEN_ACCESS = (
    "Anyone who can reach the service can run jobs and read data. "
    "To require a token, add TUNEWRIGHT_TOKEN to spec.env, from a Secret."
)
_GATED_OWNERS = ("meta-llama/",)  # the operator cannot ask the hub, and these are the gated ones in NVIDIA's catalogues

CHILD_KINDS = (
    "ServiceAccount",
    "Role",
    "RoleBinding",
    "ConfigMap",
    "Service",
    "Deployment",
    "Ingress",
    "HTTPRoute",
    "HorizontalPodAutoscaler",
    "ServiceMonitor",
)
OWNER_LABEL = "tunewright/owner"
_CLUSTER_FILE, _MODELS_FILE = "cluster.json", "models.yaml"

_MANAGED_BY = {"app.kubernetes.io/managed-by": "tunewright"}
_CONFIG_MOUNT, _DATA_MOUNT = "/etc/tunewright", "/var/lib/tunewright"
_PORT_NAME, _PORT = "api", 8000


@dataclass(frozen=True)
class Desired:
    pvcs: list[Manifest]
    children: list[Manifest]  # in the order in which to apply them
    notes: dict[str, list[str]]  # sentences, by the type of the condition that shows them


def desired(resource: Customizer) -> Desired:
    """Return what the resource stands for. Raise `ReconcileError` if something that it names is missing or unusable."""
    if resource.misspelt_fields:
        unknown = " ".join(f"{place} is unknown." for place in resource.misspelt_fields)
        remedy = "Nothing is deployed or changed until you correct the manifest and apply it again."
        raise ReconcileError("UnknownField", f"{unknown} {remedy}")
    cluster = _launcher_settings(resource)
    files = {_CLUSTER_FILE: cluster.model_dump_json(indent=2)}
    catalogue_text, catalogue = resource.catalogue()
    if catalogue_text:
        files[_MODELS_FILE] = catalogue_text
    resource.fingerprints([*cluster.env, *cluster.network_env])  # raises if one is missing, or every job would wait
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": resource.name}
    account = {"kind": "ServiceAccount", "name": resource.name, "namespace": resource.namespace}
    children = [
        _child(resource, "ServiceAccount"),
        _child(resource, "Role", rules=SERVER_RULES),
        _child(resource, "RoleBinding", roleRef=role, subjects=[account]),
        _child(resource, "ConfigMap", data=files),
        _deployment(resource, files),
        *_services(resource),
        _ingress(resource),
        _http_route(resource),
        _autoscaler(resource),
        _service_monitor(resource),
    ]
    return Desired(
        pvcs=_pvcs(resource),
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


def is_ours(pvc: Manifest) -> bool:
    """Return whether the operator created this PVC."""
    return _MANAGED_BY.items() <= pvc["metadata"].get("labels", {}).items()


def is_same_quantity(first: object, second: object) -> bool:
    """Compare two quantities by value, since the API server rewrites 4096Mi as 4Gi, and 2 as "2"."""
    try:
        return parse_quantity(str(first)) == parse_quantity(str(second))
    except ValueError:
        return False


def digest(value: Any) -> str:
    return digest_of(value)[:20]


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
    if not pvc or is_ours(pvc):
        return []
    has = pvc["spec"]
    differences = {
        "storageClass": asked.storage_class and asked.storage_class != has.get("storageClassName"),
        "volumeAccessMode": asked.volume_access_mode and asked.volume_access_mode not in has["accessModes"],
        "size": asked.size and not is_same_quantity(asked.size, has["resources"]["requests"]["storage"]),
    }
    return [field for field, differs in differences.items() if differs]


def _server_notes(resource: Customizer) -> Iterator[str]:
    """Say what keeps the server from being scaled, reached or scraped as the resource asks."""
    spec = resource.spec
    if (spec.scale.enabled or (spec.replicas or 1) > 1) and not _may_scale(resource):
        yield (
            f"{'scale' if spec.scale.enabled else 'replicas'} is held to one server: more need databaseConfig, and "
            f"the PVC {resource.home_pvc_name} to be ReadWriteMany."
        )
    if _http_route(resource) and "HTTPRoute" in resource.absent_kinds:
        yield "expose.router.gateway waits for the Gateway API to be installed."
    if spec.metrics.enabled and "ServiceMonitor" in resource.absent_kinds:
        yield "metrics waits for the Prometheus Operator to be installed."
    if spec.metrics.enabled and resource.token_variable and not secret_reference(resource.token_variable):
        yield "metrics cannot be scraped until TUNEWRIGHT_TOKEN comes from a Secret."
    if any(not host or "*" in host for host in _external_hosts(resource)):
        remedy = "add --allow-host NAME to args"
        yield f"expose names no exact host, and the server refuses names that it was not given: {remedy}."


def _unknown_keys(resource: Customizer, catalogue: CatalogueFile) -> list[str]:
    places = list(dict.fromkeys(extra_keys(resource.spec, "spec")))
    places += extra_keys(resource.training_file(), "The ConfigMap's training")
    places += [f"The catalogue's {place}" for place in catalogue.ignored]
    return [f"{place} is unknown, and is ignored." for place in places]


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


# The server's Deployment and autoscaler, the settings of its jobs, its Services and routes, and its PVCs


def _child(
    resource: Customizer,
    kind: str,
    name: str | None = None,
    labels: Labels | None = None,
    annotations: Labels | None = None,
    **content: Any,
) -> Manifest:
    """Return an object that the resource owns, with the metadata that all its children share."""
    owner = {"apiVersion": resource.api_version, "kind": resource.kind, "name": resource.name, "uid": resource.uid}
    metadata = non_empty(
        name=name or resource.name,
        namespace=resource.namespace,
        labels=resource.spec.labels | (labels or {}) | _selector(resource) | _MANAGED_BY | {OWNER_LABEL: resource.uid},
        annotations=resource.spec.annotations | (annotations or {}),
        ownerReferences=[owner | {"controller": True}],
    )
    return {"apiVersion": RESOURCES[kind][0], "kind": kind, "metadata": metadata, **content}


def _selector(resource: Customizer) -> Labels:
    return {"app.kubernetes.io/name": resource.name, "app.kubernetes.io/component": "server"}


def _deployment(resource: Customizer, files: dict[str, str]) -> Manifest:
    """Return the server's Deployment. An annotation rolls its pods when a file or a referenced value changes."""
    spec = resource.spec
    annotations = spec.annotations | {"tunewright/inputs": digest([files, resource.fingerprints(resource.server_env)])}
    replicas: int | None = 1
    if _may_scale(resource):
        replicas = None if spec.scale.enabled else spec.replicas or 1
    content = non_empty(
        replicas=replicas,
        strategy={"type": "Recreate"},  # two releases must never share the database
        selector={"matchLabels": _selector(resource)},
        template={
            "metadata": {"labels": spec.labels | _selector(resource), "annotations": annotations},
            "spec": _pod(resource),
        },
    )
    return _child(resource, "Deployment", spec=content)


def _autoscaler(resource: Customizer) -> Manifest | None:
    scale = resource.spec.scale
    if not (scale.enabled and scale.hpa and _may_scale(resource)):
        return None
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": resource.name}
    spec = non_empty(scaleTargetRef=target, **scale.hpa.manifest())
    return _child(resource, "HorizontalPodAutoscaler", annotations=scale.annotations, spec=spec)


def _may_scale(resource: Customizer) -> bool:
    """Return whether there may be several servers, which must share one home and one database."""
    shares_home = _access_mode(resource, resource.home_pvc_name) == "ReadWriteMany"
    return shares_home and bool(resource.spec.database_config)


def _pod(resource: Customizer) -> Manifest:
    spec = resource.spec
    container = restricted_container(
        name="server",
        image=resource.image.choose(spec.image),
        imagePullPolicy=spec.image and spec.image.pull_policy,
        command=["tunewright", "serve"],
        args=[*map(escape, _flags(resource)), *([] if spec.command else spec.args)],
        env=resource.server_env,
        ports=[{"name": _PORT_NAME, "containerPort": _PORT, "protocol": "TCP"}],
        resources=spec.resources or {"requests": {"cpu": "500m", "memory": "1Gi"}},
        startupProbe=_probe("live", periodSeconds=2, failureThreshold=150),
        livenessProbe=_probe("live", failureThreshold=6),
        readinessProbe=_probe("ready"),
        volumeMounts=[
            {"name": "config", "mountPath": _CONFIG_MOUNT, "readOnly": True},
            {"name": "data", "mountPath": _DATA_MOUNT},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    )
    return non_empty(
        serviceAccountName=resource.name,
        enableServiceLinks=False,
        runtimeClassName=spec.runtime_class,
        nodeSelector=spec.node_selector,
        tolerations=spec.tolerations,
        affinity=spec.merged_affinity,
        imagePullSecrets=[{"name": name} for name in resource.image.secrets(spec.image)],
        securityContext=pod_security_context(spec.user_id, spec.group_id),
        containers=[container],
        volumes=[
            {"name": "config", "configMap": {"name": resource.name}},
            {"name": "data", "persistentVolumeClaim": {"claimName": resource.home_pvc_name}},
            {"name": "tmp", "emptyDir": {}},
        ],
    )


def _flags(resource: Customizer) -> list[str]:
    spec = resource.spec
    flags = ["--home", f"{_DATA_MOUNT}/home", "--host", "0.0.0.0", "--port", str(_PORT)]
    flags += ["--kubernetes", f"{_CONFIG_MOUNT}/{_CLUSTER_FILE}"]
    if spec.catalogue:
        flags += ["--models", f"{_CONFIG_MOUNT}/{_MODELS_FILE}"]
    if (seconds := spec.training_config.timeout or 0) > 0:
        flags += ["--timeout-hours", str(seconds / 3600)]
    for host in _allowed_hosts(resource):
        flags += ["--allow-host", host]
    return flags if resource.token_variable else [*flags, "--no-auth"]


def _probe(path: str, **timing: int) -> Manifest:
    return {"httpGet": {"path": f"/v1/health/{path}", "port": _PORT_NAME}, "timeoutSeconds": 5, **timing}


def _launcher_settings(resource: Customizer) -> Cluster:
    """Return the server's file for `--kubernetes`. The resource overrides its training ConfigMap."""
    spec, training, file = resource.spec, resource.spec.training_config, resource.training_file()
    defaults, memory = file.container_defaults, training.shared_memory_size_limit
    env = [variable.manifest() for variable in (*defaults.env, *training.env)]
    # Jobs refer to the trackers' Secrets too, so that the server copies no value.
    trackers = [variable for variable in resource.server_env if variable["name"].startswith(FORWARDED_PREFIXES)]
    workspace = non_empty(
        storage_class=training.workspace_pvc.storage_class,
        access_mode=training.workspace_pvc.volume_access_mode,
        size=training.workspace_pvc.size,
        mount_path=training.workspace_pvc.mount_path,
    )
    try:
        return Cluster(
            namespace=resource.namespace,
            callback_url=f"http://{resource.name}.{resource.namespace}.svc:{spec.expose.service.port}",
            image=resource.image.choose(training.image),
            image_pull_policy=(training.image and training.image.pull_policy) or defaults.image_pull_policy,
            pull_secrets=resource.image.secrets(training.image, spec.image),
            scheduler="volcano" if spec.scheduler.type == "volcano" else "default",
            queue=file.queue,
            user_id=spec.user_id,
            group_id=spec.group_id,
            runtime_class=spec.runtime_class or None,
            labels={name: value for name, value in spec.labels.items() if name not in _selector(resource)},
            annotations=file.annotations,
            node_selector=training.node_selector,
            tolerations=tuple(training.tolerations),
            affinity=training.merged_affinity,
            resources=training.resources or defaults.resources,
            env=tuple(merge_env(env, filter(secret_reference, trackers))),
            network_env=tuple(merge_env(variable.manifest() for variable in training.network_config)),
            shared_memory=None if memory is None else str(memory),
            ttl_seconds=training.ttl_seconds_after_finished,
            models=ModelVolume(
                claim=resource.model_pvc_name,
                sub_path=training.model_pvc.sub_path or None,
                access_mode=_access_mode(resource, resource.model_pvc_name),
            ),
            workspace=Workspace(**workspace),
        )
    except ValidationError as error:
        raise ReconcileError("InvalidSpec", f"The settings of jobs are unusable. {first_problem(error)}") from None


def _services(resource: Customizer) -> Iterator[Manifest]:
    """Yield the server's Service, and another if it has a second name.

    The second is a plain ClusterIP whose port has another name, so that there is one load balancer and one scrape.
    """
    asked = resource.spec.expose.service
    port = {"name": _PORT_NAME, "port": asked.port, "targetPort": _PORT_NAME, "protocol": "TCP"}
    spec = {"type": asked.type or "ClusterIP", "selector": _selector(resource), "ports": [port]}
    yield _child(resource, "Service", resource.name, asked.labels, asked.annotations, spec=spec)
    for name in resource.service_names[1:]:
        yield _child(resource, "Service", name, spec=spec | {"type": "ClusterIP", "ports": [port | {"name": "http"}]})


def _ingress(resource: Customizer) -> Manifest | None:
    """Return the Ingress that either `expose.router.ingress` or the older `expose.ingress` asks for."""
    older, router = resource.spec.expose.ingress, resource.spec.expose.router
    tls = None
    if router.ingress:
        hosts, paths = _router_hosts(resource), []
        annotations, class_name = router.annotations, router.ingress.ingress_class
        if secret := router.ingress.tls_secret_name:
            tls = [non_empty(hosts=hosts, secretName=secret)]
    elif older.enabled and older.spec:
        hosts, paths = [older.spec.host or ""], older.spec.paths
        annotations, class_name = older.annotations, older.spec.ingress_class_name
    else:
        return None
    backend = {"service": {"name": resource.name, "port": {"name": _PORT_NAME}}}
    routes = [{"path": one.path, "pathType": one.path_type, "backend": backend} for one in paths or [IngressPath()]]
    rules = [non_empty(host=host, http={"paths": routes}) for host in hosts or [""]]
    spec = non_empty(ingressClassName=class_name, tls=tls, rules=rules)
    return _child(resource, "Ingress", annotations=annotations, spec=spec)


def _http_route(resource: Customizer) -> Manifest | None:
    router = resource.spec.expose.router
    if not (router.gateway and router.gateway.http_routes_enabled):
        return None
    backend = router.gateway.backend_ref or {"name": resource.name, "port": resource.spec.expose.service.port}
    spec = non_empty(
        parentRefs=[{"name": router.gateway.name, "namespace": router.gateway.namespace}],
        hostnames=_router_hosts(resource),
        rules=[{"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], "backendRefs": [backend]}],
    )
    return _child(resource, "HTTPRoute", annotations=router.annotations, spec=spec)


def _service_monitor(resource: Customizer) -> Manifest | None:
    if not resource.spec.metrics.enabled:
        return None
    asked, secret = resource.spec.metrics.service_monitor, secret_reference(resource.token_variable)
    endpoint = non_empty(
        port=_PORT_NAME,
        path="/metrics",
        interval=asked.interval,
        scrapeTimeout=asked.scrape_timeout,
        authorization=secret and {"credentials": secret},
    )
    spec = {"selector": {"matchLabels": {OWNER_LABEL: resource.uid}}, "endpoints": [endpoint]}
    return _child(resource, "ServiceMonitor", labels=asked.additional_labels, annotations=asked.annotations, spec=spec)


def _external_hosts(resource: Customizer) -> Iterator[str]:
    """Yield the hosts of the Ingress and the HTTPRoute. An empty one stands for any name."""
    expose = resource.spec.expose
    if expose.ingress.enabled and expose.ingress.spec:
        yield expose.ingress.spec.host or ""
    if expose.router.ingress or (expose.router.gateway and expose.router.gateway.http_routes_enabled):
        yield from _router_hosts(resource) or [""]


def _allowed_hosts(resource: Customizer) -> list[str]:
    """Return the names that the server answers to. A cluster's domain is not in its API, but shows in stores' URLs."""
    spec, namespace = resource.spec, resource.namespace
    addresses = [store.endpoint for store in (spec.datastore, spec.entitystore, spec.mlflow) if store]
    domains = ["cluster.local", *re.findall(r"\.svc\.([a-z0-9.-]*[a-z0-9])", " ".join(addresses))]
    suffixes = ["", f".{namespace}", f".{namespace}.svc", *(f".{namespace}.svc.{domain}" for domain in domains)]
    internal = [name + suffix for name in resource.service_names for suffix in suffixes]
    return list(dict.fromkeys(internal + [host for host in _external_hosts(resource) if host and "*" not in host]))


def _router_hosts(resource: Customizer) -> list[str]:
    domain = resource.spec.expose.router.host_domain_name
    return [f"{name}.{resource.namespace}.{domain.rstrip('.')}" for name in resource.service_names if domain]


def _pvcs(resource: Customizer) -> list[Manifest]:
    """Return the PVCs to create. They have no owner, so that models and results outlive the resource.

    The server has its own, because if it mounted a ReadWriteOnce model volume, jobs could run only on its node.
    """
    if resource.spec.training_config.model_pvc.create:
        return [_pvc(resource, resource.home_pvc_name), _pvc(resource, resource.model_pvc_name)]
    if not resource.read(PVC, resource.model_pvc_name):
        remedy = "Create it, or set trainingConfig.modelPVC.create."
        raise ReconcileError("ClaimMissing", f"There is no PersistentVolumeClaim {resource.model_pvc_name}. {remedy}")
    return [_pvc(resource, resource.home_pvc_name)]


def _pvc(resource: Customizer, name: str) -> Manifest:
    asked = resource.spec.training_config.model_pvc
    mode, size = asked.volume_access_mode or "ReadWriteOnce", asked.size or "50Gi"
    metadata = {"name": name, "namespace": resource.namespace, "labels": resource.spec.labels | _MANAGED_BY}
    return pvc_manifest(mode, asked.storage_class, size, **metadata, annotations=asked.annotations)


def _access_mode(resource: Customizer, name: str) -> str:
    """Return the access mode that a PVC has, or will have once it is created."""
    modes = (resource.read(PVC, name) or _pvc(resource, name))["spec"]["accessModes"]
    return "ReadWriteMany" if "ReadWriteMany" in modes else modes[0]
