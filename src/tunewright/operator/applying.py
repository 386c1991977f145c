"""Making a resource's children what they should be, with no write where they are so already."""

import time
from collections import defaultdict, deque
from typing import Any

from lightkube import ApiError

from tunewright.launch.kubernetes.client import MANAGER
from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.api import Api
from tunewright.operator.faults import Fault
from tunewright.operator.objects import digest, is_same_quantity

_APPLIED = "tunewright/applied"  # shows that a field has left the desired object
_FIXED = {"Deployment": ("spec", "selector"), "RoleBinding": ("roleRef", "name")}  # changed only by replacement
_MOST_DISPUTES, _DISPUTE_SECONDS = 3, 600


class Disputes:
    """An edit is undone. One that keeps coming back is another controller's, and is left alone for a while."""

    def __init__(self) -> None:
        self._times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_DISPUTES))

    def may_insist(self, uid: str) -> bool:
        times, now = self._times[uid], time.monotonic()
        if len(times) == _MOST_DISPUTES and now - times[0] < _DISPUTE_SECONDS:
            return False
        times.append(now)
        return True


def is_owned(live: Native, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in live["metadata"].get("ownerReferences", ()))


def check_ownership(wanted: Native, live: Native | None) -> None:
    if not live or is_owned(live, wanted["metadata"]["ownerReferences"][0]["uid"]):
        return
    owners = [f"{owner['kind']} {owner['name']}" for owner in live["metadata"].get("ownerReferences", ())]
    if not owners and _APPLIED in live["metadata"].get("annotations", {}):
        return  # ours, and orphaned
    whose = f"belongs to {owners[0]}" if owners else "was made by someone else"
    raise Fault("NameTaken", f"{_title(wanted)} {whose}, and is left alone. Delete it, or rename this resource.")


def apply(api: Api, wanted: Native, live: Native | None, disputes: Disputes) -> Native:
    kind, metadata = wanted["kind"], wanted["metadata"]
    annotations = metadata.get("annotations", {}) | {_APPLIED: digest(wanted)}
    wanted = wanted | {"metadata": metadata | {"annotations": annotations}}
    if live and kind in _FIXED and _fixed_part(kind, live) != _fixed_part(kind, wanted):
        api.delete(kind, metadata["name"])
        live = None
    if live is None:
        return api.apply(wanted)
    if editors := _editors(live):
        live = _take_fields(api, kind, live, editors)
    elif _holds(live, {key: value for key, value in wanted.items() if key not in ("apiVersion", "kind")}):
        return live
    try:
        return api.apply(wanted)
    except ApiError as error:
        clash = "Duplicate value" in str(error)  # an entry of a list was given another key, such as a port its number
        if not (clash or error.response.status_code == 409):
            raise
        if not disputes.may_insist(live["metadata"]["uid"]):
            remedy = "Stop that, or make the change in this resource."
            raise Fault("Contested", f"Something else keeps changing {_title(wanted)}. {remedy} {error}") from None
    if clash:
        _take_fields(api, kind, live, {entry["manager"] for entry in _entries(live)})
    return api.apply(wanted, force=True)


def _editors(live: Native) -> set[str]:
    """Whose additions are removed: kubectl's, and everyone's in an object that NVIDIA's operator left behind."""
    managers = {entry["manager"] for entry in _entries(live)}
    if MANAGER not in managers:
        return managers
    return {name for name in managers if name.startswith("kubectl") and name != "kubectl-rollout"}


def _take_fields(api: Api, kind: str, live: Native, managers: set[str]) -> Native:
    """Server-side apply removes only the fields that its manager alone has set."""
    taken = [entry for entry in _entries(live) if entry["manager"] in {MANAGER, *managers}]
    fields: Native = {}
    for entry in taken:
        fields = _union(fields, entry["fieldsV1"])
    ours = taken[0] | {"manager": MANAGER, "operation": "Apply", "fieldsV1": fields}
    others = [entry for entry in live["metadata"]["managedFields"] if entry not in taken]
    return api.amend(kind, live, metadata={"managedFields": [ours, *others]})


def _entries(live: Native) -> list[Native]:
    return [entry for entry in live["metadata"].get("managedFields", ()) if not entry.get("subresource")]


def _union(first: Native, second: Native) -> Native:
    return {key: _union(first.get(key, {}), second.get(key, {})) for key in first | second}


def _holds(live: Any, wanted: Any) -> bool:
    """Defaults and others' additions may be there too. A wrong no only costs an apply that changes nothing."""
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(_holds(live.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(live, list) and len(live) == len(wanted) and all(map(_holds, live, wanted))
    return live == wanted or (live is None and not wanted) or is_same_quantity(live, wanted)


def _fixed_part(kind: str, body: Native) -> Any:
    outer, inner = _FIXED[kind]
    return body[outer][inner]


def _title(body: Native) -> str:
    return f"{body['kind']} {body['metadata']['name']}"
