"""The Kubernetes client of both the launcher and the operator.

lightkube reads the kubeconfig and authenticates. Objects travel as plain dicts, because lightkube's typed models would
silently drop a misspelt field that the API server should reject.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter

from tunewright.errors import RunError, SpecError, Unanswered
from tunewright.launch.kubernetes.settings import PVC, VOLCANO_JOB, Manifest

FIELD_MANAGER = "tunewright"
# The apiVersion of each kind, and its plural name in URLs.
RESOURCES = {
    "ConfigMap": ("v1", "configmaps"),
    "Customizer": ("apps.tunewright/v1alpha1", "customizers"),
    "Deployment": ("apps/v1", "deployments"),
    "Event": ("v1", "events"),
    "HorizontalPodAutoscaler": ("autoscaling/v2", "horizontalpodautoscalers"),
    "HTTPRoute": ("gateway.networking.k8s.io/v1", "httproutes"),
    "Ingress": ("networking.k8s.io/v1", "ingresses"),
    "Job": ("batch/v1", "jobs"),
    "NemoCustomizer": ("apps.nvidia.com/v1alpha1", "nemocustomizers"),
    "Pod": ("v1", "pods"),
    "PodGroup": ("scheduling.volcano.sh/v1beta1", "podgroups"),
    PVC: ("v1", "persistentvolumeclaims"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "Secret": ("v1", "secrets"),
    "Service": ("v1", "services"),
    "ServiceAccount": ("v1", "serviceaccounts"),
    "ServiceMonitor": ("monitoring.coreos.com/v1", "servicemonitors"),
    VOLCANO_JOB: ("batch.volcano.sh/v1alpha1", "jobs"),
}
_WATCH_SECONDS = 300


class ApiError(Unanswered):
    """The API server refused a request. A retry may succeed, since even missing rights or quota can be granted."""

    def __init__(self, status: int, body: bytes | str) -> None:
        self.status = status
        try:
            self.message = str(json.loads(body)["message"])[:2000]
        except (ValueError, KeyError, TypeError):
            self.message = f"status {status}"
        super().__init__(f"Kubernetes refused: {self.message.rstrip('.')}.")


class InvalidName(SpecError):
    """A string cannot be the name of a Kubernetes object."""


def connect(kubeconfig: str | None = None) -> httpx2.Client:
    """Return an authenticated connection to the API server.

    It uses this kubeconfig or $KUBECONFIG. Without either, it uses the pod's service account, or else ~/.kube/config.
    """
    path = kubeconfig or os.environ.get("KUBECONFIG")
    try:
        config = (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()
        assert config is not None
        return client_adapter.Client(config, client_adapter.ConnectionParams(trust_env=False))
    except (ConfigError, OSError) as error:
        raise SpecError(f"Cannot find a Kubernetes cluster: {error}. Set KUBECONFIG to one file.") from None
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):  # whose messages may quote a token
        raise SpecError(f"{path or '~/.kube/config'} is not a kubeconfig file.") from None


class KubernetesClient:
    """Reads and writes the objects of one namespace. With no namespace, it lists and watches all of them."""

    def __init__(self, http: httpx2.Client, namespace: str | None) -> None:
        self.http, self.namespace = http, namespace

    def get(self, kind: str, name: str) -> Manifest | None:
        return self.request("GET", self.path(kind, name), ignore=404)

    def has_kind(self, kind: str) -> bool:
        """Return whether the cluster serves this kind. It does not if the kind's CRD is not installed."""
        return self.request("GET", self.path(kind), ignore=404, params={"limit": 1}) is not None

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Manifest]:
        """List the objects that match a label selector and a field selector. A kind that is not served has none."""
        params = {"labelSelector": labels, "fieldSelector": fields}
        found = self.request("GET", self.path(kind), ignore=404, params=params)
        return found["items"] if found else []

    def watch(self, kind: str) -> Iterator[Manifest]:
        """Yield every object of this kind, and then each one that changes or is deleted, for a few minutes."""
        listed = self.request("GET", self.path(kind))  # a watch with no version can time out on a quiet cluster
        yield from listed["items"]
        version = listed["metadata"]["resourceVersion"]
        params = {"watch": 1, "resourceVersion": version, "timeoutSeconds": _WATCH_SECONDS}
        timeout = httpx2.Timeout(10, read=_WATCH_SECONDS + 30)  # a connection can die silently
        with _transport_errors(), self.http.stream("GET", self.path(kind), params=params, timeout=timeout) as reply:
            if not reply.is_success:
                raise ApiError(reply.status_code, reply.read())
            pending = b""
            for chunk in reply.iter_bytes():  # `iter_lines` would also split at Unicode's line breaks in a string
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), json.dumps(event["object"]))
                    yield event["object"]

    def create(self, kind: str, body: Manifest) -> None:
        """Create the object unless it exists. An invalid one raises a plain `RunError`, since no retry can help."""
        params = {"fieldValidation": "Strict", "fieldManager": FIELD_MANAGER}
        try:
            self.request("POST", self.path(kind), ignore=409, json=body, params=params)
        except ApiError as error:
            if error.status in (400, 413, 422):
                raise RunError(str(error)) from None
            raise

    def apply(self, body: Manifest, force: bool = False) -> Manifest:
        """Create or update the object with server-side apply. `force` takes over fields that others manage."""
        path = self.path(body["kind"], body["metadata"]["name"])
        return self._patch(path, "application/apply-patch+yaml", body, force=force)

    def update(self, kind: str, live: Manifest, **changes: Any) -> Manifest:
        """Merge the changes into an object, or into its status. This fails if it has changed since `live` was read."""
        changes["metadata"] = changes.get("metadata", {}) | {"resourceVersion": live["metadata"]["resourceVersion"]}
        path = self.path(kind, live["metadata"]["name"]) + ("/status" if "status" in changes else "")
        return self._patch(path, "application/merge-patch+json", changes)

    def delete(self, kind: str, name: str) -> None:
        self.request("DELETE", self.path(kind, name), ignore=404, params={"propagationPolicy": "Background"})

    def path(self, kind: str, name: str | None = None) -> str:
        """Return the URL path of a kind's collection, or of one object in it."""
        version, plural = RESOURCES[kind]
        parts = ["apis" if "/" in version else "api", version]
        if self.namespace is not None:
            parts += ["namespaces", self.namespace]
        parts.append(plural)
        if name is not None:
            if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name):  # a path could lead out of the namespace
                raise InvalidName(f"{name[:100]!r} cannot be an object's name. Use a-z, 0-9, '-' and '.'.")
            parts.append(name)
        return "/".join(parts)

    def request(self, method: str, path: str, ignore: int | None = None, **options: Any) -> Any:
        """Return the JSON of the reply, or None if its status is `ignore`."""
        with _transport_errors():
            reply = self.http.request(method, path, **options)
        if reply.status_code == ignore:
            return None
        if not reply.is_success:
            raise ApiError(reply.status_code, reply.content)
        return reply.json()

    def _patch(self, path: str, content_type: str, body: Manifest, **params: bool) -> Manifest:
        headers = {"content-type": content_type}
        return self.request("PATCH", path, json=body, headers=headers, params={"fieldManager": FIELD_MANAGER, **params})


def conditions(body: Manifest, type_: str, status: str) -> list[Manifest]:
    """Return an object's conditions that have this type and status."""
    found = body.get("status", {}).get("conditions", [])
    return [condition for condition in found if (condition["type"], condition["status"]) == (type_, status)]


@contextmanager
def _transport_errors() -> Iterator[None]:
    """Raise `Unanswered` if the API server cannot be reached. It omits the details, since jobs' statuses show it."""
    try:
        yield
    except (httpx2.HTTPError, ConfigError, OSError) as error:  # the last two are from a token file or an exec plugin
        raise Unanswered(f"Kubernetes is not answering ({type(error).__name__}).") from error
