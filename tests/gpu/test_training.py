"""Tiny models on the card: the paths that the true-width slice does not take."""

from functools import partial

import numpy as np
import pytest
import torch

import tunewright
from tunewright.benchmark.debug_model import super_vl_config, write_debug_model
from tunewright.data.encoder import Example
from tunewright.inference.engine import Engine
from tunewright.inference.trained import TrainedRun
from tunewright.models.common.layers import Attention
from tunewright.models.generation import Completion, Request, Scheduler
from tunewright.models.registry import open_model
from tunewright.training.predictions import Predictions

from support import tiny
from support.kernel_cases import needs_fp8
from support.oracle import assert_near

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vision", ("lora.experts=per_expert", "lora.rank=8", "lora.tower=true", "train.recompute=full")),
        ("latent", ("model.weights=fp8", "train.recompute=selective")),
        ("llama", ("model.weights=nvfp4", "train.recompute=full")),
        ("qwen3", ()),
        ("gemma2", ()),
        ("latent", ("lora.dora=true", "lora.experts=none", "train.recompute=selective")),
        ("llama", ("lora.dora=true", "model.weights=nvfp4")),
        pytest.param("latent", ("train.matmul=fp8", "train.recompute=selective"), marks=needs_fp8),
        pytest.param("llama", ("train.matmul=fp8",), marks=needs_fp8),
    ],
)
def test_the_card_follows_the_cpu_and_resumes(checkpoint, text_file, image_file, tmp_path, name, settings):
    spec = tiny.spec_for(
        checkpoint(name), image_file if name == "vision" else text_file, "train.max_steps=6", *settings
    )
    cpu = tunewright.train(spec, tmp_path / "cpu")
    spec = spec.updated("train.device=auto", "train.save_every=3")
    card = tunewright.train(spec, tmp_path / "card")
    losses = [step["loss"] for step in card.events("step")]
    assert card.spec.train.dtype == "bfloat16"
    assert losses == pytest.approx([step["loss"] for step in cpu.events("step")], rel=0.03)

    (card.path / "latest_checkpointed_iteration.txt").write_text("3")
    tunewright.train(spec, card.path, resume=True)
    assert [step["loss"] for step in card.events("step")] == pytest.approx(losses, rel=1e-3)
    assert len(tunewright.generate(card, [{"messages": [{"role": "user", "content": "net"}]}], max_new_tokens=3)) == 1


def test_a_short_run_survives_a_merge_on_the_card(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("latent", torch.bfloat16), text_file, "train.device=auto", "train.lr=4e-5")
    report = tunewright.export(tunewright.train(spec, tmp_path / "run"), tmp_path / "merged", to="merged")
    assert report.update_kept == pytest.approx(1, abs=0.1) and "stochastically" in report.notes[0]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_each_objective_follows_the_cpu(checkpoint, text_file, tmp_path, objective, method, record_property):
    own = {"data.path": tiny.as_pairs(text_file)} if objective == "dpo" else {"distill.teacher": checkpoint("moe")}
    settings = f"objective={objective}", f"method={method}", "train.lr=1e-3", "train.max_steps=8"
    spec = tiny.spec_for(checkpoint("latent"), text_file, *settings, "train.pack_tokens=150", own)
    runs = [tunewright.train(spec.updated(f"train.device={name}"), tmp_path / name) for name in ("cuda", "cpu")]
    for key in "loss", "grad_norm":
        got, want = (torch.tensor([step[key] for step in run.events("step")]) for run in runs)
        record_property(f"{key} error", assert_near(got, want, 0.05))


@torch.no_grad()
@pytest.mark.parametrize("name", ["dense", "llama"])
def test_cached_generation_picks_the_best_token_to_within_rounding(checkpoint, text_file, name):
    folder = checkpoint(name)
    model, (examples, pack) = open_model(folder, tiny.spec_for(folder), CUDA), tiny.packer(folder, text_file)
    model.load(None, torch.bfloat16, CUDA)
    for example, answer in zip(examples, model.generate(pack(examples), 12, stop=(), prefill_tokens=300), strict=True):
        ids = np.append(example.ids, answer[:-1])
        logits = model.logits(model(pack([Example(ids, np.zeros(len(ids), bool))])).hidden[-12:]).float()
        assert (logits.amax(1) - logits[range(12), answer]).max() < 0.1


