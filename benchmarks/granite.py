"""Tune Granite 3.1 1B-A400M, a real pretrained MoE, on TAT-QA: what do expert adapters gain, and quantizing cost?

    python benchmarks/granite.py tatqa_dataset_dev.json OUT [--runs NAME...] [KEY=VALUE...]

Every run sees the same rows in the same order, and is scored on questions about other tables, both on the base that it
was trained on and merged into BF16. The 95% intervals come from resampling the held-out tables, so they leave out the
variation between seeds. The same command continues from whatever OUT already holds.
"""

import argparse
import json
import random
import runpy
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

import tunewright
from tunewright.cookbook.rows import Row, write_rows
from tunewright.data.columns import Columns
from tunewright.data.metrics import score_text
from tunewright.data.questions import prompt_of
from tunewright.data.schemas import parse_row
from tunewright.inference.engine import Engine
from tunewright.inference.trained import TrainedRun
from tunewright.runs import atomic

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUNS = {
    "bf16": ("model.weights=bf16", "lora.experts=shared"),
    "none": ("model.weights=bf16", "lora.experts=none"),
    "fp8": ("model.weights=fp8", "lora.experts=shared"),
    "nvfp4": ("model.weights=nvfp4", "lora.experts=shared"),
}
DIFFERENCES = [("bf16", "untuned"), ("bf16", "none"), ("fp8", "bf16"), ("nvfp4", "bf16")]
DIFFERENCES += [(f"{first} merged", f"{second} merged") for first, second in DIFFERENCES[1:]]
DIFFERENCES += [(f"{name} merged", name) for name in RUNS]
SETTINGS = {"device": "cpu", "dtype": "float32", "lr": 5e-4, "save_every": 10, "keep_checkpoints": 1}
NEW_TOKENS, ANSWERED_AT_ONCE, RESAMPLES = 20, 96, 10_000
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tatqa_rows.py"))


def short_rows(file: Path, max_length: int) -> Iterator[list[Row]]:
    """Yield the short rows of each table. Their system prompt replaces Granite's own, which holds today's date."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for entry in json.loads(file.read_bytes()):
        rows = []
        for question in (one for one in entry["questions"] if one["answer_from"] == "table"):
            asked, answer = (
                f"{EXAMPLE['context'](entry)}\n\n{question['question']}".strip(),
                EXAMPLE["answer"](question),
            )
            turns = {"system": EXAMPLE["REQUEST"], "user": asked, "assistant": answer}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            length = len(tokenizer.apply_chat_template(messages)["input_ids"])
            if length <= max_length and len(tokenizer.encode(answer)) < NEW_TOKENS:
                task, table = f"TAT-QA/{question['answer_type']}", entry["table"]["uid"]
                rows.append({"messages": messages, "task": task, "table": table})
        yield rows


def split_rows(arguments: argparse.Namespace) -> tuple[list[Row], list[Row]]:
    """Return the training and the held-out rows. No table has questions in both."""
    tables, rng = list(short_rows(arguments.tatqa, arguments.max_length)), random.Random(0)
    rng.shuffle(tables)
    held_out = []
    while tables and len(held_out) < arguments.held_out:
        held_out += tables.pop()
    training = [row for table in tables for row in table]
    if len(training) < arguments.rows:
        sys.exit(f"Only {len(training)} rows are left to train on. Ask for fewer rows, or raise --max-length.")
    return rng.sample(training, arguments.rows), held_out[: arguments.held_out]


def score_rows(engine: Engine, rows: list[Row]) -> list[dict]:
    """Return each row's greedy answer, its exact match, and the summed loss of the reference."""
    parsed = [parse_row({"messages": row["messages"]}, Path.cwd(), Columns.of(engine.spec.data)) for row in rows]
    answers = dict(engine.answer([engine.encode(prompt_of(one)) for one in parsed], NEW_TOKENS, tuned=True))
    with torch.no_grad():
        examples = [engine.encoder.encode(one.content) for one in parsed]
        log_probs = engine.predict({example: {} for example in examples}).log_probs[:, 0]
    scores = []
    for number, own in enumerate(log_probs.split([int(example.loss_mask.sum()) for example in examples])):
        row, answer = rows[number], answers[number]
        em = answer.finished * score_text("tatqa", row["messages"][-1]["content"], answer.text, task=row["task"]).em
        scores.append(
            {"table": row["table"], "answer": answer.text, "em": em, "loss": -own.sum().item(), "tokens": len(own)}
        )
    return scores


