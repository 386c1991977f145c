"""The real configs, built on the meta device."""

import json
import math

import pytest

from tunewright import Spec
from tunewright.benchmark.debug_model import LIGHTNING, LLAMA_8B, super_vl_config
from tunewright.config.hub import read_json
from tunewright.errors import ModelError
from tunewright.models import lora
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.registry import find_family, open_model

from support import tiny
from support.outside import shared

SUPER_VL = "nemotron-3.5-super-vl-120b-a12b.reconstructed"


def real(name):
    return NemotronHFamily(read_json(shared(f"reference/configs/{name}.json")))


@pytest.mark.parametrize(
    ("name", "count", "elements", "in_mtp", "in_experts"),
    [
        ("nemotron-h-56b", 701, 56_324_350_464, 0, 0),
        ("nemotron-3-nano-30b-a3b", 6_243, 31_577_940_288, 0, 29_374_808_064),
        ("nemotron-3.5-lightning-30b-a3b", 6_513, 32_913_266_240, 1_335_325_952, 29_374_808_064),
        ("nemotron-3-super-120b-a12b", 42_683, 123_611_033_088, 2_942_325_248, 112_742_891_520),
        (SUPER_VL, 43_079, 124_453_395_976, 2_942_325_248, 112_742_891_520),
        ("nemotron-3-ultra-550b-a55b", 51_023, 560_524_603_904, 11_215_610_368, 515_396_075_520),
    ],
)
def test_totals_equal_nvidias(name, count, elements, in_mtp, in_experts):
    model = NemotronH(real(name))
    sizes = {key: math.prod(info.shape) for key, info in model.hub_tensors().items()}
    assert all(parameter.is_meta for parameter in model.parameters())
    assert (len(sizes), sum(sizes.values())) == (count, elements)
    assert sum(size for key, size in sizes.items() if "mtp." in key) == in_mtp
    assert sum(size for key, size in sizes.items() if ".experts." in key and "mtp." not in key) == in_experts


def test_super_vl_has_the_hubs_names_shapes_and_bytes():
    layer, mtp, radio = "language_model.backbone.layers.", "language_model.mtp.layers.", "vision_model.radio_model."
    attention = {"q_proj": (4096, 4096), "k_proj": (256, 4096), "v_proj": (256, 4096), "o_proj": (4096, 4096)}
    moe = {"gate": (512, 4096), "fc1_latent_proj": (1024, 4096), "fc2_latent_proj": (4096, 1024)}
    moe |= {"shared_experts.up_proj": (5376, 4096), "shared_experts.down_proj": (4096, 5376)}
    moe |= {"experts.511.up_proj": (2688, 1024), "experts.0.down_proj": (1024, 2688)}
    mamba = {"in_proj": (18560, 4096), "out_proj": (4096, 8192), "conv1d": (10240, 1, 4), "norm": (8192,)}
    block = {"norm1": (1280,), "attn.qkv": (3840, 1280), "attn.proj": (1280, 1280), "mlp.fc1": (5120, 1280)}
    weights = {
        f"{layer}0.mixer.": mamba,
        f"{layer}7.mixer.": attention,
        f"{layer}87.mixer.": moe,
        f"{mtp}0.mixer.": attention,
        f"{mtp}1.mixer.": moe,
        mtp: {"0.enorm": (4096,), "0.hnorm": (4096,), "0.eh_proj": (4096, 8192), "1.final_layernorm": (4096,)},
        "language_model.": {
            "backbone.embeddings": (131072, 4096),
            "lm_head": (131072, 4096),
            "backbone.norm_f": (4096,),
        },
        f"{radio}model.blocks.31.": block,
        f"{radio}model.patch_generator.": {"embedder": (1280, 768), "video_embedder": (1280, 1536)},
        "mlp1.": {"0": (5120,), "1": (20480, 5120), "3": (4096, 20480)},
    }
    want = {f"{prefix}{name}.weight": shape for prefix, group in weights.items() for name, shape in group.items()}
    want |= {f"{layer}0.mixer.{name}": (128,) for name in ("A_log", "D", "dt_bias")}
    want |= {
        f"{layer}1.mixer.gate.e_score_correction_bias": (512,),
        f"{radio}model.patch_generator.pos_embed": (1, 16384, 1280),
        f"{radio}model.patch_generator.cls_token.token": (10, 1280),
        f"{radio}input_conditioner.norm_std": (3, 1, 1),
        "vision_model.summary_idxs": (2,),
        "vision_projector.vision_final_layernorm.bias": (1280,),
    }
    tensors = NemotronH(real(SUPER_VL)).hub_tensors()
    assert {name: tensors[name].shape for name in want} == want
    assert sum(info.nbytes for info in tensors.values()) == 248_906_833_960


