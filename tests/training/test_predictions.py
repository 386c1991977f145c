"""A checkpoint's predictions, and how far `eval` and the exports say that they are from them."""

import json
import shutil
from bisect import bisect_left
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.data.encoder import Example
from tunewright.data.packing import make_micro_batch
from tunewright.errors import SpecError
from tunewright.inference import engine
from tunewright.inference.trained import TrainedRun
from tunewright.models import lora
from tunewright.plan.offloading import Offloading
from tunewright.runs.folder import locked
from tunewright.training import hardware, predictions
from tunewright.training.predictions import Predictions, choose_sample
from tunewright.training.trainer import Trainer

from support import tiny
from support.modelopt import quantise
from support.oracle import stock_logits, stock_loss, stock_model


def batch_of(stored):
    batch = make_micro_batch([*stored.sample], dict)
    return replace(batch, media=tuple(stored.sample.values()))


def log_probs_of(logits, batch):
    return logits[:-1][batch.loss_mask[1:]].detach().double().log_softmax(1)


def cli(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def quantized(checkpoint, text_file, tmp_path_factory):
    """Adapters that were trained on NVFP4 experts, with a checkpoint at each of three steps."""
    spec = tiny.spec_for(checkpoint("moe"), text_file, "model.weights=nvfp4", "train.save_every=1")
    return tunewright.train(spec, tmp_path_factory.mktemp("quantized"))


@pytest.fixture
def run(quantized, tmp_path):
    return tunewright.Run(shutil.copytree(quantized.path, tmp_path / "run"))


@pytest.fixture
def loads(monkeypatch):
    """The plan of each model that is loaded to answer or to be checked."""
    plans, load = [], engine.load_to_answer
    monkeypatch.setattr(engine, "load_to_answer", lambda *given: plans.append(load(*given)) or plans[-1])
    return plans


def only_fitting(monkeypatch, weight_format, offloaded=()):
    """Plan as on a GPU that holds only this format, and that may hold BF16 compressed, with these layers offloaded."""
    plan = engine.plan_generation

    def planned(spec, *rest):
        if spec.model.weights in ("auto", weight_format):
            return plan(spec.updated({"model.weights": weight_format}), *rest)
        if not offloaded:
            raise SpecError("This job does not fit.")
        return replace(plan(spec, *rest), storage="compressed", offloading=Offloading(offloaded))

    monkeypatch.setattr(engine, "plan_generation", planned)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vision", ("lora.dropout=0.3", "data.validation=0.5")),
        ("moe", ("method=full", "moe.bias_rate=0.05", "data.packing=false")),
        ("llama", ("objective=dpo",)),
    ],
)
def test_a_checkpoint_keeps_what_transformers_predicts(checkpoint, text_file, image_file, tmp_path, name, settings):
    data = image_file if name == "vision" else tiny.as_pairs(text_file) if name == "llama" else text_file
    run = tunewright.train(tiny.spec_for(checkpoint(name), data, *settings, "train.max_steps=2"), tmp_path / "run")
    report = tunewright.export(run, tmp_path / "merged", to="merged")
    stored = Predictions.read(run, report.step)
    batch = batch_of(stored)
    expected = log_probs_of(stock_logits(stock_model(tmp_path / "merged"), batch), batch)
    torch.testing.assert_close(stored.log_probs.double(), expected.gather(1, stored.tokens), atol=1e-3, rtol=0)
    torch.testing.assert_close(stored.log_probs[:, 1:].double(), expected.topk(32).values, atol=1e-3, rtol=0)
    assert len(stored.sample) == (6 if name == "vision" else 8) and any(batch.media) == (name == "vision")
    assert report.fidelity.kl < 1e-6 and report.fidelity.same_top_token == 1


@pytest.mark.parametrize("matmul", ["bf16", "fp8"])
def test_they_are_made_in_the_format_and_precision_of_training(checkpoint, text_file, tmp_path, matmul):
    spec = tiny.spec_for(checkpoint("moe"), text_file, "model.weights=fp8", f"train.matmul={matmul}")
    run = tunewright.train(spec.updated("train.max_steps=1"), tmp_path / "run")
    stored, errors = Predictions.read(run, 1), {}
    for way in (("bf16", "bf16"), ("fp8", "bf16"), ("fp8", "fp8")):
        model, batch = tiny.load(checkpoint("moe"), storage=way[0]), batch_of(stored)
        lora.attach(model, TrainedRun.open(run).factors, run.spec.lora.scale)
        if way[1] == "fp8":
            model.multiply_in_fp8()
        own = log_probs_of(model.logits(model(batch).hidden), batch).gather(1, stored.tokens)
        errors[way] = (own - stored.log_probs).abs().mean()
    assert errors.pop(("fp8", matmul)) < 1e-4 and min(errors.values()) > 1e-3


