"""Reading files and images, and grouping rows."""

import base64
import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tunewright
from tunewright.data import jsonl
from tunewright.data.conversation import parse_conversation
from tunewright.data.images import open_image, resolve_image
from tunewright.data.packing import group
from tunewright.errors import DataError, SpecError
from tunewright.finance.rows import chat_row, write_rows
from tunewright.weights import loading

from support import tiny

GOOD = json.dumps(chat_row("Q", "A"))


def answered(*messages):
    return json.dumps({"messages": [*messages, {"role": "assistant", "content": "A"}]})


@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\u2028\x85\x0c\r\n")), max_size=4),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n\t\n", ",\n"]),
    st.booleans(),
)
def test_any_way_of_saving_gives_the_same_rows(tmp_path_factory, texts, encoding, separator, last_ended):
    file, rows = tmp_path_factory.mktemp("rows") / "rows", [{"text": text} for text in texts]
    content = separator.join(json.dumps(row, ensure_ascii=False) for row in rows) + separator * (
        last_ended and bool(rows)
    )
    file.write_bytes(("\ufeff" * (encoding != "utf-8" or last_ended) + content).encode(encoding))
    assert [jsonl.parse_line(line) for _, line in jsonl.read_lines(file)] == rows


keys = st.sampled_from(
    ["role", "content", "type", "text", "image", "tool_calls", "function", "name", "arguments", "weight"]
)
words = st.sampled_from(["user", "assistant", "tool", "text", "image", "{}", "", None, 0, 1.5, True])
junk = st.recursive(words, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=12)


@given(st.lists(st.builds(lambda role, rest: rest | {"role": role}, words, st.dictionaries(keys, junk)) | junk), junk)
def test_any_json_is_a_conversation_or_a_clear_error(tmp_path_factory, messages, tools):
    try:
        conversation = parse_conversation({"messages": messages, "tools": tools}, tmp_path_factory.getbasetemp())
    except DataError as error:
        assert str(error)
    else:
        assert len(conversation.messages) == len(messages)


def test_each_bad_row_is_named_and_the_rest_are_kept(checkpoint, tmp_path):
    (tmp_path / "text.png").write_text("not an image")
    Image.effect_noise((90, 90), 50).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:900])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    bad = {
        GOOD[:-2]: "not valid JSON",
        "[" * 100_000: "nested too deeply",
        '{"prompt": "Q"}': "its keys are prompt",
        answered({"role": "human", "content": "Q"}): "'human'",
        answered({"role": "user", "content": 7}): "must be text",
        answered({"role": "user", "content": [{"type": "video"}]}): "video",
        answered({"role": "user", "content": "\ud83d"}): "surrogate",
        answered({"role": "user", "content": "\ufdd0"}): "noncharacters",
        answered(
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
        ): "arguments of f",
        json.dumps({"messages": [{"role": "user", "content": "Q"}]}): "no assistant turn",
        json.dumps(chat_row("Q", " ")): "empty",
        json.dumps(chat_row("Q", "<think>\n</think>")): "empty once it is rendered",
        json.dumps(chat_row("<image>Q", "A") | {"images": ["whole.png"]}): '"images" is not read',
        answered({"role": "user", "content": "Q", "images": ["whole.png"]}): '"images" is not read',
        json.dumps(chat_row("Q", "A") | {"system": "Be brief."}): '"system" is not read',
        json.dumps(chat_row("x" * 5000, "A")): "over the limit of 4096",
        json.dumps(chat_row("x" * 300_000, "A")): "far over",
        json.dumps(chat_row("Q", "A", "absent.png")): "absent.png: No such file",
        json.dumps(chat_row("Q", "A", "text.png")): "is none of PNG",
        json.dumps(chat_row("Q", "A", "cut.png")): "truncated",
        json.dumps(chat_row("Q", "A", "huge.png")): "pixels",
        json.dumps(chat_row("Q", "A", "https://example.com/a.png")): "not fetched",
        json.dumps(chat_row("<image><image>", "A", "whole.png")): "1 image(s), but 2",
    }
    file = tmp_path / "rows.jsonl"
    file.write_bytes("\n".join([GOOD, "", *bad, GOOD, ""]).encode() + GOOD.replace("Q", "é").encode("cp1252"))
    spec = tiny.spec_for(checkpoint("vision"), file)
    report, shown = tunewright.check_data(spec), list(tunewright.show_data(spec))
    assert [row.line for row in report.skipped] == [*range(3, 3 + len(bad)), 4 + len(bad)]
    for row, reason in zip(report.skipped, [*bad.values(), "not UTF-8"], strict=True):
        assert reason in row.reason
    assert (report.rows, report.tokens, report.supervised_tokens) == (2, 2 * len(shown[0].input_ids), 4)
    assert len(shown) == len(bad) + 3


