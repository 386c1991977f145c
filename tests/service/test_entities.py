import uuid
from datetime import timedelta, timezone

import openai
import pytest

from tunewright.service.api import NotFound

COMMON = {
    "description": "Déjà vu",
    "custom_fields": {"team": "risk"},
    "ownership": {"created_by": "ada", "access_policies": {"bob": "read"}},
}
LORA = {"finetuning_type": "lora", "lora": {"alpha": 16, "apply_lora_to_mlp": True, "apply_lora_to_output": False}}
OWN = {
    "projects": {},
    "datasets": {
        "project": "never-made",
        "files_url": "hf://datasets/a/b",
        "format": "jsonl",
        "hf_endpoint": "http://data-store.test/v1/hf",
        "limit": 5,
        "split": "train",
    },
    "models": {
        "project": "never-made",
        "base_model": "meta/llama",
        "spec": {"num_parameters": 120 * 10**9, "context_size": 4096, "num_virtual_tokens": 0, "is_chat": True},
        "artifact": {"files_url": "hf://a/b@1", "status": "upload_completed", "precision": "bf16-mixed"},
        "peft": LORA,
        "prompt": {"system_prompt": "Hi", "inference_params": {"stop": ["."]}, "reasoning_params": {"effort": "low"}},
        "api_endpoint": {"url": "http://nim.test", "model_id": "m", "format": "nim"},
        "guardrails": {"name": "rails", "files_url": "hf://a/rails"},
    },
}


@pytest.fixture
def space():
    return f"space-{uuid.uuid4().hex}"


def status_of(call, *arguments, **options):
    with pytest.raises(Exception, match="Error code") as raised:
        call(*arguments, **options)
    return raised.value.status_code


@pytest.mark.parametrize("kind", OWN)
def test_the_sdk_makes_reads_changes_and_deletes(api, sdk, space, kind):
    entities, fields, name = getattr(sdk(api.url), kind), COMMON | OWN[kind], "a.b@v1+A100"
    made = entities.create(name=name, namespace=space, **fields)
    assert {field: made.to_dict()[field] for field in fields} == fields
    assert status_of(entities.create, name=name, namespace=space, **fields) == 409
    assert entities.retrieve(name, namespace=space) == made
    assert list(entities.list(filter={"namespace": space})) == [made]

    reply = entities.update(name, namespace=space, description="New", extra_body={"ownership": None})
    changed = entities.retrieve(name, namespace=space)
    assert dict(reply)["description"] == "New"  # the SDK has no type for a project's reply
    expected = made.to_dict() | {"description": "New", "updated_at": changed.updated_at}
    del expected["ownership"]
    assert changed.to_dict() == expected
    assert changed.updated_at > made.updated_at

    assert entities.delete(name, namespace=space).deleted_at
    assert {
        status_of(call, name, namespace=space) for call in (entities.retrieve, entities.update, entities.delete)
    } == {404}
    unnamed = entities.create(**OWN[kind])
    assert (unnamed.namespace, unnamed.name.partition("-")[0]) == ("default", kind[:-1])


def test_the_sdk_manages_namespaces(api, sdk, space):
    namespaces = sdk(api.url).namespaces
    made = namespaces.create(id=space, project="p", **COMMON)
    assert made.to_dict().keys() == {"id", "project", "created_at", "updated_at", *COMMON}
    assert status_of(namespaces.create, id=space) == 409
    assert namespaces.create().id.startswith("namespace-")
    assert made in list(namespaces.list())
    assert [one["id"] for one in api.get(f"/v1/namespaces?filter[namespace]={space}").json()["data"]] == [space]
    assert namespaces.update(space, description="New").description == namespaces.retrieve(space).description == "New"
    assert namespaces.delete(space).id == space
    assert status_of(namespaces.retrieve, space) == 404


def test_models_are_filtered_sorted_and_paged(api, sdk, space):
    models = sdk(api.url).models
    first = models.create(name="b", namespace=space, base_model="meta/llama", peft=LORA, project="p")
    full = {"finetuning_type": "all_weights"}
    second = models.create(name="c", namespace=space, base_model={"namespace": "meta", "name": "llama"}, peft=full)
    models.create(name="a", namespace=space, base_model="meta/tiny-llama", prompt={"system_prompt": "Hi"})

    def names(sort="name", **filters):
        return "".join(
            model.name for model in models.list(filter={"namespace": space, **filters}, sort=sort, page_size=2)
        )

    assert [names(sort) for sort in ("name", "-name", "created_at", "-created_at")] == ["abc", "cba", "bca", "acb"]
    assert [names(peft=peft) for peft in (True, False, {"lora": True}, {"lora": False})] == ["bc", "a", "b", "ac"]
    assert [names(base_model=base) for base in ("meta/llama", {"name": "llama"}, "meta")] == ["bc", "bc", ""]
    assert (names(prompt=True), names(prompt=False), names(project="p")) == ("a", "bc", "b")
    elsewhere = (second.created_at + timedelta(hours=2)).replace(tzinfo=timezone(timedelta(hours=2)))
    assert names(created_at={"gte": elsewhere.isoformat()}) == "ac"
    assert names(created_at={"lte": first.created_at.isoformat()}) == "b"


