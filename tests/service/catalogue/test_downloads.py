"""Getting targets' files, from a hub on loopback and from the Data Store."""

import json
import shutil
import threading
from collections import Counter

import huggingface_hub
import pytest
import yaml

from tunewright.errors import ModelError
from tunewright.service.api import Unavailable
from tunewright.service.catalogue import catalogue as catalogue_module
from tunewright.service.catalogue.catalogue import Downloads

from support import hub_server
from support.cluster import wait_for
from support.outside import SMOL_LM, shared
from support.service import served, serving

TARGETS, HUB = "/v1/customization/targets", "https://huggingface.co"
NEW = {"num_parameters": 1, "precision": "bf16", "name": "new", "namespace": "my"}
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


@pytest.fixture
def model(tmp_path, checkpoint):
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    (folder / "original").mkdir()
    for name in ("pytorch_model.bin", "training_args.pkl", "original/params.json"):
        (folder / name).write_text("unwanted")
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, model):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with hub_server.serving(monkeypatch, tmp_path / "cache", {"org/model": model}) as hub:
        yield hub


@pytest.fixture
def models(tmp_path):
    def write(access=None, **fields):
        target = {"model_uri": "hf://org/model", "hf_endpoint": HUB} | fields
        section = {"targets": {"my/model": target}, "hfTargetDownload": access or {}}
        (tmp_path / "models.yaml").write_text(yaml.safe_dump({"customizationTargets": section}))
        return tmp_path / "models.yaml"

    return write


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


def reaches(api, status, name="my/model"):
    def get():
        return api.get(f"{TARGETS}/{name}").json()

    wait_for(lambda: get()["status"] in (status, "failed"), pause=0.02)
    target = get()
    assert target["status"] == status, target
    return target


def wait_until_here(api, name):
    wait_for(lambda: api.services.catalogue.folder(name), pause=0.02)
    return api.services.catalogue.folder(name)


def listed(api):
    return {f"{one['namespace']}/{one['name']}" for one in api.get("/v1/models").json()["data"]}


def fetched(hub):
    return Counter(path.rpartition("/")[2] for verb, path in hub.requests if verb == "GET" and "/resolve/" in path)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def wanted(model):
    return {f.name: f.read_bytes() for f in model.iterdir() if f.is_file() and f.suffix not in (".bin", ".pkl")}


def hold(hub, file):
    """The first request for the file's content waits for the second event."""
    asked, go = threading.Event(), threading.Event()

    def before(request):
        if request.command == "GET" and request.path.endswith(file) and not asked.is_set():
            asked.set()
            go.wait(120)

    hub.before = before
    return asked, go


def test_the_built_in_model_is_downloaded_listed_and_deleted(home, hub, model):
    hub.repositories[SMOL_LM] = model
    with serving(home) as api:
        reaches(api, "ready", SMOL_LM)
        assert contents(api.services.catalogue.folder(SMOL_LM)) == wanted(model)
        assert all(SMOL_LM in path for _, path in hub.requests)
        (api.services.catalogue.folder(SMOL_LM) / SHARDS[0]).unlink()
        api.services.catalogue.changed()
        assert contents(wait_until_here(api, SMOL_LM)) == wanted(model)
        wait_for(lambda: listed(api) == {SMOL_LM}, pause=0.02)
        api.delete(f"{TARGETS}/{SMOL_LM}")
        wait_for(lambda: not listed(api) and not any((home / "models/.downloads").iterdir()), pause=0.02)
        with pytest.raises(ModelError, match="is gone"):
            api.services.catalogue.folder(SMOL_LM)


def test_nvidias_catalogue_downloads_the_equivalents_of_its_enabled_models(home, hub, model):
    hub.repositories |= {"meta-llama/Llama-3.2-1B-Instruct": model, "meta-llama/Llama-3.1-8B-Instruct": model}
    with serving(home, models=shared("reference/kubernetes/samples/latest/nemocustomizer_config.yaml")) as api:
        wait_for(lambda: listed(api) == {"meta/llama-3.2-1b-instruct", "meta/llama-3.1-8b-instruct"}, pause=0.02)
        config, target = api.services.catalogue.config("meta/llama-3.2-1b-instruct")
        assert (config.name, target.name) == ("llama-3.2-1b-instruct@v1.0.0+A100", "llama-3.2-1b-instruct@2.0")
        assert api.get(TARGETS, params={"filter[status]": "created"}).json()["pagination"]["total_results"] == 9


