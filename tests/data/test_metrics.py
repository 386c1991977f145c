import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data.metrics import METRICS, Score, score_tatqa, score_text, split_tatqa_answer, suitable_metric
from tunewright.errors import DataError
from tunewright.evaluation.evaluate import interval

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
        as_gold += score_tatqa(*gold, answer, scale)[0]
        as_text += score_tatqa(*gold, *split_tatqa_answer(text))[0]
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
        ("2*3", "23", 0, 0),
        ("2*3", "**2*3**", 1, 1),
        ("2 * 3", "2 3", 0, 0.8),
        ("x**2", "x2", 0, 0),
        ("10\N{SUPERSCRIPT TWO}", "102", 0, 0),
        ("count(*)", "count()", 0, 0),
        ("[]", "", 0, 0),
        ("[]", "[]", 1, 1),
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
        ("5 million", "5", False),
        ("5 million", "5,000,000", True),
        ("5 million", "**5** billion", False),
        ("5 million", "5bn", False),
        ("5 million", "5 trillion", False),
        ("5 million", "5 months", False),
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
def test_number_within_a_tolerance(reference, answer, right):
    assert score_text("number", reference, answer, 0.01) == Score(right, right)


BY_DEFAULT = [
    ("2000", "Start with 2000 and spend 500. The answer is 1500.", False),
    ("2048", "From 2048 we subtract 48, leaving 1,000", False),
    ("40", "50 workers make 40 each, so the total is 2000", False),
    *(("2", answer, False) for answer in (r"\boxed{\frac{1}{2}}", r"\sqrt{2}", "H2O", "2x3")),
    *(("3", answer, False) for answer in (r"2 \times 3", "2^{3}", "2·3", "2 x 3")),
    *(("5", answer, False) for answer in ("$5MM", "$5T", r"\boxed{5} billion", r"$5 \text{ billion}$", "5  billion")),
    *(("5", answer, False) for answer in ("5 (in millions)", "5 USD million", "-US$5", "-USD 5", "-₹5", "negative 5")),
    *(("20", answer, False) for answer in ("10 to 20", "between 10 and 20", "<20", "It is > 20")),
    ("500", "1\N{NARROW NO-BREAK SPACE}500", False),
    ("0", "1{,}000", False),
    ("4", "Q4", False),
    ("5%", "5 bps", False),
    ("$5", "5 cents", False),
    ("$2,000", "500 + 1500 = 2000", True),
    ("$1,950", "Adding 50 gives 1950", True),
    *(("1000", answer, True) for answer in (r"\boxed{1{,}000}", "1 000", r"The answer is $1000$.", "x -> 1000")),
    *(("15", answer, True) for answer in ("15 in Q4", "15 in FY2019", "15 (2019)", "15 as of December 31, 2019")),
    *(("20", answer, True) for answer in ("It rose from 10 to 20", "25 minus 5 is 20", r"\(20\%\)")),
    ("2019", "2019, at $156 million", True),
    *(("5 million", answer, True) for answer in ("$5MM", "$5 m", "5 M", "5 MM", "5m", "USD 5 m", "5 m dollars")),
    *(("20", answer, True) for answer in ("20 T-shirts", "20 B-cells", "20 M&Ms", "20 mm", "20mm", "20 ms", "20 t")),
    *(("20", answer, True) for answer in ("It is 20 m long", "20 m/s", r"\boxed{20 \text{ m}}", r"$20 \text{ m}$")),
    *(("20", answer, False) for answer in ("20 M", "20k", "20 K", "20 T", "£20 m", "20 millions")),
    ("5 million", r"$\boxed{\$5 \text{ m}}$", True),
    ("€5", r"$\$5 \text{ in all}$", False),
    *(("5 million", answer, True) for answer in ("5 m", "5 USD m", "5 (in m)", "CHF 5 m", "5 m yen", "5 mns")),
    *(("20", answer, True) for answer in ("20 m/s²", "20 cm^3", "20m/s", "a 20-mm bolt", "the length (20 m)", "20±1")),
    *(("20 m", answer, right) for answer, right in {"20m": True, "20": True, "20 km": False, "20 t": False}.items()),
    *(("100000", answer, True) for answer in ("1,00,000", "100'000")),
    ("5", "5 USD m", False),
    ("234", "1'234", False),
    ("0.1", "5 ± 0.1", False),
    ("$50", "50¢", False),
    ("20 mm", "20 m", False),
    ("20 mm", "20 mm", True),
    ("-5", "-US$5", True),
    ("1000", "1009", False),
    ("94105", "94900", False),
    ("5 billion", "5", False),
    ("5", "5 billion", False),
    ("5", "$5B", False),
    ("2*3", "23", False),
    ("23", "2*3", False),
    ("3", "2 * 3", False),
    ("2", "1/2", False),
    ("20", "10-20", False),
    ("6", "5 or 6", False),
    ("5", "1,5", False),
    ("30", "10:30", False),
    ("8", "2\N{SUPERSCRIPT THREE} = 8", True),
    ("23", "2\N{SUPERSCRIPT THREE}", False),
    ("00501", "501", False),
    ("12345678901234567890", "12345678901234567891", False),
    ("12", "12.0", True),
    ("1000", "1,000.", True),
    ("1000", "1009.0", False),
    ("5 billion", "5,000 million", True),
    ("5 billion", "$5B", True),
    ("5 billion", "5,004,000,000", False),
    ("500,000", "5 hundred thousand", True),
    ("5.2 million", "5,230,000", True),
    ("3.14159", "3.14", True),
    ("3.14", "3.14159", True),
    ("3.14", "3.15", False),
    ("3.14159", "3.1", False),  # the same figure, but 1.3% away
    ("12.35", "12.4", True),
    ("-12.35", "-12.4", True),
    ("12.50", "12.54", False),
    ("0.04", "0", False),
    ("12.5", "12.5%", True),
    ("$5", "5%", False),
    ("$5", "\N{EURO SIGN}5", False),
    ("5", "<think>It may be 5.</think>I cannot tell.", False),
    ("5", "<think>It may be 5", False),
    ("n/a", "N/A", True),
]


