"""Generation: the distribution of samples, continuous batching, log-probabilities and stop strings."""

import itertools
import random
from collections import deque
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tunewright
from tunewright.data.encoder import Example
from tunewright.errors import ModelError, SpecError
from tunewright.models.common import decoding
from tunewright.models.generation import Completion, Request, Sampling, Scheduler, choose_tokens
from tunewright.models.hf.layers import FusedDecoder

from support import tiny, vision_moe
from support.oracle import stock_logits, stock_model

QUESTIONS = ["net", "net cash rose by 7.5 percent", "revenue fell", "what was the total in 2019", "cash"]
ROWS = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]


def row_of(ids):
    return Example(np.array(ids, np.int32), np.zeros(len(ids), bool))


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [(1.0, 1.0, 0), (0.6, 1.0, 0), (1.7, 0.8, 0), (1.0, 0.0, 0), (1e-30, 1.0, 0), (2.0, 1.0, 3), (2.0, 0.7, 4)],
)
def test_samples_follow_transformers_distribution(temperature, top_p, top_k):
    logits, count = torch.tensor([[0.3, 2.0, -1.0, 1.1, -torch.inf, 0.0, 1.5]]), 4000
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or 7)]
    warped = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(top_p)])(None, logits)
    completions = [Completion(1, (), Sampling(temperature, top_p, top_k), random.Random(seed)) for seed in range(count)]
    choose_tokens(completions, logits.expand(count, -1))
    tokens, chances = torch.tensor([one.tokens[0] for one in completions]), warped[0].softmax(0)
    spread = (count * chances * (1 - chances)).sqrt()
    assert ((tokens.bincount(minlength=7) - count * chances).abs() <= 4 * spread).all()
    assert [one.logprobs[0] for one in completions] == pytest.approx(logits[0].log_softmax(0)[tokens].tolist())


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(temperature, damage):
    with pytest.raises(ModelError, match="not finite"):
        choose_tokens([Completion(1, (), Sampling(temperature, 0.9))], torch.tensor([[0.0, damage, 1.0]]))


@pytest.fixture(scope="module", params=["dense", "latent", "llama", "phi3"])
def opened(request, checkpoint, text_file):
    folder = checkpoint(request.param)
    return tiny.load(folder).eval(), stock_model(folder), tiny.packer(folder, text_file)[1]


_SAMPLINGS = st.sampled_from([Sampling(), Sampling(1), Sampling(0.7, 0.9), Sampling(1.3, 1, 5)])
_REQUESTS = st.tuples(
    st.lists(st.integers(20, 200), min_size=1, max_size=12),  # the prompt
    st.lists(st.integers(1, 9), min_size=1, max_size=4),  # each completion's limit
    _SAMPLINGS,
    st.integers(0, 4),  # polls that find nothing before it arrives
)


@settings(max_examples=12)
@given(asked=st.lists(_REQUESTS, min_size=1, max_size=5), room=st.integers(1, 150), prefill_tokens=st.integers(1, 30))
def test_an_answer_is_transformers_whatever_shares_its_batch(opened, asked, room, prefill_tokens):
    model, stock, pack = opened
    arrivals, expected = deque(), []
    for number, (prompt, limits, sampling, delay) in enumerate(asked):
        seeds = [f"{number} {choice}" for choice in range(len(limits))]
        ours = [Completion(limit, (), sampling, random.Random(seed)) for limit, seed in zip(limits, seeds, strict=True)]
        arrivals += [None] * delay + [Request(pack([row_of(prompt)]), ours)]
        expected += [(prompt, one, seed) for one, seed in zip(ours, seeds, strict=True)]
    scheduler = Scheduler(lambda: arrivals.popleft() if arrivals else None, lambda size: room // size, prefill_tokens)
    with mock.patch("tunewright.models.generation._LENGTH_BLOCK", 2):  # so that the cache grows and shrinks
        while arrivals:
            list(model.complete(scheduler))

    for prompt, ours, seed in expected:
        with torch.no_grad():
            logits = stock_logits(stock, pack([row_of(prompt + ours.tokens)]))[len(prompt) - 1 : -1]
        alone = Completion(ours.max_tokens, (), ours.sampling, random.Random(seed))
        for row in logits:
            choose_tokens([alone], row[None])
        assert ours.tokens == alone.tokens and len(ours.tokens) == ours.max_tokens
        assert ours.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["latent", "llama"])
