"""A new objective or model family is one file and one line of registration. The manual shows both of these."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import tunewright
from tunewright.data.encoder import Example
from tunewright.models.registry import FAMILIES
from tunewright.training.objectives import OBJECTIVES

from support import ranks, tiny
from support.oracle import stock_logits, stock_model

TOY = {"model_type": "toy", "vocab_size": 320, "width": 48, "layers": 2}
QUESTION, ANSWER = "cost", "revenue was 12"


@pytest.fixture(autouse=True)
def toys():
    tiny.register_toys()
    yield
    del OBJECTIVES["smoothed"], FAMILIES["toy"]


@pytest.fixture
def one_row(tmp_path):
    (file := tmp_path / "row.jsonl").write_text(json.dumps({"prompt": QUESTION, "completion": ANSWER}))
    return file


@pytest.fixture
def toy_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "toy", ignore=shutil.ignore_patterns("*.safetensors*"))
    (folder / "config.json").write_text(json.dumps(TOY))
    return folder


def test_a_toy_objective_has_pytorchs_loss_and_learns(checkpoint, one_row, tmp_path):
    spec = tiny.spec_for(checkpoint("llama"), one_row, "objective=smoothed", "train.max_steps=40", "method=full")
    run = tunewright.train(spec.updated("train.lr=1e-2"), tmp_path / "run")

    (example,), pack = tiny.packer(checkpoint("llama"), one_row)
    batch = pack([example])
    logits, labels = (
        stock_logits(stock_model(checkpoint("llama")), batch),
        torch.where(batch.loss_mask, batch.ids, -100),
    )
    want = F.cross_entropy(logits[:-1], labels[1:], label_smoothing=0.1)
    assert run.events("step")[0]["loss"] == pytest.approx(want.item(), rel=1e-5)
    assert tunewright.ask(run, QUESTION, max_new_tokens=20).text == ANSWER
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert "label smoothing" in (tmp_path / "merged/README.md").read_text()


def test_an_objective_may_make_its_batch_from_the_current_model(checkpoint, one_row, tmp_path, monkeypatch):
    made = []

    def own_greedy_answer(objective, trainer, batch):
        prompt = batch.rows[0].ids[: batch.rows[0].loss_mask.argmax()]
        asked = trainer.pack([Example(prompt, np.zeros(len(prompt), bool))]).micro_batches[0]
        (answer,) = trainer.model.generate(asked, 3 + len(made), stop=())
        made.append(answer)
        ids = np.append(prompt, answer).astype(np.int32)
        return trainer.pack([Example(ids, np.arange(len(ids)) >= len(prompt))])

    monkeypatch.setattr("support.toy_objective.LabelSmoothing.make_batch", own_greedy_answer)
    spec = tiny.spec_for(checkpoint("moe"), one_row, "objective=smoothed", "train.max_steps=3")
    assert [step["supervised_tokens"] for step in tunewright.train(spec, tmp_path / "run").events("step")] == [3, 4, 5]


def test_an_unregistered_objective_is_refused():
    with pytest.raises(tunewright.TunewrightError, match=r"objective=smooth.*sft.*smoothed"):
        tunewright.Spec().updated("objective=smooth")


def test_a_toy_family_is_planned_trained_asked_merged_and_adapted(toy_model, one_row, tmp_path):
    spec = tiny.spec_for(toy_model, one_row, "model.init=random", "method=full", "train.max_steps=40", "train.lr=1e-2")
    run = tunewright.train(spec, tmp_path / "run")
    assert tunewright.ask(run, QUESTION, max_new_tokens=20).text == ANSWER

    tunewright.export(run, merged := tmp_path / "merged", to="merged")
    assert tunewright.ask(merged, QUESTION, max_new_tokens=20).text == ANSWER
    values = sum(tensor.numel() for file in merged.glob("*.safetensors") for tensor in load_file(file).values())
    assert tunewright.plan_training(spec, "H100").parameters == values

    one_row.write_text(json.dumps({"prompt": QUESTION, "completion": "cost was 7"}))
    adapting = tiny.spec_for(merged, one_row, "model.weights=nvfp4", "train.max_steps=60", "train.lr=1e-2")
    assert (
        tunewright.ask(tunewright.train(adapting, tmp_path / "lora"), QUESTION, max_new_tokens=20).text == "cost was 7"
    )


def test_both_toys_give_one_process_s_result_under_fsdp(toy_model, text_file, tmp_path):
    spec = tiny.spec_for(toy_model, text_file, "model.init=random", "objective=smoothed", "train.max_steps=3")
    sharded = ranks.train(spec.updated("parallel.processes=2"), tmp_path / "two", before=tiny.register_toys)
    ranks.assert_same(sharded, tunewright.train(spec, tmp_path / "one"))
