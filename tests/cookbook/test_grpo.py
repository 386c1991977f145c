"""The cookbook's GRPO stage, through to its scores."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tunewright
from tunewright import Run
from tunewright.cli import output
from tunewright.cookbook.config import read_config
from tunewright.cookbook.finance import FinanceQuestion
from tunewright.cookbook.rows import write_rows
from tunewright.cookbook.steps import GrpoStage
from tunewright.errors import RunError, SpecError
from tunewright.training.sampler import Sampler

from support import tiny, toy_rewards
from support.workspace import configure, finance_sources, read_rows

QUICK = "train.batch_size=9 train.lr=0.01 lora.rank=8"


def test_grpo_is_scored_beside_the_base_and_the_supervised_model(checkpoint, tmp_path, capsys):
    """Supervised training leaves the model torn between two answers, of which the rarer is right."""
    pairs = dict.fromkeys(("cost", "cash", "net"), ("rose", "fell"))
    torn = [{"prompt": asked, "completion": one} for asked, both in pairs.items() for one in (*both, both[1])]
    write_rows(tmp_path / "torn.jsonl", torn)
    write_rows(tmp_path / "test.jsonl", [{"prompt": key, "answer": one[0], "task": key} for key, one in pairs.items()])
    (tmp_path / "reward.py").write_text(
        "def right(prompts, completions, **_):\n"
        f"    return [c[0]['content'] == {pairs}[p[0]['content']][0] for p, c in zip(prompts, completions)]"
    )
    keys = {"HF_MODEL": checkpoint("latent"), "TRAIN_FILE": "torn.jsonl", "TEST_FILE": "test.jsonl", "EPOCHS": 40}
    keys |= {"SETTINGS": QUICK, "MAX_NEW_TOKENS": 8}

    def run(*steps, on_event=None, **changes):
        return tunewright.run_cookbook(configure(tmp_path, **keys | changes), *steps, on_event=on_event)

    def stop(event):
        if event["event"] == "step":
            os.kill(os.getpid(), signal.SIGTERM)

    assert "grpo" not in (before := run("dataprep", "train", "try"))["steps"]
    own = f"grpo.reward={tmp_path}/reward.py:right grpo.max_new_tokens=8 grpo.temperature=0.5 train.lr=2e-3"
    keys |= {"GRPO_STEPS": 14, "GRPO_SETTINGS": own}
    stopped = run("train", "grpo", "try grpo", on_event=stop)
    assert stopped["steps"] == {"train": "skipped", "grpo": "stopped"} and stopped["signal"] == "SIGTERM"
    with pytest.raises(RunError, match="Run the grpo step"):
        run("try grpo")

    (tmp_path / "work").rename(tmp_path / "moved")
    keys["WORKSPACE"] = "moved"
    result = run()
    assert [*result["steps"].items()][-2:] == [("grpo", "done"), ("try grpo", "done")]
    scores = result["comparison"]["all"]
    means = [scores[name]["em"]["mean"] for name in ("base", "supervised", "grpo", "gain")]
    assert means == pytest.approx(
        [0, supervised := before["evaluation"]["all"]["model"]["em"]["mean"], 1, 1 - supervised]
    )
    assert supervised < 0.5 and result["comparison"]["tasks"].keys() == pairs.keys()
    output.print_stages(result["comparison"], result["grpo_evaluation"])
    assert "100.0 (100.0 to 100.0)" in capsys.readouterr().out

    assert set(run("grpo", "try grpo")["steps"].values()) == {"skipped"}
    with pytest.raises(RunError, match=r"GRPO_STEPS was 14 and is now 15.*Move .*grpo away"):
        run(GRPO_STEPS=15)


def test_each_finance_task_is_rewarded_by_its_own_metric(checkpoint, tmp_path, monkeypatch):
    """The rows are in NVIDIA's schema, which has no task. Each prompt is given these two answers."""
    cases = {
        ("CodeFinQA", None, "100"): ("100.9", "102"),
        ("CodeTAT-QA", None, "200"): ("198.5", "197"),
        ("TAT-DQA/multi-span", None, "cash | cost"): ("cost | cash", "cash"),
        ("TAT-DQA/multi-span", "TAT-DQA", "5 | 7 million"): ("7 | 5 million", "5 | 7 thousand"),
    }
    questions = [FinanceQuestion("", t, "", "", answer, "", "net", answer, heading=name) for t, name, answer in cases]
    (rows := tmp_path / "work/dataprep").mkdir(parents=True)
    write_rows(rows / "train.jsonl", [one.training_row() for one in questions])
    write_rows(rows / "test.jsonl", [one.test_row() for one in questions])
    sample, seen = Sampler.sample, []

    def answering(sampler, batch, **options):
        seen[:] = sample(sampler, batch, **options)
        for number, one in enumerate(seen):
            texts = [*cases.values()][batch.rows[one.row].line - 1]
            one.text, one.finished = f"<think>\n100</think>{texts[number % 2]}", True
        return seen

    monkeypatch.setattr(Sampler, "sample", answering)
    keys = {"HF_MODEL": checkpoint("vision"), "GRPO_STEPS": 1, "MAX_NEW_TOKENS": 2}
    config = configure(tmp_path, **keys, GRPO_SETTINGS="grpo.generations=2 grpo.max_new_tokens=2")
    result = tunewright.run_cookbook(config, "train", "grpo")
    assert [one.reward for one in seen] == [1, 0] * 4
    assert Run(result["grpo"]["run"]).spec.lora.init == f"{result['run']}/iter_0000001"
    tasks = tunewright.run_cookbook(config, "try grpo")["comparison"]["tasks"]
    assert {task: one["rows"] for task, one in tasks.items()} == {
        "CodeFinQA": 1,
        "CodeTAT-QA": 1,
        "TAT-DQA/multi-span": 2,
    }


