"""Data sets as NeMo Customizer takes them: its layout, prompt templates, tools, ranked pairs and cut rows."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data import sources
from tunewright.data.columns import Columns, PromptTemplate
from tunewright.data.encoder import Encoder
from tunewright.data.questions import prompt_of
from tunewright.data.schemas import parse_row
from tunewright.errors import DataError, SpecError

from support import tiny

END = "<|im_end|>"
JOINED = "data.prompt_template={prompt} {completion}"
Q, A, B = ({"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")])


@pytest.fixture
def shown(checkpoint, tmp_path):
    def show(rows, *settings):
        spec = tiny.spec_for(checkpoint("llama"), write_rows(tmp_path / "rows.jsonl", rows), *settings)
        return list(tunewright.show_data(spec)), tunewright.check_data(spec)

    return show


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))


@pytest.mark.parametrize(
    ("names", "training", "validation"),
    [
        (
            "training/a.jsonl training/deep/test.jsonl validation/train.jsonl testing/train.jsonl training/b.csv",
            "training/a.jsonl training/deep/test.jsonl",
            "validation/train.jsonl",
        ),
        ("train/a.jsonl val/a.jsonl dev/b.jsonl other.jsonl", "train/a.jsonl", "dev/b.jsonl val/a.jsonl"),
        ("train_1.jsonl Training.JSONL valid.jsonl test.jsonl", "Training.JSONL train_1.jsonl", "valid.jsonl"),
        ("devices.jsonl README.md testing/a.jsonl", "devices.jsonl", ""),
        ("training/._a.jsonl training/.ipynb_checkpoints/a.jsonl training/a.jsonl", "training/a.jsonl", ""),
        ("training/a.csv validation/b.parquet testing/c.csv notes.txt", "training/a.csv", "validation/b.parquet"),
        ("train.xlsx ~$train.xlsx val.xlsx", "train.xlsx", "val.xlsx"),
        ("train/a.jsonl valid/b.jsonl", "train/a.jsonl", "valid/b.jsonl"),
        ("train.csv validation.jsonl", "train.csv", "validation.jsonl"),
        ("training/a.csv validation/b.jsonl other.jsonl", "training/a.csv", "validation/b.jsonl"),
        ("rows.jsonl valid.csv values.json", "rows.jsonl", "valid.csv"),
        ("notes.txt", "", ""),
        ("test.jsonl", "", ""),
        ("testing/a.jsonl", "", ""),
        ("a.jsonl b.jsonl", "", ""),
    ],
)
def test_the_layout(names, training, validation):
    assert sources.customizer_layout(names.split(), "train") == training.split()
    assert sources.customizer_layout(names.split(), "validation") == validation.split()


@given(
    st.lists(
        st.lists(st.sampled_from(["training", "val", "dev", "test", "testing", "train", "a"]), min_size=1, max_size=3)
    )
)
def test_no_file_is_in_two_splits(paths):
    names = {"/".join(path) + ".jsonl" for path in paths}
    chosen = [name for split in ("train", "validation", "test") for name in sources.customizer_layout(names, split)]
    assert len(chosen) == len(set(chosen))


def test_roles_come_before_the_layout(tmp_path):
    roles = {"deep/a.csv": "train", "train.jsonl": "validation", "val.jsonl": "test", "../outside.jsonl": "train"}
    (tmp_path / sources.ROLES).write_text(json.dumps(roles))
    names = [sources.ROLES, "deep/a.csv", "train.jsonl", "val.jsonl", "train_later.jsonl"]
    assert sources.customizer_files(tmp_path, names, "train") == ["deep/a.csv", "train_later.jsonl"]
    assert sources.customizer_files(tmp_path, names, "validation") == ["train.jsonl"]
    (tmp_path / sources.ROLES).write_text('{"train.jsonl": "training"}')
    with pytest.raises(DataError, match="train, validation or test"):
        sources.customizer_files(tmp_path, names, "train")


def test_validation_files_take_the_place_of_the_share(checkpoint, tmp_path):
    def write(folder, count):
        (tmp_path / folder).mkdir()
        write_rows(
            tmp_path / folder / "a.jsonl", [{"prompt": f"{folder} {n}", "completion": "A"} for n in range(count)]
        )

    spec = tiny.spec_for(checkpoint("llama"), tmp_path, "data.format=customizer", "data.validation=0.1")
    write("testing", 5)
    with pytest.raises(DataError, match=r"no \.jsonl file under training/. It has testing/a.jsonl"):
        tunewright.check_data(spec)
    write("training", 20)
    report = tunewright.check_data(spec)
    assert (report.rows, report.validation, report.overlap) == (20, None, 0) and "not testing/a.jsonl" in report.notes[
        0
    ]
    write("validation", 3)
    assert tunewright.check_data(spec).validation.rows == 3


@pytest.mark.parametrize(
    ("template", "row", "prompt", "answer"),
    [
        ("{prompt} {completion}", {"prompt": "net cash", "completion": "rose"}, "net cash", " rose"),
        ("{prompt} {completion}", {"prompt": "{completion}", "response": "{0.x}"}, "{completion}", " {0.x}"),
        ("{{{Context}}} {q}\n{label}!", {"context": "cost", "q": 7.5, "label": 0}, "{cost} 7.5\n", "0!"),
        ("{a.__class__} {b[0]}", {"a.__class__": "the", "b[0]": "cost", "a": "x"}, "the", " cost"),
    ],
)
def test_a_prompt_template_teaches_the_answer_and_its_end(shown, checkpoint, tokenizer, template, row, prompt, answer):
    ((found,), _) = shown([row], f"data.prompt_template={template}")
    assert found.input_ids == tokenizer(prompt + answer + END)["input_ids"]
    assert found.pieces == [(prompt, False), (answer + END, True)]

    data = tiny.spec_for("", "", f"data.prompt_template={template}").data
    asked = Encoder(checkpoint("llama"), data).encode_prompt(prompt_of(parse_row(row, None, Columns.of(data))))
    assert asked.ids.tolist() == found.input_ids[: found.supervised.index(True)]


def test_rows_that_a_prompt_template_does_not_suit(shown):
    others = [{"messages": [Q, A]}, {"instruction": "Q", "output": "A"}, {"prompt": [Q], "completion": [A]}]
    found, report = shown([*others, {"completion": "A"}, {"prompt": "Q", "completion": " "}], JOINED)
    assert found[:3] == shown(others)[0]
    assert [row.skipped for row in found[3:]] == [
        "it has no 'prompt', which the prompt template names",
        "no assistant turn to learn from",
    ]
    assert "In 2 of 3 rows, the prompt template does not apply, so the chat template is used." in report.notes


@pytest.mark.parametrize(
    "template",
    ["{prompt}", "{} {}", "{a!r} {b}", "{a:>999999999} {b}", "{a} {b", "{completion} {a}", "{a}" * 40 + "{b}"],
)
def test_a_prompt_template_that_is_refused(template):
    with pytest.raises(SpecError, match=r"data\.prompt_template"):
        PromptTemplate.parse(template)


@given(st.text("{}ab .!:[]0", max_size=14))
def test_a_prompt_template_is_refused_or_agrees_with_format(template):
    try:
        parsed = PromptTemplate.parse(template)
    except SpecError:
        return
    if set(parsed.columns) <= {"a", "b"} and not any(f"{edge}" in template for edge in ("{ ", " }")):
        assert "".join(parsed.join({"a": "{b}", "b": "y"})) == template.format(a="{b}", b="y")


def test_tools_for_rows_without_their_own(shown, tokenizer):
    common, own = ([{"type": "function", "function": {"name": name, "description": name}}] for name in ("cost", "cash"))
    found, _ = shown([{"messages": [Q, A]}, {"messages": [Q, A], "tools": own}], f"data.tools={json.dumps(common)}")
    for row, tools in zip(found, (common, own), strict=True):
        assert row.input_ids == tokenizer.apply_chat_template([Q, A], tools=tools)["input_ids"]
    assert found[0].input_ids != found[1].input_ids


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen_response": "A", "rejected_response": "B"},
        {"prompt": [Q], "chosen_response": "A", "rejected_response": "B"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"context": [Q], "response1": "A", "response2": "B", "overall_preference": -2},
        {"context": "Q", "response1": "B", "response2": "A", "overall_preference": 1},
        {"context": [Q], "completions": [{"rank": 1, "completion": [B]}, {"rank": 0, "completion": [A]}]},
    ],
)
def test_every_form_of_pair(shown, tokenizer, row):
    ((found,), _) = shown([row], JOINED)
    for side, answer in (found, A), (found.rejected, B):
        assert side.input_ids == tokenizer.apply_chat_template([Q, answer])["input_ids"]


def test_pairs_that_prefer_nothing_are_named(shown):
    scored = [{"context": "Q", "response1": "A", "response2": "B", "overall_preference": x} for x in (0, "nan", None)]
    lone = {"context": "Q", "completions": [{"rank": 0, "completion": "A"}]}
    found, _ = shown([*scored, lone, scored[0] | {"context": "", "overall_preference": 1}])
    for row, reason in zip(found, ["neither", "neither", "must be a number", "list of two", "is empty"], strict=True):
        assert reason in row.skipped


def test_long_rows_lose_their_end(shown):
    long = "cash rose " * 60
    rows = [
        {"prompt": "Q", "completion": long},
        {"messages": [Q, A | {"content": long}]},
        {"prompt": "Q", "chosen": "A", "rejected": long},
        {"prompt": "Q", "completion": "A"},
        {"prompt": long, "completion": "A"},
        {"prompt": "Q", "chosen": long + "A", "rejected": long + "B"},
    ]
    (whole, uncut), (cut, report) = (shown(rows, JOINED, "data.max_length=60", f"data.truncate={x}") for x in (0, 1))
    for before, after in [*zip(whole[:4], cut[:4], strict=True), (whole[2].rejected, cut[2].rejected)]:
        assert (after.input_ids, after.supervised) == (before.input_ids[:60], before.supervised[:60])
    assert "no answer within the limit of 60" in cut[4].skipped and "are the same" in cut[5].skipped
    assert (uncut.rows, report.rows, report.longest) == (1, 3, 60)  # the one pair is skipped
    assert "In 2 of 3 rows, the row is longer than 60 (data.max_length) tokens, and its end is cut off." in report.notes
