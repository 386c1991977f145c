"""A namespace of the tests' control plane, with the administrator's rights."""

import base64
import uuid

from tunewright.launch.kubernetes.client import RESOURCES, KubernetesClient

from support.kubernetes import eventually

RESOURCES["ResourceQuota"] = ("v1", "resourcequotas")


class Namespace(KubernetesClient):
    """It admits only pods of the restricted standard."""

    def __init__(self, plane, name=None):
        self.plane, self.name = plane, name or f"team-{uuid.uuid4().hex[:8]}"
        super().__init__(plane.http, self.name)
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.request("POST", "api/v1/namespaces", json={"metadata": metadata})
        eventually(lambda: self.get("ServiceAccount", "default"))

    def kubectl_apply(self, *objects):
        self.plane.apply(*(one | {"metadata": one["metadata"] | {"namespace": self.name}} for one in objects))

    def patch(self, path, changes, **options):
        """As another controller would."""
        headers = {"content-type": "application/merge-patch+json"}
        self.request("PATCH", path, json=changes, headers=headers, params={"fieldManager": "test"}, **options)

    def set_status(self, kind, name, **status):
        self.patch(f"{self.path(kind, name)}/status", {"status": status}, ignore=404)

    def secret(self, name):
        data = (self.get("Secret", name) or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def bind(self, pod, node):
        body = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": node}}
        self.request("POST", f"{self.path('Pod', pod)}/binding", ignore=404, json=body)

    def evict(self, pod):
        """As `kubectl drain` does."""
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.request("POST", f"{self.path('Pod', pod)}/eviction", json=body)

    def drop(self, pod):
        """As a kubelet does when a deleted pod's containers have gone."""
        self.request("DELETE", self.path("Pod", pod), ignore=404, params={"gracePeriodSeconds": 0})