def test_a_step_that_outgrows_the_cap_is_split(checkpoint, text_file, tmp_path, monkeypatch):
    spec = tiny.spec_for(checkpoint("moe"), text_file, "train.device=cuda", "train.memory_gib=2")
    whole, forward = tunewright.train(spec, tmp_path / "whole").events("step"), Attention.forward

    def greedy(self, hidden, stream):
        torch.empty(len(hidden) * 2**23, dtype=torch.uint8, device=CUDA)  # the cap is reached at 256 tokens
        return forward(self, hidden, stream)

    monkeypatch.setattr(Attention, "forward", greedy)
    split = tunewright.train(spec, tmp_path / "split").events("step")
    assert whole[0]["packs"] == 1 < split[0]["packs"] and split[-1]["peak_gib"] <= 2
    assert [step["loss"] for step in split] == pytest.approx([step["loss"] for step in whole], rel=0.01)


@pytest.mark.parametrize(
    ("storage", "rank", "dora"),
    [("nvfp4", 8, False), ("bf16", 8, False), ("compressed", 8, False), ("fp8", 4, False), ("bf16", 8, True)],
)
def test_replayed_generation_equals_launched(checkpoint, text_file, storage, rank, dora, monkeypatch):
    folder = checkpoint("latent", torch.bfloat16) if storage == "compressed" else checkpoint("latent")
    model, (examples, pack) = open_model(folder, tiny.spec_for(folder), CUDA), tiny.packer(folder, text_file)
    model.load(storage, torch.bfloat16, CUDA)
    tiny.adapt(model, {"lora.dora": dora, "lora.experts": "none" if dora else "per_expert", "lora.rank": rank})
    assert model.can_capture() == (rank == 8)
    stop = {answer[4] for answer in model.generate(pack(examples), 5, stop=())[:7]}  # most rows leave early

    def answers():
        requests = [Request(pack([one]), [Completion(16, stop)], n % 3 > 0) for n, one in enumerate(examples)]
        list(model.complete(Scheduler(partial(next, iter(requests), None), lambda _: 5, 1000)))
        return [request.completions[0].tokens for request in requests]

    monkeypatch.setattr("tunewright.models.common.decoding._STEPS_BEFORE_SHRINKING", 0)  # as it is without a graph
    replayed = answers()
    monkeypatch.setattr(model, "can_capture", lambda: False)
    assert replayed == answers() and max(map(len, replayed)) > 8


def test_an_offloaded_run_saves_its_predictions_and_is_scored_on_the_gpu(text_file, tmp_path, record_property):
    """Six of Super's MoE layers take 32 GiB in BF16, and the job has 24."""
    config = super_vl_config("MEMEME*EMEME")["llm_config"] | {"num_nextn_predict_layers": 0, "vocab_size": 1024}
    folder = write_debug_model(tmp_path / "model", config, tiny.tokenizer())
    settings = "model.init=random model.weights=bf16 train.device=cuda train.memory_gib=24 train.save_every=2"
    run = tunewright.train(tiny.spec_for(folder, text_file, *settings.split(), "train.max_steps=4"), tmp_path / "run")
    assert run.events("start")[0]["streamed_layers"] and [one["step"] for one in run.events("checkpoint")] == [2, 4]

    exact = Engine.for_check(TrainedRun.open(run)).compare(Predictions.read(run, 4))
    scored = tunewright.evaluate(run, text_file, max_new_tokens=4)
    record_property("distances", (exact.text, scored["weight_format"], scored["fidelity"]["text"]))
    assert exact.kl < 1e-3 and scored["weight_format"] != "bf16" and exact.kl <= scored["fidelity"]["kl"] < 0.05
