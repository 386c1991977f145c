"""A tiny checkpoint of every family whose experts transformers keeps behind its common interface."""

import re
from importlib.resources import files

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from tunewright.benchmark.debug_model import write_debug_model

from support import tiny

_LAYERS = 4
# The first pattern that matches a setting's whole name gives its size.
_SIZES = {
    r".*vocab_size.*": 384,
    r"index_topk": 16,
    r"index_n_heads": 32,  # with few, scores of zero tie, and the tokens that win depend on the padding
    r"num_(hidden_)?layers|depth": _LAYERS,
    r"num_nextn_predict_layers|.*mtp.*layers": 0,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group": 1,
    r".*(num_experts_per_tok.*|top_?k(_experts)?|moe_k)": 2,
    r"(moe_)?(num|n)_shared_experts": 1,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 8,
    r".*(hidden|intermediate|ffn|embed|mlp)(_hidden)?_(size|dim).*|.*_rank": 64,
    r"mamba_(n|num)_heads": 8,
    r".*(num|n)_.*heads|o_groups": 4,
    r"qk_head_dim": 32,
    r".*head_dim|mamba_d_head|mamba_d_state|mamba_chunk_size": 16,
    r".*sliding_window.*": 24,
}
# What a family's defaults leave out, or what it does not allow among those sizes
_CHANGES = {
    "bailing_hybrid": {"num_experts": 16, "n_routed_experts": 16, "num_local_experts": 16},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    "dots3_note": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 64},
    "gemma4": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _has_experts(model_type):
    name = model_type_to_module_name(model_type)
    file = files(transformers) / "models" / name / f"modeling_{name}.py"
    return file.is_file() and "@use_experts_implementation" in file.read_text()


_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# A family with images or audio is here as its language model.
FAMILIES = sorted(name for name in _CAUSAL if _has_experts(name) and f"{name}_text" not in _CAUSAL)


def _shrunk(config, changes):
    """Return a config's settings with every size made small. A list for the layers keeps each kind of layer."""
    settings, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    settings.pop("per_layer_config", None)
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == layers:
            kinds = [kind for number, kind in enumerate(value) if kind not in value[:number]]
            settings[key] = (kinds + kinds[-1:] * _LAYERS)[:_LAYERS]
        elif key.endswith("token_id") and value is not None:
            settings[key] = 380
        elif type(value) is int and value > 0:
            settings[key] = next((size for name, size in _SIZES.items() if re.fullmatch(name, key)), value)
    return settings | changes


def write_tiny(folder, model_type):
    """Write the checkpoint as transformers saves it, and return its model."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind.from_dict(_shrunk(kind(), _CHANGES.get(model_type.removesuffix("_text"), {})))
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < 30e6, "it is still large"
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # larger than at the start of pretraining, so that every layer counts
        noise = torch.randn(parameter.shape)
        parameter.data = noise * parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else parameter.data + 0.2 * noise
    write_debug_model(folder, {}, tiny.tokenizer())
    model.save_pretrained(folder)
    return model
