"""Every dialect gives the tokens that transformers gives for the same conversation."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data.columns import Columns
from tunewright.data.rows import notes_on
from tunewright.data.schemas import parse_row
from tunewright.errors import DataError, SpecError

from support import tiny
from support.outside import SMOL_LM, hub_model, shared


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def sharegpt(*pairs):
    return turns(*pairs, keys=("from", "value"))


Q, A, S = turns(("user", "Q"), ("assistant", "A"), ("system", "S"))
FUNCTION = {"name": "price", "description": "Of a share", "parameters": {"type": "object"}}
CALL = {"name": "price", "arguments": {"symbol": "X"}}
CALLED = [Q, {"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "7"}, A]
LEGACY_CALL = {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"symbol": "X"}'}}

DIALECTS = [
    ([Q, A], {"prompt": "Q", "completion": "A"}),
    ([Q, A], {"INSTRUCTION": "Q", "RESPONSE": "A"}),
    ([Q, A], {"instruction": "Q", "input": None, "output": "A", "text": "Below is an instruction"}),
    ([Q, A], {"input": "Q", "output": "A"}),
    ([Q, A], {"input": [Q], "output": "A", "reasoning": "off"}),
    ([Q, A], {"question": "Q", "category": "C", "answer": "A"}),
    ([Q, A], {"article": "Q", "summary": "A"}),
    ([Q, A], {"message_1": "Q", "message_2": "A"}),
    ([Q, A], {"prompt": "Q", "generation": "A"}),
    ([Q, A], {"prompt": [Q], "completion": [A], "label": True}),
    ([Q, A], {"Conversations": [{"From": "Human", "Value": "Q"}, {"From": " GPT", "Value": "A"}]}),
    ([Q, A], {"conversations": turns(("user", "Q"), ("model", "A"), keys=("role", "value"))}),
    ([Q, A], {"messages": str([Q, A])}),
    ([Q, A], {"messages": turns(("user", [{"type": "input_text", "text": "Q"}]), ("assistant", "A"))}),
    ([Q, A], {"messages": f"[{Q}\n {A}]"}),
    ([Q, A], {"text": "", "prompt": "Q", "completion": "A"}),
    ([Q, A | {"content": json.dumps(A)}], {"prompt": "Q", "completion": json.dumps(A)}),
    ([Q, A | {"content": '{"from": "USD"}'}], {"prompt": "Q", "completion": {"from": "USD"}}),
    ([Q, A | {"content": "2.5"}], {"question": "Q", "answer": 2.5}),
    ([Q, A | {"content": '{"é": 0}'}], {"question": "Q", "answer": {"é": 0}}),
    ([Q | {"content": "Q\nI"}, A], {"instruction": "Q", "input": "I", "response": "A"}),
    ([Q | {"content": "C\n\nQ"}, A], {"question": "Q", "context": "C", "answer": "A"}),
    ([Q | {"content": "Q\nA\nB"}, A], {"question": "Q", "choices": ["A", "B"], "solution": "A"}),
    ([Q, A | {"reasoning_content": "R"}], {"question": "Q", "reasoning": "R", "answer": "A"}),
    ([S, Q, A], {"system_prompt": "S", "question": "Q", "response": "A"}),
    ([S, Q, A], {"system": "S", "conversations": sharegpt(("human", "Q"), ("gpt", "A"))}),
    ([S, Q, A, Q, A], {"system": "S", "history": [["Q", "A"]], "instruction": "Q", "output": "A"}),
    (
        CALLED,
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "7"), ("gpt", "A")
            ),
            "tools": json.dumps([FUNCTION]),
        },
    ),
    (CALLED, {"messages": [Q, LEGACY_CALL, {"role": "function", "content": "7"}, A], "functions": [FUNCTION]}),
]
PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
    {"prompt": [Q], "chosen": [A], "rejected": [A | {"content": "B"}]},
    {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, A | {"content": "B"}]},
    {"chosen": [Q, A], "rejected": [Q, A | {"content": "B"}]},
    {"conversations": [Q], "chosen": sharegpt(("gpt", "A"))[0], "rejected": sharegpt(("gpt", "B"))[0]},
]
OPENAI_PAIR = {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [A | {"content": "B"}]}


def shown(model, file, *settings):
    rows = list(tunewright.show_data(tiny.spec_for(model, file, *settings)))
    assert [row.skipped for row in rows] == [None] * len(rows)
    return rows


def rendered(model, messages, tools=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)


def learned(row):
    return [text for text, target in row.pieces if target]


def write_csv(file, rows):
    with file.open("w", newline="") as stream:
        table = csv.DictWriter(stream, list(dict.fromkeys(key for row in rows for key in row)))
        table.writeheader()
        for row in rows:
            table.writerow({key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()})
    return file


def test_each_dialect_gives_the_conversations_tokens(checkpoint, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [row for _, row in DIALECTS])
    for (messages, given_as), row in zip(DIALECTS, shown(checkpoint("moe"), file), strict=True):
        tools = [{"type": "function", "function": FUNCTION}] if messages is CALLED else None
        assert row.input_ids == rendered(checkpoint("moe"), messages, tools), given_as
        assert len(learned(row)) == sum(message["role"] == "assistant" for message in messages), given_as


def test_answers_that_a_dialect_marks_as_context_carry_no_loss(checkpoint, tmp_path):
    first = A | {"content": "first"}
    rows = [{"prompt": [Q, first, Q], "completion": [A]}, {"conversations": [Q, first | {"train": False}, Q, A]}]
    for row in shown(checkpoint("moe"), write_rows(tmp_path / "rows.jsonl", rows)):
        assert learned(row) == ["A<|im_end|>"]


def test_every_way_to_give_an_image_agrees(checkpoint, tmp_path):
    Image.effect_noise((70, 50), 50).save(tmp_path / "a.png")
    text, image = {"type": "text", "text": "Q"}, {"type": "image"}
    rows = [
        {"messages": [Q | {"content": [image | {"image": "a.png"}, text]}, A]},
        {"messages": [Q | {"content": [image, text]}, A], "images": ["a.png"]},
        {"messages": [Q | {"images": ["a.png"]}, A]},
        {"conversations": sharegpt(("human", "<image>Q"), ("gpt", "A")), "image": "a.png"},
        {"instruction": "<image>Q", "output": "A", "images": '["a.png"]'},
        {"question": "Q", "answer": "A", "image": (tmp_path / "a.png").as_uri()},
    ]
    stored = {"question": "Q", "answer": "A", "image": {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), tmp_path / "more.parquet")
    write_rows(tmp_path / "rows.jsonl", rows)
    report = tunewright.check_data(tiny.spec_for(checkpoint("vision"), tmp_path))
    assert (report.rows, report.images, report.duplicates) == (7, 7, 6)


def test_preference_pairs_are_counted_but_train_only_when_told_how(checkpoint, tmp_path):
    file, model = write_rows(tmp_path / "rows.jsonl", [*PAIRS, OPENAI_PAIR]), checkpoint("moe")
    report, tokens = tunewright.check_data(tiny.spec_for(model, file)), rendered(model, [Q, A])
    assert (report.rows, report.preference_pairs, report.duplicates, report.tokens) == (7, 7, 6, 14 * len(tokens))
    with pytest.raises(SpecError, match=r"7 preference pairs.*data\.columns\.completion=chosen"):
        tunewright.train(tiny.spec_for(model, file), tmp_path / "run")
    rows = shown(model, write_rows(file, PAIRS), "data.columns.completion=chosen")
    assert [row.input_ids for row in rows] == [tokens] * len(PAIRS)


def test_plain_text_is_learned_whole_however_long(tmp_path):
    model, text = hub_model(SMOL_LM), "Revenue rose by 7.5 percent in 2019. " * 9
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    segments = [{"label": False, "text": "Q\n"}, {"label": True, "text": "A<|im_end|>"}]
    file = write_rows(tmp_path / "rows.jsonl", [{"text": text}, {"segments": segments}])
    whole, marked = shown(model, file)
    assert (whole.input_ids, marked.pieces) == (tokens, [("Q\n", False), ("A<|im_end|>", True)])
    encoder = tiny.Encoder(model, tiny.spec_for(model, "", "data.max_length=50").data)
    (*pieces, _), report = tiny.read_examples(str(file), encoder)
    assert [token for piece in pieces for token in piece.ids[piece.loss_mask]] == tokens[1:]
    assert (report.rows, report.longest) == (2, 50) and any("in pieces" in note for note in report.notes)


def test_other_columns_are_mapped_and_those_left_out_are_named(checkpoint, tmp_path):
    file = write_csv(tmp_path / "rows.csv", [{"Table": "T", "Asked for": "Q", "Reply": "A", "output": "B", "x": "1"}])
    mapping = ["data.columns.prompt=Table,asked for", "data.columns.completion=reply"]
    (row,) = shown(checkpoint("moe"), file, *mapping)
    assert row.input_ids == rendered(checkpoint("moe"), [Q | {"content": "T\n\nQ"}, A])
    report = tunewright.check_data(tiny.spec_for(checkpoint("moe"), file, *mapping))
    assert report.columns == {"prompt=table,asked_for completion=reply": 1}
    assert report.notes == ("In 1 of 1 rows, these columns are not read: output, x.",)
    (skipped,) = tunewright.check_data(tiny.spec_for(checkpoint("moe"), file, "data.columns.prompt=tabel")).skipped
    assert "names 'tabel', but the row has table, asked_for" in skipped.reason
    with pytest.raises(SpecError, match="Did you mean completion"):
        tunewright.check_data(tiny.spec_for(checkpoint("moe"), file, "data.columns.answer=reply"))

    run = tunewright.train(tiny.spec_for(checkpoint("moe"), file, *mapping), tmp_path / "run")
    (scored,) = tunewright.evaluate(run, file, max_new_tokens=2)["rows"]
    assert (scored["question"], scored["reference"]) == ("T\n\nQ", "A")


def test_a_mapping_comes_before_messages_and_nothing_beside_them_is_lost_unsaid(checkpoint, tmp_path):
    old = {"messages": [Q, A | {"content": "old"}], "asked": "R", "fixed": "A", "context": "C", "file_name": "a.png"}
    file, model = write_rows(tmp_path / "rows.jsonl", [old]), checkpoint("moe")
    assert shown(model, file, "data.columns.completion=fixed")[0].input_ids == rendered(model, [Q, A])
    (row,) = shown(model, file, "data.columns.completion=fixed", "data.columns.prompt=asked")
    assert row.input_ids == rendered(model, [Q | {"content": "C\n\nR"}, A])
    remedy, unread = tunewright.check_data(tiny.spec_for(model, file)).notes
    assert unread.endswith("not read: context, file_name.") and "data.columns.images=file_name" in remedy


def test_rows_that_share_a_line_each_get_their_own_answer(checkpoint, tmp_path):
    rows = [{"question": question, "answer": "7"} for question in ("net cash", "revenue fell by 7.5 percent")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    scored = tunewright.evaluate(checkpoint("moe"), tmp_path / "rows.json", out=tmp_path / "eval", max_new_tokens=4)
    answers = [answer.text.strip() for answer in tunewright.generate(checkpoint("moe"), rows, max_new_tokens=4)]
    assert [row["model"]["answer"] for row in scored["rows"]] == answers and len(set(answers)) == 2


USER_FILES = [
    "openai_chat_tools.jsonl",
    "sharegpt.json",
    "alpaca.json",
    "prompt_completion.jsonl",
    "llava/single_images.json",
    "dpo_sharegpt.json",
]


@pytest.mark.parametrize("name", USER_FILES)
def test_peoples_files_read_whole_in_any_container_and_train(checkpoint, tmp_path, name):
    file, model, roomy = shared(f"data/user_formats/{name}"), checkpoint("vision"), "data.max_length=20000"
    text = file.read_text()
    rows = json.loads(text) if file.suffix == ".json" else list(map(json.loads, text.strip().split("\n")))
    report, pairs = tunewright.check_data(tiny.spec_for(model, file, roomy)), len(rows) * ("dpo" in name)
    assert (report.rows, report.skipped, report.preference_pairs) == (len(rows), (), pairs)

    if "llava" in name:
        (tmp_path / "demo").symlink_to(file.parent / "demo")
    (tmp_path / "rows.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    flat = [row | {"tools": json.dumps(row["tools"])} if "tools" in row else row for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(flat), tmp_path / "rows.parquet")
    clean = shown(model, file, roomy)
    for other in (tmp_path / "rows.gz", tmp_path / "rows.parquet", write_csv(tmp_path / "rows.csv", rows)):
        assert [(r.input_ids, r.supervised) for r in shown(model, other, roomy)] == [
            (r.input_ids, r.supervised) for r in clean
        ], other.name
    if not pairs:
        spec = tiny.spec_for(model, file, roomy, "train.max_steps=2", "train.batch_size=1")
        run = tunewright.train(spec, tmp_path / "run")
        assert run.last_step == 2 and run.events("start")[0]["rows"] == len(rows)


keys = st.sampled_from(sorted(Columns({}).known)) | st.sampled_from(
    ["role", "from", "content", "value", "type", "tool_calls", "function", "name", "arguments", "weight", "bytes"]
)
words = st.sampled_from(["user", "gpt", "function_call", "text", "image", "<image>", "{}", "[", "", None, 0, 1.5, b"1"])
junk = st.recursive(words, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8)
messages = st.lists(
    st.builds(lambda role, rest: {"role": role, "content": "Q"} | rest, words, st.dictionaries(keys, junk))
)


settings = st.sampled_from(
    [
        *("objective=sft", "objective=dpo", "data.system=S", "data.columns.reasoning=", "data.columns.label=label"),
        *("data.columns.completion=chosen", "data.prompt_template={prompt} {completion}", "data.user_template={input}"),
        'data.completion_template={{"a": "{answer}", "b": {label}}}',
    ]
)


@given(
    st.sampled_from([{}, *PAIRS, *(row for _, row in DIALECTS)]),
    st.dictionaries(keys, junk | messages, max_size=3),
    settings,
)
def test_any_row_is_understood_or_refused_clearly(tmp_path_factory, row, damage, setting):
    spec = tunewright.Spec().updated(setting)
    try:
        columns = Columns.of(spec.data, pairs=spec.objective == "dpo")
        parsed = parse_row(row | damage, tmp_path_factory.getbasetemp(), columns)
    except DataError as error:
        assert str(error)
    else:
        assert json.dumps(vars(parsed.content), default=sorted)
        assert all(notes_on(parsed, spec.data))
