"""No job leaves out many of its rows unasked, and no prompt is on both sides of a held-out share."""

import json

import pytest
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook.rows import write_rows
from tunewright.data import dataset
from tunewright.data.encoder import Encoder
from tunewright.errors import DataError, SpecError

from support import tiny
from support.outside import command

BAD = {"prompt": "Net cash?", "completion": ["7", "5"]}
PAIR = {"prompt": "Net cash?", "chosen": "7.5", "rejected": "2019"}


def good(count):
    return [{"prompt": f"Net cash in {year}?", "completion": "7.5"} for year in range(count)]


@pytest.fixture
def spec(checkpoint, tmp_path):
    def make(rows, *settings):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        return tiny.spec_for(checkpoint("dense"), data, "train.max_steps=1", *settings)

    return make


def test_long_rows_are_refused_with_the_length_that_keeps_them(spec, tmp_path):
    rows = [*good(1), *({"prompt": "net cash " * (20 + n % 7) + str(n), "completion": "7.5"} for n in range(999))]
    job = spec(rows, "data.max_length=48")
    longest = tunewright.check_data(job.updated("data.max_length=4096")).longest
    (tmp_path / "job.yaml").write_text(job.to_yaml())
    done = command("train", "--config", tmp_path / "job.yaml", "--out", tmp_path / "run", "--json")
    said = " ".join(done.stderr.split())
    assert done.returncode == 2 and not (tmp_path / "run" / "events.jsonl").exists()
    assert "999 of 1,000 rows (99.9%)" in said and f"data.max_length={longest} keeps them" in said
    for remedy, kept in ((f"data.max_length={longest}", 1000), ("data.max_skipped=1", 1)):
        assert tunewright.train(job.updated(remedy), tmp_path / str(kept)).events("start")[0]["rows"] == kept


@pytest.mark.parametrize(
    ("kept", "bad", "limit", "refused"),
    [(1, 1, 0.05, False), (95, 5, 0.05, False), (94, 6, 0.05, True), (3, 2, 0.05, True), (99, 1, 0, True)],
)
def test_where_the_limit_lies(spec, tmp_path, kept, bad, limit, refused):
    job = spec(good(kept) + [BAD] * bad, f"data.max_skipped={limit}")
    if refused:
        with pytest.raises(DataError, match=rf"(?s){bad} of {kept + bad} rows.*list of texts.*max_skipped=") as refusal:
            tunewright.train(job, tmp_path / "run")
        job = job.updated(str(refusal.value).rpartition("or set ")[2].split()[0])
    (counts,) = tunewright.train(job, tmp_path / "run").events("start")[0]["data"]
    assert (counts["rows"], counts["skipped"], counts["skipped_reasons"][0]["rows"]) == (kept, bad, bad)


