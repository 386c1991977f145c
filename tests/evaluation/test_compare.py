import json

import pytest
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import RunError

from support import tiny
from support.outside import ROOT


def test_runs_are_shown_with_their_results_and_only_the_settings_that_differ(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [chat_row("cost", "cash"), chat_row("net", "rose")] * 2)
    spec = tiny.spec_for(checkpoint("llama"), rows, f"data.validation={rows}", "train.pack_tokens=200")
    short = tunewright.train(spec.updated("train.max_steps=1", "data.system=[red]in"), "short")
    long = tunewright.train(spec.updated("train.max_steps=30"), "long")
    tunewright.evaluate(long, rows, max_new_tokens=4)
    result = json.loads(CliRunner().invoke(app, ["compare", "short", "long", "--json"]).stdout)
    assert result["settings"] == {"data.system": ["[red]in", None], "train.max_steps": [1, 30]}
    assert [run["validation_loss"] for run in result["runs"]] == [
        run.events("validation")[-1]["loss"] for run in (short, long)
    ]
    assert "short has no scores" in result["notes"][0] and "validation losses are not comparable" in result["notes"][1]
    text = " ".join(CliRunner().invoke(app, ["compare", "short", "long"]).stdout.split())
    for line in ("steps 1 of 1 30 of 30", "exact match, % - 100.0 (100.0", "macro F1, % - 100.0", "[red]in null"):
        assert line in text

    tunewright.evaluate(short, write_rows(tmp_path / "other.jsonl", [chat_row("cost", "by")]), max_new_tokens=4)
    assert "scores are not comparable" in tunewright.compare(short, long)["notes"][0]
    (short.path / "eval/results.json").write_text("{}")
    with pytest.raises(RunError, match="damaged"):
        tunewright.compare(short, long)
    with pytest.raises(RunError, match="absent is not a run"):
        tunewright.compare(long, "absent")


def test_rows_from_python_differ_only_if_their_content_does(checkpoint, tmp_path):
    spec = tiny.spec_for(checkpoint("llama"), "", "train.max_steps=1", "train.pack_tokens=200")
    first, same, other = (
        tunewright.train(spec, tmp_path / name, data=[chat_row("cost", answer)], validation=[chat_row("net", "by")])
        for name, answer in {"first": "cash", "same": "cash", "other": "rose"}.items()
    )
    assert tunewright.compare(first, same)["settings"] == {}
    assert list(tunewright.compare(first, other)["settings"]) == ["data.path"]


def test_the_runs_of_earlier_releases_are_compared():
    names = ("format-1/run", "workspace-1-released/trained/finance-lora")
    result = CliRunner().invoke(app, ["compare", *(str(ROOT / "tests/stored_runs" / name) for name in names)])
    assert result.exit_code == 0 and "exact match" in result.stdout


def test_other_questions_with_the_same_answers_are_another_test(checkpoint, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "cost", "completion": "cash"}])
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "net", "completion": "cash"}])
    spec = tiny.spec_for(checkpoint("llama"), rows, "train.max_steps=1")
    first = tunewright.train(spec, tmp_path / "first")
    reworded = tunewright.train(spec.updated("data.user_template=in {prompt}"), tmp_path / "reworded")
    tunewright.evaluate(first, rows, max_new_tokens=4)

    def notes(data, limit):
        tunewright.evaluate(reworded, data, max_new_tokens=limit)
        return " ".join(note for note in tunewright.compare(first, reworded)["notes"] if "evaluated" in note)

    assert notes(rows, 4) == ""
    assert "different rows" in notes(other, 4)
    assert "different limits" in notes(rows, 5)
