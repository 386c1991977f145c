"""The ways to the server, and the names that it must answer to."""

import re
from collections.abc import Iterator

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator import variables
from tunewright.operator.objects import OWNER, child, given, selector
from tunewright.operator.spec import Resource
from tunewright.operator.spec_exposure import IngressPath

PORT = "api"


def host_names(resource: Resource) -> list[str]:
    """A cluster's domain is not in its API, but shows in the addresses of the stores."""
    spec, namespace = resource.spec, resource.namespace
    addresses = [store.endpoint for store in (spec.datastore, spec.entitystore, spec.mlflow) if store]
    domains = ["cluster.local", *re.findall(r"\.svc\.([a-z0-9.-]*[a-z0-9])", " ".join(addresses))]
    endings = ["", f".{namespace}", f".{namespace}.svc", *(f".{namespace}.svc.{domain}" for domain in domains)]
    inside = [name + ending for name in resource.names for ending in endings]
    return list(dict.fromkeys(inside + [host for host in outer_hosts(resource) if host and "*" not in host]))


def outer_hosts(resource: Resource) -> Iterator[str]:
    """Of the Ingress and the route. An empty one stands for any name."""
    expose = resource.spec.expose
    if expose.ingress.enabled and expose.ingress.spec:
        yield expose.ingress.spec.host or ""
    if expose.router.ingress or (expose.router.gateway and expose.router.gateway.http_routes_enabled):
        yield from _router_hosts(resource) or [""]


def services(resource: Resource) -> Iterator[Native]:
    """A second name's is plain, and its port has another name, so there is one load balancer and one scrape."""
    asked = resource.spec.expose.service
    port = {"name": PORT, "port": asked.port, "targetPort": PORT, "protocol": "TCP"}
    spec = {"type": asked.type or "ClusterIP", "selector": selector(resource), "ports": [port]}
    yield child(resource, "Service", resource.name, asked.labels, asked.annotations, spec=spec)
    for name in resource.names[1:]:
        yield child(resource, "Service", name, spec=spec | {"type": "ClusterIP", "ports": [port | {"name": "http"}]})


def ingress(resource: Resource) -> Native | None:
    older, router, tls = resource.spec.expose.ingress, resource.spec.expose.router, None
    if router.ingress:
        hosts, paths, annotations, kind = _router_hosts(resource), [], router.annotations, router.ingress.ingress_class
        if secret := router.ingress.tls_secret_name:
            tls = [given(hosts=hosts, secretName=secret)]
    elif older.enabled and (rule := older.spec):
        hosts, paths, annotations, kind = [rule.host or ""], rule.paths, older.annotations, rule.ingress_class_name
    else:
        return None
    backend = {"service": {"name": resource.name, "port": {"name": PORT}}}
    routes = [{"path": one.path, "pathType": one.path_type, "backend": backend} for one in paths or [IngressPath()]]
    rules = [given(host=host, http={"paths": routes}) for host in hosts or [""]]
    spec = given(ingressClassName=kind, tls=tls, rules=rules)
    return child(resource, "Ingress", annotations=annotations, spec=spec)


def route(resource: Resource) -> Native | None:
    router = resource.spec.expose.router
    if not (router.gateway and router.gateway.http_routes_enabled):
        return None
    backend = router.gateway.backend_ref or {"name": resource.name, "port": resource.spec.expose.service.port}
    spec = given(
        parentRefs=[{"name": router.gateway.name, "namespace": router.gateway.namespace}],
        hostnames=_router_hosts(resource),
        rules=[{"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], "backendRefs": [backend]}],
    )
    return child(resource, "HTTPRoute", annotations=router.annotations, spec=spec)


def monitor(resource: Resource) -> Native | None:
    if not resource.spec.metrics.enabled:
        return None
    asked, secret = resource.spec.metrics.service_monitor, token_secret(resource)
    endpoint = given(
        port=PORT,
        path="/metrics",
        interval=asked.interval,
        scrapeTimeout=asked.scrape_timeout,
        authorization=secret and {"credentials": secret},
    )
    spec = {"selector": {"matchLabels": {OWNER: resource.metadata.uid}}, "endpoints": [endpoint]}
    return child(resource, "ServiceMonitor", labels=asked.additional_labels, annotations=asked.annotations, spec=spec)


def token_secret(resource: Resource) -> Native | None:
    return (variables.token(resource.spec) or {}).get("valueFrom", {}).get("secretKeyRef")


def _router_hosts(resource: Resource) -> list[str]:
    domain = resource.spec.expose.router.host_domain_name
    return [f"{name}.{resource.namespace}.{domain.rstrip('.')}" for name in resource.names if domain]
