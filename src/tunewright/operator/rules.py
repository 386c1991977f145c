"""The operator's rights."""

from tunewright.launch.kubernetes.settings import SERVER_RULES, Native


def _rule(group: str, resources: str, verbs: str) -> Native:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


_MANAGE = "get list create patch delete"

# Kubernetes lets nobody grant more than they have, so the server's are among them.
OPERATOR_RULES = [
    _rule("apps.nvidia.com", "nemocustomizers", "get list watch"),
    _rule("apps.nvidia.com", "nemocustomizers/status", "patch"),
    _rule("apps.tunewright", "customizers", "get list watch"),
    _rule("apps.tunewright", "customizers/status", "patch"),
    _rule("", "secrets", "get"),
    _rule("", "pods", "list"),
    _rule("", "events", "get create patch"),
    _rule("", "persistentvolumeclaims", "get create patch delete"),  # the last, only to remove a claim's owner
    _rule("", "serviceaccounts configmaps services", _MANAGE),
    _rule("rbac.authorization.k8s.io", "roles rolebindings", _MANAGE),
    _rule("apps", "deployments", _MANAGE),
    _rule("autoscaling", "horizontalpodautoscalers", _MANAGE),
    _rule("networking.k8s.io", "ingresses", _MANAGE),
    _rule("gateway.networking.k8s.io", "httproutes", _MANAGE),
    _rule("monitoring.coreos.com", "servicemonitors", _MANAGE),
    *SERVER_RULES,
]
