"""Measure the share of a step that `train.offload=experts` takes, on a true-width slice of Ultra's recipe.

    python benchmarks/offloading.py [KEY=VALUE...]

A micro-batch has the arithmetic of one of the recipe's ranks: 4,096 tokens, each of which goes to 22 experts. The slice
has 24 experts and a vocabulary of 8,192, and multiplies in BF16. It needs about 90 GiB of GPU memory.
"""

import gc
import json
import sys
import tempfile
from pathlib import Path

import torch

import tunewright
from tunewright.config.spec import UNSET_LAYOUT
from tunewright.training.hardware import copy_rate

ULTRA = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EME",
    "vocab_size": 8192,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 256,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 24,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 5120,
    "moe_latent_size": 2048,
    "moe_shared_expert_intermediate_size": 10240,
    "routed_scaling_factor": 5.0,
}
ALONE = *(f"{key}={value or 'null'}" for key, value in UNSET_LAYOUT.items()), "parallel.processes=1"
SLICE = "train.matmul=bf16", "train.mtp_weight=0", "data.max_length=4096", "train.pack_tokens=4096"
STEPS = "train.batch_size=4", "train.max_steps=8"
SHOWN = "matmul", "recompute", "step_s", "tflops_per_gpu", "peak_gib"


def time_step(folder, offload, settings):
    given = f"model.path={folder}", *ALONE, *SLICE, *STEPS, f"train.offload={offload}", *settings
    result = tunewright.bench("ultra-perf-mxfp8", *given)
    print(json.dumps({"offload": offload} | {key: result[key] for key in SHOWN}), flush=True)
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return result["step_s"]


def main(*settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(ULTRA))
        kept, offloaded = (time_step(folder, offload, settings) for offload in ("false", "experts"))
    # The last layer's tensor never leaves the GPU, which helps a slice far more than it does the whole model.
    layers = ULTRA["hybrid_override_pattern"].count("E")
    waiting = (offloaded - kept) * layers / (layers - 1)
    shares = {"share": 1 - kept / offloaded, "share_if_every_layer_waits": waiting / (kept + waiting)}
    rate = {"host_gbs": copy_rate(torch.device("cuda"))} if torch.cuda.is_available() else {}
    print(json.dumps({key: round(value, 3) for key, value in (shares | rate).items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