@pytest.mark.parametrize(
    "settings", [("lora.dropout=0.3",), ("method=full", "moe.bias_rate=0.05", "train.matmul=nvfp4")]
)
def test_making_them_changes_no_result(checkpoint, text_file, tmp_path, monkeypatch, settings):
    spec = tiny.spec_for(checkpoint("latent"), text_file, *settings, "train.save_every=1", "train.max_steps=2")
    runs = [tunewright.train(spec, tmp_path / "with")]
    monkeypatch.setattr(predictions, "choose_sample", lambda *_: {})
    runs.append(tunewright.train(spec, tmp_path / "without"))
    made, plain = ({file.name: file.read_bytes() for file in run.path.glob("*2/*.safetensors")} for run in runs)
    assert made.pop("predictions.safetensors") and made == plain


def test_a_lack_of_memory_for_them_does_not_cost_the_checkpoint(checkpoint, text_file, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "forward_only", fail)
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=1"), tmp_path / "run")
    assert run.saved_steps == [1] and "saved without its predictions" in caplog.text


def test_the_sample_is_small_whatever_the_rows_are():
    def row(length, answer, image=False):
        mask = np.arange(length) >= length - answer
        return Example(np.arange(length, dtype=np.int32), mask, images=("a.png",) * image, learns_from_images=image)

    def chosen(rows):
        sample = choose_sample(rows, lambda _: {"pixel_values": torch.empty(3 * 2**19)})
        return [(len(one), int(one.loss_mask.sum()), bool(media)) for one, media in sample.items()]

    assert chosen([row(100_000, 100_000)] * 3) == [(65, 64, False)] * 3
    assert chosen([row(9000, 5), row(8000, 5), row(7, 0)]) == [(8000, 5, False)]
    pages = [row(600, 100, image=True) for _ in range(4)]
    assert chosen(pages) == [(600, 64, True)] * 2
    assert chosen([*pages, *(row(20, 3) for _ in range(20))]) == [(600, 64, True)] + [(20, 3, False)] * 7


