"""Rows from Python and from `save_to_disk`. pandas and datasets make them, and the same rows in a file judge them."""

import json
import shutil
from datetime import date

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.feather
import pytest
from PIL import Image

import tunewright
from tunewright import Run, StopTraining
from tunewright.cookbook.rows import write_rows
from tunewright.data.sources import find_source
from tunewright.errors import DataError, RunError

from support import tiny

ROWS = [{"prompt": f"revenue in {year}", "completion": tiny.WORDS[year]} for year in range(12)]
KINDS = {
    "list": list,
    "DataFrame": lambda rows: pd.DataFrame(rows[::-1]).iloc[::-1],
    "Dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    "DatasetDict": lambda rows: datasets.DatasetDict(
        dict.fromkeys(["train", "test"], datasets.Dataset.from_list(rows))
    ),
    "Table": pyarrow.Table.from_pylist,
}


def read(data, split="train"):
    return [row.row() for row in find_source(data, split).rows(())]


def adapters(run):
    return (run.path / f"iter_{run.last_step:07d}/adapter.safetensors").read_bytes()


def stop_at_step_2(event):
    if event.get("step") == 2:
        raise StopTraining


@pytest.fixture(scope="module")
def spec(checkpoint):
    return tiny.spec_for(checkpoint("dense"), "", "train.max_steps=4")


@pytest.fixture(scope="module")
def from_file(spec, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_file")
    run = tunewright.train(spec, folder / "run", data=(file := write_rows(folder / "rows.jsonl", ROWS)))
    return run, tunewright.evaluate(run, file, max_new_tokens=4)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_train_and_score_as_their_file_does(spec, from_file, kind, tmp_path):
    run = tunewright.train(spec, tmp_path / "run", data=KINDS[kind](ROWS))
    assert adapters(run) == adapters(from_file[0])
    assert tunewright.evaluate(run, KINDS[kind](ROWS), max_new_tokens=4)["rows"] == from_file[1]["rows"]


@pytest.mark.parametrize("given_again", [False, True])
def test_a_stopped_run_resumes_to_the_same_result(spec, from_file, given_again, tmp_path):
    given = {"data": pd.DataFrame(ROWS), "validation": ROWS[:2]}
    run = tunewright.train(spec, tmp_path, on_event=stop_at_step_2, **given)
    assert run.events()[-1].items() >= {"event": "stop", "step": 2, "signal": None}.items() and run.last_step == 2
    kept = sorted((tmp_path / "given_rows").iterdir())
    with pytest.raises(RunError, match="the training data"):
        tunewright.train(run.spec, tmp_path, data=ROWS[::-1], resume=True)
    assert sorted((tmp_path / "given_rows").iterdir()) == kept

    if given_again:
        tunewright.train(spec, tmp_path, resume=True, **given)
    else:
        run = Run(tmp_path.rename(tmp_path.with_name("moved")))
        tunewright.train(run.spec, run.path, resume=True)
    assert adapters(run) == adapters(from_file[0]) and run.events("validation")[-1]["rows"] == 2


def test_workers_get_the_rows_and_stop_together(spec, tmp_path):
    run = tunewright.train(spec.updated("parallel.processes=2"), tmp_path, data=ROWS, on_event=stop_at_step_2)
    assert [event["event"] for event in run.events()[-2:]] == ["checkpoint", "stop"] and run.last_step == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        ([{"asked": "Q"}], "data.columns"),
        (["some text"], "Row 1 is a str"),
        ({"prompt": ["Q"]}, "list of dicts"),
        (iter(ROWS), "no length"),
        ([*ROWS, {"prompt": "Q", "completion": b"A"}], "Row 13, column 'completion': its bytes"),
        (pd.DataFrame([["Q", "A"]], columns=["text", "text"]), "Two columns"),
        (datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS)), "no train split"),
    ],
)
def test_bad_rows_are_refused_and_leave_nothing(spec, data, message, tmp_path):
    with pytest.raises(DataError, match=message):
        tunewright.train(spec, tmp_path / "run", data=data)
    assert not any(tmp_path.iterdir())