def test_a_killed_download_is_finished_by_another_server(home, hub, model, models, new_database, tmp_path):
    (asked, go), database = hold(hub, SHARDS[1]), new_database()
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "TUNEWRIGHT_DATABASE": database or ""}
    with served(home, "--models", models(), **variables) as first:
        assert asked.wait(120)
        with serving(home, models=models(), database=database) as second:
            assert "GB is here" in reaches(second, "downloading")["status_detail"]
            assert second.services.catalogue.folder("my/model") is None
            first.process.kill()
            first.process.wait()
            go.set()
            second.services.catalogue.changed()
            reaches(second, "ready")
            assert contents(second.services.catalogue.folder("my/model")) == wanted(model)
    with serving(home, models=models(), database=database) as third:
        assert third.get(f"{TARGETS}/my/model").json()["status"] == "ready"
    assert fetched(hub) == Counter([*wanted(model), SHARDS[1]])


def test_disabling_stops_a_download_and_enabling_goes_on(home, hub, model, models):
    asked, go = hold(hub, SHARDS[0])
    with serving(home, models=models()) as api:
        assert asked.wait(120)
        assert api.patch(f"{TARGETS}/my/model", json={"enabled": False}).json()["status"] == "cancelled"
        go.set()
        wait_for(lambda: "download" not in {thread.name for thread in threading.enumerate()}, pause=0.02)
        assert SHARDS[1] not in fetched(hub)
        with pytest.raises(ModelError, match="is disabled"):
            api.services.catalogue.folder("my/model")
        api.patch(f"{TARGETS}/my/model", json={"enabled": True})
        reaches(api, "ready")
    assert fetched(hub) == Counter(list(wanted(model)))


def test_a_gated_model_shows_the_remedy_and_never_the_token(home, hub, models, monkeypatch, caplog):
    hub.gated["org/model"] = "hf_secret"
    with serving(home, models=models()) as api:
        assert "HF_TOKEN" in reaches(api, "failed")["status_detail"]
        with pytest.raises(ModelError, match="is gated"):
            api.services.catalogue.folder("my/model")
        for token in ("hf_secret_but_wrong", "hf_secret\x0b_unsendable"):
            monkeypatch.setenv("HF_TOKEN", token)
            assert api.patch(f"{TARGETS}/my/model", json={"enabled": True}).json()["status"] == "pending"
            assert "secret" not in str(reaches(api, "failed"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with serving(home, models=models()) as api:
        reaches(api, "ready")
    assert "is gated" in caplog.text and "secret" not in caplog.text


def test_a_silent_hub_is_named_and_the_token_is_not_blamed(home, hub, models, monkeypatch):
    mended = threading.Event()
    hub_server.without_pauses(monkeypatch)
    hub.before = lambda request: "/tree/" in request.path and mended.wait(120)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with serving(home, models=models()) as api:
        detail = reaches(api, "failed")["status_detail"]
    mended.set()
    assert "timed out" in detail and "HF_TOKEN" not in detail


def test_filled_folders_need_no_hub_and_are_never_deleted(home, hub, model, models):
    cached = huggingface_hub.snapshot_download("org/model")
    hub.requests.clear()
    filled = shutil.copytree(model, home / "models/by-hand")
    with serving(home, models=models()) as api:
        api.post(TARGETS, json=NEW | {"model_uri": "ngc://nvidia/nemo/phi-4:1.0", "model_path": "by-hand"})
        for name, folder in {"my/model": cached, "my/new": filled}.items():
            reaches(api, "ready", name)
            assert api.services.catalogue.folder(name).samefile(folder)
            api.delete(f"{TARGETS}/{name}")
        Downloads(api.services.catalogue, api.services.data_store).remove_leftovers()
    assert not hub.requests and wanted(filled) == wanted(type(filled)(cached)) == wanted(model)


def test_a_download_waits_for_room_on_the_disk(home, hub, models, monkeypatch):
    usage, free = shutil.disk_usage, [1000]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=free[0]))
    monkeypatch.setattr(catalogue_module, "_PAUSE_SECONDS", 0)
    with serving(home, models=models()) as api:
        wait_for(lambda: "GB free" in api.get(f"{TARGETS}/my/model").text, pause=0.02)
        assert not fetched(hub)
        free[0] = 10**9
        reaches(api, "ready")


def test_a_folder_that_goes_and_returns(home, model, models):
    with serving(home, models=models(model_uri="model", hf_endpoint=None)) as api:
        (model / SHARDS[2]).rename(model / "aside")
        with pytest.raises(ModelError, match=f"lacks '{SHARDS[2]}'"):
            api.services.catalogue.folder("my/model")
        api.services.catalogue.changed()
        reaches(api, "failed")
        (model / "aside").rename(model / SHARDS[2])
        api.services.catalogue.changed()
        wait_for(lambda: api.get(f"{TARGETS}/my/model").json()["status"] == "ready", pause=0.02)


