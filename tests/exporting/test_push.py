"""`export --push`, with the hub's real client and a hub on loopback."""

import json

import huggingface_hub
import pytest
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.errors import RunError, SpecError

from support import hub_server, tiny
from support.cards import read_card

TOKEN = "hf_secret_of_the_test"


@pytest.fixture(scope="module")
def run(checkpoint, text_file, tmp_path_factory):
    spec = tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=2", "data.system=net cash")
    return tunewright.train(spec.updated("data.user_template=in {Body}"), tmp_path_factory.mktemp("run"))


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoint):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    with hub_server.serving(monkeypatch, tmp_path / "cache", {"maker/base": checkpoint("moe")}) as server:
        server.token = TOKEN
        yield server


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_pushed_model_is_private_and_answers_as_its_run_does(run, hub, tmp_path):
    words = [
        "export",
        run.path,
        "--to",
        "merged",
        "--out",
        tmp_path / "out",
        "--push",
        "tuned",
        "--model",
        "maker/base",
    ]
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)

    assert json.loads(result.stdout)["url"] == f"{hub.url}/me/tuned" and hub.private == {"me/tuned"}
    assert contents(hub.repositories["me/tuned"]) == contents(tmp_path / "out") and hub.large
    assert huggingface_hub.ModelCard.load("me/tuned").data.base_model == "maker/base"
    pushed, trained = (tunewright.ask(model, "revenue rose by", max_new_tokens=6) for model in ("me/tuned", run))
    assert pushed.tokens == trained.tokens and pushed.logprobs == pytest.approx(trained.logprobs, abs=1e-3)


def test_only_public_pushes_to_a_public_repository(run, hub, tmp_path):
    report = tunewright.export(run, tmp_path / "first", to="peft", push="team/open", public=True)
    assert not hub.private and "adapter_model.safetensors" in contents(hub.repositories["team/open"])
    assert "base_model" not in read_card(hub.repositories["team/open"])[0] and "local path" in report.notes[-1]

    with pytest.raises(SpecError, match=r"team/open is public.*--public"):
        tunewright.export(run, tmp_path / "second", to="peft", push="team/open")
    hub.private.add("team/open")
    with pytest.raises(SpecError, match="team/open is private"):
        tunewright.export(run, tmp_path / "second", to="peft", push="team/open", public=True)
    assert not (tmp_path / "second").exists()


def test_an_export_replaces_its_own_kind_but_is_not_mixed_with_another(run, hub, tmp_path):
    for name in ("first", "second"):
        tunewright.export(run, tmp_path / name, to="peft", push="team/tuned")
    with pytest.raises(RunError, match=r"holds .*adapter_config.json.* from another model"):
        tunewright.export(run, tmp_path / "merged", to="merged", push="team/tuned")
    assert contents(hub.repositories["team/tuned"]) == contents(tmp_path / "second")


def test_a_bad_name_or_token_is_refused_before_any_work(run, hub, tmp_path):
    with pytest.raises(SpecError, match="OWNER/NAME"):
        tunewright.export(run, tmp_path / "out", to="merged", push="a/b/c")
    hub.token = "another"
    with pytest.raises(RunError, match="hf auth login") as error:
        tunewright.export(run, tmp_path / "out", to="merged", push="team/tuned")
    assert TOKEN not in str(error.value) and not (tmp_path / "out").exists()


def test_a_failed_upload_keeps_the_export(run, hub, tmp_path):
    hub.failing.add("team/tuned")
    with pytest.raises(RunError, match=f"The export is complete.*hf upload team/tuned {tmp_path}/out --private"):
        tunewright.export(run, tmp_path / "out", to="peft", push="team/tuned")
    assert "adapter_model.safetensors" in contents(tmp_path / "out")
