"""What a row means, before any tokenizer: its numbers, masks, labels and tags, and the turns that templates build."""

import json
import re
from pathlib import Path

import pytest
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st

import tunewright
from tunewright.data.columns import Columns
from tunewright.data.conversation import as_json
from tunewright.data.files import Cell, RawRow, TypedNumber
from tunewright.data.questions import parse_question
from tunewright.data.rows import notes_on
from tunewright.data.schemas import PlainText, parse_row
from tunewright.errors import DataError, ExcludedRow, SpecError

from support import tiny

S, Q, A, B = (
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "Q"), ("assistant", "A"), ("assistant", "B")]
)
TOOLS = [{"type": "function", "function": {"name": "price", "parameters": {"type": "object"}}}]
IMAGE = "data:;base64,AAAA"
TICKET = {"Body": "No power", "Category": "fault", "Priority": Cell("2")}
ASKING = "data.user_template=Ticket: {Body}"
ANSWERING = 'data.completion_template={{"category": "{Category}", "priority": {Priority}}}'
ASKED, ANSWERED = Q | {"content": "Ticket: No power"}, A | {"content": '{"category": "fault", "priority": 2}'}


def columns(*settings):
    spec = tunewright.Spec().updated(*settings)
    return Columns.of(spec.data, pairs=spec.objective == "dpo")


def read(row, *settings):
    return parse_row(row, Path(), columns(*settings))


def messages(row, *settings):
    return read(row, *settings).content.messages


def sides(row, *settings):
    parsed = read(row, *settings)
    return parsed.content.messages, parsed.rejected and parsed.rejected.messages


def notes(row, *settings):
    return list(notes_on(read(row, *settings), tunewright.Spec().updated(*settings).data))


def refusal(row, *settings):
    """The reason for which a row is skipped, and counted."""
    with pytest.raises(DataError) as error:
        read(row, *settings)
    assert not isinstance(error.value, ExcludedRow)
    return str(error.value)


def advice(reason):
    """Each group of settings that a reason names."""
    return [found.split() for found in re.findall(r"(?:(?:data\.columns\.\w+|objective)=\w* ?)+", reason)]


def typed(text):
    return json.loads(text, parse_float=TypedNumber)


@pytest.mark.parametrize("number", ["1.50", "12345678901234567.89", "1e-5", "-0.10", "1E400"])
def test_numbers_stay_as_typed(number):
    value, nested = typed(number), f'{{"é": [{number}, null]}}'
    rows = [
        {"prompt": value, "completion": value},
        {"messages": [Q | {"content": value}, A | {"content": value}]},
        {"messages": Cell(f'[{{"role": "user", "content": {number}}}, {{"role": "gpt", "content": {number}}}]')},
        {"messages": Cell(f"[{{'role': 'user', 'content': {number}}}\n {{'role': 'gpt', 'content': {number}}}]")},
    ]
    for row in rows:
        assert [turn["content"] for turn in messages(row)] == [number, number]
    assert messages({"prompt": "Q", "completion": typed(nested)})[1]["content"] == nested
    assert messages({"messages": [Q, {"role": "tool", "content": typed(nested)}, A]})[1]["content"] == nested
    assert messages({"q": "Q", "a": value}, "data.prompt_template={q}={a}")[1]["content"] == number
    assert messages({"prompt": "Q", "a": value}, "data.completion_template={a}%")[1]["content"] == f"{number}%"
    for row in ({"messages": [Q], "answer": value}, {"question": "Q", "answer": value}):
        assert parse_question(RawRow(1, row), columns()).reference == number


def test_a_number_that_was_never_typed_is_written_in_full():
    assert messages({"question": "Q", "answer": 1e-5})[1]["content"] == "0.00001"


