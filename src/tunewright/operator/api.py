"""One namespace's objects, as plain data. Typed ones would drop a misspelt field, which should be refused."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightkube import ApiError, Client
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources import apps_v1, autoscaling_v2, core_v1, networking_v1, rbac_authorization_v1
from lightkube.types import CascadeType, PatchType

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.crd import KINDS, VERSION
from tunewright.operator.faults import Fault
from tunewright.operator.objects import VERSIONS

_MODULES = (core_v1, apps_v1, autoscaling_v2, networking_v1, rbac_authorization_v1)
_CUSTOM = {kind: f"{group}/{VERSION}" for kind, group in KINDS.items()}
_CUSTOM |= {kind: VERSIONS[kind] for kind in ("HTTPRoute", "ServiceMonitor")}


class Api:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._namespace = client, namespace

    def get(self, kind: str, name: str) -> Native | None:
        with _unless_absent():
            return self._client.get(type_of(kind), _checked(name), namespace=self._namespace).to_dict()
        return None

    def labelled(self, kind: str, labels: Mapping[str, str]) -> list[Native] | None:
        """None if the cluster has no such kind."""
        with _unless_absent():
            found = self._client.list(type_of(kind), namespace=self._namespace, labels=dict(labels))
            return [one.to_dict() for one in found]
        return None

    def apply(self, body: Native, force: bool = False) -> Native:
        return self._patch(type_of(body["kind"]), body["metadata"]["name"], body, PatchType.APPLY, force)

    def amend(self, kind: str, live: Native, **changes: Any) -> Native:
        """Refused if the object has changed since it was read."""
        changes["metadata"] = changes.get("metadata", {}) | {"resourceVersion": live["metadata"]["resourceVersion"]}
        target = type_of(kind).Status if "status" in changes else type_of(kind)
        return self._patch(target, live["metadata"]["name"], changes, PatchType.MERGE)

    def delete(self, kind: str, name: str) -> None:
        with _unless_absent():
            self._client.delete(type_of(kind), name, namespace=self._namespace, cascade=CascadeType.BACKGROUND)

    def _patch(self, target: Any, name: str, body: Native, how: PatchType, force: bool = False) -> Native:
        done = self._client.patch(target, _checked(name), body, namespace=self._namespace, patch_type=how, force=force)
        return done.to_dict()


def type_of(kind: str) -> Any:
    if kind in _CUSTOM:
        group, version = _CUSTOM[kind].split("/")
        return create_namespaced_resource(group, version, kind, f"{kind.lower()}s")
    return next(getattr(module, kind) for module in _MODULES if hasattr(module, kind))


def _checked(name: str) -> str:
    """A name goes into a URL as it is, where a path could lead out of the namespace."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name):
        raise Fault("InvalidSpec", f"{name[:100]!r} cannot be an object's name. Use a-z, 0-9, '-' and '.'.")
    return name


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.response.status_code != 404:
            raise
