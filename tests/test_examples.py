"""What `examples/` holds, as a reader would use it."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import tunewright
from tunewright.cookbook.config import read_config
from tunewright.errors import SpecError

from support.outside import ROOT, shared
from support.workspace import configure


def test_the_notebook_runs_from_top_to_bottom(checkpoint, image_file, tmp_path):
    configure(tmp_path, HF_MODEL=checkpoint("vision"), TRAIN_FILE=image_file, TEST_FILE=image_file, MAX_NEW_TOKENS=3)
    notebook = nbformat.read(ROOT / "examples/finance.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "step 1: loss" in printed and "⟦" in printed and "all, 12 rows: exact match" in printed
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert (tmp_path / "work/trained/finance-lora/merged_hf/config.json").exists()


def test_the_real_example_prepares_its_rows(tmp_path, monkeypatch):
    script, source = ROOT / "examples/tatqa_rows.py", shared("data/tatqa/tatqa_dataset_dev.json")
    subprocess.run([sys.executable, script, source, tmp_path / "tatqa.csv"], check=True)
    monkeypatch.setenv("PWD", str(tmp_path))
    data = tunewright.run_cookbook(ROOT / "examples/tatqa.env", "dataprep")["data"]
    assert (data["train_rows"], data["test_rows"], data["dropped"]) == (706, 66, {})
    with pytest.raises(SpecError, match="set WORKSPACE"):
        read_config(ROOT / "examples/config.env")
