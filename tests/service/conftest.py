import pytest
import yaml

from support import clients
from support.postgres import postgres
from support.service import serving


@pytest.fixture(scope="session")
def postgres_server():
    with postgres() as server:
        yield server


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def new_database(request):
    """Each call gives a value for `Settings.database`. A test that uses this runs on both databases."""
    return request.getfixturevalue("postgres_server").new_database if request.param == "postgresql" else lambda: None


@pytest.fixture(scope="session")
def no_models(tmp_path_factory):
    """A catalogue that downloads nothing."""
    path = tmp_path_factory.mktemp("catalogue") / "models.yaml"
    path.write_text("models: {}\n")
    return path


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory, checkpoint):
    """A catalogue with `test/tiny` and `test/tiny-vl`, each both a target and a config with every option."""
    options = [
        {"training_type": training, "finetuning_type": finetuning, "num_gpus": 1}
        for training in ("sft", "dpo", "distillation", "grpo")
        for finetuning in ("lora", "lora_merged", "all_weights")
    ]
    common = {"num_parameters": 50_000, "max_seq_length": 512, "training_options": options}
    folders = {"test/tiny": checkpoint("llama"), "test/tiny-vl": checkpoint("vision")}
    path = tmp_path_factory.mktemp("catalogue") / "models.yaml"
    path.write_text(yaml.safe_dump({name: common | {"model_uri": str(folder)} for name, folder in folders.items()}))
    return path


@pytest.fixture(scope="module")
def api(tmp_path_factory, new_database, no_models):
    """A client of a server that the module's tests share."""
    with serving(tmp_path_factory.mktemp("home"), database=new_database(), models=no_models) as client:
        yield client


@pytest.fixture
def sdk():
    """`sdk(url)` is a strict client of NVIDIA's."""
    return clients.sdk()
