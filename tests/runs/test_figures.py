"""A run that samples, as the commands, the report, the notebook and the model card show it."""

import html
import json
import re
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app, output
from tunewright.cookbook.rows import write_rows
from tunewright.runs.folder import Verdict
from tunewright.training.report import _Output, showing_progress, write_run_report

from support import sampling, tiny
from support.sampling import MARKUP, ROWS, made_up

GRPO = "objective=grpo", "grpo.reward=boxed", "grpo.max_new_tokens=16"


def said(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, (result.output, result.exception)
    return " ".join(result.output.split())


@pytest.fixture(scope="module")
def boxed(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxed")
    model, rows = sampling.write_torn_model(checkpoint("llama"), folder), write_rows(folder / "rows.jsonl", ROWS)
    settings = "train.max_steps=10", "train.lr=3e-3", "lora.rank=8", "train.device=cpu", f"data.validation={rows}"
    text = said("train", "--model", model, "--data", rows, "--out", folder / "run", *GRPO, *settings)
    return SimpleNamespace(run=tunewright.Run(folder / "run"), model=model, rows=rows, text=text)


def test_the_commands_lead_with_the_reward(boxed, tmp_path, caplog):
    first, last = boxed.run.events("step")[::9]
    assert f"step 1/10 reward {first['reward']:.4f} reward spread {first['reward_std']:.4f} answer length" in boxed.text
    assert "Answer, reward 1: \\boxed{" in boxed.text and "Validation at step 0: reward 0.0000," in boxed.text
    assert f"Finished 10 steps with reward {last['reward']:.4f}," in boxed.text
    verdict = "Tuning helped: the validation reward rose from 0.0000 before training to 1.0000 at step 10."
    compared = said("compare", boxed.run.path, boxed.run.path.with_name("start"))
    assert "best validation reward 1.0000 at step 10" in compared and f"last entropy {last['entropy']:.3f}" in compared

    exported = said("export", boxed.run.path, "--to", "peft", "--out", tmp_path / "out", "--no-compare")
    card, report = (tmp_path / "out/README.md").read_text(), (boxed.run.path / "report.html").read_text()
    for text in (boxed.text, card, report):
        assert verdict in text
    for text in (boxed.text, compared, exported, caplog.text, card, report):
        assert "validation loss" not in text.lower()
    cells = re.findall("<t[hd]>(.*)</t", MarkdownIt("gfm-like", {"linkify": False}).render(card))
    assert cells[:6] == ["Answers", "Reward", "Reward spread", "Answer length", "Cut off", "Entropy"]
    assert cells[6:8] == ["Sampled, step 1", f"{first['reward']:.4f}"] and len(cells) == 30
    assert "- Reward: `boxed`." in card and "\\boxed" not in card


def test_eval_of_a_boxed_run_tells_format_from_correctness(boxed):
    """The base knew every answer, so all of the gain is in format."""
    text = said("eval", boxed.run.path, "--data", boxed.rows, "--max-new-tokens", 16)
    assert "has a box, % right, boxed or not, % base 0.0 (0.0 to 0.0) 100.0 (100.0 to 100.0) model 100.0" in text
    scores = json.loads((boxed.run.path / "eval/results.json").read_text())["all"]
    gains = {key: score["mean"] for key, score in scores["gain"].items()}
    assert scores["metrics"] == ["boxed"] and gains == {"em": 1, "f1": 1, "has_box": 1, "em_any_form": 0}
    assert "Right, boxed or not" in (boxed.run.path / "report.html").read_text()
    assert "base's has a box, % 0.0" in said("compare", boxed.run.path)


def test_rows_are_checked_shown_and_planned_as_prompts(boxed):
    arguments = boxed.rows, "--model", boxed.model, *GRPO
    checked, shown = said("data", "check", *arguments), said("data", "show", *arguments)
    assert "samples 8 answers to each, of up to 16 tokens" in checked and "loss" not in checked + shown
    assert "line 1: a prompt of" in shown and "the model does not see: rose" in shown
    plan = "plan", "--gpus", "H100", "--model", boxed.model, "--data", boxed.rows
    assert "GiB while it samples" in said(*plan, *GRPO, "grpo.generations=512") and "Cache" not in said(*plan)


def test_on_policy_distillation_leads_with_its_loss(checkpoint, boxed, tmp_path):
    settings = {"teacher": checkpoint("llama"), "on_policy": True, "max_new_tokens": 4}
    spec = tiny.spec_for(boxed.model, boxed.rows, "objective=distill", {"distill": settings})
    (tmp_path / "spec.yaml").write_text(spec.updated(f"data.validation={boxed.rows}").to_yaml())
    text = said("train", "--config", tmp_path / "spec.yaml", "--out", tmp_path / "run")
    assert re.search(r"step 1/1 loss \S+ answer length \S+ cut off \S+ entropy", text) and "reward" not in text
    report = (tmp_path / "run/report.html").read_text()
    assert "Sampled answers" in report and "Divergence from the teacher" in report and "the validation loss" in report


@pytest.mark.parametrize(
    ("rewards", "helped", "text"),
    [
        ((-1.0, -0.5), True, "rose from -1.0000 before training to -0.5000"),
        ((0.5, 0.0), False, "fell from 0.5000 before training to 0.0000 at step 3, so this model is worse"),
        ((0.0, 0.0), False, "stayed the same, going from 0.0000"),
    ],
)
def test_a_verdict_goes_by_the_reward(tmp_path, rewards, helped, text):
    verdict = Verdict.of(made_up(tmp_path / "run", rewards))
    assert (verdict.before, verdict.after, verdict.helped, verdict.measure) == (*rewards, helped, "reward")
    assert f"the validation reward {text}" in verdict.text


def test_sampled_text_stays_text_and_a_step_may_lack_a_reward(tmp_path, capsys, monkeypatch):
    run, shown = made_up(tmp_path / "run"), []
    with output.training_progress() as show:
        for event in run.events():
            show(event)
    terminal = capsys.readouterr().err
    assert "\x1b" not in terminal and "\r" not in terminal and "\\x1b[2J[red] # **big**" in terminal
    assert "step 2/3  answer length 6.5  cut off 12%  entropy 1.500  100 sampled tokens/s" in terminal

    monkeypatch.setattr("tunewright.training.report.in_notebook", lambda: True)
    monkeypatch.setattr(_Output, "show", lambda _, done, total, text, page: shown.extend([text, page]))
    showing_progress(run, lambda _: None)(run.events()[-1])
    (status, cell), report = shown, write_run_report(run).read_bytes().decode()
    assert status.startswith("Step 3 of 3, reward 0.6250, reward spread 0.4000,") and "validation reward<" in cell
    for page in (cell, report):
        assert "<img" not in page and "<b>" not in page and MARKUP in html.unescape(page)
    titles = re.findall("<figcaption>([^<]*?) ?<", report)
    assert titles[:4] == ["Reward", "Reward: mine.py:&lt;lambda&gt;", "Reward: boxed", "Reward spread"]
    assert {"Entropy", "Share of answers cut off", "Policy loss", "Divergence from the model as it began"} < {*titles}
