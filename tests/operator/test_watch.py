"""Which resources the operator watches, how its watch recovers, and how it shares a cluster with NVIDIA's operator."""

import os
import queue
import signal
import socket
import threading
from datetime import timedelta

import httpx2
import pytest

from tunewright.errors import SpecError
from tunewright.launch.kubernetes import client
from tunewright.launch.kubernetes.settings import PVC
from tunewright.operator import controller, operate
from tunewright.operator.resource import OwnImage

from support.kubernetes import eventually
from support.manifests import CHART, IMAGE, NAME, sample, secret
from support.namespace import Namespace


def test_nvidias_operator_is_given_time_to_claim_a_new_resource_whose_status_does_not_wait(kubernetes, monkeypatch):
    cluster, reconciler = Namespace(kubernetes), controller.Reconciler(kubernetes.http, OwnImage(IMAGE))
    cluster.kubectl_apply(*sample(), secret(password="hidden"))

    def made_after(grace):
        monkeypatch.setattr(controller, "_GRACE", grace)
        assert reconciler.reconcile("NemoCustomizer", cluster.name, NAME)
        return {bool(one) for one in (cluster.get(PVC, f"{NAME}-home"), cluster.get("Deployment", NAME))}

    def said():
        return {one["type"]: one["message"] for one in cluster.get("NemoCustomizer", NAME)["status"]["conditions"]}

    def claim(finalizers):
        cluster.patch(cluster.path("NemoCustomizer", NAME), {"metadata": {"finalizers": finalizers}})

    assert made_after(timedelta(hours=1)) == {False}
    assert "create secret generic hf-token" in said()["NeedsHubToken"] and "in case NVIDIA's" in said()["Ready"]
    claim([controller.NVIDIAS_FINALIZER])
    assert made_after(timedelta(0)) == {False} and said().keys() == {"Ready", "Failed"}
    claim(None)
    assert made_after(timedelta(0)) == {True}
    cluster.delete("NemoCustomizer", NAME)


def test_it_can_watch_its_own_kind_alone_until_sigterm(kubernetes, monkeypatch):
    kubernetes.kubectl("apply", "--filename", CHART / "crds/customizers.yaml")
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    watched, handler = [], signal.getsignal(signal.SIGTERM)

    def terminate(*_):
        eventually(lambda: watched)
        os.kill(os.getpid(), signal.SIGTERM)
        eventually(lambda: False, 10)

    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    monkeypatch.setattr(controller, "_watch", lambda _, kind, *rest: watched.append(kind))
    monkeypatch.setattr(controller, "_reconcile_forever", terminate)
    operate(own_kind_only=True)
    assert watched == ["Customizer"]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_watch_that_fails_or_ends_is_started_again(kubernetes, monkeypatch, caplog):
    cluster, changed, stopped = Namespace(kubernetes), queue.SimpleQueue(), threading.Event()
    cluster.create("ConfigMap", {"metadata": {"name": "one"}})
    stream, failures = kubernetes.http.stream, [httpx2.ReadTimeout("silence")]

    def fail_once(*arguments, **options):
        if failures:
            raise failures.pop()
        return stream(*arguments, **options)

    monkeypatch.setattr(kubernetes.http, "stream", fail_once)
    monkeypatch.setattr(client, "_WATCH_SECONDS", 1)
    monkeypatch.setattr(controller, "_RESYNC_SECONDS", 0.1)
    thread = threading.Thread(target=controller._watch, args=(cluster, "ConfigMap", changed, stopped), daemon=True)
    thread.start()
    try:
        assert [changed.get(timeout=60) for _ in range(3)] == [("ConfigMap", cluster.name, "one")] * 3
    finally:
        stopped.set()
        thread.join(60)
    assert not thread.is_alive()
    assert [one.message for one in caplog.records if one.name == "tunewright"] == [
        "The watch of ConfigMap will be retried: silence"
    ]


def test_an_api_server_that_is_away_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr(controller, "connect", lambda: httpx2.Client(base_url=url, trust_env=False))
        with pytest.raises(SpecError, match=f"Cannot list the resources at {url}.*refused"):
            operate()