def test_a_users_rows_keep_their_answers_and_columns_for_the_reward(checkpoint, tmp_path, monkeypatch):
    """The two rows of each question differ only in a column that training does not read."""
    said = {"role": "assistant", "content": "6 times 7 makes 42, so the cost is 42."}
    rows = [
        {"messages": [{"role": "user", "content": asked}, said], "answer": 42, "level": level}
        for level, asked in enumerate(["cost", "cost", "net", "net"])
    ]
    file, test = write_rows(tmp_path / "rows.jsonl", rows), write_rows(tmp_path / "test.jsonl", rows[:1])
    (tmp_path / "reward.py").write_text("def level(level, **_):\n    return [10 * one for one in level]")
    sample, seen = Sampler.sample, []

    def answering(sampler, batch, **options):
        seen[:] = sample(sampler, batch, **options)
        for number, one in enumerate(seen):
            one.text, one.finished = ("42", "7")[number % 2], True
        return seen

    monkeypatch.setattr(Sampler, "sample", answering)
    keys = {"HF_MODEL": checkpoint("llama"), "TRAIN_FILE": file, "TEST_FILE": test, "GRPO_STEPS": 1}
    own = f"grpo.reward=auto,{tmp_path}/reward.py:level grpo.generations=2 grpo.max_new_tokens=2"
    config = configure(tmp_path, **keys, GRPO_SETTINGS=own)
    tunewright.run_cookbook(config, "dataprep", "train")
    file.rename(tmp_path / "away")
    with pytest.raises(SpecError, match="TRAIN_FILE, which is gone"):
        tunewright.run_cookbook(config, "grpo")
    (tmp_path / "away").rename(file)
    tunewright.run_cookbook(config, "grpo")
    assert sorted(zip(*[iter(one.reward for one in seen)] * 2, strict=True)) == [(1, 0), (11, 10), (21, 20), (31, 30)]
    file.unlink()
    assert tunewright.run_cookbook(config, "grpo")["steps"] == {"grpo": "skipped"}


def test_every_real_training_row_gets_its_task(checkpoint, tmp_path):
    config = configure(tmp_path, **finance_sources(), HF_MODEL=checkpoint("vision"), GRPO_STEPS=1)
    tunewright.run_cookbook(config, "dataprep")
    GrpoStage(settings := read_config(config)).write_rows()
    rows = list(map(json.loads, Path(settings.grpo_spec.data.path).read_bytes().splitlines()))
    assert {row.pop("task").partition("/")[0] for row in rows} == {"TAT-DQA", "CodeFinQA", "CodeTAT-QA"}
    assert rows == read_rows(tmp_path)[0]


@pytest.mark.exhaustive
def test_both_stages_train_on_every_rank_of_a_launcher(checkpoint, tmp_path):
    keys = {"HF_MODEL": checkpoint("even_vision"), "TRAIN_FILE": tiny.write_data(tmp_path, images=True)}
    keys |= {"GRPO_SETTINGS": f"grpo.reward={toy_rewards.__file__}:even grpo.max_new_tokens=4 grpo.generations=2"}
    config = configure(tmp_path, **keys, GRPO_STEPS=1, MAX_NEW_TOKENS=2, GPUS_PER_NODE=2, TRAIN_TP=1, TRAIN_EP=2)
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *launcher, "--nproc-per-node=2", "-m", "tunewright", "run", config, "--json"
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    starts = (Run(one["run"]).events("start")[0] for one in (result, result["grpo"]))
    assert [(start["world_size"], start["parallel"]["ep"]) for start in starts] == [(2, 2), (2, 1)]
    assert result["comparison"]["all"]["rows"] and "rows" not in result["grpo_evaluation"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "stage is off"),
        ({"GRPO_SETTINGS": "grpo.beta=0.1"}, "no effect without GRPO_STEPS"),
        ({"GRPO_STEPS": "many"}, "whole number"),
        ({"GRPO_STEPS": 1, "SETTINGS": "method=full"}, "leaves none"),
        ({"GRPO_STEPS": 1, "GRPO_SETTINGS": "train.max_steps=2"}, r"cannot set train\.max_steps"),
        ({"GRPO_STEPS": 1, "GRPO_SETTINGS": "grpo.reward=numbr"}, "GRPO stage.*not a metric"),
        ({"GRPO_STEPS": 1, "GRPO_SETTINGS": "grpo.reward=absent.py:right"}, r"absent\.py, but there is no such file"),
        ({"GRPO_STEPS": 1, "GRPO_SETTINGS": "data.columns.prompt=asked"}, r"cannot set data\.columns"),
        ({"GRPO_STEPS": 1, "GRPO_SETTINGS": "grpo.temperature=1e-300"}, r"grpo\.temperature"),
    ],
)
def test_a_stage_that_cannot_work_is_refused_before_any_step(tmp_path, keys, message):
    with pytest.raises(SpecError, match=message):
        tunewright.run_cookbook(configure(tmp_path, **keys), "download", "grpo")
    assert not (tmp_path / "work").exists()
