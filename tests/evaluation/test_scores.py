"""The metrics `json` and `label`, and a user's own function."""

import json
import random

import pytest
from sklearn import metrics as sklearn
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook.rows import write_rows
from tunewright.data.metrics import Score, score_text, suitable_metrics
from tunewright.errors import DataError, SpecError
from tunewright.evaluation.backends import LocalBackend
from tunewright.inference.engine import Answer


def score(folder, pairs, metric="auto"):
    rows = [{"gold": gold, "pred": pred, "Line Number": line} for line, (gold, pred) in enumerate(pairs, start=1)]
    return tunewright.score(write_rows(folder / "rows.jsonl", rows), metric)


@pytest.mark.parametrize(
    ("reference", "answer", "em", "f1"),
    [
        ('{"a": 1, "b": {"c": "é", "d": 2}}', '{"b":{"d":2,"c":"\\u00e9"},\n"a":1.0}', 1, 1),
        ('[{"x": 1, "y": 2}]', '[{"y":2,"x":1}]', 1, 1),
        ('{"a": 1}', '```json\n{"a": 1}\n```', 1, 1),
        ('{"a": 1}', 'Here it is: {"a": 1}', 0, 0),
        ('{"a": 1}', "{'a': 1}", 0, 0),
        ('{"a": 1}', '{"a": true}', 0, 0),
        ('{"a": 1}', '{"a": "1"}', 0, 0),
        ('{"a": "x"}', '{"a": "X"}', 0, 0),
        ('{"a": 1}', '{"a": 1, "b": null}', 0, 2 / 3),
        ('{"a": {"b": 1}}', '{"a.b": 1}', 0, 0),
        ('{"a": 12345678901234567890.5}', '{"a": 12345678901234567891.5}', 0, 0),
        ("[1, 2]", "[2, 1]", 0, 0),
        ("{}", "[]", 0, 0),
        ("{}", "", 0, 0),
        pytest.param("[1]", "[" * 100_000, 0, 0, id="deep"),
        ("[1]", "[1e99999999999999999999999]", 0, 0),
    ],
)  # fmt: skip
def test_json_is_compared_by_value(reference, answer, em, f1):
    assert score_text("auto", reference, answer) == Score(em, pytest.approx(f1))


def test_json_gives_validity_and_the_accuracy_of_each_field(tmp_path):
    gold = {"team": "billing", "due": {"day": 3}}
    answers = [gold, '{"due": {"day": 4}, "team": "billing"}', '{"team": "billing"', '{"team": NaN}']
    scores = score(tmp_path, [*((gold, answer) for answer in answers), ('{"note": null}', "{}")])
    fields = {"team": (4, 0.5), "due.day": (4, 0.25), "note": (1, 0)}
    want = {"valid": 0.6, "fields": {name: {"rows": rows, "accuracy": part} for name, (rows, part) in fields.items()}}
    assert (scores.em, scores.details) == (0.2, {"json": want})
    with pytest.raises(DataError, match=r"line 1: .*not valid JSON"):
        score(tmp_path, [("billing", "{}")], "json")


def test_the_scores_of_classes_equal_scikit_learns(tmp_path):
    rng, classes = random.Random(0), ["C", "C++", "late delivery", "late payment", "never chosen"]
    gold = rng.choices(classes, [9, 5, 3, 2, 1], k=300)
    pred = [one if one != classes[-1] and rng.random() < 0.6 else rng.choice([*classes[:-1], "not C"]) for one in gold]
    scores = score(tmp_path, zip(gold, (rng.choice([one, f"**{one.upper()}**."]) for one in pred), strict=True))
    found = scores.details["label"]["classes"]
    want = sklearn.precision_recall_fscore_support(gold, pred, labels=classes, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "rows"), want, strict=True):
        assert [found[name][key] for name in classes] == pytest.approx(values.tolist())
    matrix = [[*(one["answers"].get(name, 0) for name in classes), one["other"]] for one in found.values()]
    assert matrix == sklearn.confusion_matrix(gold, pred, labels=[*classes, "not C"])[:-1].tolist()
    assert scores.details["label"]["macro_f1"] == pytest.approx(want[2].mean())
    assert scores.em == scores.f1 == pytest.approx(sklearn.accuracy_score(gold, pred))


def test_auto_takes_labels_only_for_short_texts_that_repeat():
    tasks = {
        "label": ["yes", "No", "no.", "yes"],
        "exact": ["Paris", "Rome", "Oslo", "Rome"],
        "number": ["0", "1", "1", "0"],
        "json": ['{"a": 1}', "[]"] * 2,
    }
    names = [name for name, references in tasks.items() for _ in references]
    assert suitable_metrics("auto", [one for own in tasks.values() for one in own], names) == names
    assert suitable_metrics("auto", ["I am sorry to hear that.", "[sic]"] * 2, [""] * 4) == ["exact"] * 4
    assert suitable_metrics("exact", tasks["label"], [""] * 4) == ["exact"] * 4


