"""The CRDs, from the typed spec. NVIDIA's operator takes every NemoCustomizer, so the same spec has a second kind."""

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.spec import Spec

KINDS = {"NemoCustomizer": "apps.nvidia.com", "Customizer": "apps.tunewright"}
VERSION = "v1alpha1"

_KEPT = ("description", "type", "enum", "pattern", "minLength", "minimum", "maximum", "required")
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_CONDITION = dict.fromkeys(("type", "status", "reason", "message", "lastTransitionTime"), _TEXT)
_STATUS = {
    "state": _TEXT | {"description": "Ready, NotReady or Failed."},
    "availableReplicas": _NUMBER,
    "conditions": {
        "type": "array",
        "items": {"type": "object", "properties": _CONDITION | {"observedGeneration": _NUMBER}},
    },
}


def crd(kind: str) -> Native:
    schema, singular = Spec.model_json_schema(), kind.lower()
    parts = {"spec": _structural(schema, schema["$defs"]), "status": {"type": "object", "properties": _STATUS}}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": "Status", "type": "string", "jsonPath": ".status.state"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        "schema": {"openAPIV3Schema": {"type": "object", "properties": parts}},
    }
    names = {"kind": kind, "singular": singular, "plural": f"{singular}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{singular}s.{KINDS[kind]}"},
        "spec": {"group": KINDS[kind], "names": names, "scope": "Namespaced", "versions": [version]},
    }


def _structural(schema: Native, definitions: Native) -> Native:
    """Kubernetes takes no references and no unions. Defaults are left to the operator."""
    described = {key: schema[key] for key in _KEPT if key in schema}
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]], definitions) | described
    if choices := [one for one in schema.get("anyOf", ()) if one.get("type") != "null"]:
        only = _structural(choices[0], definitions) if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
        return only | described
    if "properties" in schema:
        return described | {"properties": {k: _structural(v, definitions) for k, v in schema["properties"].items()}}
    if "items" in schema:
        return described | {"items": _structural(schema["items"], definitions)}
    if (values := schema.get("additionalProperties")) is True:
        return described | {"x-kubernetes-preserve-unknown-fields": True}
    return described | ({"additionalProperties": values} if values else {})
