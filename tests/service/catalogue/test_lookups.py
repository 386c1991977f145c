"""What jobs and inference ask of the catalogue."""

import shutil

import pytest
from pydantic import TypeAdapter

from tunewright.service.api import Invalid, NotFound
from tunewright.service.catalogue.schemas import GivenConfig

from support.service import serving

OPTION = {"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1, "micro_batch_size": 1}


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory, new_database, tiny_models):
    with serving(tmp_path_factory.mktemp("home"), database=new_database(), models=tiny_models) as client:
        yield client.services.catalogue


def whole(target):
    return TypeAdapter(GivenConfig).validate_python(
        {"target": target, "max_seq_length": 9, "training_options": [OPTION]}
    )


def test_a_local_target_is_ready_at_once(catalogue, checkpoint):
    config, target = catalogue.config("test/tiny")
    assert (config.target, len(config.training_options), target.status) == ("test/tiny", 12, "ready")
    assert catalogue.folder("test/tiny-vl") == checkpoint("vision")
    with pytest.raises(NotFound, match="no config test/other"):
        catalogue.config("test/other")


def test_a_whole_config_obeys_the_rules_of_a_request(catalogue, checkpoint):
    assert catalogue.config(whole("test/tiny"))[0].max_seq_length == 9
    assert catalogue.config(whole(catalogue.target("test/tiny").json_body()))[1] == catalogue.target("test/tiny")
    with pytest.raises(Invalid, match="model_path"):
        catalogue.config(whole({"num_parameters": 1, "precision": "bf16", "model_path": str(checkpoint("llama"))}))


def test_an_adapter_gets_its_own_target_among_those_of_one_base_model(tmp_path, tiny_models, checkpoint):
    tuned = shutil.copytree(checkpoint("llama"), tmp_path / "models/my/tuned")
    target = {"namespace": "my", "name": "tuned", "base_model": "test/tiny", "num_parameters": 1, "precision": "bf16"}
    adapter = {"name": "adapter", "base_model": "test/tiny", "peft": {"finetuning_type": "lora"}}
    adapter["artifact"] = {"files_url": "hf://my/adapter", "status": "upload_completed"}
    with serving(tmp_path, models=tiny_models) as api:
        assert api.post("/v1/customization/targets", json=target).json()["status"] == "ready"
        api.services.data_store.publish(checkpoint("llama"), "hf://my/adapter")
        for fields, base in [({}, checkpoint("llama")), ({"target": "my/tuned"}, tuned)]:
            api.services.entity_store.register(adapter | {"custom_fields": fields})
            assert api.services.model_resolver.find("adapter").base == base
