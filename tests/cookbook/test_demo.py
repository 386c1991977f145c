"""The whole demo, from a built wheel and away from the checkout, and its steps with a tiny model."""

import importlib
import os
import re
import subprocess
import sys

import pytest

import tunewright

from support.outside import ROOT, SMOL_VLM, hub_model


@pytest.mark.slow
def test_the_tuned_model_beats_the_base(tmp_path, record_property):
    hub_model(SMOL_VLM, weights=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", ROOT]
    subprocess.run(install, check=True)
    assert (tmp_path / "site/tunewright/benchmark/debug_model.jinja").exists()

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    demo = [sys.executable, tmp_path / "site/bin/tunewright", "demo", "--workspace", "my demo"]
    result = subprocess.run(demo, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    scores = re.findall(r"base (\d+)/12, tuned (\d+)/12", result.stdout)
    record_property("exact, and figure found", scores)
    assert len(scores) == 2 and all(int(tuned) > int(base) for base, tuned in scores)
    assert result.stdout.count("reference:") == result.stdout.count("model:") == 12
    assert "pages are generated" in result.stdout
    assert (tmp_path / "my demo/trained/demo/merged_hf/model.safetensors").exists()


def test_its_steps_with_a_tiny_model_and_again_once_it_has_finished(checkpoint, tmp_path, monkeypatch):
    module = importlib.import_module("tunewright.cookbook.demo")
    tiny = {"model.path": checkpoint("llava"), "data.image_processor": {}}
    monkeypatch.setattr(module, "_SETTINGS", module._SETTINGS | tiny)
    result = tunewright.demo(tmp_path / "demo")
    run = tunewright.Run(tmp_path / "demo/trained/demo")
    assert [step["images"] for step in run.events("step")] == [4] * 12
    assert len(result.rows) == 12 and any(row.tuned != row.base for row in result.rows)
    assert tunewright.demo(tmp_path / "demo") == result and len(run.events("step")) == 12