def test_the_benchmarks_model_is_super_vl():
    ours, theirs = NemotronHFamily(super_vl_config()), real(SUPER_VL)
    assert NemotronH(ours).hub_tensors() == NemotronH(theirs).hub_tensors()
    assert ours.architecture.language.model_copy(update={"intermediate_size": 2688}) == theirs.architecture.language


def test_the_other_benchmarks_models_are_lightning_and_llama(tmp_path):
    ours, theirs = NemotronHFamily(LIGHTNING), real("nemotron-3.5-lightning-30b-a3b")
    assert ours.architecture.language.model_copy(update={"intermediate_size": 1856}) == theirs.architecture.language
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    tensors = open_model(tmp_path, Spec().updated("model.init=random"), tiny.CPU).source.tensors
    assert sum(math.prod(info.shape) for info in tensors.values()) == 8_030_261_248


@pytest.mark.parametrize(("name", "count"), [("llama-3.1-8b", 8_030_261_248), ("llama-3.1-70b", 70_553_706_496)])
def test_llama_is_built_by_transformers(tmp_path, name, count):
    (tmp_path / "config.json").write_bytes(shared(f"reference/configs/{name}.json").read_bytes())
    model = open_model(tmp_path, Spec().updated("model.init=random"), tiny.CPU)
    assert sum(math.prod(info.shape) for info in model.source.tensors.values()) == count


@pytest.mark.parametrize(
    "spelling",
    [
        {"layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"], "time_step_limit": [0, math.inf]},
        {"layers_block_type": ["linear_attention", "moe", "linear_attention", "full_attention", "moe"]},
        {"hybrid_override_pattern": "MEM*E", "num_nextn_predict_layers": 2, "expand": 7, "rope_theta": 5},
    ],
)
def test_every_spelling_of_a_config_reads_the_same(spelling):
    rest = {key: value for key, value in tiny.LATENT.items() if key != "hybrid_override_pattern"}
    assert find_family(rest | spelling).architecture == find_family(tiny.LATENT).architecture


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "nemotron_h_puzzle"},
        {"n_group": 2},
        {"mlp_bias": True},
        {"mlp_hidden_act": "gelu"},
        {"n_groups": 4},
    ],
)
def test_an_option_that_we_would_get_wrong_is_refused(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        NemotronHFamily(tiny.VISION | {"llm_config": tiny.LATENT | change})


@pytest.fixture(scope="module")
def super_vl():
    model = NemotronH(NemotronHFamily(super_vl_config()))
    model.use(model.random_weights(0, tiny.CPU), mtp=True)
    return model


def test_the_default_adapters_are_nvidias(super_vl):
    chosen = lora.select(super_vl.lora_targets(), Spec().lora)
    assert lora.count_layers(chosen) == {"mamba": 40, "moe": 40, "attention": 8, "mtp": 2}
    assert (
        lora.count_values([one for one in chosen if one.experts and one.part == "language"], Spec().lora) == 9_502_720
    )
    assert not any(part in one.name for one in chosen for part in ("latent", "gate", "eh_proj", "vision", "mlp1"))
