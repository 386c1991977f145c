"""What `data check` finds in a whole file, the validation split, and the cache."""

import os
import shutil

import pytest
from PIL import Image

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data import dataset
from tunewright.data.encoder import Encoder
from tunewright.errors import CheckError, DataError
from tunewright.training.checks import check_finite

from support import tiny


def test_lengths_duplicates_and_overlap_are_reported(checkpoint, tmp_path):
    rows = [chat_row("x" * length, "A") for length in range(1, 102)]
    train = write_rows(tmp_path / "train.jsonl", [*rows, rows[50], chat_row("x" * 51, "B")])
    held_out = write_rows(tmp_path / "dev.jsonl", [chat_row("y", "A"), chat_row("xx", "<think>\nSo.</think>B"), {}])
    report = tunewright.check_data(tiny.spec_for(checkpoint("moe"), train, {"data.validation": held_out}))
    frame = report.lengths["shortest"] - 1
    assert [length - frame for length in report.lengths.values()] == [1, 51, 91, 100, 101]
    assert (report.duplicates, report.overlap, report.validation.rows) == (1, 1, 2)
    assert "line 102 repeats line 51" in report.notes[0] and "line 2 matches line 2" in report.notes[1]
    assert [row.line for row in report.validation.skipped] == [3]


@pytest.mark.parametrize("second", ["b.jsonl", os.fsdecode(b"b\xe9.jsonl")], ids=["plain", "latin-1"])
def test_among_several_files_a_line_comes_with_its_file(checkpoint, tmp_path, second):
    (folder := tmp_path / "rows").mkdir()
    write_rows(folder / "a.jsonl", [chat_row("x", "A"), chat_row("y", "A")])
    write_rows(folder / second, [chat_row("y", "A"), {"text": "long " * 40}, {}])
    held_out = write_rows(tmp_path / "dev.jsonl", [chat_row("x", "B")])
    spec = tiny.spec_for(checkpoint("moe"), folder, {"data.validation": held_out, "data.max_length": 64})
    report = tunewright.check_data(spec)
    assert f"line 1 of {second} repeats line 2 of a.jsonl" in " ".join(report.notes)
    assert "line 1 matches line 1 of a.jsonl" in report.notes[-1]
    assert report.skipped[0].line == 3 and report.skipped[0].reason.startswith(f"in {second}, ")
    assert [row.file for row in tunewright.show_data(spec)] == ["a.jsonl"] * 2 + [second] * 3

    rows = dataset.read_split(spec, Encoder(checkpoint("moe"), spec.data)).training
    assert len(rows) > 4 and {row.origin for row in rows[3:]} == {f"line 2 of {second}"}
    with pytest.raises(CheckError, match=f"lines 1, 2 of a.jsonl; 1 of {second} in rows"):
        check_finite({"loss": float("nan")}, 1, rows[2::-1], "rows")


@pytest.mark.parametrize(
    ("text", "named"),
    [("Cafe\u0301", "not NFC"), ("5\u00a0m", "no-break"), ("it\u2019s", "quotes"), ("A\0", "NUL"), (" A", "its start")],
)
def test_text_that_only_looks_clean_is_named(checkpoint, tmp_path, text, named):
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("Café 5 m, it's", "A"), chat_row(text, "A")])
    (note,) = tunewright.check_data(tiny.spec_for(checkpoint("moe"), file)).notes
    assert note.startswith("In 1 of 2 rows") and named in note


def test_a_folders_bad_row_is_named_with_its_file(checkpoint, tmp_path):
    for name, rows in (("a", [chat_row("Q", "A")]), ("b", [chat_row("R", "A"), {}]), ("test", [chat_row("S", "A")])):
        write_rows(tmp_path / f"{name}.jsonl", rows)
    report = tunewright.check_data(tiny.spec_for(checkpoint("moe"), tmp_path))
    assert (report.rows, report.skipped[0].line) == (2, 2) and report.skipped[0].reason.startswith("in b.jsonl, ")
    assert "and not test.jsonl" in report.notes[0]


