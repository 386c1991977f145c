"""Looking after claims. One is made if it is absent and grown if it is ours, and never deleted."""

from collections.abc import Iterator

from lightkube import ApiError
from lightkube.utils.quantity import parse_quantity

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.api import Api
from tunewright.operator.volumes import is_ours

CLAIM = "PersistentVolumeClaim"


def release(api: Api, live: Native, uid: str) -> Iterator[str]:
    """NVIDIA's operator makes a claim its resource's child, so that the two are deleted together."""
    owners = live["metadata"].get("ownerReferences", [])
    if (others := [owner for owner in owners if owner["uid"] != uid]) != owners:
        api.amend(CLAIM, live, metadata={"ownerReferences": others})
    for owner in others:
        name = live["metadata"]["name"]
        yield f"The claim {name} will be deleted with {owner['kind']} {owner['name']}: remove its ownerReferences."


def keep(api: Api, wanted: Native, live: Native | None) -> Iterator[str]:
    """Yields what cannot be as the resource asks."""
    if live is None:
        api.apply(wanted)
        return
    if not is_ours(live):
        return
    name, asked, has = live["metadata"]["name"], wanted["spec"], live["spec"]
    if fixed := [key for key in ("accessModes", "storageClassName") if key in asked and asked[key] != has.get(key)]:
        yield f"trainingConfig.modelPVC cannot change {' or '.join(fixed)} of the claim {name}, which exists."
    size, present = (spec["resources"]["requests"]["storage"] for spec in (asked, has))
    try:
        if (parse_quantity(size) or 0) > (parse_quantity(present) or 0):
            api.amend(CLAIM, live, spec={"resources": {"requests": {"storage": size}}})
    except (ApiError, ValueError):
        yield f"trainingConfig.modelPVC.size cannot grow the claim {name} from {present} to {size}."