@pytest.mark.parametrize("arguments", ['{"at": 1.50}', typed('{"at": 1.50}')])
def test_the_arguments_of_a_call_are_real_numbers(arguments):
    call = {"role": "assistant", "tool_calls": [{"name": "price", "arguments": arguments}]}
    assert str(messages({"messages": [Q, call]})[1]["tool_calls"][0]["function"]["arguments"]["at"]) == "1.5"


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=8))
def test_other_structures_are_written_as_json_writes_them(value):
    assert as_json(value) == json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("switch", ["off", "on", "High", True, False, Cell("FALSE"), 0])
def test_a_switch_is_never_learned_as_reasoning(switch):
    row = {"input": [Q], "output": "A", "reasoning": switch, "category": "math"}
    assert messages(row) == messages({"messages": [Q, A | {"thinking": switch}]}) == [Q, A]
    assert messages(row | {"system_prompt": "S"}) == [S, Q, A]
    assert messages({"input": [Q], "reasoning": switch}) == [Q]
    assert messages(row | {"thinking": "R"}) == [Q, A | {"reasoning_content": "R"}]


@pytest.mark.parametrize("name", ["input", "context", "prompt", "question", "instruction"])
@pytest.mark.parametrize("stored", [list, json.dumps, lambda turns: Cell(str(turns))])
def test_any_column_of_the_question_may_hold_turns(name, stored):
    for settings in ([], ["data.prompt_template={prompt} {output}"]):
        content = read({name: stored([Q, B, Q]), "output": "A"}, *settings).content
        assert (content.messages, content.trained) == ([Q, B, Q, A], {3})


def test_a_prompt_template_passes_over_turns_that_it_does_not_name():
    assert read({"context": [Q], "prompt": "Q", "output": "A"}, "data.prompt_template={prompt} {output}").content.plain


def test_turns_are_never_shown_as_json():
    assert messages({"context": [Q, B], "question": "Q", "answer": "A"}) == [Q, B, Q, A]
    assert messages({"system": S, "prompt": "Q", "completion": "A"}) == [S, Q, A]
    assert messages({"prompt": json.dumps([Q]), "completion": json.dumps([A])}) == [Q, A]
    assert sides({"chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])}) == ([Q, A], [Q, B])
    parts = [{"type": "text", "text": "Q"}]
    assert messages({"prompt": parts, "completion": "A"}) == [Q | {"content": parts}, A]
    assert "'customer'" in refusal({"input": [Q | {"role": "customer"}], "output": "A"})
    assert "data.columns.messages=" in refusal({"text": Cell(json.dumps([Q, A]))})
    assert "holds messages" in refusal({"a": [Q], "b": "R", "output": "A"}, "data.columns.prompt=a,b")
    assert "holds messages" in refusal({"Body": [Q], "output": "A"}, ASKING)
    both = {"instruction": "user", "input": [Q], "output": "A"}
    assert [messages(both, *choice)[0]["content"] for choice in advice(refusal(both))] == ["Q", "user"]


@pytest.mark.parametrize(
    "data", [[{"name": "Ann", "role": "developer"}], [{"from": "USD", "value": 3}], [{"type": "text", "label": "Name"}]]
)
def test_json_that_is_not_turns_is_still_a_question(data):
    for text in (json.dumps(data), Cell(json.dumps(data))):
        assert messages({"input": text, "output": "A"}) == [Q | {"content": text}, A]


@pytest.mark.parametrize(
    "mark",
    [
        *({key: 0} for key in ("step_loss_mask", "loss_weight", "loss_scale", "loss_mask", "weight")),
        *({"loss": False}, {"Loss": "false"}, {"loss_scale": TypedNumber("0.0")}, {"masked": True}),
    ],
)
def test_a_marked_turn_carries_no_loss(mark):
    row = {"messages": [Q, B | mark, Q, A | {"loss": True, "masked": False, "loss_scale": None}]}
    assert (read(row).content.trained, messages(row), notes(row)) == ({3}, [Q, B, Q, A], [])


@pytest.mark.parametrize("mark", [{"loss_scale": 2}, {"loss_weight": 0.5}, {"loss_mask": [0, 1]}, {"mask": 1}])
def test_a_mark_that_cannot_be_honoured_skips_the_row(mark):
    assert f'message 2: "{next(iter(mark))}"' in refusal({"messages": [Q, A | mark]})


def test_unknown_keys_of_a_turn_are_reported():
    row = {"messages": [Q | {"reasoning": "R"}, A | {"Keep": 0, "refusal": None, "label": ""}]}
    assert notes(row) == ["these keys of a message are not read: keep, reasoning"]


def test_a_column_may_mask_turns_or_the_whole_row():
    row = {"messages": [Q, B, Q, A], "system": "S"}
    for mask in ([0, 1], [0, 0, 0, 1], [True, False, True, True], Cell("[0, 1]")):
        assert read(row | {"loss_mask": mask}).content.trained == {4}
    assert read(row | {"mask": "User", "loss_weight": 1}).content.trained == {2, 4}
    with pytest.raises(ExcludedRow, match="nothing to learn"):
        read({"prompt": "Q", "completion": "A", "loss_weight": 0})
    for other in ({"loss_mask": [0, 1, 1]}, {"loss_scale": 0.5}, {"mask": "Assistant"}, {"weight": 0}):
        assert read(row | other, *advice(refusal(row | other))[-1]).content.trained == {2, 4}
    unsure = row | {"mask": [0, 1]}
    assert [read(unsure, *choice).content.trained for choice in advice(refusal(unsure))] == [{4}, {2, 4}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A], "score_chosen": 8.0},
        {"chosen": "A", "rejected": "B", "messages": [Q, A]},
        {"messages": [Q, A], "rejected_response": "B"},
        {"messages": [Q, A], "rejected_messages": [Q, B]},
    ],
)
def test_a_pair_beside_messages_is_a_pair_only_when_one_is_wanted(row):
    assert sides(row, "objective=dpo") == ([Q, A], [Q, B])
    assert sides(row, "data.columns.chosen=chosen", "data.columns.rejected=rejected") == ([Q, A], [Q, B])
    assert sides(row) == sides(row, "data.columns.completion=chosen") == ([Q, A], None)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen_response": "A", "rejected_response": "B"},
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        {"context": [Q], "response1": "B", "response2": "A", "overall_preference": 1},
    ],
)
def test_the_better_side_of_any_pair_can_be_imitated(row):
    assert sides(row, "data.columns.completion=chosen") == ([Q, A], None)


