"""The objects that a resource stands for. Nothing here touches the cluster."""

from dataclasses import dataclass

from tunewright.launch.kubernetes.settings import SERVER_RULES, Native
from tunewright.operator import network, notes, server, training, volumes
from tunewright.operator.inputs import Inputs, references
from tunewright.operator.objects import child
from tunewright.operator.spec import Resource


@dataclass(frozen=True)
class Desired:
    claims: list[Native]
    children: list[Native]  # in the order in which to apply them
    notes: dict[str, list[str]]  # by the type of their condition


def desired(resource: Resource, inputs: Inputs) -> Desired:
    """Raises `Fault` if something that the resource names is missing or unusable."""
    cluster, catalogue = training.cluster(resource, inputs), inputs.catalogue(resource)
    for reference in references([*cluster.env, *cluster.network_env]):
        inputs.fingerprint(*reference)  # or every job would wait for it
    files = {server.CLUSTER_FILE: cluster.model_dump_json(indent=2)}
    files |= {server.MODELS_FILE: catalogue[0]} if catalogue else {}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": resource.name}
    account = {"kind": "ServiceAccount", "name": resource.name, "namespace": resource.namespace}
    children = [
        child(resource, "ServiceAccount"),
        child(resource, "Role", rules=SERVER_RULES),
        child(resource, "RoleBinding", roleRef=role, subjects=[account]),
        child(resource, "ConfigMap", data=files),
        server.deployment(resource, inputs, files),
        *network.services(resource),
        network.ingress(resource),
        network.route(resource),
        server.autoscaler(resource, inputs),
        network.monitor(resource),
    ]
    return Desired(
        claims=volumes.claims(resource, inputs),
        children=[one for one in children if one and one["kind"] not in inputs.absent_kinds],
        notes={
            "OpenAccess": list(notes.open_access(resource)),
            "Substituted": list(notes.substitutions(resource, inputs)),
            "Unsupported": list(notes.unsupported(resource, inputs)),
        },
    )
