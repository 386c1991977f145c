"""The claims. They have no owner, so that models and results outlive the resource."""

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.faults import Fault
from tunewright.operator.inputs import Inputs
from tunewright.operator.objects import MADE_BY, given, is_same_quantity
from tunewright.operator.spec import Resource

_SIZE, _MODE = "50Gi", "ReadWriteOnce"


def claims(resource: Resource, inputs: Inputs) -> list[Native]:
    """The server has one of its own: if it held a ReadWriteOnce model volume, jobs could run only on its node."""
    if resource.spec.training_config.model_pvc.create:
        return [_claim(resource, resource.home_claim), _claim(resource, resource.model_claim)]
    if not inputs.claim(resource.model_claim):
        remedy = "Create it, or set trainingConfig.modelPVC.create."
        raise Fault("ClaimMissing", f"There is no PersistentVolumeClaim {resource.model_claim}. {remedy}")
    return [_claim(resource, resource.home_claim)]


def access_mode(resource: Resource, inputs: Inputs, name: str) -> str:
    """A claim that exists has the last word."""
    modes = (inputs.claim(name) or _claim(resource, name))["spec"]["accessModes"]
    return "ReadWriteMany" if "ReadWriteMany" in modes else modes[0]


def may_scale(resource: Resource, inputs: Inputs) -> bool:
    """All servers must share one home and one database."""
    return bool(resource.spec.database_config) and access_mode(resource, inputs, resource.home_claim) == "ReadWriteMany"


def is_ours(claim: Native) -> bool:
    return MADE_BY.items() <= claim["metadata"].get("labels", {}).items()


def unapplied(resource: Resource, inputs: Inputs) -> list[str]:
    """The fields of `modelPVC` that a claim of someone else's making does not meet."""
    asked, claim = resource.spec.training_config.model_pvc, inputs.claim(resource.model_claim)
    if not claim or is_ours(claim):
        return []
    has = claim["spec"]
    differs = {
        "storageClass": asked.storage_class and asked.storage_class != has.get("storageClassName"),
        "volumeAccessMode": asked.volume_access_mode and asked.volume_access_mode not in has["accessModes"],
        "size": asked.size and not is_same_quantity(asked.size, has["resources"]["requests"]["storage"]),
    }
    return [field for field, so in differs.items() if so]


def _claim(resource: Resource, name: str) -> Native:
    volume = resource.spec.training_config.model_pvc
    labels = resource.spec.labels | MADE_BY
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": given(name=name, namespace=resource.namespace, labels=labels, annotations=volume.annotations),
        "spec": given(
            accessModes=[volume.volume_access_mode or _MODE],
            storageClassName=volume.storage_class,
            resources={"requests": {"storage": volume.size or _SIZE}},
        ),
    }
