"""What all of a resource's objects have in common."""

import hashlib
import json
from typing import Any

from lightkube.utils.quantity import parse_quantity

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.fields import Labels
from tunewright.operator.spec import Resource

VERSIONS = {
    "ServiceAccount": "v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
    "ConfigMap": "v1",
    "Service": "v1",
    "Deployment": "apps/v1",
    "Ingress": "networking.k8s.io/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "HorizontalPodAutoscaler": "autoscaling/v2",
    "ServiceMonitor": "monitoring.coreos.com/v1",
}
OWNER = "tunewright/owner"
MADE_BY = {"app.kubernetes.io/managed-by": "tunewright"}


def selector(resource: Resource) -> Labels:
    return {"app.kubernetes.io/name": resource.name, "app.kubernetes.io/component": "server"}


def child(
    resource: Resource,
    kind: str,
    name: str | None = None,
    labels: Labels | None = None,
    annotations: Labels | None = None,
    **content: Any,
) -> Native:
    uid = resource.metadata.uid
    owner = {"apiVersion": resource.api_version, "kind": resource.kind, "name": resource.name, "uid": uid}
    metadata = given(
        name=name or resource.name,
        namespace=resource.namespace,
        labels=resource.spec.labels | (labels or {}) | selector(resource) | MADE_BY | {OWNER: uid},
        annotations=resource.spec.annotations | (annotations or {}),
        ownerReferences=[owner | {"controller": True}],
    )
    return {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": metadata, **content}


def given(**fields: Any) -> Native:
    """Without the empty ones, which the API server would drop."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {}, ())}


def is_same_quantity(first: object, second: object) -> bool:
    """The API server writes 4096Mi as 4Gi, and 2 as "2"."""
    try:
        return parse_quantity(str(first)) == parse_quantity(str(second))
    except ValueError:
        return False


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
