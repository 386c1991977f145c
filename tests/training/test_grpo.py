"""GRPO and on-policy distillation: held to TRL on fixed samples, to one process's result, and to bad rewards."""

import json
import math
import random
import re
import shutil
from copy import deepcopy
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data.columns import Columns
from tunewright.data.encoder import Example
from tunewright.data.schemas import parse_row
from tunewright.errors import CheckError, DataError, RunError, SpecError
from tunewright.models.common.context import ForwardContext
from tunewright.runs.folder import checkpoint_folder
from tunewright.training.objectives.grpo import Grpo
from tunewright.training.rewards import Rewards
from tunewright.training.sampler import Rollout, Sampler

from support import moe_families, ranks, tiny, toy_rewards, vision_moe
from support.oracle import assert_near, stock_model

pytestmark = pytest.mark.filterwarnings("ignore::trl.import_utils.TRLExperimentalWarning")

EVEN, PATCHY = (f"{toy_rewards.__file__}:{name}" for name in ("even", "patchy"))
GRPO = "objective=grpo", "grpo.generations=4", "grpo.max_new_tokens=7", f"grpo.reward={EVEN}", "train.max_steps=2"
STEADY = "train.max_grad_norm=0", "train.schedule=constant", "train.warmup=0", "train.save_every=1"


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    """Two are long enough for their answers to share them."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(tiny.WORDS, k=words)) for words in (5, 90, 9, 80)]
    rows = [{"prompt": [{"role": "user", "content": text}], "level": level} for level, text in enumerate(texts)]
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture
def sampled(monkeypatch):
    """The latest step's prompts and rollouts. Answers end at any of many tokens, so that their lengths differ."""
    latest, sample = {}, Sampler.sample

    def keeping(sampler, batch, **options):
        sampler.stop_ids |= set(range(40, 80))
        latest.update(prompts=batch.rows, rollouts=sample(sampler, batch, **options))
        return latest["rollouts"]

    monkeypatch.setattr(Sampler, "sample", keeping)
    return latest


