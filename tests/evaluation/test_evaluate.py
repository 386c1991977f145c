"""Evaluating with our own engine, and the report."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data.columns import Columns
from tunewright.data.encoder import Encoder
from tunewright.data.files import RawRow
from tunewright.data.metrics import scored_part
from tunewright.data.questions import parse_question
from tunewright.errors import DataError, RunError
from tunewright.evaluation.backends import token_limit
from tunewright.inference.engine import Engine
from tunewright.training.samples import PROMPTS

from support import tiny
from support.outside import ROOT, command

MARKUP = "<script>alert(1)</script><img src=//x onerror='1'>"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def learned(checkpoint, image_file, tmp_path_factory):
    """A run that has learned two answers, and held-out rows of which it gets three right."""
    root, image = tmp_path_factory.mktemp("learned"), str(image_file.parent / "0.png")
    rows = [chat_row(MARKUP, "<think>\nnet</think>7.5", image), chat_row("cost", "<think>\nnet</think>cash")]
    spec = tiny.spec_for(checkpoint("vision"), write_rows(root / "train.jsonl", rows * 2), "train.max_steps=40")
    tunewright.train(spec.updated(f"data.validation={root}/train.jsonl"), root / "run")
    question = {"messages": rows[0]["messages"][:1], "task": "figures"}
    held_out = [question | {"answer": 7.52}, question | {"answer": "9"}, rows[1] | {"task": MARKUP}, rows[1], question]
    write_rows(root / "test.jsonl", held_out)
    return root


@pytest.fixture
def root(learned, tmp_path):
    return shutil.copytree(learned, tmp_path / "copy")


def evaluate(root, **options):
    return tunewright.evaluate(root / "run", root / "test.jsonl", **{"max_new_tokens": 12} | options)


def test_base_and_tuned_are_scored_on_every_row_and_task(checkpoint, root):
    result = evaluate(root)
    assert [(row["line"], row["metric"], row["model"]["answer"], row["model"]["em"]) for row in result["rows"]] == [
        (1, "number", "7.5", 1),
        (2, "number", "7.5", 0),
        (3, "exact", "cash", 1),
        (4, "exact", "cash", 1),
    ]
    assert [(row["line"], "no reference" in row["reason"]) for row in result["skipped"]] == [(5, True)]
    summary = result["all"]
    assert (summary["gain"]["em"]["mean"], summary["fixed"], summary["broken"]) == (0.75, 3, 0)
    assert (summary["base"]["cut_off"], summary["model"]["cut_off"]) == (1, 0)
    assert result["tasks"]["figures"]["model"]["em"] == {"mean": 0.5, "low": 0, "high": 1}

    alone = tunewright.evaluate(checkpoint("vision"), root / "test.jsonl", out=root / "base", max_new_tokens=12)
    assert [row["model"] for row in alone["rows"]] == [row["base"] for row in result["rows"]]
    assert "gain" not in alone["all"] and "Rows answered wrongly: 4" in Page(root / "base/report.html").text


def test_a_row_of_several_files_is_named_with_its_file(root):
    (root / "test").mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        write_rows(root / "test" / name, [chat_row("cost", "cash")])
    result = tunewright.evaluate(root / "run", root / "test", max_new_tokens=12)
    assert [(row["line"], row["file"]) for row in result["rows"]] == [(1, "a.jsonl"), (1, "b.jsonl")]
    assert "Line 1 of b.jsonl" in Page(root / "run/report.html").text


def test_an_interrupted_evaluation_continues_and_never_reuses_stale_answers(root, monkeypatch):
    def totals(**options):
        seen = []
        return evaluate(root, on_progress=lambda done, total: seen.append(total), **options)["rows"], len(seen)

    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    want, generated = totals(out=root / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        evaluate(root, on_progress=interrupt)
    with (root / "run/eval/answers.jsonl").open("a") as answers:
        answers.write('\n{"key": "cut')
    assert generated == 4 and totals() == (want, 1)  # two distinct prompts, two sides
    with monkeypatch.context() as patch:
        patch.delattr(Engine, "_load")
        assert totals(metric="exact")[1] == 0

    assert totals(max_new_tokens=11)[1] == 4
    (root / "test.jsonl").write_text((root / "test.jsonl").read_text().replace("cost", "rose"))
    assert totals()[1] == 2
    spec = tunewright.Run(root / "run").spec
    (root / "run/eval").rename(root / "kept")
    shutil.rmtree(root / "run")
    tunewright.train(spec.updated("train.max_steps=1"), root / "run")
    assert totals(out=root / "kept")[1] == 2  # the base's answers still hold


def test_the_same_pixels_in_another_shape_get_their_own_answer(checkpoint, tmp_path):
    pixels = bytes([255] * 192 + [0] * 192) * 64  # stripes, which lie across one shape and down the other
    rows = [
        {"prompt": "net", "image": Image.frombytes("RGB", size, pixels), "completion": answer}
        for size, answer in {(64, 128): "cash", (128, 64): "rose"}.items()
    ]
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), "", "train.max_steps=80"), tmp_path, data=rows)
    results = tunewright.evaluate(run, rows, max_new_tokens=4)
    assert [row["model"]["answer"] for row in results["rows"]] == ["cash", "rose"]


def test_new_stop_tokens_make_answers_stale(checkpoint, root):
    model = shutil.copytree(checkpoint("vision"), root / "model")
    generated = []
    for stops in ([], [], [tiny.tokenizer().vocab_size]):
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        options = {
            "out": root / "out",
            "max_new_tokens": 2,
            "on_progress": lambda *_, s=stops: generated.append(len(s)),
        }
        tunewright.evaluate(model, root / "test.jsonl", **options)
    assert generated == [0, 0, 1, 1]


@pytest.mark.parametrize("storage", ["bf16", "nvfp4"])
def test_answering_from_quantized_weights_is_said_plainly(checkpoint, caplog, storage):
    tunewright.ask(tiny.spec_for(checkpoint("moe"), "", f"model.weights={storage}"), "cost", max_new_tokens=1)
    assert ("less exact than BF16" in caplog.text) == (storage == "nvfp4")


def test_the_report_is_self_contained_and_shows_markup_as_text(root):
    assert "Scores" not in Page(root / "run/report.html").text
    evaluate(root)
    tunewright.export(root / "run", root / "merged", to="merged")
    page = Page(root / "run/report.html")
    for text in (
        MARKUP,
        "Rows fixed: 3",
        "Rows broken: 0",
        "+75.0",
        "Merge of step 40",
        "24 of 24 adapters",
        "rank: 4",
    ):
        assert text in page.text
    assert "Usable rows" in page.text and "Line 5: no reference" in page.text
    assert [attributes["src"][:11] for tag, attributes in page.tags if "src" in attributes] == ["data:image/"]
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link") or "href" in attributes]
    assert sum(tag == "polyline" for tag, _ in page.tags) == 5


def test_mistakes_are_refused_before_anything_is_generated(root):
    with pytest.raises(RunError, match="neither an evaluation nor an empty folder"):
        evaluate(root, out=root)
    with pytest.raises(DataError, match=r"no row to score.\n.*holds no number"):
        tunewright.evaluate(root / "run", write_rows(root / "words.jsonl", [chat_row("Q", "A")]), metric="number")
    assert not (root / "run/eval").exists()


def test_each_row_is_scored_by_its_own_reference(root):
    question = {"messages": json.loads((root / "test.jsonl").read_text().splitlines()[0])["messages"]}
    write_rows(root / "test.jsonl", [question | {"answer": answer} for answer in ("7.50", "n/a", "7.56")])
    assert [(row["metric"], row["model"]["em"]) for row in evaluate(root)["rows"]] == [
        ("number", 1),
        ("exact", 0),
        ("number", 0),
    ]


def test_classes_and_fields_are_scored_for_both_models_under_the_runs_system_prompt(checkpoint, tmp_path):
    taught = {"cost": "cash", "net": "rose", "by": '{"a":1,"b":2}'}
    file = write_rows(tmp_path / "train.jsonl", [chat_row(*pair) for pair in taught.items()])
    spec = tiny.spec_for(checkpoint("llama"), file, "train.max_steps=60", "data.system=the percent")
    run = tunewright.train(spec, tmp_path / "run")
    labels = [("cost", "cash"), ("cost", "cash"), ("net", "rose"), ("cost", "rose"), ("net", MARKUP), ("by", MARKUP)]
    rows = [chat_row(*pair) | {"task": "teams"} for pair in labels]
    rows += [{"messages": chat_row("by", "")["messages"][:1], "answer": {"b": b, "a": 1}} for b in (2, 3)]
    result = tunewright.evaluate(run, write_rows(tmp_path / "test.jsonl", rows), max_new_tokens=60)
    assert [row["metric"] for row in result["rows"]] == ["label"] * 6 + ["json"] * 2
    tuned, base = result["all"]["model"], result["all"]["base"]
    cash = {"rows": 2, "precision": 2 / 3, "recall": 1, "f1": 0.8, "answers": {"cash": 2}, "other": 0}
    assert tuned["label"]["classes"]["cash"] == cash and base["label"]["macro_f1"] == 0
    assert [field["accuracy"] for field in tuned["json"]["fields"].values()] == [0.5, 1]
    assert (base["json"]["valid"], tuned["json"]["valid"]) == (0, 1)
    page = Page(run.path / "report.html")
    matrix = page.text.partition("Confusion matrix: tuned")[2]
    assert f"{MARKUP}0011 cash0200 rose0110" in " ".join(matrix.split()) and "Valid JSON0.0100.0" in page.text
    assert "script" not in dict(page.tags)

    def base_answer(*system):
        bare = run.spec.updated({"data.system": None})
        return tunewright.generate(bare, [[*system, *rows[0]["messages"]]], max_new_tokens=60)[0].text

    prompted = base_answer({"role": "system", "content": "the percent"})
    assert result["rows"][0]["base"]["answer"] == scored_part(prompted) != scored_part(base_answer())


def test_trls_own_reward_is_a_metric(root):
    from trl.rewards import get_soft_overlong_punishment

    result = evaluate(root, metric=get_soft_overlong_punishment(max_completion_len=12, soft_punish_cache=2))
    assert [(row["base"]["reward"], row["model"]["reward"]) for row in result["rows"]] == [(-1, 0)] * 5
    page = Page(root / "run/report.html").text
    assert "Rows improved: 5" in page and "+1 +1 to +1" in page


def test_a_function_gets_text_or_messages_as_the_row_has_them_and_may_skip_rows(root):
    def ends_well(prompts, completions, reference, ending, **_):
        calls.append((prompts, completions, reference))
        texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
        return [end and 5 * text.endswith(end) for text, end in zip(texts, ending, strict=True)]

    calls, asked = [], [{"role": "user", "content": "cost"}]
    rows = [{"prompt": "cost", "answer": "7", "ending": "cash"}, {"prompt": asked, "ending": "cash"}, asked]
    write_rows(root / "test.jsonl", rows)
    result, text = evaluate(root, metric=ends_well), "net</think>cash"
    completions = [text, *[[{"role": "assistant", "content": text}]] * 2]
    assert calls[1] == (["cost", asked, asked], completions, ["7", None, None])
    assert result["all"]["gain"]["reward"]["mean"] == 5 and "None for 1 of the rows" in result["notes"][-1]
    assert ["em" in row["model"] for row in result["rows"]] == [True, False, False]


def test_the_limit_allows_for_a_long_reference(checkpoint, tmp_path, caplog):
    rows = write_rows(
        tmp_path / "rows.jsonl", [chat_row("cost", "net cash rose by the percent"), chat_row("net", "by")]
    )
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), rows, "train.max_steps=40"), tmp_path / "run")
    result = tunewright.evaluate(run, rows, max_new_tokens=3)
    assert (result["all"]["model"]["em"]["mean"], result["longer_rows"], result["max_new_tokens"]) == (1, 1, 12)
    assert "too little room for 1 of the references" in caplog.text


def test_the_default_limit_allows_for_reasoning_and_the_context(checkpoint):
    def limit(asked, reasoning, words, prompt_tokens=10):
        record = RawRow(1, chat_row("cost", f"<think>{' net' * reasoning}</think>{' cash' * words}"))
        return token_limit(parse_question(record, Columns({})), asked, encoder, prompt_tokens)

    encoder = Encoder(checkpoint("llama"), tunewright.Spec().data)
    assert encoder.context == 2048
    assert [limit(None, 9, 9), limit(None, 600, 9), limit(None, 0, 600), limit(64, 600, 9)] == [512, 1024, 1024, 64]
    assert limit(None, 0, 600, prompt_tokens=1200) == 848
    short = parse_question(RawRow(1, chat_row("cost", "cash")), Columns({}))
    assert [token_limit(short, None, encoder, tokens, default=2048) for tokens in (10, 1024, 1025)] == [1024, 1024, 512]
    with pytest.raises(DataError, match="exceed the model's 2048"):
        limit(None, 0, 600, prompt_tokens=1500)


def test_overlap_is_counted_after_the_training_file_has_gone(checkpoint, image_file, tmp_path, caplog):
    first, second = (str(image_file.parent / f"{number}.png") for number in (0, 3))
    exchanges = {"messages": [*chat_row("net", "by")["messages"], *chat_row("rose", "fell")["messages"]]}
    file = write_rows(tmp_path / "train.jsonl", [chat_row("cost in", "cash"), chat_row("the", "by", first), exchanges])
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), file, "train.max_steps=1"), tmp_path / "run")
    file.unlink()
    copy = str(shutil.copy(first, tmp_path / "copy.png"))
    seen = [{"question": "Cost  in", "answer": "7"}, chat_row("the", "by", copy), chat_row("net", "by"), exchanges]
    held_out = write_rows(tmp_path / "test.jsonl", [*seen, chat_row("the", "by", second), chat_row("rose", "fell")])
    result = tunewright.evaluate(run, held_out, max_new_tokens=3)
    assert [row["trained_on"] for row in result["rows"]] == [True] * 4 + [False] * 2
    stored = json.loads((run.path / "eval/results.json").read_text())
    assert (stored["overlap"], stored["unseen"]["rows"]) == (4, 2) and "only the 2 rows" in stored["conclusion"]
    for text in (caplog.text, Page(run.path / "report.html").text):
        assert "4 of 6 rows overlap with training" in text

    damaged = bytearray((run.path / PROMPTS).read_bytes())
    damaged[3] ^= 1
    (run.path / PROMPTS).write_bytes(damaged)
    write_rows(file, [chat_row("other", "rows")])
    assert tunewright.evaluate(run, held_out, max_new_tokens=3)["overlap"] is None


@pytest.mark.parametrize(("setting", "overlap"), [("data.validation=0.25", 9), ("data.fill=true", 12)])
def test_overlap_leaves_out_validation_rows_and_covers_rows_that_stream(
    checkpoint, text_file, tmp_path, setting, overlap
):
    spec = tiny.spec_for(checkpoint("llama"), text_file, "train.max_steps=1", "data.max_length=256", setting)
    run = tunewright.train(spec, tmp_path / "run")
    assert tunewright.evaluate(run, text_file, max_new_tokens=8)["overlap"] == overlap


def test_a_run_without_digests_goes_by_its_data_while_that_lasts(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored_runs/format-1", tmp_path / "copy"))
    shutil.copy("rows.jsonl", "copy.jsonl")
    result = tunewright.evaluate("run", "copy.jsonl", max_new_tokens=8)
    assert result["overlap"] == result["all"]["rows"] and "trained on every row" in result["conclusion"]
    Path("rows.jsonl").unlink()
    assert tunewright.evaluate("run", "copy.jsonl", max_new_tokens=8)["overlap"] is None
    assert "is unknown" in caplog.text and "is unknown" in Page(Path("run/report.html")).text


@pytest.mark.parametrize(
    ("settings", "opening"),
    [
        ("data.validation=0.25", "Tuning helped: the validation loss fell from"),
        ("data.validation=0.25 train.lr=9 method=full", "Tuning did not help: the validation loss rose from"),
        ("", "Whether tuning helped is not known: the run has no validation rows"),
    ],
)
def test_the_report_opens_with_the_verdict(checkpoint, text_file, tmp_path, settings, opening):
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), text_file, *settings.split()), tmp_path / "run")
    assert re.search(r"</h1>\s*<p[^>]*>([^<]*)", (run.path / "report.html").read_text())[1].startswith(opening)


def test_the_commands(root, image_file):
    result = command("eval", root / "run", "--data", root / "test.jsonl", "--max-new-tokens", 12)
    assert "75.0 (25.0 to 100.0)" in result.stdout and "line 5: no reference" in result.stderr
    assert result.stdout.startswith("Tuning helped") and "overlap with training: 4 of 4" in result.stdout
    asked = command("ask", root / "run", MARKUP, "--image", image_file.parent / "0.png", "--json")
    assert json.loads(asked.stdout) == {"text": "net</think>7.5", "finished": True}


@pytest.mark.parametrize("answers", ['{"prompt": "cost", "completion": "cash"}\n', ""])
def test_a_users_own_answers_file_does_not_make_a_folder_ours(checkpoint, tmp_path, answers):
    theirs = {"answers.jsonl": answers, "results.json": "{}", "report.html": "mine"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match="neither an evaluation nor an empty folder"):
        tunewright.evaluate(checkpoint("llama"), [chat_row("cost", "cash")], out=tmp_path, max_new_tokens=4)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == theirs


def test_a_merge_reads_the_columns_that_its_run_does_unless_others_are_named(checkpoint, tmp_path):
    rows = [{"question": "in", "answer": "by", "task": asked, "final": "cash"} for asked in ("cost", "net")]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    mapped = "data.columns.prompt=task", "data.columns.completion=final"
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), file, "train.max_steps=1", *mapped), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")

    def asked(result):
        return [(row["question"], row["reference"]) for row in result["rows"]]

    for model in (run, tmp_path / "merged"):
        result = tunewright.evaluate(model, file, out=tmp_path / "eval", max_new_tokens=4)
        assert asked(result) == [("cost", "cash"), ("net", "cash")] and result["tasks"] == {}
        assert "In 2 of the rows, these columns are not read: answer, question." in result["notes"]
    options = "--data", file, "--out", tmp_path / "eval", "--max-new-tokens", 4
    done = command("eval", tmp_path / "merged", *options, "data.columns.prompt=question")
    assert done.returncode == 0, done.stderr
    assert asked(json.loads((tmp_path / "eval/results.json").read_text())) == [("in", "cash")] * 2


def test_a_row_with_the_usual_names_is_answered_whole_whatever_the_run_mapped(checkpoint, image_file, tmp_path):
    image = str(image_file.parent / "0.png")
    mapped = "data.columns.prompt=body", "data.columns.images=photo", "data.columns.completion=gold"
    rows = write_rows(tmp_path / "rows.jsonl", [{"body": "cost", "photo": image, "gold": "cash"}])
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), rows, "train.max_steps=1", *mapped), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    asked = [{"body": "cost", "photo": image}, {"prompt": "cost", "images": [image]}, {"prompt": "cost"}]
    for model in (run, tmp_path / "merged"):
        own, usual, blind = (one.logprobs[0] for one in tunewright.generate(model, asked, max_new_tokens=1))
        assert own == pytest.approx(usual, abs=1e-5) and own != pytest.approx(blind, abs=1e-5)
    scored = tunewright.evaluate(run, [{"body": "cost", "images": [image], "gold": "cash"}], max_new_tokens=4)
    assert len(scored["rows"][0]["images"]) == 1
