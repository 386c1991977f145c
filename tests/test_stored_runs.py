"""A run stored by each earlier format opens whole. Never rewrite these fixtures: add one for a new format.

Each run's has a tiny model, its rows, and a run stopped after two of its four steps. Those named `-released` were
written by commit 42fc78a itself, and only the paths in them were changed. `moe-1-released` has four such runs, of
two families that transformers runs, and the settings that each began with.
"""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.errors import Conflict
from tunewright.inference.trained import TrainedRun
from tunewright.training.identity import changed_settings

from support.outside import ROOT

STORED = ROOT / "tests" / "stored_runs"


@pytest.mark.parametrize("fixture", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_it_exports_and_resumes(fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    run, expected = tunewright.Run("run"), json.loads((fixture / "expected.json").read_text())
    for to in ("peft", "vllm", "merged"):
        report = tunewright.export(run, to, to=to)
        assert report.fidelity is None and any("nothing to compare with" in note for note in report.notes)
    assert (report.step, report.distance_to_base) == (2, pytest.approx(expected["distance_to_base"], rel=1e-2))
    results = tunewright.evaluate(run, "rows.jsonl", max_new_tokens=2)
    assert (results["all"]["rows"], results["fidelity"]) == (8, None)
    assert "nothing to compare with" in results["notes"][-1]
    tunewright.train(run.spec, run.path, resume=True)
    assert [step["loss"] for step in run.events("step")] == pytest.approx(expected["losses"], rel=1e-4)
    assert tunewright.export(run, "resumed", to="peft", step="last").fidelity.kl < 1e-6


@pytest.fixture
def stored_moe(tmp_path, monkeypatch):
    """Return a run of `moe-1-released`, the spec that it began with, and what the released code made of it."""
    monkeypatch.chdir(folder := shutil.copytree(STORED / "moe-1-released", tmp_path / "copy"))

    def open_run(name):
        expected = json.loads((folder / "expected.json").read_text())[name]
        return tunewright.Run(name), tunewright.Spec().updated(*expected["settings"]), expected

    return open_run


def losses(run):
    return [step["loss"] for step in run.events("step")]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_mixture_of_experts_exports_and_resumes_with_its_first_settings(stored_moe, method, family):
    run, spec, expected = stored_moe(f"{method}-{family}")
    for to in ("peft", "vllm", "merged") if method == "lora" else ("merged",):
        report = tunewright.export(run, to, to=to)
    assert report.distance_to_base == pytest.approx(expected["distance_to_base"], rel=1e-2)
    assert tunewright.evaluate(run, "rows.jsonl", max_new_tokens=2)["all"]["rows"] == 8
    tunewright.train(spec, run.path, resume=True)
    assert losses(run) == pytest.approx(expected["losses"], rel=1e-4)
    assert run.spec.lora.experts == ("none" if method == "lora" else "shared")
    assert tunewright.export(run, "resumed", to="merged").fidelity.kl < 1e-6


@pytest.mark.parametrize("experts", ["shared", "none"])
def test_a_run_that_adapted_no_expert_resumes_again_and_again_with_either_setting(stored_moe, experts):
    run, spec, expected = stored_moe("lora-mixtral")

    def stop(event):
        if event["event"] == "step":
            signal.raise_signal(signal.SIGTERM)

    tunewright.train(spec.updated({"lora.experts": experts}), run.path, resume=True, on_event=stop)
    assert any("lora.experts=none" in note for note in run.events("resume")[0]["notes"]) == (experts == "shared")
    with pytest.raises(Conflict, match="was none and is now per_expert"):
        tunewright.train(spec.updated("lora.experts=per_expert"), run.path, resume=True)
    if experts == "shared":  # as if the first resume had been killed before it rewrote this file
        (run.path / "spec.yaml").write_text(run.spec.updated("lora.experts=shared").to_yaml())
    tunewright.train(spec, run.path, resume=True)
    assert losses(run) == pytest.approx(expected["losses"], rel=1e-4)
    assert not changed_settings(spec, run) and not changed_settings(run.spec, run)


def test_the_command_of_a_services_job_resumes_a_run_that_adapted_no_expert(stored_moe):
    run, spec, expected = stored_moe("lora-gpt_oss")
    Path("job.yaml").write_text(spec.to_yaml())
    assert CliRunner().invoke(app, ["train", "--config", "job.yaml", "--out", str(run.path), "--resume"]).exit_code == 0
    assert losses(run) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_new_run_starts_from_one_that_adapted_no_expert(stored_moe):
    earlier, spec, _ = stored_moe("lora-mixtral")
    run = tunewright.train(
        spec.updated({"lora.init": "lora-mixtral"}, "train.max_steps=1", "train.lr=1e-9", "lora.experts=shared"), "new"
    )
    before, after = (TrainedRun.open(one).factors for one in (earlier, run))
    assert sum(bool(target.experts) for target in after) == 2
    torch.testing.assert_close([after[target] for target in before], list(before.values()))


@pytest.mark.parametrize(("first", "then"), [("none", "shared"), ("shared", "none")])
def test_a_new_run_keeps_its_setting_for_experts(stored_moe, first, then):
    spec = stored_moe("lora-mixtral")[1].updated("train.max_steps=1")
    run = tunewright.train(spec.updated({"lora.experts": first}), "new")
    with pytest.raises(Conflict, match=f"was {first} and is now {then}"):
        tunewright.train(spec.updated({"lora.experts": then}), run.path, resume=True)


@pytest.mark.parametrize(("name", "training"), [("workspace-1", "done"), ("workspace-1-released", "skipped")])
def test_a_workspace_keeps_its_rows_and_goes_on(name, training, tmp_path):
    config = shutil.copytree(STORED, tmp_path / "copy") / name / "config.env"
    result = tunewright.run_cookbook(config, "dataprep", "train", "merge", "try")
    assert result["steps"] == {"dataprep": "skipped", "train": training, "merge": "done", "try": "done"}
    assert (result["trained_rows"], result["evaluation"]["all"]["rows"]) == (7, 1)
    assert result["merge_check"]["fidelity"]["rows"] == 1
