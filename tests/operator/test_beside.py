"""Sharing a cluster with NVIDIA's operator."""

from datetime import timedelta

from tunewright.operator import operate, reconciling, watching
from tunewright.operator.api import Api
from tunewright.operator.images import OwnImage

from support.manifests import CHART, IMAGE, NAME, sample, secret
from support.namespace import Namespace


def test_nvidias_operator_is_given_time_to_claim_a_new_resource(kubernetes, monkeypatch):
    cluster, objects = Namespace(kubernetes), [*sample(), secret(password="hidden")]
    cluster.apply(*(one | {"metadata": one["metadata"] | {"namespace": cluster.name}} for one in objects))
    api, reconciler = Api(kubernetes.client, cluster.name), reconciling.Reconciler(kubernetes.client, OwnImage(IMAGE))

    def made_after(grace):
        monkeypatch.setattr(reconciling, "_GRACE", grace)
        assert reconciler.reconcile("NemoCustomizer", cluster.name, NAME)
        home, status = api.get("PersistentVolumeClaim", f"{NAME}-home"), api.get("NemoCustomizer", NAME).get("status")
        return {bool(one) for one in (home, status, api.get("Deployment", NAME))}

    assert made_after(timedelta(hours=1)) == {False}
    assert made_after(timedelta(0)) == {True}
    api.delete("NemoCustomizer", NAME)


def test_it_can_watch_its_own_kind_alone(kubernetes, monkeypatch):
    kubernetes.kubectl("apply", "--filename", CHART / "crds/customizers.yaml")
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    watched = []

    async def stop_at_once(**_):
        pass

    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    monkeypatch.setattr(watching, "_work", lambda *_: None)
    monkeypatch.setattr(watching.kopf, "operator", stop_at_once)
    monkeypatch.setattr(watching.kopf.on, "event", lambda kind, **_: lambda _: watched.append(kind))
    operate(own_kind_only=True)
    assert watched == ["Customizer"]
