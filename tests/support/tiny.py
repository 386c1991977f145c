"""Tiny models with awkward sizes, so that swapped axes and wrong groupings fail, and rows for them."""

import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tunewright import Spec
from tunewright.benchmark.debug_model import write_debug_model
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data.dataset import read_examples
from tunewright.data.encoder import Encoder
from tunewright.data.packing import make_micro_batch
from tunewright.distributed.runner import ModelRunner
from tunewright.models.lora import add_adapters
from tunewright.models.nemotron_h.family import NemotronHFamily
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.models.registry import FAMILIES, open_model
from tunewright.training.objectives import OBJECTIVES
from tunewright.training.trainer import run_micro_batches

CPU = torch.device("cpu")
WORDS = ["revenue", "cost", "rose", "fell", "by", "in", "2019", "7.5", "percent", "net", "cash", "the"]

DENSE = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "hybrid_override_pattern": "M-M*-",
    "vocab_size": 331,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "ssm_state_size": 7,
    "n_groups": 3,
    "chunk_size": 16,
}
MOE = DENSE | {
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 80,
    "moe_shared_expert_intermediate_size": 112,
    "routed_scaling_factor": 2.5,
}
LATENT = MOE | {"moe_latent_size": 32, "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
VISION = {
    "model_type": "nemotron_h_omni",
    "architectures": ["NemotronH_Omni_Reasoning_V3"],
    "llm_config": LATENT,
    "sound_config": None,
    "vit_hidden_size": 20,
    "projector_hidden_size": 28,
    "vision_config": {
        "model_type": "radio",
        "hidden_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "mlp_ratio": 1.8,
        "max_img_size": 144,
        "video_temporal_patch_size": 2,
    },
}
EVEN = LATENT | {  # sizes that processes can divide, with two key heads as in the real models
    "hybrid_override_pattern": "ME-M*E",
    "num_attention_heads": 12,
    "head_dim": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "n_groups": 4,
    "n_routed_experts": 8,
    "intermediate_size": 96,
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 331,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CONFIGS = {
    "dense": DENSE,
    "moe": MOE,
    "latent": LATENT,
    "vision": VISION,
    "vision_without_mtp": VISION | {"llm_config": MOE},
    "even_vision": VISION | {"llm_config": EVEN},
    "llama": LLAMA | {"tie_word_embeddings": True},
    "phi3": LLAMA | {"model_type": "phi3"},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 12},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "mistral_sliding": LLAMA | {"model_type": "mistral", "sliding_window": 9},
    "gemma2": LLAMA | {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 9},
    "granite": LLAMA
    | {"model_type": "granite", "logits_scaling": 4.0, "attention_multiplier": 0.7, "residual_multiplier": 0.5},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 3},
    "longrope": LLAMA
    | {
        "model_type": "phi3",
        "original_max_position_embeddings": 60,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
    },
    "lfm2": LLAMA | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}
NEMOTRONS = ["dense", "moe", "latent", "vision", "vision_without_mtp"]


@cache
def _tokenizer_json():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([" ".join(WORDS), "system\nuser\nassistant\n"], trainer)
    return backend.to_str()


def tokenizer():
    return transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer.from_str(_tokenizer_json()))


def write_folder(folder, name):
    """Everything but the weights."""
    write_debug_model(folder, CONFIGS[name], tokenizer())
    if "vision" in name:
        processor = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=160)
        processor.save_pretrained(folder)
    return folder


def write_checkpoint(folder, name, dtype=torch.float32):
    if name == "llava":
        return write_llava(folder)
    write_folder(folder, name)
    if "nemotron" not in CONFIGS[name]["model_type"]:
        with torch.random.fork_rng():
            torch.manual_seed(1)
            config = transformers.AutoConfig.from_pretrained(folder)
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
        return folder
    source, noise = NemotronH(NemotronHFamily(CONFIGS[name])).random_weights(0, CPU), torch.Generator().manual_seed(1)
    tensors = {}
    for key, info in source.tensors.items():
        tensor = source.read(key, CPU)
        if tensor.is_floating_point():  # norms of ones and biases of zeros would hide mistakes
            tensor = tensor + torch.randn(info.shape, generator=noise) * (0.2 if tensor.dim() == 1 else 0.05)
        tensors[key] = tensor.to(dtype if info.dtype == torch.bfloat16 else info.dtype)
    write_shards(folder, tensors)
    (folder / "modeling_remote.py").write_text("raise RuntimeError('a checkpoint\\'s code must never run')\n")
    return folder


