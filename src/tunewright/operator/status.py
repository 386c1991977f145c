"""A resource's status and events. The conditions Ready and Failed read as those of NVIDIA's operator do."""

from collections.abc import Iterator
from datetime import UTC, datetime

from tunewright.launch.kubernetes.client import FIELD_MANAGER, KubernetesClient, conditions
from tunewright.launch.kubernetes.settings import Manifest
from tunewright.operator.manifests import digest

_MAX_MESSAGE_LENGTH, _MAX_EVENT_LENGTH = 16_000, 1000
# The conditions that carry notes, each with its reason when it has none.
_NOTE_CONDITIONS = {
    "NeedsHubToken": "NoneMissing",
    "OpenAccess": "TokenRequired",
    "Substituted": "AsWritten",
    "Unsupported": "AllInEffect",
}


def served(body: Manifest, deployment: Manifest, delay: str | None, notes: dict[str, list[str]]) -> Manifest:
    """Return the status of a resource whose objects were applied. `delay` is what its rollout is waiting for."""
    state = "NotReady" if delay else "Ready"
    message = delay or f'deployment "{deployment["metadata"]["name"]}" successfully rolled out'
    found = [_condition(body, "Ready", not delay, state, message), _condition(body, "Failed", False, "Ready", "")]
    available = deployment.get("status", {}).get("availableReplicas", 0)
    return {"state": state, "availableReplicas": available, "conditions": [*found, *_notes(body, notes)]}


def failed(body: Manifest, reason: str, message: str, notes: dict[str, list[str]]) -> Manifest:
    """Return the status of a resource that cannot be served. Other notes stay, as its server may still be running."""
    found = [_condition(body, "Ready", False, "Failed", message), _condition(body, "Failed", True, reason, message)]
    return {"state": "Failed", "conditions": [*found, *_notes(body, notes)]}


def _notes(body: Manifest, notes: dict[str, list[str]]) -> Iterator[Manifest]:
    for type_, otherwise in _NOTE_CONDITIONS.items():
        if (sentences := notes.get(type_)) is not None:
            yield _condition(body, type_, bool(sentences), type_ if sentences else otherwise, " ".join(sentences))
        elif old := _by_type(body).get(type_):
            yield old


def write(client: KubernetesClient, body: Manifest, status: Manifest) -> None:
    """Write a status that has changed. Its events go first, so that an operator killed in between loses none."""
    if all(body.get("status", {}).get(key) == value for key, value in status.items()):
        return
    before = _by_type(body)
    for condition in status["conditions"]:
        type_, reason, message = condition["type"], condition["reason"], condition["message"]
        if message and message != before.get(type_, {}).get("message") and reason != "Failed":
            warning = type_ not in ("Ready", "Substituted")
            emit_event(client, body, reason, message, warning, occasion=body["metadata"]["resourceVersion"])
    client.update(body["kind"], body, status=status)


def emit_event(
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


def rollout_delay(client: KubernetesClient, deployment: Manifest) -> str | None:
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