def test_a_tie_is_left_out_by_design():
    with pytest.raises(ExcludedRow, match="neither"):
        read({"context": "Q", "response1": "A", "response2": "B", "overall_preference": 0})


@pytest.mark.parametrize(
    ("row", "readings"),
    [
        ({"messages": [Q, A], "prompt": "Q", "completion": "B"}, [([Q, B], None), ([Q, A], None)]),
        ({"messages": [Q, A], "prompt": "Q", "completion": "Q"}, [([Q, A | {"content": "Q"}], None), ([Q, A], None)]),
        ({"messages": [Q, A], "input": "R", "output": "A"}, [([Q | {"content": "R"}, A], None), ([Q, A], None)]),
        ({"prompt": "Q", "output": "B", "chosen": "A", "rejected": "B"}, [([Q, A], [Q, B]), ([Q, B], None)]),
    ],
)
def test_a_row_that_fits_two_schemas_is_refused_with_the_choice(row, readings):
    assert [sides(row, *choice) for choice in advice(refusal(row))] == readings


def test_columns_that_repeat_the_messages_are_no_second_schema():
    for beside in ({"prompt": "Q", "completion": "A"}, {"prompt": [Q], "output": [A]}, {"problem": "Q", "answer": 7}):
        assert messages({"messages": [Q, A]} | beside) == [Q, A]


