"""The Helm chart's generated files: the CRDs, and the RBAC rules of the operator and the server.

`python -m tunewright.operator.chart deploy/chart` writes them.
"""

import json
import sys
from pathlib import Path

import yaml

from tunewright.launch.kubernetes.client import RESOURCES
from tunewright.launch.kubernetes.settings import SERVER_RULES, Manifest
from tunewright.operator.spec import KINDS, OWN_CRD_STATUS, CustomizerSpec

_HEADER = "# Written by `python -m tunewright.operator.chart deploy/chart`. Do not edit.\n"
_SCHEMA_KEYWORDS = ("description", "type", "enum", "pattern", "minLength", "minimum", "maximum", "required")
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_KEEP_UNKNOWN = {"x-kubernetes-preserve-unknown-fields": True}
_CONDITION = dict.fromkeys(("type", "status", "reason", "message", "lastTransitionTime"), _TEXT)
_STATUS = {
    "state": _TEXT | {"description": "Ready, NotReady or Failed."},
    "availableReplicas": _NUMBER,
    **{key: _TEXT | {"default": value} for key, value in OWN_CRD_STATUS.items()},
    "conditions": {
        "type": "array",
        "items": {"type": "object", "properties": _CONDITION | {"observedGeneration": _NUMBER}},
    },
}


def generated() -> dict[str, str]:
    """Return the text of each file, by its path in the chart."""
    files = {f"crds/{kind.lower()}s.yaml": crd(kind) for kind in KINDS}
    files["rules.yaml"] = {"operator": _operator_rules(), "server": SERVER_RULES}
    unshared = json.loads(json.dumps(files))  # or YAML would have anchors
    return {
        name: _HEADER + yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=120)
        for name, content in unshared.items()
    }


def _operator_rules() -> list[Manifest]:
    """Return the operator's rights. They include the server's, since nobody may grant more than they have."""

    def rule(group: str, resources: str, verbs: str = "get list create patch delete") -> Manifest:
        return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}

    return [
        rule("apps.nvidia.com", "nemocustomizers", "get list watch"),
        rule("apps.nvidia.com", "nemocustomizers/status", "patch"),
        rule("apps.tunewright", "customizers", "get list watch"),
        rule("apps.tunewright", "customizers/status", "patch"),
        rule("", "secrets", "get"),
        rule("", "pods", "list"),
        rule("", "events", "get create patch"),
        rule("", "persistentvolumeclaims", "get create patch delete"),  # removing an owner needs delete
        rule("", "serviceaccounts configmaps services"),
        rule("rbac.authorization.k8s.io", "roles rolebindings"),
        rule("apps", "deployments"),
        rule("autoscaling", "horizontalpodautoscalers"),
        rule("networking.k8s.io", "ingresses"),
        rule("gateway.networking.k8s.io", "httproutes"),
        rule("monitoring.coreos.com", "servicemonitors"),
        *SERVER_RULES,
    ]


def crd(kind: str) -> Manifest:
    """Return the CustomResourceDefinition of one of the operator's kinds.

    It keeps unknown fields. Otherwise kubectl would refuse one without the nearest name, and other clients drop it.
    """
    api_version, plural = RESOURCES[kind]
    group, version_name = api_version.split("/")
    schema = CustomizerSpec.model_json_schema()
    status = {"type": "object", "default": {}, "properties": _STATUS}
    parts = {"spec": _structural(schema, schema["$defs"]), "status": status}
    version = {
        "name": version_name,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": "Status", "type": "string", "jsonPath": ".status.state"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        "schema": {"openAPIV3Schema": {"type": "object", **_KEEP_UNKNOWN, "properties": parts}},
    }
    names = {"kind": kind, "singular": kind.lower(), "plural": plural}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [version]},
    }


def _structural(schema: Manifest, definitions: Manifest) -> Manifest:
    """Rewrite a JSON schema without references and unions, as Kubernetes requires. The operator applies defaults."""
    described = {key: schema[key] for key in _SCHEMA_KEYWORDS if key in schema}
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]], definitions) | described
    if choices := [one for one in schema.get("anyOf", ()) if one.get("type") != "null"]:
        only = _structural(choices[0], definitions) if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
        return only | described
    if "properties" in schema:
        fields = {name: _structural(field, definitions) for name, field in schema["properties"].items()}
        return described | _KEEP_UNKNOWN | {"properties": fields}
    if "items" in schema:
        return described | {"items": _structural(schema["items"], definitions)}
    if (values := schema.get("additionalProperties")) is True:
        return described | _KEEP_UNKNOWN
    return described | ({"additionalProperties": values} if values else {})


if __name__ == "__main__":
    for name, text in generated().items():
        Path(sys.argv[1], name).write_text(text)
