"""The cookbook's rows, against the check values of its specification, and the user's own."""

import base64
import json
import shlex
import shutil
import zipfile
from dataclasses import replace

import pytest
from PIL import Image

import tunewright
from tunewright.cookbook import finance
from tunewright.cookbook.finance import FinanceQuestion
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data import images
from tunewright.errors import DataError, RunError, SpecError

from support import hub_server
from support.outside import shared
from support.workspace import configure, finance_sources, read_rows

UID = "7d631ffe5ff034d0ea9053d89a327ca3"


@pytest.fixture
def sample():
    """The real document's entry and its page of OCR."""
    (entry,) = json.loads(shared("data/tatdqa_one_page/tatdqa_dataset_dev.json").read_bytes())
    with zipfile.ZipFile(shared("data/tatdqa_one_page/tatdqa_docs_dev.zip")) as archive:
        return entry, json.loads(archive.read(f"dev/{UID}.json"))["pages"][0]


def prepare(folder, **keys):
    return tunewright.run_cookbook(configure(folder, **keys), "dataprep")


def test_bands_equal_the_check_values(sample):
    entry, page = sample
    assert {question["order"]: finance.evidence_band(page, question) for question in entry["questions"]} == {
        1: (748, 1168), 2: (775, 1195), 3: (801, 1221), 4: (114, 534), 6: (801, 1221), 8: (854, 1274),
    }  # fmt: skip
    top = {"bbox": [0, 0, 100, 1000], "blocks": [{"uuid": "a", "bbox": [0, 10, 100, 20]}]}
    assert finance.evidence_band(top, {"block_mapping": [{"a": [0, 1]}]}) == (0, 270)
    assert finance.evidence_band(top, {"block_mapping": [{"elsewhere": [0, 1]}]}) == (0, 1000)


@pytest.mark.parametrize(
    ("answer", "scale", "text"),
    [
        ([" 5 ", "7"], "million", "5 | 7 million"),
        (["$5 Million"], "million", "$5 Million"),
        (-2.87, "percent", "-2.87%"),
        (["3%"], "percent", "3%"),
        (0, "", "0"),
    ],
)
def test_an_answer_gets_its_scale_once(answer, scale, text):
    assert finance.answer_text({"answer": answer, "scale": scale}) == text


def test_the_split_equals_the_check_values():
    entries = json.loads(shared("data/tatdqa/tatdqa_dataset_dev.json").read_bytes())
    items = [
        FinanceQuestion(e["doc"]["uid"], "", "dev", e["doc"]["source"], "", "", "", "")
        for e in entries
        for _ in e["questions"]
    ]
    _, test, _ = finance.split_by_cookbook(items)
    assert (len({item.document for item in test}), len({item.id for item in test}), len(test)) == (14, 29, 174)
    assert finance.is_held_out("adtran-inc_2019.pdf") and not finance.is_held_out("cts-corporation_2019.pdf")


def test_rows_have_the_cookbooks_form(tmp_path, sample):
    (entry, page), result = sample, prepare(tmp_path, **finance_sources())
    training, test = read_rows(tmp_path)
    assert (len(training), len(test), result["data"]["train_rows_with_images"]) == (869 + 6, 71, 3)
    assert {tuple(row) for row in training} == {("messages",)}
    assert {(*row, len(row["messages"])) for row in test} == {("messages", "id", "task", "answer", 1)}
    originals = [json.loads(line) for s in ("train", "test") for line in shared(f"data/bizbench/{s}.jsonl").open()]
    assert all(originals[int(row["id"].removeprefix("bizbench:"))]["answer"] == row["answer"] for row in test)

    def row_for(order):
        question = next(question for question in entry["questions"] if question["order"] == order)
        (row,) = (row for row in training if row["messages"][0]["content"][-1]["text"].endswith(question["question"]))
        return *row["messages"][0]["content"], row["messages"][1]["content"][0]["text"]

    image, _, target = row_for(1)
    assert image == {"type": "image", "image": f"images/{entry['questions'][0]['uid']}.png"}
    assert target == "<think>\nFacts: 9,447\nScale: thousand\nAnswer: 9,447 thousand</think>9,447 thousand"
    top, bottom = (round(edge * 1650 / page["bbox"][3]) for edge in (748, 1168))
    assert Image.open(tmp_path / "work/dataprep" / image["image"]).size == (1275, bottom - top)
    text, target = row_for(8)
    assert "42,237" in text["text"] and target.endswith(
        "(42,237-43,486)/43,486\nScale: percent\nAnswer: -2.87%</think>-2.87%"
    )
    assert "Finished goods" not in row_for(4)[0]["text"]  # the cookbook's band misses it


