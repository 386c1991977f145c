"""Model folders without weights, for `model.init=random`: a real shape with a borrowed tokenizer."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import transformers

from tunewright.data.template_source import with_image_parts

SUPER_PATTERN = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
LIGHTNING = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_nextn_predict_layers": 1,
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def super_vl_config(pattern: str = SUPER_PATTERN) -> dict[str, Any]:
    """Nemotron 3.5 Super VL's sizes, with the layers of `pattern`. What is left out has transformers' default."""
    return {
        "model_type": "nemotron_h_omni",
        "architectures": ["NemotronH_Omni_Reasoning_V3"],
        "dtype": "bfloat16",
        "projector_hidden_size": 20480,
        "vision_config": {"model_type": "radio", "video_temporal_patch_size": 2},
        "llm_config": {
            "model_type": "nemotron_h",
            "hybrid_override_pattern": pattern,
            "num_nextn_predict_layers": 1,
            "num_key_value_heads": 2,
            "n_routed_experts": 512,
            "num_experts_per_tok": 22,
            "moe_intermediate_size": 2688,
            "moe_latent_size": 1024,
            "moe_shared_expert_intermediate_size": 5376,
            "routed_scaling_factor": 5.0,
        },
    }


def write_debug_model(folder: Path, config: dict[str, Any], tokenizer: Any) -> Path:
    """`tokenizer` gains the turn, think and image tokens that it lacks, and Nemotron's chat conventions."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<image>", "<img>", "</img>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = with_image_parts(files(__package__).joinpath("stand_in.jinja").read_text())
    tokenizer.save_pretrained(folder)
    if "vision_config" in config:
        key = "image_token_id" if "image_token_id" in config else "img_context_token_id"
        config = config | {key: tokenizer.convert_tokens_to_ids("<image>")}
        transformers.NemotronH_Omni_Reasoning_V3ImageProcessor().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return folder
