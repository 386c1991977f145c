"""Teach SmolLM2-135M by GRPO to say which of two numbers is larger, and score it on pairs that it has not seen.

    python benchmarks/grpo_learns.py [KEY=VALUE...] [--seeds 0 1 2] [--shuffled] [--ample]

With --shuffled, each step's rewards are dealt out at random among its answers, as a control. Each result is printed as
one line of JSON. An answer has the right format if it ends within the limit, and its last number is one of the two.
"""

import argparse
import json
import random
import tempfile
import time
from itertools import combinations
from statistics import fmean, stdev

import tunewright
from tunewright.data.metrics import score_text
from tunewright.training.rewards import Rewards

SETTINGS = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "objective": "grpo",
    "data.system": "Answer briefly.",
    "grpo": {"reward": "number", "max_new_tokens": 12},
    "train": {"batch_size": 4, "max_steps": 24},
}
HELD_OUT, AMPLE_TOKENS = 200, 80


def make_rows():
    rng, pairs = random.Random(0), list(combinations(range(10, 100), 2))
    rng.shuffle(pairs)
    shown = [rng.sample(pair, 2) for pair in pairs[: HELD_OUT + 1000]]
    rows = [{"prompt": f"Which is larger, {a} or {b}?", "answer": max(a, b), "id": min(a, b)} for a, b in shown]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def judge(model, rows, max_new_tokens):
    """Return whether each greedy answer is right, and the shares that separate format from correctness."""
    answers = tunewright.generate(model, rows, max_new_tokens=max_new_tokens, batch_size=64)
    right, other = (
        [
            one.finished * score_text("number", str(row[key]), one.text).em
            for row, one in zip(rows, answers, strict=True)
        ]
        for key in ("answer", "id")
    )
    formatted = sum(right) + sum(other)
    shares = {
        "reward": fmean(right),
        "format": formatted / len(rows),
        "right_if_formatted": sum(right) / (formatted or 1),
    }
    return right, {key: round(share, 3) for key, share in shares.items()} | {"example": answers[0].text}


def shuffle_rewards(seed):
    def shuffled(rewards, prompts, rollouts, *steps):
        score(rewards, prompts, rollouts, *steps)
        for rollout, reward in zip(rollouts, rng.sample([one.reward for one in rollouts], len(rollouts)), strict=True):
            rollout.reward = reward

    rng, Rewards.score = random.Random(seed), shuffled


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--shuffled", action="store_true")
parser.add_argument("--ample", action="store_true", help=f"also score the base with {AMPLE_TOKENS} new tokens")
arguments, score = parser.parse_intermixed_args(), Rewards.score
spec, (training, held_out) = tunewright.Spec().updated(SETTINGS, *arguments.settings), make_rows()

before, shares = judge(spec, held_out, spec.grpo.max_new_tokens)
print(json.dumps({"model": "base"} | shares), flush=True)
for seed in arguments.seeds:
    if arguments.shuffled:
        shuffle_rewards(seed)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        run = tunewright.train(spec.updated({"train.seed": seed}), f"{folder}/run", data=training)
        result = {"seed": seed, "shuffled": arguments.shuffled, "seconds": round(time.perf_counter() - started)}
        after, shares = judge(run, held_out, spec.grpo.max_new_tokens)
        gains = [now - then for now, then in zip(after, before, strict=True)]
        margin = 1.96 * stdev(gains) / len(gains) ** 0.5
        result |= shares | {"gain": [round(fmean(gains) + side * margin, 3) for side in (0, -1, 1)]}
        print(json.dumps(result | {"sampled": [round(step["reward"], 2) for step in run.events("step")]}), flush=True)
if arguments.ample:
    print(json.dumps({"model": "base, with ample tokens"} | judge(spec, held_out, AMPLE_TOKENS)[1]))