def copy_with(folder, splits, members=()):
    """A copy of TAT-DQA whose splits hold these entries, all on the real page."""
    folder.mkdir()
    with zipfile.ZipFile(shared("data/tatdqa_one_page/tatdqa_docs_dev.zip")) as real:
        for split, entries in splits.items():
            questions, pages = finance.TATDQA_FILES[split]
            (folder / questions).write_text(json.dumps(entries))
            with zipfile.ZipFile(folder / pages, "w", zipfile.ZIP_DEFLATED) as archive:
                for uid in {entry["doc"]["uid"] for entry in entries} - {"absent", "bomb"}:
                    for suffix in ("pdf", "json"):
                        archive.writestr(f"{split}/{uid}.{suffix}", real.read(f"dev/{UID}.{suffix}"))
                for name, content in members:
                    archive.writestr(name, content)
    return folder


def variant(entry, uid, source, *questions):
    asked = [entry["questions"][0] | {"uid": f"{uid}-{n}", "question": text} for n, text in enumerate(questions)]
    return {"doc": {"uid": uid, "page": 1, "source": source}, "questions": asked}


def test_the_official_mode_shares_no_question_or_report_and_shows_whole_pages(tmp_path, sample):
    entry = sample[0]
    twin = next(
        item
        for item in finance.read_bizbench(shared("data/bizbench"))
        if item.task == "CodeTAT-QA" and item.official_split == "test"
    )
    splits = {
        "train": [variant(entry, "kept", "a.pdf", "Cash?", "what was DEBT ?"), variant(entry, "near", "b.pdf", "Tax?")],
        "dev": [variant(entry, "linked", "c.pdf", twin.question.partition(" Answer")[0], "Goodwill?")],
        "test": [entry | {"doc": entry["doc"] | {"source": "b.pdf"}}, variant(entry, "t", "d.pdf", "What was debt?")],
    }
    keys = finance_sources() | {"TATDQA_DIR": copy_with(tmp_path / "copy", splits)}
    assert prepare(tmp_path, **keys)["data"]["leaks"]["training rows from an official test set"] > 100
    assert set(prepare(tmp_path, **keys, DATA_MODE="official")["data"]["leaks"].values()) == {0}

    (training, test), folder = read_rows(tmp_path), tmp_path / "work/dataprep"
    dropped = {row["what"]: row["reason"].split()[-1] for row in map(json.loads, (folder / "dropped.jsonl").open())}
    assert {name[7:]: why for name, why in dropped.items() if name.startswith("tatdqa")} == {
        "kept-1": "question", "near-0": "report", "linked-0": "question", "linked-1": "report",
    }  # fmt: skip
    assert len(test) == 7 + 119 and len(training) + len(test) + len(dropped) == 12 + 940
    assert {file.name: Image.open(file).size for file in (folder / "images").iterdir()} == {
        f"{uid}_1.png": (1275, 1650) for uid in ("kept", "t", UID)
    }
    prompts = [row["messages"][0]["content"] for row in test if row["task"].startswith("TAT-DQA/")]
    assert len({text["text"].partition("Question:")[0] for _, text in prompts}) == 1  # none hints at the answer's type


