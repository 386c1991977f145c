"""SmolLM2 on real BizBench rows, beside a plain transformers and PEFT loop."""

import json
import math
import random
from itertools import combinations

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data.loader import batch_indices

from support import tiny
from support.oracle import stock_model
from support.outside import SMOL_LM, hub_model, shared


def shortest(name, count, tokenizer):
    rows = [
        [
            {"role": "user", "content": f"{row['context']}\n\n{row['question']}"},
            {"role": "assistant", "content": f"{row['program'].strip()}\n\n{row['answer']}"},
        ]
        for row in map(json.loads, shared(f"data/bizbench/{name}.jsonl").read_bytes().splitlines())
    ]
    return sorted(rows, key=lambda messages: len(tokenizer.apply_chat_template(messages)["input_ids"]))[:count]


def plain_losses(folder, tokenizer, steps, spec):
    """Only the initial A factors and the order of rows come from Tunewright."""
    model = get_peft_model(stock_model(folder), LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"))
    for target, adapter in tiny.add_adapters(tiny.load(folder), spec.lora, spec.train.seed).items():
        model.base_model.model.get_submodule(target.name).lora_A["default"].weight.data.copy_(adapter.a)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1)
    cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / len(steps))) / 2)
    for rows in steps[:5]:
        encoded, total = [], 0.0
        for messages in rows:
            ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # less the newline after the turn
            prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
            encoded.append((torch.tensor([ids]), torch.tensor([[-100] * prompt + ids[prompt:]])))
        count = sum((labels != -100).sum() for _, labels in encoded)
        for ids, labels in encoded:
            loss = model(input_ids=ids, labels=labels, num_items_in_batch=count).loss
            loss.backward()
            total += loss.item()
        yield total, torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
        optimizer.step()
        cosine.step()
        optimizer.zero_grad()


@pytest.mark.slow
def test_it_learns_and_takes_the_same_steps_as_peft(tmp_path, record_property):
    folder = hub_model(SMOL_LM, weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    training, held_out = shortest("train", 64, tokenizer), shortest("test", 32, tokenizer)
    files = {
        key: write_rows(tmp_path / key, [{"messages": messages} for messages in rows])
        for key, rows in (("data.path", training), ("data.validation", held_out))
    }
    spec = tunewright.Spec().updated(files, f"model.path={SMOL_LM}", "train.batch_size=4", "train.device=cpu")
    run = tunewright.train(spec, tmp_path / "run")
    before, after = (event["loss"] for event in run.events("validation"))
    record_property("held-out loss", (before, after))
    assert after < 0.8 * before and run.spec.model.revision == folder.name

    steps = [[training[row] for row in batch] for batch in batch_indices(64, spec.train)]
    theirs = torch.tensor(list(plain_losses(folder, tokenizer, steps, spec)))
    ours = torch.tensor([(event["loss"], event["grad_norm"]) for event in run.events("step")[:5]])
    record_property("largest difference in loss", (ours - theirs)[:, 0].abs().max().item())
    assert ours.flatten().tolist() == pytest.approx(theirs.flatten().tolist(), rel=1e-4)


@torch.no_grad()
def stock_loss(folder, rows):
    """On the answers, in the dtype in which transformers loads the weights, and with exact arithmetic."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), stock_model(folder, dtype="auto").float()
    total = 0.0
    for messages in rows:
        ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        total += model(input_ids=torch.tensor([ids]), labels=torch.tensor([[-100] * prompt + ids[prompt:]])).loss.item()
    return total / len(rows)


def test_the_merge_of_three_steps_keeps_their_gain(tmp_path, record_property):
    folder = hub_model(SMOL_LM, weights=True)
    questions = [f"What colour is box {number}?" for number in range(4)]
    rows = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Teal."}] for text in questions]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages} for messages in rows])
    files = {"model.path": SMOL_LM, "data.path": data, "data.validation": str(data)}
    run = tunewright.train(tunewright.Spec().updated(files, "train.max_steps=3", "train.device=cpu"), tmp_path / "run")
    before, after = (event["loss"] for event in run.events("validation"))
    tunewright.export(run, tmp_path / "merged", to="merged")
    kept = (stock_loss(folder, rows) - stock_loss(tmp_path / "merged", rows)) / (before - after)
    record_property("share of the gain kept", kept)
    assert kept == pytest.approx(1, abs=0.1)


@pytest.mark.long
def test_grpo_raises_the_held_out_reward(tmp_path):
    """This is the task of benchmarks/grpo_learns.py, at a higher learning rate for a fifth of the steps."""
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in rng.sample(list(combinations(range(10, 100), 2)), 56)]
    rows = [{"prompt": f"Which is larger, {a} or {b}?", "answer": max(a, b)} for a, b in pairs]
    grpo = {"reward": "number", "max_new_tokens": 12}
    spec = tunewright.Spec().updated({"model.path": hub_model(SMOL_LM), "objective": "grpo", "grpo": grpo})
    spec = spec.updated("data.system=Answer briefly.", "train.batch_size=4", "train.lr=3e-4", "train.schedule=constant")
    run = tunewright.train(spec.updated("train.max_steps=5"), tmp_path / "run", data=rows[24:], validation=rows[:24])
    before, after = (event["reward"] for event in run.events("validation"))
    assert before < 0.1 and after > 0.4
