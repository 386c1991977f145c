"""The operator's control loop: it watches the resources, and reconciles each when it changes and every few seconds.

All state is in the cluster, so the operator may be stopped at any point. It puts no finalizer or annotation on a
resource, so one can be deleted while the operator is away, and one that NVIDIA's operator manages is never written to.
"""

import logging
import queue
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product

import httpx2

from tunewright.errors import SpecError, Unanswered
from tunewright.launch.kubernetes.client import RESOURCES, ApiError, InvalidName, KubernetesClient, connect
from tunewright.launch.kubernetes.settings import PVC, Manifest
from tunewright.operator import status
from tunewright.operator.apply import Conflicts, apply_child, apply_pvc, check_ownership, is_owned, release_pvc
from tunewright.operator.desired import desired, hub_token_notes
from tunewright.operator.manifests import CHILD_KINDS, OWNER_LABEL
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
_log = logging.getLogger("tunewright")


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
            status.emit_event(client, body, "ManagedByNvidia", _MANAGED_BY_NVIDIA, warning=True)
            return True
        age = datetime.now(UTC) - datetime.fromisoformat(body["metadata"]["creationTimestamp"])
        if kind == "NemoCustomizer" and age < _GRACE:
            return True
        notes: dict[str, list[str]] = {}  # those that a failure must not hide
        try:
            absent_kinds = [kind for kind in ("HTTPRoute", "ServiceMonitor") if not client.has_kind(kind)]
            resource = Customizer(body, self._image, client.get, absent_kinds)
            with suppress(ReconcileError):  # `_apply` meets it again
                notes["NeedsHubToken"] = hub_token_notes(resource)
            new_status = self._apply(client, body, resource)
        except ReconcileError as error:
            new_status = status.failed(body, error.reason, str(error), notes)
        except InvalidName as error:
            new_status = status.failed(body, "InvalidSpec", str(error), notes)
        except ApiError as error:
            is_misspelt_field = "typed patch" in error.message  # which server-side apply answers with 500
            if error.status in (401, 409, 429) or (error.status >= 500 and not is_misspelt_field):
                raise  # to be retried, without reporting a failure
            new_status = status.failed(body, "Refused", str(error), notes)
        status.write(client, body, new_status)
        return True

    def _apply(self, client: KubernetesClient, body: Manifest, resource: Customizer) -> Manifest:
        """Create, update and delete the resource's objects, and return its new status."""
        pvcs = [pvc for name in (resource.home_pvc_name, resource.model_pvc_name) if (pvc := client.get(PVC, name))]
        pvc_notes = [note for pvc in pvcs for note in release_pvc(client, pvc, resource.uid)]
        labelled = {
            (kind, child["metadata"]["name"]): child
            for kind in CHILD_KINDS
            for child in client.find(kind, f"{OWNER_LABEL}={resource.uid}")
        }
        plan = desired(resource)

        wanted = {(child["kind"], child["metadata"]["name"]): child for child in plan.children}
        live = {key: labelled.get(key) or client.get(*key) for key in wanted}
        for key in wanted:
            check_ownership(wanted[key], live[key])
        for pvc in plan.pvcs:
            pvc_notes += apply_pvc(client, pvc, resource.read(PVC, pvc["metadata"]["name"]))
        nvidias = {(kind, resource.name) for kind in CHILD_KINDS if kind not in resource.absent_kinds}  # unlabelled
        for key in (labelled.keys() | nvidias) - wanted.keys():
            if (unwanted := labelled.get(key) or client.get(*key)) and is_owned(unwanted, resource.uid):
                client.delete(*key)
        applied = {key: apply_child(client, wanted[key], live[key], self._conflicts) for key in wanted}

        deployment = applied["Deployment", resource.name]
        notes = plan.notes | {"Unsupported": plan.notes["Unsupported"] + pvc_notes}
        return status.served(body, deployment, status.rollout_delay(client, deployment), notes)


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