def hermes(**beside):
    calls = "".join(f'\n<tool_call>\n{{"name": "price", "arguments": {{"of": "{x}"}}}}\n</tool_call>' for x in "XY")
    replies = "<tool_response>\n7\n</tool_response>\n<tool_response>\n8\n</tool_response>\n"
    said = [("human", "Q"), ("gpt", f"Looking.{calls}"), ("tool", replies), ("gpt", "A")]
    return {"conversations": [{"from": role, "value": text} for role, text in said]} | beside


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "nemotron_3_nano", "deepseekv3"])
def test_hermes_tags_render_as_a_clients_calls_and_replies(checkpoint, name):
    calls = [{"type": "function", "function": {"name": "price", "arguments": {"of": x}}} for x in "XY"]
    replies = [{"role": "tool", "content": text} for text in "78"]
    content = read(hermes(tools=json.dumps(TOOLS))).content
    assert content.messages == [Q, A | {"content": "Looking.", "tool_calls": calls}, *replies, A]
    assert content.trained == {1, 4}
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    text = tokenizer.apply_chat_template(messages(hermes()), chat_template=template, tokenize=False)
    assert text.count("<tool_response>") == text.count("</tool_response>") == 2 * ("<tool_response>" in template)


def test_hermes_tags_can_be_put_back_for_a_template_that_has_none():
    call = A | {"content": hermes()["conversations"][1]["value"]}
    replies = [{"role": "tool", "content": f"<tool_response>\n{text}\n</tool_response>"} for text in "78"]
    assert messages(hermes())[1] == call
    for row in (hermes(), hermes(tools=TOOLS)):
        assert read(row, "data.system=S").content.with_tool_tags().messages == [S, Q, call, *replies, A]


def test_text_that_only_mentions_a_tag_is_left_alone():
    said = [Q, A | {"content": "Write <tool_call>{}</tool_call> so."}, {"role": "tool", "content": "a <tool_response>"}]
    assert messages({"messages": said, "tools": TOOLS}) == said


@pytest.mark.parametrize("label", [0, 1, 2, True, False, Cell("0"), Cell("True"), "spam"])
def test_a_label_that_may_be_a_class_is_asked_about_in_every_row(label):
    row = {"question": "Q", "answer": "A", "label": label}
    assert advice(refusal(row)) == [["data.columns.label="], ["data.columns.label=label"]]
    assert messages(row, "data.columns.label=") == [Q, A]
    classifier, alone = advice(refusal(row := {"text": "Q", "label": label}))
    answer = json.dumps(label) if isinstance(label, int) else label
    assert messages(row, *classifier) == [Q, A | {"content": answer}]
    assert read(row, *alone).content == PlainText((("Q", True),))


@pytest.mark.parametrize(
    ("row", "name", "good", "bad", "settings"),
    [
        ({"prompt": "Q", "completion": "A"}, "label", True, False, []),
        ({"prompt": "Q", "completion": "A"}, "label", Cell("True"), Cell("False"), []),
        ({"messages": [Q, A]}, "label", True, False, []),
        ({"instruction": "Q", "output": "A"}, "kto_tag", 1, 0, []),
        ({"question": "Q", "answer": "A"}, "label", Cell("1"), Cell("0"), ["data.columns.label=label"]),
        ({"prompt": "Q", "completion": "A"}, "label", True, False, ["data.prompt_template={prompt}{completion}"]),
    ],
)
def test_only_kto_rows_are_answers_to_avoid(row, name, good, bad, settings):
    assert messages(row | {name: good}, *settings) == [Q, A]
    with pytest.raises(ExcludedRow, match="an answer to avoid"):
        read(row | {name: bad}, *settings)


def test_other_labels():
    for row in ({"prompt": "Q", "completion": "A", "label": 1}, {"messages": [Q, A], "label": 0}):
        assert "may be a class" in refusal(row)
    assert messages({"messages": [Q, A], "label": "math"}) == [Q, A]
    assert "must be true or false" in refusal({"question": "Q", "answer": "A", "label": 2}, "data.columns.label=label")
    assert "data.columns.completion=sentiment" in refusal({"id": 1, "text": "Q", "sentiment": "good"})
    assert "data.columns.prompt=NAME data.columns.completion=label" in refusal({"sentence": "Q", "label": 0})
    assert read({"text": "Q", "category": "news", "url": "a"}).content == PlainText((("Q", True),))


