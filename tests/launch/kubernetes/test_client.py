from contextlib import closing

import httpx2
import pytest

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.client import ApiError, KubernetesClient, connect

from support.namespace import Namespace


def test_the_client_has_the_rights_of_its_kubeconfig(kubernetes, monkeypatch):
    kubernetes.kubectl("create", "serviceaccount", "nobody")
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig_of("default", "nobody")))
    with pytest.raises(ApiError, match="system:serviceaccount:default:nobody"):
        KubernetesClient(connect(), "default").find("Secret")


def test_a_watch_yields_what_exists_and_then_each_change(kubernetes):
    cluster, data = Namespace(kubernetes), {"text": "a\u0085b\u2028c"}  # line breaks to Python, but not to JSON
    cluster.create("ConfigMap", {"metadata": {"name": "old"}})
    with closing(cluster.watch("ConfigMap")) as watch:
        assert next(watch)["metadata"]["name"] == "old"
        cluster.create("ConfigMap", {"metadata": {"name": "new"}, "data": data})
        assert next(watch)["data"] == data


def test_an_error_in_a_watch_is_raised():
    def answer(request):
        if "watch" not in request.url.params:
            return httpx2.Response(200, json={"items": [], "metadata": {"resourceVersion": "7"}})
        assert request.url.params["resourceVersion"] == "7"
        return httpx2.Response(200, text='{"type": "ERROR", "object": {"code": 504, "message": "Timeout"}}\n')

    http = httpx2.Client(base_url="http://127.0.0.1", transport=httpx2.MockTransport(answer))
    with pytest.raises(ApiError, match="Timeout"):
        list(KubernetesClient(http, None).watch("Pod"))


@pytest.mark.parametrize("text", [None, "", "users: [token: hidden", "- hidden"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(text, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(SpecError, match=str(tmp_path)) as refusal:
        connect()
    assert "hidden" not in str(refusal.value)
