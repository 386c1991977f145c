"""The resource's sections on how the server is reached, scaled and watched."""

from typing import Literal

from pydantic import Field

from tunewright.launch.kubernetes.settings import Native
from tunewright.operator.fields import Labels, Name, Port, Section

Exporter = Literal["otlp", "console", "none"]


class Service(Section):
    name: str | None = None
    """A second name, beside the resource's."""
    type: str | None = None
    port: Port = 8000
    labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)
    grpc_port: Port | None = None
    """Unsupported."""
    metrics_port: Port | None = None
    """Unsupported: /metrics is on the API's port."""


class IngressPath(Section):
    path: str = "/"
    path_type: str = "Prefix"


class IngressRule(Section):
    ingress_class_name: str
    host: str | None = None
    paths: list[IngressPath] = Field(default_factory=list)


class Ingress(Section):
    enabled: bool = False
    annotations: Labels = Field(default_factory=dict)
    spec: IngressRule | None = None


class RouterIngress(Section):
    ingress_class: Name
    tls_secret_name: str | None = None


class Gateway(Section):
    name: Name
    namespace: Name
    http_routes_enabled: bool = True
    grpc_routes_enabled: bool = False
    """Unsupported."""
    backend_ref: Native | None = None
    """Where the route leads, if not to the server's Service."""


class Router(Section):
    host_domain_name: str | None = None
    """The host is NAME.NAMESPACE. followed by this."""
    annotations: Labels = Field(default_factory=dict)
    ingress: RouterIngress | None = None
    """Makes an Ingress."""
    gateway: Gateway | None = None
    """Makes an HTTPRoute on this Gateway."""
    epp_config: Native | None = None
    """Unsupported."""


class Expose(Section):
    service: Service = Service()
    ingress: Ingress = Ingress()
    """An Ingress with a host and paths of your choice. Not together with router.ingress."""
    router: Router = Router()


class Autoscaler(Section):
    min_replicas: int = Field(1, ge=1)
    max_replicas: int
    metrics: list[Native] = Field(default_factory=list)
    behavior: Native | None = None


class Scale(Section):
    enabled: bool = False
    annotations: Labels = Field(default_factory=dict)
    hpa: Autoscaler | None = None


class Monitor(Section):
    additional_labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)
    interval: str | None = None
    scrape_timeout: str | None = None


class Metrics(Section):
    enabled: bool = False
    service_monitor: Monitor = Monitor()


class Exporters(Section):
    traces_exporter: Exporter = "otlp"
    metrics_exporter: Exporter = "otlp"
    logs_exporter: Exporter = "otlp"


class Otel(Section):
    enabled: bool = False
    exporter_otlp_endpoint: str | None = None
    exporter_config: Exporters | None = None
    excluded_urls: list[str] = Field(default=["health"])
    """Patterns of paths that get no span."""
    disable_logging: bool = False
    """Do not export the server's log."""
    log_level: Literal["INFO", "DEBUG"] = "INFO"
    """DEBUG is unsupported."""
