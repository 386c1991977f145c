"""Rows that cannot be used are named, and the rest are kept."""

import json

import pytest
from PIL import Image

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import DataError
from tunewright.weights import loading

from support import tiny

GOOD = json.dumps(chat_row("Q", "A"))


def answered(*messages):
    return json.dumps({"messages": [*messages, {"role": "assistant", "content": "A"}]})


def test_each_bad_row_is_named_and_the_rest_are_kept(checkpoint, tmp_path):
    (tmp_path / "text.png").write_text("not an image")
    Image.effect_noise((90, 90), 50).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:900])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    for name, mode, size in (
        ("large.png", "1", (7000, 7000)),
        ("thin.png", "1", (9000, 3)),
        ("float.tiff", "F", (9, 9)),
    ):
        Image.new(mode, size).save(tmp_path / name)
    page = Image.new("RGB", (30, 40))
    page.save(tmp_path / "two.pdf", save_all=True, append_images=[page])
    page.save(tmp_path / "poster.pdf", resolution=0.3)
    (tmp_path / "cut.pdf").write_bytes((tmp_path / "two.pdf").read_bytes()[:200])
    bad = {
        GOOD[:-2]: "not valid JSON",
        "[" * 100_000: "nested too deeply",
        '{"asked": "Q"}': "its keys are asked",
        answered({"role": "judge", "content": "Q"}): "'judge'",
        answered({"role": "user", "content": {}}): "must be text",
        answered({"role": "user", "content": [{"type": "video"}]}): "video",
        answered({"role": "user", "content": "\ud83d"}): "surrogate",
        answered({"role": "user", "content": "\ufdd0"}): "noncharacters",
        answered(
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
        ): "arguments of f",
        json.dumps({"messages": [{"role": "user", "content": "Q"}]}): "no assistant turn",
        json.dumps(chat_row("Q", " ")): "empty",
        json.dumps(chat_row("Q", "<think>\n</think>")): "empty once it is rendered",
        json.dumps(chat_row("<image>Q", "A") | {"images": ["whole.png"] * 2}): "2 image(s), but 1 <image>",
        json.dumps(chat_row("Q", "A") | {"audios": ["a.wav"]}): '"audios" is not supported',
        json.dumps(chat_row("Q", "A") | {"label": False}): "an answer to avoid",
        '{"instruction": "Q", "output": "A", "corrected": "B"}': "output and corrected could each be the completion",
        '{"prompt": "Q", "chosen": {"from": "gpt"}, "rejected": "B"}': "turn is empty",
        '{"prompt": {"0": "Q", "1": "R"}, "completion": {"0": "A", "1": "B"}}': 'orient="records"',
        '{"prompt": "Q", "completion": "A", "kto_tag": 0}': "an answer to avoid",
        '{"input_ids": [1], "labels": [1]}': "already tokenized",
        '{"segments": [{"text": "A", "label": "false"}]}': "true or false",
        """{"question": "Q", "choices": "['A' 'B']", "answer": "A"}""": "cannot be read as JSON",
        json.dumps(chat_row("<image>\nQ", "A") | {"img": "whole.png"}): "data.columns.images=NAME",
        json.dumps(chat_row("Q", "A", "whole.png") | {"images": ["whole.png"] * 2}): '2 in "images"',
        json.dumps(chat_row("Q", "A", "file://a%00.png")): "no file's name can",
        json.dumps(chat_row("Q", "A", "float.tiff")): "32-bit",
        json.dumps(chat_row("Q", "A", "thin.png")): "too thin",
        json.dumps({"question": "Q", "answer": "A", "images": ["large.png"] * 3}): "pixels together",
        answered(*[{"role": "user", "content": "Q"}] * 5000): "5,001 messages",
        '{"instruction": "Q", "output": ["A", "B"]}': "a list of texts",
        '{"instruction": "", "output": "A", "text": "Q A"}': "prompt is empty",
        '{"question": "Q", "reply": "A"}': "data.columns.completion=NAME",
        '{"text": "A chart", "image": "whole.png"}': "for a caption",
        json.dumps({"text": "x" * 4_000_001}): "limit of 4,000,000",
        answered({"role": "user", "content": "Q", "name": json.loads("[" * 70 + "]" * 70)}): "more than 64 deep",
        json.dumps(chat_row("Q", "A", "two.pdf")): "choose one of its pages, from 1 to 2",
        json.dumps(chat_row("Q", "A", "two.pdf#page=3")): "choose one of its pages, from 1 to 2",
        json.dumps(chat_row("Q", "A", "poster.pdf")): "pixels",
        json.dumps(chat_row("Q", "A", "cut.pdf")): "damaged",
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
    file.write_bytes("\n".join([GOOD, "", *bad, GOOD, ""]).encode())
    spec = tiny.spec_for(checkpoint("vision"), file)
    report, shown = tunewright.check_data(spec), list(tunewright.show_data(spec))
    assert [row.line for row in report.skipped] == [*range(3, 3 + len(bad))]
    for row, reason in zip(report.skipped, bad.values(), strict=True):
        assert reason in row.reason
    assert (report.rows, report.tokens, report.supervised_tokens) == (2, 2 * len(shown[0].input_ids), 4)
    assert len(shown) == len(bad) + 2


def test_a_cut_through_an_image_is_caught_before_weights_load(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr(loading, "load_weights")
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


def test_rows_past_the_models_context_are_skipped(tmp_path):
    tiny.write_debug_model(tmp_path, tiny.LLAMA | {"max_position_embeddings": 40}, tiny.tokenizer())
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("Q", "A"), chat_row("x" * 50, "A")])
    (row,) = tunewright.check_data(tiny.spec_for(tmp_path, file)).skipped
    assert row.line == 2 and "limit of 40 (model context)" in row.reason
