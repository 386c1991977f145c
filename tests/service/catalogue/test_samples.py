"""NVIDIA's sample catalogues: each is read as it is, and each of its training options is planned."""

import json

import pytest

from tunewright import Spec, plan_training
from tunewright.service.catalogue import storage
from tunewright.service.catalogue.catalogue import BUILT_IN
from tunewright.service.catalogue.schemas import read_catalogue
from tunewright.service.jobs.schemas import DatasetParameters, Hyperparameters
from tunewright.service.jobs.submissions import translate

from support.outside import shared

SAMPLES = {"25.04": (8, 8), "25.06": (11, 22), "latest": (11, 22)}  # targets and configs


def llama(width, inner, layers, heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    usual = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": heads, "num_key_value_heads": 8}
    return sizes | usual | others


# The 49B's layers: heads in a group (None: no attention), the MLP's multiplier, and how many are so.
SEARCHED = [(8, 5.25, 48), (8, 2.625, 1), (None, 5.25, 1), (None, 3.28125, 1), (None, 2.625, 5)]
SEARCHED += [(None, 1.3125, 10), (None, 1.0, 8), (None, 0.5, 6)]
BLOCKS = [{"attention": {"n_heads_in_group": g}, "ffn": {"ffn_mult": m}} for g, m, n in SEARCHED for _ in range(n)]
# By a part of the hub's name: the model's sizes, and its published number of parameters.
MODELS = {
    "embed-1b": (llama(2048, 8192, 16, 32, tie_word_embeddings=True, model_type="llama_bidirec"), 1_235_814_400),
    "-1B": (llama(2048, 8192, 16, 32, tie_word_embeddings=True), 1_235_814_400),
    "-3B": (llama(3072, 8192, 28, 24, tie_word_embeddings=True), 3_212_749_824),
    "-8B": (llama(4096, 14336, 32, 32), 8_030_261_248),
    "-70B": (llama(8192, 28672, 80, 64), 70_553_706_496),
    "-49B": (llama(8192, None, 80, 64, model_type="nemotron-nas", block_configs=BLOCKS), 49_867_145_216),
    "phi-4": (llama(5120, 17920, 40, 40, model_type="phi3", vocab_size=100352, num_key_value_heads=10), 14_659_507_200),
}


def sample(release):
    return read_catalogue(shared(f"reference/kubernetes/samples/{release}/nemocustomizer_config.yaml").read_bytes())


def plan(config, option, model, teacher, card):
    distillation = {"teacher": "a/teacher"} if option.training_type == "distillation" else None
    given = Hyperparameters(
        **option.model_dump(include={"training_type", "finetuning_type"}), distillation=distillation
    )
    plain = config.model_copy(update={"training_precision": None, "chat_prompt_template": None})
    settings = translate(given.resolved(), DatasetParameters(), plain)
    layout = {"parallel.tp": option.tensor_parallel_size, "parallel.pp": option.pipeline_parallel_size}
    layout = {key: size for key, size in layout.items() if size > 1}
    paths = {"model.path": str(model), "distill.teacher": str(teacher) if distillation else ""}
    return plan_training(
        Spec().updated(settings, layout, {k: v for k, v in paths.items() if v}), f"{option.gpus}x{card}"
    )


@pytest.mark.parametrize("release", SAMPLES)
def test_every_option_fits_its_gpus(release, tmp_path):
    """With every row at the full length, and an 8B teacher."""
    declared = sample(release)
    assert (len(declared.targets), len(declared.configs), declared.ignored) == (*SAMPLES[release], [])
    for name, (sizes, _) in MODELS.items():
        (tmp_path / name).write_text(json.dumps(sizes))
    equivalents = {target.full_name: storage.ngc_equivalent(target.model_uri) for target in declared.targets}
    for config in declared.configs:
        model = next(name for name in MODELS if name in equivalents[config.target])
        for option in config.training_options:
            answer = plan(config, option, tmp_path / model, tmp_path / "-8B", "L40" if "L40" in config.name else "A100")
            assert answer.fits, f"{config.name}, {option.types}: {answer.reason}"
            assert (answer.parameters, answer.storage, answer.streamed_layers) == (MODELS[model][1], "bf16", 0)
            is_llama = MODELS[model][0]["model_type"] == "llama"
            assert option.tensor_parallel_size in (1, answer.parallel["tp"]) or not is_llama, config.name
            assert any("not trained" in note for note in answer.notes) == (model == "-49B")


def test_the_built_in_nemotrons_fit_their_gpus():
    configs = {
        "Nano-30B": "nemotron-3-nano-30b-a3b.json",
        "Lightning": "nemotron-3.5-lightning-30b-a3b.json",
        "3-Super": "nemotron-3-super-120b-a12b.json",
        "Super-VL": "nemotron-3.5-super-vl-120b-a12b.reconstructed.json",
    }
    declared = read_catalogue(BUILT_IN.read_bytes())
    assert [target.name for target in declared.targets if target.enabled] == ["SmolLM2-135M-Instruct"]
    assert not declared.ignored
    targets = {target.full_name: target for target in declared.targets}
    for part, file in configs.items():
        (config,) = (config for config in declared.configs if part in config.name)
        for option in config.training_options:
            answer = plan(config, option, shared(f"reference/configs/{file}"), None, "H100")
            assert answer.fits, f"{config.name}, {option.types}: {answer.reason}"
            if option.training_type == "sft":  # DPO leaves out an MTP block
                assert answer.parameters == targets[config.target].num_parameters