def test_reasoning_can_be_switched_off_everywhere_but_in_the_content():
    tagged = A | {"content": "<think>R</think>A"}
    row = {"messages": [Q, A | {"reasoning_content": "R"}, Q, A | {"Thinking": "R"}, Q, tagged]}
    assert messages(row, "data.columns.reasoning=") == [Q, A, Q, A, Q, tagged]
    assert messages({"prompt": "Q", "reasoning": "R", "completion": "A"}, "data.columns.reasoning=") == [Q, A]


def test_a_prompt_template_with_a_long_answer_shows_where_the_loss_starts():
    template = 'data.prompt_template=Ticket: {Body} JSON: {{"category": "{Category}", "priority": "{Priority}"}}'
    (note,) = notes(TICKET, template)
    assert note.startswith('the loss starts at {priority}, after \'", "priority": "\', so {body} and {category} are')
    assert note.endswith("data.completion_template")
    row = {"context": "C", "question": "Q", "answer": "A"}
    assert notes(row, "data.prompt_template={context} {question}:{answer}") == []


def test_the_system_prompt_goes_to_every_conversation_that_has_none():
    setting, own = "data.system=S", S | {"content": "Own"}
    assert messages({"messages": [Q]}, setting) == messages({"messages": [S | {"content": ""}, Q]}, setting) == [S, Q]
    assert sides({"prompt": "Q", "chosen": "A", "rejected": "B"}, setting) == ([S, Q, A], [S, Q, B])
    assert read({"messages": [Q, B | {"loss": 0}, Q, A]}, setting).content.trained == {4}
    for row in ({"messages": [own, Q, A]}, {"system": "Own", "prompt": "Q", "completion": "A"}):
        assert messages(row, setting) == [own, Q, A]
    assert "no data.system" in notes({"text": "Q"}, setting)[0]


def test_templates_build_either_turn_or_both():
    assert (messages(TICKET, ASKING, ANSWERING), notes(TICKET, ASKING, ANSWERING)) == ([ASKED, ANSWERED], [])
    assert messages(TICKET | {"context": "C", "output": "A"}, ASKING) == [ASKED, A]
    assert messages(TICKET | {"question": "Q", "output": "B"}, ANSWERING) == [Q, ANSWERED]
    assert {"body", "category", "priority"} <= columns(ASKING, ANSWERING).known
    odd = {"a.b[0]": "{c}", "conversation": "Hi", "label": 0, "reasoning": "R"}
    built = messages(odd, "data.user_template={a.b[0]} {conversation}", "data.completion_template={reasoning}{label}")
    assert built == [Q | {"content": "{c} Hi"}, A | {"content": "R0"}]


def test_other_fields_work_beside_the_templates():
    row = TICKET | {"system": "S", "image": IMAGE, "tools": TOOLS, "reasoning": "R"}
    content = read(row, ASKING, ANSWERING).content
    parts = [{"type": "image"}, {"type": "text", "text": ASKED["content"]}]
    assert content.messages == [S, Q | {"content": parts}, ANSWERED | {"reasoning_content": "R"}]
    assert (content.images, content.tools) == ((IMAGE,), TOOLS)
    for pair in ({"chosen": "A", "rejected": "B"}, {"chosen": [Q, A], "rejected": [Q, B]}):
        assert sides({"Body": "No power"} | pair, ASKING, ANSWERING) == ([ASKED, A], [ASKED, B])
        assert "data.completion_template does not apply" in notes({"Body": "x"} | pair, ASKING, ANSWERING)[0]
    ranked = {"context": "No power", "response1": "A", "response2": "B", "overall_preference": -1}
    assert sides(ranked, "data.user_template=Ticket: {context}") == ([ASKED, A], [ASKED, B])


