"""Debug models: model folders without weights, for `model.init=random`.

They come in the real sizes, for benchmarks, and in a tiny size that keeps a recipe's features and trains in seconds.
"""

import json
import math
import random
import re
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tunewright.config import recipes
from tunewright.config.spec import UNSET_LAYOUT, Spec
from tunewright.cookbook.rows import write_rows
from tunewright.data import stars
from tunewright.data.chat_template import with_image_parts
from tunewright.distributed.world import launched_size
from tunewright.errors import SpecError
from tunewright.plan.layout import Layout
from tunewright.runs import atomic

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
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
_TINY_LANGUAGE = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "hybrid_override_pattern": "ME*E",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
}
_TINY_VISION = {
    "model_type": "radio",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_img_size": 128,
    "video_temporal_patch_size": 2,
}
_ROWS, _LENGTH, _STEPS, _BATCH_SIZE = 48, 128, 3, 4
_MOST_STARS, _VALIDATION_ROWS = 6, 16
ADDED_TOKENS = 8  # that a debug model has beside the words of its `word_tokenizer`


def super_vl_config(pattern: str = SUPER_PATTERN) -> dict[str, Any]:
    """Return Nemotron 3.5 Super VL's config, with the layers of `pattern`. Omitted keys take transformers' defaults."""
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
    """Write a model folder with this config and no weights.

    `tokenizer` is given Nemotron's chat template, and the turn, think and image tokens that it lacks.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<image>", "<img>", "</img>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = with_image_parts(files(__package__).joinpath("debug_model.jinja").read_text())
    tokenizer.save_pretrained(folder)
    if "vision_config" in config:
        key = "image_token_id" if "image_token_id" in config else "img_context_token_id"
        config = config | {key: tokenizer.convert_tokens_to_ids("<image>")}
        transformers.NemotronH_Omni_Reasoning_V3ImageProcessor().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return folder


def word_tokenizer(words: list[str]) -> Any:
    """Return a tokenizer with one token for each word, so that lengths are exact and nothing is downloaded."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(["?", *words])}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    # Without an `auto_map`, transformers would load the family's own tokenizer for Qwen2 and Qwen3.5. No code is run.
    auto_map = {"AutoTokenizer": [None, "TokenizersBackend"]}
    return transformers.TokenizersBackend(tokenizer_object=backend, auto_map=auto_map)


def shrink(spec: Spec, folder: str | Path) -> Spec:
    """Write a tiny model of a recipe's family in `folder`, and return the recipe's spec changed to train it.

    Made-up rows are written too, unless the recipe uses mock tokens. Each kind of parallelism in the spec is kept, with
    a degree of two. The star task gets pictures with fewer stars.
    """
    if not spec.recipe.name:
        raise SpecError("--tiny shrinks a recipe. Name one with --recipe.")
    family = recipes.find(spec.recipe.name).family
    has_images = family == "vision" and not spec.data.fill
    parent, mtp = Path(folder).expanduser().absolute(), bool(spec.train.mtp_weight)
    if counts_stars := spec.data.path == stars.TRAINING:
        folder = atomic.write_folder_once(parent / "stars", _write_tiny_stars)
    else:
        name = "-".join([family, *["mtp"] * mtp, *["images"] * has_images])
        folder = atomic.write_folder_once(
            parent / name, partial(_write_tiny, family=family, mtp=mtp, images=has_images)
        )
    layout = _small_layout(Layout.given(spec.parallel))
    processes = launched_size() or layout.processes
    # An exception such as `first:4` shrinks to one layer.
    exceptions = {re.sub(":.*", ":1", key): value for key, value in spec.train.matmul_exceptions.items()}
    return spec.updated(
        UNSET_LAYOUT if processes % layout.processes else layout.settings(),
        {"parallel.processes": processes},
        {"model": {"path": folder / "model", "revision": None, "init": "random"}},
        {} if spec.data.format == "mock" else recipes.NO_DATA | {"data.path": folder / "rows.jsonl", "data.blend": {}},
        {"data.max_length": _LENGTH},
        _for_tiny_stars(spec, folder) if counts_stars else {"train.max_steps": _STEPS, "train.batch_size": _BATCH_SIZE},
        {"train.matmul_exceptions": exceptions},
        {"train.pack_tokens": 2 * _LENGTH if spec.data.packing else None},
        {"train.save": True} | ({"train.device": "cpu"} if torch.cuda.device_count() < processes else {}),
    )


def _for_tiny_stars(spec: Spec, folder: Path) -> dict[str, Any]:
    """The run keeps its ten steps and its reward, and learns fast enough for that to show. It cannot reason."""
    answers = (
        {"grpo.max_new_tokens": 4, "data.template_args.enable_thinking": False} if spec.objective == "grpo" else {}
    )
    return answers | {"data.validation": folder / "validation.jsonl", "train.lr": 3e-3}


def _small_layout(layout: Layout) -> Layout:
    tp, pp, cp, ep = (min(2, degree, layout.processes) for degree in (layout.tp, layout.pp, layout.cp, layout.ep))
    stage = math.lcm(tp * cp, ep, min(2, max(1, layout.stage_size)))
    return Layout(pp * stage, tp, pp, cp, ep, stage, (1, 3) if pp > 1 else None)


def _write_tiny(folder: Path, family: str, mtp: bool, images: bool) -> None:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend)
    _write_tiny_model(folder / "model", family, tokenizer, num_nextn_predict_layers=int(mtp))
    _write_tiny_rows(folder, images)


def _write_tiny_stars(folder: Path) -> None:
    """The vocabulary is little more than the possible answers, so that random weights sometimes give the right one."""
    words = [f"\\boxed{{{count + 1}}}" for count in range(_MOST_STARS)]
    size = len(words) + ADDED_TOKENS
    _write_tiny_model(folder / "model", "vision", word_tokenizer(words), num_nextn_predict_layers=0, vocab_size=size)
    for file, name, count in ("rows", stars.TRAINING, _ROWS), ("validation", stars.VALIDATION, _VALIDATION_ROWS):
        write_rows(folder / f"{file}.jsonl", stars.draw_rows(folder, stars.SEEDS[name][:count], _MOST_STARS))


def _write_tiny_model(folder: Path, family: str, tokenizer: Any, **changes: int) -> None:
    config: dict[str, Any] = _TINY_LANGUAGE | changes
    config |= {"hybrid_override_pattern": "M-*-"} if family == "dense" else {}
    config |= {"moe_latent_size": 32} if family in ("latent", "vision") else {}
    if family == "vision":
        omni = {"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"]}
        sizes = {"vit_hidden_size": _TINY_VISION["hidden_size"], "projector_hidden_size": 64}
        config = omni | sizes | {"llm_config": config, "vision_config": _TINY_VISION}
    write_debug_model(folder, config, tokenizer)
    if family == "vision":
        processor = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=64)
        processor.save_pretrained(folder)


def _write_tiny_rows(folder: Path, images: bool) -> None:
    rng, rows = random.Random(0), []
    for number in range(_ROWS):
        a, b = rng.randrange(100), rng.randrange(100)
        row = {"prompt": f"{a}+{b}?", "completion": str(a + b)}
        if images and number % 2:
            row["image"] = image = f"{number}.png"
            Image.fromarray(np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)).save(folder / image)
        rows.append(row)
    write_rows(folder / "rows.jsonl", rows)
