import pytest

from tunewright import TunewrightError
from tunewright.service.server import Settings

from support.service import Client, served


def test_the_probes_answer(api):
    assert [api.get(f"/v1/health/{probe}").status_code for probe in ("live", "ready")] == [200, 200]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.rebound.example"}, 403),
        ({"host": "rebound.example@localhost"}, 403),
        ({"host": "192.0.2.1"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(api, headers, status):
    assert api.get("/v1/health/live", headers=headers).status_code == status


def test_another_address_needs_a_token_or_an_opt_out():
    with pytest.raises(TunewrightError, match=r"TUNEWRIGHT_TOKEN.*--no-auth"):
        Settings(host="0.0.0.0")
    assert "secret" not in repr(Settings(host="0.0.0.0", token="secret"))
    assert Settings(host="0.0.0.0", no_auth=True).no_auth


def test_the_command_asks_for_its_token(tmp_path, no_models):
    flags = ["--models", no_models, "--allow-host", "tuner.example"]
    with served(tmp_path / "home", *flags, TUNEWRIGHT_TOKEN="s3cret") as api:
        assert api.get("/v1/health/ready", headers={"host": "tuner.example"}).status_code == 200
        assert api.get("/openapi.json").status_code == 401
        assert api.get("/openapi.json", headers={"authorization": "Bearer s3cre"}).status_code == 401
        assert api.get("/openapi.json", headers={"authorization": "Bearer s3cret"}).status_code == 200
        with Client(api.url.replace("//", "//anyone:s3cret@")) as with_password:
            assert with_password.get("/openapi.json").status_code == 200
    assert "s3cret" not in api.log.read_text()