def trl_step(model, folder, file, sampled, out, rewards, trained, mismatch=None, **options):
    """Give TRL our samples and the `trained` weights, and return its advantages and figures."""
    settings = trl.GRPOConfig(
        out, use_cpu=True, bf16=False, gradient_checkpointing=False, per_device_train_batch_size=16,
        num_generations=4, max_completion_length=7, report_to=[], **options,
    )  # fmt: skip
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>", pad_token="<|im_end|>")
    trainer = trl.GRPOTrainer(model, rewards, settings, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    for name, tensor in trained.items():  # only now, since TRL has taken its reference
        model.get_parameter(name).data.copy_(tensor)
    rollouts, asked = sampled["rollouts"], [sampled["prompts"][one.row] for one in sampled["rollouts"]]

    def our_samples(prompt_ids, *_):
        assert prompt_ids == [prompt.ids.tolist() for prompt in asked]
        return [one.tokens for one in rollouts], None, None

    trainer._generate_single_turn, trainer.current_gradient_accumulation_steps = our_samples, 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([deepcopy(rows[prompt.line - 1]) for prompt in asked])
    if mismatch:
        logprobs = [torch.tensor(one.logprobs) for one in rollouts]
        inputs["sampling_per_token_logps"] = torch.nn.utils.rnn.pad_sequence(logprobs, batch_first=True)
        trainer.use_vllm = True
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    names = {"reward": "reward", "reward_std": "reward_std", "equal_groups": "frac_reward_zero_std"}
    names |= {"answer_length": "completions/mean_length"} | ({"kl": "kl"} if settings.beta else {})
    figures = {ours: trainer._metrics["train"][name][-1] for ours, name in names.items()}
    return inputs["advantages"].tolist(), figures | {"loss": loss.item()}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ((), {}),
        (("grpo.loss=dr_grpo", "grpo.scale_rewards=none"), {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (("grpo.loss=cispo", "grpo.temperature=0.7"), {"loss_type": "cispo", "temperature": 0.7}),
        (("grpo.beta=0.3", "grpo.temperature=1.2"), {"beta": 0.3, "temperature": 1.2}),
        (("grpo.scale_rewards=batch",), {"scale_rewards": "batch", "vllm_importance_sampling_mode": "token_truncate"}),
    ],
)
def test_all_weights_match_trl_on_the_same_samples(
    checkpoint, prompts, tmp_path, sampled, last_gradients, monkeypatch, settings, options
):
    """The last case spoils the sampler's log-probabilities, some of them past the cap on the correction."""
    mismatch, found, score, rng = "vllm_importance_sampling_mode" in options, [], Grpo._scored, random.Random(0)

    def spoiling(objective, trainer, batch, own):
        found[:] = [objective]
        for one in own if mismatch else ():
            one.logprobs = [value + rng.gauss(0, 1) for value in one.logprobs]
        return score(objective, trainer, batch, own)

    monkeypatch.setattr(Grpo, "_scored", spoiling)
    folder, rewards = checkpoint("llama"), {"reward": [PATCHY, "python:by_length"], "reward_weights": [1, 0.5]}

    async def by_length(completion_ids, level, **_):
        return [None if n < 2 else len(ids) for n, ids in zip(level, completion_ids, strict=True)]

    spec = tiny.spec_for(folder, prompts, *GRPO, *STEADY, "method=full", "train.lr=1e-3", {"grpo": rewards}, *settings)
    run = tunewright.train(spec.updated("train.pack_tokens=200"), tmp_path / "run", reward=[PATCHY, by_length])
    model, trained = stock_model(folder), load_file(checkpoint_folder(run, 1) / "weights.safetensors")
    functions, options = [toy_rewards.patchy, by_length], options | {"reward_weights": [1, 0.5]}
    advantages, want = trl_step(model, folder, prompts, sampled, tmp_path, functions, trained, mismatch, **options)

    step, rollouts = run.events("step")[-1], sampled["rollouts"]
    assert list(found[0]._advantages.values()) == pytest.approx(advantages, abs=1e-5)
    if spec.grpo.scale_rewards == "batch":  # TRL then counts only a batch that is all alike
        want["equal_groups"] = sum(not any(advantages[at : at + 4]) for at in range(0, 16, 4)) / 4
    assert {key: step[key] for key in want} == pytest.approx(want, rel=1e-4, abs=1e-6)
    assert_near(last_gradients, {name: p.grad for name, p in model.named_parameters()})
    assert None in [one.reward for one in rollouts] and len({len(one.tokens) for one in rollouts}) > 2
    assert step["rows"] == 4 and 0 < step["equal_groups"] < 1 and step["computed_tokens"] < step["tokens"]
    assert (step["supervised_tokens"] == step["sampled_tokens"]) == bool(spec.grpo.beta)
    assert (step["sampler_kl"] > 0.1) if mismatch else (step["sampler_kl"] < 1e-9)
    assert step["entropy"] > 0 and step["rewards"].keys() == {"toy_rewards.py:patchy", "by_length"}


def test_the_reference_is_the_adapter_that_the_run_began_with(checkpoint, prompts, tmp_path, sampled, last_gradients):
    """It must be so after a resume too, once that adapter's files have gone."""
    folder, adapter = checkpoint("llama"), tmp_path / "adapter"
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(stock_model(folder), config)
    model.save_pretrained(adapter)
    spec = tiny.spec_for(folder, prompts, *GRPO, *STEADY, "grpo.beta=0.5", f"lora.init={adapter}")
    run = tunewright.train(spec, tmp_path / "run")
    first, unbroken = run.events("step")
    shutil.rmtree(adapter)
    (run.path / "latest_checkpointed_iteration.txt").write_text("1")
    resumed = tunewright.train(spec, run.path, resume=True).events("step")[-1]
    assert first["kl"] < 1e-9 < 1e-3 < resumed["kl"] == unbroken["kl"] and run.events("resume")

    saved = load_file(checkpoint_folder(run, 1) / "adapter.safetensors")
    names = {name: f"base_model.model.{name}.default.weight" for name in saved}
    trained = {names[name]: tensor for name, tensor in saved.items()}
    _, want = trl_step(model, folder, prompts, sampled, tmp_path, toy_rewards.even, trained, beta=0.5)
    assert {key: resumed[key] for key in want} == pytest.approx(want, rel=1e-4, abs=1e-6)
    assert_near(last_gradients, {name: model.get_parameter(theirs).grad for name, theirs in names.items()})

    (run.path / "reference.safetensors").unlink()
    with pytest.raises(RunError, match=r"reference\.safetensors is missing"):
        tunewright.train(spec, run.path, resume=True)


def folder_of(name, checkpoint, tmp_path):
    if name in tiny.CONFIGS or name == "llava":
        return checkpoint(name)
    (vision_moe if name in vision_moe.FAMILIES else moe_families).write_tiny(tmp_path / name, name)
    return tmp_path / name


@pytest.mark.parametrize("name", ["vision", "llava", "qwen3_5_moe", "gemma2", "lfm2"])
def test_the_trainer_sees_what_the_sampler_saw_in_every_kind_of_family(checkpoint, tmp_path, name):
    """The rows are supervised ones, whose answers are left out of the prompts."""
    file = tiny.write_data(tmp_path, images=name not in ("gemma2", "lfm2"), count=4)
    spec = tiny.spec_for(folder_of(name, checkpoint, tmp_path), file, *GRPO, "grpo.temperature=1.5")
    run = tunewright.train(spec.updated("train.recompute=full", "data.validation=0.25"), tmp_path / "run")
    steps = run.events("step")
    assert all(step["sampler_kl"] < 1e-8 and step["grad_norm"] > 0 for step in steps)
    assert (steps[0]["images"] > 0) == (name not in ("gemma2", "lfm2"))


@pytest.mark.parametrize("name", ["latent", "qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "glm4_moe"])
def test_replaying_the_routing_removes_most_of_the_mismatch(checkpoint, prompts, tmp_path, monkeypatch, name):
    """The sampler's routers are made to choose at random. Only by replaying them does the trainer agree with it."""
    replayed = ForwardContext.replayed

    def at_random_when_sampling(context, router):
        if context.cache is None:
            return replayed(context, router)
        top_k = getattr(router, "top_k", None) or router.config.top_k
        return torch.rand(context.tokens, len(router.weight)).topk(top_k).indices

    monkeypatch.setattr(ForwardContext, "replayed", at_random_when_sampling)
    spec = tiny.spec_for(folder_of(name, checkpoint, tmp_path), prompts, *GRPO, "train.recompute=full")
    steps = tunewright.train(spec, tmp_path / "replayed").events("step")
    assert all(step["sampler_kl"] < 1e-10 and step["computed_tokens"] < step["tokens"] for step in steps)
    monkeypatch.setattr(Example, "routes", property(lambda _: (), lambda *_: None))
    (step,) = tunewright.train(spec.updated("train.max_steps=1"), tmp_path / "own").events("step")
    assert step["sampler_kl"] > 1e-8 and step["sampler_kl"] > 1000 * steps[0]["sampler_kl"]


@pytest.mark.parametrize("settings", [("grpo.beta=0.1",), ("method=full", "train.lr=1e-3", "train.batch_size=1")])
def test_two_processes_give_one_processs_result(checkpoint, tmp_path, settings):
    file = tiny.write_data(tmp_path, images=True, count=7)
    spec = tiny.spec_for(checkpoint("vision"), file, *GRPO, "train.batch_size=3", "data.validation=0.3", *settings)
    one, two = (ranks.train(spec.updated(f"parallel.processes={n}"), tmp_path / str(n)) for n in (1, 2))
    for kind, keys in ("step", ("reward", "entropy", "grad_norm", "loss", "tokens")), ("validation", ("reward",)):
        ours, theirs = ([[event[key] for key in keys] for event in run.events(kind)] for run in (two, one))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(ranks.saved(two), ranks.saved(one), rtol=0, atol=1e-4)
    assert two.spec.parallel.shard == 1


def test_a_failing_reward_names_its_row_and_the_run_resumes_to_the_same_weights(checkpoint, prompts, tmp_path):
    spec = tiny.spec_for(checkpoint("latent"), prompts, *GRPO, "train.max_steps=4", "grpo.beta=0.1")
    (file := tmp_path / "mine.py").write_text(f"from {toy_rewards.__name__} import failing_later as score")
    spec = spec.updated(f"grpo.reward={file}:score")
    with pytest.raises(SpecError, match=r"row of line 3, with the answer .*ZeroDivisionError.*Step 2 is saved"):
        tunewright.train(spec, tmp_path / "run")
    run = tunewright.Run(tmp_path / "run")
    assert run.saved_steps == [2] and run.events()[-1]["event"] == "error"

    file.write_text(f"from {toy_rewards.__name__} import even as score")
    resumed, unbroken = tunewright.train(spec, run.path, resume=True), tunewright.train(spec, tmp_path / "unbroken")
    torch.testing.assert_close(ranks.saved(resumed), ranks.saved(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda level, **_: [math.nan if n == 1 else 0 for n in level], r"row of line 2, with the answer .*NaN"),
        (lambda level, **_: [math.inf if n == 3 else 0 for n in level], r"row of line 4, with the answer .*inf"),
        (lambda **_: [1], r"On the rows of .* together, .* returned \[1\] for 16"),
        (lambda completions, solution: [], "missing a required argument: 'solution'"),
    ],
)
def test_a_bad_reward_stops_the_run(checkpoint, prompts, tmp_path, reward, message):
    with pytest.raises(SpecError, match=message):
        tunewright.train(tiny.spec_for(checkpoint("llama"), prompts, *GRPO), tmp_path / "run", reward=reward)


def test_a_run_in_which_no_group_differs_stops_and_says_why(checkpoint, tmp_path, caplog):
    rows = [{"prompt": f"cost {number}", "answer": number} for number in range(32)]
    spec = tiny.spec_for(checkpoint("llama"), "", *GRPO, "grpo.reward=boxed", "grpo.generations=2")
    spec = spec.updated("grpo.max_new_tokens=2", "train.batch_size=32", "train.max_steps=50")
    with pytest.raises(CheckError, match=r"Up to step 5, .* never differed.* was 0\. \d+% .* grpo\.max_new_tokens"):
        tunewright.train(spec, tmp_path / "long", data=rows)
    steps = tunewright.Run(tmp_path / "long").events("step")
    assert [(step["tokens"], step["packs"], step["grad_norm"]) for step in steps] == [(0, 0, 0)] * 4
    run = tunewright.train(spec.updated("train.max_steps=1"), tmp_path / "short", data=rows)
    assert "never differed" in caplog.text and "never differed" in run.events("end")[0]["notes"][0]
    with pytest.raises(DataError, match=r"exceed the model's 2048; lower grpo\.max_new_tokens"):
        tunewright.train(spec.updated("grpo.max_new_tokens=4096"), tmp_path / "room", data=rows)


def test_it_learns_a_checkable_answer_and_exports_the_checkpoint_with_the_best_reward(checkpoint, tmp_path):
    """Supervised training leaves the model torn between two answers to each question, of which one is right."""
    pairs = {"cost": ("rose", "fell"), "cash": ("by", "in"), "net": ("the", "percent")}
    torn = [{"prompt": asked, "completion": one} for asked, both in pairs.items() for one in (*both, both[1])]
    spec = tiny.spec_for(checkpoint("latent"), "", "method=full", "train.batch_size=9", "train.max_steps=60")
    tunewright.export(tunewright.train(spec, tmp_path / "torn", data=torn), start := tmp_path / "start", to="merged")
    rows = [{"prompt": asked, "answer": right} for asked, (right, _) in pairs.items()]
    spec = tiny.spec_for(start, "", "objective=grpo", "grpo.max_new_tokens=8", "train.lr=1e-2", "train.max_steps=16")
    run = tunewright.train(spec.updated("train.validate_every=4"), tmp_path / "run", data=rows, validation=rows)
    rewards = {event["step"]: event["reward"] for event in run.events("validation")}
    assert rewards[0] == 0 and rewards[run.best_step] == max(rewards.values()) == 1
    shown = run.events("step")[0]["answers"]
    assert [one["reward"] for one in shown] == [1, 0] and shown[0]["answer"] in ("rose", "by", "the")

    tunewright.export(run, tmp_path / "merged", to="merged")
    assert [one.text for one in tunewright.generate(tmp_path / "merged", rows)] == [row["answer"] for row in rows]
    assert "GRPO" in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize(
    ("opening", "answer", "finished", "reward"),
    [
        ("<think>\n", "6?</think>7", True, 1),
        ("<think>\n", "7", True, 0),
        ("<think></think>", "7", True, 1),
        ("<think></think>", "7", False, 0),
    ],
)
def test_a_metric_rewards_only_an_answer_that_a_server_would_show(opening, answer, finished, reward):
    prompt = Example([], [], text=f"assistant\n{opening}", scoring={"reference": "7", "task": ""})
    Rewards(["number"], None).score([prompt], [rollout := Rollout(0, [], [], (), answer, finished)], 0, 1)
    assert rollout.reward == reward


def test_adapters_are_asked_as_they_were_trained(checkpoint, prompts, tmp_path):
    spec = tiny.spec_for(checkpoint("latent"), prompts, "train.max_steps=1")
    start = tunewright.train(spec, tmp_path / "start", data=[{"prompt": "cost", "completion": "rose"}])
    run = tunewright.train(spec.updated(*GRPO, f"lora.init={start.path}"), tmp_path / "run")
    assert run.spec.data.template_args == start.spec.data.template_args == {"enable_thinking": False}


def test_rewards_get_each_layouts_prompt_and_columns(checkpoint, tmp_path):
    asked, seen = [{"role": "user", "content": "cost"}], {}
    gym = {"input": [{"role": "user", "type": "message", "content": [{"type": "input_text", "text": "cost"}]}]}
    rows = [
        {"prompt": "cost"},
        {"prompt": asked, "answer": ["a", "b"], "solution": "c"},
        {"messages": [*asked, {"role": "assistant", "content": "7"}]},
        {"instruction": "cost", "output": "8"},
        {"prompt": "cost", "chosen": "9", "rejected": "0"},
        {"responses_create_params": gym, "question": "Cost?", "expected_answer": 10, "agent_ref": {"name": "math"}},
        {"responses_create_params": {"input": "cost"}, "count": 11},
    ]

    def record(prompts, completions, id, reference, answer, count, **_):
        seen.update(zip(id, zip(prompts, completions, reference, answer, count, strict=True), strict=True))
        return [random.random() for _ in id]

    file = write_rows(tmp_path / "rows.jsonl", [row | {"id": number} for number, row in enumerate(rows)])
    spec = tiny.spec_for(checkpoint("llama"), file, *GRPO, "train.batch_size=7", "train.max_steps=1")
    tunewright.train(spec, tmp_path / "run", reward=record)
    prompts, completions, references, answers, counts = zip(*(seen[number] for number in range(7)), strict=True)
    assert len({tuple(row.input_ids) for row in tunewright.show_data(spec)}) == 1
    assert prompts[:4] == ("cost", asked, asked, "cost") and list(map(type, completions[:2])) == [str, list]
    assert references == (None, None, "7", "8", "9", "10", None)
    assert answers[1] == ["a", "b"] and counts[6] == 11


def test_one_files_rewards_share_its_state_and_one_event_loop(checkpoint, prompts, tmp_path):
    """A semaphore that has made a task wait belongs to that task's loop, as a judge's client does."""
    (file := tmp_path / "judge.py").write_text(
        """
import asyncio
limit, verdicts = asyncio.Semaphore(1), []
async def ask(ids):
    async with limit:
        return await asyncio.sleep(0, ids[0])
async def judged(completion_ids, **_):
    verdicts[:] = await asyncio.gather(*map(ask, completion_ids))
    return verdicts
def again(**_):
    return verdicts
"""
    )
    spec = tiny.spec_for(checkpoint("llama"), prompts, *GRPO, f"grpo.reward={file}:judged,{file}:again")
    last = tunewright.train(spec, tmp_path / "run").events("step")[1]
    assert last["rewards"]["judge.py:judged"] == last["rewards"]["judge.py:again"] > 0


ASKED, BEGUN = [{"role": "user", "content": "cost"}], {"role": "assistant", "content": "rose"}
GYM = {"responses_create_params": {"input": "cost"}}


@pytest.mark.parametrize(
    ("row", "mapped", "outcome"),
    [
        (GYM | {"expected_answer": 4, "count": 3, "answer": 5}, "count", "3"),
        (GYM | {"expected_answer": 4}, "count", "4"),
        ({"messages": ASKED, "answer": 5, "count": 5}, "count", "5"),
        ({"messages": ASKED, "answer": 5, "count": 3}, "count", "count is mapped, but"),
        ({"messages": [*ASKED, BEGUN], "answer": ""}, None, "rose"),
        ({"messages": [*ASKED, BEGUN], "answer": math.nan}, None, "rose"),
        ({"prompt": [*ASKED, BEGUN]}, None, "its prompt ends with an assistant turn"),
        ({"prompt": [*ASKED, BEGUN], "answer": 5}, None, "its prompt ends with an assistant turn"),
        ({"prompt": "cost", "completion": "fell", "label": False}, None, "its label is false"),
    ],
)
@pytest.mark.parametrize("reward", ["exact", EVEN])
def test_a_row_has_the_reference_that_its_author_means_or_is_refused(checkpoint, row, mapped, outcome, reward):
    columns = {"data.columns": {"completion": mapped} if mapped else {}}
    spec = tiny.spec_for(checkpoint("llama"), "", *GRPO, f"grpo.reward={reward}", columns)
    (shown,) = tunewright.show_data(spec, [row])
    assert shown.reference == outcome or outcome in (shown.skipped or "").partition(";")[0]


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        ({"answer": 7, "label": "easy"}, "reference is None, since its label may be a class"),
        ({"answer": 7, "solution": "It is 7."}, "reference is None, since answer and solution could each be"),
        ({"input": "a hidden test"}, "is shown input with the prompt, unless data.columns.input= is set"),
        ({"answer": 7, "text": "net", "reference": "cash", "level": 1}, None),
    ],
)
def test_a_column_that_changes_a_prompts_meaning_is_reported(checkpoint, columns, note):
    notes = tunewright.check_data(tiny.spec_for(checkpoint("llama"), "", *GRPO), [{"prompt": "cost"} | columns]).notes
    assert [note in one for one in notes] == ([True] if note else [])