def test_starting_each_step_early_changes_no_answer(checkpoint, text_file, name, monkeypatch):
    """Only a GPU does that. Sequences stop, arrive and make the cache change size while a step is under way."""
    model, pack = tiny.load(checkpoint(name)).eval(), tiny.packer(checkpoint(name), text_file)[1]
    prompts = [pack([row_of(list(range(30 + number, 32 + 3 * number)))]) for number in range(6)]
    stops = [model.generate(prompt, 4 + number, ())[0][-1:] for number, prompt in enumerate(prompts)]

    def answers(slots, delay):
        ours = [Completion(24, stop if number % 3 else ()) for number, stop in enumerate(stops)]
        ours[4].sampling, ours[4].rng = Sampling(1), random.Random(0)
        arrivals = deque(one for pair in zip(prompts, ours, strict=True) for one in [pair, *[None] * delay])

        def poll():
            pair = arrivals.popleft() if arrivals else None
            return pair and Request(pair[0], [pair[1]])

        scheduler = Scheduler(poll, lambda _: slots, 99)
        while arrivals:
            list(model.complete(scheduler))
        return [one.tokens for one in ours]

    want, early = answers(1, 0), []
    monkeypatch.setattr(FusedDecoder if name == "llama" else type(model), "can_capture", lambda _: True)
    monkeypatch.setattr(decoding, "_replayed", lambda step: (step() for _ in itertools.count()))
    monkeypatch.setattr(decoding, "_STEPS_BEFORE_SHRINKING", 1)
    decode = decoding.DecodingBatch._decode
    monkeypatch.setattr(decoding.DecodingBatch, "_decode", lambda batch: decode(batch) or early.append(batch._ahead))
    assert [answers(*sizes) for sizes in ((1, 0), (2, 0), (6, 0), (3, 2), (6, 5))] == [want] * 5
    assert any(early) and not all(early)


def test_a_slot_passes_to_the_next_prompt_at_once_and_samples_share_a_prefill(checkpoint, text_file, monkeypatch):
    model, pack = tiny.load(checkpoint("dense")).eval(), tiny.packer(checkpoint("dense"), text_file)[1]
    passes, prefill, decode = [], model.prefill, model.decode
    monkeypatch.setattr(model, "prefill", lambda batch, cache: passes.append(batch.lengths) or prefill(batch, cache))
    monkeypatch.setattr(model, "decode", lambda ids, cache: passes.append(len(ids)) or decode(ids, cache))
    requests = iter(
        [
            Request(pack([row_of([30] * 5)]), [Completion(6), Completion(2), Completion(4)]),
            Request(pack([row_of([31] * 4)]), [Completion(3)]),
        ]
    )
    list(model.complete(Scheduler(lambda: next(requests, None), lambda _: 3, 100)))
    assert passes == [(5,), 3, (4,), 3, 3, 1, 1]