def write_llava(folder):
    """LLaVA is stored under other names than it has in memory, and its tower and decoder share layer names."""
    words = tokenizer()
    write_debug_model(folder, LLAMA, words)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    options = {"vision_feature_select_strategy": "default", "chat_template": words.chat_template}
    transformers.LlavaProcessor(images, words, 14, num_additional_image_tokens=1, **options).save_pretrained(folder)
    tower = transformers.CLIPVisionConfig(
        hidden_size=48, intermediate_size=80, num_hidden_layers=2, num_attention_heads=6, image_size=28, patch_size=14
    )
    config = transformers.LlavaConfig(
        vision_config=tower,
        text_config=dict(LLAMA),
        image_token_index=words.vocab["<image>"],
        vision_feature_layer=-2,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_shards(folder, tensors):
    """With the safetensors library, in three shards that split a layer's experts."""
    for old in folder.glob("*.safetensors"):
        old.unlink()
    files = {key: f"model-{number % 3 + 1:05d}-of-00003.safetensors" for number, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({k: t.contiguous() for k, t in tensors.items() if files[k] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_data(folder, images, count=12):
    rng, rows = random.Random(0), []
    for number in range(count):
        image = f"{number}.png" if images and number % 3 == 0 else None
        if image:
            pixels = np.random.default_rng(number).integers(0, 256, (50 + 9 * number, 200 - 11 * number, 3), np.uint8)
            Image.fromarray(pixels).save(folder / image)
        question, thought, answer = (" ".join(rng.choices(WORDS, k=rng.randint(1, most))) for most in (70, 8, 5))
        rows.append(chat_row(question, f"<think>\n{thought}</think>{answer}" if number % 2 else answer, image))
    return write_rows(folder / "rows.jsonl", rows)


def as_pairs(file, chosen=None):
    """Beside the file, so that its images are found."""
    rng, rows = random.Random(1), []
    for row in map(json.loads, file.read_text().splitlines()):
        *prompt, answer = row["messages"]
        rejected = " ".join(rng.choices(WORDS, k=rng.randint(6, 12)))
        thought = "<think>\nnet</think>" if "<think>" in str(chosen or answer) else ""  # TRL gives a pair one prompt
        rows.append({"prompt": prompt, "chosen": chosen or [answer], "rejected": thought + rejected})
    return write_rows(file.with_name(f"pairs {chosen}.jsonl"), rows)


LORA = {"lora.rank": 4, "lora.alpha": 6, "lora.experts": "shared"}  # so that every family's experts are tested


def spec_for(model, data="", *settings):
    defaults = {"train.device": "cpu", "train.batch_size": 4, "train.lr": 0.01}
    defaults |= LORA if Spec().updated(*settings).method == "lora" else {}
    return Spec().updated({"model.path": model, "data.path": data}, defaults, *settings)


def load(folder, *settings, storage=None):
    model = open_model(folder, spec_for(folder, "", *settings), CPU)
    model.load(storage, torch.float32, CPU)
    return model


def adapt(model, *settings):
    """Adapters that already do something: fresh ones add nothing, and so pass every comparison."""
    adapters = add_adapters(model, spec_for("", "", *settings).lora, seed=0)
    noise = torch.Generator().manual_seed(2)
    for adapter in adapters.values():
        adapter.b.data.copy_(0.05 * torch.randn(adapter.b.shape, generator=noise))
        if hasattr(adapter, "magnitude"):
            adapter.magnitude.data *= 0.8 + 0.4 * torch.rand(len(adapter.b), generator=noise)
    return adapters


def gradients(adapters):
    """Takes them, and leaves none."""
    found = {f"{site.name}.{name}": p.grad for site, a in adapters.items() for name, p in a.named_parameters()}
    for adapter in adapters.values():
        adapter.zero_grad()
    return found


def packer(folder, file):
    """The file's examples, and a function that packs some."""
    encoder = Encoder(folder, Spec().data)
    return read_examples(str(file), encoder)[0], lambda rows, padding=0: make_micro_batch(rows, encoder.media, padding)


def run_batch(model, micro_batches, mtp_weight=0.0, mtp_depth=0):
    """The supervised loss on one process, with its gradients where those are enabled."""
    return run_micro_batches(ModelRunner(model), micro_batches, mtp_weight=mtp_weight, mtp_depth=mtp_depth)


def register_toys(*_):
    """The one line of registration that each needs."""
    OBJECTIVES["smoothed"] = "support.toy_objective:LabelSmoothing"
    FAMILIES["toy"] = "support.toy_family:ToyFamily"


# In place of a plan's `Offloading`, for five offloaded layers of any size
LENDING = SimpleNamespace(buffers=4, lent=lambda tokens, spare_bytes: [0, 0, 1, 2, 2])