def test_a_zip_cannot_write_anywhere_or_unzip_without_end(tmp_path, sample):
    entry = sample[0]
    escaping = variant(entry, "good", "a.pdf", "A?", "B?")
    escaping["questions"][0]["uid"] = "../../../escaped"
    entries = [
        escaping,
        variant(entry, "../escaped", "a.pdf", "C?"),
        *(variant(entry, u, "a.pdf", "D?") for u in ("absent", "bomb")),
    ]
    members = [("../escaped.png", "x"), (f"{tmp_path}/escaped.png", "x"), ("dev/bomb.json", bytes(10**8))]
    result = prepare(
        tmp_path, **finance_sources() | {"TATDQA_DIR": copy_with(tmp_path / "copy", {"dev": entries}, members)}
    )
    assert [(count, reason[:26]) for reason, count in result["data"]["dropped"].items()] == [
        (2, "its uid is not fit for a f"), (1, "its document is not in the"), (1, "dev/bomb.json unzips to mo"),
    ]  # fmt: skip
    assert [file.name for file in tmp_path.rglob("*.png")] == ["good-1.png"]


def test_an_interrupted_dataprep_keeps_its_images_and_is_not_trained_on(tmp_path, monkeypatch, checkpoint):
    def interrupt(*progress):
        raise KeyboardInterrupt

    config = configure(tmp_path, **finance_sources(), HF_MODEL=checkpoint("vision"))
    with pytest.raises(KeyboardInterrupt):
        tunewright.run_cookbook(config, "dataprep", on_progress=interrupt)
    with pytest.raises(RunError, match=r"has not finished. Run the dataprep step"):
        tunewright.run_cookbook(config, "train")
    monkeypatch.delattr(images, "render_page")
    assert tunewright.run_cookbook(config, "dataprep")["data"]["train_rows_with_images"] == 3


def test_the_pinned_revisions_come_from_the_hub(tmp_path, monkeypatch, sample):
    sources = finance_sources()
    prepare(tmp_path, **sources)
    local, repositories = (
        read_rows(tmp_path),
        {finance.TATDQA.repository: sources["TATDQA_DIR"], finance.BIZBENCH.repository: sources["BIZBENCH_DIR"]},
    )
    with hub_server.serving(monkeypatch, tmp_path / "unused", repositories) as hub:
        assert prepare(tmp_path)["steps"] == {"dataprep": "done"} and read_rows(tmp_path) == local
        assert {path.split("/")[5] for _, path in hub.requests if "resolve" in path} == {
            finance.TATDQA.revision,
            finance.BIZBENCH.revision,
        }
        hub.requests.clear()
        assert prepare(tmp_path)["steps"] == {"dataprep": "skipped"} and not hub.requests
    assert (tmp_path / "work/hf/hub").is_dir() and not (tmp_path / "unused").exists()


def test_own_rows_keep_their_tokens_and_are_held_out_by_document(tmp_path, checkpoint):
    Image.effect_noise((60, 40), 50).save(tmp_path / "a.jpg")
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "not learned", "weight": 0}]
    rows = [{"asked": f"Q{n}", "reply": n, "image": "a.jpg", "Report": f"r{n // 3}"} for n in range(60)]
    rows += [{"conversations": [*turns, turns[0], {"from": "gpt", "value": "A"}], "Report": "r0"}, {"asked": "Q"}]
    file, mapping = (
        write_rows(tmp_path / "own.jsonl", rows),
        ["data.columns.prompt=asked", "data.columns.completion=reply"],
    )
    data = prepare(tmp_path, TRAIN_FILE="own.jsonl", SETTINGS=" ".join([*mapping, "data.split_by=Report"]))["data"]
    assert (data["train_rows"] + data["test_rows"], data["test_rows"] % 3) == (61, 0)
    assert sum(data["dropped"].values()) == 1 and list(data["leaks"].values()) == [0, 0]

    def encoded(path, *settings):
        spec = tunewright.Spec().updated({"model.path": checkpoint("vision"), "data.path": path}, *settings)
        return [(row.input_ids, row.supervised) for row in tunewright.show_data(spec)]

    originals, held = encoded(file, *mapping), {int(row["id"]) - 1 for row in read_rows(tmp_path)[1]}
    (tmp_path / "a.jpg").unlink()
    assert encoded(tmp_path / "work/dataprep/train.jsonl") == [
        row for n, row in enumerate(originals[:61]) if n not in held
    ]


