"""Writing a resource's objects to the cluster. Nothing is written where an object is already as it should be.

Children are owned by the resource, and kept with server-side apply. A PVC is created if it is absent, grown if the
operator made it, and never deleted.
"""

import time
from collections.abc import Iterator
from typing import Any

from lightkube.utils.quantity import parse_quantity

from tunewright.launch.kubernetes.client import FIELD_MANAGER, ApiError, KubernetesClient
from tunewright.launch.kubernetes.settings import PVC, Manifest
from tunewright.operator.manifests import digest, is_ours, is_same_quantity
from tunewright.operator.spec import ReconcileError

_APPLIED = "tunewright/applied"  # a digest of the desired object, which shows when a field has been removed from it
_IMMUTABLE = {"Deployment": ("spec", "selector"), "RoleBinding": ("roleRef", "name")}  # changed only by replacement
_MAX_CONFLICTS, _CONFLICT_WINDOW_SECONDS = 3, 600

Conflicts = dict[str, list[float]]  # the times at which an object's edits were undone, by its uid


def apply_child(client: KubernetesClient, wanted: Manifest, live: Manifest | None, conflicts: Conflicts) -> Manifest:
    """Make the live object match the wanted one, undoing others' edits, and return the result."""
    kind, metadata = wanted["kind"], wanted["metadata"]
    annotations = metadata.get("annotations", {}) | {_APPLIED: digest(wanted)}
    wanted = wanted | {"metadata": metadata | {"annotations": annotations}}
    if live and kind in _IMMUTABLE:
        outer, inner = _IMMUTABLE[kind]
        if live[outer][inner] != wanted[outer][inner]:
            client.delete(kind, metadata["name"])
            live = None
    if live is None:
        return client.apply(wanted)
    if managers := _managers_to_undo(live):
        live = _take_over_fields(client, kind, live, managers)
    elif _contains(live, {key: value for key, value in wanted.items() if key not in ("apiVersion", "kind")}):
        return live
    try:
        return client.apply(wanted)
    except ApiError as error:
        duplicate = "Duplicate value" in error.message  # a list's entry was given another key, such as a port's number
        if not (duplicate or error.status == 409):
            raise
        uid, now = live["metadata"]["uid"], time.monotonic()
        recent = [when for when in conflicts.get(uid, []) if now - when < _CONFLICT_WINDOW_SECONDS]
        if len(recent) == _MAX_CONFLICTS:  # an edit that keeps coming back is another controller's
            remedy = "Stop that, or make the change in this resource."
            message = f"Something else keeps changing {_title(wanted)}. {remedy} {error.message}"
            raise ReconcileError("Contested", message) from None
    conflicts[uid] = [*recent, now]
    if duplicate:
        _take_over_fields(client, kind, live, {entry["manager"] for entry in _managed_fields(live)})
    return client.apply(wanted, force=True)


def is_owned(live: Manifest, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in _owners(live))


def check_ownership(wanted: Manifest, live: Manifest | None) -> None:
    """Refuse to touch an object of the wanted name that is someone else's."""
    if not live or is_owned(live, _owners(wanted)[0]["uid"]):
        return
    owners = _owners(live)
    if not owners and _APPLIED in live["metadata"].get("annotations", {}):
        return  # ours, and orphaned
    whose = f"belongs to {owners[0]['kind']} {owners[0]['name']}" if owners else "was made by someone else"
    remedy = "Delete it, or rename this resource."
    raise ReconcileError("NameTaken", f"{_title(wanted)} {whose}, and is left alone. {remedy}")


def apply_pvc(client: KubernetesClient, wanted: Manifest, live: Manifest | None) -> Iterator[str]:
    """Create or grow a PVC, and yield a note for each change that cannot be made."""
    if live is None:
        client.apply(wanted)
        return
    if not is_ours(live):
        return
    name, asked, has = live["metadata"]["name"], wanted["spec"], live["spec"]
    if fixed := [key for key in ("accessModes", "storageClassName") if key in asked and asked[key] != has.get(key)]:
        yield f"trainingConfig.modelPVC cannot change {' or '.join(fixed)} of the PVC {name}, which exists."
    size, present = (spec["resources"]["requests"]["storage"] for spec in (asked, has))
    try:
        if (parse_quantity(size) or 0) > (parse_quantity(present) or 0):
            client.update(PVC, live, spec={"resources": {"requests": {"storage": size}}})
    except (ApiError, ValueError):
        yield f"trainingConfig.modelPVC.size cannot grow the PVC {name} from {present} to {size}."


def release_pvc(client: KubernetesClient, live: Manifest, uid: str) -> Iterator[str]:
    """Remove the resource from a PVC's owners, and yield a note for each other owner.

    NVIDIA's operator makes the resource an owner, so that the two would be deleted together.
    """
    others = [owner for owner in _owners(live) if owner["uid"] != uid]
    if is_owned(live, uid):
        client.update(PVC, live, metadata={"ownerReferences": others})
    name = live["metadata"]["name"]
    for owner in others:
        yield f"The PVC {name} will be deleted with {owner['kind']} {owner['name']}: remove its ownerReferences."


def _managers_to_undo(live: Manifest) -> set[str]:
    """Return the field managers whose additions are removed: kubectl, or all in an object left by NVIDIA's operator."""
    managers = {entry["manager"] for entry in _managed_fields(live)}
    if FIELD_MANAGER not in managers:
        return managers
    return {name for name in managers if name.startswith("kubectl") and name != "kubectl-rollout"}


def _take_over_fields(client: KubernetesClient, kind: str, live: Manifest, managers: set[str]) -> Manifest:
    """Make these managers' fields ours, since server-side apply removes only those that its manager alone has set."""
    taken = [entry for entry in _managed_fields(live) if entry["manager"] in {FIELD_MANAGER, *managers}]
    fields: Manifest = {}
    for entry in taken:
        fields = _union(fields, entry["fieldsV1"])
    ours = taken[0] | {"manager": FIELD_MANAGER, "operation": "Apply", "fieldsV1": fields}
    others = [entry for entry in live["metadata"]["managedFields"] if entry not in taken]
    return client.update(kind, live, metadata={"managedFields": [ours, *others]})


def _managed_fields(live: Manifest) -> list[Manifest]:
    return [entry for entry in live["metadata"].get("managedFields", ()) if not entry.get("subresource")]


def _union(first: Manifest, second: Manifest) -> Manifest:
    return {key: _union(first.get(key, {}), second.get(key, {})) for key in first | second}


def _contains(live: Any, wanted: Any) -> bool:
    """Return whether every wanted value is live, beside any defaults and additions. A false no costs only an apply."""
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(_contains(live.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(live, list) and len(live) == len(wanted) and all(map(_contains, live, wanted))
    return live == wanted or (live is None and not wanted) or is_same_quantity(live, wanted)


def _owners(body: Manifest) -> list[Manifest]:
    return body["metadata"].get("ownerReferences", [])


def _title(body: Manifest) -> str:
    return f"{body['kind']} {body['metadata']['name']}"