def test_default_scores_do_not_flatter(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"gold": gold, "pred": pred} for gold, pred, _ in BY_DEFAULT])
    scored = zip(BY_DEFAULT, tunewright.score(file).rows, strict=True)
    assert [(gold, pred, bool(row.em)) for (gold, pred, _), row in scored] == BY_DEFAULT


def test_only_bizbench_and_those_who_ask_have_a_tolerance(tmp_path):
    rows = [{"gold": "1000", "pred": "1009", "task": task} for task in ("CodeFinQA", "CodeTAT-QA", "mine")]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    for tolerance, right in {None: [1, 1, 0], 0.01: [1, 1, 1], 0: [0, 0, 0]}.items():
        assert [row.em for row in tunewright.score(file, "number", tolerance=tolerance).rows] == right


@given(
    st.sampled_from(METRICS),
    st.lists(st.sampled_from([*"-.,()%$e 9|\n", "9" * 5000, "*", "/", "inf", "nan", "million", "²", "٣"])),
)
def test_any_answer_gets_a_score(metric, parts):
    score = score_text(metric, "[5]" if metric == "json" else "5 million", "".join(parts))
    assert score.em in (0, 1) and score.em <= score.f1 <= 1


def test_a_full_stop_does_not_hide_the_scale():
    assert score_text("tatqa", "5 | 7 million", "7 | 5 million.", 0) == Score(1, 1)


def test_each_row_gets_a_suitable_metric():
    assert suitable_metric("auto", "2019", "TAT-DQA/span") == "tatqa"
    numbers = ["12.1", "-3", "$1,200 million", "$(134)", "$ 5", "12 percent"]
    assert {suitable_metric("auto", reference) for reference in numbers} == {"number"}
    assert {suitable_metric("auto", reference) for reference in ("up 3", "n/a", "2*3", "007")} == {"exact"}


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
    assert interval(values * 1e-9) == pytest.approx(
        {key: 1e-9 * end for key, end in interval(values).items()}, rel=0.01, abs=0
    )
    assert interval([0.0] * 9) == {"mean": 0, "low": 0, "high": 0}