@pytest.mark.parametrize(
    "asked",
    [
        {"question": " what  WAS cash", "answer": "7", "image": "a.png"},
        chat_row("What was cash?", "7", "copy.PNG"),
    ],
)
def test_a_leak_is_counted_whatever_form_each_side_has(tmp_path, asked):
    Image.effect_noise((60, 40), 50).save(tmp_path / "a.png")
    inline = base64.b64encode(shutil.copy(tmp_path / "a.png", tmp_path / "copy.PNG").read_bytes()).decode()
    turns = [{"from": "human", "value": "<image>What was cash?"}, {"from": "gpt", "value": "7"}]
    later = [{"from": "human", "value": "And debt?"}, turns[1]]
    write_rows(tmp_path / "a.jsonl", [{"conversations": turns + later, "image": inline}])
    write_rows(tmp_path / "b.jsonl", [asked, {"question": "What was cash?", "answer": "7"}])
    data = prepare(tmp_path, TRAIN_FILE="a.jsonl", TEST_FILE="b.jsonl", SETTINGS="data.split_by=image")["data"]
    assert (list(data["leaks"].values()), data["dropped"]) == ([1, 1], {})


def test_prepared_rows_can_move_without_their_source(tmp_path):
    (here := tmp_path / "here/my/rows").mkdir(parents=True)
    write_rows(here / "a.jsonl", [{"question": f"Q{n}", "answer": "A"} for n in range(9)])
    prepare(tmp_path / "here", TRAIN_FILE="my/rows")
    shutil.rmtree(here)
    assert (
        prepare((tmp_path / "here").rename(tmp_path / "there"), TRAIN_FILE="my/rows")["steps"]["dataprep"] == "skipped"
    )