def test_a_cut_through_an_image_is_caught_before_weights_load(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr(loading, "fill")
    Image.new("RGB", (192, 192)).save(tmp_path / "a.png")
    parts = [{"type": "text", "text": "x" * 30}, {"type": "image", "image": "a.png"}]
    file = write_rows(tmp_path / "rows.jsonl", [json.loads(answered({"role": "user", "content": parts}))])
    spec = tiny.spec_for(checkpoint("vision"), file, "data.max_length=64")
    (row,) = tunewright.show_data(spec)
    image = tiny.packer(checkpoint("vision"), file)[0][0].ids[64]
    assert row.input_ids[50:70] == [image] * 20
    with pytest.raises(DataError, match=f"{file}, line 1: {len(row.input_ids)} tokens, over the limit of 64"):
        tunewright.train(spec, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_text_model_never_keeps_a_question_without_its_image(checkpoint, image_file):
    report = tunewright.check_data(tiny.spec_for(checkpoint("moe"), image_file))
    assert [(row.line, "only text" in row.reason) for row in report.skipped] == [(n, True) for n in (1, 4, 7, 10)]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("max_patches=3", "max_num_patches"),
        ("max_num_patches=1e3", "like its default, 160"),
        ("patch_size=14", "needs patch_size=16"),
        ("image_mean=[1,2]", "does not suit"),
    ],
)
def test_a_bad_image_option_is_refused(checkpoint, image_file, option, message):
    with pytest.raises(SpecError, match=message):
        tunewright.check_data(tiny.spec_for(checkpoint("vision"), image_file, f"data.image_processor.{option}"))


def test_rows_past_the_models_context_are_skipped(tmp_path):
    tiny.write_stand_in(tmp_path, tiny.LLAMA | {"max_position_embeddings": 40}, tiny.tokenizer())
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("Q", "A"), chat_row("x" * 50, "A")])
    (row,) = tunewright.check_data(tiny.spec_for(tmp_path, file)).skipped
    assert row.line == 2 and "limit of 40 (model context)" in row.reason


def test_a_binary_file_is_named_for_what_it_is(tmp_path):
    (tmp_path / "rows").write_bytes(gzip.compress(GOOD.encode()))
    with pytest.raises(DataError, match="is a gzip file"):
        list(jsonl.read_lines(tmp_path / "rows"))


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE", 200)
    (tmp_path / "rows").write_text(f"{GOOD}\n{'x' * 999}")
    with pytest.raises(DataError, match="line 2: longer than the limit"):
        list(jsonl.read_lines(tmp_path / "rows"))


def test_images_are_seen_as_people_see_them(tmp_path):
    pixels = np.zeros((2, 3, 3), np.uint8)
    pixels[0, 0] = pixels[1] = 255
    plain, turned = Image.fromarray(pixels), Image.Exif()
    turned[0x0112] = 6
    plain.rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(np.dstack([0 * pixels, 255 - pixels[..., 0]])).save(tmp_path / "clear.png")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    plain.convert("CMYK").save(tmp_path / "print.tiff")
    (tmp_path / "a b").mkdir()
    plain.save(tmp_path / "a b" / "c.png")
    inline = "data:image/png;base64," + base64.b64encode((tmp_path / "clear.png").read_bytes()).decode()
    for place in (
        "turned.png",
        "clear.png",
        "deep.png",
        "print.tiff",
        "a b\\c.png",
        (tmp_path / "a b/c.png").as_uri(),
        inline,
    ):
        assert np.array_equal(open_image(resolve_image(place, tmp_path)), pixels), place


@given(st.lists(st.integers(1, 60), max_size=40), st.integers(1, 150))
def test_groups_hold_every_row_once_and_within_the_limit(lengths, limit):
    groups = group(lengths, limit)
    assert sorted(index for indices in groups for index in indices) == list(range(len(lengths)))
    assert all(indices and (len(indices) == 1 or sum(lengths[i] for i in indices) <= limit) for indices in groups)
    assert len(groups) <= 2 * sum(lengths) / limit + 1
    assert len(groups) <= 1 or sum(lengths) > limit
