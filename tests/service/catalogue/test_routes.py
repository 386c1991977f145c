"""Targets and configs through NVIDIA's strict SDK, on both databases."""

import shutil
import uuid

import pytest

from support.service import serving

TARGETS, CONFIGS = "/v1/customization/targets", "/v1/customization/configs"
TARGET = {"num_parameters": 5, "precision": "bf16", "model_path": "filled"}
LORA = {"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1, "micro_batch_size": 1}
FULL = LORA | {"finetuning_type": "all_weights"}
DISTIL = FULL | {"training_type": "distillation"}
CONFIG = {"max_seq_length": 64, "training_options": [LORA, FULL]}


@pytest.fixture(scope="module")
def api(tmp_path_factory, new_database, no_models, checkpoint):
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(checkpoint("llama"), home / "models" / "filled")
    with serving(home, database=new_database(), models=no_models) as client:
        client.home = home
        yield client


@pytest.fixture
def space():
    return uuid.uuid4().hex


def make(api, route, body):
    reply = api.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_targets_life(api, sdk, space):
    targets, name = sdk(api.url).customization.targets, "llama-3.2@2.0"
    made = targets.create(name=name, namespace=space, description="First", **TARGET)
    assert (made.status, made.enabled, made.base_model) == ("ready", True, f"{space}/{name}")
    assert made.id.startswith("customization_target-") and not {"source", "download"} & set(made.to_dict())
    changed = targets.update(name, namespace=space, enabled=False, base_model="meta/llama", num_parameters=7 * 10**10)
    assert (changed.id, changed.description, changed.created_at) == (made.id, "First", made.created_at)
    assert changed.updated_at > made.updated_at and targets.retrieve(name, namespace=space).num_parameters == 7e10
    found = targets.list(filter={"base_model": "meta/llama", "enabled": False, "status": "ready"})
    assert [one.id for one in found] == [made.id]
    with pytest.raises(Exception, match=r"409.*already exists"):
        targets.create(name=name, namespace=space, **TARGET)
    targets.delete(name, namespace=space)
    with pytest.raises(Exception, match="404"):
        targets.retrieve(name, namespace=space)
    assert (api.home / "models/filled/model.safetensors").exists()


def test_no_reply_shows_a_targets_private_fields(api, space):
    name, query = {"name": "x", "namespace": space}, {"filter[namespace]": space}
    replies = []
    for route, body in ((TARGETS, TARGET), (CONFIGS, CONFIG | {"target": f"{space}/x"})):
        item = f"{route}/{space}/x"
        replies += [
            api.post(route, json=body | name),
            api.get(route, params=query),
            api.get(item),
            api.patch(item, json={}),
        ]
    for reply in replies:
        assert '"model_path"' in reply.text and '"source"' not in reply.text and '"download"' not in reply.text


def test_a_configs_life(api, sdk, space):
    configs, name = sdk(api.url).customization.configs, "llama@v1.0.0+A100"
    terms = [{"match_expressions": [{"key": "gpu", "operator": "In", "values": ["a100"]}]}]
    pod = {
        "annotations": {"a": "b"},
        "tolerations": [{"key": "gpu", "toleration_seconds": 5}],
        "node_affinity": {"required_during_scheduling_ignored_during_execution": {"node_selector_terms": terms}},
    }
    target = TARGET | {"name": "inner", "namespace": space}
    made = configs.create(name=name, namespace=space, target=target, pod_spec=pod, description="Kept", **CONFIG)
    assert (made.target.name, made.training_options[0].num_nodes) == ("inner", 1)
    assert made.pod_spec.model_dump(exclude_none=True) == pod
    configs.update(
        name,
        namespace=space,
        max_seq_length=128,
        pod_spec={"annotations": {"c": "d"}},
        training_options=[{"training_type": "sft", "finetuning_type": "lora", "num_gpus": 4}],
        remove_training_options=[{"training_type": "sft", "finetuning_type": "all_weights"}],
        add_training_options=[DISTIL],
    )
    now = configs.retrieve(name, namespace=space)
    assert [(one.training_type, one.num_gpus) for one in now.training_options] == [("sft", 4), ("distillation", 1)]
    assert now.pod_spec.model_dump(exclude_none=True) == pod | {"annotations": {"c": "d"}}
    assert (now.max_seq_length, now.description) == (128, "Kept")
    assert list(configs.list(filter={"target_name": f"{space}/inner"})) == [now]
    api.delete(f"{TARGETS}/{space}/inner")
    assert configs.retrieve(name, namespace=space).target == f"{space}/inner"
    configs.delete(name, namespace=space)
    assert api.get(f"{CONFIGS}/{space}/{name}").status_code == 404


def test_the_sdk_reads_every_page(api, sdk, space):
    for number in range(5):
        make(api, TARGETS, TARGET | {"namespace": space, "name": f"t{number}", "base_model": f"{space}/base"})
    found = sdk(api.url).customization.targets.list(
        page_size=2, sort="-created_at", filter={"base_model": f"{space}/base"}
    )
    assert [one.name for one in found] == ["t4", "t3", "t2", "t1", "t0"]


def test_configs_are_filtered_and_sorted_by_their_options_and_targets(api, space):
    for name, size, enabled, options in [
        ("b", 9, True, [LORA, DISTIL]),
        ("c", 7e10, True, [FULL]),
        ("a", 10, False, [LORA]),
    ]:
        target = TARGET | {"name": f"t{name}", "namespace": space, "num_parameters": size, "enabled": enabled}
        make(api, CONFIGS, CONFIG | {"name": name, "namespace": space, "target": target, "training_options": options})

    def names(sort="created_at", **filters):
        query = {f"filter[{key}]": value for key, value in {"namespace": space, **filters}.items()}
        page = api.get(CONFIGS, params=query | {"sort": sort}).json()
        assert page["pagination"]["total_results"] == len(page["data"])
        return "".join(one["name"] for one in page["data"])

    assert (names(), names("name"), names("num_parameters"), names("-target_enabled")) == ("bca", "abc", "bac", "cba")
    assert (names(finetuning_type="all_weights"), names(training_type="distillation")) == ("bc", "b")
    assert names(training_type="sft", finetuning_type="all_weights") == "c"
    assert (names(target_enabled="false"), names(enabled="true"), names(target_name="tc")) == ("a", "bc", "c")
    assert (names(target_base_model=f"{space}/tb"), names(name=f"{space}/a"), names(name="%")) == ("b", "a", "")


def test_a_bad_patch_changes_nothing(api, space):
    before = make(api, CONFIGS, CONFIG | {"name": "c", "namespace": space, "target": TARGET})
    for cause, change in {
        "add_training_options": {"training_options": [DISTIL]},
        "two training options": {"add_training_options": [LORA]},
        "at least 1 item": {"remove_training_options": [LORA, FULL]},
        "must divide": {"training_options": [LORA | {"tensor_parallel_size": 2}]},
        "data_parallel_size must be 1": {"training_options": [LORA | {"data_parallel_size": 2}]},
        "max_seq_length": {"max_seq_length": None},
    }.items():
        reply = api.patch(f"{CONFIGS}/{space}/c", json=change | {"description": "New"})
        assert reply.status_code == 422 and cause in reply.text
    assert api.get(f"{CONFIGS}/{space}/c").json() == before


def test_a_patch_warns_of_what_it_did_not_do(api, space):
    make(api, CONFIGS, CONFIG | {"name": "c", "namespace": space, "target": TARGET | {"enabled": False}})
    reply = api.patch(f"{CONFIGS}/{space}/c", json={"name": "d", "remove_training_options": [DISTIL]}).json()
    assert reply["name"] == "c"
    assert all(part in reply["warning_message"] for part in ("not change name", "no training option", "disabled"))


def test_a_target_that_a_job_needs_keeps_its_files(api, space, monkeypatch):
    make(api, TARGETS, TARGET | {"name": "t", "namespace": space})
    monkeypatch.setattr(api.services.catalogue, "in_use", lambda connection, name: name == f"{space}/t")
    route = f"{TARGETS}/{space}/t"
    assert api.delete(route).status_code == api.patch(route, json={"model_uri": "hf://a/b"}).status_code == 409
    assert "They go on" in api.patch(route, json={"enabled": False}).json()["warning_message"]
    assert api.services.catalogue.folder(f"{space}/t") == api.home / "models/filled"


def test_a_request_names_no_folder_and_no_address(api, space, checkpoint):
    outside = str(checkpoint("llama"))
    make(api, TARGETS, TARGET | {"name": "t", "namespace": space})
    for cause, fields in [
        *[("models folder", {"model_path": path}) for path in (outside, "../models/filled", "~", ".downloads/x")],
        *[("may name a folder", {"model_uri": uri}) for uri in (outside, f"file://{outside}", api.url, "hf://a/../b")],
        ("may not download", {"model_uri": "hf://a/b", "hf_endpoint": api.url}),
        ("hf_endpoint", {"hf_endpoint": api.url.replace("//", "//me:secret@")}),
        ("overrides are not supported", {"tokenizer": {"type": outside}}),
        ("No Hugging Face equivalent", {"model_uri": "ngc://nvidia/nemo/other:1", "model_path": "empty"}),
        ("is not a folder", {"model_path": "empty"}),
    ]:
        for reply in (
            api.post(TARGETS, json=TARGET | fields),
            api.patch(f"{TARGETS}/{space}/t", json=fields),
            api.post(CONFIGS, json=CONFIG | {"target": TARGET | fields}),
        ):
            assert reply.status_code == 422 and cause in reply.text and "secret" not in reply.text, fields