def test_a_function_may_be_async_skip_rows_print_and_import_its_neighbours(tmp_path, capsys):
    (tmp_path / "weights_beside.py").write_text("WEIGHT = 10")
    (tmp_path / "mine.py").write_text(
        "from weights_beside import WEIGHT\n"
        "async def length(completions, line_number):\n"
        "    print('scoring')\n"
        "    return [WEIGHT * len(text) if line != 2 else None for text, line in zip(completions, line_number)]\n",
        encoding="utf-8-sig",
    )
    scores = score(tmp_path, [("a", "x"), ("b", "xx"), ("c", "xxxx")], f"{tmp_path}/mine.py:length")
    assert scores.details == {"reward": {"mean": 25, "rows": [10, None, 40]}}
    assert tuple(capsys.readouterr()) == ("", "scoring\n")


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("def f(): pass", "mine.py", "as FILE.py:FUNCTION"),
        ("def f(): pass", "yours.py:f", "There is no file"),
        ("def f(): pass", "mine.py:g", "no function g. It has f"),
        ("def f(:", "mine.py:f", "SyntaxError.*line 1"),
        ("def f(completions, truth): pass", "mine.py:f", "'truth'. It is given reference, gold"),
        ("def f(**_):\n  1 / 0", "mine.py:f", "mine.py, line 2: ZeroDivisionError"),
        ("def f(**_): return 1.0", "mine.py:f", "returned 1.0 for 2 completions"),
        ("def f(**_): return [1]", "mine.py:f", r"returned \[1\] for 2 completions"),
        ("def f(**_): return [1, 1e999]", "mine.py:f", "inf"),
        ("def f(**_): return [None, None]", "mine.py:f", "None for every row"),
    ],
)
def test_a_faulty_function_is_explained(tmp_path, code, name, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(SpecError, match=message):
        score(tmp_path, [("a", "a"), ("b", "b")], f"{tmp_path}/{name}")


BOXED = [  # a reference, an answer, and whether it is right, has a box, and is right with or without one
    ("7", r"3 + 4 = \boxed{7}, as 2 of us said", 1, 1, 1),
    (r"\frac{1}{2}", r"\boxed{\frac{1} {2}} or {so}", 1, 1, 1),
    (r"\frac{1}{2}", r"\boxed{\frac{1}{3}}", 0, 1, 0),
    (r"So \boxed{1000}.", r"\boxed{\text{1{,}000}}", 1, 1, 1),
    ("7", r"\boxed{\boxed{7}}", 1, 1, 1),
    ("7", r"\boxed{7} or rather \boxed{8}", 0, 1, 0),
    ("7", r"\boxed{8}, and not 7", 0, 1, 0),
    ("7", "It is 7.", 0, 0, 1),
    ("7", r"\boxed{7", 0, 0, 1),
    ("7", r"\boxed{\text{7}", 0, 0, 1),
    ("7", r"\boxed{7} or \boxed{8", 0, 0, 0),
    ("7", r"\boxed{ }", 0, 0, 0),
    ("7", r"\boxed{7}</think>Eight.", 0, 0, 0),
    ("7", "\\boxed{" + "{" * 50_000, 0, 0, 0),
]


def test_boxed_takes_the_last_closed_box_in_eval_and_in_score(checkpoint, tmp_path, monkeypatch):
    def answer(_, asked):
        return ((one, Answer(BOXED[one[1].line - 1][1], True, ())) for one in asked)

    monkeypatch.setattr(LocalBackend, "answer", answer)
    rows = write_rows(tmp_path / "test.jsonl", [{"prompt": f"q{n}", "answer": one[0]} for n, one in enumerate(BOXED)])
    options = "--data", rows, "--out", tmp_path / "eval", "--metric", "boxed", "--max-new-tokens", 32
    result = CliRunner().invoke(app, ["eval", *map(str, (checkpoint("llama"), *options))])
    assert result.exit_code == 0 and "has a box" in result.stdout
    scored = json.loads((tmp_path / "eval/results.json").read_text())["rows"]
    keys = "em", "has_box", "em_any_form"
    assert [tuple(row["model"][key] for key in keys) for row in scored] == [one[2:] for one in BOXED]

    scores = score(tmp_path, [one[:2] for one in BOXED], "boxed")
    assert (scores.em, scores.details) == (4 / 14, {"boxed": {"has_box": 7 / 14, "em_any_form": 7 / 14}})