@pytest.mark.parametrize(
    ("name", "experts"),
    [("vision", "shared"), ("vision", "per_expert"), ("qwen3_5_moe", "per_expert"), ("llava", "none")],
)
def test_the_base_and_the_tuned_model_answer_together_as_each_does_alone(
    checkpoint, image_file, tmp_path, name, experts
):
    folder = tmp_path if name == "qwen3_5_moe" else checkpoint(name)
    if folder == tmp_path:
        vision_moe.write_tiny(folder, name)
    model, (examples, pack) = tiny.load(folder, "train.mtp_weight=0").eval(), tiny.packer(folder, image_file)
    prompts, rows = [pack([example]) for example in examples[:4]], []

    def answers(asked, slots):
        requests = [Request(prompts[n], [Completion(3 + 2 * n)], tuned) for n, tuned in asked]
        list(model.complete(Scheduler(partial(next, iter(requests), None), lambda _: slots, 1000)))
        return [one for request in requests for one in request.completions]

    base = answers([(n, True) for n in range(4)], 1)
    tiny.adapt(model, f"lora.experts={experts}", "lora.tower=true", "lora.projector=true")
    tuned = answers([(n, True) for n in range(4)], 1)
    assert all(one.logprobs != pytest.approx(other.logprobs, abs=1e-3) for one, other in zip(base, tuned, strict=True))
    model.embeddings.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    asked = [(0, False), (1, True), (3, True), (2, False), (0, True), (3, False), (1, False), (2, True)]
    for (n, is_tuned), found in zip(asked, answers(asked, 3), strict=True):
        alone = (tuned if is_tuned else base)[n]
        assert found.tokens == alone.tokens and found.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
    assert name == "llava" or rows.count(3) > 8  # transformers' own loop takes the two in turn


def test_a_free_slot_in_a_large_batch_waits_for_others_but_not_for_long(checkpoint, text_file):
    request = Request(tiny.packer(checkpoint("llama"), text_file)[1]([row_of([30])]), [Completion(1)])
    scheduler = Scheduler(lambda: request, lambda _: 64, 100)
    assert [len(scheduler.admit(running, 2)) for running in (0, 57, 56)] == [64, 0, 8]
    assert [len(scheduler.admit(63, 2)) for _ in range(32)] == [0] * 31 + [1]