def test_a_private_data_set_takes_the_files_token(tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", [{"question": f"Q{n}", "answer": "A"} for n in range(9)])
    write_rows(tmp_path / "set/test.jsonl", [{"question": "Q", "answer": "A"}])
    with hub_server.serving(monkeypatch, tmp_path / "unused", {"owner/set": tmp_path / "set"}) as hub:
        hub.token = "hf_secret"
        (note,) = prepare(tmp_path, TRAIN_FILE="owner/set", HF_TOKEN=hub.token)["data"]["notes"]
    assert "does not take test.jsonl" in note and not (tmp_path / "unused").exists()


def test_what_the_user_put_or_edited_is_never_lost(tmp_path):
    rows, folder = [{"question": f"Q{n}", "answer": "A"} for n in range(9)], tmp_path / "work/dataprep"
    prepare(tmp_path, TRAIN_FILE=(own := write_rows(tmp_path / "own.jsonl", rows)))
    (mine := folder / "images/mine.png").touch()
    made = read_rows(tmp_path)
    with pytest.raises(DataError, match="too few questions"):
        prepare(tmp_path, TRAIN_FILE=write_rows(tmp_path / "one.jsonl", rows[:1]))
    assert read_rows(tmp_path) == made
    assert prepare(tmp_path, TRAIN_FILE=write_rows(own, [*rows, {}]))["data"]["dropped"] and mine.exists()

    edited = shutil.copy(own, folder / "train.jsonl")
    assert list(prepare(tmp_path, TRAIN_FILE=own)["data"]) == ["notes"]
    for keys, message in (
        ({"TEST_FILE": own}, "was edited"),
        ({"TEST_FILE": edited}, "rewrites"),
        ({"TEST_FILE": "."}, "its own"),
    ):
        with pytest.raises(RunError, match=message):
            prepare(tmp_path, TRAIN_FILE=own, **keys)
    (folder / "summary.json").unlink()
    with pytest.raises(RunError, match="did not make"):
        prepare(tmp_path, TRAIN_FILE=own)
    assert prepare(tmp_path)["steps"] == {"dataprep": "skipped"} and edited.read_bytes() == own.read_bytes()
    with pytest.raises(DataError, match="does not exist"):
        prepare(tmp_path, WORKSPACE="other", TRAIN_FILE="typo.jsonl")


@pytest.mark.parametrize(
    "key", ["data.system", "data.user_template", "data.completion_template", "data.prompt_template"]
)
def test_changing_a_template_or_the_system_prompt_makes_the_rows_again(tmp_path, key):
    write_rows(tmp_path / "own.jsonl", [{"question": f"Q{n}", "answer": "A", "a": "x", "b": "y"} for n in range(9)])
    one, other = (shlex.quote(f"{key}={word} {{a}} {{question}} {{b}}") for word in ("One", "Other"))
    steps = [prepare(tmp_path, TRAIN_FILE="own.jsonl", SETTINGS=text)["steps"] for text in ("", one, one, other, "")]
    assert [step["dataprep"] for step in steps] == ["done", "done", "skipped", "done", "done"]


def test_the_finance_rows_take_a_system_prompt_but_no_template(tmp_path):
    for key in ("user_template", "completion_template", "prompt_template"):
        with pytest.raises(SpecError, match=rf"data\.{key}.*TRAIN_FILE"):
            prepare(tmp_path, **finance_sources(), SETTINGS=f"data.{key}={{a}}{{b}}")
    prepare(tmp_path, **finance_sources(), SETTINGS="data.system=Brief.")
    for rows in read_rows(tmp_path):
        assert all(row["messages"][0] == {"role": "system", "content": "Brief."} for row in rows)


def test_too_many_of_the_users_rows_are_never_dropped(tmp_path):
    good = [{"question": f"Q{n}", "answer": "A"} for n in range(18)]
    avoided = [{"prompt": "Q", "completion": "A", "label": False}] * 9
    write_rows(tmp_path / "own.jsonl", [*good, *avoided, *[{"question": "Q", "reply": "A"}] * 2])
    for keys in ({"TRAIN_FILE": "own.jsonl"}, {"TEST_FILE": "own.jsonl", **finance_sources()}):
        with pytest.raises(DataError, match=r"(?s)2 of 20 rows.*data\.columns\.completion=NAME.*max_skipped=0\.1 "):
            prepare(tmp_path, **keys)
    assert not (tmp_path / "work/dataprep").exists()
    data = prepare(tmp_path, TRAIN_FILE="own.jsonl", SETTINGS="data.max_skipped=0.1")["data"]
    assert (data["train_rows"] + data["test_rows"], sorted(data["dropped"].values())) == (18, [2, 9])


def test_what_rewriting_a_row_leaves_unread_is_named(tmp_path):
    rows = [chat_row(f"Q{n}", "A") for n in range(9)]
    rows[0]["messages"][1]["rating"] = 1
    (note,) = prepare(tmp_path, TRAIN_FILE=write_rows(tmp_path / "own.jsonl", rows))["data"]["notes"]
    assert note.startswith("In 1 of 9 rows of ") and note.endswith("keys of a message are not read: rating.")


@pytest.mark.parametrize("settings", ["", "data.split_by=report"])
def test_equal_prompts_are_never_on_both_sides(tmp_path, settings):
    call = {"role": "assistant", "tool_calls": [{"name": "price"}]}
    rows = [{"question": f"Q{n % 90}", "answer": "A", "report": f"r{n}" * (n % 7 > 0)} for n in range(270)]
    rows += [{"messages": [{"role": "user", "content": f"Q{n}"}, call]} for n in range(45)]  # cannot be scored
    prepare(tmp_path, TRAIN_FILE=write_rows(tmp_path / "own.jsonl", rows), SETTINGS=settings)
    training, test = ([row["messages"][0]["content"] for row in side] for side in read_rows(tmp_path))
    assert test and not {*training} & {*test} and len(training) + len(test) == len(rows)


def test_a_prompt_that_two_reports_share_is_not_trained_on_if_one_is_held_out():
    held = FinanceQuestion("held", "", "dev", "adtran-inc_2019.pdf", "Q", "passage", "", "")
    same = replace(held, id="same", document="cts-corporation_2019.pdf")
    training, test, dropped = finance.split_by_cookbook(
        [held, same, other := replace(same, id="other", request="another")]
    )
    assert (training, test, [row.what for row in dropped]) == ([other], [held], ["same"])
