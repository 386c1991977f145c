"""Time training steps with and without `train.cuda_graphs`.

    python benchmarks/cuda_graphs.py [RECIPE|TOKENS]... [KEY=VALUE...]

A recipe runs as one of its ranks, with the whole model and one 8,192-token row at a time; `one_rank.py` says
how. A number runs Lightning's first 13 layers on one process, with micro-batches of so many tokens.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from one_rank import run_rank

import tunewright
from tunewright.benchmark.debug_model import LIGHTNING, super_vl_config
from tunewright.config.spec import UNSET_LAYOUT
from tunewright.plan.layout import Layout

FIRST_13 = LIGHTNING | {"vocab_size": 8192, "hybrid_override_pattern": LIGHTNING["hybrid_override_pattern"][:13]}
H_56B = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 2,  # its first 31 layers
    "hidden_size": 8192,
    "intermediate_size": 32768,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "mamba_num_heads": 256,
    "ssm_state_size": 256,
}
RECIPES = {"super-perf-bf16": super_vl_config()["llm_config"], "lightning-perf-bf16": LIGHTNING, "h56b-perf-fp8": H_56B}
MICRO_BATCHES = 4  # in a step, on each rank


def time_rank(name, folder, settings):
    spec = tunewright.recipe(name, f"model.path={folder}", "train.max_steps=6", "train.pack_tokens=8192")
    rows = MICRO_BATCHES * Layout.given(spec.parallel).dp
    spec = spec.updated(f"train.batch_size={rows}", *settings)
    result = run_rank(spec, 0, Path(tempfile.mkdtemp(dir=folder)) / "run")
    planned = tunewright.plan_training(spec, f"{spec.parallel.processes}xH200").peak_gib
    return {"step_s": result["seconds"], "planned_gib": planned}


def time_slice(tokens, folder, settings):
    alone = UNSET_LAYOUT | {"parallel.processes": 1, "train.mtp_weight": 0, "model.path": folder}
    rows = {"data.max_length": tokens, "train.pack_tokens": tokens, "train.batch_size": 8, "train.max_steps": 13}
    return {"step_s": tunewright.bench("lightning-perf-bf16", alone | rows, *settings)["step_s"]}


def main(*arguments):
    settings = [one for one in arguments if "=" in one]
    for case in [one for one in arguments if "=" not in one] or [*RECIPES, "512", "2048", "8192"]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps({"vocab_size": 131072} | RECIPES.get(case, FIRST_13)))
            for graphs in "false", "true":
                given = "train.recompute=none", f"train.cuda_graphs={graphs}", *settings
                result = time_rank(case, folder, given) if case in RECIPES else time_slice(int(case), folder, given)
                if torch.cuda.is_available():  # a graph's temporaries count only as reserved
                    result["reserved_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 1)
                    torch.cuda.empty_cache()
                    torch.cuda.reset_peak_memory_stats()
                print(json.dumps({"case": case, "cuda_graphs": graphs} | result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
