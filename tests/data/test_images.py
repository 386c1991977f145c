"""Opening images and PDF pages, and keeping them within a budget of tokens."""

import base64

import numpy as np
import pytest
from PIL import Image

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data.dataset import read_examples
from tunewright.data.encoder import Encoder
from tunewright.data.images import open_image, resolve_image
from tunewright.errors import SpecError

from support import tiny
from support.outside import SMOL_VLM, hub_model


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
        inline.partition(",")[2],
        {"bytes": (tmp_path / "turned.png").read_bytes(), "path": "elsewhere.png"},
        {"url": "deep.png"},
    ):
        assert np.array_equal(open_image(resolve_image(place, tmp_path)), pixels), place


def test_a_pdfs_pages_are_drawn_at_150_dpi(checkpoint, tmp_path):
    red, blue = (Image.new("P", (85, 110), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "report.pdf", save_all=True, append_images=[blue], resolution=10)
    for page, colour in ((1, (255, 0, 0)), (2, (0, 0, 255))):
        image = open_image(resolve_image(f"report.pdf#page={page}", tmp_path))
        assert (image.size, image.getpixel((600, 800))) == ((1275, 1650), colour)
    (tmp_path / "rows.csv").write_text("pdf,page,question,answer\nreport.pdf,2,Q,A\n")
    (example,), _ = tiny.packer(checkpoint("vision"), tmp_path / "rows.csv")
    assert example.images == (f"{tmp_path}/report.pdf#page=2",)


@pytest.mark.parametrize("size", [(1275, 1650), (1275, 420), (20, 20), (300, 41)])
def test_an_image_keeps_within_its_budget(checkpoint, tmp_path, size):
    Image.new("RGB", size).save(tmp_path / "a.png")
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("Q", "A", "a.png")])
    encoder = Encoder(checkpoint("vision"), tiny.spec_for("", "", "data.image_tokens=12").data)
    (example,), _ = read_examples(str(file), encoder)
    tokens = int(encoder.media(example)["image_mask"].sum())
    assert (8 if size[0] == 1275 else 1) <= tokens <= 12


def test_an_export_keeps_the_image_budget(checkpoint, image_file, tmp_path):
    spec = tiny.spec_for(checkpoint("vision"), image_file, "data.image_tokens=12", "train.max_steps=2")
    run = tunewright.train(spec, tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert tunewright.check_data(tiny.spec_for(tmp_path / "merged", image_file)) == tunewright.check_data(spec)
    assert '"max_num_patches": 48' in tunewright.export(run, tmp_path / "adapter", to="vllm").serve


def test_a_real_processor_keeps_to_the_image_budget(tmp_path):
    Image.new("RGB", (1275, 1650)).save(tmp_path / "a.png")
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("Q", "A", "a.png")])
    (row,) = tunewright.show_data(tiny.spec_for(hub_model(SMOL_VLM), file, "data.image_tokens=400"))
    assert max(map(row.input_ids.count, set(row.input_ids))) == 5 * 64  # four tiles and the whole; 17 without it
