"""Conversations of several turns, from Python and from the terminal."""

import json

import pytest
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import DataError, SpecError
from tunewright.inference.engine import Engine

from support import tiny


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture(scope="module")
def run(checkpoint, image_file, tmp_path_factory):
    """A run whose answer to "net" depends on the turns before it, and on whether it has an image."""
    root = tmp_path_factory.mktemp("chat")
    rows = [{"messages": turns("cost", "cash rose", "net", "by")}, chat_row("net", "the percent")]
    rows.append(chat_row("net", "fell", str(image_file.parent / "0.png")))
    spec = tiny.spec_for(checkpoint("vision"), write_rows(root / "rows.jsonl", rows), "train.max_steps=60")
    return tunewright.train(spec.updated("data.system=in"), root / "run")


def test_a_chat_streams_remembers_and_switches_to_the_base_with_one_load(run, monkeypatch):
    base = tunewright.generate(run.spec, [turns("cost", "cash rose", "net")], max_new_tokens=9)[0]
    loads, load, pieces = [], Engine._load, []
    monkeypatch.setattr(Engine, "_load", lambda *arguments: loads.append(1) or load(*arguments))
    chat = tunewright.Chat(run, max_new_tokens=9)
    assert chat.send("cost", on_text=pieces.append).text == "".join(pieces) == "cash rose" and len(pieces) > 1

    def interrupt(piece):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        chat.send("cost", on_text=interrupt)
    assert chat.send("net").text == "by"
    del chat.messages[2:]
    chat.tuned = False
    assert chat.send("net").tokens == base.tokens and len(loads) == 1


def test_a_full_fine_tune_switches_to_its_base_and_back(checkpoint, text_file, tmp_path):
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), text_file, "method=full"), tmp_path)
    want = {
        tuned: tunewright.ask(run if tuned else run.spec, "net", max_new_tokens=6).tokens for tuned in (True, False)
    }
    chat = tunewright.Chat(run, max_new_tokens=6)
    for tuned in (True, False, True):
        chat.tuned, chat.messages = tuned, []
        assert chat.send("net").tokens == want[tuned] != want[not tuned]
    with pytest.raises(DataError, match="exceed the model's"):
        chat.send("net " * 5000)
    with pytest.raises(SpecError, match="Only a run has a base"):
        tunewright.Chat(checkpoint("llama")).tuned = False


def test_the_command_takes_turns_images_and_its_own_commands(run, image_file):
    def chat(typed, *options):
        return CliRunner().invoke(app, ["chat", str(run.path), "--max-new-tokens", "9", *options], input=typed)

    typed = f'cost\r\n\n"""\nnet\n"""\n/clear\n/image {image_file.parent}/0.png\nnet\n/clear\nnet\n/exit\nnet\n'
    assert chat(typed).stdout == "cash rose\nby\nfell\nthe percent\n"
    base, tuned = map(json.loads, chat("net\n/tuned\n/retry", "--base", "--json").stdout.splitlines())
    assert base != tuned == {"text": "the percent", "finished": True}
    for mistake, message in {"/imgae": "no command /imgae", "/image absent.png": "no file absent.png"}.items():
        result = chat(f"{mistake}\nnet\n")
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_a_turn_is_worded_as_in_training(checkpoint, tmp_path, caplog):
    rows = [{"Body": "cost", "Team": "cash"}, {"Body": "net", "Team": "rose"}]
    spec = tiny.spec_for(checkpoint("llama"), "", "train.max_steps=40", "data.columns.completion=Team")
    run = tunewright.train(spec.updated({"data.user_template": "revenue [in] {Body} by"}), tmp_path, data=rows)
    for row, trained in zip(rows, tunewright.generate(run, rows, max_new_tokens=4), strict=True):
        for typed in (row["Body"], f"revenue [in] {row['Body']} by"):
            for answer in (tunewright.ask(run, typed, max_new_tokens=4), tunewright.Chat(run).send(typed)):
                assert answer.text == row["Team"] and answer.logprobs == pytest.approx(trained.logprobs, abs=1e-5)

    several = spec.updated({"data.user_template": "cost {Subject}\nnet {Body}\n"})
    tunewright.ask(several, "cost rose\nnet fell", max_new_tokens=1)
    assert "of the form" not in caplog.text
    tunewright.ask(several, "rose", max_new_tokens=1)
    assert "of the form 'cost {Subject}" in caplog.text