def test_eval_and_every_export_report_the_distance_that_transformers_shows(checkpoint, run, text_file, tmp_path):
    reports = {
        to: json.loads(cli("export", run.path, "--to", to, "--out", tmp_path / to, "--step", 2, "--json"))
        for to in ("peft", "vllm", "merged")
    }
    words = "eval", run.path, "--data", text_file, "--step", 2, "--max-new-tokens", 12
    reports["eval"] = json.loads(cli(*words, "--json"))
    assert reports["eval"]["weight_format"] == "bf16"
    for text in (cli(*words), (run.path / "report.html").read_text()):
        assert "unquantized" in text and "model.weights=nvfp4" in text and "KL divergence" in text

    batch, as_trained = batch_of(Predictions.read(run, 2)), tiny.load(checkpoint("moe"), storage="nvfp4")
    lora.attach(as_trained, TrainedRun.open(run, 2).factors, run.spec.lora.scale)
    p = log_probs_of(as_trained.logits(as_trained(batch).hidden), batch)
    q = log_probs_of(stock_logits(stock_model(tmp_path / "merged"), batch), batch)
    targets, top = batch.targets()[1][:, None], p.topk(32).indices
    coarse_p, coarse_q = (torch.cat([x := y.gather(1, top).exp(), 1 - x.sum(1, keepdim=True)], 1) for y in (p, q))
    expected = {
        "tokens": len(targets),
        "kl": (coarse_p * (coarse_p / coarse_q).log()).sum(1).mean().item(),
        "same_top_token": (p.argmax(1) == q.argmax(1)).double().mean().item(),
        "loss": -q.gather(1, targets).mean().item(),
        "trained_loss": -p.gather(1, targets).mean().item(),
    }
    assert 1e-3 < expected["kl"] <= (p.exp() * (p - q)).sum(1).mean()
    for report in reports.values():
        assert {key: report["fidelity"][key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_an_adapter_is_measured_as_its_reader_applies_it(checkpoint, image_file, tmp_path):
    spec = tiny.spec_for(checkpoint("vision"), image_file, "lora.tower=true", "lora.projector=true")
    run = tunewright.train(spec, tmp_path / "run")
    peft, vllm = (tunewright.export(run, tmp_path / to, to=to).fidelity for to in ("peft", "vllm"))
    batch = batch_of(Predictions.read(run, 3))
    logits = stock_logits(PeftModel.from_pretrained(stock_model(checkpoint("vision")), tmp_path / "peft").eval(), batch)
    loss = -log_probs_of(logits, batch).gather(1, batch.targets()[1][:, None]).mean()
    assert peft.loss == pytest.approx(loss.item(), rel=1e-4)
    assert peft.kl < 1e-7 and vllm.kl > 1e-6  # vLLM leaves out the vision adapters


def test_answers_are_kept_by_the_format_that_gave_them(run, text_file, monkeypatch, loads):
    def evaluated():
        loads.clear()
        results = tunewright.evaluate(run, text_file, max_new_tokens=12)
        return results["weight_format"], [plan.weight_format for plan in loads], results["fidelity"]["kl"] < 1e-6

    with monkeypatch.context() as patch:
        only_fitting(patch, "nvfp4")
        assert [evaluated(), evaluated()] == [("nvfp4", ["nvfp4"], True), ("nvfp4", [], True)]
    assert evaluated() == ("bf16", ["bf16"], False)
    monkeypatch.setattr(hardware, "free_bytes", lambda *_: 0)
    assert evaluated() == ("bf16", [], False)
    with pytest.raises(SpecError, match="does not fit"):
        tunewright.evaluate(run, text_file, step=1, max_new_tokens=12)


def test_a_format_must_leave_room_for_a_batch(checkpoint, monkeypatch):
    def chosen(free, prompts):
        monkeypatch.setattr(hardware, "free_bytes", lambda *_: free)
        try:
            return engine.Engine(checkpoint("moe", torch.bfloat16), batch_size=2).choose_format(8, prompts)
        except SpecError:
            return None

    least = bisect_left(range(2**33), True, key=lambda free: chosen(free, 1) == "bf16")
    assert chosen(least, 100) in ("fp8", "nvfp4") and chosen(2 * least, 100) == "bf16"


def test_adapters_are_scored_on_a_quantized_release(checkpoint, text_file, tmp_path):
    run = tunewright.train(tiny.spec_for(checkpoint("moe"), text_file), tmp_path / "run")
    release = quantise(checkpoint("moe"), tmp_path)
    words = "eval", run.path, "--data", text_file, "--max-new-tokens", 12, "--json"
    exact, served = (json.loads(cli(*words, *more)) for more in ((), ("--model", release)))
    assert (exact["weight_format"], served["weight_format"]) == ("bf16", "nvfp4")
    model, batch = tiny.load(release), batch_of(Predictions.read(run, 3))
    lora.attach(model, TrainedRun.open(run).factors, run.spec.lora.scale)
    loss = stock_loss(model.logits(model(batch).hidden), batch).item()
    assert served["fidelity"]["loss"] == pytest.approx(loss, rel=1e-4)
    assert exact["fidelity"]["kl"] < 1e-6 and served["fidelity"]["kl"] > 1e-3


def test_a_merge_is_offloaded_or_left_unchecked_but_never_quantized(checkpoint, run, tmp_path, monkeypatch, loads):
    merged = tmp_path / "merged"
    whole = tunewright.export(run, merged, to="merged").fidelity
    monkeypatch.setattr("tunewright.models.common.model.PackedModel.token_bytes", lambda *_: 2**50)  # no float32 check
    loads.clear()
    with monkeypatch.context() as patch:
        only_fitting(patch, "nvfp4", offloaded=(0, 1, 2))
        assert tunewright.export(run, tmp_path / "offloaded", to="merged").fidelity.kl == pytest.approx(whole.kl)
        for model in (merged, checkpoint("moe")):
            tunewright.ask(model, "cost", max_new_tokens=1)
    assert [(plan.weight_format, len(plan.offloaded)) for plan in loads] == [("bf16", 3), ("bf16", 3), ("nvfp4", 0)]

    only_fitting(monkeypatch, "nvfp4")
    with pytest.raises(SpecError, match=r"does not fit here unquantized.*name its run"):
        tunewright.ask(merged, "cost")
    for to in ("merged", "vllm"):
        report = tunewright.export(run, tmp_path / f"unchecked-{to}", to=to)
        assert report.fidelity is None and "does not fit here unquantized" in " ".join(report.notes)
    assert len(loads) == 3


def test_fully_trained_weights_answer_when_they_are_offloaded(checkpoint, text_file, tmp_path, monkeypatch):
    run = tunewright.train(tiny.spec_for(checkpoint("moe", torch.bfloat16), text_file, "method=full"), tmp_path / "run")
    only_fitting(monkeypatch, "nvfp4", offloaded=(0, 1, 2))
    results = tunewright.evaluate(run, text_file, max_new_tokens=12)
    assert results["weight_format"] == "bf16" and results["fidelity"]["kl"] < 1e-6
    assert any(row["base"]["answer"] != row["model"]["answer"] for row in results["rows"])


@pytest.mark.parametrize("name", ["sample.safetensors", "iter_0000003/predictions.safetensors"])
def test_damage_to_them_costs_only_the_comparison(run, tmp_path, name):
    (file := run.path / name).write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    report = tunewright.export(run, tmp_path / "out", to="vllm")
    assert report.fidelity is None and f"{name} is missing or damaged" in " ".join(report.notes)


def test_an_adapter_is_exported_without_a_load_during_training_or_on_request(run, tmp_path, loads):
    with locked(run.path):
        assert "still training" in cli("export", run.path, "--to", "vllm", "--out", tmp_path / "during")
    assert "KL" not in cli("export", run.path, "--to", "vllm", "--out", tmp_path / "quick", "--no-compare")
    assert not loads and "KL divergence" in cli("export", run.path, "--to", "vllm", "--out", tmp_path / "usual")
