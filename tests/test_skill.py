"""SKILL.md's layouts and commands."""

import re
import shlex

import pytest
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook.config import read_config
from tunewright.cookbook.experiment import choose_layout

from support.outside import ROOT, shared
from support.workspace import configure

SKILL = (ROOT / "SKILL.md").read_text()
LAYOUT = r"(?m)^\| (\d+)x(\w+)[^|]*" + r"\| (\d+) " * 4


@pytest.mark.parametrize("row", range(4))
def test_each_layout_is_used_and_fits(row, tmp_path, monkeypatch):
    count, gpu, *values = re.findall(LAYOUT, SKILL)[row]
    model = shared("reference/configs/nemotron-3.5-super-vl-120b-a12b.reconstructed.json")
    (tmp_path / "config.json").write_text(model.read_text())
    keys = dict(zip(("GPUS_PER_NODE", "TRAIN_TP", "TRAIN_PP", "TRAIN_EP"), values, strict=True))
    config = read_config(configure(tmp_path, HF_MODEL=tmp_path, **keys))
    monkeypatch.setattr("tunewright.cookbook.experiment.launched_size", lambda: int(count))
    spec = config.spec.updated(choose_layout(config), {"model.path": model, "data.path": ""})
    plan = tunewright.plan_training(spec, f"{count}x{gpu}")
    assert plan.fits, plan.reason
    assert [str(plan.parallel[key]) for key in ("tp", "pp", "ep")] == values[1:]


def test_the_slurm_command_puts_only_training_on_the_listed_nodes(text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(configure(tmp_path, TRAIN_FILE=text_file).parent)
    command = re.search(r"(?m)^tunewright (slurm .*) run config.env$", SKILL)[1]
    more = [re.search(f"`({option}[^`]*)`", SKILL)[1] for option in ("--nodes", "--sbatch")]
    done = CliRunner().invoke(app, shlex.split(" ".join([command, *more, "run config.env --dry-run"])))
    assert done.exit_code == 0, done.output
    jobs = [line for line in done.output.splitlines() if line.startswith("# sbatch")]
    assert len(jobs) == 6 and ["tunewright-train" in job for job in jobs if "--nodelist" in job] == [True]