def test_requests_reach_only_the_hubs_and_organisations_allowed(home, hub, models, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"{hub.url}/the-usual-hub")
    tokens = set()
    hub.before = lambda request: tokens.add(request.headers["Authorization"])
    file = models({"enabled": True, "allowedHfOrgs": ["org"]}, hf_endpoint=hub.url, enabled=False)
    with serving(home, models=file) as api:
        for cause, uri, endpoint in [("allowedHfOrgs", "other/model", hub.url), ("must be", "org/model", api.url)]:
            assert cause in api.post(TARGETS, json=NEW | {"model_uri": f"hf://{uri}", "hf_endpoint": endpoint}).text
        api.post(TARGETS, json=NEW | {"model_uri": "hf://org/model"})
        assert "Data Store" in reaches(api, "failed", "my/new")["status_detail"] and not hub.requests
        api.patch(f"{TARGETS}/my/new", json={"hf_endpoint": hub.url})
        reaches(api, "ready", "my/new")
    assert tokens == {None}


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("other formats are never loaded", lambda model: [(model / shard).unlink() for shard in SHARDS]),
        ("holds an adapter", lambda model: (model / "adapter_config.json").write_text("{}")),
        ("DeciLM", lambda model: (model / "config.json").write_text('{"model_type": "nemotron-nas"}')),
        (
            "It has transformers_weights",
            lambda model: (model / "config.json").write_text('{"transformers_weights": "a"}'),
        ),
        ("Its config.json is not valid JSON", lambda model: (model / "config.json").write_text("[")),
    ],
)
def test_an_unusable_model_fails_before_its_weights_are_downloaded(home, hub, model, models, cause, spoil):
    spoil(model)
    with serving(home, models=models()) as api:
        assert cause in reaches(api, "failed")["status_detail"]
    assert not fetched(hub).keys() & {*SHARDS, "pytorch_model.bin"}


def test_a_jobs_output_becomes_a_target(home, model, no_models, new_database):
    output = {"namespace": "my", "name": "out@cust-1", "description": "The job's"}
    with serving(home, models=no_models, database=new_database()) as api:
        api.services.data_store.publish(model, "hf://my/out@cust-1")
        api.services.entity_store.register(output)
        api.post(TARGETS, json=NEW | {"model_uri": "hf://my/out@cust-1", "base_model": "my/out@cust-1"})
        reaches(api, "ready", "my/new")
        assert contents(api.services.catalogue.folder("my/new")) == wanted(model)
        api.post(TARGETS, json=NEW | {"name": "twin", "model_uri": "hf://my/out@cust-1", "base_model": "my/out@cust-1"})
        wait_for(lambda: listed(api) == {"my/out@cust-1", "my/twin"}, pause=0.02)
        for name in ("twin", "new"):
            api.delete(f"{TARGETS}/my/{name}")
        wait_for(lambda: listed(api) == {"my/out@cust-1"}, pause=0.02)
        assert api.services.entity_store.model("my/out@cust-1")["description"] == "The job's"
        assert api.get("/v1/hf/my/out/resolve/cust-1/pytorch_model.bin").text == "unwanted"


def test_an_index_cannot_lead_outside(home, model, no_models):
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": str(model / SHARDS[0])}}))
    with serving(home, models=no_models) as api:
        api.services.data_store.publish(model, "hf://my/out")
        api.post(TARGETS, json=NEW | {"model_uri": "hf://my/out"})
        assert "lacks" in reaches(api, "failed", "my/new")["status_detail"]


def test_stores_that_are_away_are_asked_again(home, model, no_models, monkeypatch):
    refused = threading.Event()

    def away(*arguments):
        refused.set()
        raise Unavailable("The store is away.")

    monkeypatch.setattr(catalogue_module, "_PAUSE_SECONDS", 0)
    with serving(home, models=no_models) as api:
        store, entities, catalogue = api.services.data_store, api.services.entity_store, api.services.catalogue
        store.publish(model, "hf://my/out")
        store.pin = entities.register = away
        api.post(TARGETS, json=NEW | {"model_uri": "hf://my/out"})
        wait_for(lambda: "is away" in api.get(f"{TARGETS}/my/new").text, pause=0.02)
        assert catalogue.folder("my/new") is None
        del store.pin
        catalogue.changed()
        reaches(api, "ready", "my/new")
        refused.clear()
        catalogue.changed()
        assert refused.wait(60) and not listed(api)
        del entities.register
        catalogue.changed()
        wait_for(lambda: listed(api) == {"my/new"}, pause=0.02)
