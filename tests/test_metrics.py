import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunewright
from tunewright.errors import DataError
from tunewright.evaluation import tatqa
from tunewright.evaluation.metrics import METRICS, Score, score_text, suitable_metric
from tunewright.evaluation.results import interval
from tunewright.finance.rows import write_rows

from support.outside import command, shared


def test_all_150_cases_equal_the_official_scorers():
    file = shared("data/tatqa_metric_cases.jsonl")
    cases = [json.loads(line) for line in file.read_bytes().splitlines()]
    scores = json.loads(command("score", file, "--metric", "tatqa", "--json").stdout)
    assert len(cases) == 150
    assert scores["rows"] == [{"em": case["em"], "f1": case["f1"]} for case in cases]
    assert scores["f1"] == pytest.approx(np.mean([case["f1"] for case in cases]))


def test_the_dev_set_against_itself_gives_the_known_totals():
    documents = json.loads(shared("data/tatdqa/tatdqa_dataset_dev.json").read_bytes())
    as_gold = as_text = 0
    for question in (question for document in documents for question in document["questions"]):
        answer, scale = question["answer"], question["scale"]
        gold = (answer, question["answer_type"], scale)
        text = " | ".join(item.strip() for item in answer) if isinstance(answer, list) else str(answer)
        suffix = "%" if scale == "percent" else f" {scale}".rstrip()
        text += "" if text.lower().endswith(suffix.strip()) else suffix
        as_gold += tatqa.score(*gold, answer, scale)[0]
        as_text += tatqa.score(*gold, *tatqa.split_answer(text))[0]
        assert score_text("tatqa", text, text, 0, f"TAT-DQA/{question['answer_type']}") == Score(1, 1)
    assert (as_gold, as_text) == (1639, 1629)


@pytest.mark.parametrize(
    ("reference", "answer", "em", "f1"),
    [
        ("Net income", " **net  income.**", 1, 1),
        ("7,594 million", "7594 Million", 1, 1),
        ("7,594 million", "It was 7,594 million", 0, 2 / 3),
        ("-1.5", "15", 0, 0),
        ("-1.5", "\N{MINUS SIGN}1.5", 1, 1),
        (".5", "5", 0, 0),
        ("1,5", "15", 0, 0),
        ("Paris", "(\u201c`Paris`\u201d).", 1, 1),
        ("134", "(134)", 0, 0),
        ("yes", "", 0, 0),
    ],
)
def test_exact(reference, answer, em, f1):
    assert score_text("exact", reference, answer, 0) == Score(em, pytest.approx(f1))


@pytest.mark.parametrize(
    ("reference", "answer", "right"),
    [
        ("100", "101", True),
        ("100", "101.1", False),
        ("1234.5", "In 2019 it was $1,234.50.", True),
        ("-134", "(134)", True),
        ("-134", "-$134", True),
        ("-134", "134", False),
        ("2020", "2019-2020", True),
        ("0.5", ".5", True),
        ("1e-05", "0.00001", True),
        ("12.5", "12.5%", True),
        ("5 million", "5,000 thousand", True),
        ("5 million", "5 thousand", False),
        ("5 million", "5", True),
        ("5 million", "5,000,000", True),
        ("5 million", "**5** billion", False),
        ("5 million", "5bn", False),
        ("5 million", "5 trillion", False),
        ("5 million", "5 months", True),
        ("134", "(134 million)", False),
        ("-1.2 million", "($1.2 million)", True),
        ("$(134)", "-134", True),
        ("-5.2", "(5.2)%", True),
        ("5.2", "\N{EN DASH}5.2", False),
        ("2019", "2005", False),
        ("156 million", "Revenue was 156 million in 2018.", True),
        ("2018", "In 2018, at 156 million.", True),
        ("2000.0", "2000", True),
        ("0", "0.001", False),
        ("0", "0.0", True),
        ("5", "five", False),
        ("4", "__import__('os').abort() or 2 + 2", False),
    ],
)
def test_number(reference, answer, right):
    assert score_text("number", reference, answer, 0.01) == Score(right, right)


@given(
    st.sampled_from(METRICS),
    st.lists(st.sampled_from([*"-.,()%$e 9|\n", "9" * 400, "inf", "nan", "million", "²", "٣"])),
)
def test_any_answer_gets_a_score(metric, parts):
    score = score_text(metric, "5 million", "".join(parts), 0.01)
    assert score.em in (0, 1) and score.em <= score.f1 <= 1


def test_a_full_stop_does_not_hide_the_scale():
    assert score_text("tatqa", "5 | 7 million", "7 | 5 million.", 0) == Score(1, 1)


def test_each_task_gets_a_suitable_metric():
    assert suitable_metric("TAT-DQA/span", ["2019"]) == "tatqa"
    assert suitable_metric("CodeFinQA", ["12.1", "-3", "$1,200 million", "$(134)", "$ 5", "12 percent"]) == "number"
    assert suitable_metric("", ["12.1", "up 3"]) == "exact"


@pytest.mark.parametrize(
    ("metric", "row", "message"),
    [
        ("exact", {"gold": "a"}, '"gold" and "pred"'),
        ("exact", {"gold": {"answer": 1}, "pred": "a"}, "--metric tatqa"),
        ("number", {"gold": "a", "pred": "1"}, "holds no number"),
        ("tatqa", {"gold": {"answer": 1, "answer_type": "count"}, "pred": 1, "pred_scale": "%"}, "scale '%'"),
        ("tatqa", {"gold": "a", "pred": "a"}, "answer_type"),
    ],
)
def test_a_bad_line_is_named(tmp_path, metric, row, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        tunewright.score(write_rows(tmp_path / "rows.jsonl", [row]), metric)


def test_the_interval_is_the_bootstrap_over_rows():
    rng = np.random.default_rng(1)
    values = rng.choice([-1, 0, 0.33, 1], 300, p=[0.1, 0.5, 0.1, 0.3])
    low, high = np.quantile(rng.choice(values, (20_000, 300)).mean(1), [0.025, 0.975])
    assert interval(values) == pytest.approx({"mean": values.mean(), "low": low, "high": high}, abs=0.004)
    assert interval([0.0] * 9) == {"mean": 0, "low": 0, "high": 0}
