"""Pretrain true-width slices of Super and Lightning on one card, as their recipes do, in BF16 and FP8.

    python benchmarks/slices.py [super|lightning|long]... [KEY=VALUE...]

MTP is off and the vocabulary is 8,192, so that the head does not dominate. A slice has no communication. Its
micro-batches are so large that CUDA graphs would only cost time.
"""

import json
import sys
import tempfile
from pathlib import Path

import tunewright
from tunewright.benchmark.debug_model import LIGHTNING, super_vl_config

SMALL = {"vocab_size": 8192, "num_nextn_predict_layers": 0}
SUPER = super_vl_config("MEM*E")["llm_config"] | SMALL
FIRST_13 = LIGHTNING | SMALL | {"hybrid_override_pattern": LIGHTNING["hybrid_override_pattern"][:13]}
ALONE = "parallel.processes=1", "train.mtp_weight=0", "train.recompute=auto", "train.batch_size=8", "train.max_steps=23"
ONE_PACK = "data.max_length=131072", "train.batch_size=1", "train.max_steps=6"
SLICES = {  # a recipe, a config, the formats, and other settings
    "super": ("super-perf-bf16", SUPER, ("bf16", "fp8"), ()),
    "lightning": ("lightning-perf-bf16", FIRST_13, ("bf16", "fp8"), ()),
    "long": ("super-perf-bf16", SUPER, ("bf16",), ONE_PACK),
}
SHOWN = "matmul", "recompute", "step_s", "tokens_per_s", "tflops_per_gpu", "peak_gib"

settings = [argument for argument in sys.argv[1:] if "=" in argument]
for name in [argument for argument in sys.argv[1:] if "=" not in argument] or SLICES:
    recipe, config, formats, own = SLICES[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for matmul in formats:
            given = *own, "train.cuda_graphs=false", f"train.matmul={matmul}", *settings
            result = tunewright.bench(recipe, f"model.path={folder}", *ALONE, *given)
            print(json.dumps({"slice": name} | {key: result[key] for key in SHOWN}), flush=True)
