import pytest

from tunewright.errors import SpecError
from tunewright.launch.kubernetes.client import ApiError, KubernetesClient, connect


def test_the_client_has_the_rights_of_its_kubeconfig(kubernetes, monkeypatch):
    kubernetes.kubectl("create", "serviceaccount", "nobody")
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig_of("default", "nobody")))
    with pytest.raises(ApiError, match="system:serviceaccount:default:nobody"):
        KubernetesClient(connect(), "default").find("Secret")


@pytest.mark.parametrize("text", [None, "", "users: [token: hidden", "- hidden"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(text, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(SpecError, match=str(tmp_path)) as refusal:
        connect()
    assert "hidden" not in str(refusal.value)