def test_a_padded_batch_keeps_within_the_slots_at_its_padded_length(checkpoint, text_file):
    model, pack = tiny.load(checkpoint("phi3")).eval(), tiny.packer(checkpoint("phi3"), text_file)[1]
    waiting = (Request(pack([row_of([30] * size)]), [Completion(12 - size)]) for size in (10, 1, 1, 1))
    rows = set()
    model.embeddings.register_forward_pre_hook(lambda _, inputs: rows.add(len(inputs[0])))
    list(model.complete(Scheduler(lambda: next(waiting, None), lambda length: 48 // length, 100)))
    assert rows == {48 // 21}


def test_a_withdrawn_request_no_longer_holds_up_those_behind_it(checkpoint, text_file):
    prompt, withdrawn = tiny.packer(checkpoint("llama"), text_file)[1]([row_of([30])]), []
    waiting = iter([Request(prompt, [Completion(1)] * 4, True, lambda: withdrawn), Request(prompt, [Completion(1)])])
    scheduler = Scheduler(lambda: next(waiting, None), lambda _: 4, 100)
    assert scheduler.admit(1, 2) == []
    withdrawn.append(True)
    assert [len(request.completions) for request in scheduler.admit(1, 2)] == [1]


def test_padding_does_not_run_past_a_table_of_positions(checkpoint, text_file, tmp_path):
    config = transformers.GPT2Config(n_positions=16, n_embd=16, n_layer=1, n_head=2, vocab_size=320)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    model, pack = tiny.load(tmp_path).eval(), tiny.packer(checkpoint("llama"), text_file)[1]
    requests = [Request(pack([row_of([30] * size)]), [Completion(16 - size)]) for size in (14, 2)]
    waiting = iter(requests)
    list(model.complete(Scheduler(lambda: next(waiting, None), lambda _: 2, 100)))
    for request in requests:
        (one,) = request.completions
        assert [one.tokens] == model.generate(request.prompt, one.max_tokens, ())


@pytest.fixture(scope="module", params=["latent", "llama"])
def run(request, checkpoint, text_file, tmp_path_factory):
    spec = tiny.spec_for(checkpoint(request.param), text_file, "train.max_steps=2")
    return tunewright.train(spec, tmp_path_factory.mktemp("tuned") / "run")


def test_a_seed_gives_a_row_the_same_samples_in_any_batch(run):
    options = {"max_new_tokens": 8, "temperature": 1, "top_p": 0.95, "seed": 7}
    answers = tunewright.generate(run, ROWS, n=3, **options)
    assert len({answer.tokens for answer in answers}) == 15
    assert tunewright.generate(run, ROWS[::-1], batch_size=2, **options) == answers[::3][::-1]
    assert tunewright.generate(run, [ROWS[1]] * 3, **options) == answers[3:6]
    assert tunewright.generate(run, ROWS[:1], n=3, batch_size=2, **options) == answers[:3]
    unseeded = [tunewright.generate(run, ROWS[:1], **options | {"seed": seed})[0].tokens for seed in (8, None, None)]
    assert len({answers[0].tokens, *unseeded}) == 4


def test_log_probabilities_are_the_merged_models_and_sum_to_the_trainers_loss(run, text_file, tmp_path):
    answers = tunewright.generate(run, ROWS, max_new_tokens=8, temperature=0.8, top_k=20, seed=0)
    merged = tmp_path / "merged"
    tunewright.export(run, merged, to="merged", float32=True)
    words, pack = transformers.AutoTokenizer.from_pretrained(merged), tiny.packer(merged, text_file)[1]
    stock, trained = stock_model(merged), tiny.load(merged, "train.mtp_weight=0")
    tiny.adapt(trained, "lora.alpha=1e-12")
    for row, answer in zip(ROWS, answers, strict=True):
        asked = {"add_generation_prompt": True, **run.spec.data.template_args}
        prompt = words.apply_chat_template(row["messages"], **asked)["input_ids"]
        ids = np.array([*prompt, *answer.tokens], np.int32)
        batch = pack([Example(ids, np.arange(len(ids)) >= len(prompt))])
        expected = stock_logits(stock, batch)[len(prompt) - 1 : -1].log_softmax(1)[
            range(len(answer.tokens)), answer.tokens
        ]
        assert answer.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert -np.mean(answer.logprobs) == pytest.approx(tiny.run_batch(trained, [batch]).loss, abs=1e-4)


@pytest.mark.parametrize("name", ["vision", "llava"])
def test_one_question_about_different_images_gets_unrelated_samples(checkpoint, tmp_path, name):
    rows = []
    for shade in range(6):
        Image.new("RGB", (64, 64), (shade, 0, 0)).save(file := tmp_path / f"{shade}.png")
        parts = [{"type": "image", "image": str(file)}, {"type": "text", "text": "net"}]
        rows.append({"messages": [{"role": "user", "content": parts}]})
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 4}
    answers = [one.tokens for one in tunewright.generate(checkpoint(name), rows, **options)]
    assert len(set(answers)) == 6
    assert tunewright.generate(checkpoint(name), rows[3:4], **options)[0].tokens == answers[3]


def test_an_answer_ends_before_its_first_stop_string(run):
    options = {"max_new_tokens": 24, "temperature": 1, "seed": 1}
    (whole,) = tunewright.generate(run, ROWS[:1], **options)
    stop = next(text for at in range(6, 24) if (text := whole.text[at : at + 2]).isascii())
    (cut,) = tunewright.generate(run, ROWS[:1], stop=stop, **options)
    assert (cut.text, cut.finished) == (whole.text.partition(stop)[0], True)
    assert len(cut.tokens) < len(whole.tokens)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": -1}, "temperature must"),
        ({"temperature": float("nan")}, "temperature must"),
        ({"temperature": 1, "top_p": 1.5}, "top_p must"),
        ({"temperature": 1, "n": 0}, "n at least 1"),
        ({"n": 4}, "Give a temperature"),
        ({"top_k": 4}, "Give a temperature"),
        ({"stop": ""}, "cannot be empty"),
        ({"stop": [2]}, "takes strings"),
        ({"temperature": 1, "n": 2.0}, "whole numbers"),
    ],
)
def test_options_that_cannot_act_are_refused_before_a_model_is_opened(options, words):
    with pytest.raises(SpecError, match=words):
        tunewright.generate("/nowhere", ROWS, **options)
