"""The server's Deployment and its autoscaler."""

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator import network, variables, volumes
from tunewright.operator.inputs import Inputs, references
from tunewright.operator.objects import child, digest, given, selector
from tunewright.operator.spec import Resource

CLUSTER_FILE, MODELS_FILE = "cluster.json", "models.yaml"
_CONFIG, _DATA, _PORT = "/etc/tunewright", "/var/lib/tunewright", 8000


def deployment(resource: Resource, inputs: Inputs, files: dict[str, str]) -> Native:
    """The pods' annotation changes with each file and each value referred to, which rolls them."""
    spec, shared = resource.spec, volumes.may_scale(resource, inputs)
    values = [inputs.fingerprint(*reference) for reference in references(variables.server_variables(spec))]
    annotations = spec.annotations | {"tunewright/inputs": digest([files, values])}
    content = given(
        replicas=(None if spec.scale.enabled else spec.replicas or 1) if shared else 1,
        strategy={"type": "Recreate"},  # two releases must never share the database
        selector={"matchLabels": selector(resource)},
        template={
            "metadata": {"labels": spec.labels | selector(resource), "annotations": annotations},
            "spec": _pod(resource, inputs),
        },
    )
    return child(resource, "Deployment", spec=content)


def autoscaler(resource: Resource, inputs: Inputs) -> Native | None:
    scale = resource.spec.scale
    if not (scale.enabled and scale.hpa and volumes.may_scale(resource, inputs)):
        return None
    spec = given(
        scaleTargetRef={"apiVersion": "apps/v1", "kind": "Deployment", "name": resource.name},
        minReplicas=scale.hpa.min_replicas,
        maxReplicas=scale.hpa.max_replicas,
        metrics=scale.hpa.metrics,
        behavior=scale.hpa.behavior,
    )
    return child(resource, "HorizontalPodAutoscaler", annotations=scale.annotations, spec=spec)


def _pod(resource: Resource, inputs: Inputs) -> Native:
    spec = resource.spec
    return given(
        serviceAccountName=resource.name,
        enableServiceLinks=False,
        runtimeClassName=spec.runtime_class,
        nodeSelector=spec.node_selector,
        tolerations=spec.tolerations,
        affinity=spec.whole_affinity,
        imagePullSecrets=[{"name": name} for name in inputs.image.secrets(spec.image)],
        securityContext={
            "runAsNonRoot": True,
            "runAsUser": spec.user_id,
            "runAsGroup": spec.group_id,
            "fsGroup": spec.group_id,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        containers=[_container(resource, inputs)],
        volumes=[
            {"name": "config", "configMap": {"name": resource.name}},
            {"name": "data", "persistentVolumeClaim": {"claimName": resource.home_claim}},
            {"name": "tmp", "emptyDir": {}},
        ],
    )


def _container(resource: Resource, inputs: Inputs) -> Native:
    spec = resource.spec
    return given(
        name="server",
        image=inputs.image.choose(spec.image),
        imagePullPolicy=spec.image and spec.image.pull_policy,
        command=["tunewright", "serve"],
        args=[*map(variables.literal, _flags(resource)), *([] if spec.command else spec.args)],
        env=variables.server_variables(spec),
        ports=[{"name": network.PORT, "containerPort": _PORT, "protocol": "TCP"}],
        resources=spec.resources or {"requests": {"cpu": "500m", "memory": "1Gi"}},
        startupProbe=_probe("live", periodSeconds=2, failureThreshold=150),
        livenessProbe=_probe("live", failureThreshold=6),
        readinessProbe=_probe("ready"),
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext={
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        volumeMounts=[
            {"name": "config", "mountPath": _CONFIG, "readOnly": True},
            {"name": "data", "mountPath": _DATA},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    )


def _flags(resource: Resource) -> list[str]:
    spec, seconds = resource.spec, resource.spec.training_config.timeout or 0
    values = given(
        home=f"{_DATA}/home",
        host="0.0.0.0",
        port=_PORT,
        kubernetes=f"{_CONFIG}/{CLUSTER_FILE}",
        models=spec.catalogue and f"{_CONFIG}/{MODELS_FILE}",
        timeout_hours=seconds / 3600 if seconds > 0 else None,
    )
    pairs = [*values.items(), *(("allow_host", host) for host in network.host_names(resource))]
    flags = [part for name, value in pairs for part in (f"--{name.replace('_', '-')}", str(value))]
    return flags if variables.token(spec) else [*flags, "--no-auth"]


def _probe(path: str, **timing: int) -> Native:
    return {"httpGet": {"path": f"/v1/health/{path}", "port": network.PORT}, "timeoutSeconds": 5, **timing}
