"""Which files of a folder or a hub data set are read."""

import json

import pytest

from tunewright.data import sources
from tunewright.data.sources import find_source
from tunewright.errors import DataError

from support import hub_server


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("data/*.csv", "data/a1.csv"),
        ("data/**", "data/a1.csv data/b/a1.csv"),
        ("**/a[0-9].???", "a1.csv data/a1.csv data/b/a1.csv"),
        ("*a" * 30 + "b", ""),
    ],
)
def test_a_cards_patterns_choose_the_files(pattern, matched):
    names = ["a1.csv", "data/a1.csv", "data/b/a1.csv", "a" * 90]
    entries = [{"split": "train", "path": [pattern, "first"]}]
    card = f"---\n{json.dumps({'configs': [{'config_name': 'default', 'data_files': entries}]})}\n---"
    assert sources.choose_split("here", ["first", *names], card, "", "train", False) == ["first", *matched.split()]


KNOWN = ("prompt", "completion")
CARD = """---
configs:
- {config_name: main, data_files: [{split: train_sft, path: main/a-*}, {split: test, path: [main/b.jsonl]}]}
- {config_name: other, data_files: other/c.jsonl}
---
"""


def folder_of(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(CARD if name == "README.md" else json.dumps({"text": name}))
    return folder


@pytest.mark.parametrize(
    ("names", "part", "chosen"),
    [
        ("b.jsonl a.json sub/c.jsonl notes.txt .hidden.json dataset_info.json a.png", "", "a.json b.jsonl sub/c.jsonl"),
        ("a.jsonl latest.jsonl my_test.jsonl", "", "a.jsonl latest.jsonl"),
        ("data/train-0.jsonl data/train-1.jsonl data/test-0.jsonl x.json", "", "data/train-0.jsonl data/train-1.jsonl"),
        ("training/a.jsonl training/test.jsonl validation/a.jsonl", "", "training/a.jsonl"),
        ("training_data.jsonl training_data_test.jsonl train_eval.jsonl valset.jsonl", "", "training_data.jsonl"),
        ("data.jsonl holdout.jsonl testData.jsonl tests.jsonl dataset.jsonl", "", "data.jsonl dataset.jsonl"),
        ("README.md main/a-1.jsonl main/a-test/b.jsonl", ":main/train_sft", "main/a-1.jsonl"),
        ("train.jsonl dev.jsonl", ":validation", "dev.jsonl"),
        ("en/train.jsonl fr/train.jsonl", ":fr/train", "fr/train.jsonl"),
        ("README.md main/a-1.jsonl main/b.jsonl other/c.jsonl", ":main/train_sft", "main/a-1.jsonl"),
        ("README.md main/a-1.jsonl main/b.jsonl other/c.jsonl", ":other/train", "other/c.jsonl"),
    ],
)
def test_a_folder_gives_one_split(tmp_path, names, part, chosen):
    source = find_source(f"{folder_of(tmp_path, names)}{part}")
    assert [found.row()["text"] for found in source.rows(KNOWN)] == chosen.split()


@pytest.mark.parametrize(
    ("names", "part", "message"),
    [
        ("test.jsonl", "", "no train split"),
        ("a.jsonl", ":test", "no test split"),
        ("en/train.jsonl fr/train.jsonl", "", "Name one of them"),
        ("train.jsonl train.csv", "", "Name one of them"),
        ("train.xlsx train.csv", "", "Name one of them"),
        ("README.md main/a-1.jsonl other/c.jsonl", "", "the subsets main, other"),
        ("a.png", "", "holds no JSONL"),
    ],
)
def test_a_folder_that_could_mean_two_things_is_refused(tmp_path, names, part, message):
    with pytest.raises(DataError, match=message):
        find_source(f"{folder_of(tmp_path, names)}{part}")


def test_a_hub_data_set_is_pinned_and_only_its_split_is_fetched(tmp_path, monkeypatch):
    repository = folder_of(tmp_path / "repository", "data/train-0.jsonl data/test-0.jsonl images/a.png")
    with hub_server.serving(monkeypatch, tmp_path / "cache", {"owner/rows": repository}) as hub:
        source = find_source("owner/rows")
        assert source.name == f"hf://datasets/owner/rows@{hub_server.COMMIT}"
        assert [found.row() for found in source.rows(KNOWN)] == [{"text": "data/train-0.jsonl"}]
        assert {path.rpartition("/")[2] for _, path in hub.requests if "resolve" in path} == {"train-0.jsonl", "a.png"}
        hub.requests.clear()
        assert find_source(source.name) == source and not hub.requests
        with pytest.raises(DataError, match="does not exist"):
            find_source("folder/typo.jsonl")
        assert not hub.requests
        assert list(find_source("owner/rows", "test").files) == ["data/test-0.jsonl"]
        with pytest.raises(DataError, match="owner/absent is not on this machine"):
            find_source("owner/absent")


@pytest.mark.parametrize(
    "output",
    [
        "run/spec.yaml run/inputs.json run/events.jsonl run/iter_0000001/state.json run/eval/results.json",
        "eval/.lock eval/answers.jsonl eval/results.json",
        "run.slurm/.lock run.slurm/jobs.json",
        "more/config.json more/model.safetensors",
        "tuned/config.json tuned/tokenizer.json tuned/model.safetensors",
        "tuned/adapter_config.json tuned/adapter_model.safetensors",
    ],
)
def test_what_was_made_from_a_folder_is_not_read_with_it(tmp_path, output):
    folder = folder_of(tmp_path, f"a.jsonl more/answers.jsonl more/b.safetensors test.jsonl {output}")
    assert list(find_source(folder).files) == ["a.jsonl", "more/answers.jsonl"]
    assert list(find_source(folder, "test").files) == ["test.jsonl"]