def test_gyms_tools_and_calls_are_shown_as_a_chats_are():
    tool = {"name": "net", "description": "cash", "parameters": {"type": "object", "properties": {}}}
    call = {"name": "net", "arguments": '{"in": 2019}'}
    items = [{"type": "function_call", "call_id": n} | call for n in "ab"]
    items += [{"type": "function_call_output", "call_id": n, "output": "7.5"} for n in "ab"]
    request = {"input": [*ASKED, *items], "tools": [{"type": "function", **tool, "strict": True}]}
    turns = [{"role": "assistant", "tool_calls": [{"id": n, "function": call} for n in "ab"]}]
    turns += [{"role": "tool", "tool_call_id": n, "content": "7.5"} for n in "ab"]
    chat = {"messages": [*ASKED, *turns], "tools": [{"type": "function", "function": tool}]}
    gym, want = (parse_row(row, Path(), Columns({})).content for row in ({"responses_create_params": request}, chat))
    assert gym == want and len(gym.messages) == 4


def test_adapters_that_were_prompted_otherwise_start_with_a_warning(checkpoint, prompts, tmp_path, caplog):
    spec, rows = (
        tiny.spec_for(checkpoint("llama"), prompts, "train.max_steps=1"),
        [{"prompt": "cost", "answer": "rose"}],
    )
    start = tunewright.train(spec.updated({"data.prompt_template": "{prompt}: {answer}"}), tmp_path / "a", data=rows)
    tunewright.train(spec.updated(*GRPO, "data.system=net", f"lora.init={start.path}"), tmp_path / "run")
    assert re.search(r"another (data\.(system|prompt_template)( and )?){2} than", caplog.text)