@pytest.mark.parametrize("split_by", ["Report", "image"])
@pytest.mark.parametrize("seed", range(3))
def test_a_document_is_never_on_both_sides(checkpoint, tmp_path, split_by, seed):
    reports = [number % 11 if number % 2 else 0 for number in range(60)]
    for report in set(reports):
        Image.new("RGB", (32, 32), report).save(tmp_path / f"{report}.png")
    rows = [chat_row(str(line), "A", f"{report}.png") | {"report": report} for line, report in enumerate(reports)]
    settings = {"data.validation": 0.2, "data.split_by": split_by, "train.seed": seed}
    spec = tiny.spec_for(checkpoint("vision"), write_rows(tmp_path / "rows.jsonl", rows), settings)
    split = dataset.read_split(spec, Encoder(checkpoint("vision"), spec.data))
    training, validation = ({reports[row.line - 1] for row in side} for side in (split.training, split.validation))
    assert not training & validation and len(split.training) + len(split.validation) == 60
    assert 11 <= len(split.validation) <= 13
    with pytest.raises(DataError, match=r"no row of .* has a value"):
        tunewright.check_data(spec.updated("data.split_by=reprot"))


@pytest.fixture
def cached(checkpoint, tmp_path, monkeypatch):
    """A function that checks a file, and says whether it had to encode it."""
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "cache"))
    model, encodings, fill = shutil.copytree(checkpoint("vision"), tmp_path / "model"), [], dataset._fill_store
    monkeypatch.setattr(dataset, "_fill_store", lambda *arguments: encodings.append(fill(*arguments)))
    Image.new("RGB", (64, 64)).save(tmp_path / "a.bmp")
    write_rows(tmp_path / "rows.jsonl", [chat_row("Q", "A", "a.bmp"), chat_row("Q", "A", ".\\b.bmp")])

    def check(*settings):
        encodings.clear()
        encoder = Encoder(model, tiny.spec_for(model, "", *settings).data)
        examples, report = dataset.read_examples(str(tmp_path / "rows.jsonl"), encoder)
        return bool(encodings), report, dataset.fingerprint(examples)

    return check


def rewrite(file, old, new):
    """With the same size and time, as `cp -p` or `rsync` may leave it."""
    status = file.stat()
    file.write_bytes(file.read_bytes().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "row": lambda folder: rewrite(folder / "rows.jsonl", b'"A"', b'"B"'),
    "pixels": lambda folder: rewrite(folder / "a.bmp", bytes(300), b"\x07" * 300),
    "image found": lambda folder: shutil.copy(folder / "a.bmp", folder / "b.bmp"),
    "image lost": lambda folder: (folder / "a.bmp").unlink(),
    "template": lambda folder: rewrite(folder / "model/chat_template.jinja", b"|>system", b"|>System"),
    "processor": lambda folder: rewrite(folder / "model/preprocessor_config.json", b'patches": 16,', b'patches": 64,'),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_serves_only_what_is_unchanged(cached, tmp_path, change):
    _, *first = cached()
    assert list(cached("train.seed=3", "data.validation=0.5")) == [False, *first]
    CHANGES[change](tmp_path)
    encoded, _, fingerprint = cached()
    assert encoded and fingerprint != first[1]


def test_a_setting_that_changes_tokens_is_never_served_old_ones(cached):
    cached()
    assert all(cached(setting)[0] for setting in ("data.max_length=9", "data.image_tokens=2", "data.split_by=image"))


def test_a_damaged_full_or_unwritable_cache_does_no_harm(cached, tmp_path, monkeypatch):
    first = cached()
    (entry,) = (tmp_path / "cache/rows").iterdir()
    entry.write_bytes(entry.read_bytes()[:5000])
    assert cached() == first
    monkeypatch.setattr(dataset, "MAX_CACHE_BYTES", 1)
    cached("data.max_length=999")
    assert not entry.exists()
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "rows.jsonl"))
    assert cached() == first