def test_messages_and_questions_beside_the_templates():
    assert messages({"messages": [Q]}, ASKING, ANSWERING, "data.columns.messages=") == [Q]
    both = TICKET | {"messages": [Q, A]}
    assert messages(both, ASKING, ANSWERING) == [Q, A]
    assert messages(both, ASKING, ANSWERING, *advice(notes(both, ASKING)[0])[0]) == [ASKED, ANSWERED]
    for row in ({"Body": "No power", "From": "Ann"}, {"Body": "No power", "Category": "", "Priority": None}):
        assert messages(row, ASKING, ANSWERING) == [ASKED]
    with pytest.raises(DataError, match=r"data\.completion_template names 'category', but the row has body, kind"):
        read({"Body": "No power", "Kind": "fault"}, ASKING, ANSWERING).require_answer()


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "completion": "A"}, "data.user_template names 'body', but the row has prompt, completion"),
        ({"Body": "Q", "Category": "A"}, "data.completion_template names 'priority'"),
        ({"Body": "Q", "Categories": "A", "output": "A"}, "data.completion_template names 'category'"),
        (TICKET | {"Body": " "}, "its prompt is empty"),
        (TICKET | {"Priority": "high"}, "its 'priority' is not a JSON value"),
    ],
)
def test_a_row_that_a_template_cannot_use(row, reason):
    assert reason in refusal(row, ASKING, ANSWERING)


@given(st.text(), st.sampled_from([("", ""), ("```json\n", "\n```"), ('He said "', "")]))
def test_json_in_a_template_stays_valid(text, around):
    template = '{{"a\\"": ["<{x}>", {n}], "b": {none}}}'.join(around)
    row = {"prompt": "Q", "x": text, "n": [text], "none": ""}
    answer = messages(row, {"data.completion_template": template})[1]["content"]
    assert json.loads(answer.removeprefix(around[0]).removesuffix(around[1])) == {
        'a"': [f"<{text}>", [text]],
        "b": None,
    }


def test_text_outside_json_is_not_escaped():
    assert messages({"prompt": "Q", "x": '5"\n'}, 'data.completion_template=["{x}] {x}')[1]["content"] == '["5"\n] 5"\n'


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ([ASKING, "data.prompt_template={a} {b}"], "data.prompt_template.*data.user_template"),
        ([ANSWERING, "data.prompt_template={a} {b}"], "data.prompt_template.*data.completion_template"),
        (["data.system=S", "data.prompt_template={a} {b}"], "no place for data.system"),
        ([ASKING, "data.columns.prompt=a"], "data.user_template and data.columns.prompt"),
        ([ASKING, "data.columns.context=a"], "data.user_template and data.columns.context"),
        ([ANSWERING, "data.columns.completion=a"], "data.completion_template and data.columns.completion"),
        (["data.user_template=Ticket"], "should name 1 to 32 columns"),
        (["data.user_template={a!r}"], "only a column's name"),
        (['data.completion_template={"a": "{b}"}'], "write it twice"),
        (['data.completion_template={{"a": "{b}",}}'], "not valid JSON"),
    ],
)
def test_settings_that_are_refused(settings, reason):
    with pytest.raises(SpecError, match=reason):
        columns(*settings)


def test_a_table_is_trained_on_and_scored_through_its_templates(checkpoint, tmp_path):
    (file := tmp_path / "tickets.csv").write_text("Tickets of May\nBody,Category,Priority\nNo power,fault,2\n")
    spec = tiny.spec_for(checkpoint("llama"), file, ASKING, ANSWERING, "data.system=S", "train.max_steps=1")
    (row,) = tunewright.show_data(spec)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    assert row.input_ids == tokenizer.apply_chat_template([S, ASKED, ANSWERED])["input_ids"]
    assert [text for text, loss in row.pieces if loss] == [ANSWERED["content"] + "<|im_end|>"]
    (scored,) = tunewright.evaluate(tunewright.train(spec, tmp_path / "run"), file, max_new_tokens=2)["rows"]
    assert (scored["question"], scored["reference"]) == (ASKED["content"], ANSWERED["content"])
