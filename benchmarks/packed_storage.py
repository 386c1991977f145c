"""What packed storage costs on real weights: tune SmolLM2 with its MLPs in BF16, FP8 and NVFP4, and compare the
held-out loss, on that base and merged into BF16.

    python benchmarks/packed_storage.py BIZBENCH_FOLDER [KEY=VALUE...]
"""

import json
import sys
import tempfile
from pathlib import Path

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shortest(file: Path, count: int, out: Path) -> Path:
    rows = map(json.loads, file.read_bytes().splitlines())
    pairs = [(f"{r['context']}\n\n{r['question']}", f"{r['program'].strip()}\n\n{r['answer']}") for r in rows]
    return write_rows(out, [chat_row(*pair) for pair in sorted(pairs, key=lambda pair: len("".join(pair)))[:count]])


def held_out_loss(spec: tunewright.Spec, model: Path, out: Path) -> float:
    """A run validates before its first step."""
    untrained = spec.updated({"model.path": model, "model.weights": "bf16"}, "train.max_steps=1", "train.batch_size=1")
    return tunewright.train(untrained, out).events("validation")[0]["loss"]


with tempfile.TemporaryDirectory() as name:
    folder, source = Path(name), Path(sys.argv[1])
    files = {
        "data.path": shortest(source / "train.jsonl", 32, folder / "train.jsonl"),
        "data.validation": shortest(source / "test.jsonl", 16, folder / "test.jsonl"),
    }
    spec = tunewright.Spec().updated(files, f"model.path={MODEL}", "train.batch_size=4", "train.lr=5e-4", *sys.argv[2:])
    print("storage, then held-out loss: untrained, tuned on that base, merged into BF16")
    for storage in ("bf16", "fp8", "nvfp4"):
        run = tunewright.train(spec.updated(f"model.weights={storage}"), folder / storage)
        before, *_, after = (event["loss"] for event in run.events("validation"))
        tunewright.export(run, merged := folder / f"{storage}-merged", to="merged")
        print(f"{storage:<6}{before:9.4f}{after:9.4f}{held_out_loss(spec, merged, folder / f'{storage}-held'):9.4f}")