def score_once(out: Path, name: str, rows: list[Row], open_model: Callable[[], tunewright.Spec | TrainedRun]) -> None:
    if not (file := out / "scores" / f"{name}.json").exists():
        model, started = open_model(), time.perf_counter()
        scores = score_rows(Engine(model, batch_size=ANSWERED_AT_ONCE), rows)
        atomic.write_text(file, json.dumps(scores))
        print(f"Scored {name} in {time.perf_counter() - started:.0f} s.", flush=True)


def trained(spec: tunewright.Spec, folder: Path) -> TrainedRun:
    """Finish the run if need be. Its checkpoint keeps `model.weights`, which `evaluate` would raise to BF16."""

    def show(event: dict) -> None:
        if event["event"] == "step":
            print(f"{folder.name}, step {event['step']}: loss {event['loss']:.4f} in {event['seconds']} s", flush=True)

    run = tunewright.Run(folder)
    if not (run.exists() and run.events("end")):
        run = tunewright.train(spec, folder, resume=True, on_event=show)
    if not run.events("end"):
        sys.exit("Training saved a checkpoint and stopped. Run the same command to continue.")
    return TrainedRun.open(run)


def merged(base: tunewright.Spec, run: Path, folder: Path) -> tunewright.Spec:
    shutil.rmtree(folder, ignore_errors=True)
    tunewright.export(run, folder, to="merged")
    return base.updated({"model.path": folder})


def resampled(scores: list[dict]) -> np.ndarray:
    """Return the loss per token and the exact match in percent, first as measured and then for each resample.

    Every model gets the same resamples, so subtracting two results gives a paired bootstrap.
    """
    tables, owners = np.unique([row["table"] for row in scores], return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(tables), np.full(len(tables), 1 / len(tables)), RESAMPLES)
    weights = np.vstack([np.ones(len(tables)), draws])[:, owners]
    loss, tokens, em = (weights @ [row[key] for row in scores] for key in ("loss", "tokens", "em"))
    return np.stack([loss / tokens, 100 * em / weights.sum(1)])


def report(out: Path) -> None:
    def show(name: str, values: np.ndarray, sign: str = "") -> None:
        figures = ((one[0], *np.quantile(one[1:], [0.025, 0.975])) for one in values)
        cells = (
            "{} ({} to {})".format(*(f"{x:{sign}.{places}f}" for x in figure))
            for figure, places in zip(figures, (3, 1), strict=True)
        )
        print("|", " | ".join([name, *cells]), "|")

    results = {file.stem: resampled(json.loads(file.read_text())) for file in sorted(out.glob("scores/*.json"))}
    print("| Model | Held-out loss | Exact match, % |\n| --- | --- | --- |")
    for name, values in results.items():
        show(name, values)
    for first, second in DIFFERENCES:
        if first in results and second in results:
            show(f"{first} less {second}", results[first] - results[second], "+")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tatqa", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rows", type=int, default=376, help="rows to train on")
    parser.add_argument("--steps", type=int, default=47)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--held-out", type=int, default=96, help="rows to score")
    parser.add_argument("--max-length", type=int, default=288, help="tokens in the longest row")
    arguments = parser.parse_intermixed_args()

    out, (training, held_out) = arguments.out.absolute(), split_rows(arguments)
    (out / "scores").mkdir(parents=True, exist_ok=True)
    chosen = json.dumps({key: value for key, value in vars(arguments).items() if key not in ("tatqa", "out", "runs")})
    if (record := out / "arguments.json").exists() and record.read_text() != chosen:
        sys.exit(f"{out} was begun with other arguments: {record.read_text()}. Repeat them, or choose a new folder.")
    atomic.write_text(record, chosen)
    print(f"{len(held_out)} rows from {len({row['table'] for row in held_out})} tables are held out.", flush=True)

    file = write_rows(out / "train.jsonl", [{"messages": row["messages"]} for row in training])
    base = tunewright.Spec().updated({"model": {"path": MODEL, "weights": "bf16"}, "train": SETTINGS})
    job = base.updated({"data.path": file, "train": {"max_steps": arguments.steps, "batch_size": arguments.batch_size}})
    score_once(out, "untuned", held_out, lambda: base)
    for name in arguments.runs:
        score_once(out, name, held_out, partial(trained, job.updated(*RUNS[name], *arguments.settings), out / name))
        try:
            score_once(out, f"{name} merged", held_out, partial(merged, base, out / name, out / "merged"))
        finally:
            shutil.rmtree(out / "merged", ignore_errors=True)
    report(out)


if __name__ == "__main__":
    main()