def test_rows_left_out_by_design_are_reported_but_not_counted(spec, tmp_path):
    avoided = [row | {"label": index < 4} for index, row in enumerate(good(20))]
    tied = [{"context": "Q", "response1": "7", "response2": "5", "overall_preference": n // 16} for n in range(20)]
    for name, job in {"kto": spec(avoided), "ties": None}.items():
        start = tunewright.train(job or spec(tied, "objective=dpo"), tmp_path / name).events("start")[0]
        (reason,) = start["data"][0]["skipped_reasons"]
        assert (start["rows"], reason["rows"], reason["by_design"]) == (4, 16, True)


def test_a_validation_file_has_the_same_limit(spec, tmp_path):
    held_out = write_rows(tmp_path / "valid.jsonl", [*good(3), BAD, BAD])
    with pytest.raises(DataError, match=r"(?s)2 of 5 rows.*valid\.jsonl"):
        tunewright.train(spec(good(9), {"data.validation": str(held_out)}), tmp_path / "run")


def test_a_few_pairs_among_conversations_are_skipped_and_more_are_refused(spec, tmp_path):
    run = tunewright.train(spec([*good(3), PAIR]), tmp_path / "run")
    assert "line 4: it is a preference pair" in " ".join(run.events("start")[0]["notes"])
    with pytest.raises(SpecError, match="2 preference pairs, which need objective=dpo"):
        tunewright.train(spec([*good(3), PAIR, PAIR]), tmp_path / "other")


def test_a_pair_beside_messages_trains_either_way(spec, tmp_path):
    asked = [{"role": "user", "content": "Net cash?"}]
    chosen, rejected = ([*asked, {"role": "assistant", "content": answer}] for answer in ("7.5", "2019"))
    rows = [{"prompt": "Net cash?", "chosen": chosen, "rejected": rejected, "messages": chosen}]
    for objective, pairs in (("dpo", 1), ("sft", 0)):
        run = tunewright.train(spec(rows, f"objective={objective}"), tmp_path / objective)
        assert run.events("start")[0]["data"][0]["preference_pairs"] == pairs


def test_eval_refuses_to_score_a_remnant(checkpoint, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", [*good(1), *[{"prompt": "Net cash?"}] * 9])
    words = ["eval", str(checkpoint("dense")), "--data", str(data), "--out", str(tmp_path / "eval")]
    words += ["--max-new-tokens", "2", "--json"]
    refused = command(*words)
    assert refused.returncode == 2 and "9 of 10 rows" in refused.stderr and "max_skipped=0.9" in refused.stderr
    results = json.loads(CliRunner().invoke(app, [*words, "data.max_skipped=0.9"]).stdout)
    assert (results["all"]["rows"], results["skipped_reasons"][0]["rows"]) == (1, 9)


def test_check_says_a_reason_once_with_its_count(checkpoint, tmp_path):
    (data := tmp_path / "rows.csv").write_text("question,Reply\n" + "".join(f"Q{n},A\n" for n in range(100)))
    said = command("data", "check", data, "--model", checkpoint("dense"))
    text = " ".join((said.stdout + said.stderr).split())
    assert said.returncode == 2 and text.count("data.columns.completion=NAME") == 1 and "100 rows" in text
    data.write_text("Body,Reply\n" + "".join(f"Q{n},A\n" for n in range(100)))
    said = command("data", "check", data, "--model", checkpoint("dense"))
    assert said.returncode == 2 and said.stderr.count("Body") == 1 and "data.columns" in said.stderr


def test_a_stream_is_judged_on_its_opening(spec, tmp_path):
    job = spec([row for kept in good(200) for row in (kept, BAD)], "data.fill=true", "data.max_length=64")
    with pytest.raises(DataError, match=r"(?s)would be left out.*list of texts"):
        tunewright.train(job, tmp_path / "run")
    assert not (tmp_path / "run" / "events.jsonl").exists()


def test_a_stream_that_goes_bad_saves_and_stops(spec, tmp_path):
    """Rows are shuffled only within a few hundred records, so the bad ones come late."""
    job = spec(good(2100) + [BAD] * 400, "data.fill=true", "data.max_length=40", "train.batch_size=512")
    with pytest.raises(DataError, match=r"(?s)would be left out.*Step \d is saved") as refusal:
        tunewright.train(job := job.updated("train.max_steps=6"), tmp_path / "run")
    run = tunewright.Run(tmp_path / "run")
    assert f"Step {run.last_step} is saved" in str(refusal.value) and run.last_step == run.events("step")[-1]["step"]
    tunewright.train(job.updated("data.max_skipped=0.5"), run.path, resume=True)
    assert [event["step"] for event in run.events("step")] == [1, 2, 3, 4, 5, 6]


def test_equal_prompts_are_held_out_together(spec, checkpoint):
    rows = [row | {"completion": answer} for answer in ("7.5", "7.5", "2019") for row in good(50)]
    job = spec(rows, "data.validation=0.1")
    split = dataset.read_split(job, Encoder(checkpoint("dense"), job.data))
    training, validation = ({(row.line - 1) % 50 for row in side} for side in (split.training, split.validation))
    assert (len(split.validation), len(validation), len(training), split.report.overlap) == (15, 5, 45, 0)
