"""The operator's control loop: it watches the resources, and writes their statuses and objects where those differ.

All state is in the cluster, so the operator may be stopped at any point. It puts no finalizer or annotation on a
resource, so one can be deleted while the operator is away. A resource that NVIDIA's operator may yet claim gets a
status but no objects. Once that operator has claimed it, the only write is to take our notes out of its status.

Children are owned by the resource, and kept with server-side apply. A PVC is created if it is absent, grown if the
operator made it, and never deleted.
"""

import logging
import queue
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import Any

import httpx2
from lightkube.utils.quantity import parse_quantity

from tunewright.errors import SpecError, Unanswered
from tunewright.launch.kubernetes.client import (
    FIELD_MANAGER,
    RESOURCES,
    ApiError,
    InvalidName,
    KubernetesClient,
    conditions,
    connect,
)
from tunewright.launch.kubernetes.settings import PVC, Manifest
from tunewright.operator.desired import (
    CHILD_KINDS,
    OWNER_LABEL,
    desired,
    digest,
    hub_token_notes,
    is_ours,
    is_same_quantity,
)
from tunewright.operator.resource import Customizer, OwnImage
from tunewright.operator.spec import KINDS, ReconcileError
from tunewright.runs.child import stop_requests

Key = tuple[str, str, str]  # a resource's kind, namespace and name

NVIDIAS_FINALIZER = "finalizer.nemocustomizer.apps.nvidia.com"
_GRACE = timedelta(seconds=15)  # for NVIDIA's operator, if there is one, to put its finalizer on a new resource
_RESYNC_SECONDS = 5
_ROUTINE_STATUSES = (404, 409, 410, 429)  # an object has gone or changed, a watch has expired, or the server is busy
_MANAGED_BY_NVIDIA = (
    "NVIDIA's operator manages this resource, so Tunewright leaves it alone. If that operator is to stay, apply the "
    f"same spec as kind Customizer, apiVersion {RESOURCES['Customizer'][0]}. If it is gone, remove "
    f"{NVIDIAS_FINALIZER} from metadata.finalizers."
)
_UNCLAIMED = f"Waiting {_GRACE.seconds} seconds before deploying, in case NVIDIA's operator claims this resource."
_log = logging.getLogger("tunewright")
_APPLIED = "tunewright/applied"  # a digest of the desired object, which shows when a field has been removed from it
_IMMUTABLE = {"Deployment": ("spec", "selector"), "RoleBinding": ("roleRef", "name")}  # changed only by replacement
_MAX_CONFLICTS, _CONFLICT_WINDOW_SECONDS = 3, 600

Conflicts = dict[str, list[float]]  # the times at which an object's edits were undone, by its uid

_MAX_MESSAGE_LENGTH, _MAX_EVENT_LENGTH = 16_000, 1000
# The conditions that carry notes, each with its reason when it has none.
_NOTE_CONDITIONS = {
    "NeedsHubToken": "NoneMissing",
    "OpenAccess": "TokenRequired",
    "Substituted": "AsWritten",
    "Unsupported": "AllInEffect",
}


def run(image: OwnImage, namespaces: Sequence[str], own_kind_only: bool) -> None:
    """Run the operator until SIGTERM or Ctrl-C, with one thread to watch each kind in each namespace."""
    http = connect()
    clients = [KubernetesClient(http, namespace) for namespace in namespaces] or [KubernetesClient(http, None)]
    kinds = _installed_kinds(clients, ["Customizer"] if own_kind_only else KINDS)
    changed, stopped = queue.SimpleQueue[Key](), threading.Event()
    try:  # either signal raises KeyboardInterrupt
        with suppress(KeyboardInterrupt), stop_requests(lambda number: signal.default_int_handler(number, None)):
            for client, kind in product(clients, kinds):
                threading.Thread(target=_watch, args=(client, kind, changed, stopped), daemon=True).start()
            _log.info(f"Watching {' and '.join(kinds)} in {', '.join(namespaces) or 'all namespaces'}.")
            _reconcile_forever(Reconciler(http, image), changed)
    finally:
        stopped.set()


