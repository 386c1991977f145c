"""Small videos, rows about them, and transformers' own processor as the judge of their tokens and pixels."""

from fractions import Fraction

import av
import numpy as np
import transformers
from PIL import Image
from transformers.video_utils import load_video

from tunewright.cookbook.rows import write_rows

COLOURS = {"red": (230, 20, 20), "blue": (20, 20, 230)}


def write_video(
    file, frames=20, size=(80, 48), codec="libx264", rate=30, colour=None,
    rotation=0, mirrored=False, aspect=None, times=None, **options,
):  # fmt: skip
    """No two frames are alike. `times` are in milliseconds, and `options` are the encoder's, but for `movflags`."""
    noise, (width, height) = np.random.default_rng(frames), size
    flags = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    if codec == "libx264":
        options["mbtree"] = 0  # with AVX-512, it makes another file each time
    with av.open(file, "w", options=flags) as container:
        stream = container.add_stream(codec, rate, options={key: str(value) for key, value in options.items()})
        stream.width, stream.height, stream.pix_fmt = width, height, "rgb8" if codec == "gif" else "yuv420p"
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        scene = np.array(Image.fromarray(noise.integers(0, 256, (6, 8, 3), np.uint8)).resize(size))
        scene = scene if colour is None else scene // 12 + np.uint8(COLOURS[colour])
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, number, 1), format="rgb24")
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def video_row(question, answer, *files):
    parts = [
        {"type": kind, kind: str(file)} for file in files for kind in ["image" if ".png" in str(file) else "video"]
    ]
    asked = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    return {"messages": [asked, {"role": "assistant", "content": answer}]}


def write_data(folder):
    """Rows of text, of an image, of a video and of both, whose videos differ in length and shape."""
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 90, 3), np.uint8)).save(folder / "page.png")
    wide, tall = write_video(folder / "wide.mp4", 3).name, write_video(folder / "tall.mp4", 21, (48, 112)).name
    files = [(), (wide,), ("page.png",), (), (tall,), (), (wide, "page.png"), (), (tall, wide), (), (), (tall,)]
    rows = [video_row(f"what rose in {2019 + n}", f"net cash {n} rose", *some) for n, some in enumerate(files)]
    return write_rows(folder / "rows.jsonl", rows)


def stock_inputs(folder, text, files, frames=8, patches=64):
    """What transformers' whole processor makes of a prompt's videos, which it decodes and samples by itself."""
    images = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor.from_pretrained(folder)
    statistics = {"norm_mean": images.image_mean, "norm_std": images.image_std}
    videos = transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(video_target_num_patches=patches, **statistics)
    words, sound = transformers.AutoTokenizer.from_pretrained(folder), transformers.WhisperFeatureExtractor()
    processor = transformers.NemotronH_Omni_Reasoning_V3Processor(images, videos, words, sound)
    pixels, metadata = zip(*(load_video(str(file), frames, backend="pyav") for file in files), strict=True)
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    return processor(text=text, videos=list(pixels), video_metadata=list(metadata), **options)
