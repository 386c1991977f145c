"""A run stored by each earlier format opens whole. Never rewrite these fixtures: add one for a new format.

Each run's has a tiny model, its rows, and a run stopped after two of its four steps. Those named `-released` were
written by commit 42fc78a itself, and only the paths in them were changed.
"""

import json
import shutil

import pytest

import tunewright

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


@pytest.mark.parametrize(("name", "training"), [("workspace-1", "done"), ("workspace-1-released", "skipped")])
def test_a_workspace_keeps_its_rows_and_goes_on(name, training, tmp_path):
    config = shutil.copytree(STORED, tmp_path / "copy") / name / "config.env"
    result = tunewright.run_cookbook(config, "dataprep", "train", "merge", "try")
    assert result["steps"] == {"dataprep": "skipped", "train": training, "merge": "done", "try": "done"}
    assert (result["trained_rows"], result["evaluation"]["all"]["rows"]) == (7, 1)
    assert result["merge_check"]["fidelity"]["rows"] == 1