class Reconciler:
    """Brings a resource's objects and status into line with its spec."""

    def __init__(self, http: httpx2.Client, image: OwnImage) -> None:
        self._http, self._image = http, image
        self._conflicts: Conflicts = {}

    def reconcile(self, kind: str, namespace: str, name: str) -> bool:
        """Reconcile one resource, and return whether it still exists."""
        client = KubernetesClient(self._http, namespace)
        body = client.get(kind, name)
        if not body or body["metadata"].get("deletionTimestamp"):
            return False
        if NVIDIAS_FINALIZER in body["metadata"].get("finalizers", ()):
            _emit_event(client, body, "ManagedByNvidia", _MANAGED_BY_NVIDIA, warning=True)
            _withdraw_notes(client, body)
            return True
        age = datetime.now(UTC) - datetime.fromisoformat(body["metadata"]["creationTimestamp"])
        notes: dict[str, list[str]] = {}  # those that a failure must not hide
        try:
            absent_kinds = [kind for kind in ("HTTPRoute", "ServiceMonitor") if not client.has_kind(kind)]
            resource = Customizer(body, self._image, client.get, absent_kinds)
            with suppress(ReconcileError):  # `desired` meets it again
                notes["NeedsHubToken"] = hub_token_notes(resource)
            if kind == "NemoCustomizer" and age < _GRACE:
                new_status = _waiting_status(body, _UNCLAIMED, desired(resource).notes)
            else:
                new_status = self._apply(client, body, resource)
        except ReconcileError as error:
            new_status = _failed_status(body, error.reason, str(error), notes)
        except InvalidName as error:
            new_status = _failed_status(body, "InvalidSpec", str(error), notes)
        except ApiError as error:
            is_misspelt_field = "typed patch" in error.message  # which server-side apply answers with 500
            if error.status in (401, 409, 429) or (error.status >= 500 and not is_misspelt_field):
                raise  # to be retried, without reporting a failure
            new_status = _failed_status(body, "Refused", str(error), notes)
        _write_status(client, body, new_status)
        return True

    def _apply(self, client: KubernetesClient, body: Manifest, resource: Customizer) -> Manifest:
        """Create, update and delete the resource's objects, and return its new status."""
        pvcs = [pvc for name in (resource.home_pvc_name, resource.model_pvc_name) if (pvc := client.get(PVC, name))]
        pvc_notes = [note for pvc in pvcs for note in _release_pvc(client, pvc, resource.uid)]
        labelled = {
            (kind, child["metadata"]["name"]): child
            for kind in CHILD_KINDS
            for child in client.find(kind, f"{OWNER_LABEL}={resource.uid}")
        }
        plan = desired(resource)

        wanted = {(child["kind"], child["metadata"]["name"]): child for child in plan.children}
        live = {key: labelled.get(key) or client.get(*key) for key in wanted}
        for key in wanted:
            _check_ownership(wanted[key], live[key])
        for pvc in plan.pvcs:
            pvc_notes += _apply_pvc(client, pvc, resource.read(PVC, pvc["metadata"]["name"]))
        nvidias = {(kind, resource.name) for kind in CHILD_KINDS if kind not in resource.absent_kinds}  # unlabelled
        for key in (labelled.keys() | nvidias) - wanted.keys():
            if (unwanted := labelled.get(key) or client.get(*key)) and _is_owned(unwanted, resource.uid):
                client.delete(*key)
        applied = {key: _apply_child(client, wanted[key], live[key], self._conflicts) for key in wanted}

        deployment = applied["Deployment", resource.name]
        notes = plan.notes | {"Unsupported": plan.notes["Unsupported"] + pvc_notes}
        return _served_status(body, deployment, _rollout_delay(client, deployment), notes)


def _installed_kinds(clients: list[KubernetesClient], wanted: Sequence[str]) -> list[str]:
    try:
        kinds = [kind for kind in wanted if all(client.has_kind(kind) for client in clients)]
    except Unanswered as error:
        cause = error.__cause__ or error
        raise SpecError(f"Cannot list the resources at {clients[0].http.base_url}: {cause}") from None
    if not kinds:
        raise SpecError(f"The cluster has no CRD for {wanted[0]}. Apply the files in deploy/chart/crds.")
    return kinds


def _watch(client: KubernetesClient, kind: str, changed: queue.SimpleQueue[Key], stopped: threading.Event) -> None:
    """Queue each resource that changes. Every new watch begins with all of them, so a broken one loses nothing."""
    while not stopped.is_set():
        try:
            for body in client.watch(kind):
                changed.put((kind, body["metadata"]["namespace"], body["metadata"]["name"]))
        except Exception as error:
            _log_retry(f"The watch of {kind}", error)
        stopped.wait(_RESYNC_SECONDS)


