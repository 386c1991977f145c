"""Write a full-size Super VL stand-in, and real finance rows to train it on.

    python benchmarks/real_rows.py OUT --config config.json --tatqa tatqa_dataset_dev.json --bizbench train.jsonl
    tunewright train --model OUT/model --data OUT/train.jsonl --out OUT/run model.init=random data.validation=0.05

As in NVIDIA's cookbook, TAT-QA's span questions get an image (here drawn from the real table), its other questions get
text, and BizBench's are answered with their program as the reasoning.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from tunewright.benchmark.debug_model import write_debug_model
from tunewright.cookbook.rows import Row, chat_row, draw_table, write_rows


def tatqa_rows(file: Path, out: Path) -> Iterator[Row]:
    for number, context in enumerate(json.loads(file.read_bytes())):
        table, image = context["table"]["table"], f"{number}.png"
        draw_table(table, 1275, min(1100, max(432, 48 * len(table)))).save(out / image)
        evidence = "\n".join(" | ".join(row) for row in table)
        for question in (question for question in context["questions"] if question["answer_from"] == "table"):
            spans = isinstance(question["answer"], list)
            answer = f"{' | '.join(question['answer']) if spans else question['answer']} {question['scale']}".strip()
            target = f"<think>\n{question['derivation'] or 'It is on the page.'}</think>{answer}"
            yield chat_row(
                question["question"] if spans else f"{evidence}\n{question['question']}", target, spans and image
            )


def bizbench_rows(file: Path) -> Iterator[Row]:
    for row in map(json.loads, file.read_bytes().splitlines()):
        yield chat_row(
            f"{row['context']}\n{row['question']}", f"<think>\n{row['program'].strip()}</think>{row['answer']}"
        )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("out", type=Path)
for option in ("--config", "--tatqa", "--bizbench"):
    parser.add_argument(option, type=Path, required=True)
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
write_debug_model(arguments.out / "model", json.loads(arguments.config.read_bytes()), tokenizer)
rows = [
    *tatqa_rows(arguments.tatqa, arguments.out),
    *random.Random(0).sample([*bizbench_rows(arguments.bizbench)], 400),
]
print(len(rows), "rows in", write_rows(arguments.out / "train.jsonl", rows))
