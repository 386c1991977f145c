"""Pretrain a small Nemotron-H on real text in each format: how far is its loss from BF16's?

    python benchmarks/low_precision.py BIZBENCH_FOLDER/train.jsonl [KEY=VALUE...]

The text is the `context` of each row. All runs start from the same weights and see the same passages. The float32 run
shows how large a gap comes from mere rounding.
"""

import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import tokenizers
import transformers

import tunewright
from tunewright.benchmark.debug_model import write_debug_model
from tunewright.cookbook.rows import chat_row, write_rows

CONFIG = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEM*E",
    "vocab_size": 512,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 128,
}
SETTINGS = {
    "method": "full",
    "model": {"init": "random", "init_std": 0.05},
    "data.validation": 0.03,
    "train": {"dtype": "bfloat16", "lr": 5e-3, "batch_size": 4, "max_steps": 140, "validate_every": 0, "save": False},
}
RUNS = {
    "bf16": (),
    "float32": ("train.dtype=float32",),
    "fp8": ("train.matmul=fp8",),
    "mxfp8": ("train.matmul=mxfp8",),
    "nvfp4": ("train.matmul=nvfp4",),
    "nvfp4, mixed": (
        "train.matmul=nvfp4",
        "train.matmul_exceptions={last:1: bf16, q_proj: bf16, k_proj: bf16, v_proj: bf16, o_proj: bf16}",
        "train.matmul_exceptions.out_proj=mxfp8",
    ),
}
PASSAGE = 400  # characters


def write_job(file: Path, folder: Path) -> tunewright.Spec:
    """Each passage is the answer to a prompt of one character, so all of it carries loss."""
    contexts = dict.fromkeys(json.loads(line)["context"] for line in file.read_text().splitlines())
    prose = (text for text in contexts if text and not text.startswith("{"))
    passages = [text[start : start + PASSAGE] for text in prose for start in range(0, len(text) - PASSAGE, PASSAGE)]
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(passages, CONFIG["vocab_size"] - 8, show_progress=False)
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer.from_str(words.to_str()))
    rows = write_rows(folder / "rows.jsonl", [chat_row(".", passage) for passage in dict.fromkeys(passages)])
    paths = {"model.path": write_debug_model(folder / "model", CONFIG, tokenizer), "data.path": rows}
    return tunewright.Spec().updated(paths, SETTINGS)


logging.getLogger("tunewright").setLevel(logging.ERROR)
with tempfile.TemporaryDirectory() as name:
    spec, baseline = write_job(Path(sys.argv[1]), Path(name)).updated(*sys.argv[2:]), None
    for label, changes in RUNS.items():
        started = time.process_time()
        run = tunewright.train(spec.updated(*changes), Path(name) / label)
        steps, (first, *_, last) = run.events("step"), run.events("validation")
        losses = mean(step["loss"] for step in steps[-max(1, len(steps) // 4) :]), last["loss"]
        if baseline is None:
            baseline, tokens = losses, sum(step["supervised_tokens"] for step in steps)
            print(f"{run.events('start')[0]['parameters']:,} parameters; {len(steps)} steps, {tokens:,} tokens")
            print(f"The loss on {last['supervised_tokens']:,} held-out tokens starts at {first['loss']:.3f}.")
            print(f"{'':14}{'last quarter':>17}{'held out':>17}{'CPU seconds':>13}")
        gaps = "".join(f"{loss:9.4f}{loss / base - 1:+8.2%}" for loss, base in zip(losses, baseline, strict=True))
        print(f"{label:14}{gaps}{time.process_time() - started:13.0f}", flush=True)