def _reconcile_forever(reconciler: Reconciler, changed: queue.SimpleQueue[Key]) -> None:
    due: dict[Key, float] = {}  # when to reconcile each known resource
    while True:
        with suppress(queue.Empty):
            timeout = max(0, min(due.values()) - time.monotonic()) if due else None
            due[changed.get(timeout=timeout)] = 0
        while not changed.empty():  # a new watch queues every resource at once
            due[changed.get()] = 0
        for key in [key for key, when in due.items() if when <= time.monotonic()]:
            try:
                if not reconciler.reconcile(*key):
                    del due[key]
                    continue
            except Exception as error:
                _log_retry(f"{key[1]}/{key[2]}", error)
            due[key] = time.monotonic() + _RESYNC_SECONDS


def _log_retry(subject: str, error: Exception) -> None:
    if not isinstance(error, Unanswered):
        _log.error(f"{subject} will be retried.", exc_info=error)
    elif not (isinstance(error, ApiError) and error.status in _ROUTINE_STATUSES):
        _log.warning(f"{subject} will be retried: {error.__cause__ or error}")


def _apply_child(client: KubernetesClient, wanted: Manifest, live: Manifest | None, conflicts: Conflicts) -> Manifest:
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


def _is_owned(live: Manifest, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in _owners(live))


def _check_ownership(wanted: Manifest, live: Manifest | None) -> None:
    """Refuse to touch an object of the wanted name that is someone else's."""
    if not live or _is_owned(live, _owners(wanted)[0]["uid"]):
        return
    owners = _owners(live)
    if not owners and _APPLIED in live["metadata"].get("annotations", {}):
        return  # ours, and orphaned
    whose = f"belongs to {owners[0]['kind']} {owners[0]['name']}" if owners else "was made by someone else"
    remedy = "Delete it, or rename this resource."
    raise ReconcileError("NameTaken", f"{_title(wanted)} {whose}, and is left alone. {remedy}")


def _apply_pvc(client: KubernetesClient, wanted: Manifest, live: Manifest | None) -> Iterator[str]:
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


def _release_pvc(client: KubernetesClient, live: Manifest, uid: str) -> Iterator[str]:
    """Remove the resource from a PVC's owners, and yield a note for each other owner.

    NVIDIA's operator makes the resource an owner, so that the two would be deleted together.
    """
    others = [owner for owner in _owners(live) if owner["uid"] != uid]
    if _is_owned(live, uid):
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


# A resource's status and events. The conditions Ready and Failed read as those of NVIDIA's operator do.


def _served_status(body: Manifest, deployment: Manifest, delay: str | None, notes: dict[str, list[str]]) -> Manifest:
    """Return the status of a resource whose objects were applied. `delay` is what its rollout is waiting for."""
    state = "NotReady" if delay else "Ready"
    message = delay or f'deployment "{deployment["metadata"]["name"]}" successfully rolled out'
    found = [_condition(body, "Ready", not delay, state, message), _condition(body, "Failed", False, "Ready", "")]
    available = deployment.get("status", {}).get("availableReplicas", 0)
    return {"state": state, "availableReplicas": available, "conditions": [*found, *_notes(body, notes)]}


def _waiting_status(body: Manifest, message: str, notes: dict[str, list[str]]) -> Manifest:
    """Return the status of a resource that can be served, but whose objects may not be applied yet."""
    found = [_condition(body, "Ready", False, "NotReady", message), _condition(body, "Failed", False, "Ready", "")]
    return {"state": "NotReady", "conditions": [*found, *_notes(body, notes)]}


def _failed_status(body: Manifest, reason: str, message: str, notes: dict[str, list[str]]) -> Manifest:
    """Return the status of a resource that cannot be served. Other notes stay, as its server may still be running."""
    found = [_condition(body, "Ready", False, "Failed", message), _condition(body, "Failed", True, reason, message)]
    return {"state": "Failed", "conditions": [*found, *_notes(body, notes)]}


def _notes(body: Manifest, notes: dict[str, list[str]]) -> Iterator[Manifest]:
    for type_, otherwise in _NOTE_CONDITIONS.items():
        if (sentences := notes.get(type_)) is not None:
            yield _condition(body, type_, bool(sentences), type_ if sentences else otherwise, " ".join(sentences))
        elif old := _by_type(body).get(type_):
            yield old