@pytest.mark.parametrize("sdk", ["1.5.0"], indirect=True)
def test_searching_matches_parts_of_any_field(api, sdk, space):
    models = sdk(api.url).models
    models.create(name="Llama", namespace=space, peft=LORA, custom_fields={"a": {"b": "café", "n": 42}})
    models.create(name="gpt_2", namespace=space, description="100% sure", model_providers=["p"])
    last = models.create(name="phi", namespace=space, spec=OWN["models"]["spec"])

    def names(**search):
        found = models.list(search={"namespace": space, **search}, sort="created_at")
        return [model.name for model in found]

    for search in ({"name": "lla"}, {"peft": "lora"}, {"peft": {"finetuning_type": "lora"}}, {"custom_fields": "café"}):
        assert names(**search) == ["Llama"]
    assert names(custom_fields={"a": {"b": "fé", "n": 42}}) == ["Llama"]
    assert names(name="_") == names(description="%") == names(id=f"{space}/g") == ["gpt_2"]
    assert names(name=["LLAMA", "phi"]) == ["Llama", "phi"]
    assert names(spec={"is_chat": True}) == names(created_at={"start": last.created_at}) == ["phi"]
    assert len(names(updated_at={"end": last.updated_at.date().isoformat()})) == 3
    assert names(name="' OR 1=1 --") == names(name="lla", description="sure") == []
    repeated = api.get(f"/v1/models?search[namespace]={space}&search[name]=gpt&search[name]=phi")
    assert [model["name"] for model in repeated.json()["data"]] == ["phi", "gpt_2"]


def test_peft_types_and_custom_fields_are_stored_as_given(api, space):
    fields = {"namespace": space, "custom_fields": {"sizes": [1, None]}, "guardrails": {"custom_fields": {"on": True}}}
    for kind in ("lora_merged", "p_tuning"):
        made = api.post("/v1/models", json=fields | {"name": kind, "peft": {"finetuning_type": kind}}).json()
        assert (made["peft"]["finetuning_type"], made["custom_fields"]) == (kind, fields["custom_fields"])


def test_openai_s_client_sees_a_model_s_id_only_once_it_has_its_files(api, space):
    store, client = api.services.entity_store, openai.OpenAI(base_url=f"{api.url}/v1", api_key="any")
    name, seen = f"{space}/tuned@cust-1", []
    with pytest.raises(NotFound):
        store.model(name)
    for status in ("created", "upload_failed", "upload_completed", "upload_completed"):
        store.register({"namespace": space, "name": "tuned@cust-1", "artifact": {"files_url": "x", "status": status}})
        seen.append(store.model(name))
        assert (name in [model.id for model in client.models.list()]) == (status == "upload_completed")
    assert seen[0]["created_at"] == seen[2]["created_at"] and seen[2] == seen[3]
    newest = client.models.list().data[0]
    assert (newest.id, newest.object, newest.owned_by) == (name, "model", space)
    assert client.models.retrieve(name) == newest and isinstance(newest.created, int)


def test_an_endpoint_s_key_is_not_kept(api, space):
    endpoint = {"url": "http://nim.test", "model_id": "m", "api_key": "hidden-key"}
    replies = [
        api.post("/v1/models", json={"namespace": space, "name": "m", "api_endpoint": endpoint}),
        api.patch(f"/v1/models/{space}/m", json={"api_endpoint": endpoint}),
        api.post("/v1/models", json={"api_endpoint": endpoint | {"format": "?"}}),
    ]
    assert [(reply.status_code, "hidden-key" in reply.text) for reply in replies] == [(200, False)] * 2 + [(422, False)]
    assert api.get("/v1/models?search[api_endpoint]=hidden-key").json()["data"] == []


def test_bad_requests_name_their_field(api, space):
    api.post("/v1/datasets", json={"namespace": space, "name": "d", "files_url": "x"})
    for reply, field in [
        (api.post("/v1/datasets", json={}), "files_url"),
        (api.patch(f"/v1/datasets/{space}/d", json={"files_url": None}), "files_url"),
        (api.post("/v1/projects", json={"name": "a/b"}), "name"),
        (api.post("/v1/models", json={"artifact": {"files_url": "x", "status": "ready"}}), "status"),
        (api.post("/v1/models", json={"guardrails": {"data": {"models": []}}}), "data"),
        (api.get("/v1/models?filter[colour]=red"), "filter[colour]"),
        (api.get("/v1/models?search[colour]=red"), "search[colour]"),
        (api.get('/v1/models?search[custom_fields]["]=red'), 'search[custom_fields]["]'),
        (api.get("/v1/models?search[created_at]=2024"), "search[created_at]"),
        (api.get("/v1/models?search[created_at][end]=2024-13-01"), "search[created_at][end]"),
        (api.get("/v1/models?filter[created_at][gte]=0001-01-01T00:00:00%2B05:00"), "filter[created_at][gte]"),
    ]:
        assert (reply.status_code, reply.json()["detail"][0]["loc"][-1]) == (422, field)