def test_values_are_read_as_they_are_shown():
    frame = pd.DataFrame(
        {
            "share": np.array([0.1, np.nan], np.float32),
            "count": pd.array([7, None], "Int64"),
            "day": pd.to_datetime([date(2024, 2, 1), None]),
            "team": pd.Categorical(["née", None]),
            "list": [np.array([1, 2]), ()],
            "flag": [True, False],
        }
    )
    assert json.dumps(read(frame), ensure_ascii=False) == (
        '[{"share": 0.1, "count": 7, "day": "2024-02-01", "team": "née", "list": [1, 2], "flag": true}, '
        '{"share": null, "count": null, "day": null, "team": null, "list": [], "flag": false}]'
    )


def test_a_datasets_own_view_is_read():
    calls = [{"arguments": {"city": "Oslo"}}, {"arguments": {"day": 3}}]  # Arrow gives each the other's key
    assert read(datasets.Dataset.from_list(calls).with_format("numpy")) == calls
    shouting = datasets.Dataset.from_list(ROWS).with_transform(lambda rows: {"text": [*map(str.upper, rows["prompt"])]})
    assert read(shouting)[1] == {"text": "REVENUE IN 1"}


def test_images_may_be_objects_or_paths_from_the_current_directory(checkpoint, image_file, monkeypatch, tmp_path):
    monkeypatch.chdir(image_file.parent)
    spec, row = tiny.spec_for(checkpoint("vision"), "", "train.max_steps=1"), {"prompt": "net", "completion": "0.png"}
    parts = [{"type": "image", "image": "0.png"}, {"type": "text", "text": "net"}]
    stored = datasets.Dataset.from_list([row | {"image": "0.png"}]).cast_column("image", datasets.Image())
    stored.save_to_disk(tmp_path / "saved")
    forms = [
        write_rows(tmp_path / "rows.jsonl", [row | {"image": str(image_file.parent / "0.png")}]),
        [row | {"image": "0.png"}],
        [row | {"image": Image.open("0.png")}],
        [{"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "0.png"}]}],
        stored,
        tmp_path / "saved",
    ]
    runs = [tunewright.train(spec, tmp_path / str(number), data=data) for number, data in enumerate(forms)]
    assert len({adapters(run) for run in runs}) == 1 and runs[0].events("step")[0]["images"] == 1


def test_rows_can_be_checked_and_shown(spec):
    report = tunewright.check_data(spec, [*ROWS, {"prompt": "Q"}])
    assert (report.rows, [row.line for row in report.skipped]) == (12, [13])
    assert "cost" in dict(map(reversed, list(tunewright.show_data(spec, pd.DataFrame(ROWS)))[1].pieces))[True]


# Folders from save_to_disk


def test_a_saved_dataset_trains_as_its_file_does(spec, from_file, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    assert adapters(tunewright.train(spec, tmp_path / "run", data=tmp_path / "saved")) == adapters(from_file[0])
    assert read(tmp_path / "saved", "test") == ROWS[:2]
    streamed = spec.updated({"data.fill": True, "data.max_length": 128, "train.max_steps": 1})
    assert tunewright.train(streamed, tmp_path / "streamed", data=tmp_path / "saved").last_step == 1


def test_only_the_rows_that_datasets_would_load_are_read(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_list(ROWS[:5]).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"prompt": "changed"})
    assert len(list(tmp_path.glob("*.arrow"))) > 2
    assert read(tmp_path) == datasets.load_from_disk(tmp_path).to_list() == ROWS[:5]


def test_a_damaged_folder_is_refused(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=2)
    first, second = sorted(tmp_path.glob("*.arrow"))
    first.write_bytes(first.read_bytes()[:-30])
    with pytest.raises(DataError, match="cannot be read as Arrow"):
        read(tmp_path)
    shutil.move(second, tmp_path / "elsewhere")
    with pytest.raises(DataError, match=f"{second.name}, which is missing"):
        read(tmp_path)


def test_an_arrow_file_is_read(tmp_path):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.arrow")
    assert read(tmp_path / "rows.arrow") == ROWS