def _write_status(client: KubernetesClient, body: Manifest, status: Manifest) -> None:
    """Write a status that has changed. Its events go first, so that an operator killed in between loses none."""
    if all(body.get("status", {}).get(key) == value for key, value in status.items()):
        return
    before = _by_type(body)
    for condition in status["conditions"]:
        type_, reason, message = condition["type"], condition["reason"], condition["message"]
        if message and message != before.get(type_, {}).get("message") and reason != "Failed":
            warning = type_ not in ("Ready", "Substituted")
            _emit_event(client, body, reason, message, warning, occasion=body["metadata"]["resourceVersion"])
    client.update(body["kind"], body, status=status)


def _withdraw_notes(client: KubernetesClient, body: Manifest) -> None:
    """Remove our notes from a resource that NVIDIA's operator has claimed. It overwrites only Ready and Failed."""
    present = _by_type(body)
    if present.keys() & _NOTE_CONDITIONS.keys():
        others = [condition for type_, condition in present.items() if type_ not in _NOTE_CONDITIONS]
        client.update(body["kind"], body, status={"conditions": others})


def _emit_event(
    client: KubernetesClient, body: Manifest, reason: str, message: str, warning: bool, occasion: str = ""
) -> None:
    """Create an event about the resource, once for each occasion, and again if that event has expired."""
    subject = {key: body["metadata"][key] for key in ("name", "namespace", "uid")}
    name = f"{subject['name'][:200].rstrip('.-')}.{digest([subject, reason, message, occasion])}"
    if client.get("Event", name):
        return
    event = {
        "metadata": {"name": name, "namespace": subject["namespace"]},
        "involvedObject": subject | {"apiVersion": body["apiVersion"], "kind": body["kind"]},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": _truncate(message, _MAX_EVENT_LENGTH),
        "source": {"component": FIELD_MANAGER},
    }
    client.apply({"apiVersion": "v1", "kind": "Event", "firstTimestamp": _now(), "lastTimestamp": _now(), **event})


def _rollout_delay(client: KubernetesClient, deployment: Manifest) -> str | None:
    """Say what a Deployment is waiting for. Return None once it has rolled out."""
    metadata, spec, status = deployment["metadata"], deployment["spec"], deployment.get("status", {})
    total, updated, available = (status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas"))
    is_observed = status.get("observedGeneration", 0) >= metadata["generation"]
    if is_observed and total == updated == available == spec["replicas"]:
        return None
    causes = [condition["message"] for condition in conditions(deployment, "ReplicaFailure", "True")]
    labels = ",".join(f"{key}={value}" for key, value in spec["selector"]["matchLabels"].items())
    for pod in client.find("Pod", labels):
        causes += _pod_delays(pod)
    progress = f"{updated} of {spec['replicas']} servers up to date, {available} available."
    return " ".join([f'Waiting for deployment "{metadata["name"]}": {progress}', *dict.fromkeys(causes)])


def _pod_delays(pod: Manifest) -> Iterator[str]:
    for condition in conditions(pod, "PodScheduled", "False"):
        yield f"A pod is unschedulable: {condition.get('message', '')}"
    for container in pod.get("status", {}).get("containerStatuses", ()):
        if container.get("ready"):
            continue
        if message := container.get("lastState", {}).get("terminated", {}).get("message", "").strip():
            yield f"A server stopped, saying: {message.splitlines()[-1]}"
        elif waiting := container.get("state", {}).get("waiting"):
            yield f"{waiting.get('reason', 'Waiting')}: {waiting.get('message', 'see the events of the pod.')}"


def _by_type(body: Manifest) -> dict[str, Manifest]:
    return {condition["type"]: condition for condition in body.get("status", {}).get("conditions", ())}


def _condition(body: Manifest, type_: str, holds: bool, reason: str, message: str) -> Manifest:
    old = _by_type(body).get(type_, {})
    return {
        "type": type_,
        "status": str(holds),
        "reason": reason,
        "message": _truncate(message, _MAX_MESSAGE_LENGTH),
        "observedGeneration": body["metadata"]["generation"],
        "lastTransitionTime": old["lastTransitionTime"] if old.get("status") == str(holds) else _now(),
    }


def _truncate(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