def test_a_metric_skips_rows_without_a_reference_and_a_changed_one_cannot_resume(checkpoint, tmp_path):
    rows = [{"prompt": "cost", "answer": 7}, {"prompt": "cash"}, {"prompt": "net", "answer": "none"}]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    spec = tiny.spec_for(checkpoint("llama"), file, *GRPO, f"grpo.reward=number,{EVEN}")
    with pytest.raises(DataError, match=r"(?s)line 2: no reference.*line 3: the reference 'none' holds no number"):
        tunewright.train(spec, tmp_path / "run")
    run = tunewright.train(spec := spec.updated("data.max_skipped=1"), tmp_path / "run")
    write_rows(file, [rows[0] | {"answer": 8}])
    with pytest.raises(RunError, match="the training data"):
        tunewright.train(spec, run.path, resume=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("grpo.reward=boxd",), "'boxd' is not a metric"),
        (("grpo.reward=gone.py:score",), r"There is no file .*gone\.py"),
        (("grpo.reward=python:score",), "this process was not given"),
        (("data.confined=true",), "is not a metric"),
        (("grpo.reward_weights=1,2",), "needs 1 weights"),
        (("lora.dropout=0.1",), "With dropout"),
        (("moe.capacity=1",), "sampler's routing"),
        (("train.mtp_weight=0.3",), "train.mtp_weight=0"),
        (("method=full", "parallel.processes=2", "parallel.shard_optimizer=true"), "must hold the whole model"),
        (("data.fill=true",), "file of prompts"),
        (("objective=sft",), "for objective=grpo"),
    ],
)
def test_what_cannot_work_is_refused(checkpoint, prompts, tmp_path, settings, message):
    with pytest.raises(SpecError, match=message):
        tunewright.train(tiny.spec_for(checkpoint("latent"), prompts, *GRPO, *settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_on_policy_distillation_has_trls_reverse_kl(checkpoint, prompts, tmp_path, sampled, last_gradients):
    from trl.experimental.gkd import GKDTrainer  # it takes seconds

    folder, teacher = checkpoint("llama"), checkpoint("gemma2")
    settings = {"teacher": teacher, "on_policy": True, "max_new_tokens": 7, "temperature": 0.8}
    spec = tiny.spec_for(folder, prompts, *STEADY, "method=full", "objective=distill", {"distill": settings})
    (step,) = tunewright.train(spec, tmp_path / "run").events("step")

    student, teacher, total = stock_model(folder), stock_model(teacher), 0
    for one in sampled["rollouts"]:
        ids = torch.tensor([[*sampled["prompts"][one.row].ids, *one.tokens[:-1]]])
        ours, theirs = (model(ids).logits[:, -len(one.tokens) :] for model in (student, teacher))
        total += GKDTrainer.generalized_jsd_loss(ours, theirs.detach(), beta=1, temperature=0.8, reduction="sum")
    (loss := total / step["sampled_tokens"]).backward()
    assert step["loss"] == step["kl"] == pytest.approx(loss.item(), rel=1e-4)
    assert_near(last_gradients, {name: p.grad for name, p in student.named_parameters()})


def test_on_policy_distillation_on_two_processes_gives_ones_result(checkpoint, prompts, tmp_path):
    settings = {"teacher": checkpoint("gemma2"), "on_policy": True, "max_new_tokens": 4}
    spec = tiny.spec_for(checkpoint("llama"), prompts, "objective=distill", {"distill": settings})
    spec = spec.updated("train.batch_size=3", f"data.validation={prompts}")
    one, two = (ranks.train(spec.updated(f"parallel.processes={n}"), tmp_path / str(n)) for n in (1, 2))
    ours, theirs = ([event["kl"] for event in run.events() if "kl" in event] for run in (two, one))
    assert ours == pytest.approx(theirs, rel=1e-4) and len(ours) == 4
    torch.testing.assert_close(ranks.saved(two), ranks.saved(one), rtol=0, atol=1e-4)


def test_a_student_comes_closer_to_its_teacher_on_its_own_answers(checkpoint, prompts, tmp_path):
    settings = {"teacher": checkpoint("moe"), "on_policy": True, "max_new_tokens": 4}
    spec = tiny.spec_for(checkpoint("latent"), prompts, "objective=distill", {"distill": settings})
    run = tunewright.train(spec.updated("train.max_steps=15", f"data.validation={prompts}"), tmp_path / "run")
    before, after = run.events("validation")
    assert after["kl"] < 0.8 * before["kl"]
