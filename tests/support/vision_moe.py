"""Tiny checkpoints of mixtures of experts with a vision encoder, whose releases store the experts stacked."""

import torch
import transformers

from tunewright.benchmark.debug_model import write_debug_model

from support import tiny
from support.oracle import read_all

_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_TEXT = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_OWN = {
    "qwen3_vl_moe": {"rope_parameters": _ROPE | {"mrope_section": [6, 5, 5]}, "norm_topk_prob": True},
    "qwen3_5_moe": {
        "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 1, "out_hidden_size": 64}
_GEMMA_TOKENS = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
_GEMMA_TOKENS |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
FAMILIES = (*_OWN, "gemma4")


def write_tiny(folder, model_type):
    write_debug_model(folder, {}, words := tiny.tokenizer())
    processor, config = _gemma(folder) if model_type == "gemma4" else _qwen(words, model_type)
    processor.save_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder, save_original_format=False)
    if model_type == "qwen3_vl_moe":  # its release holds [experts, in, out]
        tiny.write_shards(folder, {name: x.mT if ".experts." in name else x for name, x in read_all(folder).items()})


def _qwen(words, model_type):
    words.add_tokens([*_TOKENS.values()], special_tokens=True)
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=_TEXT | _OWN[model_type],
        vision_config=_VISION | {"deepstack_visual_indexes": []},
        **{f"{name}_token_id": words.vocab[token] for name, token in _TOKENS.items()},
    )
    template = words.chat_template.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    return transformers.Qwen3VLProcessor(images, words, videos, chat_template=template), config


def _gemma(folder):
    tokens = {f"{name}_token": token for name, token in _GEMMA_TOKENS.items()}
    words = transformers.TokenizersBackend.from_pretrained(folder, extra_special_tokens=tokens)
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(),
        tokenizer=words,
        video_processor=transformers.Gemma4VideoProcessor(),
        chat_template=words.chat_template,
    )
    text = _TEXT | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 32}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=words.image_token_id)
    return processor, config
