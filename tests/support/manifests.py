"""NVIDIA's sample manifests, and the objects that the operator makes of a resource."""

import base64
import copy
import functools

import yaml

from tunewright.operator.desired import desired
from tunewright.operator.resource import Customizer, OwnImage

from support.outside import ROOT, shared

CHART, IMAGE = ROOT / "deploy/chart", "registry.test/tunewright:1"
RELEASES = ("25.04", "25.06", "latest")
NAME, DATABASE_SECRET = "nemocustomizer-sample", "customizer-pg-existing-secret"


def documents(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


@functools.cache
def _sample(release):
    paths = sorted(shared(f"reference/kubernetes/samples/{release}").glob("*.yaml"))
    return [document for path in paths for document in documents(path.read_text())]


def sample(release="25.04", **changes):
    """The resource, with these changes merged into its spec, and then its ConfigMaps."""
    resource, *others = copy.deepcopy(_sample(release))
    return [resource | {"spec": merged(resource["spec"], changes)}, *others]


def merged(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: value for key in old | new if (value := merged(old.get(key), new.get(key, old.get(key)))) is not None}


def secret(name=DATABASE_SECRET, **values):
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


def plan(resource, *others):
    """What the pure function makes of these, were they in a cluster."""

    def stored(body):
        return body | {"metadata": {"uid": "0", "namespace": "nemo"} | body["metadata"]}

    found = {(one["kind"], one["metadata"]["name"]): stored(one) for one in others}
    return desired(Customizer(stored(resource), OwnImage(IMAGE), lambda *key: found.get(key), []))


def of_kind(objects, kind):
    return next((one for one in objects if one["kind"] == kind), None)


def container(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def everything():
    """Changes that give a sample every field that it lacks and that takes effect."""
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"near": "this"}}}
    node = {"weight": 1, "preference": {"matchExpressions": [{"key": "fast", "operator": "Exists"}]}}

    def placement(mark):
        return {
            "nodeSelector": {"pool": mark},
            "tolerations": [{"key": mark, "operator": "Exists"}],
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [node]}},
            "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]},
            "resources": {"limits": {"memory": "2048Mi", "cpu": 2}},
        }

    token = {"name": "TUNEWRIGHT_TOKEN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "token"}}}
    cpu = {"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 70}}}
    hpa = {"minReplicas": 2, "maxReplicas": 3, "metrics": [cpu], "behavior": {"scaleUp": {"selectPolicy": "Min"}}}
    rule = {"ingressClassName": "nginx", "host": "tune.example.test", "paths": [{"path": "/v1", "pathType": "Prefix"}]}
    monitor = {"additionalLabels": {"m": "1"}, "annotations": {"m": "2"}, "interval": "9s", "scrapeTimeout": "8s"}
    volume = {"volumeAccessMode": "ReadWriteMany", "storageClass": "nfs", "subPath": "sub", "annotations": {"v": "1"}}
    return placement("server") | {
        "env": [token],
        "args": ["--keep-days", "7"],
        "labels": {"team": "finance"},
        "annotations": {"note": "ours"},
        "userID": 1234,
        "groupID": 5678,
        "scale": {"enabled": True, "hpa": hpa, "annotations": {"s": "1"}},
        "metrics": {"enabled": True, "serviceMonitor": monitor},
        "expose": {
            "service": {"name": "tuner", "type": "NodePort", "labels": {"l": "1"}, "annotations": {"a": "1"}},
            "ingress": {"enabled": True, "annotations": {"i": "1"}, "spec": rule},
        },
        "wandb": {"secretName": "keys", "entity": "acme", "projectName": "tuning"},
        "otel": {"disableLogging": True, "excludedUrls": ["x"], "exporterConfig": {"tracesExporter": "console"}},
        "modelDownloadJobs": {"hfSecret": {"name": "keys", "key": "hub"}},
        "trainingConfig": placement("jobs") | {"sharedMemorySizeLimit": "2Gi", "modelPVC": volume},
    }


SECRETS = (secret(password="hidden-1"), secret("keys", token="hidden-2", apiKey="hidden-3", hub="hidden-4"))
