"""The resource's status and events. The conditions Ready and Failed read as NVIDIA's do."""

from datetime import UTC, datetime

from tunewright.launch.kubernetes.client import MANAGER
from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.api import Api
from tunewright.operator.faults import Fault
from tunewright.operator.objects import digest

_LONGEST_MESSAGE, _LONGEST_EVENT = 16_000, 1000
_NOTHING_TO_SAY = {"OpenAccess": "TokenRequired", "Substituted": "AsWritten", "Unsupported": "AllInEffect"}


def failed(body: Native, fault: Fault) -> Native:
    """The notes stay, since the server that they describe may still be running."""
    notes = [one for one in _conditions(body).values() if one["type"] in _NOTHING_TO_SAY]
    ready = _condition(body, "Ready", False, "Failed", str(fault))
    return {
        "state": "Failed",
        "conditions": [ready, _condition(body, "Failed", True, fault.reason, str(fault)), *notes],
    }


def served(body: Native, deployment: Native, waiting: str | None, notes: dict[str, list[str]]) -> Native:
    state = "NotReady" if waiting else "Ready"
    message = waiting or f'deployment "{deployment["metadata"]["name"]}" successfully rolled out'
    conditions = [
        _condition(body, "Ready", not waiting, state, message),
        _condition(body, "Failed", False, "Ready", ""),
    ]
    for kind, said in notes.items():
        conditions.append(_condition(body, kind, bool(said), kind if said else _NOTHING_TO_SAY[kind], " ".join(said)))
    available = deployment.get("status", {}).get("availableReplicas", 0)
    return {"state": state, "availableReplicas": available, "conditions": conditions}


def record(api: Api, body: Native, status: Native) -> None:
    """Events go first, so that an operator that is killed between the two loses none."""
    if all(body.get("status", {}).get(key) == value for key, value in status.items()):
        return
    before = _conditions(body)
    for one in status["conditions"]:
        is_news = one["message"] and one["message"] != before.get(one["type"], {}).get("message")
        if is_news and one["reason"] != "Failed":
            warning = one["type"] not in ("Ready", "Substituted")
            announce(api, body, one["reason"], one["message"], warning, occasion=body["metadata"]["resourceVersion"])
    api.amend(body["kind"], body, status=status)


def announce(api: Api, body: Native, reason: str, message: str, warning: bool, occasion: str = "") -> None:
    """Once for each occasion, and again if the event has expired."""
    subject = {key: body["metadata"][key] for key in ("name", "namespace", "uid")}
    name = f"{subject['name'][:200].rstrip('.-')}.{digest([subject, reason, message, occasion])}"
    if api.get("Event", name):
        return
    event = {
        "metadata": {"name": name, "namespace": subject["namespace"]},
        "involvedObject": subject | {"apiVersion": body["apiVersion"], "kind": body["kind"]},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": _cut(message, _LONGEST_EVENT),
        "source": {"component": MANAGER},
    }
    api.apply({"apiVersion": "v1", "kind": "Event", "firstTimestamp": _now(), "lastTimestamp": _now(), **event})


def _conditions(body: Native) -> dict[str, Native]:
    return {one["type"]: one for one in body.get("status", {}).get("conditions", ())}


def _condition(body: Native, kind: str, holds: bool, reason: str, message: str) -> Native:
    old = _conditions(body).get(kind, {})
    return {
        "type": kind,
        "status": str(holds),
        "reason": reason,
        "message": _cut(message, _LONGEST_MESSAGE),
        "observedGeneration": body["metadata"]["generation"],
        "lastTransitionTime": old["lastTransitionTime"] if old.get("status") == str(holds) else _now(),
    }


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
