"""The star task's rows, checked against their own pixels."""

import json

import numpy as np
from PIL import Image, ImageDraw

import tunewright
from tunewright.data import stars
from tunewright.data.sources import find_source

from support import tiny


def count_shapes(picture, colour):
    """Erase one patch of the colour after another. A star's tip may be a few pixels that touch it only at a corner."""
    mask, count = Image.fromarray((np.asarray(picture) == colour).all(2).astype(np.uint8)).copy(), 0
    while len(left := np.argwhere(np.asarray(mask))):
        ImageDraw.floodfill(mask, tuple(map(int, left[0, ::-1])), 0)
        count += len(left) - np.asarray(mask).sum() > 100
    return count


def test_the_answer_is_the_number_of_separate_stars_in_the_colour_that_is_asked(tmp_path):
    for row in stars.draw_rows(tmp_path, range(8)):
        picture = Image.open(tmp_path / row["image"]).convert("RGB")
        used = {colour for _, colour in picture.getcolors()}
        counts = {name: count_shapes(picture, colour) for name, colour in stars.COLOURS.items() if colour in used}
        assert counts[row["prompt"].split()[2]] == int(row["answer"]) > 0
        assert 800 <= picture.width == picture.height <= 1200 and max(picture.getcolors())[1] == (255, 255, 255)
        assert min(2, sum(counts.values())) <= len(counts) <= 4 and sum(counts.values()) <= 30


def test_the_built_in_rows_are_drawn_once_and_a_run_resumes_without_its_cache(checkpoint, tmp_path, monkeypatch):
    training, validation = stars.SEEDS.values()
    assert (len(training), len(validation)) == (1024, 256) and not {*training} & {*validation}
    monkeypatch.setattr(stars, "SEEDS", {name: seeds[:3] for name, seeds in stars.SEEDS.items()})
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "first"))
    settings = f"data.validation={stars.VALIDATION}", "data.image_tokens=16", "train.max_steps=1"
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), stars.TRAINING, *settings), tmp_path / "run")
    assert run.spec.data.path == stars.TRAINING and run.events("start")[0]["data"][0]["overlap"] == 0

    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "second"))
    assert tunewright.train(run.spec.updated("train.max_steps=2"), run.path, resume=True).last_step == 2
    monkeypatch.delattr(stars, "draw_rows")
    (file,) = find_source(stars.VALIDATION).files.values()
    lines = file.read_text().splitlines()
    scores = tunewright.evaluate(run, stars.VALIDATION, metric="boxed", max_new_tokens=2)
    assert [row["reference"] for row in scores["rows"]] == [json.loads(line)["answer"] for line in lines]
